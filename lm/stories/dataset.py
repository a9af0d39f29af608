"""Training batches and validation metrics for a text corpus."""

from collections.abc import Mapping
from functools import lru_cache

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lm.errors import UserError
from lm.model.network import Network
from lm.runs import TOKENIZER
from lm.stories import scoring
from lm.stories.names import SPARE_TOKENS, NameSwapper
from lm.text.corpus import Corpus
from lm.training.config import RunConfig
from lm.training.dataset import IGNORE_INDEX, Batch, BatchShape, SampledVocabulary

QUICK_EVAL_DOCUMENTS = 50
NEGATIVE_SAMPLES = 384
SAMPLED_SOFTMAX_FRACTION = 0.9  # of the run; its last steps use the full softmax
# Each use of randomness has its own stream, seeded by (seed, stream, epoch or step).
SHUFFLE_STREAM, SOFTMAX_STREAM, NAMES_STREAM, DROPOUT_STREAM = range(4)
ROW_JUMP = 0x9E3779B97F4A7C15F39CC0605CEDC835  # the distance that `PCG64.jumped` moves


class StoryDataset:
    """Each epoch cuts the tokens into windows at a new offset, and shuffles the windows."""

    kind = "stories"
    supports_workers = True

    def __init__(self, corpus: Corpus, config: RunConfig) -> None:
        self.corpus, self.config, self.context = corpus, config, config.model.context
        self.info = corpus.metadata
        self.eval_size = config.eval_size or QUICK_EVAL_DOCUMENTS
        self.fingerprints: dict[str, str] = {}
        self.files: Mapping[str, str] = {TOKENIZER: corpus.tokenizer.json}
        if len(corpus.train) <= self.context:
            raise UserError(
                f"{self.info['origin']} is too short: it has {len(corpus.train):,} tokens to train "
                f"on, and --context is {self.context:,}. Add text, or lower --context."
            )
        self.tokens = np.asarray(corpus.train)  # slicing a memory map itself is slow
        self.num_windows = count_windows(len(corpus.train), self.context)
        self.window_starts = lru_cache(maxsize=2)(self._get_window_starts)
        self.uses_sampled_softmax = not (config.recipe == "paper" or config.independent_rows)
        self.name_swapper = None
        if config.name_swap:
            self.name_swapper = NameSwapper(
                corpus.tokenizer, config.name_swap, config.predicts_original_names
            )
        dropout = [
            config.bigram_dropout
            if table.spec.selected_by == "token pair"
            else config.table_dropout
            for table in config.model.table_layout.values()
        ]
        # One for each lookup in a sequence: the first token's in every table, then the second's.
        # Without any dropout this is empty, so that nothing is drawn.
        keep = 1 - np.array(dropout if any(dropout) else [], np.float32)
        self.keep_probabilities = np.tile(keep, self.context)

    @property
    def sequence_length(self) -> int:
        return self.context

    @property
    def final_validation_ratio(self) -> float:
        return max(1, len(self.corpus.validation) / self.eval_size)

    def batch(self, step: int, steps: int) -> Batch:
        return self.get_shard(step, steps, 0, 1)

    def get_shard(self, step: int, steps: int, index: int, num_shards: int) -> Batch:
        config, tokenizer = self.config, self.corpus.tokenizer
        # Unless the rows are independent, they share a sampled softmax, so all must be built.
        rows = slice(index, None, num_shards) if config.independent_rows else slice(None)
        numbers = range(step * config.batch_size, (step + 1) * config.batch_size)[rows]
        length = self.context + 1
        indices = self._get_token_indices(numbers, length + SPARE_TOKENS)
        windows = self.tokens.take(indices, mode="clip").astype(np.int64)
        sequences = labels = windows[:, :length]
        if self.name_swapper:
            rng = self._make_rng(NAMES_STREAM, step)
            draws = rng.random((config.batch_size, windows.shape[1]))[rows]
            sequences, labels = self.name_swapper.swap_names(windows, draws, length)

        inputs = np.ascontiguousarray(sequences[:, :-1])
        targets, sampled = torch.from_numpy(labels[:, 1:].copy()), None
        if self.uses_sampled_softmax and step < SAMPLED_SOFTMAX_FRACTION * steps:
            rng, is_ignored = self._make_rng(SOFTMAX_STREAM, step), targets == IGNORE_INDEX
            targets = torch.from_numpy(sequences[:, 1:]).where(is_ignored, targets)
            targets, sampled = sample_vocabulary(targets, tokenizer.size, rng)
            targets.masked_fill_(is_ignored, IGNORE_INDEX)
        story_counts = ((windows == tokenizer.end) & (indices < len(self.tokens))).sum(1) + 1
        batch = Batch(
            torch.from_numpy(inputs),
            targets,
            documents=torch.from_numpy((inputs == tokenizer.end).cumsum(1)),
            sampled=sampled,
            row_dropout=self._draw_row_dropout(step, numbers, story_counts.tolist()),
        )
        return batch if config.independent_rows else batch.shard(index, num_shards)

    def get_static_shape(self) -> BatchShape:
        vocab_size = self.corpus.tokenizer.size if self.uses_sampled_softmax else None
        return BatchShape(self.context, self.context, vocab_size)

    def sum_validation(self, network: Network, shard: slice, final: bool) -> dict[str, float]:
        documents = self.corpus.validation
        if not final:
            documents = documents[:: max(1, len(documents) // self.eval_size)][: self.eval_size]
        return scoring.sum_loss(network, self.corpus.tokenizer, documents[shard])

    def metrics(self, sums: dict[str, float]) -> dict[str, float]:
        return scoring.metrics(sums)

    def _get_token_indices(self, numbers: range, length: int) -> NDArray[np.int64]:
        """Return the corpus indices [rows, length] of windows that are numbered across epochs."""
        locations = (divmod(number, self.num_windows) for number in numbers)
        starts = [self.window_starts(epoch)[window] for epoch, window in locations]
        return np.array(starts, np.int64)[:, None] + np.arange(length)

    def _draw_row_dropout(
        self, step: int, numbers: range, story_counts: list[int]
    ) -> Tensor | None:
        """Draw a factor for each looked-up row: zero, or 1 / P(keep)."""
        keep = self.keep_probabilities
        if not len(keep):
            return None
        draws = np.empty((len(numbers), len(keep)), np.float32)
        if self.config.independent_rows:
            # Jumping to a row's own part of a stream is far faster than seeding a new one. Seeded
            # runs depend on this stream and offset.
            rng = self._make_rng(NAMES_STREAM, step)
            first_state = rng.bit_generator.state
            for row, number, story_count in zip(draws, numbers, story_counts, strict=True):
                rng.bit_generator.state, offset = first_state, number * ROW_JUMP + story_count
                rng.bit_generator.advance(offset)  # type: ignore[attr-defined]
                rng.random(dtype=np.float32, out=row)
        else:
            self._make_rng(DROPOUT_STREAM, step).random(dtype=np.float32, out=draws)
        factors = np.multiply(draws < keep, 1 / keep, out=draws)
        return torch.from_numpy(factors).unflatten(1, (self.context, -1))

    def _get_window_starts(self, epoch: int) -> NDArray[np.int64]:
        rng = self._make_rng(SHUFFLE_STREAM, epoch)
        offset = rng.integers(len(self.corpus.train) - self.num_windows * self.context)
        return offset + self.context * rng.permutation(self.num_windows)

    def _make_rng(self, stream: int, index: int) -> np.random.Generator:
        return np.random.default_rng([self.config.model.seed, stream, index])


def count_windows(token_count: int, context: int) -> int:
    """Return the number of sequences in an epoch, leaving room for a random offset."""
    return max(1, token_count // context - 1)


def sample_vocabulary(
    targets: Tensor, vocab_size: int, rng: np.random.Generator
) -> tuple[Tensor, SampledVocabulary]:
    """Choose the tokens of a sampled softmax, and return the targets as indices into them.

    They are the batch's own targets, plus random negatives that are weighted to stand for all the
    other tokens. A batch holds about a quarter of the vocabulary and nearly all of the probability,
    so this saves most of the unembedding's work.
    """
    present, indices = targets.unique(return_inverse=True)
    absent = np.setdiff1d(np.arange(vocab_size), present.numpy(), assume_unique=True)
    negatives = torch.from_numpy(rng.permutation(absent)[:NEGATIVE_SAMPLES])
    weights = torch.ones(len(present) + len(negatives))
    weights[len(present) :] = len(absent) / max(1, len(negatives))
    return indices, SampledVocabulary(torch.cat([present, negatives]), weights.log())
