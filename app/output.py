"""Format metrics and tables for the terminal."""

from collections.abc import Mapping, Sequence


def format_metrics(metrics: Mapping[str, float]) -> str:
    """Return the metrics on one line, such as "exact match 0.9995, examples 2,000"."""
    return ", ".join(
        f"{name.replace('_', ' ')} {round(value, 4):,}" for name, value in metrics.items()
    )


def format_table(rows: Sequence[Mapping[str, str]]) -> str:
    """Return the rows as left-aligned columns under a header of their keys."""
    header = list(dict.fromkeys(name for row in rows for name in row))
    lines = [header] + [[row.get(name, "") for name in header] for row in rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)
