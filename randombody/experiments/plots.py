"""Line and bar charts in which each kind of model has one colour."""

import io
import re
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from statistics import median
from typing import Any

from randombody.wording import percent

# Matplotlib is imported only when drawing, so that the app starts without it.
Axes = Any
Figure = Any
Series = Mapping[str, Mapping[Any, float]]  # each legend label's y values, by x value

COLOURS = {
    "random": "#0e7490",
    "trained": "#c2410c",
    "LSTM": "#6d28d9",
    "linearized": "#64748b",
    "sparse": "#4d7c0f",
}
DEFAULT_COLOUR, GRID_COLOUR = "#334155", "#e2e8f0"
# The app's style sheet defines these variables for light and dark mode.
CSS_VARIABLES = {
    COLOURS["random"]: "random",
    COLOURS["trained"]: "trained",
    COLOURS["LSTM"]: "second",
    COLOURS["sparse"]: "sparse",
    DEFAULT_COLOUR: "body-text-color",
    GRID_COLOUR: "border-color-primary",
    "#000000": "body-text-color",
    "#ffffff": "block-background-fill",
}
PHONE_CHART_INCHES = 3.9, 3.7
MAX_TICK_CHARACTERS = 12
MAX_WRAPPED_TICKS = 7  # on a phone, more labels of two lines would overlap
LINE_STYLES = ("o-", "s--", "^:", "D-.", "v-")
EXACT_MATCH = "exact match (%)"


def get_colour(label: str) -> str:
    """Return the colour of the kind of model that a legend label starts with."""
    kind = label.replace(",", " ").split()[0]
    return COLOURS.get("random" if kind == "Tuned" else kind, DEFAULT_COLOUR)


def make_colour_map(label: str) -> Any:
    """Return a map from transparent to the label's colour, which suits light and dark pages."""
    from matplotlib.colors import LinearSegmentedColormap

    colour = get_colour(label)
    return LinearSegmentedColormap.from_list(label, [(colour, 0), (colour, 1)])


def plot_lines(axes: Axes, series: Series, xlabel: str, ylabel: str, title: str = "") -> None:
    """Plot lines over evenly spaced x values. Lines that share a colour differ in style."""
    ticks = _collect_ticks(series)
    if not any(isinstance(tick, str) for tick in ticks):
        ticks.sort()
    for index, (label, points) in enumerate(series.items()):
        xs = [x for x, tick in enumerate(ticks) if tick in points]
        ys = _scale_to_axis((points[ticks[x]] for x in xs), ylabel)
        style = LINE_STYLES[_get_index_within_colour(series, label)]
        size = max(3, 8 - 2 * index)  # so that markers which coincide all show
        axes.plot(xs, ys, style, color=get_colour(label), label=label, markersize=size)
    axes.set_xticks(range(len(ticks)), map(str, ticks))
    style_axes(axes, xlabel, ylabel, title)


def plot_seed_ranges(
    axes: Axes,
    series: Mapping[str, Mapping[str, Sequence[float]]],
    xlabel: str,
    ylabel: str,
    title: str = "",
) -> None:
    """Plot the median of each point's seeds as in `plot_lines`, and their range as an error bar."""
    medians = {
        label: {tick: median(values) for tick, values in points.items()}
        for label, points in series.items()
    }
    ticks = _collect_ticks(medians)
    for label, points in series.items():
        lows, highs = (_scale_to_axis(map(bound, points.values()), ylabel) for bound in (min, max))
        axes.vlines([ticks.index(tick) for tick in points], lows, highs, color=get_colour(label))
    plot_lines(axes, medians, xlabel, ylabel, title)


def make_panels(figure: Figure, count: int) -> list[Axes]:
    """Return `count` axes in three columns, and size the figure for them."""
    row_count = (count + 2) // 3
    figure.set_size_inches(12, 3.8 * row_count)
    return [figure.add_subplot(row_count, 3, index + 1) for index in range(count)]


