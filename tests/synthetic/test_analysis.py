import itertools
import json

import numpy as np
import pytest
import torch

import randombody
from lm.analysis.circles import find_circle
from lm.analysis.probes import compute_variance_shares
from randombody.experiments.construction import build_composition_network
from synthetic import scoring
from synthetic.tasks.composition import Composition
from tests.support import network, tokens


def test_last_stage_matches_network_output():
    model, text = network(), tokens(2, 9)
    stages = model.trace(text)[1].stages
    assert list(stages) == ["embedding", "attention 1", "MLP 1", "attention 2", "MLP 2"]
    torch.testing.assert_close(model.unembed(model.body.norm(stages["MLP 2"])), model(text))


def test_variance_shares_of_subspace_and_neurons():
    torch.manual_seed(0)
    signal, rotation = torch.randn(2000, 5), torch.linalg.qr(torch.randn(200, 5))[0]
    spread, sparse = (
        compute_variance_shares(signal @ basis.T) for basis in (rotation, torch.eye(200, 5))
    )
    assert [spread["components"], *sparse.values()] == pytest.approx([1, 1, 1])
    assert spread["neurons"] < 0.2


def test_detect_circle_versus_noise():
    rng, turns = np.random.default_rng(0), 2 * np.pi * 7 * np.arange(199) / 199
    plane = np.linalg.qr(rng.normal(size=(192, 2)))[0].T
    found = find_circle(np.stack([np.cos(turns), np.sin(turns)], 1) @ plane)
    assert (found["frequency"], found["radius_spread"]) == (7, pytest.approx(0, abs=1e-9))
    noise = find_circle(rng.normal(size=(199, 192)))
    assert noise["radius_spread"] > 0.4
    assert noise["share_of_top_frequencies"] < 0.15


@pytest.mark.slow
def test_constructed_model_solves_all_compositions():
    task = Composition()
    choices = ["".join(choice) for choice in itertools.product("01234", repeat=5)]
    prompts = [task.parse(f"{choice} : {n * 7919 % 10**6:06}") for n, choice in enumerate(choices)]
    generated, _ = scoring.generate_answers(
        build_composition_network(task), task, torch.tensor(prompts), 30
    )
    assert generated.tolist() == [task.solve(prompt) for prompt in prompts]


@pytest.mark.slow
def test_analyze_story_and_task_models(cli, story_run, tmp_path):
    stages = json.loads(cli("analyze", story_run.directory, "--json")[1])
    assert all(x["neurons"] <= x["components"] <= 1 for x in stages.values())

    (tmp_path / "sums.txt").write_text("12+5\n999+1\n")
    stages = json.loads(
        cli("analyze", "addition-random", "--data", tmp_path / "sums.txt", "--json")[1]
    )
    figures = randombody.load("addition-random").evaluate(tmp_path / "sums.txt")
    assert (
        stages["MLP 2"]["accuracy"] == figures["token_accuracy"] > stages["embedding"]["accuracy"]
    )
