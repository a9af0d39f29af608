"""Hook points, interventions and scoring, checked against weights that are edited by hand."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import randombody
from lm.stories.generation import BatchGenerator
from randombody import UserError
from tests.support import TINY, extract_code

TEXT = "One day, a little cat"
GREEDY = {"max_tokens": 12, "temperature": 0}


@pytest.fixture
def load(tables_run):
    return lambda: randombody.load(tables_run.directory)


def add_output_hook(module, change):
    module.register_forward_hook(lambda _, __, output: change(output))


def zero_head(model, layer, head):
    """Zero the columns of the output projection that read this head."""
    attention = model.network.body.blocks[layer].attention
    size = model.network.config.width // attention.heads
    dense = torch.nn.Linear(*attention.out.weight.shape, bias=False)
    dense.weight.data = attention.out.weight.detach().clone()
    dense.weight.data[:, head * size : (head + 1) * size] = 0
    attention.out = dense


def test_ablation_equals_zeroed_weights(load, tmp_path):
    model, edited = load(), load()
    zero_head(edited, 0, 1)
    edited.network.body.blocks[1].mlp.down.rows.data.zero_()
    (tmp_path / "text.txt").write_text(TEXT * 20)
    before = model.trace(TEXT).logits
    with model.intervene(ablate=["blocks.0.head.1", "blocks.1.mlp"]):
        torch.testing.assert_close(model.trace(TEXT).logits, edited.trace(TEXT).logits)
        assert not torch.allclose(model.trace(TEXT).logits, before, atol=1e-3)
        assert model.generate([TEXT, "A"], seed=1) == edited.generate([TEXT, "A"], seed=1)
        expected = edited.score(TEXT, " ran").logprob
        assert model.score(TEXT, " ran").logprob == pytest.approx(expected, abs=1e-4)
        file = tmp_path / "text.txt"
        assert model.evaluate(file) == pytest.approx(edited.evaluate(file), abs=1e-4)
    assert model.trace(TEXT).logits.equal(before)


def test_ablate_task_model():
    model, edited = (randombody.load("addition-random") for _ in range(2))
    for head in range(4):
        zero_head(edited, 0, head)
    with model.intervene(ablate="blocks.0.head.?"):
        assert model.solve("123+456") == edited.solve("123+456") != "579"
    assert model.solve("123+456") == "579"


def test_steer_all_positions(load):
    model, edited, vector = load(), load(), torch.linspace(-3, 3, 16)
    add_output_hook(edited.network.body.blocks[0], lambda x: x + vector)
    with model.intervene(steer={"blocks.0.residual": vector}):
        torch.testing.assert_close(model.trace(TEXT).logits, edited.trace(TEXT).logits)
        assert model.generate([TEXT], **GREEDY) == edited.generate([TEXT], **GREEDY)


def test_patch_embeddings_and_tables(load):
    model = load()
    source = model.trace("A dog", ["embedding", "tables.*"])
    # The last token must match, as some tables read it again at the next, unpatched position.
    other = model.trace(TEXT).ids[: len(source.ids) - 1] + source.ids[-1:]
    other_text, expected = model.tokenizer.decode(other), model.generate(["A dog"], **GREEDY)
    assert model.trace(other_text).ids == other != source.ids
    longer = model.trace(source.ids + other[1:]).logits
    with model.intervene(patch=source.activations):
        torch.testing.assert_close(model.trace(other + other[1:]).logits, longer)
        assert model.generate([other_text, TEXT], **GREEDY)[:1] == expected
        with pytest.raises(UserError, match="must fit the context of 32"):
            model.score(TEXT * 20, " ran")


def test_patch_attention_pattern(load):
    model = load()
    time = len(model.trace(TEXT).ids)
    on_first_token = torch.zeros(time, 1) + 1
    plain = model.trace(TEXT, "blocks.1.head.0").activations["blocks.1.head.0"]
    with model.intervene(patch={"blocks.1.head.0.pattern": on_first_token}):
        patched = model.trace(TEXT, "blocks.1.head.0").activations["blocks.1.head.0"]
    torch.testing.assert_close(patched, plain[:1].expand(time, -1))


def test_hook_points_sum_to_residual(load):
    model = load()
    trace, block = model.trace(TEXT, "*"), model.network.body.blocks[0]
    seen = trace.activations
    assert list(seen) == model.hook_points
    torch.testing.assert_close(seen["blocks.1.residual"], trace.hidden[2])
    torch.testing.assert_close(seen["blocks.1.head.1.pattern"], trace.attention[1, 1])
    heads = torch.cat([seen["blocks.0.head.0"], seen["blocks.0.head.1"]], 1)
    attention = heads * (1 + seen["tables.attention_gate_0"]) @ block.attention.out.weight.T
    torch.testing.assert_close(seen["blocks.0.heads"] @ block.attention.out.weight.T, attention)
    for name in ("query", "key", "value"):
        projected = getattr(block.attention, name)(block.attention.norm(seen["embedding"]))
        torch.testing.assert_close(seen[f"blocks.0.{name}"], projected + seen[f"tables.{name}_0"])
    mlp = seen["blocks.0.mlp.activations"] @ block.mlp.down.weight.T
    torch.testing.assert_close(seen["blocks.0.residual"], seen["embedding"] + attention + mlp)


def test_trace_gradient_matches_finite_difference(load):
    model, direction = load(), torch.linspace(-1, 1, 16)
    trace = model.trace(TEXT, "blocks.0.mlp", gradients=True)
    trace.logits[-1, 7].backward()
    slope = (trace.activations["blocks.0.mlp"].grad @ direction).sum()
    ends = []
    for step in (-0.02, 0.02):
        with model.intervene(steer={"blocks.0.mlp": step * direction}):
            ends.append(model.trace(TEXT).logits[-1, 7])
    assert float(slope) == pytest.approx(float(ends[1] - ends[0]) / 0.04, rel=0.02, abs=1e-3)
    assert not model.trace(TEXT).logits.requires_grad


def test_trace_list_of_inputs(load):
    model = load()
    alone = model.trace(TEXT)
    for trace in [*model.trace([TEXT, alone.ids]), *model.trace(torch.tensor([alone.ids]))]:
        assert trace.tokens == alone.tokens
        torch.testing.assert_close(trace.logits, model.network(torch.tensor([alone.ids]))[0])
    with pytest.raises(UserError, match="from 0 to 299"):
        model.trace([1, 300])


def test_trace_ids_and_text_share_position_ids(tmp_path, monkeypatch):
    monkeypatch.setattr("lm.machine.MEMORY_QUOTA", quota := tmp_path / "memory.max")
    quota.write_text(str(10**7))  # enough for these short sums, but not for the whole context
    options = TINY | {"task": "long-addition", "set": {"digits": 3, "sums": 4}, "steps": 1}
    model = randombody.train(**options, out=tmp_path / "run")
    assert model.score("12+34", "47").tokens == ["7", "4", "0"]
    trace = model.trace("123+456")
    assert model.trace(trace.ids).logits.equal(trace.logits)
    with pytest.raises(UserError, match="must begin with a problem"):
        model.trace(trace.ids[:3])


def test_intervention_isolation(load):
    model, other, settings = load(), load(), {"max_tokens": 25, "seed": 3}
    plain, shared = model.generate([TEXT], **settings), BatchGenerator(model.network)
    previous = model.stream(TEXT, generator=shared, **settings)
    with model.intervene(ablate="blocks.?.mlp"), ThreadPoolExecutor(1) as thread:
        ablated = model.generate([TEXT], **settings)
        inside = model.stream(TEXT, generator=shared, **settings)
        assert thread.submit(model.generate, [TEXT], **settings).result() == plain != ablated
        assert ["".join(previous)] == other.generate([TEXT], **settings) == plain
    assert ["".join(inside)] == ablated


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"ablate": ["blocks.0.head.2"]}, "no hook point 'blocks.0.head.2'"),
        ({"patch": {"nowhere": torch.zeros(2, 16)}}, "no hook point 'nowhere'"),
        ({"patch": {"embedding": torch.zeros(16)}}, r"give a tensor \[time, 16\], not \[16\]"),
        ({"steer": {"blocks.0.head.0": torch.zeros(16)}}, r"give a tensor \[8\]"),
        ({"steer": {"blocks.0.head.0.pattern": torch.zeros(1)}}, "patched but not steered"),
        ({"steer": {"embedding": torch.full([16], torch.nan)}}, "holds a NaN"),
        ({"patch": {"embedding": torch.full([1, 16], torch.inf)}}, "or an infinity"),
    ],
)
def test_reject_invalid_intervention(load, arguments, message):
    with pytest.raises(UserError, match=message), load().intervene(**arguments):
        pass


def test_reject_intervention_overflow(load):
    model, huge = load(), torch.full([16], 3e38)
    with model.intervene(steer={"embedding": huge, "blocks.0.residual": huge}):
        for use in (lambda: model.generate([TEXT]), lambda: model.score(TEXT, " ran")):
            with pytest.raises(UserError, match="overflow"):
                use()


def test_reject_save_and_finetune_under_intervention(load, tmp_path):
    model = load()
    with model.intervene(ablate="blocks.0.mlp"):
        with pytest.raises(UserError, match="cannot hold an intervention"):
            model.save(tmp_path / "a")
        with pytest.raises(UserError, match="cannot hold an intervention"):
            randombody.train(init_from=model, steps=1, out=tmp_path / "b")
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(("prompt", "continuation"), [("A", " cat ran"), ("A ", "cat ran")])
def test_score_matches_log_softmax(load, prompt, continuation):
    model = load()
    score, trace = model.score(prompt, continuation), model.trace("A cat ran")
    logprobs = trace.logits.log_softmax(1)[range(len(trace.ids) - 1), trace.ids[1:]]
    assert "".join(score.tokens) == " cat ran"
    assert score.token_logprobs == pytest.approx(logprobs[1:].tolist(), abs=1e-5)
    assert score.logprob == pytest.approx(float(logprobs[1:].sum()), abs=1e-4)


@pytest.mark.slow
def test_run_manual_examples(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec("".join(extract_code("docs/interventions.md")), names := {})
    assert names["trace"].activations["blocks.1.mlp"].grad.any()
    assert randombody.load("runs/edited").title == "Edited weights"
