"""Sampling of the next token, with the settings that vLLM defines, applied in its order."""

from collections.abc import Collection
from dataclasses import dataclass
from random import Random

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from lm.errors import UserError, require_range

MIN_TEMPERATURE = 1e-30  # a lower one would overflow, and is treated as 0
MAX_PRESENCE_PENALTY = 2


@dataclass(frozen=True)
class Sampler:
    temperature: float = 0.8  # 0 is greedy
    top_k: int = 0  # 0 sets no limit
    top_p: float = 0.95
    min_p: float = 0.0  # as a fraction of the highest probability, after temperature
    presence_penalty: float = 0.0  # subtracted from the logit of each generated token

    def __post_init__(self) -> None:
        require_range("temperature", self.temperature, 0)
        require_range("top-k", self.top_k, 0)
        if not 0 < self.top_p <= 1:
            raise UserError(f"top-p must be above 0 and at most 1, not {self.top_p}.")
        require_range("min-p", self.min_p, 0, 1)
        require_range(
            "presence-penalty", self.presence_penalty, -MAX_PRESENCE_PENALTY, MAX_PRESENCE_PENALTY
        )

    def weights(self, logits: Tensor, generated_ids: Collection[int] = ()) -> NDArray[np.float32]:
        """Return each token's unnormalised probability. `generated_ids` excludes the prompt.

        The order is presence penalty, temperature, min-p, top-k, top-p.
        """
        # On one short vector, NumPy takes a third of torch's time.
        scores = logits.cpu().numpy()
        if self.presence_penalty:
            scores = scores.copy()  # the array shares its memory with `logits`
            scores[list(generated_ids)] -= self.presence_penalty
        if self.temperature < MIN_TEMPERATURE:
            return (np.arange(len(scores)) == scores.argmax()).astype(np.float32)
        weights = np.exp((scores - scores.max()) * np.float32(1 / self.temperature))
        weights[weights < self.min_p] = 0  # the largest weight is 1
        descending = np.sort(weights)[::-1]  # faster than argsort
        cumulative = descending[: self.top_k or None].cumsum()
        count = cumulative.searchsorted(self.top_p * cumulative[-1]) + 1
        kept = weights >= descending[count - 1]
        if np.count_nonzero(kept) > count:  # several tokens tie at the cutoff
            kept[np.argsort(-scores, kind="stable")[count:]] = False
        return weights * kept

    def sample(self, logits: Tensor, rng: Random, generated_ids: Collection[int] = ()) -> int:
        cumulative = self.weights(logits, generated_ids).cumsum()
        # Rounding must not make the threshold equal the total, which lies past the last token.
        threshold = min(rng.random(), 1 - 1e-6) * cumulative[-1]
        return int(cumulative.searchsorted(threshold, side="right"))


# The settings that the Stories tab opens with, for every model. docs/models.md has their scores.
PAGE_SAMPLER = Sampler(temperature=0.7, presence_penalty=1.0)
