"""Decoders of the transformers library as bodies, random and pretrained."""

import json
import os
import sys
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import randombody
from app.deploy.staging import UserContent, stage
from lm.model.context import ForwardContext
from lm.model.network import Network
from lm.training.body_checks import refuse_unused_body_options
from lm.training.checks import validate_body
from randombody import UserError
from synthetic.dataset import TaskDataset
from synthetic.options import TaskOptions
from tests.support import (
    SMALL_TASK,
    TINY_STORIES,
    assert_same_weights,
    crash_at,
    resolve_run,
    tokens,
)

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("small_test_sets")]
LLAMA = SMALL_TASK | {"architecture": "hf-llama", "steps": 4}
FROM_PARENT = SMALL_TASK | {"width": None, "heads": None, "steps": 2, "body_from": "parent"}
KEEP_STORIES_APART = "gemma2 gpt2 gpt_neo gpt_neox gptj llama mixtral olmo2 opt phi qwen3".split()  # noqa: SIM905


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def build(model_type, **options):
    flags = TaskOptions(task="dyck", architecture=f"hf-{model_type}", width=16, **options)
    return Network(resolve_run(flags)[0].model).eval()


def save_parent(model_type="gpt2", max_shard_size="1GB", **changes):
    torch.manual_seed(0)
    shape = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "vocab_size": 9}
    ids = {"bos_token_id": 0, "eos_token_id": 0}
    settings = transformers.AutoConfig.for_model(model_type, **shape, **ids, **changes)
    parent = transformers.AutoModelForCausalLM.from_config(settings).eval()
    for weight in parent.parameters():
        weight.data += 0.3 * torch.randn_like(weight)
    parent.save_pretrained("parent", max_shard_size=max_shard_size)
    return parent.base_model


def assert_same_outputs(model, theirs):
    trace = model.trace("3+4")
    expected = theirs(inputs_embeds=trace.hidden[:1], output_hidden_states=True)
    torch.testing.assert_close(trace.hidden[1], expected.hidden_states[1][0], atol=2e-3, rtol=1e-3)
    logits = expected.last_hidden_state[0] @ model.network.unembedding.T
    torch.testing.assert_close(trace.logits, logits, atol=2e-3, rtol=1e-3)


@pytest.mark.parametrize("model_type", [*KEEP_STORIES_APART, "mamba", "mamba2", "bloom"])
def test_model_types_and_story_isolation(model_type):
    network = build(model_type)
    validate_body(type(network.body), network.config)
    assert network.body.uses_cache
    logits, recording = network.trace(tokens(1, 5, below=3))
    assert len(recording.hidden) == 3
    lens = network.unembed(network.body.final_norm(recording.hidden[-1]))
    torch.testing.assert_close(lens, logits)

    x = torch.randn(1, 8, 16, generator=torch.Generator().manual_seed(0))
    packed = network.body(x, ForwardContext(documents=torch.tensor([[0] * 3 + [1] * 5])))
    alone = network.body(x[:, 3:], ForwardContext())
    assert torch.allclose(packed[:, 3:], alone, atol=1e-5) == (model_type in KEEP_STORIES_APART)


@pytest.mark.parametrize("model_type", ["gpt_neo", "gptj", "mamba2"])
def test_train_and_trace_with_default_options(model_type):
    model = randombody.train(**LLAMA | {"architecture": f"hf-{model_type}", "heads": None})
    model, config = randombody.load(model.run.directory), model.network.config
    trace = model.trace("3+4")
    assert len(trace.hidden) == config.layers + 1
    expected = model.network.body.model(inputs_embeds=trace.hidden[:1]).last_hidden_state[0]
    torch.testing.assert_close(trace.logits, model.network.unembed(expected))


@pytest.mark.parametrize("pre_norm", [False, True])
def test_trace_parent_with_projected_embeddings(pre_norm):
    parent = save_parent("opt", word_embed_proj_dim=8, ffn_dim=24, do_layer_norm_before=pre_norm)
    model = randombody.train(**FROM_PARENT)
    trace = model.trace("3+4", hooks="blocks.0.residual")
    expected = parent(inputs_embeds=trace.hidden[:1]).last_hidden_state[0]
    assert len(trace.hidden) == 3
    torch.testing.assert_close(model.network.body.final_norm(trace.hidden[-1]), expected)
    assert trace.activations["blocks.0.residual"].shape[-1] == 16


