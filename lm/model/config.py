"""The configuration of a network: its shape, its initialisation and which parts are trained."""

import math
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self

from lm.errors import UserError, require_range
from lm.model.table_specs import TABLES, Table
from lm.serialization import saved_as

Wiring = Literal["plain", "residual", "residual-norm"]
MatrixInit = Literal["normal", "orthogonal", "monarch"]
EMBEDDINGS = ("tokens", "positions", "unembedding")  # the paper's trained matrices
EMBEDDING_PARTS = (*EMBEDDINGS, "basis")
MAX_LAYERS, MAX_SCALE = 1024, 10_000
MAX_ALIBI_SLOPE, MIN_ALIBI_SLOPE = 2.0, 1 / 32


@dataclass(frozen=True)
class Scales:
    """The initialisation scale of each kind of weight.

    `embedding` and `unembedding` are standard deviations. The others are gains: the entries of
    those matrices have a standard deviation of gain / sqrt(fan_in).
    """

    embedding: float = 1.0
    unembedding: float = 0.02
    query_key: float = 1.0
    value: float = 1.0
    attention_out: float = 1.0
    mlp_in: float = 1.0
    mlp_out: float = 1.0

    def __post_init__(self) -> None:
        for name, scale in vars(self).items():
            require_range(f"The scale {name}", scale, 0, MAX_SCALE)


@dataclass(frozen=True)
class InductionHeadConfig:
    """The settings of the hand-wired induction head in lm/bodies/induction_head.py."""

    match_score: float  # the attention logit of a position whose last two tokens match the query's
    # The fraction of that logit which comes from the older of the two tokens.
    previous_token_fraction: float = field(metadata=saved_as("older_share"))
    sink_score: float  # the logit of the first position, which a match must beat
    gap: int  # the number of most recent tokens that the head cannot attend to
    gain: float  # the factor on its values
    # Keys are divided by this root mean square, so that a token can learn to match more or less
    # strongly. With 0, they are normalised to unit length.
    key_scale: float = 0


