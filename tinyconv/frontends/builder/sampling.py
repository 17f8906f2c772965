"""Builds `grid_sample`, which reads an image at coordinates that another value gives.

It has no op of its own. Along each axis a coordinate becomes one, two or four *taps*: the pixels
around it, with their weights. Each combination of taps is a gather, and the result is their
weighted sum.
"""

from __future__ import annotations

from functools import reduce
from itertools import product
from typing import Any, NamedTuple

from tinyconv.errors import GraphError
from tinyconv.frontends import arguments
from tinyconv.frontends.builder import functions, logic, shapes
from tinyconv.frontends.builder.graph import Operand, Value
from tinyconv.frontends.builder.operands import building, promote
from tinyconv.ir import ops
from tinyconv.ir.dtypes import FLOATS
from tinyconv.ir.ops.requirements import agreed
from tinyconv.ir.sizes import larger

__all__ = ["grid_sample"]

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
