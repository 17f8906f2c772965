"""Builder functions for pooling: over sliding windows, over whole images, and to a given size."""

from __future__ import annotations

import math
from typing import Any, Literal, NamedTuple

from tinyconv.errors import GraphError
from tinyconv.frontends import arguments
from tinyconv.frontends.arguments import Ints
from tinyconv.frontends.builder import shapes
from tinyconv.frontends.builder.graph import Operand, Value
from tinyconv.frontends.builder.operands import add_windowed, building, check_has_spatial_axes
from tinyconv.frontends.builder.promotion import dtype_beside
from tinyconv.frontends.builder.scattering import scatter_along
from tinyconv.ir import ops
from tinyconv.ir.ops.requirements import all_equal
from tinyconv.ir.sizes import is_dynamic
from tinyconv.ir.types import Shape

__all__ = [
    "adaptive_avg_pool",
    "adaptive_max_pool",
    "avg_pool",
    "global_avg_pool",
    "global_max_pool",
    "max_pool",
    "max_pool_with_indices",
    "max_unpool",
]

PoolKind = Literal["avg", "max"]


class _PoolWindow(NamedTuple):
    """The first attributes of `MaxPool` and `AvgPool`, each with an entry for each spatial axis."""

    kernel_size: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]


def pool_window(
    x: Value, kernel_size: Ints, stride: Any, padding: Ints, dilation: Ints
) -> _PoolWindow:
    """Checks and normalises a pool's arguments.

    A sequence among them tells the number of spatial axes. If all are single integers, x is taken
    to have a batch axis.
    """
    longest = max(len(arguments.integers("a size", a)) for a in (kernel_size, padding, dilation))
    rank = longest if longest > 1 else max(x.ndim - 2, 1)
    if rank > 3:
        raise GraphError(f"x has shape {x.shape}; pooling takes one to three spatial axes")
    if stride is None or (arguments.is_sequence(stride) and len(stride) == 0):
        stride = kernel_size
    return _PoolWindow(
        arguments.per_axis("kernel_size", kernel_size, rank, 1),
        arguments.per_axis("stride", stride, rank, 1),
        arguments.per_axis("padding", padding, rank, 0),
        arguments.per_axis("dilation", dilation, rank, 1),
    )


def indices_of_maxima(op: ops.MaxPool | ops.AdaptivePool, top: Value, x: Value) -> Value:
    """Returns where in x a pool has found its maxima `top`. They may lack the batch axis."""
    rank = len(op.kernel_size if isinstance(op, ops.MaxPool) else op.output_size)
    with building("indices", None, top=top, x=x) as (step, values):
        batched = (shapes.unsqueeze(v, 0) if v.ndim == rank + 1 else v for v in values)
        indices = step.add(ops.MaxPoolIndices(op), *batched, part="found")
        return step.finish(shapes.as_shape(indices, top.shape))


def max_pool(
    x: Operand,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    dilation: Ints = 1,
    ceil_mode: bool = False,
    *,
    name: str | None = None,
) -> Value:
    """Takes the maximum of each window, in 1-D to 3-D.

    The arguments are those of torch's `max_pool2d`. `stride` defaults to `kernel_size`.
    """
    with building("max_pool", name, x=x) as (step, (x,)):
        window = pool_window(x, kernel_size, stride, padding, dilation)
        op = ops.MaxPool(*window, bool(ceil_mode))
        return add_windowed(step, op, len(window.kernel_size), x)


def max_pool_with_indices(
    x: Operand,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    dilation: Ints = 1,
    ceil_mode: bool = False,
    *,
    name: str | None = None,
) -> tuple[Value, Value]:
    """Returns what `max_pool` does, and each maximum's flat index in its channel of x.

    That is torch's `return_indices=True`, and `max_unpool` takes the two.
    """
    top = max_pool(x, kernel_size, stride, padding, dilation, ceil_mode, name=name)
    op = ops.MaxPool(*pool_window(x, kernel_size, stride, padding, dilation))
    return top, indices_of_maxima(op, top, x)


def unpool_into(x: Value, indices: Value, shape: Shape, first_axis: int) -> Value:
    """Writes x into zeros of `shape`, at indices that count through the axes from `first_axis`."""
    problem = f"x has shape {x.shape}, and the indices {indices.shape}; they must be the same"
    x.graph.require(x.ndim == indices.ndim and all_equal(x.shape, indices.shape), problem)
    flat = (*shape[:first_axis], math.prod(shape[first_axis:]))
    zeros = shapes.expand(x.graph.constant(0, x.dtype), flat)
    indices, x = (shapes.flatten(value, first_axis) for value in (indices, x))
    return shapes.reshape(scatter_along(zeros, first_axis, indices, x, wraps=False), shape)


