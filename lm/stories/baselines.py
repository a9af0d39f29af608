"""The unigram and bigram scores of a run's validation text, in the unit of the run's score."""

from collections.abc import Mapping
from typing import Any


def compute_baseline_scores(
    data: Mapping[str, Any], metrics: Mapping[str, float]
) -> dict[str, float]:
    """Return each n-gram model's score, given `RunRecord.data` and a validation's `metrics`.

    The unit is bits per byte, or nats per token if `metrics` has no `bits_per_byte`. The result
    is empty for a task, and if `metrics` is empty.
    """
    if not metrics.get("loss"):
        return {}
    factor = metrics.get("bits_per_byte", metrics["loss"]) / metrics["loss"]
    return {name: factor * loss for name, loss in data.get("reference_losses", {}).items()}
