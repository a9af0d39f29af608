"""The optimiser-or-body experiment varies only what it says that it varies."""

from dataclasses import asdict

import pytest
import torch

from lm.model.network import Network
from randombody.experiments import optimizer
from randombody.experiments.jobs import Scale

LEARNING_RATES = {f"{part}_learning_rate" for part in ("embedding", "unembedding", "body")}
INITIALISATION = {"recipe", "scales", "matrices", "activation"}
STORY_PARTS = {"learned_positions", "alibi_slopes", "induction_head"}


@pytest.fixture(scope="module")
def jobs():
    return dict(optimizer.make_jobs(Scale()))


def flatten_config(job):
    values = asdict(job.config)
    return values.pop("model") | values.pop("optimizer") | values


@pytest.mark.parametrize("task", optimizer.SETTINGS)
def test_config_differences_between_cells(jobs, task):
    control = flatten_config(jobs[task, "tuned", "soap", "1"])
    for body, name in optimizer.CELLS:
        cell = flatten_config(jobs[task, body, name, "3"])
        expected = {"name"} if name == "adamw" else set()
        if body == "paper":
            expected |= INITIALISATION | (STORY_PARTS if task == "stories" else set())
        assert {key for key in cell if cell[key] != control[key]} - LEARNING_RATES == expected
        assert cell["trained"] == ("tokens", "positions", "unembedding")


def test_paper_body_gpt2_init_with_narrow_mlp(jobs):
    block = Network(jobs["addition", "paper", "soap", "1"].config.model).body.blocks[0]
    layers = block.attention.query, block.attention.out, block.mlp.up, block.mlp.down
    deviations = torch.stack([layer.weight.float().std() for layer in layers])
    assert deviations.tolist() == pytest.approx([0.02, 0.01, 0.02, 0.01], rel=0.03)
