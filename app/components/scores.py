"""Score several task models on the same freshly sampled problems."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from app.components.chart import assign_colours
from app.registry import ModelEntry
from app.render import render
from app.wording import describe_sizes, format_problem
from lm.errors import UserError
from synthetic.problems import solve_prompts
from synthetic.task import PAD, Task
from synthetic.tasks.composition import Composition
from synthetic.tasks.khop import KHop
from synthetic.tasks.long_addition import MAX_TRAIN_DIGITS, LongAddition
from synthetic.tasks.memorization import Memorization

NUM_SCORED_PROBLEMS = 200
NUM_EXHAUSTIVE_SAMPLES = 4000  # to enumerate a task with fewer than NUM_SCORED_PROBLEMS


class GroupScore(NamedTuple):
    label: str
    correct: int
    examples: int


def render_scores(entries: Sequence[ModelEntry]) -> str:
    """Score on the task of the first model whose problems all the others can parse."""
    for source in entries:
        task = limit_digits(source.task)
        distinct = dict.fromkeys(sample_problems(task, NUM_SCORED_PROBLEMS))
        if len(distinct) < NUM_SCORED_PROBLEMS:
            distinct |= dict.fromkeys(sample_problems(task, NUM_EXHAUSTIVE_SAMPLES))
        problems = list(distinct)[:NUM_SCORED_PROBLEMS]
        with suppress(UserError):
            prompts = [[entry.task.parse(problem) for problem in problems] for entry in entries]
            break
    else:
        raise UserError("These models' tasks have such different sizes that they share no test.")
    scores = list(map(_count_correct, entries, prompts))
    # Both formats of composition are scored on the same final string.
    variants = {
        (
            Composition if isinstance(entry.task, Composition) else type(entry.task),
            describe_sizes(entry.task),
        )
        for entry in entries
    }
    return render(
        "scores",
        rows=zip(entries, assign_colours(entries), scores, strict=True),
        source=source,
        count=len(problems),
        is_exhaustive=len(distinct) < NUM_SCORED_PROBLEMS,
        in_training=isinstance(task, Memorization),
        sizes=f"up to {task.digits} digits"
        if isinstance(task, LongAddition)
        else describe_sizes(task),
        is_mismatched=len(variants) > 1,
    )


def limit_digits(task: Task) -> Task:
    """Cap long addition at `MAX_TRAIN_DIGITS`: scoring 1,000-digit sums takes many minutes."""
    is_long = isinstance(task, LongAddition) and task.digits > MAX_TRAIN_DIGITS
    return replace(task, digits=MAX_TRAIN_DIGITS) if is_long else task  # type: ignore[call-arg]


def _count_correct(entry: ModelEntry, prompts: list[list[int]]) -> list[GroupScore]:
    """Score the prompts in one group or, for k hops, in a group for each k."""
    task, groups, scores = entry.task, defaultdict(list), []
    for prompt in prompts:
        groups[f"k = {task.vocabulary[prompt[0]]}" if isinstance(task, KHop) else ""].append(prompt)
    for label, group in sorted(groups.items()):
        with entry.intervene():
            exact_match = entry.model.evaluate(solve_prompts(group, task))["exact_match"]
        scores.append(GroupScore(label, round(exact_match * len(group)), len(group)))
    return scores


def sample_problems(task: Task, count: int, seed: int | None = None) -> list[str]:
    """Return held-out problems as text, or training problems if the task holds none out."""
    rng, task = np.random.default_rng(seed), limit_digits(task)
    try:
        problems = task.unseen(rng, count)
    except UserError:
        problems = task.sample(rng, count)
    return [format_problem(task, prompt[prompt != PAD].tolist()) for prompt in problems.prompts]
