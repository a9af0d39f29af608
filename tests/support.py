"""Small models and runs that many tests need."""

import re
import socket
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from accelerate.state import AcceleratorState
from safetensors.torch import load_file

from lm.bodies.attention_bias import attention_bias, compute_distances
from lm.model.config import EMBEDDINGS, InductionHeadConfig, ModelConfig
from lm.model.network import Network
from lm.model.table_specs import TABLES
from lm.stories.training import resolve_story_config
from lm.training.config import OptimizerConfig, RunConfig
from lm.training.hardware import has_gpu
from lm.training.merge import merge_options
from lm.training.options import TINYSTORIES, StoryOptions, format_flag
from lm.training.runtime import RuntimeSettings
from lm.training.step import Trainer
from lm.training.threaded_step import ThreadedTrainer
from randombody.training import run_training
from scripts.benchmarks.runs import prepare_run
from synthetic.options import TaskOptions

ROOT = Path(__file__).parent.parent
EVERYTHING = (*EMBEDDINGS, "body")
TINY = {"width": 16, "heads": 2, "batch_size": 4, "threads": 1, "precision": "fp32"}
TINY_STORIES = TINY | {"data": "sample", "vocab_size": 300, "context": 32, "eval_size": 1}
TABLES_RUN = {"recipe": "tables", "name_swap": 0.8, "steps": 30}
SMALL_TASK = TINY | {"task": "modular", "set": {"modulus": 11}}
CONFIG = ModelConfig(vocab_size=23, context=16, width=16, layers=2, heads=2, mlp_width=32)
OPTIMIZER = OptimizerConfig("soap", 0.01, 0.01, 0.01, weight_decay=0.1)
VARIANTS = {
    "tuned": CONFIG,
    "alibi": replace(CONFIG, learned_positions=False, alibi_slopes=(1.0, 0.1)),
    "induction": replace(
        CONFIG,
        learned_positions=False,
        alibi_slopes=(1.0, 0.1),
        matrices="monarch",
        mlp_width=16,
        induction_head=InductionHeadConfig(16, 0.35, 7, 2, 1, key_scale=1),
    ),
    "paper": replace(CONFIG, trained=EVERYTHING).as_gpt2(),
    "linear": replace(CONFIG, architecture="linear-attention", alibi_slopes=(1.0, 0.1)),
    "state-space": replace(CONFIG, architecture="state-space", learned_positions=False),
    "lstm": replace(CONFIG, trained=EVERYTHING, architecture="lstm", learned_positions=False),
}
VARIANTS["tables"] = replace(
    VARIANTS["induction"],
    tables=tuple(TABLES),
    trained=(*EMBEDDINGS, *TABLES),
    bigram_rows=37,
    token_rows=19,
)


def network(config=CONFIG, **changes):
    """Any lookup tables are filled, since at zero they would hide a fault."""
    model, generator = Network(replace(config, **changes)).eval(), torch.Generator().manual_seed(0)
    for table in model.tables.values():
        table.data.normal_(std=0.3, generator=generator)
    return model


def tokens(*shape, below=CONFIG.vocab_size):
    return torch.randint(below, shape, generator=torch.Generator().manual_seed(0))


def add_sliding_window(monkeypatch, size):
    """Edits the transformer's attention, as a researcher would edit its source."""

    def windowed(x, slopes, ctx):
        too_far = compute_distances(ctx.positions(x), ctx)[:, None] >= size
        return attention_bias(x, slopes, ctx).masked_fill(too_far, -torch.inf)

    monkeypatch.setattr("lm.bodies.transformer.attention_bias", windowed)


def make_trainer(model, optimizer=OPTIMIZER, steps=3, threaded=True, **runtime):
    config = RunConfig(
        recipe="tuned", model=model.config, optimizer=optimizer, batch_size=1, steps=steps
    )
    AcceleratorState._reset_state()  # a test may compare two precisions
    threaded = threaded and not has_gpu()
    trainer = (ThreadedTrainer if threaded else Trainer)(model, config, RuntimeSettings(**runtime))
    torch.set_num_threads(1)
    return trainer


def resolve_run(options):
    """Resolves the options as the trainers do, without a run directory."""
    return prepare_run(options)[:2]


def make_story_config(options, vocab_size=300):
    return resolve_story_config(
        merge_options(options.with_defaults(data=TINYSTORIES, recipe="tuned")), vocab_size
    )


def train_stories(out, **options):
    return run_training(StoryOptions(**TINY_STORIES | options, out=out))


def train_on_task(out, **options):
    return run_training(TaskOptions(**TINY | {"steps": 2} | options, out=out))


class Crash(Exception):
    pass


@contextmanager
def crash_at(step, dataset, monkeypatch):
    """The run inside dies as it asks this class of dataset for that step's batch."""
    batch = dataset.batch

    def crashing(self, now, steps):
        if now == step:
            raise Crash
        return batch(self, now, steps)

    with monkeypatch.context() as patch, pytest.raises(Crash):
        patch.setattr(dataset, "batch", crashing)
        yield


def extract_code(page):
    return re.findall(r"```\w+\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)


def flags(**options):
    return [word for name, value in options.items() for word in (format_flag(name), str(value))]


def launch(script, *words, processes=1):
    """The command that users type."""
    several = ["--multi_gpu", "--num_processes", processes, "--main_process_port", find_free_port()]
    launcher = [Path(sys.executable).with_name("accelerate"), "launch", *several * (processes > 1)]
    return [str(word) for word in (*launcher, ROOT / "scripts" / script, *words)]


@contextmanager
def serving(command, **where):
    """Starts the app in a process of its own, and yields its address."""
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, **where) as server:
        try:
            yield next(word for word in server.stdout.readline().split() if "://" in word)
        finally:
            server.kill()


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def weights(directory):
    return load_file(Path(directory) / "model.safetensors")


def assert_same_weights(one, other):
    torch.testing.assert_close(weights(one), weights(other), rtol=0, atol=0)
