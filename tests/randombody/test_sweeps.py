import csv
import json
import re
import shutil
import signal
from contextlib import contextmanager

import pytest

import randombody
from lm import files
from lm.errors import TrainingInterrupted
from randombody import UserError
from synthetic.dataset import TaskDataset
from tests.support import TINY_STORIES, assert_same_weights

FIXED = {"task": "dyck", "set": {"pairs": 6}, "heads": 2, "batch_size": 4, "steps": 4, "threads": 1}
GRID = {"width": [4, 8], "seed": [0, 1]}
# One step, and a test set of a few dozen problems.
QUICK = {"task": "modular", "set": {"modulus": 23}, "width": 8, "heads": 2, "batch_size": 4}
QUICK |= {"steps": 1, "threads": 1}


def read_table(directory):
    with (directory / "sweep.csv").open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


@contextmanager
def fail_at(monkeypatch, error, step=0):
    """Raise `error` once, when a run first asks for the batch of this step."""
    batch, pending = TaskDataset.batch, [error]

    def fail_batch(self, current_step, steps):
        if current_step == step and pending:
            raise pending.pop()
        return batch(self, current_step, steps)

    with monkeypatch.context() as patch:
        patch.setattr(TaskDataset, "batch", fail_batch)
        yield


@pytest.mark.slow
def test_resumed_sweep_matches_single_runs(tmp_path, monkeypatch):
    with fail_at(monkeypatch, KeyboardInterrupt(), step=2), pytest.raises(KeyboardInterrupt):
        randombody.sweep(GRID, **FIXED, out=tmp_path / "sweep")
    rows = randombody.sweep(GRID, **FIXED, out=tmp_path / "sweep")
    assert [(row["width"], row["seed"]) for row in rows] == [(4, 0), (4, 1), (8, 0), (8, 1)]
    alone = randombody.train(**FIXED, width=4, seed=0, out=tmp_path / "alone")
    assert_same_weights(rows[0]["run"], alone.run.directory)
    assert read_table(tmp_path / "sweep") == [{k: str(v) for k, v in row.items()} for row in rows]

    with monkeypatch.context() as patch:
        patch.delattr(TaskDataset, "batch")  # nothing is left to train
        assert randombody.sweep(GRID, **FIXED, out=tmp_path / "sweep") == rows
    with pytest.raises(UserError, match="--lora is 1 but was"):
        randombody.sweep(GRID, **FIXED, lora=1, out=tmp_path / "sweep")


@pytest.mark.slow
def test_cli_seed_summary_after_failure(cli, tmp_path):
    arguments = (
        "sweep width=6,7 seed=0,1,2 scales.query-key=0 train=tokens+mlp --task dyck --heads 2"
    )
    status, out, stderr = cli(
        *arguments.split(), "--set", "pairs=6", "--steps", 2, "--out", tmp_path
    )
    assert status == 2
    assert "3 of 6 runs failed. --width 7 must be a multiple" in stderr.splitlines()[-1]
    runs = sorted(path.parent for path in tmp_path.glob("*/config.json"))
    models = [randombody.load(run) for run in runs]
    assert {model.network.config.trained for model in models} == {("tokens", "mlp")}
    assert {model.network.config.scales.query_key for model in models} == {0}
    low, middle, high = sorted(model.run.record.validation["loss"] for model in models)
    assert out.splitlines()[1].endswith(f"{middle:.4f} ({low:.4f}–{high:.4f})")

    figure = tmp_path / "curves.svg"
    status, out, _ = cli("compare", *sorted(tmp_path.iterdir()), "stories-random", "--out", figure)
    assert (status, len(out.split("\n\n")[0].splitlines())) == (0, 5)
    assert f"{models[0].run.record.validation['loss']:.4f}" in out.splitlines()[1]
    assert all(str(name) in figure.read_text() for name in (*runs, "stories-random"))


