"""Decimal addition (Zhong and Andreas, 2024).

Numbers are zero-padded and tokens least significant digit first. With `digits=3`, 12+987 is the
prompt `2 1 0 + 7 8 9 =` and the answer `9 9 9 end end`. A final carry replaces the first `end`.
"""

from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import override

import numpy as np

from lm.errors import require_range
from synthetic.parsing import normalize_text, parse_number, parse_sum
from synthetic.task import TEST_SET_SIZE, Mask, Problems, Random, Task, Tokens, sample_split

PLUS, EQUALS, ANSWER_ZERO, END = 10, 11, 12, 22  # token ids
DIGITS_ALWAYS_TRAINED = 2  # sums of numbers this short are too few to hold any out


@dataclass(frozen=True)
class Addition(Task):
    digits: int = 10
    # To test length generalisation: train on no more digits than this. 0 trains on all.
    train_digits: int = field(default=0, metadata={"optional": True})

    def __post_init__(self) -> None:
        require_range("digits", self.digits, DIGITS_ALWAYS_TRAINED + 1, 18)
        if self.train_digits:
            require_range("train_digits", self.train_digits, DIGITS_ALWAYS_TRAINED + 1, self.digits)

    @property
    @override
    def vocabulary(self) -> list[str]:
        return [*"0123456789+=", *"0123456789", "end"]  # answer digits are separate tokens

    @property
    @override
    def context(self) -> int:
        return 3 * self.digits + 4

    @override
    def sample(self, random: Random, count: int) -> Problems:
        return self._sample_with_digits(self.digits, random, count)

    @override
    def sample_train(self, random: Random, count: int, progress: float) -> Problems:
        """Mix in what people type but uniform sampling misses: short numbers, runs and carries."""
        shape = (count, self.digits)
        a, b = random.integers(10, size=(2, *shape))
        # Styles 0 to 2 overwrite digits at random. The other five leave them all uniform.
        style = random.integers(8, size=(count, 1))
        overwrite = random.random(shape) < random.uniform(0.5, 1.1, (count, 1))
        a = np.where((style == 0) & overwrite, 9, a)  # runs of nines
        b = np.where((style <= 1) & overwrite, 9 - a, b)  # columns that pass a carry on
        repeated_digit = random.choice([0, 0, 9, 1, 5], (2, count, 1))
        a, b = np.where((style == 2) & overwrite, repeated_digit, (a, b))

        max_digits = self.train_digits or self.digits
        lengths = random.integers(1, max_digits + 1, (2, count))
        lengths[:, random.random(count) < 0.5] = max_digits
        operands = (np.stack([a, b]) @ 10 ** np.arange(self.digits)) % 10**lengths
        return self._make_problems(*random.permuted(operands, axis=0))

    @override
    def held_out(self, problems: Problems) -> Mask:
        operands = problems.prompts.reshape(-1, 2, self.digits + 1)  # each ends in + or =
        has_long_operand = operands[..., DIGITS_ALWAYS_TRAINED:-1].any((1, 2))
        return super().held_out(problems) & has_long_operand

    @override
    def further_tests(self) -> dict[str, Problems]:
        return {"trained_length": self._trained_length_test_set} if self.train_digits else {}

    @override
    def parse(self, text: str) -> list[int]:
        a, b = parse_sum(normalize_text(text), 10**self.digits - 1, "12+987")
        return self._make_problems(np.array([a]), np.array([b])).prompts[0].tolist()

    def operands(self, prompt: list[int]) -> list[int]:
        """Return the two operands as integers."""
        halves = prompt[: self.digits], prompt[self.digits + 1 : -1]
        return [int("".join(map(str, reversed(half)))) for half in halves]

    @override
    def solve(self, prompt: list[int]) -> list[int]:
        return self.parse_answer(prompt, str(sum(self.operands(prompt))))

    def parse_answer(self, prompt: list[int], text: str) -> list[int]:
        digits = parse_number(text, self.digits + 1).zfill(self.digits)[::-1]
        return [*(ANSWER_ZERO + int(digit) for digit in digits), END, END][: self.digits + 2]

    @override
    def show_problem(self, prompt: list[int]) -> str:
        return "+".join(map(str, self.operands(prompt)))

    @override
    def show_answer(self, answer: list[int]) -> str:
        tokens = answer[: answer.index(END)] if END in answer else answer
        digits = "".join(self.vocabulary[token] for token in reversed(tokens))
        return digits.lstrip("0") or digits[-1:]

    @cached_property
    def _trained_length_test_set(self) -> Problems:
        sample = partial(self._sample_with_digits, self.train_digits, np.random.default_rng(0))
        return sample_split(self, sample, TEST_SET_SIZE, held_out=True)

    def _sample_with_digits(self, digits: int, rng: Random, count: int) -> Problems:
        return self._make_problems(*rng.integers(10 ** (digits - 1), 10**digits, (2, count)))

    def _make_problems(self, a: Tokens, b: Tokens) -> Problems:
        powers, ones = 10 ** np.arange(self.digits), np.ones((len(a), 1), np.int64)
        a_digits, b_digits, sum_digits = np.stack([a, b, a + b])[..., None] // powers % 10
        final_carry = np.where((a + b)[:, None] >= 10**self.digits, ANSWER_ZERO + 1, END)
        return Problems(
            np.hstack([a_digits, PLUS * ones, b_digits, EQUALS * ones]),
            np.hstack([ANSWER_ZERO + sum_digits, final_carry, END * ones]),
        )
