"""`--recipe shared`: the same body for every task and for stories, given the same seed."""

from dataclasses import replace

from lm.model.config import Scales
from lm.training.config import OptimizerConfig, RunConfig, make_recipe

# Small Q and K give nearly uniform attention, which suits counting; large ones give sharp
# attention, which suits retrieval. Each task learns to use the heads that it needs.
HEAD_GAINS = (0.1, 0.7, 1.2, 1.5)
SCALES = Scales(attention_out=4, mlp_in=1.5, mlp_out=1.5)


def make_shared_recipe(
    *,
    batch_size: int,
    steps: int,
    optimizer: OptimizerConfig,
    embedding: float = SCALES.embedding,
    unembedding: float = SCALES.unembedding,
) -> RunConfig:
    """Return a recipe with the shared body. A task chooses only its embedding scales and budget."""
    return make_recipe(
        width=256,
        heads=len(HEAD_GAINS),
        head_gains=HEAD_GAINS,
        scales=replace(SCALES, embedding=embedding, unembedding=unembedding),
        batch_size=batch_size,
        steps=steps,
        optimizer=optimizer,
    )
