import hashlib
import math

import pytest
import torch

from lm.model import seeded


def test_normal_matches_python_reference():
    stream = hashlib.shake_256(b"key").digest(8 * 6)
    sums = [sum(stream[entry::6]) - 1020 for entry in range(6)]
    expected = torch.tensor(sums) * 0.5 / math.sqrt(8 * 65535 / 12)
    assert torch.equal(seeded.normal("key", 2, 3, 0.5).flatten(), expected.bfloat16().float())


@pytest.mark.parametrize("draw", [seeded.normal, seeded.orthogonal])
def test_normal_distribution_and_bf16_exactness(draw):
    matrix = draw("key", 300, 200, 0.02)
    assert matrix.std() == pytest.approx(0.02, rel=0.02)
    assert matrix.mean().abs() < 0.001
    assert (matrix.abs() < 0.02).float().mean() == pytest.approx(0.68, abs=0.02)
    assert torch.equal(matrix, matrix.bfloat16().float())
    assert not torch.equal(matrix, draw("other", 300, 200, 0.02))


@pytest.mark.parametrize("shape", [(2, 2), (6, 6), (120, 30), (30, 120)])
def test_orthogonal_singular_values(shape):
    singular_values = torch.linalg.svdvals(
        seeded.orthogonal("key", *shape, 1 / math.sqrt(max(shape)))
    )
    torch.testing.assert_close(singular_values, torch.ones(min(shape)), atol=0.01, rtol=0)
