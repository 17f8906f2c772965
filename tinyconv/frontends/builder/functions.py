"""Builder functions for activations and arithmetic."""

from __future__ import annotations

import math
import numbers
from typing import Any

from tinyconv.errors import GraphError, UnsupportedError
from tinyconv.frontends import arguments
from tinyconv.frontends.builder.channels import check_fixed
from tinyconv.frontends.builder.graph import Operand, Value
from tinyconv.frontends.builder.operands import arithmetic, building, promote
from tinyconv.frontends.builder.promotion import dtype_beside
from tinyconv.frontends.builder.shapes import chunk
from tinyconv.ir import ops
from tinyconv.ir.dtypes import FLOATS, DType, promoted
from tinyconv.ir.ops.elementwise import ON_INTEGERS
from tinyconv.ir.ops.requirements import equal
from tinyconv.ir.scalar_functions import MATH_FUNCTIONS

__all__ = [
    "abs",
    "add",
    "atanh",
    "cast",
    "clamp",
    "clip",
    "cos",
    "detach",
    "div",
    "elu",
    "erf",
    "exp",
    "expm1",
    "gelu",
    "glu",
    "hardsigmoid",
    "hardswish",
    "leaky_relu",
    "log",
    "log1p",
    "maximum",
    "minimum",
    "mish",
    "mul",
    "neg",
    "pow",
    "prelu",
    "reciprocal",
    "relu",
    "rsqrt",
    "sigmoid",
    "silu",
    "sin",
    "softplus",
    "sqrt",
    "sub",
    "tanh",
    "where",
]


def _activation(function: str, x: Operand, name: str | None, **parameters: float) -> Value:
    with building(function, name, x=x) as (step, values):
        numbers = tuple(arguments.real(what, value) for what, value in parameters.items())
        if function not in ON_INTEGERS and values[0].dtype not in FLOATS:
            values = promote(step, values, "float32")
        return step.add(ops.Elementwise(function, numbers), *values)


def math_function(function: str, *operands: Operand, name: str | None = None) -> Value:
    """Applies a row of `MATH_FUNCTIONS`. Integers and booleans become float32 first."""
    if MATH_FUNCTIONS[function].arity == 2:
        x, other = operands
        return arithmetic(function, x, other, name)
    (x,) = operands
    return _activation(function, x, name)


def relu(x: Operand, *, name: str | None = None) -> Value:
    """`max(x, 0)`."""
    return _activation("relu", x, name)


def leaky_relu(x: Operand, negative_slope: float = 0.01, *, name: str | None = None) -> Value:
    """`x` where it is positive, and `negative_slope * x` elsewhere."""
    return _activation("leaky_relu", x, name, negative_slope=negative_slope)


def prelu(x: Operand, weight: Operand, *, name: str | None = None) -> Value:
    """`leaky_relu` with one slope for each channel, or one for all."""
    with building("prelu", name, x=x, weight=weight) as (step, values):
        for size, slopes in zip(values[0].shape[1:2], values[1].shape, strict=False):
            if slopes != 1:
                check_fixed("the number of channels", size, slopes)
        return step.add(ops.Prelu(), *values)


def clip(
    x: Operand, min: float | None = None, max: float | None = None, *, name: str | None = None
) -> Value:
    """Limit x to `min` from below, and then to `max` from above."""
    if isinstance(x, Value) and x.dtype not in FLOATS:
        with building("clip", name, x=x) as (step, _):
            x = x if min is None else maximum(x, min)
            return step.finish(x if max is None else minimum(x, max))
    low, high = -math.inf if min is None else min, math.inf if max is None else max
    return _activation("clip", x, name, min=low, max=high)


def sigmoid(x: Operand, *, name: str | None = None) -> Value:
    """`1 / (1 + exp(-x))`."""
    return _activation("sigmoid", x, name)


def tanh(x: Operand, *, name: str | None = None) -> Value:
    """The hyperbolic tangent."""
    return math_function("tanh", x, name=name)


