"""Checks that `--body-options` and `--lora` take effect in a body."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from lm.errors import UserError
from lm.model import lora, seeded
from lm.model.body import Body
from lm.model.config import ModelConfig
from lm.model.context import ForwardContext
from lm.model.network import Network, hash_tensors
from lm.plugins import class_name


def refuse_unused_body_options(body: type[Body], config: ModelConfig) -> None:
    """Raise `UserError` if resetting a body option changes neither the weights nor the output."""
    overrides = _find_overrides(body, config)
    digest = _hash_behavior(body, config) if overrides else None
    for name, value in overrides.items():
        reset = _resolve_without(body, config, overrides, name)
        if digest and reset and _hash_behavior(body, reset) == digest:
            raise UserError(
                f"--body-options {name}={value} has no effect: {class_name(config.architecture)} "
                f"has the same weights and output without it, over {config.context:,} tokens. "
                "Remove it, or also set the option that enables it."
            )


def refuse_unadapted_experts(network: Network) -> None:
    """Raise `UserError` if LoRA trains, and a frozen weight is [experts, rows, columns]."""
    if "lora" not in network.config.trained:
        return
    for path, module in network.body.named_modules():
        if lora.is_linear(module) or isinstance(module, nn.Conv1d):
            continue
        for name, weight in module.named_parameters(path, recurse=False):
            is_stacked = weight.ndim == 3 and min(weight.shape) > 1
            if is_stacked and network.config.width in weight.shape and not weight.requires_grad:
                raise UserError(
                    f"--lora cannot reach {name}: it holds {len(weight)} stacked matrices, not a "
                    "linear layer. Add its part, such as mlp, to --train, or remove --lora."
                )


def _find_overrides(body: type[Body], config: ModelConfig) -> dict[str, Any]:
    """Return the options that differ from their defaults and are not derived from other options."""
    defaults = (_resolve_without(body, config, {}) or config).body_options
    overrides = {key: x for key, x in config.body_options.items() if x != defaults.get(key)}
    for name in list(overrides):
        if _resolve_without(body, config, overrides, name) == config:
            del overrides[name]
    return overrides


def _resolve_without(
    body: type[Body], config: ModelConfig, overrides: Mapping[str, Any], name: str | None = None
) -> ModelConfig | None:
    """Resolve `overrides` with `name` at its default. Return None if the result is invalid."""
    remaining = {key: x for key, x in overrides.items() if key != name}
    try:
        resolved = body.resolve_options(replace(config, body_options=remaining))
    except UserError:
        return None
    return replace(config, body_options=resolved.body_options)


@torch.no_grad()
def _hash_behavior(body: type[Body], config: ModelConfig) -> str | None:
    """Hash the weights and the training-mode output over a full context, or return None on error.

    Trained weights get noise, since a zero-initialised layer would mask an option's effect.
    """
    tokens = torch.from_numpy(seeded.integers("options", config.context, config.vocab_size))
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)  # for dropout
        try:
            network = Network(config, body=body).train()
            for name, weight in network.trained_weights().items():
                weight.add_(Body.normal(0.02)(f"options/{name}", weight.shape))
            output = network.features(tokens[None], ForwardContext())
        except Exception:  # a custom body may raise any type if an option is required
            return None
    return hash_tensors({**dict(network.body.named_parameters(prefix="body")), "output": output})
