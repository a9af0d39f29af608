"""Read the rows of a JSON file: JSON Lines, an array, named splits, or a pandas table."""

import itertools
import json
import logging
import re
from collections.abc import Iterable, Iterator
from typing import IO, Any

from lm.errors import UserError
from lm.text.columns import CHAT_COLUMNS, is_chat, match_columns
from lm.text.decoding import TextFile
from lm.text.files import BLOCK_SIZE

MAX_VALUE_CHARS = 256_000_000  # every value but an outermost array is parsed whole
SPLIT_NAMES = {
    "train": ("train", "training"),
    "validation": ("validation", "valid", "val", "dev", "eval"),
}
NON_SPACE = re.compile(r"[^\s\ufeff]")

log = logging.getLogger(__name__)


def read_json_rows(
    text: TextFile, column: str | None, split: str = "train", numbers_as_text: bool = False
) -> Iterator[Any]:
    """Yield the rows of one split. With `numbers_as_text`, 0.50 stays the string "0.50"."""
    with text.open() as stream:
        parser = _StreamingParser(stream, text, str if numbers_as_text else None)
        # In JSON Lines an array may be one row, such as a chat.
        if parser.peek() == "[" and text.file.format not in (".jsonl", ".ndjson"):
            while parser.peek() == "[":
                yield from parser.read_array_items()
        elif parser.peek():
            first = parser.read_value()
            yield from (
                _list_rows(first) if parser.peek() else _find_rows(first, column, split, text)
            )
        while parser.peek():
            yield from _list_rows(parser.read_value())


def has_validation_split(text: TextFile) -> bool:
    """Return whether the file is one object such as {"train": [...], "valid": [...]}."""
    with text.open() as stream:
        parser = _StreamingParser(stream, text)
        if parser.peek() != "{":
            return False
        return "validation" in _find_split_keys(parser.read_value()) and not parser.peek()


def _list_rows(value: Any) -> list[Any]:
    """Return the rows in one line of JSON Lines, which may hold a list of them."""
    is_batch = isinstance(value, list) and all(isinstance(row, dict) for row in value)
    return value if is_batch and not is_chat(value) else [value]


def _find_split_keys(value: dict[str, Any]) -> dict[str, str]:
    """Map "train" and "validation" to the keys under which the object holds those splits."""
    return {
        split: key
        for key, rows in value.items()
        for split, names in SPLIT_NAMES.items()
        if key.lower() in names and isinstance(rows, list | dict)
    }


def _find_rows(value: Any, column: str | None, split: str, source: object) -> Iterable[Any]:
    """Return the rows inside a file's only value."""
    if not isinstance(value, dict):
        return value if isinstance(value, list) and not is_chat(value) else [value]
    texts = [value[name] for name in match_columns(list(value), column)]
    chats = [value[name] for name in match_columns(list(value), column, CHAT_COLUMNS)]
    if any(isinstance(cell, str) for cell in texts) or any(map(is_chat, chats)):
        return [value]
    if "train" in (keys := _find_split_keys(value)) and not texts:
        if split == "train" and (unread := [key for key in value if key not in keys.values()]):
            log.info("Not reading %s in %s.", ", ".join(map(repr, unread[:5])), source)
        return _find_rows(value[keys[split]], column, split, source)

    if isinstance(rows := value.get("data"), list):  # pandas' orient="split"
        if isinstance(names := value.get("columns"), list):
            return (
                dict(zip(map(str, names), row, strict=True)) if isinstance(row, list) else row
                for row in rows
            )
        if "index" in value:
            return rows
    if len(texts) == 1 and isinstance(texts[0], list | dict):  # orient="columns"
        return texts[0].values() if isinstance(texts[0], dict) else texts[0]
    lists = [cell for cell in value.values() if isinstance(cell, list)]
    # This is orient="table", or a wrapper such as {"stories": [...]}.
    if len(lists) == 1 and _is_main_content(lists[0], value):
        return lists[0]
    first = next(iter(value.values()), None)
    first_is_row = isinstance(first, dict) and match_columns(list(first), column)
    if first_is_row or all(map(str.isdigit, value)):  # orient="index"
        return value.values()
    if len(value) == 1 and isinstance(first, dict):
        return _find_rows(first, column, split, source)
    return [value]


def _is_main_content(rows: list[Any], value: dict[str, Any]) -> bool:
    """Return whether `rows` has at least as many characters as the rest of `value`."""
    rest = sum(len(str(value[key])) for key in value if value[key] is not rows and key != "schema")
    sizes = itertools.accumulate((len(str(row)) for row in rows), initial=0)
    return any(size >= rest for size in sizes)


class _StreamingParser:
    """Feeds Python's JSON decoder a block at a time, so that only one value is in memory.

    ijson would reject the NaN and the lone surrogates that `json.dumps` writes.
    """

    def __init__(self, stream: IO[str], source: object, number_type: type | None = None) -> None:
        self.stream, self.source = stream, source
        self.buffer, self.position, self.lines_before_buffer = "", 0, 0
        self.decoder = json.JSONDecoder(parse_float=number_type, parse_int=number_type)

    def peek(self) -> str:
        """Skip whitespace, and return the next character, or "" at the end of the file."""
        while not (match := NON_SPACE.search(self.buffer, self.position)):
            self.position = len(self.buffer)
            if not self._read_more():
                return ""
        self.position = match.start()
        return match[0]

    def read_value(self) -> Any:
        self.peek()
        while True:
            try:
                value, self.position = self.decoder.raw_decode(self.buffer, self.position)
                return value
            except RecursionError:
                raise self._make_error("is nested too deeply.") from None
            except json.JSONDecodeError as error:
                if len(self.buffer) - self.position > MAX_VALUE_CHARS:
                    raise self._make_error(
                        f"starts a value of over {MAX_VALUE_CHARS:,} characters. "
                        "Save it as JSON Lines, one document per line."
                    ) from error
                near_end = len(self.buffer) - error.pos <= len("-Infinity")
                may_continue = near_end or error.msg.startswith("Unterminated string")
                if not (may_continue and self._read_more()):
                    self.position = error.pos
                    reason = error.msg.removesuffix(" at").removesuffix(" starting")
                    raise self._make_error(f"is truncated or is not JSON: {reason}.") from error

    def read_array_items(self) -> Iterator[Any]:
        self.position += 1  # past "["
        if self.peek() != "]":
            yield self.read_value()
        while self.peek() == ",":
            self.position += 1
            yield self.read_value()
        if self.peek() != "]":
            raise self._make_error("is truncated or is not JSON: Expecting ',' delimiter.")
        self.position += 1

    def _read_more(self) -> bool:
        """Double the unparsed text, so that a large value is parsed only a few times."""
        unparsed = len(self.buffer) - self.position
        if text := self.stream.read(max(BLOCK_SIZE, min(unparsed, MAX_VALUE_CHARS + 1 - unparsed))):
            self.lines_before_buffer += self.buffer.count("\n", 0, self.position)
            self.buffer, self.position = self.buffer[self.position :] + text, 0
        return bool(text)

    def _make_error(self, reason: str) -> UserError:
        line = self.lines_before_buffer + self.buffer.count("\n", 0, self.position) + 1
        return UserError(f"{self.source}, line {line}, {reason}")
