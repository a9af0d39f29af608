"""One training step and one evaluation, on any device and any number of processes."""

from collections.abc import Generator

import torch
from accelerate import Accelerator
from accelerate.utils import (
    DistributedDataParallelKwargs,
    GradientAccumulationPlugin,
    broadcast,
    gather_object,
)
from torch import Tensor
from torch.nn.utils import parameters_to_vector

from lm.bodies import BODIES
from lm.errors import UserError
from lm.machine import keep_freed_memory
from lm.model.network import Network
from lm.training.config import RunConfig
from lm.training.dataset import Batch, Dataset
from lm.training.feed import iter_local_batches
from lm.training.hardware import dynamo_backend, get_distributed_state
from lm.training.loss import SummedLoss
from lm.training.optimizer import densify_gradients, make_optimizer
from lm.training.runtime import RuntimeSettings

GRADIENT_BUCKET_MB = 1024  # the first gradients are ready last, so one exchange takes them all


class Trainer:
    """A network and its optimiser, prepared by an `Accelerator`."""

    def __init__(self, network: Network, config: RunConfig, runtime: RuntimeSettings) -> None:
        self.config, self.runtime = config, runtime
        self.accelerator = accelerator = make_accelerator(runtime)
        torch.set_num_threads(runtime.threads)
        self.network = network.to(accelerator.device).train()
        self.on_cpu = network.device.type == "cpu"
        self.has_static_shapes = not self.on_cpu or bool(dynamo_backend())
        if self.on_cpu:
            keep_freed_memory()
        if runtime.precision == "bf16":
            network.cast_frozen_weights(torch.bfloat16)
        self.weights = list(network.trained_weights().values())  # frozen ones are left out
        self.model, self.optimizer = accelerator.prepare(
            SummedLoss(network), make_optimizer(network, config.optimizer)
        )

    def batches(self, dataset: Dataset, steps: range) -> Generator[Batch, None, None]:
        """Yield this process's rows of each step's batch."""
        process, processes = self.accelerator.process_index, self.accelerator.num_processes
        return iter_local_batches(
            dataset, steps, process, processes, not self.on_cpu, self.has_static_shapes
        )

    def step(self, batch: Batch, step: int) -> Tensor:
        """Take one optimiser step (counted from 0) on this process's rows of the batch.

        Return the loss and the gradient's norm, still on the device. If they are not finite, the
        weights are spoiled, and the caller must not save them.
        """
        accelerator, config = self.accelerator, self.config.optimizer
        # Seed any dropout, so that a resumed run draws the same masks.
        torch.manual_seed(hash((self.config.model.seed, step, accelerator.process_index)))
        for group in self.optimizer.param_groups:  # `make_optimizer` sets each peak
            group["lr"] = group["peak_lr"] * config.learning_rate_factor(step, self.config.steps)

        self.optimizer.zero_grad()
        loss = self.compute_gradients(batch.to(accelerator.device))
        norm = accelerator.clip_grad_norm_(densify_gradients(self.weights), config.max_grad_norm)
        # SOAP's rotations are matrix products too, but would underflow in fp16.
        in_bf16 = self.runtime.precision == "bf16"
        with torch.autocast(accelerator.device.type, torch.bfloat16, enabled=in_bf16):
            self.optimizer.step()
        if accelerator.num_processes > 1:
            self.broadcast_weights()
        if accelerator.scaler:  # it has skipped a step whose gradient overflowed, so all is well
            norm = norm.nan_to_num(0, 0)
        return torch.stack([loss, norm])

    def compute_gradients(self, batch: Batch) -> Tensor:
        """Backpropagate the mean loss over the targets of all processes, and return that loss."""
        accelerator, num_micro_batches = self.accelerator, self.runtime.accumulate
        num_targets = accelerator.reduce(batch.num_targets, "sum")
        total_loss = torch.zeros((), device=accelerator.device)
        for index in range(num_micro_batches):
            with accelerator.accumulate(self.model):  # only the last exchanges gradients
                loss = self.model(batch.shard(index, num_micro_batches)) / num_targets
                # accelerate averages over micro-batches and processes, and these must be summed.
                accelerator.backward(loss * num_micro_batches * accelerator.num_processes)
            total_loss += loss.detach()
        return accelerator.reduce(total_loss, "sum")

    @torch.no_grad()
    def broadcast_weights(self) -> None:
        """Give every process the main one's weights.

        Equal gradients are not enough: unlike processors round the update differently, and SOAP's
        eigenbasis amplifies the difference.
        """
        values = broadcast(parameters_to_vector(self.weights))
        sizes = [weight.numel() for weight in self.weights]
        for weight, value in zip(self.weights, values.split(sizes), strict=True):
            weight.copy_(value.view_as(weight))

    def evaluate(self, dataset: Dataset, final: bool) -> dict[str, float]:
        """Return the validation metrics over the shards of all processes."""
        self.network.eval()
        with torch.no_grad(), self.accelerator.autocast():
            sums = self.sum_validation(dataset, final)
        self.network.train()
        values = torch.tensor(list(sums.values()), device=self.accelerator.device)
        totals = self.accelerator.reduce(values, "sum").tolist()
        return dataset.metrics(dict(zip(sums, totals, strict=True)))

    def sum_validation(self, dataset: Dataset, final: bool) -> dict[str, float]:
        shard = slice(self.accelerator.process_index, None, self.accelerator.num_processes)
        return dataset.sum_validation(self.network, shard, final)

    @property
    def learning_rate(self) -> float:
        """This is the current rate of the last trained weight, which is usually the unembedding."""
        return float(self.optimizer.param_groups[-1]["lr"])


def make_accelerator(runtime: RuntimeSettings) -> Accelerator:
    if len(set(gather_object([runtime.precision]))) > 1:
        raise UserError("The processes use different precisions. Set the same one on each.")
    distribution = DistributedDataParallelKwargs(
        bucket_cap_mb=GRADIENT_BUCKET_MB,
        find_unused_parameters=runtime.body_class not in BODIES.values(),
    )
    return Accelerator(
        cpu=get_distributed_state().device.type == "cpu",
        mixed_precision="no" if runtime.precision == "fp32" else runtime.precision,
        gradient_accumulation_plugin=GradientAccumulationPlugin(num_steps=runtime.accumulate),
        log_with=list(runtime.trackers) or None,
        project_dir=runtime.directory,
        kwargs_handlers=[distribution],
    )
