"""Every claim's verdict, on fake results that confirm it, contradict it or decide nothing."""

from collections import Counter
from functools import cache

import pytest

from randombody.catalog import RESULTS_DIR
from randombody.experiments import bodies, optimizer, records
from randombody.experiments.claims import NOT_REPRODUCED, PARTLY, REPRODUCED, UNDECIDED
from randombody.experiments.jobs import Scale
from randombody.experiments.measurements import NUM_SUMS_BY_DIGITS
from randombody.experiments.records import Result, Results
from randombody.experiments.report import EXPERIMENTS

STAGES = ("embedding", "attention 1", "MLP 1", "attention 2", "MLP 2")


def make_fake_result(settings, score=1.0, kl=0.01, bits=1.0, parameters=1000, **overrides):
    """Return a result whose other measurements follow from its score, unless in `overrides`."""
    get = overrides.get
    jump = STAGES.index(get("jump", "MLP 2"))

    def make_probes(components):
        return {
            stage: {
                "components": components,
                "neurons": get("neurons", 0.1),
                "accuracy": score * (index >= jump),
            }
            for index, stage in enumerate(STAGES)
        }

    return Result(
        command="",
        settings=settings
        | {"layers": 2}
        | {key: overrides[key] for key in overrides.keys() & settings},
        seed=0,
        hardware="",
        seconds=1,
        data={
            "sizes": {"side": 128},
            "counts": {"train": 1, "validation": 1},
            "reference_losses": {"bigram": 1.5},
        },
        width=settings["width"] or 8,
        trained_parameters=parameters,
        validation={
            **dict.fromkeys(("exact_match", "token_accuracy"), score),
            **{"loss": bits, "bits_per_byte": bits, "kl": kl, "examples": 1},
        },
        curve={},
        train_loss=get("train_loss", 1.0),
        studies={
            "seen": get("train_score", score),
            "length": {str(n): {"right": 100 * score, "examples": 100} for n in NUM_SUMS_BY_DIGITS},
            "hops": {hops: {"token_accuracy": score} for hops in "1234"},
            "functions": {"1": get("one_function", score), "5": score},
            "displacement": [score, get("displaced", score)],
            "probes": make_probes(get("components", 0.2 + 0.6 * score)),
            "untrained": make_probes(0.2),
            "circles": {"share_of_top_frequencies": get("circle", score), "radius_spread": 0.1},
            "gaze": {"function": [get("attention", score)], "digit": [score]},
            "constructed": {"exact_match": 1, "examples": 1},
            "guessing": 1.0,
        },
    )


@cache
def get_settings_by_key(name, scale):
    """Return the settings that each job really has, since the controls' rules depend on them."""
    jobs = dict(EXPERIMENTS[name].make_jobs(Scale(scale)))
    if scale == "laptop":
        return {key: records.read_record(RESULTS_DIR, job).settings for key, job in jobs.items()}
    configs = {key: job.config for key, job in jobs.items()}
    return {
        key: jobs[key].options.as_json() | {"steps": config.steps, "batch_size": config.batch_size}
        for key, config in configs.items()
    }


def make_fake_results(name, changes, scale="laptop"):
    """Return results that all succeed. A change applies to each key that holds all its words."""
    results = Results()
    for key, settings in get_settings_by_key(name, scale).items():
        overrides = {}
        for words, values in changes.items():
            if Counter(words) <= Counter(key):
                overrides |= values
        results[key] = make_fake_result(settings, **overrides)
    return results


def get_verdicts(name, changes, scale="laptop"):
    claims = EXPERIMENTS[name].make_claims(make_fake_results(name, changes, scale))
    return {claim.title: claim.verdict for claim in claims if claim.confirmed_by}


def get_verdict(name, words, changes, scale="laptop"):
    (actual,) = (
        item for title, item in get_verdicts(name, changes, scale).items() if words in title
    )
    return actual


