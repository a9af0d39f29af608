"""The Stories tab: story models continue one prompt, and score one text, side by side."""

import shlex
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from app import generation
from app.components import blind_test
from app.components.head_switches import list_card_fields, select_entries
from app.components.ladder import LADDER, stream_ladder
from app.components.story_pair import render_pair
from app.generation import MAX_TOKENS_LIMIT
from app.panel import Panel, Slots, View, get_choice
from app.registry import ModelEntry, Registry, get_default_pair
from app.render import render
from lm.errors import UserError
from lm.stories.sampling import PAGE_SAMPLER
from lm.text.cleaning import fix_mojibake, normalize_whitespace
from lm.training.options import format_flag

EXAMPLE_PROMPTS = {
    "a fox": "Once upon a time, there was a little fox",
    "the park": "Lily and Tom went to the park.",
    "a robot": "One day, a small robot found",
    # The name is further back than the induction head's gap, within which it cannot look.
    "a rare name": "There was a girl named Zara. She had a red ball and a blue kite, and she liked "
    "to play with them in the park all day long. One day,",
}
EXAMPLE_TEXT = (
    "Mia had a red kite. One windy day, the kite got stuck in a tall tree. "
    "Mia was sad, so she asked her dad to help her get the"
)
# Each field's label, minimum, maximum, step and default, by its keyword in `StoryModel.stream`.
SLIDERS = {
    "max_tokens": ("Maximum tokens", 1, MAX_TOKENS_LIMIT, 1, MAX_TOKENS_LIMIT),
    "temperature": ("Temperature", 0, 2, 0.01, PAGE_SAMPLER.temperature),
    "presence_penalty": ("Presence penalty", 0, 2, 0.01, PAGE_SAMPLER.presence_penalty),
    "top_p": ("Top-p", 0.01, 1, 0.01, PAGE_SAMPLER.top_p),
    "top_k": ("Top-k", 0, 200, 1, PAGE_SAMPLER.top_k),
    "min_p": ("Min-p", 0, 1, 0.01, PAGE_SAMPLER.min_p),
}
# Write sets "random-seed", which all models share and the URL holds. A typed "seed" overrides it.
STORY_FIELDS = ("random-seed", "prompt", "seed", *SLIDERS)
NUM_NEXT_TOKENS = 6


def build(models: Registry) -> None:
    # The tab opens on the first random and trained models, so the ladder's others come last.
    names = sorted(models, key=lambda name: name in LADDER and name not in blind_test.MODELS)
    models = {name: models[name] for name in names if models[name].task is None}
    if not models:
        return
    defaults = get_default_pair(models)
    sides, shipped = range(len(defaults)), {name for name in models if models[name].is_shipped}

    def compare_models(*model_names: str) -> Slots:
        return render_pair([get_choice(models, name) for name in model_names])

    def run_ladder(is_open: str, *values: str) -> Iterator[Slots]:
        if is_open:
            yield from stream_ladder(models, lambda entry, step: stream_card(entry, values, step))

    def run_blind_test(click: str) -> Slots:
        return blind_test.render_round(models, _parse_seed(click))

    # Each side has its own view, so that changing one model does not restart the other's story.
    story_views = {
        name: View(
            partial(stream_story, models, str(side)),
            (f"model-{side}", f"off-{side}", *STORY_FIELDS),
            queue="stories",
        )
        for side, name in zip(sides, ("left", "right"), strict=False)
    }
    views = story_views | {
        "inspect": View(
            partial(render_surprisals, models), ("text", *list_card_fields(len(sides)))
        ),
        "compare": View(compare_models, [f"model-{side}" for side in sides]),
    }
    if shipped.issuperset(LADDER):
        views["ladder"] = View(run_ladder, ("ladder", *STORY_FIELDS), queue="stories")
    if shipped.issuperset(blind_test.MODELS):
        views["blind"] = View(run_blind_test, ("blind",), wait_for="blind", queue="stories")
    Panel("stories", **views).add_to_page(
        "stories",
        models=models,
        defaults=defaults,
        views=views,
        story_views=list(story_views),
        examples=EXAMPLE_PROMPTS,
        sliders=SLIDERS,
        ladder=LADDER,
        text=EXAMPLE_TEXT,
    )
    generation.add_generate_endpoint(models)


def stream_story(
    models: Registry, slot: str, model_name: str, ablated_heads: str, *values: str
) -> Iterator[Slots]:
    """Yield one side's card as its story grows, given the values of `STORY_FIELDS`."""
    (entry,) = select_entries(models, (model_name, ablated_heads))
    for card in stream_card(entry, values):
        yield {slot: card}


def stream_card(
    entry: ModelEntry, values: Sequence[str], step: tuple[str, str] | None = None
) -> Iterator[str]:
    """Yield a model's card as its story grows. `step` is its heading and text in the ladder."""
    random_seed, prompt, typed_seed, *slider_values = values
    settings: dict[str, Any] = dict(zip(SLIDERS, map(_parse_number, slider_values), strict=True))
    settings["seed"] = _parse_seed(typed_seed.strip() or random_seed or "0")
    prompt = prompt.rstrip(" ")  # the model ignores trailing spaces
    stream = generation.start_story(entry, prompt, **settings)
    render_card = partial(
        render,
        "story",
        entry=entry,
        prompt=prompt,
        settings=settings,
        command=format_generate_command(entry, prompt, settings),
        truncation=entry.model.truncation_warning(prompt),
        step=step,
    )
    yield render_card(story="", finish_reason=None)
    for pieces, finished in generation.decode_in_time_slices(stream):
        reason = stream.finish_reason if finished else None
        yield render_card(story="".join(pieces), finish_reason=reason)


def format_generate_command(entry: ModelEntry, prompt: str, settings: Mapping[str, float]) -> str:
    """Return the shell command for this story. A placeholder hides the path of a user's run."""
    argv = ["randombody", "generate", entry.name if entry.is_shipped else "RUN_DIRECTORY"]
    argv.append(f"--prompt={shlex.quote(prompt)}")  # with "=", a prompt may start with a hyphen
    argv += [f"{format_flag(name)}={value}" for name, value in settings.items()]
    return " ".join(argv)


def render_surprisals(models: Registry, text: str, *card_values: str) -> Slots:
    """Render the text shaded by each token's surprisal, and each model's likeliest next tokens."""
    slots, document = {}, fix_mojibake(normalize_whitespace(text))  # as `evaluate` reads it
    for index, entry in enumerate(select_entries(models, card_values)):
        with entry.intervene():
            # The last item is the end-of-text token, which is not part of the visitor's text.
            surprisals = entry.model.surprisals(document)[:-1]
            candidates = entry.model.top_next_tokens(text, NUM_NEXT_TOKENS)
        slots[f"surprisal-{index}"] = render(
            "surprisal",
            entry=entry,
            is_windowed=len(entry.model.tokenizer.encode(document))
            >= entry.run.record.model.context,
            # A tokenizer that loses text is scored on an easier one, so it gets no score per byte.
            num_bytes=0
            if entry.model.tokenizer.lost_fraction([document])
            else len(document.encode()),
            surprisals=surprisals,
            candidates=candidates,
        )
    return slots


def _parse_number(text: str) -> float:
    try:
        number = float(text)
    except ValueError:
        raise UserError("Every sampling setting needs a number.") from None
    return int(number) if number.is_integer() else number


def _parse_seed(text: str) -> int:
    if not (text.isdecimal() and len(text) <= 18):
        raise UserError("The seed must be a whole number of at most 18 digits, or empty.")
    return int(text)
