"""The measurement of exact match against length, and the curves made from it."""

from types import SimpleNamespace

import torch

from randombody.experiments import length, measurements
from randombody.experiments.jobs import fingerprint_sampler
from synthetic import scoring
from synthetic.tasks.long_addition import LongAddition


def make_fake_run(counts):
    measurement = {
        str(n): {"right": num_correct, "examples": total}
        for n, (num_correct, total) in counts.items()
    }
    return SimpleNamespace(studies={measurements.SCORE_BY_LENGTH: measurement})


def test_score_by_length_exact_match_and_early_stop(monkeypatch):
    def generate_truncated_answers(network, task, prompts, answer_length):
        answers = torch.tensor([task.solve(prompt) for prompt in prompts.tolist()])
        answers[:, 21:22] = 0
        return answers, None

    monkeypatch.setattr(scoring, "generate_answers", generate_truncated_answers)
    network = SimpleNamespace(config=SimpleNamespace(seed=0))
    model = SimpleNamespace(task=LongAddition(), network=network)
    assert measurements.score_by_length(model, model.task, {1: 30, 20: 30, 21: 30}) == {
        "1": {"right": 30, "examples": 30},
        "20": {"right": 30, "examples": 30},
        "21": {"right": 0, "examples": 10},
    }


def test_make_curve_pools_counts():
    runs = (
        make_fake_run({5: (100, 100), 200: (96, 100)}),
        make_fake_run({5: (50, 100), 200: (3, 10)}),
    )
    assert length.make_curve(*runs) == ([5, 200], [0.75, 0.9], [200, 110])


def test_meets_target_at_both_lengths():
    assert length.meets_target(make_fake_run({200: (99, 100), 1000: (99, 100)}))
    assert not length.meets_target(make_fake_run({200: (98, 100), 1000: (100, 100)}))
    assert not length.meets_target(make_fake_run({200: (100, 100), 1000: (98, 100)}))


def test_load_length_curves_range():
    curves = length.load_length_curves()
    assert tuple(curves) == length.MODELS
    assert {(curve.lengths[0], curve.lengths[-1]) for curve in curves.values()} == {(1, 1000)}
    assert curves["random"].counts[-1] == 300


def test_sampler_fingerprint_includes_position_ids():
    coupled, plain = LongAddition(digits=3, sums=5), LongAddition(digits=3, sums=5, coupled=False)
    assert fingerprint_sampler(coupled) != fingerprint_sampler(plain)
