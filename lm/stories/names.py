"""A data augmentation that gives the characters of training stories invented names.

In TinyStories nearly everyone is Lily or Tom, so a model can guess a name and never learn to look
back for it. A name that it has never seen can only be copied from the context.

A batch is renamed by array operations on its token ids. Only the vocabulary and a fixed list of
invented names pass through the tokenizer, once, so the setup cost is independent of the corpus.
"""

import logging
import re
import string
from contextlib import suppress
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from lm.errors import UserError
from lm.text.tokenizer import Tokenizer
from lm.training.dataset import IGNORE_INDEX

Integers = NDArray[np.int64]

# A syllable is an onset, a vowel and a coda. Repeated entries are drawn more often.
CLUSTERS = ("br", "ch", "cl", "dr", "fr", "gr", "pr", "sh", "st", "th")
ONSETS = (*"bcdfghjklmnprstvwyz", "", "", *CLUSTERS)
VOWELS = (*"aaaeeiioouy", "ia", "ie")
CODAS = ("",) * 14 + (*"cdklmnnrrsstx",)
SOUNDS = (ONSETS, VOWELS, CODAS) * 2
INVENTED_NAME_COUNT = 1 << 15
SPARE_TOKENS = 32  # read beyond a window, in case the new names have fewer tokens
HASH_BASE = 0x9E3779B97F4A7C15

log = logging.getLogger(__name__)


class Words(NamedTuple):
    """Capitalized words in a flat array of tokens, in order."""

    starts: Integers
    lengths: Integers  # in tokens
    hashes: NDArray[np.uint64]  # of the letters, so equal for every tokenization of a word
    is_name: NDArray[np.bool_]  # whether the word matches [A-Z][a-z]+
    is_separable: NDArray[np.bool_]  # false if one of its tokens also holds other text


class WordFinder:
    """Finds capitalized words in token ids, with lookup tables over the vocabulary."""

    def __init__(self, texts: list[str]) -> None:
        def match_tokens(pattern: str) -> NDArray[np.bool_]:
            return np.array([*map(re.compile(pattern, re.DOTALL).fullmatch, texts)], bool)

        self.is_space, self.has_leading_space = match_tokens(" "), match_tokens(" .+")
        self.starts_in_word, self.ends_in_word = match_tokens(r"\w.*"), match_tokens(r".*\w")
        self.has_capital, self.is_word_piece = match_tokens(".*[A-Z].*"), match_tokens(r" ?\w+")
        self.is_name_prefix = match_tokens(" ?[A-Z][a-z]*")
        self.is_lowercase = match_tokens("[a-z]+")
        pieces = [text.removeprefix(" ") for text in texts]
        self.is_single_letter = np.array([len(piece) == 1 for piece in pieces])
        self.hashes = np.array([*map(_hash_text, pieces)], np.uint64)
        self.hash_factors = np.array([pow(HASH_BASE, len(x), 1 << 64) for x in pieces], np.uint64)

    def find_words(self, tokens: Integers) -> Words:
        """Return the capitalized words in `tokens`, whose last element must end any word."""
        continues_word = self.starts_in_word[tokens] & np.roll(self.ends_in_word[tokens], 1)
        starts = np.flatnonzero(self.has_capital[tokens] & ~continues_word)
        first = tokens[starts]
        lengths, hashes = np.ones_like(starts), self.hashes[first]
        is_name, is_separable = self.is_name_prefix[first], self.is_word_piece[first]
        active = np.arange(len(starts))
        while len(active := active[continues_word[starts[active] + lengths[active]]]):
            following = tokens[starts[active] + lengths[active]]
            hashes[active] = hashes[active] * self.hash_factors[following] + self.hashes[following]
            is_name[active] &= self.is_lowercase[following]
            is_separable[active] &= self.is_word_piece[following]
            lengths[active] += 1
        is_name &= (lengths > 1) | ~self.is_single_letter[first]
        return Words(starts, lengths, hashes, is_name, is_separable)


