"""Example problems that every selected model accepts, whatever its task's sizes."""

from collections.abc import Mapping, Sequence

from app.components.scores import sample_problems
from synthetic.problems import is_problem
from synthetic.task import Task
from synthetic.tasks.modular import Modular
from synthetic.tasks.pairs import Pairs

NUM_SAMPLED_EXAMPLES, MAX_LABEL_CHARS = 3, 40


def select_examples(presets: Mapping[str, str], tasks: Sequence[Task]) -> dict[str, str]:
    """Return the `presets` that all `tasks` accept or, if there are none, sampled problems."""
    accepted = {label: text for label, text in presets.items() if _all_accept(tasks, text)}
    return accepted or {
        problem[:MAX_LABEL_CHARS]: problem
        for problem in sample_shared_problems(tasks, NUM_SAMPLED_EXAMPLES, seed=0)
    }


def sample_shared_problems(tasks: Sequence[Task], count: int, seed: int | None = None) -> list[str]:
    """Sample from the first task whose problems all `tasks` accept, or else from the first task.

    A table that is not published has no problems to sample, so the result may be empty.
    """
    fallback: list[str] = []
    for task in tasks:
        if isinstance(task, Pairs) and task.table.layout:
            continue
        problems = sample_problems(task, count, seed)
        if isinstance(task, Modular):  # a model with another modulus would reject this suffix
            problems = [problem.removesuffix(f" mod {task.modulus}") for problem in problems]
        if all(_all_accept(tasks, problem) for problem in problems):
            return problems
        fallback = fallback or problems
    return fallback


def _all_accept(tasks: Sequence[Task], problem: str) -> bool:
    return all(is_problem(problem, task) for task in tasks)
