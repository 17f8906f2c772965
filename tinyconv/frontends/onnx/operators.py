"""Converts ONNX's elementwise ops: activations, arithmetic, comparisons and casts.

call.py says what a converter is. Other families of ops have modules beside this one.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np

from tinyconv.frontends import arguments
from tinyconv.frontends.builder import functions, logic, shapes
from tinyconv.frontends.builder.graph import Value
from tinyconv.frontends.builder.operands import arithmetic, as_value
from tinyconv.frontends.onnx import integers
from tinyconv.frontends.onnx.call import OnnxCall, converts
from tinyconv.frontends.onnx.protos import dtype_of
from tinyconv.frontends.onnx.windows import per_channel, reshaped
from tinyconv.ir.dtypes import FLOATS
from tinyconv.ir.scalar_functions import MATH_FUNCTIONS

LARGEST_EXACT_INTEGER = 2**24  # float32 holds every integer up to this one.

# These builder functions take the op's inputs as they are. The ops have no attributes.
DIRECT: dict[str, Callable[..., Value]] = {
    "Relu": functions.relu,
    "Sigmoid": functions.sigmoid,
    "Abs": functions.abs,
    "Neg": functions.neg,
    "Reciprocal": functions.reciprocal,
    "Softplus": functions.softplus,
    "HardSwish": functions.hardswish,
    "Mish": functions.mish,
    "Round": logic.round,
    "Floor": logic.floor,
    "Ceil": logic.ceil,
    "Not": logic.bitwise_not,
    "BitwiseNot": logic.bitwise_not,
}


def _direct(function: Callable[..., Value], call: OnnxCall) -> Value:
    return function(*call.inputs)


for _op_type, _builder_function in DIRECT.items():
    converts(_op_type)(partial(_direct, _builder_function))


def _math_function(name: str, call: OnnxCall) -> Value:
    """Converts an op of `MATH_FUNCTIONS`. ONNX keeps the dtype, even for Erf of integers."""
    return functions.soft_cast(
        functions.math_function(name, call.x, *call.inputs[1:]), call.x.dtype
    )


for _name, _function in MATH_FUNCTIONS.items():
    if _function.onnx:
        converts(_function.onnx)(partial(_math_function, _name))

converts("Identity")(lambda call: call.x)
converts("Where")(lambda call: functions.where(call[0], call.value(1), call.value(2)))
converts("IsNaN")(lambda call: logic.ne(call.x, call.x))
converts("LeakyRelu")(lambda call: functions.leaky_relu(call.x, call.get("alpha", 0.01)))
converts("Elu")(lambda call: functions.elu(call.x, call.get("alpha", 1.0)))
converts("Gelu")(lambda call: functions.gelu(call.x, call.get("approximate", "none")))
converts("Swish")(lambda call: call.x * functions.sigmoid(call.x * call.get("alpha", 1.0)))


@converts("IsInf")
def _is_infinite(call: OnnxCall) -> Value:
    is_positive = logic.eq(call.x, math.inf) & bool(call.get("detect_positive", 1))
    return is_positive | (logic.eq(call.x, -math.inf) & bool(call.get("detect_negative", 1)))


@converts("Celu")
def _celu(call: OnnxCall) -> Value:
    alpha = call.get("alpha", 1.0)
    return functions.scaled_elu(call.x, alpha, 1 / alpha)


@converts("Selu")
def _selu(call: OnnxCall) -> Any:
    alpha = call.get("alpha", 1.6732632423543772)
    gamma = call.get("gamma", 1.0507009873554805)
    return functions.elu(call.x, alpha) * gamma


@converts("HardSigmoid")
def _hard_sigmoid(call: OnnxCall) -> Value:
    return functions.clip(call.x * call.get("alpha", 0.2) + call.get("beta", 0.5), 0, 1)


def _variadic(function: Callable[[Any, Any], Value], call: OnnxCall) -> Any:
    """Combines any number of inputs with a binary function, from the left."""
    return reduce(function, call.inputs[1:], call.x)


converts("Sum")(partial(_variadic, functions.add))
converts("Min")(partial(_variadic, functions.minimum))
converts("Max")(partial(_variadic, functions.maximum))
converts("Mean")(lambda call: _variadic(functions.add, call) / len(call.inputs))

# Maps each binary op to the name of the builder's elementwise op.
BINARY = {
    "Add": "add",
    "Sub": "sub",
    "Mul": "mul",
    "Div": "div",
    "Pow": "pow",
    "Mod": "remainder",
    "Equal": "eq",
    "Less": "lt",
    "LessOrEqual": "le",
    "Greater": "gt",
    "GreaterOrEqual": "ge",
    "And": "bitwise_and",
    "Or": "bitwise_or",
    "Xor": "bitwise_xor",
    "BitwiseAnd": "bitwise_and",
    "BitwiseOr": "bitwise_or",
    "BitwiseXor": "bitwise_xor",
}


def _power(x: Value, exponent: Any) -> Value:
    """Raises floats to a power. The exponent has a dtype of its own, which is not narrowed."""
    if isinstance(exponent, float):
        return functions.pow(x, exponent)
    if isinstance(exponent, int):
        if abs(exponent) <= LARGEST_EXACT_INTEGER:
            return functions.pow(x, exponent)
        exponent = np.array(exponent)
    exponent = as_value(x.graph, exponent)
    if exponent.dtype not in FLOATS:  # In float32, a large odd one would become even.
        exponent = functions.cast(exponent, "float64")
    return functions.soft_cast(functions.pow(x, exponent), x.dtype)


@converts(*BINARY)
def _binary(call: OnnxCall) -> Any:
    x, other = call.inputs
    if call.get("broadcast") and call.get("axis") is not None:
        # Before opset 7, `axis` says where the second operand's axes start among the first's.
        trailing = x.ndim - arguments.axis(call.get("axis"), x.ndim) - other.ndim
        other = reshaped(other, (*other.shape, *[1] * trailing))
    function = BINARY[call.node.op_type]
    is_integer = str(x.dtype) not in FLOATS
    if function == "pow" and is_integer:
        return integers.power(call.x, as_value(call.graph, other))
    if not isinstance(other, Value) and other.size == 1 and other.ndim <= x.ndim:
        other = other.item()  # A scalar is written into the op, and needs no tensor.
    if function == "pow":
        return _power(call.x, other)
    if function == "div" and is_integer:
        function = "trunc_divide"
    return arithmetic("fmod" if call.get("fmod") else function, x, other)


@converts("BitShift")
def _shift(call: OnnxCall) -> Value:
    direction = arguments.choice("direction", call.need("direction"), ("LEFT", "RIGHT"))
    return arithmetic(f"bitwise_{direction.lower()}_shift", call.x, call.value(1))


@converts("Sign")
def _sign(call: OnnxCall) -> Any:
    """Converts Sign, which keeps a NaN where torch's gives 0."""
    return functions.where(logic.ne(call.x, call.x), call.x, logic.sign(call.x))


