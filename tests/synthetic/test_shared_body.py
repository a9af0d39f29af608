"""`--recipe shared` gives the same frozen body for every task and for stories."""

from dataclasses import dataclass

import pytest

from lm.errors import UserError
from lm.model.network import Network
from lm.training.options import StoryOptions
from synthetic import recipes
from synthetic.options import TaskOptions
from synthetic.tasks import TASKS
from synthetic.training import load_task, merge_task_options, resolve_task_config
from tests.support import make_story_config
from tests.synthetic.uneven import Uneven


def make_config(**options):
    options = merge_task_options(TaskOptions(**options))
    return resolve_task_config(options, load_task(options))


@pytest.mark.slow
def test_same_body_across_tasks_and_stories():
    configs = [make_config(task=task, recipe="shared") for task in (*TASKS, Uneven)]
    configs += [make_story_config(StoryOptions(recipe="shared"))]
    digests = {Network(config.model).body_digest() for config in configs}
    assert len(digests) == 1
    assert Network(make_config(task=Uneven, seed=1).model).body_digest() not in digests


@pytest.mark.parametrize(
    ("heads", "gains"), [(4, [0.1, 0.7, 1.2, 1.5]), (2, [0.7, 1.5]), (1, [1.2])]
)
def test_shared_head_gain_range(heads, gains):
    for block in Network(make_config(task=Uneven, heads=heads).model).body.blocks:
        for matrix in (block.attention.query.weight, block.attention.key.weight):
            lengths = matrix.norm(dim=1).view(heads, -1).mean(1)
            assert lengths.tolist() == pytest.approx(gains, rel=0.01)


def test_default_to_shared_without_tuned_recipe():
    @dataclass(frozen=True)
    class Tuned(Uneven):
        recipes = {"random": recipes.RANDOM_RECIPE}  # noqa: RUF012

    assert make_config(task=Uneven).recipe == "shared"
    others = [{"task": "dyck"}, {"task": Tuned}, {"body": "trained"}, {"architecture": "lstm"}]
    assert {make_config(**{"task": Uneven} | other).recipe for other in others} == {"tuned"}


def test_shared_rejects_other_architectures():
    with pytest.raises(UserError, match="Leave out --architecture"):
        make_config(task="dyck", recipe="shared", architecture="lstm")
