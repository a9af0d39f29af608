"""Running a network on a task's problems, and scoring its answers."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lm.analysis.probes import Example
from lm.errors import UserError
from lm.model.decoding import decode_greedily
from lm.model.network import Network
from lm.model.parallel import map_batches, use_threads
from lm.training.dataset import IGNORE_INDEX, Batch
from synthetic.task import PAD, Mask, Problems, Task, Tokens, strip_padding

EVAL_BATCH_SIZE = 128
MAX_ATTENTION_PAIRS = 1 << 22  # of queries and keys in a batch, which bounds its memory
GPU_BATCH_FACTOR = 8  # multiplies both limits on a GPU
MAX_PROBE_EXAMPLES = 300


class GradedBatch(NamedTuple):
    """A network's results on problems whose prompts have one length."""

    problems: Problems
    generated: Tokens  # [batch, answer length] the greedy answers
    correct: Mask  # [batch] whether every scored token of the greedy answer is right
    is_scored: Mask  # [batch] whether the problem has a scored token at all
    logits: Tensor  # [scored tokens, vocabulary] under teacher forcing
    targets: Tensor  # [scored tokens]


def make_batch(task: Task, problems: Problems) -> Batch:
    """Build a teacher-forced batch: each prompt and its answer, with targets on the answer only."""
    prompts, answers = (torch.as_tensor(array, dtype=torch.int64) for array in problems)
    targets = answers.masked_fill(answers == PAD, IGNORE_INDEX)
    # Padding comes last, where causal attention hides it, so token 0 can replace it.
    if task.labels_each_token:
        ids = make_position_ids(task, problems.prompts, prompts.shape[1])
        return Batch(prompts.clamp(min=0), targets, position_ids=ids)
    lengths, answer_length = torch.from_numpy(problems.lengths), answers.shape[1]
    # The prompt's last token predicts the answer's first, and each answer token the next.
    output_positions = lengths[:, None] - 1 + torch.arange(answer_length)
    tokens = F.pad(prompts[:, : int(lengths.max())], (0, answer_length - 1))
    tokens = tokens.scatter(1, output_positions[:, 1:], answers[:, :-1])
    # The longest prompt and the longest answer together may exceed the context.
    time = int((lengths + torch.from_numpy(get_answer_lengths(problems.answers))).max()) - 1
    return Batch(
        tokens[:, :time].clamp(min=0),
        targets,
        output_positions.clamp(max=time - 1),
        position_ids=make_position_ids(task, problems.prompts, time),
    )


def make_position_ids(task: Task, prompts: Tokens, length: int) -> Tensor | None:
    """Return the task's ids [batch, length] for padded prompts, or `None` if it assigns none."""
    if type(task).position_ids is Task.position_ids:
        return None
    rows = [task.position_ids(strip_padding(row), length) for row in prompts]
    if all(row is None for row in rows):
        return None
    if all(row is not None and len(row) == length for row in rows):
        ids = torch.tensor(np.array(rows))
        if not ids.is_floating_point() and ids.min() >= 0:
            return ids.long()
    raise UserError(
        f"{type(task).__name__}.position_ids must return `length` integers, none of them negative."
    )


@torch.no_grad()
def generate_answers(
    network: Network, task: Task, prompts: Tensor, length: int
) -> tuple[Tensor, Tensor]:
    """Return greedy answers to unpadded prompts, and the probability of each of their tokens."""
    decode_steps = 0 if task.labels_each_token else length - 1
    ids = make_position_ids(task, prompts.numpy(), prompts.shape[1] + decode_steps)
    _require_positions(network, prompts.shape[1] + decode_steps, ids)
    prompts, ids = prompts.to(network.device), None if ids is None else ids.to(network.device)
    if task.labels_each_token:
        probabilities, tokens = network(prompts, position_ids=ids).float().softmax(2).max(2)
        return tokens.cpu(), probabilities.cpu()
    logits = torch.stack([*decode_greedily(network, prompts, length, ids)], 1)
    return logits.argmax(2).cpu(), logits.softmax(2).amax(2).cpu()


def grade(network: Network, task: Task, problems: Problems) -> Iterator[GradedBatch]:
    """Run the problems with teacher forcing and with greedy decoding, a batch at a time."""

    def grade_batch(group: Problems) -> GradedBatch:
        batch = make_batch(task, group).to(network.device)
        _require_positions(network, batch.tokens.shape[1], batch.position_ids)
        with torch.no_grad():
            logits = network(batch.tokens, batch.output_positions, None, batch.position_ids)
        logits, targets = logits.float().cpu(), batch.targets.cpu()
        if task.labels_each_token or targets.shape[1] == 1:
            generated = logits.argmax(2)  # no output is fed back, so decoding would give the same
        else:
            prompts = torch.as_tensor(group.prompts, dtype=torch.int64)
            length = int(get_answer_lengths(group.answers).max())
            generated, _ = generate_answers(network, task, prompts, length)
            generated = F.pad(generated, (0, targets.shape[1] - length), value=PAD)
        scored = torch.tensor(task.answer_mask(group.answers) & (group.answers != PAD))
        correct = ((generated == targets) | ~scored).all(1)
        is_scored = scored.any(1).numpy()
        return GradedBatch(
            group, generated.numpy(), correct.numpy(), is_scored, logits[scored], targets[scored]
        )

    groups = list(_group_by_length(task, problems, network.device))
    return map_batches(grade_batch, groups, network.device)


