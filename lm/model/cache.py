"""The KV cache, or any other state that a body keeps between tokens while it generates."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor


class KeysAndValues(NamedTuple):
    """Each is [batch, heads, capacity, head_size], and is filled up to the cache's length."""

    keys: Tensor
    values: Tensor


@dataclass
class Cache:
    """Each layer's state for one sequence, or for a left-padded batch of them."""

    capacity: int
    length: int = 0  # the number of tokens seen, padding included
    states: dict[Any, Any] = field(default_factory=dict)  # usually keyed by the layer
    padding: Tensor | None = None  # [batch, 1] the number of empty positions before each sequence

    def extend(self, layer: Hashable, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Append a layer's keys and values [batch, heads, time, head_size]; return all so far."""
        if layer not in self.states:
            self.states[layer] = KeysAndValues(self._allocate(keys), self._allocate(values))
        all_keys, all_values = self.states[layer]
        time = keys.shape[2]
        all_keys.narrow(2, self.length, time).copy_(keys)
        all_values.narrow(2, self.length, time).copy_(values)
        return all_keys[:, :, : self.length + time], all_values[:, :, : self.length + time]

    def split_rows(self, row_count: int) -> list["Cache"]:
        """Return a view of each sequence without its padding, to be passed to `join`."""
        paddings = [0] * row_count if self.padding is None else self.padding[:, 0].tolist()
        return [self._get_row(index, padding) for index, padding in enumerate(paddings)]

    def _get_row(self, index: int, padding: int) -> "Cache":
        rows = slice(index, index + 1)
        states = {
            name: KeysAndValues(*(x[rows, :, padding:] for x in state))
            if isinstance(state, KeysAndValues)
            else state[rows]
            for name, state in self.states.items()
        }
        return Cache(self.capacity, self.length - padding, states)

    @staticmethod
    def join(rows: Sequence["Cache"], device: torch.device) -> "Cache":
        """Batch the caches of single sequences, padding the shorter ones on the left.

        A state that was not made by `extend` must be one tensor with the batch first.
        """
        joined = Cache(rows[0].capacity, max(row.length for row in rows))
        paddings = [joined.length - row.length for row in rows]
        if any(paddings):
            joined.padding = torch.tensor(paddings, device=device)[:, None]

        def pad_and_stack(tensors: Sequence[Tensor]) -> Tensor:
            stacked = joined._allocate(tensors[0].expand(len(rows), -1, -1, -1))
            for target, tensor, padding in zip(stacked, tensors, paddings, strict=True):
                target[:, :padding] = 0
                target[:, padding : joined.length] = tensor[0, :, : joined.length - padding]
            return stacked

        for name, first in rows[0].states.items():
            states = [row.states[name] for row in rows]
            if isinstance(first, KeysAndValues):
                joined.states[name] = KeysAndValues(*map(pad_and_stack, zip(*states, strict=True)))
            else:
                joined.states[name] = torch.cat(states)
        return joined

    def _allocate(self, like: Tensor) -> Tensor:
        batch, heads, _, head_size = like.shape
        return like.new_empty(batch, heads, self.capacity, head_size)
