"""Read and write sweep.csv, which holds one row of results for each run of a sweep."""

import csv
import io
import re
from collections.abc import Iterable, Mapping
from itertools import zip_longest
from pathlib import Path
from typing import Any

from lm.errors import UserError
from lm.plugins import class_name

Row = dict[str, Any]


def list_columns(rows: Iterable[Row]) -> list[str]:
    return list(dict.fromkeys(name for row in rows for name in row))


def format_value(value: Any) -> Any:
    """Return a grid value as a number or a short string, for directory names and tables."""
    if isinstance(value, type):
        return class_name(value)
    if isinstance(value, Mapping):
        return "+".join(f"{key}={item}" for key, item in value.items())
    if isinstance(value, list | tuple):
        return "+".join(map(str, value))
    if hasattr(value, "run"):  # a loaded model
        from lm.saving import ensure_run_directory

        directory = ensure_run_directory(value.run, value.network, value.files)
        is_copy = (
            directory != value.run.absolute_directory
        )  # it was edited, or is an earlier checkpoint
        return (
            f"{directory.name}-{directory.parent.name[:8]}" if is_copy else value.run.directory.name
        )
    return value


def read_table(path: Path) -> dict[str, Row]:
    """Return every saved row, by run name. A row that a user added gets a key of its own."""
    if not path.exists():
        return {}
    table: dict[str, Row] = {}
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:  # spreadsheets may add a BOM
            records = list(filter(None, csv.reader(file)))
        columns: list[str] = []
        for index, (name, *_) in enumerate(zip_longest(*records, fillvalue=""), 1):
            columns.append(name if name and name not in columns else f"{name}_{index}")
        for index, cells in enumerate(records[1:]):
            row = dict(zip_longest(columns, cells, fillvalue=""))
            name = Path(row["run"]).name
            table[name if name and name not in table else f"row {index}"] = row
    except (KeyError, UnicodeError, csv.Error) as error:
        raise UserError(f"{path} is not the table that the sweep wrote. Move it away.") from error
    return table


def has_text(row: Row, values: Mapping[str, Any]) -> bool:
    """Return whether a saved row holds the values that are text. Spreadsheets reformat the rest."""
    texts = {name: value for name, value in values.items() if isinstance(value, str)}
    return all(row.get(name, "") in (text, _escape_formula(text)) for name, text in texts.items())


def to_csv(table: Mapping[str, Row], saved: Mapping[str, Row]) -> str:
    """Format `table`. The column order and the unchanged cells of `saved` are preserved."""
    columns = list_columns(table.values())
    ordered = [name for name in list_columns([*saved.values(), *table.values()]) if name in columns]
    text = io.StringIO()
    writer = csv.DictWriter(text, ordered)
    writer.writeheader()
    for run_name, row in table.items():
        saved_row = saved.get(run_name, {})
        writer.writerow(
            {key: v if v == saved_row.get(key) else _escape_formula(v) for key, v in row.items()}
        )
    return text.getvalue()


def _escape_formula(value: Any) -> Any:
    """Put an apostrophe before text that a spreadsheet would run as a formula."""
    text = str(value)
    is_negative_number = re.fullmatch(r"-[\d.]+(e[-+]?\d+)?", text)
    if text.lstrip().startswith(("=", "+", "-", "@")) and not is_negative_number:
        return f"'{text}"
    return value