@pytest.mark.parametrize(
    ("grid", "message"),
    [
        ({}, "Give a grid"),
        ({"seed": range(10**12)}, "from 1 to 1,000 points"),
        ({"seed": 3}, "needs a list of values"),
        ({"seed": [1, 1]}, "the same value twice"),
        ({"steps": [1]}, "set for the whole sweep"),
        ({"width": [4, 0]}, "width .* not 0"),
        ({"depth.x": [1]}, "no option 'depth.x'"),
    ],
)
def test_reject_invalid_grid_before_training(tmp_path, grid, message):
    with pytest.raises(UserError, match=message):
        randombody.sweep(grid, **FIXED, out=tmp_path / "sweep")
    assert not any(tmp_path.iterdir())


def test_continue_after_run_exception(tmp_path, monkeypatch):
    with fail_at(monkeypatch, ZeroDivisionError("a bug")):
        rows = randombody.sweep({"seed": [0, 1]}, **QUICK, out=tmp_path)
    assert [row.get("error") for row in rows] == ["ZeroDivisionError: a bug.", None]
    assert [row["error"] for row in read_table(tmp_path)] == ["ZeroDivisionError: a bug.", ""]
    assert rows[1]["loss"] == randombody.load(rows[1]["run"]).run.record.validation["loss"]

    randombody.sweep({"seed": [0, 1]}, **QUICK, out=tmp_path)
    assert not any("error" in row for row in read_table(tmp_path))


def test_stop_sweep_on_signal(tmp_path, monkeypatch):
    with (
        fail_at(monkeypatch, TrainingInterrupted("stopped", signal.SIGTERM)),
        pytest.raises(TrainingInterrupted),
    ):
        randombody.sweep({"seed": [0, 1]}, **QUICK, out=tmp_path)
    assert not (tmp_path / "seed-1").exists()


@pytest.mark.slow
def test_keep_rows_of_previous_calls(tmp_path, monkeypatch):
    randombody.sweep({"seed": [0, 1]}, **QUICK, out=tmp_path)
    first = read_table(tmp_path)
    with fail_at(monkeypatch, KeyboardInterrupt()), pytest.raises(KeyboardInterrupt):
        randombody.sweep({"seed": [0, 2, 1]}, **QUICK, out=tmp_path)
    assert read_table(tmp_path) == first

    (row,) = randombody.sweep({"seed": [2]}, **QUICK, out=tmp_path)
    assert read_table(tmp_path) == [*first, {name: str(value) for name, value in row.items()}]

    (tmp_path / "sweep.csv").write_text("my;notes\n1;2\n")
    with pytest.raises(UserError, match="not the table that the sweep wrote"):
        randombody.sweep({"seed": [2]}, **QUICK, out=tmp_path)
    assert (tmp_path / "sweep.csv").read_text() == "my;notes\n1;2\n"


def test_reject_concurrent_sweep_in_directory(tmp_path, monkeypatch):
    batch, errors = TaskDataset.batch, []

    def start_second_sweep(self, step, steps):
        monkeypatch.setattr(TaskDataset, "batch", batch)
        with pytest.raises(UserError) as caught:
            randombody.sweep({"seed": [0, 1]}, **QUICK, out=tmp_path)
        errors.append(str(caught.value))
        return batch(self, step, steps)

    monkeypatch.setattr(TaskDataset, "batch", start_second_sweep)
    randombody.sweep({"seed": [0]}, **QUICK, out=tmp_path)
    assert errors == [f"Another sweep is running in {tmp_path}."]
    assert [(row["seed"], row.get("error")) for row in read_table(tmp_path)] == [("0", None)]


