"""The notes on an answer: whether training covered it, why it is wrong, and how to repeat it."""

import shlex

import numpy as np

from app.registry import ModelEntry
from lm.bodies import BODIES
from lm.plugins import class_name
from synthetic.model import Attempt
from synthetic.task import Problems, Task
from synthetic.tasks import TASKS
from synthetic.tasks.composition import Composition
from synthetic.tasks.memorization import Memorization
from synthetic.tasks.pairs import Pairs

# These tasks have so many problems that a typed one is almost surely not in the training set.
UNBOUNDED_TASKS = [TASKS[name] for name in ("addition", "needle", "dyck", "khop", "imitation")]
EXPECTED_FAILURE_SCORE = 0.5  # below this recorded exact match, a wrong answer is the usual one


def is_held_out(task: Task, prompt: list[int]) -> bool:
    return bool(task.held_out(Problems(np.array([prompt]), np.array([task.solve(prompt)])))[0])


def describe_split(task: Task, prompt: list[int]) -> str:
    """Say whether training covered `prompt`. Only a task with a fixed table can be certain."""
    if type(task) in UNBOUNDED_TASKS:
        return ""
    if is_held_out(task, prompt):
        return "Kept out of training."
    if isinstance(task, Composition):
        return "Training included this combination."
    if isinstance(task, Pairs | Memorization):
        return "From the training set."
    return "Training may have included it."


def explain_failure(entry: ModelEntry, prompt: list[int], attempt: Attempt) -> str:
    """Explain a wrong answer that reads as the true one, or one that the model's training predicts.

    Return "" for any other wrong answer.
    """
    task, expected = entry.task, entry.task.solve(prompt)
    if attempt.text == task.show_answer(expected):
        if not task.labels_each_token:
            return "The text matches, but the tokens that spell it are not the true answer's."
        scored = task.answer_mask(np.array([expected]))[0]
        error_count = (np.array(attempt.tokens) != expected)[scored].sum()
        return (
            f"This last answer is right, but the model answers at every position, and got "
            f"{error_count} of those {scored.sum()} wrong."
        )
    if not isinstance(task, Composition) or not is_held_out(task, prompt):
        return ""
    is_in_order = (task.in_order == task.get_functions(prompt)).all(1).any()
    if not (is_in_order or task.seen_out_of_order):
        return "Expected to fail: training never showed these functions out of order."
    if entry.run.record.validation.get("exact_match", 1) >= EXPECTED_FAILURE_SCORE:
        return ""
    reason = "it" if task.step_by_step else "without the steps, it"
    return f"Expected to fail: {reason} did not learn to combine functions in new ways."


def format_solve_command(entry: ModelEntry, problem: str) -> str:
    """Return the shell command that prints the entry's answer, with placeholders for paths."""
    task, record = entry.task, entry.run.record
    words = ["randombody", "solve", entry.name if entry.is_shipped else "RUN_DIRECTORY"]
    if not (type(task) in TASKS.values() or isinstance(task, Pairs)):
        words += ["--task", f"FILE.py:{type(task).__name__}"]
    if record.model.architecture not in BODIES:
        words += ["--architecture", f"FILE.py:{class_name(record.model.architecture)}"]
    if problem.startswith("-"):
        words.append("--")
    return shlex.join([*words, problem])
