"""Linear attention and the state-space model: chunks, the state and the equations all agree."""

import pytest
import torch
import torch.nn.functional as F

import randombody
from lm.model import recurrence
from lm.model.cache import Cache
from lm.model.context import ForwardContext
from tests.support import VARIANTS, network, tokens, train_on_task, train_stories, weights

BODIES = ("linear", "state-space")


@pytest.fixture(autouse=True)
def short_chunks(monkeypatch):
    monkeypatch.setattr(recurrence, "CHUNK_SIZE", 5)


def test_chunked_recurrence_and_gradients():
    torch.manual_seed(0)
    q, k, v, gate_logits = inputs = [
        torch.randn(2, 3, 13, n, requires_grad=True) for n in (4, 4, 6, 1)
    ]
    documents = torch.tensor([[0] * 13, [0] * 5 + [1] * 2 + [2] * 6])
    state, outputs = torch.zeros(2, 3, 4, 6), []
    for t in range(13):
        continues = (documents[:, t] == documents[:, t - 1]).view(2, 1, 1, 1)
        decay = gate_logits[:, :, t, None].sigmoid() * continues
        state = decay * state + k[:, :, t, :, None] * v[:, :, t, None]
        outputs.append(q[:, :, t, None] @ state)
    ctx = ForwardContext(documents=documents)
    chunked = recurrence.run_recurrence(None, q, k, v, F.logsigmoid(gate_logits[..., 0]), ctx)
    both = chunked, torch.cat(outputs, 2)
    results = [[y, *torch.autograd.grad(y.sin().sum(), inputs)] for y in both]
    torch.testing.assert_close(*results, atol=1e-3, rtol=1e-3)


@torch.no_grad()
def test_linear_attention_matches_trace():
    model, text = network(VARIANTS["linear"]), tokens(1, 16)
    recording, layer = model.trace(text)[1], model.body.blocks[0].attention
    x = recording.hidden[0]
    mixed = recording.attention[0] @ layer.heads_of("value", layer.norm(x), ForwardContext())
    expected = x + layer.out(mixed.transpose(1, 2).flatten(2))
    torch.testing.assert_close(recording.stages["attention 1"], expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("body", BODIES)
@torch.no_grad()
def test_constant_size_state_matches_parallel_logits(body):
    model, text, cache, pieces, sizes = network(VARIANTS[body]), tokens(2, 16), Cache(16), [], set()
    for piece in text.split([1, 7, 1, 1, 2, 4], 1):
        pieces.append(model(piece, cache=cache))
        sizes.add(sum(state.numel() for state in cache.states.values()))
    torch.testing.assert_close(torch.cat(pieces, 1), model(text))
    assert len(sizes) == 1


@pytest.mark.parametrize("body", BODIES)
@torch.no_grad()
def test_reset_state_at_document_boundary(body):
    model, texts = network(VARIANTS[body]), tokens(2, 16)
    texts[1, 7:] = texts[0, 7:]
    documents = (torch.arange(16) >= 7).long().expand(2, -1)
    features = model.features(texts, ForwardContext(documents=documents))
    torch.testing.assert_close(*features[:, 7:], atol=1e-4, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ["linear-attention", "state-space"])
@pytest.mark.parametrize("body", ["random", "trained"])
def test_train_and_reload_recurrent_bodies(architecture, body, tmp_path):
    kind = {"architecture": architecture, "body": body}
    train_stories(tmp_path / "stories", steps=2, **kind)
    train_on_task(tmp_path / "task", task="modular", set=("modulus=23",), **kind)
    assert len(randombody.load(tmp_path / "stories").generate(["A", "An owl"], max_tokens=5)) == 2
    assert randombody.load(tmp_path / "task").solve("1+2").isdecimal()
    for directory in tmp_path.iterdir():
        assert any(name.startswith("body") for name in weights(directory)) == (body == "trained")
