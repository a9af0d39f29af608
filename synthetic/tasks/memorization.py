"""Memorisation: recall a table of random labels (Zhong and Andreas, 2024).

Nothing is held out, because the task measures how much a model can store.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import override

import numpy as np

from lm.errors import UserError, require_range
from lm.model import seeded
from lm.model.config import Scales
from lm.training.config import make_recipe
from synthetic.parsing import parse_integers
from synthetic.recipes import PAPER_RECIPE, make_soap_config
from synthetic.task import Mask, Problems, Random, Task, Tokens

RANDOM_RECIPE = make_recipe(
    width=32,
    heads=2,
    mlp_width=64,
    batch_size=1024,
    steps=4000,
    scales=Scales(query_key=2, attention_out=2, mlp_in=1.5, mlp_out=4),
    optimizer=make_soap_config(embedding=0.1, unembedding=0.02),
)
RECIPES = {
    "random": RANDOM_RECIPE,
    "trained": RANDOM_RECIPE.override(
        scales=Scales(attention_out=2, mlp_in=1.5, mlp_out=4),
        optimizer=make_soap_config(embedding=0.03, body=0.01, unembedding=0.02),
    ),
    "paper": PAPER_RECIPE.override(width=128, batch_size=32_768, steps=168_000),
}


@dataclass(frozen=True)
class Memorization(Task):
    """Rows and labels share the first tokens; the columns have tokens of their own."""

    recipes = RECIPES

    side: int = 128  # the number of rows, of columns and of labels

    def __post_init__(self) -> None:
        require_range("side", self.side, 2, 2048)

    @property
    @override
    def vocabulary(self) -> list[str]:
        return 2 * [str(number) for number in range(self.side)]

    @property
    @override
    def context(self) -> int:
        return 3

    @cached_property
    def labels(self) -> Tokens:
        """Return the table, flattened row by row."""
        return seeded.integers("memorization", self.side**2, self.side)

    @override
    def sample(self, random: Random, count: int) -> Problems:
        return self._make_problems(random.integers(self.side**2, size=count))

    @override
    def training_set(self, random: Random, count: int, progress: float) -> Problems:
        return self.sample(random, count)

    @override
    def held_out(self, problems: Problems) -> Mask:
        return np.zeros(len(problems.prompts), bool)

    @override
    def unseen(self, random: Random, count: int) -> Problems:
        raise UserError("Training sees the whole table.")

    @override
    def test_set(self) -> Problems:
        return self._make_problems(np.arange(self.side**2))

    @override
    def parse(self, text: str) -> list[int]:
        row, column = parse_integers(text, 2, self.side - 1)
        return [row, self.side + column]

    @override
    def solve(self, prompt: list[int]) -> list[int]:
        return [int(self.labels[prompt[0] * self.side + prompt[1] - self.side])]

    def _make_problems(self, cells: Tokens) -> Problems:
        rows, columns = np.divmod(cells, self.side)
        return Problems(np.stack([rows, self.side + columns], 1), self.labels[cells, None])
