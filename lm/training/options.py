"""The training options: each field is a command-line flag and a keyword of `randombody.train`.

This file imports nothing heavy, so that `--help` is quick.
"""

import ast
import json
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self, override

from annotated_types import Interval

from lm.errors import UserError
from lm.model.config import MAX_LAYERS, Scales, Wiring, get_body_parts
from lm.model.table_specs import TABLES
from lm.plugins import class_name, get_recorded_class_name

TINYSTORIES = "roneneldan/TinyStories"
DEFAULT_MINUTES = 10.0  # of a story run with no explicit length
PARENT_OPTIONS = ("body_from", "init_from", "embeddings_from")  # these name a model
# These may name a local file, which a published run must not reveal.
PATH_OPTIONS = (*PARENT_OPTIONS, "data", "tokenizer", "pairs", "test_pairs")
MAX_SEED, MAX_STEPS = 2**63 - 1, 10**9 - 1
Flags = dict[str, Any]  # options as JSON, which config.json records under "settings"
Precision = Literal["fp32", "bf16", "fp16"]
OptimizerName = Literal["adamw", "soap"]
Schedule = Literal["linear", "cosine", "constant"]
RecipeName = Literal["tuned", "tables", "plain", "shared", "paper"]
# pydantic enforces these bounds, when `parse_dataclass` builds the options.
Count = Annotated[int | None, Interval(ge=1, le=MAX_STEPS)]
Rows = Annotated[int | None, Interval(ge=1, le=1_000_000)]
Positive = Annotated[float | None, Interval(gt=0, le=1000)]
NonNegative = Annotated[float | None, Interval(ge=0, le=1000)]
Fraction = Annotated[float | None, Interval(ge=0, lt=1)]
TextColumn = Annotated[str | None, "the column that holds the text, where a table has several"]
Encoding = Annotated[
    str | None, "the files' character encoding, such as cp1251 or gbk (default: UTF-8)"
]
Separator = Annotated[
    str | None,
    "what separates documents in plain text: blank, line, rule, quotes, file, or any text of "
    "your own; in a CSV file, what separates cells (default: detected for each file)",
]


