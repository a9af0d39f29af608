"""k-hop induction (Sanford, Hsu and Telgarsky, 2024).

A hop goes from a letter to the one that followed its previous occurrence. Each position is
labelled with the letter that k hops reach, or with "none".
"""

import re
import string
from dataclasses import dataclass, field
from typing import override

import numpy as np

from lm.errors import UserError, require_range
from lm.model.config import Scales
from lm.training.config import make_recipe
from synthetic.parsing import normalize_text
from synthetic.recipes import NO_NORM_RECIPES, TRAINED_RECIPE, make_soap_config
from synthetic.task import PAD, Mask, Problems, Random, Task, Tokens, curriculum_size

CURRICULUM_FRACTION = 0.4  # of the run, over which the number of hops grows

RECIPES = {
    # This body learns one hop, and part of two. The wider universal bodies go further.
    "random": make_recipe(
        width=192,
        heads=4,
        layers=4,
        batch_size=24,
        steps=1500,
        scales=Scales(embedding=0.1, mlp_out=0.3),
        optimizer=make_soap_config(embedding=0.006, unembedding=0.003, weight_decay=0.1),
    ),
    "trained": TRAINED_RECIPE.override(width=48, heads=2, layers=4, mlp_width=48, steps=2500),
    # One layer finds each letter's predecessor, and each further layer makes a hop. With LayerNorm
    # the embedding must start small, so that attention's output dominates the residual stream.
    # "universal-random" gets fewer steps, because its large dense matrices make each one slow.
    "attention-only": make_recipe(
        width=8,
        heads=2,
        layers=5,
        batch_size=24,
        steps=4000,
        scales=Scales(embedding=0.3, query_key=0.4, value=0.5),
        optimizer=make_soap_config(embedding=0.02, body=0.01, unembedding=0.01, weight_decay=0.05),
    ),
    "universal-sparse": make_recipe(
        width=24,
        heads=2,
        layers=5,
        batch_size=24,
        steps=4000,
        scales=Scales(embedding=0.03, query_key=0.35),
        optimizer=make_soap_config(embedding=0.002, unembedding=0.003, weight_decay=0.1),
    ),
    "universal-random": make_recipe(
        width=8,
        heads=2,
        layers=5,
        batch_size=24,
        steps=2500,
        scales=Scales(embedding=0.1, query_key=0.5, value=1.4),
        optimizer=make_soap_config(embedding=0.006, unembedding=0.003, weight_decay=0.1),
    ),
    **{
        name: recipe.override(layers=4, batch_size=24, steps=steps)
        for (name, recipe), steps in zip(NO_NORM_RECIPES.items(), (4000, 1500, 1500), strict=True)
    },
}


