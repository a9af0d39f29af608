"""The timed workloads: our trainer and generator, transformers' GPT-2, and a matrix product.

Each runs in its own process and imports only what it needs, so that peak memory is comparable.
"""

import itertools
from collections.abc import Callable
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from benchmarks.timing import StepIterator
from lm.training.options import MAX_STEPS, Precision, StoryOptions
from synthetic.options import TaskOptions

WIDTH, LAYERS, HEADS, VOCAB_SIZE, BATCH, CONTEXT = 512, 2, 8, 4096, 16, 256
FLOPS_PER_TOKEN = 48 * WIDTH**2 * LAYERS + 6 * VOCAB_SIZE * WIDTH + 6 * CONTEXT * WIDTH * LAYERS
NEW_TOKENS, PROMPT = 200, "Once upon a time"
MATRIX_SIDE, DOCUMENTS = 2048, 2000
FEED_BATCH_SIZE = 64
NAME_SWAP = 0.8  # the default for TinyStories on the Hub, which a local copy does not get


def make_gpt2_options(data: str, **more: Any) -> StoryOptions:
    shape: dict[str, Any] = {"width": WIDTH, "layers": LAYERS, "heads": HEADS, "context": CONTEXT}
    text: dict[str, Any] = {"data": data, "vocab_size": VOCAB_SIZE, "max_documents": DOCUMENTS}
    return StoryOptions(recipe="paper", batch_size=BATCH, **text | shape | more)


def set_up(data: str, directory: Path, precision: Precision | None) -> dict[str, Any]:
    """Train a run to generate from, and return the hardware settings that it chose."""
    from lm.errors import UserError
    from randombody.training import run_training

    run = run_training(make_gpt2_options(data, steps=2, out=directory, precision=precision))
    assert run is not None
    if run.record.model.vocab_size != VOCAB_SIZE:
        raise UserError(f"{data} has too little text for {VOCAB_SIZE:,} tokens.")
    chosen = {name: run.record.settings[name] for name in ("precision", "threads")}
    return {"hardware": run.record.hardware} | chosen


@contextmanager
def set_up_training(options: StoryOptions | TaskOptions, steps: int = 1) -> StepIterator:
    """Time the trainer's own step, from building a batch to the update.

    Each call takes `steps` batches from all over a run, since its last tenth may cost more.
    """
    from app.cli import limit_openmp_spinning

    limit_openmp_spinning()
    from benchmarks.runs import prepare_run
    from lm.training.process_state import isolate_training
    from lm.training.trainer import build_trainer

    with isolate_training():
        config, dataset, runtime = prepare_run(options)
        trainer = build_trainer(config, runtime)

        def run_step() -> float:
            tokens = 0
            for step in range(steps):
                trainer.step(batch := dataset.batch(step, steps), step)
                tokens += batch.tokens.numel()
            return tokens

        yield run_step


@contextmanager
def set_up_feeding(data: str) -> StepIterator:
    """Time building the default recipe's batches, at a GPU's batch size, on one thread."""
    import torch

    from benchmarks.runs import prepare_run

    torch.set_num_threads(1)
    options = StoryOptions(
        data=data, max_documents=DOCUMENTS, batch_size=FEED_BATCH_SIZE, name_swap=NAME_SWAP
    )
    _, dataset, _ = prepare_run(options)
    steps = itertools.count()
    yield lambda: dataset.batch(next(steps), MAX_STEPS).tokens.numel()


@contextmanager
def set_up_generation(model: Path | str, threads: int, stories: int = 1) -> StepIterator:
    from app.cli import limit_openmp_spinning

    limit_openmp_spinning()
    import torch

    import randombody
    from lm.stories.generation import BatchGenerator
    from lm.stories.model import StoryModel
    from lm.stories.sampling import Sampler

    torch.set_num_threads(threads)
    loaded, seeds = randombody.load(model), itertools.count()
    assert isinstance(loaded, StoryModel)
    tokenizer = loaded.tokenizer
    prompt = [tokenizer.end, *tokenizer.encode(PROMPT)]

    def run_step() -> float:
        """Generate as `model.generate` does, but ignore the end-of-text token, as the peers do."""
        generate = BatchGenerator(loaded.network).generate_tokens
        streams = [generate(prompt, Sampler(), next(seeds), NEW_TOKENS) for _ in range(stories)]
        return sum(len(list(tokenizer.decode_stream(tokens))) for tokens in streams)

    yield run_step


@contextmanager
def set_up_hf_training(threads: int, bf16: bool, body: str) -> StepIterator:
    train_step = make_hf_step(build_gpt2(threads, body), BATCH, bf16)

    def run_step() -> float:
        train_step()
        return BATCH * CONTEXT

    yield run_step


@contextmanager
def set_up_hf_generation(threads: int, bf16: bool) -> StepIterator:
    import torch

    model, prompt = build_gpt2(threads, "trained").eval(), torch.tensor([[1, 2, 3, 4]])
    sampling = {"do_sample": True, "temperature": 0.8, "top_k": 0, "top_p": 0.95}

    def run_step() -> float:
        with torch.inference_mode(), torch.autocast("cpu", torch.bfloat16, enabled=bf16):
            story = model.generate(prompt, max_new_tokens=NEW_TOKENS, use_cache=True, **sampling)
        return story.shape[1] - prompt.shape[1]

    yield run_step


@contextmanager
def matrix_product(threads: int, bf16: bool) -> StepIterator:
    import torch

    torch.set_num_threads(threads)
    shape, dtype = (3, MATRIX_SIDE, MATRIX_SIDE), torch.bfloat16 if bf16 else torch.float32
    a, b, product = torch.randn(shape).to(dtype)

    def run_step() -> float:
        torch.mm(a, b.T, out=product)
        return 2 * MATRIX_SIDE**3 / 1e9

    yield run_step


def make_hf_step(model: Any, batch_size: int, bf16: bool) -> Callable[[], Any]:
    """Return a function that takes one AdamW step on random tokens, and returns the loss."""
    import torch

    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer, device = torch.optim.AdamW(weights, 6e-4, fused=True), weights[0].device

    def train_step() -> Any:
        tokens = torch.randint(VOCAB_SIZE, (batch_size, CONTEXT), device=device)
        with torch.autocast(device.type, torch.bfloat16, enabled=bf16):
            loss = model(tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss

    return train_step


def build_gpt2(threads: int, body: str, width: int = WIDTH) -> Any:
    import torch
    import transformers

    torch.set_num_threads(threads)
    transformers.logging.set_verbosity_error()
    config = transformers.GPT2Config(
        vocab_size=VOCAB_SIZE,
        n_positions=CONTEXT,
        n_embd=width,
        n_layer=LAYERS,
        n_head=HEADS,
        tie_word_embeddings=False,
        activation_function="gelu_pytorch_tanh",  # the default, in one kernel and a quarter faster
        **dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0),
        **dict.fromkeys(["bos_token_id", "eos_token_id"], None),
    )
    model = transformers.GPT2LMHeadModel(config)
    if body == "random":
        model.transformer.h.requires_grad_(False)
        model.transformer.ln_f.requires_grad_(False)
    return model
