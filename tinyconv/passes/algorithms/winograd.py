"""Rewrites a convolution by Winograd's algorithm, as small linear maps around one contraction.

    pad -> input map along each axis -> contraction at each point -> output map along each axis

The weights go through a map of their own. A *spectrum* is what the maps make of an input or a
weight. `toom_cook.py` derives the matrices, and `tile_axes.py` names the axes.

Each axis has its own tile. One with a tile of 1 keeps its taps in the contraction, and a dilated
one is a dense convolution on each of its interleaved sub-grids. `safeguards.py` takes over the
tiles of floats that the maps would spoil.

Bytes go through maps of integers, in int16. Their sums may wrap round in int32, since the last step
divides exactly: it multiplies by the inverse of the odd factor, modulo 2**32, and shifts.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from fractions import Fraction
from typing import NamedTuple, TypeVar

import numpy as np

from tinyconv.ir import ops
from tinyconv.ir.dtypes import FLOATS, DType, limits
from tinyconv.ir.evaluate import Array
from tinyconv.ir.expr import Convert, Expr, Load, apply, select, widened
from tinyconv.ir.formula import Axes, Formula, extents
from tinyconv.ir.graph import Node
from tinyconv.ir.index import IndexLike, Var, index, within
from tinyconv.passes.algorithms.geometry import Geometry, StagedWeight
from tinyconv.passes.algorithms.phases import Phases
from tinyconv.passes.algorithms.safeguards import safeguard_tiles
from tinyconv.passes.algorithms.tile_axes import TiledAxis
from tinyconv.passes.algorithms.toom_cook import (
    WHOLE_POINTS,
    Matrix,
    gain,
    whole_matrices,
)

T = TypeVar("T")


def _weighted_sum(terms: Sequence[tuple[float, Expr]]) -> Expr:
    """Sums factor * value over some terms, with no multiplication for a factor of 1 or -1."""
    # Starting from a term with a factor of 1 saves one multiplication.
    (first_factor, first), *rest = sorted(terms, key=lambda term: term[0] != 1)
    total = first if first_factor == 1 else first * first_factor
    for factor, value in rest:
        if factor == 1:
            total += value
        elif factor == -1:
            total -= value
        else:
            total += value * factor
    return total


def _ratio(first: Fraction, second: Fraction) -> float:
    """Returns `float(first / second)`, without the slow step of reducing the quotient."""
    return first.numerator * second.denominator / (first.denominator * second.numerator)


def _linear_map(
    row: Var, matrix: Matrix, values: list[Expr], groups: Sequence[Sequence[int]]
) -> Expr:
    """Returns `matrix[row] @ values` as one expression.

    `groups` partitions the columns. Each group is summed first, in a form that is the same in all
    the rows that only scale it, so those rows share that sum.
    """
    results = []
    for coefficients in matrix:
        parts = []
        for group in groups:
            if used := [column for column in group if coefficients[column]]:
                scale = coefficients[used[-1]]
                terms = [(_ratio(coefficients[column], scale), values[column]) for column in used]
                parts.append((float(scale), _weighted_sum(terms)))
        results.append(_weighted_sum(parts))
    # The loop over `row` is unrolled later, which resolves these selects.
    chosen = results.pop()
    for number in reversed(range(len(results))):
        chosen = select([row <= number], results[number], chosen)
    return chosen


def _map_dtype(conv: Geometry) -> DType:
    """Returns the dtype in which the input's and the weight's maps compute."""
    return "int16" if conv.dtype == "int32" else conv.dtype


def _as(x: Expr, dtype: DType) -> Expr:
    return x if x.dtype == dtype else Convert(x, dtype)


def is_exact(tiles: Sequence[tuple[int, int]], bits: int) -> bool:
    """Tells whether the algorithm can run on bytes and int8 weights without overflow.

    `tiles` has the outputs and the taps on each axis, and the true sums have at most `bits` bits.
    """
    if any(m + r - 1 not in WHOLE_POINTS for m, r in tiles):
        return False
    maps = [whole_matrices(*tile) for tile in tiles]
    largest_input = limits("uint8")[1] * math.prod(gain(m.input) for m in maps)
    largest_weight = -limits("int8")[0] * math.prod(gain(m.weight) for m in maps)
    # The odd part of the divisor is undone modulo 2**32, so only its power of two needs room.
    largest_sum = _power_of_two_in(math.prod(m.divisor for m in maps)) << bits
    return max(largest_input, largest_weight) <= limits("int16")[1] and largest_sum <= 2**31


def _power_of_two_in(number: int) -> int:
    """Returns the largest power of two that divides a number."""
    return number & -number


def _divided(sums: Expr, divisor: int) -> Expr:
    """Divides int32 sums by a number that divides them exactly, even if they have wrapped round."""
    even = _power_of_two_in(divisor)
    inverse = pow(divisor // even, -1, 2**32)
    if inverse >= 2**31:  # It is written as an int32.
        inverse -= 2**32
    if inverse != 1:
        sums *= inverse
    return apply("shift_right", sums, even.bit_length() - 1)


def _transform_weights(conv: Geometry, tiled: Sequence[TiledAxis], kept: Axes) -> Node:
    """Maps the weights along all tiled axes at once, in a node that can be prepacked."""
    points = [axis.point for axis in tiled]
    taps = [axis.window.tap for axis in tiled]
    joint: Array = np.ones(())
    for axis in tiled:
        joint = np.kron(joint, np.array(axis.maps.weight, np.float64))
    table = joint.reshape(extents([*points, *taps])).astype(_map_dtype(conv))
    # In this contraction the kernel is the input, and the matrix plays the weights.
    matrix = conv.rewriter.read(conv.rewriter.constant(table, "weight_map"), "weight")
    kernel = conv.rewriter.read(conv.weight, "x")[conv.output_channel, conv.c, *conv.taps]
    axes = (*points, conv.g, conv.o, conv.c, *kept)
    formula = Formula(axes, _as(kernel, matrix.dtype) * matrix[*points, *taps], tuple(taps), "add")
    return conv.rewriter.compute("weight_transform", formula)


class AxisMap(NamedTuple):
    """A small matrix to apply along one axis."""

    consumed: Var  # the axis that its columns run over
    produced: Var  # the axis that its rows run over
    matrix: Matrix
    groups: Sequence[Sequence[int]]  # as for `_linear_map`


def by_parity(count: int) -> list[range]:
    """Groups the columns into even and odd ones, for `_linear_map`.

    The rows of opposite points differ only in the sign of their odd part.
    """
    return [range(0, count, 2), range(1, count, 2)]


def _stage(conv: Geometry, kind: str, at: Axes, value: Expr, small: Sequence[Var] = ()) -> Node:
    """Adds a staged node with the axes `at`, of which the `small` ones are unrolled."""
    unrolled = tuple(var.name for var in small)
    return conv.rewriter.compute(kind, Formula(at, value), staged=True, unrolled=unrolled)


def apply_maps(
    conv: Geometry,
    kind: str,
    data: Node,
    leading: Axes,
    maps: Sequence[AxisMap],
    divisor: int | None = None,
) -> tuple[Node, Axes]:
    """Adds a stage for each map in turn, and returns the last with its axes.

    The mapped axes come right after `leading`. The last stage also divides by `divisor`, exactly.
    """
    assert isinstance(data.op, ops.Compute)
    axes = data.op.definition.axes
    small = [axis_map.consumed for axis_map in maps]
    rest = [axis for axis in axes if axis not in (*leading, *small)]
    for number, (consumed, produced, matrix, groups) in enumerate(maps):
        element = conv.rewriter.read(data, "x")[axes]
        values: list[Expr] = [element.at({consumed: step}) for step in range(consumed.extent)]
        value = _linear_map(produced, matrix, values, groups)
        if divisor is not None and number == len(maps) - 1:
            value = _divided(value, divisor)
        small[number] = produced
        axes = (*leading, *small, *rest)
        data = _stage(conv, kind, axes, value, small)
    return data, axes


def _joined(parts: Iterable[Sequence[T]]) -> tuple[T, ...]:
    return tuple(item for part in parts for item in part)


def padded_input(conv: Geometry, axes: Sequence[TiledAxis]) -> Node:
    """Copies the input with its channels last, and with zeros around it up to whole tiles."""
    element = conv.element([axis.padded for axis in axes])
    inside = within(element.indices, element.buffer.shape)
    padded = select(inside, _as(element, _map_dtype(conv)), 0.0)
    return _stage(conv, "padded", (*conv.leading, *(axis.padded for axis in axes), conv.c), padded)


def input_spectrum(conv: Geometry, axes: Sequence[TiledAxis], padded: Node) -> Load:
    """Adds a stage that maps the padded input along each tiled axis, and reads the last stage.

    The load is at a point of a tile on those axes, and under a tap on the others.
    """
    data = padded
    points: list[Var] = []
    # For each spatial axis, these are the variables that `data` has. Tiles replace its positions.
    space: dict[TiledAxis, Axes] = {axis: (axis.padded,) for axis in axes}
    for axis in (axis for axis in axes if axis.is_tiled):
        x = conv.rewriter.read(data, "x")
        values: list[Expr] = []
        for offset in range(axis.point.extent):
            at: dict[TiledAxis, Sequence[IndexLike]] = {**space, axis: [axis.position(offset)]}
            values.append(x[*conv.leading, *points, *_joined(at.values()), conv.c])
        value = _linear_map(axis.point, axis.maps.input, values, by_parity(len(values)))
        points.append(axis.point)
        space[axis] = axis.tiles
        stage_axes = (*conv.leading, *points, *_joined(space.values()), conv.c)
        data = _stage(conv, "spectrum", stage_axes, value, points)

    positions: list[IndexLike] = []
    for axis in axes:
        positions += axis.tiles if axis.is_tiled else [axis.under_tap]
    return conv.rewriter.read(data, "x")[*conv.leading, *points, *positions, conv.c]


def _weight_spectrum(
    conv: Geometry, tiled: Sequence[TiledAxis], kept: Axes, staged: StagedWeight | None
) -> Load:
    """Adds the weight's maps, and reads the result at a point.

    Given a `staged` copy, each task maps the weights that it needs. `kept` are the taps of the
    untiled axes.
    """
    if staged is None:
        weight = conv.rewriter.read(_transform_weights(conv, tiled, kept), "weight")
        return weight[*(axis.point for axis in tiled), conv.g, conv.o, conv.c, *kept]
    maps = []
    for axis in tiled:
        tap = axis.window.tap
        step = 1 if index(tap) in staged.at else -1
        matrix = [row[::step] for row in axis.maps.weight]
        maps.append(AxisMap(tap, axis.point, matrix, by_parity(tap.extent)))
    data, at = apply_maps(conv, "filters", staged.copy, (conv.g,), maps)
    backwards = {k: k.extent - 1 - k for k in kept if index(k) not in staged.at}
    return conv.rewriter.read(data, "weight")[at].at(backwards)


def winograd(conv: Phases, tile: Sequence[int], staged_weights: bool, is_safe: bool) -> Node:
    """Lowers a convolution, with `tile` outputs in a tile on each axis."""
    is_whole = conv.dtype == "int32"
    axes = [TiledAxis(w, outputs, is_whole) for w, outputs in zip(conv.windows, tile, strict=True)]
    tiled = [axis for axis in axes if axis.is_tiled]
    kept = tuple(axis.window.tap for axis in axes if not axis.is_tiled)

    padded = padded_input(conv, axes)
    spectrum = input_spectrum(conv, axes, padded)
    source = conv.rewriter.source(spectrum)
    staged = conv.staged_weight() if staged_weights else None
    weight = _weight_spectrum(conv, tiled, kept, staged)
    conv.rewriter.read(source, "x")  # The weight's stages took that name for their own operands.

    tiles = _joined(axis.tiles for axis in axes)
    at = (*conv.leading, *(axis.point for axis in tiled), *tiles, conv.o)
    formula = Formula(at, widened(spectrum) * widened(weight), (conv.c, *kept), "add")
    sums = conv.rewriter.compute("gemm", formula)

    maps = [AxisMap(a.point, a.offset, a.maps.output, a.maps.mirrored) for a in tiled]
    divisor = math.prod(axis.maps.divisor for axis in tiled) if is_whole else None
    data, at = apply_maps(conv, "tiles", sums, conv.leading, maps, divisor)
    if is_safe and conv.dtype in FLOATS:
        data = safeguard_tiles(conv, axes, padded, data, at, staged)
    return conv.place(data, at, [axis.in_result for axis in axes])
