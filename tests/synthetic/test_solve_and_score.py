"""`solve`, `score` and `evaluate` of task models: lists, interventions and earlier steps."""

import json
import shlex

import numpy as np
import pytest
import torch

import randombody
from randombody import UserError
from synthetic import scoring
from synthetic.task import strip_padding
from synthetic.tasks.modular import Modular
from tests.support import SMALL_TASK, extract_code, train_stories

SUMS = ["12+987", "5+5", "99999+1", "123456+654321"]


@pytest.fixture(scope="module")
def addition():
    return randombody.load("addition-random")


def test_solve_list_in_ordered_batches(cli, tmp_path, monkeypatch):
    model, problems = randombody.load("dyck-random"), ["()", "(()", "(())", ")(", "())"]
    truths = ["balanced", "unbalanced", "balanced", "unbalanced", "unbalanced"]
    assert model.solve(problems) == truths
    assert model.solve([]) == []
    metrics = model.evaluate(problems)
    assert (metrics["exact_match"], metrics["examples"]) == (1, 5)
    with pytest.raises(UserError, match="'x' is not a problem"):
        model.solve(["()", "x"])

    calls, generate = [], scoring.generate_answers
    monkeypatch.setattr(scoring, "generate_answers", lambda *x: calls.append(1) or generate(*x))
    (tmp_path / "a.txt").write_text("\n".join(20 * problems))
    assert cli("solve", "dyck-random", "--file", tmp_path / "a.txt")[1].split() == 20 * truths
    assert len(calls) == 3  # one for each length


@pytest.mark.parametrize(
    ("name", "problem", "wrong"),
    [
        ("addition", "12+987", "1000"),
        ("modular", "12+190", "17"),
        ("needle", "3:17 9:101 ? 9", "17"),
        ("dyck", "(())", "unbalanced"),
        ("khop", "1 : adcbcadb", "none"),
        ("composition", "2 0 4 1 3 : 381904", "000000"),
    ],
)
def test_score_parses_solve_output(name, problem, wrong):
    model = randombody.load(f"{name}-random")
    score = model.score(problem)
    assert score == model.score(problem, model.solve(problem))
    assert -np.mean(score.token_logprobs) == pytest.approx(
        model.evaluate([problem])["loss"], abs=1e-5
    )
    assert model.score(problem, wrong).logprob < score.logprob - 1
    with pytest.raises(UserError, match="answer"):
        model.score(problem, "many")


def test_score_matches_log_softmax(addition, cli):
    prompt, answer = addition.task.parse("12+987"), addition.task.solve(addition.task.parse("7+0"))
    logits = addition.network(torch.tensor([prompt + answer[:-1]]))[0, len(prompt) - 1 :]
    expected = logits.log_softmax(1)[range(len(answer)), answer].tolist()
    assert addition.score("12+987", answer).token_logprobs == pytest.approx(expected, abs=1e-3)
    report = json.loads(cli("score", "addition-random", "12+987", "7", "--json")[1])
    assert report["tokens"] == ["7", *"0" * 9, "end", "end"]
    assert report["logprob"] == pytest.approx(sum(expected), abs=1e-2)


def test_score_command_with_story_model(cli, story_run):
    score = randombody.load(story_run.directory).score("One day", " Tom ran")
    words = ["score", story_run.directory, "One day", " Tom ran"]
    assert json.loads(cli(*words, "--json")[1]) == score._asdict()
    assert cli(*words)[1].split()[-2:] == ["total", f"{score.logprob:.4f}"]
    assert cli(*words[:-1])[0] == 2


def test_intervention_matches_weight_edit(addition):
    edited = randombody.load("addition-random")
    edited.network.body.blocks[0].mlp.down.weight.data.zero_()
    with addition.intervene(ablate="blocks.0.mlp"):
        answers, metrics = addition.solve(SUMS), addition.evaluate(SUMS)
        assert answers == edited.solve(SUMS)
        assert addition.solve(SUMS[0]) == answers[0]
        assert metrics == pytest.approx(edited.evaluate(SUMS), abs=1e-3)
        logprob = addition.score(SUMS[0]).logprob
        assert logprob == pytest.approx(edited.score(SUMS[0]).logprob, abs=1e-3)
    assert addition.solve(SUMS) == ["999", "10", "100000", "777777"] != answers
    assert addition.score(SUMS[0]).logprob > logprob + 0.01
    assert addition.evaluate(SUMS)["loss"] < metrics["loss"]


def test_patch_embedding(addition):
    other = addition.trace("40+2", "embedding").activations["embedding"]
    with addition.intervene(patch={"embedding": other[: len(addition.task.parse("40+2"))]}):
        assert addition.solve(SUMS) == ["42"] * 4


@pytest.mark.slow
def test_open_previous_step(cli, tmp_path):
    kept = {"steps": 4, "save_every": 2, "keep_checkpoints": True}
    task = randombody.train(**SMALL_TASK, **kept, out=tmp_path / "task").run.directory
    story = train_stories(tmp_path / "story", **kept).directory
    report = json.loads(cli("score", task, "1+2", "--step", 2, "--json")[1])
    assert report == randombody.load(task, step=2).score("1+2")._asdict()
    assert report != randombody.load(task).score("1+2")._asdict()
    for words in (
        ["solve", task, "1+2"],
        ["evaluate", task],
        ["analyze", task],
        ["generate", story, "--max-tokens", 2],
        ["export", story, "--out", tmp_path / "exported"],
    ):
        assert "no checkpoint at step 1" in cli(*words, "--step", 1)[2]
        assert cli(*words, "--step", 2)[0] == 0
    assert "no recorded metrics" in cli("evaluate", story, "--step", 2)[2]


def test_modular_addition_training_fraction(tmp_path):
    def collect_pairs(problems):
        return {tuple(strip_padding(row)) for row in problems.prompts}

    task, rng = Modular(modulus=11, train_percent=40), np.random.default_rng(0)
    train, test = collect_pairs(task.training_set(rng, 2000, 0)), collect_pairs(task.test_set())
    assert (len(train), len(test), len(train | test)) == (48, 73, 121)
    assert collect_pairs(task.unseen(rng, 2000)) == test
    assert collect_pairs(task.further_tests()["train"]) == train
    assert train < collect_pairs(Modular(11, 50).further_tests()["train"])

    options = SMALL_TASK | {"steps": 2, "set": {"modulus": 11, "train_percent": 40}}
    model = randombody.train(**options, out=tmp_path)
    right = [model.solve(f"{a}+{b}") == str((a + b) % 11) for a, b in train]
    assert model.run.record.validation["exact_match_train"] == pytest.approx(np.mean(right))


def test_modular_addition_default_description():
    from synthetic.training import describe_task

    assert describe_task("modular", Modular()) == randombody.load("modular-random").run.record.data
    assert Modular().further_tests() == {}


@pytest.mark.slow
def test_grokking_commands_plot_both_splits(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (commands,) = (code for code in extract_code("docs/tasks.md") if "grokking" in code)
    train, compare = (shlex.split(x)[1:] for x in commands.replace("\\\n", "").splitlines())
    assert "examples 1,436" in cli(*train, "--steps", 2)[1]
    assert "exact_match_train" in cli(*compare)[1]
    assert "on training problems" in (tmp_path / "grokking.svg").read_text("utf-8")
