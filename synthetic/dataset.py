"""Training batches and validation metrics for an algorithmic task."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np

from lm.model.network import Network
from lm.training.config import RunConfig
from lm.training.dataset import Batch, BatchShape
from synthetic import scoring
from synthetic.task import Problems, Task

QUICK_EVAL_PROBLEMS = 100
# Batches that `get_static_shape` samples, as steps of a nominal run. Most are from its end, where
# a curriculum reaches its longest problems.
SHAPE_PROBE_RUN_STEPS = 10_000
SHAPE_PROBE_STEPS = (*range(0, 9900, 1000), *range(9900, SHAPE_PROBE_RUN_STEPS))


class TaskDataset:
    """Every batch is freshly sampled, and leaves out the problems that the task holds out."""

    kind = "task"
    supports_workers = True
    files: Mapping[str, str] = {}

    def __init__(self, task: Task, config: RunConfig, info: dict[str, Any]) -> None:
        self.task, self.info = task, info
        self.fingerprints: dict[str, str] = {}
        self.batch_size, self.seed = config.batch_size, config.model.seed
        self.eval_size = config.eval_size or QUICK_EVAL_PROBLEMS

    @property
    def sequence_length(self) -> int:
        """A task may train on sequences that are far shorter than its context."""
        problems = self.task.sample_train(self.rng(0), 8, 0.99)
        return scoring.make_batch(self.task, problems).tokens.shape[1]

    @property
    def final_validation_ratio(self) -> float:
        return max(1, len(self.test_set.prompts) / self.eval_size)

    def batch(self, step: int, steps: int) -> Batch:
        problems = self.task.training_set(self.rng(step), self.batch_size, step / steps)
        return scoring.make_batch(self.task, problems)

    def get_shard(self, step: int, steps: int, index: int, num_shards: int) -> Batch:
        """A task samples a whole batch from one random stream, so each process builds it all."""
        return self.batch(step, steps).shard(index, num_shards)

    def get_static_shape(self) -> BatchShape:
        """Measure sampled batches, since the task's context may be far longer than any of them."""
        batches = (self.batch(step, SHAPE_PROBE_RUN_STEPS) for step in SHAPE_PROBE_STEPS)
        sizes = [(batch.tokens.shape[1], batch.targets.shape[1]) for batch in batches]
        return BatchShape(*np.max(sizes, 0).tolist())

    def sum_validation(self, network: Network, shard: slice, final: bool) -> dict[str, float]:
        rows = shard if final else slice(shard.start, self.eval_size, shard.step)
        further = scoring.sum_further_metrics(network, self.task, rows)
        return (
            scoring.sum_metrics(network, self.task, self.validation_problems(shard, final))
            | further
        )

    def metrics(self, sums: dict[str, float]) -> dict[str, float]:
        return scoring.average_metrics(sums)

    def rng(self, step: int) -> np.random.Generator:
        return np.random.default_rng([self.seed, 1, step])

    def validation_problems(self, shard: slice, final: bool) -> Problems:
        if final:
            return self.test_set.take(shard)
        stride = max(1, len(self.test_set.prompts) // self.eval_size)
        return self.test_set.take(slice(0, stride * self.eval_size, stride)).take(shard)

    @cached_property
    def test_set(self) -> Problems:
        return self.task.test_set()
