"""A thread pool that gives each CPU core whole jobs, such as a batch or one weight's update.

Torch's own threads split every operation, so they synchronise hundreds of times a pass and all
stall when another process occupies one core. Here results come in a fixed order, so the machine's
load does not change them.
"""

import functools
import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar, copy_context

import torch

MAX_WORKERS = 8  # they share the GIL, so beyond this each worker gets several torch threads

_is_worker = ContextVar("is_worker", default=False)


def map_jobs[Job, Result](
    work: Callable[[Job], Result], jobs: Sequence[Job], thread_count: int
) -> Iterator[Result]:
    """Yield `work(job)` for each job, in order, using `thread_count` threads."""
    if thread_count == 1:
        yield from map(work, jobs)
        return
    # Autocast, grad mode and interventions are per thread, so each job gets the caller's.
    bf16, grad = torch.is_autocast_enabled("cpu"), torch.is_grad_enabled()

    def run_job(job: Job) -> Result:
        _is_worker.set(True)
        with torch.autocast("cpu", torch.bfloat16, enabled=bf16), torch.set_grad_enabled(grad):
            return work(job)

    worker_count = min(len(jobs), count_workers(thread_count))
    executor = _get_executor(worker_count, thread_count // worker_count)
    pending = deque[Future[Result]]()
    for job in jobs:
        pending.append(executor.submit(copy_context().run, run_job, job))
        if len(pending) > 4 * worker_count:  # a pending result may hold a set of gradients
            yield pending.popleft().result()
    while pending:
        yield pending.popleft().result()


def map_batches[Batch, Result](
    work: Callable[[Batch], Result], batches: Sequence[Batch], device: torch.device
) -> Iterator[Result]:
    """Yield `work(batch)` in order. On a CPU, each of torch's threads takes whole batches."""
    if device.type != "cpu" or _is_worker.get():  # a worker's pool already occupies every core
        yield from map(work, batches)
        return
    thread_count = torch.get_num_threads()
    if min(thread_count, len(batches)) <= 1:
        yield from map(use_threads(1)(work), batches)
        return
    yield from map_jobs(work, batches, min(thread_count, len(batches)))
    torch.set_num_threads(thread_count)  # a new worker has changed the default for new threads


def count_workers(thread_count: int) -> int:
    return thread_count // math.ceil(thread_count / MAX_WORKERS)


@contextmanager
def use_threads(thread_count: int) -> Iterator[None]:
    """Set torch's intra-op thread count within the block."""
    previous_count = torch.get_num_threads()
    torch.set_num_threads(thread_count)
    try:
        yield
    finally:
        torch.set_num_threads(previous_count)


@functools.cache
def _get_executor(worker_count: int, threads_per_worker: int) -> ThreadPoolExecutor:
    def initialize_worker() -> None:
        # Trigger torch's lazy per-thread set-up now, or it would later undo the next line.
        torch.get_num_threads()
        torch.set_num_threads(threads_per_worker)
        torch.set_flush_denormal(True)

    return ThreadPoolExecutor(worker_count, "worker", initialize_worker)
