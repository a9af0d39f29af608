"""Function composition: apply several functions in turn to a digit string (Ramesh et al., 2024).

A prompt has one slot for each function, and then the string. Each slot has its own set of
functions: bijections, which replace each digit, or permutations, which reorder the string.
Function 0 is the identity. A composition is "in order" if every slot holds one of its own
functions or the identity. Training sees a few compositions, and the test is on the rest.
"""

import re
import string
from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar, override

import numpy as np

from lm.errors import UserError, require_range
from lm.model import seeded
from lm.model.config import Scales
from lm.training.config import OptimizerConfig, make_recipe
from lm.training.shared_body import make_shared_recipe
from synthetic.parsing import normalize_text
from synthetic.recipes import LSTM_RECIPE, RANDOM_RECIPE, TRAINED_RECIPE, make_soap_config
from synthetic.task import Mask, Problems, Random, Task, Tokens, hash_rows

DIGITS = 10  # tokens 0 to 9 are the digits, and function f is token DIGITS + f
MAX_EXHAUSTIVE_TEST = 5000  # with more compositions than this, the test samples them

CHRONO_LSTM_RECIPE = LSTM_RECIPE.override(
    width=160,
    layers=1,
    chrono_init=True,
    scales=Scales(),
    optimizer=make_soap_config(embedding=0.02, body=0.01, unembedding=0.005, weight_decay=0.03),
)
RECIPES = {
    "random": make_recipe(
        width=256,
        heads=4,
        batch_size=16,
        steps=2800,
        scales=Scales(query_key=1.5, attention_out=2),
        optimizer=make_soap_config(embedding=0.1, unembedding=0.015),
    ),
    "shared": make_shared_recipe(
        batch_size=16, steps=5000, optimizer=make_soap_config(embedding=0.1, unembedding=0.015)
    ),
    "lstm": CHRONO_LSTM_RECIPE.override(batch_size=32, steps=5000),
    "paper": make_recipe(
        width=120,
        layers=12,
        heads=12,
        batch_size=16,
        steps=6250,
        scales=Scales(),
        optimizer=replace(OptimizerConfig.from_paper(3e-4, weight_decay=0.1), warmup_steps=200),
    ),
}


