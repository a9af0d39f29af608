"""`open_parent`: find what a run starts from, which is itself, a pretrained model or nothing."""

import atexit
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path

from lm.errors import UserError
from lm.files import is_nonempty_dir, write_atomically
from lm.runs import CONFIG, PAIRS, TOKENIZER, WEIGHTS, Run, report_read_errors
from lm.training.hardware import get_distributed_state
from lm.training.main_process import call_on_main_process
from lm.training.merge import get_run_directory
from lm.training.options import TrainOptions
from lm.training.pretrained import Parent, PretrainedModel, load_source_model
from lm.training.run_dir import is_unsaved_run

type ModelFinder = Callable[[str], Path]  # maps a model's name to its directory


def open_parent(options: TrainOptions, find_model: ModelFinder = Path) -> Parent:
    """Open the run to resume, or else the models that `PARENT_OPTIONS` name."""
    directory = get_run_directory(options)
    if options.resume:
        run = call_on_main_process(lambda: _open_run_to_resume(directory, options, find_model))
        return _replicate_run(run) if get_distributed_state().num_processes > 1 else run
    if not options.print_config:
        call_on_main_process(lambda: _check_directory_unused(directory))
    models = {
        option: load_source_model(option, find_model(name), options)
        for option, name in options.parent_names.items()
    }
    return PretrainedModel(models) if models else None


def _check_directory_unused(directory: Path) -> None:
    if is_nonempty_dir(directory) and not is_unsaved_run(directory):
        raise UserError(f"{directory} already exists. Add --resume, or choose another --out.")


def _open_run_to_resume(directory: Path, options: TrainOptions, find_model: ModelFinder) -> Run:
    if is_unsaved_run(directory):
        raise UserError(
            f"{directory} stopped before its first save. Start it again without --resume."
        )
    run = Run.open(directory)
    if run.record.kind != options.kind:
        raise UserError(f"{directory} was started by the other training command.")
    for option in options.parent_names:
        _check_pretrained_unchanged(run, option, options, find_model)
    return run


def _replicate_run(run: Run) -> Run:
    """Return `run` on the main process, and a temporary copy without checkpoints on the others."""
    files = call_on_main_process(lambda: _read_model_files(run.directory))
    if get_distributed_state().is_main_process:
        return run
    replica_directory = Path(tempfile.mkdtemp(prefix="randombody-replica-"))
    atexit.register(shutil.rmtree, replica_directory, ignore_errors=True)
    for name, content in files.items():
        write_atomically(replica_directory / name, content)
    return Run(replica_directory, run.record)


def _read_model_files(directory: Path) -> dict[str, bytes]:
    files = {}
    for name in (CONFIG, WEIGHTS, TOKENIZER, PAIRS):
        with report_read_errors(directory / name) as path:
            if path.exists():
                files[name] = path.read_bytes()
    return files


def _check_pretrained_unchanged(
    run: Run, option: str, options: TrainOptions, find_model: ModelFinder
) -> None:
    """A resumed run does not need its pretrained model, so one that has been deleted is ignored."""
    name = options.parent_names[option]
    try:
        directory = find_model(name)
    except UserError:
        return
    digest = load_source_model(option, directory, options).fingerprint
    if run.record.fingerprints.get(option, digest) != digest:
        raise UserError(
            f"Cannot resume {run.directory}: {name} has other weights than when the run began. "
            "Restore it, or choose another --out."
        )
