"""Converters for ONNX's elementwise ops, reductions, norms and changes of shape."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial, reduce
from itertools import pairwise
from typing import Any, cast

import numpy as np
import onnx

from tinyconv.errors import UnsupportedError
from tinyconv.frontends import arguments
from tinyconv.frontends.builder import functions, indexing, layers, logic, reductions, shapes
from tinyconv.frontends.builder.graph import Value, arithmetic
from tinyconv.frontends.onnx.call import Call, TrainingError, converts
from tinyconv.frontends.onnx.windows import pad_pairs, per_channel
from tinyconv.ir.dtypes import FLOATS, real
from tinyconv.ir.index import ceil_div
from tinyconv.ir.ops.base import equal
from tinyconv.ir.ops.elementwise import broadcast_shape
from tinyconv.ir.sizes import is_open, larger, smaller, surely


def _plain(function: Callable[..., Any], call: Call) -> Any:
    return function(*call.inputs)


UNARY = "Relu Sigmoid Tanh Exp Log Erf Sqrt Sin Cos Abs Neg Reciprocal Softplus HardSwish Mish"
for _name in UNARY.split():
    converts(_name)(partial(_plain, getattr(functions, _name.lower())))
converts("MatMul")(partial(_plain, reductions.matmul))
converts("Where")(partial(_plain, functions.where))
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


def _combine(function: Callable[[Any, Any], Value], call: Call) -> Any:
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


@converts(*BINARY)
def _binary(call: Call) -> Any:
    x, other = call.inputs
    if call.get("broadcast") and call.get("axis") is not None:  # before opset 7
        trailing = x.ndim - arguments.axis(call.get("axis"), x.ndim) - other.ndim
        other = _reshaped(other, (*other.shape, *[1] * trailing))
    if not isinstance(other, Value) and other.size == 1 and other.ndim <= x.ndim:
        other = other.item()
    function, is_whole = BINARY[call.node.op_type], str(x.dtype) not in FLOATS
    if function == "pow":
        return functions.like(functions.pow(x, other), arguments.dtype(x.dtype))
    if function == "div" and is_whole:
        function = "trunc_divide"
    return arithmetic("fmod" if call.get("fmod") else function, x, other)


for _name in ("Round", "Floor", "Ceil"):
    converts(_name)(partial(_plain, getattr(logic, _name.lower())))
converts("Not", "BitwiseNot")(partial(_plain, logic.bitwise_not))
converts("IsNaN")(lambda call: logic.ne(call.x, call.x))


@converts("Sign")
def _sign(call: Call) -> Any:
    """Unlike torch's, it keeps a NaN."""
    return functions.where(logic.ne(call.x, call.x), call.x, logic.sign(call.x))


@converts("ArgMax", "ArgMin")
def _position(call: Call) -> Any:
    function, x, dim = getattr(reductions, call.node.op_type.lower()), call.x, call.get("axis", 0)
    if call.get("select_last_index"):
        return x.shape[dim] - 1 - function(shapes.flip(x, dim), dim, call.get("keepdims", 1))
    return function(x, dim, call.get("keepdims", 1))


@converts("PRelu")
def _prelu(call: Call) -> Value:
    x, slope = call.x, call[1]
    if call.opset < 7 and slope.ndim == 1:
        slope = per_channel(slope, x)
    aligned = (1,) * (x.ndim - slope.ndim) + tuple(slope.shape)
    if math.prod(aligned) == math.prod(aligned[1:2]):
        return functions.prelu(x, _reshaped(slope, -1))
    return functions.add(functions.relu(x), functions.clip(x, max=0) * slope)


@converts("Clip")
def _clip(call: Call) -> Value:
    if not any(isinstance(bound, Value) for bound in call.inputs[1:]):
        low, high = (call.get(name, None, at) for name, at in (("min", 1), ("max", 2)))
        return functions.clip(call.x, *(b[0] if isinstance(b, list) else b for b in (low, high)))
    x = call.x if call[1] is None else functions.maximum(call.x, call[1])
    return x if call[2] is None else functions.minimum(x, call[2])


@converts("Cast", "CastLike")
def _cast(call: Call) -> Value:
    to = call.get("to")
    dtype = arguments.dtype(
        call[1].dtype if to is None else onnx.helper.tensor_dtype_to_np_dtype(to)
    )
    return call.x if dtype == call.x.dtype else functions.cast(call.x, dtype)


@converts("Dropout")
def _dropout(call: Call) -> Value:
    if call.get("training_mode", False, 2) and call.get("ratio", 0.5, 1):
        raise TrainingError("it is in training mode; export the model in eval mode")
    return call.x


@converts("Gemm")
def _gemm(call: Call) -> Value:
    x = shapes.transpose(call.x, -2, -1) if call.get("transA") and call.x.ndim > 1 else call.x
    y = (layers.linear if call.get("transB") else reductions.matmul)(x, call[1])
    alpha, beta = call.get("alpha", 1.0), call.get("beta", 1.0)
    y = y if alpha == 1 else y * alpha
    return y if call[2] is None or not beta else y + (call[2] if beta == 1 else call[2] * beta)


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
def _reduce(call: Call) -> Value:
    return functions.like(_reduced(call), call.x.dtype)


