"""The ladder: five shipped story models, each one step from the last, on one prompt."""

from collections.abc import Callable, Iterator
from itertools import zip_longest

from app.panel import Slots, get_choice
from app.registry import ModelEntry, Registry

# Each model's heading, and how it differs from the one before.
LADDER = {
    "stories-no-body": ("No body", "It sees only the last word."),
    "stories-paper": ("The paper's body", "A frozen random GPT-2 lets it see the whole story."),
    "stories-random": ("Our random body", "Still frozen, but wider, with designed parts."),
    "stories-tables": ("With lookup tables", "A narrower frozen body, with trained tables in it."),
    "stories-trained": ("Trained body", "No tables, but a deeper body that learns."),
}


def stream_ladder(
    models: Registry, stream_card: Callable[[ModelEntry, tuple[str, str]], Iterator[str]]
) -> Iterator[Slots]:
    """Yield the cards as their stories grow in turn. `stream_card` renders one model's."""
    streams = [
        stream_card(get_choice(models, name), (f"{number}. {heading}", difference))
        for number, (name, (heading, difference)) in enumerate(LADDER.items(), 1)
    ]
    for cards in zip_longest(*streams):
        yield {f"ladder-{index}": card for index, card in enumerate(cards) if card}
