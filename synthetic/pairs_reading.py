"""Read a table of problems and their answers."""

import json
import logging
import re
import reprlib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, Self

from lm.errors import UserError
from lm.text.cleaning import replace_surrogates
from lm.text.columns import match_columns
from lm.text.decoding import UNDECODABLE, TextFile, validate_encoding
from lm.text.delimited import CSV_FORMATS, NO_DELIMITER, DelimitedTable
from lm.text.files import ARCHIVE_FORMATS, File, report_read_errors
from lm.text.json_rows import read_json_rows
from lm.text.readers import JSON_START, TABLE_FORMATS
from synthetic.options import TaskOptions

PROBLEM_COLUMNS = ("problem", "prompt", "question", "input", "source")
ANSWER_COLUMNS = ("answer", "completion", "solution", "output", "target", "label")
LETTER = re.compile(r"[^\W\d_]")
MAX_ROWS, MAX_CHARS = 200_000, 20_000_000

Row = tuple[str, Mapping[str, Any]]  # its position, such as "line 3", and its cells by column

log = logging.getLogger(__name__)


class Pair(NamedTuple):
    problem: str
    answer: str  # empty if the file gives none
    location: str  # such as "sums.csv, line 3"


class PairFile(NamedTuple):
    pairs: list[Pair]
    separator: str | None  # the delimiter between the cells, if the file was text


@dataclass(frozen=True)
class PairReader:
    """Reads tables with the user's flags."""

    problem_column: str | None = None
    answer_column: str | None = None
    encoding: str | None = None
    separator: str | None = None
    header: str | None = None  # "yes" or "no"

    @classmethod
    def from_options(cls, options: TaskOptions) -> Self:
        encoding = options.encoding and validate_encoding(options.encoding)
        columns = options.problem_column, options.answer_column
        return cls(*columns, encoding, options.separator, options.header)

    def adapt_to_file(self, path: Path) -> Self:
        """Return this reader without its training file's encoding, if `path` holds Unicode."""
        with suppress(UserError), report_read_errors(path):  # `read` reports any error
            for _ in TextFile(File.on_disk(path.expanduser())).lines() if self.encoding else ():
                pass
            return replace(self, encoding=None)
        return self

    def read(self, path: Path, for_training: bool = True) -> PairFile:
        """Return the rows that are not blank. Only a table for training must have answers."""
        with report_read_errors(path):
            file = File.on_disk(path.expanduser())
            if (rows := self._read_structured(file)) is not None:
                if self.separator or self.header:
                    raise UserError(f"--separator and --header are for CSV and text, not {path}.")
                return PairFile(self._collect_pairs(_number_rows(rows, file), path), None)
            known_names = [
                [name.strip().lower()] if name else defaults
                for name, defaults in (
                    (self.problem_column, PROBLEM_COLUMNS),
                    (self.answer_column, ANSWER_COLUMNS),
                )
            ]
            has_header = self.header == "yes" if self.header else None
            text = TextFile(file, self.encoding)
            table = DelimitedTable(text, known_names, self.separator, has_header)
            pairs = self._collect_pairs(_read_delimited_rows(table), path)
        if for_training and table.delimiter == NO_DELIMITER:
            raise UserError(
                f"No separator was found between the problems and the answers of {path}. "
                "Give the text between them with --separator."
            )
        if not table.is_header_certain:
            _check_first_row(table, pairs, for_training)
        return PairFile(pairs, table.delimiter)

    def _read_structured(self, file: File) -> Iterator[Any] | None:
        """Return the rows of a JSON, Parquet or Arrow file, or `None` for delimited text."""
        if file.format in (".parquet", ".arrow"):
            return _read_columnar(file)
        if file.format in (".xlsx", ".xls", ".ods", *ARCHIVE_FORMATS):
            raise UserError(f"{file} is a workbook or an archive. Save it as CSV.")
        if file.format in CSV_FORMATS:
            return None
        text = TextFile(file, self.encoding)
        with text.open() as stream:
            looks_like_json = JSON_START.match(stream.read(1000)) and not self.separator
        return _read_json(text) if looks_like_json or file.format in TABLE_FORMATS else None

    def _collect_pairs(self, rows: Iterator[Row], path: Path) -> list[Pair]:
        pairs: list[Pair] = []
        columns, num_chars, undecodable_count = None, 0, 0
        for position, row in rows:
            location = f"{path}, {position}"
            columns = columns or self._choose_columns(list(row), path)
            if self.encoding and any(UNDECODABLE in str(row.get(name)) for name in columns):
                undecodable_count += 1
                continue
            problem, answer = (_format_cell(row.get(name), location) for name in columns)
            if problem or answer:
                pairs.append(Pair(problem, answer, location))
            num_chars += len(problem) + len(answer)
            if len(pairs) > MAX_ROWS or num_chars > MAX_CHARS:
                raise UserError(
                    f"{path} has over {MAX_ROWS:,} rows or {MAX_CHARS:,} characters. "
                    "Use part of it."
                )
        if undecodable_count:
            log.warning(
                f"{path}: dropped {undecodable_count:,} rows that do not decode as {self.encoding}."
            )
        if not pairs:
            raise UserError(f"{path} contains no problems.")
        return pairs

    def _choose_columns(self, names: list[str], source: object) -> tuple[str, str]:
        """Choose by name. If the names are ambiguous, there must be exactly two columns."""
        problems = match_columns(names, self.problem_column, PROBLEM_COLUMNS)
        answers = match_columns(names, self.answer_column, ANSWER_COLUMNS)
        others = [name for name in names if name.strip() and name not in problems + answers]
        others = [name for name in others if name.strip().lower() not in ("id", "index")]
        is_named = bool(problems and answers)
        if not (problems or self.problem_column):
            problems, others = others[:1], others[1:]
        if not (answers or self.answer_column):
            answers, others = others[:1] or [""], others[1:]
        if (
            len(problems) != 1
            or len(answers) != 1
            or problems == answers
            or (others and not is_named)
        ):
            listed = ", ".join(repr(name[:30]) for name in names[:20])
            raise UserError(
                f"{source} has no clear columns of problems and answers; it has {listed}. Call "
                f"them {self.problem_column or 'problem'} and {self.answer_column or 'answer'}, or "
                "name them with --problem-column and --answer-column when you train."
            )
        if answers[0] and not is_named:
            log.info(f"{source}: the problems are {problems[0]!r}, and the answers {answers[0]!r}.")
        return problems[0], answers[0]


