"""Defaults for the keys of a transformers configuration that must agree with the model's shape."""

import math
from typing import Any

from lm.model.config import ModelConfig

# Without a fused kernel, the memory for each token is proportional to the scan's chunk size.
MAMBA2_CHUNK_SIZE = 16


def derive_defaults(config: ModelConfig, stock: Any, has_attention_heads: bool) -> dict[str, Any]:
    """Return defaults by key, of which a type may have any. `stock` is its own default config."""
    head_width = config.width // config.heads
    max_positions = getattr(stock, "max_position_embeddings", 0)
    defaults: dict[str, Any] = {
        "query_pre_attn_scalar": head_width,
        "max_position_embeddings": max(max_positions, config.context),
        "attention_types": [[["local" if n % 2 else "global"], 1] for n in range(config.layers)],
    }
    if rotary_dim := getattr(stock, "rotary_dim", None):
        defaults["rotary_dim"] = min(rotary_dim, head_width // 2 * 2)
    if has_attention_heads:
        defaults |= {"num_key_value_heads": config.heads, "head_dim": head_width}
    if stock.model_type == "mamba2":
        defaults |= _derive_mamba2_defaults(config, stock)
    return defaults


def _derive_mamba2_defaults(config: ModelConfig, stock: Any) -> dict[str, int]:
    """Satisfy num_heads * head_dim == expand * width, with n_groups a divisor of num_heads."""
    options = config.body_options
    inner_width = options.get("expand", stock.expand) * config.width
    head_dim = options.get("head_dim", math.gcd(inner_width, stock.head_dim))
    num_heads = options.get("num_heads", inner_width // head_dim)
    return {
        "num_heads": num_heads,
        "head_dim": inner_width // num_heads,
        "n_groups": math.gcd(num_heads, stock.n_groups),
        "chunk_size": MAMBA2_CHUNK_SIZE,
    }
