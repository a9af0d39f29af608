from dataclasses import replace

import pytest
import torch

from lm.bodies.transformer import Transformer
from lm.errors import UserError
from lm.model.cache import Cache
from lm.model.config import Scales
from lm.model.context import ForwardContext
from lm.model.decoding import decode_greedily
from tests.support import CONFIG, EVERYTHING, VARIANTS, network, tokens

each_variant = pytest.mark.parametrize("config", VARIANTS.values(), ids=VARIANTS)


def convert_to_gpt2(ours):
    from transformers import GPT2Config, GPT2LMHeadModel

    c = ours.config
    theirs = GPT2LMHeadModel(
        GPT2Config(
            vocab_size=c.vocab_size,
            n_positions=c.context,
            n_embd=c.width,
            n_layer=c.layers,
            n_head=c.heads,
            tie_word_embeddings=False,
            bos_token_id=0,
            eos_token_id=0,
        )
    ).eval()

    def put(target, *sources):
        if sources[0].weight is not None:
            target.weight.data = torch.cat([source.weight for source in sources]).t()
        if sources[0].bias is not None:
            target.bias.data = torch.cat([source.bias for source in sources])

    theirs.transformer.wte.weight.data = ours.tokens
    theirs.transformer.wpe.weight.data = ours.positions
    theirs.lm_head.weight.data = ours.unembedding
    put(theirs.transformer.ln_f, ours.body.norm)
    for their, our in zip(theirs.transformer.h, ours.body.blocks, strict=True):
        put(their.ln_1, our.attention.norm)
        put(their.attn.c_attn, our.attention.query, our.attention.key, our.attention.value)
        put(their.attn.c_proj, our.attention.out)
        put(their.ln_2, our.mlp.norm)
        put(their.mlp.c_fc, our.mlp.up)
        put(their.mlp.c_proj, our.mlp.down)
    return theirs


@pytest.mark.parametrize("config", [CONFIG.as_gpt2(), VARIANTS["paper"]], ids=["random", "trained"])
def test_paper_recipe_matches_gpt2(config):
    ours = network(config)
    torch.manual_seed(0)
    for weight in ours.parameters():  # at the paper's small scale a mistake could hide
        weight.data += 0.3 * torch.randn_like(weight)
    text = tokens(3, 16)
    torch.testing.assert_close(ours(text), convert_to_gpt2(ours)(text).logits, atol=2e-5, rtol=1e-4)


def test_paper_recipe_scales():
    ours = network(replace(CONFIG, width=128, layers=2).as_gpt2())
    for name, weight in ours.named_parameters():
        expected = 0.01 if name.endswith(("out.weight", "down.weight")) else 0.02
        assert weight.detach().std() == pytest.approx(expected, rel=0.06), name


@each_variant
def test_cached_logits_equal_uncached(config):
    model, text, cache = network(config), tokens(2, 16), Cache(16)
    with torch.no_grad():
        pieces = [model(piece, cache=cache) for piece in text.split([5, 1, 1, 9], 1)]
    torch.testing.assert_close(torch.cat(pieces, 1), model(text))


@each_variant
def test_causal_mask(config):
    model, text = network(config), tokens(2, 16)
    torch.testing.assert_close(model(text)[:, :9], model(text[:, :9]))


@each_variant
def test_optimizations_preserve_logits_and_gradients(config):
    model, text = network(config, trained=EVERYTHING + config.tables), tokens(4, 16, below=2)
    at = torch.tensor([[0, 3], [15, 2], [7, 8], [1, 9]])
    plain = model(text)[torch.arange(4)[:, None], at]
    quick = model.train()(text, at)
    torch.testing.assert_close(quick, plain)
    gradients = [
        torch.autograd.grad(x.square().sum(), [*model.parameters()]) for x in (quick, plain)
    ]
    torch.testing.assert_close(*gradients, atol=1e-5, rtol=1e-4)


def test_no_token_deduplication_after_modification():
    model, text, offsets = network(), tokens(4, 16, below=2), torch.arange(4.0)[:, None, None]
    model.body.register_forward_pre_hook(lambda _, x: (x[0] + offsets * x[0].square(), x[1]))
    torch.testing.assert_close(model.train()(text), model.eval()(text))


@pytest.mark.parametrize("variant", ["alibi", "induction"])
def test_document_mask(variant):
    model, text = network(VARIANTS[variant]), tokens(1, 16)
    together = model.features(text, ForwardContext(documents=(torch.arange(16) >= 6)[None]))
    torch.testing.assert_close(together[:, 6:], model.features(text[:, 6:], ForwardContext()))


def test_bf16_preserves_body():
    model, text = network(), tokens(2, 16)
    digest, logits = model.frozen_digest(), model(text)
    model.cast_frozen_weights(torch.bfloat16)
    assert {weight.dtype for weight in model.body.parameters()} == {torch.bfloat16}
    assert model.frozen_digest() == digest
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(model(text).float(), logits, atol=0.01, rtol=0)


def test_reject_invalid_shape():
    with pytest.raises(UserError, match="--width 16 must be a multiple of --heads 3"):
        Transformer.configure(replace(CONFIG, heads=3))


def test_alibi_with_position_ids():
    model = network(VARIANTS["alibi"], scales=Scales(query_key=0))
    ids = torch.tensor([[0, 1, 2, 1, 2, 1]])
    pattern = model.trace(tokens(1, 6), ids)[1].attention[0][0, 0]  # this head's slope is 1
    expected = torch.tensor([-1, 0, -torch.inf, 0, -torch.inf, 0]).softmax(0)
    torch.testing.assert_close(pattern[-1], expected)


@pytest.mark.parametrize("variant", ["tuned", "alibi"])
def test_decoding_with_position_ids(variant):
    model, prompts = network(VARIANTS[variant]), tokens(2, 4)
    ids = torch.tensor([[0, 1, 2, 3, 1, 2], [0, 1, 1, 2, 1, 2]])
    logits = torch.stack([*decode_greedily(model, prompts, 3, ids)], 1)
    text = torch.cat([prompts, logits.argmax(2)[:, :2]], 1)
    torch.testing.assert_close(logits, model(text, position_ids=ids)[:, 3:])
    assert not torch.allclose(logits, model(text)[:, 3:], atol=1e-4)