@converts("PRelu")
def _prelu(call: OnnxCall) -> Value:
    x, slope = call.x, call[1]
    if call.opset < 7 and slope.ndim == 1:
        slope = per_channel(slope, x)
    slope_shape = (1,) * (x.ndim - slope.ndim) + tuple(slope.shape)
    varies_only_by_channel = math.prod(slope_shape) == math.prod(slope_shape[1:2])
    if x.dtype in FLOATS and varies_only_by_channel:
        return functions.prelu(x, reshaped(slope, -1))
    return functions.add(functions.relu(x), functions.clip(x, max=0) * slope)


@converts("Clip")
def _clip(call: OnnxCall) -> Value:
    if not any(isinstance(bound, Value) for bound in call.inputs[1:]):
        bounds = call.get("min", position=1), call.get("max", position=2)
        low, high = (bound[0] if isinstance(bound, list) else bound for bound in bounds)
        return functions.clip(call.x, low, high)
    x = call.x if call[1] is None else functions.maximum(call.x, call[1])
    return x if call[2] is None else functions.minimum(x, call[2])


@converts("Cast", "CastLike")
def _cast(call: OnnxCall) -> Value:
    to = call.get("to")
    dtype = arguments.dtype(call[1].dtype if to is None else dtype_of(to))
    return call.x if dtype == call.x.dtype else functions.cast(call.x, dtype)
    kept = call.graph.constant(1, "bool" if call.opset >= 10 else call.x.dtype)
    return call.x, shapes.expand(kept, call.x.shape)
