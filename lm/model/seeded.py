"""Seeded random draws that are bit for bit the same on every machine.

A frozen body is never stored: it is drawn again from its seed. Library samplers may change
between versions, so these draw from SHAKE-256 and stay in integers until one final
multiplication, whose result is rounded to a value that bfloat16 holds exactly.

Saved runs depend on every bit that this file produces. Add to it; never change what it returns.
"""

import hashlib
import math

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

BYTES_PER_NORMAL = 8
MIXING_ROUNDS = 24  # entries stay within 2 ** 12, so int16 holds them


def normal(key: str, rows: int, columns: int, std: float) -> Tensor:
    """Draw independent, nearly normal entries. Each is a centred sum of eight random bytes."""
    stream = hashlib.shake_256(key.encode()).digest(BYTES_PER_NORMAL * rows * columns)
    draws = np.frombuffer(stream, np.uint8).reshape(BYTES_PER_NORMAL, rows, columns)
    centred = draws.sum(0, dtype=np.int16) - BYTES_PER_NORMAL * 255 // 2
    return _scale_to_bfloat16(centred, std / math.sqrt(BYTES_PER_NORMAL * (256**2 - 1) / 12))


def orthogonal(key: str, rows: int, columns: int, std: float) -> Tensor:
    """Draw an orthogonal matrix, scaled to entries of size `std`. Its longer side must be even.

    Start from the identity, then repeatedly pair the rows at random and replace each pair
    (a, b) by (a + b, a - b). That is a rotation times sqrt(2), and it is exact in integers.
    """
    long, short = max(rows, columns), min(rows, columns)
    matrix = np.eye(long, short, dtype=np.int16)
    for sort_keys in _draw_uint64(key, MIXING_ROUNDS * long).reshape(MIXING_ROUNDS, long):
        a, b = np.split(matrix[np.argsort(sort_keys, kind="stable")], 2)
        matrix = np.concatenate([a + b, a - b])
    scaled = _scale_to_bfloat16(matrix, std * math.sqrt(long / 2**MIXING_ROUNDS))
    return scaled if rows >= columns else scaled.T


def integers(key: str, count: int, below: int) -> NDArray[np.int64]:
    """Draw `count` integers from 0 to `below - 1`."""
    return (_draw_uint64(key, count) % np.uint64(below)).astype(np.int64)


def permutation(key: str, size: int) -> NDArray[np.int64]:
    return np.argsort(_draw_uint64(key, size), kind="stable")


def _draw_uint64(key: str, count: int) -> NDArray[np.uint64]:
    return np.frombuffer(hashlib.shake_256(key.encode()).digest(8 * count), "<u8")


def _scale_to_bfloat16(values: NDArray[np.int16], factor: float) -> Tensor:
    return torch.from_numpy(values.astype(np.float32) * np.float32(factor)).bfloat16().float()
