"""Converters for ONNX's elementwise ops, reductions and norms."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np
import onnx

from tinyconv.errors import UnsupportedError
from tinyconv.frontends import arguments
from tinyconv.frontends.builder import functions, layers, logic, reductions, shapes
from tinyconv.frontends.builder.graph import Value
from tinyconv.frontends.builder.operands import arithmetic, as_value
from tinyconv.frontends.onnx import integers
from tinyconv.frontends.onnx.call import OnnxCall, TrainingError, converts
from tinyconv.frontends.onnx.windows import per_channel
from tinyconv.ir.dtypes import FLOATS, real
from tinyconv.ir.scalar_functions import MATH_FUNCTIONS

MOST_EXACT = 2**24  # of the integers, in float32


def _plain(function: Callable[..., Any], call: OnnxCall) -> Any:
    return function(*call.inputs)


def _math_function(name: str, call: OnnxCall) -> Value:
    """Keeps the dtype of the first input, as ONNX does even for Erf of integers."""
    return functions.like(functions.math_function(name, call.x, *call.inputs[1:]), call.x.dtype)


for _name, _function in MATH_FUNCTIONS.items():
    if _function.onnx:
        converts(_function.onnx)(partial(_math_function, _name))

UNARY = "Relu Sigmoid Abs Neg Reciprocal Softplus HardSwish Mish"
for _name in UNARY.split():
    converts(_name)(partial(_plain, getattr(functions, _name.lower())))
converts("MatMul")(partial(_plain, reductions.matmul))
converts("Where")(lambda call: functions.where(call[0], call.value(1), call.value(2)))
converts("GlobalAveragePool")(partial(_plain, layers.global_avg_pool))
converts("GlobalMaxPool")(partial(_plain, layers.global_max_pool))
converts("Identity")(lambda call: call.x)
converts("LeakyRelu")(lambda call: functions.leaky_relu(call.x, call.get("alpha", 0.01)))
converts("Elu")(lambda call: functions.elu(call.x, call.get("alpha", 1.0)))
converts("Celu")(
    lambda call: functions.scaled_elu(call.x, call.get("alpha", 1.0), 1 / call.get("alpha", 1.0))
)
converts("Selu")(
    lambda call: (
        functions.elu(call.x, call.get("alpha", 1.6732632423543772))
        * call.get("gamma", 1.0507009873554805)
    )
)
converts("Gelu")(lambda call: functions.gelu(call.x, call.get("approximate", "none")))
converts("Swish")(lambda call: call.x * functions.sigmoid(call.x * call.get("alpha", 1.0)))
converts("HardSigmoid")(
    lambda call: functions.clip(call.x * call.get("alpha", 0.2) + call.get("beta", 0.5), 0, 1)
)


def _combine(function: Callable[[Any, Any], Value], call: OnnxCall) -> Any:
    return reduce(function, call.inputs[1:], call.x)


converts("Sum")(partial(_combine, functions.add))
converts("Min")(partial(_combine, functions.minimum))
converts("Max")(partial(_combine, functions.maximum))
converts("Mean")(lambda call: _combine(functions.add, call) / len(call.inputs))


def _reshaped(operand: Any, shape: Any) -> Any:
    return shapes.reshape(operand, shape) if isinstance(operand, Value) else operand.reshape(shape)


BINARY = {
    **{name: name.lower() for name in ("Add", "Sub", "Mul", "Div", "Pow")},
    **{"Equal": "eq", "Less": "lt", "LessOrEqual": "le", "Greater": "gt", "GreaterOrEqual": "ge"},
    **{
        f"{p}{name}": f"bitwise_{name.lower()}"
        for p in ("", "Bitwise")
        for name in ("And", "Or", "Xor")
    },
    "Mod": "remainder",
}


def _power(x: Value, exponent: Any) -> Value:
    """Raises floats to a power. The exponent has a dtype of its own, which is not narrowed."""
    is_number = isinstance(exponent, int | float)
    if is_number and (isinstance(exponent, float) or abs(exponent) <= MOST_EXACT):
        return functions.pow(x, exponent)
    exponent = as_value(x.graph, np.array(exponent) if is_number else exponent)
    if exponent.dtype not in FLOATS:  # In float32, a large odd one would become even.
        exponent = functions.cast(exponent, "float64")
    return functions.like(functions.pow(x, exponent), x.dtype)


@converts(*BINARY)
def _binary(call: OnnxCall) -> Any:
    x, other = call.inputs
    if call.get("broadcast") and call.get("axis") is not None:  # before opset 7
        trailing = x.ndim - arguments.axis(call.get("axis"), x.ndim) - other.ndim
        other = _reshaped(other, (*other.shape, *[1] * trailing))
    function, is_whole = BINARY[call.node.op_type], str(x.dtype) not in FLOATS
    if function == "pow" and is_whole:
        return integers.power(call.x, as_value(call.graph, other))
    if not isinstance(other, Value) and other.size == 1 and other.ndim <= x.ndim:
        other = other.item()
    if function == "pow":
        return _power(call.x, other)
    if function == "div" and is_whole:
        function = "trunc_divide"
    return arithmetic("fmod" if call.get("fmod") else function, x, other)


for _name in ("Round", "Floor", "Ceil"):
    converts(_name)(partial(_plain, getattr(logic, _name.lower())))
converts("Not", "BitwiseNot")(partial(_plain, logic.bitwise_not))
converts("IsNaN")(lambda call: logic.ne(call.x, call.x))


@converts("Sign")
def _sign(call: OnnxCall) -> Any:
    """Unlike torch's, it keeps a NaN."""
    return functions.where(logic.ne(call.x, call.x), call.x, logic.sign(call.x))


