"""Real processes, started the way that users start them."""

import json
import os
import signal
import subprocess
import sys
import time

import pytest
import torch

from lm.machine import count_process_cores
from lm.runs import Run
from randombody.training import run_training
from synthetic.options import TaskOptions
from tests.support import (
    ROOT,
    TINY_STORIES,
    assert_same_weights,
    find_free_port,
    flags,
    launch,
    train_stories,
    weights,
)

pytestmark = pytest.mark.slow

LONG = {"steps": 250, "save_every": 20, "eval_every": 100}


def stop_after(command, out, step, signal_number):
    """Signal the whole group, as a terminal does, once the run has passed `step`."""
    process = subprocess.Popen(command, stderr=subprocess.PIPE, text=True, start_new_session=True)
    metrics, deadline = out / "metrics.jsonl", time.monotonic() + 180
    try:
        while not (metrics.exists() and any(row["step"] > step for row in Run.open(out).metrics())):
            assert process.poll() is None, process.stderr.read()
            assert time.monotonic() < deadline
            time.sleep(0.01)
    finally:
        if process.poll() is None:
            os.killpg(process.pid, signal_number)
    return process.communicate(timeout=60)[1]


@pytest.mark.skipif(os.name == "nt", reason="signals a process group")
def test_resume_after_sigint_sigterm_and_sigkill(tmp_path):
    out, reached = tmp_path / "broken", 0
    command = launch("train_lm.py", *flags(**TINY_STORIES, **LONG, out=out))
    for number in (signal.SIGINT, signal.SIGTERM):
        said = stop_after(command + ["--resume"] * bool(reached), out, reached + 5, number)
        assert Run.open(out).record.step > reached + 5
        reached = Run.open(out).record.step
        assert f"saved at step {reached}." in said
        assert "Traceback" not in said
    stop_after([sys.executable, *command[2:], "--resume"], out, reached + 25, signal.SIGKILL)
    assert not Run.open(out).record.finished

    train_stories(out, resume=True)
    assert_same_weights(out, train_stories(tmp_path / "whole", **LONG).directory)


def test_two_processes_match_single_process(tmp_path):
    """With answers of unequal length, an uneven split, and 23 problems to score."""
    options = {"task": "tests.synthetic.uneven:Uneven", "recipe": "paper", "body": "trained"}
    options |= {"width": 16, "batch_size": 7, "steps": 6, "precision": "fp32"}
    command = launch(
        "train_synthetic.py", *flags(**options, accumulate=2, out=tmp_path / "two"), processes=2
    )
    subprocess.run(command, check=True, timeout=300, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""})
    one, two = (
        run_training(TaskOptions(**options, threads=1, out=tmp_path / "one")),
        Run.open(tmp_path / "two"),
    )

    assert (one.record.num_processes, two.record.num_processes) == (1, 2)
    assert two.record.settings["threads"] == max(1, count_process_cores() // 2)
    assert two.record.validation["examples"] == 23
    assert two.record.validation == pytest.approx(one.record.validation, rel=1e-4)
    for name in ("loss", "learning_rate", "gradient_norm"):
        ones, twos = ([row[name] for row in run.metrics()] for run in (one, two))
        assert twos == pytest.approx(ones, rel=1e-4)
    torch.testing.assert_close(
        weights(two.directory)["tokens"], weights(one.directory)["tokens"], atol=1e-4, rtol=0
    )


def run_ranks(script, *environments):
    """Runs the script in one process for each environment, as a launcher would."""
    group = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(find_free_port())}
    group |= {"LOCAL_WORLD_SIZE": "2", "CUDA_VISIBLE_DEVICES": ""}
    ranks = [
        subprocess.Popen(
            [sys.executable, "-c", script],
            env=os.environ | group | {"RANK": str(rank), "LOCAL_RANK": str(rank)} | own,
            stdout=subprocess.PIPE,
            cwd=ROOT,
        )
        for rank, own in enumerate(environments)
    ]
    return [json.loads(rank.communicate(timeout=200)[0]) for rank in ranks]


STEPS_OF_A_RANK = """
import json, os, torch
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from lm.bodies.transformer import Transformer
from lm.training.options import StoryOptions
from lm.training.trainer import build_trainer
from tests.support import TINY_STORIES, prepare_run
from accelerate.state import AcceleratorState

class Spare(Transformer):
    def __init__(self, config):
        super().__init__(config)
        self.unused_norm = torch.nn.LayerNorm(4)

if os.environ["RANK"] == "1":
    torch.cpu.get_capabilities = dict  # so this one lacks bf16
report = []
for more in ({"precision": None}, {"architecture": Spare, "body": "trained", "precision": "bf16"}):
    options = StoryOptions(**TINY_STORIES | more, accumulate=2, steps=25)
    AcceleratorState._reset_state()
    config, dataset, runtime = prepare_run(options)
    trainer, exchanges = build_trainer(config, runtime), []
    def count(state, bucket):
        exchanges.append(bucket.index())
        return allreduce_hook(state, bucket)
    trainer.model.register_comm_hook(None, count)
    for step, batch in enumerate(trainer.batches(dataset, range(25))):
        trainer.step(batch, step)
    report.append([trainer.network.stored_digest(), len(exchanges)])
print(json.dumps(report))
torch.distributed.destroy_process_group()
"""


def test_heterogeneous_ranks_sync_once_per_step():
    """The second of the two models has a weight that gets no gradient."""
    first, second = run_ranks(STEPS_OF_A_RANK, {}, {"ATEN_CPU_CAPABILITY": "default"})
    assert first == second
    assert [exchanges for _, exchanges in first] == [25, 25]
