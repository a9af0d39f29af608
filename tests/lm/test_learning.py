"""One step: its loss, its gradients and its update."""

import time
from dataclasses import replace
from functools import partial
from random import Random
from unittest.mock import Mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from lm.stories.dataset import sample_vocabulary
from lm.training import loss as losses
from lm.training import workers
from lm.training.config import OptimizerConfig
from lm.training.dataset import IGNORE_INDEX, Batch
from lm.training.soap import Soap
from lm.training.workers import WorkerPool
from tests.support import CONFIG, EVERYTHING, OPTIMIZER, VARIANTS, make_trainer, network, tokens


def make_uneven_batch(rows):
    """Row n scores about n tokens, so a mean of means would weigh them wrongly."""
    text = tokens(rows, 17)
    return Batch(
        text[:, :-1],
        text[:, 1:].masked_fill(torch.arange(16) > torch.arange(rows)[:, None], IGNORE_INDEX),
    )


@pytest.mark.parametrize("threaded", [False, True])
@pytest.mark.parametrize(("accumulate", "rows"), [(1, 7), (3, 7), (1, 40)])
def test_split_batch_gradients_match_reference(accumulate, rows, threaded):
    config, batch = replace(CONFIG, trained=EVERYTHING), make_uneven_batch(rows)
    plain = network(config)
    expected = F.cross_entropy(plain(batch.tokens).flatten(0, 1), batch.targets.flatten())
    expected.backward()
    trainer = make_trainer(network(config), accumulate=accumulate, threaded=threaded)
    assert trainer.compute_gradients(batch).item() == pytest.approx(expected.item())
    # Adam hides a constant factor, so compare gradients, not weights.
    for actual, expected in zip(trainer.network.parameters(), plain.parameters(), strict=True):
        torch.testing.assert_close(actual.grad.cpu(), expected.grad)


@pytest.mark.parametrize("threads", [1, 2, 3, 10])
def test_worker_gradients_match_single_pass(threads, monkeypatch):
    monkeypatch.setattr(workers, "MIN_ELEMENTS_PER_THREAD", 1)
    monkeypatch.setattr(workers, "MICRO_BATCH_ELEMENTS", 1)
    config = replace(VARIANTS["induction"], vocab_size=500)
    text = tokens(7, 17, below=5) * 99
    targets, sampled = sample_vocabulary(text[:, 1:], 500, np.random.default_rng(0))
    batch, plain = Batch(text[:, :-1], targets, sampled=sampled), network(config)
    plain.requires_grad_()  # which takes the Monarch matrices' gradient by autograd
    logits = plain(batch.tokens)[..., sampled.tokens] + sampled.log_weights
    F.cross_entropy(logits.flatten(0, 1), targets.flatten()).backward()
    assert len(WorkerPool(threads).split_batch(batch, config.width, 1)[0]) == 7
    trainer = make_trainer(network(config), threads=threads)
    trainer.compute_gradients(batch)
    for name, weight in trainer.network.trained_weights().items():
        torch.testing.assert_close(weight.grad.cpu(), plain.get_parameter(name).grad)


def test_delayed_worker_determinism(monkeypatch):
    monkeypatch.setattr(workers, "MIN_ELEMENTS_PER_THREAD", 1)
    monkeypatch.setattr(workers, "MICRO_BATCH_ELEMENTS", 1)
    delays, ends = Random(0), []

    def add_delay(*arguments):
        time.sleep(delays.random() / 100)
        return losses.compute_loss(*arguments)

    monkeypatch.setattr("lm.training.threaded_step.compute_loss", add_delay)
    for _ in range(2):
        trainer = make_trainer(network(trained=EVERYTHING), threads=3)
        for step in range(3):
            trainer.step(make_uneven_batch(9), step)
        ends.append(trainer.network.state_dict())
    torch.testing.assert_close(*ends, rtol=0, atol=0)


def test_bf16_gradient_of_confident_prediction():
    features = torch.tensor([[8.0, 0, 0]], dtype=torch.bfloat16, requires_grad=True)
    model = Mock(get_logit_factors=lambda x: (x, torch.eye(3)), features=lambda *_: features[None])
    token = torch.tensor([[0]])
    with torch.autocast("cpu", torch.bfloat16):
        loss = losses.compute_loss(model, Batch(token, token))
    loss.backward()
    wrong = np.exp(-8) / (1 + 2 * np.exp(-8))
    assert features.grad[0].tolist() == pytest.approx([-2 * wrong, wrong, wrong], rel=0.01)


