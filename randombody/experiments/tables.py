"""Tables of measurements, for the results pages and the app."""

import statistics
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from randombody.experiments.records import Result
from randombody.wording import percent

EMPTY_CELL = "–"
# A float is shown as a percentage, a run as its exact match, and a list as its median and range.
Cell = str | int | float | Result | list[Result] | list[float] | None
Row = Sequence[Cell]


class Table(NamedTuple):
    """Rows of formatted cells. The first cell of a row is its label."""

    columns: tuple[str, ...]
    rows: tuple[tuple[str, ...], ...]

    def as_markdown(self) -> str:
        header, *rows = (f"| {' | '.join(cells)} |" for cells in (self.columns, *self.rows))
        return "\n".join([header, "|---" * len(self.columns) + "|", *rows])


def make_table(columns: Sequence[str], rows: Sequence[Row]) -> Table:
    """Format the rows. If they hold runs, a last column gives the size of their test sets."""
    test_sizes = [_format_test_sizes(row) for row in rows]
    if any(test_sizes):
        columns = (*columns, "Test problems")
        rows = [(*row, sizes) for row, sizes in zip(rows, test_sizes, strict=True)]
    return Table(tuple(columns), tuple(tuple(map(_format_cell, row)) for row in rows))


def format_seeds(values: Sequence[float], format_one: Callable[[float], str] = percent) -> str:
    """Format the median over seeds, with the range unless it rounds to one value."""
    median, low, high = map(format_one, (statistics.median(values), min(values), max(values)))
    return median if low == high else f"{median} ({low.removesuffix('%')}–{high})"


def format_scores(runs: Sequence[Result]) -> str:
    return format_seeds([run.score for run in runs])


def _format_cell(cell: Cell) -> str:
    if cell is None:
        return "not measured"
    if isinstance(cell, str):
        return cell or EMPTY_CELL
    if isinstance(cell, int):
        return f"{cell:,}"
    return format_seeds([run.score if isinstance(run, Result) else run for run in _to_list(cell)])


def _to_list(cell: Cell) -> list[Any]:
    return cell if isinstance(cell, list) else [cell]


def _format_test_sizes(row: Row) -> str:
    sizes = {
        run.num_test_problems for cell in row for run in _to_list(cell) if isinstance(run, Result)
    }
    return " or ".join(f"{size:,}" for size in sorted(sizes))
