"""`--body both` and `--epochs`."""

import json
import math
import shutil
import signal
import subprocess

import pytest
import torch

import randombody
from app.registry import get_default_pair, load_registry
from lm.errors import TrainingInterrupted, UserError
from lm.runs import Run
from lm.stories.dataset import StoryDataset
from lm.training import trainer
from lm.training.step import Trainer
from tests.support import (
    SMALL_TASK,
    TINY,
    TINY_STORIES,
    Crash,
    assert_same_weights,
    flags,
    launch,
    train_stories,
    weights,
)

BODIES = ("random", "trained")
STEPS = 6
PAIR = TINY_STORIES | {"body": "both", "steps": STEPS, "body_learning_rate": 0.007}


@pytest.fixture(scope="module")
def pair_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("runs") / "pair"
    models = randombody.train(**PAIR, out=directory)
    assert tuple(model.run.record.model.body for model in models) == BODIES
    return directory


def test_pair_equals_two_separate_runs(pair_directory, tmp_path):
    train_stories(tmp_path / "random", steps=STEPS)
    train_stories(tmp_path / "trained", steps=STEPS, body="trained", body_learning_rate=0.007)
    for body in BODIES:
        assert_same_weights(pair_directory / body, tmp_path / body)


@pytest.mark.parametrize("stop_index", [1, STEPS, STEPS + 3])
@pytest.mark.parametrize("error_class", [Crash, TrainingInterrupted])
def test_resume_pair_with_only_out(pair_directory, tmp_path, monkeypatch, stop_index, error_class):
    """A stop at `STEPS` comes after the random body's last step and before the twin's first."""
    step, call_count = Trainer.step, 0

    def interrupt_step(*arguments):
        nonlocal call_count
        call_count += 1
        if error_class is Crash and call_count > stop_index:
            raise Crash
        if error_class is TrainingInterrupted and call_count == stop_index:
            signal.raise_signal(signal.SIGTERM)
        return step(*arguments)

    with monkeypatch.context() as patch, pytest.raises(error_class) as raised:
        patch.setattr(Trainer, "step", interrupt_step)
        randombody.train(**PAIR, out=tmp_path)
    assert error_class is Crash or str(raised.value).endswith(f"--resume --out {tmp_path}")
    randombody.train(resume=True, out=tmp_path)
    for body in BODIES:
        assert_same_weights(pair_directory / body, tmp_path / body)


def test_print_scores_stories_and_demo_command(pair_directory, cli):
    status, output, _ = cli("train-lm", *flags(**PAIR, out=pair_directory), "--resume")
    assert status == 0
    assert all(f"Validation ({body} body)" in output for body in BODIES)
    assert output.count("Once upon a time") == 2
    assert output.endswith(f"randombody demo {pair_directory}\n")


@pytest.mark.parametrize(
    "words",
    [
        "train-lm --data sample --vocab-size 300 --minutes 2 --without monarch",
        "train-lm --data sample --vocab-size 300 --epochs 2 --recipe tables",
        "train-lm --data sample --vocab-size 300 --steps 2 --recipe paper",
        "train-synthetic --task addition --train tokens unembedding",
        "train-synthetic --task dyck --architecture lstm",
        "train-synthetic --task dyck --architecture state-space",
        "train-synthetic --task dyck --architecture attention-only",
    ],
)
def test_print_config_shares_shape_and_steps(words, cli, small_test_sets):
    def get_shape(config):
        sizes = [config["model"][name] for name in ("width", "layers", "heads", "context")]
        return [*sizes, config["batch_size"], config["steps"]]

    status, output, errors = cli(*words.split(), "--body", "both", "--print-config")
    assert status == 0, errors
    random, trained = (json.loads(output)[body] for body in BODIES)
    assert random == json.loads(cli(*words.split(), "--body", "random", "--print-config")[1])
    assert get_shape(random) == get_shape(trained)
    assert "body" in trained["model"]["trained"]


@pytest.mark.parametrize(
    ("words", "expected"), [("", 0.003 * 48 / 128), ("--body-learning-rate 0.01", 0.01)]
)
def test_twin_body_learning_rate_scales_with_width(words, expected, cli, small_test_sets):
    command = f"train-synthetic --task dyck --body both --print-config {words}"
    trained = json.loads(cli(*command.split())[1])["trained"]
    assert trained["optimizer"]["body_rate"] == pytest.approx(expected)


def test_resume_task_pair_with_only_out(tmp_path):
    randombody.train(**SMALL_TASK, body="both", steps=2, out=tmp_path)
    random, trained = (model.run.record for model in randombody.train(resume=True, out=tmp_path))
    assert random.model.mlp_width == trained.model.mlp_width
    assert (random.model.body, trained.model.body) == BODIES


