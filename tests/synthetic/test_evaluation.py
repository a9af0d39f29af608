"""Scoring on a user's problems, and at other sizes."""

import json

import numpy as np
import pytest

import randombody
from lm.model.network import Network
from lm.training import workers
from synthetic.options import TaskOptions
from synthetic.problems import read_prompts
from synthetic.task import PAD
from synthetic.tasks import make_task
from synthetic.tasks.addition import Addition
from tests.support import make_trainer, resolve_run, train_on_task

pytestmark = pytest.mark.usefixtures("small_test_sets")


@pytest.mark.parametrize(
    ("words", "answers"),
    [
        (["dyck-random", "(()", "())", "()"], "unbalanced unbalanced balanced"),
        (["addition-random", "1+2", "30+40"], "3 70"),
        (["addition-random", "1", "000", "+", "2"], "1002"),
        (["needle-random", "3:17", "9:101", "?", "9"], "101"),
    ],
)
def test_solve_multiple_arguments(cli, words, answers):
    assert cli("solve", *words)[1].split() == answers.split()


def test_report_invalid_argument(cli):
    status, out, stderr = cli("solve", "dyck-random", "()", "(x)")
    assert (status, out) == (2, "")
    assert "'(x)' is not a problem" in stderr


@pytest.mark.parametrize(
    ("name", "lines"),
    [
        ("addition", ["1+2=3", "1,000 + 234 = 1,234", "5+5\t10", "7+1=", "7+2 = ?", '"9+9=18"']),
        ("needle", ["3:17 9:101 ? 9 = 101", "3=17 9=101 ? 3=17", "3=17 ? 3"]),
        ("dyck", ["(())=balanced", "(()\tUnbalanced"]),
    ],
)
def test_parse_labelled_lines(tmp_path, name, lines):
    (tmp_path / "a.txt").write_text("\n".join(lines))
    metrics = randombody.load(f"{name}-random").evaluate(tmp_path / "a.txt")
    assert (metrics["examples"], metrics["exact_match"]) == (len(lines), 1)


@pytest.mark.parametrize(("name", "problem"), [("addition", "100+200"), ("khop", "2 : adcbcadc")])
def test_parse_label_after_tab(tmp_path, name, problem):
    task = make_task(name, {})
    prompt = task.parse(problem)
    (tmp_path / "a.tsv").write_text(f"{problem}\t{task.show_answer(task.solve(prompt))}")
    assert read_prompts(tmp_path / "a.tsv", task) == [prompt]


def test_reject_wrong_label(cli, tmp_path):
    (tmp_path / "a.txt").write_text("1+1=2\n1+2=4\n")
    stderr = cli("evaluate", "addition-random", "--data", tmp_path / "a.txt")[2]
    assert "line 2: The label is '4', but the true answer is '3'" in stderr


def test_misses_list_incorrect_answers(cli, tmp_path):
    model = randombody.load(train_on_task(tmp_path, task="modular", set=("modulus=23",)).directory)
    report = json.loads(cli("evaluate", tmp_path, "--misses", "--json")[1])
    expected = [
        {"problem": f"{a}+{b}", "answer": model.solve(f"{a}+{b}"), "truth": str((a + b) % 23)}
        for a, b in model.task.test_set().prompts
    ]
    assert report["misses"] == [row for row in expected if row["answer"] != row["truth"]] != []
    printed = cli("evaluate", tmp_path, "--misses")[1].splitlines()
    assert printed[1].split() == list(report["misses"][0].values())


@pytest.mark.slow
def test_evaluate_smaller_sizes():
    model = randombody.load("addition-random")
    task, problems = model.get_eval_problems(sizes={"digits": 4})
    assert {len(str(term)) for row in problems.prompts for term in task.operands(list(row))} == {4}
    assert model.task.held_out(problems).all()
    assert model.evaluate(set={"digits": 4})["exact_match"] > 0.9
    assert randombody.load("needle-random").evaluate(set={"markers": 5})["exact_match"] > 0.9


@pytest.mark.slow
def test_longer_problems_require_no_position_embedding(cli, tmp_path):
    sizes = {"task": "dyck", "set": ("pairs=6",), "architecture": "lstm", "heads": None}
    model = randombody.load(train_on_task(tmp_path, **sizes).directory)
    assert (model.get_eval_problems(sizes={"pairs": 9})[1].prompts != PAD).sum(1).max() == 19
    assert cli("evaluate", tmp_path, "--set", "pairs=9")[0] == 0
    assert "from 1 to 60" in cli("evaluate", "dyck-random", "--set", "pairs=40")[2]
    assert "another task" in cli("evaluate", "modular-random", "--set", "modulus=97")[2]


def test_addition_reports_both_lengths(tmp_path):
    task = Addition(digits=5, train_digits=3)

    def get_max_length(problems):
        return {len(str(max(task.operands(list(row))))) for row in problems.prompts}

    assert get_max_length(task.training_set(np.random.default_rng(0), 500, 1)) == {1, 2, 3}
    short = task.further_tests()["trained_length"]
    assert (get_max_length(short), get_max_length(task.test_set())) == ({3}, {5})
    assert task.held_out(short).all()

    run = train_on_task(tmp_path, task="addition", set=("digits=5", "train_digits=4"))
    assert {"exact_match", "exact_match_trained_length"} < run.record.validation.keys()
    assert get_max_length(randombody.load(tmp_path).get_eval_problems(sizes={"digits": 3})[1]) == {
        3
    }
    assert randombody.load(tmp_path).evaluate().keys() == run.record.validation.keys()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("task", "sizes"),
    [
        ("modular", ("modulus=11",)),
        ("addition", ("digits=4", "train_digits=3")),
        ("imitation", None),
    ],
)
def test_validation_independent_of_thread_count(task, sizes, monkeypatch):
    """The modular case has more threads than problems."""
    monkeypatch.setattr(workers, "MIN_ELEMENTS_PER_THREAD", 1)
    config, dataset = resolve_run(TaskOptions(task=task, set=sizes, width=8, heads=2))
    metrics = [
        make_trainer(Network(config.model), threads=threads).evaluate(dataset, final=False)
        for threads in (1, 16)
    ]
    assert metrics[1] == pytest.approx(metrics[0], abs=0.02)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("1+1\n\n2+2\n3+3\n", "more than 2 problems"),
        ("1+1\n" + " " * 11 + "2+2\n", "line 2, has over 10 characters"),
        ("\n \n", "contains no problems"),
    ],
)
def test_reject_problem_file_outside_limits(tmp_path, monkeypatch, text, message):
    monkeypatch.setattr("synthetic.problems.MAX_PROBLEMS", 2)
    monkeypatch.setattr("synthetic.problems.MAX_LINE_CHARS", 10)
    (tmp_path / "a.txt").write_text(text)
    with pytest.raises(randombody.UserError, match=message):
        read_prompts(tmp_path / "a.txt", Addition())
