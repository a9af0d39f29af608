"""The blocks of columns that make up a universal body's embedding. See docs/universal.md.

A path chooses one head in each layer. Attention multiplies a target's input from the left and its
weights multiply from the right, so the weights along every path can be applied in advance. Each
such product gets a block, and the body only has to send that block through the path's heads.
"""

import itertools
from dataclasses import dataclass
from typing import Literal, NamedTuple, Self

from lm.model.config import ModelConfig

SKIP = -1  # in a path, stands for the residual connection in place of a head


class Block(NamedTuple):
    """A group of `target_width` columns, which is read as a query, a key or part of the output."""

    role: Literal["query", "key", "out"]
    path: tuple[int, ...]  # the head that it goes through in each layer before it is read
    head: int = 0  # the head that reads a query or key, in the layer after the path ends

    @property
    def name(self) -> str:
        """Return a label such as "Q2.1 via 2": layer 2, head 1's query, via layer 1's head 2."""
        reader = f"{self.role[0].upper()}{len(self.path) + 1}.{self.head + 1}"
        steps = ", ".join("skip" if head == SKIP else str(head + 1) for head in self.path)
        return ("out" if self.role == "out" else reader) + (f" via {steps}" if steps else "")


@dataclass(frozen=True)
class Layout:
    """The shape of the targets that a universal body simulates, and the blocks that it needs."""

    heads: int
    layers: int
    target_width: int
    residual: bool = False

    @classmethod
    def of(cls, config: ModelConfig) -> Self:
        """Return a config's layout. LayerNorm is never exact, so it gets the narrower plain one."""
        return cls(config.heads, config.layers, config.head_width, config.wiring == "residual")

    @property
    def width(self) -> int:
        """Return the body's width, without listing the blocks, which may be too many to list."""
        choices = self.heads + self.residual
        query_key_blocks = 2 * self.heads * sum(choices**layer for layer in range(self.layers))
        return self.target_width * (query_key_blocks + choices**self.layers)

    @property
    def blocks(self) -> list[Block]:
        choices = [SKIP, *range(self.heads)] if self.residual else list(range(self.heads))
        query_key_blocks = [
            Block(role, path, head)
            for layer in range(self.layers)
            for role in ("query", "key")
            for head in range(self.heads)
            for path in itertools.product(choices, repeat=layer)
        ]
        full_paths = itertools.product(choices, repeat=self.layers)
        return query_key_blocks + [Block("out", path) for path in full_paths]
