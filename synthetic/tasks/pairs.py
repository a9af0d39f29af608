"""A task made from a table of problems and their answers, with no code from its user.

A prompt is the problem's symbols and a separator, and an answer is its symbols and an end token.
The run directory stores the table, so the model needs neither `--task` nor the original file.
"""

import itertools
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import ClassVar, override
from weakref import WeakValueDictionary

import numpy as np

from lm.errors import UserError, prefix_errors
from lm.text import files
from lm.text.decoding import TextFile, omit_encoding_hint
from lm.text.readers import TABLE_FORMATS
from synthetic.pairs_reading import MAX_ROWS, Pair, PairReader
from synthetic.pairs_table import Layout, Table, TableSettings
from synthetic.task import PAD, TEST_SET_SIZE, Mask, Problems, Random, Task, Tokens, concat_padded

TASK_NAME = "pairs"  # in config.json
SEPARATOR, END = 0, 1  # token ids
SPECIAL_TOKENS = ("<sep>", "<end>")
NO_TABLE = (
    "This model was published without its table, so it answers problems but cannot mark them "
    "right or wrong, evaluate on its test set or resume."
)

_classes = WeakValueDictionary[tuple[str, str, str | None], type["Pairs"]]()


@dataclass(frozen=True)
class Pairs(TableSettings, Task):
    """`with_table` returns an instance of a subclass, as each table is a task of its own."""

    table: ClassVar[Table]

    def with_table(self, table: Table) -> "Pairs":
        description = f"{len(table.train):,} pairs to train on, and {len(table.test):,} held out."
        description = NO_TABLE if table.layout else description
        cls = type(table.name, (Pairs,), {"table": table, "__doc__": description})
        cls = _classes.setdefault((table.name, table.fingerprint, table.separator), cls)
        return cls(self.symbol, self.test_percent)

    @cached_property
    @override
    def vocabulary(self) -> list[str]:
        return [*SPECIAL_TOKENS, *self.table.symbols]

    @property
    @override
    def context(self) -> int:
        return self.layout.max_prompt_length + self.max_answer_length

    @property
    def max_answer_length(self) -> int:
        return self.layout.max_answer_length

    @cached_property
    def layout(self) -> Layout:
        if self.table.layout:
            return self.table.layout
        problems, separator = "\n".join(self._answers) + "\n", self.table.separator or ""
        return Layout(
            1 + max(len(self.split(problem)) for problem in self._answers),
            1 + max(len(self.split(answer)) for answer in self._answers.values()),
            [text for text in ("=?", "= ?", "=", separator.strip()) if f"{text}\n" not in problems],
            [text for text in ("\t", separator, "=") if text not in problems],
        )

    def require_rows(self, hint: str) -> None:
        if self.table.layout:
            raise UserError(f"{NO_TABLE} {hint}")

    @override
    def sample(self, random: Random, count: int) -> Problems:
        return self.unseen(random, count)

    @override
    def unseen(self, random: Random, count: int) -> Problems:
        return self.test_set().take(random.integers(len(self.table.test), size=count))

    @override
    def training_set(self, random: Random, count: int, progress: float) -> Problems:
        rows = random.integers(len(self._train_rows), size=count)
        prompts, answers = self._make_problems(self._train_rows[row] for row in rows)
        scored = self.answer_mask(answers)  # nothing need be learned after the first end token
        return Problems(prompts, np.where(scored, answers, PAD)[:, scored.any(0)])

    @override
    def test_set(self) -> Problems:
        self.require_rows("Give problems and answers with --data.")
        return self._test_set

    @override
    def further_tests(self) -> dict[str, Problems]:
        return {"train": self._train_subset}

    @override
    def held_out(self, problems: Problems) -> Mask:
        texts = (self.show_problem(row[row != PAD].tolist()) for row in problems.prompts)
        return np.array([text not in self.table.train for text in texts])

    @override
    def answer_mask(self, answers: Tokens) -> Mask:
        """Score each answer up to and including its first end token."""
        is_end = answers == END
        return (is_end.cumsum(1) - is_end == 0) & (answers != PAD)

    @override
    def parse(self, text: str) -> list[int]:
        for ending in self.layout.optional_endings:
            text = text.rstrip().removesuffix(ending)
        return [*self._encode(text, "problem", self.layout.max_prompt_length - 1), SEPARATOR]

    def parse_answer(self, prompt: list[int], text: str) -> list[int]:
        answer = self._encode(text, "answer", self.max_answer_length - 1)
        return answer + [END] * (self.max_answer_length - len(answer))

    @override
    def solve(self, prompt: list[int]) -> list[int]:
        if (problem := self.show_problem(prompt)) not in self._answers:
            self.require_rows("Give the answer too.")
            raise UserError(f"The table lacks {problem[:60]!r}, so its true answer is not known.")
        return self.parse_answer(prompt, self._answers[problem])

    def has_answer(self, prompt: list[int]) -> bool:
        return self.show_problem(prompt) in self._answers

    @override
    def show_problem(self, prompt: list[int]) -> str:
        return self._join_symbols(self.vocabulary[token] for token in prompt[:-1])

    @override
    def show_answer(self, answer: list[int]) -> str:
        tokens = itertools.takewhile(lambda token: token not in (END, PAD), answer)
        return self._join_symbols(self.vocabulary[token] for token in tokens)

    def parse_lines(self, lines: Iterable[str], source: object) -> list[Pair]:
        """Read a problem from each line. Its answer may follow a separator that no problem has."""
        pairs, separators = [], "|".join(map(re.escape, self.layout.separators))
        for number, line in enumerate(lines, 1):
            if number > MAX_ROWS:
                raise UserError(f"{source} has over {MAX_ROWS:,} lines. Split it.")
            if line.strip():
                problem, *answer = re.split(separators, line.strip(), maxsplit=1)
                pairs.append(Pair(problem, "".join(answer).strip(), f"{source}, line {number}"))
        if not pairs:
            raise UserError(f"{source} contains no problems.")
        return pairs

    def read_file(self, path: Path, reader: PairReader) -> list[Pair]:
        """Read more problems for a trained model, from a table or from lines of text."""
        reader = reader.adapt_to_file(path)
        is_table = files.get_file_format(path) in TABLE_FORMATS
        with suppress(UserError):  # the run's flags fit its own file, but perhaps not another
            pairs = reader.read(path, for_training=False).pairs
            trained_on = self.table.train.keys()
            if is_table or (trained_on and self.collect_answers(pairs).keys() >= trained_on):
                return pairs
        with omit_encoding_hint():
            if is_table:
                plain_reader = replace(reader, separator=None, header=None)
                return plain_reader.read(path, for_training=False).pairs
            with files.report_read_errors(path):
                text = TextFile(files.File.on_disk(path), reader.encoding)
                return self.parse_lines(text.lines(), path)

    def encode_prompts(self, pairs: Iterable[Pair]) -> list[list[int]]:
        prompts = []
        for pair in pairs:
            with prefix_errors(f"{pair.location}:"):
                prompts.append(self.parse(pair.problem))
        return prompts

    def encode_problems(self, pairs: list[Pair]) -> Problems:
        """Tokenize the pairs. One without an answer takes the table's, and none may contradict."""
        rows = []
        for pair, prompt in zip(pairs, self.encode_prompts(pairs), strict=True):
            with prefix_errors(f"{pair.location}:"):
                answer = (
                    self.parse_answer(prompt, pair.answer) if pair.answer else self.solve(prompt)
                )
            rows.append(Pair(self.show_problem(prompt), self.show_answer(answer), pair.location))
        known = [row.problem for row in rows if row.problem in self._answers]
        self.collect_answers(
            [*(Pair(key, self._answers[key], "the table") for key in known), *rows]
        )
        return self._make_problems((row.problem, row.answer) for row in rows)

    @cached_property
    def _answers(self) -> dict[str, str]:
        return self.table.train | self.table.test

    @cached_property
    def _token_ids(self) -> dict[str, int]:
        return {symbol: n for n, symbol in enumerate(self.table.symbols, len(SPECIAL_TOKENS))}

    @cached_property
    def _train_rows(self) -> list[tuple[str, str]]:
        return list(self.table.train.items())

    @cached_property
    def _train_subset(self) -> Problems:
        return self._make_problems(self._train_rows[:TEST_SET_SIZE])  # they are in hash order

    @cached_property
    def _test_set(self) -> Problems:
        return self._make_problems(self.table.test.items())

    def _encode(self, text: str, noun: str, max_length: int) -> list[int]:
        symbols = self.split(text)
        if " " not in self._token_ids:  # so that "1 + 2" can be typed for "1+2"
            symbols = [symbol for symbol in symbols if symbol != " "]
        if unknown := [symbol for symbol in symbols if symbol not in self._token_ids]:
            raise UserError(
                f"The model has never seen the {self.symbol} {unknown[0][:60]!r}, which is in "
                f"the {noun} {text.strip()[:60]!r}."
            )
        if not 1 <= len(symbols) <= max_length:
            raise UserError(
                f"The {noun} {text.strip()[:60]!r} has {len(symbols):,} {self.symbol}s. It must "
                f"have from 1 to {max_length}, like those in the table."
            )
        return [self._token_ids[symbol] for symbol in symbols]

    def _make_problems(self, rows: Iterable[tuple[str, str]]) -> Problems:
        prompts, answers = [], []
        for problem, answer in rows:
            prompts.append(prompt := self.parse(problem))
            answers.append(self.parse_answer(prompt, answer))
        return Problems(concat_padded([np.array([row]) for row in prompts]), np.array(answers))