@dataclass(frozen=True, kw_only=True)
class TrainOptions:
    """The options that both trainers accept. One that the user did not give is `None`.

    An option overrides the field of the same name in `RunConfig`, `ModelConfig` or
    `OptimizerConfig`, so a new hyperparameter needs only a field here and a field there.
    """

    body: Annotated[
        Literal["random", "trained", "both"] | None,
        "freeze the body at its random initialisation (the default), train it too, or train both "
        "models, with the same shape, batches and steps, into OUT/random and OUT/trained",
    ] = None
    recipe: Annotated[
        RecipeName | None,
        "the default shape, initialisation and optimiser: tuned for this task (the default), "
        "tables (for stories: tuned, with trained lookup tables in every layer), plain (for "
        "stories: a standard transformer, with nothing wired by hand), shared by every task (the "
        "default for a task of your own), or the paper's GPT-2 and AdamW",
    ] = None
    match_recipe: Annotated[
        Literal["random", "trained"] | None,
        "use the recipe that was tuned for this kind of body, whatever is trained, so that a "
        "comparison holds the shape, initialisation, optimiser and budget equal",
    ] = None
    width: Annotated[Count, "size of the embeddings and of the residual stream"] = None
    layers: Annotated[int | None, Interval(ge=1, le=MAX_LAYERS), "number of blocks"] = None
    heads: Annotated[Count, "attention heads in each block"] = None
    mlp_width: Annotated[Count, "hidden units in each MLP"] = None
    positions: Annotated[
        Literal["learned", "alibi"] | None,
        "how a transformer sees token order: a position embedding, or ALiBi's distance penalty",
    ] = None
    embedding_rank: Annotated[
        Count, "give tokens and positions this many dimensions, in one shared basis"
    ] = None
    tie_embeddings: Annotated[bool | None, "use the token embedding as the unembedding"] = None
    dropout: Annotated[
        Fraction, "dropout on the embeddings, attention weights and sublayer outputs, as in GPT-2"
    ] = None
    batch_size: Annotated[Count, "sequences in a step, over all processes"] = None
    steps: Annotated[Count, "train for this many steps"] = None
    epochs: Annotated[
        float | None,
        Interval(gt=0, le=1_000_000),
        "train for this many passes over the text or the --pairs table; on the Hub, this reads "
        "every document",
    ] = None
    minutes: Annotated[
        float | None,
        Interval(ge=0.001, le=1_000_000),
        "train for about this long; converted to steps by timing a few. On text, this also chooses "
        "the width and the batch size, unless you give them",
    ] = None
    learning_rate: Annotated[
        Positive,
        "peak learning rate of the unembedding; the other parts' rates are scaled in proportion",
    ] = None
    embedding_learning_rate: Annotated[
        NonNegative, "peak learning rate of the token and position embeddings alone"
    ] = None
    basis_learning_rate: Annotated[Positive, "peak learning rate of --embedding-rank's basis"] = (
        None
    )
    body_learning_rate: Annotated[
        NonNegative, "peak learning rate of the body's trained weights alone"
    ] = None
    unembedding_learning_rate: Annotated[
        Positive, "peak learning rate of the unembedding alone"
    ] = None
    optimizer: Annotated[OptimizerName | None, "AdamW, or SOAP (Adam in a rotated basis)"] = None
    beta1: Annotated[Fraction, "decay of the optimiser's first moment"] = None
    beta2: Annotated[Fraction, "decay of the optimiser's second moment"] = None
    weight_decay: Annotated[NonNegative, "decoupled weight decay of all trained weights"] = None
    embedding_weight_decay: Annotated[
        NonNegative, "another weight decay for the token and position embeddings"
    ] = None
    max_grad_norm: Annotated[
        float | None, Interval(gt=0, le=1e30), "clip the gradient to this norm (default: 1)"
    ] = None
    warmup_steps: Annotated[
        int | None, Interval(ge=0, le=MAX_STEPS), "steps over which the learning rate rises"
    ] = None
    schedule: Annotated[Schedule | None, "how the learning rate decays to zero, if at all"] = None
    decay_fraction: Annotated[
        float | None,
        Interval(gt=0, le=1),
        "the last fraction of the run, over which that decay happens",
    ] = None
    seed: Annotated[
        int | None,
        Interval(ge=0, le=MAX_SEED),
        "seed of the initial weights and the batches (default: 0)",
    ] = None
    body_seed: Annotated[
        int | None,
        Interval(ge=0, le=MAX_SEED),
        "seed of the body alone, apart from the embeddings and the batches (default: --seed)",
    ] = None
    architecture: Annotated[
        str | type | None,
        "the kind of body: transformer (the default), linear-attention, state-space, lstm, "
        "linearized, attention-only, universal-sparse, universal-random, hf-TYPE for any decoder "
        "of transformers (such as hf-llama), or your own as file.py:Name or package.module:Name. "
        "lstm and attention-only are fully trained unless "
        "--body says otherwise. For a universal body, --width is that of the models it simulates",
    ] = None
    body_options: Annotated[
        tuple[str, ...] | None,
        "the options that your own body declares, such as loops=4, or keys of an hf-TYPE's "
        "configuration, such as initializer_range=0.1",
    ] = None
    wiring: Annotated[
        Wiring | None,
        "what joins the layers of an attention-only or universal body (default: residual-norm)",
    ] = None
    train: Annotated[
        tuple[str, ...] | None,
        "the parts to train; the rest stay frozen. Choose among tokens, positions, unembedding "
        "(the default is these three, and any basis or lookup tables), basis, attention, "
        "query-key, value-out, mlp, norms and blocks.N. --recipe tables also has tables, or singly "
        + ", ".join(TABLES),
    ] = None
    lora: Annotated[Count, "also train LoRA adapters of this rank on frozen matrices"] = None
    scales: Annotated[
        tuple[str, ...] | None,
        "initialisation scales, such as query_key=0; the others are embedding, unembedding, "
        "value, attention_out, mlp_in and mlp_out",
    ] = None
    body_from: Annotated[
        str | None,
        "train new embeddings on this model's frozen body. It may be any pretrained decoder of "
        "transformers, on the Hub or on disk",
    ] = None
    embeddings_from: Annotated[
        str | None,
        "start from this model's embeddings and tokenizer, around a new body or that of "
        "--body-from. For stories, it may be any pretrained decoder of the same width",
    ] = None
    init_from: Annotated[
        str | None, "start from this model's weights and tokenizer, to fine-tune or train it longer"
    ] = None
    out: Annotated[Path | None, "the run directory (default: runs/NAME-BODY)"] = None
    resume: Annotated[bool, "continue from the run directory's last checkpoint"] = False
    save_every: Annotated[Count, "steps between checkpoints (default: a tenth of the run)"] = None
    keep_checkpoints: Annotated[
        bool | None, "keep every checkpoint, to be opened by its step, and not just the last two"
    ] = None
    eval_every: Annotated[
        Count, "steps between validations (default: a twentieth of the run, at least 10)"
    ] = None
    eval_size: Annotated[
        Count,
        "documents or problems in each validation but the last, which uses all (default: 50 "
        "documents, or 100 problems)",
    ] = None
    accumulate: Annotated[
        Count, "accumulate gradients over this many micro-batches, to save memory"
    ] = None
    precision: Annotated[
        Precision | None,
        "fp16 needs a GPU (default: the launcher's --mixed_precision, or else bf16 where the "
        "hardware is fast at it)",
    ] = None
    threads: Annotated[
        int | None,
        Interval(ge=1, le=1024),
        "CPU threads for each process (default: its share of the cores)",
    ] = None
    trackers: Annotated[
        tuple[str, ...], "also log to these accelerate trackers, such as tensorboard or wandb"
    ] = ()
    print_config: Annotated[bool, "print the resolved config as JSON, and train nothing"] = False

    kind: ClassVar[str]  # recorded in config.json
    CLASS_OPTIONS: ClassVar[tuple[str, ...]] = ("architecture",)  # these may name a user's code
    # These alter neither the batches nor the schedule.
    MAY_CHANGE_ON_RESUME: ClassVar[tuple[str, ...]] = (
        *("save_every", "keep_checkpoints", "accumulate", "threads", "precision"),
    )
    # `--body-from` inherits BODY_OPTIONS, `--embeddings-from` inherits EMBEDDING_OPTIONS, and
    # `--init-from` inherits both and RECIPE_OPTIONS.
    BODY_OPTIONS: ClassVar[tuple[str, ...]] = (
        *("width", "layers", "heads", "mlp_width", "positions", "architecture", "wiring"),
        *("body_options", "body_seed"),
    )
    EMBEDDING_OPTIONS: ClassVar[tuple[str, ...]] = ("embedding_rank", "tie_embeddings")
    RECIPE_OPTIONS: ClassVar[tuple[str, ...]] = ("recipe", "match_recipe", "scales")

    def __post_init__(self) -> None:
        if self.train == ():
            raise UserError("--train is empty, so no parameter requires a gradient.")
        if self.init_from and (self.body_from or self.embeddings_from):
            flag = "--body-from" if self.body_from else "--embeddings-from"
            raise UserError(f"Give {flag} or --init-from, not both.")
        self.override_scales(Scales())  # raises if --scales is malformed

    @property
    def dataset_name(self) -> str:
        raise NotImplementedError

    @property
    def run_name(self) -> str:
        """The run is named after its data and, unless it is a transformer, its architecture."""
        if self.architecture in (None, "transformer"):
            return self.dataset_name
        return f"{self.dataset_name}-{class_name(self.architecture).lower()}"

    @property
    def time_budget(self) -> float | None:
        """This is the time limit in minutes, if the run's length is a time."""
        return self.minutes

    @property
    def parent_names(self) -> dict[str, str]:
        """These are the models that the run starts from, by the option that names each."""
        return {option: name for option in PARENT_OPTIONS if (name := getattr(self, option))}

    @property
    def inherits_embeddings(self) -> bool:
        return bool(self.init_from or self.embeddings_from)

    @property
    def trains_body(self) -> bool:
        """This is whether `--body` or `--train` names any of the body's own weights."""
        return self.body == "trained" or bool(set(get_body_parts(self.train or ())) - {"lora"})

    def override_scales(self, scales: Scales) -> Scales:
        """Return `scales` with the values that `--scales` gives."""
        changes = {}
        for name, text in parse_assignments(self.scales).items():
            if (name := name.replace("-", "_")) not in vars(scales):
                raise UserError(f"There is no scale {name!r}. Choose {', '.join(vars(scales))}.")
            try:
                changes[name] = float(text)
            except ValueError:
                raise UserError(f"The scale {name} takes a number, as in {name}=0.5.") from None
        return replace(scales, **changes)

    def as_json(self) -> Flags:
        """Return the options that config.json records, with classes given by name."""
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        for name in ("out", "resume", "trackers", "print_config"):
            del values[name]
        for name in self.CLASS_OPTIONS:
            values[name] = values[name] and get_recorded_class_name(values[name])
        return {name: list(x) if isinstance(x, tuple) else x for name, x in values.items()}

    def with_defaults(self, **defaults: Any) -> Self:
        """Return a copy in which the options that are unset take these values."""
        unset: dict[str, Any] = {
            name: tuple(value) if isinstance(value, list) else value
            for name, value in defaults.items()
            if getattr(self, name) is None
        }
        return replace(self, **unset)

    def find_conflicts(self, recorded: Flags, names: Iterable[str] | None = None) -> list[str]:
        """Describe each option in `names` that is set here and differs from a run's `recorded`.

        By default, `names` are the options that must not change on resuming.
        """
        new, old = self.as_json(), dict(recorded)
        for name in old.keys() & self.CLASS_OPTIONS:  # the file may have moved
            new[name], old[name] = (spec and class_name(spec) for spec in (new[name], old[name]))
        if parse_body_options(self.body_options) == parse_body_options(old.get("body_options")):
            new["body_options"] = None  # their order and spelling may differ
        conflicts = []
        for name in names or [name for name in new if name not in self.MAY_CHANGE_ON_RESUME]:
            if new[name] is not None and new[name] != old.get(name):
                before = "not set" if old.get(name) is None else old[name]
                conflicts.append(f"{format_flag(name)} is {new[name]} but was {before}")
        return conflicts


