"""Training from Python: what learns, what a run starts from, and what can be seen inside."""

import json
import os
import shutil

import numpy as np
import pytest
import torch

import randombody
from lm.model.context import ForwardContext
from lm.model.network import Network
from randombody import UserError
from synthetic.dataset import TaskDataset
from tests.support import TINY, TINY_STORIES, assert_same_weights, crash_at, weights

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("small_test_sets")]

DYCK = TINY | {"task": "dyck", "set": {"pairs": 6}, "steps": 6}
STORIES = TINY_STORIES | {"steps": 6}


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def changed(model, before):
    start = dict(before.named_parameters())
    return {n for n, weight in model.network.named_parameters() if not weight.equal(start[n])}


def test_preserve_process_settings():
    def settings():
        return torch.get_num_threads(), bool(torch.tensor(1e-40) * 1), dict(os.environ)

    randombody.train(**DYCK)  # what the libraries set as they are imported is not ours
    before = settings()
    models = [randombody.train(**DYCK | {"threads": n, "width": np.int64(8)}) for n in (3, 2)]
    assert settings() == before
    assert [model.run.directory.name for model in models] == ["dyck-random-2", "dyck-random-3"]
    lines = (models[0].run.directory / "metrics.jsonl").read_text().splitlines()
    assert models[0].history == [json.loads(line) for line in lines]


def test_python_api_matches_cli(cli):
    words = "--task dyck --set pairs=6 --train unembedding mlp --scales query-key=0 --lora 2"
    words += " --width 16 --heads 2 --batch-size 4 --threads 1 --precision fp32 --steps 6 --out a"
    assert cli("train-synthetic", *words.split())[0] == 0
    model = randombody.train(**DYCK, train=["unembedding", "mlp"], scales={"query_key": 0}, lora=2)
    assert_same_weights("a", model.run.directory)
    assert not model.network.body.blocks[0].attention.query.weight.any()


def name_parts(*names, blocks=(0, 1)):
    return {f"body.blocks.{block}.{name}.weight" for block in blocks for name in names}


QUERY_KEY = name_parts("attention.query", "attention.key")
VALUE_OUT, MLP = name_parts("attention.value", "attention.out"), name_parts("mlp.up", "mlp.down")
NORMS = name_parts("attention.norm", "mlp.norm") | {"body.norm.weight"}


@pytest.mark.parametrize(
    ("parts", "expected"),
    [
        (["tokens", "query-key"], {"tokens"} | QUERY_KEY),
        (["attention"], QUERY_KEY | VALUE_OUT),
        (["value-out", "mlp"], VALUE_OUT | MLP),
        (["norms"], NORMS | {name.replace("weight", "bias") for name in NORMS}),
        (["blocks.1"], {name for name in QUERY_KEY | VALUE_OUT | MLP if ".1." in name}),
        (["blocks.0.mlp"], name_parts("mlp.up", "mlp.down", blocks=[0])),
    ],
)
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_train_and_save_selected_parts(parts, expected, precision):
    model = randombody.train(**DYCK | {"precision": precision}, train=parts)
    assert changed(model, Network(model.network.config)) == expected
    saved = weights(model.run.directory)
    assert set(saved) == expected
    pictured = sum(size for _, size, trained in model.network.parameter_counts() if trained)
    assert pictured == sum(weight.numel() for weight in saved.values())
    assert model.title.startswith("Body trained in part")


def test_lora_low_rank_update():
    model = randombody.train(**DYCK, train=["unembedding", "mlp"], lora=2)
    adapted = {name.removesuffix("weight") for name in QUERY_KEY | VALUE_OUT}
    factors = {f"{layer}lora_{factor}" for layer in adapted for factor in "ab"}
    assert changed(model, Network(model.network.config)) == {"unembedding"} | MLP | factors
    layer, x = model.network.body.blocks[0].attention.value, torch.eye(16)
    assert torch.linalg.matrix_rank(layer(x) - layer.weight.T, atol=1e-5) == 2


@pytest.mark.parametrize(
    "options",
    [
        {"train": ["tokens", "norms", "blocks.1"], "lora": 2},
        {"init_from": "parent", "train": ["mlp"]},
        {"body_from": "parent"},
    ],
)
@pytest.mark.parametrize("step", [1, 5])
def test_resume_trained_parts_without_parent(options, step, monkeypatch):
    randombody.train(**DYCK, body="trained", out="parent")
    options = DYCK | options | {"save_every": 3}
    randombody.train(**options, out="whole")
    with crash_at(step, TaskDataset, monkeypatch):
        randombody.train(**options, out="broken")
    shutil.rmtree("parent")
    assert_same_weights(randombody.train(out="broken", resume=True).run.directory, "whole")


@pytest.mark.parametrize("architecture", ["transformer", "lstm", "universal-sparse"])
def test_trace_matches_forward_pass(architecture):
    options = {"task": "addition", "set": {"digits": 3}, "width": 4, "layers": 2}
    options |= {"heads": None} if architecture == "lstm" else {}
    model = randombody.train(**DYCK | options, architecture=architecture)
    trace, network = model.trace("12+30"), model.network
    prompt = model.task.parse("12+30")
    text = torch.tensor([prompt + model.attempt(prompt).tokens[:-1]])
    assert trace.tokens[:8] == list("210+030=")
    assert trace.hidden.shape == (3, 12, network.config.width)
    torch.testing.assert_close(trace.logits, network(text)[0])
    embedded = network.embed(text, torch.arange(12), ForwardContext())
    torch.testing.assert_close(trace.hidden[0], embedded[0])
    if architecture == "lstm":
        assert trace.attention is None
        torch.testing.assert_close(trace.hidden[-1], network.body.cells(trace.hidden[:1])[0][0])
    else:
        torch.testing.assert_close(trace.attention.tril().sum(3), torch.ones(2, 2, 12))


