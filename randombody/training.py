"""`randombody.train`, which accepts the training commands' flags as keywords."""

from __future__ import annotations

import difflib
import itertools
import os
from collections.abc import Mapping
from dataclasses import fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lm.errors import UserError
from lm.serialization import InvalidField, parse_dataclass
from lm.training.options import PARENT_OPTIONS, StoryOptions
from randombody import catalog
from randombody.config_file import apply_config, to_words
from synthetic.options import TaskOptions

if TYPE_CHECKING:
    from lm.runs import Run

Options = StoryOptions | TaskOptions


def train(**keywords: Any) -> Any:
    """Train a model and return it. `task=` or `pairs=` trains on a task; else it is stories.

    Each flag of `randombody train-lm` and `train-synthetic` is a keyword, with underscores.
    `train` takes a list, `scales`, `set` and `body_options` a dict, `task` and `architecture` a
    class or a name, and `init_from`, `body_from` and `embeddings_from` a model or its name.
    `config` is a TOML file with more keywords. Without `out`, the run gets a new directory under
    runs/.
    It returns the tuple (random, trained) with `body="both"`, and `None` with `print_config`.
    """
    from lm.files import is_nonempty_dir
    from lm.training.merge import get_run_directory

    require_one_process()
    options = make_options(keywords)
    if not (options.out or options.resume):
        default = get_run_directory(options)
        numbered = (default.with_name(f"{default.name}-{n}") for n in itertools.count(2))
        free = (
            directory
            for directory in itertools.chain([default], numbered)
            if not is_nonempty_dir(directory)
        )
        options = replace(options, out=next(free))
    task = getattr(options, "task", None)
    models = [
        catalog.load(run.directory, task, options.architecture) for run in train_runs(options)
    ]
    if options.print_config:
        return None
    return tuple(models) if len(models) > 1 else models[0]


def require_one_process() -> None:
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise UserError(
            "`train` and `sweep` run in one process. For several, use `accelerate launch -m "
            "randombody train-lm` or `train-synthetic`."
        )


def run_training(options: Options) -> Run | None:
    """Train a single run. Return it on the main process, else `None`."""
    return next(iter(train_runs(options)), None)


def train_runs(options: Options) -> list[Run]:
    """Train on stories or on a task. Return the run or the pair on the main process, else `[]`."""
    from lm.stories.training import train_on_stories
    from synthetic.training import train_on_task

    if isinstance(options, StoryOptions):
        return train_on_stories(options, catalog.find_model_dir)
    return train_on_task(options, catalog.find_model_dir)


def make_options(keywords: Mapping[str, Any]) -> Options:
    """Build and check the options from Python keywords."""
    values = {name: _to_option_value(name, raw) for name, raw in apply_config(keywords).items()}
    if "grid" in values:
        raise UserError("A grid is for `sweep`, which trains a run for each of its points.")
    cls: Any = TaskOptions if _is_task_run(values) else StoryOptions
    known = [field.name for field in fields(cls)]
    for name in values.keys() - known:
        if any(name == field.name for field in fields(StoryOptions) + fields(TaskOptions)):
            other = "stories" if cls is TaskOptions else "a task, which task= or pairs= gives"
            raise UserError(f"{name} is only for training on {other}.")
        closest = difflib.get_close_matches(name, known, 1)
        if "architecture" in values:
            closest.append("the body's own, in body_options")
        hint = f" Is it {' or '.join(closest)}?" if closest else ""
        raise UserError(f"There is no option {name!r}.{hint}")
    try:
        return parse_dataclass(cls, values)
    except InvalidField as error:
        raise UserError(f"{error}.") from None


def _is_task_run(values: Mapping[str, Any]) -> bool:
    """Decide from the keywords, or else from the run that is resumed or gives the embeddings."""
    from lm.runs import CONFIG, Run
    from lm.training.huggingface_parent import is_pretrained

    if values.keys() & {"task", "pairs", "data"}:
        return "task" in values or "pairs" in values
    parent = values.get("init_from") or values.get("embeddings_from")
    directory = catalog.find_model_dir(parent) if parent else None
    if values.get("resume") and "out" in values:
        directory = Path(values["out"]).expanduser()
        directory = (catalog.list_pair_directories(directory) or [directory])[0]
    if directory is None or not (directory / CONFIG).is_file() or is_pretrained(directory):
        return False
    return Run.open(directory).record.kind == "task"


def _to_option_value(name: str, value: Any) -> Any:
    """Convert a keyword's value to the form that the command line would give."""
    if name in PARENT_OPTIONS and hasattr(value, "run"):
        from lm.saving import ensure_run_directory

        directory = ensure_run_directory(value.run, value.network, value.files)
        return (
            directory.name if directory.parent == catalog.SHIPPED_DIR.resolve() else str(directory)
        )
    return os.fspath(value) if isinstance(value, os.PathLike) else to_words(name, value)
