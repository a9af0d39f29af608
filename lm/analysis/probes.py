"""Probes of the residual stream: how concentrated its variance is, and the logit lens."""

import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from lm.model.network import Network
from lm.text.tokenizer import Tokenizer

TOP_K = 10
MAX_DOCUMENTS = 30


class Example(NamedTuple):
    tokens: Tensor  # [time]
    positions: Tensor  # [scored] the positions that have a target
    targets: Tensor  # [scored]


@torch.no_grad()
def probe_network(network: Network, examples: Iterable[Example]) -> dict[str, dict[str, float]]:
    """Return variance shares and logit lens accuracy after the embedding and each sublayer.

    The logit lens predicts from a hidden state by applying the final norm and the unembedding.
    """
    hidden: dict[str, list[Tensor]] = {}
    correct: dict[str, list[Tensor]] = {}
    for tokens, positions, targets in examples:
        _, recording = network.trace(tokens[None])
        for stage, (x,) in recording.stages.items():
            hidden.setdefault(stage, []).append(x)
            predictions = network.unembed(network.body.final_norm(x[positions])).argmax(1)
            correct.setdefault(stage, []).append(predictions == targets)
    return {
        stage: compute_variance_shares(torch.cat(hidden[stage]))
        | {"accuracy": float(torch.cat(correct[stage]).float().mean())}
        for stage in hidden
    }


def compute_variance_shares(hidden: Tensor) -> dict[str, float]:
    """Return the fraction of variance in the top principal components, and in the top neurons."""
    covariance = hidden.double().T.cov()
    variances = {"components": torch.linalg.eigvalsh(covariance), "neurons": covariance.diag()}
    return {
        name: float(values.sort().values[-TOP_K:].sum() / covariance.trace())
        for name, values in variances.items()
    }


def make_story_examples(
    tokenizer: Tokenizer, context: int, documents: Iterable[str]
) -> Iterator[Example]:
    """Yield a next-token example from the start of each of the first few documents."""
    for text in itertools.islice(documents, MAX_DOCUMENTS):
        tokens = torch.tensor([tokenizer.end, *tokenizer.encode(text)[:context]])
        yield Example(tokens[:-1], torch.arange(len(tokens) - 1), tokens[1:])
