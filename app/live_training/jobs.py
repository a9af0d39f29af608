"""Start, limit and clean up visitors' training runs. Each is a subprocess; one runs at a time."""

import atexit
import io
import logging
import os
import shutil
import subprocess
import sys
import threading
import zipfile
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory

from lm.errors import UserError
from lm.runs import CHECKPOINTS, CONFIG, Run, RunRecord
from lm.sharing import SHARED_FILES
from synthetic.model import TaskModel

MAX_RUN_SECONDS = 300
MAX_CURVES = 6  # on one visitor's chart
MAX_RETAINED_JOBS = 200  # of all visitors; at this count a new job is refused, and none is evicted
RUN_TTL_SECONDS = 3600  # counted from the trainer's exit
TRAINER_COMMAND = [sys.executable, "-m", "app.live_training.trainer"]
PACKAGE_ROOT = Path(__file__).parents[2]

log = logging.getLogger(__name__)


@dataclass
class Curve:
    """One run's metrics, which stay on the chart after its directory has been deleted."""

    run_number: int
    title: str
    colour: int  # from 0 to MAX_CURVES - 1
    history: list[dict[str, float]] = field(default_factory=list)


class Job:
    """A training subprocess, its run directory, and its visitor's curves (its own last)."""

    def __init__(
        self, visitor: str, preset: str, flags: Sequence[str], curves: list[Curve]
    ) -> None:
        self.visitor, self.preset = visitor, preset
        self.curves, self.curve = curves, curves[-1]
        self.timed_out = self.stopped = False
        self.deleted = threading.Event()
        self._temp_dir = TemporaryDirectory(prefix="randombody-", ignore_cleanup_errors=True)
        self.run_dir = Path(self._temp_dir.name, f"run-{self.curve.run_number}")
        self._log_path = Path(self._temp_dir.name, "output.txt")
        # One thread leaves the other cores to the page. The presets are measured in fp32.
        flags = [*flags, "--threads", "1", "--precision", "fp32", "--out", str(self.run_dir)]
        env = {"ACCELERATE_USE_CPU": "1", "OMP_NUM_THREADS": "1", "TMPDIR": self._temp_dir.name}
        with self._log_path.open("wb") as log_file:
            self.process = subprocess.Popen(
                [*TRAINER_COMMAND, self._temp_dir.name, *flags],
                cwd=PACKAGE_ROOT,
                env=os.environ | env,
                stdin=subprocess.PIPE,  # the trainer exits when this closes
                stdout=log_file,
                stderr=log_file,
            )
        threading.Thread(target=self._monitor_process, daemon=True).start()

    @property
    def running(self) -> bool:
        return self.process.poll() is None

    @property
    def record(self) -> RunRecord:
        return Run.open(self.run_dir).record

    @property
    def saved_step(self) -> int:
        """Return the step of the trainer's latest save, or 0 until it has saved a trained model."""
        return self.record.step if (self.run_dir / CONFIG).exists() else 0

    def load_model(self) -> TaskModel:
        """Load the latest saved model, and update this job's curve from its metrics."""
        if not self.saved_step:
            raise UserError("That run has saved no model.")
        model = TaskModel(Run.open(self.run_dir))
        # The metrics run ahead of the saved weights.
        self.curve.history = [row for row in model.history if row["step"] <= model.run.record.step]
        return model

    def zip_run_dir(self) -> bytes:
        """Return the run directory as a zip file, without its checkpoints."""
        buffer = io.BytesIO()
        with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
            for name in SHARED_FILES:
                if (self.run_dir / name).exists():
                    archive.write(self.run_dir / name, f"{self.run_dir.name}/{name}")
        return buffer.getvalue()

    def stop(self) -> None:
        """Kill the trainer. Saves are atomic, so the last one stays intact."""
        self.stopped |= self.running
        self.process.kill()
        self.process.wait()

    def delete(self) -> None:
        self.deleted.set()
        self.stop()
        self._temp_dir.cleanup()

    def _monitor_process(self) -> None:
        """Enforce `MAX_RUN_SECONDS` and `RUN_TTL_SECONDS`, and log a failed trainer's output."""
        with self.process:
            try:
                if self.process.wait(MAX_RUN_SECONDS) > 0 and self._log_path.exists():
                    output = self._log_path.read_text("utf-8", "replace")
                    log.error(f"A visitor's training run ended early: {output[-2000:]}")
            except subprocess.TimeoutExpired:
                self.timed_out = True
                self.stop()
        shutil.rmtree(self.run_dir / CHECKPOINTS, ignore_errors=True)  # no job is resumed
        if not self.deleted.wait(RUN_TTL_SECONDS):
            self.delete()


class JobManager:
    """Retains every job that has saved a model, until its `RUN_TTL_SECONDS` have elapsed.

    A visitor is a random token that only their browser tab knows.
    """

    def __init__(self) -> None:
        # The visitor and the Train click of recent Stops. One can arrive before its job starts.
        self.cancelled = deque[tuple[str, str]](maxlen=MAX_RETAINED_JOBS)
        self._jobs: list[Job] = []  # oldest first
        self._lock = threading.Lock()
        atexit.register(self.delete_all)

    def start_job(self, visitor: str, preset: str, title: str, flags: Sequence[str]) -> list[Job]:
        """Start a job, unless another visitor's is running. Return the visitor's, this one last."""
        with self._lock:
            if any(job.running for job in self._jobs if job.visitor != visitor):
                raise UserError(
                    "Another visitor's model is training, and only one trains at a time. "
                    "Try again in a minute."
                )
            curves = []
            if previous := self.list_jobs(visitor):
                previous[-1].stop()
                curves = previous[-1].curves
                if previous[-1].saved_step:
                    previous[-1].load_model()  # it may have saved since its curve was last drawn
            for job in self._jobs:
                if not job.saved_step:
                    job.delete()
            self._jobs = [job for job in self._jobs if not job.deleted.is_set()]
            if len(self._jobs) >= MAX_RETAINED_JOBS:
                raise UserError(
                    f"The server is storing its limit of {MAX_RETAINED_JOBS} runs. Try again later."
                )
            self._jobs.append(Job(visitor, preset, flags, _add_curve(curves, title)))
            return self.list_jobs(visitor)

    def list_jobs(self, visitor: str) -> list[Job]:
        """Return the visitor's unexpired jobs, oldest first."""
        return [job for job in self._jobs if job.visitor == visitor and not job.deleted.is_set()]

    def get_job(self, visitor: str, run_number: str) -> Job:
        for job in self.list_jobs(visitor):
            if str(job.curve.run_number) == run_number:
                return job
        raise UserError("That run is no longer kept. Train it again.")

    def delete_all(self) -> None:
        """Stop every job, and delete its run directory."""
        for job in self._jobs:
            job.delete()


def _add_curve(curves: list[Curve], title: str) -> list[Curve]:
    """Return the latest curves that have data, and a new one in a colour that they do not use."""
    retained = [curve for curve in curves if curve.history][1 - MAX_CURVES :]
    colour = min(set(range(MAX_CURVES)) - {curve.colour for curve in retained})
    return [*retained, Curve(curves[-1].run_number + 1 if curves else 1, title, colour)]
