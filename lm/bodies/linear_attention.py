"""Linear attention: a transformer without the softmax (Katharopoulos et al., 2020).

An attention weight is the dot product of positive features of the query and the key, so past keys
and values can be summed into a state of constant size. If the recipe has ALiBi slopes, each head's
state decays by its slope, as in RetNet.
"""

from dataclasses import replace
from typing import override

import torch.nn.functional as F
from torch import Tensor

from lm.bodies.transformer import Attention, Transformer
from lm.model.config import ModelConfig
from lm.model.context import ForwardContext
from lm.model.recurrence import make_decay_matrix, run_recurrence

EPSILON = 1e-6


class LinearMixer(Attention):
    @override
    def forward(self, x: Tensor, ctx: ForwardContext) -> Tensor:
        x = self.norm(x)
        q, k, v = (self.heads_of(projection, x, ctx) for projection in ("query", "key", "value"))
        q, k = F.elu(q) + 1, F.elu(k) + 1
        log_decay = -self.alibi_slopes[None, :, None].expand(-1, self.heads, x.shape[1])
        if ctx.is_observed:
            weights = q @ k.mT * make_decay_matrix(log_decay)
            ctx.record_attention(weights / (weights.sum(3, keepdim=True) + EPSILON))
        # An extra value feature that is always 1 accumulates the sum of the weights.
        sums = run_recurrence(self, q, k, F.pad(v, (0, 1), value=1), log_decay, ctx)
        values, normalizer = sums.split(v.shape[3], 3)
        y = ctx.select((values / (normalizer + EPSILON)).transpose(1, 2))
        return self.merge_heads(y.transpose(1, 2), ctx)


class LinearAttention(Transformer):
    description = "linear attention"
    Attention = LinearMixer
    selects_outputs = True

    @override
    def summary(self) -> str:
        return "linear attention" + (
            ", with a decay for each head" if self.config.alibi_slopes else ""
        )

    @classmethod
    @override
    def configure(cls, config: ModelConfig) -> ModelConfig:
        return replace(super().configure(config), induction_head=None)
