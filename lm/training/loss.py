"""The training loss: cross-entropy, summed over a batch's targets."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lm.model.context import ForwardContext
from lm.model.kernels import pad_rows
from lm.model.network import Network
from lm.training.dataset import IGNORE_INDEX, Batch


class SummedLoss(nn.Module):
    """A network and its loss as one module, for accelerate to wrap, autocast and compile."""

    def __init__(self, network: Network) -> None:
        super().__init__()
        self.network = network

    def forward(self, batch: Batch) -> Tensor:
        return compute_loss(self.network, batch)


def compute_loss(network: Network, batch: Batch, sparse_gradients: bool = False) -> Tensor:
    """Run the forward pass and return the loss, summed (not averaged) over the targets."""
    # `documents` holds ids that keep the stories in one sequence from attending to each other.
    ctx = ForwardContext(
        batch.output_positions,
        batch.documents,
        position_ids=batch.position_ids,
        row_dropout=batch.row_dropout,
        sparse_gradients=sparse_gradients,
    )
    features = network.features(batch.tokens, ctx)
    if batch.distributions is not None:
        log_probabilities = network.unembed(features).float().log_softmax(2)
        return F.kl_div(log_probabilities, batch.distributions, reduction="sum")
    features, weight = network.get_logit_factors(features)
    bias = None
    if batch.sampled is not None:
        # A sampled softmax: the targets index a few rows, and the bias corrects for the sampling.
        weight = pad_rows(F.embedding(batch.sampled.tokens, weight, sparse=sparse_gradients))
        bias = pad_rows(batch.sampled.log_weights, -torch.inf)
    return F.linear_cross_entropy(
        features.flatten(0, 1),
        weight,
        batch.targets.flatten(),
        linear_bias=bias,
        reduction="sum",
        ignore_index=IGNORE_INDEX,
    )
