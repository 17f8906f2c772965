"""Defines the op that samples a tensor around positions that the data gives.

    [k, c, w] += x[batch[k], c, pixel[k, w, t]] * weight[k, w, t] for t < 4

`roi_align`, `roi_pool` and `deform_conv` are built from it. The positions and the weights are
operands, so each is computed once for all the channels, and the terms are never stored.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce

from tinyconv.ir.dtypes import FLOATS, IDENTITY, Combiner
from tinyconv.ir.expr import Buffer, Expr, apply
from tinyconv.ir.formula import Axes, Formula, spatial_axes
from tinyconv.ir.frozen import frozen
from tinyconv.ir.ops.base import Op
from tinyconv.ir.ops.elementwise import broadcast_shape, read_broadcast
from tinyconv.ir.ops.gathering import Gather
from tinyconv.ir.ops.requirements import all_equal, require
from tinyconv.ir.types import Shape, TensorType

__all__ = ["GatherReduce"]


@frozen
class GatherReduce(Op):
    """Gathers terms of shape `to`, as an unchecked `Gather` does, and reduces the last `taps` axes.

    The operands after the positions are *factors*, which broadcast to `to` as well. A float factor
    multiplies each term, and a boolean one leaves out the terms where it is false.
    """

    to: Shape
    follows: tuple[int | None, ...]
    taps: int
    combine: Combiner = "add"

    needs_own_loops = True
    reads_indirectly = True

    @property
    def gather(self) -> Gather:
        """Returns the op that gives the terms, before the factors."""
        return Gather(self.to, self.follows, wraps=False, checked=False)

    @property
    def first_factor(self) -> int:
        """Returns the number of the first operand that is a factor."""
        return 1 + self.follows.count(None)

    def operand_names(self, count: int) -> Sequence[str]:
        factors = (f"factor{number}" for number in range(count - self.first_factor))
        return [*self.gather.operand_names(self.first_factor), *factors]

    def infer(self, *types: TensorType) -> TensorType:
        dtype = self.gather.infer(*types[: self.first_factor]).dtype
        require(dtype in FLOATS, f"got {dtype}; convert it to a float with tc.cast")
        require(0 < self.taps < len(self.to), f"{self.to} cannot have {self.taps} axes of taps")
        for factor in types[self.first_factor :]:
            require(factor.dtype in (dtype, "bool"), f"x is {dtype}, and a factor {factor.dtype}")
        shape = broadcast_shape(self.to, *(operand.shape for operand in types[1:]))
        problem = f"the operands broadcast to {shape}, and not to {self.to}"
        require(len(shape) == len(self.to), problem)
        require(all_equal(shape, self.to), problem)
        return TensorType.plain(self.to[: -self.taps], dtype)

    def formula(self, axes: Axes, *operands: Buffer) -> Formula:
        over = spatial_axes(self.to[-self.taps :], "k")
        term = self.gather.formula(axes + over, *operands[: self.first_factor]).value
        factors = [read_broadcast(factor, axes + over) for factor in operands[self.first_factor :]]
        weights: list[Expr] = [factor for factor in factors if factor.dtype != "bool"]
        if weights:
            term *= reduce(Expr.__mul__, weights)
        for mask in reversed([factor for factor in factors if factor.dtype == "bool"]):
            term = apply("where", mask, term, IDENTITY[self.combine])
        return Formula(axes, term, over, self.combine)
