"""Ramesh et al.: when a model composes functions in combinations that it has never seen."""

from itertools import product
from statistics import median
from typing import Any

from randombody.catalog import RESULTS_DIR
from randombody.experiments import plots
from randombody.experiments.composition_claims import (
    BEST_ON_25,
    DIFFERENCES,  # noqa: F401 (part of the experiment's interface, like make_claims)
    DIRECT,
    FORMATS,
    LAPTOP_SHAPES,
    MIXED_PAIR,
    MODELS_ON_25,
    PAPER_SHAPES,
    STEP_BY_STEP,
    TWO_BIJECTIONS,
    group_by_count,
    group_by_size,
    make_claims,  # noqa: F401
)
from randombody.experiments.jobs import BODIES, SEEDS, Job, Jobs, Key, Scale
from randombody.experiments.measurements import (
    SCORE_BY_DISPLACEMENT,
    SCORE_BY_NUM_FUNCTIONS,
)
from randombody.experiments.records import TRAIN_SCORE, Result, Results, median_run, read_results
from randombody.experiments.tables import format_scores

TITLE = "Composition"
ABOUT = (
    "A model applies five functions in turn to six digits. Each of the five slots holds the "
    "identity or one of four functions of its own, which gives 3,125 in-order compositions; a "
    "function in another's slot is out of order. A bijection replaces each digit, and a "
    "permutation reorders them. A step-by-step model generates the string after each function, and "
    "a direct model only the last. We test on compositions that training never shows. Where a "
    "verdict compares two scores, each has three seeds, which share their functions and training "
    "compositions."
)
MODELS = ("trained", "random", "LSTM")
# Each pair of functions, with its task's slots and its number of training compositions.
PAIRS = {TWO_BIJECTIONS: ("bb", 500), MIXED_PAIR: ("pb", 250)}
SETTINGS_TO_FIT_2000: dict[str, Any] = {"width": 128, "batch_size": 128, "steps": 10_000}


def make_jobs(scale: Scale) -> Jobs:
    def make_stepwise(model: str, *measurements: str, **settings: Any) -> Job:
        return scale.task_job(FORMATS[STEP_BY_STEP], model, *measurements, **settings)

    def make_direct(model: str, **settings: Any) -> Job:
        return scale.task_job(FORMATS[DIRECT], model, TRAIN_SCORE, **settings)

    for model in MODELS:
        for seed in SEEDS[:1] if model == "LSTM" else SEEDS:
            yield (STEP_BY_STEP, model, seed), make_stepwise(model, TRAIN_SCORE, seed=seed)
            yield (DIRECT, model, seed), make_direct(model, seed=seed)
    for body in BODIES:
        for count in (10, 25, 50, 100):
            yield ("seen", body, count), make_stepwise(body, seen=count)
        yield ("single functions", body), make_stepwise(body, TRAIN_SCORE, train_on="base")
        for name, (slots, count) in PAIRS.items():
            yield ("pair", body, name), make_direct(body, slots=slots, functions=24, seen=count)
    for count in (100, 500):
        yield ("direct seen", count, 0), make_direct("trained", seen=count)
    for seed in SEEDS:
        larger = scale.pick(SETTINGS_TO_FIT_2000, {})
        yield (
            ("direct seen", 2000, seed),
            make_direct("trained", seen=2000, seed=seed, **larger),
        )
    for count, seed in product((0, 100, 1000), SEEDS):
        job = make_stepwise("trained", SCORE_BY_DISPLACEMENT, seen_out_of_order=count, seed=seed)
        yield ("out of order", count, seed), job
    for dimension, sizes in scale.pick(LAPTOP_SHAPES, PAPER_SHAPES).items():
        for size in sizes:
            for seed in SEEDS if (dimension, size) == ("width", sizes[0]) else SEEDS[:1]:
                job = make_stepwise("trained", TRAIN_SCORE, seed=seed, **{dimension: size})
                yield (dimension, size, seed), job
    for (name, settings), seed in product(MODELS_ON_25.items(), SEEDS):
        job = make_stepwise("trained", SCORE_BY_NUM_FUNCTIONS, seen=25, seed=seed, **settings)
        yield ("functions", name, seed), job


def load_pair_results() -> dict[str, Result]:
    """Return the shipped results for a pair of functions that generalises and one that fails."""
    pairs = ((key, job) for key, job in make_jobs(Scale()) if key[:2] == ("pair", "trained"))
    return read_results(RESULTS_DIR, pairs).group("pair", "trained")


def summarize_results(results: Results) -> str:
    def format_score(*prefix: Any) -> str:
        return format_scores(results.runs(*prefix))

    return (
        "The task is to apply five functions in turn to a string. Trained on 100 of the 3,125 "
        f"combinations, a fully trained transformer scores {format_score(STEP_BY_STEP, 'trained')} "
        "on the other 3,025 if it generates each intermediate string, and "
        f"{format_score(DIRECT, 'trained')} if it must answer directly. A random body scores "
        f"{format_score(STEP_BY_STEP, 'random')} and {format_score(DIRECT, 'random')}, and an LSTM "
        f"{format_score(STEP_BY_STEP, 'LSTM')} and {format_score(DIRECT, 'LSTM')}. Trained on "
        f"2,000, the transformer answers {format_score('direct seen', 2000)} of the other 1,125 "
        "directly."
    )


def list_chart_keys(results: Results) -> list[list[Key]]:
    return [
        [(name,) for name in (*FORMATS, "single functions")],
        [("seen",), ("direct seen",)],
        [("functions", BEST_ON_25)],
        [("out of order", count, 0) for count in group_by_size(results, "out of order")],
        [("pair",)],
        *([(dimension,)] for dimension in LAPTOP_SHAPES),
    ]


def draw_charts(results: Results, figure: plots.Figure) -> None:
    figure.set_size_inches(10, 15)
    panels, ylabel = iter(figure.subplots(4, 2).flat), plots.EXACT_MATCH
    medians = {
        model: {name: results.median_run(name, model).score for name in FORMATS} for model in MODELS
    }
    for body in BODIES:
        medians[body]["single functions"] = results["single functions", body].score
    plots.plot_bars(next(panels), medians, "training", ylabel, "By format and training set")

    by_count = {f"{body}, step by step": results.scores("seen", body) for body in BODIES}
    by_count["trained, direct"] = {
        count: results.median_run("direct seen", count).score for count in (100, 500, 2000)
    }
    title = "By size of the training set"
    plots.plot_lines(next(panels), by_count, "training compositions", ylabel, title)

    series = {"trained": {count: median(seeds) for count, seeds in group_by_count(results).items()}}
    plots.plot_bars(next(panels), series, "functions", ylabel, "Trained on 25 compositions")

    displaced = {
        f"{count:,} seen out of order": dict(enumerate(seeds[0].studies[SCORE_BY_DISPLACEMENT]))
        for count, seeds in group_by_size(results, "out of order").items()
    }
    title = "By out-of-order training compositions"
    plots.plot_lines(next(panels), displaced, "functions out of order", ylabel, title)

    pairs = {}
    for body in BODIES:
        steps = results["pair", body, MIXED_PAIR].settings["steps"]
        pairs[f"{body}, {steps:,} steps"] = results.scores("pair", body)
    plots.plot_bars(next(panels), pairs, "functions", ylabel, "Two functions, direct: short runs")

    for dimension in LAPTOP_SHAPES:
        by_size = group_by_size(results, dimension)
        series = {"trained": {size: median_run(seeds).score for size, seeds in by_size.items()}}
        plots.plot_lines(next(panels), series, dimension, ylabel, f"Fully trained, by {dimension}")