class NameSwapper:
    """Replaces every mention of each name that a story introduces with "named"."""

    def __init__(self, tokenizer: Tokenizer, probability: float, predicts_originals: bool) -> None:
        self.end, self.probability = tokenizer.end, probability
        self.predicts_originals = predicts_originals
        texts = _decode_vocabulary(tokenizer)
        self.finder = WordFinder(texts)
        self.named_tokens: list[int] = []
        encodings: list[list[int]] = []
        with suppress(UserError):  # an outside tokenizer may be unable to encode these
            self.named_tokens = _encode_after(tokenizer, "a", [" named"])[0]
            encodings = _encode_invented_names(tokenizer, texts)
        if not encodings:
            log.warning("--name-swap has no effect: the tokenizer cannot encode invented names.")
        # Encoding 2n is name n without a leading space, and encoding 2n + 1 is with one.
        self.name_count = len(encodings) // 2
        self.name_lengths = np.array([*map(len, encodings)], np.int64)
        self.name_offsets = self.name_lengths.cumsum() - self.name_lengths
        self.name_tokens = np.array([token for ids in encodings for token in ids], np.int64)

    def swap_names(
        self, windows: Integers, draws: NDArray[np.float64], length: int
    ) -> tuple[Integers, Integers]:
        """Return the first `length` tokens of each renamed window, and their labels.

        `draws` has one uniform value for each token of `windows` [batch, time]. A row's result
        depends only on its own tokens and draws.

        At an invented name's first mention, the labels are the original name's first token, then
        IGNORE_INDEX. Trained on the invented name, a model would make names up; trained on nothing,
        it would give each new character the name that it has just learned to copy.
        """
        if not self.name_count:
            return windows[:, :length], windows[:, :length]
        # An end-of-text token after each row keeps words and stories from spanning two rows.
        tokens = np.column_stack([windows, np.full(len(windows), self.end)]).ravel()
        draws = np.column_stack([draws, draws[:, 0]]).ravel()
        width = windows.shape[1] + 1
        starts, old_lengths, introductions = self._find_mentions(tokens, draws, width)
        names = (draws[introductions] * self.name_count).astype(np.int64)
        encodings = 2 * names + self.finder.has_leading_space[tokens[starts]]

        # A row keeps its names if the new ones would leave it with fewer than `length` tokens.
        rows = starts // width
        growth = np.bincount(rows, self.name_lengths[encodings] - old_lengths, len(windows))
        fits = (windows.shape[1] + growth >= length)[rows]
        starts, old_lengths, encodings = starts[fits], old_lengths[fits], encodings[fits]
        new_lengths = self.name_lengths[encodings]

        repeats = np.ones_like(tokens)
        repeats[_concat_ranges(starts, old_lengths)] = 0
        repeats[starts] = new_lengths
        renamed, offsets = tokens.repeat(repeats), repeats.cumsum() - repeats
        sources = _concat_ranges(self.name_offsets[encodings], new_lengths)
        renamed[_concat_ranges(offsets[starts], new_lengths)] = self.name_tokens[sources]

        labels = renamed.copy()
        _, first = np.unique(introductions[fits], return_index=True)
        labels[_concat_ranges(offsets[starts[first]], new_lengths[first])] = IGNORE_INDEX
        if self.predicts_originals:
            labels[offsets[starts[first]]] = tokens[starts[first]]
        indices = offsets[::width, None] + np.arange(length)
        return renamed[indices], labels[indices]

    def _find_mentions(
        self, tokens: Integers, draws: NDArray[np.float64], width: int
    ) -> tuple[Integers, Integers, Integers]:
        """Return the start and length of each mention to replace, and its introduction's start."""
        words = self.finder.find_words(tokens)
        is_story_start = tokens == self.end
        is_story_start[::width] = True
        story_starts = np.flatnonzero(is_story_start)
        stories = story_starts.searchsorted(words.starts, "right") - 1
        is_selected = draws[story_starts] < self.probability
        is_selected[stories[~words.is_separable]] = False  # a mention could be missed

        # The space after "named" is either part of the name's first token or a token of its own.
        has_space = self.finder.has_leading_space[tokens[words.starts]]
        is_introduction = has_space | self.finder.is_space[tokens[words.starts - 1]]
        is_introduction &= words.is_name & is_selected[stories]
        for distance, token in enumerate(reversed(self.named_tokens), 1):
            preceding = tokens.take(words.starts - ~has_space - distance, mode="wrap")
            is_introduction &= preceding == token

        keys = words.hashes * np.uint64(HASH_BASE) + (stories.astype(np.uint64) << np.uint64(40))
        introduced_keys, first = np.unique(keys[is_introduction], return_index=True)
        is_mention = np.isin(keys, introduced_keys, kind="sort")
        characters = introduced_keys.searchsorted(keys[is_mention])
        introductions = words.starts[is_introduction][first][characters]
        return words.starts[is_mention], words.lengths[is_mention], introductions


