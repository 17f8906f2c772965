"""Builder functions for the rarer circular and hyperbolic functions, and for their inverses."""

from __future__ import annotations

from tinyconv.frontends.builder.functions import math_function
from tinyconv.frontends.builder.graph import Operand, Value

__all__ = [
    "acos",
    "acosh",
    "asin",
    "asinh",
    "atan",
    "atan2",
    "atanh",
    "cosh",
    "hypot",
    "sinh",
    "tan",
]


def tan(x: Operand, *, name: str | None = None) -> Value:
    """Computes the tangent."""
    return math_function("tan", x, name=name)


def asin(x: Operand, *, name: str | None = None) -> Value:
    """Computes the inverse of `sin`."""
    return math_function("asin", x, name=name)


def acos(x: Operand, *, name: str | None = None) -> Value:
    """Computes the inverse of `cos`."""
    return math_function("acos", x, name=name)


def atan(x: Operand, *, name: str | None = None) -> Value:
    """Computes the inverse of `tan`."""
    return math_function("atan", x, name=name)


def atan2(x: Operand, other: Operand, *, name: str | None = None) -> Value:
    """Computes the angle whose tangent is `x / other`, in the quadrant that their signs give."""
    return math_function("atan2", x, other, name=name)


def hypot(x: Operand, other: Operand, *, name: str | None = None) -> Value:
    """Computes `sqrt(x * x + other * other)`, without overflow."""
    return math_function("hypot", x, other, name=name)


def sinh(x: Operand, *, name: str | None = None) -> Value:
    """Computes the hyperbolic sine."""
    return math_function("sinh", x, name=name)


def cosh(x: Operand, *, name: str | None = None) -> Value:
    """Computes the hyperbolic cosine."""
    return math_function("cosh", x, name=name)


def asinh(x: Operand, *, name: str | None = None) -> Value:
    """Computes the inverse of `sinh`."""
    return math_function("asinh", x, name=name)


def acosh(x: Operand, *, name: str | None = None) -> Value:
    """Computes the inverse of `cosh`."""
    return math_function("acosh", x, name=name)


def atanh(x: Operand, *, name: str | None = None) -> Value:
    """Computes the inverse of `tanh`."""
    return math_function("atanh", x, name=name)
