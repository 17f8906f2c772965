"""Builds `grid_sample` and `deform_conv`, which read an image at coordinates from another value.

Along each axis a coordinate becomes one, two or four *taps*: the pixels around it, with their
weights. A sample is the weighted sum of every combination of taps.
"""

from __future__ import annotations

import math
from functools import reduce
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from tinyconv.errors import GraphError
from tinyconv.frontends import arguments
from tinyconv.frontends.arguments import Ints
from tinyconv.frontends.builder import functions, layers, logic, shapes
from tinyconv.frontends.builder.graph import BuildStep, Operand, Value
from tinyconv.frontends.builder.operands import (
    building,
    check_has_spatial_axes,
    promote,
    without_none,
)
from tinyconv.ir import ops
from tinyconv.ir.dtypes import FLOATS
from tinyconv.ir.ops.requirements import agreed, all_equal
from tinyconv.ir.sizes import is_dynamic, larger
from tinyconv.ir.types import Shape

__all__ = ["deform_conv", "grid_sample"]

MODES = {"bilinear": "linear", "bicubic": "cubic", "trilinear": "linear"}  # torch's names
CUBIC_A = -0.75  # the parameter of Keys' cubic convolution kernel, as torch has it


class _GridTap(NamedTuple):
    """One of the pixels that each sample reads along an axis."""

    pixel: Value  # its index, as int64
    is_inside: Value
    weight: Any  # a `Value`, or None for the nearest pixel


def _brought_inside(place: Value, size: int, padding: str, align_corners: bool) -> Value:
    """Maps a coordinate into the image, by clamping ("border") or by "reflection".

    With "zeros" it stays as it is, and the caller masks what it reads.
    """
    if padding == "reflection":
        low, width = (0.0, larger(size - 1, 1)) if align_corners else (-0.5, size)
        place = (width - abs(abs(place - low) % (2 * width) - width)) + low
    if padding == "zeros":
        return place
    # On either border the place has no gradient, as in torch. `minimum` would give it half.
    return functions.where(place >= size - 1, size - 1, functions.relu(place))


def _neighbours(place: Value, mode: str) -> list[tuple[Value, Any]]:
    """Returns the whole coordinates around `place` that a mode reads, each with its weight."""
    if mode == "nearest":
        return [(logic.round(place), None)]
    first = logic.floor(place)
    t = place - first
    if mode == "linear":
        return [(first, 1 - t), (first + 1, t)]
    a = CUBIC_A  # The kernel has one polynomial for distances up to 1, and another up to 2.
    near = [((a + 2) * d - (a + 3)) * d * d + 1 for d in (t, 1 - t)]
    far = [((a * d - 5 * a) * d + 8 * a) * d - 4 * a for d in (t + 1, 2 - t)]
    weights = {-1: far[0], 0: near[0], 1: near[1], 2: far[1]}
    return [(first + offset, weight) for offset, weight in weights.items()]


def _axis_taps(
    coordinate: Value, size: int, mode: str, padding: str, align_corners: bool
) -> list[_GridTap]:
    """Returns the taps along an axis of `size` pixels, for coordinates from -1 to 1."""
    shifted = coordinate + 1
    place = shifted / 2 * (size - 1) if align_corners else (shifted * size - 1) / 2
    # As in torch, cubic sampling pads each tap, and the other modes pad the coordinate.
    if mode != "cubic":
        place = _brought_inside(place, size, padding, align_corners)
    taps = []
    for pixel, weight in _neighbours(place, mode):
        if mode == "cubic":
            pixel = _brought_inside(pixel, size, padding, align_corners)
        index = functions.cast(pixel, "int64")
        taps.append(_GridTap(index, (pixel >= 0) & (pixel < size), weight))
    return taps


