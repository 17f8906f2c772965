"""Builder functions that only move elements: reshapes, transposes, slices, joins and padding.

They follow torch's functions of the same names. Indexing by arrays is in indexing.py. A size may be
given as a value, which sizes.py measures.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import accumulate

from tinyconv.errors import GraphError
from tinyconv.frontends import arguments
from tinyconv.frontends.arguments import Ints
from tinyconv.frontends.builder.broadcasting import expand_op
from tinyconv.frontends.builder.graph import Graph, Operand, Value
from tinyconv.frontends.builder.operands import building, check_graph, promote
from tinyconv.frontends.builder.sizes import Sizes, arange, as_sizes, shortened, slice_range
from tinyconv.ir import ops
from tinyconv.ir.dtypes import FLOATS, DType, nearest_integer
from tinyconv.ir.ops.requirements import equal
from tinyconv.ir.sizes import ceil_div, distance, is_dynamic, larger
from tinyconv.ir.types import AxisRange, span

__all__ = [
    "cat",
    "chunk",
    "concat",
    "expand",
    "flatten",
    "flip",
    "pad",
    "permute",
    "pixel_shuffle",
    "pixel_unshuffle",
    "reshape",
    "select",
    "slice",
    "split",
    "squeeze",
    "stack",
    "transpose",
    "unsqueeze",
]


def pad(
    x: Operand,
    pad: Sizes,
    mode: str = "constant",
    value: float | None = None,
    *,
    name: str | None = None,
) -> Value:
    """Pads x. `pad` is torch's list: before and after the last axis, then the axis before it.

    A negative amount crops. `mode` is "constant", "reflect", "replicate" or "circular". The first
    fills with `value`, which is 0 by default.
    """
    with building("pad", name, x=x) as (step, (x,)):
        amounts = as_sizes(x.graph, "pad", pad, hint=2)
        known_mode = arguments.pad_mode("mode", mode)
        if len(amounts) % 2 or len(amounts) > 2 * x.ndim:
            raise GraphError(f"pad is {pad!r}; give two amounts for each of up to {x.ndim} axes")
        fill = 0.0 if value is None else arguments.exact_real("value", value)
        if x.dtype not in FLOATS and (math.isnan(fill) or nearest_integer(fill, x.dtype) != fill):
            raise GraphError(f"value is {value!r}, which {x.dtype} cannot hold")
        if fill and known_mode != "constant":
            raise GraphError(f"mode {mode!r} takes no value; use 'constant' to pad with {value}")
        pairs = list(zip(amounts[::2], amounts[1::2], strict=True))
        pads = ((0, 0),) * (x.ndim - len(pairs)) + tuple(reversed(pairs))
        pads = tuple(
            (before, shortened(x.graph, before + size + after) - before - size)
            if is_dynamic(before, after)
            else (before, after)
            for size, (before, after) in zip(x.shape, pads, strict=True)
        )
        return step.add(ops.Pad(pads, known_mode, fill), x)


def flip(x: Operand, dims: Ints, *, name: str | None = None) -> Value:
    """Reverses the axes `dims`."""
    with building("flip", name, x=x) as (step, (x,)):
        return step.add(ops.Flip(arguments.axes(dims, x.ndim)), x)


def _parts(label: str, tensors: Sequence[Operand]) -> dict[str, Operand]:
    """Gives each tensor of a list a role, as `building` needs."""
    if not isinstance(tensors, list | tuple):
        raise GraphError(f"{label}: got {type(tensors).__name__}; give a list of values")
    return {f"part{number}": tensor for number, tensor in enumerate(tensors)}


def concat(tensors: Sequence[Operand], dim: int = 0, *, name: str | None = None) -> Value:
    """Joins a list of tensors along the axis `dim`, in their common dtype."""
    with building("concat", name, **_parts("concat", tensors)) as (step, values):
        return step.add(ops.Concat(arguments.axis(dim, values[0].ndim)), *promote(step, values))


def _never_divides(divisor: int, size: int) -> bool:
    """Tells whether a division always leaves a remainder. `Reshape` checks one that only may."""
    remainder = size % divisor
    return not is_dynamic(remainder) and remainder != 0


def reshape(x: Operand, shape: Sizes, *, name: str | None = None) -> Value:
    """Gives the same elements another shape. One size may be -1, for whatever remains."""
    with building("reshape", name, x=x) as (step, (x,)):
        sizes = as_sizes(x.graph, "a size", shape, -1)
        if -1 in sizes:
            total = x.node.type.size
            known = math.prod(size for size in sizes if size != -1)
            if sizes.count(-1) > 1 or known == 0 or _never_divides(known, total):
                raise GraphError(f"no size for -1 turns {x.shape} into {sizes}; give every size")
            sizes = tuple(total // known if size == -1 else size for size in sizes)
        return step.add(ops.Reshape(sizes), x)


def as_shape(x: Value, shape: Sequence[int]) -> Value:
    """Reshapes x, but adds no node if it has that shape already."""
    return x if x.shape == tuple(shape) else reshape(x, shape)


def flatten(x: Operand, start_dim: int = 0, end_dim: int = -1, *, name: str | None = None) -> Value:
    """Merges the axes from `start_dim` to `end_dim`, both included, into one."""
    with building("flatten", name, x=x) as (step, (x,)):
        first, last = (arguments.axis(dim, max(x.ndim, 1)) for dim in (start_dim, end_dim))
        if first > last:
            raise GraphError(f"start_dim {start_dim} must not come after end_dim {end_dim}")
        merged = math.prod(x.shape[first : last + 1])
        return step.add(ops.Reshape((*x.shape[:first], merged, *x.shape[last + 1 :])), x)


def squeeze(x: Operand, dim: Ints | None = None, *, name: str | None = None) -> Value:
    """Drops those of the axes `dim`, or of all axes, that have size 1.

    The rank cannot depend on the call. So a dynamic axis stays, and no call may give it size 1.
    """
    with building("squeeze", name, x=x) as (step, (x,)):
        dims = range(x.ndim) if dim is None else arguments.axes(dim, max(x.ndim, 1))
        for axis, size in enumerate(x.shape):
            if axis in dims and is_dynamic(size):
                x.graph.require(
                    distance(size, 1) >= 1,
                    f"squeeze would drop axis {axis} only where {size} is 1; fix that size at 1, "
                    "or squeeze other axes by number",
                )
        kept = (size for axis, size in enumerate(x.shape) if size != 1 or axis not in dims)
        return step.add(ops.Reshape(tuple(kept)), x)


def unsqueeze(x: Operand, dim: int, *, name: str | None = None) -> Value:
    """Inserts an axis of size 1, which is the axis `dim` of the result."""
    with building("unsqueeze", name, x=x) as (step, (x,)):
        dim = arguments.axis(dim, x.ndim + 1)
        return step.add(ops.Reshape((*x.shape[:dim], 1, *x.shape[dim:])), x)


def permute(x: Operand, dims: Ints, *, name: str | None = None) -> Value:
    """Reorders the axes: axis i of the result is the axis `dims[i]` of x."""
    with building("permute", name, x=x) as (step, (x,)):
        order = tuple(arguments.axis(dim, x.ndim) for dim in arguments.integers("dim", dims))
        return step.add(ops.Permute(order), x)


def transpose(x: Operand, dim0: int, dim1: int, *, name: str | None = None) -> Value:
    """Swaps two axes."""
    with building("transpose", name, x=x) as (step, (x,)):
        first, second = arguments.axis(dim0, x.ndim), arguments.axis(dim1, x.ndim)
        swap = {first: second, second: first}
        return step.add(ops.Permute(tuple(swap.get(dim, dim) for dim in range(x.ndim))), x)


def expand(x: Operand, size: Sizes, *, name: str | None = None) -> Value:
    """Broadcasts x to the shape `size`, in which -1 keeps an axis as it is."""
    with building("expand", name, x=x) as (step, (x,)):
        sizes = as_sizes(x.graph, "a size", size, -1)
        new_axes = len(sizes) - x.ndim
        if new_axes < 0 or -1 in sizes[:new_axes]:
            raise GraphError(f"{x.shape} cannot become {sizes}; give each axis, new ones first")
        shape = (x.shape[axis - new_axes] if n == -1 else n for axis, n in enumerate(sizes))
        return step.add(expand_op(x.shape, tuple(shape)), x)


def slice_op(x: Value, dim: int, kept: AxisRange) -> ops.Slice:
    """Returns the op that keeps a range of the axis `dim` of x, and all of its other axes."""
    ranges = [span(0, 1, size) for size in x.shape]
    ranges[dim] = kept
    return ops.Slice(tuple(ranges))


def slice(
    x: Operand,
    dim: int = 0,
    start: int | Value | None = None,
    end: int | Value | None = None,
    step: int = 1,
    *,
    name: str | None = None,
) -> Value:
    """Keeps `start:end:step` of the axis `dim`, by Python's rules."""
    with building("slice", name, x=x) as (build_step, (x,)):
        dim = arguments.axis(dim, x.ndim)
        check_graph(x.graph, start, end)
        kept = slice_range(start, end, step, x.shape[dim])
        return build_step.add(slice_op(x, dim, kept), x)


