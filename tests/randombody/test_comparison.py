"""`compare` and `sweep`: incomparable scores, n-gram baselines and embedding options."""

import math

import pytest
import tokenizers

import randombody
from lm.text.tokenizer import Tokenizer
from lm.training.options import StoryOptions
from randombody import comparison
from randombody.baselines import compare_with_baselines
from randombody.sweep_figure import draw_sweep
from randombody.sweeps import summarize_over_seeds
from tests.support import TINY_STORIES, resolve_run, train_stories


@pytest.mark.slow
def test_separate_lossy_tokenizer_loss(story_run, tmp_path):
    uncased = tokenizers.Tokenizer.from_str(Tokenizer.fit([], 257).json)
    uncased.normalizer = tokenizers.normalizers.Lowercase()
    uncased.save(str(tmp_path / "uncased.json"))
    grid = {"tokenizer": [str(story_run.directory), str(tmp_path / "uncased.json")]}
    options = TINY_STORIES | {"vocab_size": None, "steps": 1}
    rows = randombody.sweep(grid, **options, out=tmp_path / "sweep")
    runs = {str(n): randombody.load(row["run"]).run for n, row in enumerate(rows)}

    for lossless, lossy in (summarize_over_seeds(rows), comparison.summarize_runs(runs)):
        assert lossless["loss"] and lossless["bits_per_byte"] and not lossless.get("lost_fraction")
        assert not lossy.get("loss") and not lossy.get("bits_per_byte")
        assert lossy["loss_on_lossy_text"] == f"{rows[1]['loss']:.4f}" and lossy["lost_fraction"]
    plot = comparison.plot_curves({"lossy": runs["1"]}, "svg").decode()
    assert "lossy tokenizer" in plot and "validation loss" not in plot


@pytest.mark.slow
def test_hide_stale_scores_of_edited_model(story_run, tmp_path, cli):
    model = randombody.load(story_run.directory)
    model.network.unembedding.data.mul_(0.5)
    model.save(edited := tmp_path / "halved")
    figure = tmp_path / "curves.svg"
    for others in ([], [story_run.directory]):
        status, stdout, stderr = cli("compare", edited, *others, "--out", figure)
        assert (status, stderr) == (0, "")
        assert "30, then edited" in stdout.splitlines()[1]
        assert f"{story_run.record.validation['loss']:.4f}" not in stdout.splitlines()[1]
        assert "halved" not in figure.read_text()
    assert "Give --data" in cli("evaluate", edited)[2]
    assert cli("generate", edited, "--max-tokens", 2)[0] == 0
    assert cli("export", edited, "--out", tmp_path / "exported")[0] == 0


@pytest.mark.parametrize(
    ("name", "has_positions"), [("stories-random", False), ("stories-paper", True)]
)
def test_trained_column_lists_only_existing_parts(name, has_positions):
    model = randombody.load(name)
    (row,) = comparison.summarize_runs({name: model.run})
    assert ("positions" in dict(model.network.named_parameters())) == has_positions
    assert ("positions" in row["trained"].split()) == has_positions


@pytest.mark.parametrize(
    ("scores", "expected"),
    [([1], None), ([2.5], "bigram"), ([4], "unigram and bigram"), ([1, 1, 9], None)],
)
def test_compare_median_with_baselines(scores, expected):
    baselines = {"unigram_bits_per_byte": 3, "bigram_bits_per_byte": 2}
    rows = [baselines | {"bits_per_byte": score} for score in scores]
    assert compare_with_baselines([*rows, {"error": "failed"}]).get("worse_than") == expected


def test_sweep_shows_baselines(tmp_path):
    grid = {"tie_embeddings": [False, True]}
    rows = randombody.sweep(grid, **TINY_STORIES, embedding_rank=4, steps=1, out=tmp_path)
    model = randombody.load(rows[0]["run"])
    _, dataset = resolve_run(StoryOptions(**TINY_STORIES, steps=1))
    documents = dataset.corpus.validation
    token_count = sum(len(model.tokenizer.encode(text)) + 1 for text in documents)
    byte_count = sum(len(text.encode()) for text in documents)
    expected = {
        name: loss * token_count / byte_count / math.log(2)
        for name, loss in model.run.record.data["reference_losses"].items()
    }
    (axes,) = draw_sweep(rows, list(grid)).axes
    lines = {line.get_label(): line.get_ydata()[0] for line in axes.lines}
    for name in ("unigram", "bigram"):
        assert lines[name] == pytest.approx(expected[name])
        assert rows[1][f"{name}_bits_per_byte"] == pytest.approx(expected[name])
    for summary in summarize_over_seeds(rows):
        assert summary["bigram_bits_per_byte"] == f"{expected['bigram']:.4f}"
        assert summary["worse_than"] == "unigram and bigram"


def test_sweep_figure_marks_varying_baselines():
    rows = [
        {"vocab_size": size, "bits_per_byte": 1, "bigram_bits_per_byte": bits}
        for size, bits in ((300, 3), (400, 2))
    ]
    (axes,) = draw_sweep(rows, ["vocab_size"]).axes
    (markers,) = (item for item in axes.collections if item.get_label() == "bigram")
    assert markers.get_offsets().tolist() == [[300, 3], [400, 2]]


def test_compare_shows_options_and_baselines(story_run, tmp_path, cli):
    options = {"embedding_rank": 4, "tie_embeddings": True, "dropout": 0.1, "body_seed": 7}
    run = train_stories(tmp_path / "run", steps=1, recipe="plain", **options)
    figure = tmp_path / "curves.svg"
    status, stdout, _ = cli("compare", run.directory, story_run.directory, "--out", figure)
    assert status == 0
    for name, value in options.items():
        assert f"model.{name}: {str(value).lower()} (" in stdout
    assert "recipe: plain (" in stdout
    header, first_row, *_ = stdout.splitlines()
    assert "unigram_bits_per_byte" in header and first_row.endswith("unigram and bigram")
    assert "unigram" in figure.read_text() and "bigram" in figure.read_text()
