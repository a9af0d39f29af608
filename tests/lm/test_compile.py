"""The training loss compiles as one graph."""

import pytest
import torch

from lm.model.network import Network
from lm.training.loss import SummedLoss
from lm.training.options import StoryOptions
from synthetic.options import TaskOptions
from tests.support import TINY, TINY_STORIES, resolve_run

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("small_test_sets")]


@pytest.mark.parametrize("body", ["random", "trained"])
@pytest.mark.parametrize("task", [None, "addition", "modular", "needle", "dyck", "composition"])
def test_loss_has_no_graph_break(task, body):
    shape = {"body": body, "layers": 1 if task else 2}
    if task is None and body == "trained":
        shape |= {"dropout": 0.1, "embedding_rank": 4, "tie_embeddings": True}
    options = (
        TaskOptions(**TINY | shape, task=task) if task else StoryOptions(**TINY_STORIES | shape)
    )
    config, dataset = resolve_run(options)
    loss, batch = SummedLoss(Network(config.model)), dataset.batch(0, 10)
    torch.compiler.reset()
    with torch.autocast("cpu", torch.bfloat16, enabled=body == "trained"):
        torch.manual_seed(0)  # for dropout
        compiled = torch.compile(loss, fullgraph=True, backend="eager")(batch)
        torch.manual_seed(0)
        torch.testing.assert_close(compiled, loss(batch))
