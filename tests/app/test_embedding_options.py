"""The page's views and the analysis commands, on a model with low-rank tied embeddings."""

import json

import pytest
import torch

import randombody
from app.components.task_panel import render_answer
from app.live_training.snapshot import render_weights
from app.registry import ModelEntry
from lm.bodies.universal_layout import Layout
from synthetic.universal import compiler, simulation
from tests.support import train_on_task

OPTIONS = {
    "task": "modular",
    "set": ("modulus=11",),
    "embedding_rank": 3,
    "tie_embeddings": True,
    "dropout": 0.1,
    "body_seed": 7,
}


@pytest.fixture(scope="module")
def entry(tmp_path_factory):
    run = train_on_task(tmp_path_factory.mktemp("tied"), **OPTIONS)
    return ModelEntry("tied", run, randombody.load(run.directory))


def test_diagram_shows_options(entry):
    input_part, basis_part, _, output_part = entry.parts
    assert input_part == ("input", "learned", 3 * (11 + entry.run.record.model.context))
    assert (basis_part, output_part) == (("basis", "learned", 3 * 16), ("output", "tied", 0))
    html = "".join(render_answer("answer", entry, "1 + 2", "embeddings").values())
    assert "embedding rank 3 (trained basis) · tied embeddings · dropout 0.1 · body seed 7" in html
    assert "Learned input: tokens, 11 × 16" in html and "Learned output, 11 × 16" in html


def test_training_snapshot_marks_learning_matrices(entry):
    html = render_weights(entry.model)
    for name, state in {"input": "learns", "body": "frozen", "output": "learns"}.items():
        assert f"{name}<small>{state}</small>" in html


def test_final_logit_lens_matches_validation(entry, cli):
    status, stdout, _ = cli("analyze", entry.run.directory, "--json")
    *_, last_stage = json.loads(stdout).values()
    assert status == 0
    assert last_stage["accuracy"] == pytest.approx(entry.run.record.validation["exact_match"])


def test_compiled_target_gives_same_answers(tmp_path):
    options = OPTIONS | {"architecture": "attention-only", "wiring": "residual", "layers": 1}
    model = randombody.load(train_on_task(tmp_path, **options).directory)
    target = compiler.convert_to_target(model.network)
    body = compiler.FixedBody("sparse", Layout.of(target.config))
    for left in range(11):
        prompt = model.task.parse(f"{left} + 2")
        inputs = simulation.embed_tokens(target, torch.tensor([prompt]))
        output = simulation.simulate(body, target, inputs).simulator
        assert simulation.decode_answer(model, output) == model.attempt(prompt).text
