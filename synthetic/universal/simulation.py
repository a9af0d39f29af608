"""Run a target and the fixed body that simulates it on the same input, and compare them."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from lm.model import seeded
from lm.model.context import ForwardContext
from lm.model.network import Network
from synthetic import scoring
from synthetic.model import TaskModel
from synthetic.universal import compiler
from synthetic.universal.compiler import BodyOutput, FixedBody

BATCH_SIZE, SEQUENCE_LENGTH = 2, 16


@dataclass(frozen=True)
class Simulation:
    """A compiled embedding, with the outputs of the target and of the body that simulates it."""

    embedding: Tensor
    target: BodyOutput
    simulator: BodyOutput

    @property
    def error(self) -> float:
        return float((self.target.outputs - self.simulator.outputs).abs().max())

    @property
    def attention_error(self) -> float:
        return float((self.target.attention - self.simulator.attention).abs().max())


def simulate(body: FixedBody, target: Network, inputs: Tensor) -> Simulation:
    embedding = body.compile(target)
    return Simulation(embedding, compiler.run_body(target, inputs), body.run(inputs @ embedding))


def make_random_inputs(width: int, seed: int) -> Tensor:
    vectors = seeded.normal(f"{seed}/inputs", BATCH_SIZE * SEQUENCE_LENGTH, width, std=1)
    return vectors.double().view(BATCH_SIZE, SEQUENCE_LENGTH, width)


def embed_tokens(target: Network, tokens: Tensor) -> Tensor:
    return target.embed(tokens, torch.arange(tokens.shape[1]), ForwardContext()).detach()


def make_task_inputs(model: TaskModel, target: Network, seed: int) -> Tensor:
    """Return the target's embeddings of a few sampled problems."""
    problems = model.task.sample(np.random.default_rng(seed), BATCH_SIZE)
    return embed_tokens(target, scoring.make_batch(model.task, problems).tokens)


def decode_answer(model: TaskModel, output: BodyOutput) -> str:
    """Decode the one-token answer at the last position of the first sequence."""
    unembedding = model.network.compute_dense_matrices()["unembedding"]
    logits = output.outputs[0, -1] @ unembedding.double().T
    return model.task.show_answer([int(logits.argmax())])
