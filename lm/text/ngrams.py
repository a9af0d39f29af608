"""Unigram and bigram baselines, which are drawn as reference lines under a training curve."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

DISCOUNT = 0.75
CHUNK_TOKENS = 1 << 20

IntArray = NDArray[np.int64]


def compute_reference_losses(
    train: NDArray[np.integer], validation: NDArray[np.integer], vocab_size: int
) -> dict[str, float]:
    """Return the nats per token of an add-one unigram and an absolute-discounting bigram."""
    pairs, counts = _count_pairs(train, vocab_size)
    firsts, seconds = np.divmod(pairs, vocab_size)
    unigram = (np.bincount(seconds, counts, vocab_size) + 1) / (counts.sum() + vocab_size)
    context_counts = np.bincount(firsts, counts, vocab_size)
    distinct_followers = np.bincount(firsts, minlength=vocab_size)

    validation_pairs, validation_counts = _count_pairs(validation, vocab_size)
    first, second = np.divmod(validation_pairs, vocab_size)
    index = np.searchsorted(pairs, validation_pairs).clip(max=len(pairs) - 1)
    discounted = np.where(pairs[index] == validation_pairs, counts[index] - DISCOUNT, 0)
    backoff = DISCOUNT * distinct_followers[first] * unigram[second]
    bigram = (discounted + backoff) / context_counts[first].clip(min=1)
    bigram = np.where(context_counts[first] > 0, bigram, unigram[second])
    return {
        "unigram": float(np.average(-np.log(unigram[second]), weights=validation_counts)),
        "bigram": float(np.average(-np.log(bigram), weights=validation_counts)),
    }


def _count_pairs(
    tokens: NDArray[np.integer], vocab_size: int
) -> tuple[IntArray, NDArray[np.float64]]:
    """Return the sorted distinct bigrams, as first * vocab_size + second, and their counts."""
    pairs, counts = np.empty(0, np.int64), np.empty(0)
    for chunk in _iterate_chunks(tokens):
        new, new_counts = np.unique(chunk[:-1] * vocab_size + chunk[1:], return_counts=True)
        # Merged in place, since sorting the whole array again would take several copies of it.
        indices = np.searchsorted(pairs, new)
        known = np.searchsorted(pairs, new, side="right") > indices
        counts[indices[known]] += new_counts[known]
        pairs = np.insert(pairs, indices[~known], new[~known])
        counts = np.insert(counts, indices[~known], new_counts[~known])
    return pairs, counts


def _iterate_chunks(tokens: NDArray[np.integer]) -> Iterator[IntArray]:
    for start in range(0, len(tokens) - 1, CHUNK_TOKENS):
        part: NDArray[Any] = tokens[start : start + CHUNK_TOKENS + 1]
        if isinstance(tokens, np.memmap):  # pages that a map has touched stay in the process
            offset = start * tokens.itemsize
            part = np.fromfile(str(tokens.filename), tokens.dtype, len(part), offset=offset)
        yield part.astype(np.int64)
