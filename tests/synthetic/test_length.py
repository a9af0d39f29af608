"""Position ids, answers of varying length, and addition of any length."""

import json
import shlex
from dataclasses import dataclass

import numpy as np
import pytest
import torch

import randombody
from lm.errors import UserError
from synthetic import scoring
from synthetic.options import TaskOptions
from synthetic.problems import make_resized_test_set, solve_prompts
from synthetic.task import PAD, Problems, Task, strip_padding
from synthetic.tasks.long_addition import LongAddition
from tests.support import extract_code, network, resolve_run, train_on_task

pytestmark = pytest.mark.usefixtures("small_test_sets")


@dataclass(frozen=True)
class Echo(Task):
    """Repeat up to `length` digits and then an end token, followed by `filler`."""

    length: int = 6
    filler: int = PAD

    vocabulary = tuple("0123456789.")
    context = property(lambda self: 2 * self.length + 1)

    def sample(self, random, count):
        sizes = random.integers(3, self.length + 1, count)
        return solve_prompts([random.integers(10, size=size).tolist() for size in sizes], self)

    def parse(self, text):
        return [int(digit) for digit in text.split()]

    def solve(self, prompt):
        return [*prompt, 10, *[self.filler] * (self.length - len(prompt))]


def get_operands(task, problems):
    return [task.operands(strip_padding(row)) for row in problems.prompts]


def test_position_ids_align_digit_columns():
    task = LongAddition()
    batch = scoring.make_batch(task, solve_prompts([task.parse("58+7")], task))
    assert "".join(task.vocabulary[token] for token in batch.tokens[0]) == "850700=56"
    assert batch.position_ids.tolist() == [[0, 1, 2, 0, 1, 2, 0, 1, 2]]
    assert task.show_answer(batch.targets[0].tolist()) == "65"


def test_training_max_ten_digits():
    task = LongAddition(digits=1000)
    sums = get_operands(task, task.training_set(np.random.default_rng(0), 500, 1))
    assert {len(str(max(pair))) for pair in sums} == set(range(1, 11))


def test_reject_test_set_without_held_out_sums(tmp_path):
    with pytest.raises(UserError, match="all trained on"):
        make_resized_test_set(LongAddition(), {"digits": 2}, False)
    with pytest.raises(UserError, match="all trained on"):
        train_on_task(tmp_path, task="long-addition", set=("digits=2",))


@pytest.mark.parametrize("digits", [3, 10, 11, 1000])
def test_evaluation_set_length_and_count(digits):
    task, problems = make_resized_test_set(LongAddition(), {"digits": digits, "sums": 7}, False)
    assert [len(str(max(pair))) for pair in get_operands(task, problems)] == [digits] * 7
    assert LongAddition().held_out(problems).all()


def test_evaluation_set_includes_hard_cases():
    task = LongAddition(digits=200, sums=100)
    sums = get_operands(task, task.test_set())
    assert sum(a + b == 10**200 for a, b in sums) >= 5
    assert any(a < 10**100 for a, _ in sums)
    assert any(b < 10**100 for _, b in sums)
    assert any("0" * 30 in str(a) for a, _ in sums)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "learned", "coupled"),
    [
        ({"positions": "learned", "set": ("coupled=false",)}, True, False),
        ({"positions": "learned"}, True, True),
        ({"set": ("coupled=false",)}, False, False),
    ],
)
def test_evaluate_controls_beyond_training_length(tmp_path, options, learned, coupled):
    model = randombody.load(train_on_task(tmp_path, task="long-addition", **options).directory)
    task, problems = model.get_eval_problems(sizes={"digits": 1000, "sums": 1})
    batch = scoring.make_batch(task, problems)
    assert model.network.config.learned_positions == learned
    assert (batch.position_ids is not None) == coupled
    assert batch.tokens.shape[1] <= model.network.config.context
    assert model.evaluate(set={"digits": 30, "sums": 2})["examples"] == 2


def test_score_long_problems_in_small_batches(monkeypatch):
    monkeypatch.setattr(scoring, "MAX_ATTENTION_PAIRS", 2 * 34**2)
    task = LongAddition(sums=5)
    batches = scoring.grade(network(vocab_size=31, context=34), task, task.test_set())
    assert [len(batch.correct) for batch in batches] == [2, 2, 1]


@pytest.mark.parametrize("body", ["random", "trained"])
def test_position_ids_default_to_alibi(body):
    class Coupled(Echo):
        def position_ids(self, prompt, length):
            return [0] * length

    model = resolve_run(TaskOptions(task=Coupled, body=body))[0].model
    assert (model.learned_positions, model.alibi_slopes) == (False, (8, 3, 2, 1.5))
    assert resolve_run(TaskOptions(task=Echo, body=body))[0].model.learned_positions


@pytest.mark.parametrize("ids", [[0, 1], [0, -1, 2], [0, 0.5, 1]])
def test_reject_invalid_position_ids(ids):
    class Faulty(Echo):
        def position_ids(self, prompt, length):
            return ids

    with pytest.raises(UserError, match=r"Faulty\.position_ids must return"):
        scoring.make_position_ids(Faulty(), np.array([[1, 2]]), 3)


@pytest.mark.parametrize("filler", [PAD, 10])
def test_resize_task_with_padding(filler):
    task, problems = make_resized_test_set(Echo(filler=filler), {"length": 4}, False)
    assert (task.length, set(problems.lengths)) == (6, {3, 4})


def test_exclude_padding_from_score():
    class Unmasked(Echo):
        def answer_mask(self, answers):
            return np.ones(answers.shape, bool)

    problems = Unmasked().test_set()
    sums = scoring.sum_metrics(network(context=13), Unmasked(), problems)
    assert sums["tokens"] == (problems.lengths + 1).sum()


def test_batch_long_prompt_and_long_answer():
    problems = Problems(np.array([[1, 2, 3], [4, PAD, PAD]]), np.array([[5, PAD, PAD], [6, 7, 8]]))
    assert scoring.make_batch(Echo(), problems).tokens.tolist() == [[1, 2, 3], [4, 6, 7]]
    assert scoring.sum_metrics(network(context=4), Echo(), problems)["tokens"] == 4


def test_reject_problem_beyond_position_embedding():
    with pytest.raises(UserError, match="needs 6 positions, and the model has 4"):
        scoring.generate_answers(network(context=4), Echo(), torch.tensor([[1, 2, 3]]), 4)


@pytest.mark.slow
def test_documented_copy_task_length_generalization(tmp_path, monkeypatch, cli):
    *_, source, commands = extract_code("docs/length.md")
    (tmp_path / "copying.py").write_text(source)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("lm.training.runtime.count_process_cores", lambda: 1)
    train, evaluate = (shlex.split(line)[1:] for line in commands.splitlines())
    assert cli(*train)[0] == 0
    assert json.loads(cli(*evaluate, "--json")[1])["exact_match"] >= 0.99
    digits = "".join(map(str, np.random.default_rng(0).integers(10, size=100)))
    model = randombody.load("runs/copying", task="copying.py:Copying")
    assert model.solve(digits) == " ".join(digits + ".")