def plot_bars(axes: Axes, series: Series, xlabel: str, ylabel: str, title: str = "") -> None:
    """Plot grouped bars with their values. Series that share a colour differ in hatching."""
    ticks = _collect_ticks(series)
    groups = {tick: [label for label in series if tick in series[label]] for tick in ticks}
    width = 0.8 / max(map(len, groups.values()))
    for label, points in series.items():
        xs = []
        for tick in points:
            offset = groups[tick].index(label) - (len(groups[tick]) - 1) / 2
            xs.append(ticks.index(tick) + width * offset)
        heights = _scale_to_axis(points.values(), ylabel)
        hatch = "///" * _get_index_within_colour(series, label)
        bars = axes.bar(
            xs, heights, width, color=get_colour(label), label=label, edgecolor="white", hatch=hatch
        )
        texts = [percent(y)[:-1] if "%" in ylabel else f"{y:.2f}" for y in points.values()]
        axes.bar_label(bars, texts, fontsize=8)
    tick_labels = [textwrap.fill(str(tick), MAX_TICK_CHARACTERS) for tick in ticks]
    axes.set_xticks(range(len(ticks)), tick_labels)
    axes.margins(y=0.1)
    style_axes(axes, xlabel, ylabel, title)


def style_axes(axes: Axes, xlabel: str, ylabel: str, title: str = "") -> None:
    """Add labels and a grid, and put the legend under the chart, where it hides nothing."""
    axes.set(xlabel=xlabel, ylabel=ylabel, title=title, axisbelow=True)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="y", color=GRID_COLOUR)
    if "%" in ylabel:
        axes.set(ylim=(-3, 110), yticks=range(0, 101, 25))
    _, labels = axes.get_legend_handles_labels()
    if len(labels) > 1:
        num_columns = 5 if sum(map(len, labels)) < 36 else 2
        line_breaks = max(tick.get_text().count("\n") for tick in axes.get_xticklabels())
        _add_legend(axes, 0.5, borderaxespad=3.5 + 1.2 * line_breaks, ncols=num_columns)


def list_charts(figure: Figure) -> list[Axes]:
    return [axes for axes in figure.axes if axes.get_label() != "<colorbar>"]


def keep_one_chart(figure: Figure, index: int) -> Figure:
    """Keep only chart `index`, at PHONE_CHART_INCHES, and rotate labels that would overlap."""
    axes = list_charts(figure)[index]
    for other in list_charts(figure):
        if other is not axes:
            for image in other.images:
                image.colorbar.remove()
            other.remove()
    figure.set_size_inches(PHONE_CHART_INCHES)
    axes.set_subplotspec(figure.add_gridspec(1)[0])
    axes.title.set(fontsize=10, wrap=True)
    if len(axes.texts) > 8:
        axes.set_ylim(top=1.08 * axes.get_ylim()[1])
        for bar_label in axes.texts:
            bar_label.set_rotation(90)
    labels = [tick.get_text() for tick in axes.get_xticklabels()]
    if len(labels) > MAX_WRAPPED_TICKS and "\n" in "".join(labels):
        axes.set_xticks(axes.get_xticks(), [label.replace("\n", " ") for label in labels])
    tick_lines = [tick.get_text().split("\n") for tick in axes.get_xticklabels()]
    longest = max(len(line) for lines in tick_lines for line in lines)
    padding = 3.5 + 1.5 * max(map(len, tick_lines))
    if len(tick_lines) * longest > 38:
        axes.tick_params("x", rotation=90, labelsize=8)
        padding = 4 + 0.6 * longest
    if axes.get_legend():
        _add_legend(axes, 0.45, borderaxespad=padding, ncols=2, fontsize=8)
    return figure


def render_themed_svg(figure: Figure, id_salt: str) -> str:
    """Return an <svg> element in the app's colours. `id_salt` makes its ids unique on the page."""
    from matplotlib import rc_context

    file = io.StringIO()
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": id_salt}):
        no_metadata = dict.fromkeys(("Creator", "Date", "Format", "Type"))
        figure.savefig(file, format="svg", metadata=no_metadata)
    svg = file.getvalue()
    svg = svg[svg.index("<svg") :]
    # Drop the style sheet and the group ids, which would clash with the page, and the indentation.
    svg = re.sub(r"<style.*?</style>|(?<=<g) id=\"\w+\"|(?<=\n) +", "", svg)
    for colour, variable in CSS_VARIABLES.items():
        svg = svg.replace(colour, f"var(--{variable}, {colour})")
    return svg


def _add_legend(axes: Axes, x: float, **style: Any) -> None:
    axes.legend(loc="upper center", bbox_to_anchor=(x, 0), frameon=False, **style)


def _collect_ticks(series: Series) -> list[Any]:
    return list(dict.fromkeys(tick for points in series.values() for tick in points))


def _get_index_within_colour(series: Series, label: str) -> int:
    return [other for other in series if get_colour(other) == get_colour(label)].index(label)


def _scale_to_axis(values: Iterable[float], ylabel: str) -> list[float]:
    return [100 * value if "%" in ylabel else value for value in values]
