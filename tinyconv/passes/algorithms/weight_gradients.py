"""Rewrites the gradient of a convolution's weights as a contraction over the batch and the pixels.

    %dw = weight_gradient(%x, %dy, part=64)
        ->    %dw.direct = [part, c, k, o] += x[c, 64*part + w + k] * dy[o, 64*part + w]
              %dw.parts = [c, k, o] += x[part, c, k, o]
              %dw = insert_slices: dw[o, c, k] = parts[c, k, o]

The cotangent plays the weights. A long sum goes in parts, so that threads divide the pixels as in
the layers around it. Winograd's form is the convolution's with two of its three maps transposed.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from tinyconv.ir import ops
from tinyconv.ir.expr import select, substitute
from tinyconv.ir.formula import Axes, Formula, extents
from tinyconv.ir.graph import Node
from tinyconv.ir.index import IndexLike, Var, index, within
from tinyconv.ir.sizes import ceil_div, is_dynamic, size_hint
from tinyconv.passes.algorithms.geometry import Geometry
from tinyconv.passes.algorithms.phases import Phases
from tinyconv.passes.algorithms.safeguards import safeguard_taps
from tinyconv.passes.algorithms.tile_axes import TiledAxis
from tinyconv.passes.algorithms.toom_cook import Matrix
from tinyconv.passes.algorithms.winograd import (
    AxisMap,
    apply_maps,
    by_parity,
    input_spectrum,
    padded_input,
)

# With so many times more input than output channels, vectors are better along the input's.
THIN = 8


def _part_sizes(steps: Sequence[int], terms: int) -> list[int]:
    """Returns how many steps one part takes of the outermost axes of a sum, to have about `terms`.

    `steps` are the extents of all the axes, and each size divides its own. If `terms` is 0, there
    is just one part.
    """
    sizes = []
    for number, extent in enumerate(steps):
        inner = size_hint(math.prod(steps[number + 1 :]))  # the terms of one step
        if not terms or inner * size_hint(extent) < 2 * terms:
            break  # What is left would make fewer than two parts.
        divisors = (n for n in range(1, 2 * terms) if n == 1 or extent % n == 0)
        size = min(divisors, key=lambda n: abs(math.log(n * inner / terms)))
        if 4 * size * inner < terms:
            break  # Even the best divisor gives parts that are far too short.
        sizes.append(size)
    return sizes


def _fill_last_part(conv: Geometry, units: Sequence[int], terms: int) -> None:
    """Lengthens the dynamic axes of a gradient's sum, so that they divide as their hints do.

    The sum takes so many `units` of each spatial axis in one step. Its operands are then read past
    their ends, where they must be zeros.
    """
    axes, units = [conv.n, *conv.positions], [1, *units]
    steps = list(map(ceil_div, extents(axes), units))
    for number, size in enumerate(_part_sizes(list(map(size_hint, steps)), terms)):
        if size > 1 and is_dynamic(steps[number]):
            filled = ceil_div(steps[number], size) * size * units[number]
            axes[number] = replace(axes[number], extent=filled)
    conv.n, conv.positions = axes[0], tuple(axes[1:])
    conv.windows = [replace(w, position=p) for w, p in zip(conv.windows, axes[1:], strict=True)]


def _in_parts(formula: Formula, terms: int) -> tuple[Formula, Axes]:
    """Splits a sum into partial sums of about `terms` terms each, as Halide's `rfactor` does.

    Returns the new formula, and its new first axes, which count the parts.
    """
    over = list(formula.over)
    parts: list[Var] = []
    splits: dict[Var, IndexLike] = {}
    for number, size in enumerate(_part_sizes(extents(formula.over), terms)):
        axis = over[number]
        parts.append(Var(f"{axis.name}part", axis.extent // size))
        over[number] = Var(axis.name, size)
        splits[axis] = parts[-1] * size + over[number]
    value = substitute(formula.value, splits)
    return Formula((*parts, *formula.axes), value, tuple(over), "add"), tuple(parts)


def _place(conv: Geometry, sums: Node, axes: Axes, parts: Axes, at: Sequence[IndexLike]) -> Node:
    """Adds up the parts, if any, and writes each sum to the element `at` of its filter."""
    if parts:
        term = conv.rewriter.read(sums, "x")[axes]
        axes = axes[len(parts) :]
        sums = conv.rewriter.compute("parts", Formula(axes, term, parts, "add"))
    to_weight = ops.SliceMap(axes, tuple(map(index, (conv.output_channel, *at))))
    return conv.rewriter.add(ops.InsertSlices(conv.weight_shape, (to_weight,)), sums)


def direct(conv: Geometry, op: ops.WeightGradient) -> Node:
    """Lowers a weight gradient as its definition. `conv.weight` is the cotangent."""
    rewriter = conv.rewriter
    if op.staged_weights:
        _fill_last_part(conv, [1] * len(conv.windows), op.part)
    over = (conv.n, *conv.positions)
    dy = rewriter.read(conv.weight, "weight")[conv.n, conv.output_channel, *conv.positions]
    if op.staged_weights:
        axes = (conv.g, *over, conv.o)
        filled = select(within(dy.indices, dy.buffer.shape), dy, 0.0)
        copy = rewriter.compute("packed", Formula(axes, filled), staged=True)
        dy = rewriter.read(copy, "weight")[axes]
    inside, x = conv.under_tap()
    is_thin = conv.shape[1] < conv.c.extent // THIN
    axes = (conv.g, conv.o, *conv.taps, conv.c) if is_thin else (conv.c, *conv.taps, conv.g, conv.o)
    formula, parts = _in_parts(Formula(axes, select(inside, x * dy, 0.0), over, "add"), op.part)
    sums = rewriter.compute("direct", formula)
    return _place(conv, sums, formula.axes, parts, (conv.c, *conv.taps))


def _transposed(matrix: Matrix) -> Matrix:
    return [list(column) for column in zip(*matrix, strict=True)]


def _tiled_axes(conv: Geometry, axes: Sequence[TiledAxis]) -> Axes:
    """Returns the axes of a cotangent that is cut into tiles, in the order of its elements."""
    spatial = []
    for axis in axes:
        tile, *sub_grid = axis.tiles
        spatial += [tile, axis.offset, *sub_grid] if axis.is_tiled else [tile]
    return (*conv.leading, *spatial, conv.o)


def winograd(conv: Phases, op: ops.WeightGradient, is_safe: bool) -> Node:
    """Lowers a weight gradient by Winograd's algorithm. `conv.weight` is the cotangent."""
    rewriter = conv.rewriter
    units = [m * w.dilation if m > 1 else 1 for w, m in zip(conv.windows, op.tile, strict=True)]
    _fill_last_part(conv, units, op.part)
    axes = [TiledAxis(w, m, is_whole=False) for w, m in zip(conv.windows, op.tile, strict=True)]
    tiled = [axis for axis in axes if axis.is_tiled]
    groups = conv.leading[1:]

    # The cotangent is cut into tiles, and goes backwards through the output's map.
    positions = [axis.in_result for axis in axes]
    dy = rewriter.read(conv.weight, "weight")[conv.n, conv.output_channel, *positions]
    by_tile = _tiled_axes(conv, axes)
    inside = within(dy.indices, dy.buffer.shape)
    copy = rewriter.compute("packed", Formula(by_tile, select(inside, dy, 0.0)), staged=True)
    maps = [
        AxisMap(a.offset, a.point, _transposed(a.maps.output), by_parity(a.outputs)) for a in tiled
    ]
    spectrum, at = apply_maps(conv, "cotangents", copy, conv.leading, maps)

    # At each point, its product with the input's spectrum is summed over all tiles.
    padded = padded_input(conv, axes)
    product = input_spectrum(conv, axes, padded) * rewriter.read(spectrum, "weight")[at]
    kept = (axis.window.tap for axis in axes if not axis.is_tiled)
    sum_axes = (*groups, *(axis.point for axis in tiled), *kept, conv.c, conv.o)
    over = (conv.n, *(var for axis in axes for var in axis.tiles))
    formula, parts = _in_parts(Formula(sum_axes, product, over, "add"), op.part)
    sums = rewriter.compute("gemm", formula)

    # The sums go backwards through the weight's map.
    maps = [
        AxisMap(a.point, a.window.tap, _transposed(a.maps.weight), a.maps.mirrored) for a in tiled
    ]
    taps, at = apply_maps(conv, "taps", sums, (*parts, *groups), maps)
    if not is_safe:
        return _place(conv, taps, at, parts, conv.in_filter)

    # The safeguard needs the definition, split into the same parts.
    x = rewriter.read(padded, "x")[*conv.leading, *(axis.under_tap for axis in axes), conv.c]
    term = select(inside, x * rewriter.read(copy, "weight")[by_tile], 0.0)
    plain, _ = _in_parts(Formula(at[len(parts) :], term, over, "add"), op.part)
    definition = replace(plain, over=(*plain.over, *(axis.offset for axis in tiled)))
    taps = safeguard_taps(conv, tiled, sums, taps, definition)
    return _place(conv, taps, at, parts, conv.in_filter)
