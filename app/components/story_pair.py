"""What the Stories tab says of its two models, written from their records."""

from collections.abc import Sequence
from typing import Any

from app.components.learning_curves import render_learning_curves
from app.panel import Slots
from app.registry import ModelEntry
from app.render import render
from app.wording import abbreviate_count
from lm.model.config import ModelConfig

BUILTIN_FEATURES = {
    "alibi_slopes": "a bias towards recent words",
    "induction_head": "a head that repeats names",
}


def render_pair(entries: Sequence[ModelEntry]) -> Slots:
    """Describe the models in `entries`: two, or one if the page has no other story model."""
    left, right = entries[0], entries[-1]
    records, info = (left.run.record, right.run.record), (_get_info(left), _get_info(right))
    differences = {
        name: [side[name] for side in info]
        for name in info[0]
        if name in info[1] and info[0][name] != info[1][name]
    }
    if len({(record.model.scales, record.optimizer) for record in records}) > 1:
        differences["starting scales or learning rates"] = []
    shared_features = [
        text for text in BUILTIN_FEATURES.values() if all(side[text] == "yes" for side in info)
    ]
    same_data = records[0].data["fingerprint"] == records[1].data["fingerprint"]
    first, second = (_describe_body(record.model) for record in records)
    intro = f"Two models continue your text: the left {first}, and the right {second}."
    return {
        "intro": intro if len(entries) > 1 else f"A model that {first} continues your text.",
        "differences": render(
            "story_differences",
            names=[entry.name for entry in entries],
            differences=differences,
            shared_features=shared_features,
            same_data=same_data,
        ),
        "switches": render("head_switches", entries=entries),
        "curves": render_learning_curves([left] if left is right else [left, right], same_data),
    }


def _describe_body(config: ModelConfig) -> str:
    if not config.layers:
        return "has no body"
    if "body" in config.trained:
        return "is fully trained"
    body = "a frozen random body" if config.body == "random" else "a body with some training"
    return f"has {body}" + " and learned tables" * bool(config.tables)


def _get_info(entry: ModelEntry) -> dict[str, Any]:
    record, config = entry.run.record, entry.run.record.model
    # The config of a model with no layers keeps its recipe's body settings, which have no effect.
    body_info = {
        "architecture": config.architecture,
        "heads": config.heads,
        "MLP width": f"{config.mlp_width:,}",
        "options": " ".join(record.settings["body_options"] or ["none"]),
        "matrices": "block-structured" if config.matrices == "monarch" else "dense",
    }
    return {
        "layers": config.layers,
        "width": f"{config.width:,}",
        **(body_info if config.layers else {}),
        "learned weights": abbreviate_count(
            sum(n for _, state, n in entry.parts if state == "learned")
        ),
        "embedding rank": config.embedding_rank or "full",
        "tied embeddings": "yes" if config.tie_embeddings else "no",
        "dropout": f"{config.dropout:g}",
        "vocabulary": f"{config.vocab_size:,}",
        "context": config.context,
        "tokens read": abbreviate_count(record.step * record.batch_size * config.context),
        **{
            text: "yes" if config.layers and getattr(config, key) else "no"
            for key, text in BUILTIN_FEATURES.items()
        },
    }
