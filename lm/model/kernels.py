"""Faster equivalents of attention and GELU, chosen by device and precision."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

ROW_MULTIPLE = 32
# Given a bias, torch may otherwise choose cuDNN, which plans anew for each sequence length.
GPU_BACKENDS = [SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def fast_attention(q: Tensor, k: Tensor, v: Tensor, bias: Tensor, dropout: float = 0) -> Tensor:
    """Compute softmax(q k^T / sqrt(head_size) + bias) v, where `bias` includes a causal mask.

    q, k and v are [batch, heads, time, head_size].
    """
    if not q.is_cpu:
        with sdpa_kernel(GPU_BACKENDS):
            return F.scaled_dot_product_attention(q, k, v, bias, dropout)
    if q.dtype == torch.bfloat16:  # on a CPU, the fused kernel is slow at this precision
        return F.dropout((q * q.shape[3] ** -0.5 @ k.mT).add_(bias).softmax(-1), dropout) @ v
    return F.scaled_dot_product_attention(q, k, v, bias, dropout)


def gelu(x: Tensor, tanh: bool) -> Tensor:
    """Apply GELU, or its tanh approximation if that makes a difference at this precision."""
    # The two differ by at most 0.0005, which bfloat16 rounds away, and on a CPU the
    # approximation is four times slower.
    cpu_bfloat16 = x.is_cpu and x.dtype == torch.bfloat16
    return F.gelu(x, approximate="tanh" if tanh and not cpu_bfloat16 else "none")


def pad_rows(x: Tensor, value: float = 0) -> Tensor:
    """Under CPU autocast, pad the first dimension to a multiple of `ROW_MULTIPLE`.

    Torch compiles and caches a bfloat16 kernel for each shape of matrix product. If the number of
    rows changes at every step, that takes time, and the cache fragments the heap.
    """
    if not (x.is_cpu and torch.is_autocast_enabled("cpu")):
        return x
    return F.pad(x, (0, 0) * (x.ndim - 1) + (0, -len(x) % ROW_MULTIPLE), value=value)


def to_autocast_dtype(x: Tensor) -> Tensor:
    """Cast `x` to the dtype of matrix products, if autocast is on."""
    device = x.device.type
    return x.to(torch.get_autocast_dtype(device)) if torch.is_autocast_enabled(device) else x
