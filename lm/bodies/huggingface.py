"""Any decoder of the transformers library as a body: `--architecture hf-TYPE`.

`config.body_options` holds the type's whole configuration, and a run stores every weight, so
neither depends on the defaults or the random draws of a later version of the library.
"""

import copy
import inspect
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import fields, replace
from functools import partial
from typing import Any, override

import torch
from torch import Tensor, nn

from lm.bodies.huggingface_defaults import derive_defaults
from lm.errors import UserError, get_first_line
from lm.model import seeded
from lm.model.body import Body, Initializer, refuse_unknown_options
from lm.model.config import ModelConfig, Scales
from lm.model.context import ForwardContext

PREFIX = "hf-"
MLP_WIDTH_KEYS = (
    *("intermediate_size", "n_inner", "ffn_dim", "ffn_hidden_size", "dff"),
    *("moe_intermediate_size", "shared_expert_intermediate_size"),
)
PART_CLASSES = {"attention": "Attention$", "mlp": "MLP$|MoeBlock$", "norms": "Norm$"}
ATTENTION_DROPOUT_KEYS = ("attn_pdrop", "attention_dropout")
RESIDUAL_DROPOUT_KEYS = (
    *("resid_pdrop", "resid_dropout", "residual_dropout", "hidden_dropout", "dropout"),
)
SUBLAYER_CLASSES = "Attention$|Mixer$|MLP$|MoeBlock$"
# Our embeddings replace the model's own, which keeps one unused row.
NO_VOCABULARY = {"vocab_size": 1} | {f"{name}_token_id": None for name in ("pad", "bos", "eos")}
# Other implementations may be kernels that the library would download and run.
LOCAL_CODE_ONLY = {
    "trust_remote_code": False,
    "attn_implementation": "eager",
    "experts_implementation": "eager",
    "dtype": torch.float32,
}

_current_context = ContextVar[ForwardContext]("ctx")  # for the hooks on the library's layers


