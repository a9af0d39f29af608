"""The device, processes, precision and threads that the machine and the launcher give a run."""

import logging
import os
import platform
import re
import shutil
from datetime import timedelta
from typing import Any

import psutil
import torch
from accelerate import PartialState
from accelerate.utils import (
    gather_object,
    parse_flag_from_env,
)

from lm.errors import UserError
from lm.training.options import Precision

# These shard the weights, whereas we save and resume whole ones.
UNSUPPORTED_PLUGINS = {
    "DEEPSPEED": "DeepSpeed",
    "FSDP": "FSDP",
    "MEGATRON_LM": "Megatron-LM",
    "PARALLELISM_CONFIG": "tensor or context parallelism",
}

log = logging.getLogger(__name__)


def get_requested_threads() -> int | None:
    """Return the launcher's `--num_cpu_threads_per_process`, if the user gave it."""
    # The launcher's own defaults are 1 and, with --cpu, all cores, whatever a container's limit.
    exported, defaults = os.environ.get("OMP_NUM_THREADS", ""), (1, psutil.cpu_count(logical=False))
    is_chosen = exported.isdigit() and int(exported) not in defaults
    return int(exported) if is_chosen else None


def get_requested_precision(option: Precision | None) -> Precision | None:
    """Return `--precision`, or the launcher's `--mixed_precision`, whose "no" is its default."""
    launcher: Any = os.environ.get("ACCELERATE_MIXED_PRECISION", "no").lower()
    precision = option or (None if launcher == "no" else launcher)
    if launcher not in ("no", precision):
        raise UserError(
            f"--precision {precision} contradicts accelerate's mixed precision, {launcher}. "
            "Leave it out, or launch with --mixed_precision no."
        )
    if precision == "fp8":
        raise UserError("randombody does not train in fp8. Launch with --mixed_precision bf16.")
    if precision == "fp16" and not has_gpu():
        raise UserError("fp16 needs a GPU, and this run is on the CPU. Choose bf16 or fp32.")
    return precision


def dynamo_backend() -> str | None:
    """Return the launcher's `--dynamo_backend`, with which `prepare` compiles the model."""
    backend = os.environ.get("ACCELERATE_DYNAMO_BACKEND", "no").lower()
    return None if backend == "no" else backend


def log_hardware(precision: Precision, threads: int) -> None:
    """Say what will train, and why a GPU in this machine will not."""
    state, backend = get_distributed_state(), dynamo_backend()
    log.info(
        f"Device: {describe_device(state.device)}; processes: {state.num_processes}; precision: "
        f"{precision}; threads: {threads}" + (f"; compiled with {backend}." if backend else ".")
    )
    if reason := _get_unused_gpu_reason():
        log.warning(f"A GPU in this machine goes unused: {reason}.")


def get_distributed_state() -> PartialState:
    """Return this process's device and rank, joining the other processes on the first call."""
    for variable, name in UNSUPPORTED_PLUGINS.items():
        if parse_flag_from_env(f"ACCELERATE_USE_{variable}"):
            raise UserError(
                f"Your accelerate config turns on {name}, which randombody does not use. Launch "
                "with --multi_gpu, or use `randombody train-lm` or `train-synthetic`."
            )
    if has_gpu() and int(os.environ.get("LOCAL_WORLD_SIZE", 1)) > torch.cuda.device_count():
        raise UserError(
            "There are more processes than GPUs. Lower --num_processes, or set "
            "CUDA_VISIBLE_DEVICES= to train on the CPU."
        )
    # Without `cpu`, several CPU processes would each train alone. The time-out is long because
    # the other processes wait while the first prepares the data.
    state = PartialState(cpu=not has_gpu(), timeout=timedelta(hours=6))
    if state.num_processes == 1 and _launcher_expected_peers():
        raise UserError(
            "accelerate was asked for several processes, and started one. Launch with "
            "--num_processes 1, or with --multi_gpu and no --cpu: that works on CPUs too."
        )
    if not state.is_main_process:
        logging.getLogger("lm").setLevel(logging.ERROR)
    return state


def choose_precision() -> Precision:
    """Choose bf16 only if all processes' hardware has it: emulated, it is ten times slower."""
    if get_distributed_state().device.type == "cuda":
        has_bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        capabilities = torch.cpu.get_capabilities()
        has_bf16 = any(capabilities.get(name) for name in ("avx512_bf16", "amx_bf16"))
    return "bf16" if all(gather_object([has_bf16])) else "fp32"


def describe_device(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    name = torch.cpu.get_capabilities().get("cpu_name") or platform.machine()
    return f"{name} ({torch.backends.cpu.get_cpu_capability()})"


def has_gpu() -> bool:
    """Return whether to use CUDA. Apple's GPUs are not used: nothing has been tested there."""
    wants_cpu = parse_flag_from_env("ACCELERATE_USE_CPU")
    return not wants_cpu and torch.cuda.is_available() and _gpu_has_kernels()


def _launcher_expected_peers() -> bool:
    """Asked for several processes without --multi_gpu, the launcher gives one an address."""
    address, launcher = os.environ.get("MASTER_ADDR"), psutil.Process().parent()
    if not (address and launcher and "ACCELERATE_USE_CPU" in os.environ):
        return False
    return address != launcher.environ().get("MASTER_ADDR")


def _get_unused_gpu_reason() -> str | None:
    if has_gpu():
        processes = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        is_spare = torch.cuda.device_count() > processes
        return "`accelerate launch --multi_gpu` uses them all" if is_spare else None
    if torch.cuda.is_available():
        if parse_flag_from_env("ACCELERATE_USE_CPU"):
            return "accelerate was told to use the CPU"
        return f"this build of torch has no kernels for the {torch.cuda.get_device_name()}"
    if shutil.which("nvidia-smi"):
        if torch.version.cuda is None:
            return "this build of torch has no CUDA"
        return "CUDA_VISIBLE_DEVICES hides it, or its driver is too old for this torch"
    return "randombody trains only on CUDA and CPUs" if torch.accelerator.is_available() else None


def _gpu_has_kernels() -> bool:
    """Check the GPU's compute capability, since torch calls even an unsupported one available."""
    major, minor = torch.cuda.get_device_capability()
    capability = 10 * major + minor
    builds = re.findall(r"(sm|compute)_(\d+)", str(torch.cuda.get_arch_list()))
    # A binary (sm) runs on later GPUs of its own major version, and PTX (compute) on any later one.
    older = [(kind, int(number)) for kind, number in builds if int(number) <= capability]
    return not builds or any(kind == "compute" or number // 10 == major for kind, number in older)
