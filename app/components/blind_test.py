"""The blind test: two unlabelled stories, of which one is the random body's.

The reply holds the answer, which blind_test.js reveals after a guess, so the server keeps nothing.
"""

import random
from dataclasses import asdict

from app import generation
from app.panel import Slots, get_choice
from app.registry import Registry
from app.render import render
from lm.stories.sampling import PAGE_SAMPLER

MODELS = ("stories-random", "stories-trained")
PROMPTS = (
    "Once upon a time, there was a little bird",
    "One day, a girl found a shiny key.",
    "Ben and his dog went to the beach.",
    "There was an old tree in the garden.",
    "Mom made a big cake.",
    "It was raining, and the children",
    "A little frog wanted to",
    "Anna had a new toy car.",
)
MAX_TOKENS = 100


def render_round(models: Registry, seed: int) -> Slots:
    """Render both stories at once, since their speed would tell the two models apart."""
    rng = random.Random(seed)
    prompt, cards = rng.choice(PROMPTS), []
    for name in rng.sample(MODELS, 2):
        entry = get_choice(models, name)
        stream = generation.start_story(
            entry, prompt, max_tokens=MAX_TOKENS, seed=seed, **asdict(PAGE_SAMPLER)
        )
        *_, (pieces, _) = generation.decode_in_time_slices(stream)
        cards.append((entry, "".join(pieces), stream.finish_reason))
    html = render("blind_test", prompt=prompt, cards=cards, seed=seed, max_tokens=MAX_TOKENS)
    return {"blind": html}
