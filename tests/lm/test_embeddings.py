"""Low rank, tying, dropout, the body seed and `--embeddings-from`."""

import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import randombody
from lm.model.context import ForwardContext
from lm.model.network import Network
from lm.provenance import LOCAL, get_sources
from lm.sharing import redact_record
from lm.stories.dataset import StoryDataset
from lm.text.tokenizer import Tokenizer
from lm.training.loss import compute_loss
from lm.training.options import StoryOptions
from synthetic.dataset import TaskDataset
from synthetic.options import TaskOptions
from tests.support import (
    CONFIG,
    SMALL_TASK,
    TINY,
    TINY_STORIES,
    VARIANTS,
    assert_same_weights,
    crash_at,
    network,
    resolve_run,
    tokens,
    weights,
)

pytestmark = pytest.mark.usefixtures("small_test_sets")
TASK = SMALL_TASK | {"steps": 2}
STORIES = TINY_STORIES | {"steps": 2, "max_documents": 20}
ALL_OPTIONS = {"embedding_rank": 4, "tie_embeddings": True, "dropout": 0.2}
CHILD = {"batch_size": 4, "threads": 1, "precision": "fp32", "steps": 2}
NO_UPDATE = {"learning_rate": 1e-30}


class Mixer(randombody.Body):
    def __init__(self, config):
        super().__init__(config)
        self.layer = torch.nn.Linear(config.width, config.width, bias=False)

    def initializers(self):
        return {"*": self.matrix()}

    def forward(self, x, ctx):
        return x + ctx.apply_dropout(self.layer(x.cumsum(1)))


@pytest.fixture(autouse=True)
def change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def save_decoder(story_run, **changes):
    """Save a GPT-2 in ./decoder, whose vocabulary is padded beyond its tokenizer's."""
    import transformers

    torch.manual_seed(0)
    shape = {"n_embd": 16, "n_layer": 1, "n_head": 2, "vocab_size": 320, "n_positions": 32}
    config = transformers.GPT2Config(**shape, bos_token_id=0, eos_token_id=0, **changes)
    decoder = transformers.GPT2LMHeadModel(config).eval()
    decoder.save_pretrained("decoder")
    shutil.copy(story_run.directory / "tokenizer.json", "decoder")
    return decoder


def record_dropout(model, monkeypatch):
    """Return the probability and the input's shape for each dropout in one training pass."""
    calls = []

    def record_call(x, p=0.5, training=True, inplace=False):
        if p and training:
            calls.append((p, tuple(x.shape)))
        return x

    monkeypatch.setattr(F, "dropout", record_call)
    model.train().trace(tokens(3, 5, below=2))
    return calls


@pytest.mark.parametrize(("rank", "tied"), [(4, False), (0, True), (4, True)])
def test_logits_match_dense_network(rank, tied):
    model = network(embedding_rank=rank, tie_embeddings=tied)
    basis = model.basis if rank else torch.eye(CONFIG.width)
    dense = {"tokens": model.tokens @ basis, "positions": model.positions @ basis}
    factor = CONFIG.scales.unembedding / CONFIG.scales.embedding
    dense["unembedding"] = factor * dense["tokens"] if tied else model.unembedding
    torch.testing.assert_close(model(tokens(2, 9)), Network(CONFIG, dense).eval()(tokens(2, 9)))
    outside = [w for name, w in model.named_parameters() if not name.startswith("body.")]
    assert model.config.num_embedding_parameters == sum(w.numel() for w in outside)


@pytest.mark.parametrize("rank", [None, 4])
def test_tied_sparse_gradient_matches_dense(rank):
    options = StoryOptions(**STORIES, tie_embeddings=True, embedding_rank=rank)
    config, dataset = resolve_run(options)
    model, batch = Network(config.model), dataset.batch(0, 2)
    sparse, dense = (
        torch.autograd.grad(compute_loss(model, batch, is_sparse), model.tokens)[0].to_dense()
        for is_sparse in (True, False)
    )
    torch.testing.assert_close(sparse, dense)


@pytest.mark.parametrize("train", [None, ["tokens", "positions", "unembedding"]])
def test_basis_trains_unless_omitted(train):
    model = randombody.train(**TASK, embedding_rank=3, train=train).network
    assert model.basis.equal(Network(model.config).basis) == bool(train)
    embedded = model.embed(torch.arange(11)[None], torch.arange(11)[None] % 2, ForwardContext())
    assert torch.linalg.matrix_rank(embedded[0]) == 3


