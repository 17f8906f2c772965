"""Matrix products."""

from __future__ import annotations

from tinyconv.ir.expr import Buffer, widened
from tinyconv.ir.formula import Axes, Formula
from tinyconv.ir.frozen import frozen
from tinyconv.ir.index import Var
from tinyconv.ir.ops.base import Op, equal, require
from tinyconv.ir.ops.convolution import Product, check_bias, plus_bias
from tinyconv.ir.ops.elementwise import broadcast_shape, read_broadcast
from tinyconv.ir.types import Shape


def _rows_and_column(axes: Axes) -> Axes:
    """Here the channels are the last axis, not the second."""
    *rows, column = axes
    return *(Var(f"m{i}", row.extent) for i, row in enumerate(rows)), Var("o", column.extent)


@frozen
class Linear(Product):
    def shape(self, *shapes: Shape) -> Shape:
        x, weight, *bias = shapes
        require(
            len(weight) == 2 and bool(x) and [*equal(x[-1], weight[1]), *(n > 0 for n in weight)],
            f"x has shape {x} and the weight {weight}; they must be (..., in) and (out, in)",
        )
        check_bias(bias, weight[0])
        return *x[:-1], weight[0]

    def formula(self, axes: Axes, *operands: Buffer) -> Formula:
        x, weight, *bias = operands
        (*rows, o), k = _rows_and_column(axes), Var("k", weight.shape[1])
        term = widened(x[*rows, k]) * widened(weight[o, k])
        return Formula((*rows, o), term, (k,), "add", plus_bias(bias, o))


@frozen
class Matmul(Op):
    """Of two stacks of matrices, which broadcast."""

    roles = ("x", "weight")
    takes_integers = True
    is_product = True
    has_weights = True

    def shape(self, *shapes: Shape) -> Shape:
        x, other = shapes
        require(
            [*equal(x[-1], other[-2]), x[-1] > 0],
            f"shapes {x} and {other} must be (..., m, k) and (..., k, n), with k at least 1",
        )
        return *broadcast_shape(x[:-2], other[:-2]), x[-2], other[-1]

    def formula(self, axes: Axes, *operands: Buffer) -> Formula:
        x, other = operands
        (*batch, m, o), k = _rows_and_column(axes), Var("k", other.shape[-2])
        product = read_broadcast(x, (*batch, m, k)) * read_broadcast(other, (*batch, k, o))
        return Formula((*batch, m, o), product, (k,), "add")
