"""The global state of torch and accelerate, which a run sets for itself and then restores."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from accelerate.state import AcceleratorState, GradientState, PartialState

from lm.errors import UserError, get_first_line
from lm.training import hardware


@contextmanager
def isolate_training() -> Iterator[None]:
    """Train independently of the caller's settings, and leave them as they were."""
    with _isolate_accelerate(), _isolate_torch(), _report_device_errors():
        yield


@contextmanager
def _isolate_accelerate() -> Iterator[None]:
    """All `Accelerator`s of a process share their precision, accumulation steps and device."""
    states = [cls._shared_state for cls in (PartialState, AcceleratorState, GradientState)]
    saved_states = [dict(state) for state in states]
    had_process_group = _has_process_group()
    for state in states:
        state.clear()
    try:
        yield
    finally:
        if _has_process_group() and not had_process_group:
            torch.distributed.destroy_process_group()
        for state, saved_state in zip(states, saved_states, strict=True):
            state.clear()
            state.update(saved_state)


@contextmanager
def _isolate_torch() -> Iterator[None]:
    threads, dtype = torch.get_num_threads(), torch.get_default_dtype()
    flushes_denormals = not torch.tensor(1e-40, dtype=torch.float32) * 1
    torch.set_default_dtype(torch.float32)
    torch.set_num_threads(1)  # until the `Trainer` takes its share of the cores
    # ALiBi gives distant tokens denormal attention weights, which are very slow on a CPU.
    torch.set_flush_denormal(True)
    device = hardware.get_distributed_state().device
    try:
        with (
            torch.random.fork_rng(devices=[device] if device.type == "cuda" else []),
            torch.inference_mode(False),
            torch.enable_grad(),
            # Only the outermost block clears autocast's cache, so cached weights would go stale.
            torch.autocast(device.type, enabled=False, cache_enabled=False),
        ):
            yield
    finally:
        torch.set_default_dtype(dtype)
        torch.set_num_threads(threads)
        torch.set_flush_denormal(flushes_denormals)


@contextmanager
def _report_device_errors() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise UserError(
            "The GPU ran out of memory. Raise --accumulate, which --resume accepts too, or lower "
            "--batch-size, --width or --context."
        ) from error
    except RuntimeError as error:
        if not (backend := hardware.dynamo_backend()):
            raise
        raise UserError(
            f"Training failed with --dynamo_backend {backend}: {get_first_line(error)}. "
            "Launch with --dynamo_backend no."
        ) from error


def _has_process_group() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()
