"""Measures the error that a narrow precision must cause, whatever code computes the network.

It runs a graph twice in torch, in float64: once exactly, and once with the operands of its
convolutions and matrix products rounded. `tc.compare` sets its bounds by the difference. The
rounding is written afresh here, so that a mistake in the compiler's shows as a mismatch.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from tinyconv.errors import UnsupportedError
from tinyconv.ir import ops
from tinyconv.ir.dtypes import FORMATS
from tinyconv.ir.graph import Network, Node
from tinyconv.tools.analysis.differences import relative_error
from tinyconv.tools.analysis.precision import Rounded
from tinyconv.tools.reference.choices import PinnedChoices
from tinyconv.tools.reference.graphs import apply_with_torch, values_with_torch

SMALLEST_NORMAL_EXPONENT = -125  # of float32, as `frexp` gives it


def round_to(x: Tensor, precision: str) -> Tensor:
    """Rounds x to float32 and then to `precision`, and returns it in its own dtype.

    A tie goes to even, but in TF32 away from zero.
    """
    single = x.float()
    if precision != "tf32":
        return single.to(getattr(torch, precision)).to(x.dtype)
    exponent = torch.frexp(single.double()).exponent.clamp(min=SMALLEST_NORMAL_EXPONENT)
    step = 2.0 ** (exponent.double() - FORMATS["tf32"].digits)
    return ((single.abs() / step + 0.5).floor() * step).copysign(single).float().to(x.dtype)


@dataclass(frozen=True)
class Overflow:
    """Names a product that has a finite operand which rounds to infinity, and how large it is."""

    node: Node
    magnitude: float


def apply_any(node: Node, operands: list[Tensor]) -> Tensor:
    """Computes a node with torch or, for a user's op that has no formula, by its `evaluate`."""
    try:
        return apply_with_torch(node, operands)
    except UnsupportedError:
        return torch.tensor(node.op.evaluate(*(x.float().numpy() for x in operands)))


class RoundedReference:
    """Runs a network with and without rounding, where `products` says which nodes round what.

    `errors` then holds each value's relative error by name, and `overflow` the first overflow.
    """

    def __init__(
        self,
        network: Network,
        inputs: Sequence[Tensor],
        precision: str,
        products: Mapping[str, Rounded],
    ) -> None:
        self.network, self.precision, self.products = network.flattened, precision, products
        self.overflow: Overflow | None = None
        choices = PinnedChoices(network)
        self._exact = values_with_torch(network, inputs, "float64", choices.recording(apply_any))
        values = values_with_torch(
            network, inputs, "float64", choices.repeating(self._apply_rounded)
        )
        self.errors = {
            name: relative_error(x.numpy(), self._exact[name].numpy()) for name, x in values.items()
        }

    def _apply_rounded(self, node: Node, operands: list[Tensor]) -> Tensor:
        """Computes a node, with its operands rounded first if it is one of the products."""
        if node.name not in self.products:
            return apply_any(node, operands)
        if not node.op.is_built_in:  # Any of its operands may be the factors.
            rounded = [self._round(node, x) if x.is_floating_point() else x for x in operands]
            return apply_any(node, rounded)
        x, weight, *bias = operands
        if self.products[node.name].weight:
            scale = self._folded_scale(node, weight)
            weight = self._round(node, weight * scale) / scale
        return apply_any(node, [self._round(node, x), weight, *bias])

    def _round(self, node: Node, x: Tensor) -> Tensor:
        """Rounds an operand. What overflows is noted and left as it is, to excuse no error."""
        rounded = round_to(x, self.precision)
        overflows = rounded.isinf() & x.float().isfinite()
        if overflows.any() and not self.overflow:
            self.overflow = Overflow(node, float(x[overflows].abs().max()))
        return torch.where(overflows, x, rounded)

    def _folded_scale(self, node: Node, weight: Tensor) -> Tensor | float:
        """Returns the factor by which the batch norms folded into a node scale its weight.

        The compiler rounds the weight after that folding, so the reference must too.
        """
        scale = None
        norm = self._next_folded_norm(node, after=node)
        while norm is not None:
            assert isinstance(norm.op, ops.BatchNorm)
            variance, gain = (self._exact[name] for name in norm.inputs[2:4])
            factor = gain / (variance + norm.op.eps).sqrt()
            scale = factor if scale is None else factor * scale
            norm = self._next_folded_norm(node, after=norm)
        if scale is None:
            return 1.0
        scale = torch.where(scale == 0, 1, scale)  # The caller divides by it again.
        if isinstance(node.op, ops.ConvTranspose):  # Its weight is (in, out / groups, *kernel).
            by_group = scale.reshape(node.op.groups, -1)
            scale = by_group.repeat_interleave(len(weight) // node.op.groups, 0)
        return scale.reshape(*scale.shape, *[1] * (weight.ndim - scale.ndim))

    def _next_folded_norm(self, product: Node, after: Node) -> Node | None:
        """Finds a batch norm that reads `after` and was folded into `product`."""
        folded_layers = self.products[product.name].folded
        for reader in self.network.readers(after):
            if isinstance(reader.op, ops.BatchNorm) and reader.layer in folded_layers:
                return reader
        return None
