"""Check a user's task before training, so that an error is one line and creates no directory."""

from collections.abc import Mapping, Sized
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np

from lm.errors import UserError, prefix_errors
from lm.model.config import ModelConfig
from synthetic import scoring
from synthetic.task import PAD, Problems, Task, concat_padded, strip_padding

SAMPLE_SIZE = 256
PROGRESS_POINTS = (0.0, 0.5, 0.999)  # a curriculum changes the sampler over a run


class AnswerEnding(NamedTuple):
    """How a task's answers end, if they vary in length."""

    tokens: frozenset[int] = frozenset()  # the end tokens
    max_length: int = 0  # of the sampled answers


def validate_sizes(task: Task) -> None:
    """Check the two members that the model's shape is made from."""
    if not isinstance(task.vocabulary, Sized) or len(task.vocabulary) == 0:
        raise _make_validation_error(
            task, "vocabulary", "must be a property that returns a list of tokens"
        )
    if not isinstance(task.context, Integral):
        raise _make_validation_error(
            task, "context", "must be a property that returns a whole number"
        )


def validate_task(task: Task, model: ModelConfig, batch_size: int) -> None:
    """Check a sample from each method that training will call.

    The samplers come first, because splitting their problems would mask an invalid array.
    """
    rng = np.random.default_rng(0)

    def is_default(name: str) -> bool:
        return getattr(type(task), name) is getattr(Task, name)

    sampler = "sample" if is_default("sample_train") else "sample_train"
    samples = []
    if is_default("test_set") and is_default("unseen"):
        samples.append(("sample", task.sample(rng, SAMPLE_SIZE)))
    if is_default("training_set"):
        samples += [(sampler, task.sample_train(rng, SAMPLE_SIZE, t)) for t in PROGRESS_POINTS]
    for name, problems in samples:
        with prefix_errors(f"{type(task).__name__}.{name}"):
            _check_arrays(task, problems)
        held_out = task.held_out(problems)
        is_row_mask = isinstance(held_out, np.ndarray) and held_out.shape == problems.lengths.shape
        if not is_row_mask or not np.isin(held_out, (0, 1)).all():
            raise _make_validation_error(
                task, "held_out", "must return an array with a boolean for each problem"
            )

    if not isinstance(further_tests := task.further_tests(), Mapping):
        raise _make_validation_error(task, "further_tests", "must return a dict of Problems")
    tests = [("sample" if is_default("test_set") else "test_set", task.test_set())]
    tests += [("further_tests", problems) for problems in further_tests.values()]
    sampler = sampler if is_default("training_set") else "training_set"
    batches = [(sampler, task.training_set(rng, batch_size, t)) for t in PROGRESS_POINTS]
    for name, problems in tests + batches:
        with prefix_errors(f"{type(task).__name__}.{name}"):
            _check_arrays(task, problems)
        _check_positions(task, name, problems, model)
    for _, problems in tests:
        _check_mask(task, problems)
    find_answer_ending(task)


def find_answer_ending(task: Task) -> AnswerEnding:
    """Find the end tokens of a user's task. Reject one that needs them and has none.

    Without one, generation could only stop at the true answer's length, which leaks that length.
    """
    if task.labels_each_token or task.answer_length_given:
        return AnswerEnding()
    rng = np.random.default_rng(0)
    tests = [task.test_set(), *task.further_tests().values()]
    batches = [task.training_set(rng, SAMPLE_SIZE, t) for t in PROGRESS_POINTS]
    answers = concat_padded([problems.answers for problems in tests + batches])
    answers = answers[(answers != PAD).any(1)]
    lengths = scoring.get_answer_lengths(answers)
    if lengths.min() == lengths.max():
        return AnswerEnding()
    end_tokens = np.unique(answers[np.arange(len(answers)), lengths - 1])
    if (np.isin(answers, end_tokens).sum(1) > 1).any():
        raise UserError(
            f"{type(task).__name__}'s answers vary in length, so the model cannot tell where to "
            "stop. End each with an end token that occurs nowhere else in an answer, or set "
            "answer_length_given = True on the class to tell the model each length."
        )
    for problems in tests:
        mask = np.asarray(task.answer_mask(problems.answers)) & (problems.answers != PAD)
        if (mask.any(1) & ~(mask & np.isin(problems.answers, end_tokens)).any(1)).any():
            raise _make_validation_error(
                task, "answer_mask", "must select the end token, as lengths vary"
            )
    return AnswerEnding(frozenset(end_tokens.tolist()), int(lengths.max()))


