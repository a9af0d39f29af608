"""`resolve_config`, the one place where options and a recipe become a run's configuration."""

import math
from dataclasses import replace
from typing import Any

from lm.errors import UserError
from lm.model.config import (
    EMBEDDING_PARTS,
    EMBEDDINGS,
    ModelConfig,
    get_body_parts,
    make_alibi_slopes,
)
from lm.model.table_specs import TABLES
from lm.training.config import (
    BASIS_LEARNING_RATE_FACTOR,
    TIED_LOGIT_SCALE,
    OptimizerConfig,
    RunConfig,
    replace_known,
)
from lm.training.merge import get_body_class, get_body_mode, uses_transformer_recipes
from lm.training.options import MAX_STEPS, TrainOptions, format_flag, parse_body_options
from lm.training.pretrained import PretrainedModel
from lm.training.unused_options import refuse_unused_options

# The body's learning rate is this divided by the width, if its recipe gives none.
DEFAULT_BODY_LEARNING_RATE = 0.25
# At the full learning rate, a short fine-tuning run would forget more than it has time to relearn.
FINE_TUNING_LEARNING_RATE_FACTOR = 0.3
# These options share a name with a configuration field, but are not its value.
INDIRECT_OPTIONS = ("architecture", "body_options", "optimizer", "scales", "vocab_size")
TABLE_PARTS = {"tables", *TABLES}  # what --train may call the lookup tables
TABLE_OPTIONS = (
    *("bigram_rows", "token_rows", "bigram_dropout", "table_dropout"),
    *("table_learning_rate", "table_weight_decay"),
)


def resolve_config(
    options: TrainOptions, recipe: RunConfig, pretrained: PretrainedModel | None = None
) -> RunConfig:
    """Build a new run's config: the recipe, then the pretrained model, then the options.

    With `--minutes`, its `steps` is only an upper bound, which `train` lowers.
    """
    inherits_body = bool(pretrained and pretrained.body)
    _check_table_options(options, recipe, inherits_body)
    model = _resolve_model(options, recipe.model, pretrained)
    optimizer = _resolve_optimizer(options, recipe.optimizer, model, pretrained)
    steps = MAX_STEPS if options.minutes else recipe.steps
    config = _override(replace(recipe, model=model, optimizer=optimizer, steps=steps), options)
    for without in getattr(options, "without", None) or ():
        if not inherits_body or without in config.model.tables:  # such a body stays as it is
            config = replace(config, model=_apply_ablations(config.model, without))
    is_rescaled = config.model.scales != model.scales
    if is_rescaled and get_body_class(options).configure(config.model).scales == model.scales:
        raise UserError("--without query-key has no effect: this body sets its own scales.")
    if config.model.layers < get_body_class(options).min_layers:
        raise UserError("--without body is a control for the transformer.")
    config = _select_tables(config, options)
    refuse_unused_options(options, config, inherits_body)
    return config


def count_epoch_steps(epochs: float, sequence_count: int, batch_size: int) -> int:
    """Return the steps that draw `epochs` times `sequence_count` sequences, rounded up."""
    steps = math.ceil(epochs * sequence_count / batch_size)
    if steps > MAX_STEPS:
        raise UserError(f"--epochs {epochs:g} is {steps:,} steps; the limit is {MAX_STEPS:,}.")
    return steps


def _override[Config](config: Config, options: TrainOptions) -> Config:
    """Copy each option that is set into the config's field of the same name."""
    return replace_known(config, vars(options) | dict.fromkeys(INDIRECT_OPTIONS))


