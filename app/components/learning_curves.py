"""Two story models' validation curves, with the unigram and bigram baselines."""

from app.components.chart import Axis, Line, LogAxis, assign_colours
from app.registry import ModelEntry
from app.render import render, render_error

LOG_AXIS_RATIO = 4  # once one run is this many times longer, a linear axis compresses the other


def render_learning_curves(entries: list[ModelEntry], same_data: bool) -> str:
    """Render one chart, or one for each model if their validation texts differ."""
    curves = [
        (entry, Line(entry.name, colour, points, detach_last=entry.run.record.finished))
        for entry, colour in zip(entries, assign_colours(entries), strict=True)
        # An edited model's history is that of its weights before the edit.
        if not entry.run.record.model.edited and (points := entry.model.learning_curve())
    ]
    if not curves:
        return render_error("There is no validation score in bits per byte to plot.")
    if same_data:
        return _render_chart(curves[0][0], [line for _, line in curves], same_data)
    return "".join(_render_chart(entry, [line], same_data) for entry, line in curves)


def _render_chart(baseline_entry: ModelEntry, lines: list[Line], same_data: bool) -> str:
    baselines = baseline_entry.model.reference_bits_per_byte()
    tokens = [x for line in lines for x, _ in line.points]
    bits = [y for line in lines for _, y in line.points] + list(baselines.values())
    log_scale = max(tokens) >= LOG_AXIS_RATIO * min(line.points[-1][0] for line in lines)
    return render(
        "learning_curves",
        lines=lines,
        baselines=baselines,
        same_data=same_data,
        log_scale=log_scale,
        x_axis=LogAxis(min(tokens), max(tokens)) if log_scale else Axis(0, max(tokens)),
        y_axis=Axis(min(bits), max(bits)),
    )
