"""Our SOAP against a direct transcription of the published algorithm (Vyas et al., 2024).

Also its batching of weights: equivalence, checkpoints and kernel counts.
"""

from collections import Counter

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from lm.model.network import Network
from lm.stories.recipes import make_trained_recipe
from lm.training import soap
from lm.training.checkpoints import restore_checkpoint, save_checkpoint
from lm.training.optimizer import make_optimizer
from lm.training.workers import WorkerPool
from tests.support import EVERYTHING, OPTIMIZER, network

LEARNING_RATE, BETA1, BETA2, WEIGHT_DECAY = 0.01, 0.9, 0.98, 0.1
GRADIENTS = torch.randn(24, 5, 5, generator=torch.Generator().manual_seed(0), dtype=torch.float64)


def run_reference_soap(weight, basis_updates, our_departures):
    """Run the published algorithm in float64, with exact eigenvectors."""
    m, v, left, right = torch.zeros(4, 5, 5, dtype=torch.float64)
    q_left = q_right = torch.eye(5, dtype=torch.float64)
    for step, g in enumerate(GRADIENTS, 1):
        decay = 0.93 if our_departures else BETA2
        if step % 2 == 1 or not our_departures:
            left, right = decay * left + g @ g.T, decay * right + g.T @ g
        if step in basis_updates:
            new_left, new_right = (torch.linalg.eigh(x).eigenvectors for x in (left, right))
            if our_departures:
                v = (new_left.T @ q_left).square() @ v @ (q_right.T @ new_right).square()
            q_left, q_right = new_left, new_right
        m = BETA1 * m + (1 - BETA1) * g
        v = BETA2 * v + (1 - BETA2) * (q_left.T @ g @ q_right).square()
        normalized = (q_left.T @ m @ q_right) / (1 - BETA1**step) / (v / (1 - BETA2**step)).sqrt()
        if step > 1:  # the first gradient only sets up the basis
            weight = weight * (1 - LEARNING_RATE * WEIGHT_DECAY)
            weight = weight - LEARNING_RATE * q_left @ normalized @ q_right.T
    return weight


@pytest.mark.parametrize(
    ("basis_updates", "our_departures"), [((1,), False), ((1, 3, 5, 11, 21), True)]
)
def test_soap_matches_reference_between_basis_updates(basis_updates, our_departures, monkeypatch):
    if not our_departures:  # with a basis that stays fixed, there should be no difference at all
        monkeypatch.setattr(soap, "EXTRA_EARLY_BASIS_UPDATES", ())
        monkeypatch.setattr(soap, "BASIS_UPDATE_INTERVAL", 1000)
    weight = torch.ones(5, 5, requires_grad=True)
    optimizer = soap.Soap([{"params": [weight]}], (BETA1, BETA2), WEIGHT_DECAY)
    for step, gradient in enumerate(GRADIENTS, 1):
        optimizer.param_groups[0]["lr"] = LEARNING_RATE if step > 1 else 0
        weight.grad = gradient.float()
        optimizer.step()
    expected = run_reference_soap(
        torch.ones(5, 5, dtype=torch.float64), basis_updates, our_departures
    )
    torch.testing.assert_close(weight.detach().double(), expected, atol=2e-4, rtol=0)


def set_random_gradients(weights, seed):
    for index, weight in enumerate(weights):
        generator = torch.Generator().manual_seed(100 * seed + index)
        weight.grad = torch.randn(weight.shape, generator=generator)


@pytest.mark.parametrize("threads", [1, 2])
def test_batched_update_matches_separate_optimizers(threads, monkeypatch):
    monkeypatch.setattr(soap, "MAX_PRECONDITIONED_DIM", 8)
    monkeypatch.setattr("lm.training.workers.MIN_ELEMENTS_PER_THREAD", 1)
    shapes = [(5, 5)] * 4 + [(4, 5), (12, 4), (4, 12), (5,), (2, 3, 3)] * 2

    def make_groups():
        return [
            {"params": [torch.ones(shape)], "lr": 0.002 * (index + 1), "weight_decay": 0.1 * index}
            for index, shape in enumerate(shapes)
        ]

    groups, separate_groups = make_groups(), make_groups()
    optimizers = [
        soap.Soap(subset, (BETA1, BETA2), 0)
        for subset in (groups, *([group] for group in separate_groups))
    ]
    optimizers[0].workers = WorkerPool(threads)
    actual, expected = ([group["params"][0] for group in x] for x in (groups, separate_groups))
    for step in range(24):
        for weights in (actual, expected):
            set_random_gradients(weights, step)
            if step == 6:  # from here on, its step count differs from the others'
                weights[1].grad = None
        for optimizer in optimizers:
            optimizer.step()
        if step == 0:  # its rotated gradient is diagonal, so Adam normalises rounding errors
            for weight in actual + expected:
                weight.fill_(1)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("bf16", [False, True])
def test_resume_is_bitwise_identical(bf16, tmp_path):
    def run_steps(steps):
        for step in steps:
            set_random_gradients(weights, step)
            with torch.autocast("cpu", enabled=bf16):
                optimizer.step()
        return [weight.detach().clone() for weight in weights]

    model = network(trained=EVERYTHING)
    weights, optimizer = list(model.trained_weights().values()), make_optimizer(model, OPTIMIZER)
    run_steps(range(4))
    save_checkpoint(tmp_path, model, optimizer, 4)
    expected = run_steps(range(4, 12))
    for optimizer in (optimizer, make_optimizer(model, OPTIMIZER)):  # noqa: B020
        assert restore_checkpoint(tmp_path, model, optimizer) == 4
        torch.testing.assert_close(run_steps(range(4, 12)), expected, atol=0, rtol=0)
    state = optimizer.state[model.tokens]
    assert {key: value.shape for key, value in state.items()} == {
        "step": (),
        **dict.fromkeys(["mean", "square"], (23, 16)),
        **dict.fromkeys(["covariance0", "basis0"], (23, 23)),
        **dict.fromkeys(["covariance1", "basis1"], (16, 16)),
    }
    basis = state["basis1"]  # it is orthogonal to float32 precision, under autocast too
    torch.testing.assert_close(basis.T @ basis, torch.eye(16))


class KernelCounter(TorchDispatchMode):
    """Counts each ATen call that has a meta tensor as an input or output, except for views.

    A `_foreach` call counts once. Reading a meta tensor on the host raises an error.
    """

    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        tensors = [x for x in tree_leaves((args, result)) if isinstance(x, torch.Tensor)]
        if not func.is_view and any(tensor.is_meta for tensor in tensors):
            self.counts[func.overloadpacket.__name__] += 1
        return result


@pytest.mark.parametrize("mlp_width", [256, 512])  # one shape of body matrix, or three
def test_kernel_counts_of_trained_story_model(mlp_width):
    config = make_trained_recipe(width=256, heads=4)
    config = config.override(layers=4, mlp_width=mlp_width, trained=EVERYTHING)
    model = Network(config.model).to("meta")
    optimizer = make_optimizer(model, config.optimizer)
    assert len(optimizer.param_groups) == 4 * 6 + 2
    for weight in model.trained_weights().values():
        weight.grad = torch.empty_like(weight)
    for step in range(1, 9):  # step 7 is the worst ordinary step: it updates the covariances
        with KernelCounter() as counter:
            optimizer.step()
        if step in (1, 3, 5):
            assert 0 < counter.counts["_linalg_eigh"] <= 8
        else:
            assert counter.counts["_linalg_eigh"] == 0
            assert 0 < counter.counts.total() <= 150
