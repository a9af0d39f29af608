"""The linear recurrence shared by linear attention and state-space models (Dao and Gu, 2024).

    state = decay * state + outer(key, value)        output = query @ state

Unrolled, this is attention without a softmax, with each key weighted by the decays since it. A
sequence is processed in chunks: by attention within a chunk, and through the state between them.
"""

import torch
from torch import Tensor, nn

from lm.model.context import ForwardContext

CHUNK_SIZE = 64
RESET_LOG_DECAY = -40.0  # erases the state; minus infinity would give NaN


def run_recurrence(
    layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, ctx: ForwardContext
) -> Tensor:
    """Run the recurrence on q, k, v [batch, heads, time, size] and log_decay [batch, heads, time].

    The state [batch, heads, key size, value size] is cached under the key `layer`. It is reset
    at the start of each document.
    """
    if ctx.documents is not None:
        starts = ctx.documents != ctx.documents.roll(1, 1)
        log_decay = torch.where(starts[:, None], RESET_LOG_DECAY, log_decay)
    states = ctx.cache.states if ctx.cache else {}
    chunks = list(zip(*(x.split(CHUNK_SIZE, 2) for x in (q, k, v, log_decay.float())), strict=True))
    outputs = []
    for index, (queries, keys, values, log_decays) in enumerate(chunks):
        state = states.get(layer)
        decay = make_decay_matrix(log_decays).to(v.dtype)
        state_decay = log_decays.cumsum(2).exp()[..., None].to(v.dtype)
        output = (queries @ keys.mT * decay) @ values
        outputs.append(output if state is None else output + state_decay * (queries @ state))
        if ctx.cache or index < len(chunks) - 1:  # otherwise nothing reads the next state
            update = keys.mT @ (decay[:, :, -1, :, None] * values)
            states[layer] = update if state is None else update + state_decay[:, :, -1:] * state
    return torch.cat(outputs, 2)


def make_decay_matrix(log_decay: Tensor) -> Tensor:
    """Return [..., query, key]: the product of the decays between them, or 0 for a later key."""
    cumulative = log_decay.cumsum(-1)
    return (cumulative[..., :, None] - cumulative[..., None, :]).clamp(max=0).exp().tril()
