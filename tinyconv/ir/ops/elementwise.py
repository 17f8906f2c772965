"""Ops that compute each element from the same element of their operands."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial, reduce
from itertools import zip_longest

from tinyconv.errors import GraphError
from tinyconv.ir import expr
from tinyconv.ir.dtypes import FLOATS, UNSIGNED, DType, limits
from tinyconv.ir.expr import Buffer, Expr, Load, apply
from tinyconv.ir.formula import Axes, Formula
from tinyconv.ir.frozen import frozen
from tinyconv.ir.index import IndexLike
from tinyconv.ir.ops.base import Op
from tinyconv.ir.ops.requirements import agreed, require
from tinyconv.ir.scalar_functions import MATH_FUNCTIONS
from tinyconv.ir.sizes import is_dynamic, upper_bound
from tinyconv.ir.types import Shape, TensorType

__all__ = ["Arange", "BatchNorm", "Cast", "Elementwise", "Prelu"]


def _clip(x: Expr, low: float, high: float) -> Expr:
    x = x if low == -math.inf else apply("max", x, low)
    return x if high == math.inf else apply("min", x, high)


def _leaky(x: Expr, slope: Expr | float) -> Expr:
    return apply("if_positive", x, x, x * slope)


def _call(function: expr.FunctionName) -> Callable[..., Expr]:
    return partial(apply, function)


def _sigmoid(x: Expr) -> Expr:
    return 1.0 / (1.0 + apply("exp", -x))


def _softplus(x: Expr, beta: float, threshold: float) -> Expr:
    return apply(
        "if_positive", x * beta - threshold, x, apply("log1p", apply("exp", x * beta)) / beta
    )


def _elu(x: Expr, alpha: float) -> Expr:
    """Keeps positive x out of the exponential, whose overflow would make the gradient NaN."""
    return apply("if_positive", x, x, alpha * apply("expm1", apply("if_positive", x, 0.0, x)))


def _gelu_tanh(x: Expr) -> Expr:
    """Builds the usual approximation of GELU, with (1 + tanh(y)) / 2 written as sigmoid(2 * y)."""
    return x * _sigmoid(x * (1.0 + 0.044715 * (x * x)) * math.sqrt(8 / math.pi))


def _power(x: Expr, exponent: float) -> Expr:
    """Raises x to a constant power. Roots and small whole powers need no logarithm."""
    if abs(exponent) not in (0.5, 1, 2, 3, 4):
        return apply("pow", x, exponent)
    if exponent < 0:
        return 1.0 / _power(x, -exponent)
    return apply("sqrt", x) if exponent == 0.5 else reduce(Expr.__mul__, [x] * int(exponent))


def _root(x: Expr, order: float) -> Expr:
    """Takes a root as a norm does, whose gradient at zero is zero."""
    return apply("where", apply("eq", x, 0), 0.0, _power(x, 1 / order))


def _where(test: Expr, x: Expr, other: Expr) -> Expr:
    """Chooses by a boolean, or by whether a float is positive, as older pickles do."""
    return apply("where" if test.dtype == "bool" else "if_positive", test, x, other)


def _abs(x: Expr) -> Expr:
    if x.dtype in FLOATS:
        return apply("abs", x)
    return x if x.dtype in UNSIGNED else apply("max", x, -x)


def _overshoots(remainder: Expr, divisor: Expr) -> Expr:
    """Tests whether a quotient that was rounded toward zero is above the true one."""
    signs = (apply("lt", x, 0) for x in (remainder, divisor))
    return apply("and", apply("ne", remainder, 0), apply("xor", *signs))


def _remainder(x: Expr, y: Expr) -> Expr:
    rest = apply("fmod", x, y)
    return apply("where", _overshoots(rest, y), rest + y, rest)


def _floor_divide(x: Expr, y: Expr) -> Expr:
    """Divides as Python does, which agrees with the remainder even where x / y rounds up."""
    rest = apply("fmod", x, y)
    borrowed = expr.Convert(_overshoots(rest, y), x.dtype)
    if x.dtype not in FLOATS:
        return x / y - borrowed
    return apply("where", apply("eq", y, 0), x / y, apply("rint", (x - rest) / y - borrowed))


def _sign(x: Expr) -> Expr:
    return expr.Convert(apply("lt", 0, x), x.dtype) - expr.Convert(apply("lt", x, 0), x.dtype)


def _quantize(x: Expr, scale: Expr, zero: Expr) -> Expr:
    """Rounds to the zero point's dtype. NaN becomes the lowest value, as in ONNX Runtime."""
    low, high = limits(zero.dtype)
    steps = apply("rint", x / scale) + expr.Convert(zero, x.dtype)
    limited = apply("min", apply("where", apply("lt", low, steps), steps, low), high)
    return expr.Convert(apply("lrint", limited), zero.dtype)


def _dequantize(x: Expr, scale: Expr, zero: Expr) -> Expr:
    return expr.Convert(expr.Convert(x, "int32") - expr.Convert(zero, "int32"), scale.dtype) * scale


