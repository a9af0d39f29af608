"""Tokenize a dataset once, into a cache that training reads straight from disk."""

import hashlib
import itertools
import json
import logging
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from lm.files import report_write_errors
from lm.text import cache
from lm.text.hub import HubData, HubError
from lm.text.ngrams import CHUNK_TOKENS, compute_reference_losses
from lm.text.progress import show_progress
from lm.text.sources import Data
from lm.text.splits import BY_HASH, SplitRule, make_splits
from lm.text.tokenizer import Tokenizer

CACHE_VERSION = 6  # raise it when the same files would be prepared differently
MAX_TOKENIZER_DOCUMENTS = 100_000
MAX_ROUND_TRIP_DOCUMENTS = 5000  # training documents checked for text that a tokenizer loses
DOCUMENTS_PER_CHUNK = 1000  # in one call of the tokenizer

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Corpus:
    """A tokenized dataset: training tokens mapped from disk, and validation text."""

    tokenizer: Tokenizer
    train: NDArray[np.integer]  # every document, with an end-of-text token on both sides
    validation: list[str]
    metadata: dict[str, Any]  # saved under "data" in a run's config.json; see `_build_corpus`

    @classmethod
    def open(cls, directory: Path) -> Self:
        tokenizer = Tokenizer((directory / "tokenizer.json").read_text("utf-8"))
        return cls(
            tokenizer,
            np.memmap(directory / "train.bin", _get_dtype(tokenizer), "r"),
            json.loads((directory / "validation.json").read_bytes()),
            json.loads((directory / "facts.json").read_bytes()),
        )

    def count_trained_on(self, texts: list[str]) -> int:
        """Return how many of `texts` are among the training documents."""
        dtype, stream = _get_dtype(self.tokenizer), np.asarray(self.train)
        unseen = {np.array(ids, dtype).tobytes() for ids in self.tokenizer.encode_all(texts)}
        total = len(unseen)
        ends = (
            start + offset
            for start in range(0, len(stream), CHUNK_TOKENS)
            for offset in np.flatnonzero(stream[start : start + CHUNK_TOKENS] == self.tokenizer.end)
        )
        unseen.difference_update(stream[i + 1 : j].tobytes() for i, j in itertools.pairwise(ends))
        return total - len(unseen)

    def format_summary(self) -> str:
        counts = self.metadata["counts"]
        line = (
            "{train:,} documents to train on ({tokens:,} tokens) and {validation:,} to validate. "
            "Dropped {empty:,} empty, {repeated:,} repeated and {in_validation:,} that are also in "
            "validation; repaired {repaired:,}."
        ).format(tokens=len(self.train), **counts)
        if unused := counts.get("validation_unused"):
            line += f" Left {unused:,} more validation documents unscored."
        if cut := counts.get("cut_into_passages"):
            line += f" Cut {cut:,} long documents into passages."
        if separators := self.metadata.get("told_apart_by"):
            line += f" Documents were told apart by {' and '.join(separators)}"
            line += "." if separators == ["rows"] else "; --separator overrules that."
        if undecodable := counts.get("undecodable"):
            line += (
                f" Dropped {undecodable:,} that do not decode as {self.metadata['encodings'][0]}."
            )
        return line


def prepare_corpus(
    data: Data,
    tokenizer: Tokenizer | int,
    max_documents: int | None = None,
    rule: SplitRule = BY_HASH,
) -> Corpus:
    """Return the tokenized corpus, from the cache if it is there.

    `tokenizer` is either a tokenizer to use or the vocabulary size of a new one to fit.
    """
    root = cache.get_cache_root()
    cache.remove_stale_scratch_dirs(root)
    hub_id = data.name if isinstance(data, HubData) else None
    reader_options = data.reader.cache_key
    vocabulary = tokenizer.json if isinstance(tokenizer, Tokenizer) else tokenizer
    options_hash = _hash_texts(
        [repr((CACHE_VERSION, hub_id, reader_options, rule.name, max_documents, vocabulary))]
    )
    try:
        directory = root / f"{options_hash}-{data.version[:16]}"
    except HubError as error:
        if not (copies := list(filter(cache.is_intact, root.glob(f"{options_hash}-*")))):
            raise
        log.info(f"{error} Using the cached copy.")
        directory = max(copies, key=os.path.getmtime)

    if cache.is_intact(directory):
        log.info("Reading the tokens of %s from the cache in %s.", data.name, directory)
    else:
        if directory.exists():
            log.warning("The cached tokens in %s are corrupt, and will be rebuilt.", directory)
        log.info("Preparing %s...", data.name)
        hint = "Free disk space, or set RANDOMBODY_CACHE to another directory."
        with report_write_errors(root, hint), cache.create_scratch_dir(root) as scratch:
            cache.publish(_build_corpus(data, tokenizer, max_documents, rule, scratch), directory)
    corpus = Corpus.open(directory)
    if lost := corpus.metadata.get("lost_fraction"):
        log.warning(
            f"The tokenizer loses {100 * lost:.3g}% of the characters of {data.name} (case, "
            "spacing or unknown characters), so scores cannot be compared with other models'."
        )
    return corpus


