"""Decode a file's bytes into lines of text, the same way in every locale."""

import codecs
import io
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import IO

from lm.errors import UserError
from lm.text.cleaning import END_OF_TEXT
from lm.text.files import File

MAX_LINE_CHARS = 20_000_000  # also the limit for a cell of a table
BYTE_ORDER_MARKS = {
    codecs.BOM_UTF8: "utf-8-sig",
    codecs.BOM_UTF32_LE: "utf-32",  # before UTF-16's, with which it starts
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
UNDECODABLE = "\udfff"  # replaces invalid bytes; valid bytes never decode to a lone surrogate
ENCODING_HINT = ", or give its --encoding"

codecs.register_error("mark_undecodable", lambda error: (UNDECODABLE, error.end))


@dataclass
class TextFile:
    """A file read as text, with every kind of line end turned into a line feed.

    Invalid bytes raise `UserError`. If `encoding` is given, they become `UNDECODABLE` instead.
    """

    file: File
    encoding: str | None = None  # from --encoding

    def __str__(self) -> str:
        return str(self.file)

    @contextmanager
    def open(self) -> Iterator[IO[str]]:
        with self.file.open() as stream:
            start = stream.peek(4)  # type: ignore[attr-defined]
            codec = self._select_codec(start)
            if not self.encoding and codec == "utf-8" and b"\0" in start:
                raise self._create_decoding_error(codec)  # binary data, or UTF-16 without a BOM
            errors = "mark_undecodable" if self.encoding else "strict"
            try:
                with io.TextIOWrapper(stream, codec, errors) as text:
                    yield text
            except UnicodeDecodeError as error:
                raise self._create_decoding_error(codec) from error

    def lines(self) -> Iterator[str]:
        """Yield each line, rejecting one that is too long before it is all in memory."""
        number, rest = 1, ""
        with self.open() as text:
            while line := rest + text.readline(MAX_LINE_CHARS + 1 - len(rest)):
                rest = ""
                if len(line) > MAX_LINE_CHARS and not line.endswith("\n"):
                    # A whole corpus may be on one line, with markers between its documents.
                    line, marker, rest = line.rpartition(END_OF_TEXT)
                    if not marker:
                        raise make_length_error(f"{self}, line {number},")
                    line += marker
                number += line.endswith("\n")
                yield line

    def _select_codec(self, start: bytes) -> str:
        """Return the codec of the byte order mark in `start`, or else `encoding`, or else UTF-8."""
        for mark, codec in BYTE_ORDER_MARKS.items():
            if start.startswith(mark):
                name = codec.removesuffix("-sig")
                if self.encoding and not self.encoding.startswith(name):
                    raise UserError(f"{self} is marked as {name}. Omit --encoding {self.encoding}.")
                return codec
        return self.encoding or "utf-8"

    def _create_decoding_error(self, codec: str) -> UserError:
        """Return an error that names the first line with a NUL or with bytes invalid in `codec`."""
        name, line_number, line = codec.removesuffix("-sig"), 1, ""
        for line in TextFile(self.file, name).lines():
            if UNDECODABLE in line or "\0" in line:
                break
            line_number += line.endswith("\n")
        cause = "a NUL" if "\0" in line else "an invalid byte"
        return UserError(
            f"{self}, line {line_number}, is not text in {name.upper()}: it has {cause}. "
            f"Save it as UTF-8{ENCODING_HINT}."
        )


def validate_encoding(name: str) -> str:
    """Return Python's name for the text encoding that `--encoding` gave."""
    try:
        io.TextIOWrapper(io.BytesIO(), name)
    except (LookupError, ValueError) as error:
        raise UserError(
            f"--encoding {name} is not known. Give one such as cp1251, gbk or shift_jis."
        ) from error
    return codecs.lookup(name).name


def make_length_error(subject: str) -> UserError:
    return UserError(f"{subject} is over {MAX_LINE_CHARS:,} characters long. Split it.")


@contextmanager
def omit_encoding_hint() -> Iterator[None]:
    """Remove `ENCODING_HINT` from errors, for a command that has no --encoding flag."""
    try:
        yield
    except UserError as error:
        raise UserError(str(error).replace(ENCODING_HINT, "")) from error