@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        ("qwen3", ("use_sliding_window=true", "sliding_window=2", "max_window_layers=0")),
        ("llama", ("attention_dropout=0.5", "rms_norm_eps=1e-5")),
        ("mixtral", ("router_aux_loss_coef=0.001", "num_local_experts=4")),  # 0.001 is the default
        ("mamba", ("state_size=4", "initializer_range=0.088")),
        ("mamba2", ("expand=3", "head_dim=4")),
    ],
)
def test_accept_effective_body_options(model_type, options):
    network = build(model_type, body_options=options)
    refuse_unused_body_options(type(network.body), network.config)


def test_accept_unused_option_of_pretrained_parent():
    save_parent("mixtral", intermediate_size=8, num_key_value_heads=2, router_aux_loss_coef=0.5)
    model = randombody.train(**FROM_PARENT, train=["unembedding", "mlp"], lora=2)
    assert model.network.config.body_options["router_aux_loss_coef"] == 0.5


def test_shape_options_and_seeded_init():
    options = ("num_local_experts=3", "initializer_range=1", "hidden_act=relu")
    network = build("mixtral", layers=3, heads=2, mlp_width=24, body_options=options)
    settings = network.body.model.config
    assert (settings.num_hidden_layers, settings.head_dim, settings.hidden_act) == (3, 8, "relu")
    experts = network.body.model.layers[2].mlp.experts.down_proj
    assert experts.shape == (3, 16, 24)
    assert experts.std().item() == pytest.approx(1, rel=0.1)
    digests = [build("llama", seed=seed).body_digest() for seed in (0, 0, 1)]
    assert digests[0] == digests[1] != digests[2]


@pytest.mark.parametrize("body", ["random", "trained"])
def test_resume_and_load_after_library_init_change(body, monkeypatch):
    whole = randombody.train(**LLAMA, body=body, out="whole")
    assert whole.network.config.body == body
    assert (whole.body_digest == Network(whole.network.config).body_digest()) == (body == "random")
    with crash_at(2, TaskDataset, monkeypatch):
        randombody.train(**LLAMA, body=body, out="resumed")
    monkeypatch.setattr("lm.bodies.huggingface.seeded.integers", init_differently())
    randombody.train(out="resumed", resume=True)
    assert_same_weights("whole", "resumed")
    assert randombody.load("whole").evaluate() == pytest.approx(whole.evaluate())


def init_differently():
    from lm.model.seeded import integers

    return lambda key, *sizes: integers(key.replace("/body", "/other"), *sizes)


@pytest.mark.parametrize("model_type", ["llama", "mamba"])
def test_cached_generation_matches_logits(model_type):
    shape = TINY_STORIES | {"heads": None, "steps": 3, "precision": "bf16"}
    model = randombody.train(**shape, architecture=f"hf-{model_type}")
    assert model.title == f"Random body, {model_type}"
    text = [model.tokenizer.end, *model.tokenizer.encode("One")]
    for _ in range(6):
        text.append(int(model.network(torch.tensor([text]))[0, -1].argmax()))
    written = model.generate(["One"], temperature=0, max_tokens=6)[0]
    assert model.tokenizer.decode(text[1:]).startswith("One" + written)
    with model.intervene(ablate="blocks.1.residual"):
        assert not model.trace("One").logits.any()
    assert model.network.body.model(inputs_embeds=torch.ones(1, 1, 16)).last_hidden_state.any()
    with pytest.raises(UserError, match="--without query-key has no effect"):
        randombody.train(**shape, architecture=f"hf-{model_type}", without=["query-key"])


def test_paper_embeddings_and_edited_state():
    model = randombody.train(
        **LLAMA, recipe="paper", body_options="rms_norm_eps=1e-5 mlp_bias=true"
    )
    assert model.network.config.scales.embedding == 0.02
    assert "query key" not in (model.run.directory / "README.md").read_text("utf-8")
    model.network.body.model.norm.weight.data += 1
    model.save("parent")
    child = randombody.train(**FROM_PARENT, body_options={"mlp_bias": True, "rms_norm_eps": 1e-5})
    assert child.title.startswith("Edited weights")


@pytest.mark.parametrize(
    ("model_type", "changes"),
    [("gpt2", {"scale_attn_by_inverse_layer_idx": True}), ("llama", {"intermediate_size": 24})],
)
def test_sharded_body_matches_transformers(model_type, changes):
    theirs = save_parent(model_type, max_shard_size="5KB", **changes)
    assert len(list(Path("parent").glob("*.safetensors"))) > 1
    model = randombody.train(**FROM_PARENT)
    Path("parent").rename("gone")
    assert model.title == f"Pretrained body, frozen, {model_type}"
    assert_same_outputs(randombody.load(model.run.directory), theirs)


