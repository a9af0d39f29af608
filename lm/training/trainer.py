"""Training, top to bottom: `train` sets a run up, and `run_training_loop` drives its steps."""

import json
import logging
import math
import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from lm.card import write_card
from lm.errors import TrainingInterrupted, UserError
from lm.model.network import Network
from lm.runs import CHECKPOINTS, Run
from lm.serialization import to_plain_data
from lm.training import hardware, run_dir
from lm.training.checkpoints import delete_old_checkpoints, save_checkpoint
from lm.training.checks import check_before_training
from lm.training.config import RunConfig
from lm.training.dataset import Dataset
from lm.training.pretrained import Parent
from lm.training.progress import ProgressLogger, catch_stop_signals
from lm.training.runtime import RuntimeSettings
from lm.training.step import Trainer
from lm.training.threaded_step import ThreadedTrainer
from lm.training.time_budget import count_steps_in_budget

log = logging.getLogger(__name__)


class TrainingJob(NamedTuple):
    """The inputs of one run."""

    config: RunConfig
    dataset: Dataset
    parent: Parent
    runtime: RuntimeSettings


def train(*jobs: TrainingJob) -> list[Run]:
    """Train one run, or a pair in sequence. Return the runs on the main process, else `[]`."""
    state = hardware.get_distributed_state()
    resumed = {job.runtime.directory: job.parent for job in jobs if isinstance(job.parent, Run)}
    for config, dataset, parent, runtime in jobs:
        check_before_training(config, dataset, runtime, parent)
    if jobs[0].runtime.print_config:
        state.print(format_configs(jobs))
        return []
    if (minutes := jobs[0].runtime.minutes) and not resumed:
        jobs = _fit_steps_to_budget(jobs, minutes)

    runs = {directory: run for directory, run in resumed.items() if run.record.finished}
    for directory, run in runs.items():
        log.info(f"{directory} has already finished. {run.finetune_hint}")
    output_directory = Path(os.path.commonpath(job.runtime.directory for job in jobs))
    pending = [(job, *_open_run(job)) for job in jobs if job.runtime.directory not in runs]
    with ExitStack() as cleanup:
        # Save every run before training any, so that each can resume from its own config.json.
        for job, run, trainer in pending if state.is_main_process else ():
            cleanup.enter_context(run_dir.lock_run_dir(run.directory, bool(resumed)))
            run_dir.save_start(run, job.dataset, trainer)
        stop_signal = cleanup.enter_context(catch_stop_signals())
        for job, run, trainer in pending:
            with ProgressLogger(run, trainer.network, trainer.accelerator) as progress:
                run_training_loop(run, trainer, job.dataset, progress, stop_signal)
            if not run.record.finished:
                trainer.accelerator.wait_for_everyone()
                raise TrainingInterrupted(
                    f"Stopped and saved at step {run.record.step:,}. To continue: --resume --out "
                    f"{output_directory}",
                    stop_signal(),
                )
            runs[job.runtime.directory] = run
    return [runs[job.runtime.directory] for job in jobs] if state.is_main_process else []


def format_configs(jobs: Sequence[TrainingJob]) -> str:
    """Return the config as JSON, or a pair's two by body. A timed run's steps are not known yet."""
    configs = {}
    for config, _, _, runtime in jobs:
        timed = {"steps": None, "minutes": runtime.minutes} if runtime.minutes else {}
        configs[config.model.body] = to_plain_data(config) | timed
    return json.dumps(configs if len(jobs) > 1 else configs.popitem()[1], indent=2)


def _fit_steps_to_budget(jobs: Sequence[TrainingJob], minutes: float) -> tuple[TrainingJob, ...]:
    """Give every job the same number of steps, such that together they take `minutes`."""
    log.info("Timing a few steps...")
    first, *others = (
        (partial(build_trainer, job.config, job.runtime, job.parent), job.dataset) for job in jobs
    )
    steps = count_steps_in_budget(*first, minutes, others)
    return tuple(job._replace(config=replace(job.config, steps=steps)) for job in jobs)