@dataclass(frozen=True)
class ModelConfig:
    """Everything that determines a network at initialisation.

    Never change a default: runs that were saved before a field existed rely on it.
    """

    vocab_size: int
    context: int  # the longest sequence, in tokens
    width: int
    layers: int
    heads: int
    mlp_width: int
    seed: int = 0
    trained: tuple[str, ...] = EMBEDDINGS  # or any of TABLES, "body", "lora" or `Body.parts()`
    architecture: str = "transformer"
    activation: Literal["gelu", "gelu-tanh", "none"] = "gelu"
    matrices: MatrixInit = "orthogonal"
    scales: Scales = Scales()
    learned_positions: bool = True
    alibi_slopes: tuple[float, ...] = field(default=(), metadata=saved_as("slopes"))
    head_gains: tuple[float, ...] = ()  # each head's factor on the initial scale of Q and K
    # It takes the place of the last head of the first layer.
    induction_head: InductionHeadConfig | None = field(
        default=None, metadata=saved_as("copying_head")
    )
    tables: tuple[str, ...] = ()  # which of TABLES the model has
    bigram_rows: int = 0  # the height of the bigram table
    token_rows: int = 0  # the height of each layer's tables, if the vocabulary is that large
    chrono_init: bool = field(default=False, metadata=saved_as("chrono"))  # for an LSTM's gates
    bias: bool = False  # whether the linear layers have biases
    affine_norms: bool = False  # whether the LayerNorms have gains and biases
    head_width: int = 0  # the size of a query, in attention-only bodies
    wiring: Wiring = "residual-norm"  # what joins their layers
    body_options: dict[str, Any] = field(default_factory=dict, hash=False)  # see `Body.options`
    lora_rank: int = 0
    lora_skips: tuple[str, ...] = ()  # parts that were trained in full, and so have no adapter
    embedding_rank: int = 0  # the size of token and position vectors, if they share a basis
    tie_embeddings: bool = False  # whether the unembedding is the token embedding
    dropout: float = 0.0  # of the embeddings, the attention weights and each sublayer's output
    body_seed: int | None = None  # if it is not `seed`, as in a model that starts from another
    # The parts that were copied from such a model, because no seed can reproduce them.
    inherited: tuple[str, ...] = ()
    edited: bool = False  # whether a user changed some of those weights by hand

    def __post_init__(self) -> None:
        for name in ("vocab_size", "context", "width", "heads", "mlp_width"):
            require_range(name, getattr(self, name), 1)
        require_range("layers", self.layers, 0, MAX_LAYERS)
        require_range("lora_rank", self.lora_rank, 0, self.width)
        if self.tie_embeddings and not self.scales.embedding:
            raise UserError("--tie-embeddings needs an embedding scale above 0.")
        if unknown := set(self.tables) - set(TABLES):
            raise UserError(f"There is no lookup table {unknown.pop()!r}.")
        for name, table in self.table_layout.items():
            require_range(f"The height of the table {name}", table.num_rows, 1)

    @property
    def body(self) -> Literal["random", "trained"]:
        """The body is "random" only if none of it was ever trained, in this run or a parent."""
        return "trained" if get_body_parts((*self.trained, *self.inherited)) else "random"

    @property
    def trained_parts(self) -> tuple[str, ...]:
        """This is `trained`, without any embedding matrix that the model does not have."""
        exists = {"positions": self.learned_positions, "unembedding": not self.tie_embeddings}
        return tuple(part for part in self.trained if exists.get(part, True))

    @property
    def tied_scale(self) -> float:
        """This factor on tied token embeddings gives them the unembedding's initial scale."""
        return self.scales.unembedding / self.scales.embedding

    @property
    def trains_body_matrices(self) -> bool:
        return bool(set(get_body_parts(self.trained)) - {"norms", "lora"})

    @property
    def title(self) -> str:
        """The title says in a few words what is trained, any lookup tables included."""
        if self.edited:
            return "Edited weights"
        title = "Random body" if self.body == "random" else "Pretrained body, frozen"
        if not self.layers:
            title = "No body"
        elif "body" in self.trained:
            title = "Trained Monarch factors" if self.matrices == "monarch" else "Fully trained"
        elif trained_parts := get_body_parts(self.trained):
            title = f"Body trained in part ({', '.join(trained_parts)})"
        return f"{title}, with lookup tables" if self.tables else title

    @property
    def effective_body_seed(self) -> int:
        return self.seed if self.body_seed is None else self.body_seed

    @property
    def num_embedding_parameters(self) -> int:
        """This counts every parameter outside the body, those of the lookup tables included."""
        input_rows = self.vocab_size + self.context * self.learned_positions
        other_rows = self.embedding_rank + self.vocab_size * (not self.tie_embeddings)
        other_rows += sum(table.num_rows for table in self.table_layout.values())
        return input_rows * (self.embedding_rank or self.width) + other_rows * self.width

    @property
    def table_layout(self) -> dict[str, Table]:
        """These are the lookup tables, by the names of their weights, such as "value_0"."""
        layout = {}
        for layer in (None, *range(self.layers)):
            for part, spec in TABLES.items():
                if part in self.tables and spec.is_per_layer == (layer is not None):
                    name = part.removesuffix("-table").replace("-", "_")
                    is_hashed = spec.selected_by == "token pair"
                    layout[name if layer is None else f"{name}_{layer}"] = Table(
                        part,
                        spec._replace(hook_point=spec.hook_point.format(layer=layer)),
                        self.bigram_rows if is_hashed else min(self.token_rows, self.vocab_size),
                    )
        return layout

    def resize(self, width: int | None, heads: int | None) -> Self:
        """Change the shape, keeping the MLP's ratio and resampling the per-head values."""
        width, heads = width or self.width, heads or self.heads

        def resample(values: tuple[float, ...]) -> tuple[float, ...]:
            indices = ((2 * head + 1) * len(values) // (2 * heads) for head in range(heads))
            return values and tuple(values[index] for index in indices)

        return replace(
            self,
            width=width,
            heads=heads,
            mlp_width=self.mlp_width * width // self.width,
            alibi_slopes=resample(self.alibi_slopes),
            head_gains=resample(self.head_gains),
        )

    def as_gpt2(self) -> Self:
        """Return this shape with GPT-2's blocks and its N(0, 0.02) initialisation."""
        gain = 0.02 * math.sqrt(self.width)
        residual_gain = gain / math.sqrt(2 * max(1, self.layers))
        affine = self.body == "trained"  # frozen zero biases and unit gains would change nothing
        return replace(
            self,
            mlp_width=4 * self.width,
            activation="gelu-tanh",
            matrices="normal",
            scales=Scales(0.02, 0.02, gain, gain, residual_gain, gain, 2 * residual_gain),
            learned_positions=True,
            alibi_slopes=(),
            head_gains=(),
            induction_head=None,
            bias=affine,
            affine_norms=affine,
        )


def get_body_parts(parts: tuple[str, ...]) -> tuple[str, ...]:
    """Return the part names that belong to the body, leaving out embeddings and tables."""
    outside = (*EMBEDDING_PARTS, *TABLES)
    return tuple(part for part in parts if part not in outside and part.split(".")[0] != "tables")


def make_alibi_slopes(heads: int) -> tuple[float, ...]:
    """Return a geometric series, from a head that sees a word or two to one that sees sentences."""
    ratio = (MIN_ALIBI_SLOPE / MAX_ALIBI_SLOPE) ** (1 / max(1, heads - 1))
    return tuple(round(MAX_ALIBI_SLOPE * ratio**head, 6) for head in range(heads))
