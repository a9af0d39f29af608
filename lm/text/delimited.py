"""Find the delimiter, the header and the rows of a CSV or TSV file. docs/data.md has the rules."""

import csv
import itertools
import logging
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from lm.errors import UserError
from lm.text import decoding
from lm.text.columns import match_columns
from lm.text.decoding import TextFile

CSV_FORMATS = (".csv", ".tsv")
DELIMITERS = (",", ";", "\t", "|")
NO_DELIMITER = "\x1f"  # a character that text does not use, for a table of one column
SAMPLE_LINES, MAX_HEADER_ROW = 100, 10
COLUMN_NAME = re.compile(r"([^\W\d_][\w -]{0,30})?")  # unlike a number, it starts with a letter
TITLE_START = re.compile(r"[^\W\d]|#")

KnownNames = Sequence[Sequence[str]]  # the accepted names of each required column

log = logging.getLogger(__name__)


class Record(NamedTuple):
    number: int  # of its first line, from 1
    cells: list[str]
    lines: list[str]  # raw, as read from the file

    @property
    def num_filled(self) -> int:
        return sum(bool(cell.strip()) for cell in self.cells)


class DelimitedTable:
    """A table in a text file. A `delimiter` or `has_header` of `None` is found from the file."""

    def __init__(
        self,
        text: TextFile,
        known_names: KnownNames,
        delimiter: str | None = None,
        has_header: bool | None = None,
    ) -> None:
        self.text, self.known_names = text, known_names
        self.sample = list(itertools.islice(text.lines(), SAMPLE_LINES))
        delimiter = "\t" if delimiter in ("tab", r"\t") else delimiter
        if delimiter and delimiter not in "".join(self.sample):
            raise UserError(f"{text} has no {delimiter!r} in its first rows. Check --separator.")

        if has_header is not False and (named := self._find_named_header(delimiter)):
            first, self.delimiter = named
            self.has_header, self.is_header_certain = True, True
        else:
            self.delimiter = delimiter or self._find_delimiter()
            first = self._find_first_row()
            self.has_header = self._is_header(first) if has_header is None else has_header
            self.is_header_certain = has_header is not None
        self.names = first.cells if self.has_header else self._number_columns(first)
        self.skip_lines = first.number - 1 + self.has_header * len(first.lines)
        if "".join(self.sample[: first.number - 1]).strip():
            log.info(f"{text}: the table starts on line {first.number}.")

    def rows(self) -> Iterator[Record]:
        """Yield each row below the header, with a cell for every column."""
        width = len(self.names)
        for row in read_records(
            self.text.lines(), self.delimiter, self._is_quoted(), self.skip_lines
        ):
            if any(map(str.strip, row.cells[width:])):
                raise UserError(
                    f"{self.text}, line {row.number}, has more cells than the first row. Put "
                    f"quotes around text that contains {self.delimiter!r}, or give --separator."
                )
            if _has_unclosed_quote(row, self.delimiter, width):
                raise UserError(
                    f"{self.text}, line {row.number}, has an unclosed quote that spans the rows "
                    "below it. Close it, or save the table as JSON Lines."
                )
            if row.cells != self.names:  # joined files repeat their header
                yield row._replace(cells=(row.cells + [""] * width)[:width])

    def _parse_sample(self, delimiter: str) -> list[Record]:
        quoted = delimiter in (*DELIMITERS, NO_DELIMITER)
        records = read_records(self.sample, delimiter, quoted, strict=False)
        return [record for record in records if record.num_filled]

    def _count_known(self, row: Record) -> int:
        return sum(bool(match_columns(row.cells, None, names)) for names in self.known_names)

    def _find_named_header(self, requested: str | None) -> tuple[Record, str] | None:
        """Return a row that names the required columns above all the data, and its delimiter."""
        headers = []
        for delimiter in [requested] if requested else (*DELIMITERS, "="):
            rows = self._parse_sample(delimiter)[:MAX_HEADER_ROW]
            for index, row in enumerate(rows):
                names_all = self._count_known(row) == len(self.known_names)
                if _is_title(rows, index) and (names_all or (self._count_known(row) and not index)):
                    headers.append((row, delimiter if len(row.cells) > 1 else NO_DELIMITER))
        # A title may also be a column's name, such as "Story".
        return max(
            headers,
            key=lambda x: (self._count_known(x[0]), x[0].num_filled > 1, x[1] != NO_DELIMITER),
            default=None,
        )

    def _find_delimiter(self) -> str:
        """Return the delimiter that the extension implies, or else the one in the most rows."""
        unquoted = re.sub('"[^"]*"', "_", "".join(self.sample))
        lines = list(filter(str.strip, unquoted.split("\n")))
        if len(lines) > 1 and ", " in lines[0]:  # exclude a title's comma from the count
            del lines[0]
        counts = {char: sum(char in line for line in lines) for char in (*DELIMITERS, "=")}
        common = [char for char, count in counts.items() if count and count >= len(lines) / 2]
        for implied in {".csv": "", ".tsv": "\t"}.get(self.text.file.format, "\t="):
            if implied in common:
                return implied
        max_count = max((counts[char] for char in common if char in DELIMITERS), default=0)
        candidates = [char for char in common if char in DELIMITERS and counts[char] == max_count]
        if len(candidates) > 1:
            raise UserError(
                f"{self.text} can be split at {candidates[0]!r} or at {candidates[1]!r}. "
                "Choose with --separator."
            )
        return candidates[0] if candidates else NO_DELIMITER

    def _find_first_row(self) -> Record:
        """Return the first row that is not a single-cell title."""
        rows = self._parse_sample(self.delimiter) or [Record(1, [""], [])]
        for row in rows if self.delimiter != NO_DELIMITER else ():
            if row.num_filled > 1 or not TITLE_START.match("".join(row.cells).strip()):
                return row
        return rows[0]

    def _is_header(self, first: Record) -> bool:
        """Return whether the first row is plain names, and not the top of a list of words."""
        if self.delimiter == NO_DELIMITER:
            rows = self._parse_sample(NO_DELIMITER)
            return _are_names(first) and not all(map(_are_names, rows))
        return self.delimiter in DELIMITERS and _are_names(first)

    def _number_columns(self, first: Record) -> list[str]:
        """Name the columns of a table without a header. One that is empty gets no name."""
        rows = [row.cells for row in self._parse_sample(self.delimiter) if row >= first]
        columns = list(itertools.zip_longest(*rows))[: len(first.cells)]
        return [f"column {n}" if any(cells) else "" for n, cells in enumerate(columns, 1)]

    def _is_quoted(self) -> bool:
        """Return False if quotes are part of the text, as in: "Hello," said Tom."""
        if self.delimiter not in ("\t", NO_DELIMITER):
            return self.delimiter in DELIMITERS
        try:
            for _ in read_records(self.text.lines(), self.delimiter, skip_lines=self.skip_lines):
                pass
        except csv.Error as error:
            return "expected after" not in str(error)
        return True


