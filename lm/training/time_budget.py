"""Convert `--minutes` to steps, by timing each kind of work that a run does."""

import gc
import tempfile
import time
from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean

from accelerate.utils import broadcast_object_list

from lm.training.checkpoints import save_checkpoint
from lm.training.dataset import Dataset
from lm.training.soap import count_basis_updates
from lm.training.step import Trainer

# The timed batches are the tenths of a run, in this order, since their costs differ: a curriculum
# lengthens them, and a story run ends with the full softmax.
TIMED_BATCHES = (0, 7, 4, 1, 8, 5, 2, 9, 6, 3)
MIN_TIMED_STEPS, MAX_TIMED_STEPS, MAX_TIMING_FRACTION = 3, 100, 0.03
SAVE_COST = 1.5  # as a multiple of the checkpoint's; the weights and the card are written too


type Workload = tuple[Callable[[], Trainer], Dataset]  # a trainer's factory, and its data


def count_steps_in_budget(
    build: Callable[[], Trainer], dataset: Dataset, minutes: float, others: Sequence[Workload] = ()
) -> int:
    """Return how many steps fit in `minutes` from now, at most `config.steps` and at least 1.

    Each workload in `others` must take as many steps within the same `minutes`.
    """
    start, workloads = time.perf_counter(), [(build, dataset), *others]
    timeout = MAX_TIMING_FRACTION * 60 * minutes / len(workloads)
    limits, estimators = zip(*(_time_workload(*pair, timeout) for pair in workloads), strict=True)
    gc.collect()  # the timed trainers are in reference cycles, and may hold a GPU's memory
    steps = bisect_right(
        range(1, min(limits) + 1),
        60 * minutes - (time.perf_counter() - start),
        key=lambda steps: sum(estimate_seconds(steps) for estimate_seconds in estimators),
    )
    return max(1, broadcast_object_list([steps])[0])


def _time_workload(
    build: Callable[[], Trainer], dataset: Dataset, timeout: float
) -> tuple[int, Callable[[int], float]]:
    """Return `config.steps`, and a function from a number of steps to the run's seconds."""
    start = time.perf_counter()
    trainer = build()  # it is discarded, because timing changes its weights
    build_seconds, config, runtime = time.perf_counter() - start, trainer.config, trainer.runtime
    step_seconds, basis_seconds = time_steps(trainer, dataset, timeout)
    eval_seconds = _time_call(lambda: trainer.evaluate(dataset, final=False))
    with tempfile.TemporaryDirectory() as directory:
        save_seconds = SAVE_COST * _time_call(
            lambda: save_checkpoint(Path(directory), trainer.network, trainer.optimizer, 0)
        )

    def estimate_seconds(steps: int) -> float:
        eval_count = (steps - 1) // replace(config, steps=steps).eval_interval
        save_count = steps // runtime.get_save_interval(steps) + 1
        return (
            build_seconds
            + steps * step_seconds
            + count_basis_updates(steps) * basis_seconds
            + (eval_count + dataset.final_validation_ratio) * eval_seconds
            + save_count * save_seconds
        )

    return config.steps, estimate_seconds


def time_steps(trainer: Trainer, dataset: Dataset, timeout: float) -> tuple[float, float]:
    """Return the seconds of an ordinary step, and what an update of SOAP's basis adds to one."""
    shard = trainer.accelerator.process_index, trainer.accelerator.num_processes
    shape = dataset.get_static_shape() if trainer.has_static_shapes else None
    ordinary: list[float] = []
    with_basis_update: list[float] = []
    for step in range(MAX_TIMED_STEPS):
        start = time.perf_counter()
        batch = dataset.get_shard(TIMED_BATCHES[step % 10], 10, *shard)
        batch = batch.pad(shape) if shape else batch
        if not trainer.on_cpu:  # a GPU's batches are built while it works
            start = time.perf_counter()
        trainer.step(batch, step).tolist()  # reading the loss waits for a GPU to finish
        updates_basis = count_basis_updates(step + 1) > count_basis_updates(step)
        (with_basis_update if updates_basis else ordinary).append(time.perf_counter() - start)
        # The first step also warms up, so it counts for nothing.
        is_over = sum(ordinary + with_basis_update[1:]) > timeout
        if step + 1 >= MIN_TIMED_STEPS and broadcast_object_list([is_over])[0]:
            break
    return fmean(ordinary), max(0, fmean(with_basis_update[1:]) - fmean(ordinary))


def _time_call(function: Callable[[], object]) -> float:
    start = time.perf_counter()
    function()
    return time.perf_counter() - start