# Each elementwise op is defined by a function that builds one element of its result. That takes
# the operands' elements and then the op's parameters.
DEFINITIONS: dict[str, Callable[..., Expr]] = {
    "copy": lambda x: x,
    "detach": lambda x: x,  # no gradient passes it
    "add": lambda x, y: x + y,
    "sub": lambda x, y: x - y,
    "mul": lambda x, y: x * y,
    "div": lambda x, y: x / y,
    "centered": lambda x, center, scale: (x - center) * scale,
    "relu": lambda x: apply("max", x, 0.0),
    "leaky_relu": _leaky,
    "clip": _clip,
    "where": _where,
    "minimum": _call("min"),
    "maximum": _call("max"),
    "pow": _call("pow"),
    "power": _power,
    "root": _root,
    "neg": lambda x: -x,
    "abs": _abs,
    "reciprocal": lambda x: 1.0 / x,
    "rsqrt": lambda x: 1.0 / apply("sqrt", x),
    **{name: _call(name) for name in MATH_FUNCTIONS},
    "sigmoid": _sigmoid,
    "silu": lambda x: x / (1.0 + apply("exp", -x)),
    "gelu": lambda x: 0.5 * x * (1.0 + apply("erf", x * math.sqrt(0.5))),
    "gelu_tanh": _gelu_tanh,
    "hardsigmoid": lambda x: _clip(x + 3.0, 0, 6) * (1 / 6),
    "hardswish": lambda x: x * _clip(x + 3.0, 0, 6) * (1 / 6),
    "elu": _elu,
    "softplus": _softplus,
    "mish": lambda x: x * apply("tanh", apply("log1p", apply("exp", x))),
    "round": _call("rint"),
    "floor": _call("floor"),
    "ceil": _call("ceil"),
    "trunc": _call("trunc"),
    "sign": _sign,
    "fmod": _call("fmod"),
    "remainder": _remainder,
    "floor_divide": _floor_divide,
    "trunc_divide": lambda x, y: apply("trunc", x / y) if x.dtype in FLOATS else x / y,
    "eq": _call("eq"),
    "ne": _call("ne"),
    "lt": _call("lt"),
    "le": _call("le"),
    "gt": lambda x, y: apply("lt", y, x),
    "ge": lambda x, y: apply("le", y, x),
    "bitwise_and": _call("and"),
    "bitwise_or": _call("or"),
    "bitwise_xor": _call("xor"),
    "bitwise_left_shift": _call("shift_left"),
    "bitwise_right_shift": _call("shift_right"),
    "quantize_linear": _quantize,
    "dequantize_linear": _dequantize,
    "multiply_add": _call("fma"),
    "nearest": _call("lrint"),
}
COMPARISONS = frozenset(["eq", "ne", "lt", "le", "gt", "ge"])
QUANTIZING = frozenset(["quantize_linear", "dequantize_linear"])
BITWISE = frozenset(["bitwise_and", "bitwise_or", "bitwise_xor"])
SHIFTS = frozenset(["bitwise_left_shift", "bitwise_right_shift"])
# An op that is in neither of these two sets takes only floats.
ON_BOOLEANS = COMPARISONS | BITWISE | {"copy", "where", "minimum", "maximum"}
ON_INTEGERS = ON_BOOLEANS | {
    *("add", "sub", "mul", "neg", "abs", "relu", "clip", "sign"),
    *("fmod", "remainder", "floor_divide", "trunc_divide", "pow", *SHIFTS),
}


@frozen
class Elementwise(Op):
    """Applies one of `DEFINITIONS` to its operands, with NumPy's broadcasting."""

    function: str
    parameters: tuple[float, ...] = ()

    roles = ("x", "other", "third")
    takes_integers = True

    @property
    def label(self) -> str:
        return self.function

    @property
    def attributes(self) -> str:
        return ", ".join(map(str, self.parameters))

    def shape(self, *shapes: Shape) -> Shape:
        require(self.function in DEFINITIONS, f"there is no function {self.function!r}")
        return broadcast_shape(*shapes)

    def infer(self, *types: TensorType) -> TensorType:
        if self.function in QUANTIZING:
            return self._infer_quantizing(*types)
        function, dtype = self.function, types[-1].dtype
        if function == "where" and types[0].dtype == "bool":
            # The condition is exempt from the check that all operands have one dtype.
            types = replace(types[0], dtype=dtype), *types[1:]
        if dtype in FLOATS:
            require(function not in BITWISE, f"got {dtype}; it takes booleans and integers")
            require(function not in SHIFTS, f"got {dtype}; it takes integers")
        elif function not in (ON_BOOLEANS if dtype == "bool" else ON_INTEGERS):
            raise GraphError(f"it does not take {dtype}; convert that with tc.cast")
        result = super().infer(*types)
        if function in COMPARISONS:
            return replace(result, dtype="bool")
        if function == "nearest":
            return replace(result, dtype="int32")
        return result

    def _infer_quantizing(self, *types: TensorType) -> TensorType:
        """Converts between the scale's float dtype and the zero point's integer one."""
        x, scale, zero_point = types[0].dtype, types[1].dtype, types[-1].dtype
        if self.function == "quantize_linear":
            source, result = scale, zero_point
        else:
            source, result = zero_point, scale
        require(scale in FLOATS and x == source, f"x is {x} and the scale {scale}")
        return TensorType.plain(self.shape(*(operand.shape for operand in types)), result)

    def formula(self, axes: Axes, *operands: Buffer) -> Formula:
        elements = (read_broadcast(operand, axes) for operand in operands)
        return Formula(axes, DEFINITIONS[self.function](*elements, *self.parameters))