def test_escape_formulas_in_table(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    values = ["=1+2", "+A1", "@SUM(A1)", "-2+3", "-1e-05", "23"]  # only the last is a valid size
    for _ in range(2):  # the second call reads the table and writes it again
        rows = randombody.sweep({"set.modulus": values}, **QUICK, out="=runs")
        assert [row["set.modulus"] for row in rows] == values
        table = read_table(tmp_path / "=runs")
        expected = ["'=1+2", "'+A1", "'@SUM(A1)", "'-2+3", "-1e-05", "23"]
        assert [row["set.modulus"] for row in table] == expected
        assert all(row["run"].startswith("'=runs") for row in table)


@pytest.mark.slow
def test_unique_runs_for_punctuation_variants(tmp_path):
    stories = [f"Story {n} is about a cat that sat on mat number {n * n}." for n in range(48)]
    path = tmp_path / "stories.txt"
    # 48 documents between the one separator, and 24 between the other.
    pairs = [f"{one}\n%%\n{two}" for one, two in zip(stories[::2], stories[1::2], strict=True)]
    path.write_text("\n%%\n##\n".join(pairs))
    fixed = TINY_STORIES | {"data": path, "steps": 1, "out": tmp_path / "sweep"}

    rows = [randombody.sweep({"separator": [sep]}, **fixed)[0] for sep in ("%%", "##")]
    counts = [randombody.load(row["run"]).run.record.data["counts"] for row in rows]
    assert [count["train"] + count["validation"] for count in counts] == [48, 24]
    rows[0]["data.fingerprint"] = randombody.load(rows[0]["run"]).run.record.data["fingerprint"]
    assert randombody.sweep({"separator": ["##"]}, **fixed) == rows[1:]
    assert randombody.sweep({"separator": ["##", "%%"]}, **fixed) == rows[::-1]


def test_resume_manifest_without_table(tmp_path, monkeypatch):
    rows = randombody.sweep({"seed": [0]}, **QUICK, out=tmp_path)
    options = {"width": 8, "heads": 2, "batch_size": 4, "steps": 1, "seed": 0}
    options |= {"task": "modular", "set": ["modulus=23"]}
    (tmp_path / "sweep.json").write_text(json.dumps({"seed-0": options}))
    (tmp_path / "sweep.csv").unlink()
    (tmp_path / ".sweep.lock").unlink(missing_ok=True)
    with monkeypatch.context() as patch:
        patch.delattr(TaskDataset, "batch")  # nothing is left to train
        assert randombody.sweep({"seed": [0]}, **QUICK, out=tmp_path) == rows
    assert randombody.sweep({"seed": [0, 1]}, **QUICK, out=tmp_path)[:1] == rows
    assert [row["seed"] for row in read_table(tmp_path)] == ["0", "1"]


@pytest.mark.slow
def test_resume_sweep_with_deleted_parent(tmp_path, monkeypatch):
    parent = randombody.train(**QUICK, out=tmp_path / "parent").run.directory
    fixed = {"init_from": parent, "steps": 3, "threads": 1}  # the task is the parent's
    expected = randombody.train(**fixed, seed=1, out=tmp_path / "uninterrupted")
    with fail_at(monkeypatch, KeyboardInterrupt(), step=2), pytest.raises(KeyboardInterrupt):
        randombody.sweep({"seed": [1, 2]}, **fixed, out=tmp_path / "sweep")

    shutil.rmtree(parent)
    resumed, never_started = randombody.sweep({"seed": [1, 2]}, **fixed, out=tmp_path / "sweep")
    assert_same_weights(resumed["run"], expected.run.directory)
    assert f"{parent} is neither a run directory" in never_started["error"]


def parse_differences(text):
    """Return the indented "name: values" lines of a command's output, by name."""
    return dict(re.findall(r"^  ([\w.]+): (.*)$", text, re.MULTILINE))


@pytest.mark.slow
def test_list_differences_outside_grid(cli, tmp_path):
    fixed = "--task addition --set digits=3 --batch-size 4 --steps 1 --threads 1 --heads 2"
    fixed = [*fixed.split(), "--width", 8, "--out", tmp_path]
    status, _, stderr = cli("sweep", "body=random,trained", "seed=0,1", *fixed)
    assert status == 0

    random, trained = (
        json.loads((tmp_path / f"body-{body}_seed-0/config.json").read_text())
        for body in ("random", "trained")
    )
    expected = {}
    for prefix, one, other in [
        ("model", random["model"], trained["model"]),
        ("model.scales", random["model"]["scales"], trained["model"]["scales"]),
        ("optimizer", random["optimizer"], trained["optimizer"]),
    ]:
        for key in one.keys() - {"scales", "trained"}:
            if one[key] != other[key]:
                expected[f"{prefix}.{key}".replace("_rate", "_learning_rate")] = (
                    one[key],
                    other[key],
                )
    listed = parse_differences(stderr)
    assert listed.keys() == expected.keys()
    before, after = expected["model.scales.attention_out"]
    line = listed["model.scales.attention_out"]
    assert line == f"{before:g} (body=random); {after:g} (body=trained)"

    stderr = cli("sweep", "seed=0,1", "scales.query-key=0,2", *fixed)[2]
    assert "settings also differ" not in stderr


def test_compare_lists_differing_settings(cli, tmp_path, story_run):
    other = shutil.copytree(story_run.directory, tmp_path / "other")
    config = json.loads((other / "config.json").read_text())
    weight_decay = config["optimizer"]["weight_decay"]
    config["optimizer"]["weight_decay"] = 7.5
    config["settings"] |= {"precision": "bf16", "save_every": 1}
    config |= {"seconds": 99.0, "validation": {"loss": 1.0}}  # results are not settings
    (other / "config.json").write_text(json.dumps(config))

    stdout = cli("compare", story_run.directory, other, "--out", tmp_path / "curves.svg")[1]
    assert parse_differences(stdout) == {
        "optimizer.weight_decay": f"{weight_decay:g} ({story_run.directory}); 7.5 ({other})",
        "settings.precision": f"fp32 ({story_run.directory}); bf16 ({other})",
    }


def test_unique_runs_for_same_parent_basename(tmp_path):
    parents = [randombody.train(**QUICK, seed=n, out=tmp_path / f"{n}/model") for n in (0, 1)]
    rows = randombody.sweep({"body_from": parents}, **QUICK, out=tmp_path / "sweep")
    digests = [randombody.load(row["run"]).body_digest for row in rows]
    assert digests == [parent.body_digest for parent in parents]


def test_extending_sweep_keeps_user_columns_and_rows(tmp_path, monkeypatch):
    randombody.sweep({"seed": [0]}, **QUICK, out=tmp_path)
    path, batch = tmp_path / "sweep.csv", TaskDataset.batch
    header, row = path.read_text().splitlines()
    path.write_text(f"notes,{header},empty\n- good,{row},\nfirst\nsecond\n")

    def edit_during_training(self, step, steps):
        path.write_text(path.read_text().replace("good", "best"))
        return batch(self, step, steps)

    monkeypatch.setattr(TaskDataset, "batch", edit_during_training)
    rows = randombody.sweep({"seed": [0, 1]}, **QUICK, out=tmp_path)
    assert path.read_text().splitlines()[:2] == [f"notes,{header},empty", f"- best,{row},"]
    cells = [(row["notes"], row["seed"]) for row in read_table(tmp_path)]
    assert cells == [("- best", "0"), ("first", ""), ("second", ""), ("", "1")]
    assert "notes" not in rows[0]


def test_sweep_continues_while_table_is_locked(tmp_path, monkeypatch):
    randombody.sweep({"seed": [0]}, **QUICK, out=tmp_path)
    rename = files._rename_with_retries

    def rename_unless_locked(source, target):
        if target.name in ("sweep.csv", "sweep.png"):
            raise PermissionError(13, "Permission denied")
        rename(source, target)

    with monkeypatch.context() as patch:
        patch.setattr(files, "_rename_with_retries", rename_unless_locked)
        rows = randombody.sweep({"seed": [1, 2]}, **QUICK, out=tmp_path)
    assert [row.get("error") for row in rows] == [None, None]
    assert randombody.sweep({"seed": [1, 2]}, **QUICK, out=tmp_path) == rows
    assert [row["seed"] for row in read_table(tmp_path)] == ["0", "1", "2"]
