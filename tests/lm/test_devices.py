"""What can be checked of training on a GPU without one, and the feeding of batches.

Torch's meta device stands in for the GPU. Its tensors hold no values, so any operation that would
wait for the device to return one raises an error.
"""

import multiprocessing
import os
import signal
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from accelerate import Accelerator
from torch.overrides import TorchFunctionMode

import randombody
from lm.model.network import Network
from lm.stories.dataset import StoryDataset
from lm.training.feed import iter_local_batches
from lm.training.loss import compute_loss
from lm.training.options import StoryOptions
from lm.training.progress import ProgressLogger
from lm.training.runtime import RuntimeSettings
from lm.training.step import Trainer
from synthetic.options import TaskOptions
from tests.support import SMALL_TASK, TINY, TINY_STORIES, resolve_run, train_stories

META = torch.device("meta")
RUNS = {
    "stories": StoryOptions(**TINY_STORIES),
    "tables": StoryOptions(**TINY_STORIES, recipe="tables"),
    "twin": StoryOptions(**TINY_STORIES, body="trained"),
    "linear-attention": StoryOptions(**TINY_STORIES, architecture="linear-attention"),
    "state-space": StoryOptions(**TINY_STORIES, architecture="state-space"),
    "long-addition": TaskOptions(**TINY, task="long-addition"),
    "lstm": TaskOptions(
        **SMALL_TASK | {"set": ("modulus=11",), "heads": None}, architecture="lstm"
    ),
    "imitation": TaskOptions(**TINY, task="imitation"),
}