def _read_delimited_rows(table: DelimitedTable) -> Iterator[Row]:
    if repeated := [name for name in table.names if name.strip() and table.names.count(name) > 1]:
        raise UserError(f"{table.text} has two columns called {repeated[0][:30]!r}.")
    for row in table.rows():
        if len(row.lines) > 1:  # two stray quotes would silently merge the rows between
            raise UserError(
                f"{table.text}, line {row.number}, has a cell with a line break. Close its quote, "
                "or save the table as JSON Lines."
            )
        yield f"line {row.number}", dict(zip(table.names, row.cells, strict=True))


def _check_first_row(table: DelimitedTable, pairs: list[Pair], for_training: bool) -> None:
    """Reject a table whose first row could be either a header or a pair."""
    if table.has_header:  # names are clearly a header only above a column without letters
        columns = "".join(pair.problem for pair in pairs), "".join(pair.answer for pair in pairs)
        is_ambiguous = all(LETTER.search(column) for column in columns if column)
        location, cells = f"{table.text}, line {table.skip_lines}", table.names
    else:
        is_ambiguous = for_training and _may_be_header(pairs)
        location, cells = pairs[0].location, list(pairs[0][:2])
    if is_ambiguous:
        hint = "Specify --header yes or --header no."
        if not for_training:
            hint = "Start the file with a header that calls its columns problem and answer."
        row = ", ".join(repr(cell[:30]) for cell in cells[:3])
        raise UserError(f"{location}: is {row} a header or a pair? {hint}")


def _may_be_header(pairs: list[Pair]) -> bool:
    """Return whether the first pair has a character class that the rest of its column lacks."""
    if pairs[0][:2] == ("0", "1"):  # as pandas numbers its columns
        return True
    columns = [pair.problem for pair in pairs], [pair.answer for pair in pairs]
    differs = [
        bool(rest and _get_classes(first) - _get_classes("".join(rest))) for first, *rest in columns
    ]
    return all(differs) or (any(differs) and all(LETTER.search(column[0]) for column in columns))


def _get_classes(text: str) -> set[str]:
    """Return the characters of a text, with one standing for all letters and one for digits."""
    return {"a" if char.isalpha() else "0" if char.isdigit() else char for char in set(text)}


def _read_json(text: TextFile) -> Iterator[Any]:
    """Yield the rows, where one may also be a whole table with a list or dict for each column."""
    for row in read_json_rows(text, None, numbers_as_text=True):
        columns = list(row.values()) if isinstance(row, dict) else []
        if columns and all(isinstance(column, dict) for column in columns):  # as pandas writes it
            yield from ({name: row[name].get(key) for name in row} for key in columns[0])
        elif columns and all(isinstance(column, list) for column in columns):
            yield from (dict(zip(row, cells, strict=True)) for cells in zip(*columns, strict=True))
        else:
            yield row


def _read_columnar(file: File) -> Iterator[Any]:
    from pyarrow import ipc, parquet

    with file.open_seekable() as stream:
        if file.format == ".arrow":
            batches = ipc.open_stream(stream)
        else:
            batches = parquet.ParquetFile(stream).iter_batches(1000, use_threads=False)
        for batch in batches:
            yield from batch.to_pylist()


def _number_rows(rows: Iterator[Any], source: object) -> Iterator[Row]:
    for number, row in enumerate(rows, 1):
        if isinstance(row, list):
            row = {f"column {n}": cell for n, cell in enumerate(row, 1)}
        if not isinstance(row, dict):
            raise UserError(f"{source}, row {number}, is {reprlib.repr(row)}, which is not a pair.")
        if row:
            yield f"row {number}", row


def _format_cell(cell: Any, location: str) -> str:
    if cell is None or cell != cell:  # NaN is a missing value
        return ""
    if isinstance(cell, bool | int | float):
        return json.dumps(cell)
    if not isinstance(cell, str):
        raise UserError(
            f"{location}, contains {reprlib.repr(cell)}, which is not text or a number."
        )
    return replace_surrogates(cell).strip()
