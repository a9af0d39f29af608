"""Each hyperparameter flag reaches the training step, and is recorded."""

import re

import pytest
import torch
import torch.nn.functional as F

import randombody
from lm.model.network import Network
from lm.serialization import to_plain_data
from lm.training.options import StoryOptions
from randombody import UserError
from synthetic.dataset import TaskDataset
from synthetic.options import TaskOptions
from tests.support import SMALL_TASK, flags, make_story_config, resolve_run, train_stories
from tests.synthetic.uneven import Uneven


def test_flags_match_reference_adamw_loop(tmp_path, cli):
    words = "--task modular --set modulus=11 --body trained --width 8 --heads 2 --mlp-width 12"
    words += (
        " --batch-size 4 --steps 6 --optimizer adamw --beta1 0.8 --beta2 0.9 --max-grad-norm 0.3"
    )
    words += " --weight-decay 0.5 --warmup-steps 4 --schedule constant --eval-every 2 --eval-size 3"
    rates = {"embedding": 0.03, "body": 0.01, "unembedding": 0.02}
    rate_flags = flags(**{f"{part}_learning_rate": rate for part, rate in rates.items()})
    machine = flags(precision="fp32", threads=1, out=tmp_path)
    assert cli("train-synthetic", *words.split(), *rate_flags, *machine)[0] == 0
    model = randombody.load(tmp_path)

    plain, dataset = Network(model.network.config), TaskDataset(model.task, model.run.record, {})
    assert plain.body.blocks[0].mlp.up.weight.shape == (12, 8)
    parts = [plain.tokens, plain.positions], plain.body.parameters(), [plain.unembedding]
    groups = [
        {"params": part, "lr": rate} for part, rate in zip(parts, rates.values(), strict=True)
    ]
    optimizer = torch.optim.AdamW(groups, betas=(0.8, 0.9), weight_decay=0.5)
    warmup = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(1, (step + 1) / 4))
    for step in range(6):
        batch = dataset.batch(step, 6)
        logits = plain(batch.tokens, batch.output_positions)
        optimizer.zero_grad()
        F.cross_entropy(logits.flatten(0, 1), batch.targets.flatten()).backward()
        torch.nn.utils.clip_grad_norm_(plain.parameters(), 0.3)
        optimizer.step()
        warmup.step()
    torch.testing.assert_close(model.network.state_dict(), plain.state_dict(), atol=1e-3, rtol=0)

    validated = [row for row in model.history if "validation_examples" in row]
    assert [(row["step"], row["validation_examples"]) for row in validated[:2]] == [(2, 3), (4, 3)]
    assert "--warmup-steps 4 --schedule constant" in (tmp_path / "README.md").read_text()


def test_paper_recipe_scale_at_custom_mlp_width():
    options = StoryOptions(recipe="paper", width=64, mlp_width=64, context=2)
    network = Network(make_story_config(options).model)
    assert network.body.blocks[0].mlp.down.weight.std() == pytest.approx(0.01, rel=0.05)


def test_weight_decay_applies_to_embeddings():
    optimizer = make_story_config(StoryOptions(weight_decay=0)).optimizer
    assert (optimizer.weight_decay, optimizer.embedding_weight_decay) == (0, None)


@pytest.mark.parametrize("recipe", ["random", "trained"])
@pytest.mark.parametrize("task", [None, "addition", Uneven])
def test_match_recipe_changes_only_trained_parts(task, recipe):
    def config(body):
        flags = {"body": body, "match_recipe": recipe}
        if task:
            values = to_plain_data(resolve_run(TaskOptions(task=task, **flags))[0])
        else:
            values = to_plain_data(make_story_config(StoryOptions(**flags)))
        del values["optimizer"]["body_rate"]
        assert body == "random" or values["model"]["matrices"] == "orthogonal"
        del values["model"]["matrices"]
        return values["model"].pop("trained"), values

    (frozen_parts, frozen), (trained_parts, trained) = config("random"), config("trained")
    assert frozen == trained
    assert sorted(trained_parts) == sorted([*frozen_parts, "body"])


def test_accept_flags_matching_pretrained_model(story_run, tmp_path):
    options = {"init_from": story_run.directory, "steps": 1, "threads": 1, "out": tmp_path}
    with pytest.raises(UserError, match="--positions is learned but was alibi"):
        randombody.train(**options, positions="learned")
    assert randombody.train(**options, positions="alibi", mlp_width=16).run.record.finished


def test_sweep_hyperparameters(tmp_path):
    grid = {"optimizer": ["adamw", "soap"], "positions": ["alibi"]}
    rows = randombody.sweep(grid, **SMALL_TASK, steps=1, out=tmp_path)
    models = [randombody.load(row["run"]) for row in rows]
    assert [model.run.record.optimizer.name for model in models] == grid["optimizer"]
    assert models[0].network.positions is None


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weight_decay": -1}, "weight_decay should be greater than or equal to 0"),
        ({"eval_every": 0}, "eval_every should be greater than or equal to 1"),
        ({"optimizer": "sgd"}, "'adamw' or 'soap'"),
        ({"positions": "alibi", "architecture": "lstm"}, "alibi does not apply"),
        ({"positions": "learned", "architecture": "lstm"}, "learned does not apply"),
    ],
)
def test_reject_invalid_value(options, message, tmp_path):
    with pytest.raises(UserError, match=message):
        randombody.train(**SMALL_TASK, **options, out=tmp_path)


def test_compare_names_dense_matrices_of_matched_baseline(story_run, tmp_path, cli):
    trained = train_stories(tmp_path, steps=1, body="trained", match_recipe="random")
    assert trained.load_weights()["body.blocks.0.mlp.up.weight"].shape == (16, 16)
    _, output, errors = cli(
        "compare", story_run.directory, tmp_path, "--out", tmp_path / "plot.png"
    )
    assert re.search("model.matrices: monarch .*; orthogonal", output + errors)


@pytest.mark.parametrize("option", ["init_from", "body_from"])
def test_train_monarch_parent_as_dense_matrices(story_run, tmp_path, option):
    data = {} if option == "init_from" else {"data": "sample", "vocab_size": 300}
    model = randombody.train(
        **{option: story_run.directory},
        **data,
        body="trained",
        body_learning_rate=0,
        steps=1,
        out=tmp_path,
    )
    name = "body.blocks.1.attention.value"
    expected = story_run.load_network().get_submodule(name).weight
    torch.testing.assert_close(model.network.trained_weights()[f"{name}.weight"].data, expected)
