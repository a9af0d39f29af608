"""How much a model can store."""

import math
from collections.abc import Iterator
from itertools import product
from statistics import median
from typing import Any

from randombody.experiments import plots
from randombody.experiments.claims import Claim, Condition, Precondition, require_gap
from randombody.experiments.jobs import BODIES, SEEDS, Jobs, Scale
from randombody.experiments.records import Result, Results
from randombody.experiments.tables import format_seeds
from randombody.wording import percent

TITLE = "Memorization"
ABOUT = (
    "Each model is trained on a table of random labels that is too large for it, and tested on the "
    "whole table. As in the paper, the bits stored are the entries recalled times the bits in a "
    "label, so they include lucky guesses. Three seeds."
)
DIFFERENCES = "A table of 128 × 128, not 512 × 512. Width 32, not 128, for 250 epochs, not 21,000."


def make_jobs(scale: Scale) -> Jobs:
    for body, seed in product(BODIES, SEEDS):
        side = scale.pick(128, 512)
        yield (body, seed), scale.task_job("memorization", body, side=side, seed=seed)


def get_bits_per_weight(run: Result) -> float:
    side = run.data["sizes"]["side"]
    return run.score * side**2 * math.log2(side) / run.trained_parameters


def summarize_results(results: Results) -> str:
    random, trained = (results.median_run(body) for body in BODIES)
    return (
        f"For each weight that it trains, a random body memorizes "
        f"{get_bits_per_weight(random) / max(get_bits_per_weight(trained), 1e-9):.0%} as much as a "
        f"fully trained model: {get_bits_per_weight(random):.2f} bits against "
        f"{get_bits_per_weight(trained):.2f}. Of {random.num_test_problems:,} random labels, it "
        f"recalls {percent(random.score)}, and the fully trained model {percent(trained.score)}."
    )


def make_claims(results: Results) -> Iterator[Claim]:
    random, trained = (results.median_run(body) for body in BODIES)
    scores = [list(results.scores(body).values()) for body in BODIES]
    bits = [[get_bits_per_weight(run) for run in results.runs(body)] for body in BODIES]
    both_learn = min(random.score, trained.score) >= 5 / random.data["sizes"]["side"]

    def make_rule(verb: str, seeds: list[list[float]], threshold: float, in_words: str) -> Any:
        ratio = median(seeds[0]) / max(median(seeds[1]), 1e-9)
        fit = Precondition("both recall five times as much as guessing would", both_learn)
        preconditions = [fit, require_gap(*seeds)]
        lags = f"the random body {verb} under {in_words} as much as the fully trained model"
        return {
            "confirmed_by": Condition(lags, ratio < threshold, preconditions),
            "contradicted_by": Condition(f"it {verb} as much or more", ratio >= 1, preconditions),
        }

    yield Claim(
        title="A random body memorizes far less than a fully trained model",
        paper="The paper reports 4.53% against 80.54%.",
        charts=(0,),
        columns=("Model", "Entries recalled"),
        rows=[("Random body", results.runs("random")), ("Fully trained", results.runs("trained"))],
        **make_rule("recalls", scores, 1 / 2, "half"),
    )
    yield Claim(
        title="A random body stores fewer bits in each trained parameter",
        paper="The paper reports 0.41 bits against a fully trained model's 2.88.",
        charts=(1,),
        columns=("Model", "Bits per parameter", "Trained parameters"),
        rows=[
            ("Random body", format_seeds(bits[0], "{:.2f}".format), random.trained_parameters),
            ("Fully trained", format_seeds(bits[1], "{:.2f}".format), trained.trained_parameters),
        ],
        **make_rule("stores", bits, 2 / 3, "two thirds"),
    )


def draw_charts(results: Results, figure: plots.Figure) -> None:
    figure.set_size_inches(10, 4)
    left, right = figure.subplots(1, 2)
    runs = {body: results.median_run(body) for body in BODIES}
    recalled = {body: {"": run.score} for body, run in runs.items()}
    plots.plot_bars(left, recalled, "body", "share of the table recalled (%)")
    bits = {body: {"": get_bits_per_weight(run)} for body, run in runs.items()}
    plots.plot_bars(right, bits, "body", "bits per trained parameter")
