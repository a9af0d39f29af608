"""Length generalisation: models that train on sums of up to 10 digits, tested on up to 1,000."""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

from randombody.catalog import RESULTS_DIR
from randombody.experiments import plots, records
from randombody.experiments.claims import (
    SOLVED_SCORE,
    Claim,
)
from randombody.experiments.jobs import SEEDS, Jobs, Key, Scale
from randombody.experiments.measurements import QUICK_SCORE_BY_LENGTH, SCORE_BY_LENGTH
from randombody.experiments.records import Result, Results
from randombody.experiments.tables import Row
from randombody.wording import percent

TITLE = "Addition of any length"
ABOUT = (
    "Every model trains on sums of up to 10 digits, and then generates whole answers to longer "
    "ones from its own output. Much of the solution is supplied, not learned. The task aligns the "
    "digits: it gives those of one column the same position id (position coupling; Cho et al., "
    "2024, arXiv 2405.20671). The ALiBi slopes over those ids are designed, so that attention "
    "stays within a few columns. What is left to learn is to add a column's digits and to pass on "
    "the carry. The test sums include operands of unequal length, runs of zeros, and carries that "
    "run the whole length."
)
TRAIN_DIGITS = 10
TARGET_DIGITS = (200, 1000)
TABLE_DIGITS = (TRAIN_DIGITS, 20, 50, *TARGET_DIGITS)
CONTROLS: dict[str, dict[str, Any]] = {
    "learned positions": {"coupled": False, "positions": "learned"},
    "ALiBi, no coupling": {"coupled": False},
    "coupled, learned positions": {"positions": "learned"},
    "Q and K at zero": {"scales": ("query_key=0",)},
}
MODELS = ("random", "trained", *CONTROLS)


class Curve(NamedTuple):
    """A model's exact match at each length in digits, and the number of sums behind it."""

    lengths: list[int]
    exact_match: list[float]
    counts: list[int]


def make_jobs(scale: Scale) -> Jobs:
    """Return the same jobs at either scale, since no paper has settings for them."""
    job = partial(Scale().task_job, "long-addition")
    for seed in SEEDS:
        yield ("random", seed), job("random", SCORE_BY_LENGTH, seed=seed)
    yield ("trained", 0), job("trained", QUICK_SCORE_BY_LENGTH)
    for name, settings in CONTROLS.items():
        yield (name, 0), job("random", QUICK_SCORE_BY_LENGTH, **settings)


def get_counts_by_digits(run: Result) -> dict[str, dict[str, int]]:
    return dict(run.studies.get(SCORE_BY_LENGTH) or run.studies[QUICK_SCORE_BY_LENGTH])


def make_curve(*runs: Result) -> Curve:
    """Pool the runs' test sums at each length."""
    seeds = [get_counts_by_digits(run) for run in runs]
    curve = Curve([], [], [])
    for digits in seeds[0]:
        count = sum(seed[digits]["examples"] for seed in seeds)
        curve.lengths.append(int(digits))
        curve.exact_match.append(sum(seed[digits]["right"] for seed in seeds) / count)
        curve.counts.append(count)
    return curve


def load_length_curves() -> dict[str, Curve]:
    """Return the curve of each of `MODELS` from the shipped records, with seeds pooled."""
    results = records.read_results(RESULTS_DIR, make_jobs(Scale()))
    return {model: make_curve(*results.runs(model)) for model in MODELS}


def meets_target(run: Result) -> bool:
    curve = make_curve(run)
    scores = dict(zip(curve.lengths, curve.exact_match, strict=True))
    return all(scores[digits] >= SOLVED_SCORE for digits in TARGET_DIGITS)


def summarize_results(results: Results) -> str:
    random, trained = (make_curve(*results.runs(body)) for body in ("random", "trained"))
    num_seeds = sum(map(meets_target, results.runs("random")))
    controls = {name: make_curve(results[name, 0]) for name in CONTROLS}
    best_control = max(controls, key=lambda name: controls[name].exact_match[-1])
    control = controls[best_control]
    return (
        f"Trained on up to {TRAIN_DIGITS} digits, with the digits aligned by the task and designed "
        f"ALiBi slopes, a random body gets {percent(random.exact_match[-1])} of "
        f"{random.counts[-1]} sums of {random.lengths[-1]:,} digits right, over three seeds. "
        f"The target of 99% at both 200 and 1,000 digits is met on {num_seeds} of them. At 1,000, "
        f"the fully trained twin gets {percent(trained.exact_match[-1])} of {trained.counts[-1]} "
        f"sums, and the best of four controls ({best_control}) "
        f"{percent(control.exact_match[-1])} of {control.counts[-1]}."
    )


def make_claims(results: Results) -> Iterator[Claim]:
    def make_row(label: str, run: Result, outcome: str = "") -> Row:
        counts = (get_counts_by_digits(run)[str(digits)] for digits in TABLE_DIGITS)
        return (label, *map("{right} of {examples}".format_map, counts), outcome)

    rows = [
        make_row(f"Random body, seed {seed}", run, "yes" if meets_target(run) else "no")
        for seed, run in results.group("random").items()
    ]
    rows.append(make_row("Fully trained", results["trained", 0]))
    rows += [make_row(f"Control: {name}", results[name, 0]) for name in CONTROLS]
    yield Claim(
        title="Can a random body that trains on ten digits add a thousand?",
        columns=("Model", *(f"{digits:,} digits" for digits in TABLE_DIGITS), "Meets the target"),
        rows=rows,
        differences="The target, fixed before the runs, is at least 99% at both 200 and 1,000 "
        "digits, on each of three seeds. Each seed has its own test sums. The twin and the "
        "controls have one seed, and only 20 sums from 200 digits on, which is too few to "
        "establish 99%. Any length stops at ten sums if most of those are wrong. The twin "
        "trains for fewer steps. The controls are random bodies with the same budget, and "
        "were not retuned: all keep the small initial queries and keys, and ALiBi without "
        "coupling keeps the steep slopes. Learned positions replace ALiBi with a position "
        "embedding, whose rows for longer sums are never trained. A control that already fails "
        "at 10 digits has not learned the task, and so says little about length. With Q and K "
        "at zero, the slopes alone decide the attention. Sums of one or two digits are too few "
        "to hold out, so training includes them.",
    )


def list_chart_keys(results: Results) -> list[list[Key]]:
    return [[(model,) for model in models] for models in (MODELS[:2], MODELS[2:])]


def draw_charts(results: Results, figure: plots.Figure) -> None:
    figure.set_size_inches(10, 4.5)
    panels = {"The random body and its twin": MODELS[:2], "Controls": MODELS[2:]}
    for axes, (title, models) in zip(figure.subplots(1, 2), panels.items(), strict=True):
        series = {}
        for model in models:
            curve = make_curve(*results.runs(model))
            series[model] = dict(zip(curve.lengths, curve.exact_match, strict=True))
        xlabel = f"digits (trained on up to {TRAIN_DIGITS})"
        plots.plot_lines(axes, series, xlabel, plots.EXACT_MATCH, title)
