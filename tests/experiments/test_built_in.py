"""The `built-in` experiment's controlled variables and decision rule."""

from dataclasses import asdict
from itertools import product
from types import SimpleNamespace

import pytest

from randombody.experiments import built_in, optimizer
from randombody.experiments.jobs import SEEDS, Scale
from randombody.experiments.records import Results

LEARNING_RATES = {f"{part}_learning_rate" for part in ("embedding", "unembedding", "body")}
INITIALISATION = {"recipe", "scales", "matrices", "activation"}
BUILT_IN_PARTS = {"matrices", "learned_positions", "alibi_slopes", "induction_head"}


def flatten_config(job):
    values = asdict(job.config)
    return values.pop("model") | values.pop("optimizer") | values


def make_results(bits_by_recipe, spread):
    results = Results()
    for (recipe, bits), seed in product(bits_by_recipe.items(), SEEDS):
        validation = {"bits_per_byte": bits + spread * (seed - 1) / 2}
        results[recipe, seed] = SimpleNamespace(validation=validation)
    return results


@pytest.mark.parametrize(
    ("recipe", "expected"),
    [("paper", INITIALISATION), ("tuned", {"recipe", "scales"} | BUILT_IN_PARTS)],
)
def test_config_differences_from_plain(recipe, expected):
    jobs = dict(built_in.make_jobs(Scale()))
    plain, other = (flatten_config(jobs[name, 2]) for name in ("plain", recipe))
    assert {key for key in plain if plain[key] != other[key]} - LEARNING_RATES == expected
    assert (plain["seed"], plain["name"]) == (2, "soap")
    assert plain["trained"] == ("tokens", "positions", "unembedding")


def test_search_shares_runs_with_optimizer_experiment():
    jobs, optimizer_jobs = (dict(module.make_jobs(Scale())) for module in (built_in, optimizer))
    for recipe, factor in product(("paper", "tuned"), optimizer.LEARNING_RATE_FACTORS):
        actual, expected = (
            jobs["search", recipe, factor],
            optimizer_jobs["stories", recipe, "soap", factor],
        )
        assert (actual.name, actual.config.digest) == (expected.name, expected.config.digest)


@pytest.mark.parametrize(
    ("plain", "spread", "expected_gain", "expected_share"),
    [
        (1.65, 0.01, "yes", "yes"),
        (1.7, 0.01, "yes", "no"),
        (1.9, 0.2, "not decided", "no"),
        (1.97, 0.01, "not decided", "no"),
        (1.995, 0.0, "no", "no"),
        (1.6, 0.6, "not decided", "not decided"),
    ],
)
def test_judge_initialisation(plain, spread, expected_gain, expected_share):
    results = make_results({"paper": 2.0, "plain": plain, "tuned": 1.5}, spread)
    assert built_in.judge_gain(results, "paper", "plain") == expected_gain
    assert built_in.judge_share(results, "paper", "plain") == expected_share