@dataclass(frozen=True)
class KHop(Task):
    """Tokens are the letters, then "none", then one for each k."""

    labels_each_token = True
    recipes = RECIPES

    length: int = 24
    letters: int = 4
    fewest_hops: int = 1
    most_hops: int = 4
    curriculum: bool = field(default=False, metadata={"optional": True})  # see `sample_train`

    def __post_init__(self) -> None:
        require_range("letters", self.letters, 3, 26)
        require_range("length", self.length, 8, 1000)
        require_range("fewest_hops", self.fewest_hops, 1, self.length // 2)
        require_range("most_hops", self.most_hops, self.fewest_hops, self.length // 2)

    @property
    def none(self) -> int:
        """Return the id of the token "none"."""
        return self.letters

    @property
    @override
    def vocabulary(self) -> list[str]:
        hops = range(1, self.most_hops + 1)
        return [*string.ascii_lowercase[: self.letters], "none", *map(str, hops)]

    @property
    @override
    def context(self) -> int:
        return self.length + 1

    @override
    def sample(self, random: Random, count: int) -> Problems:
        text = self._sample_text(random, count)
        return self._label(text, random.integers(self.fewest_hops, self.most_hops + 1, (count, 1)))

    @override
    def sample_train(self, random: Random, count: int, progress: float) -> Problems:
        """With `curriculum`, add hops over the run, and favour many, which leave few labels."""
        if not self.curriculum:
            return self.sample(random, count)
        most = curriculum_size(self.fewest_hops, self.most_hops, progress / CURRICULUM_FRACTION)
        choices = np.arange(self.fewest_hops, most + 1)
        hops = random.choice(choices, (count, 1), p=choices**2 / (choices**2).sum())
        return self._label(self._sample_text(random, count), hops)

    def _sample_text(self, random: Random, count: int) -> Tokens:
        shifts = random.integers(1, self.letters, (count, self.length))  # no letter follows itself
        return (random.integers(self.letters, size=(count, 1)) + shifts.cumsum(1)) % self.letters

    def _label(self, text: Tokens, hops: Tokens) -> Problems:
        # hop_to[row, i] is where one hop from position i lands, or -1 if the letter is new. An
        # extra last column maps -1 to itself, so a failed walk stays failed.
        positions = np.arange(self.length)
        same_before = (text[:, :, None] == text[:, None, :]) & (positions < positions[:, None])
        hop_to = np.where(same_before, positions + 1, -1).max(2)
        hop_to = np.pad(hop_to, ((0, 0), (0, 1)), constant_values=-1)
        rows, reached = np.arange(len(text))[:, None], np.broadcast_to(positions, text.shape)
        for done in range(self.most_hops):
            reached = np.where(done < hops, hop_to[rows, reached], reached)
        labels = np.where(reached < 0, self.none, text[rows, reached])
        no_label = np.full_like(hops, PAD)  # for the first token, which gives k
        return Problems(np.hstack([self.none + hops, text]), np.hstack([no_label, labels]))

    @override
    def answer_mask(self, answers: Tokens) -> Mask:
        """Score each position whose label is a letter, and the last, whose label is the answer."""
        is_last = np.arange(answers.shape[1]) == (answers != PAD).sum(1, keepdims=True)
        return (answers != PAD) & ((answers != self.none) | is_last)

    @override
    def parse(self, text: str) -> list[int]:
        last = string.ascii_lowercase[self.letters - 1]
        match = re.fullmatch(
            rf"([0-9]+):?([a-{last}]{{1,{self.length}}})", normalize_text(text).replace(" ", "")
        )
        if not match or not self.fewest_hops <= int(match[1]) <= self.most_hops:
            hops = f"from {self.fewest_hops} to {self.most_hops} hops"
            if self.fewest_hops == self.most_hops:
                hops = f"the number of hops, which is always {self.most_hops},"
            raise UserError(
                f"Type {hops} and then up to "
                f"{self.length} letters from a to {last}, such as {self.fewest_hops} : abcacb."
            )
        if repeat := re.search(r"(.)\1", match[2]):
            raise UserError(f"No letter may follow itself, as in {repeat[0]}.")
        return [self.none + int(match[1]), *map(string.ascii_lowercase.index, match[2])]

    def walk(self, prompt: list[int], start: int) -> list[int]:
        """Return the positions that the hops visit from `start`, ending early if one fails."""
        text, stops = prompt[1:], [start]
        for _ in range(prompt[0] - self.none):
            if matches := [j for j in range(stops[-1]) if text[j] == text[stops[-1]]]:
                stops.append(matches[-1] + 1)
        return stops

    @override
    def solve(self, prompt: list[int]) -> list[int]:
        hops, text = prompt[0] - self.none, prompt[1:]
        walks = (self.walk(prompt, start) for start in range(len(text)))
        return [PAD, *(text[stops[-1]] if len(stops) > hops else self.none for stops in walks)]

    @override
    def show_problem(self, prompt: list[int]) -> str:
        hops, *text = (self.vocabulary[token] for token in prompt)
        return f"{hops} : {''.join(text)}"

    @override
    def show_answer(self, answer: list[int]) -> str:
        return self.vocabulary[answer[-1]]
