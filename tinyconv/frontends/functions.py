"""Builder functions for activations, arithmetic and changes of shape."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from tinyconv.errors import GraphError
from tinyconv.frontends import arguments
from tinyconv.frontends.arguments import Ints
from tinyconv.frontends.builder import Operand, Value, arithmetic, building, promote
from tinyconv.frontends.layers import pad_mode
from tinyconv.ir import ops


def _activation(function: str, x: Operand, name: str | None, **parameters: float) -> Value:
    with building(function, name, x=x) as (step, values):
        numbers = tuple(arguments.real(what, value) for what, value in parameters.items())
        return step.add(ops.Elementwise(function, numbers), *values)


def relu(x: Operand, *, name: str | None = None) -> Value:
    """`max(x, 0)`."""
    return _activation("relu", x, name)


def leaky_relu(x: Operand, negative_slope: float = 0.01, *, name: str | None = None) -> Value:
    """`x` where it is positive, and `negative_slope * x` elsewhere."""
    return _activation("leaky_relu", x, name, negative_slope=negative_slope)


def prelu(x: Operand, weight: Operand, *, name: str | None = None) -> Value:
    """`leaky_relu` with one slope for each channel, or one for all."""
    with building("prelu", name, x=x, weight=weight) as (step, values):
        return step.add(ops.Prelu(), *values)


def clip(
    x: Operand, min: float | None = None, max: float | None = None, *, name: str | None = None
) -> Value:
    """Limit x to `min` from below, and then to `max` from above."""
    low, high = -math.inf if min is None else min, math.inf if max is None else max
    return _activation("clip", x, name, min=low, max=high)


def sigmoid(x: Operand, *, name: str | None = None) -> Value:
    """`1 / (1 + exp(-x))`."""
    return _activation("sigmoid", x, name)


def tanh(x: Operand, *, name: str | None = None) -> Value:
    """The hyperbolic tangent."""
    return _activation("tanh", x, name)


def add(x: Operand, other: Operand, *, name: str | None = None) -> Value:
    """`x + other`, broadcast."""
    return arithmetic("add", x, other, name)


def sub(x: Operand, other: Operand, *, name: str | None = None) -> Value:
    """`x - other`, broadcast."""
    return arithmetic("sub", x, other, name)


def mul(x: Operand, other: Operand, *, name: str | None = None) -> Value:
    """`x * other`, broadcast."""
    return arithmetic("mul", x, other, name)


def div(x: Operand, other: Operand, *, name: str | None = None) -> Value:
    """`x / other`, broadcast."""
    return arithmetic("div", x, other, name)


def cast(x: Operand, dtype: Any, *, name: str | None = None) -> Value:
    """x in float32 or float64."""
    with building("cast", name, x=x) as (step, values):
        return step.add(ops.Cast(arguments.dtype(dtype)), *values)


def mean(
    x: Operand, dim: Ints | None = None, keepdim: bool = False, *, name: str | None = None
) -> Value:
    """The average over the axes `dim`, or over all of them."""
    with building("mean", name, x=x) as (step, (x,)):
        dims = arguments.axes(() if dim is None else dim, x.ndim) or tuple(range(x.ndim))
        return step.add(ops.Mean(dims, bool(keepdim)), x)


def pad(
    x: Operand,
    pad: Sequence[int],
    mode: str = "constant",
    value: float | None = None,
    *,
    name: str | None = None,
) -> Value:
    """Extend x. `pad` is torch's list: before and after the last axis, then the one before it."""
    with building("pad", name, x=x) as (step, (x,)):
        amounts, known_mode = arguments.integers("pad", pad), pad_mode("mode", mode)
        if len(amounts) % 2 or len(amounts) > 2 * x.ndim:
            raise GraphError(f"pad is {pad!r}; give two amounts for each of up to {x.ndim} axes")
        fill = 0.0 if value is None else arguments.real("value", value)
        if fill and known_mode != "constant":
            raise GraphError(f"mode {mode!r} takes no value; use 'constant' to pad with {value}")
        pairs = list(zip(amounts[::2], amounts[1::2], strict=True))
        pads = ((0, 0),) * (x.ndim - len(pairs)) + tuple(reversed(pairs))
        return step.add(ops.Pad(pads, known_mode, fill), x)


def flip(x: Operand, dims: Ints, *, name: str | None = None) -> Value:
    """Reverse the axes `dims`."""
    with building("flip", name, x=x) as (step, (x,)):
        return step.add(ops.Flip(arguments.axes(dims, x.ndim)), x)


def concat(tensors: Sequence[Operand], dim: int = 0, *, name: str | None = None) -> Value:
    """Join tensors along the axis `dim`."""
    if not isinstance(tensors, list | tuple):
        raise GraphError(f"concat: got {type(tensors).__name__}; give a list of values")
    parts = {f"part{number}": tensor for number, tensor in enumerate(tensors)}
    with building("concat", name, **parts) as (step, values):
        return step.add(ops.Concat(arguments.axis(dim, values[0].ndim)), *promote(step, values))


def reshape(x: Operand, shape: Ints, *, name: str | None = None) -> Value:
    """The same elements in another shape. One size may be -1, for whatever remains."""
    with building("reshape", name, x=x) as (step, (x,)):
        sizes = arguments.integers("a size", shape, -1)
        known = math.prod(size for size in sizes if size != -1)
        if -1 in sizes and (sizes.count(-1) > 1 or not known or x.node.type.size % known):
            raise GraphError(f"no size for -1 turns {x.shape} into {sizes}; give every size")
        sizes = tuple(x.node.type.size // known if size == -1 else size for size in sizes)
        return step.add(ops.Reshape(sizes), x)


def flatten(x: Operand, start_dim: int = 0, end_dim: int = -1, *, name: str | None = None) -> Value:
    """Merge the axes from `start_dim` to `end_dim`."""
    with building("flatten", name, x=x) as (step, (x,)):
        first, last = (arguments.axis(dim, max(x.ndim, 1)) for dim in (start_dim, end_dim))
        if first > last:
            raise GraphError(f"start_dim {start_dim} must not come after end_dim {end_dim}")
        merged = math.prod(x.shape[first : last + 1])
        return step.add(ops.Reshape((*x.shape[:first], merged, *x.shape[last + 1 :])), x)
