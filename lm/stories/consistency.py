"""Metrics for faults that the loss hardly shows: forgetting a name, reusing it, and repetition."""

import re
from itertools import chain, product
from statistics import fmean

from lm.model.network import Network
from lm.stories.generation import BatchGenerator
from lm.stories.sampling import Sampler
from lm.text.tokenizer import Tokenizer

# None is in more than one TinyStory in 2,000, and most are spelled with several tokens.
NAMES = {
    "girl": ("Zara", "Nadia", "Priya", "Greta", "Wanda", "Elsa", "Marta", "Ingrid", "Yuki", "Nora"),
    "boy": ("Felix", "Hugo", "Otis", "Kofi", "Bruno", "Theo", "Jasper", "Omar", "Cedric", "Ravi"),
}
PROMPT = "Once upon a time, there was a little {child} named {name}"
COMMON_NAMES = ("Lily", "Tim", "Tom", "Bob", "Anna")
# Each ends where a second character is about to be named.
MEETING_PROMPTS = (
    "{name} went to the park and met a big dog named",
    "Once upon a time, there was a little fox named {name}. One day, {name} met a small bird named",
    "Once upon a time, there was a child named {name}. {name} had a red ball and liked to play "
    "with it in the garden all day long. {name} had a best friend named",
)
SAMPLES_PER_MEETING, MAX_NAME_TOKENS = 4, 8
STORIES_PER_NAME, MAX_TOKENS = 10, 300
NAME_WINDOW = 60  # a name counts as kept if it recurs within this many tokens
PHRASE_WORD_COUNT, REPETITION_WINDOW = 6, 120  # both in words
LOOP = re.compile(r" ((?:\S+ ){1,8})\1\1")


def measure_consistency(
    network: Network, tokenizer: Tokenizer, sampler: Sampler
) -> dict[str, float]:
    """Sample stories, and return the fractions that keep a name, reuse it, repeat and loop."""
    generator, end, streams = BatchGenerator(network), tokenizer.end, []
    characters = [(child, name) for child in NAMES for name in NAMES[child]]
    for seed, (child, name) in enumerate(
        pair for pair in characters for _ in range(STORIES_PER_NAME)
    ):
        prompt = PROMPT.format(child=child, name=name)
        start = [end, *tokenizer.encode(prompt)]
        tokens = generator.generate_tokens(start, sampler, seed, MAX_TOKENS, end)
        streams.append((name, prompt, tokens))
    kept, texts = [], []
    for name, prompt, tokens in streams:
        story = [token for token in tokens if token != end]
        kept.append(name in _get_words(tokenizer.decode(story[:NAME_WINDOW])))
        texts.append(prompt + tokenizer.decode(story))
    return {
        "names_kept": fmean(kept),
        "names_reused": measure_name_reuse(generator, tokenizer, sampler),
        "repeats": fmean(map(has_repeated_phrase, texts)),
        "loops": fmean(map(has_loop, texts)),
    }


def measure_name_reuse(generator: BatchGenerator, tokenizer: Tokenizer, sampler: Sampler) -> float:
    """Return the fraction of second characters who reuse the first one's name."""
    end, streams = tokenizer.end, []
    names = chain(*NAMES.values(), COMMON_NAMES)
    meetings = product(names, MEETING_PROMPTS, range(SAMPLES_PER_MEETING))
    for seed, (name, prompt, _) in enumerate(meetings):
        start = [end, *tokenizer.encode(prompt.format(name=name))]
        tokens = generator.generate_tokens(start, sampler, seed, MAX_NAME_TOKENS, end)
        streams.append((name, tokens))
    return fmean(
        _get_words(tokenizer.decode(list(tokens)))[:1] == [name] for name, tokens in streams
    )


def has_repeated_phrase(story: str) -> bool:
    """Return whether a six-word phrase occurs twice in the first 120 words.

    Case and punctuation are ignored, and a contraction is one word.
    """
    words = re.findall(r"\w+(?:['’]\w+)*", story.lower())[:REPETITION_WINDOW]
    phrases = [
        tuple(words[start : start + PHRASE_WORD_COUNT])
        for start in range(len(words) - PHRASE_WORD_COUNT + 1)
    ]
    return len(set(phrases)) < len(phrases)


def has_loop(story: str) -> bool:
    """Return whether a word, or a phrase of up to eight words, occurs three times in a row."""
    return bool(LOOP.search(f" {' '.join(_get_words(story.lower()))} "))


def _get_words(text: str) -> list[str]:
    return re.findall(r"\w+", text)
