"""Defines the matrix products: a linear layer, and the product of two stacks of matrices."""

from __future__ import annotations

from tinyconv.ir.expr import Buffer, widened
from tinyconv.ir.formula import Axes, Formula
from tinyconv.ir.frozen import frozen
from tinyconv.ir.index import Var
from tinyconv.ir.ops.base import Op
from tinyconv.ir.ops.convolution import WeightedSum, check_bias, plus_bias
from tinyconv.ir.ops.elementwise import broadcast_shape, read_broadcast
from tinyconv.ir.ops.requirements import equal, require
from tinyconv.ir.types import Shape

__all__ = ["Linear", "Matmul"]


def _rows_and_column(axes: Axes) -> Axes:
    """Renames a result's axes to m0, m1, ... and o, since its channels come last."""
    *rows, column = axes
    return *(Var(f"m{i}", row.extent) for i, row in enumerate(rows)), Var("o", column.extent)


@frozen
class Linear(WeightedSum):
    """Computes `x @ weight.T + bias`, where x is (..., in) and the weight is (out, in)."""

    def shape(self, *shapes: Shape) -> Shape:
        x, weight, *bias = shapes
        problem = f"x has shape {x} and the weight {weight}; they must be (..., in) and (out, in)"
        require(len(weight) == 2 and len(x) > 0, problem)
        require([*equal(x[-1], weight[1]), *(n > 0 for n in weight)], problem)
        check_bias(bias, weight[0])
        return *x[:-1], weight[0]

    def formula(self, axes: Axes, *operands: Buffer) -> Formula:
        x, weight, *bias = operands
        *rows, o = _rows_and_column(axes)
        k = Var("k", weight.shape[1])
        term = widened(x[*rows, k]) * widened(weight[o, k])
        return Formula((*rows, o), term, (k,), "add", plus_bias(bias, o))


@frozen
class Matmul(Op):
    """Multiplies two stacks of matrices, whose leading axes broadcast."""

    roles = ("x", "weight")
    takes_integers = True
    is_product = True
    has_weights = True

    def shape(self, *shapes: Shape) -> Shape:
        x, other = shapes
        require(
            equal(x[-1], other[-2]), f"shapes {x} and {other} must be (..., m, k) and (..., k, n)"
        )
        return *broadcast_shape(x[:-2], other[:-2]), x[-2], other[-1]

    def formula(self, axes: Axes, *operands: Buffer) -> Formula:
        x, other = operands
        *batch, m, o = _rows_and_column(axes)
        k = Var("k", other.shape[-2])
        product = read_broadcast(x, (*batch, m, k)) * read_broadcast(other, (*batch, k, o))
        return Formula((*batch, m, o), product, (k,), "add")
