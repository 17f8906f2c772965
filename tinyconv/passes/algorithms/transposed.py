"""Rewrites each transposed convolution as ordinary ones, gathers and contractions.

    %y = conv_transpose(%x, %w, stride=(2,), algorithm='subpixel')
        ->    %even = conv(%x, <taps 2, 0 of %w>)
              %odd = conv(%x, <tap 1 of %w>)
              %y = assemble: y[2*w] = even[w], y[2*w + 1] = odd[w]

Input cell i meets tap k at the output cell stride*i + dilation*k - before.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import groupby, product

import numpy as np

from tinyconv.ir import ops
from tinyconv.ir.expr import Expr, Load, loads, select, widened
from tinyconv.ir.formula import Axes, Formula, counter, extents, spatial_axes, tensor_axes
from tinyconv.ir.graph import Network, Node
from tinyconv.ir.index import Index, IndexLike, ceil_div, unflatten, within
from tinyconv.ir.ops.movement import Pads
from tinyconv.ir.sizes import larger, smaller, upper_bound
from tinyconv.ir.types import Cells, length, span
from tinyconv.passes.algorithms.geometry import Geometry, Window
from tinyconv.passes.graph.padding import UNPADDED
from tinyconv.passes.graph.rewriter import Rewriter, rewrite


def _weight(conv: Geometry, taps: Sequence[IndexLike]) -> Load:
    return conv.rewriter.read(conv.weight, "weight")[conv.input_channel, conv.o, *taps]


def _as_conv_weight(conv: Geometry, extra: Axes, kernel: Axes, taps: Sequence[IndexLike]) -> Node:
    """Weights in a convolution's order, whose output channels run over (g, *extra, o)."""
    outputs = (conv.g, *extra, conv.o)
    gather = Formula((*outputs, conv.c, *kernel), _weight(conv, taps))
    shape = (math.prod(extents(outputs)), conv.c.extent, *extents(kernel))
    regrouped = conv.rewriter.compute("regroup", gather)
    return conv.rewriter.add(ops.Reshape(shape), regrouped, part="weight")


def _dense(conv: Geometry, pads: Pads | None, dilation: Sequence[int], algorithm: str) -> ops.Conv:
    ones = (1,) * len(dilation)
    pads = pads or ((0, 0),) * len(dilation)
    return ops.Conv(ones, pads, tuple(dilation), conv.g.extent, algorithm=algorithm, bits=conv.bits)