def _reduced(call: Call) -> Value:
    function, axes = REDUCTIONS[call.node.op_type], call.get("axes", [], 1)
    if axes == [] and call.get("noop_with_empty_axes"):
        return function(shapes.unsqueeze(call.x, 0), 0, False)
    if 0 in (call.x.shape[dim] for dim in arguments.axes(axes, call.x.ndim) or range(call.x.ndim)):
        raise UnsupportedError(f"x has shape {call.x.shape}; a reduction needs an element")
    return function(call.x, axes, call.get("keepdims", 1))


@converts("Softmax", "LogSoftmax")
def _softmax(call: Call) -> Value:
    function = reductions.softmax if call.node.op_type == "Softmax" else reductions.log_softmax
    x, dim = call.x, arguments.axis(call.get("axis", -1 if call.opset >= 13 else 1), call.x.ndim)
    if call.opset >= 13 or dim == x.ndim - 1:
        return function(x, dim)
    return shapes.reshape(function(shapes.flatten(x, dim), -1), x.shape)


def _epsilon(call: Call) -> Any:
    return call.get("epsilon", 1e-5)


@converts("BatchNormalization")
def _batch_norm(call: Call) -> Value:
    # Before opset 14, only its further outputs tell that it trains.
    if call.get("training_mode") or any(call.node.output[1:]):
        raise TrainingError("it is in training mode; export the model in eval mode")
    x, weight, bias, mean, variance = call.inputs
    if weight.ndim > 1:  # before opset 9, statistics could be kept for each cell
        x = shapes.flatten(x, 1)
        weight, bias, mean, variance = (_reshaped(operand, -1) for operand in call.inputs[1:])
    y = layers.batch_norm(x, mean, variance, weight, bias, eps=_epsilon(call))
    return y if y.shape == call[0].shape else shapes.reshape(y, call[0].shape)


converts("InstanceNormalization")(
    lambda call: reductions.instance_norm(call.x, weight=call[1], bias=call[2], eps=_epsilon(call))
)


@converts("GroupNormalization")
def _group_norm(call: Call) -> Value:
    x, groups = call.x, call.need("num_groups")

    def each_channel(operand: Any) -> Any:
        """Before opset 21 there is one entry for each group."""
        entries = np.arange(x.shape[1]) * operand.shape[0] // x.shape[1]
        return operand[entries]

    return reductions.group_norm(
        x, groups, each_channel(call[1]), each_channel(call[2]), _epsilon(call)
    )


@converts("LayerNormalization")
def _layer_norm(call: Call) -> tuple[Value, ...]:
    x = call.x
    dims = tuple(range(arguments.axis(call.get("axis", -1), x.ndim), x.ndim))
    centered, variance = reductions.moments(x, dims)
    scale = functions.rsqrt(variance + _epsilon(call))
    statistics = [reductions.mean(x, dims, True), scale] if len(call.node.output) > 1 else []
    y = centered * scale * call[1]
    return y if call[2] is None else y + call[2], *statistics


@converts("LpNormalization")
def _normalize(call: Call) -> Value:
    norm = reductions.vector_norm(call.x, call.get("p", 2), call.get("axis", -1), True)
    return call.x / functions.clip(norm, float(np.finfo(real(norm.dtype)).smallest_subnormal))


