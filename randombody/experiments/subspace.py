"""Whether a random body computes in a low-dimensional subspace, or in a few neurons."""

from collections.abc import Iterator
from itertools import product
from statistics import median

from randombody.experiments import plots
from randombody.experiments.claims import (
    SOLVED_SCORE,
    Claim,
    Condition,
    Precondition,
    exceeds_spread,
)
from randombody.experiments.jobs import BODIES, SEEDS, Jobs, Key, Scale
from randombody.experiments.measurements import CIRCLES, PROBES, UNTRAINED_PROBES
from randombody.experiments.records import Result, Results
from randombody.experiments.tables import format_seeds
from randombody.experiments.tasks import TASKS

TITLE = "Subspace selection"
ABOUT = (
    "We measure the share of the residual stream's variance that lies in its top ten principal "
    "components, and in its top ten neurons (coordinates), over all tokens of 300 test problems. A "
    "small vocabulary concentrates variance even before training, so training must add ten "
    "percentage points to count. The random bodies have three seeds, and the charts show the first."
)


def make_jobs(scale: Scale) -> Jobs:
    for body, task in product(BODIES, TASKS):
        measurements = [PROBES, UNTRAINED_PROBES, *[CIRCLES] * (task == "modular")]
        for seed in SEEDS if body == "random" else SEEDS[:1]:
            yield (body, task, seed), scale.task_job(task, body, *measurements, seed=seed)


def get_layer_variance(run: Result, basis: str, measurement: str = PROBES) -> dict[str, float]:
    """Return the share of variance in the top ten "components" or "neurons" after each layer."""
    return {
        stage.replace("MLP", "layer"): measured[basis]
        for stage, measured in run.studies[measurement].items()
        if not stage.startswith("attention")
    }


def collect_variance(
    results: Results, basis: str, measurement: str = PROBES
) -> dict[str, list[float]]:
    """Return the random bodies' shares of variance, over the seeds."""
    shares: dict[str, list[float]] = {}
    for task, label in TASKS.items():
        for run in results.runs("random", task):
            for layer, share in get_layer_variance(run, basis, measurement).items():
                shares.setdefault(f"{label}, {layer}", []).append(share)
    return shares


def summarize_results(results: Results) -> str:
    def format_range(basis: str, measurement: str) -> str:
        shares = list(map(median, collect_variance(results, basis, measurement).values()))
        return f"{min(shares):.0%} to {max(shares):.0%}"

    return (
        "The paper proposes that training steers the body's activity into a few directions. "
        f"The ten main directions hold {format_range('components', PROBES)} of the variation in a "
        "random body's hidden states, depending on the task and the layer. Before any training "
        f"they hold {format_range('components', UNTRAINED_PROBES)}, and only what exceeds that "
        "is evidence for the proposal."
    )


def make_claims(results: Results) -> Iterator[Claim]:
    after = collect_variance(results, "components")
    before = collect_variance(results, "components", UNTRAINED_PROBES)
    runs = {label: results.runs("random", task) for task, label in TASKS.items()}
    neurons = {
        label: [max(get_layer_variance(run, "neurons").values()) for run in seeds]
        for label, seeds in runs.items()
    }
    most_in_neurons = max(neurons.values(), key=median)
    circles = [run.studies[CIRCLES] for run in results.runs("random", "modular")]
    top_frequencies = [circle["share_of_top_frequencies"] for circle in circles]
    radius_spread = [circle["radius_spread"] for circle in circles]
    is_circular = median(top_frequencies) > 0.5 and median(radius_spread) < 0.2
    worst_score = min(run.score for seeds in runs.values() for run in seeds)

    def make_rule(text: str, observed: bool) -> Condition:
        solved = Precondition("the models solve their tasks", worst_score >= SOLVED_SCORE)
        return Condition(text, observed, [solved])

    yield Claim(
        title="Ten principal components hold much of a random body's variance at every layer",
        paper="The paper concludes that the computation is low-dimensional.",
        charts=(0, 1, 2, 3),
        columns=("Task and layer", "Variance, after training", "Variance, before training"),
        rows=[(layer, after[layer], before[layer]) for layer in after],
        differences="Widths of 128 to 256, of which ten is a larger share. The tuned recipe's "
        "optimiser, SOAP, evens out directions.",
        confirmed_by=make_rule(
            "they hold at least 30% everywhere, and training adds ten points and more than the "
            "spread over three seeds",
            all(
                median(after[key]) >= max(0.3, median(before[key]) + 0.1)
                and exceeds_spread(after[key], before[key])
                for key in after
            ),
        ),
        contradicted_by=make_rule(
            "at any layer training lowers their share by more than that spread",
            any(exceeds_spread(before[key], after[key]) for key in after),
        ),
    )
    yield Claim(
        title="Ten neurons hold little of a random body's variance",
        paper="The paper concludes that the computation is not sparse.",
        charts=(0, 1, 2, 3),
        columns=("Task", "Variance, highest of any layer"),
        rows=list(neurons.items()),
        differences="Ten neurons are 4% to 8% of our bodies' width, and 1% of the paper's.",
        figure=f"On the task where they hold most, they hold {format_seeds(most_in_neurons)}.",
        confirmed_by=make_rule("they hold under 25% everywhere", median(most_in_neurons) < 0.25),
        contradicted_by=make_rule("they hold over 50% anywhere", median(most_in_neurons) > 0.5),
    )
    yield Claim(
        title="For modular addition, a random body's token embeddings lie on circles",
        paper="The paper shows such circles.",
        charts=(4,),
        columns=("Measure", "Ours"),
        rows=[
            ("Variance in the top 10 of 99 Fourier frequencies", top_frequencies),
            ("Variation in the strongest circle's radius", radius_spread),
        ],
        differences="The tuned recipe at width 192.",
        confirmed_by=make_rule(
            "the first figure is over 50% and the second under 20%", is_circular
        ),
        contradicted_by=make_rule("either is not", not is_circular),
    )


def list_chart_keys(results: Results) -> list[list[Key]]:
    variances: list[list[Key]] = [[(body, task, 0) for body in BODIES] for task in TASKS]
    return [*variances, *([(body, "modular", 0)] for body in BODIES)]


def draw_charts(results: Results, figure: plots.Figure) -> None:
    figure.set_size_inches(10, 10.5)
    panels = figure.subplots(3, 2)
    for task, axes in zip(TASKS, panels[:2].flat, strict=True):
        series = {
            f"{body}, {basis}": get_layer_variance(results[body, task, 0], basis)
            for body in BODIES
            for basis in ("components", "neurons")
        }
        before = get_layer_variance(results["random", task, 0], "components", UNTRAINED_PROBES)
        series["untrained, components"] = before
        plots.plot_lines(axes, series, "after", "variance in the top 10 (%)", TASKS[task])
    for body, axes in zip(BODIES, panels[2], strict=True):
        circle = results[body, "modular", 0].studies[CIRCLES]
        xs, ys = zip(*circle["points"], strict=True)
        axes.scatter(xs, ys, s=10, color=plots.get_colour(body))
        axes.set_aspect("equal")
        title = f"{body}: the 199 numbers at frequency {circle['frequency']}"
        plots.style_axes(axes, "cosine direction", "sine direction", title)
