"""The configuration of a training run. A recipe is such a config, which options then override."""

import hashlib
import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any, Self

from lm.model.config import ModelConfig
from lm.serialization import saved_as, to_plain_data
from lm.training.options import OptimizerName, RecipeName, Schedule

EVALS_PER_RUN, MIN_STEPS_BETWEEN_EVALS = 20, 10
# The basis's learning rate over its initial scale, as a multiple of that ratio for the tokens.
BASIS_LEARNING_RATE_FACTOR = 0.5
# The standard deviation of the initial logits under `tie_embeddings`, for unit-variance features.
TIED_LOGIT_SCALE = 1.5


@dataclass(frozen=True)
class OptimizerConfig:
    """The optimiser, the peak learning rate of each part of the model, and their schedule.

    `saved_as` gives a field's key in config.json, where that differs from its name.
    """

    name: OptimizerName
    embedding_learning_rate: float = field(metadata=saved_as("embedding_rate"))
    body_learning_rate: float = field(metadata=saved_as("body_rate"))
    unembedding_learning_rate: float = field(metadata=saved_as("unembedding_rate"))
    beta1: float = 0.9
    beta2: float = 0.98
    weight_decay: float = 0.0
    warmup_steps: int = 20
    schedule: Schedule = field(default="linear", metadata=saved_as("decay"))
    # The learning rate decays over this last fraction of the run.
    decay_fraction: float = field(default=0.6, metadata=saved_as("decay_share"))
    # The embeddings' learning rate is so high that they may need less than `weight_decay`.
    embedding_weight_decay: float | None = field(default=None, metadata=saved_as("embedding_decay"))
    max_grad_norm: float = 1.0
    max_warmup_fraction: float = 0.2  # shortens a recipe's warm-up in a short run
    table_learning_rate: float = 0.0  # of the lookup tables
    table_weight_decay: float = 0.0
    basis_learning_rate: float = 0.0  # of low-rank embeddings' basis

    @classmethod
    def from_paper(cls, learning_rate: float, weight_decay: float) -> Self:
        """Return Zhong and Andreas's settings: AdamW, 500 warm-up steps and cosine decay."""
        return cls(
            "adamw",
            embedding_learning_rate=learning_rate,
            body_learning_rate=learning_rate,
            unembedding_learning_rate=learning_rate,
            beta2=0.999,
            weight_decay=weight_decay,
            warmup_steps=500,
            schedule="cosine",
            decay_fraction=1.0,
        )

    def with_learning_rate(self, learning_rate: float | None) -> Self:
        """Set the unembedding's learning rate, and scale the others in proportion."""
        if learning_rate is None:
            return self
        factor = learning_rate / self.unembedding_learning_rate
        return replace(
            self,
            embedding_learning_rate=factor * self.embedding_learning_rate,
            basis_learning_rate=factor * self.basis_learning_rate,
            table_learning_rate=factor * self.table_learning_rate,
            body_learning_rate=factor * self.body_learning_rate,
            unembedding_learning_rate=learning_rate,
        )

    def learning_rate_factor(self, step: int, steps: int) -> float:
        """Return the fraction of the peak at a zero-based step: warm up, hold, then decay to 0."""
        warmup = min(self.warmup_steps, int(self.max_warmup_fraction * steps))
        if step < warmup:
            return (step + 1) / warmup
        if self.schedule == "constant":
            return 1.0
        remaining = min(1.0, (steps - step) / min(self.decay_fraction * steps, steps - warmup))
        return remaining if self.schedule == "linear" else (1 - math.cos(math.pi * remaining)) / 2


@dataclass(frozen=True, kw_only=True)
class RunConfig:
    """Everything that determines a run's result, apart from its data and hardware rounding.

    Never change a default: runs that were saved before a field existed rely on it.
    """

    recipe: RecipeName
    model: ModelConfig
    optimizer: OptimizerConfig
    batch_size: int
    steps: int
    name_swap: float = 0.0  # the fraction of training stories whose characters are renamed
    # Whether the target at a swapped name's first mention is the original name, or there is none.
    predicts_original_names: bool = False
    bigram_dropout: float = 0.0  # the fraction of the bigram table's looked-up rows that are zeroed
    table_dropout: float = 0.0  # the same for the other lookup tables
    # Whether each row of a story batch has a random stream of its own, and the full softmax. A
    # process then builds only its own rows.
    independent_rows: bool = False
    eval_every: int | None = None  # in steps; see `eval_interval`
    eval_size: int | None = None  # in documents or problems; `None` lets the dataset choose

    def override(self, **values: Any) -> Self:
        """Return a copy with these fields of the config, its model or its optimiser replaced.

        `None` values are ignored. The MLP's width and the per-head values follow the new shape.
        """
        config = replace_known(self, values)
        model = replace_known(self.model.resize(values.get("width"), values.get("heads")), values)
        return replace(config, model=model, optimizer=replace_known(config.optimizer, values))

    @property
    def eval_interval(self) -> int:
        return self.eval_every or max(self.steps // EVALS_PER_RUN, MIN_STEPS_BETWEEN_EVALS)

    @property
    def digest(self) -> str:
        """This hash detects stale experiment records.

        It omits the vocabulary size, and fields at their defaults, so a new field changes no hash.
        """
        config = RunConfig(**{f.name: getattr(self, f.name) for f in fields(RunConfig)})
        values = to_plain_data(config, canonical=True)
        del values["model"]["vocab_size"]
        return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:16]


def make_recipe(
    *, width: int, batch_size: int, steps: int, optimizer: OptimizerConfig, **model_fields: Any
) -> RunConfig:
    """Return a config with two layers and an MLP as wide as the model, by default.

    A task replaces the placeholders for `vocab_size` and `context`.
    """
    defaults: dict[str, Any] = {"vocab_size": 1, "context": 1, "layers": 2, "mlp_width": width}
    model = ModelConfig(width=width, **defaults | model_fields)
    return RunConfig(
        recipe="tuned", model=model, optimizer=optimizer, batch_size=batch_size, steps=steps
    )


def replace_known[Config](config: Config, values: Mapping[str, Any]) -> Config:
    """Replace each field of a dataclass for which `values` has something other than `None`."""
    changes = {name: values[name] for name in vars(config) if values.get(name) is not None}
    return replace(config, **changes)  # type: ignore[type-var]
