"""The exceptions that end a command early with a one-line message."""

import math
import re
from collections.abc import Iterator
from contextlib import contextmanager


class UserError(ValueError):
    """The input is wrong. The message is one line that names the cause and, if known, the fix."""


class TrainingInterrupted(Exception):
    """Training received Ctrl-C or SIGTERM, saved a checkpoint and stopped."""

    def __init__(self, message: str, signal_number: int) -> None:
        super().__init__(message)
        self.exit_status = 128 + signal_number


def require_range(name: str, value: float | None, low: float, high: float = math.inf) -> None:
    """Raise `UserError` unless `value` is `None` or a finite number in [low, high]."""
    if value is not None and not (low <= value <= high and abs(value) != math.inf):
        span = f"at least {low:,}" if high == math.inf else f"between {low:,} and {high:,}"
        raise UserError(f"{name} must be {span}, not {value}.")


@contextmanager
def prefix_errors(prefix: str) -> Iterator[None]:
    """Start the message of any `UserError` from the block with `prefix`, such as a line number."""
    try:
        yield
    except UserError as error:
        raise UserError(f"{prefix} {error}") from error


def get_first_line(error: BaseException) -> str:
    """Return the start of another library's error message as one line of whole sentences."""
    # A line continues after a colon or comma, or if the next line starts in lower case.
    unwrapped = re.sub(r"(?<=[:,])\s*\n\s*|\s*\n\s*(?=[a-z])", " ", str(error).strip())
    if not unwrapped:
        return type(error).__name__
    line = unwrapped.splitlines()[0]
    sentence_end = re.compile(r"\. (?=[A-Z])").search(line, 200)
    return line[: sentence_end.start() if sentence_end else None].rstrip(". ")
