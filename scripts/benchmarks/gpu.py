"""Training on a CUDA GPU in bf16: our trainer, and transformers' GPT-2 with `torch.compile`."""

import itertools
import os
from contextlib import closing, contextmanager
from functools import partial

from benchmarks import workloads
from benchmarks.timing import StepIterator, Workload
from lm.errors import UserError
from lm.training.options import MAX_STEPS, StoryOptions

STEPS_PER_CALL = 20  # so that each call includes one update of SOAP's basis
COMPILE_MODES = {"": "default", "_graphs": "reduce-overhead"}  # the second uses CUDA graphs


def describe_gpu() -> str:
    import torch

    if not torch.cuda.is_available():
        raise UserError("--only gpu needs a CUDA GPU, and torch finds none.")
    return torch.cuda.get_device_name()


def make_workloads(data: str, width: int, batch_size: int) -> dict[str, Workload]:
    """Return our recipes and the baseline at one width and batch size, in each compile mode."""
    make_options = partial(
        StoryOptions, data=data, width=width, batch_size=batch_size, steps=MAX_STEPS
    )
    ours = {
        "gpu_paper": make_options(
            recipe="paper",
            heads=workloads.HEADS,
            context=workloads.CONTEXT,
            vocab_size=workloads.VOCAB_SIZE,
        ),
        "gpu_default": make_options(name_swap=workloads.NAME_SWAP),
        "gpu_default_trained": make_options(name_swap=workloads.NAME_SWAP, body="trained"),
    }
    timed: dict[str, Workload] = {}
    for suffix, mode in COMPILE_MODES.items():
        timed[f"gpu_transformers{suffix}"] = partial(set_up_baseline, width, batch_size, mode)
        timed |= {name + suffix: partial(set_up_training, ours[name], mode) for name in ours}
    return timed | {"gpu_default_eager": partial(set_up_training, ours["gpu_default"], None)}


@contextmanager
def set_up_training(options: StoryOptions, compile_mode: str | None) -> StepIterator:
    """Time the trainer's own steps, with the batches that its workers build."""
    if compile_mode:  # as the launcher's --dynamo_backend and --dynamo_mode would
        os.environ.update(ACCELERATE_DYNAMO_BACKEND="inductor", ACCELERATE_DYNAMO_MODE=compile_mode)
    from benchmarks.runs import prepare_run
    from lm.training.process_state import isolate_training
    from lm.training.trainer import build_trainer

    with isolate_training():
        config, dataset, runtime = prepare_run(options)
        trainer = build_trainer(config, runtime)
        with closing(trainer.batches(dataset, range(config.steps))) as batches:
            steps = enumerate(batches)

            def run_steps() -> float:
                for step, batch in itertools.islice(steps, STEPS_PER_CALL):
                    loss_and_norm = trainer.step(batch, step)
                assert loss_and_norm.isfinite().all()  # reading it waits for the GPU
                return STEPS_PER_CALL * batch.tokens.numel()

            yield run_steps


@contextmanager
def set_up_baseline(width: int, batch_size: int, compile_mode: str) -> StepIterator:
    """Time GPT-2 with the same parts frozen. Its batches are made on the GPU, and cost nothing."""
    import torch

    model = workloads.build_gpt2(threads=1, body="random", width=width).cuda()
    compiled = torch.compile(model, mode=compile_mode)
    train_step = workloads.make_hf_step(compiled, batch_size, bf16=True)

    def run_steps() -> float:
        for _ in range(STEPS_PER_CALL):
            loss = train_step()
        assert loss.isfinite()  # reading it waits for the GPU
        return STEPS_PER_CALL * batch_size * workloads.CONTEXT

    yield run_steps
