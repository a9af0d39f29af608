"""What attaches to hook points, the named activations of a pass: recordings and interventions.

Active interventions live in a context variable, so one thread's never reach another's passes.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from itertools import pairwise

import torch
from torch import Tensor, nn

Hook = Callable[[str, Tensor], Tensor]  # maps a hook point's name and value to its new value
# `ctx.record_layer` and `ctx.record_attention` use these names, which only a `Recording` reads.
RECORDED_LAYER, RECORDED_ATTENTION = "recorded layer", "recorded attention"

_interventions = ContextVar[Mapping[nn.Module, tuple["Intervention", ...]]]("interventions")


class Recording(list[tuple[str, Tensor]]):
    """A hook that keeps the name and value of every hook point that one pass meets, in order."""

    def __call__(self, name: str, x: Tensor) -> Tensor:
        self.append((name, x))
        return x

    @property
    def hidden(self) -> list[Tensor]:
        """These are the embedding, and then each layer's output."""
        layers = self._get_values(RECORDED_LAYER) or self._get_values(".residual")
        return [x for name, x in self if name == "embedding"] + layers

    @property
    def attention(self) -> list[Tensor]:
        """These are each layer's weights [batch, heads, query, key]."""
        layers: list[list[Tensor]] = []
        for name, x in self:
            if name.endswith(".head.0.pattern"):
                layers.append([x])
            elif name.endswith(".pattern") and layers:
                layers[-1].append(x)
        return self._get_values(RECORDED_ATTENTION) or [torch.stack(heads, 1) for heads in layers]

    @property
    def stages(self) -> dict[str, Tensor]:
        """This is the residual stream after each sublayer, under names such as "attention 1"."""
        embedding, *layers = self.hidden
        updates, stages = self._get_values(".attention"), {"embedding": embedding}
        if len(updates) != len(layers):
            return stages | {f"layer {n}": x for n, x in enumerate(layers, 1)}
        for n, (before, after) in enumerate(pairwise(self.hidden), 1):
            if self._get_values(".mlp"):
                stages |= {f"attention {n}": before + updates[n - 1], f"MLP {n}": after}
            else:
                stages[f"attention {n}"] = after
        return stages

    def _get_values(self, suffix: str) -> list[Tensor]:
        return [x for name, x in self if name.endswith(suffix)]


@dataclass(frozen=True, eq=False)
class Intervention:
    """Changes to activations, by hook point. lm/trained.py checks the names and shapes."""

    ablate: frozenset[str] = frozenset()
    patch: Mapping[str, Tensor] = field(default_factory=dict)  # each [time, size]
    steer: Mapping[str, Tensor] = field(default_factory=dict)  # each [size]

    def apply(self, name: str, x: Tensor, start: int) -> Tensor:
        """Change x [batch, time, size], whose first token is at position `start`."""
        if name in self.ablate:
            x = torch.zeros_like(x)
        if name in self.patch:
            rows = self.patch[name][start : start + x.shape[1], : x.shape[2]].to(x)
            x = x.clone()
            x[:, : len(rows)] = 0  # an attention pattern's rows may be shorter than these
            x[:, : len(rows), : rows.shape[1]] = rows
        if name in self.steer:
            x = x + self.steer[name].to(x)
        return x


def get_interventions(network: nn.Module) -> tuple[Intervention, ...]:
    return _interventions.get({}).get(network, ())


def has_active_patch(network: nn.Module) -> bool:
    return any(intervention.patch for intervention in get_interventions(network))


@contextmanager
def use_interventions(
    network: nn.Module, interventions: tuple[Intervention, ...]
) -> Iterator[None]:
    """Apply exactly these interventions to the network's passes within the block."""
    token = _interventions.set({**_interventions.get({}), network: interventions})
    try:
        yield
    finally:
        _interventions.reset(token)