def test_distribution_target_uses_kl():
    model, text, at = network(), tokens(3, 9), torch.full((3, 1), 8)
    target = torch.rand(3, 1, CONFIG.vocab_size).softmax(2)
    loss = losses.compute_loss(model, Batch(text, target.argmax(2), at, distributions=target))
    expected, actual = map(torch.distributions.Categorical, (target, model(text, at).softmax(2)))
    torch.testing.assert_close(loss, torch.distributions.kl_divergence(expected, actual).sum())


@pytest.mark.parametrize("config", VARIANTS.values(), ids=VARIANTS)
def test_bf16_gradient_direction(config):
    gradients = []
    for precision in ("fp32", "bf16"):
        trainer = make_trainer(network(config), precision=precision)
        trainer.compute_gradients(make_uneven_batch(7))
        gradients.append(trainer.network.tokens.grad.flatten())
    assert F.cosine_similarity(*gradients, dim=0) > 0.999


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("name", ["soap", "adamw"])
def test_update_only_embeddings(precision, name):
    trainer = make_trainer(network(CONFIG), replace(OPTIMIZER, name=name), precision=precision)
    for step in range(3):
        trainer.step(make_uneven_batch(4), step)
    before = dict(network().named_parameters())
    for key, weight in trainer.network.named_parameters():
        frozen = key.startswith("body")
        assert torch.equal(weight.float().cpu(), before[key]) == frozen
        assert (weight in trainer.optimizer.state) != frozen
        assert (weight.dtype == torch.bfloat16) == (frozen and precision == "bf16")


def test_sampled_softmax_estimates_full_loss():
    model, text = network(vocab_size=3000), tokens(4, 17, below=3000)
    model.unembedding.data *= 10
    score = partial(losses.compute_loss, model)
    targets, vocabulary = sample_vocabulary(text[:, 1:], 3000, np.random.default_rng(0))
    assert len(vocabulary.tokens) < 500
    assert torch.equal(vocabulary.tokens[targets], text[:, 1:])
    sampled = score(Batch(text[:, :-1], targets, sampled=vocabulary))
    assert sampled.item() == pytest.approx(
        score(Batch(text[:, :-1], text[:, 1:])).item(), rel=0.005
    )


def descend(make_optimizer, start, loss, steps, bf16=False):
    weight = start.clone().requires_grad_()
    optimizer = make_optimizer(
        [{"params": [weight], "lr": 0.03}], betas=(0.9, 0.98), weight_decay=0.01
    )
    for _ in range(steps):
        optimizer.zero_grad()
        loss(weight).backward()
        with torch.autocast("cpu", enabled=bf16):
            optimizer.step()
    return weight.detach()


def test_soap_matches_adam_without_rotation():
    ends = [
        descend(make, torch.arange(1.0, 6), torch.norm, 30) for make in (Soap, torch.optim.AdamW)
    ]
    torch.testing.assert_close(*ends)


@pytest.mark.parametrize(("bf16", "share"), [(False, 0.7), (True, 0.8)])
def test_soap_on_ill_conditioned_quadratic(bf16, share):
    torch.manual_seed(0)
    mixing = torch.linalg.qr(torch.randn(16, 16))[0] * torch.logspace(0, -3, 16)
    start = torch.randn(40, 16)
    soap, adam = (
        descend(make, start, lambda w: (w @ mixing).square().sum(), 150, bf16).norm()
        for make in (Soap, torch.optim.AdamW)
    )
    assert soap < share * adam


def test_schedule_warmup_plateau_and_decay():
    linear = replace(OPTIMIZER, warmup_steps=10, decay_fraction=0.5)
    rates = [linear.learning_rate_factor(step, 100) for step in (0, 9, 50, 75, 99)]
    assert rates == pytest.approx([0.1, 1, 1, 0.5, 0.02])
    paper = OptimizerConfig.from_paper(1e-3, 0)
    assert [paper.learning_rate_factor(step, 10_000) for step in (249, 500, 5250)] == pytest.approx(
        [0.5, 1, 0.5]
    )
