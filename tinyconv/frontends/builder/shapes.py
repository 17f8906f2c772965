"""Builder functions that rearrange elements by a rule."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import accumulate

from tinyconv.errors import GraphError
from tinyconv.frontends import arguments
from tinyconv.frontends.arguments import Ints
from tinyconv.frontends.builder.graph import BuildStep, Graph, Operand, Value
from tinyconv.frontends.builder.layers import pad_mode
from tinyconv.frontends.builder.operands import building, promote
from tinyconv.ir import ops
from tinyconv.ir.dtypes import FLOATS, DType, nearest_integer
from tinyconv.ir.ops.requirements import equal
from tinyconv.ir.sizes import ceil_div, distance, is_dynamic, larger
from tinyconv.ir.types import span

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
    pad: Sequence[int],
    mode: str = "constant",
    value: float | None = None,
    *,
    name: str | None = None,
) -> Value:
    """Extend x. `pad` is torch's list: before and after the last axis, then the one before it."""
    with building("pad", name, x=x) as (step, (x,)):
        amounts, known_mode = arguments.sizes("pad", pad), pad_mode("mode", mode)
        if len(amounts) % 2 or len(amounts) > 2 * x.ndim:
            raise GraphError(f"pad is {pad!r}; give two amounts for each of up to {x.ndim} axes")
        fill = 0.0 if value is None else arguments.exact_real("value", value)
        if (
            x.dtype not in FLOATS
            and nearest_integer(0 if math.isnan(fill) else fill, x.dtype) != fill
        ):
            raise GraphError(f"value is {value!r}, which {x.dtype} cannot hold")
        if fill and known_mode != "constant":
            raise GraphError(f"mode {mode!r} takes no value; use 'constant' to pad with {value}")
        pairs = list(zip(amounts[::2], amounts[1::2], strict=True))
        pads = ((0, 0),) * (x.ndim - len(pairs)) + tuple(reversed(pairs))
        return step.add(ops.Pad(pads, known_mode, fill), x)


def flip(x: Operand, dims: Ints, *, name: str | None = None) -> Value:
    """Reverse the axes `dims`."""
    with building("flip", name, x=x) as (step, (x,)):
        return step.add(ops.Flip(arguments.axes(dims, x.ndim)), x)


def _parts(label: str, tensors: Sequence[Operand]) -> dict[str, Operand]:
    if not isinstance(tensors, list | tuple):
        raise GraphError(f"{label}: got {type(tensors).__name__}; give a list of values")
    return {f"part{number}": tensor for number, tensor in enumerate(tensors)}


def concat(tensors: Sequence[Operand], dim: int = 0, *, name: str | None = None) -> Value:
    """Join tensors along the axis `dim`."""
    with building("concat", name, **_parts("concat", tensors)) as (step, values):
        return step.add(ops.Concat(arguments.axis(dim, values[0].ndim)), *promote(step, values))


def _leaves_some(size: int, divisor: int) -> bool:
    """Whether a division never comes out even. One that may is for `Reshape` to check."""
    return bool(size % divisor) and not is_dynamic(size % divisor)


def reshape(x: Operand, shape: Ints, *, name: str | None = None) -> Value:
    """The same elements in another shape. One size may be -1, for whatever remains."""
    with building("reshape", name, x=x) as (step, (x,)):
        sizes = arguments.sizes("a size", shape, -1)
        known = math.prod(size for size in sizes if size != -1)
        if -1 in sizes and (
            sizes.count(-1) > 1 or not known or _leaves_some(x.node.type.size, known)
        ):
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


