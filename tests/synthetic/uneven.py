"""A task whose answers differ in length, and whose test set does not divide by two."""

from dataclasses import dataclass

import numpy as np

from synthetic.task import PAD, Problems, Task


@dataclass(frozen=True)
class Uneven(Task):
    vocabulary = tuple("0123456789")
    context = 12
    answer_length_given = True

    def sample(self, random, count):
        prompts = random.integers(10, size=(count, 6))
        return Problems(prompts, np.where(np.arange(6) <= prompts[:, :1] % 6, prompts, PAD))

    def test_set(self):
        return super().test_set().take(slice(23))

    def parse(self, text):
        return [int(digit) for digit in text]

    def solve(self, prompt):
        return [token if index <= prompt[0] % 6 else PAD for index, token in enumerate(prompt)]