def _resolve_model(
    options: TrainOptions, recipe: ModelConfig, pretrained: PretrainedModel | None
) -> ModelConfig:
    body, architecture = get_body_class(options), options.as_json()["architecture"] or "transformer"
    if options.recipe in ("shared", "tables", "plain") and not uses_transformer_recipes(options):
        raise UserError(
            f"--recipe {options.recipe} is for the built-in transformer. Leave out --architecture."
        )
    if options.wiring and not body.accepts_wiring:
        raise UserError(
            f"--wiring is for attention-only and universal bodies, not a {architecture}."
        )
    model = replace(
        recipe.resize(options.width, options.heads),
        layers=options.layers or recipe.layers,
        trained=_get_trained_parts(options),
        architecture=architecture,
        body_options=parse_body_options(options.body_options),
    )
    if model.matrices == "monarch" and model.trains_body_matrices:
        model = replace(model, matrices="orthogonal")  # Monarch factors have far fewer weights
    if options.recipe == "paper":
        model = body.paper_config(model)
        if options.mlp_width:  # GPT-2 fixes the standard deviation, so the gain follows the fan-in
            gain = model.scales.mlp_out * (options.mlp_width / model.mlp_width) ** 0.5
            model = replace(model, scales=replace(model.scales, mlp_out=gain))
    elif options.tie_embeddings:  # an untied unembedding starts smaller, but has its own rate
        scales = replace(model.scales, unembedding=TIED_LOGIT_SCALE / math.sqrt(model.width))
        model = replace(model, scales=scales)
    if options.positions == "alibi":
        slopes = model.alibi_slopes or make_alibi_slopes(model.heads)
        model = replace(model, learned_positions=False, alibi_slopes=slopes)
    elif options.positions == "learned":
        model = replace(model, learned_positions=True, alibi_slopes=())
    model = _override(replace(model, scales=options.override_scales(model.scales)), options)
    model = body.configure(model if pretrained and pretrained.body else body.resolve_options(model))
    has_positions = {"alibi": bool(model.alibi_slopes), "learned": model.learned_positions}
    if options.positions and not has_positions[options.positions]:
        raise UserError(f"--positions {options.positions} does not apply to a {architecture} body.")
    if pretrained:
        model = pretrained.adapt_config(model)
    if model.embedding_rank > model.width:
        raise UserError(
            f"--embedding-rank {model.embedding_rank} is more than the width, {model.width}."
        )
    if "norms" in model.trained:
        model = replace(model, affine_norms=True)
    return _add_lora(model, options.lora) if options.lora else model


def _resolve_optimizer(
    options: TrainOptions,
    optimizer: OptimizerConfig,
    model: ModelConfig,
    pretrained: PretrainedModel | None,
) -> OptimizerConfig:
    source = pretrained.models.get("init_from") if pretrained else None
    if source and source.record:
        max_warmup_fraction = optimizer.max_warmup_fraction  # this run may be much shorter
        optimizer = replace(source.record.optimizer, max_warmup_fraction=max_warmup_fraction)
        if not source.record.settings["init_from"]:  # a fine-tuned model's are lowered already
            lowered = FINE_TUNING_LEARNING_RATE_FACTOR * optimizer.unembedding_learning_rate
            optimizer = optimizer.with_learning_rate(lowered)
    if get_body_parts(model.trained) and not optimizer.body_learning_rate:
        optimizer = replace(optimizer, body_learning_rate=DEFAULT_BODY_LEARNING_RATE / model.width)
    if options.weight_decay is not None:  # the user's applies to the embeddings and tables too
        decay = options.weight_decay if model.tables else 0.0
        optimizer = replace(optimizer, embedding_weight_decay=None, table_weight_decay=decay)
    if options.warmup_steps is not None:  # the user's is never shortened
        optimizer = replace(optimizer, max_warmup_fraction=1.0)
    optimizer = replace(optimizer, name=options.optimizer or optimizer.name)
    optimizer = _override(optimizer.with_learning_rate(options.learning_rate), options)
    if "basis" in model.trained and not optimizer.basis_learning_rate:
        relative_rate = optimizer.embedding_learning_rate / (model.scales.embedding or 1)
        rate = BASIS_LEARNING_RATE_FACTOR * relative_rate / math.sqrt(model.embedding_rank or 1)
        optimizer = replace(optimizer, basis_learning_rate=rate)
    return optimizer


