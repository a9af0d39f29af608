"""The attention weights of one head while a model answers a problem."""

from typing import Any

from torch import Tensor

from app.registry import HeadIndex, ModelEntry
from app.render import render, render_error
from lm.errors import UserError

MAX_MAP_TOKENS = 128


def select_head(attention: Tensor, field: str, value: str) -> dict[str, Any]:
    """Return the context of head_picker.html for weights [layers, heads, query, key].

    The default is the first layer's last head, which is the sharpest in the shared body.
    """
    layers, per_layer = attention.shape[:2]
    heads = [HeadIndex(layer + 1, head + 1) for layer in range(layers) for head in range(per_layer)]
    selected = next((head for head in heads if str(head) == value), heads[per_layer - 1])
    return {"field": field, "heads": heads, "selected": selected}


def render_attention(entry: ModelEntry, problem: str, field: str, head: str) -> str:
    """Render the map with its head picker, or the reason why there is none."""
    try:
        prompt = entry.task.parse(problem)
        _validate_map_size(len(prompt))  # before the trace, whose memory grows quadratically
        with entry.intervene():
            trace = entry.model.trace(problem)
        if trace.attention is None:
            raise UserError("This model's body has no attention.")
        _validate_map_size(len(trace.tokens))
    except UserError as error:
        return render_error(error)
    picker = select_head(trace.attention, field, head)
    return render(
        "attention_map",
        entry=entry,
        body=entry.body,
        title=entry.name,
        tokens=trace.tokens,
        prompt_length=len(prompt),
        weights=trace.attention[picker["selected"].layer - 1, picker["selected"].head - 1].tolist(),
        **picker,
    )


def _validate_map_size(num_tokens: int) -> None:
    if num_tokens > MAX_MAP_TOKENS:
        raise UserError(f"A map is drawn for at most {MAX_MAP_TOKENS} tokens, and this has more.")
