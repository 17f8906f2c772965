"""Rewrites the gradient of a convolution's weights as a contraction over the batch and the pixels.

    %dw = weight_gradient(%x, %dy, part=64)
        ->    %dw.direct = [part, c, k, o] += x[c, 64*part + w + k] * dy[o, 64*part + w]
              %dw.parts = [c, k, o] += x[part, c, k, o]
              %dw = assemble: dw[o, c, k] = parts[c, k, o]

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
from tinyconv.ir.sizes import is_dynamic, size_hint
from tinyconv.passes.algorithms.geometry import Geometry
from tinyconv.passes.algorithms.phases import Phases
from tinyconv.passes.algorithms.safeguards import safeguard_taps
from tinyconv.passes.algorithms.tile_axes import Axis
from tinyconv.passes.algorithms.toom_cook import Matrix
from tinyconv.passes.algorithms.winograd import by_parity, input_spectrum, mapped, padded_input


def _in_parts(formula: Formula, terms: int) -> tuple[Formula, Axes]:
    """With new first axes that count parts of about `terms`, which it also gives."""
    over, parts, places = list(formula.over), list[Var](), dict[Var, IndexLike]()
    for number, axis in enumerate(formula.over):
        inner = size_hint(math.prod(extents(over[number + 1 :])))
        if not terms or inner * size_hint(axis.extent) < 2 * terms:
            break
        if is_dynamic(axis.extent) and inner < terms:
            break
        even = (n for n in range(1, 2 * terms) if n == 1 or axis.extent % n == 0)
        size = min(even, key=lambda n: abs(math.log(n * inner / terms)))
        if 4 * size * inner < terms:
            break
        parts.append(Var(f"{axis.name}part", axis.extent // size))
        over[number] = Var(axis.name, size)
        places[axis] = parts[-1] * size + over[number]
    value = substitute(formula.value, places)
    return Formula((*parts, *formula.axes), value, tuple(over), "add"), tuple(parts)


def _place(conv: Geometry, sums: Node, axes: Axes, parts: Axes, at: Sequence[IndexLike]) -> Node:
    if parts:
        term, axes = conv.rewriter.read(sums, "x")[axes], axes[len(parts) :]
        sums = conv.rewriter.compute("parts", Formula(axes, term, parts, "add"))
    piece = ops.SliceMap(axes, tuple(map(index, (conv.output_channel, *at))))
    return conv.rewriter.add(ops.InsertSlices(conv.weight_shape, (piece,)), sums)


def direct(conv: Geometry, op: ops.WeightGradient) -> Node:
    rewriter, over = conv.rewriter, (conv.n, *conv.positions)
    dy = rewriter.read(conv.weight, "weight")[conv.n, conv.output_channel, *conv.positions]
    if op.staged_weights:
        axes = (conv.g, *over, conv.o)
        dy = rewriter.read(rewriter.compute("packed", Formula(axes, dy), True), "weight")[axes]
    inside, x = conv.under_tap()
    # With few output channels, vectors are better along the input's.
    is_thin = conv.shape[1] < conv.c.extent // 8
    axes = (conv.g, conv.o, *conv.taps, conv.c) if is_thin else (conv.c, *conv.taps, conv.g, conv.o)
    formula, parts = _in_parts(Formula(axes, select(inside, x * dy, 0.0), over, "add"), op.part)
    sums = rewriter.compute("direct", formula)
    return _place(conv, sums, formula.axes, parts, (conv.c, *conv.taps))


def _transposed(matrix: Matrix) -> Matrix:
    return [list(column) for column in zip(*matrix, strict=True)]


def winograd(conv: Phases, op: ops.WeightGradient) -> Node:
    rewriter = conv.rewriter
    axes = [Axis(*pair, False) for pair in zip(conv.windows, op.tile, strict=True)]
    tiled = [axis for axis in axes if axis.outputs > 1]
    cells = [a.cell(a.offset) if a in tiled else a.window.position for a in axes]
    dy = rewriter.read(conv.weight, "weight")[conv.n, conv.output_channel, *cells]
    in_order = (v for a in axes for v in (a.tiles[0], *[a.offset] * (a in tiled), *a.tiles[1:]))
    by_tile, inside = (*conv.leading, *in_order, conv.o), within(dy.indices, dy.buffer.shape)
    copy = rewriter.compute("packed", Formula(by_tile, select(inside, dy, 0.0)), True)
    maps = [(a.offset, a.point, _transposed(a.maps.output), by_parity(a.outputs)) for a in tiled]
    spectrum, at = mapped(conv, "cotangents", copy, conv.leading, maps)

    padded = padded_input(conv, axes)
    product = input_spectrum(conv, axes, padded) * rewriter.read(spectrum, "weight")[at]
    kept = (axis.window.tap for axis in axes if axis not in tiled)
    own = (*conv.leading[1:], *(axis.point for axis in tiled), *kept, conv.c, conv.o)
    over = (conv.n, *(var for axis in axes for var in axis.tiles))
    formula, parts = _in_parts(Formula(own, product, over, "add"), op.part)
    back = [(a.point, a.window.tap, _transposed(a.maps.weight), a.maps.mirrored) for a in tiled]
    sums = rewriter.compute("gemm", formula)
    taps, at = mapped(conv, "taps", sums, (*parts, *conv.leading[1:]), back)

    x = rewriter.read(padded, "x")[*conv.leading, *(axis.under_tap for axis in axes), conv.c]
    term = select(inside, x * rewriter.read(copy, "weight")[by_tile], 0.0)
    plain = _in_parts(Formula(at[len(parts) :], term, over, "add"), op.part)[0]
    definition = replace(plain, over=(*plain.over, *(axis.offset for axis in tiled)))
    taps = safeguard_taps(conv, tiled, sums, taps, definition)
    return _place(conv, taps, at, parts, conv.in_filter)
