"""Find and load a model by name: a run directory, a model shipped in the package, or a Hub id."""

from __future__ import annotations

from collections.abc import Iterable
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING

from lm.errors import UserError
from lm.text.hub import is_hub_id

if TYPE_CHECKING:
    from lm.runs import Run
    from lm.stories.model import StoryModel
    from synthetic.model import TaskModel

    Model = StoryModel | TaskModel

SHIPPED_DIR = Path(__file__).with_name("models")
RESULTS_DIR = Path(__file__).with_name("results")


def list_shipped_names() -> list[str]:
    return sorted(config.parent.name for config in SHIPPED_DIR.glob("*/config.json"))


def find_model_dir(model: str | PathLike[str]) -> Path:
    """Return the model's directory, downloading it if it is on the Hub.

    A local run directory takes precedence over a shipped model of the same name.
    """
    path = Path(model).expanduser()
    if str(model) in list_shipped_names() and not (path / "config.json").exists():
        return SHIPPED_DIR / model
    if isinstance(model, str) and is_hub_id(model):
        from lm.sharing import download_run

        return download_run(model)
    if not path.exists():
        raise UserError(
            f"{model} is neither a run directory nor a shipped model "
            f"({', '.join(list_shipped_names())})."
        )
    return path


def list_pair_directories(path: str | PathLike[str]) -> list[Path]:
    """Return the two run directories that `--body both` wrote under `path`, or else `[]`."""
    from lm.training.pair import PAIR_BODIES, is_pair_directory

    directory = Path(path).expanduser()
    return [directory / body for body in PAIR_BODIES] if is_pair_directory(directory) else []


def expand_pairs(models: Iterable[str]) -> list[str]:
    """Replace each pair's directory with its two run directories."""
    return [run for model in models for run in [*map(str, list_pair_directories(model))] or [model]]


def open_run(model: str | PathLike[str]) -> Run:
    """Read a model's config.json, without loading its weights."""
    from lm.runs import Run

    directory = find_model_dir(model)
    if pair := list_pair_directories(directory):
        raise UserError(f"{model} is a pair of runs. Give {pair[0]} or {pair[1]}.")
    return Run.open(directory)


def load(
    model: str | PathLike[str],
    task: str | type | None = None,
    architecture: str | type | None = None,
    *,
    step: int | None = None,
) -> Model:
    """Load a run directory, a shipped model such as "stories-random", or "owner/name" on the Hub.

    If the model was trained with your own task or body, pass that class, or "file.py:Name".
    `step` opens an earlier checkpoint of a run that was trained with `keep_checkpoints`.
    """
    from lm.stories.model import StoryModel
    from synthetic.model import TaskModel

    run = open_run(model)
    is_stories = run.record.kind == "stories"
    if task and is_stories:
        raise UserError(f"--task has no effect: {model} is a story model.")
    loaded = StoryModel(run, architecture) if is_stories else TaskModel(run, task, architecture)
    if step is not None:
        loaded.load_step(step)
    return loaded
