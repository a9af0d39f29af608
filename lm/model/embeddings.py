"""The embeddings and the unembedding: lookup, positions, low rank, tying and dropout."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lm.model import seeded
from lm.model.body import Body
from lm.model.config import ModelConfig
from lm.model.context import ForwardContext
from lm.model.kernels import to_autocast_dtype


class Embeddings(nn.Module):
    """The weights outside the body. `Network` inherits them, so their names have no prefix.

    With `embedding_rank`, the rows of `tokens` and `positions` are coordinates in `basis`.
    With `tie_embeddings`, `unembedding` is `None`, and `tokens` gives the logits too.
    """

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config = config
        vocab_size, width, rank = config.vocab_size, config.width, config.embedding_rank

        def make_matrix(rows: int, columns: int) -> nn.Parameter:
            return nn.Parameter(torch.empty(rows, columns))

        self.tokens = make_matrix(vocab_size, rank or width)
        self.positions = (
            make_matrix(config.context, rank or width) if config.learned_positions else None
        )
        self.basis = make_matrix(rank, width) if rank else None
        self.unembedding = None if config.tie_embeddings else make_matrix(vocab_size, width)

    def embed(self, tokens: Tensor, position_ids: Tensor, ctx: ForwardContext) -> Tensor:
        """Map token ids [batch, time] to the body's input [batch, time, width]."""
        # A sparse gradient is faster if most rows are not used.
        sparse = ctx.sparse_gradients and tokens.numel() < len(self.tokens)
        x = F.embedding(tokens, self.tokens, sparse=sparse)
        if self.positions is not None:
            x = x + F.embedding(position_ids, self.positions)
        # Without the cast, autocast would convert the residual stream at every layer.
        return ctx.apply_dropout(to_autocast_dtype(self._expand_rank(x)))

    def unembed(self, x: Tensor) -> Tensor:
        """Map the body's output [..., width] to logits [..., vocab]."""
        return F.linear(*self.get_logit_factors(x))

    def get_logit_factors(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return features [..., size] and a matrix [vocab, size] whose product is the logits."""
        if self.unembedding is not None:
            return x, self.unembedding
        x = x if self.basis is None else F.linear(x, self.basis)
        return self.config.tied_scale * x, self.tokens

    @torch.no_grad()
    def compute_dense_matrices(self) -> dict[str, Tensor]:
        """Return equivalent untied matrices of full width, under the names of the weights."""
        matrices = {"tokens": self._expand_rank(self.tokens.detach())}
        if self.positions is not None:
            matrices["positions"] = self._expand_rank(self.positions.detach())
        if self.unembedding is None:
            return matrices | {"unembedding": self.config.tied_scale * matrices["tokens"]}
        return matrices | {"unembedding": self.unembedding.detach()}

    def initialize_embedding(self, name: str, shape: torch.Size) -> Tensor:
        """Draw one of this module's weights from the stream of the run's seed and `name`."""
        key, scales = f"{self.config.seed}/{name}", self.config.scales
        if name == "basis":  # this scale gives the body the same input variance at any rank
            rank, width = shape
            sample = seeded.normal if width % 2 else seeded.orthogonal
            return sample(key, rank, width, 1 / math.sqrt(rank))
        std = scales.unembedding if name == "unembedding" else scales.embedding
        return Body.normal(std)(key, shape)

    def _expand_rank(self, x: Tensor) -> Tensor:
        return x if self.basis is None else x @ self.basis
