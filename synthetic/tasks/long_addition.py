"""Addition of any length, by position coupling (Cho et al., 2024). See docs/length.md.

Numbers are written least significant digit first, with one digit more than the longer operand has.
Both digits of a column share a position id with the token that predicts that column of the sum:

    12+987    tokens        2 1 0 0   7 8 9 0   =   9 9 9 0
              position ids  0 1 2 3   0 1 2 3   0   1 2 3 4
"""

import re
from dataclasses import dataclass
from typing import override

import numpy as np

from lm.errors import UserError, require_range
from synthetic.parsing import FULL_WIDTH_TO_ASCII, NUMBER, parse_number
from synthetic.task import (
    PAD,
    TEST_SET_SIZE,
    Mask,
    Problems,
    Random,
    Task,
    Tokens,
    curriculum_size,
)

SECOND_ZERO, SUM_ZERO, EQUALS = 10, 20, 30  # token ids; the first operand's digits are 0 to 9
MAX_DIGITS, MAX_TRAIN_DIGITS = 1000, 10
DIGITS_ALWAYS_TRAINED = 2  # sums of numbers this short are too few to hold any out
MAX_PROBLEM_CHARS = 4 * MAX_DIGITS  # leaves room for separators
MAX_SUMS, DEFAULT_TEST_DIGITS = 10_000, 100_000
CURRICULUM_FRACTION = 0.25
# Only 9 + 9 can give the digit 9 and also carry, so training needs more such columns than chance.
TRAIN_DOUBLE_NINES = 0.08