@converts("ArgMax", "ArgMin")
def _position(call: OnnxCall) -> Any:
    function, x, dim = getattr(reductions, call.node.op_type.lower()), call.x, call.get("axis", 0)
    if call.get("select_last_index"):
        return x.shape[dim] - 1 - function(shapes.flip(x, dim), dim, call.get("keepdims", 1))
    return function(x, dim, call.get("keepdims", 1))


@converts("PRelu")
def _prelu(call: OnnxCall) -> Value:
    x, slope = call.x, call[1]
    if call.opset < 7 and slope.ndim == 1:
        slope = per_channel(slope, x)
    aligned = (1,) * (x.ndim - slope.ndim) + tuple(slope.shape)
    if x.dtype in FLOATS and math.prod(aligned) == math.prod(aligned[1:2]):
        return functions.prelu(x, _reshaped(slope, -1))
    return functions.add(functions.relu(x), functions.clip(x, max=0) * slope)


@converts("Clip")
def _clip(call: OnnxCall) -> Value:
    if not any(isinstance(bound, Value) for bound in call.inputs[1:]):
        low, high = (call.get(name, None, at) for name, at in (("min", 1), ("max", 2)))
        return functions.clip(call.x, *(b[0] if isinstance(b, list) else b for b in (low, high)))
    x = call.x if call[1] is None else functions.maximum(call.x, call[1])
    return x if call[2] is None else functions.minimum(x, call[2])


@converts("Cast", "CastLike")
def _cast(call: OnnxCall) -> Value:
    to = call.get("to")
    dtype = arguments.dtype(
        call[1].dtype if to is None else onnx.helper.tensor_dtype_to_np_dtype(to)
    )
    return call.x if dtype == call.x.dtype else functions.cast(call.x, dtype)


@converts("Dropout")
def _dropout(call: OnnxCall) -> Value:
    trains = call.get("training_mode", False, 2) or call.get("is_test") == 0
    if trains and call.get("ratio", 0.5, 1):
        raise TrainingError("it is in training mode; export the model in eval mode")
    return call.x


@converts("Gemm")
def _gemm(call: OnnxCall) -> Value:
    x, alpha, beta = call.x, call.get("alpha", 1.0), call.get("beta", 1.0)
    x = shapes.transpose(x, -2, -1) if call.get("transA") and x.ndim > 1 else x
    has_bias = call[2] is not None and beta != 0
    if x.dtype not in FLOATS:
        other = shapes.transpose(call.value(1), -2, -1) if call.get("transB") else call.value(1)
        bias = [(call.value(2), beta)] if has_bias else []
        return integers.weighted_sum([(x @ other, alpha), *bias])
    y = (layers.linear if call.get("transB") else reductions.matmul)(x, call[1])
    y = y if alpha == 1 else y * alpha
    return y + (call[2] if beta == 1 else call.value(2) * beta) if has_bias else y


REDUCTIONS: dict[str, Callable[..., Value]] = {
    "ReduceSum": reductions.sum,
    "ReduceMean": reductions.mean,
    "ReduceMax": reductions.amax,
    "ReduceMin": reductions.amin,
    "ReduceL1": lambda x, *where: reductions.vector_norm(x, 1, *where),
    "ReduceL2": lambda x, *where: reductions.vector_norm(x, 2, *where),
    "ReduceSumSquare": lambda x, *where: reductions.sum(x * x, *where),
}


@converts(*REDUCTIONS)
def _reduce(call: OnnxCall) -> Value:
    return functions.like(_reduced(call), call.x.dtype)


def _reduced(call: OnnxCall) -> Value:
    function, axes = REDUCTIONS[call.node.op_type], call.get("axes", [], 1)
    if call.x.dtype not in FLOATS:
        function = integers.REDUCTIONS.get(call.node.op_type, function)
    if axes == [] and call.get("noop_with_empty_axes"):
        return function(shapes.unsqueeze(call.x, 0), 0, False)
    if 0 in (call.x.shape[dim] for dim in arguments.axes(axes, call.x.ndim) or range(call.x.ndim)):
        raise UnsupportedError(f"x has shape {call.x.shape}; a reduction needs an element")
    return function(call.x, axes, call.get("keepdims", 1))


