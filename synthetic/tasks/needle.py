"""Needle in a haystack: look up one marker among marker-value pairs (Zhong and Andreas, 2024)."""

import re
from dataclasses import dataclass
from typing import override

import numpy as np

from lm.errors import UserError, require_range
from lm.model.config import Scales
from lm.training.config import make_recipe
from lm.training.shared_body import make_shared_recipe
from synthetic.parsing import normalize_text
from synthetic.recipes import LSTM_RECIPE, make_soap_config
from synthetic.task import Problems, Random, Task, Tokens, append_token, curriculum_size

PAIR_PATTERN = r"([0-9]+) ?[:=] ?([0-9]+)"
CURRICULUM_FRACTION = 0.6  # of the run, over which haystacks grow to full length

# A small MLP output preserves the value that attention copies to the last position.
RANDOM_RECIPE = make_recipe(
    width=192,
    heads=2,
    batch_size=64,
    steps=1500,
    scales=Scales(embedding=0.3, attention_out=2, mlp_out=0.3),
    optimizer=make_soap_config(embedding=0.03, unembedding=0.003),
)
RECIPES = {
    "random": RANDOM_RECIPE,
    "shared": make_shared_recipe(
        batch_size=64, steps=2300, optimizer=make_soap_config(embedding=0.1, unembedding=0.003)
    ),
    "trained": RANDOM_RECIPE.override(
        width=160,
        optimizer=make_soap_config(embedding=0.03, body=0.0003, unembedding=0.003),
    ),
    "lstm": LSTM_RECIPE.override(
        width=160,
        layers=1,
        chrono_init=True,
        batch_size=64,
        steps=15_000,
        optimizer=make_soap_config(embedding=0.02, body=0.01, unembedding=0.01, weight_decay=0.05),
    ),
}


@dataclass(frozen=True)
class Needle(Task):
    """Tokens are the values, then the markers, then a query for each marker."""

    recipes = RECIPES

    markers: int = 30
    values: int = 127

    def __post_init__(self) -> None:
        require_range("markers", self.markers, 2, 500)
        require_range("values", self.values, 2, 10_000)

    @property
    @override
    def vocabulary(self) -> list[str]:
        values, markers = range(1, self.values + 1), range(1, self.markers + 1)
        return [*map(str, values), *(f"{m}:" for m in markers), *(f"?{m}" for m in markers)]

    @property
    @override
    def context(self) -> int:
        return 2 * self.markers + 2

    @override
    def sample(self, random: Random, count: int) -> Problems:
        return self._make_problems(random, random.integers(1, self.markers + 1, count))

    @override
    def sample_train(self, random: Random, count: int, progress: float) -> Problems:
        """Grow haystacks over the run, keeping a batch's lengths similar to save padding."""
        max_pairs = curriculum_size(2, self.markers, progress / CURRICULUM_FRACTION)
        pairs = random.integers(1, max_pairs + 4) - random.integers(4, size=count)
        return self._make_problems(random, pairs.clip(1, max_pairs))

    @override
    def parse(self, text: str) -> list[int]:
        match = re.fullmatch(
            rf"(?P<pairs>(?:{PAIR_PATTERN}\b[ ,;]*)+)\? ?(?P<query>[0-9]+)", normalize_text(text)
        )
        if not match:
            raise UserError(
                f"Type pairs and then a query, such as 1:2 2:1 ? 2, with markers from 1 to "
                f"{self.markers} and values from 1 to {self.values}."
            )
        pairs = [
            (int(marker), int(value)) for marker, value in re.findall(PAIR_PATTERN, match["pairs"])
        ]
        for marker, value in pairs:
            require_range("A marker", marker, 1, self.markers)
            require_range("A value", value, 1, self.values)
        markers, query = [marker for marker, _ in pairs], int(match["query"])
        if len(set(markers)) < len(markers):
            raise UserError(f"Each marker, from 1 to {self.markers}, may be used only once.")
        if query not in markers:
            raise UserError(f"Ask for a marker that is listed: {', '.join(map(str, markers))}.")
        tokens = []
        for marker, value in pairs:
            tokens += [self.values + marker - 1, value - 1]
        return [*tokens, self.values + self.markers + query - 1]

    @override
    def solve(self, prompt: list[int]) -> list[int]:
        marker_token = prompt[-1] - self.markers
        return [prompt[prompt.index(marker_token) + 1]]

    @override
    def show_problem(self, prompt: list[int]) -> str:
        return super().show_problem(prompt).replace(": ", ":").replace("?", "? ")

    def _make_problems(self, rng: Random, pairs: Tokens) -> Problems:
        """Sample a haystack of `pairs[i]` pairs for each row i, and a query about one of them."""
        count, max_pairs = len(pairs), int(pairs.max())
        markers = self.values + rng.random((count, self.markers)).argsort(1)[:, :max_pairs]
        values = rng.integers(self.values, size=(count, max_pairs))
        queried = np.arange(count), rng.integers(pairs)
        haystacks = np.stack([markers, values], 2).reshape(count, -1)
        prompts = append_token(haystacks, 2 * pairs, markers[queried] + self.markers)
        return Problems(prompts, values[queried][:, None])
