"""Stop strings, which end a stream of generated text."""

from collections.abc import Generator, Iterable, Sequence

from lm.errors import UserError


def parse_stop_strings(stop: str | Sequence[str] | None) -> tuple[str, ...]:
    """Validate the `stop` argument, and return it as a tuple."""
    strings = () if stop is None else (stop,) if isinstance(stop, str) else stop
    if not (isinstance(strings, Sequence) and all(isinstance(s, str) and s for s in strings)):
        raise UserError("stop must be a non-empty string, or a list of non-empty strings.")
    return tuple(strings)


def truncate_at_stop(
    pieces: Iterable[str], stop_strings: Sequence[str]
) -> Generator[str, None, bool]:
    """Yield the text before the first stop string to be completed, and return whether one was.

    Text is buffered while it is a prefix of a stop string, so no part of a match is yielded. If
    several stop strings end at the same character, the longest one is removed.
    """
    buffer = ""
    for piece in pieces:
        buffer += piece
        matches = [
            (start + len(stop), start) for stop in stop_strings if (start := buffer.find(stop)) >= 0
        ]
        length = min(matches)[1] if matches else _find_partial_match(buffer, stop_strings)
        if length:
            yield buffer[:length]
        if matches:
            return True
        buffer = buffer[length:]
    if buffer:
        yield buffer
    return False


def _find_partial_match(text: str, stop_strings: Sequence[str]) -> int:
    """Return the index of the longest suffix of `text` that is a prefix of a stop string."""
    for index in range(len(text)):
        if any(stop.startswith(text[index:]) for stop in stop_strings):
            return index
    return len(text)
