"""The default shape, initialisation and optimiser of story models."""

from dataclasses import replace

from lm.model.config import InductionHeadConfig, Scales, make_alibi_slopes
from lm.model.table_specs import TABLES
from lm.training.config import OptimizerConfig, RunConfig, make_recipe
from lm.training.options import StoryOptions
from lm.training.shared_body import make_shared_recipe

DEFAULT_WIDTH, DEFAULT_HEADS = 256, 4  # lm/stories/budget.py sets the width of a timed run
MIN_STEPS = 30  # a story run's actual length comes from its options
INDUCTION_HEAD = InductionHeadConfig(
    match_score=16, previous_token_fraction=0.35, sink_score=7, gap=16, gain=1, key_scale=0.5
)


def make_story_recipe(options: StoryOptions) -> RunConfig:
    """Return the config that `--recipe` and `--body` name, before other options override it."""
    width, heads = options.width or DEFAULT_WIDTH, options.heads or DEFAULT_HEADS
    is_trained = (options.match_recipe or options.body) == "trained"
    if options.recipe == "paper":
        recipe = make_paper_recipe()
    elif options.recipe == "plain":
        recipe = make_plain_recipe(width, heads, is_trained)
    elif options.recipe == "shared":
        recipe = make_shared_story_recipe(width)
    else:
        recipe = (make_trained_recipe if is_trained else make_random_recipe)(width, heads)
    if options.recipe == "tables":
        recipe = add_tables(recipe, regularization=0.1 if is_trained else 0.03)
    return recipe.override(context=options.context)


def make_random_recipe(width: int, heads: int) -> RunConfig:
    """A random body gains from width and not from depth, and Monarch matrices make width cheap."""
    return make_recipe(
        vocab_size=4096,
        context=256,
        width=width,
        heads=heads,
        batch_size=16,
        steps=MIN_STEPS,
        scales=Scales(
            embedding=0.3, unembedding=0.005, query_key=0.5, attention_out=3.5, mlp_out=1.5
        ),
        # Each output of a wider matrix sums more updated entries, so each update must be smaller.
        optimizer=OptimizerConfig(
            "soap",
            embedding_learning_rate=0.03,
            body_learning_rate=0.75 / width,
            unembedding_learning_rate=2.0 / width,
            weight_decay=0.2,
            embedding_weight_decay=0.03,
        ),
        matrices="monarch",
        learned_positions=False,
        alibi_slopes=make_alibi_slopes(heads),
        induction_head=INDUCTION_HEAD,
    )


def make_trained_recipe(width: int, heads: int) -> RunConfig:
    """The twin's output projections start ten times smaller, so its induction head's gain is 10."""
    recipe = make_random_recipe(width, heads)
    return recipe.override(
        scales=replace(recipe.model.scales, query_key=0.7, attention_out=0.3, mlp_out=0.3),
        unembedding_learning_rate=1.5 / width,
        embedding_weight_decay=0.05,
        matrices="orthogonal",
        induction_head=replace(INDUCTION_HEAD, gain=10, key_scale=0.7),
    )


def make_plain_recipe(width: int, heads: int, is_trained: bool) -> RunConfig:
    """Return a standard transformer: dense matrices, learned positions and no induction head."""
    recipe = (make_trained_recipe if is_trained else make_random_recipe)(width, heads)
    model = replace(
        recipe.model,
        matrices="orthogonal",
        learned_positions=True,
        alibi_slopes=(),
        induction_head=None,
    )
    if is_trained:
        scales = replace(model.scales, attention_out=1.0, mlp_out=0.6)
    else:
        scales = replace(model.scales, query_key=0.9, attention_out=1.6, mlp_out=0.8)
    return replace(recipe, model=model).override(scales=scales, embedding_learning_rate=0.08)


def make_shared_story_recipe(width: int) -> RunConfig:
    optimizer = make_random_recipe(width, DEFAULT_HEADS).optimizer
    recipe = make_shared_recipe(
        embedding=0.3, unembedding=0.005, batch_size=16, steps=MIN_STEPS, optimizer=optimizer
    )
    return recipe.override(vocab_size=4096, context=256)


def make_paper_recipe() -> RunConfig:
    return make_recipe(
        vocab_size=10_000,
        context=512,
        width=512,
        heads=8,
        batch_size=20,
        steps=MIN_STEPS,
        optimizer=OptimizerConfig.from_paper(learning_rate=6e-4, weight_decay=0.1),
    )


def add_tables(recipe: RunConfig, regularization: float) -> RunConfig:
    """Add the lookup tables. A trained body overfits sooner, so it needs more `regularization`."""
    return recipe.override(
        tables=tuple(TABLES),
        bigram_rows=16_384,
        token_rows=1280,
        bigram_dropout=0.2,
        table_dropout=regularization,
        table_learning_rate=0.04,
        table_weight_decay=regularization,
    )
