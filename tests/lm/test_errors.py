"""Quoting another library's error message in one line."""

import pytest

from lm.errors import get_first_line

LONG_SENTENCE = "The value " + "is too long and " * 20 + "is invalid"


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        (f"{LONG_SENTENCE}. See the manual.", LONG_SENTENCE),
        ("Invalid field:\n    Expected int.\nTraceback", "Invalid field: Expected int"),
        ("The size must be\na multiple of 8.", "The size must be a multiple of 8"),
        ("", "ValueError"),
    ],
)
def test_first_line_keeps_whole_sentences(message, expected):
    assert get_first_line(ValueError(message)) == expected
