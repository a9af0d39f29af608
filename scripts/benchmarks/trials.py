"""A trial is one model being trained on one thread, for its validation score and nothing else."""

import time
from dataclasses import replace
from functools import partial
from typing import Any, Literal

from benchmarks.runs import prepare_run
from benchmarks.workloads import NAME_SWAP
from lm.stories.loading import load_corpus
from lm.stories.training import merge_story_options
from lm.training.hardware import choose_precision
from lm.training.options import Precision, StoryOptions
from lm.training.process_state import isolate_training
from lm.training.time_budget import count_steps_in_budget
from lm.training.trainer import build_trainer

Model = Literal["random", "tables", "trained", "transformers"]  # three of ours, and the baseline
Score = dict[str, float]  # it has "seconds", "steps" and "bits_per_byte"
OUR_OPTIONS: dict[Model, dict[str, Any]] = {
    "random": {"body": "random"},
    "tables": {"body": "random", "recipe": "tables"},
    "trained": {"body": "trained"},
}


def score_after_minutes(
    model: Model, data: str, precision: Precision | None, minutes: float
) -> Score:
    """Train with the default settings for this time, and score the whole validation set."""
    options = StoryOptions(data=data, precision=precision, threads=1, minutes=minutes)
    with isolate_training():
        if model == "transformers":
            return _train_baseline(options, 60 * minutes)
        return _train_ours(replace(options, name_swap=NAME_SWAP, **OUR_OPTIONS[model]))


def _train_baseline(options: StoryOptions, budget_seconds: float) -> Score:
    """Train on a schedule that follows the clock, so that it uses all of the time."""
    from benchmarks.gpt2_baseline import BEST_WIDTHS, Baseline, BaselineSettings

    corpus, precision = (
        load_corpus(merge_story_options(options)),
        options.precision or choose_precision(),
    )
    baseline = Baseline(corpus, BaselineSettings(BEST_WIDTHS[precision]), bf16=precision == "bf16")
    steps, start = 0, time.perf_counter()
    while (seconds := time.perf_counter() - start) < budget_seconds:
        baseline.step(seconds / budget_seconds)
        steps += 1
    return {"seconds": seconds, "steps": steps, "bits_per_byte": baseline.bits_per_byte()}


def _train_ours(options: StoryOptions) -> Score:
    """Time the conversion to steps and our trainer's own steps, without logging or checkpoints."""
    config, dataset, runtime = prepare_run(options)
    build = partial(build_trainer, config, runtime)
    build()  # completes the imports
    start = time.perf_counter()
    config = replace(config, steps=count_steps_in_budget(build, dataset, options.minutes or 0))
    trainer = build_trainer(config, runtime)
    for step in range(config.steps):
        trainer.step(dataset.batch(step, config.steps), step)
    return {
        "seconds": time.perf_counter() - start,
        "steps": config.steps,
        "bits_per_byte": trainer.evaluate(dataset, final=True)["bits_per_byte"],
        "width": config.model.width,
        "batch_size": config.batch_size,
    }
