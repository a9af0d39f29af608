"""Dyck recognition: is a string of round brackets balanced? (Zhong and Andreas, 2024)"""

from dataclasses import dataclass
from itertools import accumulate
from typing import override

import numpy as np

from lm.errors import UserError, require_range
from lm.model.config import Scales
from lm.training.config import make_recipe
from lm.training.shared_body import make_shared_recipe
from synthetic.parsing import normalize_text
from synthetic.recipes import LSTM_RECIPE, TRAINED_RECIPE, make_soap_config
from synthetic.task import Mask, Problems, Random, Task, Tokens, append_token, curriculum_size

OPEN, CLOSE, QUERY, BALANCED, UNBALANCED = range(5)  # token ids
MAX_LENGTH_ALWAYS_TRAINED = 11  # balanced strings this short are too few to hold any out
CORRUPTED_FRACTION = 0.8  # leaves about 68% of all strings unbalanced
CURRICULUM_FRACTION = 0.4  # of the run, over which strings grow to full length

RECIPES = {
    # Attention finds the depth as an average over the prefix, which one bracket barely moves, so
    # its output is scaled up.
    "random": make_recipe(
        width=128,
        heads=2,
        batch_size=48,
        steps=4000,
        scales=Scales(embedding=0.3, query_key=0.7, attention_out=6, mlp_out=3),
        optimizer=make_soap_config(embedding=0.01, unembedding=0.003),
    ),
    "shared": make_shared_recipe(
        embedding=0.3,
        batch_size=32,
        steps=3000,
        optimizer=make_soap_config(embedding=0.01, unembedding=0.002),
    ),
    "trained": TRAINED_RECIPE.override(
        width=48,
        batch_size=48,
        steps=4000,
        optimizer=make_soap_config(embedding=0.005, body=0.003, unembedding=0.003),
    ),
    "lstm": LSTM_RECIPE.override(width=64, batch_size=64, steps=1500),
}


