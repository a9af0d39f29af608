"""Evaluation of a language model on text: cross-entropy, and bits per byte."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from lm.errors import UserError, require_range
from lm.model.hooks import has_active_patch
from lm.model.kernels import pad_rows
from lm.model.network import Network
from lm.model.parallel import map_batches
from lm.text.tokenizer import Tokenizer

MAX_WINDOWS = 10_000  # in one call of `score_full_context`
MAX_BATCH_TOKENS = 1024  # on a CPU; a longer window is a batch of its own
MAX_GPU_BATCH_TOKENS = 8192
DOCUMENTS_PER_CHUNK = 256  # how many `sum_loss` tokenizes and sorts by length at a time

LogitsFunction = Callable[[Tensor, Tensor], Tensor]  # (tokens, output positions) -> logits


class Window(NamedTuple):
    """One row of a batch. The model reads `tokens[:-1]`, and `tokens[start:]` are scored."""

    tokens: Tensor  # on the CPU
    start: int


def score_full_context(network: Network, tokens: list[int], start: int) -> Tensor:
    """Return the loss of each token from index `start` on, given all that fits before it.

    Each token beyond the first context takes a window of its own, so this is for short texts.
    """
    context, sequence = network.config.context, _to_sequence(network, tokens)
    late = range(max(start, context + 1), len(tokens))
    require_range("The number of scored tokens beyond the context", len(late), 0, MAX_WINDOWS)
    windows = [Window(sequence[: context + 1], start)] if start <= context else []
    windows += [Window(sequence[end - context : end + 1], context) for end in late]
    return compute_window_losses(network, windows, context, network.device)


def score_tokens(network: Network, tokens: list[int]) -> Tensor:
    """Return the loss of each token after the first, using windows that overlap by half."""
    context = network.config.context
    windows = split_windows(_to_sequence(network, tokens), context)
    return compute_window_losses(network, windows, context, network.device)


def score_sliding_windows(model: LogitsFunction, sequence: Tensor, context: int) -> Tensor:
    """Score a sequence with any model that maps tokens and output positions to logits."""
    windows = split_windows(sequence.cpu(), context)
    return compute_window_losses(model, windows, context, sequence.device)


def split_windows(sequence: Tensor, context: int) -> list[Window]:
    """Return windows that overlap by half, and score each token after the first once."""
    stride = context // 2
    overlap = context - stride
    return [
        Window(sequence[offset : offset + context + 1], overlap + 1 if offset else 1)
        for offset in range(0, max(1, len(sequence) - 1 - overlap), stride)
    ]


@torch.no_grad()
def compute_window_losses(
    model: LogitsFunction, windows: Sequence[Window], context: int, device: torch.device
) -> Tensor:
    """Return the windows' losses on the CPU, concatenated, using batches of bounded size."""

    def score_batch(indices: list[int]) -> Tensor:
        """Return losses [batch, outputs] with one transfer to `device` and one from it."""
        first = windows[indices[0]].start - 1
        # Padding is on the right, where no scored token attends to it.
        columns = pad_sequence([windows[index].tokens for index in indices]).to(device)
        inputs, targets = pad_rows(columns[:-1])[:context].T, columns[first + 1 :].T
        positions = pad_rows(torch.arange(first, len(columns) - 1, device=device))
        logits = model(inputs.contiguous(), positions.expand(len(indices), -1))
        logits = logits[:, : targets.shape[1]].float().flatten(0, 1)
        return F.cross_entropy(logits, targets.flatten(), reduction="none").view_as(targets).cpu()

    # The output is allocated once. Small tensors that outlive each batch would fragment the heap,
    # and memory would grow with the number of windows.
    counts = [len(window.tokens) - window.start for window in windows]
    losses = torch.empty(sum(counts), dtype=torch.float32)
    outputs = losses.split(counts)
    max_tokens = MAX_BATCH_TOKENS if device.type == "cpu" else MAX_GPU_BATCH_TOKENS
    batches = list(_group_windows(windows, max_tokens))
    for indices, rows in zip(batches, map_batches(score_batch, batches, device), strict=True):
        for index, row in zip(indices, rows, strict=True):
            outputs[index][:] = row[: counts[index]]
    return losses


def _group_windows(windows: Sequence[Window], max_tokens: int) -> Iterator[list[int]]:
    """Yield each batch's indices: windows with the same `start` and similar lengths."""
    indices = [index for index, (tokens, start) in enumerate(windows) if start < len(tokens)]
    indices.sort(key=lambda index: (windows[index].start, -len(windows[index].tokens)))
    for _, group in itertools.groupby(indices, lambda index: windows[index].start):
        for longest in group:
            row_count = max(1, max_tokens // (len(windows[longest].tokens) - 1))
            yield [longest, *itertools.islice(group, row_count - 1)]  # noqa: B031


def _to_sequence(network: Network, tokens: list[int]) -> Tensor:
    check_patch_fits(network, len(tokens) - 1)
    return torch.tensor(tokens)


def check_patch_fits(network: Network, length: int) -> None:
    """Refuse a text that needs several windows, if a patch would be applied to each of them."""
    if length > network.config.context and has_active_patch(network):
        raise UserError(
            f"A patch applies by position, so the text must fit the context of "
            f"{network.config.context:,} tokens. It has {length:,}."
        )


def encode_document(tokenizer: Tokenizer, text: str) -> list[int]:
    """Return a document as it is scored. Bits per byte count its end too."""
    return [tokenizer.end, *tokenizer.encode(text), tokenizer.end]


def sum_loss(network: Network, tokenizer: Tokenizer, documents: Iterable[str]) -> dict[str, float]:
    """Sum the loss and the counts over documents, each scored alone."""
    sums = dict.fromkeys(["nats", "tokens", "bytes", "lost_bytes", "documents"], 0.0)
    context = network.config.context
    for texts in itertools.batched(documents, DOCUMENTS_PER_CHUNK):
        windows = []
        for text in texts:
            sequence = _to_sequence(network, encode_document(tokenizer, text))
            windows += split_windows(sequence, context)
            sums["bytes"] += len(text.encode())
            sums["lost_bytes"] += len(text.encode()) * tokenizer.lost_fraction([text])
        losses = compute_window_losses(network, windows, context, network.device)
        sums["nats"] += float(losses.double().sum())
        sums["tokens"] += len(losses)
        sums["documents"] += len(texts)
    return sums


def metrics(sums: dict[str, float]) -> dict[str, float]:
    """Turn the sums into means. A tokenizer that loses text gets no score in bits per byte."""
    per_byte = {"bits_per_byte": sums["nats"] / math.log(2) / sums["bytes"]}
    if sums["lost_bytes"]:  # the model predicted an easier text than the real one
        per_byte = {"lost_fraction": sums["lost_bytes"] / sums["bytes"]}
    return {
        "loss": sums["nats"] / sums["tokens"],
        **per_byte,
        "documents": round(sums["documents"]),
    }
