"""`grid_sample`: reads an image at places that a value gives."""

from __future__ import annotations

from functools import reduce
from itertools import product
from typing import Any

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
CUBIC_A = -0.75


def _brought_inside(place: Value, size: int, padding: str, align_corners: bool) -> Value:
    if padding == "reflection":
        low, width = (0.0, larger(size - 1, 1)) if align_corners else (-0.5, size)
        place = (width - abs(abs(place - low) % (2 * width) - width)) + low
    if padding == "zeros":
        return place
    # On either border the place has no gradient, as in torch. `minimum` would give it half.
    return functions.where(place >= size - 1, size - 1, functions.relu(place))


def _taps(place: Value, mode: str) -> list[tuple[Value, Any]]:
    """Whole places, and their weights."""
    if mode == "nearest":
        return [(logic.round(place), None)]
    first = logic.floor(place)
    t, a = place - first, CUBIC_A
    if mode == "linear":
        return [(first, 1 - t), (first + 1, t)]
    near = [((a + 2) * d - (a + 3)) * d * d + 1 for d in (t, 1 - t)]
    far = [((a * d - 5 * a) * d + 8 * a) * d - 4 * a for d in (t + 1, 2 - t)]
    return [(first + n, weight) for n, weight in enumerate([far[0], *near, far[1]], -1)]


def grid_sample(
    x: Operand,
    grid: Operand,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: bool | None = False,
    *,
    name: str | None = None,
) -> Value:
    """x at the places in `grid`, which run from -1 to 1 and name the last axis first."""
    with building("grid_sample", name, x=x, grid=grid) as (step, values):
        dtype, aligned = values[0].dtype, bool(align_corners)
        x, grid = promote(step, values, "float32" if dtype in FLOATS else "float64")
        mode = arguments.choice("mode", mode, ("nearest", "linear", "cubic", *MODES))
        mode = MODES.get(mode, mode)
        if mode == "nearest" and dtype not in FLOATS:
            x, (grid,) = values[0], promote(step, values[1:], "float32")
        padding = arguments.choice("padding_mode", padding_mode, ("zeros", "border", "reflection"))
        if x.ndim < 3 or (grid.ndim, grid.shape[-1]) != (x.ndim, x.ndim - 2):
            raise GraphError(
                f"x has shape {x.shape} and the grid {grid.shape}; "
                "they must be (batch, channels, *size) and (batch, *places, rank)"
            )
        batch = agreed([x.shape[0], grid.shape[0]], "x and the grid must have the same batch")
        axes = []
        for number, size in zip(reversed(range(x.ndim - 2)), x.shape[2:], strict=True):
            place = shapes.unsqueeze(shapes.select(grid, -1, number), 1) + 1
            place = place / 2 * (size - 1) if aligned else (place * size - 1) / 2
            place = place if mode == "cubic" else _brought_inside(place, size, padding, aligned)
            taps = []
            for cell, weight in _taps(place, mode):
                cell = _brought_inside(cell, size, padding, aligned) if mode == "cubic" else cell
                taps.append((functions.cast(cell, "int64"), (cell >= 0) & (cell < size), weight))
            axes.append(taps)
        shape, follows = (batch, x.shape[1], *grid.shape[1:-1]), (0, 1, *[None] * len(axes))
        terms = []
        for corner in product(*axes):
            cells, insides, weights = zip(*corner, strict=True)
            term = step.add(ops.Gather(shape, follows, False, False), x, *cells, part="corner")
            term = functions.where(reduce(logic.bitwise_and, insides), term, 0)
            terms.append(term if mode == "nearest" else term * reduce(functions.mul, weights))
        total = reduce(functions.add, terms)
        if dtype not in FLOATS and total.dtype in FLOATS:
            total = logic.truncated(total, dtype)
        return step.finish(functions.like(total, dtype))
