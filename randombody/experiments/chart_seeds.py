"""Count the seeds behind each chart of a finding, from its records."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

from randombody.experiments.jobs import BODIES, Key
from randombody.experiments.records import Results
from randombody.experiments.report import Finding


def count_seeds(results: Results, key_prefixes: Iterable[Key]) -> set[int]:
    """Return the distinct seed counts of the settings whose keys start with any of `key_prefixes`.

    The runs of one setting have keys that differ only in their last element.
    """
    seeds = defaultdict[Key, set[tuple[int, int | None]]](set)
    for prefix in key_prefixes:
        for key, run in results.items():
            if key[: len(prefix)] == prefix:
                seeds[key[:-1]].add((run.seed, run.settings.get("body_seed")))
    return {len(setting_seeds) for setting_seeds in seeds.values()}


def count_chart_seeds(finding: Finding, chart_index: int) -> set[int]:
    """Return `count_seeds` of a chart. Without `list_chart_keys`, each chart covers every run."""
    list_chart_keys = getattr(finding.experiment, "list_chart_keys", None)
    key_prefixes = list_chart_keys(finding.results)[chart_index] if list_chart_keys else [()]
    return count_seeds(finding.results, key_prefixes)


def describe_chart_seeds(finding: Finding, chart_index: int) -> str:
    """Return a chart's caption, such as "3 seeds"."""
    return _format_seed_counts(count_chart_seeds(finding, chart_index))


def describe_headline_seeds(findings: Mapping[str, Finding]) -> dict[str, str]:
    """Return the caption of each body's scores in `get_headline_scores`."""
    results, tasks = findings["tasks"].results, findings["tasks"].experiment.TASKS
    return {
        body: _format_seed_counts(count_seeds(results, [(task, body) for task in tasks]))
        for body in BODIES
    }


def _format_seed_counts(counts: set[int]) -> str:
    if len(counts) > 1:
        return f"{min(counts)} to {max(counts)} seeds, depending on the setting"
    return "1 seed" if counts == {1} else f"{max(counts)} seeds"