def squeeze(x: Operand, dim: Ints | None = None, *, name: str | None = None) -> Value:
    """Drop those of the axes `dim`, or of all axes, that have size 1.

    The rank cannot depend on the call. So an open size stays, and no call may give it 1.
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
    """Insert an axis of size 1."""
    with building("unsqueeze", name, x=x) as (step, (x,)):
        dim = arguments.axis(dim, x.ndim + 1)
        return step.add(ops.Reshape((*x.shape[:dim], 1, *x.shape[dim:])), x)


def permute(x: Operand, dims: Ints, *, name: str | None = None) -> Value:
    """Put the axes in the order `dims`."""
    with building("permute", name, x=x) as (step, (x,)):
        order = tuple(arguments.axis(dim, x.ndim) for dim in arguments.integers("dim", dims))
        return step.add(ops.Permute(order), x)


def transpose(x: Operand, dim0: int, dim1: int, *, name: str | None = None) -> Value:
    """Swap two axes."""
    with building("transpose", name, x=x) as (step, (x,)):
        first, second = arguments.axis(dim0, x.ndim), arguments.axis(dim1, x.ndim)
        swap = {first: second, second: first}
        return step.add(ops.Permute(tuple(swap.get(dim, dim) for dim in range(x.ndim))), x)


def expand(x: Operand, size: Ints, *, name: str | None = None) -> Value:
    """Broadcast x to a shape, in which -1 keeps an axis as it is."""
    with building("expand", name, x=x) as (step, (x,)):
        sizes = arguments.sizes("a size", size, -1)
        new = len(sizes) - x.ndim
        if new < 0 or -1 in sizes[:new]:
            raise GraphError(f"{x.shape} cannot become {sizes}; give each axis, new ones first")
        shape = (x.shape[axis - new] if want == -1 else want for axis, want in enumerate(sizes))
        return step.add(ops.Expand(tuple(shape)), x)


def slice(
    x: Operand,
    dim: int = 0,
    start: int | None = None,
    end: int | None = None,
    step: int = 1,
    *,
    name: str | None = None,
) -> Value:
    """`start:end:step` along one axis, by Python's rules."""
    with building("slice", name, x=x) as (node, (x,)):
        dim, cells = arguments.axis(dim, x.ndim), [span(0, 1, size) for size in x.shape]
        cells[dim] = arguments.cells(start, end, step, x.shape[dim])
        return node.add(ops.Slice(tuple(cells)), x)


def select(x: Operand, dim: int, index: int, *, name: str | None = None) -> Value:
    """One position of an axis, without that axis."""
    with building("select", name, x=x) as (step, (x,)):
        dim, cells = arguments.axis(dim, x.ndim), [span(0, 1, size) for size in x.shape]
        cells[dim] = arguments.cell(arguments.size("index", index), x.shape[dim])
        return step.finish(squeeze(step.add(ops.Slice(tuple(cells)), x, part="slice"), dim))


def split(
    x: Operand, split_size_or_sections: Ints, dim: int = 0, *, name: str | None = None
) -> tuple[Value, ...]:
    """Cut an axis into parts of one size, the last perhaps smaller, or of the sizes listed."""
    with building("split", name, x=x) as (_, (x,)):
        size = x.shape[arguments.axis(dim, x.ndim)]
        if arguments.is_sequence(split_size_or_sections):
            sizes = arguments.sizes("a section", split_size_or_sections, 0)
            problem = f"the sections {sizes} must add up to the axis's size, {size}"
            x.graph.require([*equal(sum(sizes), size), *(n >= 0 for n in sizes)], problem)
        else:
            each = arguments.integer("the split size", split_size_or_sections, 1)
            sizes = (each,) * max(ceil_div(arguments.integer("the axis", size), each), 1)
        ends = zip(sizes, accumulate(sizes), strict=True)
        return tuple(slice(x, dim, end - length, end) for length, end in ends)


def chunk(x: Operand, chunks: int, dim: int = 0, *, name: str | None = None) -> tuple[Value, ...]:
    """Cut an axis into at most `chunks` parts of one size, the last perhaps smaller."""
    with building("chunk", name, x=x) as (_, (x,)):
        size, count = x.shape[arguments.axis(dim, x.ndim)], arguments.integer("chunks", chunks, 1)
        each = ceil_div(size, count)
        if is_dynamic(size):
            x.graph.require(size > each * (count - 1), f"the axis must give {count} chunks")
            return split(x, [each] * (count - 1) + [size - each * (count - 1)], dim)
        return split(x, max(each, 1), dim)


