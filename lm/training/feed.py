"""Each process's batches, which `DataLoader` workers build ahead of the step while a GPU trains."""

import os
import signal
import sys
import threading
from collections.abc import Generator
from dataclasses import dataclass

import torch
import torch.utils.data

from lm.errors import UserError
from lm.training.dataset import Batch, BatchShape, Dataset

MAX_WORKERS = 4  # for each training process
STOP_SIGNALS = {signal.SIGINT, signal.SIGTERM}


@dataclass(frozen=True)
class LocalBatches(torch.utils.data.Dataset[Batch | UserError]):
    """One process's rows of each batch, indexed by step."""

    dataset: Dataset
    step_count: int
    process: int
    processes: int
    shape: BatchShape | None

    def build_batch(self, step: int) -> Batch:
        if self.processes == 1:
            batch = self.dataset.batch(step, self.step_count)
        else:
            batch = self.dataset.get_shard(step, self.step_count, self.process, self.processes)
        return batch.pad(self.shape) if self.shape else batch

    def __getitem__(self, step: int) -> Batch | UserError:
        try:
            return self.build_batch(step)
        except UserError as error:  # if raised, `DataLoader` would add a traceback to its message
            return error


def iter_local_batches(
    dataset: Dataset,
    steps: range,
    process: int,
    processes: int,
    prefetch: bool,
    static_shapes: bool = False,
) -> Generator[Batch, None, None]:
    """Yield this process's rows of the batch of each zero-based step, up to the run's last.

    With `prefetch`, worker processes build them. That gains nothing when the CPU does the training.
    With `static_shapes`, they are padded to one shape, which leaves the loss unchanged.
    """
    shape = dataset.get_static_shape() if static_shapes else None
    batches = LocalBatches(dataset, steps.stop, process, processes, shape)
    # Workers are forked, which is safe only on Linux. Other start methods would pickle the corpus
    # and the user's task class, and run the user's script again.
    if not (prefetch and dataset.supports_workers and sys.platform == "linux"):
        yield from map(batches.build_batch, steps)
        return
    loader = torch.utils.data.DataLoader(
        batches,
        batch_size=None,
        sampler=steps,
        num_workers=max(1, min(MAX_WORKERS, len(os.sched_getaffinity(0)) // processes - 1)),
        pin_memory=torch.cuda.is_initialized(),
        worker_init_fn=_start_signal_thread,
        multiprocessing_context="fork",
        generator=torch.Generator(),  # or it would draw from the global generator
    )
    # Workers inherit the signal mask, so they keep running until the trainer has saved.
    previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        results = iter(loader)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)
    try:
        for result in results:
            if isinstance(result, UserError):
                raise result
            yield result
    finally:
        del results  # this stops the workers, even if a traceback keeps the frame alive


def _start_signal_thread(worker_id: int) -> None:
    """Make a worker exit on its parent's SIGTERM, which `multiprocessing` sends at exit."""

    def wait_for_parent_signal() -> None:
        while signal.sigwaitinfo({signal.SIGTERM}).si_pid != os.getppid():
            pass
        os._exit(0)

    threading.Thread(target=wait_for_parent_signal, daemon=True).start()
