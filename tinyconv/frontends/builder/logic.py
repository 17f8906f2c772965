"""Builder functions for comparisons, booleans and whole numbers."""

from __future__ import annotations

from tinyconv.frontends.builder.functions import as_dtype, clip, where
from tinyconv.frontends.builder.graph import Operand, Value
from tinyconv.frontends.builder.operands import arithmetic, building
from tinyconv.ir import ops
from tinyconv.ir.dtypes import FLOATS, UNSIGNED, DType, limits

__all__ = [
    "bitwise_and",
    "bitwise_not",
    "bitwise_or",
    "bitwise_xor",
    "ceil",
    "eq",
    "floor",
    "floor_divide",
    "fmod",
    "ge",
    "gt",
    "le",
    "logical_and",
    "logical_not",
    "logical_or",
    "logical_xor",
    "lt",
    "ne",
    "remainder",
    "round",
    "sign",
    "trunc",
]

FLOAT64_ERROR = 2.0**-48  # of a few operations, relative to their result


def eq(x: Operand, other: Operand, *, name: str | None = None) -> Value:
    """`x == other`, broadcast."""
    return arithmetic("eq", x, other, name)


def ne(x: Operand, other: Operand, *, name: str | None = None) -> Value:
    """`x != other`, broadcast."""
    return arithmetic("ne", x, other, name)


def lt(x: Operand, other: Operand, *, name: str | None = None) -> Value:
    """`x < other`, broadcast."""
    return arithmetic("lt", x, other, name)


def le(x: Operand, other: Operand, *, name: str | None = None) -> Value:
    """`x <= other`, broadcast."""
    return arithmetic("le", x, other, name)


def gt(x: Operand, other: Operand, *, name: str | None = None) -> Value:
    """`x > other`, broadcast."""
    return arithmetic("gt", x, other, name)


def ge(x: Operand, other: Operand, *, name: str | None = None) -> Value:
    """`x >= other`, broadcast."""
    return arithmetic("ge", x, other, name)


def bitwise_and(x: Operand, other: Operand, *, name: str | None = None) -> Value:
    """`x & other`, broadcast."""
    return arithmetic("bitwise_and", x, other, name)


def bitwise_or(x: Operand, other: Operand, *, name: str | None = None) -> Value:
    """`x | other`, broadcast."""
    return arithmetic("bitwise_or", x, other, name)


def bitwise_xor(x: Operand, other: Operand, *, name: str | None = None) -> Value:
    """`x ^ other`, broadcast."""
    return arithmetic("bitwise_xor", x, other, name)


def floor_divide(x: Operand, other: Operand, *, name: str | None = None) -> Value:
    """`x // other`, broadcast. An integer divided by 0 is 0."""
    return arithmetic("floor_divide", x, other, name)


def remainder(x: Operand, other: Operand, *, name: str | None = None) -> Value:
    """`x % other`, with the sign of `other`."""
    return arithmetic("remainder", x, other, name)


def fmod(x: Operand, other: Operand, *, name: str | None = None) -> Value:
    """What is left after a division that rounds toward zero."""
    return arithmetic("fmod", x, other, name)


def bitwise_not(x: Operand, *, name: str | None = None) -> Value:
    """`~x`."""
    with building("bitwise_not", name, x=x) as (step, (x,)):
        if x.dtype == "bool":
            return step.finish(x ^ True)
        all_ones = limits(x.dtype)[1] if x.dtype in UNSIGNED else -1
        return step.finish(x ^ all_ones)


def logical_not(x: Operand, *, name: str | None = None) -> Value:
    """Where x is 0."""
    with building("logical_not", name, x=x) as (step, (x,)):
        return step.finish(eq(x, False))


def _logical(function: str, x: Operand, other: Operand, name: str | None) -> Value:
    with building(f"logical_{function}", name, x=x, other=other) as (step, values):
        booleans = (as_dtype(value, "bool") for value in values)
        return step.add(ops.Elementwise(f"bitwise_{function}"), *booleans)


def logical_and(x: Operand, other: Operand, *, name: str | None = None) -> Value:
    """Where both are not 0."""
    return _logical("and", x, other, name)


def logical_or(x: Operand, other: Operand, *, name: str | None = None) -> Value:
    """Where either is not 0."""
    return _logical("or", x, other, name)


def logical_xor(x: Operand, other: Operand, *, name: str | None = None) -> Value:
    """Where just one is not 0."""
    return _logical("xor", x, other, name)


def _whole(function: str, x: Operand, name: str | None) -> Value:
    with building(function, name, x=x) as (step, (x,)):
        return step.add(ops.Elementwise(function if x.dtype in FLOATS else "copy"), x)


def round(x: Operand, *, name: str | None = None) -> Value:
    """The nearest whole number, or of two the even one."""
    return _whole("round", x, name)


def floor(x: Operand, *, name: str | None = None) -> Value:
    """The largest whole number that is not above x."""
    return _whole("floor", x, name)


def ceil(x: Operand, *, name: str | None = None) -> Value:
    """The smallest whole number that is not below x."""
    return _whole("ceil", x, name)


def trunc(x: Operand, *, name: str | None = None) -> Value:
    """x without its fraction."""
    return _whole("trunc", x, name)


def saturated(x: Value, dtype: DType) -> Value:
    """Casts floats to an integer dtype, and stops at its limits."""
    return as_dtype(clip(x, *limits(dtype)), dtype)


def truncated(x: Value, dtype: DType) -> Value:
    """Drops the fraction of a float64 result. A whole one that came out a little low is kept."""
    nearest = round(x)
    return saturated(where(abs(x - nearest) <= abs(x) * FLOAT64_ERROR, nearest, x), dtype)


def sign(x: Operand, *, name: str | None = None) -> Value:
    """-1, 0 or 1."""
    with building("sign", name, x=x) as (step, (x,)):
        return step.add(ops.Elementwise("copy" if x.dtype == "bool" else "sign"), x)
