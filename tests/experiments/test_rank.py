"""The jobs and the decision rules of the rank and body-seed experiments."""

import math
from dataclasses import asdict
from types import SimpleNamespace

import pytest

from randombody.experiments import body_seeds, rank
from randombody.experiments.jobs import Scale
from randombody.experiments.records import Results


def flatten_config(job):
    values = asdict(job.config)
    return values.pop("model") | values.pop("optimizer") | values


def list_changed_fields(job, other_job):
    config, other_config = flatten_config(job), flatten_config(other_job)
    return {name for name in config if config[name] != other_config[name]}


@pytest.mark.parametrize("task", rank.SETTINGS)
def test_config_differences_from_control(task):
    jobs = dict(rank.make_jobs(Scale()))
    control, trained, fixed = (
        jobs[task, *key, 1] for key in (("full",), ("trained", 10), ("fixed", 10))
    )
    trained_fields = {"embedding_rank", "trained", "basis_learning_rate"}
    assert list_changed_fields(control, trained) == trained_fields
    fixed_fields = list_changed_fields(control, fixed) - {"embedding_learning_rate", "trained"}
    assert fixed_fields == {"embedding_rank"}
    assert fixed.config.model.trained_parts == control.config.model.trained_parts
    assert "basis" in trained.config.model.trained_parts


def test_seed_grid_job_names_and_seeds():
    jobs = dict(body_seeds.make_jobs(Scale()))
    assert len({job.name for job in jobs.values()}) == len(jobs)
    for (_, body_seed, seed), job in jobs.items():
        assert (job.config.model.effective_body_seed, job.config.model.seed) == (body_seed, seed)
    controls = dict(rank.make_jobs(Scale()))
    assert jobs["needle", 2, 2] == controls["needle", "full", 2]


def make_results(task, control, trained, fixed):
    """Return runs with the given metrics at rank 10. On stories, a bigram gets 2 bits per byte."""
    groups = {("full",): control, ("trained", 10): trained, ("fixed", 10): fixed}
    return Results(
        {
            (task, *key, seed): SimpleNamespace(
                settings={} if task == "stories" else {"task": task},
                score=value,
                validation={"bits_per_byte": value, "loss": value},
                data={"reference_losses": {"bigram": 2.0}},
            )
            for key, values in groups.items()
            for seed, value in enumerate(values)
        }
    )


@pytest.mark.parametrize(
    ("task", "control", "trained", "fixed", "expected"),
    [
        ("needle", [1], [0.9, 0.95, 1], [0.1, 0.2, 0.3], "yes"),
        ("needle", [0.8], [0.9, 0.95, 1], [0.1, 0.2, 0.3], "not decided"),
        ("needle", [1], [0.9, 0.95, 1], [0.1, 0.7, 0.9], "not decided"),
        ("needle", [1], [0.8], [0.1], "not decided"),
        ("needle", [1], [1], [0.95], "no"),
        ("needle", [1], [0.4], [0.4], "not decided"),
        ("stories", [1.5], [1.7], [1.8], "yes"),
        ("stories", [1.5], [1.8], [1.7], "no"),
        ("stories", [1.5], [2.1], [2.3], "not decided"),
    ],
)
def test_judge_selection(task, control, trained, fixed, expected):
    assert rank.judge_selection(make_results(task, control, trained, fixed), task, 10) == expected


def test_seed_effects_match_manual_anova():
    """The row effects are -3, 0, 3, the column effects -1, 0, 1, and four residuals are +-1."""
    log_losses = [[-3, -4, -2], [-2, 1, 1], [2, 3, 4]]
    losses = [[math.exp(value) for value in row] for row in log_losses]
    body, training = body_seeds.compute_seed_effects(losses)
    assert body == pytest.approx((math.exp(6) - 1, 27))
    assert training == pytest.approx((math.exp(2) - 1, 3))
    assert body_seeds.has_body_effect(losses)
    assert not body_seeds.has_body_effect([list(column) for column in zip(*losses, strict=True)])
