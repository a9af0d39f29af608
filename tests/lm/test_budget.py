"""What `--minutes` and `--steps` choose, and `--print-config`."""

import json
import shlex
import subprocess
from dataclasses import replace
from types import SimpleNamespace

import pytest

from lm.card import format_train_command
from lm.errors import UserError
from lm.runs import Run
from lm.stories.budget import choose_batch_size
from lm.stories.dataset import StoryDataset
from lm.stories.training import merge_story_options, resolve_story_config
from lm.training import time_budget
from lm.training.options import StoryOptions
from lm.training.parent import open_parent
from lm.training.pretrained import get_previous_run
from lm.training.step import Trainer
from randombody.catalog import find_model_dir
from tests.support import TINY_STORIES, assert_same_weights, crash_at, flags, launch, train_stories

FREE_SHAPE = {"width": None, "heads": None, "batch_size": None}


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, (512, 16, 50_000)),
        ({"minutes": 1}, (128, 16, 50_000)),
        ({"minutes": 30}, (768, 16, 200_000)),
        ({"minutes": 30, "body": "trained"}, (256, 16, 200_000)),
        ({"minutes": 30, "recipe": "tables"}, (256, 16, 200_000)),
        ({"minutes": 600}, (1024, 64, 0)),
        ({"minutes": 1, "width": 48, "batch_size": 3, "max_documents": 7}, (48, 3, 7)),
        ({"minutes": 1, "accumulate": 20}, (128, 20, 50_000)),
        ({"minutes": 1, "heads": 256}, (None, 16, 50_000)),
        ({"minutes": 1, "recipe": "paper"}, (None, None, 50_000)),
        ({"minutes": 1, "match_recipe": "random"}, (None, None, 50_000)),
        ({"minutes": 1, "architecture": "lstm"}, (None, None, 50_000)),
        ({"epochs": 1}, (None, None, 0)),
        ({"steps": 5}, (None, None, 50_000)),
        ({"steps": 10_000, "batch_size": 32}, (None, 32, 800_000)),  # 82M tokens
    ],
)
def test_defaults_follow_flags_only(options, expected):
    merged = merge_story_options(StoryOptions(**options))
    batch_size = merged.batch_size or choose_batch_size(merged, window_count=10**6)
    assert (merged.width, batch_size, merged.max_documents) == expected


def test_epochs_on_gpu_use_last_budget_row(monkeypatch):
    state = SimpleNamespace(device=SimpleNamespace(type="cuda"), num_processes=1)
    monkeypatch.setattr("lm.stories.budget.get_distributed_state", lambda: state)
    merged = merge_story_options(StoryOptions(epochs=1))
    assert (merged.width, merged.max_documents) == (1024, 0)
    configs = [resolve_story_config(merged, 300, count) for count in (10**5, 2 * 10**7, 5 * 10**8)]
    assert [config.batch_size for config in configs] == [16, 64, 256]


def test_epochs_ignore_parent_document_limit():
    options = StoryOptions(init_from="stories-no-body", epochs=1)
    parent = open_parent(options, find_model_dir)
    assert get_previous_run(parent).record.settings["max_documents"] > 0
    assert merge_story_options(options, parent).max_documents == 0


def test_resume_refuses_recorded_fp16_on_cpu(story_run, monkeypatch):
    monkeypatch.setenv("ACCELERATE_USE_CPU", "true")
    record = replace(story_run.record, settings=story_run.record.settings | {"precision": "fp16"})
    with pytest.raises(UserError, match="fp16 needs a GPU"):
        merge_story_options(StoryOptions(resume=True), Run(story_run.directory, record))


@pytest.mark.parametrize("minutes", [0.5, 4])
def test_timed_run_ends_within_budget(tmp_path, monkeypatch, minutes):
    """The clock is simulated, and validation and basis updates cost far more than a step."""
    clock = [0.0]

    def charge(owner, name, get_seconds):
        function = getattr(owner, name)

        def charged(*arguments, **keywords):
            clock[0] += get_seconds(*arguments, **keywords)
            return function(*arguments, **keywords)

        monkeypatch.setattr(owner, name, charged)

    def get_step_seconds(_, batch, step):
        updates_basis = step + 1 in (3, 5, 11) or step % 20 == 0
        return 0.5 + 0.2 * (batch.sampled is None) + 2 * updates_basis

    def get_validation_seconds(_, dataset, final):
        return 5 if final else 5 / len(dataset.corpus.validation)

    charge(Trainer, "step", get_step_seconds)
    charge(Trainer, "evaluate", get_validation_seconds)
    monkeypatch.setattr(time_budget, "time", type("Clock", (), {"perf_counter": lambda: clock[0]}))
    train_stories(tmp_path, minutes=minutes)
    assert clock[0] == pytest.approx(60 * minutes, rel=0.1)


def test_timed_run_resumes_and_repeats_without_timing(tmp_path, monkeypatch, cli):
    monkeypatch.setattr("lm.training.trainer.count_steps_in_budget", lambda *_: 6)
    with crash_at(4, StoryDataset, monkeypatch):
        train_stories(tmp_path / "timed", minutes=1, **FREE_SHAPE)

    monkeypatch.setattr("lm.training.trainer.count_steps_in_budget", None)
    run = train_stories(tmp_path / "timed", minutes=1, resume=True, **FREE_SHAPE)
    assert (run.record.model.width, run.record.step) == (128, 6)
    card_flags = shlex.split(format_train_command("stories", run.record.settings))[3:]
    cli("train-lm", *card_flags, *flags(threads=1, precision="fp32", out=tmp_path / "again"))
    assert_same_weights(tmp_path / "again", run.directory)


def test_print_config_matches_run_and_writes_nothing(story_run, tmp_path, cli):
    arguments = flags(**TINY_STORIES, steps=30, out=tmp_path / "run")
    status, output, _ = cli("train-lm", *arguments, "--print-config")
    printed, saved = (
        json.loads(output),
        json.loads((story_run.directory / "config.json").read_text()),
    )
    assert printed == {key: saved[key] for key in printed}
    assert (status, printed["model"]["width"], list(tmp_path.iterdir())) == (0, 16, [])


@pytest.mark.slow
def test_two_processes_agree_on_steps(tmp_path):
    command = launch("train_lm.py", *flags(**TINY_STORIES, minutes=0.02, out=tmp_path), processes=2)
    subprocess.run(command, check=True, timeout=300)
    record = Run.open(tmp_path).record
    assert (record.finished, record.num_processes) == (True, 2)