def zero_insert(conv: Geometry) -> Node:
    """Spread the input out with zeros, pad or crop it, and convolve with the flipped kernel."""
    rewriter, windows = conv.rewriter, conv.windows
    sizes = [(w.size - 1) * w.stride + 1 for w in windows]
    n, c, *cells = axes = tensor_axes((*conv.x.type.shape[:2], *sizes))
    steps = list(zip(cells, (w.stride for w in windows), strict=True))
    element = rewriter.read(conv.x, "x")[n, c, *(cell // s for cell, s in steps)]
    spread = Formula(axes, select([cell % s < 1 for cell, s in steps], element, 0.0))

    pads = []
    for w, size in zip(windows, sizes, strict=True):
        reach = w.dilation * (w.tap.extent - 1)
        pads.append((reach - w.before, w.position.extent + w.before - size))
    # Extend before cropping: a crop can be wider than the spread input alone.
    x = rewriter.compute("spread", spread)
    for limit in (larger, smaller):
        amounts = tuple((limit(before, 0), limit(after, 0)) for before, after in pads)
        x = rewriter.add(ops.Pad(UNPADDED + amounts), x) if any(map(any, amounts)) else x

    weight = _as_conv_weight(conv, (), conv.taps, conv.taps)
    flipped = rewriter.add(ops.Flip(tuple(range(2, len(axes)))), weight)
    op = _dense(conv, None, [w.dilation for w in windows], "direct")
    return rewriter.add(op, x, flipped, *conv.bias)


def _gather_taps(
    conv: Geometry, kind: str, term: Callable[[list[Index]], Expr], over: Axes
) -> Node:
    """Sum `term` of the input cell under each tap, for the taps that land on one.

    An output cell is stride*step + phase, so which taps land depends on the phase alone.
    """
    windows = conv.windows
    phases = spatial_axes([min(w.stride, upper_bound(w.position.extent)) for w in windows], "r")
    steps = spatial_axes([ceil_div(w.position.extent, w.stride) for w in windows])
    positions = [w.stride * q + r for w, q, r in zip(windows, steps, phases, strict=True)]
    spread = [
        (p + w.before - w.dilation * w.tap, w.stride)
        for p, w in zip(positions, windows, strict=True)
    ]
    value = term([cell // stride for cell, stride in spread])
    source = loads(value)[0]  # every `term` starts with the cell that it is given
    lands = [cell % stride < 1 for cell, stride in spread]
    value = select([*lands, *within(source.indices, source.buffer.shape)], value, 0.0)
    axes = (*conv.leading, conv.o, *phases, *steps)
    return conv.place(
        conv.rewriter.compute(kind, Formula(axes, value, over, "add")), axes, positions
    )


def direct(conv: Geometry) -> Node:
    x, weight = conv.rewriter.read(conv.x, "x"), _weight(conv, conv.taps)

    def term(cells: list[Index]) -> Expr:
        return widened(x[conv.n, conv.input_channel, *cells]) * widened(weight)

    return _gather_taps(conv, "direct", term, (conv.c, *conv.taps))


def gemm_col2im(conv: Geometry) -> Node:
    """Multiply every input cell by every tap, then let each output gather what lands on it."""
    single = spatial_axes([1] * len(conv.taps), "single_")
    weight = _as_conv_weight(conv, conv.taps, single, conv.taps)
    op = _dense(conv, None, extents(single), "direct")
    cols = conv.rewriter.read(conv.rewriter.add(op, conv.x, weight, part="gemm"), "cols")
    row = counter((conv.g, *conv.taps, conv.o))
    return _gather_taps(conv, "col2im", lambda cells: cols[conv.n, row, *cells], conv.taps)


@dataclass(frozen=True)
class _Phases:
    """On one axis, output phases with equally many taps: those whose first tap is in `firsts`."""

    window: Window
    firsts: range

    @property
    def spacing(self) -> int:
        """From one tap of a phase to its next."""
        return self.window.stride // math.gcd(self.window.stride, self.window.dilation)

    @property
    def taps(self) -> int:
        return ceil_div(self.window.tap.extent - self.firsts[0], self.spacing)

    @property
    def dilation(self) -> int:
        return self.window.dilation * self.spacing // self.window.stride

    @property
    def steps(self) -> Cells:
        """The input cells whose product with a first tap can land in the result."""
        w = self.window
        low = ceil_div(w.before - w.dilation * self.firsts[-1], w.stride)
        end = ceil_div(w.before + w.position.extent - w.dilation * self.firsts[0], w.stride)
        return span(low, 1, end - low)

    @property
    def pads(self) -> tuple[int, int]:
        start, end = self.steps.start, self.steps.start + length(self.steps)
        return self.dilation * (self.taps - 1) - start, end - self.window.size


def _phases(window: Window, shared: bool) -> list[_Phases]:
    count = min(_Phases(window, range(1)).spacing, window.tap.extent)
    singles = [_Phases(window, range(first, first + 1)) for first in range(count)]
    if not shared:
        return singles
    runs = (list(run) for _, run in groupby(singles, lambda phase: phase.taps))
    return [_Phases(window, range(run[0].firsts.start, run[-1].firsts.stop)) for run in runs]


def subpixel(conv: Geometry, shared: bool, algorithm: str) -> Node:
    """One dense convolution for each output phase, interleaved.

    With `shared`, phases with equally many taps are extra output channels of one convolution.
    That reads the input once for all of them, but computes a border that is cropped again.
    """
    per_axis = [_phases(window, shared) for window in conv.windows]
    results, pieces = [], []
    for group in product(*per_axis):
        if not all(length(p.steps) for p in group):
            continue
        phases = spatial_axes([len(p.firsts) for p in group], "r")
        kernel = spatial_axes([p.taps for p in group], "k")
        taps = [
            p.firsts.start + r + p.spacing * (p.taps - 1 - k)
            for p, r, k in zip(group, phases, kernel, strict=True)
        ]
        own = "direct" if algorithm == "winograd" and max(extents(kernel)) == 1 else algorithm
        op = _dense(conv, tuple(p.pads for p in group), [p.dilation for p in group], own)
        weight = _as_conv_weight(conv, phases, kernel, taps)
        results.append(conv.rewriter.add(op, conv.x, weight, part="phase"))

        n, channel, *steps = axes = tensor_axes(results[-1].type.shape)
        g, *rs, o = unflatten(channel, extents((conv.g, *phases, conv.o)))
        cells = (
            w.stride * (step + p.steps.start) + w.dilation * (r + p.firsts.start) - w.before
            for w, p, step, r in zip(conv.windows, group, steps, rs, strict=True)
        )
        pieces.append(ops.SliceMap(axes, (n + 0, g * conv.o.extent + o, *cells)))

    if not pieces:
        return conv.add_bias(conv.rewriter.constant(np.zeros(conv.shape, conv.dtype), "zero"))
    gaps = any(axis[-1].firsts.stop < axis[-1].window.stride for axis in per_axis)
    return conv.add_bias(
        conv.rewriter.add(ops.InsertSlices(conv.shape, tuple(pieces), gaps), *results)
    )


def _lower(rewriter: Rewriter, node: Node) -> Node | None:
    if not isinstance(op := node.op, ops.ConvTranspose):
        return None
    conv = Geometry(rewriter, node, op)
    if op.algorithm == "subpixel":
        return subpixel(conv, op.shared_window, op.phase_algorithm)
    algorithms = {"zero_insert": zero_insert, "direct": direct, "gemm_col2im": gemm_col2im}
    return algorithms[op.algorithm](conv)


def lower_transposed(network: Network) -> Network:
    return rewrite(network, _lower)
