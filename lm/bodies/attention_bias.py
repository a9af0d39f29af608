"""The bias that is added to attention logits: the causal mask, and ALiBi's distance penalty."""

import torch
from torch import Tensor

from lm.model.context import ForwardContext


def attention_bias(x: Tensor, alibi_slopes: Tensor, ctx: ForwardContext) -> Tensor:
    """Return [batch or 1, heads or 1, query, key] for a layer whose input is x [batch, time, _].

    It is -slope * distance, or -inf where the key is later than the query, belongs to another
    document, or is padding. Given position ids, distance is their difference, and a key with a
    higher id than the query's is masked too.
    """
    positions = ctx.positions(x)
    distance = compute_distances(positions, ctx)
    is_masked = distance < 0
    if ctx.cache and ctx.cache.padding is not None:
        is_masked = is_masked | (positions < 0)[:, None]
    if ctx.position_ids is not None:
        distance = compute_distances(ctx.position_ids, ctx)
        is_masked = is_masked | (distance < 0)
    if ctx.documents is not None:
        is_masked = is_masked | (ctx.select(ctx.documents)[:, :, None] != ctx.documents[:, None])
    penalty = (alibi_slopes.view(-1, 1, 1) * distance.unsqueeze(1)).to(x.dtype)
    return -penalty.masked_fill(is_masked.unsqueeze(1), torch.inf)


def compute_distances(positions: Tensor, ctx: ForwardContext) -> Tensor:
    """Return how far each key lies before each query, [batch or 1, query, key]."""
    query_positions = ctx.select(positions[:, ctx.past_length :])
    return query_positions.unsqueeze(2) - positions.unsqueeze(1)
