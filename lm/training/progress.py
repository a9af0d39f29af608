"""What a running trainer reports (progress bar, metrics.jsonl, trackers), and how it is stopped."""

import logging
import math
import signal
import statistics
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Self

import torch
from accelerate import Accelerator
from torch import Tensor
from tqdm import tqdm

from lm.model.network import Network
from lm.runs import Run
from lm.training import hardware
from lm.training.dataset import Batch
from lm.training.trackers import start_trackers

METRICS_ROWS_PER_RUN = 100
MAX_UNREAD_STEPS = 50

log = logging.getLogger(__name__)


class ProgressLogger:
    """Logs the training steps. Only the main process writes or prints anything."""

    def __init__(self, run: Run, network: Network, accelerator: Accelerator) -> None:
        record, counts = run.record, network.parameter_counts()
        log.info(
            f"Training {sum(count.size for count in counts if count.trained):,} of "
            f"{sum(count.size for count in counts):,} parameters for {record.steps:,} steps into "
            f"{run.directory}."
        )
        self.run, self.accelerator = run, accelerator
        self.is_main_process = accelerator.is_main_process
        start_trackers(accelerator, run)
        self.bar = tqdm(
            total=record.steps,
            initial=record.step,
            disable=not self.is_main_process,
            mininterval=1,
            smoothing=0.02,
            bar_format="{percentage:3.0f}%|{bar:12}| {n}/{total}, {remaining} left{postfix}",
        )
        self.start_time, self.seconds_before_resume = time.perf_counter(), record.seconds
        self.seconds, self.tokens_seen, self.validation_status = record.seconds, 0, ""
        self.log_every = math.ceil(record.steps / METRICS_ROWS_PER_RUN)
        self.unread_steps: list[Tensor] = []  # each step's loss and gradient norm, on the device
        self.unlogged_losses: list[float] = []
        self.gradient_norm = 0.0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.bar.close()
        for tracker in self.accelerator.trackers:
            tracker.finish()

    def add_step(self, batch: Batch, loss_and_norm: Tensor) -> None:
        """Count a step, without waiting for the device to compute its loss and gradient norm."""
        self.unread_steps.append(loss_and_norm)
        self.tokens_seen += batch.tokens.shape[1] * self.run.record.batch_size
        self.bar.update()

    def is_due(self, step: int) -> bool:
        """Return whether the step writes a row of metrics, or the bar's loss has grown old."""
        return step % self.log_every == 0 or len(self.unread_steps) >= MAX_UNREAD_STEPS

    def read_steps(self, step: int) -> int | None:
        """Read the losses up to `step` from the device. Return the first step that diverged."""
        values, self.unread_steps = torch.stack(self.unread_steps).tolist(), []
        for number, (loss, gradient_norm) in enumerate(values, step - len(values) + 1):
            if not math.isfinite(loss + gradient_norm):
                return number
            self.unlogged_losses.append(loss)
            self.gradient_norm = gradient_norm
        return None

    def log(self, step: int, learning_rate: float, validation: dict[str, float]) -> None:
        """Show the last loss that was read, and write a row of metrics when one is due."""
        elapsed = time.perf_counter() - self.start_time
        self.seconds = round(self.seconds_before_resume + elapsed, 2)
        if validation:
            self.validation_status = f", validation {validation['loss']:.3f}"
        speed, loss = self.tokens_seen / elapsed, self.unlogged_losses[-1]
        status = f"loss {loss:.3f}{self.validation_status}, {speed:,.0f} tokens/s"
        self.bar.set_postfix_str(status, refresh=False)

        if validation or step % self.log_every == 0:
            row = {
                "step": step,
                "seconds": self.seconds,
                "loss": statistics.fmean(self.unlogged_losses),
                "learning_rate": learning_rate,
                "gradient_norm": self.gradient_norm,
                "tokens_per_second": round(speed),
            } | {f"validation_{name}": value for name, value in validation.items()}
            self.unlogged_losses.clear()
            if self.is_main_process:
                self.run.append_metrics(row)
            self.accelerator.log(row, step=step)


@contextmanager
def catch_stop_signals() -> Iterator[Callable[[], int]]:
    """Defer Ctrl-C and SIGTERM. Yield a function that returns the signal's number, or else 0.

    All processes must call that function at each step, so that they stop together.
    """
    received = [0]
    # The processes agree through the CPU, so that a step need not wait for a GPU.
    is_alone = hardware.get_distributed_state().num_processes == 1
    group: Any = None if is_alone else torch.distributed.new_group(backend="gloo")

    def stop_signal() -> int:
        number = torch.tensor(received[-1])
        if not is_alone:
            torch.distributed.all_reduce(number, torch.distributed.ReduceOp.MAX, group)
        return int(number)

    on_main_thread = threading.current_thread() is threading.main_thread()
    old_handlers = {
        number: signal.signal(number, lambda number, _: received.append(number))
        for number in ((signal.SIGINT, signal.SIGTERM) if on_main_thread else ())
    }
    try:
        yield stop_signal
    finally:
        for number, handler in old_handlers.items():
            signal.signal(number, handler)
