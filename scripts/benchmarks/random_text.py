"""Generate random text, so that the benchmark needs no download."""

import itertools
import random
import string
from collections.abc import Callable
from pathlib import Path

NUM_WORDS, WORDS_PER_STORY = 5000, 170
SENTENCE_TEMPLATES = ("{name} {words}.", "The {words}.", "One day, {words}.", '"I {words}!"')
MOJIBAKE_FRACTION, NON_ASCII_FRACTION, DUPLICATE_FRACTION = 0.025, 0.05, 0.01


def write_stories(path: Path, count: int) -> Path:
    """Write `count` stories about as long as TinyStories', of Zipf-distributed words."""
    rng = random.Random(0)
    draw_words = _make_word_sampler(rng)
    with path.open("w", encoding="utf-8") as file:
        for _ in range(count):
            file.write(" ".join(draw_words(WORDS_PER_STORY)) + "\n\n")
    return path


def write_corpus(path: Path, byte_count: int) -> Path:
    """Write at least `byte_count` bytes of stories with names, punctuation and paragraphs.

    Some have curly quotes, mojibake or a duplicate, so that every stage of cleaning has work.
    """
    rng = random.Random(0)
    draw_words = _make_word_sampler(rng)

    def make_story() -> str:
        name = draw_words(1)[0].title()
        sentences = [
            rng.choice(SENTENCE_TEMPLATES).format(
                name=name, words=" ".join(draw_words(rng.randint(4, 12)))
            )
            for _ in range(rng.randint(12, 26))
        ]
        story = "\n\n".join(map(" ".join, itertools.batched(sentences, 5)))
        story = f"Once upon a time, there was a {draw_words(1)[0]} named {name}. {story}"
        if rng.random() < MOJIBAKE_FRACTION:
            return story + " â€œThe end.â€"
        return story + " “The end.”" if rng.random() < NON_ASCII_FRACTION else story

    with path.open("wb") as file:
        while file.tell() < byte_count:
            copy_count = 2 if rng.random() < DUPLICATE_FRACTION else 1
            file.write(f"{make_story()}\n<|endoftext|>\n".encode() * copy_count)
    return path


def _make_word_sampler(rng: random.Random) -> Callable[[int], list[str]]:
    words = [
        "".join(rng.choices(string.ascii_lowercase, k=rng.randint(2, 6))) for _ in range(NUM_WORDS)
    ]
    cum_weights = list(itertools.accumulate(1 / rank**1.1 for rank in range(1, NUM_WORDS + 1)))
    return lambda word_count: rng.choices(words, cum_weights=cum_weights, k=word_count)