def test_body_seed_changes_only_body():
    (base, base_data), (other, other_data), (reseeded, _) = (
        resolve_run(TaskOptions(**TINY, task="dyck", **seeds))
        for seeds in ({}, {"body_seed": 3}, {"seed": 3})
    )
    base, other, reseeded = (Network(config.model) for config in (base, other, reseeded))
    assert other.body_digest() == reseeded.body_digest() != base.body_digest()
    assert other.tokens.equal(base.tokens)
    assert other_data.batch(0, 2).tokens.equal(base_data.batch(0, 2).tokens)


@pytest.mark.parametrize(
    "architecture",
    [
        "transformer",
        "attention-only",
        *(pytest.param(f"hf-{name}", marks=pytest.mark.slow) for name in ("gpt2", "llama", "opt")),
        pytest.param("hf-gpt_neox", marks=pytest.mark.slow),
    ],
)
def test_dropout_sites_match_gpt2(architecture, monkeypatch):
    options = TaskOptions(**TINY, task="dyck", architecture=architecture, layers=2, dropout=0.25)
    calls = record_dropout(Network(resolve_run(options)[0].model), monkeypatch)
    sublayer_count = 2 if architecture == "attention-only" else 4
    assert {probability for probability, _ in calls} == {0.25}
    assert [shape for _, shape in calls].count((3, 2, 5, 5)) == 2  # the attention weights
    assert len(calls) == 1 + 2 + sublayer_count


@pytest.mark.parametrize("variant", VARIANTS)
def test_dropout_only_in_training(variant):
    model, x = Network(replace(VARIANTS[variant], dropout=0.5)), tokens(2, 9)
    assert model.eval()(x).equal(Network(VARIANTS[variant]).eval()(x))
    assert not model.train()(x).equal(model(x))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "dataset"), [(TASK, TaskDataset), (STORIES, StoryDataset)], ids=["task", "stories"]
)
def test_resume_with_dropout_on_two_threads(options, dataset, monkeypatch):
    randombody.train(**options, embedding_rank=4, tie_embeddings=True, out="parent")
    options = CHILD | {"embeddings_from": "parent", "dropout": 0.2, "body_seed": 5}
    options |= {"steps": 3, "save_every": 1, "threads": 2, "accumulate": 2}
    randombody.train(**options, out="whole")
    with crash_at(2, dataset, monkeypatch):
        randombody.train(**options, out="resumed")
    shutil.rmtree("parent")
    randombody.train(out="resumed", resume=True)
    assert_same_weights("whole", "resumed")


@pytest.mark.parametrize(
    "options",
    [
        {"architecture": "lstm", "heads": 1},
        {"architecture": "state-space"},
        {"architecture": "attention-only"},
        {"architecture": "universal-random", "width": 4, "layers": 1},
        {"architecture": Mixer},
        {"lora": 2},
        {"body": "trained", "recipe": "paper"},
        pytest.param({"architecture": "hf-llama"}, marks=pytest.mark.slow),
    ],
    ids=lambda options: "-".join(getattr(x, "__name__", str(x)) for x in options.values()),
)
def test_train_and_move_embeddings_with_any_body(options):
    parent = randombody.train(**TASK | ALL_OPTIONS | options, body_seed=7, out="parent")
    initial = Network(parent.network.config, body=type(parent.network.body))
    assert not any(weights("parent")[n].equal(getattr(initial, n)) for n in ("tokens", "basis"))
    child = randombody.train(**CHILD | NO_UPDATE | options, embeddings_from=parent)
    assert child.network.unembedding is None
    torch.testing.assert_close(
        child.network.compute_dense_matrices(), parent.network.compute_dense_matrices()
    )
    assert child.body_digest != parent.body_digest


def test_embeddings_from_story_model(story_run):
    options = {"embeddings_from": story_run.directory, "body_seed": 4, "heads": 2, "eval_size": 1}
    frozen = randombody.train(
        **CHILD, **options, train=["unembedding"], max_documents=20, data="sample"
    )
    record = frozen.run.record
    assert frozen.network.tokens.equal(weights(story_run.directory)["tokens"])
    assert frozen.tokenizer.json == Tokenizer.load(str(story_run.directory)).json
    assert record.optimizer == story_run.record.optimizer
    assert record.body_digest == Network(replace(story_run.record.model, seed=4)).body_digest()
    assert record.model.body == "random"


def test_embeddings_from_with_body_both():
    parent = randombody.train(**TASK, out="parent")
    pair = randombody.train(**CHILD | NO_UPDATE, embeddings_from="parent", body="both")
    assert [model.run.record.model.body for model in pair] == ["random", "trained"]
    for model in pair:
        torch.testing.assert_close(model.network.tokens, parent.network.tokens)