FAILS = {"score": 0.01}
OVERFITS = {"score": 0.01, "train_score": 1}
FROZEN_BODIES_FAIL = {("sparse",): FAILS, ("random",): FAILS}
IMPROVES_WITH_WIDTH = {("random", w): {"bits": 1 + 10 / w} for w in (64, 128, 256, 512)}
# For each claim, by words from its title: the changes that confirm it, and that contradict it.
CASES = {
    "tasks": {
        "solves modular": ({}, {("modular", "random"): FAILS}),
        "body solves needle": ({}, {("needle", "random"): FAILS}),
        "solves ten-digit": ({}, {("addition", "random"): FAILS}),
        "solves balanced": ({}, {("dyck", "random"): FAILS}),
        "falls far behind": ({("addition", "LSTM"): OVERFITS}, {}),
        "LSTM solves needle": ({}, {("LSTM",): OVERFITS}),
        "at width 256": ({("width",): FAILS}, {}),
    },
    "ablation": {
        "only the unembedding": ({("unembedding only",): FAILS}, {}),
        "solves three": ({}, {("embeddings only", "dyck"): FAILS}),
        "fails at modular": ({("embeddings only",): FAILS}, {}),
        "addition needs": ({("no positions",): FAILS}, {}),
        "do not need": ({}, {("no positions", "needle"): FAILS}),
    },
    "memorization": {
        "far less": ({("random",): {"score": 0.2}}, {("trained",): {"score": 0.8}}),
        "fewer bits": ({("random",): {"parameters": 2000}}, {("random",): {"parameters": 800}}),
    },
    "imitation": {"far worse": ({("random", 32): {"kl": 0.3}}, {})},
    "subspace": {
        "Ten principal": ({}, {("dyck",): {"components": 0.1}}),
        "Ten neurons": ({}, {("dyck",): {"neurons": 0.9}}),
        "circles": ({}, {(): {"circle": 0.1}}),
    },
    "stories": {
        "as it widens": (
            IMPROVES_WITH_WIDTH,
            IMPROVES_WITH_WIDTH | {("random", 256): {"bits": 1.4}},
        ),
        "stays behind": (IMPROVES_WITH_WIDTH, {("random",): {"bits": 0.9}}),
        "beat four": ({("deep",): {"bits": 1.2}}, {("deep",): {"bits": 0.9}}),
    },
    "composition": {
        "to all 3,125": ({}, {("step by step",): OVERFITS}),
        "single functions": ({("single functions",): OVERFITS}, {}),
        "on 25": ({(): {"one_function": 0.5}}, {}),
        "five bijections": ({("direct seen",): OVERFITS}, {}),
        "two bijections": ({("two bijections",): OVERFITS}, {}),
        "a permutation": ({}, {("pair",): OVERFITS}),
        "in order fails": ({(): {"displaced": 0}}, {}),
        "training helps": (
            {(): {"displaced": 0}, ("out of order", 100): {"displaced": 1}},
            {(): {"displaced": 0}},
        ),
        "An LSTM": ({("LSTM",): OVERFITS}, {}),
        "any number of layers": (
            {("width", 16): OVERFITS, ("width", 24): OVERFITS},
            {("layers", 1): OVERFITS},
        ),
    },
    "mechanism": {
        "attention selects": ({}, {(): {"attention": 0.1}}),
        "after an MLP": ({}, {(): {"jump": "attention 2"}}),
        "later layers": ({}, {(): {"jump": "MLP 1"}}),
    },
    "universal": {
        "bodies learn balanced": ({}, {("sparse",): FAILS}),
        "solves balanced": ({}, {("random",): FAILS}),
        "do not learn": (FROZEN_BODIES_FAIL | {("trained",): {"width": 8, "steps": 1500}}, {}),
        "nearly": ({}, {("random",): FAILS}),
        "trained model learns": ({}, {("plain", "trained"): OVERFITS}),
        "sparse universal body learns": ({}, {("sparse",): FAILS}),
    },
}


def test_cases_cover_all_experiments():
    assert {name for name in EXPERIMENTS if get_verdicts(name, {})} == set(CASES)


@pytest.mark.parametrize("scale", ["laptop", "paper"])
@pytest.mark.parametrize("name", CASES)
def test_confirm_and_contradict_each_claim(name, scale):
    for title in get_verdicts(name, {}, scale):
        ((_, pair),) = (case for case in CASES[name].items() if case[0] in title)
        actual = [get_verdicts(name, changes, scale)[title] for changes in pair]
        assert actual == [REPRODUCED, NOT_REPRODUCED], title


