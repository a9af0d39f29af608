"""A sweep or a resumed run never takes runs of other code, parents or settings for the same."""

import json
import shutil

import pytest

import randombody
from randombody import UserError
from randombody.sweeps import summarize_over_seeds
from synthetic.dataset import TaskDataset
from tests.randombody.test_sweeps import QUICK, read_table
from tests.support import TINY, assert_same_weights, crash_at, extract_code

pytestmark = pytest.mark.usefixtures("small_test_sets")
SORTING = extract_code("docs/your-own-task.md")[0].replace("np.sort(digits)", "arrange(digits)")
SORTING += "\ndef arrange(digits):\n    return np.sort(digits)\n"


def test_refuse_edited_task_helper_and_accept_moved_file(tmp_path):
    file, moved = tmp_path / "task.py", tmp_path / "moved.py"
    options = TINY | {"steps": 1, "out": tmp_path / "sweep"}
    file.write_text(SORTING)
    (row,) = randombody.sweep({"seed": [0]}, task=f"{file}:Sorting", **options)
    moved.write_text("# a comment\n" + SORTING.replace("arrange", "order"), newline="\r\n")
    assert randombody.sweep({"seed": [0]}, task=f"{moved}:Sorting", **options) == [row]

    file.write_text(SORTING.replace("np.sort(digits)", "np.sort(digits) // 2"))
    with pytest.raises(UserError, match="Sorting generates other problems"):
        randombody.train(task=f"{file}:Sorting", out=row["run"], resume=True)
    with pytest.raises(UserError, match="Sorting generates other problems"):
        randombody.sweep({"seed": [0]}, task=f"{file}:Sorting", **options)
    randombody.sweep({"seed": [1]}, task=f"{file}:Sorting", **options)
    assert len({row["fingerprints.task"] for row in read_table(options["out"])}) == 2


def test_resume_format_5_run_with_source_hash(tmp_path, monkeypatch):
    (tmp_path / "task.py").write_text(SORTING)
    options = TINY | {"task": f"{tmp_path}/task.py:Sorting", "steps": 4, "save_every": 2}
    randombody.train(**options, out=tmp_path / "whole")
    with crash_at(3, TaskDataset, monkeypatch):
        randombody.train(**options, out=tmp_path / "resumed")
    path = tmp_path / "resumed/config.json"
    old_fields = {"format_version": 5, "fingerprints": {"task": "0123456789abcdef"}}
    path.write_text(json.dumps(json.loads(path.read_text()) | old_fields))
    randombody.train(**options, out=tmp_path / "resumed", resume=True)
    assert_same_weights(tmp_path / "whole", tmp_path / "resumed")


def test_sweep_shows_edited_body_and_not_its_seed_or_width(tmp_path):
    source = extract_code("docs/your-own-body.md")[0]
    (file := tmp_path / "body.py").write_text(source)
    options = QUICK | {"architecture": f"{file}:Convolutions", "out": tmp_path / "sweep"}
    del options["width"]
    rows = randombody.sweep({"width": [16, 32], "seed": [0, 1]}, **options)
    assert not any("fingerprints.architecture" in row for row in rows)
    file.write_text(source.replace("return norm(x)", "return 2 * norm(x)"))
    randombody.sweep({"width": [16], "seed": [2]}, **options)
    narrow = [row for row in read_table(options["out"]) if row["width"] == "16"]
    first, second, edited = (row["fingerprints.architecture"] for row in narrow)
    assert first == second != edited


@pytest.mark.parametrize("option", ["init_from", "body_from"])
def test_reject_replaced_parent(tmp_path, option):
    parent = randombody.train(**QUICK, out=tmp_path / "parent").run.directory
    options = QUICK | {option: parent, "out": tmp_path / "sweep"}
    rows = randombody.sweep({"seed": [0]}, **options)
    assert randombody.sweep({"seed": [0]}, **options) == rows
    shutil.rmtree(parent)
    randombody.train(**QUICK, seed=1, out=parent)
    with pytest.raises(UserError, match="parent has other weights"):
        randombody.sweep({"seed": [0]}, **options)


def test_report_differing_rows_separately(tmp_path):
    fixed = QUICK | {"out": tmp_path}
    randombody.sweep({"seed": [0]}, **fixed, learning_rate=0.5)
    randombody.sweep({"seed": [1]}, **fixed | {"steps": 2})
    randombody.sweep({"seed": [2]}, **fixed | {"steps": 2})
    shown = [(row["steps"], row["learning_rate"]) for row in read_table(tmp_path)]
    assert shown == [("1", "0.5"), ("2", "none"), ("2", "none")]
    rows = randombody.sweep({"seed": [0, 1, 2]}, **fixed | {"steps": None})
    summary = summarize_over_seeds(rows)
    assert [list(row.items())[:3] for row in summary] == [
        [("steps", "1"), ("learning_rate", "0.5"), ("seeds", "1")],
        [("steps", "2"), ("learning_rate", "none"), ("seeds", "2")],
    ]


def test_text_sweep_requires_budget(tmp_path):
    with pytest.raises(UserError, match="needs --steps"):
        randombody.sweep({"body": ["random", "trained"]}, data="sample", out=tmp_path)
