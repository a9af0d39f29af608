"""The claims of Ramesh et al., judged on the runs that composition.py asks for."""

from collections.abc import Iterator
from itertools import chain
from statistics import median
from typing import Any

from randombody.experiments.claims import (
    Claim,
    Condition,
    Precondition,
    check_max,
    check_min,
    exceeds_spread,
    require_control,
    require_fit,
    require_gap,
)
from randombody.experiments.measurements import (
    NUM_PROBLEMS,
    SCORE_BY_DISPLACEMENT,
    SCORE_BY_NUM_FUNCTIONS,
)
from randombody.experiments.records import Result, Results, median_run
from randombody.experiments.tables import Row, format_scores, format_seeds

STEP_BY_STEP, DIRECT = "step by step", "direct"
FORMATS = {STEP_BY_STEP: "composition", DIRECT: "composition-direct"}
TWO_BIJECTIONS, MIXED_PAIR = "two bijections", "permutation, bijection"
DIFFERENCES = "The tuned recipe, with 2 layers of width 64, not 12 of 120."
COMPOSES_SCORE, PARTIAL_SCORE, CHANCE_SCORE = 0.95, 0.5, 0.1
MIN_GAIN, MIN_SHORTFALL = 0.1, 0.05
SCORE_COLUMNS = ("On training compositions", "On new compositions")
NEW_SCORE = "the score on new compositions"
Shapes = dict[str, tuple[int, ...]]
LAPTOP_SHAPES: Shapes = {"layers": (1, 2, 4, 8), "width": (16, 32, 64, 128), "heads": (1, 2, 4, 8)}
PAPER_SHAPES: Shapes = {"layers": (1, 4, 12, 28), "width": (24, 60, 120, 240), "heads": (1, 4, 12)}
BEST_ON_25 = "1 layer, weight decay 0.3"  # of eight settings, on other functions and another seed
MODELS_ON_25: dict[str, dict[str, Any]] = {
    BEST_ON_25: {"layers": 1, "weight_decay": 0.3},
    "2 layers, weight decay 0.3": {"weight_decay": 0.3},
    "2 layers, weight decay 0.1": {"weight_decay": 0.1},
}


def make_claims(results: Results) -> Iterator[Claim]:
    yield from make_stepwise_claims(results)
    yield from make_direct_claims(results)
    yield from make_out_of_order_claims(results)
    yield make_lstm_claim(results)
    yield make_shape_claim(results)
    yield make_random_body_question(results)


def make_row(label: str, *seeds: Result) -> Row:
    """Return a row with the median seed's training score, and all the seeds' test scores."""
    return label, median_run(seeds).train_score, list(seeds)


def require_composing(name: str, failed_run: Result, control_run: Result) -> list[Precondition]:
    succeeds = control_run.score >= COMPOSES_SCORE
    return require_control(f"{name} scores at least 95%", failed_run, control_run, succeeds)


def expect_success(run: Result) -> dict[str, Any]:
    """Return the conditions of a claim that a model composes. Its training set is its control."""
    return {
        "confirmed_by": check_min(NEW_SCORE, run.score, COMPOSES_SCORE),
        "contradicted_by": check_max("it", run.score, PARTIAL_SCORE, [require_fit(run)]),
    }


def expect_chance(run: Result, control_run: Result, control_name: str) -> dict[str, Any]:
    """Return the conditions of a claim that a model does not compose."""
    preconditions = require_composing(control_name, run, control_run)
    return {
        "confirmed_by": check_max(NEW_SCORE, run.score, CHANCE_SCORE, preconditions),
        "contradicted_by": check_min("it", run.score, PARTIAL_SCORE),
    }


def group_by_count(results: Results, model: str = BEST_ON_25) -> dict[int, list[float]]:
    scores = [run.studies[SCORE_BY_NUM_FUNCTIONS] for run in results.runs("functions", model)]
    return {int(count): [seed[count] for seed in scores] for count in scores[0]}


def group_by_size(results: Results, name: str) -> dict[int, list[Result]]:
    """Return the seeds of the runs whose key is `(name, size, seed)`."""
    return {key[1]: results.runs(*key[:2]) for key in results if key[0] == name}


