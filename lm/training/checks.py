"""Checks that refuse a run before it writes anything."""

import hashlib
from dataclasses import replace

import torch
from accelerate.tracking import get_available_trackers
from accelerate.utils import gather_object
from torch import Tensor

from lm.bodies import BODIES
from lm.errors import UserError
from lm.machine import check_memory
from lm.model.body import Body
from lm.model.cache import Cache
from lm.model.config import ModelConfig
from lm.model.context import ForwardContext
from lm.model.network import Network
from lm.plugins import class_name
from lm.runs import Run
from lm.training import hardware
from lm.training.body_checks import refuse_unadapted_experts, refuse_unused_body_options
from lm.training.config import RunConfig
from lm.training.dataset import Dataset
from lm.training.pretrained import Parent, PretrainedModel
from lm.training.runtime import RuntimeSettings


def check_before_training(
    config: RunConfig, dataset: Dataset, runtime: RuntimeSettings, parent: Parent
) -> None:
    """Raise `UserError` if the trackers, data, batch size, memory or body rule the run out."""
    resumed = parent if isinstance(parent, Run) else None
    installed = [str(tracker) for tracker in get_available_trackers()]
    if missing := set(runtime.trackers) - set(installed):
        raise UserError(
            f"The tracker {missing.pop()} is unknown or not installed "
            f"(installed: {', '.join(installed) or 'none'})."
        )

    origin, fingerprint = dataset.info["origin"], dataset.info["fingerprint"]
    if len(set(gather_object([fingerprint]))) > 1:
        raise UserError("The processes read different data. Give each machine the same --data.")
    if resumed and (before := resumed.record.data)["fingerprint"] != fingerprint:
        raise UserError(
            f"Cannot resume {resumed.directory}: the data differs. It was {before['origin']} "
            f"({before['fingerprint']}) and is now {origin} ({fingerprint})."
        )

    state, body = hardware.get_distributed_state(), runtime.body_class
    shards = state.num_processes * runtime.accumulate
    if config.batch_size < shards:
        raise UserError(
            f"--batch-size {config.batch_size} cannot be split {shards} ways (processes times "
            "--accumulate)."
        )
    as_trained = replace(config.model, context=dataset.sequence_length)
    check_training_memory(as_trained, body, config.batch_size // shards, state.device)
    if body not in BODIES.values():
        if resumed:
            resumed.load_network(body)  # raises if the body's code has changed its behaviour
        else:
            validate_body(body, config.model)
        inherits_body = isinstance(parent, PretrainedModel) and parent.body
        if not (resumed or inherits_body):  # either would inherit the options
            refuse_unused_body_options(body, config.model)
    recorded = resumed.record.fingerprints.get("task") if resumed else None
    if resumed and recorded and recorded != dataset.fingerprints.get("task"):
        raise UserError(
            f"Cannot resume {resumed.directory}: {class_name(dataset.info['task'])} generates "
            "other problems than when the run began. Restore its code, or choose another --out."
        )


def fingerprint_body(config: ModelConfig, body: type[Body]) -> dict[str, str]:
    """Return a hash of a custom body's outputs at seed 0, by which a sweep tells versions apart.

    The outputs are rounded, so that the hash rarely depends on the hardware.
    """
    if body in BODIES.values():
        return {}
    outputs = Network(replace(config, seed=0, body_seed=None), body=body).probe()
    rounded = " ".join(f"{value:.2e}" for value in outputs)
    return {"architecture": hashlib.sha256(rounded.encode()).hexdigest()[:16]}


def check_training_memory(
    config: ModelConfig, body: type[Body], batch_size: int, device: torch.device
) -> None:
    """Refuse a run that cannot fit even by a low estimate, before the system kills it."""
    weights, activations = body.footprint(config)
    body_copies = 4 if "body" in config.trained else 1  # weight, gradient and two moments
    elements = 4 * config.num_embedding_parameters + body_copies * weights
    check_memory(
        "This run",
        4 * (elements + batch_size * config.context * activations),
        "Lower --width, --layers or --batch-size, or raise --accumulate.",
        torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else None,
    )


def validate_body(body: type[Body], config: ModelConfig) -> None:
    """Run a user's body on a small input, to catch the faults that training would not reveal."""
    name = class_name(config.architecture)
    network, rebuilt = (Network(config, body=body).eval() for _ in range(2))
    if wrong := [key for key, w in network.body.named_parameters() if w.dtype != torch.float32]:
        raise UserError(f"{name}.__init__ must create float32 weights, and {wrong[0]} is not.")
    x = Body.normal(1)("validation", torch.Size([2, min(config.context, 8), config.width]))
    x[1, :-1] = x[0, :-1]  # the two sequences differ only in their last token
    y = network.body(x, ForwardContext())
    if not torch.is_tensor(y) or y.shape != x.shape:
        raise UserError(f"{name}.forward must return a tensor of [batch, time, width].")
    if y.dtype != x.dtype:
        raise UserError(f"{name}.forward must return its input's dtype, {x.dtype}, not {y.dtype}.")
    if not y.isfinite().all():
        raise UserError(f"{name}.forward returns values that are not finite, even before training.")

    def differ(a: Tensor, b: Tensor) -> bool:
        return bool((a - b).abs().max() > 1e-3 * y.abs().max())

    if differ(y[0, :-1], y[1, :-1]):  # it would score well by reading the answer
        raise UserError(f"{name} is not causal: an output changes with a later token.")

    with torch.no_grad():
        rebuilt.train().body(x, ForwardContext())  # this would update any running statistics
    same_weights = network.frozen_digest() == rebuilt.frozen_digest()
    if not same_weights or differ(y, rebuilt.eval().body(x, ForwardContext())):
        raise UserError(
            f"{name} would not load again as it trained: it holds random or changing values, such "
            "as BatchNorm's, outside its parameters."
        )

    if network.body.uses_cache and differ(y[:, -1], _run_with_cache(network.body, x, 0)):
        raise UserError(
            f"{name} sets uses_cache, but a step from ctx.cache differs from the full pass. Keep "
            "its state in the cache, or remove uses_cache."
        )
    if body.uses_cache and body.joins_caches and x.shape[1] > 2:
        shorter = network.body(x[1:, 1:], ForwardContext())
        expected = torch.cat([y[:1, -1], shorter[:, -1]])
        if differ(expected, _run_with_cache(network.body, x, 1)):
            raise UserError(
                f"{name} sets joins_caches, but a batch of unequal lengths differs from the full "
                "pass. Mask ctx.cache.padding, or remove joins_caches."
            )

    reached = dict(network.trace(torch.zeros(1, 1, dtype=torch.int64))[1])
    for table in config.table_layout.values():
        if table.spec.hook_point not in reached:
            raise UserError(
                f"The {table.part} needs the hook point {table.spec.hook_point}, which {name} "
                f"lacks. Call ctx.hook_point there, or add --without {table.part}."
            )

    refuse_unadapted_experts(network)
    adapters = {key: w for key, w in network.trained_weights().items() if key.endswith(".lora_b")}
    if adapters and y.requires_grad:
        y.sum().backward()
    if unused := [key for key, weight in adapters.items() if weight.grad is None]:
        layer = unused[0].removeprefix("body.").removesuffix(".lora_b")
        raise UserError(f"--lora cannot reach {layer}: {name} never calls it as a layer.")


@torch.no_grad()
def _run_with_cache(body: Body, x: Tensor, skip: int) -> Tensor:
    """Prefill each of two sequences and then decode its last token, as generation does.

    With `skip`, the second sequence loses that many first tokens, and the two caches are joined.
    """
    caches = []
    for sequence in (x[:1], x[1:, skip:]):
        caches.append(cache := Cache(x.shape[1]))
        body(sequence[:, :-1], ForwardContext(cache=cache))
        cache.length = sequence.shape[1] - 1
    if skip:
        return body(x[:, -1:], ForwardContext(cache=Cache.join(caches, x.device)))[:, 0]
    steps = (body(x[n : n + 1, -1:], ForwardContext(cache=caches[n])) for n in range(2))
    return torch.cat(list(steps))[:, 0]
