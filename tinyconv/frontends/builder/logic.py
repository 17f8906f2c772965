"""Builder functions for comparisons, logical and bitwise ops, rounding and integer division."""

from __future__ import annotations

from tinyconv.frontends.builder.broadcasting import stretched
from tinyconv.frontends.builder.functions import as_dtype, clip, where
from tinyconv.frontends.builder.graph import Operand, Value
from tinyconv.frontends.builder.operands import arithmetic, building
from tinyconv.ir import ops
from tinyconv.ir.dtypes import FLOATS, UNSIGNED, DType, limits

__all__ = [
    "bitwise_and",
    "bitwise_left_shift",
    "bitwise_not",
    "bitwise_or",
    "bitwise_right_shift",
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

FLOAT64_ERROR = 2.0**-48  # a bound on the relative error of a few float64 operations


def eq(x: Operand, other: Operand, *, name: str | None = None) -> Value:
    """Computes `x == other`, with broadcasting."""
    return arithmetic("eq", x, other, name)


def ne(x: Operand, other: Operand, *, name: str | None = None) -> Value:
    """Computes `x != other`, with broadcasting."""
    return arithmetic("ne", x, other, name)


def lt(x: Operand, other: Operand, *, name: str | None = None) -> Value:
    """Computes `x < other`, with broadcasting."""
    return arithmetic("lt", x, other, name)


def le(x: Operand, other: Operand, *, name: str | None = None) -> Value:
    """Computes `x <= other`, with broadcasting."""
    return arithmetic("le", x, other, name)


def gt(x: Operand, other: Operand, *, name: str | None = None) -> Value:
    """Computes `x > other`, with broadcasting."""
    return arithmetic("gt", x, other, name)


def ge(x: Operand, other: Operand, *, name: str | None = None) -> Value:
    """Computes `x >= other`, with broadcasting."""
    return arithmetic("ge", x, other, name)


def bitwise_and(x: Operand, other: Operand, *, name: str | None = None) -> Value:
    """Computes `x & other`, with broadcasting."""
    return arithmetic("bitwise_and", x, other, name)


def bitwise_or(x: Operand, other: Operand, *, name: str | None = None) -> Value:
    """Computes `x | other`, with broadcasting."""
    return arithmetic("bitwise_or", x, other, name)


def bitwise_xor(x: Operand, other: Operand, *, name: str | None = None) -> Value:
    """Computes `x ^ other`, with broadcasting."""
    return arithmetic("bitwise_xor", x, other, name)


def bitwise_left_shift(x: Operand, other: Operand, *, name: str | None = None) -> Value:
    """Computes `x << other`. A count that is negative, or the width or more, gives 0."""
    return arithmetic("bitwise_left_shift", x, other, name)


def bitwise_right_shift(x: Operand, other: Operand, *, name: str | None = None) -> Value:
    """Computes `x >> other`, which keeps the sign. A negative count shifts all the bits out."""
    return arithmetic("bitwise_right_shift", x, other, name)


def floor_divide(x: Operand, other: Operand, *, name: str | None = None) -> Value:
    """Computes `x // other`, with broadcasting. An integer divided by 0 is 0."""
    return arithmetic("floor_divide", x, other, name)


def remainder(x: Operand, other: Operand, *, name: str | None = None) -> Value:
    """Computes `x % other`, with the sign of `other`."""
    return arithmetic("remainder", x, other, name)


def fmod(x: Operand, other: Operand, *, name: str | None = None) -> Value:
    """Computes the remainder of a division that rounds toward zero. It has the sign of x."""
    return arithmetic("fmod", x, other, name)


def bitwise_not(x: Operand, *, name: str | None = None) -> Value:
    """Computes `~x`."""
    with building("bitwise_not", name, x=x) as (step, (x,)):
        if x.dtype == "bool":
            return step.finish(x ^ True)
        all_ones = limits(x.dtype)[1] if x.dtype in UNSIGNED else -1
        return step.finish(x ^ all_ones)


def logical_not(x: Operand, *, name: str | None = None) -> Value:
    """Gives True where x is 0."""
    with building("logical_not", name, x=x) as (step, (x,)):
        return step.finish(eq(x, False))


def _logical(function: str, x: Operand, other: Operand, name: str | None) -> Value:
    """Converts both operands to booleans, and applies the bitwise "and", "or" or "xor"."""
    with building(f"logical_{function}", name, x=x, other=other) as (step, values):
        booleans = stretched(step, [as_dtype(value, "bool") for value in values])
        return step.add(ops.Elementwise(f"bitwise_{function}"), *booleans)


def logical_and(x: Operand, other: Operand, *, name: str | None = None) -> Value:
    """Gives True where both operands are nonzero."""
    return _logical("and", x, other, name)


def logical_or(x: Operand, other: Operand, *, name: str | None = None) -> Value:
    """Gives True where either operand is nonzero."""
    return _logical("or", x, other, name)


def logical_xor(x: Operand, other: Operand, *, name: str | None = None) -> Value:
    """Gives True where exactly one operand is nonzero."""
    return _logical("xor", x, other, name)


def _rounded(function: str, x: Operand, name: str | None) -> Value:
    """Adds a rounding op, which for integers and booleans is a copy."""
    with building(function, name, x=x) as (step, (x,)):
        return step.add(ops.Elementwise(function if x.dtype in FLOATS else "copy"), x)


def round(x: Operand, *, name: str | None = None) -> Value:
    """Rounds to the nearest whole number. A tie goes to the even one."""
    return _rounded("round", x, name)


def floor(x: Operand, *, name: str | None = None) -> Value:
    """Rounds down to a whole number."""
    return _rounded("floor", x, name)


def ceil(x: Operand, *, name: str | None = None) -> Value:
    """Rounds up to a whole number."""
    return _rounded("ceil", x, name)


def trunc(x: Operand, *, name: str | None = None) -> Value:
    """Rounds toward zero, to a whole number."""
    return _rounded("trunc", x, name)


def saturated(x: Value, dtype: DType) -> Value:
    """Casts floats to an integer dtype, after clamping them to its range."""
    return as_dtype(clip(x, *limits(dtype)), dtype)


def truncated(x: Value, dtype: DType) -> Value:
    """Casts a float64 result to an integer dtype, toward zero and with saturation.

    A result within rounding error of a whole number counts as that: 2.9999999999999996 gives 3.
    """
    nearest = round(x)
    return saturated(where(abs(x - nearest) <= abs(x) * FLOAT64_ERROR, nearest, x), dtype)


def sign(x: Operand, *, name: str | None = None) -> Value:
    """Gives -1 where x is negative, 1 where it is positive, and 0 where it is 0."""
    with building("sign", name, x=x) as (step, (x,)):
        return step.add(ops.Elementwise("copy" if x.dtype == "bool" else "sign"), x)
