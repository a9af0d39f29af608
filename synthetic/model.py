"""`TaskModel`: a trained network together with its task, as `randombody.load` returns it."""

import logging
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import batched
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple, overload

import numpy as np
import torch

from lm.errors import UserError
from lm.model.parallel import map_batches
from lm.plugins import get_recorded_class_name, require_built_in, require_same_class
from lm.runs import PAIRS, Run
from lm.serialization import parse_dataclass
from lm.trained import Score, TrainedModel
from synthetic import scoring
from synthetic.options import TaskOptions
from synthetic.pairs_reading import PairReader
from synthetic.pairs_table import load_table
from synthetic.parsing import parse_answer
from synthetic.problems import make_resized_test_set, parse_problems, read_prompts, solve_prompts
from synthetic.task import PAD, Mask, Problems, Task, Tokens
from synthetic.tasks import TASKS, make_task, pairs
from synthetic.tasks.pairs import Pairs
from synthetic.validation import AnswerEnding, count_distinct, find_answer_ending

EvalData = str | PathLike[str] | Iterable[str] | Problems | None  # a str is a file's path

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Attempt:
    """A model's greedy answer to one problem."""

    text: str
    right: bool | None  # `None` for a problem that the model's table lacks, or with nothing scored
    tokens: list[int]
    probabilities: list[float]  # the model's probability for each of `tokens`
    confidence: float  # the product of those probabilities, over the tokens that are scored


class Miss(NamedTuple):
    """A problem that the model answered wrongly, as text."""

    problem: str
    answer: str
    truth: str


