"""The default shape of a timed story run, and how many documents a run takes from the Hub.

A small model learns most in a short time, and a larger one overtakes it given more. The choice
depends only on the flags and the device type, so a command builds the same model on any CPU.
"""

import math
from typing import NamedTuple

from lm.stories.recipes import make_story_recipe
from lm.training.hardware import get_distributed_state
from lm.training.merge import uses_transformer_recipes
from lm.training.options import StoryOptions

MIN_HUB_DOCUMENTS = 50_000
MIN_BATCH_SIZE, MIN_STEPS_PER_EPOCH = 16, 1000  # a small corpus gets smaller batches
TOKENS_PER_DOCUMENT = 200  # a little below TinyStories' mean


class Budget(NamedTuple):
    max_minutes: float
    random_width: int  # if only the embeddings train, width is all that adds parameters
    trained_width: int  # if lookup tables or the body train too
    batch_size: int
    hub_documents: int  # 0 is all of them


# A run without a time limit has the width of its recipe, in lm/stories/recipes.py.
BUDGETS = {
    "cpu": (
        Budget(1, 128, 128, 16, 50_000),
        Budget(3, 256, 128, 16, 50_000),
        Budget(6, 384, 192, 16, 50_000),
        Budget(15, 512, 192, 16, 50_000),
        Budget(45, 768, 256, 16, 200_000),
        Budget(180, 1024, 384, 16, 800_000),
        Budget(math.inf, 1024, 512, 64, 0),
    ),
    "cuda": (
        Budget(1, 1024, 384, 64, 400_000),
        Budget(math.inf, 1024, 512, 256, 0),
    ),
}


def choose_width(options: StoryOptions) -> int | None:
    """Return the default of `width`, or `None` if the recipe's or a parent's applies."""
    budget = _find_shape_budget(options)
    if not budget or options.heads or options.mlp_width or options.lora:  # meant for the recipe's
        return None
    trains_more = options.recipe == "tables" or options.trains_body
    return budget.trained_width if trains_more else budget.random_width


def choose_batch_size(options: StoryOptions, window_count: int) -> int | None:
    """Return the default of `batch_size` for a corpus, or `None` if the recipe's applies."""
    if not (budget := _find_shape_budget(options)):
        return None
    batch_size = budget.batch_size
    while batch_size > MIN_BATCH_SIZE and window_count < MIN_STEPS_PER_EPOCH * batch_size:
        batch_size //= 2
    return max(batch_size, get_distributed_state().num_processes * (options.accumulate or 1))


def _find_shape_budget(options: StoryOptions) -> Budget | None:
    is_fixed = options.init_from or options.body_from or options.match_recipe
    is_searched = options.recipe in ("tuned", "tables", "plain")
    # With --epochs, a GPU takes its last row, since the recipe's small batches would leave it idle.
    is_gpu_epochs = options.epochs and get_distributed_state().device.type == "cuda"
    minutes = math.inf if is_gpu_epochs else options.time_budget
    if is_fixed or not (is_searched and minutes and uses_transformer_recipes(options)):
        return None
    return _find_budget(minutes)


def count_hub_documents(options: StoryOptions) -> int:
    """Return the default of `max_documents` on the Hub: enough that few are seen twice."""
    if not options.steps:  # with --epochs, the last row, which reads all documents
        return _find_budget(options.time_budget or math.inf).hub_documents
    recipe = make_story_recipe(options)
    tokens = options.steps * (options.batch_size or recipe.batch_size) * recipe.model.context
    # Doubling gives similar runs the same number, and so the same cached tokens.
    doublings = math.ceil(math.log2(tokens / TOKENS_PER_DOCUMENT / MIN_HUB_DOCUMENTS))
    return int(MIN_HUB_DOCUMENTS * 2 ** max(0, doublings))


def _find_budget(minutes: float) -> Budget:
    return next(
        row for row in BUDGETS[get_distributed_state().device.type] if minutes <= row.max_minutes
    )
