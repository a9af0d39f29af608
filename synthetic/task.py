"""The `Task` base class, which the trainer, the commands and the app all work from."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lm.errors import UserError
from lm.training.config import RunConfig
from synthetic.recipes import POSITION_ID_RECIPES

Tokens = NDArray[np.int64]
Mask = NDArray[np.bool_]
Random = np.random.Generator

PAD = -1
HELD_OUT_ONE_IN = 20
TEST_SET_SIZE = 2000
MAX_SAMPLING_ROUNDS = 100


class Problems(NamedTuple):
    """A batch of prompts and their true answers, as token ids."""

    prompts: Tokens  # [count, longest prompt]; shorter prompts end in PAD
    answers: Tokens  # [count, longest answer]; so do shorter answers

    @property
    def lengths(self) -> Tokens:
        return (self.prompts != PAD).sum(1)

    def take(self, rows: Mask | Tokens | slice) -> "Problems":
        return Problems(self.prompts[rows], self.answers[rows])


@dataclass(frozen=True)
class Task(ABC):
    """An algorithmic task: a sampler of problems, a parser for typed ones, and a solver.

    Subclass it as a frozen dataclass. Its fields are its sizes, which `--set` can change.
    """

    # If true, the answer is one label for each prompt token, not tokens that follow the prompt.
    labels_each_token: ClassVar[bool] = False
    # If true, no size changes how a problem is tokenized, solved or held out, so a model can be
    # evaluated on the test set of any other size.
    fixed_tokenization: ClassVar[bool] = False
    # If true, the model is told each answer's length, so answers that vary need no end token.
    answer_length_given: ClassVar[bool] = False
    # Hyperparameters tuned for this task. They override `recipes.DEFAULT_RECIPES` by name.
    recipes: ClassVar[Mapping[str, RunConfig]] = {}
    # A subclass of `TaskDataset`, for a task whose loss is not cross-entropy on the answer.
    dataset_class: ClassVar[type | None] = None

    @property
    @abstractmethod
    def vocabulary(self) -> list[str]:
        """Return the text of each token, indexed by token id."""

    @property
    @abstractmethod
    def context(self) -> int:
        """Return the length in tokens of the longest prompt and its answer together."""

    @abstractmethod
    def sample(self, random: Random, count: int) -> Problems:
        """Sample `count` problems with their answers, from the distribution to test on."""

    @abstractmethod
    def parse(self, text: str) -> list[int]:
        """Return the prompt for a typed problem, or raise a `UserError` that says what is valid."""

    @abstractmethod
    def solve(self, prompt: list[int]) -> list[int]:
        """Return the true answer."""

    def show_problem(self, prompt: list[int]) -> str:
        """Format a prompt as text that `parse` accepts."""
        return " ".join(self.vocabulary[token] for token in prompt)

    def show_answer(self, answer: list[int]) -> str:
        """Format an answer as text."""
        return " ".join(self.vocabulary[token] for token in answer)

    def sample_train(self, random: Random, count: int, progress: float) -> Problems:
        """Sample from the training distribution when `progress` (0 to 1) of the run is done."""
        return self.sample(random, count)

    def held_out(self, problems: Problems) -> Mask:
        """Return which problems are for testing only."""
        return hash_rows(problems.prompts) % HELD_OUT_ONE_IN == 0

    def answer_mask(self, answers: Tokens) -> Mask:
        """Return which answer tokens count in evaluation. Training uses all but the padding."""
        return answers != PAD

    def position_ids(self, prompt: list[int], length: int) -> Sequence[int] | None:
        """Return the position ids of the first `length` tokens of the prompt and its answer.

        `None` stands for 0, 1, 2, ... Tokens that belong together can be given the same id.
        """
        return None

    def training_set(self, random: Random, count: int, progress: float) -> Problems:
        """Sample one training batch: problems from `sample_train` that are not held out."""
        return sample_split(
            self, lambda n: self.sample_train(random, n, progress), count, held_out=False
        )

    def unseen(self, random: Random, count: int) -> Problems:
        """Sample problems that are held out of training."""
        return sample_split(self, lambda n: self.sample(random, n), count, held_out=True)

    def test_set(self) -> Problems:
        """Return the test set, which is the same for every run of this task."""
        return self.unseen(np.random.default_rng(0), TEST_SET_SIZE)

    def require_held_out(self) -> None:  # noqa: B027
        """Raise a `UserError` if, at these sizes, the test set would be problems to train on."""

    def further_tests(self) -> dict[str, Problems]:
        """Return extra test sets by name. Each is reported as `exact_match_NAME`."""
        return {}

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if cls.position_ids is not Task.position_ids:
            cls.recipes = {**POSITION_ID_RECIPES, **cls.recipes}


def sample_split(
    task: Task, sample: Callable[[int], Problems], count: int, *, held_out: bool
) -> Problems:
    """Rejection-sample `count` problems that are all held out, or all not held out."""
    prompts, answers, missing = [], [], count
    for _ in range(MAX_SAMPLING_ROUNDS):
        # Oversample a little, so that one round is usually enough. Seeded runs depend on this size.
        drawn = sample((missing + missing // 8 + 4) * (HELD_OUT_ONE_IN if held_out else 1))
        kept = drawn.take(task.held_out(drawn) == held_out).take(slice(missing))
        prompts.append(kept.prompts)
        answers.append(kept.answers)
        missing -= len(kept.prompts)
        if missing == 0:
            return Problems(concat_padded(prompts), concat_padded(answers))
    raise UserError(f"At this size the task has too few problems to hold some out: {task}.")


def hash_rows(rows: Tokens) -> NDArray[np.uint64]:
    """Hash each row, ignoring padding. It decides the test split, so its values must not change."""
    positions = np.arange(rows.shape[1], dtype=np.uint64) << np.uint64(32)
    token_hashes = _splitmix64(rows.astype(np.uint64) + positions + np.uint64(1))
    return _splitmix64((token_hashes * (rows != PAD)).sum(1, dtype=np.uint64))


def _splitmix64(x: NDArray[np.uint64]) -> NDArray[np.uint64]:
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))


def concat_padded(parts: Sequence[Tokens]) -> Tokens:
    """Concatenate the rows of 2-D arrays, padding them on the right to one width."""
    result = np.full((sum(map(len, parts)), max(part.shape[1] for part in parts)), PAD)
    start = 0
    for part in parts:
        result[start : start + len(part), : part.shape[1]] = part
        start += len(part)
    return result


def strip_padding(row: Tokens | Sequence[int]) -> list[int]:
    """Return a prompt or an answer without its padding."""
    return [int(token) for token in row if token != PAD]


def append_token(rows: Tokens, lengths: Tokens, token: Tokens | int) -> Tokens:
    """Return the first `lengths` tokens of each row, then `token`, then padding."""
    positions = np.arange(rows.shape[1] + 1)
    result = np.where(positions < lengths[:, None], np.pad(rows, ((0, 0), (0, 1))), PAD)
    result[np.arange(len(rows)), lengths] = token
    return result


def curriculum_size(start: int, end: int, progress: float) -> int:
    """Return a size that grows linearly from `start`, and stays at `end` once `progress` is 1."""
    return min(end, round(start + (end - start) * progress))