def _get_trained_parts(options: TrainOptions) -> tuple[str, ...]:
    named = set(get_body_parts(options.train or ())) - {"lora"}
    if options.body and named and ("body" in named) != (options.body == "trained"):
        raise UserError(f"--body {options.body} contradicts --train. Leave out --body.")
    whole_body = ("body",) if get_body_mode(options) == "trained" else ()
    if (named or whole_body) and not get_body_class(options).trainable:
        raise UserError(
            f"A {options.architecture} body is always frozen. Leave out --body trained, and "
            "give --train only tokens, positions or unembedding."
        )
    embeddings = EMBEDDING_PARTS if options.embedding_rank else EMBEDDINGS
    return tuple(dict.fromkeys((*(options.train or embeddings), *whole_body)))


def _check_table_options(options: TrainOptions, recipe: RunConfig, inherits_body: bool) -> None:
    """Refuse a flag that speaks of lookup tables, unless the recipe has them."""
    flags = [
        format_flag(name) for name in TABLE_OPTIONS if getattr(options, name, None) is not None
    ]
    flags += [f"--train {part}" for part in options.train or () if part in TABLE_PARTS]
    if not inherits_body:  # in which case the run has inherited --without too
        without = getattr(options, "without", None) or ()
        flags += [f"--without {name}" for name in without if name in TABLES]
    if flags and not recipe.model.tables:
        raise UserError(f"{flags[0]} is for lookup tables, which need --recipe tables, on stories.")


def _select_tables(config: RunConfig, options: TrainOptions) -> RunConfig:
    """Train the lookup tables that `--train` names, or all of them if it is unset."""
    model, named = config.model, set(options.train or ())
    if not model.layers:
        model = replace(model, tables=tuple(t for t in model.tables if not TABLES[t].is_per_layer))
    if missing := named & set(TABLES) - set(model.tables):
        raise UserError(f"--train names {min(missing)}, which this model does not have.")
    trained = tuple(name for name in model.tables if not named or named & {name, "tables"})
    # A new table starts at zero, so one that is not trained would change nothing.
    tables = tuple(name for name in model.tables if name in (*trained, *model.inherited))
    others = tuple(part for part in model.trained if part not in TABLE_PARTS)
    model = replace(model, tables=tables, trained=others + trained)
    if options.recipe == "tables" and not tables:
        raise UserError("--recipe tables trains lookup tables, and this run would have none.")
    return replace(config, model=model)


def _add_lora(model: ModelConfig, rank: int) -> ModelConfig:
    if model.lora_rank not in (0, rank):
        raise UserError(f"--lora is {rank}, but the model already has rank {model.lora_rank}.")
    if rank > model.width:
        raise UserError(f"--lora {rank} is more than the width, {model.width}.")
    fully_trained = tuple(part for part in get_body_parts(model.trained) if part != "lora")
    return replace(
        model,
        trained=tuple(dict.fromkeys((*model.trained, "lora"))),
        lora_rank=rank,
        lora_skips=model.lora_skips if model.lora_rank else fully_trained,
    )


def _apply_ablations(model: ModelConfig, without: str) -> ModelConfig:
    """Remove a designed feature that `--without` names."""
    head = model.induction_head
    changes: dict[str, dict[str, Any]] = {
        "body": {"layers": 0},
        "alibi": {"alibi_slopes": (), "learned_positions": True} if model.alibi_slopes else {},
        "query-key": {"scales": replace(model.scales, query_key=0)},
        "monarch": {"matrices": model.matrices.replace("monarch", "orthogonal")},
        "copying-head": {"induction_head": None},
        "bigram": {"induction_head": head and replace(head, previous_token_fraction=0)},
        "sink": {"induction_head": head and replace(head, sink_score=0)},
        "gap": {"induction_head": head and replace(head, gap=0)},
        **{name: {"tables": tuple(t for t in model.tables if t != name)} for name in TABLES},
    }
    if without not in changes:
        raise UserError(f"There is no --without {without}. Choose among {', '.join(changes)}.")
    if (ablated := replace(model, **changes[without])) == model:
        raise UserError(f"--without {without} would change nothing: this run has no such feature.")
    return ablated
