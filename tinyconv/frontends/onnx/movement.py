"""Converters for the ONNX ops that move elements or make a shape, and compute nothing."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import reduce
from itertools import pairwise
from typing import Any, cast

import numpy as np

from tinyconv.frontends import arguments
from tinyconv.frontends.builder import functions, indexing, shapes, sizes, takes
from tinyconv.frontends.builder.broadcasting import joint_shape
from tinyconv.frontends.builder.graph import Graph, Value
from tinyconv.frontends.builder.operands import as_value
from tinyconv.frontends.dynamic_sizes import Quotient
from tinyconv.frontends.onnx.call import OnnxCall, converts
from tinyconv.frontends.onnx.constants import fill_of
from tinyconv.frontends.onnx.size_arithmetic import as_data, has_sizes, model_dtype
from tinyconv.frontends.onnx.windows import PadPairs, torch_pad_list
from tinyconv.ir.binding import names_in
from tinyconv.ir.ops.requirements import equal
from tinyconv.ir.sizes import LONGEST_AXIS, can_prove, ceil_div, is_dynamic, larger, smaller


@converts("Reshape")
def _reshape(call: OnnxCall) -> Value:
    """Converts Reshape, where a 0 copies the input's size unless `allowzero` is set."""
    x, items = call.x, call.items("shape", 1)
    if call[1] is None:
        call.need("shape")
    if not call.get("allowzero"):
        items = [_copy_if_zero(item, x, dim) for dim, item in enumerate(items)]
    if any(type(item) is int and item == -1 for item in items):
        return shapes.reshape(x, items)
    # Any one of the data's sizes may be the -1.
    rest = abs(math.prod(items)) if any(isinstance(item, Value) for item in items) else None
    return shapes.reshape(
        x,
        [
            functions.where(item == -1, x.node.type.size // functions.maximum(rest, 1), item)
            if isinstance(item, Value)
            else item
            for item in items
        ],
    )


def _copy_if_zero(item: Any, x: Value, dim: int) -> Any:
    if not isinstance(item, Value):
        return item or x.shape[dim]
    return item + (item == 0) * x.shape[dim] if dim < x.ndim else item


@converts("ConstantOfShape")
def _constant_of_shape(call: OnnxCall) -> Value:
    fill = fill_of(call)
    return shapes.expand(call.graph.constant(fill, fill.dtype), call.sizes("shape", 0, 0))


@converts("Range")
def _range(call: OnnxCall) -> Value:
    def bound(position: int) -> Any:
        (item,) = call.items("a bound", position)
        if not isinstance(item, Quotient):
            return int(item) if isinstance(item, float) and is_whole(item) else item
        is_size = item.denominator == 1 and not item.is_inexact
        return item.numerator if is_size else as_data(call.graph, call[position])

    def is_whole(number: float) -> bool:
        return number.is_integer() and abs(number) < LONGEST_AXIS

    return sizes.arange(bound(0), bound(1), bound(2), model_dtype(call[0]), graph=call.graph)


@converts("Flatten")
def _flatten(call: OnnxCall) -> Value:
    shape, dim = call.x.shape, call.get("axis", 1)
    return shapes.reshape(call.x, (math.prod(shape[:dim]), math.prod(shape[dim:])))


@converts("Unsqueeze")
def _unsqueeze(call: OnnxCall) -> Value:
    new_axes = arguments.integers("axes", call.need("axes", 1))
    return reduce(shapes.unsqueeze, arguments.axes(new_axes, call.x.ndim + len(new_axes)), call.x)


@converts("Squeeze")
def _squeeze(call: OnnxCall) -> Value:
    x, dims = call.x, call.get("axes", None, 1)
    if dims is None:
        return shapes.squeeze(x)
    dims = arguments.axes(dims, x.ndim)
    for dim in dims:
        x.graph.require(equal(x.shape[dim], 1), f"axis {dim} is squeezed, so it must be 1 long")
    return shapes.reshape(x, [size for dim, size in enumerate(x.shape) if dim not in dims])


@converts("Transpose")
def _transpose(call: OnnxCall) -> Value:
    return shapes.permute(call.x, call.get("perm") or list(reversed(range(call.x.ndim))))


@converts("Expand")
def _expand(call: OnnxCall) -> Value:
    """Converts Expand, which broadcasts both ways: a 1 in `shape` keeps the input's size."""
    return shapes.expand(call.x, joint_shape(call.x.shape, call.sizes("shape", 1, 0)))


@converts("Gather")
def _gather(call: OnnxCall) -> Value:
    indices = call[1]
    if not isinstance(indices, Value) and indices.ndim == 0:
        indices = indices.item()
    return indexing.index_select(call.x, call.get("axis", 0), indices)


def concat_without_empties(graph: Graph, parts: Sequence[Any], axis: int) -> Value:
    """Concatenates tensors. As in torch, one that always adds nothing may have another shape."""
    rank = max(part.ndim for part in parts)
    dim = arguments.axis(axis, rank)
    kept = [x for x in parts if (x.shape[dim] != 0 if x.ndim == rank else 0 not in x.shape)]
    kept = kept or [x for x in parts if x.ndim == rank]
    if len(kept) == 1:
        return as_data(graph, kept[0])
    kept = [as_data(graph, part) if has_sizes(part) else part for part in kept]
    if not any(isinstance(part, Value) for part in kept):
        kept[0] = as_data(graph, kept[0])
    return shapes.concat(kept, axis)


converts("Concat")(lambda call: concat_without_empties(call.graph, call.inputs, call.need("axis")))
converts("GatherElements")(lambda call: indexing.gather(call.x, call.get("axis", 0), call[1]))
converts("Tile")(lambda call: shapes.repeat(call.x, call.sizes("repeats", 1, 0, hint=2)))


@converts("Slice")
def _slice(call: OnnxCall) -> Value:
    x, starts, ends = call.x, call.items("starts", 1), call.items("ends", 2)
    if call[1] is None:
        call.need("starts")
    dims = call.get("axes", range(len(starts)), 3)
    steps = call.items("steps", 4) or [1] * len(starts)
    key = [slice(None)] * x.ndim
    for dim, start, end, step in zip(dims, starts, ends, steps, strict=True):
        if isinstance(step, Value) or is_dynamic(step):
            x = indexing.index_select(x, dim, _positions(x, x.shape[dim], start, end, step))
            continue
        if step <= 0:  # ONNX clamps the start to the first element, where Python would take none.
            at_least = functions.maximum if isinstance(start, Value) else larger
            start = at_least(start, -x.shape[dim])
        key[dim] = slice(start, end, step)
    return indexing.index(x, tuple(key))


def _positions(x: Value, count: int, *bounds: Any) -> Value:
    """Returns the positions that a slice with a run-time step keeps of `count` elements."""
    start, end, step = (functions.as_dtype(as_value(x.graph, n, "int64"), "int64") for n in bounds)
    backward = functions.as_dtype(step < 0, "int64")
    first = sizes.clamped_bound(start, count, 0, count - backward)
    stop = sizes.clamped_bound(end, count, -backward, count - backward)
    return sizes.arange(functions.minimum(first, count - backward), stop, step)


@converts("Split")
def _split(call: OnnxCall) -> tuple[Value, ...]:
    """Converts Split. Without `split`, the parts are equally long, but the last may be shorter."""
    dim = call.get("axis", 0)
    count = len(call.node.output)
    size = call.x.shape[dim]
    edges = [smaller(part * ceil_div(size, count), size) for part in range(count + 1)]
    even_sizes = [end - start for start, end in pairwise(edges)]
    return shapes.split(call.x, call.sizes("split", 1, 0, edges[1]) or even_sizes, dim)


TORCH_PAD_MODES = {"reflect": "reflect", "edge": "replicate", "wrap": "circular"}


@converts("Pad")
def _pad(call: OnnxCall) -> Value:
    """Converts Pad, whose `pads` lists every axis's start and then every end. Negatives crop."""
    x = call.x
    amounts = call.sizes("pads", 1, None, hint=2)
    dims = call.get("axes", range(x.ndim), 3)
    pairs = [(0, 0)] * x.ndim
    for number, dim in enumerate(dims):
        pairs[dim] = amounts[number], amounts[number + len(dims)]
    mode = arguments.choice("mode", call.get("mode", "constant"), ("constant", *TORCH_PAD_MODES))
    if mode == "constant" and (isinstance(call[2], Value) or has_sizes(call[2])):
        is_inside = _pad_with_constant(
            shapes.expand(x.graph.constant(1, "bool"), x.shape), pairs, 0
        )
        fill = shapes.reshape(as_data(x.graph, call[2]), ())
        return functions.where(is_inside, _pad_with_constant(x, pairs, 0), fill)
    if mode == "constant":
        return _pad_with_constant(x, pairs, np.ravel(call.get("value", 0, 2) or 0)[0])
    return _pad_from_input(x, pairs, mode)


def _crops_and_extensions(pairs: PadPairs) -> tuple[PadPairs, PadPairs]:
    """Splits padding into its negative part and its positive part."""
    crops = [(smaller(before, 0), smaller(after, 0)) for before, after in pairs]
    extensions = [(larger(before, 0), larger(after, 0)) for before, after in pairs]
    return crops, extensions


def _pad_with_constant(x: Value, pairs: PadPairs, value: Any) -> Value:
    crops, extensions = _crops_and_extensions(pairs)
    is_late = not names_in(tuple(crops)).isdisjoint(x.graph._late_sizes)
    lefts = (size + sum(crop) for size, crop in zip(x.shape, crops, strict=True))
    if any(not can_prove(left >= 0) if is_late else can_prove(left < 0) for left in lefts):
        # One end's crop may reach into the other's padding, which a single pad op refuses.
        x = shapes.pad(x, torch_pad_list(extensions), value=value)
        pairs = crops
    return shapes.pad(x, torch_pad_list(pairs), value=value)


def _may_reflect_cropped_elements(
    size: int, crop: tuple[int, int], extension: tuple[int, int]
) -> bool:
    """Tells whether a single reflection at one end may reach what the other end crops."""
    if crop == (0, 0) or extension == (0, 0):
        return False
    width = larger(*extension)
    stays_in_what_is_left = can_prove(width < size + sum(crop))
    reflects_twice = can_prove(width >= size)
    return not stays_in_what_is_left and not reflects_twice


def _pad_from_input(x: Value, pairs: PadPairs, mode: str) -> Value:
    """Pads in a mode that copies elements of x.

    Unlike torch, ONNX crops first, and then reflects or wraps as many times as it takes.
    """
    crops, extensions = _crops_and_extensions(pairs)
    first_pads, first_mode = list(crops), "constant"
    for dim, size in enumerate(x.shape):
        if mode == "reflect" and _may_reflect_cropped_elements(size, crops[dim], extensions[dim]):
            # ONNX's runtimes refuse this, but torch exports it. So it means what it does in torch,
            # which reflects the whole axis. Wherever both give a result, they agree.
            first_pads[dim], first_mode = pairs[dim], "reflect"
            extensions[dim] = (0, 0)
    x = shapes.pad(x, torch_pad_list(first_pads), first_mode)
    axes = zip(extensions, x.shape, strict=True)
    if all(is_dynamic(*pair, size) or max(pair) < size for pair, size in axes):
        return shapes.pad(x, torch_pad_list(extensions), TORCH_PAD_MODES[mode])
    # The pad op goes round only once, so wider padding reads through a table of positions.
    for dim, pair in enumerate(extensions):
        if any(pair):
            takes.check_table(x.shape[dim] + sum(pair))
            positions = np.pad(np.arange(x.shape[dim]), pair, cast(Any, mode))
            x = indexing.index_select(x, dim, positions)
    return x


@converts("DepthToSpace")
def _depth_to_space(call: OnnxCall) -> Value:
    """Converts DepthToSpace. Mode CRD is torch's order; in DCR, the channel varies fastest."""
    n, c, h, w = call.x.shape
    block = call.need("blocksize")
    if call.get("mode", "DCR") == "CRD":
        return shapes.pixel_shuffle(call.x, block)
    blocks = shapes.reshape(call.x, (n, block, block, c // block**2, h, w))
    interleaved = shapes.permute(blocks, (0, 3, 4, 1, 5, 2))
    return shapes.reshape(interleaved, (n, c // block**2, h * block, w * block))


@converts("SpaceToDepth")
def _space_to_depth(call: OnnxCall) -> Value:
    """Converts SpaceToDepth, the inverse of DepthToSpace in the same mode."""
    n, c, h, w = call.x.shape
    block = call.need("blocksize")
    if call.get("mode", "DCR") == "CRD":
        return shapes.pixel_unshuffle(call.x, block)
    interleaved = shapes.reshape(call.x, (n, c, h // block, block, w // block, block))
    blocks = shapes.permute(interleaved, (0, 3, 5, 1, 2, 4))
    return shapes.reshape(blocks, (n, c * block**2, h // block, w // block))
