"""Converters for the ONNX ops that move elements and compute nothing."""

from __future__ import annotations

import math
from functools import reduce
from itertools import pairwise
from typing import Any, cast

import numpy as np

from tinyconv.errors import UnsupportedError
from tinyconv.frontends import arguments
from tinyconv.frontends.builder import indexing, shapes
from tinyconv.frontends.builder.graph import Value
from tinyconv.frontends.onnx.call import OnnxCall, converts
from tinyconv.frontends.onnx.windows import pad_pairs
from tinyconv.ir.ops.elementwise import broadcast_shape
from tinyconv.ir.ops.requirements import equal
from tinyconv.ir.sizes import can_prove, ceil_div, is_dynamic, larger, smaller


@converts("Reshape")
def _reshape(call: OnnxCall) -> Value:
    sizes = enumerate(call.need("shape", 1))
    return shapes.reshape(
        call.x, [n if n or call.get("allowzero") else call.x.shape[i] for i, n in sizes]
    )


@converts("Flatten")
def _flatten(call: OnnxCall) -> Value:
    shape, dim = call.x.shape, call.get("axis", 1)
    return shapes.reshape(call.x, (math.prod(shape[:dim]), math.prod(shape[dim:])))


@converts("Unsqueeze")
def _unsqueeze(call: OnnxCall) -> Value:
    new = arguments.integers("axes", call.need("axes", 1))
    return reduce(shapes.unsqueeze, arguments.axes(new, call.x.ndim + len(new)), call.x)


@converts("Squeeze")
def _squeeze(call: OnnxCall) -> Value:
    x, dims = call.x, call.get("axes", None, 1)
    if dims is None:
        return shapes.squeeze(x)
    dims = arguments.axes(dims, x.ndim)
    for dim in dims:
        x.graph.require(equal(x.shape[dim], 1), f"axis {dim} is squeezed, so it must be 1 long")
    return shapes.reshape(x, [size for dim, size in enumerate(x.shape) if dim not in dims])


converts("Transpose")(
    lambda call: shapes.permute(call.x, call.get("perm") or range(call.x.ndim)[::-1])
)
converts("Concat")(lambda call: shapes.concat(call.inputs, call.need("axis")))
converts("Expand")(
    lambda call: shapes.expand(call.x, broadcast_shape(call.x.shape, tuple(call.need("shape", 1))))
)
converts("Gather")(
    lambda call: indexing.index_select(
        call.x,
        call.get("axis", 0),
        call[1] if isinstance(call[1], Value) or call[1].ndim else call[1].item(),
    )
)
converts("GatherElements")(lambda call: indexing.gather(call.x, call.get("axis", 0), call[1]))
converts("Tile")(lambda call: shapes.repeat(call.x, call.need("repeats", 1)))


def _coordinates(call: OnnxCall) -> tuple[Any, ...]:
    if call.get("batch_dims") or call.get("reduction", "none") != "none":
        raise UnsupportedError("batch_dims and reduction are not supported")
    return tuple(call[1][..., number] for number in range(call[1].shape[-1]))


converts("GatherND")(lambda call: indexing.index(call.x, _coordinates(call)))
converts("ScatterND")(lambda call: indexing.assign(call.x, _coordinates(call), call[2]))


@converts("ScatterElements")
def _scatter_elements(call: OnnxCall) -> Value:
    if call.get("reduction", "none") != "none":
        raise UnsupportedError("a reduction is not supported")
    return indexing.assign(
        call.x, indexing.along_axis(call[1], call.get("axis", 0), call.x), call[2]
    )


@converts("Slice")
def _slice(call: OnnxCall) -> Value:
    starts, ends = call.need("starts", 1), call.need("ends", 2)
    dims, steps = call.get("axes", range(len(starts)), 3), call.get("steps", [1] * len(starts), 4)
    key = [slice(None)] * call.x.ndim
    for dim, start, end, step in zip(dims, starts, ends, steps, strict=True):
        key[dim] = slice(start if step > 0 else larger(start, -call.x.shape[dim]), end, step)
    return indexing.index(call.x, tuple(key))


@converts("Split")
def _split(call: OnnxCall) -> tuple[Value, ...]:
    dim, count = call.get("axis", 0), len(call.node.output)
    size = call.x.shape[dim]
    ends = [smaller(part * ceil_div(size, count), size) for part in range(count + 1)]
    even = [end - start for start, end in pairwise(ends)]
    return shapes.split(call.x, call.get("split", even, 1), dim)


@converts("Pad")
def _pad(call: OnnxCall) -> Value:
    x, amounts = call.x, call.need("pads", 1)
    pairs = [(0, 0)] * x.ndim
    for number, dim in enumerate(dims := call.get("axes", range(x.ndim), 3)):
        pairs[dim] = amounts[number], amounts[number + len(dims)]
    mode = arguments.choice(
        "mode", call.get("mode", "constant"), ("constant", "reflect", "edge", "wrap")
    )
    crops = [(smaller(before, 0), smaller(after, 0)) for before, after in pairs]
    added = [(larger(before, 0), larger(after, 0)) for before, after in pairs]
    if mode == "constant":
        value = np.ravel(call.get("value", 0, 2) or 0)[0]
        if any(can_prove(size + a + b < 0) for size, (a, b) in zip(x.shape, crops, strict=True)):
            # One end's crop reaches into the other's padding, which torch refuses.
            x, pairs = shapes.pad(x, pad_pairs(added), value=value), crops
        return shapes.pad(x, pad_pairs(pairs), value=value)
    # Unlike torch, ONNX crops first, and goes round as often as it takes.
    x, pairs = shapes.pad(x, pad_pairs(crops)), added
    if all(
        is_dynamic(*pair, size) or max(pair) < size
        for pair, size in zip(pairs, x.shape, strict=True)
    ):
        return shapes.pad(
            x, pad_pairs(pairs), {"edge": "replicate", "wrap": "circular"}.get(mode, mode)
        )
    for dim, pair in enumerate(pairs):
        if any(pair):
            indexing.check_table(x.shape[dim] + sum(pair))
            cells = np.pad(np.arange(x.shape[dim]), pair, cast(Any, mode))
            x = indexing.index_select(x, dim, cells)
    return x


@converts("DepthToSpace")
def _depth_to_space(call: OnnxCall) -> Value:
    (n, c, h, w), r = call.x.shape, call.need("blocksize")
    if call.get("mode", "DCR") == "CRD":
        return shapes.pixel_shuffle(call.x, r)
    moved = shapes.permute(shapes.reshape(call.x, (n, r, r, c // r**2, h, w)), (0, 3, 4, 1, 5, 2))
    return shapes.reshape(moved, (n, c // r**2, h * r, w * r))


@converts("SpaceToDepth")
def _space_to_depth(call: OnnxCall) -> Value:
    (n, c, h, w), r = call.x.shape, call.need("blocksize")
    if call.get("mode", "DCR") == "CRD":
        return shapes.pixel_unshuffle(call.x, r)
    moved = shapes.permute(shapes.reshape(call.x, (n, c, h // r, r, w // r, r)), (0, 3, 5, 1, 2, 4))
    return shapes.reshape(moved, (n, c * r**2, h // r, w // r))