def test_train_pretrained_parts_and_lora():
    save_parent()
    model = randombody.train(**FROM_PARENT, train=["unembedding", "mlp"], lora=2)
    trained = {name for name in model.network.trained_weights() if ".h.1." in name}
    assert {name.partition(".h.1.")[2] for name in trained} == {
        *(f"mlp.{layer}.{kind}" for layer in ("c_fc", "c_proj") for kind in ("weight", "bias")),
        *(f"attn.{layer}.lora_{half}" for layer in ("c_attn", "c_proj") for half in "ab"),
    }
    assert all(model.network.get_parameter(name).any() for name in trained)


@pytest.mark.skipif(not os.environ.get("RANDOMBODY_TEST_HUB"), reason="downloads 30 MB")
def test_load_pythia_from_hub(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    name = "EleutherAI/pythia-14m"
    model = randombody.train(**FROM_PARENT | {"body_from": name})
    assert_same_outputs(model, transformers.AutoModel.from_pretrained(name, dtype=torch.float32))


def test_reject_invalid_parent_without_running_code():
    save_parent(n_positions=20)
    with pytest.raises(UserError, match="reads up to 20 tokens"):
        randombody.train(**FROM_PARENT | {"task": "addition", "set": None})
    with pytest.raises(UserError, match="use --body-from"):
        randombody.train(**LLAMA, init_from="parent")
    weights = load_file("parent/model.safetensors")
    del weights["transformer.h.1.ln_1.bias"]
    save_file(weights, "parent/model.safetensors")
    with pytest.raises(UserError, match=r"has no weight transformer\.h\.1\.ln_1\.bias"):
        randombody.train(**FROM_PARENT)
    Path("parent/code.py").write_text("open('ran', 'w')")
    remote = {"model_type": "mine", "auto_map": {"AutoConfig": "code.A", "AutoModel": "code.B"}}
    Path("parent/config.json").write_text(json.dumps(remote))
    with pytest.raises(UserError, match="remote code is never run"):
        randombody.train(**FROM_PARENT)
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"architecture": "hf-bert"}, "bert is not a decoder-only"),
        ({"architecture": "hf-t5"}, "t5 is not a decoder-only"),
        ({"architecture": "hf-lama"}, "no model type 'lama'"),
        (
            {"architecture": "hf-gptj", "body_options": {"rotary_dim": 64}},
            "transformers cannot run hf-gptj as a body",
        ),
        (
            {"architecture": "hf-gpt_neo", "body_options": 'attention_types=[[["local"],9]]'},
            r"num_layers = \d`\. .*attention_types`\.$",
        ),
        (
            {"architecture": "hf-qwen3", "body_options": {"sliding_window": 2}},
            "sliding_window=2 has no effect",
        ),
        (
            {"architecture": "hf-mixtral", "body_options": {"router_aux_loss_coef": 0.5}},
            "router_aux_loss_coef=0.5 has no effect",
        ),
        (
            {"architecture": "hf-mistral", "body_options": {"sliding_window": 999}},
            "sliding_window=999 has no effect",
        ),
        ({"architecture": "hf-mixtral", "lora": 2}, "--lora cannot reach .*experts"),
        ({"architecture": "hf-mamba"}, "--heads has no effect"),
        ({"architecture": "hf-mamba", "heads": None, "mlp_width": 8}, "--mlp-width has no effect"),
        ({"body_options": {"rope_thta": 1}}, "no option 'rope_thta'. It has .*rope_parameters"),
        ({"body_options": {"attn_implementation": "a/b"}}, "no option 'attn_implementation'"),
        ({"body_options": {"hidden_size": 8}}, "cannot set hidden_size"),
        ({"body_options": {"initializer_range": "big"}}, "initializer_range"),
        ({"scales": {"query_key": 2}}, "--scales has no effect"),
        ({"heads": 3}, "must be a multiple of --heads"),
    ],
)
def test_reject_unsupported_options(changes, message):
    with pytest.raises(UserError, match=message) as refusal:
        randombody.train(**LLAMA | changes, out="run")
    assert "\n" not in str(refusal.value)
    assert not Path("run").exists()


def test_missing_extra_error_and_space_requirements(monkeypatch):
    randombody.train(**LLAMA, out="run")
    monkeypatch.setattr("app.deploy.staging.list_project_files", lambda *_: [])
    stage("me/space", UserContent(["run"]), Path("space"))
    assert "transformers==" in Path("space/requirements.txt").read_text()
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(UserError, match="needs the transformers extra"):
        randombody.load("run")