def grid_sample(
    x: Operand,
    grid: Operand,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: bool | None = False,
    *,
    name: str | None = None,
) -> Value:
    """Samples x at the coordinates in `grid`, which run from -1 to 1, as torch does.

    x is (batch, channels, *size), and `grid` is (batch, *result size, rank). Each point names the
    last axis first: (x, y) for an image.

    - `mode` is "nearest", "bilinear" or "bicubic", in any rank.
    - `padding_mode` is "zeros", "border" or "reflection".
    - With `align_corners`, -1 and 1 are the centres of the corner pixels, and not their edges.
    """
    with building("grid_sample", name, x=x, grid=grid) as (step, values):
        dtype = values[0].dtype
        x, grid = promote(step, values, "float32" if dtype in FLOATS else "float64")
        mode = arguments.choice("mode", mode, ("nearest", "linear", "cubic", *MODES))
        mode = MODES.get(mode, mode)
        if mode == "nearest" and dtype not in FLOATS:
            x = values[0]  # Its elements are only copied, so they stay exact integers.
            (grid,) = promote(step, values[1:], "float32")
        padding = arguments.choice("padding_mode", padding_mode, ("zeros", "border", "reflection"))
        rank = x.ndim - 2
        if rank < 1 or grid.ndim != x.ndim or grid.shape[-1] != rank:
            raise GraphError(
                f"x has shape {x.shape} and the grid {grid.shape}; "
                "they must be (batch, channels, *size) and (batch, *places, rank)"
            )
        batch = agreed([x.shape[0], grid.shape[0]], "x and the grid must have the same batch")

        taps_by_axis = []
        for axis, size in enumerate(x.shape[2:]):
            coordinate = shapes.unsqueeze(shapes.select(grid, -1, rank - 1 - axis), 1)
            taps_by_axis.append(_axis_taps(coordinate, size, mode, padding, bool(align_corners)))

        shape = (batch, x.shape[1], *grid.shape[1:-1])
        gather = ops.Gather(shape, follows=(0, 1, *[None] * rank), wraps=False, checked=False)
        terms = []
        for corner in product(*taps_by_axis):
            term = step.add(gather, x, *(tap.pixel for tap in corner), part="corner")
            is_inside = reduce(logic.bitwise_and, (tap.is_inside for tap in corner))
            term = functions.where(is_inside, term, 0)
            if mode != "nearest":
                term *= reduce(functions.mul, (tap.weight for tap in corner))
            terms.append(term)
        total = reduce(functions.add, terms)
        if dtype not in FLOATS and total.dtype in FLOATS:
            total = logic.truncated(total, dtype)
        return step.finish(functions.soft_cast(total, dtype))


def _tap_positions(offset: Value, op: ops.Conv, x: Shape, weight: Shape) -> list[Value]:
    """Returns, for each axis, where each tap of each window reads once it is moved.

    `offset` is (batch, groups, taps, rank, *size), and each result is (batch, groups, *size, taps).
    """
    rank = len(x) - 2
    taps = np.indices(weight[2:]).reshape(rank, -1)
    positions = []
    for axis, (before, _) in enumerate(op.pads(x, weight)):
        windows = shapes.iota(offset.graph, offset.shape[4 + axis], offset.dtype) * op.stride[axis]
        windows = shapes.reshape(windows, (*windows.shape, *[1] * (rank - axis)))
        moved = shapes.permute(shapes.select(offset, 3, axis), (0, 1, *range(3, 3 + rank), 2))
        positions.append(moved + (windows + (taps[axis] * op.dilation[axis] - before)))
    return positions


