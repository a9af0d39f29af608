"""How a training step divides its work among the threads of `lm.model.parallel`."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from lm.model.parallel import count_workers, map_jobs
from lm.training.dataset import Batch

MIN_ELEMENTS_PER_THREAD = 1 << 16
MICRO_BATCH_ELEMENTS = 1 << 19  # tokens times width; few enough to stay in the CPU's cache


@dataclass
class WorkerPool:
    threads: int = 1

    def choose_threads(self, elements: int) -> int:
        """Return how many threads are worth using on tensors with this many elements in all."""
        return max(1, min(self.threads, elements // MIN_ELEMENTS_PER_THREAD))

    def split_batch(self, batch: Batch, width: int, accumulate: int) -> tuple[list[Batch], int]:
        """Return the micro-batches, an equal number for each worker, and the threads to use."""
        elements = batch.tokens.numel() * width // accumulate
        threads = self.choose_threads(elements)
        per_worker = max(1, elements // (MICRO_BATCH_ELEMENTS * threads))
        count = min(accumulate * count_workers(threads) * per_worker, len(batch.tokens))
        return [batch.shard(index, count) for index in range(count)], threads

    def map[Job, Result](
        self, work: Callable[[Job], Result], jobs: Sequence[Job], threads: int
    ) -> Iterator[Result]:
        """Yield `work(job)` for each job, in order, using this many threads."""
        return map_jobs(work, jobs, threads)
