"""The base class of loaded story models and task models: tracing, interventions and saving."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from numbers import Integral
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lm.errors import UserError
from lm.model.hooks import (
    RECORDED_ATTENTION,
    RECORDED_LAYER,
    Intervention,
    get_interventions,
    use_interventions,
)
from lm.runs import CHECKPOINTS, Run
from lm.saving import save_network
from lm.training.checkpoints import load_checkpoint_weights

TraceInput = str | Sequence[int] | Tensor  # a text or a problem, or its token ids


@dataclass(frozen=True)
class Trace:
    """The tokens, logits and activations of one forward pass."""

    tokens: list[str]  # [time]
    logits: Tensor  # [time, vocab]
    hidden: Tensor  # [layers + 1, time, width] the embedding, then the output of each layer
    attention: Tensor | None  # [layers, heads, query, key]; None for a body without attention
    ids: list[int] = field(default_factory=list)  # [time]
    activations: dict[str, Tensor] = field(default_factory=dict)  # [time, size] by hook point


class Score(NamedTuple):
    """The log-probability of some tokens, in nats."""

    tokens: list[str]
    token_logprobs: list[float]
    logprob: float


class TrainedModel:
    def __init__(self, run: Run, architecture: str | type | None = None) -> None:
        self.run, self.network = run, run.load_network(architecture)
        run.loaded_digest = self.network.stored_digest()
        self.files: dict[str, str] = {}  # what `save` must write besides the run's own, by name
        self._last_step = math.inf  # of `history`, which grows while the run is still training

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.run.directory.name}: {self.title}>"

    @property
    def title(self) -> str:
        return ", ".join(filter(None, (self.network.config.title, self.network.body.description)))

    @property
    def history(self) -> list[dict[str, float]]:
        """The training history is the rows of the run's metrics.jsonl."""
        return [row for row in self.run.metrics() if row["step"] <= self._last_step]

    @property
    def body_digest(self) -> str:
        """This hash of the frozen body is equal for two models that share a body."""
        return self.network.body_digest()

    @property
    def hook_points(self) -> list[str]:
        """These are the names that `trace` and `intervene` accept, in the order of the pass."""
        return list(self._get_hook_point_sizes())

    def trace(
        self,
        inputs: TraceInput | Sequence[TraceInput],
        hooks: str | Iterable[str] = (),
        *,
        gradients: bool = False,
    ) -> Any:
        """Record a forward pass over a text or token ids. Given a list of them, return a list.

        `hooks` names the hook points to keep in `activations`, and may use `*`. With `gradients`,
        calling `backward()` on a function of the logits fills each activation's `.grad`.
        """
        names = self._match_hook_points(hooks)
        items: Any = inputs.tolist() if hasattr(inputs, "tolist") else inputs
        if isinstance(items, str) or (len(items) > 0 and isinstance(items[0], Integral)):
            return self._trace_sequence(items, names, gradients)
        return [self._trace_sequence(item, names, gradients) for item in items]

    @contextmanager
    def intervene(
        self,
        *,
        ablate: str | Iterable[str] = (),
        patch: Mapping[str, Tensor] | None = None,
        steer: Mapping[str, Tensor] | None = None,
    ) -> Iterator[None]:
        """Change activations in every pass of this model that this thread starts in the block.

        `ablate` sets hook points to zero. `patch` replaces one with a tensor [time, size], such as
        another trace's, at the first `time` positions. `steer` adds a vector at every position.
        """
        sizes = self._get_hook_point_sizes()
        intervention = Intervention(
            frozenset(self._match_hook_points(ablate)),
            _check_tensors("patch", patch or {}, sizes, ndim=2),
            _check_tensors("steer", steer or {}, sizes, ndim=1),
        )
        with use_interventions(self.network, (*get_interventions(self.network), intervention)):
            yield

    def save(self, directory: str | PathLike[str]) -> None:
        """Write the weights, as they are in memory, to a new run directory."""
        save_network(self.run, self.network, self.files, Path(directory).expanduser())

    def load_step(self, step: int) -> None:
        """Replace the trained weights with those of the run's checkpoint at `step`."""
        if step != self.run.record.step:
            load_checkpoint_weights(self.run.directory / CHECKPOINTS, self.network, step)
            record = replace(self.run.record, step=step, validation={})
            self.run = Run(self.run.directory, record, self.network.stored_digest())
            self._last_step = step

    def _tokenize_for_trace(self, text: str) -> list[int]:
        raise NotImplementedError

    def _decode_tokens(self, ids: list[int]) -> list[str]:
        raise NotImplementedError

    def _get_position_ids(self, text: str | None, ids: list[int]) -> Tensor | None:
        """Return [1, time] for a trace, if the model's task assigns position ids."""
        return None

    def _trace_sequence(self, item: TraceInput, names: set[str], gradients: bool) -> Trace:
        text = item if isinstance(item, str) else None
        ids = self._tokenize_for_trace(item) if isinstance(item, str) else self._check_ids(item)
        activations = {}

        def keep(name: str, x: Tensor) -> Tensor:
            if name not in names:
                return x
            activations[name] = x = x[0]
            if gradients:
                x.requires_grad_().retain_grad()
            return x[None]  # the rest of the pass must depend on the tensor that was kept

        logits, recording = self.network.trace(
            torch.tensor([ids]), self._get_position_ids(text, ids), keep, gradients
        )
        attention = torch.cat(recording.attention) if recording.attention else None
        hidden = torch.cat(recording.hidden)
        return Trace(self._decode_tokens(ids), logits[0], hidden, attention, ids, activations)

    def _check_ids(self, item: Any) -> list[int]:
        ids, config = item.tolist() if hasattr(item, "tolist") else list(item), self.network.config
        if not all(isinstance(id_, Integral) and 0 <= int(id_) < config.vocab_size for id_ in ids):
            raise UserError(f"Token ids must be whole numbers from 0 to {config.vocab_size - 1}.")
        if not 1 <= len(ids) <= config.context:
            raise UserError(f"Give from 1 to {config.context:,} token ids, not {len(ids):,}.")
        return [int(id_) for id_ in ids]

    def _get_hook_point_sizes(self) -> dict[str, int | None]:
        """Find each hook point's last dimension by a pass. An attention pattern's varies."""
        with use_interventions(self.network, ()):
            _, recording = self.network.trace(torch.zeros(1, 1, dtype=torch.int64))
        return {
            name: None if name.endswith(".pattern") else x.shape[-1]
            for name, x in recording
            if name not in (RECORDED_LAYER, RECORDED_ATTENTION)
        }

    def _match_hook_points(self, patterns: str | Iterable[str]) -> set[str]:
        patterns = [patterns] if isinstance(patterns, str) else list(patterns)
        available, names = self.hook_points if patterns else [], set()
        for pattern in patterns:
            if not (matches := {name for name in available if fnmatchcase(name, pattern)}):
                raise _describe_unknown_hook(pattern)
            names |= matches
        return names


def _check_tensors(
    verb: str, values: Mapping[str, Tensor], sizes: Mapping[str, int | None], ndim: int
) -> dict[str, Tensor]:
    tensors = {name: torch.as_tensor(value) for name, value in values.items()}
    for name, tensor in tensors.items():
        if name not in sizes:
            raise _describe_unknown_hook(name)
        if not tensor.float().isfinite().all():
            raise UserError(f"The tensor to {verb} {name} with holds a NaN or an infinity.")
        if sizes[name] is None and ndim == 1:
            raise UserError(
                f"{name} is an attention pattern, which can be patched but not steered."
            )
        if tensor.ndim != ndim or sizes[name] not in (None, tensor.shape[-1]):
            shape = ", ".join(["time"] * (ndim - 1) + [str(sizes[name] or "time")])
            raise UserError(f"To {verb} {name}, give a tensor [{shape}], not {list(tensor.shape)}.")
    return tensors


def _describe_unknown_hook(name: str) -> UserError:
    return UserError(f"This model has no hook point {name!r}. `model.hook_points` lists them.")
