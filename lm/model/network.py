"""The network: embeddings, then a body, then the unembedding."""

import hashlib
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import NamedTuple

import torch
from torch import Tensor, nn

from lm.bodies import BODIES
from lm.errors import UserError
from lm.model import lora, seeded
from lm.model.body import Body
from lm.model.cache import Cache
from lm.model.config import EMBEDDING_PARTS, EMBEDDINGS, ModelConfig
from lm.model.context import ForwardContext
from lm.model.embeddings import Embeddings
from lm.model.hooks import Hook, Recording, get_interventions
from lm.model.table_specs import TABLES
from lm.model.tables import LookupTables, is_table

PROBE_LENGTH, MAX_COMPARED_LENGTH = 256, 4096


class ParameterCount(NamedTuple):
    name: str  # "tokens", "positions", "basis", one of TABLES, "body", "lora" or "unembedding"
    size: int
    trained: bool


class Network(Embeddings):
    """A next-token model in which only the parts named in `config.trained` require gradients.

    Any weight that is not in `weights` is initialised from the seed. `body` is the class of a
    body that is not built in.
    """

    def __init__(
        self,
        config: ModelConfig,
        weights: Mapping[str, Tensor] | None = None,
        body: type[Body] | None = None,
    ) -> None:
        super().__init__(config)
        self.tables = LookupTables(config)  # most models have none
        self.body = (body or BODIES[config.architecture])(config)
        if config.lora_rank:
            self._add_lora()

        weights, trained = weights or {}, self.parameter_names(config.trained)
        for name, weight in self.named_parameters():
            value = weights[name] if name in weights else self._initialize(name, weight.shape)
            if value.shape != weight.shape:
                raise ValueError("the weights do not have the shapes that the config describes")
            weight.data.copy_(value)
            weight.requires_grad_(name in trained)  # this is what freezes the body

    def forward(
        self,
        tokens: Tensor,
        output_positions: Tensor | None = None,
        cache: Cache | None = None,
        position_ids: Tensor | None = None,
    ) -> Tensor:
        """Map token ids [batch, time] to next-token logits [batch, time or outputs, vocab]."""
        ctx = ForwardContext(
            output_positions,
            cache=cache,
            position_ids=position_ids,
            interventions=get_interventions(self),
        )
        return self.unembed(self.features(tokens, ctx))

    def features(self, tokens: Tensor, ctx: ForwardContext) -> Tensor:
        """Run the embeddings and the body, giving [batch, time or outputs, width]."""
        # The ids are 0, 1, 2, ... unless the task assigns others, and cover any cached tokens too.
        position_ids = ctx.positions(tokens) if ctx.position_ids is None else ctx.position_ids
        if self.positions is not None and ctx.position_ids is not None:
            ctx = replace(ctx, position_ids=None)  # they only index `positions`, not the bias
        if self.training and self.config.dropout:
            ctx = replace(ctx, dropout=self.config.dropout)
        if self.tables:
            ctx = replace(ctx, tables=self.tables.hook(tokens, ctx))
        x = self.embed(tokens, position_ids[:, ctx.past_length :], ctx)
        x = ctx.hook_point("embedding", x)
        # The body may skip the positions that need no logits, unless a hook must see them all.
        if self.body.selects_outputs and not (ctx.tables or ctx.is_observed):
            x = self.body(x, ctx)
        else:
            x = ctx.select(self.body(x, replace(ctx, output_positions=None)))
        if ctx.interventions and not x.isfinite().all():
            raise UserError("The intervention made the activations overflow. Scale it down.")
        if ctx.cache is not None:
            ctx.cache.length += tokens.shape[1]
        return x

    def trace(
        self,
        tokens: Tensor,
        position_ids: Tensor | None = None,
        observer: Hook | None = None,
        gradients: bool = False,
    ) -> tuple[Tensor, Recording]:
        """Return the logits together with the hidden states and attention weights."""
        recording = Recording()
        position_ids = None if position_ids is None else position_ids.to(self.device)
        observers = (observer, recording) if observer else (recording,)
        ctx = ForwardContext(
            position_ids=position_ids, interventions=get_interventions(self), observers=observers
        )
        with torch.set_grad_enabled(gradients):
            x = self.features(tokens.to(self.device), ctx)
            if self.config.layers and len(recording.hidden) == 1:  # the body recorded nothing
                ctx.record_layer(x)
            return self.unembed(x), recording

    @torch.no_grad()
    def probe(self) -> Tensor:
        """Return a few numbers that depend on the whole computation, to detect a change in it."""
        length, was_training = min(self.config.context, PROBE_LENGTH), self.training
        tokens = torch.from_numpy(seeded.integers("probe", length, self.config.vocab_size))
        logits = self.eval()(tokens[None].to(self.device))[0].float().cpu()
        self.train(was_training)
        projected = logits @ seeded.normal("probe", self.config.vocab_size, 1, 1)
        return torch.stack([chunk.mean() for chunk in projected.chunk(16)])

    def full_context_tokens(self) -> Tensor:
        """Return random tokens [1, context] on which to compare a copy of the model with it.

        They end by repeating their start, so that an induction head reads from far back too.
        """
        length = min(self.config.context, MAX_COMPARED_LENGTH)
        tokens = torch.from_numpy(seeded.integers("copy", length, self.config.vocab_size))
        repeated = min(8, length // 2)
        tokens[-repeated:] = tokens[:repeated]
        return tokens[None]

    @property
    def device(self) -> torch.device:
        return self.tokens.device

    @torch.no_grad()
    def draws_random_numbers(self) -> bool:
        """Return whether a training pass uses torch's global generator, as dropout does."""
        state = torch.get_rng_state()
        self.train().features(torch.zeros(1, 1, dtype=torch.int64), ForwardContext())
        return not torch.get_rng_state().equal(state)

    def parameter_names(self, parts: Iterable[str]) -> set[str]:
        """Return the names of the parameters in these parts, such as "tokens" or "mlp"."""
        names = [name for name, _ in self.named_parameters()]
        body_patterns = {"body": ("*",), "lora": ("*.lora_?",), **self.body.parts()}
        found = set()
        for part in parts:
            if part in EMBEDDING_PARTS or part.startswith(("body.", "tables.")):
                patterns = [part]
            elif part in TABLES:
                tables = self.tables.layout.items()
                patterns = [f"tables.{name}" for name, table in tables if table.part == part]
            else:  # a named part of the body, or the path of a submodule or weight in it
                patterns = [f"body.{p}" for p in body_patterns.get(part, (part, f"{part}.*"))]
            matches = {name for name in names if any(fnmatchcase(name, p) for p in patterns)}
            if not matches and part not in (*EMBEDDING_PARTS, "body"):
                choices = [*EMBEDDINGS, *self.config.tables, "body", *self.body.parts()]
                others = ", ".join(choice for choice in dict.fromkeys(choices) if choice != part)
                raise UserError(f"This body has no weights in {part!r}. Choose among {others}.")
            found |= matches
        return found

    def trained_weights(self) -> dict[str, nn.Parameter]:
        return {name: weight for name, weight in self.named_parameters() if weight.requires_grad}

    def stored_weights(self) -> dict[str, nn.Parameter]:
        """Return the weights that a run directory must store, as the seed cannot reproduce them."""
        whole_body = ("body",) if self.body.stores_weights else ()
        stored = self.parameter_names((*self.config.trained, *self.config.inherited, *whole_body))
        return {name: weight for name, weight in self.named_parameters() if name in stored}

    def parameter_counts(self) -> list[ParameterCount]:
        """Count the trained and the frozen parameters of each part, from input to output."""
        order = ["tokens", "positions", "basis", *TABLES, "body", "lora", "unembedding"]
        sizes = Counter[tuple[int, bool]]()
        tables = {f"tables.{name}": table.part for name, table in self.tables.layout.items()}
        for name, weight in self.named_parameters():
            part = "lora" if ".lora_" in name else tables.get(name, name.partition(".")[0])
            sizes[order.index(part), weight.requires_grad] += weight.numel()
        return [
            ParameterCount(order[index], size, trained)
            for (index, trained), size in sorted(sizes.items())
        ]

    def cast_frozen_weights(self, dtype: torch.dtype) -> None:
        """Cast frozen matrices where that is lossless. Seeded weights are exact in bfloat16."""
        for weight in self.body.parameters():
            if not weight.requires_grad and weight.ndim > 1 and weight.to(dtype).eq(weight).all():
                weight.data = weight.data.to(dtype)

    def optimize_layout_for_decoding(self) -> None:
        """Store each matrix in column-major order, which is faster for one token at a time."""
        matrices = (layer.weight for layer in self.body.modules() if isinstance(layer, nn.Linear))
        for weight in (*matrices, self.tokens if self.unembedding is None else self.unembedding):
            weight.data = weight.data.T.contiguous().T

    def stored_digest(self) -> str:
        """Return a SHA-256 of the weights that a run directory stores."""
        return hash_tensors(self.stored_weights())

    def frozen_digest(self) -> str:
        """Return a SHA-256 of every frozen weight, including any frozen embedding matrix."""
        return hash_tensors(_get_frozen_weights(self.state_dict(keep_vars=True)))

    def body_digest(self) -> str:
        """Return a SHA-256 of the body's frozen weights, or of all of them if none is frozen."""
        tensors = self.body.state_dict(prefix="body.", keep_vars=True)
        return hash_tensors(_get_frozen_weights(tensors) or tensors)

    def _initialize(self, name: str, shape: torch.Size) -> Tensor:
        """Draw a weight from its own random stream, which depends on the seed and its name."""
        config = self.config
        if is_table(name):
            return torch.zeros(shape)
        if name in EMBEDDING_PARTS:
            return self.initialize_embedding(name, shape)
        method, short_name = f"{type(self.body).__name__}.initializers", name.removeprefix("body.")
        initializers = self.body.initializers()
        if not isinstance(initializers, Mapping) or not all(map(callable, initializers.values())):
            raise UserError(
                f'{method} must return a dict of initialisers, such as {{"*": self.matrix()}}.'
            )
        for pattern, initialize in (*lora.INITIALIZERS.items(), *initializers.items()):
            if fnmatchcase(short_name, pattern):
                try:
                    value = initialize(f"{config.effective_body_seed}/{name}", shape)
                except (TypeError, AttributeError):  # such as nn.init.zeros_, or self.matrix itself
                    value = None
                if not torch.is_tensor(value) or value.shape != shape:
                    raise UserError(
                        f"{method}[{pattern!r}] must map (key, shape) to a tensor of that shape, "
                        "as self.matrix(), self.normal(std) and self.constant(value) do."
                    )
                return value
        raise UserError(
            f"{method} does not say how {short_name} starts. Add a pattern that fits it."
        )

    def _add_lora(self) -> None:
        skipped = self.parameter_names(self.config.lora_skips)
        layers = [
            layer
            for name, layer in self.body.named_modules(prefix="body")
            if lora.is_linear(layer) and not any(other.startswith(f"{name}.") for other in skipped)
        ]
        if not layers:
            raise UserError(
                "--lora updates frozen linear layers, and this body has none, or all of them train."
            )
        for layer in layers:
            lora.add_lora(layer, self.config.lora_rank)


def _get_frozen_weights(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name: tensor for name, tensor in tensors.items() if not tensor.requires_grad}


def hash_tensors(tensors: Mapping[str, Tensor]) -> str:
    digest = hashlib.sha256()
    for name in sorted(tensors):
        digest.update(name.encode())
        digest.update(tensors[name].detach().float().cpu().numpy().astype("<f4").tobytes())
    return digest.hexdigest()
