"""Builder functions for ONNX's two quantising ops, which define what a quantised graph means."""

from __future__ import annotations

from typing import Any

from tinyconv.errors import GraphError, UnsupportedError
from tinyconv.frontends import arguments
from tinyconv.frontends.builder.channels import check_fixed
from tinyconv.frontends.builder.functions import like
from tinyconv.frontends.builder.graph import BuildStep, Operand, Value
from tinyconv.frontends.builder.operands import building, check_graph, promote
from tinyconv.frontends.builder.shapes import reshape
from tinyconv.ir import ops
from tinyconv.ir.dtypes import BYTES, INTEGERS, DType, promoted, real

__all__ = ["dequantize_linear", "quantize_linear"]


def _parameter(
    step: BuildStep, x: Value, role: str, given: Operand, dtype: DType, axis: int | None
) -> Value:
    """One number, or one for each cell of an axis, in a shape that broadcasts against x."""
    if isinstance(given, Value):
        check_graph(x.graph, given)
        value = like(given, dtype)
    else:
        value = step.constant(given, dtype, role)
        if role == "scale" and not (abs(arguments.real_array(given)) >= 0).all():
            raise GraphError("the scale is not a number")
    if value.node.type.size == 1:
        return reshape(value, ()) if value.ndim else value
    if axis is None:
        raise GraphError(f"the {role} has shape {value.shape}; give one number, or name its axis")
    dim = arguments.axis(axis, x.ndim)
    check_fixed(f"axis {dim}", x.shape[dim], value.node.type.size)
    if {value.node.type.size, max(value.shape)} != {x.shape[dim]}:
        raise GraphError(
            f"the {role} has shape {value.shape}; axis {dim} of {x.shape} needs ({x.shape[dim]},)"
        )
    return reshape(value, (-1, *[1] * (x.ndim - 1 - dim)))


def quantize_linear(
    x: Operand,
    scale: Operand,
    zero_point: Operand = 0,
    dtype: Any = "uint8",
    axis: int | None = None,
    *,
    name: str | None = None,
) -> Value:
    """`round(x / scale) + zero_point`, limited to uint8 or int8. A half rounds to even."""
    with building("quantize_linear", name, x=x) as (step, values):
        if (cells := arguments.dtype(dtype)) not in BYTES:
            raise UnsupportedError(f"dtype is {cells}; choose from 'uint8', 'int8'")
        (x,) = promote(step, values, "float32")
        scale = _parameter(step, x, "scale", scale, x.dtype, axis)
        zero = _parameter(step, x, "zero_point", zero_point, cells, axis)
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
    """`(x - zero_point) * scale`, in float32. `dtype` may name another float, or that of x."""
    with building("dequantize_linear", name, x=x) as (step, (x,)):
        # The zero point is taken off in int32.
        if x.dtype not in INTEGERS or promoted([x.dtype, "int32"]) != "int32":
            raise GraphError(f"x is {x.dtype}; it must be of an integer dtype that int32 holds")
        wanted = "float32" if dtype is None else arguments.dtype(dtype)
        wanted = wanted if "float" in wanted else "float32"
        scale = _parameter(step, x, "scale", scale, real(wanted), axis)
        zero = _parameter(step, x, "zero_point", zero_point, x.dtype, axis)
        op = ops.Elementwise("dequantize_linear")
        if wanted == scale.dtype:
            return step.add(op, x, scale, zero)
        return step.add(ops.Cast(wanted, rounds=False), step.add(op, x, scale, zero, part="wide"))