def broadcast_shape(*shapes: Shape) -> Shape:
    """Returns the shape to which NumPy's rule broadcasts these. Dynamic sizes add constraints."""
    problem = (
        f"shapes {' and '.join(map(str, shapes))} do not broadcast; "
        "counting from the last axis, sizes must be equal or 1"
    )
    axes, constraints = [], []
    for entries in zip_longest(*map(reversed, shapes), fillvalue=1):
        sizes = set(entries) - {1}
        # A slice such as x[:1] has one element or, of an empty axis, none. It broadcasts as a 1.
        at_most_one = {size for size in sizes if is_dynamic(size) and upper_bound(size) == 1}
        if len(sizes) > 1:
            constraints += [size >= 1 for size in at_most_one]
        axes.append(sizes - at_most_one or sizes or {1})
    require(constraints, problem)
    return tuple(agreed(sizes, problem) for sizes in reversed(axes))


def read_broadcast(operand: Buffer, axes: Axes) -> Load:
    """Reads the element of an operand that broadcasting puts at `axes`."""
    trailing = axes[len(axes) - len(operand.shape) :]
    indices: list[IndexLike] = []
    for axis, size in zip(trailing, operand.shape, strict=True):
        is_repeated = size != axis.extent and upper_bound(size) == 1
        indices.append(0 if is_repeated else axis)
    return operand[tuple(indices)]


@frozen
class Cast(Op):
    """Converts to another dtype.

    An integer that does not fit wraps round. A float loses its fraction, and stops at the limits of
    its `saturating_dtype`. NaN becomes 0.
    """

    dtype: DType
    rounds: bool = True  # otherwise a half may keep all the digits of a float32

    def infer(self, *types: TensorType) -> TensorType:
        return TensorType.plain(types[0].shape, self.dtype)

    def formula(self, axes: Axes, *operands: Buffer) -> Formula:
        return Formula(axes, expr.Convert(operands[0][axes], self.dtype))


@frozen
class Arange(Op):
    """Counts `start + step * i`, for a start or a count that is a dynamic size."""

    start: int
    step: int
    count: int
    dtype: DType

    def infer(self, *types: TensorType) -> TensorType:
        require(self.count >= 0, f"the count is {self.count}; it must be 0 or more")
        return TensorType.plain((self.count,), self.dtype)

    def formula(self, axes: Axes, *operands: Buffer) -> Formula:
        return Formula(axes, expr.Convert(axes[0] * self.step + self.start, self.dtype))


@frozen
class Prelu(Op):
    """Multiplies negative elements by a slope: one for each channel, or one for all."""

    roles = ("x", "slope")

    def shape(self, *shapes: Shape) -> Shape:
        x, slope = shapes
        channels = x[1] if len(x) > 1 else 1
        require(
            slope in ((), (1,), (channels,)),
            f"the weight has shape {slope}; x of shape {x} needs ({channels},) or one slope",
        )
        return x

    def formula(self, axes: Axes, *operands: Buffer) -> Formula:
        x, slope = operands
        channel_axis = axes[1:2] if len(axes) > 1 else axes
        return Formula(axes, _leaky(x[axes], read_broadcast(slope, channel_axis)))


@frozen
class BatchNorm(Op):
    """Normalises each channel with stored statistics, and then scales and shifts it."""

    eps: float = 1e-5

    roles = ("x", "running_mean", "running_var", "weight", "bias")
    has_weights = True

    def shape(self, *shapes: Shape) -> Shape:
        x = shapes[0]
        require(len(x) > 1, f"x has shape {x}; it needs a batch axis and a channel axis")
        require(self.eps >= 0, f"eps is {self.eps}; it must be 0 or more")
        for role, shape in zip(self.roles[1:], shapes[1:], strict=True):
            require(shape == x[1:2], f"{role} has shape {shape}; x of shape {x} needs {x[1:2]}")
        return x

    def formula(self, axes: Axes, *operands: Buffer) -> Formula:
        mean, variance, weight, bias = (operand[axes[1]] for operand in operands[1:])
        scale = weight / apply("sqrt", variance + self.eps)
        return Formula(axes, (operands[0][axes] - mean) * scale + bias)
