"""Refuse an option that the resolved configuration shows to have had no effect."""

from lm.bodies import BODIES
from lm.bodies.transformer import Transformer
from lm.errors import UserError
from lm.model.config import ModelConfig, get_body_parts
from lm.training.config import RunConfig
from lm.training.options import TrainOptions, format_flag


def has_mlp(model: ModelConfig) -> bool:
    """Return whether the body reads `mlp_width`. A user's own body may read any field."""
    body = BODIES.get(model.architecture, Transformer)
    return model.layers > 0 and issubclass(body, Transformer)


def refuse_unused_options(options: TrainOptions, config: RunConfig, inherits_body: bool) -> None:
    """Raise `UserError` for the first option that is set, and that this run cannot use."""
    model = config.model
    if "positions" in (options.train or ()) and not model.learned_positions:
        raise UserError("--train positions has no effect: this model has no position embedding.")
    if "basis" in model.trained and not model.embedding_rank:
        raise UserError("--train basis has no effect: only --embedding-rank gives the model one.")
    if model.tie_embeddings and "unembedding" in model.trained and "tokens" not in model.trained:
        raise UserError("With --tie-embeddings the unembedding is `tokens`, so give --train that.")
    trains_inputs = "tokens" in model.trained or (
        model.learned_positions and "positions" in model.trained
    )
    # Each row has some options, whether this run can use them, and the reason if it cannot.
    rows: list[tuple[str, object, str]] = [
        ("embedding_learning_rate embedding_weight_decay", trains_inputs, "no embedding trains"),
        ("unembedding_learning_rate", "unembedding" in model.trained, "the unembedding is frozen"),
        ("unembedding_learning_rate", not model.tie_embeddings, "the unembedding is tied"),
        ("basis_learning_rate", "basis" in model.trained, "no basis trains"),
        ("body_seed", model.layers, "this model has no body"),
        ("body_seed", model.architecture != "universal-sparse", "this body has no random weights"),
        ("body_learning_rate", get_body_parts(model.trained), "the body is frozen"),
        ("decay_fraction", config.optimizer.schedule != "constant", "the schedule is constant"),
    ]
    shape_rows = [
        (
            "mlp_width",
            has_mlp(model) and options.mlp_width == model.mlp_width,
            "this model has no MLP",
        ),
        ("layers", options.layers == model.layers, f"this model has {model.layers} layers"),
        ("heads", options.heads == model.heads, "this body has no heads"),
        (
            "scales",
            options.override_scales(model.scales) == model.scales,
            "this body sets the scale of those weights itself",
        ),
    ]
    # A parent's shape is inherited, and an option that contradicts it has been refused already.
    for names, is_used, reason in rows if inherits_body else [*rows, *shape_rows]:
        for name in names.split():
            if getattr(options, name, None) is not None and not is_used:
                raise UserError(f"{format_flag(name)} has no effect: {reason}.")
