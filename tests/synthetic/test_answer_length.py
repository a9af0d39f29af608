"""Scoring leaks no answer length: the model ends its own answer, and only scored problems count."""

import numpy as np
import pytest
import torch

import randombody
from randombody import UserError
from synthetic.task import strip_padding
from synthetic.tasks import TASKS
from synthetic.validation import AnswerEnding, find_answer_ending
from tests.support import TINY
from tests.synthetic.test_length import Echo
from tests.synthetic.test_validation import Copy
from tests.synthetic.uneven import Uneven

pytestmark = pytest.mark.usefixtures("small_test_sets")
END = 10


def test_variable_length_answers_require_end_token(tmp_path, monkeypatch):
    directory = randombody.train(**TINY, task=Uneven, steps=1, out=tmp_path / "old").run.directory
    monkeypatch.setattr(Uneven, "answer_length_given", False)
    model = randombody.load(directory, Uneven)
    for call in (
        lambda: randombody.train(**TINY, task=Uneven, steps=1, out=tmp_path / "new"),
        lambda: model.solve("512345"),
        model.evaluate,
        model.misses,
    ):
        with pytest.raises(UserError, match="End each with an end token"):
            call()
    assert not (tmp_path / "new").exists()


def test_require_scored_end_token():
    task = type("Lenient", (Echo,), {"answer_mask": lambda self, answers: answers != END})
    with pytest.raises(UserError, match="must select the end token"):
        find_answer_ending(task())


@pytest.mark.parametrize("name", sorted(TASKS.keys() - {"long-addition", "imitation"}))
def test_builtin_answers_have_fixed_length(name):
    assert find_answer_ending(TASKS[name]()) == AnswerEnding()


def test_solve_and_misses_match_greedy_decoding(tmp_path):
    model = randombody.train(**TINY, task=Echo, steps=20, out=tmp_path)
    misses = model.misses()
    for miss in misses:
        prompt, answer = model.task.parse(miss.problem), []
        while END not in answer and len(answer) < 7:
            answer.append(int(model.network(torch.tensor([prompt + answer]))[0, -1].argmax()))
        assert miss.answer == model.solve(miss.problem) == model.task.show_answer(answer)
    assert any(len(miss.answer) != len(miss.truth) for miss in misses)


def test_exclude_and_count_unscored_problems(tmp_path):
    task = type("Nines", (Copy,), {"answer_mask": lambda self, answers: answers == 9})
    model = randombody.train(**TINY, task=task, steps=1, out=tmp_path)
    prompts = [strip_padding(row) for row in model.task.test_set().prompts]
    right = []
    for prompt in (prompt for prompt in prompts if 9 in prompt):
        answer = np.array(model.solve("".join(map(str, prompt))).split(), int)
        right.append((answer[np.array(prompt) == 9] == 9).all())
    for metrics in (model.evaluate(), model.run.record.validation):
        assert metrics["exact_match"] == pytest.approx(np.mean(right))
        assert (metrics["examples"], metrics["unscored_problems"]) == (len(right), 50 - len(right))
    assert model.attempt([1, 2, 3]).right is None
    with pytest.raises(UserError, match="selects no token of these"):
        model.evaluate(["123"])
