"""Time llama.cpp as a generation baseline, on a random fp32 GPT-2 of the same shape as ours."""

import json
import shutil
import subprocess
import time
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from benchmarks.timing import StepIterator
from benchmarks.workloads import CONTEXT, HEADS, LAYERS, NEW_TOKENS, VOCAB_SIZE, WIDTH
from lm.errors import UserError

PROGRAM = "llama-bench"
MATRIX_SHAPES = {  # (outputs, inputs), as multiples of the width
    "attn_qkv": (3, 1),
    "attn_output": (1, 1),
    "ffn_up": (4, 1),
    "ffn_down": (1, 4),
}


def is_installed() -> bool:
    if shutil.which(PROGRAM) and not find_spec("gguf"):
        raise UserError(f"{PROGRAM} is on the PATH, but gguf is missing. Run: pip install gguf")
    return bool(shutil.which(PROGRAM))


@contextmanager
def generation(scratch: Path, threads: int) -> StepIterator:
    """Yield a step that runs llama-bench, whose speed excludes loading the model and sampling."""
    model = scratch / "gpt2.gguf"
    write_model(model)
    flags = {
        "-m": model,
        "-t": threads,
        "-p": 0,
        "-n": NEW_TOKENS,
        "-r": 3,
        "-ngl": 0,
        "-o": "json",
    }
    command = [PROGRAM, *(str(word) for flag in flags.items() for word in flag)]

    def step() -> float:
        start = time.perf_counter()
        (report,) = json.loads(subprocess.run(command, check=True, capture_output=True).stdout)
        # The caller divides by the elapsed time, which gives back llama-bench's own tokens/s.
        return float(report["avg_ts"]) * (time.perf_counter() - start)

    yield step


def write_model(path: Path) -> None:
    from gguf import GGUFWriter

    writer, rng = GGUFWriter(path, "gpt2"), np.random.default_rng(0)
    writer.add_context_length(CONTEXT)
    writer.add_embedding_length(WIDTH)
    writer.add_feed_forward_length(4 * WIDTH)
    writer.add_block_count(LAYERS)
    writer.add_head_count(HEADS)
    writer.add_layer_norm_eps(1e-5)
    writer.add_tokenizer_model("no_vocab")
    writer.add_vocab_size(VOCAB_SIZE)

    def add_layer(name: str, *shape: int, bias: bool = True) -> None:
        writer.add_tensor(f"{name}.weight", 0.02 * rng.standard_normal(shape, np.float32))
        if bias:
            writer.add_tensor(f"{name}.bias", np.zeros(shape[0], np.float32))

    for name, rows in (
        ("token_embd", VOCAB_SIZE),
        ("position_embd", CONTEXT),
        ("output", VOCAB_SIZE),
    ):
        add_layer(name, rows, WIDTH, bias=False)
    add_layer("output_norm", WIDTH)
    for layer in range(LAYERS):
        for name in ("attn_norm", "ffn_norm"):
            add_layer(f"blk.{layer}.{name}", WIDTH)
        for name, (outputs, inputs) in MATRIX_SHAPES.items():
            add_layer(f"blk.{layer}.{name}", outputs * WIDTH, inputs * WIDTH)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
