"""Each of the launcher's settings takes effect or is refused, and the first lines say what runs."""

import logging
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from accelerate.utils import LoggerType

from lm.errors import UserError
from lm.model.network import Network
from lm.runs import Run
from lm.stories.dataset import StoryDataset
from lm.training import hardware
from tests.support import ROOT, TINY_STORIES, crash_at, flags, launch, train_stories


@pytest.mark.parametrize(
    ("launcher", "flag", "dtype"),
    [("bf16", None, torch.bfloat16), ("no", "fp32", torch.float32), ("no", "bf16", torch.bfloat16)],
)
def test_use_requested_precision(launcher, flag, dtype, tmp_path, monkeypatch):
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", launcher)
    monkeypatch.setattr("lm.training.runtime.choose_precision", lambda: "fp32")
    seen, embed = [], Network.embed
    monkeypatch.setattr(Network, "embed", lambda *x: seen.append(embed(*x)) or seen[-1])
    run = train_stories(tmp_path, steps=1, precision=flag)
    assert {x.dtype for x in seen if x.shape[1] > 1} == {dtype}  # one token is the dropout probe
    assert run.record.settings["precision"] == (flag or launcher)


@pytest.mark.parametrize(
    ("environment", "precision", "message"),
    [
        ({"ACCELERATE_USE_DEEPSPEED": "true"}, None, "turns on DeepSpeed"),
        ({"ACCELERATE_USE_FSDP": "true"}, None, "turns on FSDP"),
        ({"ACCELERATE_MIXED_PRECISION": "fp16"}, None, "fp16 needs a GPU"),
        ({"ACCELERATE_MIXED_PRECISION": "fp8"}, None, "does not train in fp8"),
        ({"ACCELERATE_MIXED_PRECISION": "bf16"}, "fp32", "contradicts"),
        ({"MASTER_ADDR": "first-machine"}, None, "several processes, and started one"),
    ],
)
def test_reject_ineffective_setting(environment, precision, message, tmp_path, monkeypatch):
    for name, value in (environment | {"ACCELERATE_USE_CPU": "true"}).items():
        monkeypatch.setenv(name, value)
    with pytest.raises(UserError, match=message):
        train_stories(tmp_path / "run", steps=1, precision=precision)
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_config_file_sets_precision_threads_and_compiler(tmp_path):
    config, out = tmp_path / "accelerate.yaml", tmp_path / "run"
    config.write_text(
        "compute_environment: LOCAL_MACHINE\ndistributed_type: 'NO'\nuse_cpu: true\n"
        "mixed_precision: bf16\nnum_processes: 1\ndynamo_config: {dynamo_backend: EAGER}\n"
    )
    options = {name: x for name, x in TINY_STORIES.items() if name not in ("precision", "threads")}
    command = launch("train_lm.py", *flags(**options, steps=3, layers=1, out=out))
    command[2:2] = ["--config_file", str(config), "--num_cpu_threads_per_process", "13"]
    said = subprocess.run(command, check=True, capture_output=True, text=True).stderr
    assert "processes: 1; precision: bf16; threads: 13; compiled with eager." in said.split("\n")[0]
    assert Run.open(out).load_network().tokens.isfinite().all()


FP16_STEPS = """
import sys
from pathlib import Path
import torch
from lm.training.checkpoints import restore_checkpoint, save_checkpoint
from accelerate import Accelerator
from lm.model.network import Network
from lm.training import step
from lm.training.runtime import RuntimeSettings
from lm.training.options import StoryOptions
from lm.training.step import Trainer
from tests.support import TINY_STORIES, resolve_run

config, dataset = resolve_run(StoryOptions(**TINY_STORIES))
accelerator = Accelerator(cpu=True, mixed_precision="fp16")
accelerator.native_amp, accelerator.scaler = True, torch.amp.GradScaler("cpu", 2.0**24)
step.make_accelerator = lambda _: accelerator
trainer = Trainer(Network(config.model), config, RuntimeSettings(precision="fp16"))
results = torch.stack([trainer.step(dataset.batch(0, 1), 0) for _ in range(30)])
assert results.isfinite().all() and results[0, 1] == 0 and accelerator.scaler.get_scale() < 2**24
assert results[-1, 0] < results[0, 0] and 0 < results[-1, 1] < 10

saved = accelerator.scaler.state_dict()
save_checkpoint(Path(sys.argv[1]), trainer.network, trainer.optimizer, 30)
accelerator.scaler.load_state_dict(torch.amp.GradScaler("cpu", 2.0**24).state_dict())
restore_checkpoint(Path(sys.argv[1]), trainer.network, trainer.optimizer)
assert accelerator.scaler.state_dict() == saved
"""


@pytest.mark.slow
def test_fp16_skips_overflow_steps(tmp_path):
    """The CPU is given the loss scaler that accelerate gives a GPU."""
    subprocess.run([sys.executable, "-c", FP16_STEPS, tmp_path], check=True, cwd=ROOT)


def test_wandb_logging_and_resume(tmp_path, monkeypatch):
    rows, calls, ignore = [], [], lambda *_, **__: None
    wandb_run = SimpleNamespace(id="abc", log=lambda row, step: rows.append(row), finish=ignore)
    wandb = SimpleNamespace(
        init=lambda **arguments: calls.append(arguments) or wandb_run,
        config=SimpleNamespace(update=ignore),
    )
    monkeypatch.setitem(sys.modules, "wandb", wandb)
    for module in ("lm.training.checks", "accelerate.tracking"):
        monkeypatch.setattr(f"{module}.get_available_trackers", lambda: [LoggerType.WANDB])
    monkeypatch.setenv("WANDB_PROJECT", "frozen-bodies")
    with crash_at(2, StoryDataset, monkeypatch):
        train_stories(tmp_path / "a", steps=4, trackers=("wandb",))
    assert train_stories(tmp_path / "a", resume=True).metrics() == rows
    project = {"project": "frozen-bodies"}
    assert calls == [project, project | {"id": "abc", "resume": "allow"}]
    with pytest.raises(UserError, match="tracker nonesuch"):
        train_stories(tmp_path / "b", steps=3, trackers=("nonesuch",))


@pytest.mark.parametrize(
    ("capability", "builds", "use_cpu", "reason"),
    [
        ((7, 0), ["sm_75", "compute_120"], False, "no kernels for the stand-in"),
        ((7, 5), ["sm_75", "sm_90a"], False, None),
        ((8, 9), ["sm_80", "sm_86", "sm_90a"], False, None),
        ((12, 0), ["sm_80", "sm_90a"], False, "no kernels for the stand-in"),
        ((12, 0), ["sm_80", "compute_90"], False, None),
        ((8, 0), ["sm_80"], True, "told to use the CPU"),
    ],
)
def test_report_unused_gpu(capability, builds, use_cpu, reason, monkeypatch, caplog):
    hardware.get_distributed_state()
    monkeypatch.setenv("ACCELERATE_USE_CPU", str(use_cpu))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda *_: "stand-in")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: capability)
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: builds)
    with caplog.at_level(logging.WARNING, "lm"):
        hardware.log_hardware("fp32", 1)
    assert hardware.has_gpu() == (reason is None)
    assert reason in caplog.text if reason else not caplog.text


def test_report_gpu_unavailable_to_torch(monkeypatch, caplog):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", None)
    monkeypatch.setattr("shutil.which", lambda name: name == "nvidia-smi")
    hardware.log_hardware("fp32", 1)
    assert "goes unused: this build of torch has no CUDA" in caplog.text