@dataclass(frozen=True)
class LongAddition(Task):
    digits: int = 10  # of the longer operand in a test sum; training never exceeds this, or 10
    sums: int = 0  # in the test set; 0 means 2,000, or fewer if they are long
    coupled: bool = True  # false gives the tokens the usual positions, as a control

    fixed_tokenization = True
    answer_length_given = True  # it is the number of columns in the prompt

    def __post_init__(self) -> None:
        require_range("digits", self.digits, 1, MAX_DIGITS)
        require_range("sums", self.sums, 0, MAX_SUMS)

    @property
    @override
    def vocabulary(self) -> list[str]:
        return [*"0123456789" * 3, "="]  # each operand and the sum have their own digit tokens

    @property
    @override
    def context(self) -> int:
        return 3 * (MAX_DIGITS + 1) + 1

    @override
    def position_ids(self, prompt: list[int], length: int) -> list[int] | None:
        if not self.coupled:
            return None
        columns = range(len(prompt) // 2)
        return [*columns, *columns, *range(length)][:length]

    @override
    def sample(self, random: Random, count: int) -> Problems:
        return _sample_sums(random, np.full(count, self.digits))

    @override
    def sample_train(self, random: Random, count: int, progress: float) -> Problems:
        """Grow the sums early in the run. Most have the longest length, and the rest any."""
        limit = min(self.digits, MAX_TRAIN_DIGITS)
        longest = curriculum_size(DIGITS_ALWAYS_TRAINED, limit, progress / CURRICULUM_FRACTION)
        lengths = random.integers(1, 4 * longest, count).clip(max=longest)
        return _sample_sums(random, lengths, TRAIN_DOUBLE_NINES)

    @override
    def held_out(self, problems: Problems) -> Mask:
        digits = problems.lengths // 2 - 1
        by_hash = super().held_out(problems) & (digits > DIGITS_ALWAYS_TRAINED)
        return by_hash | (digits > MAX_TRAIN_DIGITS)

    @override
    def unseen(self, random: Random, count: int) -> Problems:
        if DIGITS_ALWAYS_TRAINED < self.digits <= MAX_TRAIN_DIGITS:
            return super().unseen(random, count)
        return self.sample(random, count)  # all of these are held out, or none is

    @override
    def test_set(self) -> Problems:
        count = self.sums or min(TEST_SET_SIZE, DEFAULT_TEST_DIGITS // self.digits)
        return self.unseen(np.random.default_rng(0), count)

    @override
    def require_held_out(self) -> None:
        if self.digits <= DIGITS_ALWAYS_TRAINED:
            raise UserError(
                f"Sums of up to {DIGITS_ALWAYS_TRAINED} digits are all trained on, so none is left "
                f"to test. Set digits={DIGITS_ALWAYS_TRAINED + 1} or more."
            )

    @override
    def parse(self, text: str) -> list[int]:
        if len(text) <= MAX_PROBLEM_CHARS:
            text = " ".join(text.translate(FULL_WIDTH_TO_ASCII).split())
            if match := re.fullmatch(rf"{NUMBER} ?\+ ?{NUMBER}(?: ?= ?\??)?", text):
                a, b = (re.sub(r"\D", "", term).lstrip("0") or "0" for term in match.groups())
                if (digits := max(len(a), len(b))) <= MAX_DIGITS:
                    first, second = _to_digits(a, digits + 1), _to_digits(b, digits + 1)
                    return [*first, *(SECOND_ZERO + digit for digit in second), EQUALS]
        raise UserError(
            f"Type a sum of two whole numbers of at most {MAX_DIGITS:,} digits each, "
            "such as 12+987."
        )

    def operands(self, prompt: list[int]) -> list[int]:
        """Return the two operands as integers."""
        columns = len(prompt) // 2
        return [int(self.show_answer(half)) for half in (prompt[:columns], prompt[columns:-1])]

    @override
    def solve(self, prompt: list[int]) -> list[int]:
        total = str(sum(self.operands(prompt)))
        return [SUM_ZERO + digit for digit in _to_digits(total, len(prompt) // 2)]

    def parse_answer(self, prompt: list[int], text: str) -> list[int]:
        columns = len(prompt) // 2
        return [SUM_ZERO + digit for digit in _to_digits(parse_number(text, columns), columns)]

    @override
    def show_problem(self, prompt: list[int]) -> str:
        return "+".join(map(str, self.operands(prompt)))

    @override
    def show_answer(self, answer: list[int]) -> str:
        vocabulary = self.vocabulary
        return "".join(vocabulary[token] for token in reversed(answer)).lstrip("0") or "0"


def _to_digits(number: str, count: int) -> list[int]:
    """Return `count` digits of the number, least significant first."""
    return [int(digit) for digit in reversed(number.zfill(count))]


def _sample_sums(rng: Random, lengths: Tokens, double_nines: float = 0) -> Problems:
    """Sample sums whose longer operands have these lengths, with the cases that chance misses."""
    count, columns = len(lengths), np.arange(lengths.max() + 1)
    a, b = rng.integers(10, size=(2, count, len(columns)))
    a, b = np.where(rng.random(a.shape) < double_nines, 9, (a, b))
    style = rng.integers(8, size=(count, 1))  # styles 6 and 7 leave all digits uniform
    most = rng.random((2, *a.shape)) < rng.uniform(0.5, 1.1, (count, 1))

    a, b = np.where((style == 0) & most, 0, (a, b))  # runs of zeros
    a, b = np.where((style == 1) & most, rng.integers(10, size=(2, count, 1)), (a, b))  # of a digit
    a = np.where((style == 2) & (most[0] | (rng.random((count, 1)) < 0.5)), 9, a)  # of nines
    is_leading = (columns == lengths[:, None] - 1) & (columns > 0)
    starts_carry = (style == 3) & (columns == 0)
    a = np.where((is_leading | starts_carry) & (a == 0), rng.integers(1, 10, (count, 1)), a)
    b = np.where(style == 3, np.where(starts_carry, 10, 9) - a, b)  # a carry through every digit
    b = np.where((style == 4) & most[0], 9 - a, b)  # most columns would pass a carry on
    shorter = rng.integers(lengths + 1)[:, None]
    b = np.where(((style == 2) | (style == 5)) & (columns >= shorter), 0, b)

    operands = np.stack([a, b]) * (columns < lengths[:, None])
    a, b = np.where(rng.random((count, 1)) < 0.5, operands, operands[::-1])
    return _make_problems(a, b, lengths + 1)


def _make_problems(a: Tokens, b: Tokens, widths: Tokens) -> Problems:
    """Tokenize and add rows of digits [count, columns], of which each uses its first `widths`."""
    total = a + b
    for column in range(1, total.shape[1]):
        total[:, column] += total[:, column - 1] // 10
    prompts, answers = np.full((len(a), 2 * a.shape[1] + 1), PAD), np.full(a.shape, PAD)
    for row, width in enumerate(widths):
        prompts[row, :width] = a[row, :width]
        prompts[row, width : 2 * width] = SECOND_ZERO + b[row, :width]
        prompts[row, 2 * width] = EQUALS
        answers[row, :width] = SUM_ZERO + total[row, :width] % 10
    return Problems(prompts, answers)