def test_trace_story_within_context(story_run):
    model = randombody.load(story_run.directory)
    assert "".join(model.trace("A café.").tokens) == "<|endoftext|>A café."
    assert model.trace("word " * 99).hidden.shape == (3, 32, 16)


def test_digest_covers_only_body():
    first = randombody.train(**DYCK)
    same = [
        randombody.train(**DYCK, train=["unembedding"]),
        randombody.train(**DYCK, lora=1),
        randombody.train(**TINY, task="needle", steps=2, seed=5, body_from=first),
        randombody.train(**STORIES, body_from=first),
    ]
    assert {model.body_digest for model in same} == {first.body_digest}
    assert randombody.train(**DYCK, seed=5).body_digest != first.body_digest
    assert set(weights(same[2].run.directory)) == {"tokens", "positions", "unembedding"}
    assert same[2].title == "Random body"


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_reuse_trained_body(precision):
    parent = randombody.train(**DYCK, body="trained")
    model = randombody.train(**STORIES | {"precision": precision}, body_from=parent)
    assert model.body_digest == parent.body_digest
    assert model.title == "Pretrained body, frozen"


def test_finetune_shipped_model():
    model = randombody.train(init_from="dyck-random", steps=2, learning_rate=1e-9, threads=1)
    shipped = randombody.load("dyck-random")
    assert model.body_digest == shipped.body_digest
    assert model.run.record.seed != shipped.run.record.seed
    torch.testing.assert_close(model.network.tokens, shipped.network.tokens)
    assert model.run.record.validation["exact_match"] > 0.99


def test_finetune_with_parent_tokenizer(story_run, tmp_path):
    (tmp_path / "mine.txt").write_text("\n\n".join(f"Zap zap, robot {n}." for n in range(60)))
    parent = randombody.load(story_run.directory)
    model = randombody.train(data=tmp_path / "mine.txt", init_from=parent, steps=20, threads=1)
    assert model.tokenizer.json == parent.tokenizer.json
    assert model.evaluate("mine.txt")["loss"] < parent.evaluate("mine.txt")["loss"] - 0.5


def test_extend_context_keeps_learned_positions():
    parent = randombody.train(**DYCK)
    model = randombody.train(init_from=parent, set={"pairs": 8}, train="tokens", threads=1)
    assert model.network.positions.shape == (18, 16)
    assert model.network.positions[:14].equal(parent.network.positions)


def test_resume_child_with_original_command(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    hops = {
        "task": "khop",
        "set": {"length": 8, "most_hops": 2},
        "architecture": "lstm",
        "heads": None,
    }
    parent = randombody.train(**DYCK | hops, out="~/parent")
    assert parent.run.directory == tmp_path / "parent"
    for child in (
        {"init_from": parent, "set": {"length": 9}},
        DYCK | {"body_from": parent, "heads": None},
    ):
        first = randombody.train(**child)
        assert randombody.train(**child, resume=True).run.directory == first.run.directory


def test_inherit_name_swap_for_same_text(story_run):
    child = randombody.train(init_from=story_run.directory, name_swap=0.5, steps=1, threads=1)
    grandchild = randombody.train(init_from=child, steps=1, threads=1)
    assert child.run.record.name_swap == grandchild.run.record.name_swap == 0.5
    other = randombody.train(init_from=child, data="sample", steps=1, threads=1)
    assert other.run.record.name_swap == 0


def test_resume_finished_run_suggests_init_from(cli):
    randombody.train(**DYCK, out="done")
    for more, status in (([], 0), (["--steps", 60], 2)):
        result = cli("train-synthetic", "--resume", "--out", "done", *more)
        assert result[0] == status
        assert "--init-from done" in result[2]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"widht": 8}, "no option 'widht'. Is it width"),
        ({"width": "wide"}, "width should be a valid integer"),
        ({"context": 8}, "context is only for training on stories"),
        ({"train": []}, "no parameter requires a gradient"),
        ({"train": ["brain"]}, "no weights in 'brain'. Choose among tokens"),
        ({"train": ["blocks.2"]}, "no weights in 'blocks.2'"),
        ({"train": ["mlp"], "architecture": "lstm", "heads": None}, "no weights in 'mlp'"),
        ({"train": ["mlp"], "architecture": "linearized"}, "always frozen"),
        (
            {"train": ["positions"], "architecture": "lstm", "heads": None, "body": "random"},
            "has no position embedding",
        ),
        ({"lora": 2, "body": "trained"}, "frozen linear layers"),
        ({"train": ["mlp"], "body": "trained"}, "contradicts --train"),
        ({"train": ["body"], "body": "random"}, "contradicts --train"),
        ({"lora": 17}, "more than the width"),
        ({"scales": {"qk": 1}}, "no scale 'qk'"),
        ({"scales": {"value": "nan"}}, "between 0 and 10,000"),
        ({"learning_rate": 1e308}, "learning_rate should be less than or equal to 1000"),
        ({"body_from": "dyck-random"}, "--width is 16 but was 256"),
        (
            {"body_from": "dyck-random", "width": None, "heads": None, "scales": "value=2"},
            "the body's own",
        ),
        ({"init_from": "needle-random", "width": None, "heads": None}, "use --body-from"),
        ({"init_from": "stories-random"}, "the other training command"),
        ({"init_from": "a", "body_from": "b"}, "not both"),
    ],
)
def test_reject_invalid_options_without_output(options, message, tmp_path):
    with pytest.raises(UserError, match=message):
        randombody.train(**DYCK | options)
    assert not any(tmp_path.iterdir())
