"""The run directory at the start of training: claiming a new one, or reopening one to resume."""

import logging
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from lm.errors import UserError
from lm.files import report_write_errors, write_atomically
from lm.provenance import SOURCES_KEY, collect_sources
from lm.runs import (
    CARD,
    CHECKPOINTS,
    CONFIG,
    EDITED_MODELS,
    PAIRS,
    PARENT_DIRECTORIES,
    TOKENIZER,
    WEIGHTS,
    Run,
    RunRecord,
)
from lm.text.cache import get_cache_root
from lm.training import hardware
from lm.training.checkpoints import get_checkpoint_name, restore_checkpoint, save_checkpoint
from lm.training.checks import fingerprint_body
from lm.training.dataset import Dataset
from lm.training.options import Flags
from lm.training.pretrained import PretrainedModel
from lm.training.step import Trainer

log = logging.getLogger(__name__)


def create_run(dataset: Dataset, trainer: Trainer, pretrained: PretrainedModel | None) -> Run:
    """Describe a run at step 0. Nothing is written yet."""
    config, network, runtime = trainer.config, trainer.network, trainer.runtime
    record = RunRecord(
        **vars(config),
        kind=dataset.kind,
        seed=config.model.seed,
        body_digest=network.body_digest(),
        frozen_digest=network.frozen_digest(),
        data=dataset.info,
        fingerprints=dataset.fingerprints
        | fingerprint_body(config.model, runtime.body_class)
        | (pretrained.fingerprints if pretrained else {}),
        **_describe_settings_and_hardware(trainer, runtime.flags),
    )
    sources = collect_sources(record, pretrained.get_sources() if pretrained else set())
    return Run(runtime.directory, replace(record, data=record.data | {SOURCES_KEY: sources}))


def resume_run(run: Run, trainer: Trainer) -> Run:
    """Load the newest intact checkpoint, and return the run as of that step."""
    before, directory = run.record, trainer.runtime.directory  # `run.directory` may be a replica
    step = restore_checkpoint(directory / CHECKPOINTS, trainer.network, trainer.optimizer)
    if step is None and (before.step or before.model.inherited):
        raise UserError(f"Cannot resume {directory}: it has no intact checkpoint.")
    record = replace(
        before, step=step or 0, **_describe_settings_and_hardware(trainer, before.settings)
    )
    log.info(f"Resuming from step {record.step:,}.")
    if record.describe_hardware() != before.describe_hardware():
        log.warning(
            f"The run began in {before.describe_hardware()}, so it will round differently now."
        )
    return Run(directory, record)


@contextmanager
def lock_run_dir(run_dir: Path, resume: bool) -> Iterator[None]:
    """Create the directory, and keep any other trainer out of it for the duration of the block."""
    try:
        with report_write_errors(run_dir):
            (run_dir / CHECKPOINTS).mkdir(parents=True, exist_ok=True)
        lock = FileLock(run_dir / CHECKPOINTS / ".lock").acquire(blocking=False)
    except Timeout as error:
        raise UserError(f"Another process is training in {run_dir}.") from error
    with lock:
        if not resume and (run_dir / CONFIG).exists():
            raise UserError(f"Another run has just taken {run_dir}. Choose another --out.")
        yield


def save_start(run: Run, dataset: Dataset, trainer: Trainer) -> None:
    """Write the run directory as of the step that training starts from."""
    for name, content in dataset.files.items():
        write_atomically(run.directory / name, content)
    # Step 0 needs a checkpoint only if the seed cannot give its weights, or if all are kept.
    if run.record.step == 0 and (run.record.model.inherited or trainer.runtime.keep_checkpoints):
        save_checkpoint(run.directory / CHECKPOINTS, trainer.network, trainer.optimizer, step=0)
    run.save(trainer.network)
    run.rewind_metrics(run.record.step)
    _copy_cached_parents(run)


def _copy_cached_parents(run: Run) -> None:
    """Copy each parent that exists only in the cache, so that the card's command outlives it."""
    ignore = shutil.ignore_patterns(*PARENT_DIRECTORIES.values(), CARD)
    for option, name in PARENT_DIRECTORIES.items():
        parent = Path(run.record.settings[option] or "")
        if parent.is_relative_to(get_cache_root() / EDITED_MODELS) and parent.is_dir():
            with report_write_errors(run.directory / name):
                shutil.copytree(parent, run.directory / name, ignore=ignore, dirs_exist_ok=True)


def _describe_settings_and_hardware(trainer: Trainer, recorded: Flags) -> dict[str, Any]:
    """Return the record's fields that a resumed run may change.

    The settings spell out the recipe's choices, so that the model card's command shows them.
    """
    config, runtime = trainer.config, trainer.runtime
    resolved = {
        "width": runtime.body_class.requested_width(config.model),
        "layers": config.model.layers or None,
        "heads": config.model.heads,
        "batch_size": config.batch_size,
        "steps": config.steps,
        "save_every": runtime.get_save_interval(config.steps),
        "precision": runtime.precision,
        "threads": runtime.threads,
        "accumulate": runtime.accumulate,
    }
    flags = {name: value for name, value in runtime.flags.items() if value is not None}
    return {
        "settings": recorded | resolved | flags,
        "num_processes": trainer.accelerator.num_processes,
        "hardware": hardware.describe_device(trainer.network.device),
    }


def is_unsaved_run(run_dir: Path) -> bool:
    """Return whether the directory holds only what a trainer writes before its config.json."""
    if not (run_dir / CHECKPOINTS).is_dir():
        return False
    ours = {CHECKPOINTS, ".lock", get_checkpoint_name(0), PAIRS, TOKENIZER, WEIGHTS}
    return all(path.name in ours or path.suffix == ".partial" for path in run_dir.rglob("*"))
