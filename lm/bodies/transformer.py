"""A decoder-only transformer body: pre-norm blocks of attention and an MLP.

`ctx.hook_point` is where traces, interventions and lookup tables attach; otherwise it is the
identity. So is `ctx.select`, except in the last block when only some positions need logits.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar, override

import torch
from torch import Tensor, nn

from lm.bodies.attention_bias import attention_bias
from lm.bodies.induction_head import use_induction_as_last_head
from lm.errors import UserError
from lm.model.body import Body, Footprint, Initializer
from lm.model.config import ModelConfig
from lm.model.context import ForwardContext
from lm.model.kernels import fast_attention, gelu
from lm.model.monarch import MonarchLinear, find_monarch_grid, make_orthogonal_blocks


class Attention(nn.Module):
    alibi_slopes: Tensor

    def __init__(self, config: ModelConfig, layer: int) -> None:
        super().__init__()
        self.name, self.heads = f"blocks.{layer}", config.heads
        self.induction_head = config.induction_head if layer == 0 else None
        self.norm = make_norm(config)
        self.query, self.key, self.value, self.out = (
            make_linear(config, config.width, config.width) for _ in range(4)
        )
        slopes = config.alibi_slopes or (0.0,)
        if self.induction_head:  # it must see the whole context, so it gets no distance penalty
            slopes = (*(config.alibi_slopes[:-1] or (0.0,) * (config.heads - 1)), 0.0)
        self.register_buffer("alibi_slopes", torch.tensor(slopes), persistent=False)

    def forward(self, x: Tensor, ctx: ForwardContext) -> Tensor:
        x = self.norm(x)
        q = self.heads_of("query", ctx.select(x), ctx)
        k, v = self.heads_of("key", x, ctx), self.heads_of("value", x, ctx)
        bias = attention_bias(x, self.alibi_slopes, ctx)  # the causal mask, plus any ALiBi penalty
        if self.induction_head:
            q, k, v, bias = use_induction_as_last_head(self.induction_head, q, k, v, bias, ctx)
        k, v = ctx.with_cache(self, k, v)
        if ctx.is_observed:
            pattern = (q @ k.mT / math.sqrt(q.shape[-1]) + bias).softmax(-1)
            pattern = ctx.apply_dropout(pattern)
            y = ctx.hook_heads(self.name + ".head.{}.pattern", pattern) @ v
        else:
            y = fast_attention(q, k, v, bias, ctx.dropout)  # the same, without keeping the pattern
        return self.merge_heads(y, ctx)

    def heads_of(self, projection: str, x: Tensor, ctx: ForwardContext) -> Tensor:
        """Project [batch, time, width] to queries, keys or values [batch, heads, time, size]."""
        y = ctx.hook_point(f"{self.name}.{projection}", getattr(self, projection)(x))
        return y.view(*y.shape[:2], self.heads, -1).transpose(1, 2)

    def merge_heads(self, y: Tensor, ctx: ForwardContext) -> Tensor:
        """Project the heads' outputs [batch, heads, time, size] back to [batch, time, width]."""
        y = ctx.hook_heads(self.name + ".head.{}", y).transpose(1, 2).flatten(2)
        return self.out(ctx.hook_point(f"{self.name}.heads", y))


class MLP(nn.Module):
    def __init__(self, config: ModelConfig, layer: int) -> None:
        super().__init__()
        self.name, self.activation = f"blocks.{layer}.mlp", config.activation
        self.norm = make_norm(config)
        self.up = make_linear(config, config.width, config.mlp_width)
        self.down = make_linear(config, config.mlp_width, config.width)

    def forward(self, x: Tensor, ctx: ForwardContext) -> Tensor:
        x = self.up(self.norm(ctx.hook_point(f"{self.name}.input", x)))
        if self.activation != "none":
            x = gelu(x, tanh=self.activation == "gelu-tanh")
        return self.down(ctx.hook_point(f"{self.name}.activations", x))


class Block(nn.Module):
    def __init__(
        self, config: ModelConfig, layer: int, attention: nn.Module, mlp: nn.Module
    ) -> None:
        super().__init__()
        self.name = f"blocks.{layer}"
        self.attention, self.mlp = attention, mlp

    def forward(self, x: Tensor, ctx: ForwardContext) -> Tensor:
        update = ctx.hook_point(f"{self.name}.attention", self.attention(x, ctx))
        x = ctx.select(x) + ctx.apply_dropout(update)
        x = x + ctx.apply_dropout(ctx.hook_point(f"{self.name}.mlp", self.mlp(x, ctx)))
        return ctx.hook_point(f"{self.name}.residual", x)


