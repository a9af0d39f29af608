"""Read a file's documents one at a time, so that memory does not grow with the file."""

import csv
import itertools
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import IO, Any

from lm.errors import UserError
from lm.text import decoding
from lm.text.cleaning import MARKERS, strip_markers
from lm.text.columns import TEXT_COLUMNS, choose_column, extract_texts, match_columns
from lm.text.decoding import UNDECODABLE, TextFile
from lm.text.delimited import CSV_FORMATS, DelimitedTable
from lm.text.files import BLOCK_SIZE, File, report_read_errors
from lm.text.json_rows import has_validation_split, read_json_rows
from lm.text.plain import NAMED_SEPARATORS, detect_separator, parse_separator

TABLE_FORMATS = (".jsonl", ".ndjson", ".json", *CSV_FORMATS, ".parquet", ".arrow")
MARKDOWN_FORMATS = (".md", ".markdown")
FORMATS = (".txt", *MARKDOWN_FORMATS, *TABLE_FORMATS)
SEPARATOR_SAMPLE_CHARS = 5_000_000  # enough for a marker to show after a whole book
SEPARATOR_SAMPLE_ROWS = 1000
JSON_START = re.compile(r'\s*(?:\[\s*)?\{\s*"|\s*\[\s*"')
HEADER_CELL = re.compile(r"(\w[\w -]{0,30})?")


@dataclass
class Reader:
    """Reads files with the user's flags, and notes for the summary how each was read."""

    column: str | None = None
    encoding: str | None = None
    separator: str | None = None
    separators_used: set[str] = field(default_factory=set)
    encodings_used: set[str] = field(default_factory=set)

    @property
    def cache_key(self) -> tuple[object, ...]:
        """The settings that determine which documents a file yields."""
        return self.column, self.encoding, self.separator

    def decode_file(self, file: File) -> TextFile:
        self.encodings_used.add(self.encoding or "utf-8")
        return TextFile(file, self.encoding)

    def is_undecodable(self, document: str) -> bool:
        return bool(self.encoding) and UNDECODABLE in document

    def read(self, file: File, one_document: bool = False, split: str = "train") -> Iterator[str]:
        """Yield every document, including empty ones, so that they can be counted.

        With `one_document`, a text file without markers is not divided into paragraphs.
        """
        with report_read_errors(file):
            if file.format == ".parquet":
                with file.open_seekable() as stream:
                    yield from self.read_cells(read_parquet(stream, self.column, file))
            elif file.format == ".arrow":
                with file.open() as stream:
                    yield from self.read_cells(_read_arrow(stream, self.column, file))
            else:
                yield from self.read_text(self.decode_file(file), one_document, split)

    def read_cells(self, texts: Iterable[str]) -> Iterator[str]:
        """Return the documents of a table, given the cells of its text column.

        If most cells have one line and one is only a marker, the rows are the lines of a text.
        """
        sample, cells = _peek_sample(iter(texts), SEPARATOR_SAMPLE_ROWS)
        stripped = {cell.strip() for cell in sample}
        marker = next((marker for marker in MARKERS if marker in stripped), None)
        is_multiline = 2 * sum("\n" in cell for cell in stripped) >= len(stripped - {"", marker})
        if not marker or is_multiline or self.separator == "line":
            return self.read_rows(cells)
        self.separators_used.add(marker)
        return parse_separator(marker).split(cell.rstrip("\r\n") + "\n" for cell in cells)

    def read_rows(self, texts: Iterable[str]) -> Iterator[str]:
        """Return one document for each cell in `texts`."""
        self.separators_used.add("rows")
        return map(strip_markers, texts)

    def read_lines(
        self, lines: Iterator[str], one_document: bool = False, markdown: bool = False
    ) -> Iterator[str]:
        """Return the documents of plain text."""
        sample, lines = _peek_sample(lines)
        if self.separator:
            separator = parse_separator(self.separator)
        else:
            separator = detect_separator(sample, one_document, markdown)
        self.separators_used.add(separator.description)
        return separator.split(lines)

    def has_validation_split(self, file: File) -> bool:
        with report_read_errors(file):
            return file.format == ".json" and has_validation_split(self.decode_file(file))

    def read_text(
        self, text: TextFile, one_document: bool = False, split: str = "train"
    ) -> Iterator[str]:
        """Return the documents of a plain text, CSV or JSON file."""
        extension = text.file.format
        table_format = extension if extension in TABLE_FORMATS else self._detect_table_format(text)
        if table_format in CSV_FORMATS:
            return self.read_cells(self._read_csv(text))
        if table_format:
            return self.read_cells(self._read_json(text, split))
        return self.read_lines(text.lines(), one_document, extension in MARKDOWN_FORMATS)

    def _read_csv(self, text: TextFile) -> Iterator[str]:
        names = [self.column.strip().lower()] if self.column else TEXT_COLUMNS
        delimiter = None if self.separator in NAMED_SEPARATORS else self.separator
        table = DelimitedTable(text, [names], delimiter)
        index = table.names.index(choose_column(table.names, self.column, text))
        return (row.cells[index] for row in table.rows())

    def _read_json(self, text: TextFile, split: str) -> Iterator[str]:
        return extract_texts(read_json_rows(text, self.column, split), self.column, text)

    def _detect_table_format(self, text: TextFile) -> str | None:
        """Return ".json" or ".csv" for a table that was saved under another extension."""
        if self.separator:
            return None
        with text.open() as stream:
            start = stream.read(1000)
        if JSON_START.match(start):
            with suppress(UserError, StopIteration):
                next(self._read_json(text, "train"))
                return ".json"
        names = re.split("[,;\t|]", start.partition("\n")[0].replace('"', ""))
        # In prose a space follows each comma, and a column name cannot start with one.
        is_header = len(names) > 1 and all(map(HEADER_CELL.fullmatch, names)) and all(names[1:])
        return ".csv" if is_header and match_columns(names, self.column) else None


