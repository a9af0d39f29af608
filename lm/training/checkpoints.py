"""Checkpoints: the trained weights and optimiser state from which a run resumes exactly."""

import json
import logging
from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor
from torch.optim import Optimizer

from lm.errors import UserError
from lm.files import write_atomically
from lm.model.network import Network
from lm.runs import checksum, report_read_errors
from lm.training.main_process import call_on_main_process

type Checkpoint = tuple[dict[str, str], dict[str, Tensor]]  # metadata and tensors

CHECKPOINTS_KEPT = 2

log = logging.getLogger(__name__)


def get_checkpoint_name(step: int) -> str:
    return f"step-{step:09}.safetensors"


def save_checkpoint(directory: Path, network: Network, optimizer: Optimizer, step: int) -> None:
    """Write tensors named "weight/NAME" and "OPTIMIZER_KEY/NAME", and any loss scale."""
    tensors: dict[str, Tensor] = {}
    for name, weight in network.trained_weights().items():
        for key, value in {"weight": weight, **optimizer.state.get(weight, {})}.items():
            tensors[f"{key}/{name}"] = value.detach().cpu().contiguous()
    path = directory / get_checkpoint_name(step)
    metadata = {"step": str(step), "sha256": checksum(tensors)}
    if scaler := getattr(optimizer, "scaler", None):  # accelerate gives it one in fp16
        metadata["scaler"] = json.dumps(scaler.state_dict())
    write_atomically(path, save(tensors, metadata))


def delete_old_checkpoints(directory: Path, step: int) -> None:
    """Keep the last two up to `step`. Any later one was found damaged when the run resumed."""
    kept = [path for path in _list_checkpoints(directory) if path.name <= get_checkpoint_name(step)]
    kept = kept[:CHECKPOINTS_KEPT]
    for stale in set(_list_checkpoints(directory)) - set(kept):
        stale.unlink()


def restore_checkpoint(directory: Path, network: Network, optimizer: Optimizer) -> int | None:
    """Load the main process's newest intact checkpoint on every process.

    Return its step, or `None` if there is none.
    """
    checkpoint = call_on_main_process(lambda: _read_newest_checkpoint(directory))
    if checkpoint is None:
        return None
    metadata, tensors = checkpoint
    states = {}
    for index, (name, weight) in enumerate(network.trained_weights().items()):
        states[index] = {k.split("/")[0]: v for k, v in tensors.items() if k.endswith(f"/{name}")}
        weight.data.copy_(states[index].pop("weight"))
    optimizer.load_state_dict(optimizer.state_dict() | {"state": states})
    if (scaler := getattr(optimizer, "scaler", None)) and "scaler" in metadata:
        scaler.load_state_dict(json.loads(metadata["scaler"]))
    return int(metadata["step"])


def load_checkpoint_weights(directory: Path, network: Network, step: int) -> None:
    """Load the trained weights of the checkpoint at `step`, without any optimiser state."""
    steps = sorted(int(path.stem.removeprefix("step-")) for path in _list_checkpoints(directory))
    if step not in steps:
        listed = ", ".join(map(str, steps if len(steps) < 9 else [*steps[:4], "...", *steps[-2:]]))
        raise UserError(
            f"{directory.parent} has no checkpoint at step {step} (it has: {listed or 'none'}). "
            "Train with --keep-checkpoints, and choose the steps with --save-every."
        )
    with report_read_errors(directory / get_checkpoint_name(step)) as path:
        _, tensors = _read_checkpoint(path)
    for name, weight in network.trained_weights().items():
        weight.data.copy_(tensors[f"weight/{name}"])


def _read_newest_checkpoint(directory: Path) -> Checkpoint | None:
    for path in _list_checkpoints(directory):
        try:
            return _read_checkpoint(path)
        except (SafetensorError, OSError, KeyError, ValueError):
            log.warning("%s is damaged; trying the checkpoint before it.", path)
    return None


def _read_checkpoint(path: Path) -> Checkpoint:
    with safe_open(path, "pt") as file:
        metadata = file.metadata() or {}
        # Clone, because the rounding of a matrix product can depend on its memory's alignment.
        tensors = {key: file.get_tensor(key).clone() for key in file.keys()}  # noqa: SIM118
    if checksum(tensors) != metadata["sha256"]:
        raise ValueError("wrong checksum")
    if get_checkpoint_name(int(metadata["step"])) != path.name:
        raise ValueError("wrong step")
    return metadata, tensors


def _list_checkpoints(directory: Path) -> list[Path]:
    return sorted(directory.glob("step-*.safetensors"), reverse=True)
