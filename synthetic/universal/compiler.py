"""Compile a target's weights into the embedding that makes a fixed body compute the same thing."""

import functools
import math
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from lm.bodies.universal_layout import SKIP, Block, Layout
from lm.errors import UserError
from lm.machine import check_memory, format_count
from lm.model import seeded
from lm.model.config import ModelConfig, Scales
from lm.model.context import ForwardContext
from lm.model.hooks import Recording
from lm.model.lora import merge_weight
from lm.model.network import Network

BodyKind = Literal["sparse", "random"]


class BodyOutput(NamedTuple):
    outputs: Tensor  # [batch, time, target width]
    attention: Tensor  # [layers, batch, heads, query, key] attention weights


class FixedBody:
    """A frozen body that can simulate every target whose shape is `layout`."""

    def __init__(
        self, kind: BodyKind, layout: Layout, seed: int = 0, width: int | None = None
    ) -> None:
        """Build the body. A random one accepts any `width`, but is exact only from the layout's."""
        if kind == "sparse" and width not in (None, layout.width):
            raise UserError(f"This sparse body has width {layout.width:,}, and no other.")
        self.kind, self.layout, self.width = kind, layout, width or layout.width
        _check_memory(kind, layout, self.width)
        # A gain of 1 is N(0, 1 / width) for queries and keys; the heads' values share one matrix.
        scales = Scales(value=math.sqrt(layout.heads))
        self._network = _make_network(f"universal-{kind}", layout, self.width, seed, scales)
        shape = self.width, layout.target_width
        if kind == "random":
            self.readout = seeded.normal(f"{seed}/readout", *shape, self.width**-0.5).double()
        else:
            # The read-out sums the "out" blocks.
            is_out = torch.tensor([block.role == "out" for block in layout.blocks])
            self.readout = is_out[:, None].double().kron(torch.eye(shape[1], dtype=torch.float64))

    @property
    def digest(self) -> str:
        return self._network.frozen_digest()

    def compile(self, target: Network) -> Tensor:
        """Return the embedding E [target width, body width]: the body's input is `x @ E`."""
        if Layout.of(target.config) != self.layout:
            raise UserError("The target is not of the class that this body was made for.")
        if self.kind == "sparse":
            return compute_path_products(target, self.layout, subtract_heads=True)
        return compute_path_products(target, self.layout) @ self._pseudo_inverse

    def run(self, inputs: Tensor) -> BodyOutput:
        outputs, maps = run_body(self._network, inputs)
        return BodyOutput(outputs @ self.readout, maps)

    @functools.cached_property
    def _pseudo_inverse(self) -> Tensor:
        """Return pinv(T(body)), so that E = T(target) pinv(T(body)) gives E T(body) = T(target)."""
        products = compute_path_products(self._network, self.layout, readout=self.readout)
        norms = products.norm(dim=0)  # they vary widely with path length, which hurts conditioning
        return torch.linalg.pinv(products / norms) / norms[:, None]


def compute_path_products(
    network: Network, layout: Layout, readout: Tensor | None = None, subtract_heads: bool = False
) -> Tensor:
    """Return T(network): for each block, the value matrices on its path times Q, K or `readout`.

    With `subtract_heads`, a skipped layer contributes I - sum(W) in place of I. That cancels the
    heads' blocks, which the sparse body's residual connection also carries forward.
    """
    layers: Any = network.body.layers
    width, heads = network.config.width, layout.heads
    queries, keys = (
        [merge_weight(getattr(layer, name)).double().T.chunk(heads, 1) for layer in layers]
        for name in ("query", "key")
    )
    values = [merge_weight(layer.value).double().T.chunk(heads) for layer in layers]
    if readout is None:
        readout = torch.eye(width, dtype=torch.float64)

    def compute_block_columns(block: Block) -> Tensor:
        if block.role == "out":
            product = readout
        else:
            product = (queries if block.role == "query" else keys)[len(block.path)][block.head]
        for layer, head in reversed(list(enumerate(block.path))):  # right to left is cheaper
            if head != SKIP:
                product = values[layer][head] @ product
            elif subtract_heads:
                product = product - sum(value @ product for value in values[layer])
        return product

    return torch.cat([compute_block_columns(block) for block in layout.blocks], 1).detach()


@torch.no_grad()
def run_body(network: Network, inputs: Tensor) -> BodyOutput:
    """Run a float64 network's body on input vectors [batch, time, width]."""
    recording = Recording()
    outputs = network.body(inputs, ForwardContext(observers=(recording,)))
    return BodyOutput(outputs, torch.stack(recording.attention))


def make_random_target(layout: Layout, seed: int) -> Network:
    """Return a target with random weights."""
    # With residual connections, smaller values keep the activations near unit size.
    scales = Scales(query_key=layout.target_width**-0.25, value=0.5 if layout.residual else 1.0)
    return _make_network("attention-only", layout, layout.target_width, seed, scales)


def is_target(config: ModelConfig) -> bool:
    return config.architecture == "attention-only" and config.wiring != "residual-norm"


def convert_to_target(network: Network) -> Network:
    """Return a float64 copy of a trained network, or reject one that cannot be compiled."""
    if not is_target(network.config):
        raise UserError(
            "A target has attention alone, and no LayerNorm. Train one with "
            "--architecture attention-only --wiring plain (or residual)."
        )
    return Network(network.config, network.stored_weights()).double().eval()


def _check_memory(kind: BodyKind, layout: Layout, width: int) -> None:
    # In bytes. Either body needs a few copies of its activations and the list of blocks. A random
    # one also needs its value matrices and the factors of the pseudo-inverse.
    size = width * (3000 + 40 * layout.target_width) + 500 * width // layout.target_width
    if kind == "random":
        size += 8 * width * (layout.heads * layout.layers * width + 8 * max(width, layout.width))
    check_memory(
        f"A {kind} body of width {format_count(width)}", size, "Use fewer layers or heads."
    )


def _make_network(
    architecture: str, layout: Layout, width: int, seed: int, scales: Scales
) -> Network:
    """Build a float64 network for its body alone, with placeholder sizes for the rest."""
    config = ModelConfig(
        vocab_size=1,
        context=1,
        width=width,
        layers=layout.layers,
        heads=layout.heads,
        mlp_width=1,
        seed=seed,
        trained=(),
        architecture=architecture,
        matrices="normal",
        scales=scales,
        head_width=layout.target_width,
        wiring="residual" if layout.residual else "plain",
    )
    return Network(config).double().eval()