def max_unpool(
    x: Operand,
    indices: Operand,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    output_size: Any = None,
    *,
    name: str | None = None,
) -> Value:
    """Puts maxima back where `max_pool_with_indices` has found them, among zeros, in 1-D to 3-D.

    The arguments are those of torch's `max_unpool2d`. `output_size` is by default the least that
    the pool could have had. An index outside it makes the call fail.
    """
    with building("max_unpool", name, x=x) as (step, (x,)):
        if not isinstance(indices, Value):
            indices = step.constant(indices, dtype_beside(indices, "bool"), "indices")
        kernel, strides, pads, _ = pool_window(x, kernel_size, stride, padding, 1)
        rank = len(kernel)
        if x.ndim - rank not in (1, 2):
            raise GraphError(f"x has shape {x.shape}; it must be channels of {rank}-D images")
        if output_size is None:
            geometry = zip(x.shape[-rank:], strides, kernel, pads, strict=True)
            output_size = [(n - 1) * s + k - 2 * pad for n, s, k, pad in geometry]
        elif arguments.is_sequence(output_size) and len(output_size) == x.ndim:
            output_size = output_size[-rank:]  # It is a whole shape.
        size = arguments.per_axis("output_size", output_size, rank, 1, may_be_dynamic=True)
        return step.finish(unpool_into(x, indices, (*x.shape[:-rank], *size), x.ndim - rank))


def avg_pool(
    x: Operand,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
    *,
    name: str | None = None,
) -> Value:
    """Averages each window, in 1-D to 3-D.

    The arguments are those of torch's `avg_pool2d`. `stride` defaults to `kernel_size`.
    """
    with building("avg_pool", name, x=x) as (step, (x,)):
        window = pool_window(x, kernel_size, stride, padding, 1)
        if divisor_override is not None:
            divisor_override = arguments.integer("divisor_override", divisor_override)
        if divisor_override == 0:
            raise GraphError("divisor_override is 0; give another integer, or None")
        op = ops.AvgPool(*window, bool(ceil_mode), bool(count_include_pad), divisor_override)
        return add_windowed(step, op, len(window.kernel_size), x)


def _pool_whole_axes(kind: PoolKind, dims: tuple[int, ...]) -> ops.Reduce:
    """Returns the reduction that pools the axes `dims` down to size 1."""
    if kind == "avg":
        return ops.Reduce("mean", dims, keepdim=True)
    # As in max pooling, the first of several largest elements gets the whole gradient.
    return ops.Reduce("amax", dims, keepdim=True, gradient="first")


def _global_pool(kind: PoolKind, x: Operand, name: str | None) -> Value:
    with building(f"global_{kind}_pool", name, x=x) as (step, (x,)):
        check_has_spatial_axes(x)
        return step.add(_pool_whole_axes(kind, tuple(range(2, x.ndim))), x)


def global_avg_pool(x: Operand, *, name: str | None = None) -> Value:
    """Averages each channel of each sample. The spatial axes stay, with size 1."""
    return _global_pool("avg", x, name)


def global_max_pool(x: Operand, *, name: str | None = None) -> Value:
    """Takes the maximum of each channel of each sample. The spatial axes stay, with size 1."""
    return _global_pool("max", x, name)


def _adaptive_pool(kind: PoolKind, x: Operand, size: Any, name: str | None) -> Value:
    """Pools to a given size, with the simplest op that can.

    That is a reduction, or a plain pool, or else `AdaptivePool`, whose windows differ in size.
    """
    with building(f"adaptive_{kind}_pool", name, x=x) as (step, (x,)):
        requested = list(size) if arguments.is_sequence(size) else [size] * max(x.ndim - 2, 1)
        rank = len(requested)
        if not 1 <= rank <= min(3, x.ndim - 1):
            raise GraphError(
                f"output_size is {size!r}; give one size for each spatial axis of {x.shape}"
            )
        old_sizes = x.shape[-rank:]
        filled = [old if n is None else n for old, n in zip(old_sizes, requested, strict=True)]
        new_sizes = arguments.sizes("output_size", filled, 1)
        pairs = list(zip(old_sizes, new_sizes, strict=True))

        # A window must be static, so with dynamic sizes a reduction also serves if some axes stay.
        if all(new == 1 or (new == old and is_dynamic(*old_sizes)) for old, new in pairs):
            dims = tuple(dim for dim, new in enumerate(new_sizes, x.ndim - rank) if new == 1)
            return step.add(_pool_whole_axes(kind, dims), x)

        window = tuple(old // new for old, new in pairs)
        if any(old % new for old, new in pairs) or is_dynamic(*window):
            return add_windowed(step, ops.AdaptivePool(kind, new_sizes), rank, x)
        pool = ops.AvgPool if kind == "avg" else ops.MaxPool
        op = pool(kernel_size=window, stride=window, padding=(0,) * rank, dilation=(1,) * rank)
        return add_windowed(step, op, rank, x)


def adaptive_avg_pool(x: Operand, output_size: Any, *, name: str | None = None) -> Value:
    """Averages windows that give a result of `output_size`, in which None keeps an axis."""
    return _adaptive_pool("avg", x, output_size, name)


def adaptive_max_pool(x: Operand, output_size: Any, *, name: str | None = None) -> Value:
    """Takes the maxima of windows that give a result of `output_size`, where None keeps an axis."""
    return _adaptive_pool("max", x, output_size, name)
