"""`merge_options`: complete the user's options from the parent, before any data is read."""

from dataclasses import replace
from pathlib import Path

from lm.bodies import BODIES
from lm.bodies.transformer import Transformer
from lm.errors import UserError
from lm.model.body import Body
from lm.plugins import find_class
from lm.runs import Run
from lm.training.hardware import get_requested_precision, get_requested_threads
from lm.training.options import MAX_SEED, Flags, TrainOptions, parse_assignments
from lm.training.pretrained import Parent, PretrainedModel, SourceModel
from lm.training.trackers import read_trackers


def merge_options[Options: TrainOptions](user_options: Options, parent: Parent = None) -> Options:
    """Return the options with `out`, `body`, `seed`, `architecture` and all inherited ones set."""
    options = replace(
        user_options,
        out=get_run_directory(user_options),
        precision=get_requested_precision(user_options.precision),
        threads=user_options.threads or get_requested_threads(),
    )
    if isinstance(parent, Run):
        options = _inherit_from_resumed(options, parent)
        get_requested_precision(options.precision)  # refuses an inherited fp16 without a GPU
        return options
    lengths = [f"--{name}" for name in ("steps", "epochs", "minutes") if getattr(options, name)]
    if len(lengths) > 1:
        raise UserError(f"Give {lengths[0]} or {lengths[1]}, not both.")
    if parent:
        options = _inherit_from_pretrained(options, parent)
    return options.with_defaults(body=get_body_mode(options), seed=0, architecture="transformer")


def get_run_directory(options: TrainOptions) -> Path:
    """Return `--out`, or else a directory under runs/ that is named after the options."""
    if options.out:
        return options.out.expanduser()
    if options.init_from:
        return Path("runs", f"{Path(options.init_from).resolve().name}-finetuned")
    if options.embeddings_from:
        source_name = Path(options.embeddings_from).resolve().name
        return Path("runs", f"{source_name}-embeddings-{get_body_mode(options)}")
    return Path("runs", f"{options.run_name}-{get_body_mode(options)}")


def get_body_class(options: TrainOptions) -> type[Body]:
    return find_class(options.architecture or "transformer", BODIES, Body)


def uses_transformer_recipes(options: TrainOptions) -> bool:
    """Return whether the body is the built-in transformer, or a user's subclass of it."""
    body = get_body_class(options)
    return body is Transformer or (issubclass(body, Transformer) and body not in BODIES.values())


def get_body_mode(options: TrainOptions) -> str:
    """Return `--body`, or else what the other options imply."""
    if options.body:
        return options.body
    if "body" in (options.train or ()):
        return "trained"
    if options.train or options.lora or options.body_from:
        return "random"
    return get_body_class(options).default_mode


def _inherit_from_resumed[Options: TrainOptions](options: Options, run: Run) -> Options:
    """Take unset options from the run, and refuse any that contradict it."""
    run.body_class(options.architecture)  # refuses a custom body if --architecture is missing
    recorded = run.record.settings
    if conflicts := options.find_conflicts(recorded):
        hint = "Leave out what differs, or start a new run with another --out."
        if run.record.finished:
            hint = f"It has finished. {run.finetune_hint}"
        raise UserError(f"Cannot resume {run.directory}: {'; '.join(conflicts)}. {hint}")
    # Importing a class that only config.json names would be unsafe, and only the body's has been
    # checked above.
    names = options.as_json().keys() - options.CLASS_OPTIONS | {"architecture"}
    options = options.with_defaults(**{name: recorded.get(name) for name in names})
    return replace(options, trackers=options.trackers or tuple(read_trackers(run.directory)))


def _inherit_from_pretrained[Options: TrainOptions](
    options: Options, pretrained: PretrainedModel
) -> Options:
    """Take the options that describe the pretrained weights, and refuse any that contradict."""
    if source := pretrained.models.get("init_from"):
        return _inherit_for_finetuning(options, source)
    if source := pretrained.body:
        options = _inherit_options(options, source, options.BODY_OPTIONS)
    if source := pretrained.embeddings:
        options = _inherit_for_embeddings(options, source)
    for scale in parse_assignments(options.scales):
        is_embedding = "embedding" in scale
        if source := pretrained.embeddings if is_embedding else pretrained.body:
            owner = "embeddings'" if is_embedding else "body's"
            raise UserError(
                f"Cannot start from {source.name}: the scale {scale} is the {owner} own."
            )
    return options


def _inherit_for_finetuning[Options: TrainOptions](
    options: Options, source: SourceModel
) -> Options:
    names = options.BODY_OPTIONS + options.EMBEDDING_OPTIONS + options.RECIPE_OPTIONS
    options, config = _inherit_options(options, source, names), source.config
    if not (options.train or options.body or options.lora):
        options = replace(options, train=config.trained_parts)
    return options.with_defaults(
        body="trained" if "body" in (options.train or ()) else "random",
        batch_size=_get_recorded_options(options, source)["batch_size"],
        dropout=config.dropout or None,
        seed=(config.seed + 1) % MAX_SEED,  # the same seed would repeat the same batches
    )


def _inherit_for_embeddings[Options: TrainOptions](
    options: Options, source: SourceModel
) -> Options:
    options, config = _inherit_options(options, source, options.EMBEDDING_OPTIONS), source.config
    if not source.record:
        return options.with_defaults(width=config.width)
    # A universal body is wider than its --width.
    is_same_architecture = options.architecture == config.architecture
    return options.with_defaults(
        width=source.record.settings["width"] if is_same_architecture else config.width,
        # The source's own seeds would repeat its batches, or draw its body again.
        seed=(max(config.seed, config.effective_body_seed) + 1) % MAX_SEED,
    )


def _inherit_options[Options: TrainOptions](
    options: Options, source: SourceModel, names: tuple[str, ...]
) -> Options:
    """Take the options in `names` from `source`, and refuse any that contradict it."""
    recorded = _get_recorded_options(options, source)
    if conflicts := options.find_conflicts(recorded, names):
        raise UserError(f"Cannot start from {source.name}: {'; '.join(conflicts)}.")
    return options.with_defaults(**{name: recorded.get(name) for name in names})


def _get_recorded_options(options: TrainOptions, source: SourceModel) -> Flags:
    """Return the flags that describe `source`, for comparison with `options`."""
    config = source.config
    recorded = {key: getattr(config, key) for key in ("width", "layers", "heads", "architecture")}
    if source.record:
        recorded = dict(source.record.settings)
    # A run records these flags only if they were set, so compare them with its model.
    if options.mlp_width:
        recorded["mlp_width"] = config.mlp_width
    if options.positions:
        recorded["positions"] = "alibi" if config.alibi_slopes else "learned"
    if source.record and options.body_seed is not None:
        recorded["body_seed"] = config.effective_body_seed
    if options.tie_embeddings is not None:
        # A decoder of transformers gives both matrices, so it can also be loaded untied.
        is_tied = bool(source.record) or options.tie_embeddings
        recorded["tie_embeddings"] = config.tie_embeddings and is_tied
    return recorded
