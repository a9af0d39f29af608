"""The time-to-quality benchmark's arithmetic, and its baseline's scoring."""

import importlib
import math

import pytest
import torch

from lm.stories.loading import load_corpus
from lm.training.options import StoryOptions
from tests.support import ROOT


@pytest.fixture
def benchmarks(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    return lambda name: importlib.import_module(f"benchmarks.{name}")


def run_known_curve(minutes):
    """The score is 1 after a minute, and falls by 0.1 with each doubling."""
    return {"seconds": 60 * minutes, "bits_per_byte": 1 - 0.1 * math.log2(minutes)}


@pytest.mark.parametrize(
    ("target", "expected"), [(1, 4), (1.1, 8), (1.3, 32), (0.95, 8**0.5), (0.8, None), (2, None)]
)
def test_interpolate_ratio_without_extrapolation(benchmarks, target, expected):
    quality = benchmarks("quality")
    runs = quality.bracket_target(target, run_known_curve)
    assert sum(run["seconds"] for run in runs) <= 60 * quality.MAX_TOTAL_MINUTES
    baseline = {"seconds": 240, "bits_per_byte": target}
    assert quality.compute_time_ratio(runs, baseline) == pytest.approx(expected)


def test_draw_figure_with_unreached_target(benchmarks, tmp_path):
    runs = {"transformers": [4], "random": [2, 8], "tables": [2], "trained": [1]}
    runs = {name: list(map(run_known_curve, minutes)) for name, minutes in runs.items()}
    benchmarks("quality").draw(runs, tmp_path / "figure.png")
    assert (tmp_path / "figure.png").read_bytes().startswith(b"\x89PNG")


def test_baseline_score_matches_transformers(benchmarks):
    module = benchmarks("gpt2_baseline")
    corpus = load_corpus(StoryOptions(data="sample", vocab_size=300))
    corpus.validation[:] = ["Zoë had a red ball.", "The end."]
    settings = module.BaselineSettings(width=16, context=32)
    baseline = module.Baseline(corpus, settings, bf16=False)
    before = baseline.bits_per_byte()
    for step in range(20):
        baseline.step(step / 20)

    tokenizer, nats = corpus.tokenizer, 0
    for text in corpus.validation:
        ids = torch.tensor([[tokenizer.end, *tokenizer.encode(text), tokenizer.end]])
        nats += baseline.model(ids, labels=ids).loss.item() * (ids.shape[1] - 1)
    assert baseline.bits_per_byte() == pytest.approx(nats / math.log(2) / 28, rel=1e-4)
    assert baseline.bits_per_byte() < 0.95 * before


@pytest.mark.parametrize("model", ["random", "tables", "trained", "transformers"])
def test_train_and_score_timed_trial(benchmarks, model, tmp_path):
    (tmp_path / "text.txt").write_text("\n\n".join(f"Ann saw {n} cats." for n in range(100)))
    score = benchmarks("trials").score_after_minutes(model, str(tmp_path), "fp32", 0.001)
    assert score["steps"] >= 1
    assert 0 < score["bits_per_byte"] < 8