def _sample_windows(step: BuildStep, x: Value, positions: list[Value], mask: Value | None) -> Value:
    """Samples x linearly at the positions from `_tap_positions`, with zeros around it.

    The result is (batch, channels, *size), with each window's taps in a row on the last axis.
    """
    batch, groups, *size, taps = positions[0].shape
    rank, size = len(size), [*size[:-1], size[-1] * taps]
    group_axes = (groups, x.shape[1] // groups) if groups > 1 else (x.shape[1],)
    table = (batch, *group_axes[:-1], 1, *size, *[1] * rank)

    pixels, masks, weights = [], [], []
    for axis, (position, extent) in enumerate(zip(positions, x.shape[2:], strict=True)):
        position = shapes.reshape(position, table)
        is_upper = np.arange(2).reshape(2, *[1] * (rank - 1 - axis))
        lower = logic.floor(position)
        pixel = lower + is_upper
        pixels.append(functions.cast(pixel, "int64"))
        masks.append(~((pixel < 0) | (pixel >= extent)))  # So a NaN offset gives NaN.
        weights.append(functions.where(is_upper, position - lower, 1 - (position - lower)))
    if mask is not None:
        weights[0] *= shapes.reshape(mask, table)

    terms = (batch, *group_axes, *size, *[2] * rank)
    op = ops.GatherReduce(terms, (*range(1 + len(group_axes)), *[None] * rank), rank)
    source = shapes.as_shape(x, (x.shape[0], *group_axes, *x.shape[2:]))
    samples = step.add(op, source, *pixels, *masks, *weights, part="samples")
    return shapes.as_shape(samples, (batch, x.shape[1], *size))


def deform_conv(
    x: Operand,
    offset: Operand,
    weight: Operand,
    bias: Operand = None,
    stride: Ints = 1,
    padding: Any = 0,
    dilation: Ints = 1,
    mask: Operand = None,
    *,
    name: str | None = None,
) -> Value:
    """Convolves with taps that `offset` moves, as `torchvision.ops.deform_conv2d`, in 1-D to 3-D.

    - `offset` is (batch, offset groups * taps * rank, *result size), with a tap's first axis first.
      Each group of offsets moves the taps of its share of the channels.
    - `mask` is (batch, offset groups * taps, *result size), and scales each tap.
    - `padding` is a number, one for each axis, or (before, after) pairs.

    The shapes say how many groups the weight and the offsets have. Between pixels, x is
    interpolated linearly.
    """
    optional = without_none(bias=bias, mask=mask)
    operands = {"x": x, "offset": offset, "weight": weight, **optional}
    with building("deform_conv", name, **operands) as (step, values):
        dtype = values[0].dtype
        check_has_spatial_axes(values[0])
        given = dict(zip(operands, promote(step, values, "float32"), strict=True))
        x, offset, weight = given["x"], given["offset"], given["weight"]
        rank, kernel = x.ndim - 2, weight.shape[2:]
        if dtype not in FLOATS or weight.ndim != x.ndim or offset.ndim != x.ndim or rank > 3:
            raise GraphError(
                f"x is {dtype} of shape {x.shape}, the offsets {offset.shape} and the weight "
                f"{weight.shape}; they must be floats, all with the same 3 to 5 axes"
            )
        if is_dynamic(x.shape[1], offset.shape[1], *weight.shape) or 0 in weight.shape:
            raise GraphError("the channels and the kernel must have fixed sizes, and not be empty")
        op = ops.Conv(
            arguments.per_axis("stride", stride, rank, 1),
            arguments.padding(padding, rank, ()),
            arguments.per_axis("dilation", dilation, rank, 1),
            groups=max(x.shape[1] // weight.shape[1], 1),
        )
        batch, _, *size = op.shape(x.shape, weight.shape)

        taps = math.prod(kernel)
        groups = max(offset.shape[1] // (taps * rank), 1)
        if x.shape[1] % groups:
            raise GraphError(f"{groups} groups of offsets do not divide {x.shape[1]} channels")
        for role, channels in ("offset", groups * taps * rank), ("mask", groups * taps):
            if role in given:
                shape, wanted = given[role].shape, (batch, channels, *size)
                fits = len(shape) == len(wanted) and all_equal(shape, wanted)
                x.graph.require(fits, f"the {role} has shape {shape}; it must be {wanted}")
        if mask is not None:
            mask = shapes.reshape(given["mask"], (batch, groups, taps, *size))
            mask = shapes.permute(mask, (0, 1, *range(3, 3 + rank), 2))
        offset = shapes.reshape(offset, (batch, groups, taps, rank, *size))
        positions = _tap_positions(offset, op, x.shape, weight.shape)
        samples = _sample_windows(step, x, positions, mask)

        row = (*[1] * (rank - 1), taps)
        weight = shapes.reshape(weight, (*weight.shape[:2], *row))
        y = layers.conv(samples, weight, given.get("bias"), stride=row, groups=op.groups)
        return step.finish(functions.soft_cast(y, dtype))
