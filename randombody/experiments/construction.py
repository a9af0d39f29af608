"""A one-layer transformer that composes bijections step by step, with weights set by formula.

Each digit of the answer is one function applied to one earlier digit. One head fetches that
function, another fetches that digit, and the MLP has a unit for each pair of the two.
"""

import itertools
import math

import torch

from lm.errors import UserError
from lm.model.config import EMBEDDINGS, ModelConfig
from lm.model.network import Network
from synthetic.tasks.composition import DIGITS, Composition

SHARPNESS = 40.0  # large enough to make the softmax an argmax, and the GELU a ReLU


def build_composition_network(task: Composition) -> Network:
    """Build a network that solves the task without training."""
    if "p" in task.slots or not task.step_by_step:
        raise UserError("The construction is for bijections, step by step.")
    vocab_size, context, num_functions = (
        len(task.vocabulary),
        task.context,
        len(task.function_names),
    )
    # The residual stream holds four one-hot vectors side by side, then a column that stays zero.
    token_start, position_start, fetched_start, answer_start, zero_column = itertools.accumulate(
        [0, vocab_size, context, vocab_size, DIGITS]
    )
    head_dim = max(vocab_size, context, zero_column // 2 + 1)
    width, mlp_width = 2 * head_dim, num_functions * DIGITS
    config = ModelConfig(vocab_size, context, width, 1, 2, mlp_width, trained=(*EMBEDDINGS, "body"))
    network = Network(config)
    weights = {name: torch.zeros_like(weight) for name, weight in network.trained_weights().items()}
    query, key, value, out = (
        weights[f"body.blocks.0.attention.{name}.weight"]
        for name in ("query", "key", "value", "out")
    )
    up, down = (weights[f"body.blocks.0.mlp.{name}.weight"] for name in ("up", "down"))
    identity = torch.eye(width)

    def select(column: int, num_ones: int) -> torch.Tensor:
        """Return the row that reads a column through LayerNorm, given the stream's count of 1s."""
        deviation = math.sqrt(num_ones / width * (1 - num_ones / width))
        return (identity[column] - identity[zero_column]) * deviation

    # Both heads use the position as their key and the token as their value.
    for position in range(context):
        weights["positions"][position, position_start + position] = 1
        key[position] = key[head_dim + position] = select(position_start + position, 2)
    for token in range(vocab_size):
        weights["tokens"][token, token_start + token] = 1
        value[token] = value[head_dim + token] = select(token_start + token, 2)
        out[fetched_start + token, [token, head_dim + token]] = 1

    first_output = len(task.slots) + task.length - 1
    for position in range(first_output, context - 1):
        is_here = SHARPNESS * math.sqrt(head_dim) * select(position_start + position, 2)
        query[(position - first_output) // task.length] += is_here  # this step's function
        query[head_dim + position + 1 - task.length] += is_here  # the digit one string back

    # A unit fires only if both its function and its digit were fetched. The MLP has no bias, so
    # the sum of the position columns, which is always 1, serves as one.
    bias = sum(select(position_start + position, 4) for position in range(context))
    pairs = itertools.product(range(num_functions), range(DIGITS))
    for unit, (function, digit) in enumerate(pairs):
        matches = select(fetched_start + DIGITS + function, 4) + select(fetched_start + digit, 4)
        up[unit] = SHARPNESS * (matches - 1.5 * bias)
        down[answer_start + task.lookup_tables[0][function][digit], unit] = 1
    weights["unembedding"][:DIGITS] = identity[answer_start:zero_column]
    network.load_state_dict(weights, strict=False)
    return network.eval()
