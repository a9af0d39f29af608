"""The update rule of the lookup tables, whose cost follows the rows that a batch used.

Like SOAP, it whitens the gradient with the covariance of its columns. Unlike SOAP, it has no
momentum and keeps one second moment for each row, so a row with no gradient does not move, apart
from weight decay. A sparse gradient and its dense equivalent therefore give the same update.
"""

from typing import Any

import torch
from torch import Tensor

from lm.model.kernels import pad_rows

COVARIANCE_UPDATE_INTERVAL, COVARIANCE_DECAY = 4, 0.9
WHITENING_UPDATE_INTERVAL, EXTRA_EARLY_WHITENING_UPDATES = 40, (3, 5, 11, 21)
RIDGE = 0.01  # added to the covariance's eigenvalues, whose mean is 1
# This multiple of the batch's median second moment is added to each row's. A rare token then takes
# small steps, where Adam would let one example rewrite its row.
DAMPING = 10
WEIGHT_DECAY_INTERVAL = 10  # it touches every row, so it is applied for several steps at once


def init_table_state(table: Tensor) -> dict[str, Tensor]:
    """Return the optimiser's state for a table. Checkpoints store these keys."""
    num_rows, size = table.shape
    return {
        "step": torch.tensor(0),
        "square": table.new_zeros(num_rows),
        "covariance": table.new_zeros(size, size),
        "whitening": torch.eye(size, device=table.device),
    }


def update_table(table: Any, state: dict[str, Tensor], group: dict[str, Any]) -> None:
    """Take one step on the rows that have a gradient. A sparse gradient must be coalesced."""
    step, beta2 = int(state["step"].add_(1)), group["betas"][1]
    if table.grad.is_sparse:
        rows, gradient = table.grad.indices()[0], table.grad.values()
    else:
        rows, gradient = torch.arange(len(table), device=table.device), table.grad
    gradient = pad_rows(gradient)

    early = step in EXTRA_EARLY_WHITENING_UPDATES
    if early or step % COVARIANCE_UPDATE_INTERVAL == 1:
        # Dividing by the root of each row's norm keeps the commonest tokens from dominating it.
        samples = gradient * (gradient.norm(dim=1, keepdim=True) + 1e-20).rsqrt()
        state["covariance"].mul_(COVARIANCE_DECAY).add_(samples.T @ samples)
    if early or step % WHITENING_UPDATE_INTERVAL == 1:
        state["whitening"] = _compute_whitening(state["covariance"])

    direction = (gradient @ state["whitening"])[: len(rows)].float()
    square = direction.norm(dim=1).square() / direction.shape[1]
    moment = state["square"].mul_(beta2).index_add_(0, rows, square, alpha=1 - beta2)[rows]
    median = moment.where(square > 0, torch.nan).nanmedian().nan_to_num()
    scale = ((moment + DAMPING * median) / (1 - beta2**step) + 1e-24).rsqrt()
    table.index_add_(0, rows, direction.mul_(-group["lr"] * scale[:, None]))
    if step % WEIGHT_DECAY_INTERVAL == 0:
        table.mul_(max(0, 1 - group["lr"] * group["weight_decay"]) ** WEIGHT_DECAY_INTERVAL)


def _compute_whitening(covariance: Tensor) -> Tensor:
    """Return the covariance's inverse square root, scaled to keep a typical gradient's norm."""
    ridge = RIDGE * torch.eye(len(covariance), device=covariance.device)
    with torch.autocast(covariance.device.type, enabled=False):
        covariance = covariance.nan_to_num(0, 0, 0)  # the trainer reports a run that diverged
        normalized = covariance / covariance.diag().mean().clamp(min=1e-30)
        eigenvalues, basis = torch.linalg.eigh(normalized + ridge)
        return (basis * eigenvalues.clamp(min=RIDGE / 10).rsqrt()) @ basis.T
