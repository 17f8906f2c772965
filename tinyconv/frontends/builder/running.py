"""Builds running sums."""

from __future__ import annotations

from tinyconv.frontends import arguments
from tinyconv.frontends.builder import functions, shapes
from tinyconv.frontends.builder.graph import Operand, Value
from tinyconv.frontends.builder.operands import building
from tinyconv.ir import ops
from tinyconv.ir.dtypes import FLOATS

__all__ = ["cumsum"]


def cumsum(
    x: Operand,
    dim: int,
    *,
    exclusive: bool = False,
    reverse: bool = False,
    name: str | None = None,
) -> Value:
    """Computes the running sum along the axis `dim`. Integers and booleans add up in int64.

    With `exclusive` each sum leaves out its own element, and with `reverse` they start at the end.
    """
    with building("cumsum", name, x=x) as (step, (x,)):
        terms = x if x.dtype in FLOATS else functions.as_dtype(x, "int64")
        op = ops.Cumsum(arguments.axis(dim, max(x.ndim, 1)), bool(exclusive), bool(reverse))
        sums = step.add(op, shapes.as_shape(terms, x.shape or (1,)), part="sums")
        return step.finish(shapes.as_shape(sums, x.shape))
