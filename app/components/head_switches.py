"""The two fields of each card: its model, and the attention heads that are ablated in it.

The second reads as in "stories-random:1.4 2.1", so that it applies to no other model.
"""

from collections.abc import Callable, Sequence

from app.panel import get_choice
from app.registry import ModelEntry, Registry


def list_card_fields(num_cards: int) -> list[str]:
    return [f"{field}-{index}" for index in range(num_cards) for field in ("model", "off")]


def select_entries(
    models: Registry,
    values: Sequence[str],
    substitute: Callable[[ModelEntry], ModelEntry] = lambda entry: entry,
) -> list[ModelEntry]:
    """Return each card's model with its heads ablated, given the values of `list_card_fields`."""
    entries = []
    for name, switches in zip(values[::2], values[1::2], strict=True):
        entry, (owner, _, heads) = substitute(get_choice(models, name)), switches.rpartition(":")
        entries.append(entry.ablate_heads(heads if owner == entry.name else ""))
    return entries


def get_field_values(entries: Sequence[ModelEntry]) -> dict[str, str]:
    """Return the values of `list_card_fields` that choose exactly these entries."""
    values = []
    for entry in entries:
        values += [entry.name, f"{entry.name}:{' '.join(map(str, entry.ablated_heads))}"]
    return dict(zip(list_card_fields(len(entries)), values, strict=True))