def make_stepwise_claims(results: Results) -> Iterator[Claim]:
    default = results.median_run(STEP_BY_STEP, "trained")
    by_count = {count: [run] for count, run in results.group("seen", "trained").items()}
    by_count[100] = results.runs(STEP_BY_STEP, "trained")
    single, by_functions = results["single functions", "trained"], group_by_count(results)
    on_few, on_many = by_functions[min(by_functions)], by_functions[max(by_functions)]
    learns = Precondition("five functions score over 30%", median(on_many) > 0.3)
    shifted = [score + MIN_SHORTFALL for score in on_few]
    is_clear = Precondition(
        "a gap of five points lies outside that spread", require_gap(shifted, on_many).holds
    )
    yield Claim(
        title="A step-by-step model trained on 100 compositions generalises to all 3,125",
        paper="The paper reports nearly all, from 30 to 100 training compositions.",
        charts=(1,),
        columns=("Training compositions", "On new compositions"),
        rows=list(by_count.items()),
        **expect_success(default),
    )
    yield Claim(
        title="Training on single functions does not teach a model to compose them",
        paper="The paper reports that such a model does not compose.",
        charts=(0,),
        columns=("Trained on", *SCORE_COLUMNS),
        rows=[make_row("Single functions", single), make_row("100 compositions", *by_count[100])],
        **expect_chance(single, default, "a control that trains on 100 compositions"),
    )
    yield Claim(
        title="After training on 25 compositions, those of few functions are the harder ones",
        paper="The paper reports lower scores on compositions of few functions than of many.",
        charts=(2,),
        columns=(f"Functions other than the identity ({NUM_PROBLEMS} problems)", *MODELS_ON_25),
        rows=[
            (count, *(group_by_count(results, name)[count] for name in MODELS_ON_25))
            for count in by_functions
        ],
        differences="Width 64. The first column decides: its settings composed best on other "
        "functions. We ran it last, after the other two had proved too variable to decide. A "
        "model that gets nearly everything right cannot show which compositions are harder.",
        figure=f"One function scores {format_seeds(on_few)}, and five {format_seeds(on_many)}.",
        confirmed_by=Condition(
            "one function scores five points less than five functions",
            median(on_many) > median(shifted),
            [
                learns,
                require_gap(on_few, on_many),
                *map(require_fit, results.runs("functions", BEST_ON_25)),
            ],
        ),
        contradicted_by=Condition(
            "it scores no less, to within that spread",
            not exceeds_spread(on_many, on_few),
            [learns, is_clear],
        ),
    )


def make_direct_claims(results: Results) -> Iterator[Claim]:
    bijections, mixed = (results["pair", "trained", name] for name in (TWO_BIJECTIONS, MIXED_PAIR))
    on_2000 = results.median_run("direct seen", 2000)
    stepwise = results.median_run(STEP_BY_STEP, "trained")
    mixed_row = make_row("A permutation and a bijection", mixed)
    yield Claim(
        title="A model cannot compose five bijections directly",
        paper="The paper reports failure even with 2,000 training compositions, so that row "
        "decides.",
        charts=(1,),
        columns=("Training compositions", *SCORE_COLUMNS),
        rows=[
            make_row("100", *results.runs(DIRECT, "trained")),
            make_row("2,000", *results.runs("direct seen", 2000)),
        ],
        differences=f"{DIFFERENCES} With 2,000 compositions, width 128 and 13 times the "
        "examples. Its three seeds were not planned in advance: two were added because the "
        "first alone leaves the claim undecided.",
        **expect_chance(on_2000, stepwise, "a step-by-step control"),
    )
    yield Claim(
        title="A model cannot compose two bijections directly, even from 500 of 625 pairs",
        paper="The paper reports failure.",
        charts=(4,),
        columns=("Functions", *SCORE_COLUMNS),
        rows=[make_row("Two bijections", bijections), mixed_row],
        **expect_chance(bijections, mixed, "a control on a permutation and a bijection"),
    )
    yield Claim(
        title="A model composes a permutation and a bijection directly, from 250 of 625 pairs",
        paper="The paper reports success on all 625.",
        charts=(4,),
        columns=("Functions", *SCORE_COLUMNS),
        rows=[mixed_row],
        **expect_success(mixed),
    )


