"""Monarch matrices (Dao et al., 2022): dense matrices that are cheap to multiply by.

Arrange a * b features as a grid, then mix within each row and within each column. Every output
depends on every input, at a cost of a + b multiply-adds for each feature in place of a * b.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lm.model import seeded
from lm.model.body import Initializer
from lm.model.kernels import to_autocast_dtype

# Up to this width, multiplying by the equivalent dense matrix is faster in bfloat16. A GPU uses it
# at any width, since it takes one product in place of two and their copies.
MAX_DENSE_WIDTH = 192


def find_monarch_grid(width: int) -> tuple[int, int] | None:
    """Return the squarest grid of `width` features with even sides, or None if there is none.

    The sides must be even for `seeded.orthogonal`.
    """
    for rows in range(math.isqrt(width) // 2 * 2, 0, -2):
        if width % (2 * rows) == 0:
            return rows, width // rows
    return None


class MonarchLinear(nn.Module):
    """A replacement for a square `nn.Linear` without bias."""

    bias = None

    def __init__(self, width: int) -> None:
        super().__init__()
        if (grid := find_monarch_grid(width)) is None:
            raise ValueError(f"a width of {width} cannot be laid out in blocks")
        self.in_features = self.out_features = width
        a, b = grid
        self.rows = nn.Parameter(torch.empty(a, b, b))
        self.columns = nn.Parameter(torch.empty(b, a, a))

    def forward(self, x: Tensor) -> Tensor:
        if not x.is_cpu or (x.dtype == torch.bfloat16 and self.in_features <= MAX_DENSE_WIDTH):
            return F.linear(x, self.weight)
        if x.requires_grad and not self.rows.requires_grad:
            return FrozenMonarchMatmul.apply(to_autocast_dtype(x), self.rows, self.columns)
        return monarch_matmul(x, self.rows, self.columns)

    @property
    def weight(self) -> Tensor:
        """Return the equivalent dense matrix [out, in]."""
        return torch.einsum("jki,ijl->jkil", self.columns, self.rows).flatten(2).flatten(0, 1)


def monarch_matmul(x: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    if x.numel() == x.shape[-1]:  # one token: row vectors are four times as fast as columns
        mixed = torch.bmm(x.reshape(len(rows), 1, -1), rows.mT)  # [a, 1, b]
        return torch.bmm(mixed.permute(2, 1, 0).contiguous(), columns.mT).view(x.shape)

    def pack(y: Tensor) -> Tensor:
        # The bfloat16 kernels would copy a strided input themselves, and far more slowly.
        return y.contiguous() if y.dtype == torch.bfloat16 else y

    grids = pack(x.flatten(0, -2).unflatten(1, rows.shape[:2]).transpose(0, 1))  # [a, tokens, b]
    mixed = pack((rows @ grids.mT).transpose(0, 1))  # [b, a, tokens]
    return (mixed.mT @ columns.mT).transpose(0, 1).reshape(x.shape)


class FrozenMonarchMatmul(torch.autograd.Function):
    """`monarch_matmul` with a faster backward pass, for factors that need no gradient.

    The transpose is a Monarch matrix too, so applying it directly saves autograd two copies.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
        ctx.factors = rows.to(x.dtype), columns.to(x.dtype)
        return monarch_matmul(x, *ctx.factors)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        rows, columns = ctx.factors
        return monarch_matmul(grad, columns.mT, rows.mT), None, None


def make_orthogonal_blocks(gain: float) -> Initializer:
    """Return an initializer for one Monarch factor, with each block orthogonal times `gain`."""

    def draw(key: str, shape: torch.Size) -> Tensor:
        count, size, _ = shape
        std = gain / math.sqrt(size)
        return torch.stack([seeded.orthogonal(f"{key}/{n}", size, size, std) for n in range(count)])

    return draw
