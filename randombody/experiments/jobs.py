"""The training runs that experiments ask for. Experiments share runs that have the same name."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass, fields, replace
from functools import cache
from typing import Any, Literal

from lm.bodies import huggingface
from lm.stories.budget import MIN_HUB_DOCUMENTS
from lm.stories.training import resolve_story_config
from lm.text.hub import is_hub_id
from lm.training.config import RunConfig
from lm.training.merge import merge_options
from lm.training.options import TINYSTORIES, StoryOptions, parse_assignments
from synthetic import recipes
from synthetic.fingerprint import fingerprint_task
from synthetic.options import TaskOptions
from synthetic.task import Task
from synthetic.tasks import TASKS, make_task
from synthetic.training import load_task, merge_task_options, resolve_task_config

Key = tuple[Any, ...]  # an experiment's own label for one of its jobs
SEEDS = (0, 1, 2)
BODIES = ("random", "trained")
MAX_STEM_LENGTH = 60

MODEL_OPTIONS: dict[str, dict[str, Any]] = {
    "random": {"body": "random"},
    "trained": {"body": "trained"},
    "LSTM": {"body": "trained", "architecture": "lstm"},
    "linearized": {"body": "random", "architecture": "linearized"},
}


@dataclass(frozen=True)
class Job:
    """One training run, and the measurements to make on it afterwards."""

    options: TaskOptions | StoryOptions
    studies: tuple[str, ...] = ()  # keys of `measurements.MEASUREMENTS`

    @property
    def config(self) -> RunConfig:
        """A body from transformers is left out, so that reading a record needs no such model."""
        options = self.options
        if options.body_from or str(options.architecture).startswith(huggingface.PREFIX):
            unset = ("architecture", "body_from", "body_options", "layers", "heads")
            changes: dict[str, Any] = dict.fromkeys(unset)
            options = replace(options, **changes)
        if isinstance(options, TaskOptions):
            options = merge_task_options(options)
            return resolve_task_config(options, load_task(options))
        return resolve_story_config(merge_options(options), options.vocab_size or 1)

    @property
    def sampler_digest(self) -> str:
        """A hash of the task's problems. It is empty for stories, whose records hash their data."""
        if isinstance(self.options, StoryOptions):
            return ""
        assert self.options.task is not None
        return fingerprint_sampler(
            make_task(self.options.task, parse_assignments(self.options.set))
        )

    @property
    def name(self) -> str:
        """A name such as `needle_random_width-64`. Saved records are found by it."""
        words = [self.options.run_name]  # this covers the task and the architecture
        for option, value in self.options.as_json().items():
            omitted = option in ("task", "architecture", "data", "max_documents")
            # The default of `body_seed` is `seed`, so 0 is a distinct value.
            is_set = value is not None if option == "body_seed" else bool(value)
            if omitted or not is_set or value == "tuned":
                continue
            values = value if isinstance(value, list) else [value]
            parts = values if option in ("body", "set") else [option, *values]
            words.append("-".join(map(str, parts)))
        return "_".join(words).replace("=", "-").replace("/", "-")

    @property
    def file_stem(self) -> str:
        """The name, cut short with a hash if it is long: Windows limits paths to 260 characters."""
        name = self.name
        if len(name) <= MAX_STEM_LENGTH:
            return name
        suffix = "_" + hashlib.sha256(name.encode()).hexdigest()[:8]
        return name[: MAX_STEM_LENGTH - len(suffix)] + suffix


Jobs = Iterable[tuple[Key, Job]]


def merge_jobs(jobs: Iterable[Job]) -> list[Job]:
    """Return one job for each distinct run, with all its requested measurements."""
    by_name: dict[str, Job] = {}
    for job in jobs:
        previous = by_name.get(job.name, job)
        studies = dict.fromkeys(previous.studies + job.studies)
        by_name[job.name] = replace(job, studies=tuple(studies))
    return list(by_name.values())


@dataclass(frozen=True)
class Scale:
    """The size at which experiments run, and the text that story runs train on."""

    name: Literal["laptop", "paper"] = "laptop"
    data: str = TINYSTORIES

    def pick[T](self, laptop: T, paper: T) -> T:
        return laptop if self.name == "laptop" else paper

    def task_job(self, task: str, model: str = "random", *studies: str, **settings: Any) -> Job:
        """Return a job on a built-in task. `settings` holds training options and task sizes.

        Settings that equal their defaults are dropped, so that equal runs get equal names.
        """
        sizes = []
        for field in fields(TASKS[task]):
            if (value := settings.pop(field.name, field.default)) != field.default:
                sizes.append(f"{field.name}={value}")
        flags = {"recipe": self.pick("tuned", "paper"), **MODEL_OPTIONS[model], **settings}
        options = TaskOptions(task=task, set=tuple(sizes) or None, **flags)
        recipe = recipes.choose_recipe(TASKS[task].recipes, merge_options(options))
        defaults = {name: getattr(recipe.model, name) for name in ("width", "layers", "heads")}
        defaults |= {"batch_size": recipe.batch_size, "steps": recipe.steps}
        unset: dict[str, Any] = {name: None for name in flags if defaults.get(name) == flags[name]}
        return Job(replace(options, **unset), studies)

    def story_job(self, **settings: Any) -> Job:
        if is_hub_id(self.data):  # or a longer run would fetch more, and have another tokenizer
            settings.setdefault("max_documents", MIN_HUB_DOCUMENTS)
        return Job(StoryOptions(data=self.data, **settings).with_defaults(name_swap=0.0))


@cache
def fingerprint_sampler(task: Task) -> str:
    """Return the hash by which a record detects a changed sampler."""
    return fingerprint_task(task, progress_points=(0, 0.25, 0.5, 1))
