"""A hash of the problems that a task generates, by which a run or a record detects a change.

It depends on what the task's code does, and not on its text, its location or the Python version.
"""

import hashlib
from collections.abc import Iterable, Sequence

import numpy as np

from synthetic.scoring import make_position_ids
from synthetic.task import Problems, Task
from synthetic.tasks.imitation import Imitation

BATCH_SIZE = 64
NUM_IMITATION_PROBLEMS = 4


def fingerprint_task(
    task: Task, progress_points: Sequence[float], further_tests: Iterable[Problems] = ()
) -> str:
    """Hash a seeded training batch at each progress point, the test sets and any position ids."""
    rng = np.random.default_rng(0)
    batches = [task.training_set(rng, BATCH_SIZE, progress) for progress in progress_points]
    digest = hashlib.sha256()
    for problems in (*batches, task.test_set(), *further_tests):
        if isinstance(task, Imitation):
            # Its answers are a network's argmax. Among many, one could flip on other hardware.
            problems = problems.take(slice(NUM_IMITATION_PROBLEMS))
        for array in (*problems, np.asarray(task.answer_mask(problems.answers))):
            digest.update(repr(array.shape).encode() + array.astype("<i8").tobytes())
    prompts = batches[-1].prompts
    if (ids := make_position_ids(task, prompts, 2 * prompts.shape[1])) is not None:
        digest.update(repr(ids.tolist()).encode())
    return digest.hexdigest()[:16]
