"""`train` works under any global settings of its caller, and leaves them unchanged."""

from contextlib import contextmanager
from functools import partial

import pytest
import torch
from accelerate import Accelerator
from accelerate.state import is_initialized

import randombody
from tests.support import TINY_STORIES, assert_same_weights


@contextmanager
def use_float64():
    torch.set_default_dtype(torch.float64)
    try:
        yield
        assert torch.get_default_dtype() == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize(
    "context", [torch.no_grad, torch.inference_mode, use_float64, partial(torch.autocast, "cpu")]
)
def test_train_ignores_torch_settings(story_run, tmp_path, context):
    with context():
        is_grad_enabled, rng_state = torch.is_grad_enabled(), torch.get_rng_state()
        model = randombody.train(**TINY_STORIES, steps=30, out=tmp_path)
        assert torch.is_grad_enabled() == is_grad_enabled
        assert torch.get_rng_state().equal(rng_state)
        assert len(model.generate(["Once"], max_tokens=3)) == 1
    assert_same_weights(story_run.directory, tmp_path)


def test_train_preserves_callers_accelerator(tmp_path):
    randombody.train(**TINY_STORIES, steps=1, out=tmp_path / "before")
    assert not is_initialized()
    accelerator = Accelerator(cpu=True, mixed_precision="no", gradient_accumulation_steps=4)
    options = TINY_STORIES | {"precision": "bf16", "accumulate": 2}
    randombody.train(**options, steps=1, out=tmp_path / "after")
    assert (accelerator.gradient_accumulation_steps, accelerator.mixed_precision) == (4, "no")