def test_minutes_cover_both_models(tmp_path, monkeypatch):
    """The clock is simulated: a step takes 1 s with a random body, and 3 s with a trained one."""
    step, clock = Trainer.step, [0.0]

    def charge_step(self, *arguments):
        clock[0] += 3 if self.config.model.body == "trained" else 1
        return step(self, *arguments)

    monkeypatch.setattr(Trainer, "step", charge_step)
    fake_time = type("Clock", (), {"perf_counter": lambda: clock[0]})
    monkeypatch.setattr("lm.training.time_budget.time", fake_time)
    random, trained = randombody.train(**PAIR | {"steps": None}, minutes=1, out=tmp_path)
    assert random.run.record.steps == trained.run.record.steps
    assert clock[0] == 60


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lora": 2}, "--lora contradicts"),
        ({"train": "mlp"}, "--train mlp contradicts"),
        ({"without": "body"}, "--without body contradicts"),
        ({"match_recipe": "random"}, "--match-recipe contradicts"),
        ({"init_from": "stories-random"}, "--init-from contradicts"),
        ({"architecture": "universal-sparse"}, "always frozen"),
        ({"epochs": 1}, "--steps or --epochs, not both"),
        ({"resume": True}, "Cannot resume"),
    ],
)
def test_refuse_contradicting_options(tmp_path, options, message):
    with pytest.raises(UserError, match=message):
        randombody.train(**PAIR | options, out=tmp_path)
    assert not any(tmp_path.iterdir())


def test_refuse_existing_pair_and_sweep(pair_directory, tmp_path):
    with pytest.raises(UserError, match="Add --resume"):
        randombody.train(**PAIR, out=pair_directory)
    with pytest.raises(UserError, match="body=random,trained"):
        randombody.sweep({"seed": [0, 1]}, **PAIR, out=tmp_path)


def test_commands_accept_pair_directory(pair_directory, tmp_path, cli):
    expected = ["pair-random", "pair-trained"]
    assert get_default_pair(load_registry([str(pair_directory)])) == expected
    output = cli("compare", pair_directory, "--out", tmp_path / "curves.png")[1]
    assert all(str(pair_directory / body) in output for body in BODIES)
    cli("deploy", "you/demo", pair_directory, "--dry-run", tmp_path / "space")
    assert sorted(path.name for path in (tmp_path / "space/models").iterdir()) == expected
    assert "is a pair of runs" in cli("generate", pair_directory)[2]


def test_story_epochs_set_steps(tmp_path, monkeypatch):
    jobs = []
    monkeypatch.setattr(
        "lm.stories.training.train", lambda job: jobs.append(job) or trainer.train(job)
    )
    record = train_stories(tmp_path, epochs=0.5, batch_size=16).record
    dataset = jobs[0].dataset
    assert isinstance(dataset, StoryDataset)
    assert record.step == pytest.approx(0.5 * len(dataset.corpus.train) / (16 * 32), abs=1)
    assert Run.open(tmp_path).record.settings["epochs"] == 0.5
    assert "--epochs" not in (tmp_path / "README.md").read_text()  # its command has --steps


def test_epochs_need_table_of_pairs(tmp_path):
    table = tmp_path / "sums.csv"
    table.write_text("".join(f"{a}+{b},{a + b}\n" for a in range(6) for b in range(6)))
    models = randombody.train(**TINY, pairs=table, body="both", epochs=2, out=tmp_path / "pair")
    for model in models:
        assert model.run.record.step == math.ceil(2 * len(model.task.table.train) / 4)
    with pytest.raises(UserError, match="--epochs needs"):
        randombody.train(**SMALL_TASK, epochs=1, out=tmp_path / "task")


@pytest.mark.slow
def test_train_and_resume_pair_in_two_processes(tmp_path):
    out, options = tmp_path / "pair", PAIR | {"optimizer": "adamw"}
    command = launch("train_lm.py", *flags(**options, out=out), processes=2)
    assert subprocess.check_output(command, text=True).count("To open them") == 1
    randombody.train(**options, out=tmp_path / "one")
    for body in BODIES:
        assert Run.open(out / body).record.num_processes == 2
        expected = weights(tmp_path / "one" / body)
        torch.testing.assert_close(weights(out / body), expected, rtol=0, atol=2e-3)

    # Mark the twin as unfinished, so that it resumes from its checkpoint before the last step.
    shutil.copytree(out / "trained", tmp_path / "uninterrupted")
    config = out / "trained/config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"validation": {}}))
    subprocess.run(launch("train_lm.py", "--resume", "--out", out, processes=2), check=True)
    assert Run.open(out / "trained").record.finished
    assert_same_weights(out / "trained", tmp_path / "uninterrupted")
