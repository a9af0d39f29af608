"""Find the column of a table that holds the text."""

import reprlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from lm.errors import UserError
from lm.text import decoding

TEXT_COLUMNS = ("text", "story", "content", "document")
CHAT_COLUMNS = ("messages", "conversations", "conversation")
SPEAKER_KEYS = ("role", "from", "speaker")
TURN_TEXT_KEYS = ("content", "value", "text")


def extract_texts(rows: Iterable[Any], column: str | None, source: object) -> Iterator[str]:
    """Yield the text of each row, which is a string, a chat, a list of cells or a dict."""
    name = None
    for number, row in enumerate(rows, 1):
        if isinstance(row, list) and not is_chat(row):
            row = {str(i): cell for i, cell in enumerate(row) if not isinstance(cell, int | float)}
        if isinstance(row, dict) and row:
            if name not in row:
                name = choose_column(list(row), column or name, f"{source}, row {number},")
            row = row[name]
        if is_chat(row):
            row = "\n\n".join(filter(None, map(_get_turn_text, row)))
        if row not in (None, {}, []) and not isinstance(row, str):
            raise UserError(
                f"{source}, row {number}, contains {reprlib.repr(row)}, which is not text."
            )
        if row and len(row) > decoding.MAX_LINE_CHARS:
            raise decoding.make_length_error(f"{source}, row {number},")
        yield row or ""


def is_chat(cell: Any) -> bool:
    """Return whether this is a list of turns such as {"role": "user", "content": "Hello."}."""
    return (
        isinstance(cell, list)
        and all(isinstance(turn, dict) and turn.keys() & SPEAKER_KEYS for turn in cell)
        and any(turn.keys() & TURN_TEXT_KEYS for turn in cell)
    )


def _get_turn_text(turn: Any) -> str:
    """Return a turn's text, which may come in parts. A tool call or an image has none."""
    if isinstance(turn, dict):
        turn = next((turn[key] for key in TURN_TEXT_KEYS if turn.get(key)), None)
    if isinstance(turn, list):
        parts = (part.get("text") if isinstance(part, dict) else part for part in turn)
        return "\n".join(part for part in parts if isinstance(part, str))
    return turn if isinstance(turn, str) else ""


def match_columns(
    names: Sequence[str], column: str | None, defaults: Sequence[str] = TEXT_COLUMNS
) -> list[str]:
    """Return the names that match the user's `column`, or one of `defaults` if none is given."""
    if column in names:
        return [str(column)]
    expected = [column.strip().lower()] if column else defaults
    return [name for name in names if name.strip().lower() in expected]


def choose_column(names: Sequence[str], column: str | None, source: object) -> str:
    """Return the name of the text column, or raise `UserError` if it is ambiguous."""
    candidates = (
        match_columns(names, column)
        or match_columns(names, column, CHAT_COLUMNS)
        or ([] if column or list(names) == ["id"] else names)
    )
    if len(candidates) != 1:
        reason = f"has no column {column!r}" if column else "has no unambiguous text column"
        listed = ", ".join(repr(name[:30]) for name in names[:20])
        raise UserError(f"{source} {reason}; it has {listed}. Choose with --text-column.")
    return candidates[0]
