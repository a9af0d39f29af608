"""Time to quality: how much sooner our trainer reaches the score of a fully trained GPT-2."""

import io
import math
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from matplotlib.figure import Figure

from benchmarks.timing import run_in_subprocess
from benchmarks.trials import Model, Score, score_after_minutes
from lm.files import write_atomically
from lm.training.hardware import choose_precision, describe_device
from lm.training.options import Precision
from randombody.experiments.plots import get_colour

BASELINE_MINUTES = 4.0
# Each of our models starts with the first budget, and has the second for all of its runs together.
FIRST_MINUTES, MAX_TOTAL_MINUTES = 0.75, 5.5
BUDGET_RATIO, MAX_RUNS = 2, 4
LABELS: dict[Model, str] = {
    "random": "Ours, random body",
    "tables": "Ours, frozen body with lookup tables",
    "trained": "Ours, fully trained",
}


def measure(data: str, precision: Precision | None) -> dict[str, Any]:
    """Train each model on one thread, one after another, and return their scores and the ratios."""

    def score(model: Model, minutes: float) -> Score:
        return run_in_subprocess(score_after_minutes, model, data, precision, minutes)

    baseline = score("transformers", BASELINE_MINUTES)
    runs = {
        name: bracket_target(baseline["bits_per_byte"], partial(score, name)) for name in LABELS
    }
    return {
        "hardware": describe_device(torch.device("cpu")),
        "precision": precision or choose_precision(),
        "quality_runs": {"transformers": [baseline], **runs},
        "quality_vs_transformers": compute_time_ratio(runs["random"], baseline),
        "quality_tables_vs_transformers": compute_time_ratio(runs["tables"], baseline),
        "quality_trained_vs_transformers": compute_time_ratio(runs["trained"], baseline),
    }


def bracket_target(target: float, score: Callable[[float], Score]) -> list[Score]:
    """Train afresh with longer or shorter budgets until two runs lie either side of the target.

    A point on one long run's curve would not do, since its learning rate has not yet decayed.
    """
    runs, minutes, minutes_left = list[Score](), FIRST_MINUTES, MAX_TOTAL_MINUTES
    while (
        minutes <= minutes_left and len(runs) < MAX_RUNS and estimate_seconds(target, runs) is None
    ):
        runs.append(score(minutes))
        minutes_left -= minutes
        minutes *= BUDGET_RATIO if runs[-1]["bits_per_byte"] > target else 1 / BUDGET_RATIO
    return sorted(runs, key=lambda run: run["seconds"])


def estimate_seconds(target: float, runs: Sequence[Score]) -> float | None:
    """Interpolate the time, on a log scale, between the nearest runs on each side of the target.

    Return None if all the runs lie on one side of it.
    """
    points = [(run["bits_per_byte"], run["seconds"]) for run in runs]
    worse, better = [p for p in points if p[0] > target], [p for p in points if p[0] <= target]
    if not (worse and better):
        return None
    (high, early), (low, late) = min(worse), max(better)
    return early * math.pow(late / early, (high - target) / (high - low))


def compute_time_ratio(runs: Sequence[Score], baseline: Score) -> float | None:
    seconds = estimate_seconds(baseline["bits_per_byte"], runs)
    return None if seconds is None else baseline["seconds"] / seconds


def draw(runs: dict[str, list[Score]], path: Path) -> None:
    """Plot each finished run's score against its training time."""
    figure = Figure((7, 4.6), layout="constrained")
    axes, (baseline,) = figure.subplots(), runs["transformers"]
    target = baseline["bits_per_byte"]
    axes.axhline(target, color="grey", linestyle=":", linewidth=1)
    for (model, label), marker in zip(LABELS.items(), "o^s", strict=True):
        if reached := estimate_seconds(target, runs[model]):
            label += f": {reached:.0f} s, {baseline['seconds'] / reached:.1f} times sooner"
        points = [(run["seconds"], run["bits_per_byte"]) for run in runs[model]]
        axes.plot(*zip(*points, strict=True), marker=marker, color=get_colour(model), label=label)
    label = f"transformers’ GPT-2 with AdamW, fully trained: {baseline['seconds']:.0f} s"
    axes.plot(baseline["seconds"], target, "D", color="black", label=label)
    axes.set(xscale="log", xlabel="seconds of training on one core (each point is a whole run)")
    axes.set(ylabel="validation bits per byte", title="Time to reach the baseline’s score")
    axes.set_xticks([30, 60, 120, 240], ["30", "60", "120", "240"])
    axes.minorticks_off()
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(frameon=False, loc="outside lower center")
    image = io.BytesIO()
    figure.savefig(image, format="png", dpi=130)
    write_atomically(path, image.getvalue())