def select(x: Operand, dim: int, index: int, *, name: str | None = None) -> Value:
    """Takes the position `index` of the axis `dim`, and drops that axis."""
    with building("select", name, x=x) as (step, (x,)):
        dim = arguments.axis(dim, x.ndim)
        kept = arguments.index_range(arguments.size("index", index), x.shape[dim])
        sliced = step.add(slice_op(x, dim, kept), x, part="slice")
        return step.finish(squeeze(sliced, dim))


def split(
    x: Operand, split_size_or_sections: Sizes, dim: int = 0, *, name: str | None = None
) -> tuple[Value, ...]:
    """Cuts an axis into parts of one size, the last perhaps smaller, or of the sizes listed."""
    with building("split", name, x=x) as (_, (x,)):
        size = x.shape[arguments.axis(dim, x.ndim)]
        if arguments.is_sequence(split_size_or_sections):
            sizes = as_sizes(x.graph, "a section", split_size_or_sections, 0)
            problem = f"the sections {sizes} must add up to the axis's size, {size}"
            x.graph.require([*equal(sum(sizes), size), *(n >= 0 for n in sizes)], problem)
        else:
            each = arguments.integer("the split size", split_size_or_sections, 1)
            # The number of results cannot depend on the call, so the axis must be static.
            count = max(ceil_div(arguments.integer("the axis", size), each), 1)
            sizes = (each,) * count
        ends = zip(sizes, accumulate(sizes), strict=True)
        return tuple(slice(x, dim, end - length, end) for length, end in ends)


