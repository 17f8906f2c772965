"""Converts the ONNX ops that sum or compare along axes: products, reductions and norms."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from tinyconv.frontends import arguments
from tinyconv.frontends.builder import (
    contracting,
    functions,
    layers,
    matrices,
    normalization,
    reducing,
    shapes,
)
from tinyconv.frontends.builder.graph import Value
from tinyconv.frontends.builder.operands import as_value
from tinyconv.frontends.onnx import integers
from tinyconv.frontends.onnx.call import OnnxCall, TrainingError, converts
from tinyconv.frontends.onnx.protos import TensorProto, dtype_of
from tinyconv.frontends.onnx.windows import reshaped
from tinyconv.ir.dtypes import FLOATS, real

converts("MatMul")(lambda call: matrices.matmul(*call.inputs))
converts("Einsum")(lambda call: contracting.einsum(call.need("equation"), *call.promoted_values()))


@converts("Gemm")
def _gemm(call: OnnxCall) -> Value:
    """Converts Gemm, which is `alpha * A @ B + beta * C`, where A and B may be transposed."""
    x = call.x
    alpha = call.get("alpha", 1.0)
    beta = call.get("beta", 1.0)
    has_bias = call[2] is not None and beta != 0
    if call.get("transA") and x.ndim > 1:
        x = shapes.transpose(x, -2, -1)
    if x.dtype not in FLOATS:
        other = shapes.transpose(call.value(1), -2, -1) if call.get("transB") else call.value(1)
        bias_terms = [(call.value(2), beta)] if has_bias else []
        return integers.weighted_sum([(x @ other, alpha), *bias_terms])

    y = layers.linear(x, call[1]) if call.get("transB") else matrices.matmul(x, call[1])
    if alpha != 1:
        y = y * alpha
    if has_bias:
        y = y + (call[2] if beta == 1 else call.value(2) * beta)
    return y


@converts("ArgMax", "ArgMin")
def _position_of_extreme(call: OnnxCall) -> Any:
    function = reducing.argmax if call.node.op_type == "ArgMax" else reducing.argmin
    x = call.x
    dim = call.get("axis", 0)
    keepdim = call.get("keepdims", 1)
    if call.get("select_last_index"):
        return x.shape[dim] - 1 - function(shapes.flip(x, dim), dim, keepdim)
    return function(x, dim, keepdim)


# Each of these takes x, the axes, and whether to keep them.
REDUCTIONS: dict[str, Callable[..., Value]] = {
    "ReduceSum": reducing.sum,
    "ReduceMean": reducing.mean,
    "ReduceMax": reducing.amax_or_lowest,
    "ReduceMin": reducing.amin_or_highest,
    "ReduceProd": reducing.prod,
    "ReduceLogSum": lambda x, axes, keepdim: functions.log(reducing.sum(x, axes, keepdim)),
    "ReduceLogSumExp": reducing.logsumexp,
    "ReduceL1": lambda x, axes, keepdim: reducing.vector_norm(x, 1, axes, keepdim),
    "ReduceL2": lambda x, axes, keepdim: reducing.vector_norm(x, 2, axes, keepdim),
    "ReduceSumSquare": lambda x, axes, keepdim: reducing.sum(x * x, axes, keepdim),
}


@converts(*REDUCTIONS)
def _reduce(call: OnnxCall) -> Value:
    """Converts a reduction, whose result keeps its input's dtype. No axes means all of them."""
    x = call.x
    axes = call.get("axes", [], 1)
    function = REDUCTIONS[call.node.op_type]
    if x.dtype not in FLOATS:
        function = integers.REDUCTIONS.get(call.node.op_type, function)
    if axes == [] and call.get("noop_with_empty_axes"):
        # Nothing is summed, but a norm still takes each element's square or magnitude.
        return functions.soft_cast(function(shapes.unsqueeze(x, 0), 0, False), x.dtype)
    return functions.soft_cast(function(x, axes, call.get("keepdims", 1)), x.dtype)


@converts("Softmax", "LogSoftmax")
def _softmax(call: OnnxCall) -> Value:
    """Converts a softmax. Before opset 13, it takes all the axes from `axis` on as one."""
    function = (
        normalization.softmax if call.node.op_type == "Softmax" else normalization.log_softmax
    )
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
    if weight.ndim > 1:  # Before opset 9, statistics could be kept for each element.
        x = shapes.flatten(as_value(call.graph, x), 1)
        weight, bias, mean, variance = (reshaped(operand, -1) for operand in parameters)
    y = layers.batch_norm(x, mean, variance, weight, bias, eps=_epsilon(call))
    y = functions.soft_cast(y, arguments.dtype(call[0].dtype))
    return y if y.shape == call[0].shape else shapes.reshape(y, call[0].shape)


@converts("InstanceNormalization")
def _instance_norm(call: OnnxCall) -> Value:
    return normalization.instance_norm(call.x, weight=call[1], bias=call[2], eps=_epsilon(call))


@converts("GroupNormalization")
def _group_norm(call: OnnxCall) -> Value:
    x, groups = call.x, call.need("num_groups")

    def each_channel(operand: Any) -> Any:
        """Returns an entry for each channel. Before opset 21, the model has one for each group."""
        entries = np.arange(x.shape[1]) * operand.shape[0] // x.shape[1]
        return operand[entries]

    return normalization.group_norm(
        x, groups, each_channel(call[1]), each_channel(call[2]), _epsilon(call)
    )


@converts("LayerNormalization")
def _layer_norm(call: OnnxCall) -> tuple[Value, ...]:
    """Returns the result and, if the node has more outputs, the mean and inverse deviation."""
    x = call.x
    dims = tuple(range(arguments.axis(call.get("axis", -1), x.ndim), x.ndim))
    centered, variance = reducing.moments(x, dims)
    scale = functions.rsqrt(variance + _epsilon(call))
    statistics = [reducing.mean(x, dims, True), scale] if len(call.node.output) > 1 else []
    statistics_dtype = dtype_of(call.get("stash_type", TensorProto.FLOAT))
    statistics = [
        functions.soft_cast(value, arguments.dtype(statistics_dtype)) for value in statistics
    ]
    y = centered * scale * call[1]
    if call[2] is not None:
        y = y + call[2]
    return y, *statistics


@converts("LpNormalization")
def _normalize(call: OnnxCall) -> Value:
    """Divides x by its norm, which is kept above 0 so that a vector of zeros stays zero."""
    norm = reducing.vector_norm(call.x, call.get("p", 2), call.get("axis", -1), True)
    return call.x / functions.clip(norm, float(np.finfo(real(norm.dtype)).smallest_subnormal))


@converts("LRN")
def _lrn(call: OnnxCall) -> Value:
    size = call.need("size")
    alpha = call.get("alpha", 1e-4)
    beta = call.get("beta", 0.75)
    bias = call.get("bias", 1.0)
    return normalization.divide_by_neighbours(call.x, (size - 1) // 2, size // 2, alpha, beta, bias)
