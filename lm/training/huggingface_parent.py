"""Load a decoder that transformers saved, for `--body-from` and `--embeddings-from`."""

import json
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lm.bodies import huggingface
from lm.errors import UserError
from lm.hub_client import use_download_client
from lm.machine import check_memory
from lm.model.body import Body
from lm.model.config import ModelConfig, Scales
from lm.model.context import ForwardContext
from lm.runs import CONFIG, report_read_errors
from lm.text.hub import is_hub_id

EMBEDDING_SCALE = 0.02  # of rows that the decoder lacks, such as an added end token


def is_pretrained(directory: Path) -> bool:
    """Return whether the directory holds a transformers model, as opposed to a run."""
    if not (directory / CONFIG).is_file():
        return False
    with report_read_errors(directory / CONFIG) as path:
        return "model_type" in json.loads(path.read_bytes())


@torch.no_grad()
def load_decoder(directory: Path, name: str) -> tuple[ModelConfig, dict[str, Tensor]]:
    """Return the body's config and weights. `directory` has the config.json of the model `name`."""
    architecture, settings, whole, missing = _load_causal_model(directory, name)
    model = whole.base_model
    _refuse_missing_weights(name, missing, whole.base_model_prefix)
    with huggingface.report_library_errors(name):
        embedding = model.get_input_embeddings()
        mlp_widths = (getattr(settings, key, None) for key in huggingface.MLP_WIDTH_KEYS)
        config = ModelConfig(
            vocab_size=1,  # only the body is loaded, so this and the context are placeholders
            context=1,
            width=embedding.embedding_dim,
            layers=settings.num_hidden_layers,
            heads=getattr(settings, "num_attention_heads", 1),
            mlp_width=next(filter(None, mlp_widths), 1),
            trained=("body",),
            architecture=architecture,
            matrices="normal",
            body_options=huggingface.get_options(settings),
        )
        x = Body.normal(1)("pretrained", torch.Size([1, 8, config.width]))
        expected = model(inputs_embeds=x).last_hidden_state
        embedding.weight.data = embedding.weight[:1].clone()
        body = huggingface.HuggingFaceBody(config).eval()
        body.model.load_state_dict(dict(model.named_parameters()), strict=False)
    if not torch.allclose(body(x, ForwardContext()), expected, atol=1e-3 * expected.abs().max()):
        raise UserError(f"{name} depends on values besides its weights, which a run cannot store.")
    return config, dict(body.named_parameters(prefix="body"))


@torch.no_grad()
def load_decoder_embeddings(directory: Path, name: str) -> tuple[ModelConfig, dict[str, Tensor]]:
    """Return a config with the embeddings' width and tying, and both matrices [vocab, width]."""
    _, _, whole, missing = _load_causal_model(directory, name)
    _refuse_missing_weights(name, missing)
    with huggingface.report_library_errors(name):
        embedding, unembedding = whole.get_input_embeddings(), whole.get_output_embeddings().weight
        tokens = embedding(torch.arange(embedding.num_embeddings))  # the layer may scale its rows
    vocab_size, width = tokens.shape
    if unembedding.shape[1] != width:
        raise UserError(f"The token embedding and unembedding of {name} have different widths.")
    config = ModelConfig(
        vocab_size=vocab_size,
        context=1,  # only the embeddings are loaded, so this and the body's shape are placeholders
        width=width,
        layers=0,
        heads=1,
        mlp_width=1,
        scales=Scales(EMBEDDING_SCALE, EMBEDDING_SCALE),
        tie_embeddings=tokens.equal(unembedding),
    )
    return config, {"tokens": tokens, "unembedding": unembedding.detach()}


def _load_causal_model(directory: Path, name: str) -> tuple[str, Any, Any, list[str]]:
    """Return the architecture, the library's config and model, and the missing weights' names."""
    saved = json.loads((directory / CONFIG).read_bytes())
    architecture = f"{huggingface.PREFIX}{saved['model_type']}"
    settings_class = huggingface.config_class(architecture)
    if saved.get("quantization_config"):
        raise UserError(f"{name} is quantised. Choose the model that it was made from.")
    auto_model = huggingface.import_transformers().AutoModelForCausalLM
    local_code = huggingface.LOCAL_CODE_ONLY
    with huggingface.report_library_errors(name), use_download_client():
        settings = settings_class.from_pretrained(directory)
        with torch.device("meta"):
            size = auto_model.from_config(settings, **local_code).num_parameters()
        check_memory(name, 4 * 4 * size, "Choose a smaller model.")  # checking it takes copies
        source = name if is_hub_id(name) else directory  # the library fetches any further shards
        whole, report = auto_model.from_pretrained(source, output_loading_info=True, **local_code)
    return architecture, settings, whole, list(report["missing_keys"])


def _refuse_missing_weights(name: str, missing_keys: list[str], prefix: str = "") -> None:
    if missing := [key for key in missing_keys if key.startswith(prefix)]:
        raise UserError(f"{name} has no weight {min(missing)}.")  # it was drawn at random
