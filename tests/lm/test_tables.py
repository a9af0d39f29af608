"""The lookup tables: what they compute, how they are chosen, and how they are updated."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import randombody
from lm.model import table_specs
from lm.model.context import ForwardContext
from lm.model.decoding import decode_greedily
from lm.stories.dataset import StoryDataset
from lm.training import table_update
from lm.training.dataset import Batch
from lm.training.options import StoryOptions
from tests.support import (
    OPTIMIZER,
    TABLES_RUN,
    TINY_STORIES,
    VARIANTS,
    assert_same_weights,
    crash_at,
    make_story_config,
    make_trainer,
    network,
    resolve_run,
    tokens,
    train_stories,
    weights,
)

CONFIG = VARIANTS["tables"]
TABLES = tuple(table_specs.TABLES)
TABLE_OPTIMIZER = replace(OPTIMIZER, table_learning_rate=0.05)


def make_config(**options):
    return make_story_config(StoryOptions(**options))


def test_forward_matches_documented_formula():
    model = network(CONFIG, induction_head=None, alibi_slopes=(), heads=1, layers=1)
    text, table = [3, 22, 7, 7, 20, 0], model.tables
    previous = [0, *text[:-1]]
    pairs = [
        (36_313 * a + 27_191 * b) % 1_000_003 % 37 for a, b in zip(previous, text, strict=True)
    ]
    own, before = ([min(token, 18) for token in ids] for ids in (text, previous))
    attention, mlp = model.body.blocks[0].attention, model.body.blocks[0].mlp

    x = model.tokens[text] + table["bigram"][pairs]
    q, k, v = (
        getattr(attention, name)(F.layer_norm(x, (16,))) + table[f"{name}_0"][own]
        for name in ("query", "key", "value")
    )
    y = F.scaled_dot_product_attention(q[None], k[None], v[None], is_causal=True)[0]
    x = x + attention.out(y * (1 + table["attention_gate_0"][own]))
    x = x + mlp(x * (1 + table["mlp_gate_0"][before]), ForwardContext())
    expected = F.layer_norm(x, (16,)) @ model.unembedding.T
    torch.testing.assert_close(model(torch.tensor([text]))[0], expected)


def test_reset_previous_token_at_document_boundary():
    model, text = network(CONFIG), tokens(1, 12)
    packed = model.features(text, ForwardContext(documents=(torch.arange(12) >= 5)[None]))
    torch.testing.assert_close(packed[:, 5:], model.features(text[:, 5:], ForwardContext()))


@pytest.mark.parametrize(
    ("options", "tables"),
    [
        ({}, TABLES),
        ({"body": "trained"}, TABLES),
        ({"lora": 2}, TABLES),
        ({"train": ("unembedding", "tables")}, TABLES),
        ({"train": ("unembedding", "key-table")}, ("key-table",)),
        ({"recipe": "tuned"}, ()),
        ({"without": ("body",)}, ("bigram-table",)),
        *(
            ({"without": (name,)}, tuple(other for other in TABLES if other != name))
            for name in TABLES
        ),
        ({"recipe": "paper"}, ()),
        ({"recipe": "shared"}, ()),
    ],
)
def test_create_only_trained_tables(options, tables):
    model = make_config(**{"recipe": "tables"} | options).model
    assert ("lookup tables" in model.title) == bool(tables)
    assert model.tables == tables == tuple(part for part in model.trained if part in TABLES)
    assert (model.body == "random") == options.keys().isdisjoint({"body", "lora"})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bigram_rows": 5}, "--bigram-rows is for lookup tables, which need --recipe tables"),
        ({"table_dropout": 0.0}, "--table-dropout is for"),
        ({"train": ("tables",)}, "--train tables is for"),
        ({"without": ("mlp-gate",)}, "--without mlp-gate is for"),
        ({"recipe": "tables", "without": ("mlp-gate",), "train": ("mlp-gate",)}, "does not have"),
        ({"recipe": "tables", "train": ("tokens",)}, "would have none"),
        ({"recipe": "tables", "architecture": "lstm"}, "for the built-in transformer"),
    ],
)
def test_reject_flag_for_missing_table(options, message):
    with pytest.raises(randombody.UserError, match=message):
        make_config(**options)


def test_sparse_update_matches_dense():
    ends, text = [], tokens(4, 13, below=15)
    for sparse in (True, False):
        trainer = make_trainer(network(CONFIG), TABLE_OPTIMIZER, accumulate=2, threaded=sparse)
        trainer.step(Batch(text[:, :-1], text[:, 1:]), 0)
        tables = trainer.network.tables
        assert tables["bigram"].grad.is_sparse == (sparse and trainer.on_cpu)
        ends.append({name: table.detach().cpu() for name, table in tables.items()})
    torch.testing.assert_close(*ends, atol=1e-4, rtol=0)
    moved = (ends[0]["value_1"] != network(CONFIG).tables["value_1"]).any(1)
    assert moved.nonzero()[:, 0].tolist() == text[:, :-1].unique().tolist()


def test_first_update_matches_scaled_whitened_gradient():
    gradient = np.random.default_rng(0).normal(size=(7, 3)) * [5, 1, 0.2]
    samples = gradient / np.linalg.norm(gradient, axis=1, keepdims=True) ** 0.5
    covariance = samples.T @ samples
    values, basis = np.linalg.eigh(3 * covariance / covariance.trace() + 0.01 * np.eye(3))
    whitened = gradient @ basis @ np.diag(values**-0.5) @ basis.T
    moment = (whitened**2).mean(1, keepdims=True)
    expected = -0.1 * whitened / np.sqrt(moment + 10 * np.median(moment))

    table = torch.zeros(7, 3)
    table.grad = torch.tensor(gradient).float()
    group = {"lr": 0.1, "betas": (0.9, 0.98), "weight_decay": 0}
    table_update.update_table(table, table_update.init_table_state(table), group)
    np.testing.assert_allclose(table, expected, atol=1e-5)


def test_unused_row_decay():
    table = torch.ones(2, 3)
    table.grad, state = torch.zeros(2, 3), table_update.init_table_state(table)
    for _ in range(20):
        table_update.update_table(table, state, {"lr": 0.1, "betas": (0, 0.9), "weight_decay": 0.5})
    torch.testing.assert_close(table, torch.full((2, 3), 0.95**20))


def test_dropout_rate_and_mean():
    options = TINY_STORIES | {"batch_size": 64, "bigram_dropout": 0.5, "table_dropout": 0.1}
    factors = resolve_run(StoryOptions(**options, recipe="tables"))[1].batch(0, 9).row_dropout
    dropped = (factors == 0).float().mean((0, 1))
    assert dropped.tolist() == pytest.approx([0.5] + [0.1] * 10, abs=0.04)
    assert factors.mean().item() == pytest.approx(1, abs=0.02)


def test_resume_with_tables_and_name_swap(tables_run, tmp_path, monkeypatch):
    with crash_at(20, StoryDataset, monkeypatch):
        train_stories(tmp_path, **TABLES_RUN)
    train_stories(tmp_path, resume=True)
    assert_same_weights(tmp_path, tables_run.directory)


def test_trace_and_ablate_table(tables_run):
    model, ids = randombody.load(tables_run.directory), [0, 7, 9]
    trace = model.trace(ids, hooks="tables.value_1", gradients=True)
    assert trace.activations["tables.value_1"].equal(model.network.tables["value_1"][ids])
    with model.intervene(ablate="tables.*"):
        ablated = model.trace(ids).logits
    assert not ablated.allclose(trace.logits)
    for table in model.network.tables.values():
        table.data.zero_()
    torch.testing.assert_close(ablated, model.trace(ids).logits)


def test_init_from_keeps_and_body_from_resets_tables(tables_run, tmp_path):
    before = weights(tables_run.directory)
    shape = dict.fromkeys(("vocab_size", "context")) | {"steps": 2}
    parent = str(tables_run.directory)
    train_stories(tmp_path / "tuned", init_from=parent, train=("key-table",), **shape)
    after = weights(tmp_path / "tuned")
    assert {name for name in before if not before[name].equal(after[name])} == {
        "tables.key_0",
        "tables.key_1",
    }

    train_stories(
        tmp_path / "new", body_from=parent, recipe="tables", table_learning_rate=0, steps=2
    )
    new = randombody.load(tmp_path / "new").network
    assert new.config.tables == TABLES
    assert not any(table.any() for table in new.tables.values())


def test_train_generate_and_export_new_table(tmp_path, monkeypatch, cli):
    spec = table_specs.TableSpec("blocks.{layer}.mlp", "previous token", "gate")
    monkeypatch.setitem(table_specs.TABLES, "output-gate", spec)
    model = randombody.load(train_stories(tmp_path / "run", recipe="tables", steps=5).directory)
    assert model.network.tables["output_gate_1"].any()
    first, second = decode_greedily(model.network, torch.tensor([[1, 2]]), 2)
    expected = model.network(torch.tensor([[1, 2, int(first.argmax())]]))[:, -1]
    torch.testing.assert_close(second, expected)
    assert cli("export", tmp_path / "run", "--out", tmp_path / "out")[0] == 0
