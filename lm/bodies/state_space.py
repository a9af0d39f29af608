"""A selective state-space model, after Mamba-2 (Dao and Gu, 2024), with an MLP in each block.

Each token sets its own step size: a larger step adds more of the token to the state, and forgets
more of what was there. Mamba's B, C and x have their attention names here: key, query and value.
"""

from dataclasses import replace
from typing import override

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lm.bodies.transformer import Transformer, make_linear, make_norm
from lm.model.body import Initializer
from lm.model.config import ModelConfig
from lm.model.context import ForwardContext
from lm.model.monarch import make_orthogonal_blocks
from lm.model.recurrence import run_recurrence

STATE_SIZE = 32
KERNEL_SIZE = 4
DECAY_OCTAVES = 8  # the last head starts out forgetting 2 ** 8 times more slowly than the first


class SelectiveMixer(nn.Module):
    def __init__(self, config: ModelConfig, layer: int) -> None:
        super().__init__()
        width, self.heads = config.width, config.heads
        self.norm = make_norm(config)
        self.convolution = nn.Parameter(torch.empty(KERNEL_SIZE, width))
        self.query, self.key = (nn.Linear(width, STATE_SIZE, config.bias) for _ in range(2))
        self.value, self.gate, self.out = (make_linear(config, width, width) for _ in range(3))
        self.step = nn.Linear(width, config.heads, config.bias)
        self.log2_rates = nn.Parameter(torch.empty(config.heads))

    def forward(self, x: Tensor, ctx: ForwardContext) -> Tensor:
        x = self.norm(x)
        convolved = self.convolve(x, ctx)
        q, k = (F.silu(project(convolved))[:, None] for project in (self.query, self.key))
        v = F.silu(self.value(convolved)).unflatten(2, (self.heads, -1)).transpose(1, 2)
        step = F.softplus(self.step(x)).mT  # [batch, heads, time]
        log_decay = -step * self.log2_rates.exp2()[:, None]
        from_state = (
            run_recurrence(self, q, k, step[..., None] * v, log_decay, ctx) / STATE_SIZE**0.5
        )
        y = ctx.select((from_state + v).transpose(1, 2))
        gated = y * F.silu(self.gate(ctx.select(x))).view(y.shape)
        return self.out(F.rms_norm(gated, y.shape[3:], eps=1e-5).flatten(2))

    def convolve(self, x: Tensor, ctx: ForwardContext) -> Tensor:
        """Apply a causal depthwise convolution that does not cross document boundaries."""
        states, time = ctx.cache.states if ctx.cache else {}, x.shape[1]
        history = states.get((self, "inputs"), x.new_zeros(len(x), KERNEL_SIZE - 1, x.shape[2]))
        padded, kernel = torch.cat([history, x], 1), self.convolution.to(x.dtype)
        states[self, "inputs"] = padded[:, time:]
        mixed = kernel[0] * x
        for lag in range(1, KERNEL_SIZE):
            lagged = padded.narrow(1, KERNEL_SIZE - 1 - lag, time)
            if ctx.documents is not None:
                lagged = lagged * (ctx.documents == ctx.documents.roll(lag, 1))[..., None]
            mixed = mixed.addcmul(kernel[lag], lagged)
        return mixed


class StateSpace(Transformer):
    description = "state space"
    Attention = SelectiveMixer
    selects_outputs = True

    @override
    def initializers(self) -> dict[str, Initializer]:
        return super().initializers() | {
            "*.convolution": self.normal(KERNEL_SIZE**-0.5),
            "*.gate.weight": self.matrix(),
            "*.gate.columns": make_orthogonal_blocks(1),
            "*.step.weight": self.matrix(),
            "*.log2_rates": _make_log2_rates,
        }

    @override
    def parts(self) -> dict[str, tuple[str, ...]]:
        gates = ("*.gate.*", "*.step.*", "*.log2_rates")
        parts = super().parts()
        return parts | {"attention": (*parts["attention"], *gates, "*.convolution"), "gates": gates}

    @override
    def summary(self) -> str:
        return f"a selective state-space model, state size {STATE_SIZE}"

    @classmethod
    @override
    def configure(cls, config: ModelConfig) -> ModelConfig:
        return replace(
            super().configure(config), alibi_slopes=(), head_gains=(), induction_head=None
        )


def _make_log2_rates(key: str, shape: torch.Size) -> Tensor:
    """Space the heads' decay rates evenly on a log scale."""
    (heads,) = shape
    return (torch.arange(heads) * -DECAY_OCTAVES / max(1, heads - 1)).bfloat16().float()
