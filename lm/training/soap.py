"""SOAP (Vyas et al., 2024): Adam, run in the eigenbasis of each matrix's gradient covariance.

A random body mixes every direction of the embedding into every other, so the directions that
matter are not the coordinate axes along which Adam adapts its step size. Rotating finds them.

Weights of one shape are updated as a batch, so a deeper network needs few more kernels.
"""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple, override

import torch
from torch import Tensor

from lm.model.kernels import pad_rows
from lm.training.table_update import init_table_state, update_table
from lm.training.workers import WorkerPool

MAX_PRECONDITIONED_DIM = 1024  # a longer dimension, such as the vocabulary, is not rotated
BASIS_UPDATE_INTERVAL, EXTRA_EARLY_BASIS_UPDATES = 20, (3, 5, 11)
COVARIANCE_UPDATE_INTERVAL, COVARIANCE_DECAY = 2, 0.93
EPSILON = 1e-10

# "step"; Adam's two moments, "mean" and "square", in the rotated basis; and "covarianceD" and
# "basisD" for each rotated dimension D. Checkpoints store these keys.
State = dict[str, Tensor]
Group = dict[str, Any]  # a parameter group


class WeightBatch(NamedTuple):
    """Weights that are updated together. A lookup table is always in a batch of one."""

    weights: list[Any]
    groups: list[Group]  # the parameter group of each weight
    state: State  # stacked along a new first dimension, except for a lookup table


class Soap(torch.optim.Optimizer):
    """Each weight's entry in `state` holds views of its batch's stacked tensors."""

    def __init__(
        self, groups: Iterable[Group], betas: tuple[float, float], weight_decay: float
    ) -> None:
        super().__init__(groups, {"betas": betas, "weight_decay": weight_decay})
        self.workers = WorkerPool()  # given more threads, it updates several batches at once
        self._batches: list[WeightBatch] = []
        self._thread_count = 1
        self._cache_key: object = None  # the inputs from which `_batches` was built

    @override
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self._cache_key = None  # the loaded tensors are not views of the batches' state

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        groups = {
            weight: group
            for group in self.param_groups
            for weight in group["params"]
            if weight.grad is not None
        }
        cache_key = self.workers.threads, [(id(w), group["betas"]) for w, group in groups.items()]
        if cache_key != self._cache_key:
            self._build_batches(groups)
            self._cache_key = cache_key
        list(self.workers.map(_update_batch, self._batches, self._thread_count))

    def _build_batches(self, groups: dict[Tensor, Group]) -> None:
        """Partition the weights in `groups` into batches, one for each shape and thread."""
        weights_by_key = defaultdict[Hashable, list[Tensor]](list)
        for weight, group in groups.items():
            init_state = init_table_state if group.get("is_table") else _init_state
            self.state[weight] = self.state[weight] or init_state(weight)
            weights_by_key[_get_batch_key(weight, group, self.state[weight])].append(weight)
        element_count = sum(x.numel() for weight in groups for x in self.state[weight].values())
        self._thread_count = self.workers.choose_threads(element_count)
        self._batches = []
        for weights in weights_by_key.values():
            for index in range(min(self._thread_count, len(weights))):
                shard = weights[index :: self._thread_count]
                is_table = groups[shard[0]].get("is_table")
                state = self.state[shard[0]] if is_table else self._stack_states(shard)
                self._batches.append(WeightBatch(shard, [groups[w] for w in shard], state))
        # Largest first, to balance the threads.
        self._batches.sort(key=lambda batch: -len(batch.weights) * batch.weights[0].numel())

    def _stack_states(self, weights: list[Tensor]) -> State:
        """Return the stacked state of `weights`, and replace each one's state with views of it."""
        states = [self.state[weight] for weight in weights]
        stacked = {key: torch.stack([state[key] for state in states]) for key in states[0]}
        for index, state in enumerate(states):
            state.update({key: value[index] for key, value in stacked.items()})
        return stacked


def count_basis_updates(steps: int) -> int:
    """Return how many of the first `steps` steps update the eigenbasis."""
    early_count = sum(step <= steps for step in EXTRA_EARLY_BASIS_UPDATES)
    return early_count + math.ceil(steps / BASIS_UPDATE_INTERVAL)


def _init_state(weight: Tensor) -> State:
    state = {name: torch.zeros_like(weight) for name in ("mean", "square")}
    for dim, size in enumerate(weight.shape):
        if weight.ndim == 2 and size <= MAX_PRECONDITIONED_DIM:
            state[f"covariance{dim}"] = weight.new_zeros(size, size)
            state[f"basis{dim}"] = torch.eye(size, device=weight.device)
    return state | {"step": torch.tensor(0)}


