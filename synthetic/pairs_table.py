"""The table that a `--pairs` run stores: its symbols, and its training and test problems."""

import hashlib
import json
import logging
import unicodedata
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from lm.errors import UserError, require_range
from lm.runs import PAIRS, report_read_errors
from lm.serialization import parse_dataclass
from synthetic.pairs_reading import Pair

MAX_LENGTH = 256  # symbols in a problem or an answer
MAX_SYMBOLS = 5000  # distinct symbols in the whole table

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Layout:
    """The lengths and delimiters, derived from a table's rows, that parsing requires."""

    max_prompt_length: int
    max_answer_length: int
    optional_endings: list[str]  # these may follow a typed problem, as in "1+2=?"
    separators: list[str]  # no problem holds these, so on a line they come before the answer


@dataclass(frozen=True)
class Table:
    """The contents of pairs.json: the symbols in token order, and each split's answers."""

    name: str
    symbols: list[str]
    train: dict[str, str]
    test: dict[str, str]
    separator: str | None = None  # between a problem and its answer in the user's file
    layout: Layout | None = None  # replaces the rows, in a copy that is published without them

    def to_json(self) -> str:
        fields = vars(self) | {"layout": self.layout and asdict(self.layout)}
        names = ["name", "symbols", "train", "test", "separator"] + ["layout"] * bool(self.layout)
        return json.dumps({name: fields[name] for name in names}, indent=0) + "\n"

    @cached_property
    def fingerprint(self) -> str:
        rows = [asdict(self.layout)] if self.layout else [self.train, self.test]
        return _hash_text(json.dumps([self.symbols, *rows]))


@dataclass(frozen=True)
class TableSettings:
    """How a table's cells are split into symbols, and what percentage of its rows is held out."""

    symbol: str = "character"  # or "word"
    test_percent: int = 10

    def __post_init__(self) -> None:
        require_range("test_percent", self.test_percent, 1, 99)
        if self.symbol not in ("character", "word"):
            raise UserError(f"symbol is character or word, not {self.symbol!r}.")

    def split(self, text: str) -> list[str]:
        """Return the symbols of a text, in which any run of whitespace counts as one space."""
        words = unicodedata.normalize("NFC", text).split()
        return words if self.symbol == "word" else list(" ".join(words))

    def collect_answers(self, pairs: Iterable[Pair]) -> dict[str, str]:
        """Return each problem's answer, rejecting empty or long cells and conflicting rows."""
        rows: dict[str, Pair] = {}
        for pair in pairs:
            texts = []
            for noun, cell in (("problem", pair.problem), ("answer", pair.answer)):
                if not 1 <= len(symbols := self.split(cell)) <= MAX_LENGTH:
                    reason = f"has over {MAX_LENGTH} {self.symbol}s" if symbols else "is empty"
                    raise UserError(f"{pair.location}: the {noun} {reason}.")
                texts.append(self._join_symbols(symbols))
            problem, answer = texts
            first = rows.setdefault(problem, Pair(problem, answer, pair.location))
            if first.answer != answer:
                raise UserError(
                    f"{problem[:60]!r} has two answers: {first.answer[:60]!r} ({first.location}) "
                    f"and {answer[:60]!r} ({pair.location})."
                )
        return {problem: pair.answer for problem, pair in rows.items()}

    def _join_symbols(self, symbols: Iterable[str]) -> str:
        return (" " if self.symbol == "word" else "").join(symbols)


def build_table(
    task: TableSettings, name: str, pairs: list[Pair], test_pairs: list[Pair], parent: Table | None
) -> Table:
    """Split the pairs and list their symbols. A model that is fine-tuned keeps `parent`'s."""
    answers = task.collect_answers(pairs + test_pairs)
    train = sorted(task.collect_answers(pairs), key=_hash_text)  # independent of row order
    used = {symbol for key in train for symbol in task.split(key) + task.split(answers[key])}
    symbols = parent.symbols if parent else sorted(used)
    if len(symbols) > MAX_SYMBOLS:
        raise UserError(
            f"The table has {len(symbols):,} different {task.symbol}s. "
            f"The limit is {MAX_SYMBOLS:,}."
        )
    known = set(symbols)
    for pair in (pairs if parent else []) + test_pairs:
        if unknown := [
            part for part in task.split(pair.problem) + task.split(pair.answer) if part not in known
        ]:
            source = "the model that is fine-tuned. Use --body-from" if parent else "--pairs"
            raise UserError(
                f"{pair.location}: the {task.symbol} {unknown[0][:60]!r} was never seen in "
                f"{source}."
            )

    parent_train = parent.train if parent else {}
    if test_pairs:
        test = sorted(task.collect_answers(test_pairs), key=_hash_text)
    else:
        count = max(1, round(len(train) * task.test_percent / 100))
        test = sorted(train, key=lambda problem: problem in parent_train)[:count]
    held_out = set(test)
    if parent and parent.layout:
        log.warning("The parent has no table, so it may have been trained on the test problems.")
    if test_pairs and (overlap := len(held_out.intersection(train))):
        log.warning(f"{overlap:,} problems are in both files, and are left out of training.")
    if seen := len(held_out.intersection(parent_train)):
        log.warning(f"The model that is fine-tuned was trained on {seen:,} of the test problems.")
    if not (train := [problem for problem in train if problem not in held_out]):
        raise UserError("No pair is left to train on, once the test problems are held out.")
    log.info(
        f"{len(train):,} pairs to train on and {len(test):,} to test on, with {len(symbols):,} "
        f"different {task.symbol}s. One is {train[0][:60]!r} -> {answers[train[0]][:60]!r}."
    )
    train_rows, test_rows = ({key: answers[key] for key in keys} for keys in (train, test))
    return Table(name, symbols, train_rows, test_rows)


def load_table(directory: Path, data: Mapping[str, Any]) -> Table:
    """Read a run's table. `data` is from its config.json."""
    with report_read_errors(directory / PAIRS) as path:
        table = parse_dataclass(Table, json.loads(path.read_bytes()))
        if table.fingerprint != data["fingerprint"]:
            raise ValueError("it is not the table that the model was trained on")
    return table


def _hash_text(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:16]