def read_records(
    lines: Iterable[str],
    delimiter: str,
    quoted: bool = True,
    skip_lines: int = 0,
    strict: bool = True,
) -> Iterator[Record]:
    """Yield each CSV record together with its raw lines, after the first `skip_lines`."""
    csv.field_size_limit(decoding.MAX_LINE_CHARS)
    parsed, copy = itertools.tee(itertools.islice(lines, skip_lines, None))
    if delimiter not in DELIMITERS:  # csv takes one character, and the user's may be several
        parsed = (line.replace(delimiter, NO_DELIMITER) for line in parsed)
    rows = csv.reader(
        parsed,
        delimiter=delimiter if delimiter in DELIMITERS else NO_DELIMITER,
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
        strict=strict,
    )
    number = skip_lines + 1
    try:
        for cells in rows:
            raw_lines = list(itertools.islice(copy, skip_lines + rows.line_num + 1 - number))
            yield Record(number, cells, raw_lines)
            number += len(raw_lines)
    except csv.Error as error:
        raise csv.Error(f"{error}, in the row that starts on line {number}") from error


def _are_names(row: Record) -> bool:
    return all(COLUMN_NAME.fullmatch(cell.strip()) for cell in row.cells)


def _is_title(rows: list[Record], count: int) -> bool:
    """Return whether the first `count` rows are a title, and not data like the row after them."""
    header = rows[count]
    gaps = [b for a, b in itertools.pairwise(rows) if b.number > a.number + len(a.lines)]
    return gaps[:1] == [header] or all(
        row.num_filled < max(2, header.num_filled)
        or (", " in row.lines[0] and ", " not in header.lines[0])
        for row in rows[:count]
    )


def _has_unclosed_quote(record: Record, delimiter: str, columns: int) -> bool:
    """Return whether two stray quotes have merged what look like whole rows into one record."""
    if len(record.lines) == 1 or columns == 1:
        return False
    rows = [line.split(delimiter) for line in record.lines if line.strip()]
    if rows[0][0].isdigit():
        return all(len(row) >= columns and row[0].isdigit() for row in rows)
    # Commas are frequent in prose, and tabs are rare.
    return delimiter == "\t" and all(len(row) == columns and row[0].strip() for row in rows)