def _peek_sample(
    texts: Iterator[str], max_count: int | None = None
) -> tuple[list[str], Iterator[str]]:
    """Return the first `SEPARATOR_SAMPLE_CHARS` of `texts`, and an iterator over all of them.

    That iterator raises a read error only on reaching it, since `--max-documents` may stop earlier.
    """
    sample, size, read_error = [], 0, None
    try:
        for text in itertools.islice(texts, max_count):
            sample.append(text)
            if (size := size + len(text)) >= SEPARATOR_SAMPLE_CHARS:
                break
    except (UserError, csv.Error) as error:
        read_error = error

    def iterate_texts() -> Iterator[str]:
        yield from sample
        if read_error:
            raise read_error
        yield from texts

    return sample, iterate_texts()


def read_parquet(stream: Any, column: str | None, source: object) -> Iterator[str]:
    """Return the text column, read a page at a time and without background threads."""
    from pyarrow import ArrowInvalid
    from pyarrow.parquet import ParquetFile

    try:
        table = ParquetFile(stream, pre_buffer=False, buffer_size=BLOCK_SIZE)
    except ArrowInvalid as error:
        raise UserError(f"{source} is empty, truncated or not Parquet.") from error
    name = choose_column(table.schema_arrow.names, column, source)
    for group in map(table.metadata.row_group, range(table.num_row_groups)):
        chunks = map(group.column, range(group.num_columns))
        size = sum(c.total_uncompressed_size for c in chunks if c.path_in_schema == name)
        if size > 4 * decoding.MAX_LINE_CHARS * max(1, group.num_rows):  # 4 bytes a character
            raise decoding.make_length_error(f"{source} has text that")
    batches = table.iter_batches(batch_size=1000, columns=[name], use_threads=False)
    return _read_batches(batches, name, source)


def _read_arrow(stream: IO[bytes], column: str | None, source: object) -> Iterator[str]:
    """Yield the text column of an Arrow stream, which `Dataset.save_to_disk` writes."""
    from pyarrow import ArrowInvalid, ipc

    try:
        batches = ipc.open_stream(stream)
        name = choose_column(batches.schema.names, column, source)
        yield from _read_batches(batches, name, source)
    except ArrowInvalid as error:
        raise UserError(f"{source} is empty, truncated or not an Arrow stream.") from error


def _read_batches(batches: Iterable[Any], column: str, source: object) -> Iterator[str]:
    rows = (row for batch in batches for row in batch.select([column]).to_pylist())
    return extract_texts(rows, column, source)
