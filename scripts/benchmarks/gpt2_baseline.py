"""The baseline for time to quality: transformers' GPT-2, fully trained with AdamW."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor

from lm.stories.scoring import score_sliding_windows
from lm.text.corpus import Corpus

BEST_WIDTHS = {"bf16": 128, "fp32": 96}  # fp32 is slower, so a smaller model does better


@dataclass(frozen=True)
class BaselineSettings:
    """The defaults scored best in four minutes; docs/performance.md has the search."""

    width: int
    layers: int = 2
    heads: int = 2
    context: int = 256
    batch_size: int = 8
    learning_rate: float = 0.003
    init_std: float = 0.04
    tied_embeddings: bool = True
    beta2: float = 0.98
    weight_decay: float = 0.1
    warmup_fraction: float = 0.05
    decay_fraction: float = 0.6
    seed: int = 0

    def get_learning_rate(self, progress: float) -> float:
        """Warm up, hold, and decay linearly to zero, as `progress` goes from 0 to 1."""
        factor = min(progress / self.warmup_fraction, 1, (1 - progress) / self.decay_fraction)
        return factor * self.learning_rate


class Baseline:
    """The model and its training loop's state. Use it inside `isolate_training()`."""

    def __init__(self, corpus: Corpus, settings: BaselineSettings, bf16: bool) -> None:
        self.corpus, self.settings, self.bf16 = corpus, settings, bf16
        torch.manual_seed(settings.seed)
        self.model = _build_model(settings, corpus.tokenizer.size, bf16)
        groups: list[dict[str, Any]] = [
            {"params": [x for x in self.model.parameters() if x.ndim > 1]},
            {"params": [x for x in self.model.parameters() if x.ndim == 1], "weight_decay": 0},
        ]
        self.optimizer = torch.optim.AdamW(
            groups, betas=(0.9, settings.beta2), weight_decay=settings.weight_decay, fused=True
        )
        self.batches = _iter_batches(corpus, settings)

    def step(self, progress: float) -> None:
        """Take one step, at the learning rate for this fraction of the run."""
        for group in self.optimizer.param_groups:
            group["lr"] = self.settings.get_learning_rate(progress)
        tokens = next(self.batches)
        with torch.autocast("cpu", torch.bfloat16, enabled=self.bf16):
            loss = self.model(tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self.optimizer.step()
        self.optimizer.zero_grad()

    def bits_per_byte(self) -> float:
        """Score each validation document alone, in the windows in which our models are scored."""

        def get_logits(tokens: Tensor, positions: Tensor) -> Tensor:
            return self.model(tokens, logits_to_keep=positions[0], use_cache=False).logits

        tokenizer, documents, nats = self.corpus.tokenizer, self.corpus.validation, 0.0
        for tokens in tokenizer.encode_all(documents):
            sequence = torch.tensor([tokenizer.end, *tokens, tokenizer.end])
            nats += float(score_sliding_windows(get_logits, sequence, self.settings.context).sum())
        return nats / math.log(2) / sum(len(text.encode()) for text in documents)


def _build_model(settings: BaselineSettings, vocab_size: int, bf16: bool) -> Any:
    transformers.logging.set_verbosity_error()
    config = transformers.GPT2Config(
        vocab_size=vocab_size,
        n_positions=settings.context,
        n_embd=settings.width,
        n_layer=settings.layers,
        n_head=settings.heads,
        initializer_range=settings.init_std,
        tie_word_embeddings=settings.tied_embeddings,
        # On a CPU, these are the fastest of transformers' choices at each precision.
        activation_function="gelu",
        attn_implementation="eager" if bf16 else "sdpa",
        **dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0),
        **dict.fromkeys(["bos_token_id", "eos_token_id"], None),
    )
    return transformers.GPT2LMHeadModel(config)


def _iter_batches(corpus: Corpus, settings: BaselineSettings) -> Iterator[Tensor]:
    """Yield shuffled windows of the training tokens, each once in an epoch."""
    rng, context = np.random.default_rng(settings.seed), settings.context
    windows = corpus.train[: len(corpus.train) // context * context].reshape(-1, context)
    while True:
        for rows in torch.from_numpy(rng.permutation(len(windows))).split(settings.batch_size):
            yield torch.from_numpy(windows[rows.numpy()].astype(np.int64))
