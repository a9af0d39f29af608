"""Problems that the user chooses: on the command line, in a file, or by setting other sizes."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from lm.errors import UserError, prefix_errors
from lm.text.decoding import TextFile, omit_encoding_hint
from lm.text.files import File, report_read_errors
from synthetic.task import TEST_SET_SIZE, Problems, Task, concat_padded, sample_split, strip_padding
from synthetic.tasks import get_optional_sizes, get_sizes, make_task

MAX_PROBLEMS = 100_000
MAX_LINE_CHARS = 100_000
SAMPLE_SIZE = 200  # sampled to find out whether a task can parse problems of other sizes


class _AnswerMismatch(UserError):
    """The same problem has different answers at two sizes, as with another modulus."""


def parse_arguments(words: Sequence[str], task: Task) -> list[list[int]]:
    """Parse each argument as a problem, or else all as one, as for `12 + 30` without quotes."""
    with suppress(UserError):
        return [task.parse(word) for word in words]
    try:
        return [task.parse(" ".join(words))]
    except UserError:
        if not any(is_problem(word, task) for word in words):
            raise
    return parse_problems(words, task)  # raises, and names the first word that is not a problem


def parse_problems(texts: Iterable[str], task: Task) -> list[list[int]]:
    prompts = []
    for text in texts:
        with prefix_errors(f"{text[:60]!r} is not a problem."):
            prompts.append(task.parse(text))
    return prompts


def is_problem(text: str, task: Task) -> bool:
    try:
        task.parse(text)
    except UserError:
        return False
    return True


def read_prompts(path: Path, task: Task) -> list[list[int]]:
    """Parse a file with one problem on each line. Blank lines are skipped."""
    prompts: list[list[int]] = []
    for number, line in _read_lines(path):
        if len(line) > MAX_LINE_CHARS:
            raise UserError(f"{path}, line {number}, has over {MAX_LINE_CHARS:,} characters.")
        if not line.strip():
            continue
        if len(prompts) == MAX_PROBLEMS:
            raise UserError(f"{path} has more than {MAX_PROBLEMS:,} problems. Split it.")
        with prefix_errors(f"{path}, line {number}:"):
            prompts.append(_parse_line(line.strip().strip('"'), task))  # spreadsheets add quotes
    if not prompts:
        raise UserError(f"{path} contains no problems.")
    return prompts


def solve_prompts(prompts: list[list[int]], task: Task) -> Problems:
    """Solve the prompts, and pad them and their answers into a batch."""
    return Problems(
        concat_padded([np.array([prompt]) for prompt in prompts]),
        concat_padded([np.array([task.solve(prompt)]) for prompt in prompts]),
    )


def make_resized_test_set(
    task: Task, sizes: Mapping[str, Any], any_length: bool
) -> tuple[Task, Problems]:
    """Return a test set at other sizes for a model of `task`, and the task it is tokenized for.

    If `task` can parse the resized problems, it tokenizes them. A short sum is then padded as in
    training, and only held-out problems are kept. Otherwise the resized task's own test set is
    used, provided that the vocabulary is the same and that it fits the context (or `any_length`).
    """
    optional = get_optional_sizes(task)
    base_sizes = {name: value for name, value in get_sizes(task).items() if name not in optional}
    resized = make_task(type(task), base_sizes | dict(sizes))
    resized.require_held_out()
    if task.fixed_tokenization:
        return resized, resized.test_set()
    rng = np.random.default_rng(0)

    def sample_retokenized(count: int) -> Problems:
        prompts = []
        for row in resized.sample(rng, count).prompts:
            original = strip_padding(row)
            prompt = task.parse(resized.show_problem(original))
            if not _format_answers(task, prompt) & _format_answers(resized, original):
                raise _AnswerMismatch(
                    "Those sizes change the right answers, so it is another task."
                )
            prompts.append(prompt)
        return solve_prompts(prompts, task)

    try:
        sample_retokenized(SAMPLE_SIZE)
    except UserError as error:
        fits_context = any_length or resized.context <= task.context
        if (
            isinstance(error, _AnswerMismatch)
            or resized.vocabulary != task.vocabulary
            or not fits_context
        ):
            raise UserError(f"The model cannot take problems of those sizes. {error}") from error
        return resized, resized.test_set()
    return task, sample_split(task, sample_retokenized, TEST_SET_SIZE, held_out=True)


def _format_answers(task: Task, prompt: list[int]) -> set[str]:
    """Return the true answer as text, with and without any repeats of a final end token."""
    answer = strip_padding(task.solve(prompt))
    texts = {task.show_answer(answer)}
    while len(answer) > 1 and answer[-1] == answer[-2] and answer[-1] not in prompt:
        answer.pop()
    return texts | {task.show_answer(answer)}


def _read_lines(path: Path) -> Iterator[tuple[int, str]]:
    """Yield numbered lines, reading no further into a line than one character past the limit."""
    with omit_encoding_hint(), report_read_errors(path), TextFile(File.on_disk(path)).open() as f:
        yield from enumerate(iter(lambda: f.readline(MAX_LINE_CHARS + 1), ""), 1)


def _parse_line(line: str, task: Task) -> list[int]:
    """Parse a problem, which may be followed by `=` or a tab and its true answer."""
    match = re.fullmatch(r"(.+)[=\t](.*)", line)
    if not match:
        return task.parse(line)
    problem, label = match[1].strip('"\t '), match[2]
    try:
        prompt = task.parse(problem)
    except UserError:  # the separator is part of the problem, as in the needle task's `3=17 ? 3`
        return task.parse(line)
    target = task.show_answer(strip_padding(task.solve(prompt)))
    if _normalize_answer(label) not in ("", "?", _normalize_answer(target)):
        raise UserError(f"The label is {label.strip()[:60]!r}, but the true answer is {target!r}.")
    return prompt


def _normalize_answer(answer: str) -> str:
    return re.sub(r"""[\s,_'"]""", "", answer.lower())