def stack(tensors: Sequence[Operand], dim: int = 0, *, name: str | None = None) -> Value:
    """Join tensors of one shape along a new axis."""
    with building("stack", name, **_parts("stack", tensors)) as (step, values):
        return step.finish(concat([unsqueeze(value, dim) for value in values], dim))


def _pixels(x: Value, what: str, factor: int) -> tuple[list[int], int, int, int, int]:
    if x.ndim < 3:
        raise GraphError(f"x has shape {x.shape}; it must be (..., channels, height, width)")
    *batch, channels, height, width = x.shape
    return batch, channels, height, width, arguments.integer(what, factor, 1)


def _regroup(
    x: Value, batch: list[int], digits: Sequence[int], order: Sequence[int], shape: Sequence[int]
) -> Value:
    kept = range(len(batch))
    moved = permute(reshape(x, (*batch, *digits)), [*kept, *(len(batch) + dim for dim in order)])
    return reshape(moved, (*batch, *shape))


def pixel_shuffle(x: Operand, upscale_factor: int, *, name: str | None = None) -> Value:
    """Turn each r*r channels into an r by r square of pixels."""
    with building("pixel_shuffle", name, x=x) as (step, (x,)):
        batch, c, h, w, r = _pixels(x, "upscale_factor", upscale_factor)
        if c % (r * r):
            raise GraphError(f"x has {c} channels; it needs a multiple of {r * r}")
        c //= r * r
        return step.finish(_regroup(x, batch, (c, r, r, h, w), (0, 3, 1, 4, 2), (c, h * r, w * r)))


def pixel_unshuffle(x: Operand, downscale_factor: int, *, name: str | None = None) -> Value:
    """Turn each r by r square of pixels into r*r channels."""
    with building("pixel_unshuffle", name, x=x) as (step, (x,)):
        batch, c, h, w, r = _pixels(x, "downscale_factor", downscale_factor)
        problem = f"the image is {h} by {w}; both must be multiples of {r}"
        x.graph.require([*equal(h % r, 0), *equal(w % r, 0)], problem)
        h, w = h // r, w // r
        return step.finish(_regroup(x, batch, (c, h, r, w, r), (0, 2, 4, 1, 3), (c * r * r, h, w)))


def repeat(x: Value, counts: Sequence[int]) -> Value:
    """Copies of x, end to end along each axis. The shorter of the two gets leading ones."""
    rank = max(len(counts), x.ndim)
    x = x if x.ndim == rank else reshape(x, (1,) * (rank - x.ndim) + x.shape)
    for dim, count in enumerate(counts, rank - len(counts)):
        if count != 1:
            before, size, after = x.shape[:dim], x.shape[dim], x.shape[dim + 1 :]
            copies = expand(unsqueeze(x, dim), (*before, count, size, *after))
            x = reshape(copies, (*before, count * size, *after))
    return x


def roll(x: Value, shifts: Ints, dims: Ints = ()) -> Value:
    """Rotate the elements along the axes `dims`, or all of them as one row."""
    shifts, dims = arguments.sizes("a shift", shifts), arguments.integers("dim", dims)
    if not dims:
        return reshape(roll(flatten(x), shifts, 0), x.shape)
    for shift, dim in zip(shifts, dims, strict=True):
        if cut := -shift % larger(x.shape[dim], 1):
            x = concat([slice(x, dim, cut), slice(x, dim, 0, cut)], dim)
    return x


def arange(graph: Graph, start: int, end: int, step: int, dtype: DType) -> Value:
    """For bounds that are open sizes. With fixed ones, it is a constant."""
    count = larger(ceil_div((end - start) * (1 if step > 0 else -1), abs(step)), 0)
    with BuildStep(graph, "arange", None).atomically() as node:
        return node.add(ops.Arange(start, step, count, dtype))


cat = concat  # torch's name
