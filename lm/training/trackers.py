"""accelerate's experiment trackers, whose runs continue when training resumes."""

import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from accelerate import Accelerator

from lm.files import write_atomically
from lm.runs import CHECKPOINTS, Run, report_read_errors

TRACKERS_FILE = Path(CHECKPOINTS, "trackers.json")  # each tracker's arguments for resuming
# Maps a tracker's own run object to the arguments that reopen it.
RESUME_ARGUMENTS: dict[str, Callable[[Any], dict[str, Any]]] = {
    "aim": lambda run: {"run_hash": run.hash},
    "clearml": lambda task: {"continue_last_task": task.id},
    "comet_ml": lambda experiment: {"experiment_key": experiment.get_key()},
    "dvclive": lambda _: {"resume": True},
    "mlflow": lambda run: {"run_id": run.info.run_id},
    "swanlab": lambda run: {"id": run.id, "resume": "allow"},
    "trackio": lambda run: {"name": run.name, "resume": "allow"},
    "wandb": lambda run: {"id": run.id, "resume": "allow"},
}


def read_trackers(run_directory: Path) -> dict[str, dict[str, Any]]:
    """Return the trackers that a run has logged to, with the arguments that reopen each."""
    if not (run_directory / TRACKERS_FILE).exists():
        return {}
    with report_read_errors(run_directory / TRACKERS_FILE) as path:
        return dict(json.loads(path.read_bytes()))


def start_trackers(accelerator: Accelerator, run: Run) -> None:
    """Start the accelerator's trackers, or continue those that the run has logged to."""
    if not (accelerator.is_main_process and accelerator.log_with):
        return
    previous = read_trackers(run.directory)
    project = os.environ.get("WANDB_PROJECT") if "wandb" in map(str, accelerator.log_with) else None
    settings = {name: str(value) for name, value in run.record.settings.items()}
    # TensorBoard would otherwise keep the rows after the checkpoint, which are about to be redone.
    arguments = previous | {"tensorboard": {"purge_step": run.record.step + 1}}
    accelerator.init_trackers(project or "randombody", None if previous else settings, arguments)
    current = {
        tracker.name: RESUME_ARGUMENTS.get(tracker.name, lambda _: {})(tracker.tracker)
        for tracker in accelerator.trackers
    }
    write_atomically(run.directory / TRACKERS_FILE, json.dumps(previous | current))
