"""Whether the draw of the random body matters: three body seeds crossed with three run seeds."""

from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

import numpy as np

from randombody.experiments import plots
from randombody.experiments.claims import Claim
from randombody.experiments.jobs import SEEDS, Jobs, Scale
from randombody.experiments.optimizer import LABELS, TASKS, get_metric
from randombody.experiments.rank import SETTINGS, format_metrics, make_job
from randombody.experiments.records import Results
from randombody.experiments.tables import Row

TITLE = "Body seeds"
ABOUT = (
    "We cross three body seeds with three training seeds, which draw the initial embeddings and "
    "the batches. The models are the controls of the subspace test: four small tasks and a small "
    "story model. Exact match saturates, so we compare the logarithm of the validation loss."
)
# The 95th percentile of the F distribution with 2 and 4 degrees of freedom, for a 3 x 3 grid.
CRITICAL_F = 6.94


class SeedEffect(NamedTuple):
    """The main effect of one kind of seed on the validation loss."""

    spread: float  # the largest of its seeds' geometric mean losses over the smallest, minus 1
    f_statistic: float


def make_jobs(scale: Scale) -> Jobs:
    """Return the same jobs at either scale. Those with equal seeds are shared with `rank`."""
    for task, body_seed, seed in product(SETTINGS, SEEDS, SEEDS):
        job = make_job(scale, task, seed=seed, body_seed=None if body_seed == seed else body_seed)
        yield (task, body_seed, seed), job


def get_losses(results: Results, task: str) -> list[list[float]]:
    """Return the validation losses, indexed by body seed and then by training seed."""
    return [[run.validation["loss"] for run in results.runs(task, seed)] for seed in SEEDS]


def compute_seed_effects(losses: list[list[float]]) -> tuple[SeedEffect, SeedEffect]:
    """Return the effects of the rows and the columns, by a two-way ANOVA of `log(losses)`."""
    centred = np.log(losses) - np.log(losses).mean()
    row_means, column_means = centred.mean(1), centred.mean(0)
    residuals = centred - row_means[:, None] - column_means
    residual_variance = (residuals**2).sum() / ((len(row_means) - 1) * (len(column_means) - 1))
    residual_variance += np.finfo(float).eps  # equal losses would give 0 / 0
    row_effect, column_effect = (
        SeedEffect(
            spread=float(np.expm1(np.ptp(means))),
            f_statistic=float(centred.size / len(means) * means.var(ddof=1) / residual_variance),
        )
        for means in (row_means, column_means)
    )
    return row_effect, column_effect


def has_body_effect(losses: list[list[float]]) -> bool:
    body, training = compute_seed_effects(losses)
    return body.f_statistic > CRITICAL_F and body.spread > training.spread


def summarize_results(results: Results) -> str:
    task_count = sum(has_body_effect(get_losses(results, task)) for task in TASKS)
    story_losses = get_losses(results, "stories")
    body, training = compute_seed_effects(story_losses)
    return (
        "The body's seed has a significant effect on the loss, and a larger one than the training "
        f"seed, on {task_count} of four small tasks, "
        f"{'and' if has_body_effect(story_losses) else 'and not'} on stories. There the worst of "
        f"three bodies has a loss {body.spread:.1%} above the best one's, and the worst of three "
        f"training seeds {training.spread:.1%}."
    )


def make_claims(results: Results) -> Iterator[Claim]:
    rows: list[Row] = []
    for task, label in LABELS.items():
        losses = get_losses(results, task)
        metrics = [get_metric(run) for seed in SEEDS for run in results.runs(task, seed)]
        effects = (
            f"{effect.spread:.1%} (F {effect.f_statistic:.1f})"
            for effect in compute_seed_effects(losses)
        )
        outcome = "yes" if has_body_effect(losses) else "not shown"
        rows.append((label, format_metrics(task, metrics), *effects, outcome))
    yield Claim(
        title="Does the loss vary more over body seeds than over training seeds?",
        columns=(
            *("Task", "All nine runs", "Spread over bodies", "Spread over training seeds"),
            "The body matters more",
        ),
        rows=rows,
        differences="The rule was fixed before the runs. Each seed's loss is the geometric mean "
        "over the three seeds of the other kind, and a spread is how far the worst seed's loss is "
        "above the best one's. The answer is yes if the bodies' spread is the larger, and their F "
        f"statistic in a two-way analysis of variance is above {CRITICAL_F}, the 5% level, which "
        "is not corrected for the five tests. Nine runs detect only a large effect, so the other "
        "answer is no evidence that the bodies are equal. The tasks' settings were chosen so "
        "that seed 0 just learns, which favours that seed and magnifies any difference. The widths "
        "are 64 to 160; wider bodies and longer runs are not tested.",
    )


def draw_charts(results: Results, figure: plots.Figure) -> None:
    for task, axes in zip(SETTINGS, plots.make_panels(figure, len(SETTINGS)), strict=True):
        by_training_seed = zip(SEEDS, zip(*get_losses(results, task), strict=True), strict=True)
        series = {
            f"training seed {seed}": dict(zip(SEEDS, losses, strict=True))
            for seed, losses in by_training_seed
        }
        title = "Stories" if task == "stories" else LABELS[task]
        plots.plot_lines(axes, series, "body seed", "validation loss (nats)", title)
