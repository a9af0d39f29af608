"""Architectures that Zhong and Andreas name as untested, and partly trained transformers."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from lm.model.config import EMBEDDINGS
from randombody.experiments import plots
from randombody.experiments.claims import (
    SOLVED_SCORE,
    Claim,
    require_control,
)
from randombody.experiments.jobs import BODIES, Jobs, Scale
from randombody.experiments.records import TRAIN_SCORE, Result, Results
from randombody.experiments.stories import LAPTOP_SETTINGS, format_bits, get_bits_per_byte
from randombody.experiments.tables import Row
from randombody.experiments.tasks import TASKS

TITLE = "Other bodies"
ABOUT = (
    "We replace softmax attention with linear attention or a state-space layer, and compare the "
    "frozen body with a fully trained one. Needle in a haystack and ten-digit addition, on which "
    "some fell short, are also run with twice the steps; the run that does better on training "
    "problems is the one reported. A frozen body is said to fail only where the fully trained one "
    "reaches 99%. One seed."
)
ARCHITECTURES = ("linear-attention", "state-space")
TASKS_WITH_LONGER_RUN = ("needle", "addition")
STORY_WIDTH = 128
STORIES_LABEL = "Stories (bits per byte)"
# A frozen transformer fails at this width, so training a part has something to gain.
PARTIAL_TASK, PARTIAL_WIDTH = "addition", 64
TRAINED_PARTS = {
    "no part": (),
    "attention": ("attention",),
    "the MLPs": ("mlp",),
    "all but queries and keys": ("value-out", "mlp"),
    "every part": ("attention", "mlp"),
}


def make_jobs(scale: Scale) -> Jobs:
    """Return the same jobs at either scale, since no paper has settings for them."""
    story_settings = LAPTOP_SETTINGS | {"width": STORY_WIDTH}
    for architecture in ARCHITECTURES:
        for body in BODIES:
            job = scale.story_job(architecture=architecture, body=body, **story_settings)
            yield (architecture, "stories", body), job
            for task in TASKS:
                job = Scale().task_job(task, body, TRAIN_SCORE, architecture=architecture)
                yield (architecture, task, body, "default"), job
                if task in TASKS_WITH_LONGER_RUN:
                    longer = replace(job.options, steps=2 * job.config.steps)
                    yield (architecture, task, body, "longer"), replace(job, options=longer)
    for name, parts in TRAINED_PARTS.items():
        trained: dict[str, Any] = (
            {"train": (*EMBEDDINGS, *parts), "body": None} if parts else {"body": "random"}
        )
        job = Scale().task_job(PARTIAL_TASK, width=PARTIAL_WIDTH, **trained)
        yield ("partial", PARTIAL_TASK, name), job
        if parts:  # a story model has no position embedding
            trained["train"] = ("tokens", "unembedding", *parts)
        yield ("partial", "stories", name), scale.story_job(**story_settings, **trained)


def select_run(results: Results, architecture: str, task: str, body: str) -> Result:
    """Choose between the default and the longer run without looking at the test set."""
    return max(results.runs(architecture, task, body), key=lambda run: run.studies[TRAIN_SCORE])


def judge_frozen_body(results: Results, architecture: str, task: str) -> str:
    frozen, trained = (select_run(results, architecture, task, body) for body in BODIES)
    if frozen.score >= SOLVED_SCORE:
        return "solved"
    preconditions = require_control(
        "its twin succeeds", frozen, trained, trained.score >= SOLVED_SCORE
    )
    return "fails" if all(precondition.holds for precondition in preconditions) else "not decided"


def summarize_results(results: Results) -> str:
    linear, state_space = (
        [judge_frozen_body(results, architecture, task) for task in TASKS].count("solved")
        for architecture in ARCHITECTURES
    )
    return (
        "Does a frozen body have to be a transformer? "
        f"With linear attention in place of softmax attention, a frozen body solves {linear} of "
        f"the first paper's four tasks to at least 99%. With state-space layers it solves "
        f"{state_space}."
    )


def describe_architecture(results: Results, architecture: str) -> Claim:
    rows: list[Row] = []
    for task, label in TASKS.items():
        frozen, trained = (select_run(results, architecture, task, body) for body in BODIES)
        rows.append((label, frozen, trained, judge_frozen_body(results, architecture, task)))
    return Claim(
        title=f"What can a frozen {architecture} body do?",
        paper="The paper names this as untested.",
        columns=("Task", "Frozen", "Fully trained", "Frozen body's outcome"),
        rows=[*rows, (STORIES_LABEL, *map(format_bits, results.runs(architecture, "stories")), "")],
        differences="We use the scales and learning rates that were tuned for a transformer.",
    )


def make_claims(results: Results) -> Iterator[Claim]:
    yield from (describe_architecture(results, architecture) for architecture in ARCHITECTURES)
    yield Claim(
        title="Which parts of a transformer's body gain most from training?",
        paper="Training all but the queries and keys is Frozen-QK (Dong et al., 2025, arXiv "
        "2506.01115).",
        columns=("Trained in the body", STORIES_LABEL, TASKS[PARTIAL_TASK]),
        rows=[
            (name, format_bits(run), results["partial", PARTIAL_TASK, name])
            for name, run in results.group("partial", "stories").items()
        ],
        differences=f"We use the random body's scales, at width {STORY_WIDTH} for stories and "
        f"{PARTIAL_WIDTH} for addition.",
    )


def draw_charts(results: Results, figure: plots.Figure) -> None:
    figure.set_size_inches(10, 8)
    top_row, (left, right) = figure.subplots(2, 2)
    for axes, architecture in zip(top_row, ARCHITECTURES, strict=True):
        series = {
            body: {
                label: select_run(results, architecture, task, body).score
                for task, label in TASKS.items()
            }
            for body in BODIES
        }
        plots.plot_bars(axes, series, "task", plots.EXACT_MATCH, architecture.capitalize())

    def plot_parts(axes: plots.Axes, values: dict[str, float], ylabel: str, title: str) -> None:
        series: dict[str, dict[str, float]] = {body: {} for body in BODIES}
        for name, parts in TRAINED_PARTS.items():
            series["trained" if parts else "random"][name] = values[name]
        plots.plot_bars(axes, series, "trained in the body", ylabel, title)

    scores = results.scores("partial", PARTIAL_TASK)
    plot_parts(left, scores, plots.EXACT_MATCH, TASKS[PARTIAL_TASK])
    plot_parts(right, get_bits_per_byte(results, "partial", "stories"), "bits per byte", "Stories")
