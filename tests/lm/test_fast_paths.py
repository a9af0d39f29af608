"""Each quick way of computing something, against the plain one in fp32."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from lm.bodies import transformer
from lm.model import kernels
from lm.model.cache import Cache
from lm.model.config import InductionHeadConfig, Scales
from lm.model.decoding import BatchDecoder, DecodingState
from lm.model.tables import SparseLookup
from lm.stories import scoring
from lm.stories.dataset import sample_vocabulary
from lm.training import loss, soap, table_update
from lm.training.dataset import Batch
from tests.support import OPTIMIZER, VARIANTS, add_sliding_window, make_trainer, network, tokens


@pytest.mark.parametrize("queries", [range(11), range(6, 11), [9, 2, 2, 10, 0, 7]])
def test_bf16_attention_matches_torch(queries):
    torch.manual_seed(0)
    inputs = [torch.randn(2, 3, n, 8, requires_grad=True) for n in (len(queries), 11, 11)]
    later = torch.arange(11) > torch.tensor(queries)[:, None]
    bias = torch.randn(1, 3, len(queries), 11).masked_fill(later, -torch.inf)
    plain = F.scaled_dot_product_attention(*inputs, bias)
    quick = kernels.fast_attention(*(x.bfloat16() for x in (*inputs, bias))).float()
    weights = torch.randn_like(plain)
    results = [[x, *torch.autograd.grad(x, inputs, weights)] for x in (quick, plain)]
    torch.testing.assert_close(*results, atol=0.06, rtol=0)


@pytest.mark.parametrize("query_key", [1, 8])
def test_forward_matches_trace_at_any_scale(query_key):
    """With large Q and K, a distant key can outweigh even a steep ALiBi slope."""
    scales = Scales(query_key=query_key)
    model = network(VARIANTS["alibi"], context=64, alibi_slopes=(2.0, 1.0), scales=scales)
    text = tokens(2, 64)
    torch.testing.assert_close(model.train()(text), model.trace(text)[0], atol=1e-3, rtol=0)


def test_fast_gelu_within_bf16_tolerance():
    x = torch.linspace(-6, 6, 2000).bfloat16().float().requires_grad_()
    outputs = kernels.gelu(x.bfloat16(), tanh=True).float(), F.gelu(x, approximate="tanh")
    results = [[y, *torch.autograd.grad(y.sum(), x)] for y in outputs]
    torch.testing.assert_close(*results, atol=1e-3, rtol=2**-8)


@pytest.mark.parametrize("variant", VARIANTS)
@torch.no_grad()
def test_decoding_layout_preserves_weights_and_logits(variant):
    model, text, cache = network(VARIANTS[variant]), tokens(1, 16), Cache(16)
    expected, digest = model(text), model.body_digest()
    model.optimize_layout_for_decoding()
    pieces = [model(piece, cache=cache) for piece in text.split([14, 1, 1], 1)]
    torch.testing.assert_close(torch.cat(pieces, 1), expected)
    assert model.body_digest() == digest


@pytest.mark.parametrize(
    "config",
    [
        *(VARIANTS[name] for name in ("tuned", "alibi", "induction", "paper")),
        replace(VARIANTS["induction"], induction_head=InductionHeadConfig(16, 0.35, 7, 0, 3)),
        replace(VARIANTS["tuned"], architecture="linearized", activation="none"),
        replace(VARIANTS["tuned"], layers=0),
    ],
)
@torch.no_grad()
def test_padded_batch_decoding_matches_forward_pass(config):
    model, rows, starts = network(config), tokens(3, 16, below=4), (1, 6, 3)
    torch.manual_seed(0)
    for weight in model.parameters():  # so that no bias is zero, and no gain is one
        weight += 0.1 * torch.randn_like(weight)
    expected, decoder = model(rows), BatchDecoder(model)
    texts = [
        DecodingState(row[:start].tolist(), 16) for row, start in zip(rows, starts, strict=True)
    ]
    decoder.get_next_logits(texts)
    for step in range(10):
        indices = torch.arange(3), torch.tensor(starts) + step
        for text, token in zip(texts, rows[indices].tolist(), strict=True):
            text.append(token)
        logits = torch.stack(decoder.get_next_logits(texts))
        torch.testing.assert_close(logits, expected[indices], atol=1e-4, rtol=0)


def zero_mlp(self, x, ctx):
    return torch.zeros_like(x)


@pytest.mark.parametrize(
    "change",
    [
        lambda model, patch: patch.setattr(transformer.MLP, "forward", zero_mlp),
        lambda model, patch: patch.setattr(model.body.blocks[0].mlp, "forward", lambda x, _: 0 * x),
        lambda model, patch: patch.setattr(transformer, "gelu", lambda x, tanh: x.relu()),
        lambda model, patch: model.body.blocks[1].mlp.register_forward_hook(lambda *x: -x[2]),
        lambda model, patch: model.body.norm.register_forward_pre_hook(lambda _, x: -x[0]),
    ],
    ids=["class", "instance", "helper", "hook", "pre-hook"],
)
@torch.no_grad()
def test_decoding_uses_modified_modules(change, monkeypatch):
    model, state = network(), DecodingState([3, 4], 16)
    change(model, monkeypatch)
    decoder = BatchDecoder(model)
    decoder.get_next_logits([state])
    state.append(5)
    expected = model(torch.tensor([[3, 4, 5]]))[0, -1]
    torch.testing.assert_close(decoder.get_next_logits([state])[0], expected)


@pytest.mark.parametrize("variant", ["tuned", "tables"])
@torch.no_grad()
def test_decoding_with_sliding_window(variant, monkeypatch):
    model, text = network(VARIANTS[variant], context=64), tokens(1, 60)
    unlimited = model(text)[0, -1]
    add_sliding_window(monkeypatch, 48)
    decoder, state = BatchDecoder(model), DecodingState(text[0, :-1].tolist(), 64)
    decoder.get_next_logits([state])
    state.append(int(text[0, -1]))
    torch.testing.assert_close(decoder.get_next_logits([state])[0], model(text)[0, -1])
    assert not model(text)[0, -1].allclose(unlimited, atol=1e-4)


@pytest.mark.parametrize("dropout", [False, True])
def test_sparse_lookup_gradient(dropout):
    torch.manual_seed(0)
    table, indices = torch.randn(20, 4, requires_grad=True), torch.randint(12, (3, 9))
    factors, weights = torch.randint(3, (3, 9)).float() if dropout else None, torch.randn(3, 9, 4)
    plain = table[indices] * (factors[..., None] if dropout else 1)
    quick = SparseLookup.apply(table, indices, factors)
    expected, gradient = (torch.autograd.grad(x, table, weights)[0] for x in (plain, quick))
    torch.testing.assert_close([quick, gradient.to_dense()], [plain, expected])
    assert gradient.indices()[0].tolist() == sorted(set(indices.flatten().tolist()))


@pytest.mark.parametrize("module", [loss, soap, table_update])
def test_row_padding_preserves_update(module, monkeypatch):
    monkeypatch.setattr(soap, "MAX_PRECONDITIONED_DIM", 16)  # so it selects the embeddings' rows
    monkeypatch.setattr("lm.stories.dataset.NEGATIVE_SAMPLES", 1)
    text, optimizer = tokens(8, 17, below=21), replace(OPTIMIZER, table_learning_rate=0.01)
    targets, sampled = sample_vocabulary(text[:, 1:], 23, np.random.default_rng(0))

    def get_second_moments():
        """These are summed, so that they do not depend on how the eigenbasis is rounded."""
        trainer = make_trainer(network(VARIANTS["tables"]), optimizer)
        result = trainer.step(Batch(text[:, :-1], targets, sampled=sampled), 0)
        return result, [state["square"].sum(-1) for state in trainer.optimizer.state.values()]

    expected = get_second_moments()
    monkeypatch.setattr(module, "pad_rows", pad_three_rows)
    torch.testing.assert_close(get_second_moments(), expected, atol=1e-12, rtol=0.01)


def pad_three_rows(x, value=0):
    return torch.cat([x, x.new_full((3, *x.shape[1:]), value)])


@pytest.mark.parametrize(("bf16", "rows", "expected"), [(1, 33, 64), (1, 32, 32), (0, 33, 33)])
def test_pad_rows_only_under_autocast(bf16, rows, expected):
    with torch.autocast("cpu", torch.bfloat16, enabled=bool(bf16)):
        padded = kernels.pad_rows(torch.ones(rows, 2), 5)
    assert padded.tolist() == [[1, 1]] * rows + [[5, 5]] * (expected - rows)


@pytest.mark.parametrize("length", [2, 15, 17, 40])
def test_window_padding_preserves_loss(length, monkeypatch):
    model, text = network(), tokens(1, length)[0].tolist()
    expected = scoring.score_tokens(model, text)
    monkeypatch.setattr(scoring, "pad_rows", pad_three_rows)
    torch.testing.assert_close(scoring.score_tokens(model, text), expected)
