"""Builder functions for ONNX's two quantising ops, which define what a quantised graph means."""

from __future__ import annotations

from typing import Any

import numpy as np

from tinyconv.errors import GraphError, UnsupportedError
from tinyconv.frontends import arguments
from tinyconv.frontends.builder.channels import check_fixed
from tinyconv.frontends.builder.functions import soft_cast
from tinyconv.frontends.builder.graph import BuildStep, Operand, Value
from tinyconv.frontends.builder.operands import building, check_graph, promote
from tinyconv.frontends.builder.shapes import reshape
from tinyconv.ir import ops
from tinyconv.ir.arrays import real_array
from tinyconv.ir.dtypes import FLOATS, INTEGERS, ITEM_SIZE, DType, holds, real

__all__ = ["dequantize_linear", "quantize_linear"]


def _parameter(
    step: BuildStep, x: Value, role: str, operand: Operand, dtype: DType, axis: int | None
) -> Value:
    """Checks a scale or a zero point, and returns it in a shape that broadcasts against x.

    It is one number for the whole tensor, or one for each position along `axis`.
    """
    if isinstance(operand, Value):
        check_graph(x.graph, operand)
        value = soft_cast(operand, dtype)
    else:
        value = step.constant(operand, dtype, role)
        if role == "scale" and np.isnan(real_array(operand)).any():
            raise GraphError("the scale is not a number")
    count = value.node.type.size
    if count == 1:
        return reshape(value, ()) if value.ndim else value
    if axis is None:
        raise GraphError(f"the {role} has shape {value.shape}; give one number, or name its axis")
    dim = arguments.axis(axis, x.ndim)
    check_fixed(f"axis {dim}", x.shape[dim], count)
    is_vector = max(value.shape) == count  # Any other axes have size 1.
    if not is_vector or count != x.shape[dim]:
        raise GraphError(
            f"the {role} has shape {value.shape}; axis {dim} of {x.shape} needs ({x.shape[dim]},)"
        )
    return reshape(value, (-1,) + (1,) * (x.ndim - 1 - dim))


def quantize_linear(
    x: Operand,
    scale: Operand,
    zero_point: Operand = 0,
    dtype: Any = "uint8",
    axis: int | None = None,
    *,
    name: str | None = None,
) -> Value:
    """Computes `round(x / scale) + zero_point`, clamped to the dtype. A tie rounds to even.

    `scale` and `zero_point` are single numbers, or have one for each position along `axis`.
    """
    with building("quantize_linear", name, x=x) as (step, values):
        result_dtype = arguments.dtype(dtype)
        if result_dtype not in INTEGERS or ITEM_SIZE[result_dtype] > 2:
            raise UnsupportedError(f"dtype is {result_dtype}; choose an integer of 8 or 16 bits")
        (x,) = promote(step, values, "float32")
        scale = _parameter(step, x, "scale", scale, x.dtype, axis)
        zero = _parameter(step, x, "zero_point", zero_point, result_dtype, axis)
        return step.add(ops.Elementwise("quantize_linear"), x, scale, zero)


def dequantize_linear(
    x: Operand,
    scale: Operand,
    zero_point: Operand = 0,
    dtype: Any = None,
    axis: int | None = None,
    *,
    name: str | None = None,
) -> Value:
    """Computes `(x - zero_point) * scale`, in float32 unless `dtype` names another float.

    `scale` and `zero_point` are single numbers, or have one for each position along `axis`. An
    integer `dtype` is ignored, so the arguments of `quantize_linear` serve here too.
    """
    with building("dequantize_linear", name, x=x) as (step, (x,)):
        # The zero point is taken off in int32.
        if x.dtype not in INTEGERS or not holds("int32", x.dtype):
            raise GraphError(f"x is {x.dtype}; it must be of an integer dtype that int32 holds")
        result_dtype = "float32" if dtype is None else arguments.dtype(dtype)
        if result_dtype not in FLOATS:
            result_dtype = "float32"
        scale = _parameter(step, x, "scale", scale, real(result_dtype), axis)
        zero = _parameter(step, x, "zero_point", zero_point, x.dtype, axis)
        op = ops.Elementwise("dequantize_linear")
        if result_dtype == scale.dtype:
            return step.add(op, x, scale, zero)
        wide = step.add(op, x, scale, zero, part="wide")
        return step.add(ops.Cast(result_dtype, rounds=False), wide)