@dataclass(frozen=True)
class Dyck(Task):
    recipes = RECIPES

    pairs: int = 30

    def __post_init__(self) -> None:
        require_range("pairs", self.pairs, MAX_LENGTH_ALWAYS_TRAINED // 2 + 1, 500)

    @property
    @override
    def vocabulary(self) -> list[str]:
        return ["(", ")", "?", "balanced", "unbalanced"]

    @property
    @override
    def context(self) -> int:
        return 2 * self.pairs + 2

    @override
    def sample(self, random: Random, count: int) -> Problems:
        pairs = random.integers(1, self.pairs + 1, count)
        balanced = _sample_balanced(random, pairs, wrap_probability=np.full(count, 0.5))
        strings = _corrupt_rows(random, balanced, 2 * pairs)
        is_noise = random.random(count) < 1 / 3
        strings = np.pad(strings, ((0, 0), (0, 2 * self.pairs - strings.shape[1])))
        strings[is_noise] = random.integers(2, size=strings[is_noise].shape)
        lengths = np.where(is_noise, random.integers(1, 2 * self.pairs + 1, count), 2 * pairs)
        return _make_problems(strings, lengths)

    @override
    def sample_train(self, random: Random, count: int, progress: float) -> Problems:
        """Sample strings that grow over the run, from flat to deep, with many near misses."""
        max_pairs = curriculum_size(3, self.pairs, progress / CURRICULUM_FRACTION)
        # The strings of one batch have similar lengths, so that little of it is padding.
        pairs = random.integers(1, max_pairs + 5) - random.integers(4, size=count)
        pairs = pairs.clip(1, max_pairs)
        lengths = 2 * pairs
        wrap_probability = np.where(
            random.random(count) < 0.5, 0.5, random.uniform(-0.1, 1.1, count)
        )
        strings = _sample_balanced(random, pairs, wrap_probability)

        style = random.integers(10, size=count)  # styles 7 to 9 leave the string balanced
        corrupt, reverse, is_noise = style < 4, np.isin(style, (4, 5)), style == 6
        strings[corrupt] = _corrupt_rows(random, strings[corrupt], lengths[corrupt])
        strings[reverse] = _reverse_one_pair(random, strings[reverse], lengths[reverse])
        strings[is_noise] = random.integers(2, size=strings[is_noise].shape)

        # Delete one bracket from a few strings, so that odd lengths occur.
        is_odd = random.random(count) < 0.06
        deleted = random.integers(lengths)
        shifted = is_odd[:, None] & (np.arange(strings.shape[1]) >= deleted[:, None])
        return _make_problems(np.where(shifted, np.roll(strings, -1, 1), strings), lengths - is_odd)

    @override
    def held_out(self, problems: Problems) -> Mask:
        return super().held_out(problems) & (problems.lengths - 1 > MAX_LENGTH_ALWAYS_TRAINED)

    @override
    def parse(self, text: str) -> list[int]:
        brackets = normalize_text(text).replace(" ", "").removesuffix("?")
        if not 1 <= len(brackets) <= 2 * self.pairs or set(brackets) - set("()"):
            raise UserError(f"Type from 1 to {2 * self.pairs} round brackets, such as (()()).")
        return [*map("()".index, brackets), QUERY]

    def depths(self, prompt: list[int]) -> list[int]:
        """Return how many brackets are open after each one."""
        return list(accumulate(1 if token == OPEN else -1 for token in prompt[:-1]))

    def find_unmatched(self, prompt: list[int]) -> int | None:
        """Return the index of the first unmatched `)`, or else of the first unmatched `(`."""
        depths = self.depths(prompt)
        if -1 in depths:
            return depths.index(-1)
        if depths[-1] == 0:
            return None
        return max((index + 1 for index, depth in enumerate(depths) if depth == 0), default=0)

    @override
    def solve(self, prompt: list[int]) -> list[int]:
        return [BALANCED if self.find_unmatched(prompt) is None else UNBALANCED]

    @override
    def show_problem(self, prompt: list[int]) -> str:
        return "".join("()"[token] for token in prompt[:-1])


def _make_problems(strings: Tokens, lengths: Tokens) -> Problems:
    depths = _get_depths(strings, lengths)
    balanced = (depths.min(1) >= 0) & (depths[:, -1] == 0)
    answers = np.where(balanced, BALANCED, UNBALANCED)[:, None]
    return Problems(append_token(strings, lengths, QUERY), answers)


def _get_depths(strings: Tokens, lengths: Tokens) -> Tokens:
    inside = np.arange(strings.shape[1]) < lengths[:, None]
    return (np.where(strings == OPEN, 1, -1) * inside).cumsum(1)


def _sample_balanced(rng: Random, pairs: Tokens, wrap_probability: np.ndarray) -> Tokens:
    """Sample a balanced string for each row from the grammar S -> (S) | SS.

    Each pass of the loop expands every unfinished span of every row at once. A span is given by
    its row, its start and its number of pairs.
    """
    strings = np.full((len(pairs), 2 * pairs.max()), CLOSE)
    rows, starts = np.arange(len(pairs)), np.zeros_like(pairs)
    while len(rows):
        wraps = (pairs == 1) | (rng.random(len(rows)) < wrap_probability[rows])
        strings[rows[wraps], starts[wraps]] = OPEN
        # A span becomes two. If it wraps, they are its inside and an empty one.
        split = 1 + (rng.random(len(rows)) * (pairs - 1)).astype(int)
        left_pairs = np.where(wraps, pairs - 1, split)
        pairs = np.concatenate([left_pairs, np.where(wraps, 0, pairs - left_pairs)])
        starts = np.concatenate([starts + wraps, starts + 2 * left_pairs])
        rows = np.concatenate([rows, rows])
        rows, starts, pairs = rows[pairs > 0], starts[pairs > 0], pairs[pairs > 0]
    return strings


def _corrupt_rows(rng: Random, strings: Tokens, lengths: Tokens) -> Tokens:
    """Apply a geometric number of swaps, of flips or of both to most of the strings, in place."""
    count = len(strings)
    corrupted = rng.random(count) < CORRUPTED_FRACTION
    kind = rng.integers(3, size=count)  # 0: flips, 1: swaps, 2: both
    swaps, flips = rng.geometric(0.5, (2, count)) * corrupted * np.stack([kind != 0, kind != 1])
    for done in range(swaps.max(initial=0)):
        rows = np.flatnonzero(swaps > done)
        i, j = rng.integers(lengths[rows], size=(2, len(rows)))
        strings[rows, i], strings[rows, j] = strings[rows, j], strings[rows, i]
    for done in range(flips.max(initial=0)):
        rows = np.flatnonzero(flips > done)
        strings[rows, rng.integers(lengths[rows])] ^= 1
    return strings


def _reverse_one_pair(rng: Random, strings: Tokens, lengths: Tokens) -> Tokens:
    """Swap a shallow `(` with a nearby later `)`, in place: a near miss with equal counts."""
    rows, positions = np.arange(len(strings)), np.arange(strings.shape[1])
    priority = rng.random(strings.shape) * (positions < lengths[:, None])
    opening = (priority * (strings == OPEN) * (_get_depths(strings, lengths) <= 2)).argmax(1)
    distance = positions - opening[:, None]
    closing = (priority * (strings == CLOSE) * (distance > 0) / (1 + abs(distance))).argmax(1)
    strings[rows, opening], strings[rows, closing] = CLOSE, OPEN
    return strings
