"""Differentiates gathers and scatters, each of which is the other's gradient."""

from __future__ import annotations

import math
from dataclasses import replace

from tinyconv.ir import ops
from tinyconv.ir.derivatives import pull
from tinyconv.ir.dtypes import DType, real
from tinyconv.ir.expr import Const, Convert, Expr, loads
from tinyconv.ir.formula import Formula, extents
from tinyconv.ir.graph import Node
from tinyconv.ir.ops.scattering import Update
from tinyconv.ir.sizes import as_plain_int
from tinyconv.ir.types import Layout, TensorType
from tinyconv.passes.gradients.sweep import Sweep

# A gathered gradient may have so many terms for each element of the operand and of the result.
MOST_TERMS = 4


def of_gather(sweep: Sweep, node: Node, op: ops.Gather, dy: Node) -> Node:
    """Adds each element of the cotangent to the place that was read."""
    x, *positions = sweep.operands(node)
    scatter = ops.Scatter(op.follows, "add", op.wraps, op.checked)
    return sweep.add(scatter, sweep.zeros(x.type), dy, *positions)


def of_take(sweep: Sweep, node: Node, op: ops.Take, dy: Node) -> Node | None:
    """Differentiates a lookup at constant indices, in a time that is linear in its sizes.

    A `Pullback` can fuse, but gives each element as many terms as the one that is read most often.
    Where that is far more than the reads in all, the gradient is a scatter instead.
    """
    (x,) = sweep.operands(node)
    tables = [table for table in op.indices if not isinstance(table, tuple)]
    followed = [_followed_axis(steps) for steps in op.indices if isinstance(steps, tuple)]
    can_scatter = tables and None not in followed and len(set(followed)) == len(followed)
    if not can_scatter or _is_pullback_linear(op, x.type, dy.type):
        return sweep.pullback(op, [x], 0, dy)
    follows = tuple(_followed_axis(i) if isinstance(i, tuple) else None for i in op.indices)
    positions = (sweep.add(ops.Constant(at.astype("int64"), is_parameter=False)) for at in tables)
    scatter = ops.Scatter(follows, "add", wraps=False, checked=False)
    return sweep.add(scatter, sweep.zeros(x.type), dy, *positions)


def _followed_axis(strides: tuple[int, ...]) -> int | None:
    """Returns the axis of a `Take`'s result that these strides follow step for step, or None."""
    moving = [(axis, stride) for axis, stride in enumerate(strides) if stride != 0]
    return moving[0][0] if len(moving) == 1 and moving[0][1] == 1 else None


def _is_pullback_linear(op: ops.Op, x: TensorType, dy: TensorType) -> bool:
    over = ops.Pullback(op, (x.shape,), 0, needs=()).formula_for(dy).over
    terms = math.prod(extents(over)) * x.size
    # Dynamic sizes count as large, since they may have no hints yet.
    return as_plain_int(terms) <= MOST_TERMS * as_plain_int(x.size + dy.size)


def of_resample(sweep: Sweep, node: Node, op: ops.Resample, dy: Node) -> Node | None:
    """Differentiates a resize, in a time that is linear in its sizes.

    If no arithmetic says which results read an element, a `Pullback` would test them all. Each tap
    then scatters its share of the cotangent instead, with the channels last so as to fill vectors.
    """
    (x,) = sweep.operands(node)
    if _is_pullback_linear(op, x.type, dy.type):
        return sweep.pullback(op, [x], 0, dy)
    dtype, rank = real(x.type.dtype), len(x.type.shape)  # No formula computes in half precision.
    formula = op.formula_for(replace(x.type, dtype=dtype))
    along = formula.axes[op.dim]
    order = Layout.channels_last(rank).order if op.dim > 1 else tuple(range(rank))
    dim = order.index(op.dim)

    def table(kind: str, entry: Expr) -> Node:
        """Adds a value for each result along the axis, which broadcasts over the others."""
        entries = sweep.add(ops.Compute(kind, Formula((along,), entry), ()))
        return sweep.reshape(entries, (along.extent, *[1] * (rank - 1 - dim)))

    def cast(value: Node, to: DType) -> Node:
        return value if value.type.dtype == to else sweep.add(ops.Cast(to, rounds=False), value)

    dy = sweep.add(ops.Permute(order), cast(dy, dtype))
    dx = sweep.zeros(TensorType.plain([x.type.shape[axis] for axis in order], dtype))
    follows = tuple(None if axis == dim else axis for axis in range(rank))
    for read in dict.fromkeys(loads(formula.value)):
        weight = pull(formula.value, read, Const(1.0, dtype))
        assert weight is not None
        share = dy if read == formula.value else sweep.apply("mul", dy, table("weights", weight))
        positions = table("positions", Convert(read.indices[op.dim], "int64"))
        dx = sweep.add(
            ops.Scatter(follows, "add", wraps=False, checked=False), dx, share, positions
        )
    return cast(sweep.add(ops.Permute(tuple(map(order.index, range(rank)))), dx), x.type.dtype)


def of_scatter(sweep: Sweep, node: Node, op: ops.Scatter, number: int, dy: Node) -> Node:
    """Returns the cotangent of x, or of `src` if `number` is 1.

    As in torch, a write that a later one replaces still gets its element's cotangent, and equal
    extremes share one.
    """
    x, src, *positions = sweep.operands(node)

    def scattered(update: Update, into: Node, values: Node) -> Node:
        return sweep.add(replace(op, update=update), into, values, *positions)

    def gathered(values: Node) -> Node:
        return sweep.add(op.gather(src.type.shape), values, *positions)

    def ones(like: TensorType) -> Node:
        return sweep.add(ops.Expand(like.shape), sweep.number(1, like))

    def one_if_equal(first: Node, second: Node | float) -> Node:
        return sweep.add(ops.Cast(x.type.dtype), sweep.apply("eq", first, second))

    match op.update, number:
        case "add", 0:
            return dy
        case "set", 0:
            return scattered("set", dy, sweep.zeros(src.type))
        case "mul", 0:
            return sweep.apply("mul", dy, scattered("mul", ones(x.type), src))
        case "mul", 1:
            # Each factor gets the product of the others, which is 0 if any of those is.
            is_zero = one_if_equal(src, 0)
            factors = sweep.plus(src, is_zero)
            zeros = gathered(scattered("add", sweep.zeros(x.type), is_zero))
            products = gathered(sweep.apply("mul", dy, scattered("mul", x, factors)))
            others = sweep.apply("div", products, factors)
            of_src = sweep.apply("mul", others, one_if_equal(zeros, is_zero))
        case "max" | "min", _:
            x_wins, src_wins = one_if_equal(x, node), one_if_equal(src, gathered(node))
            share = sweep.apply("div", dy, scattered("add", x_wins, src_wins))
            if number == 0:
                return sweep.apply("mul", share, x_wins)
            of_src = sweep.apply("mul", gathered(share), src_wins)
        case _:
            of_src = gathered(dy)
    if op.checked:
        return of_src
    # A write that was left out gets nothing, though a gather reads some element for it.
    sizes = (size for size, dim in zip(x.type.shape, op.follows, strict=True) if dim is None)
    for at, size in zip(positions, sizes, strict=True):
        end = sweep.add(ops.Arange(size, 0, 1, "int64"))
        start = sweep.apply("neg", end) if op.wraps else 0
        inside = sweep.apply(
            "bitwise_and", sweep.apply("le", start, at), sweep.apply("lt", at, end)
        )
        inside = sweep.reshape(inside, at.type.shape)
        of_src = sweep.add(ops.Elementwise("where"), inside, of_src, sweep.number(0, src.type))
    return of_src