def find_cached_corpus(
    fingerprint: str, tokenizer: Tokenizer, is_intact: Callable[[Path], bool] = cache.is_intact
) -> Corpus | None:
    """Return the cached corpus with this fingerprint and tokenizer, without reading its source."""
    for path in cache.get_cache_root().glob("*/facts.json"):
        with suppress(OSError, ValueError, LookupError, TypeError):
            if json.loads(path.read_bytes())["fingerprint"] == fingerprint:
                corpus = Corpus.open(path.parent)
                if corpus.tokenizer.json == tokenizer.json and is_intact(path.parent):
                    return corpus
    return None


def _build_corpus(
    data: Data,
    tokenizer: Tokenizer | int,
    max_documents: int | None,
    rule: SplitRule,
    scratch: Path,
) -> Path:
    """Write a corpus's files to a new directory inside `scratch`, and return that directory."""
    splits = make_splits(data, max_documents, scratch / "spool.jsonl", rule)
    train_count = splits.counts["train"]
    if isinstance(tokenizer, int):
        sample_size = min(train_count, MAX_TOKENIZER_DOCUMENTS)
        sample = itertools.islice(splits.train(), sample_size)
        tokenizer = Tokenizer.fit(
            show_progress(sample, "Fitting the tokenizer", sample_size), tokenizer
        )
        lost = 0.0  # a byte-level BPE loses nothing
    else:
        sample = itertools.islice(splits.train(), MAX_ROUND_TRIP_DOCUMENTS)
        lost = tokenizer.lost_fraction([*sample, *splits.validation])

    directory = scratch / "corpus"
    directory.mkdir()
    with ThreadPoolExecutor(1) as executor, (directory / "train.bin").open("wb") as file:
        fingerprint = executor.submit(
            _hash_texts, itertools.chain(splits.train(), [""], splits.validation)
        )
        texts = show_progress(splits.train(), "Tokenizing", train_count)
        file.writelines(chunk.tobytes() for chunk in _encode(texts, tokenizer))
    train = np.memmap(directory / "train.bin", _get_dtype(tokenizer), "r")
    metadata = {
        "fingerprint": fingerprint.result(),
        "counts": splits.counts,
        "split_rule": rule.name,
        "cache_version": CACHE_VERSION,
        "told_apart_by": sorted(data.reader.separators_used),
        "encodings": sorted(data.reader.encodings_used),
        "lost_fraction": lost,
        "reference_losses": compute_ngram_losses(train, splits.validation, tokenizer),
    }
    (directory / "tokenizer.json").write_text(tokenizer.json, "utf-8")
    (directory / "validation.json").write_text(json.dumps(splits.validation), "utf-8")
    (directory / "facts.json").write_text(json.dumps(metadata), "utf-8")
    return directory


def compute_ngram_losses(
    train: NDArray[np.integer], validation: list[str], tokenizer: Tokenizer
) -> dict[str, float]:
    tokens = np.concatenate(list(_encode(validation, tokenizer)))
    return compute_reference_losses(train, tokens, tokenizer.size)


def _encode(texts: Iterable[str], tokenizer: Tokenizer) -> Iterator[NDArray[np.integer]]:
    """Yield the tokens in chunks, with an end-of-text token before and after each document."""
    dtype = _get_dtype(tokenizer)

    def encode_chunk(chunk: tuple[str, ...]) -> NDArray[np.integer]:
        documents = tokenizer.encode_all(list(chunk))
        for tokens in documents:
            tokens.append(tokenizer.end)
        return np.fromiter(itertools.chain.from_iterable(documents), dtype)

    yield np.array([tokenizer.end], dtype)
    # The tokenizer runs on every core and releases the GIL. With two chunks in flight, it encodes
    # one while Python converts the other's ids and reads the next.
    with ThreadPoolExecutor(2) as executor:
        pending = deque[Future[NDArray[np.integer]]]()
        for chunk in itertools.batched(texts, DOCUMENTS_PER_CHUNK):
            pending.append(executor.submit(encode_chunk, chunk))
            if len(pending) > 2:
                yield pending.popleft().result()
        yield from (future.result() for future in pending)


def _get_dtype(tokenizer: Tokenizer) -> str:
    return "<u2" if tokenizer.size <= 1 << 16 else "<u4"


def _hash_texts(texts: Iterable[str]) -> str:
    digest = hashlib.sha256()
    for text in texts:
        digest.update(text.encode() + b"\0")
    return digest.hexdigest()[:16]
