"""Whole runs in this process: saving, resuming and refusing."""

import json
import shutil
from functools import partial

import pytest
import torch
from filelock import FileLock

from lm import files, machine
from lm.errors import UserError
from lm.migrations import get_legacy_split_rules
from lm.runs import Run
from lm.stories import loading
from lm.stories.dataset import StoryDataset
from lm.text.corpus import prepare_corpus
from lm.text.hub import HubUnreachableError
from lm.text.sources import SAMPLE_FILE
from lm.text.tokenizer import Tokenizer
from lm.training import trainer
from lm.training.options import StoryOptions
from lm.training.step import Trainer
from randombody.training import run_training
from tests.support import assert_same_weights, crash_at, train_stories, weights

pytestmark = pytest.mark.slow


def interrupt(step, monkeypatch, out, **options):
    with crash_at(step, StoryDataset, monkeypatch):
        train_stories(out, **{"steps": 30, "save_every": 7} | options)


def resume(out, **options):
    return run_training(StoryOptions(out=out, resume=True, **options))


def test_train_and_record_metrics(story_run):
    rows = story_run.metrics()
    assert [row["step"] for row in rows] == list(range(1, 31))
    assert rows[-1]["validation_loss"] == story_run.record.validation["loss"] < rows[0]["loss"] - 1
    assert story_run.record == Run.open(story_run.directory).record
    assert "model-written" in story_run.record.data["origin"]
    assert "--steps 30" in (story_run.directory / "README.md").read_text()


@pytest.mark.parametrize(
    ("recipe", "saved"),
    [
        ("tuned", {"tokens", "unembedding"}),
        ("tables", {"tokens", "tables", "unembedding"}),
        ("paper", {"tokens", "positions", "unembedding"}),
    ],
)
def test_short_run_stores_only_embeddings(tmp_path, recipe, saved):
    run = train_stories(tmp_path, steps=3, recipe=recipe)
    assert {name.split(".")[0] for name in weights(tmp_path)} == saved
    assert torch.equal(run.load_network().tokens, weights(tmp_path)["tokens"])


@pytest.mark.parametrize(
    "options",
    [{}, {"body": "trained"}, {"body": "trained", "recipe": "paper"}, {"precision": "bf16"}],
)
def test_resumed_equals_uninterrupted(tmp_path, monkeypatch, options):
    whole = train_stories(tmp_path / "whole", steps=30, **options)
    interrupt(17, monkeypatch, tmp_path / "broken", **options)
    resumed = resume(tmp_path / "broken")
    assert_same_weights(whole.directory, resumed.directory)
    assert [row["loss"] for row in resumed.metrics()] == [row["loss"] for row in whole.metrics()]


def test_restart_unsaved_run(tmp_path, monkeypatch, story_run):
    interrupt(3, monkeypatch, tmp_path)
    assert_same_weights(resume(tmp_path).directory, story_run.directory)


@pytest.mark.parametrize(
    "damage",
    [
        lambda b: b[:-50],
        lambda b: b[:-50] + b"x" * 50,
        lambda b: b"",
        lambda b: b.replace(b'"step":"21"', b'"step":"22"'),
    ],
)
def test_corrupt_checkpoint_fallback(tmp_path, monkeypatch, story_run, caplog, damage):
    interrupt(25, monkeypatch, tmp_path)
    older, newest = sorted(tmp_path.glob("checkpoints/step-*"))
    assert older.name == "step-000000014.safetensors"
    newest.write_bytes(damage(newest.read_bytes()))
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write('{"step": 2')
    assert_same_weights(resume(tmp_path).directory, story_run.directory)
    assert "is damaged" in caplog.text


def test_reject_restart_without_checkpoints(tmp_path, monkeypatch):
    interrupt(17, monkeypatch, tmp_path)
    shutil.rmtree(tmp_path / "checkpoints")
    with pytest.raises(UserError, match="no intact checkpoint"):
        resume(tmp_path)


def test_nan_preserves_last_checkpoint(tmp_path, monkeypatch, story_run):
    step = Trainer.step

    def inject_nan(trainer, batch, now):
        if now == 16:
            trainer.network.unembedding.data[0] = torch.nan
        return step(trainer, batch, now)

    with monkeypatch.context() as patch, pytest.raises(UserError, match=r"NaN at step 17.*step 14"):
        patch.setattr(Trainer, "step", inject_nan)
        train_stories(tmp_path, steps=30, save_every=7)
    assert all(weight.isfinite().all() for weight in weights(tmp_path).values())
    assert_same_weights(resume(tmp_path).directory, story_run.directory)


def test_report_divergent_learning_rate(tmp_path):
    with pytest.raises(UserError, match="NaN"):  # each step's decay multiplies the weights by -99
        train_stories(tmp_path, steps=100, learning_rate=1000, recipe="paper", body="trained")


