"""A task from a table: `--pairs`."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import randombody
from randombody import UserError
from synthetic.dataset import TaskDataset
from synthetic.task import PAD
from tests.support import ROOT, TINY, assert_same_weights, crash_at, flags

SUMS = {f"{a}+{b}": str(a + b) for a in range(12) for b in range(5)}
QUICK = TINY | {"steps": 2}


def write_table(path, rows):
    Path(path).write_text("problem,answer\n" + "".join(f"{x},{y}\n" for x, y in rows))
    return str(path)


@pytest.fixture(autouse=True)
def sums_csv(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_table("sums.csv", SUMS.items())


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """A model that has memorised its training pairs, and whose file is gone."""
    directory = tmp_path_factory.mktemp("private")
    path = write_table(directory / "sums.csv", SUMS.items())
    options = TINY | {"width": 32, "batch_size": 32, "steps": 150, "body": "trained"}
    trained = randombody.train(**options, pairs=path, out=directory / "run")
    Path(path).unlink()
    return trained


@pytest.mark.slow
def test_learn_variable_length_answers(model):
    table = model.task.table
    assert (table.train | table.test, len(table.train), len(table.test)) == (SUMS, 54, 6)
    answers = dict(zip(SUMS, model.solve(SUMS), strict=True))
    assert {len(answers[x]) for x in table.train if answers[x] == SUMS[x]} == {1, 2}
    metrics = model.evaluate()
    assert metrics == pytest.approx(model.run.record.validation, abs=1e-4)
    for key, split in (("exact_match", table.test), ("exact_match_train", table.train)):
        assert metrics[key] == np.mean([answers[x] == SUMS[x] for x in split])
    assert metrics["exact_match_train"] > 0.8
    wrong = {(x, answers[x], SUMS[x]) for x in SUMS if answers[x] != SUMS[x]}
    assert set(model.misses(SUMS)) == wrong
    assert model.score("11 + 4").tokens == ["1", "5", "<end>"]

    batch = model.task.training_set(np.random.default_rng(0), 2000, 0)
    seen = {model.task.show_problem(row[row != PAD].tolist()) for row in batch.prompts}
    assert seen == set(table.train)


@pytest.mark.slow
def test_run_commands_without_task_or_file(model, cli):
    directory = model.run.directory
    Path("new.txt").write_text("1+9\n\n2 + 2\n")
    expected = "".join(f"{answer}\n" for answer in model.solve(["1+9", "2+2"]))
    assert cli("solve", directory, "1+9", "2+2") == (0, expected, "")
    assert cli("solve", directory, "--file", "new.txt") == (0, expected, "")
    Path("labelled.txt").write_text("1+9=10\n2+2\n")
    for data in ("labelled.txt", write_table("new.csv", [("1+9", 10), ("2+2", 4)])):
        report = json.loads(cli("evaluate", directory, "--data", data, "--json")[1])
        assert report["exact_match"] == np.mean(np.array(expected.split()) == ["10", "4"])
    assert cli("analyze", directory)[0] == 0

    Path("binary.csv").write_bytes(bytes(range(256)))
    for words, message in [
        (["solve", directory, "--file", "binary.csv"], "Save it as UTF-8"),
        (["score", directory, "1+9"], "The table lacks '1+9'"),
        (["evaluate", directory, "--data", "new.txt"], "new.txt, line 1: The table lacks '1+9'"),
        (["evaluate", directory, "--data", write_table("x.csv", [("2+2", 5)])], "'2+2' has two"),
        (["evaluate", directory, "--set", "test_percent=5"], "no other sizes"),
        (["solve", directory, "2*2"], "never seen the character '*'"),
        (["solve", directory, "100+200"], "must have from 1 to 4"),
    ]:
        status, _, stderr = cli(*words)
        assert (status, stderr.count("\n")) == (2, 1)
        assert message in stderr


@pytest.mark.slow
def test_save_and_deploy_table_without_path(model, cli):
    model.save("copy")
    status, _, stderr = cli(
        "deploy", "me/demo", model.run.directory, "--dry-run", "space", "--with-data"
    )
    assert status == 0 and "all 60 problems and answers" in stderr
    for directory in ("copy", "space/models/run"):
        assert randombody.load(directory).solve(SUMS) == model.solve(SUMS)
    private = str(model.run.directory.parent).encode()
    assert not any(private in path.read_bytes() for path in Path("space/models/run").iterdir())

    table = Path("copy/pairs.json")
    table.write_text(table.read_text().replace('"2+2": "4"', '"2+2": "5"'))
    with pytest.raises(UserError, match=r"pairs\.json is damaged"):
        randombody.load("copy")


@pytest.mark.slow
def test_resume_with_or_without_file(monkeypatch):
    options = TINY | {"steps": 4, "save_every": 1, "pairs": "sums.csv"}
    whole = randombody.train(**options).run.directory
    assert whole == Path("runs/sums-random")
    with crash_at(2, TaskDataset, monkeypatch):
        randombody.train(**options, out="a")
    for copy in "bc":
        shutil.copytree("a", copy)
    write_table("sums.csv", list(SUMS.items())[1:])
    with pytest.raises(UserError, match="the table has changed"):
        randombody.train(**options, out="a", resume=True)
    randombody.train(out="a", resume=True)
    Path("sums.csv").unlink()
    randombody.train(**options, out="b", resume=True)
    randombody.train(pairs=write_table("moved.csv", reversed(SUMS.items())), out="c", resume=True)
    for copy in "abc":
        assert_same_weights(whole, copy)


@pytest.mark.slow
def test_finetune_keeps_symbols_and_disjoint_test_set(model):
    assert randombody.train(init_from=model, steps=1).task.table == model.task.table
    more = write_table("more.csv", [*SUMS.items(), ("100+200", 300), ("7+7", 14)])
    table = randombody.train(init_from=model, steps=1, pairs=more).task.table
    assert table.symbols == model.task.table.symbols
    assert len(table.test) == 6 and not table.test.keys() & model.task.table.train.keys()
    with pytest.raises(UserError, match="line 3: the character '-' was never seen"):
        randombody.train(init_from=model, pairs=write_table("x.csv", [("1+1", 2), ("2-1", 1)]))
    with pytest.raises(UserError, match="not on --pairs"):
        randombody.train(init_from="addition-random", pairs="sums.csv")


def test_separate_test_file_and_word_symbols(cli):
    write_table("train.csv", [("one two", "two one"), ("two", "two"), ("one one", "one")])
    write_table("test.csv", [("two", "two"), ("two  two", "two")])
    tables = flags(pairs="train.csv", test_pairs="test.csv", set="symbol=word")
    status, _, stderr = cli("train-synthetic", *tables, *flags(**QUICK))
    assert status == 0 and "1 problems are in both" in stderr
    table = randombody.load("runs/train-random").task.table
    assert table.symbols == ["one", "two"]
    assert (set(table.train), set(table.test)) == ({"one two", "one one"}, {"two", "two two"})


@pytest.mark.parametrize(
    ("rows", "extra", "message"),
    [
        ([("1", 2), ("2", 2), ("1", 3)], [], "'2' (t.csv, line 2) and '3' (t.csv, line 4)"),
        ([("1", 2), ("2", "")], [], "t.csv, line 3: the answer is empty"),
        ([("1" * 257, 2)], [], "the problem has over 256 characters"),
        ([("1", 2)], [], "No pair is left"),
        ([("1", 2)], ["--test-pairs", "sums.csv"], "line 2: the character '0' was never seen"),
        ([("1+1", 3)], ["--test-pairs", "sums.csv"], "'1+1' has two answers"),
        ([(chr(0x4E00 + n), 1) for n in range(5000)], [], "The limit is 5,000"),
        ([("1", 2)], ["--task", "dyck"], "not both"),
        ([("1", 2)], ["--set", "symbol=byte"], "character or word"),
        ([("1", 2)], ["--answer-column", "sum"], "no clear columns"),
    ],
)
def test_reject_invalid_table_without_output_directory(cli, rows, extra, message):
    Path("t.csv").write_text("problem,answer\n" + "".join(f"{x},{y}\n" for x, y in rows), "utf-8")
    status, _, stderr = cli("train-synthetic", "--pairs", "t.csv", *extra)
    assert (status, stderr.count("\n"), Path("runs").exists()) == (2, 1, False)
    assert message in stderr


@pytest.mark.parametrize(
    ("name", "title", "separator", "options"),
    [
        ("a.txt", "Maxima\n", "=", {}),
        ("a.txt", "", " OUT: ", {"separator": "OUT:"}),
        ("a.csv", "0;1\n", ";", {"separator": ";", "header": "yes"}),
    ],
)
def test_accept_training_file_and_trailing_separator(name, title, separator, options):
    rows = {f"max({a},{b})": str(max(a, b)) for a in range(4) for b in range(3)}
    Path(name).write_text(title + "".join(f"{x}{separator}{y}\n" for x, y in rows.items()))
    model = randombody.train(**QUICK, pairs=name, **options)
    assert model.task.table.train | model.task.table.test == rows
    assert model.evaluate(name)["examples"] == len(rows)
    Path("new.txt").write_text(f"max(1,3){separator}3\nmax(1,2)\n")
    assert model.evaluate("new.txt")["examples"] == 2
    for ending in (separator, "=", " = ?"):
        assert model.task.parse(f"max(1,2){ending}") == model.task.parse("max(1,2)")


def test_sweep_table():
    rows = randombody.sweep({"set.test_percent": [10, 50]}, **QUICK, pairs="sums.csv", out="sweep")
    assert [row["examples"] for row in rows] == [6, 30]


def test_load_and_score_format_3_run():
    """This directory is never regenerated: it represents the runs that users have saved."""
    model = randombody.load(ROOT / "tests/fixtures/format-3/pairs")
    assert model.evaluate() == pytest.approx(model.run.record.validation, abs=1e-4)
    assert model.solve(model.task.table.train) == [SUMS[x] for x in model.task.table.train]