@converts("Softmax", "LogSoftmax")
def _softmax(call: OnnxCall) -> Value:
    function = reductions.softmax if call.node.op_type == "Softmax" else reductions.log_softmax
    x, dim = call.x, arguments.axis(call.get("axis", -1 if call.opset >= 13 else 1), call.x.ndim)
    if call.opset >= 13 or dim == x.ndim - 1:
        return function(x, dim)
    return shapes.reshape(function(shapes.flatten(x, dim), -1), x.shape)


def _epsilon(call: OnnxCall) -> Any:
    return call.get("epsilon", 1e-5)


@converts("BatchNormalization")
def _batch_norm(call: OnnxCall) -> Value:
    # Before opset 14, only its further outputs tell that it trains.
    if call.get("training_mode") or any(call.node.output[1:]):
        raise TrainingError("it is in training mode; export the model in eval mode")
    # From opset 15, the parameters may be wider than x.
    is_mixed = len({str(operand.dtype) for operand in call.inputs}) > 1
    x, *parameters = call.promoted_values() if is_mixed else call.inputs
    weight, bias, mean, variance = parameters
    if weight.ndim > 1:  # before opset 9, statistics could be kept for each cell
        x = shapes.flatten(as_value(call.graph, x), 1)
        weight, bias, mean, variance = (_reshaped(operand, -1) for operand in parameters)
    y = layers.batch_norm(x, mean, variance, weight, bias, eps=_epsilon(call))
    y = functions.like(y, arguments.dtype(call[0].dtype))
    return y if y.shape == call[0].shape else shapes.reshape(y, call[0].shape)


converts("InstanceNormalization")(
    lambda call: reductions.instance_norm(call.x, weight=call[1], bias=call[2], eps=_epsilon(call))
)


@converts("GroupNormalization")
def _group_norm(call: OnnxCall) -> Value:
    x, groups = call.x, call.need("num_groups")

    def each_channel(operand: Any) -> Any:
        """Before opset 21 there is one entry for each group."""
        entries = np.arange(x.shape[1]) * operand.shape[0] // x.shape[1]
        return operand[entries]

    return reductions.group_norm(
        x, groups, each_channel(call[1]), each_channel(call[2]), _epsilon(call)
    )


@converts("LayerNormalization")
def _layer_norm(call: OnnxCall) -> tuple[Value, ...]:
    x = call.x
    dims = tuple(range(arguments.axis(call.get("axis", -1), x.ndim), x.ndim))
    centered, variance = reductions.moments(x, dims)
    scale = functions.rsqrt(variance + _epsilon(call))
    statistics = [reductions.mean(x, dims, True), scale] if len(call.node.output) > 1 else []
    stashed = onnx.helper.tensor_dtype_to_np_dtype(call.get("stash_type", onnx.TensorProto.FLOAT))
    statistics = [functions.like(value, arguments.dtype(stashed)) for value in statistics]
    y = centered * scale * call[1]
    return y if call[2] is None else y + call[2], *statistics


@converts("LpNormalization")
def _normalize(call: OnnxCall) -> Value:
    norm = reductions.vector_norm(call.x, call.get("p", 2), call.get("axis", -1), True)
    return call.x / functions.clip(norm, float(np.finfo(real(norm.dtype)).smallest_subnormal))


@converts("LRN")
def _lrn(call: OnnxCall) -> Value:
    size, constants = (
        call.need("size"),
        (call.get("alpha", 1e-4), call.get("beta", 0.75), call.get("bias", 1.0)),
    )
    return reductions.divide_by_neighbours(call.x, (size - 1) // 2, size // 2, *constants)


@converts("Attention")
def _attention(call: OnnxCall) -> Value:
    query, key, value, mask = call.x, call[1], call[2], call[3]
    known = {
        "is_causal",
        "scale",
        "q_num_heads",
        "kv_num_heads",
        "qk_matmul_output_mode",
        "softmax_precision",
    }
    others = [
        a.name for a in call.node.attribute if a.name not in known and (a.i or a.f) not in (0, -1)
    ]
    short_mask = mask is not None and mask.shape[-1] != key.shape[-2]
    if (
        others
        or short_mask
        or query.ndim != 4
        or query.shape[1] != key.shape[1]
        or any(call.node.input[4:])
    ):
        raise UnsupportedError("only plain attention on (batch, heads, length, size) is supported")
    options = {"is_causal": bool(call.get("is_causal")), "scale": call.get("scale")}
    return reductions.scaled_dot_product_attention(query, key, value, mask, **options)