def choose_batch_size(sequence_length: int, device: torch.device) -> int:
    """Return how many problems of `sequence_length` tokens to run together on `device`."""
    factor = 1 if device.type == "cpu" else GPU_BATCH_FACTOR
    max_rows = factor * MAX_ATTENTION_PAIRS // sequence_length**2
    return max(1, min(max_rows, factor * EVAL_BATCH_SIZE))


def sum_metrics(network: Network, task: Task, problems: Problems) -> dict[str, float]:
    """Return sums that can be added up across processes and passed to `average_metrics`."""
    return sum_grades(grade(network, task, problems))


def sum_grades(batches: Iterable[GradedBatch]) -> dict[str, float]:
    sums = dict.fromkeys(["nats", "tokens", "right_tokens", "right", "examples", "unscored"], 0.0)
    for batch in batches:
        with use_threads(1):  # these small operations would stall on a busy core
            sums["nats"] += float(F.cross_entropy(batch.logits, batch.targets, reduction="sum"))
            sums["right_tokens"] += int((batch.logits.argmax(1) == batch.targets).sum())
        sums["tokens"] += len(batch.targets)
        sums["right"] += int(batch.correct[batch.is_scored].sum())
        sums["examples"] += int(batch.is_scored.sum())
        sums["unscored"] += int((~batch.is_scored).sum())
    return sums


def sum_further_metrics(network: Network, task: Task, rows: slice) -> dict[str, float]:
    """Return `right/NAME` and `examples/NAME` for these rows of each of `task.further_tests()`."""
    sums: dict[str, float] = {}
    for name, problems in task.further_tests().items():
        test_sums = sum_metrics(network, task, problems.take(rows))
        sums |= {f"{key}/{name}": test_sums[key] for key in ("right", "examples")}
    return sums


def average_metrics(sums: dict[str, float]) -> dict[str, float]:
    """Turn the sums from `sum_metrics` and `sum_further_metrics` into the reported means.

    Problems with no scored token are in none of the means, and are counted as `unscored_problems`.
    """
    tags = [key.removeprefix("examples") for key in sums if key.startswith("examples")]
    metrics = {
        "exact_match" + tag.replace("/", "_", 1): sums[f"right{tag}"] / sums[f"examples{tag}"]
        for tag in tags
        if sums[f"examples{tag}"]
    }
    if sums["tokens"]:
        metrics["token_accuracy"] = sums["right_tokens"] / sums["tokens"]
        metrics["loss"] = sums["nats"] / sums["tokens"]
    metrics["examples"] = round(sums["examples"])
    return metrics | ({"unscored_problems": round(sums["unscored"])} if sums["unscored"] else {})


def make_probe_examples(task: Task, problems: Problems) -> Iterator[Example]:
    """Yield a fixed random subset of the problems, teacher-forced, for `lm.analysis.probes`."""
    for row in np.random.default_rng(0).permutation(len(problems.prompts))[:MAX_PROBE_EXAMPLES]:
        batch = make_batch(task, problems.take(slice(row, row + 1)))
        tokens, targets = batch.tokens[0], batch.targets[0]
        if batch.output_positions is None:
            positions = torch.arange(len(tokens))
        else:
            positions = batch.output_positions[0]
        has_target = targets != IGNORE_INDEX
        yield Example(tokens, positions[has_target], targets[has_target])


def _group_by_length(task: Task, problems: Problems, device: torch.device) -> Iterator[Problems]:
    """Yield batches whose prompts have one length, with the prompts' padding removed."""
    lengths = problems.lengths
    for length in np.unique(lengths):
        (rows,) = np.nonzero(lengths == length)
        batch_size = choose_batch_size(int(length) + problems.answers.shape[1], device)
        for start in range(0, len(rows), batch_size):
            prompts, answers = problems.take(rows[start : start + batch_size])
            yield Problems(
                prompts[:, :length], answers[:, :length] if task.labels_each_token else answers
            )


def get_answer_lengths(answers: Tokens) -> Tokens:
    """Return each answer's length up to its last token that is not padding, and at least 1."""
    return np.where(answers != PAD, np.arange(answers.shape[1]), 0).max(1) + 1


def _require_positions(network: Network, time: int, ids: Tensor | None) -> None:
    """Reject a problem that needs more rows than the network's position embedding has."""
    required, config = time if ids is None else int(ids.max()) + 1, network.config
    if config.learned_positions and required > config.context:
        raise UserError(
            f"The problem needs {required:,} positions, and the model has {config.context:,}. "
            "A model trained with --positions alibi has no such limit."
        )