class Transformer(Body):
    """A subclass may replace `Attention`, `MLP` or `Block`, or override `layer_order`."""

    Attention: ClassVar[Any] = Attention
    MLP: ClassVar[Any] = MLP
    Block: ClassVar[Any] = Block
    uses_cache = True  # it has a KV cache
    joins_caches = True  # which can batch sequences of different lengths
    selects_outputs = True  # its last block skips the positions that need no logits
    min_layers = 0

    def __init_subclass__(cls) -> None:
        # So that a subclass's layers see every position, unless it says that they need not.
        cls.selects_outputs = vars(cls).get("selects_outputs", False)

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        self.blocks = nn.ModuleList(
            self.Block(config, layer, self.Attention(config, layer), self.MLP(config, layer))
            for layer in range(config.layers)
        )
        self.norm = make_norm(config)

    @override
    def forward(self, x: Tensor, ctx: ForwardContext) -> Tensor:
        order = list(self.layer_order())
        if self.blocks and not (order and set(order) <= set(range(len(self.blocks)))):
            raise UserError(
                f"layer_order must list blocks below --layers {len(self.blocks)}: {order}."
            )
        for depth, layer in enumerate(order):
            x = self.blocks[layer](x, ctx.for_layer(depth, len(order), order[:depth].count(layer)))
        return self.norm(x if order else ctx.select(x))

    def layer_order(self) -> Sequence[int]:
        """Return the indices of the blocks to apply, in turn. A block may be repeated."""
        return range(len(self.blocks))

    @override
    def final_norm(self, x: Tensor) -> Tensor:
        return self.norm(x)

    @override
    def initializers(self) -> dict[str, Initializer]:
        scales = self.config.scales
        gains = {
            "query": scales.query_key,
            "key": scales.query_key,
            "value": scales.value,
            "out": scales.attention_out,
            "up": scales.mlp_in,
            "down": scales.mlp_out,
        }
        dense = {name: self.matrix(gain) for name, gain in gains.items()}
        if self.config.head_gains:
            dense["query"] = dense["key"] = scale_heads(dense["key"], self.config.head_gains)
        return {
            "*.bias": self.constant(0),
            "*norm.weight": self.constant(1),
            **{f"*.{name}.weight": initializer for name, initializer in dense.items()},
            # A Monarch matrix has two block-diagonal factors in place of `weight`.
            **{f"*.{name}.columns": make_orthogonal_blocks(gain) for name, gain in gains.items()},
            "*.rows": make_orthogonal_blocks(1),
        }

    @override
    def parts(self) -> dict[str, tuple[str, ...]]:
        query_key, value_out = ("*.query.*", "*.key.*"), ("*.value.*", "*.out.*")
        return {
            "attention": (*query_key, *value_out),
            "query-key": query_key,
            "value-out": value_out,
            "mlp": ("*.up.*", "*.down.*"),
            "norms": ("*norm.*",),
            **{f"blocks.{layer}": (f"blocks.{layer}.*",) for layer in range(len(self.blocks))},
        }

    @override
    def summary(self) -> str:
        config = self.config
        features = {
            "Monarch matrices": config.matrices == "monarch",
            "ALiBi": config.alibi_slopes,
            "heads from flat to sharp": config.head_gains,
            "an induction head": config.induction_head,
        }
        return ", ".join([f"MLP width {config.mlp_width}", *filter(features.get, features)])

    @classmethod
    @override
    def configure(cls, config: ModelConfig) -> ModelConfig:
        if config.width % config.heads:
            raise UserError(f"--width {config.width} must be a multiple of --heads {config.heads}.")
        if config.matrices == "monarch" and not find_monarch_grid(config.width):
            config = replace(config, matrices="orthogonal")
        if not cls.needs_positions:  # it encodes order itself, which would upset an induction head
            config = replace(config, learned_positions=False, alibi_slopes=(), induction_head=None)
        return config if config.heads > 1 else replace(config, induction_head=None)

    @classmethod
    @override
    def paper_config(cls, config: ModelConfig) -> ModelConfig:
        return config.as_gpt2()

    @classmethod
    @override
    def footprint(cls, config: ModelConfig) -> Footprint:
        width, layers = config.width, config.layers
        block_sizes = config.matrices == "monarch" and find_monarch_grid(width)
        per_row = 6 * sum(block_sizes) if block_sizes else 4 * width + 2 * config.mlp_width
        return Footprint(
            weights=layers * width * per_row,
            activations=layers * (6 * width + config.mlp_width) + config.heads * config.context,
        )


class Linearized(Transformer):
    """A baseline in which attention is a uniform average and the MLP has no activation."""

    description = "linearized"
    selects_outputs = True
    trainable = False

    @classmethod
    @override
    def configure(cls, config: ModelConfig) -> ModelConfig:
        config = replace(super().configure(config), activation="none", induction_head=None)
        return replace(config, scales=replace(config.scales, query_key=0))


def make_norm(config: ModelConfig) -> nn.LayerNorm:
    return nn.LayerNorm(config.width, elementwise_affine=config.affine_norms)


def make_linear(config: ModelConfig, in_features: int, out_features: int) -> nn.Module:
    if config.matrices == "monarch" and in_features == out_features:
        return MonarchLinear(config.width)
    return nn.Linear(in_features, out_features, bias=config.bias)


def scale_heads(initializer: Initializer, gains: tuple[float, ...]) -> Initializer:
    """Wrap an initialiser so that each head's rows are multiplied by that head's gain."""

    def initialize(key: str, shape: torch.Size) -> Tensor:
        factors = torch.tensor(gains).repeat_interleave(shape[0] // len(gains))
        # Every seeded weight is a value that bfloat16 holds exactly.
        return (factors[:, None] * initializer(key, shape)).bfloat16().float()

    return initialize
