"""A model's lookup tables, as a hook on its forward pass. lm/model/table_specs.py lists them."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lm.model.config import ModelConfig
from lm.model.context import ForwardContext
from lm.model.hooks import Hook
from lm.model.kernels import to_autocast_dtype

PREVIOUS_TOKEN = "previous token"  # its key in the cache


class LookupTables(nn.ParameterDict):
    """The tables, under names such as "bigram" and "value_0". All of them start at zero."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.layout = config.table_layout
        for name, table in self.layout.items():
            self[name] = nn.Parameter(torch.empty(table.num_rows, config.width))

    def hook(self, tokens: Tensor, ctx: ForwardContext) -> Hook:
        """Return the hook that applies each table's rows for tokens [batch, time]."""
        previous = shift_tokens(tokens, ctx)
        look_up = SparseLookup.apply if ctx.sparse_gradients else scale_rows

        def apply_tables(hook_point: str, x: Tensor) -> Tensor:
            for number, (name, (_, spec, num_rows)) in enumerate(self.layout.items()):
                if spec.hook_point == hook_point:
                    factors = None if ctx.row_dropout is None else ctx.row_dropout[..., number]
                    rows = look_up(
                        self[name], spec.get_row_indices(num_rows, tokens, previous), factors
                    )
                    x = spec.apply(x, ctx.hook_point(f"tables.{name}", rows))
            return x

        return apply_tables


def is_table(weight_name: str) -> bool:
    """Return whether this name from `Network.named_parameters` is a lookup table's."""
    return weight_name.startswith("tables.")


def scale_rows(table: Tensor, indices: Tensor, factors: Tensor | None) -> Tensor:
    """Return the table's rows at indices [batch, time], each multiplied by its dropout factor."""
    rows = to_autocast_dtype(F.embedding(indices, table))
    return rows if factors is None else rows * factors[..., None].to(rows.dtype)


class SparseLookup(torch.autograd.Function):
    """`scale_rows`, with a sparse gradient that holds each used row once.

    Coalescing the gradient of `F.embedding(..., sparse=True)` gives the same, but far more slowly.
    """

    @staticmethod
    def forward(ctx: Any, table: Tensor, indices: Tensor, factors: Tensor | None) -> Tensor:
        ctx.save_for_backward(indices, factors)
        ctx.table_shape = table.shape
        return scale_rows(table, indices, factors)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        indices, factors = ctx.saved_tensors
        ascending, order = indices.flatten().sort(stable=True)
        rows, counts = ascending.unique_consecutive(return_counts=True)
        sums = F.embedding_bag(  # each bag is the positions that read one row
            order,
            grad.flatten(0, 1).float(),
            offsets=counts.cumsum(0) - counts,
            mode="sum",
            per_sample_weights=None if factors is None else factors.flatten()[order],
        )
        gradient = torch.sparse_coo_tensor(
            rows[None], sums, ctx.table_shape, is_coalesced=True, check_invariants=False
        )
        return gradient, None, None


def shift_tokens(tokens: Tensor, ctx: ForwardContext) -> Tensor:
    """Return the token before each of tokens [batch, time], or 0 at the start of a document."""
    states = ctx.cache.states if ctx.cache else {}
    before = states.get(PREVIOUS_TOKEN, torch.zeros_like(tokens[:, :1]))
    states[PREVIOUS_TOKEN] = tokens[:, -1:].clone()
    previous = torch.cat([before, tokens[:, :-1]], 1)
    if ctx.documents is None:
        return previous
    return previous * (ctx.documents == ctx.documents.roll(1, 1))
