"""The sparse universal body. Its Q, K and W hold only zeros and ones, so indexing applies them.

The residual stream is a row of blocks, which lm/bodies/universal_layout.py lists.
"""

from typing import override

import torch
from torch import Tensor, nn

from lm.bodies.attention_only import RandomUniversal
from lm.bodies.universal_layout import Layout
from lm.model.body import Footprint
from lm.model.config import ModelConfig


class SparseLayer(nn.Module):
    """Each head sums its query blocks and its key blocks, and moves the blocks on its paths."""

    # The indices of the query, key and value blocks, each group ordered by head. Saved runs
    # include this buffer's name in their digest.
    wanted: Tensor

    def __init__(self, config: ModelConfig, index: int) -> None:
        super().__init__()
        self.heads, self.gain = config.heads, config.scales.query_key
        blocks = Layout.of(config).blocks
        self.blocks_shape = len(blocks), config.head_width
        groups: dict[str, list[int]] = {"query": [], "key": [], "value": []}
        for head in range(self.heads):
            for number, block in enumerate(blocks):
                if len(block.path) > index and block.path[index] == head:
                    groups["value"].append(number)
                elif len(block.path) == index and block.head == head:
                    groups[block.role].append(number)
        self.group_sizes = [len(group) for group in groups.values()]
        indices = groups["query"] + groups["key"] + groups["value"]
        self.register_buffer("wanted", torch.tensor(indices))

    def project(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return queries, keys and values, each [batch, time, heads, size]."""
        blocks = x.unflatten(2, self.blocks_shape).index_select(2, self.wanted)
        q, k, v = (
            group.unflatten(2, (self.heads, -1)) for group in blocks.split(self.group_sizes, 2)
        )
        return self.gain * q.sum(3), self.gain * k.sum(3), v.flatten(3)

    def combine(self, attended: Tensor) -> Tensor:
        """Put each value block back in its own columns, with zeros in all the others."""
        batch, time = attended.shape[:2]
        blocks = attended.reshape(batch, time, -1, self.blocks_shape[1])
        value_indices = self.wanted[-self.group_sizes[2] :]
        output = blocks.new_zeros(batch, time, *self.blocks_shape)
        return output.index_copy_(2, value_indices, blocks).flatten(2)


class SparseUniversal(RandomUniversal):
    description = "sparse universal"
    layer_class = SparseLayer

    @classmethod
    @override
    def footprint(cls, config: ModelConfig) -> Footprint:
        return super().footprint(config)._replace(weights=0)