def count_distinct(problems: Problems) -> dict[str, int]:
    """Return `distinct_problems` if some prompts repeat, as they do in a small task's test set."""
    count = len({row.tobytes() for row in problems.prompts.astype(np.int64)})
    return {"distinct_problems": count} if count < len(problems.prompts) else {}


def _check_arrays(task: Task, problems: Any) -> None:
    if not isinstance(problems, Problems):
        actual = "None" if problems is None else f"a {type(problems).__name__}"
        raise UserError(f"must return Problems(prompts, answers), not {actual}.")
    for name, array in problems._asdict().items():
        if not isinstance(array, np.ndarray):
            actual = "None" if array is None else f"a {type(array).__name__}"
            raise UserError(
                f"must return {name} as a NumPy array, with short rows padded by -1, not {actual}."
            )
        if array.ndim != 2 or array.size == 0:
            raise UserError(
                f"must return {name} of shape [count, length], not {list(array.shape)}."
            )
        if array.dtype.kind not in "biufO" or (array % 1 != 0).any():
            raise UserError(f"must return {name} as whole token ids, not {array.dtype}.")
        if len(invalid := array[(array < PAD) | (array >= len(task.vocabulary))]):
            raise UserError(
                f"returns the token {invalid[0]} in its {name}, and the vocabulary's ids run from "
                f"0 to {len(task.vocabulary) - 1}."
            )
    prompts, answers = problems
    if len(prompts) != len(answers):
        raise UserError(f"returns {len(prompts)} prompts and {len(answers)} answers.")
    is_padding = prompts == PAD
    if is_padding[:, 0].any() or (is_padding[:, :-1] > is_padding[:, 1:]).any():
        raise UserError("returns a prompt that is empty, or padded before its end.")
    if (answers == PAD).all():
        raise UserError("returns answers that are all padding.")
    if task.labels_each_token and answers.shape != prompts.shape:
        raise UserError("must return a label for each prompt token, or unset labels_each_token.")


def _check_positions(task: Task, method: str, problems: Problems, model: ModelConfig) -> None:
    """Check that the problems fit the position embedding, if there is one."""
    prompt = strip_padding(problems.prompts[0])
    shorter, longer = (task.position_ids(prompt, len(prompt) + extra) for extra in (0, 1))
    if any(ids is not None and np.ndim(ids) != 1 for ids in (shorter, longer)):
        raise _make_validation_error(
            task, "position_ids", "must return a list of `length` integers"
        )
    batch = scoring.make_batch(task, problems)  # this checks the ids' number, type and sign
    if shorter is not None and longer is not None and list(shorter) != list(longer[:-1]):
        raise _make_validation_error(
            task, "position_ids", "must give a token the same id at any `length`"
        )
    if not model.learned_positions:
        return
    if batch.position_ids is None and (length := batch.tokens.shape[1]) > model.context:
        length += not task.labels_each_token  # the last token of an answer is never an input
        raise _make_validation_error(
            task,
            method,
            f"returns a problem of {length:,} tokens, and `context` is {model.context:,}",
        )
    if batch.position_ids is not None and (largest := batch.position_ids.max()) >= model.context:
        raise _make_validation_error(
            task,
            "position_ids",
            f"returns {largest}, and ids must be below `context`, {model.context:,}",
        )


def _check_mask(task: Task, problems: Problems) -> None:
    mask = np.asarray(task.answer_mask(problems.answers))
    if mask.dtype != bool or mask.shape != problems.answers.shape:
        raise _make_validation_error(
            task,
            "answer_mask",
            f"must return booleans of the answers' shape, {list(problems.answers.shape)}, not "
            f"{mask.dtype} of shape {list(mask.shape)}",
        )
    if not (mask & (problems.answers != PAD)).any():
        raise _make_validation_error(
            task, "answer_mask", "selects no token, so nothing can be scored"
        )


def _make_validation_error(task: Task, method: str, description: str) -> UserError:
    return UserError(f"{type(task).__name__}.{method} {description}.")