class TaskModel(TrainedModel):
    def __init__(
        self, run: Run, task: str | type | None = None, architecture: str | type | None = None
    ) -> None:
        """Open a run. A task that is not built in is imported only if it is given as `task`."""
        data = run.record.data
        self.task_name: str = data["task"]
        if self.task_name == pairs.TASK_NAME:
            task = Pairs
        elif task and self.task_name not in TASKS:
            require_same_class(task, self.task_name, run.directory)
        task = task or require_built_in(self.task_name, TASKS, "--task", run.directory)
        super().__init__(run, architecture)
        self.task = make_task(task, data["sizes"])
        if isinstance(self.task, Pairs):
            self.task = self.task.with_table(load_table(run.directory, data))
            self.files[PAIRS] = self.task.table.to_json()
        config = self.network.config
        if (len(self.task.vocabulary), self.task.context) != (config.vocab_size, config.context):
            raise UserError(
                f"{run.directory} was not trained on {get_recorded_class_name(task)} as it is now."
            )

    @overload
    def solve(self, problem: str) -> str: ...  # type: ignore[overload-overlap]

    @overload
    def solve(self, problem: Iterable[str]) -> list[str]: ...

    def solve(self, problem: str | Iterable[str]) -> str | list[str]:
        """Return the model's answer to a typed problem, or to each of a list, in batches."""
        if isinstance(problem, str):
            return self.attempt(self.task.parse(problem)).text
        prompts = parse_problems(problem, self.task)
        return [attempt.text for attempt in self.attempts(prompts)]

    def score(self, problem: str, answer: str | Sequence[int] | None = None) -> Score:
        """Return the `Score` of an answer, as text or token ids; by default, of the true one.

        It covers the tokens that `evaluate` scores, each given the answer's earlier ones.
        """
        prompt = self.task.parse(problem)
        if answer is None:
            tokens = self.task.solve(prompt)
        elif isinstance(answer, str):
            tokens = parse_answer(self.task, prompt, answer)
        else:
            tokens = self._check_ids(answer)
        if self.task.labels_each_token and len(tokens) != len(prompt):
            raise UserError(f"Give a label for each of the problem's {len(prompt):,} tokens.")
        problems = Problems(np.array([prompt]), np.array([tokens]))
        batch = scoring.make_batch(self.task, problems).to(self.network.device)
        limit = self.network.config.context
        if answer is not None and batch.tokens.shape[1] > limit:
            raise UserError(f"The problem and that answer exceed the context of {limit:,} tokens.")
        with torch.no_grad():
            logits = self.network(batch.tokens, batch.output_positions, None, batch.position_ids)
        scored = np.flatnonzero(_get_scored_mask(self.task, tokens))
        ids = [int(tokens[index]) for index in scored]
        logprobs = logits[0].float().log_softmax(1).cpu().numpy()[scored, ids].tolist()
        return Score(self._decode_tokens(ids), logprobs, sum(logprobs, 0.0))

    def evaluate(
        self, data: EvalData = None, *, set: Mapping[str, Any] | None = None
    ) -> dict[str, float]:
        """Return `exact_match`, `token_accuracy`, `loss` and `examples` on the task's test set.

        `data` gives a file or a list of problems to use instead, and `set` other sizes of the
        task.
        """
        metrics, _ = self.evaluate_with_misses(data, set, list_misses=False)
        distinct, examples = metrics.pop("distinct_problems", math.inf), metrics["examples"]
        if data is None and distinct < examples / 2:
            log.warning(f"The {examples:,} test problems are only {distinct:,} distinct ones.")
        return metrics

    def misses(self, data: EvalData = None, *, set: Mapping[str, Any] | None = None) -> list[Miss]:
        """Return the problems that `evaluate` counts as wrong, each once."""
        return self.evaluate_with_misses(data, set)[1]

    def evaluate_with_misses(
        self, data: EvalData, sizes: Mapping[str, Any] | None, list_misses: bool = True
    ) -> tuple[dict[str, float], list[Miss]]:
        """Return the results of `evaluate` and of `misses`, from one pass over the problems.

        If problems repeat, the metrics also have `distinct_problems`.
        """
        task, problems = self.get_eval_problems(data, sizes)
        misses: list[Miss] = []
        has_end_tokens = bool(self._ending.tokens)

        def add_misses(batch: scoring.GradedBatch) -> scoring.GradedBatch:
            found = list(_list_misses(task, batch)) if list_misses else []
            if found and has_end_tokens:  # a wrong answer may be of another length
                prompts = batch.problems.prompts[~batch.correct].astype(np.int64).tolist()
                attempts = zip(found, self._run_attempts(task, prompts), strict=True)
                found = [Miss(miss.problem, full.text, miss.truth) for miss, full in attempts]
            misses.extend(found)
            return batch

        sums = scoring.sum_grades(map(add_misses, scoring.grade(self.network, task, problems)))
        if not sums["examples"]:
            raise UserError("The task's answer_mask selects no token of these problems.")
        if data is None and not sizes:
            sums |= scoring.sum_further_metrics(self.network, task, slice(None))
        metrics = scoring.average_metrics(sums) | count_distinct(problems)
        return metrics, list(dict.fromkeys(misses))

    def get_eval_problems(
        self, data: EvalData = None, sizes: Mapping[str, Any] | None = None
    ) -> tuple[Task, Problems]:
        """Return the problems to evaluate on, and the task that they are tokenized for."""
        task = self.task
        if data is not None and sizes:
            raise UserError("Give --data or --set, not both.")
        if sizes and isinstance(task, Pairs):
            raise UserError("A table has no other sizes. Give other pairs with --data.")
        if sizes:
            return make_resized_test_set(task, sizes, not self.network.config.learned_positions)
        if data is None or isinstance(data, Problems):
            return task, data or task.test_set()
        if isinstance(data, str | PathLike):
            if isinstance(task, Pairs):
                return task, task.encode_problems(task.read_file(Path(data), self._make_reader()))
            return task, solve_prompts(self.read_prompts(Path(data)), task)
        if not (texts := list(data)):
            raise UserError("The list holds no problems.")
        if isinstance(task, Pairs):
            return task, task.encode_problems(task.parse_lines(texts, "The list"))
        return task, solve_prompts(parse_problems(texts, task), task)

    def read_prompts(self, path: Path) -> list[list[int]]:
        """Parse a file of problems."""
        if isinstance(self.task, Pairs):
            return self.task.encode_prompts(self.task.read_file(path, self._make_reader()))
        return read_prompts(path, self.task)

    def attempt(self, prompt: list[int]) -> Attempt:
        """Generate an answer to one prompt, and check it against the true answer."""
        return self.attempts([prompt])[0]

    def attempts(self, prompts: Sequence[list[int]]) -> list[Attempt]:
        """Return each prompt's `attempt`. Those of one shape are generated in batches."""
        return self._run_attempts(self.task, prompts)

    @cached_property
    def _ending(self) -> AnswerEnding:
        is_built_in = isinstance(self.task, Pairs) or type(self.task) in TASKS.values()
        return AnswerEnding() if is_built_in else find_answer_ending(self.task)

    def _run_attempts(self, task: Task, prompts: Sequence[list[int]]) -> list[Attempt]:
        shapes = defaultdict(list)
        truths: list[list[int] | None] = []
        for index, prompt in enumerate(prompts):
            if isinstance(task, Pairs) and not task.has_answer(prompt):
                truth, length = None, task.max_answer_length
            else:
                available = min(self._ending.max_length, task.context - len(prompt))
                length = max(len(truth := task.solve(prompt)), available)
            truths.append(truth)
            shapes[len(prompt), length].append(index)

        def generate_batch(batch: tuple[Sequence[int], int]) -> tuple[torch.Tensor, torch.Tensor]:
            rows, length = batch
            tokens = torch.tensor([prompts[row] for row in rows])
            return scoring.generate_answers(self.network, task, tokens, length)

        device, attempts = self.network.device, {}
        batches = [
            (rows, length)
            for (prompt_length, length), indices in shapes.items()
            for rows in batched(indices, scoring.choose_batch_size(prompt_length + length, device))
        ]
        results = map_batches(generate_batch, batches, device)
        for (rows, _), (tokens, probabilities) in zip(batches, results, strict=True):
            for row, answer, p in zip(rows, tokens.numpy(), probabilities.numpy(), strict=True):
                attempts[row] = self._check_answer(task, answer, p, truths[row])
        return [attempts[index] for index in range(len(prompts))]

    def _check_answer(
        self, task: Task, tokens: Tokens, probabilities: Any, truth: list[int] | None
    ) -> Attempt:
        scored, right = _get_scored_mask(task, tokens if truth is None else truth), None
        if truth is not None and scored.any():
            right = bool((tokens[: len(truth)] == np.array(truth))[scored].all())
        if end_tokens := {pairs.END} if isinstance(task, Pairs) else self._ending.tokens:
            length = next((n for n, id_ in enumerate(tokens, 1) if id_ in end_tokens), len(tokens))
            tokens, probabilities = tokens[:length], probabilities[:length]
            scored = _get_scored_mask(task, tokens)
        return Attempt(
            text=task.show_answer(tokens.tolist()),
            right=right,
            tokens=tokens.tolist(),
            probabilities=probabilities.tolist(),
            confidence=float(probabilities[scored].prod()),
        )

    def _make_reader(self) -> PairReader:
        return PairReader.from_options(parse_dataclass(TaskOptions, self.run.record.settings))

    def _tokenize_for_trace(self, text: str) -> list[int]:
        """Return the problem, followed by all but the last token of the model's answer."""
        prompt = self.task.parse(text)
        return prompt if self.task.labels_each_token else prompt + self.attempt(prompt).tokens[:-1]

    def _decode_tokens(self, ids: list[int]) -> list[str]:
        vocabulary = self.task.vocabulary
        return [vocabulary[id_] for id_ in ids]

    def _get_position_ids(self, text: str | None, ids: list[int]) -> torch.Tensor | None:
        if type(self.task).position_ids is Task.position_ids:
            return None
        prompt = _find_prompt(ids, self.task) if text is None else self.task.parse(text)
        return scoring.make_position_ids(self.task, np.array([prompt]), len(ids))


def _get_scored_mask(task: Task, answer: Sequence[int] | Tokens) -> Mask:
    answers = np.array([answer])
    return (task.answer_mask(answers) & (answers != PAD))[0]


def _find_prompt(ids: list[int], task: Task) -> list[int]:
    """Return the longest start of `ids` that is a whole problem. The rest is its answer."""
    for length in range(len(ids), 0, -1):
        with suppress(ValueError, IndexError):
            if task.parse(task.show_problem(ids[:length])) == ids[:length]:
                return ids[:length]
    raise UserError("This task assigns position ids, so the token ids must begin with a problem.")


def _list_misses(task: Task, batch: scoring.GradedBatch) -> Iterator[Miss]:
    prompts, truths = (array.astype(np.int64) for array in batch.problems)
    for row in np.flatnonzero(~batch.correct):
        length = np.flatnonzero(truths[row] != PAD).max(initial=-1) + 1  # without end padding
        yield Miss(
            problem=task.show_problem(prompts[row].tolist()),
            answer=task.show_answer(batch.generated[row, :length].tolist()),
            truth=task.show_answer(truths[row, :length].tolist()),
        )
