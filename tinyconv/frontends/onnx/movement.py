"""Converters for the ONNX ops that move elements and compute nothing."""

from __future__ import annotations

import math
from functools import reduce
from itertools import pairwise
from typing import Any, cast

import numpy as np

from tinyconv.frontends import arguments
from tinyconv.frontends.builder import indexing, shapes, takes
from tinyconv.frontends.builder.broadcasting import joint_shape
from tinyconv.frontends.builder.graph import Value
from tinyconv.frontends.onnx.call import OnnxCall, converts
from tinyconv.frontends.onnx.windows import PadPairs, torch_pad_list
from tinyconv.ir.ops.requirements import equal
from tinyconv.ir.sizes import can_prove, ceil_div, is_dynamic, larger, smaller


@converts("Reshape")
def _reshape(call: OnnxCall) -> Value:
    """Converts Reshape, where a 0 copies the input's size unless `allowzero` is set."""
    sizes = call.need("shape", 1)
    x = call.x
    if not call.get("allowzero"):
        sizes = [size or call.x.shape[dim] for dim, size in enumerate(sizes)]
    return shapes.reshape(x, sizes)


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
    return shapes.expand(call.x, joint_shape(call.x.shape, tuple(call.need("shape", 1))))


@converts("Gather")
def _gather(call: OnnxCall) -> Value:
    indices = call[1]
    if not isinstance(indices, Value) and indices.ndim == 0:
        indices = indices.item()
    return indexing.index_select(call.x, call.get("axis", 0), indices)


converts("Concat")(lambda call: shapes.concat(call.inputs, call.need("axis")))
converts("GatherElements")(lambda call: indexing.gather(call.x, call.get("axis", 0), call[1]))
converts("Tile")(lambda call: shapes.repeat(call.x, call.need("repeats", 1)))


@converts("Slice")
def _slice(call: OnnxCall) -> Value:
    starts = call.need("starts", 1)
    ends = call.need("ends", 2)
    dims = call.get("axes", range(len(starts)), 3)
    steps = call.get("steps", [1] * len(starts), 4)
    key = [slice(None)] * call.x.ndim
    for dim, start, end, step in zip(dims, starts, ends, steps, strict=True):
        if step <= 0:  # ONNX clamps the start to the first element, where Python would take none.
            start = larger(start, -call.x.shape[dim])
        key[dim] = slice(start, end, step)
    return indexing.index(call.x, tuple(key))


@converts("Split")
def _split(call: OnnxCall) -> tuple[Value, ...]:
    """Converts Split. Without `split`, the parts are equally long, but the last may be shorter."""
    dim = call.get("axis", 0)
    count = len(call.node.output)
    size = call.x.shape[dim]
    edges = [smaller(part * ceil_div(size, count), size) for part in range(count + 1)]
    even_sizes = [end - start for start, end in pairwise(edges)]
    return shapes.split(call.x, call.get("split", even_sizes, 1), dim)


TORCH_PAD_MODES = {"reflect": "reflect", "edge": "replicate", "wrap": "circular"}


@converts("Pad")
def _pad(call: OnnxCall) -> Value:
    """Converts Pad, whose `pads` lists every axis's start and then every end. Negatives crop."""
    x = call.x
    amounts = call.need("pads", 1)
    dims = call.get("axes", range(x.ndim), 3)
    pairs = [(0, 0)] * x.ndim
    for number, dim in enumerate(dims):
        pairs[dim] = amounts[number], amounts[number + len(dims)]
    mode = arguments.choice("mode", call.get("mode", "constant"), ("constant", *TORCH_PAD_MODES))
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
    if any(can_prove(size + sum(crop) < 0) for size, crop in zip(x.shape, crops, strict=True)):
        # One end's crop reaches into the other's padding, which a single pad op refuses.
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
