"""The unigram and bigram columns and reference lines of `sweep` and `compare`."""

from collections.abc import Mapping, Sequence
from statistics import median
from typing import Any

from lm.stories.baselines import compute_baseline_scores

BASELINE_LINE_STYLES = {"unigram": (0, (1, 3)), "bigram": (0, (6, 3))}
BASELINE_COLOR = "0.4"
TEXT_SCORES = ("bits_per_byte", "loss_on_lossy_text")
BASELINE_COLUMNS = tuple(
    f"{name}_{score}" for score in TEXT_SCORES for name in BASELINE_LINE_STYLES
)


def compute_baseline_columns(
    data: Mapping[str, Any], metrics: Mapping[str, float]
) -> dict[str, float]:
    """Return `compute_baseline_scores` under the names in BASELINE_COLUMNS."""
    score = "bits_per_byte" if "bits_per_byte" in metrics else "loss_on_lossy_text"
    baselines = compute_baseline_scores(data, metrics)
    return {f"{name}_{score}": value for name, value in baselines.items()}


def compare_with_baselines(rows: Sequence[Mapping[str, Any]]) -> dict[str, str]:
    """Return a `worse_than` column that names the baselines which beat the median of `rows`."""
    names = []
    for score in TEXT_SCORES:
        for name in BASELINE_LINE_STYLES:
            column = f"{name}_{score}"
            margins = [row[score] - row[column] for row in rows if {score, column} <= row.keys()]
            if margins and median(margins) > 0:
                names.append(name)
    return {"worse_than": " and ".join(names)} if names else {}
