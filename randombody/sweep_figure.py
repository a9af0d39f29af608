"""Draw sweep.png, which shows a sweep's final score against each variable of its grid."""

import io
import math
from collections import defaultdict
from collections.abc import Sequence
from statistics import median
from typing import Any

from randombody.baselines import BASELINE_COLOR, BASELINE_LINE_STYLES
from randombody.sweep_table import Row

# A sweep's score is the first of these that its runs have.
SCORE_LABELS = {
    "kl": "KL from the teacher (nats)",
    "exact_match": "exact match on the test set",
    "bits_per_byte": "validation bits per byte",
    "loss_on_lossy_text": "loss on what a lossy tokenizer keeps (nats)",
}
MIN_RATIO_FOR_LOG_AXIS = 4
MARKERS = "os^Dv"
BASELINE_MARKERS = {"unigram": "+", "bigram": "x"}


def plot_sweep(rows: Sequence[Row], grid: Sequence[str], title: str = "") -> bytes:
    """Return a PNG with one panel for each variable. Only seeds are ever merged into a point."""
    image = io.BytesIO()
    draw_sweep(rows, grid, title).savefig(image, format="png", dpi=130)
    return image.getvalue()


def draw_sweep(rows: Sequence[Row], grid: Sequence[str], title: str = "") -> Any:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    score = next(name for name in SCORE_LABELS if any(name in row for row in rows))
    varied = [name for name in grid if len({str(row[name]) for row in rows}) > 1]
    variables = [name for name in varied if name != "seed"] or varied or grid[:1]
    with rc_context({"text.parse_math": False}):
        figure = Figure((5 * len(variables), 4.2), layout="constrained")
        (panels,) = figure.subplots(1, len(variables), squeeze=False, sharey=True)
        for axes, name in zip(panels, variables, strict=True):
            _draw_panel(axes, rows, score, name, [key for key in variables if key != name])
        panels[0].set_ylabel(SCORE_LABELS[score])
        merges_seeds = "seed" in varied and variables != ["seed"]
        figure.suptitle(title + " (median and range over seeds)" * merges_seeds, fontsize=10)
    return figure


def _draw_panel(axes: Any, rows: Sequence[Row], score: str, name: str, others: list[str]) -> None:
    """Draw a line for each combination of the other variables. A failed run has no point."""
    positions = _get_positions(axes, list(dict.fromkeys(_format_label(row[name]) for row in rows)))
    lines: dict[str, dict[float, list[float]]] = defaultdict(lambda: defaultdict(list))
    for row in rows:
        if score in row:
            label = ", ".join(f"{other} = {_format_label(row[other])}" for other in others)
            lines[label][positions[_format_label(row[name])]].append(row[score])
    for index, (label, points) in enumerate(lines.items()):
        xs, seeds = zip(*sorted(points.items()), strict=True)
        ranges = [[median(ys) - min(ys) for ys in seeds], [max(ys) - median(ys) for ys in seeds]]
        marker = MARKERS[index % len(MARKERS)]
        axes.errorbar(xs, list(map(median, seeds)), ranges, marker=marker, capsize=4, label=label)
    _draw_baselines(axes, rows, score, [positions[_format_label(row[name])] for row in rows])
    axes.set_xlabel(name)
    axes.spines[["top", "right"]].set_visible(False)
    if axes.get_legend_handles_labels()[0]:
        axes.legend(frameon=False, fontsize=8)


def _draw_baselines(axes: Any, rows: Sequence[Row], score: str, xs: Sequence[float]) -> None:
    """Draw each n-gram baseline as a line, or at `xs` if it varies with the data or tokenizer."""
    for name, line_style in BASELINE_LINE_STYLES.items():
        column = f"{name}_{score}"
        points = [(x, row[column]) for x, row in zip(xs, rows, strict=True) if column in row]
        style = {"color": BASELINE_COLOR, "label": name}
        if len({round(y, 4) for _, y in points}) == 1:
            axes.axhline(points[0][1], linestyle=line_style, **style)
        elif points:
            axes.scatter(*zip(*points, strict=True), marker=BASELINE_MARKERS[name], **style)


def _get_positions(axes: Any, values: list[str]) -> dict[str, float]:
    """Put numbers at their value, on a log scale if they are far apart, and text at even steps."""
    try:
        positions = [float(value) for value in values]
    except ValueError:
        positions = [math.nan]
    if not all(map(math.isfinite, positions)):
        positions = list(range(len(values)))
    if 0 < MIN_RATIO_FOR_LOG_AXIS * min(positions) <= max(positions):
        axes.set_xscale("log")
        axes.minorticks_off()
    axes.set_xticks(positions, values, rotation=30 * (sum(map(len, values)) > 40))
    return dict(zip(values, positions, strict=True))


def _format_label(value: Any) -> str:
    return "none" if value is None else str(value)
