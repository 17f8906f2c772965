"""Builds running sums and products."""

from __future__ import annotations

from tinyconv.frontends import arguments
from tinyconv.frontends.builder import control, functions, shapes
from tinyconv.frontends.builder.graph import Operand, Value
from tinyconv.frontends.builder.operands import building
from tinyconv.frontends.builder.reducing import total_dtype
from tinyconv.ir import ops

__all__ = ["cumprod", "cumsum"]


def cumsum(
    x: Operand,
    dim: int,
    *,
    exclusive: bool = False,
    reverse: bool = False,
    name: str | None = None,
) -> Value:
    """Computes the running sum along the axis `dim`. Integers and booleans add up in 64 bits.

    With `exclusive` each sum leaves out its own element, and with `reverse` they start at the end.
    """
    with building("cumsum", name, x=x) as (step, (x,)):
        terms = functions.as_dtype(x, total_dtype(x.dtype))
        op = ops.Cumsum(arguments.axis(dim, max(x.ndim, 1)), bool(exclusive), bool(reverse))
        sums = step.add(op, shapes.as_shape(terms, x.shape or (1,)), part="sums")
        return step.finish(shapes.as_shape(sums, x.shape))


def cumprod(
    x: Operand,
    dim: int,
    *,
    exclusive: bool = False,
    reverse: bool = False,
    name: str | None = None,
) -> Value:
    """Computes the running product along the axis `dim`, as a scan. It has `cumsum`'s options."""

    def multiply(before: Value, factor: Value) -> tuple[Value, Value]:
        after = before * factor
        return after, before if exclusive else after

    with building("cumprod", name, x=x) as (step, (x,)):
        dim = arguments.axis(dim, max(x.ndim, 1))
        factors = shapes.as_shape(functions.as_dtype(x, total_dtype(x.dtype)), x.shape or (1,))
        one = step.constant(1, factors.dtype, "one", is_parameter=False)
        ones = shapes.expand(one, factors.shape[:dim] + factors.shape[dim + 1 :])
        _, products = control.scan(multiply, ones, factors, dim, bool(reverse))
        return step.finish(shapes.as_shape(products, x.shape))
