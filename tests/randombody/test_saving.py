"""The model in memory is the model: saving it, and training from it, keep the user's edits."""

import shlex
import shutil

import pytest
import torch

import randombody
from lm.text.cache import get_cache_root
from randombody import UserError
from tests.support import SMALL_TASK, tokens

pytestmark = pytest.mark.slow


@pytest.fixture
def model(story_run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return randombody.load(shutil.copytree(story_run.directory, tmp_path / "parent"))


def get_frozen_weight(model):
    return model.network.body.blocks[0].mlp.down.rows


def test_unedited_copy_keeps_metrics(model):
    model.save("copy")
    copy = randombody.load("copy")
    assert (copy.run.record, copy.history) == (model.run.record, model.history)
    with pytest.raises(UserError, match="already exists"):
        model.save("copy")


def test_model_unedited_after_chdir(model, tmp_path, monkeypatch):
    relative = randombody.load("parent")
    monkeypatch.chdir(tmp_path / "parent")
    relative.save(tmp_path / "copy")
    copy = randombody.load(tmp_path / "copy")
    assert (copy.run.record, copy.history) == (model.run.record, model.history)


def test_save_edits_without_stale_metrics(model):
    get_frozen_weight(model).data.zero_()
    model.network.tokens.data[3] = 1
    shutil.rmtree("parent")
    model.save("edited")
    edited = randombody.load("edited")
    torch.testing.assert_close(edited.network.state_dict(), model.network.state_dict())
    assert edited.generate(["One"], seed=0) == model.generate(["One"], seed=0)
    assert (edited.title, edited.run.record.validation) == ("Edited weights", {})


@pytest.mark.parametrize("keyword", ["init_from", "body_from"])
def test_train_from_in_memory_weights(model, keyword):
    get_frozen_weight(model).data.zero_()
    model.network.tokens.data[3] = 1
    options = {"data": "sample", "steps": 1, "learning_rate": 1e-9, "batch_size": 2, "context": 8}
    child = randombody.train(**options, threads=1, **{keyword: model})
    assert not get_frozen_weight(child).any()
    assert child.network.tokens[3].allclose(torch.ones(16)) == (keyword == "init_from")
    assert get_frozen_weight(randombody.load("parent")).any()


@pytest.mark.parametrize("module", ["", "body.blocks.0.mlp"])
def test_reject_edit_outside_weights(model, module):
    model.network.get_submodule(module).register_forward_hook(lambda *args: -args[2])
    for action in (lambda: model.save("x"), lambda: randombody.train(init_from=model, steps=1)):
        with pytest.raises(UserError, match="replaced modules or hooks"):
            action()


def test_load_checkpoint_by_step(model):
    options = SMALL_TASK | {"schedule": "constant", "warmup_steps": 0, "save_every": 2}
    long = randombody.train(**options, steps=9, keep_checkpoints=True)
    short = randombody.train(**options, steps=2)
    early = randombody.load(long.run.directory, step=2)
    assert early.network(tokens(1, 2, below=5)).equal(short.network(tokens(1, 2, below=5)))
    assert (early.history[-1]["step"], early.run.record.validation) == (2, {})
    child = randombody.train(init_from=early, steps=1, learning_rate=1e-9, threads=1)
    torch.testing.assert_close(child.network.tokens, short.network.tokens)
    assert randombody.load(long.run.directory, step=9).network.tokens.equal(long.network.tokens)
    rows = randombody.sweep({"init_from": [early, long]}, steps=1, threads=1, out="sweep")
    assert len({row["init_from"] for row in rows}) == 2
    with pytest.raises(UserError, match=r"no checkpoint at step 3 \(it has: 0, 2, 4, 6, 8\)"):
        randombody.load(long.run.directory, step=3)


def test_card_command_runs_without_cached_parent(model, cli):
    get_frozen_weight(model).data.zero_()
    child = randombody.train(init_from=model, data="sample", steps=1, threads=1, out="child")
    shutil.rmtree(get_cache_root() / "edited-models")
    card = (child.run.directory / "README.md").read_text("utf-8")
    argv = shlex.split(card.split("scripts/train_lm.py")[1].split("```")[0])
    assert cli("train-lm", *argv, "--threads", 1, "--out", "repeated")[0] == 0
    repeated = randombody.load("repeated")
    torch.testing.assert_close(repeated.network.state_dict(), child.network.state_dict())
