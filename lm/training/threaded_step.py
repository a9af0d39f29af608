"""A faster step for one CPU process, in which each core takes whole micro-batches."""

from typing import Any, override

import torch
from torch import Tensor

from lm.model.tables import is_table
from lm.training.dataset import Batch, Dataset
from lm.training.loss import compute_loss
from lm.training.soap import Soap
from lm.training.step import Trainer
from lm.training.workers import WorkerPool

MIN_EVAL_SEQUENCES = 50  # for estimating how many threads an evaluation can keep busy


class ThreadedTrainer(Trainer):
    """Computes the same gradients as `Trainer`, on a `WorkerPool` in place of torch's threads."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        torch.set_num_threads(1)
        self.workers = WorkerPool(self.runtime.threads)
        self.sparse_gradients = isinstance(self.optimizer.optimizer, Soap)  # AdamW refuses them
        if self.sparse_gradients:
            self.optimizer.optimizer.workers = self.workers

    @override
    def compute_gradients(self, batch: Batch) -> Tensor:
        def forward_and_backward(micro_batch: Batch) -> tuple[Tensor, tuple[Tensor, ...]]:
            with self.accelerator.autocast():
                loss = compute_loss(self.network, micro_batch, self.sparse_gradients)
            # Unlike `loss.backward()`, this is safe and repeatable on several threads at once.
            return loss.detach(), torch.autograd.grad(loss, self.weights, materialize_grads=True)

        micro_batches, threads = self.workers.split_batch(
            batch, self.config.model.width, self.runtime.accumulate
        )
        total_loss = torch.zeros(())
        total_gradients = [
            torch.zeros(weight.shape, layout=torch.sparse_coo)
            if self.sparse_gradients and is_table(name)
            else torch.zeros_like(weight)
            for name, weight in self.network.trained_weights().items()
        ]
        for loss, gradients in self.workers.map(forward_and_backward, micro_batches, threads):
            total_loss += loss
            for total, gradient in zip(total_gradients, gradients, strict=True):
                total += gradient
        num_targets = batch.num_targets
        for weight, total in zip(self.weights, total_gradients, strict=True):
            weight.grad = (total.coalesce() if total.is_sparse else total).div_(num_targets)
        return total_loss / num_targets

    @override
    def sum_validation(self, dataset: Dataset, final: bool) -> dict[str, float]:
        def score(shard: slice) -> dict[str, float]:
            return dataset.sum_validation(self.network, shard, final)

        model = self.config.model
        threads = self.workers.choose_threads(MIN_EVAL_SEQUENCES * model.context * model.width)
        shards = [slice(n, None, threads) for n in range(threads)]
        results = list(self.workers.map(score, shards, threads))
        return {name: sum(result[name] for result in results) for name in results[0]}