class HuggingFaceBody(Body):
    stores_weights = True

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        self.description = config.architecture.removeprefix(PREFIX)
        keys = get_config_keys(config.architecture)
        with report_library_errors(config.architecture), torch.random.fork_rng(devices=[]):
            seed = seeded.integers(f"{config.effective_body_seed}/body", 1, 2**62)
            torch.default_generator.manual_seed(int(seed[0]))
            # A run directory may come from anyone, so it can set only the keys of the architecture.
            values = {key: x for key, x in copy.deepcopy(self.options).items() if key in keys}
            for key in (*ATTENTION_DROPOUT_KEYS, *RESIDUAL_DROPOUT_KEYS):
                if config.dropout and key in keys:  # a rate in --body-options takes precedence
                    values[key] = values.get(key) or config.dropout
            settings = config_class(config.architecture)(**values)
            self.model = import_transformers().AutoModel.from_config(settings, **LOCAL_CODE_ONLY)
        if config.dropout and hasattr(self.model, "emb_dropout"):
            self.model.emb_dropout.p = 0.0  # GPT-NeoX would repeat the dropout of our embeddings
        if config.context > (limit := getattr(settings, "max_position_embeddings", 0)) > 0:
            raise UserError(f"This body reads up to {limit:,} tokens, not {config.context:,}.")

        self.arguments = set(inspect.signature(self.model.forward).parameters)
        self.cache_name = next((name for name in ("cache", "state") if name in self.arguments), "")
        self.uses_cache = bool(self.cache_name)
        for layer in self.model.modules():
            if isinstance(layer, import_transformers().Conv1D):  # GPT-2's linear layer, for LoRA
                layer.in_features, layer.out_features = layer.weight.shape
        self.layers_path = self._find_layers()
        for index, layer in enumerate(self.model.get_submodule(self.layers_path)):
            layer.register_forward_hook(partial(self._expose_output, f"blocks.{index}.residual"))
            if config.dropout and set(keys).isdisjoint(RESIDUAL_DROPOUT_KEYS):
                for sublayer in layer.children():
                    if re.search(SUBLAYER_CLASSES, type(sublayer).__name__):
                        sublayer.register_forward_hook(_apply_output_dropout)

    @override
    def forward(self, x: Tensor, ctx: ForwardContext) -> Tensor:
        inputs: dict[str, Any] = {"inputs_embeds": x.float(), "use_cache": ctx.cache is not None}
        if ctx.cache:
            inputs[self.cache_name] = ctx.cache.states.get(self)
        if ctx.documents is not None and "position_ids" in self.arguments:
            inputs["position_ids"] = _get_document_positions(ctx.documents)
        token = _current_context.set(ctx)
        try:
            with report_library_errors(self.config.architecture):
                outputs = self.model(**inputs, output_attentions=bool(ctx.is_observed))
        finally:
            _current_context.reset(token)
        if ctx.cache:
            ctx.cache.states[self] = outputs.get(self.cache_name)
        for weights in outputs.get("attentions") or ():
            ctx.record_attention(weights)
        return outputs.last_hidden_state

    @override
    def initializers(self) -> dict[str, Initializer]:
        """Each weight keeps the value that the library gave it."""
        return {"*": lambda key, _: self.get_parameter(key.partition("/body.")[2]).data}

    @override
    def parts(self) -> dict[str, tuple[str, ...]]:
        classes = {name: type(module).__name__ for name, module in self.named_modules()}
        parts = {
            part: tuple(f"{name}.*" for name in classes if re.search(pattern, classes[name]))
            for part, pattern in PART_CLASSES.items()
        }
        layers = range(self.config.layers)
        return parts | {f"blocks.{n}": (f"model.{self.layers_path}.{n}.*",) for n in layers}

    @override
    def final_norm(self, x: Tensor) -> Tensor:
        return x if self._find_output_projection() else self._apply_last_norm(x)

    def _apply_last_norm(self, x: Tensor) -> Tensor:
        norms = [module for module in self._list_outer_modules() if "Norm" in type(module).__name__]
        return norms[-1](x) if norms else x

    def _list_outer_modules(self) -> list[nn.Module]:
        return [m for name, m in self.model.named_modules() if self.layers_path not in name]

    def _find_output_projection(self) -> nn.Linear | None:
        """Return the linear map from the layers' width to `config.width`, if the two differ."""
        if (hidden_size := self.model.config.hidden_size) == self.config.width:
            return None
        shape = (self.config.width, hidden_size)
        layers = (m for m in self._list_outer_modules() if isinstance(m, nn.Linear))
        return next((layer for layer in layers if layer.weight.shape == shape), None)

    def _expose_output(self, name: str, layer: nn.Module, inputs: Any, output: Any) -> Any:
        ctx = _current_context.get(ForwardContext())
        x = ctx.hook_point(name, output if torch.is_tensor(output) else output[0])
        if ctx.is_observed and (projection := self._find_output_projection()):
            ctx.record_layer(projection(self._apply_last_norm(x)))  # `trace.hidden` has one width
        return x if torch.is_tensor(output) else (x, *output[1:])

    def _find_layers(self) -> str:
        for name, module in self.model.named_modules():
            if isinstance(module, nn.ModuleList) and len(module) == self.config.layers:
                return name
        raise UserError(f"{self.config.architecture} has no list of {self.config.layers} layers.")

    @classmethod
    @override
    def configure(cls, config: ModelConfig) -> ModelConfig:
        scales = Scales(config.scales.embedding, config.scales.unembedding)
        return replace(super().configure(config), scales=scales, matrices="normal")

    @classmethod
    @override
    def paper_config(cls, config: ModelConfig) -> ModelConfig:
        return replace(config, scales=config.as_gpt2().scales)  # `configure` keeps the embeddings'

    @classmethod
    @override
    def resolve_options(cls, config: ModelConfig) -> ModelConfig:
        """Complete the type's configuration from our shape. It has no dropout unless asked."""
        name, keys = config.architecture, get_config_keys(config.architecture)
        settings_class = config_class(name)

        def filter_keys(values: dict[str, Any]) -> dict[str, Any]:
            renamed = {settings_class.attribute_map.get(key, key): x for key, x in values.items()}
            return {key: x for key, x in renamed.items() if key in keys}

        shape = filter_keys({"hidden_size": config.width, "num_hidden_layers": config.layers})
        if len(shape) < 2:
            raise UserError(
                f"{name} has no width and depth of its own. Name its text model's type."
            )
        heads = filter_keys({"num_attention_heads": config.heads})
        mlp = filter_keys(dict.fromkeys(MLP_WIDTH_KEYS, config.mlp_width))
        fixed = shape | heads | mlp | filter_keys(NO_VOCABULARY)
        if clash := filter_keys(config.body_options).keys() & fixed.keys():
            raise UserError(
                f"--body-options cannot set {min(clash)}: our flags and data decide it."
            )
        refuse_unknown_options(config, [key for key in keys if key not in fixed])
        if heads and config.width % config.heads:
            raise UserError(f"--width {config.width} must be a multiple of --heads {config.heads}.")

        with report_library_errors(name):
            stock = settings_class()
            defaults = derive_defaults(config, stock, has_attention_heads=bool(heads))
            overrides = {  # the library refuses 1 in place of 1.0
                key: float(x) if type(x) is int and type(getattr(stock, key)) is float else x
                for key, x in config.body_options.items()
            }
            settings = settings_class(**filter_keys(defaults) | fixed | overrides)
        return replace(
            config,
            heads=config.heads if heads else 1,
            mlp_width=config.mlp_width if mlp else 1,
            body_options=get_options(settings) | overrides,
        )


