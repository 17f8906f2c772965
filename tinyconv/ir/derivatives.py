"""Applies the chain rule to an expression, in reverse mode. Ties and kinks go as in torch.

    pull(x[i] * exp(w[i]), w[i], dy[i])    is    dy[i] * x[i] * exp(w[i])

Each function's own derivative is in the table of scalar functions.
"""

from __future__ import annotations

from collections.abc import Iterable
from functools import reduce

from tinyconv.ir.dtypes import FLOATS
from tinyconv.ir.expr import Apply, Const, Convert, Expr, Select, apply
from tinyconv.ir.scalar_functions import SCALAR_FUNCTIONS


def total_of(parts: Iterable[Expr | None]) -> Expr | None:
    """Adds up expressions, where None stands for zero in the parts and in the result."""
    present = [part for part in parts if part is not None]
    return reduce(Expr.__add__, present) if present else None


def _pull_sides(then: Expr, other: Expr, read: Expr, dy: Expr) -> tuple[Expr, Expr] | None:
    """Differentiates both sides of a choice. Returns None if neither depends on `read`."""
    first, second = pull(then, read, dy), pull(other, read, dy)
    if first is None and second is None:
        return None
    zero = Const(0.0, read.dtype)
    return first or zero, second or zero


def pull(value: Expr, read: Expr, dy: Expr) -> Expr | None:
    """Returns the cotangent of `read`, a part of `value`, given the cotangent `dy` of `value`.

    None means that it is always zero.
    """
    if value == read:
        return dy
    if value.dtype not in FLOATS:
        return None
    match value:
        # A sigmoid and a softplus are taken whole, since their exponential overflows where they
        # themselves are harmless.
        case Apply("div", (above, Apply("add", (Apply("exp", (power,)), Const(1))) as below)):
            through_power = dy * value * (1.0 / below - 1.0)
            return total_of([pull(above, read, dy / below), pull(power, read, through_power)])
        case Apply("log1p", (Apply("exp", (power,)),)):
            return pull(power, read, dy / (1.0 + apply("exp", -power)))
        case Apply("where" | "if_positive" as function, (test, then, other)):
            sides = _pull_sides(then, other, read, dy)
            return None if sides is None else apply(function, test, *sides)
        case Select(guard, then, other):
            sides = _pull_sides(then, other, read, dy)
            return None if sides is None else Select(guard, *sides)
        case Apply(function, arguments) if SCALAR_FUNCTIONS[function].derivatives:
            pairs = zip(arguments, SCALAR_FUNCTIONS[function].derivatives, strict=True)
            return total_of(pull(x, read, rule(dy, value, *arguments)) for x, rule in pairs)
        case Convert(Expr() as source):
            return pull(source, read, Convert(dy, source.dtype))
    return None