@pytest.mark.parametrize("score", [0, 0.01])
@pytest.mark.parametrize("name", CASES)
def test_undecided_when_all_runs_fail(name, score):
    broken = {(): {"score": score, "kl": 1.0, "bits": 3.0}, ("LSTM",): {"steps": 10**6}}
    assert set(get_verdicts(name, broken).values()) == {UNDECIDED}


@pytest.mark.parametrize(
    ("name", "words", "changes"),
    [
        ("tasks", "solves balanced", {("random",): FAILS | {"steps": 10}}),
        ("tasks", "falls far behind", {("LSTM",): OVERFITS}),
        ("tasks", "LSTM solves needle", {("LSTM",): OVERFITS | {"steps": 1500}}),
        ("ablation", "addition needs", {("no positions",): FAILS | {"learning_rate": None}}),
        ("ablation", "do not need", {("no positions",): FAILS | {"learning_rate": None}}),
        ("imitation", "far worse", {(32,): {"kl": 0.3}}),
        ("composition", "An LSTM", {("LSTM",): FAILS}),
        ("composition", "five bijections", {("direct seen",): FAILS}),
        ("universal", "sparse universal body learns", {("sparse",): FAILS | {"width": 4}}),
        ("universal", "sparse universal body learns", {("sparse",): FAILS, ("trained",): FAILS}),
        ("universal", "do not learn", {("khop",): FAILS}),
        ("universal", "do not learn", FROZEN_BODIES_FAIL),  # the control is wider than the target
    ],
)
def test_undecided_without_valid_control(name, words, changes):
    assert get_verdict(name, words, changes) == UNDECIDED


@pytest.mark.parametrize("name", CASES)
def test_verdict_with_one_failed_trained_model(name):
    before = get_verdicts(name, {})
    trained = [
        key
        for key, item in get_settings_by_key(name, "laptop").items()
        if item["body"] == "trained"
    ]
    # The seeds of a model differ only in the last word of their keys.
    for words in {*trained, *(key[:-1] for key in trained if len(key) == 3)}:
        results = make_fake_results(name, {})
        for key in trained:
            if key[: len(words)] == words:
                results[key] = make_fake_result(results[key].settings, score=0, kl=1.0, bits=3.0)
        for claim in EXPERIMENTS[name].make_claims(results):
            if claim.confirmed_by:
                assert claim.verdict in (before[claim.title], UNDECIDED), (words, claim.title)


@pytest.mark.parametrize(
    ("name", "words", "outcome"),
    [
        ("tasks", "falls far behind", REPRODUCED),
        ("tasks", "LSTM solves needle", NOT_REPRODUCED),
        ("composition", "any number of layers", REPRODUCED),
        ("composition", "any number of layers", NOT_REPRODUCED),
        ("composition", "An LSTM", REPRODUCED),
        ("composition", "on 25", REPRODUCED),
        ("composition", "training helps", NOT_REPRODUCED),
        ("universal", "trained model learns", NOT_REPRODUCED),
    ],
)
def test_undecided_without_train_score(name, words, outcome):
    changes = CASES[name][words][outcome == NOT_REPRODUCED]
    assert get_verdict(name, words, changes) == outcome
    results = make_fake_results(name, changes)
    for result in results.values():
        del result.studies["seen"]
    (claim,) = (claim for claim in EXPERIMENTS[name].make_claims(results) if words in claim.title)
    assert claim.verdict == UNDECIDED
    assert "90% of its training problems" in claim.reason
    assert "90% of its training problems" in claim.rule


@pytest.mark.parametrize(
    ("name", "words", "changes", "figure"),
    [
        ("subspace", "Ten neurons", {("dyck",): {"neurons": 0.3}}, "30.0%"),
        ("composition", "on 25", {(): {"one_function": 0.97}}, "97.0%"),
        ("composition", "any number of layers", {}, "100%"),
    ],
)
def test_partial_verdict_between_thresholds(name, words, changes, figure):
    (claim,) = (
        item
        for item in EXPERIMENTS[name].make_claims(make_fake_results(name, changes))
        if words in item.title
    )
    assert claim.verdict == PARTLY
    assert figure in claim.reason


