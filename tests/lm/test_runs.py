import json
import shutil

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import save_file

import randombody
from lm import files
from lm.migrations import FORMAT_VERSION
from tests.support import ROOT, weights

FORMAT_1 = ROOT / "tests/fixtures/format-1"
EXPECTED = json.loads((FORMAT_1 / "expected.json").read_bytes())


@pytest.mark.parametrize("name", EXPECTED)
def test_open_and_score_format_1(name):
    """These directories are never regenerated: they stand for the runs that users have saved."""
    model = randombody.load(FORMAT_1 / name)
    if model.run.record.kind == "task":
        assert model.evaluate() == pytest.approx(model.run.record.validation, abs=2e-3)
    else:
        assert model.evaluate(FORMAT_1 / "stories.txt") == pytest.approx(EXPECTED[name], rel=1e-4)
        assert model.learning_curve()[-1][1] == model.run.record.validation["bits_per_byte"]


@pytest.mark.parametrize(
    ("name", "logits"), json.loads((FORMAT_1 / "logits.json").read_bytes()).items()
)
def test_format_1_body_outputs(name, logits):
    network = randombody.load(FORMAT_1 / name).network
    ours = network(torch.tensor([[0, 0, 1, 0, 1, 1, 2]]))[0, -1]
    assert ours.tolist() == pytest.approx(logits, abs=1e-4)


@pytest.mark.parametrize("name", ["stories", "addition"])
def test_resume_format_1(name, tmp_path, monkeypatch):
    monkeypatch.setenv("ACCELERATE_USE_CPU", "true")
    directory = shutil.copytree(FORMAT_1 / "unfinished" / name, tmp_path / name)
    losses = json.loads((FORMAT_1 / "unfinished/losses.json").read_bytes())[name]
    model = randombody.train(out=directory, resume=True)
    assert [row["loss"] for row in model.history] == pytest.approx(losses, rel=2e-3)
    assert (model.run.record.format_version, model.run.record.finished) == (FORMAT_VERSION, True)


@pytest.mark.parametrize(
    ("version", "name"),
    [
        (2, "stories"),
        (2, "borrowed"),
        (3, "edited"),
        (4, "tables"),
        (4, "gpt2-body"),
        (5, "controls"),
        (6, "embeddings"),
    ],
)
def test_later_format_outputs(version, name):
    """These cover Monarch matrices, an induction head, LoRA, tables, edits, rank and tying."""
    fixtures = ROOT / f"tests/fixtures/format-{version}"
    network = randombody.load(fixtures / name).network
    logits = json.loads((fixtures / "logits.json").read_bytes())[name]
    text = torch.tensor([[0, 1, 2, 0, 0, 1, 1, 1, 0, 0, 1, 2]])
    assert network(text)[0, -1, :5].tolist() == pytest.approx(logits, abs=1e-4)


def test_migrate_and_finetune_format_4_tables(tmp_path):
    parent = randombody.load(ROOT / "tests/fixtures/format-4/tables")
    assert (parent.run.record.recipe, parent.run.record.settings["name_swap"]) == ("tables", 0.8)
    child = randombody.train(init_from=parent, data="sample", steps=2, threads=1, out=tmp_path)
    assert child.network.trained_weights().keys() == parent.network.trained_weights().keys()
    assert not child.network.tables["bigram"].equal(parent.network.tables["bigram"])


def edit_weights(change):
    def damage(path):
        with safe_open(path, "pt") as file:
            metadata = file.metadata()
        tensors = {name: weight.clone() for name, weight in weights(path.parent).items()}
        change(tensors["tokens"])
        save_file(tensors, path, metadata)

    return damage


def edit_text(old, new):
    return lambda path: path.write_text(path.read_text().replace(old, new))


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("config.json", lambda path: path.unlink(), "not a run directory"),
        ("config.json", lambda path: path.write_text("{"), "config.json is damaged"),
        ("config.json", lambda path: path.write_text("{}"), "has no 'format_version'"),
        ("config.json", edit_text('"format_version": ', '"format_version": 1'), "Upgrade"),
        ("config.json", edit_text('"seed": 0', '"seed": 1'), "checksum does not match"),
        ("config.json", edit_text('"width": 16', '"width": 1600000'), "GB of memory"),
        ("config.json", edit_text('"gelu"', '"gelu-tanh"'), "checksum does not match"),
        ("config.json", edit_text("2.0,", "1.0,"), "checksum does not match"),
        ("config.json", edit_text('"layers": 2', '"layers": 200000'), "1024, not 200000"),
        ("config.json", edit_text('"gelu"', '"relu"'), "config.json is damaged: activation"),
        ("config.json", lambda path: path.write_text("[" * 10**5), "config.json is damaged"),
        ("model.safetensors", edit_weights(lambda x: x[::2].zero_()), "checksum does not match"),
        ("model.safetensors", edit_weights(lambda x: x[0].fill_(torch.nan)), "not numbers"),
        ("tokenizer.json", edit_text('"a":', '"ß0":'), "checksum does not match"),
        ("model.safetensors", lambda path: path.unlink(), "model.safetensors is missing"),
        (
            "model.safetensors",
            lambda path: path.write_bytes(b"cut"),
            "model.safetensors is damaged",
        ),
        ("tokenizer.json", lambda path: path.write_text("{"), "tokenizer.json is damaged"),
    ],
)
def test_report_corrupt_run(story_run, tmp_path, name, damage, message):
    directory = shutil.copytree(story_run.directory, tmp_path / "copy")
    damage(directory / name)
    with pytest.raises(randombody.UserError, match=message):
        randombody.load(directory)


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        (
            "config.json",
            edit_text('"seed": 0', '"seed": 1'),
            "not the one that the run trained on",
        ),
        ("config.json", edit_text('"width": 8', '"width": 32'), "do not have the shapes"),
        ("model.safetensors", edit_weights(lambda x: x[0].fill_(torch.nan)), "not numbers"),
    ],
)
def test_validate_format_1_without_checksum(tmp_path, name, damage, message):
    directory = shutil.copytree(FORMAT_1 / "stories-tuned", tmp_path / "copy")
    damage(directory / name)
    with pytest.raises(randombody.UserError, match=message):
        randombody.load(directory)


def test_propagate_internal_error(story_run, monkeypatch):
    monkeypatch.setattr("lm.model.network.Network._initialize", lambda *_: {}["unrelated"])
    with pytest.raises(KeyError, match="unrelated"):
        randombody.load(story_run.directory)


def test_card_hub_metadata(story_run):
    from huggingface_hub import ModelCard

    data = ModelCard.load(story_run.directory / "README.md").data
    assert (data.library_name, data.license, data.pipeline_tag) == (
        "randombody",
        "mit",
        "text-generation",
    )


def test_retry_write_on_windows_file_lock(tmp_path, monkeypatch):
    replace, refusals = files.Path.replace, [PermissionError()]

    def raise_locked(source, target):
        if refusals:
            raise refusals.pop()
        return replace(source, target)

    monkeypatch.setattr(files.Path, "replace", raise_locked)
    files.write_atomically(tmp_path / "a", "new")
    assert (tmp_path / "a").read_text() == "new"


def test_failed_write_preserves_file(tmp_path, monkeypatch):
    def raise_disk_full(_):
        raise OSError(28, "No space left on device")

    files.write_atomically(tmp_path / "a", "old")
    monkeypatch.setattr(files.os, "fsync", raise_disk_full)
    with pytest.raises(randombody.UserError, match="No space left"):
        files.write_atomically(tmp_path / "a", "new")
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"a": "old"}
