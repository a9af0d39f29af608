"""Compare runs: a table of their results, and a plot of their validation curves."""

import io
from collections.abc import Mapping
from typing import Any

from lm.runs import CHECKPOINTS, Run
from randombody.baselines import (
    BASELINE_COLOR,
    BASELINE_COLUMNS,
    BASELINE_LINE_STYLES,
    compare_with_baselines,
    compute_baseline_columns,
)
from randombody.sweeps import separate_lossy_scores

METRIC_LABELS = {
    "bits_per_byte": "validation bits per byte",
    "exact_match": "exact match (held out, unless marked)",
    "loss": "validation loss (nats)",
    "loss_on_lossy_text": "loss on what a lossy tokenizer keeps (nats)",
}
TABLE_METRICS = (*METRIC_LABELS, "exact_match_train", "lost_fraction", *BASELINE_COLUMNS)
LINE_STYLES = ("-", "--", ":")  # matplotlib has ten colours, so each ten runs get another style


def summarize_runs(runs: Mapping[str, Run]) -> list[dict[str, str]]:
    """Return one table row for each run, with its shape, training budget and final metrics."""
    rows = []
    for name, run in runs.items():
        record, model = run.record, run.record.model
        data = record.data.get("task", "text")
        if data in ("text", "pairs"):
            data += f" {record.data['fingerprint'][:6]}"
        steps = f"{record.step:,}" + (f" of {record.steps:,}" * (record.step < record.steps))
        row = {
            "run": name,
            "data": data,
            "architecture": model.architecture,
            "trained": " ".join(record.model.trained_parts),
            "width": str(model.width),
            "layers": str(model.layers),
            "steps": f"{steps}, then edited" if _is_edited(run) else steps,
            "minutes": f"{record.seconds / 60:.1f}",
        }
        metrics = separate_lossy_scores(record.validation)
        metrics |= compute_baseline_columns(record.data, record.validation)
        row |= {name: f"{metrics[name]:.4f}" for name in TABLE_METRICS if name in metrics}
        rows.append(row | compare_with_baselines([metrics]))
    return rows


def plot_curves(runs: Mapping[str, Run], file_format: str) -> bytes:
    """Return an image of each validation metric against the amount of training data.

    The x axis is logarithmic, so that short runs are visible beside long ones.
    """
    from matplotlib.figure import Figure

    curves = {
        metric: {name: _get_curve(run, metric) for name, run in runs.items()}
        for metric in METRIC_LABELS
    }
    metrics = [metric for metric in curves if any(curves[metric].values())] or ["loss"]
    kinds = sorted({run.record.kind for run in runs.values()})
    unit = " or ".join("tokens" if kind == "stories" else "problems" for kind in kinds)

    figure = Figure((5 * len(metrics), 4.2), layout="constrained")
    (panels,) = figure.subplots(1, len(metrics), squeeze=False)
    legend = {}
    for axes, metric in zip(panels, metrics, strict=True):
        for index, (name, points) in enumerate(curves[metric].items()):
            if points:
                style = f"C{index % 10}.{LINE_STYLES[index // 10 % len(LINE_STYLES)]}"
                (line,) = axes.plot(*zip(*points, strict=True), style)
                legend[name.replace("$", r"\$")] = line  # "$" would start mathtext
                if metric == "exact_match" and (fit := _get_curve(runs[name], f"{metric}_train")):
                    (line,) = axes.plot(*zip(*fit, strict=True), style, alpha=0.35)
                    legend[name.replace("$", r"\$") + ", on training problems"] = line
        legend |= _draw_baselines(axes, runs, metric)
        axes.set(xlabel=f"{unit} trained on", ylabel=METRIC_LABELS[metric], xscale="log")
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(legend.values(), legend, loc="outside lower center", ncols=2, frameon=False)
    image = io.BytesIO()
    figure.savefig(image, format=file_format, dpi=130)
    return image.getvalue()


def _draw_baselines(axes: Any, runs: Mapping[str, Run], metric: str) -> dict[str, Any]:
    """Draw the n-gram baselines of `metric` as horizontal lines, and return them by label.

    If the runs' baselines differ, each has the colour and name of the first run that has it.
    """
    lines = {}
    for name, line_style in BASELINE_LINE_STYLES.items():
        first_runs: dict[float, tuple[int, str]] = {}
        for index, (run_name, run) in enumerate(runs.items()):
            metrics = run.record.validation or _get_latest_metrics(run)
            if value := compute_baseline_columns(run.record.data, metrics).get(f"{name}_{metric}"):
                first_runs.setdefault(round(value, 4), (index, run_name.replace("$", r"\$")))
        for value, (index, run_name) in first_runs.items():
            is_shared = len(first_runs) == 1
            color = BASELINE_COLOR if is_shared else f"C{index % 10}"
            label = name if is_shared else f"{name} of {run_name}"
            lines[label] = axes.axhline(value, color=color, linestyle=line_style, linewidth=1)
    return lines


def _get_latest_metrics(run: Run) -> dict[str, float]:
    """Return the metrics of the last validation that describes the run's weights, if any."""
    validations = [] if _is_edited(run) else map(_get_metrics, reversed(run.metrics()))
    return next(filter(None, validations), {})


def _get_curve(run: Run, metric: str) -> list[tuple[float, float]]:
    """Return (tokens or problems trained on, metric) for each validation of the run."""
    if _is_edited(run):  # its history is that of the weights before the edit
        return []
    record = run.record
    rows = {row["step"]: _get_metrics(row) for row in run.metrics()}
    # An early validation may have missed the documents that the tokenizer loses.
    lossy = {"lost_fraction": 1.0} if any("lost_fraction" in row for row in rows.values()) else {}
    rows = {step: separate_lossy_scores(lossy | row) for step, row in rows.items()}
    per_step = record.batch_size * (record.model.context if record.kind == "stories" else 1)
    return [(step * per_step, row[metric]) for step, row in rows.items() if metric in row]


def _get_metrics(row: Mapping[str, float]) -> dict[str, float]:
    prefix = "validation_"
    return {key.removeprefix(prefix): value for key, value in row.items() if key.startswith(prefix)}


def _is_edited(run: Run) -> bool:
    """Return whether the weights were saved after an edit, and have not been trained since."""
    has_trained = run.record.finished or (run.directory / CHECKPOINTS).exists()
    return run.record.model.edited and not has_trained