def chunk(x: Operand, chunks: int, dim: int = 0, *, name: str | None = None) -> tuple[Value, ...]:
    """Cuts an axis into at most `chunks` parts of one size, the last perhaps smaller.

    A dynamic axis must give exactly `chunks` parts, which each call checks.
    """
    with building("chunk", name, x=x) as (_, (x,)):
        size = x.shape[arguments.axis(dim, x.ndim)]
        count = arguments.integer("chunks", chunks, 1)
        each = ceil_div(size, count)
        if is_dynamic(size):
            x.graph.require(size > each * (count - 1), f"the axis must give {count} chunks")
            return split(x, [each] * (count - 1) + [size - each * (count - 1)], dim)
        return split(x, max(each, 1), dim)


def stack(tensors: Sequence[Operand], dim: int = 0, *, name: str | None = None) -> Value:
    """Joins a list of tensors of one shape along a new axis `dim`."""
    with building("stack", name, **_parts("stack", tensors)) as (step, values):
        return step.finish(concat([unsqueeze(value, dim) for value in values], dim))


def _image_sizes(x: Value) -> tuple[int, ...]:
    """Returns the channels, height and width of x, which are its last three axes."""
    if x.ndim < 3:
        raise GraphError(f"x has shape {x.shape}; it must be (..., channels, height, width)")
    return x.shape[-3:]


