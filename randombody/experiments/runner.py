"""Run jobs in worker processes, resuming any that a previous call left unfinished."""

import hashlib
import io
import logging
import multiprocessing
import signal
import sys
from collections.abc import Iterator
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, Future, ProcessPoolExecutor, wait
from contextlib import contextmanager, redirect_stderr
from dataclasses import replace
from pathlib import Path

from lm.errors import TrainingInterrupted, UserError, get_first_line
from lm.runs import CONFIG, Run
from randombody.experiments import records
from randombody.experiments.jobs import Job
from randombody.experiments.measurements import MEASUREMENTS
from randombody.experiments.records import TRAIN_SCORE, Result
from randombody.training import run_training
from synthetic.model import TaskModel
from synthetic.options import TaskOptions

RUNS_DIR = "runs"

log = logging.getLogger(__name__)


def run_jobs(jobs: list[Job], directory: Path, workers: int, threads: int) -> list[str]:
    """Run every job, even if some fail, and return the error messages of those that did."""
    context = multiprocessing.get_context("spawn")
    other_children = set(multiprocessing.active_children())
    with ProcessPoolExecutor(workers, context, _set_worker_signals) as pool:
        try:
            return _submit_jobs(pool, jobs, directory, workers, threads)
        except TrainingInterrupted:
            # Unlike Ctrl-C, SIGTERM reaches only this process. Forward it to the workers.
            for worker in set(multiprocessing.active_children()) - other_children:
                worker.terminate()
            raise


@contextmanager
def stop_on_sigterm() -> Iterator[None]:
    """Turn SIGTERM into `TrainingInterrupted`, so that workers and files get cleaned up."""

    def raise_interrupt(signum: int, frame: object) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # a second SIGTERM must not abort cleanup
        raise TrainingInterrupted("Stopped. Run the same command again to resume.", signum)

    previous = signal.signal(signal.SIGTERM, raise_interrupt)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)


def run_job(job: Job, directory: Path, threads: int) -> None:
    """Train or resume one run, take its measurements, and write its record."""
    # A changed recipe or sampler gets a new run directory, beside the old.
    suffix = hashlib.sha256(f"{job.config.digest} {job.sampler_digest}".encode()).hexdigest()[:8]
    run_dir = directory / RUNS_DIR / f"{job.file_stem}_{suffix}"
    options = replace(job.options, out=run_dir, threads=threads, resume=(run_dir / CONFIG).exists())
    run = run_training(options)
    assert isinstance(run, Run)
    result = replace(
        Result.from_run(run), config_digest=job.config.digest, sampler_digest=job.sampler_digest
    )
    previous = records.read_record(directory, job)
    same_config = previous and previous.config_digest == result.config_digest
    if previous and same_config and not records.has_other_sampler(previous, job):
        result.studies = previous.studies  # another experiment may have asked for these
    if isinstance(options, TaskOptions):
        model = TaskModel(run, options.task)
        # The failure of any task model may need its training score in order to count.
        for name in dict.fromkeys((TRAIN_SCORE, *job.studies)):
            result.studies[name] = MEASUREMENTS[name](model, model.task)
    records.write_record(directory, job, result)


def _submit_jobs(
    pool: ProcessPoolExecutor, jobs: list[Job], directory: Path, workers: int, threads: int
) -> list[str]:
    """Submit each job only when a worker is free, so that none starts after an interruption."""
    pending, errors, num_finished = list(jobs), [], 0
    running: dict[Future[str], Job] = {}
    while pending or running:
        while pending and len(running) < workers:
            job = pending.pop(0)
            running[pool.submit(_run_job_in_worker, job, directory, threads)] = job
        for future in wait(running, return_when=FIRST_COMPLETED).done:
            if isinstance(future.exception(), BrokenExecutor | SystemExit):
                raise UserError(
                    "A run was killed, perhaps because memory ran out. Finished runs are kept: "
                    "start again with fewer --workers."
                )
            num_finished += 1
            progress = f"[{num_finished}/{len(jobs)}] {running.pop(future).name}"
            if error := future.result():
                errors.append(error)
            log.info(f"{progress}: {error}" if error else progress)
    return errors


def _set_worker_signals() -> None:
    """Set how a worker treats signals outside training. During it, the trainer saves and stops."""

    def exit_with_cleanup(signum: int, frame: object) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        sys.exit(128 + signum)

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the workers too
    signal.signal(signal.SIGTERM, exit_with_cleanup)


def _run_job_in_worker(job: Job, directory: Path, threads: int) -> str:
    """Return the job's error message, or an empty string if it succeeds."""
    try:
        with redirect_stderr(io.StringIO()):  # several progress bars would overwrite each other
            run_job(job, directory, threads)
    except (UserError, TrainingInterrupted, OSError) as error:
        return str(error)
    except (RuntimeError, MemoryError) as error:  # such as a GPU out of memory
        return f"{get_first_line(error)}."
    return ""
