"""LoRA (Hu et al., 2021): a frozen matrix W acts as W + B A, and only low-rank A and B train."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lm.model import seeded
from lm.model.body import Body, Initializer

INITIALIZERS: dict[str, Initializer] = {
    "*.lora_a": lambda key, shape: seeded.normal(key, shape[0], shape[1], shape[1] ** -0.5),
    "*.lora_b": Body.constant(0),
}


def is_linear(layer: nn.Module) -> bool:
    return hasattr(layer, "in_features") and hasattr(layer, "out_features")


def add_lora(layer: Any, rank: int) -> None:
    """Add the update with a hook. A wrapper would rename the weights, and names seed the draws."""
    layer.lora_a = nn.Parameter(torch.empty(rank, layer.in_features))
    layer.lora_b = nn.Parameter(torch.empty(layer.out_features, rank))
    layer.register_forward_hook(_add_update)


def merge_weight(layer: Any) -> Tensor:
    """Return a linear layer's weight, plus its LoRA update if it has one."""
    return layer.weight + layer.lora_b @ layer.lora_a if hasattr(layer, "lora_a") else layer.weight


def _add_update(layer: Any, inputs: tuple[Tensor], output: Tensor) -> Tensor:
    return output + F.linear(F.linear(inputs[0], layer.lora_a), layer.lora_b)
