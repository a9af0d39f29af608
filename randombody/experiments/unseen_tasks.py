"""Two tasks that played no part in choosing the shared body, defined as a user's own would be.

Recorded commands name these classes by this module's path.
"""

from abc import abstractmethod
from dataclasses import dataclass
from typing import override

import numpy as np

from lm.errors import UserError
from synthetic.task import Problems, Random, Task, Tokens


@dataclass(frozen=True)
class DigitRearrangement(Task):
    length: int = 5

    @abstractmethod
    def rearrange(self, digits: Tokens) -> Tokens: ...

    @property
    @override
    def vocabulary(self) -> list[str]:
        return list("0123456789")

    @property
    @override
    def context(self) -> int:
        return 2 * self.length

    @override
    def sample(self, rng: Random, count: int) -> Problems:
        digits = rng.integers(10, size=(count, self.length))
        return Problems(digits, self.rearrange(digits))

    @override
    def parse(self, text: str) -> list[int]:
        digits = text.replace(" ", "")
        if len(digits) != self.length or not digits.isdecimal():
            raise UserError(f"Type {self.length} digits.")
        return [int(digit) for digit in digits]

    @override
    def solve(self, prompt: list[int]) -> list[int]:
        return [int(digit) for digit in self.rearrange(np.array([prompt]))[0]]


@dataclass(frozen=True)
class Sorting(DigitRearrangement):
    @override
    def rearrange(self, digits: Tokens) -> Tokens:
        return np.sort(digits)


@dataclass(frozen=True)
class Reversal(DigitRearrangement):
    length: int = 10

    @override
    def rearrange(self, digits: Tokens) -> Tokens:
        return digits[:, ::-1].copy()
