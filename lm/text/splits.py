"""Clean and deduplicate documents, and divide them into training and validation text."""

import heapq
import json
import re
import unicodedata
import zlib
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from lm.errors import UserError
from lm.text.cleaning import fix_mojibake, make_dedup_key, normalize_whitespace
from lm.text.progress import show_progress
from lm.text.readers import Reader
from lm.text.sources import Data, LocalData

MAX_VALIDATION_DOCUMENTS = 1000
HELD_OUT_BELOW = 2**64 // 20  # one hash in 20; fine-tuning relies on this never changing
MAX_DOCUMENT_CHARS = 20_000
PASSAGE = re.compile(r".{1,2000}(?:\s|$)|.{2000}", re.DOTALL)
PASSAGE_CHARS = range(1000, 3000)
PASSAGE_ENDS = [re.compile(pattern) for pattern in (r"\n", r"\s", ".")]  # the best first
SPACE_AND_PUNCTUATION = re.compile(r"""[\s.,;:!?'"‘’“”„«»*_#–—-]+""")
ASCII_SPACE_AND_PUNCTUATION = bytes(n for n in range(128) if SPACE_AND_PUNCTUATION.match(chr(n)))

Splitter = Callable[[str], Iterable[str]]  # splits a long document into passages
Holdout = tuple[Collection[int], list[str]]  # the indices not to train on, and the texts to score


def split_by_length(text: str) -> Iterator[str]:
    return (match[0] for match in PASSAGE.finditer(text))


def split_by_content(text: str) -> Iterator[str]:
    """Split where a hash of the nearby text is lowest, so an edit moves only nearby boundaries."""
    start = 0
    while len(text) - start > PASSAGE_CHARS.stop:
        window = start + PASSAGE_CHARS.start, start + PASSAGE_CHARS.stop
        pattern = next(pattern for pattern in PASSAGE_ENDS if pattern.search(text, *window))
        ends = (match.end() for match in pattern.finditer(text, *window))
        end = min(ends, key=lambda end: zlib.crc32(text[end - 40 : end].encode()))
        yield text[start:end]
        start = end
    yield text[start:]


def hash_for_holdout(text: str) -> int:
    """Return a hash that ignores case, spacing and punctuation, so near-duplicates share it."""
    # `bytes.translate` deletes nearly all matches, several times faster than the pattern does.
    utf8 = unicodedata.normalize("NFKC", text).encode().translate(None, ASCII_SPACE_AND_PUNCTUATION)
    words = SPACE_AND_PUNCTUATION.sub("", utf8.decode())
    return int.from_bytes(make_dedup_key(words or text))


def hold_out_by_hash(read: Callable[[], Iterator[str]]) -> Holdout:
    """Hold out each document whose hash is low, or else the one whose hash is lowest.

    Those that are too many to score are not trained on either, since a fine-tune on part of the
    data would score them.
    """
    hashes = list(map(hash_for_holdout, read()))
    limit = max(HELD_OUT_BELOW, min(hashes) + 1)
    held_out = {i for i, value in enumerate(hashes) if value < limit}
    ranked = ((hashes[i], text) for i, text in enumerate(read()) if i in held_out)
    return held_out, [text for _, text in heapq.nsmallest(MAX_VALIDATION_DOCUMENTS, ranked)]


@dataclass(frozen=True)
class SplitRule:
    """How documents are repaired, and how data without a validation split is given one."""

    name: str = "hash"  # recorded in the run, and part of the cache's key
    repair: Callable[[str], str] = fix_mojibake
    cut: Splitter = split_by_content
    hold_out: Callable[[Callable[[], Iterator[str]]], Holdout] = hold_out_by_hash


BY_HASH = SplitRule()


@dataclass
class Splits:
    """The cleaned documents. Training text stays on disk, since it may not fit in memory."""

    spool: Path  # a temporary file, with one JSON string a line
    held_out: Collection[int]  # the lines of that file that are not trained on
    validation: list[str]
    counts: Counter[str]

    def train(self) -> Iterator[str]:
        return (text for i, text in enumerate(_read_spool(self.spool)) if i not in self.held_out)


def make_splits(data: Data, max_documents: int | None, spool: Path, rule: SplitRule) -> Splits:
    """Read all the data once. If it has no validation split, hold some documents out."""
    counts = Counter[str](dict.fromkeys(["empty", "repeated", "in_validation", "repaired"], 0))
    validation: list[str] = []
    in_validation: set[bytes] = set()
    documents = data.validation(max_documents) or ()
    for text in _clean_texts(documents, data.reader, counts, rule.repair, split_by_length):
        if (key := make_dedup_key(text)) in in_validation:
            counts["repeated"] += 1
        elif len(validation) < MAX_VALIDATION_DOCUMENTS:
            validation.append(text)
        else:
            counts["validation_unused"] += 1
        in_validation.add(key)

    seen: set[bytes] = set()
    cut = split_by_length if validation else rule.cut
    with spool.open("w", encoding="utf-8") as file:
        documents = data.train(max_documents)
        if isinstance(data, LocalData):  # a download has its own progress bar
            documents = show_progress(documents, "Cleaning")
        for text in _clean_texts(documents, data.reader, counts, rule.repair, cut):
            if (key := make_dedup_key(text)) in in_validation:
                counts["in_validation"] += 1
            elif key in seen:
                counts["repeated"] += 1
            else:
                seen.add(key)
                file.write(json.dumps(text) + "\n")

    if not seen and counts["undecodable"]:
        raise UserError(f"No document of {data.name} decodes as --encoding {data.reader.encoding}.")
    if not seen and not counts["in_validation"]:
        raise UserError(f"{data.name} is empty: it contains no text to train on.")
    held_out: Collection[int] = ()
    if not validation:
        held_out, validation = rule.hold_out(
            lambda: show_progress(_read_spool(spool), "Splitting", len(seen))
        )
        if unused := len(held_out) - len(validation):
            counts["validation_unused"] = unused
    counts["train"], counts["validation"] = len(seen) - len(held_out), len(validation)
    if not counts["train"]:
        raise UserError(
            f"{data.name} has too little text: no document is left to train on, besides those for "
            "validation. Add more, or set --separator to the text between them."
        )
    return Splits(spool, held_out, validation, counts)


def _clean_texts(
    documents: Iterable[str],
    reader: Reader,
    counts: Counter[str],
    repair: Callable[[str], str],
    cut: Splitter,
) -> Iterator[str]:
    for document in documents:
        if reader.is_undecodable(document):
            counts["undecodable"] += 1
            continue
        original = normalize_whitespace(document)
        text = repair(original)
        counts["repaired"] += text != original
        if not text:
            counts["empty"] += 1
        elif len(text) <= MAX_DOCUMENT_CHARS:
            yield text
        else:  # split a long document into passages, so that some can be held out
            counts["cut_into_passages"] += 1
            yield from filter(None, map(str.strip, cut(text)))


def _read_spool(spool: Path) -> Iterator[str]:
    with spool.open(encoding="utf-8") as file:
        yield from map(json.loads, file)