def add(x: Operand, other: Operand, *, name: str | None = None) -> Value:
    """`x + other`, broadcast."""
    return arithmetic("add", x, other, name)


def sub(x: Operand, other: Operand, *, name: str | None = None) -> Value:
    """`x - other`, broadcast."""
    return arithmetic("sub", x, other, name)


def mul(x: Operand, other: Operand, *, name: str | None = None) -> Value:
    """`x * other`, broadcast."""
    return arithmetic("mul", x, other, name)


def div(x: Operand, other: Operand, *, name: str | None = None) -> Value:
    """`x / other`, broadcast."""
    return arithmetic("div", x, other, name)


def cast(x: Operand, dtype: Any, *, name: str | None = None) -> Value:
    """x in another dtype. A float loses its fraction, and an integer that does not fit wraps."""
    with building("cast", name, x=x) as (step, values):
        return step.add(ops.Cast(arguments.dtype(dtype)), *values)


def as_dtype(x: Value, dtype: Any) -> Value:
    return x if arguments.dtype(dtype) == x.dtype else cast(x, dtype)


def like(x: Value, dtype: DType) -> Value:
    """x as a part of a computation in `dtype`, which need not round it to a half."""
    with building("cast", None, x=x) as (step, _):
        return x if x.dtype == dtype else step.add(ops.Cast(dtype, rounds=False), x)


def silu(x: Operand, *, name: str | None = None) -> Value:
    """`x * sigmoid(x)`."""
    return _activation("silu", x, name)


def hardsigmoid(x: Operand, *, name: str | None = None) -> Value:
    """`clip(x + 3, 0, 6) / 6`."""
    return _activation("hardsigmoid", x, name)


def hardswish(x: Operand, *, name: str | None = None) -> Value:
    """`x * hardsigmoid(x)`."""
    return _activation("hardswish", x, name)


def mish(x: Operand, *, name: str | None = None) -> Value:
    """`x * tanh(softplus(x))`."""
    return _activation("mish", x, name)


def neg(x: Operand, *, name: str | None = None) -> Value:
    """`-x`."""
    return _activation("neg", x, name)


def abs(x: Operand, *, name: str | None = None) -> Value:
    """The magnitude."""
    return _activation("abs", x, name)


def reciprocal(x: Operand, *, name: str | None = None) -> Value:
    """`1 / x`."""
    return _activation("reciprocal", x, name)


def sqrt(x: Operand, *, name: str | None = None) -> Value:
    """The square root."""
    return math_function("sqrt", x, name=name)


def root(x: Operand, order: float) -> Value:
    return _activation("root", x, None, order=order)


def detach(x: Operand, *, name: str | None = None) -> Value:
    """x, which `grad` takes for a constant."""
    with building("detach", name, x=x) as (step, (x,)):
        return step.add(ops.Elementwise("detach"), x) if x.dtype in FLOATS else x


def rsqrt(x: Operand, *, name: str | None = None) -> Value:
    """`1 / sqrt(x)`."""
    return _activation("rsqrt", x, name)


def exp(x: Operand, *, name: str | None = None) -> Value:
    """The exponential."""
    return math_function("exp", x, name=name)


def expm1(x: Operand, *, name: str | None = None) -> Value:
    """`exp(x) - 1`, accurate near zero."""
    return math_function("expm1", x, name=name)


def log(x: Operand, *, name: str | None = None) -> Value:
    """The natural logarithm."""
    return math_function("log", x, name=name)


def log1p(x: Operand, *, name: str | None = None) -> Value:
    """`log(1 + x)`, accurate near zero."""
    return math_function("log1p", x, name=name)


def atanh(x: Operand, *, name: str | None = None) -> Value:
    """The inverse of `tanh`."""
    return math_function("atanh", x, name=name)


def erf(x: Operand, *, name: str | None = None) -> Value:
    """The error function."""
    return math_function("erf", x, name=name)


def sin(x: Operand, *, name: str | None = None) -> Value:
    """The sine."""
    return math_function("sin", x, name=name)


