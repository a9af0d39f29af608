"""The manual's subclasses of `randombody.Transformer`, and the options that a body declares."""

import math
import shlex
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import randombody
from lm.model.context import ForwardContext
from lm.model.network import Network
from lm.training.checks import validate_body
from lm.training.options import parse_body_options
from randombody import UserError
from tests.support import CONFIG, SMALL_TASK, TINY_STORIES, VARIANTS, extract_code, tokens

pytestmark = pytest.mark.usefixtures("small_test_sets")
LOOPED, SWEEP, ROTARY, PROMPTED, TRAIN_PROMPT = extract_code("docs/changing-the-transformer.md")


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("looped.py").write_text(LOOPED + ROTARY + PROMPTED)


@pytest.fixture
def examples():
    exec(LOOPED + ROTARY + PROMPTED, namespace := {"__name__": __name__})
    return namespace


def build(body, config=CONFIG, **options):
    config = body.configure(body.resolve_options(replace(config, body_options=options)))
    return Network(config, body=body).eval()


@pytest.mark.parametrize("variant", ["tuned", "induction"])
@pytest.mark.parametrize("name", ["Looped", "Rotary", "Prompted"])
def test_example_cache_and_hook_points(name, variant, examples):
    network = build(examples[name], VARIANTS[variant])
    validate_body(examples[name], network.config)  # compares cached and batched steps with a pass
    logits, recording = network.trace(tokens(1, 6))
    assert {"blocks.1.head.0.pattern", "blocks.1.mlp", "blocks.1.residual"} <= dict(
        recording
    ).keys()
    torch.testing.assert_close(network(tokens(1, 6), torch.tensor([[3]])), logits[:, 3:4])


def test_looped_layers_share_blocks(examples):
    looped, plain = build(examples["Looped"], loops=3), Network(CONFIG)
    x = expected = torch.randn(2, 5, CONFIG.width, generator=torch.Generator().manual_seed(0))
    for block in [*plain.body.blocks] * 3:
        expected = block(expected, ForwardContext())
    torch.testing.assert_close(looped.body(x, ForwardContext()), plain.body.norm(expected))
    assert len(looped.trace(tokens(1, 4))[1].hidden) == 1 + 6


def test_rotary_positions_match_llama(examples):
    from transformers.models.llama import modeling_llama as llama

    network = build(examples["Rotary"])
    assert network.positions is None
    attention, x = network.body.blocks[0].attention, torch.randn(1, 7, CONFIG.width)
    plain = Network(CONFIG).body.blocks[0].attention.heads_of("key", x, ForwardContext())
    settings = llama.LlamaConfig(hidden_size=CONFIG.width, num_attention_heads=CONFIG.heads)
    angles = llama.LlamaRotaryEmbedding(settings)(x, torch.arange(7)[None])
    expected, _ = llama.apply_rotary_pos_emb(plain, plain, *angles)
    torch.testing.assert_close(attention.heads_of("key", x, ForwardContext()), expected)


@pytest.mark.slow
def test_train_prompt_with_frozen_layers(examples):
    small = ", ".join(f"{key}={raw!r}" for key, raw in TINY_STORIES.items() if key != "data")
    model = eval(TRAIN_PROMPT.replace("steps=30", f"steps=3, {small}"), examples)
    start = Network(model.network.config, body=examples["Prompted"]).state_dict()
    changed = {name for name, x in model.network.named_parameters() if not x.equal(start[name])}
    assert changed == {"tokens", "unembedding", "body.blocks.0.prompt", "body.blocks.1.prompt"}
    assert model.title == "Body trained in part (prompt)"
    assert len(model.generate(["One", "One day there"], max_tokens=3)) == 2


@pytest.mark.slow
def test_documented_sweep_over_loops(cli):
    words = shlex.split(SWEEP.replace("seed=0,1,2", "seed=0").replace("1,2,4", "1,3"))
    status, output, errors = cli(*words[1:], "--steps", 1, "--width", 8, "--threads", 1)
    assert status == 0, errors
    assert "sweep.png" in output
    assert Path("runs/loops/sweep.png").read_bytes().startswith(b"\x89PNG")
    model = randombody.load("runs/loops/body_options.loops-3_seed-0", None, "looped.py:Looped")
    assert len(model.trace("1:2 ? 1").hidden) == 1 + 3


@pytest.mark.slow
def test_saved_body_options_and_recipes():
    model = randombody.train(
        **SMALL_TASK, architecture="looped.py:Looped", recipe="shared", steps=2
    )
    Path("looped.py").write_text(LOOPED.replace('"loops": 2', '"loops": 5'))
    again = randombody.load(model.run.directory, architecture="looped.py:Looped")
    assert again.network.body.options == {"loops": 2}
    assert math.isclose(again.evaluate()["loss"], model.evaluate()["loss"])


@pytest.mark.parametrize(
    ("architecture", "options", "message"),
    [
        ("looped.py:Looped", {"loop": 2}, "has no option 'loop'. It has loops"),
        ("looped.py:Looped", {"loops": "many"}, "takes a value like 2, not 'many'"),
        ("looped.py:Looped", {"loops": 1.5}, "takes a value like 2, not 1.5"),
        ("looped.py:Looped", "loops", "Give the option loops a value"),
        ("looped.py:Looped", {"loops": 0}, "layer_order must list blocks below --layers 2"),
        ("llama", {}, "hf-TYPE"),
        ("transformer", {"loops": 2}, "It has none"),
    ],
)
def test_reject_unsupported_body_option(architecture, options, message):
    with pytest.raises(UserError, match=message):
        randombody.train(**SMALL_TASK, architecture=architecture, body_options=options)


def test_parse_option_by_default_type():
    class Mine(randombody.Transformer):
        options = {"order": (0, 1), "norm": "pre", "extra": None}  # noqa: RUF012

    parsed = parse_body_options(("order=(1,0)", "norm=none", 'extra={"a": null, "b": true}'))
    expected = {"order": [1, 0], "norm": "none", "extra": {"a": None, "b": True}}
    assert build(Mine, **parsed).body.options == expected


def test_reject_lookup_table_without_hook_point():
    class Mine(randombody.Transformer):
        class MLP(randombody.Transformer.MLP):
            def forward(self, x, ctx):
                return self.down(self.up(self.norm(x)))

    with pytest.raises(UserError, match=r"mlp-gate needs the hook point blocks\.0\.mlp\.input"):
        validate_body(Mine, VARIANTS["tables"])


def test_refuse_unused_body_option():
    class ZeroInitialized(randombody.Transformer):
        options = {"gain": 1.0, "unused": 1}  # noqa: RUF012

        def __init__(self, config):
            super().__init__(config)
            self.gate = torch.nn.Parameter(torch.empty(1))

        def initializers(self):
            return {"gate": self.constant(0), **super().initializers()}

        def forward(self, x, ctx):
            return super().forward(x + self.options["gain"] * self.gate * x.sin(), ctx)

    settings = SMALL_TASK | {"architecture": ZeroInitialized, "body": "trained", "steps": 1}
    with pytest.raises(UserError, match="unused=2 has no effect"):
        randombody.train(**settings, body_options={"gain": 2.0, "unused": 2})
    model = randombody.train(**settings, body_options={"gain": 2.0, "unused": 1})
    assert model.network.body.options == {"gain": 2.0, "unused": 1}
