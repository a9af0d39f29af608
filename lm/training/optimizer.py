"""Construction of the optimiser, with a parameter group for each trained weight."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from lm.model.network import Network
from lm.model.tables import is_table
from lm.training.config import OptimizerConfig
from lm.training.soap import Soap


def make_optimizer(network: Network, config: OptimizerConfig) -> torch.optim.Optimizer:
    """Build SOAP or AdamW. Frozen weights are left out, so they get no state and no decay."""
    groups = []
    for name, weight in network.trained_weights().items():
        weight_decay = config.weight_decay
        if name.startswith("body."):
            peak = config.body_learning_rate
        elif is_table(name):
            peak, weight_decay = config.table_learning_rate, config.table_weight_decay
        elif name == "unembedding":
            peak = config.unembedding_learning_rate
        else:
            peak = config.basis_learning_rate if name == "basis" else config.embedding_learning_rate
            if config.embedding_weight_decay is not None:
                weight_decay = config.embedding_weight_decay
        group = {"params": [weight], "lr": peak, "peak_lr": peak, "weight_decay": weight_decay}
        groups.append(group | {"is_table": is_table(name)})
    betas = (config.beta1, config.beta2)
    if config.name == "soap":
        return Soap(groups, betas, config.weight_decay)
    return torch.optim.AdamW(groups, betas=betas, fused=True)


def densify_gradients(weights: Sequence[Tensor]) -> Iterator[Tensor]:
    """Yield the weights to clip. `clip_grad_norm_` refuses a sparse gradient, but not its rows."""
    for weight in weights:
        if weight.grad is not None and weight.grad.is_sparse:
            rows = weight.grad.values()
            weight = torch.empty_like(rows)
            weight.grad = rows
        yield weight
