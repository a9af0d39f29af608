"""The interface of a body: everything between the embeddings and the unembedding."""

import json
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from lm.errors import UserError
from lm.model import seeded
from lm.model.config import ModelConfig
from lm.model.context import ForwardContext

# Maps a key ("seed/weight name") and a shape to an initial weight, deterministically.
Initializer = Callable[[str, torch.Size], Tensor]


class Footprint(NamedTuple):
    """A lower bound on a body's memory, counted in elements, for refusing what cannot fit."""

    weights: int
    activations: int  # for each token of a training batch


class Body(nn.Module, ABC):
    """A subclass builds its layers in `__init__`, and defines `forward` and `initializers`."""

    options: Mapping[str, Any] = {}  # the defaults of --body-options; on an instance, their values
    description: str = ""  # added to the model's title, such as "LSTM"
    needs_positions: ClassVar[bool] = True  # False if it needs no position embedding
    default_mode: ClassVar[str] = "random"  # the default of --body: "random" or "trained"
    trainable: ClassVar[bool] = True
    min_layers: ClassVar[int] = 1
    accepts_wiring: ClassVar[bool] = False  # whether --wiring applies
    uses_cache: bool = False  # if not, generation rereads the whole text for each token
    joins_caches: ClassVar[bool] = False  # whether its caches can be batched by `Cache.join`
    selects_outputs: ClassVar[bool] = False  # whether `forward` applies `ctx.select` itself
    stores_weights: ClassVar[bool] = False  # True if no seed of ours can draw them again

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config, self.options = config, {**self.options, **config.body_options}

    @abstractmethod
    def forward(self, x: Tensor, ctx: ForwardContext) -> Tensor:
        """Map [batch, time, width] to the same shape. No position may see a later one."""

    @abstractmethod
    def initializers(self) -> Mapping[str, Initializer]:
        """Map name patterns, such as "*.bias", to initialisers. A weight takes its first match."""

    def parts(self) -> Mapping[str, tuple[str, ...]]:
        """Map names for `--train` to weight-name patterns. Submodules need not be listed."""
        return {}

    def final_norm(self, x: Tensor) -> Tensor:
        """Apply what follows the last layer. The logit lens applies it to earlier layers too."""
        return x

    def summary(self) -> str:
        """Describe the body for a model card, apart from its width, layers and heads."""
        return self.description or type(self).__name__

    @classmethod
    def configure(cls, config: ModelConfig) -> ModelConfig:
        """Adapt a recipe's configuration, which describes a transformer, to this architecture."""
        return replace(
            config,
            matrices="orthogonal" if config.matrices == "monarch" else config.matrices,
            learned_positions=cls.needs_positions,
            alibi_slopes=(),
            head_gains=(),
            induction_head=None,
        )

    @classmethod
    def resolve_options(cls, config: ModelConfig) -> ModelConfig:
        """Check `--body-options`, and add the defaults, so that a run records every value."""
        refuse_unknown_options(config, cls.options)
        try:  # in the form that config.json will give back
            values = json.loads(json.dumps(dict(cls.options)))
        except TypeError as error:
            raise UserError(f"{cls.__name__}.options must hold JSON values: {error}.") from error
        for name, value in config.body_options.items():
            default = values[name]
            if isinstance(default, str) and not isinstance(value, str):
                value = str(value).lower()  # such as "none", which was read as None
            kinds = (float, int) if isinstance(default, float) else (type(default),)
            if default is not None and type(value) not in kinds:
                raise UserError(f"The option {name} takes a value like {default!r}, not {value!r}.")
            values[name] = value
        return replace(config, body_options=values)

    @classmethod
    def requested_width(cls, config: ModelConfig) -> int:
        """Return the `--width` that led to this configuration, if `configure` changes it."""
        return config.width

    @classmethod
    def paper_config(cls, config: ModelConfig) -> ModelConfig:
        """Apply the changes that `--recipe paper` makes to the model."""
        return config

    @classmethod
    def footprint(cls, config: ModelConfig) -> Footprint:
        """Estimate the body's memory without allocating it."""
        with torch.device("meta"):
            weights = sum(weight.numel() for weight in cls(config).parameters())
        return Footprint(weights, 2 * config.layers * config.width)

    def matrix(self, gain: float = 1.0) -> Initializer:
        """Initialise with std gain / sqrt(fan_in); orthogonally, if the recipe and shape allow."""

        def initialize(key: str, shape: torch.Size) -> Tensor:
            fan_out, fan_in = shape[0], shape[1:].numel()
            orthogonal = self.config.matrices != "normal" and max(fan_out, fan_in) % 2 == 0
            sample = seeded.orthogonal if orthogonal else seeded.normal
            return sample(key, fan_out, fan_in, gain / math.sqrt(fan_in)).reshape(shape)

        return initialize

    @staticmethod
    def normal(std: float) -> Initializer:
        """Initialise with independent normal entries."""
        return lambda key, shape: seeded.normal(key, 1, shape.numel(), std).view(shape)

    @staticmethod
    def constant(value: float) -> Initializer:
        """Initialise every entry to one value."""
        return lambda _, shape: torch.full(shape, float(value))


def refuse_unknown_options(config: ModelConfig, known: Collection[str]) -> None:
    if unknown := config.body_options.keys() - known:
        raise UserError(
            f"{config.architecture} has no option {min(unknown)!r}. It has "
            f"{', '.join(known) or 'none'}."
        )
