"""What rounding the operands of some products costs torch, on a graph as it was built.

All else is in float64, so the errors are those of rounding alone. Like `reference`, this shares no
code with the compiler, its rounding included.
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
from tinyconv.tools.reference.graphs import apply_with_torch, values_with_torch


def round_to(x: Tensor, precision: str) -> Tensor:
    """Through float32 to the nearest value. A tie goes to even, but in TF32 away from zero."""
    single = x.float()
    if precision != "tf32":
        return single.to(getattr(torch, precision)).to(x.dtype)
    exponent = torch.frexp(single.double()).exponent.clamp(min=-125)
    step = 2.0 ** (exponent.double() - FORMATS["tf32"].digits)
    return ((single.abs() / step + 0.5).floor() * step).copysign(single).float().to(x.dtype)


@dataclass(frozen=True)
class Overflow:
    """The first product with a finite operand that rounds to infinity."""

    node: Node
    magnitude: float


def apply_any(node: Node, operands: list[Tensor]) -> Tensor:
    try:
        return apply_with_torch(node, operands)
    except UnsupportedError:  # the user's own op, which does the same with and without rounding
        return torch.tensor(node.op.evaluate(*(x.float().numpy() for x in operands)))


class RoundedReference:
    """`products` says which nodes round what."""

    def __init__(
        self,
        network: Network,
        inputs: Sequence[Tensor],
        precision: str,
        products: Mapping[str, Rounded],
    ) -> None:
        self.network, self.precision, self.products = network, precision, products
        self.overflow: Overflow | None = None
        self._exact = values_with_torch(network, inputs, "float64", apply_any)
        values = values_with_torch(network, inputs, "float64", self._apply_rounded)
        self.errors = {
            name: relative_error(x.numpy(), self._exact[name].numpy()) for name, x in values.items()
        }

    def _apply_rounded(self, node: Node, operands: list[Tensor]) -> Tensor:
        if node.name not in self.products:
            return apply_any(node, operands)
        x, weight, *bias = operands
        if self.products[node.name].weight:
            scale = self._folded_scale(node, weight)
            weight = self._round(node, weight * scale) / scale
        return apply_any(node, [self._round(node, x), weight, *bias])

    def _round(self, node: Node, x: Tensor) -> Tensor:
        """What overflows is noted and kept as it is, so that it excuses no error."""
        near = round_to(x, self.precision)
        lost = near.isinf() & x.float().isfinite()
        if lost.any() and not self.overflow:
            self.overflow = Overflow(node, float(x[lost].abs().max()))
        return torch.where(lost, x, near)

    def _folded_scale(self, node: Node, weight: Tensor) -> Tensor | float:
        """By which batch norms multiply each weight before it is rounded."""
        scale, last, folded = None, node, self.products[node.name].folded
        while norms := [
            reader
            for reader in self.network.readers(last)
            if isinstance(reader.op, ops.BatchNorm) and reader.layer in folded
        ]:
            last = norms[0]
            assert isinstance(last.op, ops.BatchNorm)
            variance, gain = (self._exact[name] for name in last.inputs[2:4])
            scale = gain / (variance + last.op.eps).sqrt() * (1 if scale is None else scale)
        if scale is None:
            return 1.0
        scale = torch.where(scale == 0, 1, scale)
        if isinstance(node.op, ops.ConvTranspose):
            by_group = scale.reshape(node.op.groups, -1)
            scale = by_group.repeat_interleave(len(weight) // node.op.groups, 0)
        return scale.reshape(*scale.shape, *[1] * (weight.ndim - scale.ndim))
