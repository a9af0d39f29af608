"""Helpers for `Task.parse`, which tolerate the usual variations in typed text."""

import re

from lm.errors import UserError
from synthetic.task import Task, strip_padding

MAX_PROBLEM_CHARS = 1000
FULL_WIDTH_TO_ASCII = {code + 0xFEE0: code for code in range(ord("!"), ord("~") + 1)}
# Digits, perhaps grouped in threes by commas, underscores, apostrophes or spaces.
NUMBER = r"([0-9]{1,3}(?:[,_' ][0-9]{3})+|[0-9]+)"


def normalize_text(text: str) -> str:
    """Lower-case, collapse whitespace, convert full-width forms, and drop a final `=` or `= ?`."""
    if len(text) > MAX_PROBLEM_CHARS:
        raise UserError(
            f"A problem has at most {MAX_PROBLEM_CHARS:,} characters, not {len(text):,}."
        )
    text = " ".join(text.translate(FULL_WIDTH_TO_ASCII).lower().split())
    return re.sub(r" ?= ?\??$", "", text)


def parse_sum(text: str, largest: int, example: str) -> tuple[int, int]:
    """Return the two operands of normalised text such as "12 + 987"."""
    match = re.fullmatch(rf"{NUMBER} ?\+ ?{NUMBER}", text)
    terms = [int(re.sub(r"\D", "", term)) for term in match.groups()] if match else []
    if not terms or max(terms) > largest:
        raise UserError(
            f"Type a sum of two whole numbers from 0 to {largest:,}, such as {example}."
        )
    return terms[0], terms[1]


def parse_number(text: str, max_digits: int) -> str:
    """Return the digits of a whole number, without leading zeros."""
    digits = re.sub(r"\D", "", text).lstrip("0") or "0"
    if not re.fullmatch(NUMBER, text.strip()) or len(digits) > max_digits:
        raise UserError(f"Type a whole number of at most {max_digits:,} digits as the answer.")
    return digits


def parse_integers(text: str, count: int, largest: int) -> list[int]:
    """Return exactly `count` integers, which are separated by spaces or commas."""
    words = normalize_text(text).replace(",", " ").split()
    all_valid = all(re.fullmatch("[0-9]+", word) and int(word) <= largest for word in words)
    if len(words) != count or not all_valid:
        raise UserError(f"Type {count} whole numbers from 0 to {largest:,}, with spaces between.")
    return [int(word) for word in words]


def parse_answer(task: Task, prompt: list[int], text: str) -> list[int]:
    """Return the tokens of an answer that `task.show_answer` shows as `text`.

    A task that shows only the last tokens of its answer keeps the true ones before them.
    """
    if hasattr(task, "parse_answer"):
        return list(task.parse_answer(prompt, text))
    expected, vocabulary = list(task.solve(prompt)), list(task.vocabulary)
    compact = "".join(text.split())
    candidates = [expected]
    for symbols in (text.split(), list(compact)):
        if symbols and set(symbols) <= set(vocabulary):
            tokens = [vocabulary.index(symbol) for symbol in symbols]
            candidates += [expected[: -len(tokens)] + tokens, tokens]
    for tokens in candidates:
        if task.show_answer(strip_padding(tokens)).split() in (text.split(), list(compact)):
            return tokens
    raise UserError(
        f"The task cannot tokenize the answer {text[:60]!r}. Type it in the form of "
        f"{task.show_answer(strip_padding(expected))[:60]!r}, or give its token ids in Python."
    )
