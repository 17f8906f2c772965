"""Builder functions for elementwise ops: activations, arithmetic, casts and `where`.

They follow torch's functions of the same names. Operands broadcast against one another.
"""

from __future__ import annotations

import math
import numbers
from typing import Any

from tinyconv.errors import GraphError, UnsupportedError
from tinyconv.frontends import arguments
from tinyconv.frontends.builder.broadcasting import stretched
from tinyconv.frontends.builder.channels import check_fixed
from tinyconv.frontends.builder.graph import Operand, Value
from tinyconv.frontends.builder.operands import arithmetic, building, promote
from tinyconv.frontends.builder.promotion import dtype_beside
from tinyconv.frontends.builder.shapes import chunk
from tinyconv.ir import ops
from tinyconv.ir.arrays import real_array
from tinyconv.ir.dtypes import FLOATS, DType, promoted
from tinyconv.ir.ops.elementwise import ON_INTEGERS
from tinyconv.ir.ops.requirements import equal
from tinyconv.ir.scalar_functions import MATH_FUNCTIONS

__all__ = [
    "abs",
    "add",
    "cast",
    "clamp",
    "clip",
    "copysign",
    "cos",
    "detach",
    "div",
    "elu",
    "erf",
    "exp",
    "exp2",
    "expm1",
    "gelu",
    "glu",
    "hardsigmoid",
    "hardswish",
    "leaky_relu",
    "log",
    "log1p",
    "log2",
    "log10",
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


def _unary(function: str, x: Operand, name: str | None, **parameters: float) -> Value:
    """Adds an elementwise op of one operand. If the op needs floats, x is cast to float32 first.

    `parameters` are the op's constants, such as a slope, in the order in which it takes them.
    """
    with building(function, name, x=x) as (step, values):
        constants = tuple(arguments.real(what, value) for what, value in parameters.items())
        if function not in ON_INTEGERS and values[0].dtype not in FLOATS:
            values = promote(step, values, "float32")
        return step.add(ops.Elementwise(function, constants), *values)


def math_function(function: str, *operands: Operand, name: str | None = None) -> Value:
    """Applies a row of `MATH_FUNCTIONS`. Integers and booleans become float32 first."""
    if MATH_FUNCTIONS[function].arity == 2:
        x, other = operands
        return arithmetic(function, x, other, name)
    (x,) = operands
    return _unary(function, x, name)


def relu(x: Operand, *, name: str | None = None) -> Value:
    """Computes `max(x, 0)`."""
    return _unary("relu", x, name)


def leaky_relu(x: Operand, negative_slope: float = 0.01, *, name: str | None = None) -> Value:
    """Computes `x` where it is positive, and `negative_slope * x` elsewhere."""
    return _unary("leaky_relu", x, name, negative_slope=negative_slope)


def prelu(x: Operand, weight: Operand, *, name: str | None = None) -> Value:
    """Computes `leaky_relu` with the slopes in `weight`: one for each channel, or one for all."""
    with building("prelu", name, x=x, weight=weight) as (step, values):
        for size, slopes in zip(values[0].shape[1:2], values[1].shape, strict=False):
            if slopes != 1:
                check_fixed("the number of channels", size, slopes)
        return step.add(ops.Prelu(), *values)


def clip(
    x: Operand, min: float | None = None, max: float | None = None, *, name: str | None = None
) -> Value:
    """Limits x to `min` from below, and then to `max` from above. None sets no limit."""
    if isinstance(x, Value) and x.dtype not in FLOATS:
        # The op's limits are floats, which would round a large integer.
        with building("clip", name, x=x) as (step, _):
            if min is not None:
                x = maximum(x, min)
            if max is not None:
                x = minimum(x, max)
            return step.finish(x)
    low = -math.inf if min is None else min
    high = math.inf if max is None else max
    return _unary("clip", x, name, min=low, max=high)


def sigmoid(x: Operand, *, name: str | None = None) -> Value:
    """Computes `1 / (1 + exp(-x))`."""
    return _unary("sigmoid", x, name)


def tanh(x: Operand, *, name: str | None = None) -> Value:
    """Computes the hyperbolic tangent."""
    return math_function("tanh", x, name=name)


def add(x: Operand, other: Operand, *, name: str | None = None) -> Value:
    """Computes `x + other`, with broadcasting."""
    return arithmetic("add", x, other, name)


def sub(x: Operand, other: Operand, *, name: str | None = None) -> Value:
    """Computes `x - other`, with broadcasting."""
    return arithmetic("sub", x, other, name)


def mul(x: Operand, other: Operand, *, name: str | None = None) -> Value:
    """Computes `x * other`, with broadcasting."""
    return arithmetic("mul", x, other, name)


def div(x: Operand, other: Operand, *, name: str | None = None) -> Value:
    """Computes `x / other`, with broadcasting."""
    return arithmetic("div", x, other, name)


def cast(x: Operand, dtype: Any, *, name: str | None = None) -> Value:
    """Converts x to `dtype`. Toward an integer, a float is truncated and a wider integer wraps."""
    with building("cast", name, x=x) as (step, values):
        return step.add(ops.Cast(arguments.dtype(dtype)), *values)


def as_dtype(x: Value, dtype: Any) -> Value:
    """Casts x, but adds no node if it has that dtype already."""
    return x if arguments.dtype(dtype) == x.dtype else cast(x, dtype)


def as_float(x: Value) -> Value:
    """Casts integers and booleans to float32, so that the steps that follow cannot wrap round."""
    return x if x.dtype in FLOATS else cast(x, "float32")


def soft_cast(x: Value, dtype: DType) -> Value:
    """Casts an intermediate result of a composed function, if its dtype differs.

    Unlike `cast`, it does not promise to round to a 16-bit float, so a fused kernel may keep the
    value in float32.
    """
    with building("cast", None, x=x) as (step, _):
        return x if x.dtype == dtype else step.add(ops.Cast(dtype, rounds=False), x)


def silu(x: Operand, *, name: str | None = None) -> Value:
    """Computes `x * sigmoid(x)`."""
    return _unary("silu", x, name)


def hardsigmoid(x: Operand, *, name: str | None = None) -> Value:
    """Computes `clip(x + 3, 0, 6) / 6`."""
    return _unary("hardsigmoid", x, name)


def hardswish(x: Operand, *, name: str | None = None) -> Value:
    """Computes `x * hardsigmoid(x)`."""
    return _unary("hardswish", x, name)


def mish(x: Operand, *, name: str | None = None) -> Value:
    """Computes `x * tanh(softplus(x))`."""
    return _unary("mish", x, name)


def neg(x: Operand, *, name: str | None = None) -> Value:
    """Computes `-x`."""
    return _unary("neg", x, name)


def abs(x: Operand, *, name: str | None = None) -> Value:
    """Computes the absolute value."""
    return _unary("abs", x, name)


def reciprocal(x: Operand, *, name: str | None = None) -> Value:
    """Computes `1 / x`."""
    return _unary("reciprocal", x, name)


def sqrt(x: Operand, *, name: str | None = None) -> Value:
    """Computes the square root."""
    return math_function("sqrt", x, name=name)


def root(x: Operand, order: float) -> Value:
    """Computes `x ** (1 / order)` as the last step of a norm, whose gradient at 0 is 0."""
    return _unary("root", x, None, order=order)


def detach(x: Operand, *, name: str | None = None) -> Value:
    """Returns x, but stops gradients: `tc.grad` takes the result for a constant."""
    with building("detach", name, x=x) as (step, (x,)):
        return step.add(ops.Elementwise("detach"), x) if x.dtype in FLOATS else x


def rsqrt(x: Operand, *, name: str | None = None) -> Value:
    """Computes `1 / sqrt(x)`."""
    return _unary("rsqrt", x, name)


def exp(x: Operand, *, name: str | None = None) -> Value:
    """Computes the exponential."""
    return math_function("exp", x, name=name)


def expm1(x: Operand, *, name: str | None = None) -> Value:
    """Computes `exp(x) - 1`, accurately near zero."""
    return math_function("expm1", x, name=name)


def log(x: Operand, *, name: str | None = None) -> Value:
    """Computes the natural logarithm."""
    return math_function("log", x, name=name)


def log1p(x: Operand, *, name: str | None = None) -> Value:
    """Computes `log(1 + x)`, accurately near zero."""
    return math_function("log1p", x, name=name)


def erf(x: Operand, *, name: str | None = None) -> Value:
    """Computes the error function."""
    return math_function("erf", x, name=name)


def sin(x: Operand, *, name: str | None = None) -> Value:
    """Computes the sine."""
    return math_function("sin", x, name=name)


def cos(x: Operand, *, name: str | None = None) -> Value:
    """Computes the cosine."""
    return math_function("cos", x, name=name)


def log2(x: Operand, *, name: str | None = None) -> Value:
    """Computes the logarithm to base 2, which is exact at powers of two."""
    return math_function("log2", x, name=name)


def log10(x: Operand, *, name: str | None = None) -> Value:
    """Computes the logarithm to base 10."""
    return math_function("log10", x, name=name)


def copysign(x: Operand, other: Operand, *, name: str | None = None) -> Value:
    """Gives the magnitude of x the sign of `other`."""
    return math_function("copysign", x, other, name=name)


def exp2(x: Operand, *, name: str | None = None) -> Value:
    """Computes `2 ** x`, exactly where x is whole."""
    return math_function("exp2", x, name=name)


def gelu(x: Operand, approximate: str = "none", *, name: str | None = None) -> Value:
    """Multiplies x by the normal distribution function of x. `approximate` is "none" or "tanh"."""
    with building("gelu", name, x=x) as (step, values):
        exact = arguments.choice("approximate", approximate, ("none", "tanh")) == "none"
        return step.add(ops.Elementwise("gelu" if exact else "gelu_tanh"), *values)


def elu(x: Operand, alpha: float = 1.0, *, name: str | None = None) -> Value:
    """Computes `x` where it is positive, and `alpha * expm1(x)` elsewhere."""
    return _unary("elu", x, name, alpha=alpha)


def softplus(
    x: Operand, beta: float = 1.0, threshold: float = 20.0, *, name: str | None = None
) -> Value:
    """Computes `log1p(exp(beta * x)) / beta`, or `x` where `beta * x` is above the threshold."""
    return _unary("softplus", x, name, beta=beta, threshold=threshold)


def glu(x: Operand, dim: int = -1, *, name: str | None = None) -> Value:
    """Multiplies the first half of the axis `dim` by the sigmoid of the second half."""
    with building("glu", name, x=x) as (step, (x,)):
        size = x.shape[arguments.axis(dim, x.ndim)]
        x.graph.require(equal(size % 2, 0), f"axis {dim} has size {size}; it must be even")
        values, gates = chunk(x, 2, dim)
        return step.finish(values * sigmoid(gates))


def minimum(x: Operand, other: Operand, *, name: str | None = None) -> Value:
    """Takes the smaller of each pair of elements, with broadcasting."""
    return arithmetic("minimum", x, other, name)


def maximum(x: Operand, other: Operand, *, name: str | None = None) -> Value:
    """Takes the larger of each pair of elements, with broadcasting."""
    return arithmetic("maximum", x, other, name)


def pow(x: Operand, exponent: Operand, *, name: str | None = None) -> Value:
    """Computes `x ** exponent`, with broadcasting. A power of integers is an integer."""
    if isinstance(x, Value) and isinstance(exponent, numbers.Integral) and x.dtype not in FLOATS:
        with building("pow", name, x=x) as (step, _):
            if int(exponent) < 0:
                raise UnsupportedError("integers have no negative powers; use tc.cast")
            return step.finish(arithmetic("pow", x, int(exponent)))
    if isinstance(x, Value) and isinstance(exponent, numbers.Real):
        return _unary("power", x, name, exponent=float(exponent))
    return arithmetic("pow", x, exponent, name)


def where(condition: Any, x: Operand, other: Operand, *, name: str | None = None) -> Value:
    """Takes `x` where the condition holds, and `other` elsewhere, with broadcasting.

    The condition is a value of booleans, or a constant, which holds wherever it is not 0.
    """
    branches = {"x": x, "other": other}
    are_constants = not any(isinstance(branch, Value) for branch in branches.values())
    # The condition has no say in the result's dtype, so it only serves here to find the graph.
    operands = {"condition": condition} if are_constants else branches
    with building("where", name, **operands) as (step, values):
        if are_constants:
            dtype = promoted(dtype_beside(branch, "bool") for branch in branches.values())
            values = [step.constant(branch, dtype, role) for role, branch in branches.items()]
        if not isinstance(condition, Value):
            if arguments.is_sequence(condition) or isinstance(condition, numbers.Real):
                condition = real_array(condition) != 0
            condition = step.constant(condition, "bool", "mask")
        if condition.graph is not step.graph or condition.dtype != "bool":
            raise GraphError("the condition must be booleans of this graph, as from a comparison")
        values = stretched(step, [condition, *promote(step, values)])
        return step.add(ops.Elementwise("where"), *values)


def scaled_elu(x: Value, alpha: float, input_scale: float) -> Value:
    """Computes `x` where it is positive, and `alpha * expm1(input_scale * x)` elsewhere."""
    if input_scale == 1:
        return elu(x, alpha)
    # An overflow on the side that is not taken would make the gradient NaN.
    return where(x > 0, x, expm1(where(x > 0, 0, x) * input_scale) * alpha)


clamp = clip  # torch's name