def invent_names(rng: np.random.Generator, count: int) -> list[str]:
    sounds = [rng.choice(choices, count).tolist() for choices in SOUNDS]
    return ["".join(parts).capitalize() for parts in zip(*sounds, strict=True)]


def _decode_vocabulary(tokenizer: Tokenizer) -> list[str]:
    """Return each token's text after another token, since decoders may strip a leading space."""
    anchor = next(([n] for n in range(tokenizer.size) if tokenizer.decode([n]).isalpha()), [])
    anchor_length = len(tokenizer.decode(anchor))
    texts = [tokenizer.decode([*anchor, token])[anchor_length:] for token in range(tokenizer.size)]
    texts[tokenizer.end] = ""
    return texts


def _encode_invented_names(tokenizer: Tokenizer, texts: list[str]) -> list[list[int]]:
    """Return two encodings of each name that round-trips: without a leading space, and with one."""
    letters = set()
    for letter in string.ascii_letters:
        with suppress(UserError):
            tokenizer.encode(letter)
            letters.add(letter)
    invented = invent_names(np.random.default_rng(0), INVENTED_NAME_COUNT)
    names = [name for name in invented if letters.issuperset(name)]
    # After punctuation, a tokenizer does not add the space that it may add at the start of a text.
    unspaced = _encode_after(tokenizer, ".", names)
    spaced = _encode_after(tokenizer, ".", [f" {name}" for name in names])
    # Llama 3 and others merge "." with the next word, and add no space at the start.
    pairs = zip(names, unspaced, tokenizer.encode_all(names), spaced, strict=True)

    def join_texts(ids: list[int]) -> str:
        return "".join([texts[token] for token in ids])

    encodings = []
    for name, after_period, at_start, after_space in pairs:
        no_space = after_period if join_texts(after_period) == name else at_start
        if join_texts(no_space).lstrip() == name and join_texts(after_space) == f" {name}":
            encodings += [no_space, after_space]
    return encodings


def _encode_after(tokenizer: Tokenizer, prefix: str, texts: list[str]) -> list[list[int]]:
    prefix_length = len(tokenizer.encode(prefix))
    return [ids[prefix_length:] for ids in tokenizer.encode_all([prefix + x for x in texts])]


def _hash_text(text: str) -> int:
    """Return a polynomial hash, so that a word's hash follows from those of its tokens."""
    result = 0
    for character in text:
        result = (result * HASH_BASE + ord(character)) % (1 << 64)
    return result


def _concat_ranges(starts: Integers, lengths: Integers) -> Integers:
    """Return `range(start, start + length)` for each pair, concatenated."""
    return (starts - lengths.cumsum() + lengths).repeat(lengths) + np.arange(lengths.sum())
