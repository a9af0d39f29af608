"""What the trainer needs from its data: the `Dataset` interface, and a `Batch`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from lm.model.network import Network

IGNORE_INDEX = -100


class SampledVocabulary(NamedTuple):
    """The subset of the vocabulary over which a sampled softmax is computed."""

    tokens: Tensor  # [sampled]
    log_weights: Tensor  # [sampled] the log of how many tokens each one stands for


class BatchShape(NamedTuple):
    """The sizes to which `Batch.pad` extends a run's batches."""

    time: int
    outputs: int
    vocab_size: int | None = None  # set if any batch of the run has a sampled softmax


@dataclass(frozen=True)
class Batch:
    tokens: Tensor  # [batch, time]
    # [batch, time or outputs] token ids (indices into `sampled`, if it is set), or IGNORE_INDEX
    targets: Tensor
    output_positions: Tensor | None = None  # [batch, outputs] where the targets are predicted
    documents: Tensor | None = None  # [batch, time] the id of each token's document
    sampled: SampledVocabulary | None = None
    distributions: Tensor | None = None  # [batch, outputs, vocab] soft targets, for a KL loss
    position_ids: Tensor | None = None  # [batch, time], if they are not 0, 1, 2, ...
    row_dropout: Tensor | None = None  # [batch, time, tables] a factor on each looked-up row

    @property
    def num_targets(self) -> Tensor:
        return (self.targets != IGNORE_INDEX).sum()

    def shard(self, index: int, num_shards: int) -> Self:
        """Return every `num_shards`-th sequence, starting from `index`."""
        return self._map_tensors(lambda rows: rows[index::num_shards])

    def pad(self, shape: BatchShape) -> Self:
        """Return a contiguous batch with the same loss and at least this shape.

        Padding comes last, where a causal body hides it from the real tokens, and has no targets.
        """
        outputs = shape.time if self.output_positions is None else shape.outputs
        sizes = dict.fromkeys(["tokens", "documents", "position_ids", "row_dropout"], shape.time)
        sizes["output_positions"] = outputs
        padded: dict[str, Any] = {
            name: _repeat_last_column(value, size)
            for name, size in sizes.items()
            if (value := getattr(self, name)) is not None
        }
        extra_outputs = max(0, outputs - self.targets.shape[1])
        padded["targets"] = F.pad(self.targets, (0, extra_outputs), value=IGNORE_INDEX)
        if self.distributions is not None:
            padded["distributions"] = F.pad(self.distributions, (0, 0, 0, extra_outputs))
        batch = replace(self, **padded)._map_tensors(Tensor.contiguous)
        return batch._expand_vocabulary(shape.vocab_size) if shape.vocab_size else batch

    def pin_memory(self) -> Self:
        """`DataLoader` calls this on its pinning thread."""
        return self._map_all_tensors(lambda x: x.contiguous().pin_memory())

    def to(self, device: torch.device) -> Self:
        def move(x: Tensor) -> Tensor:
            if x.is_cpu and device.type == "cuda":  # from pinned memory, the copy waits for nothing
                return x.contiguous().pin_memory().to(device, non_blocking=True)
            return x.to(device)

        return self._map_all_tensors(move)

    def _expand_vocabulary(self, vocab_size: int) -> Self:
        """Express the softmax as a bias on all tokens: -inf if not sampled, zero if it is full."""
        all_tokens = torch.arange(vocab_size)
        if self.sampled is None:
            return replace(self, sampled=SampledVocabulary(all_tokens, torch.zeros(vocab_size)))
        bias = torch.full((vocab_size,), -torch.inf)
        bias[self.sampled.tokens] = self.sampled.log_weights
        token_ids = self.sampled.tokens[self.targets.clamp(min=0)]
        targets = token_ids.where(self.targets != IGNORE_INDEX, IGNORE_INDEX)
        return replace(self, targets=targets, sampled=SampledVocabulary(all_tokens, bias))

    def _map_all_tensors(self, function: Callable[[Tensor], Tensor]) -> Self:
        sampled = self.sampled and SampledVocabulary(*map(function, self.sampled))
        return replace(self._map_tensors(function), sampled=sampled)

    def _map_tensors(self, function: Callable[[Tensor], Tensor]) -> Self:
        changed: dict[str, Any] = {
            name: function(value) for name, value in vars(self).items() if torch.is_tensor(value)
        }
        return replace(self, **changed)


def _repeat_last_column(x: Tensor, size: int) -> Tensor:
    """Extend dimension 1 of `x` to `size`, if it is shorter."""
    return x if x.shape[1] >= size else x[:, torch.arange(size).clamp(max=x.shape[1] - 1)]


class Dataset(Protocol):
    """Training batches and validation metrics. `StoryDataset` and `TaskDataset` implement it."""

    kind: str  # recorded in config.json: "stories" or "task"
    info: dict[str, Any]  # recorded in config.json; it includes `origin` and `fingerprint`
    fingerprints: dict[str, str]  # a hash of the problems of a custom task, under "task"
    files: Mapping[str, str]  # extra files for the run directory, by name
    supports_workers: bool  # false if `batch` uses the GPU, which a forked worker cannot

    @property
    def sequence_length(self) -> int:
        """This is about the length of a training sequence, for estimating memory."""

    @property
    def final_validation_ratio(self) -> float:
        """This is the size of the last validation, as a multiple of each previous one's."""

    def batch(self, step: int, steps: int) -> Batch:
        """Return a step's batch for all processes together.

        It depends only on the seed and the arguments, so resuming needs no data-loader state.
        """

    def get_shard(self, step: int, steps: int, index: int, num_shards: int) -> Batch:
        """Return `batch(step, steps).shard(index, num_shards)`, with less work if possible."""

    def get_static_shape(self) -> BatchShape:
        """Return the shape to pad batches to. A batch that exceeds it keeps its own size."""

    def sum_validation(self, network: Network, shard: slice, final: bool) -> dict[str, float]:
        """Sum losses and counts over a shard of the validation set; a subset unless `final`."""

    def metrics(self, sums: dict[str, float]) -> dict[str, float]:
        """Turn the sums over all shards into metrics, one of which is `loss`."""