def _regroup(
    x: Value, factors: Sequence[int], order: Sequence[int], merged: Sequence[int]
) -> Value:
    """Splits the last three axes into `factors`, permutes those, and reshapes them to `merged`."""
    batch = x.shape[:-3]
    dims = [*range(len(batch)), *(len(batch) + dim for dim in order)]
    moved = permute(reshape(x, (*batch, *factors)), dims)
    return reshape(moved, (*batch, *merged))


def pixel_shuffle(x: Operand, upscale_factor: int, *, name: str | None = None) -> Value:
    """Moves channels into pixels: (..., c * r * r, h, w) becomes (..., c, h * r, w * r)."""
    with building("pixel_shuffle", name, x=x) as (step, (x,)):
        c, h, w = _image_sizes(x)
        r = arguments.integer("upscale_factor", upscale_factor, 1)
        if c % (r * r):
            raise GraphError(f"x has {c} channels; it needs a multiple of {r * r}")
        c //= r * r
        return step.finish(_regroup(x, (c, r, r, h, w), (0, 3, 1, 4, 2), (c, h * r, w * r)))


def pixel_unshuffle(x: Operand, downscale_factor: int, *, name: str | None = None) -> Value:
    """Moves pixels into channels: (..., c, h * r, w * r) becomes (..., c * r * r, h, w)."""
    with building("pixel_unshuffle", name, x=x) as (step, (x,)):
        c, h, w = _image_sizes(x)
        r = arguments.integer("downscale_factor", downscale_factor, 1)
        problem = f"the image is {h} by {w}; both must be multiples of {r}"
        x.graph.require([*equal(h % r, 0), *equal(w % r, 0)], problem)
        h, w = h // r, w // r
        return step.finish(_regroup(x, (c, h, r, w, r), (0, 2, 4, 1, 3), (c * r * r, h, w)))


def repeat(x: Value, counts: Sizes) -> Value:
    """Tiles x `counts[i]` times along each axis, as NumPy's `tile` does.

    If x and `counts` differ in rank, the shorter gets leading ones.
    """
    counts = as_sizes(x.graph, "a count", counts, 0, hint=2)
    rank = max(len(counts), x.ndim)
    if x.ndim < rank:
        x = reshape(x, (1,) * (rank - x.ndim) + x.shape)
    for dim, count in enumerate(counts, rank - len(counts)):
        if count != 1:
            before, size, after = x.shape[:dim], x.shape[dim], x.shape[dim + 1 :]
            copies = expand(unsqueeze(x, dim), (*before, count, size, *after))
            x = reshape(copies, (*before, count * size, *after))
    return x


def roll(x: Value, shifts: Sizes, dims: Ints = ()) -> Value:
    """Rotates the elements along the axes `dims`. With no axes, it rotates flattened x."""
    shifts, dims = as_sizes(x.graph, "a shift", shifts), arguments.integers("dim", dims)
    if not dims:
        return reshape(roll(flatten(x), shifts, 0), x.shape)
    for shift, dim in zip(shifts, dims, strict=True):
        cut = -shift % larger(x.shape[dim], 1)  # the position that moves to the front
        if cut:
            x = concat([slice(x, dim, cut), slice(x, dim, 0, cut)], dim)
    return x


def iota(graph: Graph, count: int, dtype: DType = "int64") -> Value:
    """Returns the vector 0, 1, ..., `count` - 1."""
    return arange(count, dtype=dtype, graph=graph)


cat = concat  # torch's name
