"""Export a story model, frozen weights included, as a GPT-2 that transformers can load."""

import json
import shutil
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save
from torch import Tensor

from lm.bodies.huggingface import import_transformers
from lm.card import escape_markdown, format_metadata, front_matter
from lm.errors import UserError
from lm.files import create_output_dir
from lm.model.config import ModelConfig
from lm.model.lora import merge_weight
from lm.model.network import Network
from lm.serialization import to_plain_data
from lm.sharing import redact_record
from lm.stories.model import StoryModel

MODELING_FILE = Path(__file__).with_name("modeling_randombody.py")
EXAMPLE_PROMPT, EXAMPLE_TOKENS = "Once upon a time", 100
MODEL_CARD = """{header}
# {name}

A randombody story model. {title}.

```python
from transformers import AutoModelForCausalLM, AutoTokenizer

{loading}
story = model.generate(**tokenizer({prompt!r}, return_tensors="pt"), max_new_tokens={length})
print(tokenizer.decode(story[0], skip_special_tokens=True))
```

{metadata}
"""
# Each layer of a GPT-2 block, and the `Network` layers whose weights it concatenates.
BLOCK_LAYERS = {
    "ln_1": ("attention.norm",),
    "attn.c_attn": ("attention.query", "attention.key", "attention.value"),
    "attn.c_proj": ("attention.out",),
    "ln_2": ("mlp.norm",),
    "mlp.c_fc": ("mlp.up",),
    "mlp.c_proj": ("mlp.down",),
}


def map_gpt2_layer_names(layers: int) -> dict[str, list[str]]:
    """Map each layer name in a GPT-2 body to the names of the matching `Network` layers."""
    return {
        f"h.{index}.{gpt2_name}": [f"body.blocks.{index}.{name}" for name in source_names]
        for index in range(layers)
        for gpt2_name, source_names in BLOCK_LAYERS.items()
    } | {"ln_f": ["body.norm"]}


def require_exportable(config: ModelConfig) -> None:
    if (kind := config.architecture) != "transformer":
        raise UserError(f"Only a transformer is exported, and this model's body is {kind}.")


def export(model: StoryModel, directory: Path, public_models: Collection[str] = ()) -> str:
    """Write the model to a new directory, and return the Python code that loads it.

    The card names a parent model only if it is on the Hub or in `public_models`.
    """
    record = redact_record(model.run.record, public_models)
    network, tokenizer = model.network, model.tokenizer
    special_tokens = dict.fromkeys(["bos_token", "eos_token", "pad_token"], tokenizer.end_text)
    special_ids = {f"{name}_id": tokenizer.end for name in special_tokens}
    json_files = {
        "config.json": make_gpt2_config(network.config) | special_ids,
        "generation_config.json": special_ids | {"use_cache": True},
        "tokenizer_config.json": {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "model_max_length": network.config.context,
            "model_input_names": ["input_ids", "attention_mask"],
            "padding_side": "left",
            "split_special_tokens": True,
            "clean_up_tokenization_spaces": False,
            **special_tokens,
        },
    }
    trust_argument = ", trust_remote_code=True" if needs_custom_code(network.config) else ""

    def format_loading_code(path: str) -> str:
        return (
            f"tokenizer = AutoTokenizer.from_pretrained({path!r}{trust_argument})\n"
            f"model = AutoModelForCausalLM.from_pretrained({path!r}{trust_argument})"
        )

    with create_output_dir(directory):
        for name, fields in json_files.items():
            (directory / name).write_text(json.dumps(fields, indent=2) + "\n", "utf-8")
        (directory / "tokenizer.json").write_text(tokenizer.to_export_json(), "utf-8")
        (directory / "model.safetensors").write_bytes(
            save(convert_weights(network), {"format": "pt"})
        )
        shutil.copyfile(MODELING_FILE, directory / MODELING_FILE.name)
        _check_same_logits(network, directory)
        name = directory.resolve().name
        prompt, length = _fit_example(model)
        card = MODEL_CARD.format(
            header=front_matter(record, "transformers"),
            name=escape_markdown(name),
            title=escape_markdown(model.title),
            loading=format_loading_code(name),
            prompt=prompt,
            length=length,
            metadata=format_metadata(record, network),
        )
        (directory / "README.md").write_text(card, "utf-8")
    return format_loading_code(str(directory))


