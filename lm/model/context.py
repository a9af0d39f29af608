"""The `ctx` argument of a body's forward pass: everything that it needs besides its input."""

from collections.abc import Hashable
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lm.model.cache import Cache
from lm.model.hooks import RECORDED_ATTENTION, RECORDED_LAYER, Hook, Intervention


@dataclass(frozen=True)
class ForwardContext:
    """The optional inputs of one forward pass. With none set, it is a plain causal pass."""

    output_positions: Tensor | None = None  # [batch, outputs] the only positions that need logits
    documents: Tensor | None = None  # [batch, time] ids; a token attends only within its document
    cache: Cache | None = None  # holds the previous tokens; this pass's tokens are appended
    # [batch, past_length + time] what ALiBi or the position embedding uses in place of 0, 1, 2, ...
    position_ids: Tensor | None = None
    # Each hook point applies these in turn: lookup tables, interventions, and observers (traces).
    tables: Hook | None = None
    interventions: tuple[Intervention, ...] = ()
    observers: tuple[Hook, ...] = ()
    row_dropout: Tensor | None = None  # [batch, time, tables] a factor on each table's rows
    dropout: float = 0.0  # the probability, which is zero outside training
    sparse_gradients: bool = False  # whether gradients may hold only the rows that are used
    visit: int = 0  # how many times this pass has already applied the current layer

    @property
    def past_length(self) -> int:
        return self.cache.length if self.cache else 0

    @property
    def is_observed(self) -> bool:
        """Whether the pass must compute every hook point, such as the attention patterns."""
        return bool(self.interventions or self.observers)

    def hook_point(self, name: str, x: Tensor) -> Tensor:
        """Expose x [batch, time, ...] under `name`. With no hook, it is returned unchanged."""
        if self.tables:
            x = self.tables(name, x)
        for intervention in self.interventions:
            x = intervention.apply(name, x, self.past_length)
        for observer in self.observers:
            x = observer(name, x)
        return x

    def hook_heads(self, name: str, x: Tensor) -> Tensor:
        """Expose each head of x [batch, heads, time, ...], with its index in place of "{}"."""
        if not self.is_observed:
            return x
        heads = [self.hook_point(name.format(n), head) for n, head in enumerate(x.unbind(1))]
        return torch.stack(heads, 1)

    def apply_dropout(self, x: Tensor) -> Tensor:
        """Apply the run's `--dropout` to x in training, and return x unchanged otherwise."""
        return F.dropout(x, self.dropout) if self.dropout else x

    def record_layer(self, x: Tensor) -> None:
        """Add a layer's output to `trace.hidden`, in a body that has no `residual` hook points."""
        self.hook_point(RECORDED_LAYER, x)

    def record_attention(self, weights: Tensor) -> None:
        """Add weights [batch, heads, query, key] that cannot be changed to `trace.attention`."""
        self.hook_point(RECORDED_ATTENTION, weights)

    def with_cache(self, layer: nn.Module, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """Return a layer's keys and values [batch, heads, time, size], after any cached ones."""
        return (k, v) if self.cache is None else self.cache.extend(self.cache_key(layer), k, v)

    def cache_key(self, name: Hashable) -> Hashable:
        """Return the key of a layer's state. A layer that is applied again has another."""
        return (name, self.visit) if self.visit else name

    def positions(self, x: Tensor) -> Tensor:
        """Return each token's position in its sequence, [batch or 1, past_length + time].

        `x` is [batch, time, ...]. The cache's left padding gets negative positions.
        """
        indices = torch.arange(self.past_length + x.shape[1], device=x.device)[None]
        padding = self.cache.padding if self.cache else None
        return indices if padding is None else indices - padding

    def select(self, x: Tensor) -> Tensor:
        """Keep only `output_positions` of x [batch or 1, time, ...], or all of x if it is unset.

        A task scores only its answer, so the last layer can skip every other position.
        """
        if self.output_positions is None:
            return x
        rows = torch.arange(len(x), device=x.device)[:, None]
        return x[rows, self.output_positions]

    def for_layer(self, index: int, layers: int, visit: int = 0) -> "ForwardContext":
        """Return a layer's context. Only the last may skip positions."""
        output_positions = self.output_positions if index == layers - 1 else None
        if output_positions is self.output_positions and visit == self.visit:
            return self
        return replace(self, output_positions=output_positions, visit=visit)