@converts("LRN")
def _lrn(call: Call) -> Value:
    size, constants = (
        call.need("size"),
        (call.get("alpha", 1e-4), call.get("beta", 0.75), call.get("bias", 1.0)),
    )
    return reductions.divide_by_neighbours(call.x, (size - 1) // 2, size // 2, *constants)


@converts("Attention")
def _attention(call: Call) -> Value:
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


@converts("Reshape")
def _reshape(call: Call) -> Value:
    sizes = enumerate(call.need("shape", 1))
    return shapes.reshape(
        call.x, [n if n or call.get("allowzero") else call.x.shape[i] for i, n in sizes]
    )


@converts("Flatten")
def _flatten(call: Call) -> Value:
    shape, dim = call.x.shape, call.get("axis", 1)
    return shapes.reshape(call.x, (math.prod(shape[:dim]), math.prod(shape[dim:])))


@converts("Unsqueeze")
def _unsqueeze(call: Call) -> Value:
    new = arguments.integers("axes", call.need("axes", 1))
    return reduce(shapes.unsqueeze, arguments.axes(new, call.x.ndim + len(new)), call.x)


@converts("Squeeze")
def _squeeze(call: Call) -> Value:
    x, dims = call.x, call.get("axes", None, 1)
    if dims is None or not is_open(*x.shape):
        return shapes.squeeze(x, dims)
    dims = arguments.axes(dims, x.ndim)
    for dim in dims:
        x.graph.require(equal(x.shape[dim], 1), f"axis {dim} is squeezed, so it must be 1 long")
    return shapes.reshape(x, [size for dim, size in enumerate(x.shape) if dim not in dims])


converts("Transpose")(
    lambda call: shapes.permute(call.x, call.get("perm") or range(call.x.ndim)[::-1])
)
converts("Concat")(lambda call: shapes.concat(call.inputs, call.need("axis")))
converts("Expand")(
    lambda call: shapes.expand(call.x, broadcast_shape(call.x.shape, tuple(call.need("shape", 1))))
)
converts("Gather")(
    lambda call: indexing.index_select(
        call.x,
        call.get("axis", 0),
        call[1] if isinstance(call[1], Value) or call[1].ndim else call[1].item(),
    )
)
converts("GatherElements")(lambda call: indexing.gather(call.x, call.get("axis", 0), call[1]))
converts("Tile")(lambda call: shapes.repeat(call.x, call.need("repeats", 1)))


def _coordinates(call: Call) -> tuple[Any, ...]:
    if call.get("batch_dims") or call.get("reduction", "none") != "none":
        raise UnsupportedError("batch_dims and reduction are not supported")
    return tuple(call[1][..., number] for number in range(call[1].shape[-1]))


converts("GatherND")(lambda call: indexing.index(call.x, _coordinates(call)))
converts("ScatterND")(lambda call: indexing.assign(call.x, _coordinates(call), call[2]))


@converts("ScatterElements")
def _scatter_elements(call: Call) -> Value:
    if call.get("reduction", "none") != "none":
        raise UnsupportedError("a reduction is not supported")
    return indexing.assign(
        call.x, indexing.along_axis(call[1], call.get("axis", 0), call.x), call[2]
    )


@converts("Slice")
def _slice(call: Call) -> Value:
    starts, ends = call.need("starts", 1), call.need("ends", 2)
    dims, steps = call.get("axes", range(len(starts)), 3), call.get("steps", [1] * len(starts), 4)
    key = [slice(None)] * call.x.ndim
    for dim, start, end, step in zip(dims, starts, ends, steps, strict=True):
        key[dim] = slice(start if step > 0 else larger(start, -call.x.shape[dim]), end, step)
    return indexing.index(call.x, tuple(key))


@converts("Split")
def _split(call: Call) -> tuple[Value, ...]:
    dim, count = call.get("axis", 0), len(call.node.output)
    size = call.x.shape[dim]
    ends = [smaller(part * ceil_div(size, count), size) for part in range(count + 1)]
    even = [end - start for start, end in pairwise(ends)]
    return shapes.split(call.x, call.get("split", even, 1), dim)


@converts("Pad")
def _pad(call: Call) -> Value:
    x, amounts = call.x, call.need("pads", 1)
    pairs = [(0, 0)] * x.ndim
    for number, dim in enumerate(dims := call.get("axes", range(x.ndim), 3)):
        pairs[dim] = amounts[number], amounts[number + len(dims)]
    mode = arguments.choice(
        "mode", call.get("mode", "constant"), ("constant", "reflect", "edge", "wrap")
    )
    crops = [(smaller(before, 0), smaller(after, 0)) for before, after in pairs]
    added = [(larger(before, 0), larger(after, 0)) for before, after in pairs]
    if mode == "constant":
        value = np.ravel(call.get("value", 0, 2) or 0)[0]
        if any(surely(size + a + b < 0) for size, (a, b) in zip(x.shape, crops, strict=True)):
            # One end's crop reaches into the other's padding, which torch refuses.
            x, pairs = shapes.pad(x, pad_pairs(added), value=value), crops
        return shapes.pad(x, pad_pairs(pairs), value=value)
    # Unlike torch, ONNX crops first, and goes round as often as it takes.
    x, pairs = shapes.pad(x, pad_pairs(crops)), added
    if all(
        is_open(*pair, size) or max(pair) < size for pair, size in zip(pairs, x.shape, strict=True)
    ):
        return shapes.pad(
            x, pad_pairs(pairs), {"edge": "replicate", "wrap": "circular"}.get(mode, mode)
        )
    for dim, pair in enumerate(pairs):
        if any(pair):
            indexing.check_table(x.shape[dim] + sum(pair))
            cells = np.pad(np.arange(x.shape[dim]), pair, cast(Any, mode))
            x = indexing.index_select(x, dim, cells)
    return x


@converts("DepthToSpace")
def _depth_to_space(call: Call) -> Value:
    (n, c, h, w), r = call.x.shape, call.need("blocksize")
    if call.get("mode", "DCR") == "CRD":
        return shapes.pixel_shuffle(call.x, r)
    moved = shapes.permute(shapes.reshape(call.x, (n, r, r, c // r**2, h, w)), (0, 3, 4, 1, 5, 2))
    return shapes.reshape(moved, (n, c // r**2, h * r, w * r))


@converts("SpaceToDepth")
def _space_to_depth(call: Call) -> Value:
    (n, c, h, w), r = call.x.shape, call.need("blocksize")
    if call.get("mode", "DCR") == "CRD":
        return shapes.pixel_unshuffle(call.x, r)
    moved = shapes.permute(shapes.reshape(call.x, (n, c, h // r, r, w // r, r)), (0, 3, 5, 1, 2, 4))
    return shapes.reshape(moved, (n, c * r**2, h // r, w // r))