def get_options(settings: Any) -> dict[str, Any]:
    """Return a configuration of the library as a body's options, without vocabulary or dropout."""
    keys, values = get_config_keys(PREFIX + settings.model_type), settings.to_dict() | NO_VOCABULARY
    values |= {key: 0.0 for key, x in values.items() if "drop" in key and isinstance(x, float)}
    return json.loads(json.dumps({key: x for key, x in values.items() if key in keys}))


def import_transformers() -> Any:
    try:
        import transformers
    except ImportError as error:
        raise UserError(
            "This needs the transformers extra: in a checkout, pip install '.[transformers]'"
        ) from error
    return transformers


def config_class(architecture: str) -> Any:
    transformers, model_type = import_transformers(), architecture.removeprefix(PREFIX)
    if model_type not in transformers.CONFIG_MAPPING:
        raise UserError(
            f"transformers has no model type {model_type!r}, and remote code is never run. It has "
            "llama, gpt2 and mamba, for example."
        )
    settings_class = transformers.CONFIG_MAPPING[model_type]
    is_decoder = settings_class in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    if not is_decoder or settings_class in transformers.MODEL_FOR_MASKED_LM_MAPPING:
        raise UserError(f"{model_type} is not a decoder-only language model, which a body must be.")
    return settings_class


def get_config_keys(architecture: str) -> list[str]:
    """Return the keys that describe this type of model, without those that every type has."""
    common = {field.name for field in fields(import_transformers().PreTrainedConfig)}
    common |= {"use_cache", "tie_word_embeddings"}  # these would have no effect
    return [field.name for field in fields(config_class(architecture)) if field.name not in common]


@contextmanager
def report_library_errors(name: str) -> Iterator[None]:
    try:
        yield
    except (UserError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # the library's errors share no base class
        cause = error.__cause__ or error
        raise UserError(
            f"transformers cannot run {name} as a body, with this shape and these --body-options: "
            f"{type(cause).__name__}: {get_first_line(cause)}."
        ) from error


def _apply_output_dropout(sublayer: nn.Module, inputs: Any, output: Any) -> Any:
    """Apply `--dropout` to a sublayer's output, for a type with no `RESIDUAL_DROPOUT_KEYS`."""
    apply_dropout = _current_context.get(ForwardContext()).apply_dropout
    if torch.is_tensor(output):
        return apply_dropout(output)
    return (apply_dropout(output[0]), *output[1:])


def _get_document_positions(documents: Tensor) -> Tensor:
    """Count from 0 in each document, which most types take as a border that attention respects."""
    indices = torch.arange(documents.shape[1], device=documents.device).expand_as(documents)
    return indices - (indices * (documents != documents.roll(1, 1))).cummax(1).values
