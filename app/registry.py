"""The registry of models that visitors can choose from: the user's runs and the shipped models."""

import copy
import re
import threading
from collections import Counter
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from lm.card import list_model_options
from lm.errors import UserError
from lm.plugins import class_name
from lm.runs import Run
from lm.stories.model import StoryModel
from lm.text.hub import is_hub_id
from randombody import catalog
from synthetic.model import TaskModel
from synthetic.tasks import make_task

PART_LABELS = {
    "tokens": "input",
    "positions": "input",
    "basis": "basis",
    "body": "body",
    "lora": "LoRA",
    "unembedding": "output",
}


class HeadIndex(NamedTuple):
    """A layer and a head, both counted from 1."""

    layer: int
    head: int

    def __str__(self) -> str:
        return f"{self.layer}.{self.head}"


@dataclass
class ModelEntry:
    """A named run whose weights load on first use. Building the page needs only its config."""

    name: str
    run: Run
    loaded_model: StoryModel | TaskModel | None = None
    ablated_heads: tuple[HeadIndex, ...] = ()  # set only on a copy, which serves one request
    _load_lock: threading.Lock = field(default_factory=threading.Lock)

    @property
    def model(self) -> Any:
        with self._load_lock:
            if self.loaded_model is None:
                self.loaded_model = catalog.load(self.run.directory)
        return self.loaded_model

    @property
    def body(self) -> str:
        """Return "random" or "trained"."""
        return self.run.record.model.body

    @cached_property
    def task(self) -> Any:
        """Return the model's `Task`, or None for a story model."""
        if isinstance(self.loaded_model, TaskModel):
            return self.loaded_model.task
        data = self.run.record.data
        return make_task(data["task"], data["sizes"]) if self.run.record.kind == "task" else None

    @property
    def is_shipped(self) -> bool:
        return self.run.directory.parent == catalog.SHIPPED_DIR

    @property
    def parts(self) -> list[tuple[str, str, int]]:
        """Return a label, a state and a number of weights for each part, from input to output.

        The state is "learned", "frozen" or "tied". A tied output has no weights of its own.
        """
        sizes = Counter[tuple[str, str]]()
        for name, size, trained in self.model.network.parameter_counts():
            sizes[PART_LABELS.get(name, "tables"), "learned" if trained else "frozen"] += size
        if self.run.record.model.tie_embeddings:
            sizes["output", "tied"] = 0
        return [(*part, size) for part, size in sizes.items()]

    @property
    def option_labels(self) -> list[str]:
        """Return the phrases of the caption under the model's diagram."""
        record = self.run.record
        return ["plain recipe"] * (record.recipe == "plain") + list_model_options(record)

    @cached_property
    def heads(self) -> list[HeadIndex]:
        """Return the attention heads that have a hook point, and so can be ablated."""
        pattern = re.compile(r"blocks\.(\d+)\.head\.(\d+)")
        matches = filter(None, map(pattern.fullmatch, self.model.hook_points))
        return [HeadIndex(int(match[1]) + 1, int(match[2]) + 1) for match in matches]

    @property
    def induction_head(self) -> HeadIndex | None:
        config = self.model.network.config
        return HeadIndex(1, config.heads) if config.induction_head else None

    def ablate_heads(self, names: str) -> "ModelEntry":
        """Return a copy with `names`, such as "1.4 2.1", ablated. Unknown heads are ignored."""
        ablated_heads = tuple(head for head in self.heads if str(head) in names.split())
        entry = copy.copy(self)
        entry.ablated_heads = ablated_heads
        return entry

    def intervene(self) -> AbstractContextManager[None]:
        """Zero `ablated_heads` in this thread. Do not yield inside: another thread may resume."""
        names = [f"blocks.{layer - 1}.head.{head - 1}" for layer, head in self.ablated_heads]
        # Even an empty intervention would disable the fast kernels and the shared batch.
        return self.model.intervene(ablate=names) if names else nullcontext()


Registry = dict[str, ModelEntry]  # by the name that the page shows


def load_registry(
    runs: Sequence[str],
    tasks: Sequence[str] = (),
    bodies: Sequence[str] = (),
    only_mine: bool = False,
) -> Registry:
    """Return the user's models, followed by the shipped ones unless `only_mine` is set.

    The user's are loaded here, so that a broken run fails the command and not a visitor's request.
    """
    shipped_names = [] if only_mine else catalog.list_shipped_names()
    entries = [
        ModelEntry(f"{name} (yours)" if name in shipped_names else name, model.run, model)
        for name, model in load_user_models(runs, tasks, bodies, only_mine).items()
    ]
    for name in shipped_names:
        entries.append(ModelEntry(name, Run.open(catalog.SHIPPED_DIR / name)))
    return {entry.name: entry for entry in entries}


def load_user_models(
    runs: Sequence[str],
    tasks: Sequence[str] = (),
    bodies: Sequence[str] = (),
    only_mine: bool = False,
) -> dict[str, StoryModel | TaskModel]:
    """Load the runs that are not shipped, under unique names that reveal no path.

    `tasks` and `bodies` are the user's own classes, such as "sorting.py:Sorting". Each run is given
    the one whose class name its config records. With `only_mine`, `runs` must be non-empty and
    must not name a shipped model.
    """
    if only_mine and not runs:
        raise UserError("--only-mine needs at least one run or pair, such as runs/pair.")
    models: dict[str, StoryModel | TaskModel] = {}
    for run in catalog.expand_pairs(runs):
        directory = catalog.find_model_dir(run)
        if directory.parent == catalog.SHIPPED_DIR:
            if only_mine:
                raise UserError(f"{run} is a shipped model, which --only-mine excludes. Drop one.")
            continue
        stem = Path(run).name if is_hub_id(run) else directory.resolve().name
        if directory.resolve() in catalog.list_pair_directories(
            parent := directory.resolve().parent
        ):
            stem = f"{parent.name}-{stem}"
        name, suffix = stem, 1
        while name in models:
            suffix += 1
            name = f"{stem}-{suffix}"
        record = catalog.open_run(directory).record
        task = _match_class(record.data.get("task", ""), tasks)
        models[name] = catalog.load(
            directory, task, _match_class(record.model.architecture, bodies)
        )
    return models


def _match_class(recorded: str, candidates: Sequence[str]) -> str | None:
    return next((spec for spec in candidates if class_name(spec) == class_name(recorded)), None)


def filter_by_task(models: Registry, *task_classes: type) -> Registry:
    """Return these tasks' models. The compiler's targets come last, so that they are no default."""
    names = sorted(models, key=lambda name: name.startswith("target-"))
    return {name: models[name] for name in names if type(models[name].task) in task_classes}


def get_default_pair(models: Registry) -> list[str]:
    """Return the names to preselect: a random body and a trained one, if there are both."""
    names = list(models)
    random = [name for name in names if models[name].body == "random"]
    trained = [name for name in names if models[name].body == "trained"]
    return [random[0], trained[0]] if random and trained else [*names[:1], *names[1:][-1:]]
