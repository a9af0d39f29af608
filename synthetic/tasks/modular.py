"""Modular addition: (a + b) mod p (Zhong and Andreas, 2024).

One pair in twenty is held out, so a model must learn the rule to pass the test. With
`train_percent`, few enough pairs are trained on that a model can memorise them first (grokking).
"""

import re
from dataclasses import dataclass, field
from functools import cached_property
from typing import override

import numpy as np

from lm.errors import UserError, require_range
from lm.model.config import Scales
from lm.training.config import make_recipe
from lm.training.shared_body import make_shared_recipe
from synthetic.parsing import normalize_text, parse_sum
from synthetic.recipes import PAPER_RECIPE, make_soap_config
from synthetic.task import Mask, Problems, Random, Task, Tokens, hash_rows

MAX_SCORED_PAIRS = 200_000  # of each split, with `train_percent`

# Near-uniform attention adds the two embeddings. Weight decay favours the rule over memorising.
RANDOM_RECIPE = make_recipe(
    width=192,
    heads=4,
    batch_size=256,
    steps=1500,
    scales=Scales(embedding=0.1, query_key=0.1, attention_out=2, mlp_out=4),
    optimizer=make_soap_config(embedding=0.02, unembedding=0.02, weight_decay=0.3),
)
RECIPES = {
    "random": RANDOM_RECIPE,
    "shared": make_shared_recipe(
        embedding=0.1,
        batch_size=512,
        steps=2400,
        optimizer=make_soap_config(embedding=0.01, unembedding=0.02, weight_decay=0.1),
    ),
    "trained": RANDOM_RECIPE.override(
        width=96,
        optimizer=make_soap_config(embedding=0.02, body=0.002, unembedding=0.02, weight_decay=0.3),
    ),
    "lstm": RANDOM_RECIPE.override(
        width=96,
        scales=Scales(),
        optimizer=make_soap_config(embedding=0.05, body=0.01, unembedding=0.02, weight_decay=0.1),
    ),
    "paper": PAPER_RECIPE.override(batch_size=4000, steps=47_000),  # 5,000 epochs
}


@dataclass(frozen=True)
class Modular(Task):
    recipes = RECIPES

    modulus: int = 199
    # The share of all pairs to train on; the rest are the test set. 0 holds out one in twenty.
    train_percent: int = field(default=0, metadata={"optional": True})

    def __post_init__(self) -> None:
        require_range("modulus", self.modulus, 11, 2000)
        require_range("train_percent", self.train_percent, 0, 99)

    @property
    @override
    def vocabulary(self) -> list[str]:
        return [str(number) for number in range(self.modulus)]

    @property
    @override
    def context(self) -> int:
        return 3

    @override
    def sample(self, random: Random, count: int) -> Problems:
        return self._make_problems(random.integers(self.modulus, size=(count, 2)))

    @override
    def training_set(self, random: Random, count: int, progress: float) -> Problems:
        if not self.train_percent:
            return super().training_set(random, count, progress)
        train, _ = self._splits
        return self._make_problems(train[random.integers(len(train), size=count)])

    @override
    def held_out(self, problems: Problems) -> Mask:
        if not self.train_percent:
            return super().held_out(problems)
        train, _ = self._splits
        return hash_rows(problems.prompts) > hash_rows(train[-1:])

    @override
    def test_set(self) -> Problems:
        if self.train_percent:
            return self._make_problems(self._splits[1][:MAX_SCORED_PAIRS])
        all_pairs = self._make_problems(self._list_pairs())
        return all_pairs.take(self.held_out(all_pairs))

    @override
    def further_tests(self) -> dict[str, Problems]:
        if not self.train_percent:
            return {}
        return {"train": self._make_problems(self._splits[0][:MAX_SCORED_PAIRS])}

    @override
    def parse(self, text: str) -> list[int]:
        text = normalize_text(text)
        if with_modulus := re.fullmatch(r"\(?(.+?)\)? ?\(?(?:mod|%) ?([0-9]+)\)?", text):
            text = with_modulus[1].strip()
            if int(with_modulus[2]) != self.modulus:
                raise UserError(f"This model adds only modulo {self.modulus}.")
        return list(parse_sum(text, self.modulus - 1, "7+10"))

    @override
    def solve(self, prompt: list[int]) -> list[int]:
        return [sum(prompt) % self.modulus]

    @override
    def show_problem(self, prompt: list[int]) -> str:
        return "+".join(map(str, prompt))

    @cached_property
    def _splits(self) -> tuple[Tokens, Tokens]:
        """Split the pairs in the order of their hashes, so a larger share includes a smaller."""
        pairs = self._list_pairs()
        pairs = pairs[hash_rows(pairs).argsort()]
        count = round(len(pairs) * self.train_percent / 100)
        return pairs[:count], pairs[count:]

    def _list_pairs(self) -> Tokens:
        return np.indices((self.modulus, self.modulus)).reshape(2, -1).T

    def _make_problems(self, pairs: Tokens) -> Problems:
        return Problems(pairs, pairs.sum(1, keepdims=True) % self.modulus)
