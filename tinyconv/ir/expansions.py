"""Builds the rarer math functions from the basic ones, for kernels that do without libm.

Each function here is the `expansion` of a row in scalar_functions.py. It loses no digits near zero,
overflows only where its result does, and treats infinities and signed zeros as C does.
"""

from __future__ import annotations

import math

from tinyconv.ir.expr import Const, Expr, FunctionName, apply

# Above this, 1 is lost beside x*x in any float.
HUGE = 2.0**28
# Above this, exp(-x) is lost beside exp(x) in any float.
ONE_SIDED = 20.0
# So many terms of the arc tangent's series reach the last digit, for an argument up to tan(pi/8).
ATAN_TERMS = {"float32": 9, "float64": 21}


def where(test: FunctionName, x: Expr, y: Expr | float, then: Expr | float, other: Expr) -> Expr:
    """Builds `then if x <test> y else other`."""
    return apply("where", apply(test, x, y), then, other)


def _odd(x: Expr, at_magnitude: Expr) -> Expr:
    """Gives an odd function's value at x from that at |x|. A zero keeps its sign."""
    return apply("copysign", at_magnitude, x)


def log1p(x: Expr) -> Expr:
    """Takes the logarithm of the rounded sum, and corrects it for what rounding lost."""
    total = x + 1.0
    lost = (x - (total - 1.0)) / total  # It is NaN at -1 and at infinity, which need no correction.
    logarithm = apply("log", total) + where("ne", lost, lost, 0.0, lost)
    return where("eq", x, 0.0, x, logarithm)  # A zero keeps its sign.


def tan(x: Expr) -> Expr:
    return where("eq", x, 0.0, x, apply("sin", x) / apply("cos", x))


def atan(x: Expr) -> Expr:
    """Subtracts the nearest of 0, pi/4 and pi/2 from the angle, and sums a series for the rest."""
    size = apply("abs", x)

    def by_range(low: Expr | float, middle: Expr | float, high: Expr | float) -> Expr:
        high = high if isinstance(high, Expr) else Const(high, x.dtype)
        upper = where("lt", size, math.tan(3 * math.pi / 8), middle, high)
        return where("lt", size, math.tan(math.pi / 8), low, upper)

    rest = by_range(size, size - 1.0, -1.0) / by_range(1.0, size + 1.0, size)
    square = rest * rest
    series: Expr | float = 0.0
    for k in range(ATAN_TERMS[x.dtype] - 1, 0, -1):
        series = square * (series + (-1) ** k / (2 * k + 1))
    return _odd(x, by_range(0.0, math.pi / 4, math.pi / 2) + (rest * series + rest))


def atan2(y: Expr, x: Expr) -> Expr:
    """Finds the angle in the first quadrant, and reflects it by the signs."""
    height, width = apply("abs", y), apply("abs", x)
    # Two zeros or two infinities have no quotient.
    slope = where("eq", height, 0.0, apply("min", width, 0.0), height / width)
    slope = where("eq", apply("min", height, width), math.inf, 1.0, slope)
    angle = apply("atan", slope)
    return _odd(y, where("lt", apply("copysign", 1.0, x), 0.0, math.pi - angle, angle))


def hypot(x: Expr, y: Expr) -> Expr:
    """Scales by the longer side, so that no square overflows. An infinity wins even over NaN."""
    first, second = apply("abs", x), apply("abs", y)
    longer = apply("max", first, second)
    ratio = apply("min", first, second) / longer
    length = where("eq", longer, 0.0, 0.0, longer * apply("sqrt", ratio * ratio + 1.0))
    return where("eq", first, math.inf, first, where("eq", second, math.inf, second, length))


def asin(x: Expr) -> Expr:
    return apply("atan", x / apply("sqrt", (1.0 - x) * (1.0 + x)))


def acos(x: Expr) -> Expr:
    return apply("atan", apply("sqrt", (1.0 - x) / (1.0 + x))) * 2.0


def _half_exp(size: Expr) -> Expr:
    """Builds exp(size) / 2 from a square root of it, since exp(size) would overflow first."""
    root = apply("exp", size * 0.5)
    return root * 0.5 * root


def sinh(x: Expr) -> Expr:
    size = apply("abs", x)
    excess = apply("expm1", size)
    small = (excess + excess / (excess + 1.0)) * 0.5
    return _odd(x, where("lt", size, ONE_SIDED, small, _half_exp(size)))


def cosh(x: Expr) -> Expr:
    size = apply("abs", x)
    power = apply("exp", size)
    return where("lt", size, ONE_SIDED, (power + 1.0 / power) * 0.5, _half_exp(size))


def _log1p_or_of_double(size: Expr, excess: Expr) -> Expr:
    """Builds log1p(excess), or log(2 * size) where `size` is so large that the two are equal."""
    logarithm = apply("log1p", where("lt", size, HUGE, excess, size))
    return where("lt", size, HUGE, logarithm, logarithm + math.log(2))


def asinh(x: Expr) -> Expr:
    size = apply("abs", x)
    square = size * size
    return _odd(x, _log1p_or_of_double(size, size + square / (1.0 + apply("sqrt", square + 1.0))))


def acosh(x: Expr) -> Expr:
    return _log1p_or_of_double(x, x - 1.0 + apply("sqrt", x - 1.0) * apply("sqrt", x + 1.0))


def atanh(x: Expr) -> Expr:
    """Works on the magnitude, where the argument of `log1p` loses no digits."""
    size = apply("abs", x)
    return _odd(x, apply("log1p", 2.0 * size / (1.0 - size)) * 0.5)