def make_out_of_order_claims(results: Results) -> Iterator[Claim]:
    seeds = group_by_size(results, "out of order")
    runs = {count: median_run(group) for count, group in seeds.items()}
    displaced = {
        count: [run.studies[SCORE_BY_DISPLACEMENT][-1] for run in group]
        for count, group in seeds.items()
    }
    name = "on functions in order each model"
    controls = {count: require_composing(name, run, run) for count, run in runs.items()}
    baseline = median(displaced[0])
    gains = {count: median(scores) > baseline + MIN_GAIN for count, scores in displaced.items()}
    all_five = f"All five out of order ({NUM_PROBLEMS} problems)"
    columns = ("Out-of-order training compositions", all_five, "In order")
    rows = [(count, displaced[count], group) for count, group in seeds.items()]
    yield Claim(
        title="A model trained on functions in order fails on functions out of order",
        paper="The paper reports failure.",
        charts=(3,),
        columns=columns,
        rows=rows[:1],
        confirmed_by=check_max("the score out of order", baseline, CHANCE_SCORE, controls[0]),
        contradicted_by=check_min("it", baseline, PARTIAL_SCORE),
    )
    yield Claim(
        title="Some out-of-order training helps with functions out of order",
        paper="The paper reports that about 100 such compositions help in part.",
        charts=(3,),
        columns=columns,
        rows=rows,
        confirmed_by=Condition(
            "100 such compositions gain ten points",
            gains[100],
            [*controls[0], require_gap(displaced[100], displaced[0])],
        ),
        contradicted_by=Condition(
            "no number of them does",
            not any(gains.values()),
            [precondition for group in controls.values() for precondition in group],
        ),
    )


def make_lstm_claim(results: Results) -> Claim:
    runs = {name.capitalize(): results.median_run(name, "LSTM") for name in FORMATS}
    best = max(run.score for run in runs.values())
    transformer = results.median_run(STEP_BY_STEP, "trained")
    controls = [require_composing("a transformer", run, transformer) for run in runs.values()]
    return Claim(
        title="An LSTM fits its training compositions but fails on new ones",
        paper="The paper reports about 30% on new compositions in either format.",
        charts=(0,),
        columns=("Format", *SCORE_COLUMNS),
        rows=[make_row(name, run) for name, run in runs.items()],
        differences="The tuned recipe, with one layer of width 160 and chrono initialisation.",
        confirmed_by=check_max(
            "its better format's score", best, PARTIAL_SCORE, [*chain(*controls)]
        ),
        contradicted_by=check_min("it", best, 0.8),
    )


def make_shape_claim(results: Results) -> Claim:
    default = results.median_run(STEP_BY_STEP, "trained")
    shapes = {dimension: group_by_size(results, dimension) for dimension in LAPTOP_SHAPES}
    others = [median_run(seeds) for axis in ("layers", "heads") for seeds in shapes[axis].values()]
    worst = min(others, key=lambda run: run.score)
    narrow_seeds = shapes["width"][min(shapes["width"])]
    narrowest = median_run(narrow_seeds)
    default_scores = list(results.scores(STEP_BY_STEP, "trained").values())
    is_behind = exceeds_spread(default_scores, [run.score for run in narrow_seeds])
    rows = [
        make_row(f"{dimension.capitalize()}: {size}", *seeds)
        for dimension, by_size in shapes.items()
        for size, seeds in by_size.items()
    ]
    return Claim(
        title="Composing works with any number of layers and heads, but not in a narrow model",
        paper="The paper reports success with 1 to 28 layers, whatever the number of heads.",
        charts=(5, 6, 7),
        columns=("Shape", *SCORE_COLUMNS),
        rows=rows,
        differences="At most 8 layers. Every shape has the same learning rates and steps.",
        figure=f"The worst number of layers or heads scores {format_scores([worst])}, and the "
        f"narrowest model {format_scores(narrow_seeds)}.",
        confirmed_by=Condition(
            "every number of layers and heads scores at least 95%, and the narrowest model less, "
            "by more than the spread over three seeds",
            worst.score >= COMPOSES_SCORE > narrowest.score and is_behind,
            require_composing("the default shape", narrowest, default),
        ),
        contradicted_by=Condition(
            "any number of layers or heads scores under 50%",
            worst.score < PARTIAL_SCORE,
            require_composing("the default shape", worst, default),
        ),
    )


def make_random_body_question(results: Results) -> Claim:
    rows = [make_row(f"Five bijections, {name}", *results.runs(name, "random")) for name in FORMATS]
    for name, run in results.group("pair", "random").items():
        label = f"{name.capitalize()}, direct, after only {run.settings['steps']:,} steps"
        rows.append(make_row(label, run))
    return Claim(
        title="Can a random body compose functions?",
        charts=(0,),
        columns=("Functions and format", *SCORE_COLUMNS),
        rows=rows,
        differences="The body has 2 layers of width 256. The last two rows are short runs. The "
        "app's model of a permutation with a bijection trains for 7,000 steps, and does learn it.",
    )
