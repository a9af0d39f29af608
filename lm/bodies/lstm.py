"""An LSTM body, as a baseline. Its state is not reset between packed documents."""

import math
from dataclasses import replace
from typing import override

import torch
from torch import Tensor, nn

from lm.model.body import Body, Footprint, Initializer
from lm.model.config import ModelConfig
from lm.model.context import ForwardContext


class LSTM(Body):
    description = "LSTM"
    needs_positions = False
    default_mode = "trained"
    uses_cache = True

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        self.cells = nn.LSTM(config.width, config.width, config.layers, batch_first=True)

    @override
    def forward(self, x: Tensor, ctx: ForwardContext) -> Tensor:
        # On a GPU, autocast would choose fp16, in which many small gradients round to zero.
        if not x.is_cpu and torch.is_autocast_enabled(x.device.type):
            with torch.autocast(x.device.type, enabled=False):
                return self.forward(x.float(), ctx)
        states = ctx.cache.states if ctx.cache else {}
        zeros = x.new_zeros(1, len(x), self.config.width)
        # Run one layer at a time, because nn.LSTM returns only the last layer's outputs.
        for layer, weights in enumerate(self.cells.all_weights):
            x, *states[layer] = torch.lstm(
                x,
                states.get(layer, [zeros, zeros]),
                [weight.to(x.dtype) for weight in weights],
                has_biases=True,
                num_layers=1,
                dropout=0.0,
                train=torch.is_grad_enabled(),
                bidirectional=False,
                batch_first=True,
            )
            x = ctx.apply_dropout(ctx.hook_point(f"blocks.{layer}.residual", x))
        return x

    @override
    def initializers(self) -> dict[str, Initializer]:
        return {
            "cells.weight_*": self.matrix(),
            "cells.bias_ih_*": self.init_chrono if self.config.chrono_init else self.constant(0),
            "cells.bias_hh_*": self.constant(0),
        }

    def init_chrono(self, key: str, shape: torch.Size) -> Tensor:
        """Return gate biases for chrono initialisation (after Tallec and Ollivier, 2018).

        The cells' memory spans then range from 2 tokens to the whole context. With zero biases,
        every cell would forget half of its state at each token.
        """
        width, max_span = self.config.width, self.config.context - 1
        forget = torch.tensor([math.log(1 + (max_span - 1) * n / width) for n in range(width)])
        # PyTorch orders the gates as input, forget, cell, output.
        return torch.cat([-forget, forget, torch.zeros(2 * width)]).bfloat16().float()

    @override
    def parts(self) -> dict[str, tuple[str, ...]]:
        return {f"blocks.{layer}": (f"cells.*_l{layer}",) for layer in range(self.config.layers)}

    @classmethod
    @override
    def configure(cls, config: ModelConfig) -> ModelConfig:
        return replace(super().configure(config), matrices="normal", heads=1)

    @classmethod
    @override
    def footprint(cls, config: ModelConfig) -> Footprint:
        return Footprint(8 * config.layers * config.width**2, 6 * config.layers * config.width)