def _get_batch_key(weight: Tensor, group: Group, state: State) -> Hashable:
    """Return a key that is equal for weights that can be updated in one batch."""
    # Tables and embeddings use different rows in each step, and stacking large gradients is slow.
    if group.get("is_table") or any(size > MAX_PRECONDITIONED_DIM for size in weight.shape):
        return id(weight)
    return weight.shape, weight.dtype, weight.device, tuple(group["betas"]), int(state["step"])


def _update_batch(batch: WeightBatch) -> None:
    weights, groups, state = batch
    if groups[0].get("is_table"):
        update_table(weights[0], state, groups[0])
        return
    step, (beta1, beta2) = state["step"].add_(1).tolist()[0], groups[0]["betas"]  # on the CPU
    gradients = [weight.grad for weight in weights]
    gradient = torch.stack(gradients) if len(gradients) > 1 else gradients[0][None]  # no copy
    directions = _compute_adam_direction(state, gradient, step, beta1, beta2)
    bias_correction = (1 - beta2**step) ** 0.5 / (1 - beta1**step)
    torch._foreach_mul_(weights, [1 - group["lr"] * group["weight_decay"] for group in groups])
    # `_foreach_sub_` takes one `alpha`, and has no fused kernel for bfloat16 `directions`.
    for weight, group, direction in zip(weights, groups, directions.unbind(), strict=True):
        weight.sub_(direction, alpha=group["lr"] * bias_correction)


def _compute_adam_direction(
    state: State, gradient: Tensor, step: int, beta1: float, beta2: float
) -> Tensor:
    """Rotate the stacked gradient, update the state with it, and rotate Adam's direction back."""
    dims = [dim for dim in (0, 1) if f"basis{dim}" in state]
    rows = None
    if dims == [1] and gradient.is_cpu:  # on a GPU, `nonzero` would synchronise with the host
        # A step uses only some rows of an embedding; the others' gradient is zero in any basis.
        (matrix,) = gradient
        rows = matrix.norm(dim=1).nonzero()[:, 0]
        gradient = pad_rows(matrix.index_select(0, rows))[None]

    for dim in dims:
        gradient = _rotate_matrices(gradient, state[f"basis{dim}"], dim)
    if (step - 1) % COVARIANCE_UPDATE_INTERVAL == 0:
        for dim in dims:
            # In the rotated basis it is nearly diagonal, so rounding spares its small eigenvalues.
            samples = gradient.mT if dim else gradient
            state[f"covariance{dim}"].mul_(COVARIANCE_DECAY).add_(samples.bmm(samples.mT))
    if count_basis_updates(step) > count_basis_updates(step - 1):
        for dim in dims:
            gradient = _rotate_matrices(gradient, _update_basis(state, dim), dim)

    gradient = (gradient if rows is None else gradient[0, : len(rows)]).float()
    for name, beta, value in (("square", beta2, gradient.square()), ("mean", beta1, gradient)):
        if rows is None:
            state[name].lerp_(value, 1 - beta)
        else:
            state[name][0].mul_(beta).index_add_(0, rows, value.mul_(1 - beta))
    direction = (state["square"] + EPSILON**2).rsqrt_().mul_(state["mean"])
    for dim in dims:
        direction = _rotate_matrices(direction, state[f"basis{dim}"].mT, dim)
    return direction


def _update_basis(state: State, dim: int) -> Tensor:
    """Move to each covariance's eigenbasis, and return the rotations from the old bases.

    `state` is written in place, because the weights' own states are views of it.
    """
    # A diverged run is reported when its loss is next read, and must not fail here before that.
    covariance = state[f"covariance{dim}"].nan_to_num(0, 0, 0)
    # The eigensolver can fail on a matrix that is mostly zeros; a ridge moves no eigenvector.
    ridge = 1e-6 * torch.eye(covariance.shape[-1], device=covariance.device)
    trace = covariance.diagonal(dim1=1, dim2=2).sum(1).clamp(min=1e-30)[:, None, None]
    eigenvalues, rotation = torch.linalg.eigh(covariance / trace + ridge)
    state[f"covariance{dim}"].copy_((eigenvalues.diag_embed() - ridge).clamp(min=0) * trace)
    # Autocast skips a call with `out`. In bfloat16, the rounding errors would accumulate.
    torch.bmm(state[f"basis{dim}"].clone(), rotation, out=state[f"basis{dim}"])
    # Both moments must rotate, or a row with no gradient in this step would get a huge update.
    state["mean"].copy_(_rotate_matrices(state["mean"], rotation, dim))
    state["square"].copy_(_rotate_matrices(state["square"], rotation.square(), dim))
    return rotation


def _rotate_matrices(matrices: Tensor, bases: Tensor, dim: int) -> Tensor:
    return matrices.bmm(bases) if dim else bases.mT.bmm(matrices)
