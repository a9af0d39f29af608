"""The check of a user's task before training."""

import json
from pathlib import Path

import numpy as np
import pytest

import randombody
from randombody import Problems, Task, UserError
from tests.support import TINY, flags

pytestmark = pytest.mark.usefixtures("small_test_sets")


class Copy(Task):
    vocabulary = tuple("0123456789")
    context = 6

    def sample(self, random, count):
        prompts = random.integers(10, size=(count, 3))
        return self.make(prompts, prompts.copy())

    def make(self, prompts, answers):
        return Problems(prompts, answers)

    def parse(self, text):
        return [int(digit) for digit in text.replace(" ", "")]

    def solve(self, prompt):
        return prompt


class Tiny(Copy):
    """Of its 100 problems, about five are held out."""

    def make(self, prompts, answers):
        return Problems(prompts[:, :2], answers[:, :2])


def train_task(out, members, **options):
    return randombody.train(**TINY | options, task=type("Mine", (Copy,), members), steps=1, out=out)


def patch_make(function):
    return {"make": lambda self, prompts, answers: function(prompts, answers)}


@pytest.mark.parametrize(
    ("members", "message"),
    [
        (patch_make(lambda p, a: Problems(p, a / 10)), "sample must return answers as whole token"),
        (
            patch_make(lambda p, a: Problems(p, a * np.nan)),
            "sample must return answers as whole token",
        ),
        (
            patch_make(lambda p, a: Problems(p, a.astype(str))),
            "sample must return answers as whole",
        ),
        (patch_make(lambda p, a: Problems(p.tolist(), a)), "sample must return prompts as a NumPy"),
        (patch_make(lambda p, a: None), "sample must return Problems.*not None"),
        (patch_make(lambda p, a: (p, a)), "sample must return Problems.*not a tuple"),
        (
            patch_make(lambda p, a: Problems(p, a[:, 0])),
            r"sample must return answers of shape \[count",
        ),
        (patch_make(lambda p, a: Problems(p, a[1:])), "sample returns 256 prompts and 255 answers"),
        (patch_make(lambda p, a: Problems(p, a + 1)), "sample returns the token 10 in its answers"),
        (patch_make(lambda p, a: Problems(p * [-1, 1, 1], a)), r"sample returns the token -\d in"),
        (
            patch_make(lambda p, a: Problems(p * [1, 0, 1] - [0, 1, 0], a)),
            "sample .* padded before",
        ),
        ({"context": 4}, "sample returns a problem of 6 tokens, and `context` is 4"),
        ({"context": lambda self: 6}, "context must be a property"),
        ({"vocabulary": None}, "vocabulary must be a property"),
        ({"sample_train": lambda self, *_: None}, "sample_train must return Problems"),
        ({"further_tests": lambda self: {"more": [1]}}, "further_tests must return Problems"),
        ({"held_out": lambda self, problems: False}, "held_out must return an array"),
        ({"answer_mask": lambda self, a: np.ones_like(a)}, "answer_mask must return booleans"),
        ({"answer_mask": lambda self, a: a[:, 0] >= 0}, "answer_mask must return booleans"),
        ({"answer_mask": lambda self, a: a > 10}, "answer_mask selects no token"),
        ({"position_ids": lambda self, p, n: 3}, "position_ids must return a list"),
        ({"position_ids": lambda self, p, n: [0, 1, 2]}, "position_ids must return `length`"),
        ({"position_ids": lambda self, p, n: [0.5] * n}, "position_ids must return `length`"),
        ({"position_ids": lambda self, p, n: [-1] * n}, "position_ids must return `length`"),
        ({"position_ids": lambda self, p, n: [6] * n}, "position_ids returns 6"),
        ({"position_ids": lambda self, p, n: range(n)[::-1]}, "position_ids must give a token"),
        (
            {"labels_each_token": True, **patch_make(lambda p, a: Problems(p, a[:, :1]))},
            "sample must return a label for each",
        ),
    ],
)
def test_report_invalid_task_without_output_directory(tmp_path, members, message):
    with pytest.raises(UserError, match=f"^Mine\\.{message}[^\\n]*$"):
        train_task(tmp_path / "run", members, positions="learned")
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("members", "options"),
    [
        (patch_make(lambda p, a: Problems(p.astype(float), a.astype(float))), {}),
        (patch_make(lambda p, a: Problems(p.astype(np.int8), a > 4)), {}),
        ({"vocabulary": "0123456789", "context": 5}, {}),  # the last token is never an input
        ({"context": 2}, {"architecture": "lstm", "heads": None}),
        ({"held_out": lambda self, problems: problems.prompts[:, 0] % 2}, {}),
        ({"answer_mask": lambda self, answers: (answers >= 0).tolist()}, {}),
    ],
)
def test_accept_compatible_task_types(tmp_path, members, options):
    model = train_task(tmp_path, members, **options)
    assert model.evaluate()["loss"] == pytest.approx(model.run.record.validation["loss"], abs=1e-4)


def test_report_distinct_problems_and_misses(cli, tmp_path, monkeypatch):
    from synthetic import scoring

    task = f"{Path(__file__)}:Tiny"
    stdout = cli("train-synthetic", *flags(**TINY, task=task, steps=1, out=tmp_path))[1]
    model = randombody.load(tmp_path, task)
    problems = {f"{a} {b}" for a, b in model.task.test_set().prompts}
    assert len(problems) < 10
    assert f"examples 50, distinct problems {len(problems)}" in stdout

    passes, grade = [], scoring.grade
    monkeypatch.setattr(scoring, "grade", lambda *args: passes.append(1) or grade(*args))
    report = json.loads(cli("evaluate", tmp_path, "--task", task, "--misses", "--json")[1])
    assert (report["examples"], report["distinct_problems"], passes) == (50, len(problems), [1])
    wrong = sorted(problem for problem in problems if model.solve(problem) != problem)
    assert sorted(miss["problem"] for miss in report["misses"]) == wrong != []
    monkeypatch.setattr("synthetic.model.log.warning", (warnings := []).append)
    assert model.evaluate().keys() == model.run.record.validation.keys()
    assert warnings == [f"The 50 test problems are only {len(problems)} distinct ones."]