def cos(x: Operand, *, name: str | None = None) -> Value:
    """The cosine."""
    return math_function("cos", x, name=name)


def gelu(x: Operand, approximate: str = "none", *, name: str | None = None) -> Value:
    """x times the normal distribution's integral up to x; `approximate` may be "tanh"."""
    with building("gelu", name, x=x) as (step, values):
        exact = arguments.choice("approximate", approximate, ("none", "tanh")) == "none"
        return step.add(ops.Elementwise("gelu" if exact else "gelu_tanh"), *values)


def elu(x: Operand, alpha: float = 1.0, *, name: str | None = None) -> Value:
    """`x` where it is positive, and `alpha * expm1(x)` elsewhere."""
    return _activation("elu", x, name, alpha=alpha)


def softplus(
    x: Operand, beta: float = 1.0, threshold: float = 20.0, *, name: str | None = None
) -> Value:
    """`log1p(exp(beta * x)) / beta`, or `x` where `beta * x` is above the threshold."""
    return _activation("softplus", x, name, beta=beta, threshold=threshold)


def glu(x: Operand, dim: int = -1, *, name: str | None = None) -> Value:
    """The first half of the axis `dim`, times the sigmoid of the second."""
    with building("glu", name, x=x) as (step, (x,)):
        size = x.shape[arguments.axis(dim, x.ndim)]
        x.graph.require(equal(size % 2, 0), f"axis {dim} has size {size}; it must be even")
        values, gates = chunk(x, 2, dim)
        return step.finish(values * sigmoid(gates))


def minimum(x: Operand, other: Operand, *, name: str | None = None) -> Value:
    """The smaller of each pair of elements, broadcast."""
    return arithmetic("minimum", x, other, name)


def maximum(x: Operand, other: Operand, *, name: str | None = None) -> Value:
    """The larger of each pair of elements, broadcast."""
    return arithmetic("maximum", x, other, name)


def pow(x: Operand, exponent: Operand, *, name: str | None = None) -> Value:
    """`x ** exponent`, broadcast. A power of integers is an integer."""
    if isinstance(x, Value) and isinstance(exponent, numbers.Integral) and x.dtype not in FLOATS:
        with building("pow", name, x=x) as (step, _):
            if int(exponent) < 0:
                raise UnsupportedError("integers have no negative powers; use tc.cast")
            return step.finish(arithmetic("pow", x, int(exponent)))
    if isinstance(x, Value) and isinstance(exponent, numbers.Real):
        return _activation("power", x, name, exponent=float(exponent))
    return arithmetic("pow", x, exponent, name)


def where(condition: Any, x: Operand, other: Operand, *, name: str | None = None) -> Value:
    """`x` where the condition holds, and `other` elsewhere, broadcast."""
    sides = {"x": x, "other": other}
    is_constant = not any(isinstance(side, Value) for side in sides.values())
    operands = {"condition": condition} if is_constant else sides
    with building("where", name, **operands) as (step, values):
        if is_constant:
            dtype = promoted(dtype_beside(side, "bool") for side in sides.values())
            values = [step.constant(side, dtype, role) for role, side in sides.items()]
        if not isinstance(condition, Value):
            holds = arguments.is_sequence(condition) or isinstance(condition, numbers.Real)
            mask = arguments.real_array(condition) != 0 if holds else condition
            condition = step.constant(mask, "bool", "mask")
        if condition.graph is not step.graph or condition.dtype != "bool":
            raise GraphError("the condition must be booleans of this graph, as from a comparison")
        return step.add(ops.Elementwise("where"), condition, *promote(step, values))


def scaled_elu(x: Value, alpha: float, input_scale: float) -> Value:
    """`x` where it is positive, and `alpha * expm1(input_scale * x)` elsewhere."""
    if input_scale == 1:
        return elu(x, alpha)
    # An overflow on the side that is not taken would make the gradient NaN.
    return where(x > 0, x, expm1(where(x > 0, 0, x) * input_scale) * alpha)


clamp = clip  # torch's name