def test_reject_nonempty_run_directory(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(UserError, match="already exists"):
        train_stories(tmp_path, steps=3)
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


def test_lock_run_directory(tmp_path, monkeypatch):
    interrupt(8, monkeypatch, tmp_path)
    with (
        FileLock(tmp_path / "checkpoints/.lock"),
        pytest.raises(UserError, match="Another process"),
    ):
        resume(tmp_path)


def test_resume_reports_config_differences(tmp_path, monkeypatch):
    text, out = tmp_path / "stories.txt", tmp_path / "run"
    shutil.copy(SAMPLE_FILE, text)
    interrupt(8, monkeypatch, out, data=str(text))
    with pytest.raises(UserError, match="--width is 32 but was 16; --seed is 1 but was 0"):
        resume(out, width=32, seed=1)
    moved = shutil.copy(text, tmp_path / "moved.txt")
    text.write_text(text.read_text() + " The end.")
    with pytest.raises(UserError, match="the data differs"):
        resume(out)
    assert resume(out, data=str(moved), width=16).record.finished


def test_resume_preserves_tokenizer(tmp_path, monkeypatch, story_run):
    interrupt(8, monkeypatch, tmp_path / "run")
    fit = Tokenizer.fit
    monkeypatch.setenv("RANDOMBODY_CACHE", str(tmp_path / "empty"))
    monkeypatch.setattr(Tokenizer, "fit", lambda texts, size: fit(map(str.upper, texts), size))
    assert_same_weights(resume(tmp_path / "run").directory, story_run.directory)


@pytest.mark.parametrize("hub_is_down", [False, True])
def test_resume_with_legacy_text_repair(tmp_path, monkeypatch, hub_is_down):
    def unreachable(*_, **__):
        raise HubUnreachableError("The Hub does not answer.")

    text, mis_decoded_hair_space = tmp_path / "stories.txt", "\u200a".encode().decode("cp1252")
    text.write_text(SAMPLE_FILE.read_text().replace(", ", f",{mis_decoded_hair_space}"), "utf-8")
    with monkeypatch.context() as patch:
        prepare = partial(prepare_corpus, rule=get_legacy_split_rules()[1])
        patch.setattr(loading, "prepare_corpus", lambda *args: prepare(*args[:3]))
        interrupt(3, monkeypatch, tmp_path / "run", data=str(text), steps=4, save_every=2)
    new_run = train_stories(tmp_path / "new", data=str(text), steps=1)
    if hub_is_down:
        monkeypatch.setattr(loading, "find_data", unreachable)
    resumed = resume(tmp_path / "run").record
    assert resumed.finished
    assert resumed.data["fingerprint"] != new_run.record.data["fingerprint"]


def test_threads_respect_cpu_quota(tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "CPU_QUOTA", tmp_path / "cpu.max")
    (tmp_path / "cpu.max").write_text("50000 100000")
    assert machine.count_process_cores() == 1


def test_step_timing_preserves_weights(tmp_path, monkeypatch, story_run):
    timed = trainer.count_steps_in_budget
    monkeypatch.setattr(
        trainer, "count_steps_in_budget", lambda *arguments: timed(*arguments) and 30
    )
    assert train_stories(tmp_path, minutes=0.01).record.settings["steps"] == 30
    assert_same_weights(tmp_path, story_run.directory)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"width": 10**6, "body": "trained"}, "GB of memory"),
        ({"accumulate": 5}, "cannot be split 5 ways"),
        ({"minutes": 1}, "not both"),
        ({"context": 60_000}, "lower --context"),
    ],
)
def test_reject_infeasible_run_without_output(tmp_path, options, message):
    with pytest.raises(UserError, match=message):
        train_stories(tmp_path / "run", steps=3, **options)
    assert not (tmp_path / "run").exists()


def test_use_named_tokenizer(tmp_path, story_run):
    train_stories(
        tmp_path, steps=1, vocab_size=None, max_documents=9, tokenizer=str(story_run.directory)
    )
    ours, theirs = (
        json.loads((f / "tokenizer.json").read_bytes()) for f in (tmp_path, story_run.directory)
    )
    assert ours == theirs


@pytest.mark.parametrize("writes", range(4))
def test_reuse_directory_after_disk_full(tmp_path, monkeypatch, story_run, writes):
    left, fsync = iter(range(writes)), files.os.fsync

    def fill_disk(file):
        if next(left, None) is None:
            raise OSError(28, "No space left on device")
        fsync(file)

    with monkeypatch.context() as patch, pytest.raises(UserError, match="No space left"):
        patch.setattr(files.os, "fsync", fill_disk)
        train_stories(tmp_path, steps=30)
    if (tmp_path / "config.json").exists():
        resume(tmp_path)
    else:
        (tmp_path / ".config.json.partial").write_text("{")  # as a kill would leave it
        with pytest.raises(UserError, match="Start it again without --resume"):
            resume(tmp_path)
        train_stories(tmp_path, steps=30)
    assert_same_weights(tmp_path, story_run.directory)