@pytest.mark.parametrize(
    ("name", "words", "seed", "outlier"),
    [
        ("memorization", "far less", ("random", 2), {"score": 1.1}),
        ("memorization", "fewer bits", ("random", 2), {"parameters": 500}),
        ("imitation", "far worse", ("random", 32, 2), {"kl": 0.9}),
        ("subspace", "Ten principal", ("random", "dyck", 2), {"components": 0.1}),
        ("stories", "as it widens", ("random", 128, 2), {"bits": 1.3}),
        ("stories", "stays behind", ("trained", 128, 2), {"bits": 1.3}),
        ("stories", "beat four", ("deep", 2), {"bits": 0.9}),
        ("composition", "on 25", ("functions", 2), {"one_function": 1.0}),
        ("composition", "training helps", ("out of order", 100, 2), {"displaced": 0.0}),
        ("composition", "any number of layers", ("width", 16, 2), {"score": 1.0}),
        ("mechanism", "after an MLP", ("trained", 2), {"jump": "attention 2"}),
        ("mechanism", "later layers", ("trained", 2), {"jump": "MLP 1"}),
    ],
)
def test_ignore_difference_within_seed_spread(name, words, seed, outlier):
    """One seed of three leaves every median as it was."""
    confirming = CASES[name][words][0]
    assert get_verdict(name, words, confirming) == REPRODUCED
    assert get_verdict(name, words, confirming | {seed: outlier}) in (PARTLY, UNDECIDED)


@pytest.mark.parametrize("failing", ["default", "retuned"])
def test_judge_ablation_by_best_run(failing):
    assert (
        get_verdict("ablation", "addition needs", {("no positions", failing): FAILS})
        == NOT_REPRODUCED
    )


def test_judge_frozen_body_against_control():
    results = make_fake_results("bodies", {("random", "modular"): FAILS, ("dyck",): FAILS})
    outcomes = [
        bodies.judge_frozen_body(results, "state-space", task)
        for task in ("addition", "modular", "dyck")
    ]
    assert outcomes == ["solved", "fails", "not decided"]


def test_select_run_by_train_score():
    changes = {
        ("default",): {"score": 1, "train_score": 0.5},
        ("longer",): {"score": 0.25, "train_score": 0.6},
    }
    results = make_fake_results("bodies", changes)
    assert bodies.select_run(results, "state-space", "needle", "random").score == 0.25


@pytest.mark.parametrize(
    ("task", "changes", "needs_body", "needs_soap"),
    [
        ("needle", {}, "no", "no"),
        ("needle", {("paper",): {"score": 0.89}}, "yes", "no"),
        ("needle", {("paper",): {"score": 0.9}, ("adamw",): {"score": 0}}, "not decided", "yes"),
        ("needle", {(): {"score": 0}, ("tuned", "soap"): {"score": 0.98}}, *["not decided"] * 2),
        ("stories", {("paper",): {"bits": 1.06}, ("adamw",): {"bits": 1.005}}, "yes", "no"),
        ("stories", {("paper",): {"bits": 1.02}, ("adamw",): {"bits": 2}}, "not decided", "yes"),
        ("stories", {(): {"bits": 3}, ("tuned", "soap"): {"bits": 2}}, *["not decided"] * 2),
    ],
)
def test_judge_necessity_against_control(task, changes, needs_body, needs_soap):
    results = make_fake_results("optimizer", changes)
    assert optimizer.judge_necessity(results, task, optimizer.OTHER_BODY) == needs_body
    assert optimizer.judge_necessity(results, task, optimizer.OTHER_OPTIMIZER) == needs_soap


def test_select_learning_rate_by_train_loss():
    results = make_fake_results("optimizer", {("3",): {"score": 0.25, "train_loss": 0.5}})
    assert optimizer.get_best_run(results, "dyck", *optimizer.CONTROL).score == 0.25
    assert optimizer.describe_choice(results, "dyck", optimizer.CONTROL).endswith("(highest)")
