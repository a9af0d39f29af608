"""Default recipes: the model size, initialisation scales and optimiser for each kind of body.

A task overrides them by name, in `Task.recipes`.
"""

from collections.abc import Mapping

from lm.errors import UserError
from lm.model.config import Scales
from lm.training.config import OptimizerConfig, RunConfig, make_recipe
from lm.training.shared_body import make_shared_recipe
from synthetic.options import TaskOptions


def make_soap_config(
    *, embedding: float, unembedding: float, body: float = 0, weight_decay: float = 0
) -> OptimizerConfig:
    """Return settings for the SOAP optimiser, given the learning rate of each part."""
    return OptimizerConfig(
        "soap", embedding, body, unembedding, weight_decay=weight_decay, decay_fraction=0.5
    )


def make_attention_only_recipe(scales: Scales, optimizer: OptimizerConfig) -> RunConfig:
    """Return a recipe whose `width` is the target's. A universal body derives its own from it."""
    return make_recipe(
        width=8, heads=2, layers=3, batch_size=48, steps=2000, scales=scales, optimizer=optimizer
    )


# Tuned on addition. Sharp attention looks tokens up, and a strongly nonlinear MLP combines them.
RANDOM_RECIPE = make_recipe(
    width=256,
    heads=8,
    batch_size=32,
    steps=2600,
    scales=Scales(query_key=1.5, attention_out=2, mlp_in=1.5, mlp_out=4),
    optimizer=make_soap_config(embedding=0.1, unembedding=0.008),
)
TRAINED_RECIPE = make_recipe(
    width=64,
    heads=4,
    mlp_width=128,
    batch_size=32,
    steps=1200,
    scales=Scales(embedding=0.3, attention_out=0.5, mlp_out=0.5),
    optimizer=make_soap_config(embedding=0.02, body=0.005, unembedding=0.005),
)
# For tasks that assign position ids; tuned on long-addition. Steep ALiBi slopes and small Q and K
# confine attention to the nearest few ids, so that a long problem looks locally like a short one.
_ALIBI_RECIPE = make_recipe(
    width=256,
    heads=4,
    batch_size=16,
    steps=4500,
    matrices="monarch",
    learned_positions=False,
    alibi_slopes=(8, 3, 2, 1.5),
    scales=Scales(query_key=0.1, attention_out=4, mlp_in=1.5, mlp_out=1.5),
    optimizer=RANDOM_RECIPE.optimizer,
)
POSITION_ID_RECIPES = {
    "random": _ALIBI_RECIPE,
    "trained": _ALIBI_RECIPE.override(
        steps=2000,
        optimizer=make_soap_config(embedding=0.02, body=0.003, unembedding=0.003),
    ),
}
LSTM_RECIPE = TRAINED_RECIPE.override(width=128, batch_size=48, steps=2000)
PAPER_RECIPE = make_recipe(
    width=1024,
    heads=4,
    batch_size=1000,
    steps=10_000,
    optimizer=OptimizerConfig.from_paper(learning_rate=1e-3, weight_decay=1e-3),
)
PAPER_LSTM_LEARNING_RATE = 5e-3
NO_NORM_RECIPES = {
    "attention-only, no norm": make_attention_only_recipe(
        Scales(embedding=0.5, query_key=0.3),
        make_soap_config(embedding=0.01, body=0.003, unembedding=0.005),
    ),
    "universal-sparse, no norm": make_attention_only_recipe(
        Scales(embedding=0.5, query_key=0.7), make_soap_config(embedding=0.02, unembedding=0.005)
    ),
    "universal-random, no norm": make_attention_only_recipe(
        Scales(query_key=0.4, value=1.4), make_soap_config(embedding=0.05, unembedding=0.005)
    ),
}
DEFAULT_RECIPES = {
    "random": RANDOM_RECIPE,
    "trained": TRAINED_RECIPE,
    "lstm": LSTM_RECIPE,
    "shared": make_shared_recipe(batch_size=32, steps=2600, optimizer=RANDOM_RECIPE.optimizer),
    "paper": PAPER_RECIPE,
    # Tuned on Dyck. One bracket barely moves an average, so these need low learning rates and no
    # weight decay.
    "attention-only": make_attention_only_recipe(
        Scales(embedding=0.3, query_key=0.4),
        make_soap_config(embedding=0.005, body=0.002, unembedding=0.003),
    ),
    "universal-sparse": make_attention_only_recipe(
        Scales(embedding=0.1, query_key=0.4), make_soap_config(embedding=0.004, unembedding=0.003)
    ),
    "universal-random": make_attention_only_recipe(
        Scales(embedding=0.3, query_key=0.4, value=4),
        make_soap_config(embedding=0.01, unembedding=0.003),
    ),
    **{
        name: recipe.override(optimizer=recipe.optimizer.with_learning_rate(0.003))
        for name, recipe in NO_NORM_RECIPES.items()
    },
}


def choose_recipe(task_recipes: Mapping[str, RunConfig], options: TaskOptions) -> RunConfig:
    """Return the architecture's recipe if it has one, or else the "random" or "trained" recipe."""
    recipes = DEFAULT_RECIPES | dict(task_recipes)
    architecture = str(options.architecture)
    if options.recipe == "paper":
        paper = recipes["paper"]
        if architecture == "lstm":
            optimizer = paper.optimizer.with_learning_rate(PAPER_LSTM_LEARNING_RATE)
            return paper.override(layers=2, optimizer=optimizer)
        if architecture in recipes:
            raise UserError(f"The paper's settings for {architecture} bodies are not known to us.")
        return paper
    if options.recipe in ("tables", "plain"):
        raise UserError(f"--recipe {options.recipe} is for stories.")
    if options.recipe == "shared":
        return recipes["shared"]
    if options.match_recipe:
        return recipes[options.match_recipe]
    has_norm = options.wiring in (None, "residual-norm")
    name = architecture if has_norm else f"{architecture}, no norm"
    return recipes.get(name) or recipes[options.body or "random"]