class RefuseMixedDevices(TorchFunctionMode):
    """Fails where CUDA would, on an operation whose tensors are on two devices."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        flat = [y for x in args for y in (x if isinstance(x, list | tuple) else [x])]
        devices = {x.device.type for x in flat if torch.is_tensor(x) and x.ndim}
        assert len(devices) < 2, function
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("options", RUNS.values(), ids=RUNS)
def test_step_avoids_device_sync_and_mixed_devices(options, monkeypatch):
    config, dataset = resolve_run(options)
    monkeypatch.setattr(Accelerator, "device", META)
    state = SimpleNamespace(device=META)
    monkeypatch.setattr("synthetic.tasks.imitation.get_distributed_state", lambda: state)
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: torch.enable_grad())
    monkeypatch.setattr(torch, "is_autocast_enabled", lambda *_: False)
    trainer = Trainer(Network(config.model), config, RuntimeSettings())
    batch = dataset.batch(0, 10)
    with RefuseMixedDevices():
        assert trainer.step(batch, 0).device == META
    assert batch.distributions is None or batch.distributions.device == META


@pytest.fixture
def simulated_gpu(monkeypatch):
    """The loop takes its GPU path, and the list collects the steps at which it reads losses."""
    reads, set_up, read_steps = [], Trainer.__init__, ProgressLogger.read_steps

    def init(self, *arguments):
        set_up(self, *arguments)
        self.on_cpu = False

    monkeypatch.setattr(Trainer, "__init__", init)
    monkeypatch.setattr(
        ProgressLogger,
        "read_steps",
        lambda self, step: reads.append(step) or read_steps(self, step),
    )
    monkeypatch.setattr("lm.training.progress.METRICS_ROWS_PER_RUN", 3)
    return reads


def test_loop_syncs_only_to_log_or_save(tmp_path, request):
    # The GPU path pads its batches, which changes rounding, and SOAP would amplify that.
    options = {"steps": 12, "save_every": 10, "eval_every": 6, "optimizer": "adamw"}
    plain = [row["loss"] for row in train_stories(tmp_path / "cpu", **options).metrics()]
    reads = request.getfixturevalue("simulated_gpu")
    rows = train_stories(tmp_path / "gpu", **options).metrics()
    assert reads == [4, 6, 8, 10, 11, 12]
    means = [sum(plain[a:b]) / (b - a) for a, b in ((0, 4), (4, 6), (6, 8), (8, 12))]
    assert [row["loss"] for row in rows] == pytest.approx(means)


def test_report_first_divergent_step(tmp_path, monkeypatch, simulated_gpu):
    step = Trainer.step

    def inject_nan(self, batch, number):
        if number == 1:
            self.network.tokens.data.fill_(torch.nan)
        return step(self, batch, number)

    monkeypatch.setattr(Trainer, "step", inject_nan)
    with pytest.raises(randombody.UserError, match="diverged to NaN at step 2;"):
        train_stories(tmp_path, steps=12, save_every=10)
    assert simulated_gpu == [4]


def test_report_gpu_out_of_memory(tmp_path, monkeypatch):
    def raise_oom(*_):
        raise torch.OutOfMemoryError("CUDA out of memory")

    monkeypatch.setattr(Trainer, "step", raise_oom)
    with pytest.raises(randombody.UserError, match=r"ran out of memory\. Raise --accumulate"):
        train_stories(tmp_path, steps=2)


@pytest.mark.parametrize("independent_rows", [False, True])
def test_shard_batch_by_process(independent_rows, monkeypatch):
    monkeypatch.setattr("lm.stories.names.INVENTED_NAME_COUNT", 100)
    options = StoryOptions(**TINY_STORIES | {"batch_size": 6, "name_swap": 1, "recipe": "tables"})
    config, dataset = resolve_run(options)
    dataset = StoryDataset(dataset.corpus, replace(config, independent_rows=independent_rows))
    expected = [dataset.batch(step, 9).shard(1, 3) for step in range(5, 9)]
    row_counts, get_indices = [], dataset._get_token_indices
    dataset._get_token_indices = lambda rows, length: (
        row_counts.append(len(rows)) or get_indices(rows, length)
    )
    for prefetch in (False, True):
        batches = list(iter_local_batches(dataset, range(5, 9), 1, 3, prefetch))
        torch.testing.assert_close([*map(vars, batches)], [*map(vars, expected)])
        # Workers append to their own copies of the list.
        assert row_counts == [2 if independent_rows else 6] * 4


STATIC_RUNS = {name: RUNS[name] for name in ("stories", "tables", "long-addition", "imitation")} | {
    task: TaskOptions(**TINY, task=task) for task in ("addition", "dyck", "needle", "modular")
}


@pytest.mark.parametrize("options", STATIC_RUNS.values(), ids=STATIC_RUNS)
def test_static_shapes_preserve_loss_and_gradients(options):
    config, dataset = resolve_run(options)
    batches = list(iter_local_batches(dataset, range(40), 0, 1, False, static_shapes=True))
    layouts = set()
    for batch in batches:
        tensors = [*filter(torch.is_tensor, vars(batch).values()), *(batch.sampled or ())]
        layouts.add(tuple((x.shape, x.stride()) for x in tensors))
    assert len(layouts) == 1

    network = Network(config.model)
    weights = list(network.trained_weights().values())
    for step in (0, 20, 39):
        losses = [compute_loss(network, x) for x in (batches[step], dataset.batch(step, 40))]
        actual, expected = ([loss, *torch.autograd.grad(loss, weights)] for loss in losses)
        torch.testing.assert_close(actual, expected, atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_workers_survive_stop_signal_and_exit_on_close(signal_number):
    _, dataset = resolve_run(RUNS["stories"])
    other_children = set(multiprocessing.active_children())
    batches = iter_local_batches(dataset, range(40), 0, 1, prefetch=True)
    next(batches)
    workers = set(multiprocessing.active_children()) - other_children
    assert workers
    # The signal must come from a process other than the workers' parent, as a scheduler's does.
    pids = " ".join(str(worker.pid) for worker in workers)
    assert os.system(f"kill -{int(signal_number)} {pids}") == 0
    for step in range(1, 20):
        assert torch.equal(next(batches).tokens, dataset.batch(step, 40).tokens)
    batches.close()
    assert [worker.exitcode for worker in workers] == [0] * len(workers)


def test_worker_preserves_user_error_message():
    class FailingDataset:  # a local class cannot be pickled
        supports_workers = True

        def batch(self, step, steps):
            raise randombody.UserError("Too few problems.")

    with pytest.raises(randombody.UserError, match=r"^Too few problems\.$"):
        next(iter_local_batches(FailingDataset(), range(3), 0, 1, prefetch=True))