@torch.no_grad()
def _check_same_logits(network: Network, directory: Path) -> None:
    """Reject an export that transformers does not load as this model, over a full context."""
    base_class = import_transformers().GPT2LMHeadModel
    from lm.export.modeling_randombody import RandomBodyForCausalLM

    model_class = RandomBodyForCausalLM if needs_custom_code(network.config) else base_class
    tokens = network.full_context_tokens()
    expected, exported = network(tokens), model_class.from_pretrained(directory)(tokens).logits
    if not (max_error := (exported - expected).abs().max()) <= 1e-3 * expected.abs().max():
        raise UserError(
            f"The export's logits differ from the model's by up to {max_error:.3g}, so it was not "
            f"kept. The model does something that GPT-2 and {MODELING_FILE.name} do not."
        )


def _fit_example(model: StoryModel) -> tuple[str, int]:
    """Return a prompt for the card's example, and a number of new tokens that fits the context."""
    context = model.network.config.context
    with suppress(UserError):  # an external tokenizer may be unable to encode the prompt
        if (capacity := context - 1 - len(model.tokenizer.encode(EXAMPLE_PROMPT))) > 0:
            return EXAMPLE_PROMPT, min(EXAMPLE_TOKENS, capacity)
    return "", min(EXAMPLE_TOKENS, context - 1)


def needs_custom_code(config: ModelConfig) -> bool:
    """Return whether the model has ALiBi, an induction head or tables, which GPT-2 lacks."""
    return bool(config.alibi_slopes or config.induction_head or config.tables)


def make_gpt2_config(config: ModelConfig) -> dict[str, Any]:
    base_config = {
        "model_type": "gpt2",
        "architectures": ["GPT2LMHeadModel"],
        "vocab_size": config.vocab_size,
        "n_positions": config.context,
        "n_embd": config.width,
        "n_inner": config.mlp_width,
        "n_layer": config.layers,
        "n_head": config.heads,
        "activation_function": {"gelu": "gelu", "gelu-tanh": "gelu_new"}[config.activation],
        "tie_word_embeddings": False,
        "dtype": "float32",
        **dict.fromkeys(["attn_pdrop", "embd_pdrop", "resid_pdrop"], config.dropout),
    }
    if not needs_custom_code(config):
        return base_config | {
            "use_cache": False,  # with a cache, GPT-2 does not separate packed texts
            # This optional subclass is loaded only with trust_remote_code=True.
            "auto_map": {
                "AutoModelForCausalLM": f"{MODELING_FILE.stem}.SingleStartGPT2LMHeadModel"
            },
        }
    # Without its own model type, transformers would silently load it as a plain GPT-2.
    return base_config | {
        "model_type": "randombody",
        "architectures": ["RandomBodyForCausalLM"],
        "alibi_slopes": config.alibi_slopes,
        "learned_positions": config.learned_positions,
        "copying_head": config.induction_head and to_plain_data(config.induction_head),
        "tables": {
            name: {"rows": rows, **spec._asdict()}
            for name, (_, spec, rows) in config.table_layout.items()
        },
        "n_layer": config.layers + bool(config.tables),  # the cache's last layer holds token ids
        "auto_map": {
            "AutoConfig": f"{MODELING_FILE.stem}.RandomBodyConfig",
            "AutoModel": f"{MODELING_FILE.stem}.RandomBodyModel",
            "AutoModelForCausalLM": f"{MODELING_FILE.stem}.RandomBodyForCausalLM",
        },
    }


def convert_weights(network: Network) -> dict[str, Tensor]:
    """Return GPT-2's state dict: matrices as (in, out), and any missing bias or gain filled in.

    Low-rank and tied embeddings become untied matrices of full width.
    """
    config, matrices = network.config, network.compute_dense_matrices()
    no_positions = torch.zeros(config.context, config.width)
    weights: dict[str, Tensor] = {
        "transformer.wte.weight": matrices["tokens"],
        "transformer.wpe.weight": matrices.get("positions", no_positions),
        "lm_head.weight": matrices["unembedding"],
        **{f"transformer.tables.{name}.weight": table for name, table in network.tables.items()},
    }
    for gpt2_name, source_names in map_gpt2_layer_names(config.layers).items():
        layers: list[Any] = [network.get_submodule(name) for name in source_names]
        parts = [
            torch.ones(config.width) if layer.weight is None else merge_weight(layer)
            for layer in layers
        ]
        weight = torch.cat(parts).t()
        size = weight.shape[-1]
        biases = [layer.bias for layer in layers if layer.bias is not None]
        weights[f"transformer.{gpt2_name}.weight"] = weight
        weights[f"transformer.{gpt2_name}.bias"] = torch.cat(biases or [torch.zeros(size)])
    return {name: weight.detach().contiguous() for name, weight in weights.items()}
