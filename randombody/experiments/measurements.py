"""Measurements on a finished run besides its test score, saved in its record."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from lm.analysis import probes
from lm.analysis.circles import find_circle
from lm.model.network import Network
from randombody.experiments.construction import build_composition_network
from randombody.experiments.records import TRAIN_SCORE
from synthetic import scoring
from synthetic.model import TaskModel
from synthetic.task import Task
from synthetic.tasks.composition import Composition
from synthetic.tasks.imitation import Imitation
from synthetic.tasks.khop import KHop
from synthetic.tasks.long_addition import LongAddition

NUM_PROBLEMS = 500
NUM_ATTENTION_PROBLEMS = 100
NUM_SUMS_BY_DIGITS = dict.fromkeys((1, 2, 5, 10, 20, 50, 100, 200), 100) | {500: 20, 1000: 100}
FEWER_SUMS_BY_DIGITS = NUM_SUMS_BY_DIGITS | dict.fromkeys((200, 500, 1000), 20)
NUM_SUMS_IF_FAILING = 10
SUMS_PER_BATCH = 5  # the attention bias of a 1,000-digit sum takes 64 MB

# The keys under which records hold the measurements.
SCORE_BY_HOPS = "hops"
SCORE_BY_DISPLACEMENT = "displacement"
SCORE_BY_NUM_FUNCTIONS = "functions"
SCORE_BY_LENGTH, QUICK_SCORE_BY_LENGTH = "length", "quick-length"
PROBES = "probes"
UNTRAINED_PROBES = "untrained"
CIRCLES = "circles"
ATTENTION = "gaze"
CONSTRUCTION = "constructed"
CONSTANT_PREDICTOR_KL = "guessing"


def score_on_training_problems(model: TaskModel, task: Task) -> float:
    problems = task.training_set(np.random.default_rng(0), NUM_PROBLEMS, 1)
    return model.evaluate(problems)["exact_match"]


def score_by_hops(model: TaskModel, task: KHop) -> dict[str, dict[str, float]]:
    return {
        str(hops): _score_on_variant(model, replace(task, fewest_hops=hops, most_hops=hops))
        for hops in range(task.fewest_hops, task.most_hops + 1)
    }


def score_by_displacement(model: TaskModel, task: Composition) -> list[float]:
    """Return the exact match with none, one, ... and all of the functions out of order."""
    return [
        _score_on_variant(model, replace(task, displacement=count))["exact_match"]
        for count in range(len(task.slots) + 1)
    ]


def score_by_num_functions(model: TaskModel, task: Composition) -> dict[str, float]:
    """Return the exact match on new compositions, by their number of non-identity functions."""
    rng = np.random.default_rng(0)
    unseen = task.in_order[task.held_out(task.make_problems(rng, task.in_order))]
    scores = {}
    for count in range(1, len(task.slots) + 1):
        functions = rng.choice(unseen[(unseen > 0).sum(1) == count], NUM_PROBLEMS)
        scores[str(count)] = model.evaluate(task.make_problems(rng, functions))["exact_match"]
    return scores


def score_by_length(
    model: TaskModel, task: LongAddition, sums_by_digits: dict[int, int]
) -> dict[str, dict[str, int]]:
    """Count correct answers by length. Stop at NUM_SUMS_IF_FAILING if under half are correct."""
    scores = {}
    for digits, num_sums in sums_by_digits.items():
        rng = np.random.default_rng([model.network.config.seed, digits])
        prompts, answers = map(torch.tensor, replace(task, digits=digits).unseen(rng, num_sums))
        num_correct = examples = 0
        for batch, expected in zip(
            prompts.split(SUMS_PER_BATCH), answers.split(SUMS_PER_BATCH), strict=True
        ):
            generated, _ = scoring.generate_answers(model.network, task, batch, expected.shape[1])
            num_correct += int((generated == expected).all(1).sum())
            examples += len(batch)
            if examples == NUM_SUMS_IF_FAILING and num_correct < examples / 2:
                break
        scores[str(digits)] = {"right": num_correct, "examples": examples}
    return scores


def probe_layers(model: TaskModel, task: Task) -> dict[str, dict[str, float]]:
    return probes.probe_network(
        model.network, scoring.make_probe_examples(*model.get_eval_problems())
    )


def probe_layers_before_training(model: TaskModel, task: Task) -> dict[str, dict[str, float]]:
    network = Network(model.network.config).eval()
    return probes.probe_network(network, scoring.make_probe_examples(*model.get_eval_problems()))


def find_embedding_circles(model: TaskModel, task: Task) -> Any:
    return find_circle(model.network.compute_dense_matrices()["tokens"].numpy())


def measure_composition_attention(model: TaskModel, task: Composition) -> dict[str, Any]:
    """Measure the attention paid to the function and the digit that each answer digit depends on.

    "function" and "digit" hold each layer's highest mean attention weight over its heads.
    "map" is the mean attention map of "layer", in which their sum is highest.
    """
    batch = scoring.make_batch(task, task.unseen(np.random.default_rng(0), NUM_ATTENTION_PROBLEMS))
    assert batch.output_positions is not None
    queries = batch.output_positions[0]
    function_keys = (queries - queries[0]) // task.length
    digit_keys = queries + 1 - task.length
    _, recording = model.network.trace(batch.tokens)
    maps = torch.stack([layer.mean(0) for layer in recording.attention])  # [layer, head, q, k]
    to_function = maps[:, :, queries, function_keys].mean(2).amax(1)
    to_digit = maps[:, :, queries, digit_keys].mean(2).amax(1)
    layer = int((to_function + to_digit).argmax())
    return {
        "function": to_function.tolist(),
        "digit": to_digit.tolist(),
        "layer": layer + 1,
        "map": maps[layer, :, queries].mean(0).round(decimals=3).tolist(),
    }


def score_constructed_network(model: TaskModel, task: Composition) -> dict[str, float]:
    """Score the network that is constructed for the model's task, on all in-order compositions."""
    problems = task.make_problems(np.random.default_rng(0), task.in_order)
    return scoring.average_metrics(
        scoring.sum_metrics(build_composition_network(task), task, problems)
    )


def compute_constant_predictor_kl(model: TaskModel, task: Imitation) -> float:
    """Return the KL divergence from the teacher of the best prediction that ignores the input."""
    teacher = task.get_teacher_probs(task.test_set().prompts)
    return float((teacher.xlogy(teacher) - teacher.xlogy(teacher.mean(0))).sum(2).mean())


def _score_on_variant(model: TaskModel, variant: Task) -> dict[str, float]:
    return model.evaluate(variant.unseen(np.random.default_rng(0), NUM_PROBLEMS))


# Each is called with a model and its task.
MEASUREMENTS: dict[str, Callable[[TaskModel, Any], Any]] = {
    TRAIN_SCORE: score_on_training_problems,
    SCORE_BY_HOPS: score_by_hops,
    SCORE_BY_DISPLACEMENT: score_by_displacement,
    SCORE_BY_NUM_FUNCTIONS: score_by_num_functions,
    SCORE_BY_LENGTH: partial(score_by_length, sums_by_digits=NUM_SUMS_BY_DIGITS),
    QUICK_SCORE_BY_LENGTH: partial(score_by_length, sums_by_digits=FEWER_SUMS_BY_DIGITS),
    PROBES: probe_layers,
    UNTRAINED_PROBES: probe_layers_before_training,
    CIRCLES: find_embedding_circles,
    ATTENTION: measure_composition_attention,
    CONSTRUCTION: score_constructed_network,
    CONSTANT_PREDICTOR_KL: compute_constant_predictor_kl,
}
