"""The experiments behind `randombody reproduce`, one to a file.

An experiment's module defines:

- `TITLE` and `ABOUT`: its heading, and a paragraph on what it measures.
- `make_jobs(scale)`: yields each training run that it needs, as a `(key, job)` pair.
- `make_claims(results)`: yields a `Claim` for each claim or question that those runs address. Its
  `charts` holds zero-based indices into the charts of `draw_charts`.
- `DIFFERENCES`: how its settings differ from the paper's, for the claims that do not say.
- `summarize_results(results)`: its main figures, in sentences that are valid for any values.
- `draw_charts(results, figure)`: its charts.
- `list_chart_keys(results)`: for each chart, the key prefixes of the runs that it shows, from which
  its caption counts the seeds. Omit it if every chart has the seeds of the whole experiment.

To add one, name it in `report.PAPERS`. The app uses only the names in `__all__`.
"""

from randombody.experiments.chart_seeds import describe_chart_seeds, describe_headline_seeds
from randombody.experiments.composition import load_pair_results
from randombody.experiments.length import load_length_curves
from randombody.experiments.report import (
    PAPERS,
    format_verdicts,
    get_headline_scores,
    group_by_paper,
    load_findings,
)

__all__ = [
    "PAPERS",
    "describe_chart_seeds",
    "describe_headline_seeds",
    "format_verdicts",
    "get_headline_scores",
    "group_by_paper",
    "load_findings",
    "load_length_curves",
    "load_pair_results",
]
