import json

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from lm.bodies.universal_layout import Layout
from lm.errors import UserError
from lm.model.cache import Cache
from synthetic.model import TaskModel
from synthetic.universal import compiler
from synthetic.universal.compiler import FixedBody, make_random_target
from synthetic.universal.simulation import make_random_inputs, simulate
from tests.support import train_on_task, weights

pytestmark = pytest.mark.usefixtures("small_test_sets")

layouts = st.builds(Layout, st.integers(1, 3), st.integers(1, 3), st.integers(1, 3), st.booleans())
kinds = st.sampled_from(["sparse", "random"])


def run_reference_forward(target, x, residual):
    """X <- sum over heads of softmax(mask + X Q (X K)^T) X W, in NumPy."""
    heads, maps = target.config.heads, []
    for layer in target.body.layers:
        q, k = (np.split(w.weight.numpy().T, heads, 1) for w in (layer.query, layer.key))
        w = np.split(layer.value.weight.numpy().T, heads)
        scores = [np.tril(np.exp((x @ q[h]) @ (x @ k[h]).T)) for h in range(heads)]
        maps.append([s / s.sum(1, keepdims=True) for s in scores])
        x = residual * x + sum(maps[-1][h] @ x @ w[h] for h in range(heads))
    return x, np.array(maps)


@pytest.mark.slow
@settings(max_examples=25)
@given(kinds, layouts, st.integers(0, 99))
def test_body_simulates_any_target(kind, layout, seed):
    body = FixedBody(kind, layout, seed)
    digest, inputs = body.digest, make_random_inputs(layout.target_width, seed)
    for target in (make_random_target(layout, seed + n) for n in (1, 2)):
        simulated = simulate(body, target, inputs)
        outputs, maps = run_reference_forward(target, inputs[0].numpy(), layout.residual)
        assert simulated.embedding.shape == (layout.target_width, layout.width)
        assert abs(simulated.simulator.outputs[0].numpy() - outputs).max() < 1e-8
        assert abs(simulated.simulator.attention[:, 0].numpy() - maps).max() < 1e-8
        assert max(simulated.error, simulated.attention_error) < 1e-8
    assert body.digest == digest == FixedBody(kind, layout, seed).digest


@pytest.mark.slow
@given(st.builds(Layout, st.integers(1, 2), st.integers(1, 3), st.integers(2, 3), st.booleans()))
def test_random_body_minimum_width(layout):
    target, inputs = make_random_target(layout, 1), make_random_inputs(layout.target_width, 0)
    short, wide = (
        simulate(FixedBody("random", layout, width=width), target, inputs).error
        for width in (layout.width - 1, 2 * layout.width)
    )
    assert wide < 1e-10 < 1e-4 < short


@given(layouts)
def test_layout_width_equals_block_sum(layout):
    assert len({block.name for block in layout.blocks}) * layout.target_width == layout.width


def test_known_layout_widths():
    assert Layout(2, 4, 30).width == 2280
    assert Layout(1, 7, 5).width == (2 * 7 + 1) * 5
    assert Layout(2, 3, 4, residual=True).width == (3 * 3**3 - 2) * 4


def test_body_digest_and_layout_mismatch():
    layout, other = Layout(2, 2, 2), Layout(2, 3, 2)
    bodies = [FixedBody("random", layout, 1), FixedBody("random", layout, 2)]
    bodies += [FixedBody("sparse", layout), FixedBody("sparse", other)]
    assert len({body.digest for body in bodies}) == 4
    with pytest.raises(UserError, match="not of the class"):
        bodies[0].compile(make_random_target(other, 0))


@pytest.mark.parametrize("wiring", ["plain", "residual-norm"])
@pytest.mark.parametrize("architecture", ["universal-sparse", "universal-random"])
def test_universal_body_trains_only_embeddings(tmp_path, architecture, wiring):
    options = {"architecture": architecture, "wiring": wiring, "width": 3, "layers": 2}
    model = TaskModel(train_on_task(tmp_path, task="khop", **options))
    assert set(weights(tmp_path)) == {"tokens", "positions", "unembedding"}
    assert model.network.config.width == Layout(2, 2, 3).width
    assert model.evaluate() == pytest.approx(model.run.record.validation)

    text, cache = torch.tensor([[5, 0, 1, 2, 0, 3]]), Cache(6)
    with torch.no_grad():
        start = model.network(text[:, :4], torch.tensor([[3]]), cache)
        pieces = torch.cat([start, model.network(text[:, 4:], cache=cache)], 1)
        torch.testing.assert_close(pieces, model.network(text)[:, 3:])


@pytest.mark.parametrize("body", ["sparse", "random"])
def test_compile_command_with_trained_run(cli, tmp_path, body):
    options = {"architecture": "attention-only", "wiring": "residual", "width": 5, "layers": 2}
    model = TaskModel(train_on_task(tmp_path, task="dyck", steps=5, **options))
    report = json.loads(cli("universal", "--body", body, "--target", tmp_path, "--json")[1])
    assert report["embedding_width"] == (3 * 3**2 - 2) * 5
    assert report["max_error"] < 1e-8
    text = torch.tensor([[0, 1, 1, 2]])
    logits = compiler.convert_to_target(model.network)(text).float()
    torch.testing.assert_close(logits, model.network(text))
