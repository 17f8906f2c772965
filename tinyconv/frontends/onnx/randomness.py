"""Converts the ONNX ops that draw random numbers.

Their attribute `seed` has no effect, since no two runtimes draw alike. `tc.compile` takes a seed.
"""

from __future__ import annotations

from typing import Any

from tinyconv.frontends import arguments
from tinyconv.frontends.builder import functions, randomness, reducing, shapes
from tinyconv.frontends.builder.graph import Value
from tinyconv.frontends.onnx.call import OnnxCall, converts
from tinyconv.frontends.onnx.protos import dtype_of
from tinyconv.ir.dtypes import DType, promoted


def _dtype(call: OnnxCall, default: Any) -> DType:
    number = call.get("dtype")
    return arguments.dtype(default if number is None else dtype_of(number))


def _shape_and_dtype(call: OnnxCall) -> tuple[Any, DType]:
    if call.node.op_type.endswith("Like"):
        return call[0].shape, _dtype(call, call[0].dtype)
    return call.need("shape"), _dtype(call, "float32")


def _stretched(x: Value, scale: float, shift: float) -> Value:
    x = x if scale == 1 else x * scale
    return x if shift == 0 else x + shift


@converts("RandomNormal", "RandomNormalLike")
def _normal(call: OnnxCall) -> Value:
    drawn = randomness.randn(call.graph, *_shape_and_dtype(call))
    return _stretched(drawn, call.get("scale", 1.0), call.get("mean", 0.0))


@converts("RandomUniform", "RandomUniformLike")
def _uniform(call: OnnxCall) -> Value:
    low, high = call.get("low", 0.0), call.get("high", 1.0)
    return _stretched(randomness.rand(call.graph, *_shape_and_dtype(call)), high - low, low)


@converts("Bernoulli")
def _bernoulli(call: OnnxCall) -> Value:
    return functions.as_dtype(randomness.bernoulli(call.x), _dtype(call, call[0].dtype))


@converts("Multinomial")
def _multinomial(call: OnnxCall) -> Value:
    logits = functions.as_dtype(call.x, promoted([call.x.dtype, "float32"]))
    weights = functions.exp(logits - reducing.amax(logits, -1, True))
    drawn = randomness.multinomial(weights, call.get("sample_size", 1), replacement=True)
    return functions.as_dtype(drawn, _dtype(call, "int32"))


def drops_elements(call: OnnxCall) -> bool:
    """Tells whether a Dropout may be in training mode, with a ratio that is not 0."""
    if isinstance(call[2], Value):
        return True
    trains = call.get("training_mode", False, 2) or call.get("is_test") == 0
    return bool(trains and (isinstance(call[1], Value) or call.get("ratio", 0.5, 1)))


@converts("Dropout")
def _dropout(call: OnnxCall) -> list[Value]:
    x, has_mask = call.x, any(call.node.output[1:])
    if drops_elements(call):
        ratio = call[1] if isinstance(call[1], Value) else call.get("ratio", 0.5, 1)
        if isinstance(call[2], Value):
            ratio = functions.where(call[2], ratio, 0.0)
        y, is_kept = randomness.drop_elements(x, ratio, x.shape)
    elif has_mask:
        y, is_kept = x, shapes.expand(x.graph.constant(True, "bool"), x.shape)
    else:
        return [x]
    mask_dtype = "bool" if call.opset >= 10 else x.dtype
    return [y, functions.as_dtype(is_kept, mask_dtype)] if has_mask else [y]