def test_body_and_embeddings_from_two_models():
    embeddings = randombody.train(**TASK, embedding_rank=4, out="embeddings")
    body = randombody.train(**TASK, body="trained", tie_embeddings=True, seed=2, out="body")
    model = randombody.train(**CHILD | NO_UPDATE, embeddings_from=embeddings, body_from=body)
    assert model.body_digest == body.body_digest
    torch.testing.assert_close(
        model.network.compute_dense_matrices(), embeddings.network.compute_dense_matrices()
    )
    assert model.run.record.fingerprints.keys() == {"embeddings_from", "body_from"}


def test_init_from_inherits_options():
    parent = randombody.train(**TASK | ALL_OPTIONS, body_seed=7, out="parent").network
    child = randombody.train(**CHILD | NO_UPDATE, init_from="parent").network
    assert child.config.dropout == 0.2
    torch.testing.assert_close(child.probe(), parent.probe())


@pytest.mark.slow
@pytest.mark.parametrize(("is_tied", "flag"), [(True, True), (True, None), (False, None)])
def test_decoder_body_and_embeddings_match_transformers(story_run, is_tied, flag):
    decoder = save_decoder(story_run, tie_word_embeddings=is_tied)
    options = STORIES | NO_UPDATE | {"vocab_size": None, "tie_embeddings": flag}
    model = randombody.train(**options, embeddings_from="decoder", body_from="decoder")
    assert model.network.config.tie_embeddings == bool(flag)
    expected = decoder(tokens(1, 9)).logits[..., :300]
    torch.testing.assert_close(model.network(tokens(1, 9)), expected)
    assert get_sources(model.run.record) == {LOCAL}


def test_embeddings_from_private_model_stays_private():
    Path("diary.txt").write_text("\n\n".join(f"On day {n}, I counted {n * n}." for n in range(40)))
    randombody.train(**STORIES | {"data": "diary.txt"}, out="secret-run")
    options = CHILD | {"data": "sample", "max_documents": 20, "embeddings_from": "secret-run"}
    record = randombody.train(**options, out="child").run.record
    assert get_sources(record) == {LOCAL}
    assert "secret" not in repr(redact_record(record))


def test_resume_refuses_changed_embeddings():
    options = CHILD | {"embeddings_from": "parent", "out": "child"}
    randombody.train(**TASK, out="parent")
    randombody.train(**options)
    shutil.rmtree("parent")
    randombody.train(**TASK, seed=9, out="parent")
    with pytest.raises(randombody.UserError, match="parent has other weights"):
        randombody.train(**options, resume=True)


def test_sweep_body_seed_with_edited_embeddings():
    parent = randombody.train(**TASK, out="parent")
    parent.network.tokens.data[0] = 1
    options = CHILD | {"embeddings_from": parent, "train": ["unembedding"]}
    rows = randombody.sweep({"body_seed": [1, 2]}, **options, out="sweep")
    models = [randombody.load(row["run"]) for row in rows]
    assert len({model.body_digest for model in models}) == 2
    for model in models:
        assert model.network.tokens.equal(parent.network.tokens)
        assert get_sources(model.run.record) == {LOCAL}
        assert (model.run.directory / "embeddings-parent/config.json").is_file()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"width": 32}, "embeddings have width 16, and this body has width 32"),
        ({"embedding_rank": 4}, "--embedding-rank is 4 but was not set"),
        ({"tie_embeddings": True}, "--tie-embeddings is True but was False"),
        ({"scales": {"embedding": 2}}, "the embeddings' own"),
        ({"vocab_size": 400}, "--vocab-size is 400 but was 300"),
        ({"task": "dyck"}, "the other training command"),
        ({"init_from": "stories-random"}, "--embeddings-from or --init-from, not both"),
    ],
)
def test_refuse_options_that_contradict_embeddings(story_run, options, message):
    with pytest.raises(randombody.UserError, match=message):
        randombody.train(**CHILD, **options, embeddings_from=story_run.directory)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"embedding_rank": 17}, "more than the width"),
        ({"train": ["basis"]}, "only --embedding-rank"),
        ({"tie_embeddings": True, "train": ["unembedding"]}, "the unembedding is `tokens`"),
        ({"architecture": "universal-sparse", "body_seed": 1}, "no random weights"),
        ({"recipe": "plain"}, "is for stories"),
    ],
)
def test_refuse_ineffective_options(options, message):
    with pytest.raises(randombody.UserError, match=message):
        randombody.train(**TASK | options)


def test_save_refuses_manual_tying(story_run):
    model = randombody.load(story_run.directory)
    model.network.unembedding = model.network.tokens
    with pytest.raises(randombody.UserError, match="--tie-embeddings"):
        model.save("tied")
