"""An attention-only transformer: X <- sum over heads of softmax(mask + X Q (X K)^T) X W.

Narrow and trained, it is a "target" for the universal compiler. Wide and frozen, it is the random
universal body, which can simulate every target of one shape. See docs/universal.md.
"""

from dataclasses import replace
from typing import Any, ClassVar, override

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lm.bodies.universal_layout import Layout
from lm.errors import require_range
from lm.model.body import Body, Footprint, Initializer
from lm.model.config import ModelConfig
from lm.model.context import ForwardContext

MAX_LAYERS = 64


class DenseLayer(nn.Module):
    """One layer's Q, K and W. `value` holds every head's W, and is applied after attention."""

    def __init__(self, config: ModelConfig, index: int) -> None:
        super().__init__()
        self.heads = config.heads
        self.query = nn.Linear(config.width, config.heads * config.head_width, bias=False)
        self.key = nn.Linear(config.width, config.heads * config.head_width, bias=False)
        self.value = nn.Linear(config.heads * config.width, config.width, bias=False)

    def project(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return queries, keys and values, each [batch, time, heads or 1, size]."""
        q = self.query(x).unflatten(2, (self.heads, -1))
        k = self.key(x).unflatten(2, (self.heads, -1))
        return q, k, x[:, :, None]

    def combine(self, attended: Tensor) -> Tensor:
        """Sum the heads' outputs: [batch, time, heads, size] -> [batch, time, width]."""
        return self.value(attended.flatten(2))


class AttentionOnly(Body):
    description = "attention only"
    default_mode = "trained"
    accepts_wiring = uses_cache = selects_outputs = True
    layer_class: ClassVar[Any] = DenseLayer

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        self.layers: Any = nn.ModuleList(self.layer_class(config, n) for n in range(config.layers))

    @override
    def forward(self, x: Tensor, ctx: ForwardContext) -> Tensor:
        key_positions = torch.arange(ctx.past_length + x.shape[1], device=x.device)
        query_positions = key_positions[ctx.past_length :].expand(len(x), -1)
        for index, layer in enumerate(self.layers):
            select = ctx.for_layer(index, len(self.layers)).select
            q, k, v = layer.project(self.norm(x))
            q, k, v = (t.transpose(1, 2) for t in (select(q), k, v))
            k, v = ctx.with_cache(layer, k, v)
            is_future = key_positions > select(query_positions)[:, None, :, None]
            weights = (q @ k.mT).masked_fill(is_future, -torch.inf).softmax(3)
            weights = ctx.apply_dropout(weights)
            weights = ctx.hook_heads(f"blocks.{index}.head.{{}}.pattern", weights)
            attended = ctx.hook_heads(f"blocks.{index}.head.{{}}", weights @ v)
            update = ctx.hook_point(
                f"blocks.{index}.attention", layer.combine(attended.transpose(1, 2))
            )
            update = ctx.apply_dropout(update)
            x = update if self.config.wiring == "plain" else select(x) + update
            x = ctx.hook_point(f"blocks.{index}.residual", x)
        return self.norm(x)

    def norm(self, x: Tensor) -> Tensor:
        return F.layer_norm(x, x.shape[-1:]) if self.config.wiring == "residual-norm" else x

    final_norm = norm

    @override
    def initializers(self) -> dict[str, Initializer]:
        query_key = self.matrix(self.config.scales.query_key)
        value = self.matrix(self.config.scales.value)
        return {"*.query.weight": query_key, "*.key.weight": query_key, "*.value.weight": value}

    @override
    def parts(self) -> dict[str, tuple[str, ...]]:
        return {
            "attention": ("*",),
            "query-key": ("*.query.*", "*.key.*"),
            "value-out": ("*.value.*",),
            **{f"blocks.{index}": (f"layers.{index}.*",) for index in range(len(self.layers))},
        }

    @override
    def summary(self) -> str:
        return f"queries of {self.config.head_width}, {self.config.wiring} wiring"

    @classmethod
    @override
    def configure(cls, config: ModelConfig) -> ModelConfig:
        require_range("--layers", config.layers, 1, MAX_LAYERS)
        return replace(super().configure(config), matrices="normal", head_width=config.width)

    @classmethod
    @override
    def footprint(cls, config: ModelConfig) -> Footprint:
        return Footprint(
            weights=config.layers * config.heads * config.width**2,
            activations=2 * config.layers * config.width + config.heads * config.context,
        )


class RandomUniversal(AttentionOnly):
    """A frozen attention-only body, wide enough to simulate any target of the configured shape."""

    description = "universal"
    default_mode = "random"
    trainable = False

    @classmethod
    @override
    def configure(cls, config: ModelConfig) -> ModelConfig:
        """Take the configured width as the target's, and derive the body's own width from it."""
        target = super().configure(config)
        return replace(target, width=Layout.of(target).width)

    @classmethod
    @override
    def requested_width(cls, config: ModelConfig) -> int:
        return config.head_width
