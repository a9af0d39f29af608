"""`train-synthetic`: from the user's options to a task and a config, and then to the trainer."""

import hashlib
from dataclasses import replace
from pathlib import Path
from typing import Any

from lm.errors import UserError
from lm.plugins import find_class, require_built_in
from lm.runs import PAIRS, Run
from lm.training.config import RunConfig
from lm.training.hardware import log_hardware
from lm.training.merge import merge_options, uses_transformer_recipes
from lm.training.options import RecipeName, format_flag, parse_assignments
from lm.training.pair import get_first_run_options, get_twin_options, is_pair
from lm.training.parent import ModelFinder, open_parent
from lm.training.pretrained import Parent, PretrainedModel, get_previous_run
from lm.training.process_state import isolate_training
from lm.training.resolve import count_epoch_steps, resolve_config
from lm.training.runtime import RuntimeSettings
from lm.training.trainer import TrainingJob, train
from synthetic.dataset import TaskDataset
from synthetic.fingerprint import fingerprint_task
from synthetic.options import TaskOptions
from synthetic.pairs_loading import load_pairs_task
from synthetic.recipes import choose_recipe
from synthetic.task import Task
from synthetic.tasks import TASKS, get_sizes, make_task
from synthetic.tasks.pairs import TASK_NAME, Pairs
from synthetic.validation import PROGRESS_POINTS, count_distinct, validate_sizes, validate_task


@isolate_training()
def train_on_task(user_options: TaskOptions, find_model: ModelFinder = Path) -> list[Run]:
    """Train a model or a pair on a task. Return the runs on the main process, else `[]`."""
    first_options = get_first_run_options(user_options)
    parent = open_parent(first_options, find_model)
    options = merge_task_options(first_options, parent)
    task = load_task(options, parent)
    job = _make_job(options, task, parent)
    log_hardware(job.runtime.precision, job.runtime.threads)
    if not is_pair(user_options):
        return train(job)
    twin_options = get_twin_options(user_options, job.config)
    parent = open_parent(twin_options, find_model)
    twin_options = _scale_body_learning_rate(merge_task_options(twin_options, parent), task)
    return train(job, _make_job(twin_options, task, parent))


def _scale_body_learning_rate(options: TaskOptions, task: Task) -> TaskOptions:
    """Default a twin's `body_learning_rate` to its recipe's, scaled down by any excess width."""
    if options.resume or options.recipe != "tuned":
        return options
    recipe = choose_recipe(task.recipes, options)
    rate = recipe.optimizer.with_learning_rate(options.learning_rate).body_learning_rate
    width_ratio = recipe.model.width / (options.width or recipe.model.width)
    if not rate or width_ratio >= 1:
        return options
    return options.with_defaults(body_learning_rate=rate * width_ratio)


def _make_job(options: TaskOptions, task: Task, parent: Parent) -> TrainingJob:
    runtime = RuntimeSettings.from_options(options)
    config = resolve_task_config(options, task, parent)
    name = parent.record.data["task"] if isinstance(parent, Run) else runtime.flags["task"]
    return TrainingJob(config, make_task_dataset(name, task, config), parent, runtime)


def merge_task_options(user_options: TaskOptions, parent: Parent = None) -> TaskOptions:
    """Complete the options from the parent. `task` is left unset only for a table of pairs."""
    options = merge_options(user_options, parent)
    if not user_options.pairs:  # a resumed run then trains on its own copy of the table
        if unused := [name for name in options.TABLE_OPTIONS if getattr(user_options, name)]:
            raise UserError(f"{format_flag(unused[0])} needs --pairs.")
        options = replace(options, pairs=None)
    if previous := get_previous_run(parent):
        options = _inherit_task(options, previous)
    elif not (options.task or options.pairs):
        raise UserError("Name a task, such as --task addition, or give --pairs FILE.")
    return options.with_defaults(recipe=_choose_recipe_name(options, parent))