def _open_run(job: TrainingJob) -> tuple[Run, Trainer]:
    """Build the trainer, and restore or create its run. Nothing is written yet."""
    trainer = build_trainer(job.config, job.runtime, job.parent)
    if isinstance(job.parent, Run):
        return run_dir.resume_run(job.parent, trainer), trainer
    return run_dir.create_run(job.dataset, trainer, job.parent), trainer


def build_trainer(config: RunConfig, runtime: RuntimeSettings, parent: Parent = None) -> Trainer:
    # The network freezes every weight that `config.model.trained` does not name.
    network = Network(config.model, body=runtime.body_class)
    if isinstance(parent, Run):
        parent.restore_frozen_weights(network)
    elif parent:
        parent.copy_weights_to(network)
    state = hardware.get_distributed_state()
    is_one_cpu = state.device.type == "cpu" and state.num_processes == 1
    # The pool's threads would share torch's generator, and draw dropout masks in no fixed order.
    uses_pool = is_one_cpu and not (hardware.dynamo_backend() or network.draws_random_numbers())
    return (ThreadedTrainer if uses_pool else Trainer)(network, config, runtime)


def run_training_loop(
    run: Run,
    trainer: Trainer,
    dataset: Dataset,
    progress: ProgressLogger,
    stop_signal: Callable[[], int],
) -> None:
    """Train, evaluate, log and save until the run's last step, or until `stop_signal()` is set."""
    steps, eval_every = trainer.config.steps, trainer.config.eval_interval
    save_every = trainer.runtime.get_save_interval(steps)
    batches = trainer.batches(dataset, range(run.record.step, steps))
    with closing(batches):
        for step, batch in enumerate(batches, run.record.step + 1):  # `step` counts from 1
            progress.add_step(batch, trainer.step(batch, step - 1))
            is_last, stop = step == steps, stop_signal() != 0
            evaluates = is_last or (step % eval_every == 0 and not stop)
            # Also save one step before the end, in case the long final evaluation is killed.
            saves = stop or step % save_every == 0 or step >= steps - 1
            # Reading a loss from a GPU waits for it, so only a step that must report does so.
            if not (trainer.on_cpu or evaluates or saves or progress.is_due(step)):
                continue

            if (diverged_at := progress.read_steps(step)) is not None:
                raise _make_divergence_error(run, diverged_at)
            validation = trainer.evaluate(dataset, final=is_last) if evaluates else {}
            if not all(map(math.isfinite, validation.values())):
                raise _make_divergence_error(run, step)
            progress.log(step, trainer.learning_rate, validation)
            if saves:
                _save_run(run, trainer, step, progress.seconds, validation if is_last else {})
            if stop:
                return


def _save_run(
    run: Run, trainer: Trainer, step: int, seconds: float, final_validation: dict[str, float]
) -> None:
    if not all(weight.isfinite().all() for weight in trainer.weights):
        raise _make_divergence_error(run, step)
    run.record = replace(run.record, step=step, seconds=seconds, validation=final_validation)
    if trainer.accelerator.is_main_process:
        if not run.record.finished:
            directory = run.directory / CHECKPOINTS
            save_checkpoint(directory, trainer.network, trainer.optimizer, step)
            if not trainer.runtime.keep_checkpoints:
                delete_old_checkpoints(directory, step)
        write_card(run, trainer.network)
        run.save(trainer.network)


def _make_divergence_error(run: Run, step: int) -> UserError:
    saved = run.record.step
    kept = f"{run.directory} keeps step {saved:,}" if saved else "nothing had been saved yet"
    hint = "Start again with a lower --learning-rate."
    if step == 1:
        hint = "Check the model's code and --scales, as well as --learning-rate."
    return UserError(f"Training diverged to NaN at step {step:,}; {kept}. {hint}")
