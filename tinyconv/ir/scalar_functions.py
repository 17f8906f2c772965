"""The table of the scalar functions that an expression can call, as `Apply(name, arguments)`.

All that the compiler knows of a function is read from its row: NumPy evaluation and constant
folding, the derivative, the text parser, the CPU's cost model and both back ends.

A row of `MATH_FUNCTIONS` also gives an elementwise op, `tc.formula.NAME`, and converters from torch
and ONNX. To add such a function, write its row here, and `tc.NAME` in builder/functions.py.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tinyconv.ir import expansions
from tinyconv.ir.expansions import where
from tinyconv.ir.expr import ROUNDING, Const, Expr, FunctionName, apply
from tinyconv.ir.precision import rounded

# The cost model tells only a single vector instruction from something as long as a polynomial.
ONE_INSTRUCTION = 1
POLYNOMIAL = 12

Derivative = Callable[..., Expr]
"""Returns one argument's cotangent, given the result's cotangent, the result and the arguments."""


@dataclass(frozen=True)
class ScalarFunction:
    """Describes one function that applies to each lane on its own."""

    numpy: Callable[..., Any]
    # There is one for each argument, or none if the function is flat wherever it has a slope.
    derivatives: tuple[Derivative, ...] = ()
    arity: int = 1
    cost: int = POLYNOMIAL
    # This builds the function from other rows, for the CPU, whose kernels do without libm. A row
    # that has none needs code of its own in codegen/llvm.
    expansion: Callable[..., Expr] | None = None
    onnx: str | None = None  # the ONNX op that means just this math function


def _exponent_cotangent(dy: Expr, y: Expr, base: Expr, exponent: Expr) -> Expr:
    is_flat = apply("and", apply("eq", base, 0), apply("le", 0, exponent))
    return apply("where", is_flat, 0.0, dy * y * apply("log", base))


def _over_square_radius(part: Expr, y: Expr, x: Expr) -> Expr:
    """Divides by x*x + y*y. At the origin, where an angle has no slope, it gives 0."""
    square = x * x + y * y
    return where("eq", square, 0.0, 0.0, part / square)


# These are functions of one or two floats. Each has the same name in C's <math.h> and in torch, so
# CUDA calls the first and the reference calls the second.
MATH_FUNCTIONS: dict[FunctionName, ScalarFunction] = {
    "sqrt": ScalarFunction(np.sqrt, (lambda dy, y, x: dy / (y * 2.0),), onnx="Sqrt"),
    "exp": ScalarFunction(np.exp, (lambda dy, y, x: dy * y,), onnx="Exp"),
    "exp2": ScalarFunction(np.exp2, (lambda dy, y, x: dy * y * math.log(2),)),
    "expm1": ScalarFunction(np.expm1, (lambda dy, y, x: dy * apply("exp", x),), onnx="Expm1"),
    "log": ScalarFunction(np.log, (lambda dy, y, x: dy / x,), onnx="Log"),
    "log1p": ScalarFunction(
        np.log1p, (lambda dy, y, x: dy / (x + 1.0),), expansion=expansions.log1p, onnx="Log1p"
    ),
    "log2": ScalarFunction(np.log2, (lambda dy, y, x: dy / (x * math.log(2)),)),
    "log10": ScalarFunction(np.log10, (lambda dy, y, x: dy / (x * math.log(10)),)),
    "sinh": ScalarFunction(
        np.sinh, (lambda dy, y, x: dy * apply("cosh", x),), expansion=expansions.sinh, onnx="Sinh"
    ),
    "cosh": ScalarFunction(
        np.cosh, (lambda dy, y, x: dy * apply("sinh", x),), expansion=expansions.cosh, onnx="Cosh"
    ),
    "asinh": ScalarFunction(
        np.arcsinh,
        (lambda dy, y, x: dy / apply("sqrt", x * x + 1.0),),
        expansion=expansions.asinh,
        onnx="Asinh",
    ),
    "acosh": ScalarFunction(
        np.arccosh,
        (lambda dy, y, x: dy / apply("sqrt", (x - 1.0) * (x + 1.0)),),
        expansion=expansions.acosh,
        onnx="Acosh",
    ),
    "tanh": ScalarFunction(np.tanh, (lambda dy, y, x: dy * (1.0 - y * y),), onnx="Tanh"),
    "atanh": ScalarFunction(
        np.arctanh, (lambda dy, y, x: dy / (1.0 - x * x),), expansion=expansions.atanh, onnx="Atanh"
    ),
    "erf": ScalarFunction(
        lambda x: np.vectorize(math.erf, [x.dtype])(x),
        (lambda dy, y, x: dy * apply("exp", -x * x) * (2 / math.sqrt(math.pi)),),
        onnx="Erf",
    ),
    "sin": ScalarFunction(np.sin, (lambda dy, y, x: dy * apply("cos", x),), onnx="Sin"),
    "cos": ScalarFunction(np.cos, (lambda dy, y, x: -dy * apply("sin", x),), onnx="Cos"),
    "tan": ScalarFunction(
        np.tan, (lambda dy, y, x: dy * (1.0 + y * y),), expansion=expansions.tan, onnx="Tan"
    ),
    "asin": ScalarFunction(
        np.arcsin,
        (lambda dy, y, x: dy / apply("sqrt", (1.0 - x) * (1.0 + x)),),
        expansion=expansions.asin,
        onnx="Asin",
    ),
    "acos": ScalarFunction(
        np.arccos,
        (lambda dy, y, x: -dy / apply("sqrt", (1.0 - x) * (1.0 + x)),),
        expansion=expansions.acos,
        onnx="Acos",
    ),
    "atan": ScalarFunction(
        np.arctan, (lambda dy, y, x: dy / (x * x + 1.0),), expansion=expansions.atan, onnx="Atan"
    ),
    "atan2": ScalarFunction(
        np.arctan2,
        (
            lambda dy, angle, y, x: _over_square_radius(dy * x, y, x),
            lambda dy, angle, y, x: _over_square_radius(-dy * y, y, x),
        ),
        arity=2,
        expansion=expansions.atan2,
    ),
    "hypot": ScalarFunction(
        np.hypot,
        (lambda dy, y, a, b: dy * (a / y), lambda dy, y, a, b: dy * (b / y)),
        arity=2,
        expansion=expansions.hypot,
    ),
    "copysign": ScalarFunction(
        np.copysign,
        (lambda dy, y, a, b: where("eq", a, 0.0, 0.0, dy * (y / a)), lambda dy, *_: dy * 0.0),
        arity=2,
        cost=ONE_INSTRUCTION,
    ),
}


def _unchanged(dy: Expr, *_: Expr) -> Expr:
    return dy


def _winner_cotangent(dy: Expr, low: Expr, high: Expr) -> Expr:
    """Returns the share of the side of a `max` or `min` that is chosen if `low < high`.

    As in torch, a tie splits the cotangent, but against a constant it gives nothing.
    """
    if isinstance(low, Const) or isinstance(high, Const):
        return where("le", high, low, 0.0, dy)
    return where("lt", high, low, 0.0, where("eq", high, low, dy * 0.5, dy))


def _divide(x: NDArray[Any], y: NDArray[Any]) -> Any:
    if x.dtype.kind in "iu":
        return (x - np.fmod(x, y)) // y
    return x / y


def _power(x: NDArray[Any], exponent: NDArray[Any]) -> Any:
    if x.dtype.kind not in "iu":
        return np.power(x, exponent)
    is_negative = exponent < 0
    power = np.power(x, np.where(is_negative, exponent & 1, exponent))
    return np.where(is_negative & (np.abs(x) != 1), 0, power)


# Each back end has instructions or code of its own for these.
BASIC_FUNCTIONS: dict[FunctionName, ScalarFunction] = {
    "add": ScalarFunction(np.add, (_unchanged, _unchanged), arity=2, cost=ONE_INSTRUCTION),
    "sub": ScalarFunction(
        np.subtract, (_unchanged, lambda dy, *_: -dy), arity=2, cost=ONE_INSTRUCTION
    ),
    "mul": ScalarFunction(
        np.multiply,
        (lambda dy, y, a, b: dy * b, lambda dy, y, a, b: dy * a),
        arity=2,
        cost=ONE_INSTRUCTION,
    ),
    # On integers, `div` rounds toward zero, and it and `fmod` give 0 for a divisor of 0.
    "div": ScalarFunction(
        _divide, (lambda dy, y, a, b: dy / b, lambda dy, y, a, b: -dy * (y / b)), arity=2
    ),
    "fmod": ScalarFunction(
        np.fmod, (_unchanged, lambda dy, y, a, b: -dy * apply("trunc", a / b)), arity=2
    ),
    "fma": ScalarFunction(
        lambda a, b, c: (a.astype("float64") * b + c).astype(a.dtype),
        (lambda dy, y, a, b, c: dy * b, lambda dy, y, a, b, c: dy * a, _unchanged),
        arity=3,
    ),
    # `pow` of integers wraps round, and with a negative exponent is 0 unless the base is 1 or -1.
    "pow": ScalarFunction(
        _power,
        (
            lambda dy, y, a, b: where("eq", b, 0, 0.0, dy * (b * apply("pow", a, b - 1.0))),
            _exponent_cotangent,
        ),
        arity=2,
    ),
    # `max` and `min` return NaN if either side is NaN.
    "max": ScalarFunction(
        np.maximum,
        (
            lambda dy, y, a, b: _winner_cotangent(dy, b, a),
            lambda dy, y, a, b: _winner_cotangent(dy, a, b),
        ),
        arity=2,
        cost=ONE_INSTRUCTION,
    ),
    "min": ScalarFunction(
        np.minimum,
        (
            lambda dy, y, a, b: _winner_cotangent(dy, a, b),
            lambda dy, y, a, b: _winner_cotangent(dy, b, a),
        ),
        arity=2,
        cost=ONE_INSTRUCTION,
    ),
    "abs": ScalarFunction(
        np.abs,
        (lambda dy, y, x: apply("if_positive", x, dy, apply("if_positive", -x, -dy, 0.0)),),
        cost=ONE_INSTRUCTION,
    ),
    # These two choose between their last arguments. `derivatives.pull` differentiates each side.
    "where": ScalarFunction(np.where, arity=3),
    "if_positive": ScalarFunction(
        lambda x, then, otherwise: np.where(x > 0, then, otherwise), arity=3, cost=ONE_INSTRUCTION
    ),
    "eq": ScalarFunction(np.equal, arity=2),
    "ne": ScalarFunction(np.not_equal, arity=2),
    "lt": ScalarFunction(np.less, arity=2),
    "le": ScalarFunction(np.less_equal, arity=2),
    "and": ScalarFunction(np.bitwise_and, arity=2),
    "or": ScalarFunction(np.bitwise_or, arity=2),
    "xor": ScalarFunction(np.bitwise_xor, arity=2),
    # A shift by a count that is negative, or the width or more, leaves only the sign's bits or 0.
    "shift_left": ScalarFunction(np.left_shift, arity=2),
    "shift_right": ScalarFunction(np.right_shift, arity=2),
    "rint": ScalarFunction(np.rint),
    "floor": ScalarFunction(np.floor),
    "ceil": ScalarFunction(np.ceil),
    "trunc": ScalarFunction(np.trunc),
    # `lrint` gives the nearest int32, of a float that has one.
    "lrint": ScalarFunction(lambda x: np.rint(x).astype("int32")),
    # These give the bits of a float32 and of a float64, as a signed integer.
    "bits32": ScalarFunction(lambda x: np.asarray(x, "float32").view("int32")),
    "bits64": ScalarFunction(lambda x: np.asarray(x, "float64").view("int64")),
    # These round a float32 to a narrow format's digits. The gradient passes straight through.
    **{
        name: ScalarFunction(partial(rounded, narrow=narrow), (_unchanged,))
        for narrow, name in ROUNDING.items()
    },
}

SCALAR_FUNCTIONS = BASIC_FUNCTIONS | MATH_FUNCTIONS