def load_task(options: TaskOptions, parent: Parent = None) -> Task:
    if options.task is None:
        return load_pairs_task(options, parent)
    task = make_task(options.task, parse_assignments(options.set))
    validate_sizes(task)
    return task


def resolve_task_config(options: TaskOptions, task: Task, parent: Parent = None) -> RunConfig:
    if isinstance(parent, Run):
        return parent.record
    task.require_held_out()
    vocab_size = len(task.vocabulary)
    if parent and (source := parent.embeddings) and vocab_size != source.config.vocab_size:
        raise UserError(
            f"{source.name} has {source.config.vocab_size} tokens, and this task has "
            f"{vocab_size}. To train new embeddings on its body, use --body-from."
        )
    recipe = choose_recipe(task.recipes, options)
    recipe = recipe.override(vocab_size=vocab_size, context=task.context)
    config = resolve_config(options, recipe, parent)
    if not options.epochs:
        return config
    if not isinstance(task, Pairs):
        raise UserError(
            "--epochs needs text or a --pairs table: a task samples new problems for every batch. "
            "Give --steps or --minutes."
        )
    steps = count_epoch_steps(options.epochs, len(task.table.train), config.batch_size)
    return replace(config, steps=steps)


def make_task_dataset(name: str, task: Task, config: RunConfig) -> TaskDataset:
    """Check a custom task, and wrap any task for the trainer."""
    dataset = (task.dataset_class or TaskDataset)(task, config, describe_task(name, task))
    if isinstance(task, Pairs):
        dataset.files = {PAIRS: task.table.to_json()}
    elif type(task) not in TASKS.values():
        validate_task(task, config.model, config.batch_size)
        further_tests = task.further_tests().values()
        dataset.fingerprints["task"] = fingerprint_task(task, PROGRESS_POINTS, further_tests)
    dataset.info |= count_distinct(dataset.test_set)
    return dataset


def describe_task(name: str, task: Task) -> dict[str, Any]:
    """Describe the task for config.json."""
    if isinstance(task, Pairs):
        table = task.table
        return {
            "origin": f"the table {table.name}, with {len(table.train):,} pairs to train on and "
            f"{len(table.test):,} to test on, all of which are in {PAIRS}",
            "fingerprint": table.fingerprint,
            "task": TASK_NAME,
            "sizes": get_sizes(task),
        }
    definition = repr((name, get_sizes(task), task.vocabulary))
    return {
        "origin": f"generated by the task {name}",
        "fingerprint": hashlib.sha256(definition.encode()).hexdigest()[:16],
        "task": name,
        "sizes": get_sizes(task),
    }


def _choose_recipe_name(options: TaskOptions, parent: Parent) -> RecipeName:
    """Choose the shared body for a random transformer that has no recipe tuned for this task."""
    if isinstance(parent, PretrainedModel) and (source := parent.body):
        return "shared" if source.record and source.record.recipe == "shared" else "tuned"
    task_class = find_class(options.task or Pairs, TASKS, Task)
    has_tuned_recipe = task_class in TASKS.values() or "random" in task_class.recipes
    body = options.match_recipe or options.body
    is_random_transformer = uses_transformer_recipes(options) and body == "random"
    return "shared" if is_random_transformer and not has_tuned_recipe else "tuned"


def _inherit_task(options: TaskOptions, previous: Run) -> TaskOptions:
    """Take the task, its sizes and the number of steps from a previous run, where unset."""
    record = previous.record
    if not (options.task or options.pairs or record.data["task"] == TASK_NAME):
        task = require_built_in(record.data["task"], TASKS, "--task", previous.directory)
        options = replace(options, task=task)
    is_same_task = options.task and not options.find_conflicts(record.settings, ["task"])
    if is_same_task and options.inherits_embeddings:
        sizes = parse_assignments(record.settings.get("set")) | parse_assignments(options.set)
        options = replace(options, set=tuple(map("=".join, sizes.items())) or None)
    if options.minutes or options.epochs or options.embeddings_from:  # or the recipe's steps apply
        return options
    return options.with_defaults(steps=record.steps)
