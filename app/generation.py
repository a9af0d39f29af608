"""Generate within the server's limits, for the page's tabs and the /generate endpoint."""

import threading
import time
from collections.abc import Iterator, Sequence
from html import escape
from weakref import WeakKeyDictionary

import gradio as gr

from app.panel import get_choice, validate_text
from app.registry import ModelEntry, Registry
from lm.errors import UserError, require_range
from lm.stories.generation import BatchGenerator
from lm.stories.model import Continuation, StoryModel
from lm.stories.sampling import Sampler
from lm.stories.stop_strings import parse_stop_strings
from lm.training.options import MAX_SEED

DEFAULT_MAX_TOKENS, MAX_TOKENS_LIMIT = 250, 600
MAX_STOP_STRINGS = 16
TIME_SLICE_SECONDS = 0.06
# Threads that decode at once only contend for the GIL, so this lock serializes decoding.
# The holder advances every open story of its model in one batch, through their shared generator.
_decode_lock = threading.Lock()
_batch_generators = WeakKeyDictionary[StoryModel, BatchGenerator]()


def add_generate_endpoint(models: Registry) -> None:
    def generate_text(
        model: str,
        prompt: str = "",
        max_tokens: int = DEFAULT_MAX_TOKENS,
        temperature: float = Sampler.temperature,
        top_k: int = Sampler.top_k,
        top_p: float = Sampler.top_p,
        seed: int | None = None,
        min_p: float = Sampler.min_p,
        presence_penalty: float = Sampler.presence_penalty,
        stop: str | list[str] | None = None,
    ) -> Iterator[str]:
        """Streams the continuation so far."""
        try:
            entry, prompt = get_choice(models, model), validate_text(prompt)
            stream = start_story(
                entry,
                prompt,
                max_tokens,
                temperature,
                top_k,
                top_p,
                seed,
                min_p,
                presence_penalty,
                stop,
            )
        except UserError as error:
            # Gradio shows the message as HTML, and it may quote what the visitor typed.
            raise gr.Error(escape(str(error), quote=False), print_exception=False) from error
        for pieces, _ in decode_in_time_slices(stream):
            yield "".join(pieces)

    gr.api(generate_text, api_name="generate")


def start_story(
    entry: ModelEntry,
    prompt: str,
    max_tokens: float,
    temperature: float,
    top_k: float,
    top_p: float,
    seed: int | None,
    min_p: float = Sampler.min_p,
    presence_penalty: float = Sampler.presence_penalty,
    stop: str | Sequence[str] | None = None,
) -> Continuation:
    """Validate a visitor's sampling settings, and return the story as a lazy stream of text."""
    settings = (
        max_tokens,
        temperature,
        top_k,
        top_p,
        min_p,
        presence_penalty,
        0 if seed is None else seed,
    )
    if not all(isinstance(value, int | float) for value in settings):
        raise UserError("Every sampling setting needs a number.")
    if not all(abs(value) <= MAX_SEED for value in settings):  # NaN fails this too
        raise UserError("The seed and every other setting must be a finite number below 2^63.")
    require_range("The number of tokens", max_tokens, 1, MAX_TOKENS_LIMIT)
    require_range("Top-k", top_k, 0)
    require_range("The seed", seed, 0)
    stop_strings = parse_stop_strings(stop)
    require_range("The number of stop strings", len(stop_strings), 0, MAX_STOP_STRINGS)
    model = entry.model
    if model not in _batch_generators:  # if two threads race, the first one's is kept
        _batch_generators.setdefault(model, BatchGenerator(model.network))
    # With ablated heads, the stream keeps the intervention and gets its own generator.
    with entry.intervene():
        return model.stream(
            prompt,
            max_tokens=int(max_tokens),
            temperature=temperature,
            top_k=int(top_k),
            top_p=top_p,
            min_p=min_p,
            presence_penalty=presence_penalty,
            stop=[validate_text(string) for string in stop_strings],
            seed=None if seed is None else int(seed),
            generator=_batch_generators[model],
        )


def decode_in_time_slices[T](stream: Iterator[T]) -> Iterator[tuple[list[T], bool]]:
    """Yield `(pieces, finished)` after each time slice, with `_decode_lock` released."""
    pieces: list[T] = []
    finished = False
    while not finished:
        with _decode_lock:
            deadline = time.monotonic() + TIME_SLICE_SECONDS
            for piece in stream:
                pieces.append(piece)
                if time.monotonic() > deadline:
                    break
            else:
                finished = True
        yield pieces, finished