@dataclass(frozen=True)
class Composition(Task):
    """The answer is the string after each function."""

    step_by_step: ClassVar[bool] = True
    recipes = RECIPES

    slots: str = "bbbbb"  # one letter for each slot: b for bijections, p for permutations
    functions: int = 4  # in each slot, besides the identity
    length: int = 6
    train_on: str = "random"  # or "base": the compositions of at most one function
    seen: int = 100  # random in-order compositions to train on
    seen_out_of_order: int = 0  # and this many more with any function in any slot
    displacement: int = 0  # in the test, how many slots hold another slot's function
    draw: int = 0  # the seed of the functions and of the choice of training compositions

    def __post_init__(self) -> None:
        if not re.fullmatch("[bp]{2,8}", self.slots):
            raise UserError(f"slots must be 2 to 8 letters, each b or p, not {self.slots!r}.")
        if self.train_on not in ("random", "base"):
            raise UserError(f"train_on must be random or base, not {self.train_on!r}.")
        require_range("functions", self.functions, 1, 99)
        require_range("length", self.length, 2, 30)
        in_order = (self.functions + 1) ** len(self.slots)
        require_range("The number of in-order compositions", in_order, 1, 1_000_000)
        if self.train_on == "random":
            require_range("seen", self.seen, 1, in_order - 1)
        require_range("seen_out_of_order", self.seen_out_of_order, 0, 1_000_000)
        require_range("displacement", self.displacement, 0, len(self.slots))

    @cached_property
    def function_names(self) -> list[str]:
        """Return the name of each function: "0" for the identity, then "a1", "a2" and so on."""
        letters = string.ascii_lowercase[: len(self.slots)]
        return ["0", *(f"{slot}{n + 1}" for slot in letters for n in range(self.functions))]

    @property
    @override
    def vocabulary(self) -> list[str]:
        return [*string.digits, "id", *self.function_names[1:]]

    @property
    @override
    def context(self) -> int:
        return len(self.slots) + self.length * (1 + (len(self.slots) if self.step_by_step else 1))

    @cached_property
    def lookup_tables(self) -> tuple[Tokens, Tokens]:
        """Return two lookup tables: [function, digit] -> digit, [function, position] -> source."""
        digit_maps = np.tile(np.arange(DIGITS), (len(self.function_names), 1))
        orders = np.tile(np.arange(self.length), (len(self.function_names), 1))
        for function, name in enumerate(self.function_names[1:], 1):
            table = digit_maps if self.is_bijection(function) else orders
            table[function] = seeded.permutation(f"{self.draw}/{name}", table.shape[1])
        return digit_maps, orders

    def label(self, function: int) -> str:
        return self.vocabulary[DIGITS + function]

    def is_bijection(self, function: int) -> bool:
        return self.slots[(function - 1) // self.functions] == "b"

    @cached_property
    def in_order(self) -> Tokens:
        """Return every in-order composition, as function ids [count, slots]."""
        slots = len(self.slots)
        choices = np.indices([self.functions + 1] * slots).reshape(slots, -1).T
        return np.where(choices > 0, choices + self.functions * np.arange(slots), 0)

    @cached_property
    def train_compositions(self) -> Tokens:
        """Return the compositions that training sees, as function ids [count, slots]."""
        if self.train_on == "base":
            chosen = self.in_order[(self.in_order > 0).sum(1) <= 1]
        else:
            order = seeded.permutation(f"{self.draw}/seen", len(self.in_order))
            chosen = self.in_order[order[: self.seen]]
        count = self.seen_out_of_order * len(self.slots)
        out_of_order = seeded.integers(f"{self.draw}/out of order", count, len(self.function_names))
        return np.vstack([chosen, out_of_order.reshape(-1, len(self.slots))])

    @override
    def sample(self, random: Random, count: int) -> Problems:
        slots, per_slot = len(self.slots), self.functions
        functions = random.choice(self.in_order, count)
        displaced = random.random((count, slots)).argsort(1) < self.displacement
        # Counting on from the end of a slot's own functions, and wrapping, reaches all the others.
        offsets = random.integers(per_slot, per_slot * slots, (count, slots))
        from_other_slots = 1 + (per_slot * np.arange(slots) + offsets) % (per_slot * slots)
        return self.make_problems(random, np.where(displaced, from_other_slots, functions))

    @override
    def sample_train(self, random: Random, count: int, progress: float) -> Problems:
        return self.make_problems(random, random.choice(self.train_compositions, count))

    @override
    def held_out(self, problems: Problems) -> Mask:
        functions = problems.prompts[:, : len(self.slots)] - DIGITS
        return ~np.isin(hash_rows(functions), hash_rows(self.train_compositions))

    @override
    def answer_mask(self, answers: Tokens) -> Mask:
        last_string = np.arange(answers.shape[1]) >= answers.shape[1] - self.length
        return np.broadcast_to(last_string, answers.shape)

    @override
    def test_set(self) -> Problems:
        if self.displacement or len(self.in_order) > MAX_EXHAUSTIVE_TEST:
            return super().test_set()
        problems = self.make_problems(np.random.default_rng(0), self.in_order)
        return problems.take(self.held_out(problems))

    @override
    def parse(self, text: str) -> list[int]:
        function_text, _, digit_text = normalize_text(text).rpartition(":")
        words = function_text.replace(",", " ").split()
        digits = re.sub("[ ,]", "", digit_text)
        if len(words) == 1 and self.functions < 10:  # typed without spaces, as in "20413"
            words = re.findall("[a-z]?.", words[0])
        names = list(map(_name_function, string.ascii_lowercase, words))
        if len(names) != len(self.slots) or set(names) - set(self.function_names):
            letters = string.ascii_lowercase[: len(self.slots)]
            example = " ".join("id" if n % 2 else f"{letter}1" for n, letter in enumerate(letters))
            raise UserError(
                f"Type {len(self.slots)} functions, each id (the identity) or one of a1 to "
                f"{self.function_names[-1]}, then a colon and {self.length} digits, such as "
                f"{example} : {('381904' * 5)[: self.length]}."
            )
        if not re.fullmatch(f"[0-9]{{{self.length}}}", digits):
            raise UserError(f"The string must be {self.length} digits, each from 0 to 9.")
        return [*(DIGITS + self.function_names.index(name) for name in names), *map(int, digits)]

    def get_functions(self, prompt: list[int]) -> list[int]:
        return [token - DIGITS for token in prompt[: len(self.slots)]]

    @override
    def solve(self, prompt: list[int]) -> list[int]:
        digit_maps, orders = self.lookup_tables
        digits, steps = prompt[len(self.slots) :], []
        for function in self.get_functions(prompt):
            digits = [int(digit_maps[function][digits[source]]) for source in orders[function]]
            steps += digits
        return steps if self.step_by_step else digits

    @override
    def show_problem(self, prompt: list[int]) -> str:
        names = (self.function_names[function] for function in self.get_functions(prompt))
        words = map(str.removeprefix, names, string.ascii_lowercase)  # b2 in slot b shows as 2
        return f"{' '.join(words)} : {self.show_answer(prompt)}"

    @override
    def show_answer(self, answer: list[int]) -> str:
        return "".join(str(token) if token < DIGITS else "?" for token in answer[-self.length :])

    def make_problems(self, rng: Random, functions: Tokens) -> Problems:
        """Return a problem on a random string for each composition in [count, slots]."""
        digit_maps, orders = self.lookup_tables
        strings = [rng.integers(DIGITS, size=(len(functions), self.length))]
        for function in functions.T:
            reordered = np.take_along_axis(strings[-1], orders[function], 1)
            strings.append(np.take_along_axis(digit_maps[function], reordered, 1))
        answers = np.hstack(strings[1:]) if self.step_by_step else strings[-1]
        return Problems(np.hstack([DIGITS + functions, strings[0]]), answers)


@dataclass(frozen=True)
class DirectComposition(Composition):
    """The answer is only the last string."""

    step_by_step = False
    recipes = RECIPES | {
        "random": RANDOM_RECIPE,
        "trained": TRAINED_RECIPE.override(steps=3000),
        "shared": make_shared_recipe(
            batch_size=32, steps=7000, optimizer=make_soap_config(embedding=0.06, unembedding=0.005)
        ),
        "lstm": CHRONO_LSTM_RECIPE.override(batch_size=64, steps=7000),
    }


def _name_function(slot: str, word: str) -> str:
    """Return the full name of a function typed in a slot: "2" in slot c is "c2"."""
    word = slot + word if word.isdecimal() else word
    return "0" if word == "id" or word[1:] == "0" else word