@dataclass(frozen=True, kw_only=True)
class StoryOptions(TrainOptions):
    """Train a language model on TinyStories, or on your own text."""

    data: Annotated[
        str | None,
        "a file, a directory, an archive, a data set on the Hub (OWNER/NAME or OWNER/NAME:CONFIG), "
        "or `sample` (default: roneneldan/TinyStories)",
    ] = None
    text_column: TextColumn = None
    encoding: Encoding = None
    separator: Separator = None
    max_documents: Annotated[
        int | None,
        Interval(ge=0, le=10**12),
        "read only this many of each split; 0 reads all (default: all, or what a Hub run can use)",
    ] = None
    vocab_size: Annotated[
        int | None,
        Interval(ge=257, le=1_000_000),
        "size of the BPE tokenizer that is fitted to the text (default: 4,096; paper: 10,000)",
    ] = None
    tokenizer: Annotated[
        str | None,
        "use an existing tokenizer: a tokenizer.json, a directory with one, or a model on the Hub",
    ] = None
    context: Annotated[int | None, Interval(ge=2, le=65_536), "context length, in tokens"] = None
    bigram_rows: Annotated[Rows, "rows in the lookup table of hashed token pairs"] = None
    token_rows: Annotated[
        Rows, "rows in each layer's lookup tables; tokens with a higher id share the last"
    ] = None
    table_learning_rate: Annotated[NonNegative, "peak learning rate of the lookup tables"] = None
    table_weight_decay: Annotated[NonNegative, "another weight decay for the lookup tables"] = None
    bigram_dropout: Annotated[
        Fraction, "the fraction of the bigram table's looked-up rows that training zeroes"
    ] = None
    table_dropout: Annotated[Fraction, "the same for the other lookup tables"] = None
    name_swap: Annotated[
        float | None,
        Interval(ge=0, le=1),
        'the fraction of training stories in which each name after "named" is replaced by a '
        "made-up one, which teaches copying (default: 0.8 on the Hub's TinyStories, else 0)",
    ] = None
    without: Annotated[
        tuple[str, ...] | None,
        "remove designed features, such as alibi or copying-head, as a control; "
        "docs/recipes.md describes each",
    ] = None

    kind = "stories"
    # The data may have been moved or saved again, so its fingerprint is compared instead.
    MAY_CHANGE_ON_RESUME = (*TrainOptions.MAY_CHANGE_ON_RESUME, "data", "encoding", "separator")
    BODY_OPTIONS = (*TrainOptions.BODY_OPTIONS, "without")
    EMBEDDING_OPTIONS = (*TrainOptions.EMBEDDING_OPTIONS, "vocab_size", "tokenizer")
    RECIPE_OPTIONS = (*TrainOptions.RECIPE_OPTIONS, "bigram_rows", "token_rows")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.tokenizer and self.vocab_size:
            raise UserError("Give --tokenizer or --vocab-size, not both.")

    @property
    @override
    def dataset_name(self) -> str:
        return "stories"

    @property
    @override
    def time_budget(self) -> float | None:
        return None if self.steps or self.epochs else self.minutes or DEFAULT_MINUTES


def format_flag(field_name: str) -> str:
    return "--" + field_name.replace("_", "-")


def parse_assignments(words: tuple[str, ...] | None) -> dict[str, str]:
    """Turn words such as ("digits=5",) into {"digits": "5"}."""
    return dict(word.partition("=")[::2] for word in words or ())


def parse_body_options(words: tuple[str, ...] | None) -> dict[str, Any]:
    """Turn ("loops=2", "bias=true", "act=gelu") into {"loops": 2, "bias": True, "act": "gelu"}."""
    values = {}
    for name, text in parse_assignments(words).items():
        if not text:
            raise UserError(f"Give the option {name} a value, as in --body-options {name}=2.")
        values[name] = {"true": True, "false": False, "none": None}.get(text.lower(), text)
        for parse in (ast.literal_eval, json.loads):
            with suppress(ValueError, SyntaxError, TypeError):
                values[name] = json.loads(json.dumps(parse(text)))  # as config.json will give it
    return values
