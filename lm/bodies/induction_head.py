"""An induction head that is wired by hand and needs no training.

It finds where the last two tokens occurred before, and reads the token that followed them. Each
position's query is a code for its last two tokens, and its key is the previous position's code.
Equal codes have the largest dot product, whichever random projection produced them.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from lm.bodies.attention_bias import compute_distances
from lm.model.config import InductionHeadConfig
from lm.model.context import ForwardContext

GAP_LOGIT = -1e4  # finite, so that a further mask cannot leave a query with no key at all


def use_induction_as_last_head(
    config: InductionHeadConfig, q: Tensor, k: Tensor, v: Tensor, bias: Tensor, ctx: ForwardContext
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Replace the last head of q, k, v [batch, heads, time, head_size] and of their bias."""
    code, head_size = k[:, -1], k.shape[-1]
    positions = ctx.positions(code)
    is_first = positions == 0
    if ctx.documents is not None:
        is_first = is_first | (ctx.documents != ctx.documents.roll(1, 1))
    has_previous = ~is_first[:, ctx.past_length :, None]
    states = ctx.cache.states if ctx.cache else {}

    def shift_right(x: Tensor, name: str) -> Tensor:
        """Return x one position earlier. The cache stores its last position under `name`."""
        key = ctx.cache_key(name)
        before, states[key] = states.get(key, x[:, :1]), x[:, -1:]
        return torch.cat([before, x[:, :-1]], 1) * has_previous

    def replace_last_head(heads: Tensor, last: Tensor) -> Tensor:
        return torch.cat([heads[:, :-1], last[:, None].to(heads.dtype)], 1)

    if config.key_scale:
        code = code / (config.key_scale * math.sqrt(head_size))
    else:
        code = F.normalize(code, dim=-1)
    split = round(config.previous_token_fraction * head_size)
    bigram = torch.cat([shift_right(code[..., :split], "last key"), code[..., split:]], -1)
    q = replace_last_head(q, config.match_score * math.sqrt(head_size) * ctx.select(bigram))
    k = replace_last_head(k, shift_right(bigram, "last bigram"))
    v = replace_last_head(v, config.gain * v[:, -1] * has_previous)

    # The nearest tokens are masked, or "Tom, Tom," would be continued for ever.
    gap_bias = torch.where(compute_distances(positions, ctx) < config.gap, GAP_LOGIT, 0.0)
    # A document's first position is an attention sink with a zero value, so the head outputs
    # nothing when nothing matches.
    bias[:, -1] += torch.where(is_first[:, None], config.sink_score, gap_bias)
    return q, k, v, bias
