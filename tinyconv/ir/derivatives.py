"""The chain rule on expressions. Ties and kinks go as in torch.

pull(x[i] * exp(w[i]), w[i], dy[i])    is    dy[i] * x[i] * exp(w[i])
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from functools import reduce

from tinyconv.ir.dtypes import FLOATS
from tinyconv.ir.expr import ROUNDING, Apply, Cast, Const, Expr, Function, Select, apply


def _where(test: Function, x: Expr, y: Expr | float, then: Expr | float, other: Expr) -> Expr:
    return apply("where", apply(test, x, y), then, other)


def _of_larger(dy: Expr, low: Expr, high: Expr) -> Expr:
    """The share of the side that wins if `low < high`. Against a constant, a tie gives nothing."""
    if isinstance(low, Const) or isinstance(high, Const):
        return _where("le", high, low, 0.0, dy)
    return _where("lt", high, low, 0.0, _where("eq", high, low, dy * 0.5, dy))


def _of_exponent(dy: Expr, y: Expr, base: Expr, exponent: Expr) -> Expr:
    is_flat = apply("and", apply("eq", base, 0), apply("le", 0, exponent))
    return apply("where", is_flat, 0.0, dy * y * apply("log", base))


def _same(dy: Expr, *_: Expr) -> Expr:
    return dy


# For each argument, its cotangent from the result's, the result and the arguments. The functions
# that are not here are flat wherever they have a slope.
RULES: dict[Function, tuple[Callable[..., Expr], ...]] = {
    "add": (_same, _same),
    "sub": (_same, lambda dy, *_: -dy),
    "mul": (lambda dy, y, a, b: dy * b, lambda dy, y, a, b: dy * a),
    "fma": (lambda dy, y, a, b, c: dy * b, lambda dy, y, a, b, c: dy * a, _same),
    "div": (lambda dy, y, a, b: dy / b, lambda dy, y, a, b: -dy * (y / b)),
    "max": (lambda dy, y, a, b: _of_larger(dy, b, a), lambda dy, y, a, b: _of_larger(dy, a, b)),
    "min": (lambda dy, y, a, b: _of_larger(dy, a, b), lambda dy, y, a, b: _of_larger(dy, b, a)),
    "pow": (
        lambda dy, y, a, b: _where("eq", b, 0, 0.0, dy * (b * apply("pow", a, b - 1.0))),
        _of_exponent,
    ),
    "fmod": (_same, lambda dy, y, a, b: -dy * apply("trunc", a / b)),
    "abs": (lambda dy, y, x: apply("if_positive", x, dy, apply("if_positive", -x, -dy, 0.0)),),
    "sqrt": (lambda dy, y, x: dy / (y * 2.0),),
    "exp": (lambda dy, y, x: dy * y,),
    "expm1": (lambda dy, y, x: dy * apply("exp", x),),
    "log": (lambda dy, y, x: dy / x,),
    "log1p": (lambda dy, y, x: dy / (x + 1.0),),
    "tanh": (lambda dy, y, x: dy * (1.0 - y * y),),
    "erf": (lambda dy, y, x: dy * apply("exp", -x * x) * (2 / math.sqrt(math.pi)),),
    "sin": (lambda dy, y, x: dy * apply("cos", x),),
    "cos": (lambda dy, y, x: -dy * apply("sin", x),),
    **dict.fromkeys(ROUNDING.values(), (_same,)),
}


def total_of(parts: Iterable[Expr | None]) -> Expr | None:
    present = list(filter(None, parts))
    return reduce(Expr.__add__, present) if present else None


def _pull_sides(then: Expr, other: Expr, read: Expr, dy: Expr) -> tuple[Expr, Expr] | None:
    first, second, zero = pull(then, read, dy), pull(other, read, dy), Const(0.0, read.dtype)
    return (first or zero, second or zero) if first or second else None


def pull(value: Expr, read: Expr, dy: Expr) -> Expr | None:
    """What the cotangent of `value` gives to a part of it, or None if that is always zero."""
    if value == read:
        return dy
    if value.dtype not in FLOATS:
        return None
    match value:
        # These two are taken whole, since the exponential overflows where they are harmless.
        case Apply("div", (above, Apply("add", (Apply("exp", (power,)), Const(1))) as below)):
            through_power = dy * value * (1.0 / below - 1.0)
            return total_of([pull(above, read, dy / below), pull(power, read, through_power)])
        case Apply("log1p", (Apply("exp", (power,)),)):
            return pull(power, read, dy / (1.0 + apply("exp", -power)))
        case Apply("where" | "if_positive" as function, (test, then, other)):
            sides = _pull_sides(then, other, read, dy)
            return sides and apply(function, test, *sides)
        case Select(guard, then, other):
            sides = _pull_sides(then, other, read, dy)
            return sides and Select(guard, *sides)
        case Apply(function, arguments) if function in RULES:
            pairs = zip(arguments, RULES[function], strict=True)
            return total_of(pull(x, read, rule(dy, value, *arguments)) for x, rule in pairs)
        case Cast(Expr() as source):
            return pull(source, read, Cast(dy, source.dtype))
    return None
