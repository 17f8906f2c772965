"""Rewrites each transposed convolution as ordinary ones, gathers and contractions.

    %y = conv_transpose(%x, %w, stride=(2,), algorithm='subpixel')
        ->    %even = conv(%x, <taps 2, 0 of %w>)
              %odd = conv(%x, <tap 1 of %w>)
              %y = insert_slices: y[2*w] = even[w], y[2*w + 1] = odd[w]

Input element i times tap k goes to the output position stride*i + dilation*k - before. The outputs
whose positions leave the same remainder by the stride are a *phase*, and all meet the same taps.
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
from tinyconv.ir.index import Index, IndexLike, index, unflatten, within
from tinyconv.ir.ops.movement import Pads
from tinyconv.ir.sizes import ceil_div, larger, smaller, upper_bound
from tinyconv.ir.types import AxisRange, length, span
from tinyconv.passes.algorithms.geometry import Geometry, Window
from tinyconv.passes.graph.padding import UNPADDED
from tinyconv.passes.graph.rewriter import Rewriter, rewrite


def _weight(conv: Geometry, taps: Sequence[IndexLike]) -> Load:
    return conv.rewriter.read(conv.weight, "weight")[conv.input_channel, conv.o, *taps]


def _as_conv_weight(conv: Geometry, extra: Axes, kernel: Axes, taps: Sequence[IndexLike]) -> Node:
    """Regroups the weights for an ordinary convolution, whose kernel has the axes `kernel`.

    Its output channels run over (g, *extra, o). `taps` index the original kernel, in terms of
    `extra` and `kernel`.
    """
    outputs = (conv.g, *extra, conv.o)
    gather = Formula((*outputs, conv.c, *kernel), _weight(conv, taps))
    shape = (math.prod(extents(outputs)), conv.c.extent, *extents(kernel))
    regrouped = conv.rewriter.compute("regroup", gather)
    return conv.rewriter.add(ops.Reshape(shape), regrouped, part="weight")


def _dense(conv: Geometry, pads: Pads | None, dilation: Sequence[int], algorithm: str) -> ops.Conv:
    """Returns a convolution with a stride of 1 and the layer's groups."""
    ones = (1,) * len(dilation)
    pads = pads or ((0, 0),) * len(dilation)
    return ops.Conv(ones, pads, tuple(dilation), conv.g.extent, algorithm=algorithm, bits=conv.bits)


def zero_insert(conv: Geometry) -> Node:
    """Spreads the input out with zeros, pads or crops it, and convolves with the flipped kernel."""
    rewriter = conv.rewriter
    windows = conv.windows
    sizes = [(w.size - 1) * w.stride + 1 for w in windows]
    axes = tensor_axes((*conv.x.type.shape[:2], *sizes))
    n, c, *at = axes
    steps = list(zip(at, (w.stride for w in windows), strict=True))
    element = rewriter.read(conv.x, "x")[n, c, *(i // s for i, s in steps)]
    spread = Formula(axes, select([i % s < 1 for i, s in steps], element, 0.0))

    pads = []
    for w, size in zip(windows, sizes, strict=True):
        reach = w.dilation * (w.tap.extent - 1)
        pads.append((reach - w.before, w.position.extent + w.before - size))
    # Extend before cropping: a crop can be wider than the spread input alone.
    x = rewriter.compute("spread", spread)
    for limit in (larger, smaller):
        amounts = tuple((limit(before, 0), limit(after, 0)) for before, after in pads)
        if any(map(any, amounts)):
            x = rewriter.add(ops.Pad(UNPADDED + amounts), x)

    weight = _as_conv_weight(conv, (), conv.taps, conv.taps)
    flipped = rewriter.add(ops.Flip(tuple(range(2, len(axes)))), weight)
    op = _dense(conv, None, [w.dilation for w in windows], "direct")
    return rewriter.add(op, x, flipped, *conv.bias)


def _gather_taps(
    conv: Geometry, kind: str, term: Callable[[list[Index]], Expr], over: Axes
) -> Node:
    """Finishes the layer by summing `term` over the taps that land on an input element.

    `term` gets that element's position. An output position is stride*step + phase, so which taps
    land depends on the phase alone.
    """
    windows = conv.windows
    phases = spatial_axes([min(w.stride, upper_bound(w.position.extent)) for w in windows], "r")
    steps = spatial_axes([ceil_div(w.position.extent, w.stride) for w in windows])
    positions = [w.stride * q + r for w, q, r in zip(windows, steps, phases, strict=True)]
    spread = [
        (p + w.before - w.dilation * w.tap, w.stride)
        for p, w in zip(positions, windows, strict=True)
    ]
    value = term([i // stride for i, stride in spread])
    source = loads(value)[0]  # The first load of a term is the one at those positions.
    lands = [i % stride < 1 for i, stride in spread]
    value = select([*lands, *within(source.indices, source.buffer.shape)], value, 0.0)
    axes = (*conv.leading, conv.o, *phases, *steps)
    return conv.place(
        conv.rewriter.compute(kind, Formula(axes, value, over, "add")), axes, positions
    )


def direct(conv: Geometry) -> Node:
    """Spells out the definition, with an axis for the phases of the outputs."""
    x, weight = conv.rewriter.read(conv.x, "x"), _weight(conv, conv.taps)

    def term(at: list[Index]) -> Expr:
        return widened(x[conv.n, conv.input_channel, *at]) * widened(weight)

    return _gather_taps(conv, "direct", term, (conv.c, *conv.taps))


def gemm_col2im(conv: Geometry) -> Node:
    """Multiplies every input element by every tap, then lets each output gather its products."""
    single = spatial_axes([1] * len(conv.taps), "single_")
    weight = _as_conv_weight(conv, conv.taps, single, conv.taps)
    op = _dense(conv, None, extents(single), "direct")
    cols = conv.rewriter.read(conv.rewriter.add(op, conv.x, weight, part="gemm"), "cols")
    row = counter((conv.g, *conv.taps, conv.o))
    return _gather_taps(conv, "col2im", lambda at: cols[conv.n, row, *at], conv.taps)


def _tap_spacing(window: Window) -> int:
    """Returns the distance in the kernel from one tap of a phase to its next."""
    return window.stride // math.gcd(window.stride, window.dilation)


@dataclass(frozen=True)
class _PhaseGroup:
    """Describes the phases along one axis whose first tap is in `firsts`.

    They have equally many taps, so one ordinary convolution can compute them all.
    """

    window: Window
    firsts: range

    @property
    def spacing(self) -> int:
        return _tap_spacing(self.window)

    @property
    def taps(self) -> int:
        """Counts the taps of each phase."""
        return ceil_div(self.window.tap.extent - self.firsts[0], self.spacing)

    @property
    def dilation(self) -> int:
        """Gives the dilation of that convolution."""
        return self.window.dilation * self.spacing // self.window.stride

    @property
    def steps(self) -> AxisRange:
        """Gives the input positions whose product with a first tap can land in the result."""
        w = self.window
        low = ceil_div(w.before - w.dilation * self.firsts[-1], w.stride)
        end = ceil_div(w.before + w.position.extent - w.dilation * self.firsts[0], w.stride)
        return span(low, 1, end - low)

    @property
    def pads(self) -> tuple[int, int]:
        """Gives the padding with which that convolution has one output for each of `steps`."""
        start, end = self.steps.start, self.steps.start + length(self.steps)
        return self.dilation * (self.taps - 1) - start, end - self.window.size


def _phase_groups(window: Window, shared: bool) -> list[_PhaseGroup]:
    """Lists the phases of an axis one by one or, if `shared`, in groups with as many taps."""
    count = min(_tap_spacing(window), window.tap.extent)
    singles = [_PhaseGroup(window, range(first, first + 1)) for first in range(count)]
    if not shared:
        return singles
    runs = (list(run) for _, run in groupby(singles, lambda phase: phase.taps))
    return [_PhaseGroup(window, range(run[0].firsts.start, run[-1].firsts.stop)) for run in runs]


def subpixel(conv: Geometry, shared: bool, algorithm: str) -> Node:
    """Runs one dense convolution for each output phase, and interleaves the results.

    With `shared`, phases with equally many taps are extra output channels of one convolution. That
    reads the input once for all of them, but computes a border that is cropped again.
    """
    per_axis = [_phase_groups(window, shared) for window in conv.windows]
    results = []
    slices = []
    for group in product(*per_axis):
        if not all(length(p.steps) for p in group):
            continue
        phases = spatial_axes([len(p.firsts) for p in group], "r")
        kernel = spatial_axes([p.taps for p in group], "k")
        taps = [  # They come last one first, since a convolution does not flip its kernel.
            p.firsts.start + r + p.spacing * (p.taps - 1 - k)
            for p, r, k in zip(group, phases, kernel, strict=True)
        ]
        # Winograd's algorithm does not apply to a phase with one tap.
        chosen = "direct" if algorithm == "winograd" and max(extents(kernel)) == 1 else algorithm
        op = _dense(conv, tuple(p.pads for p in group), [p.dilation for p in group], chosen)
        weight = _as_conv_weight(conv, phases, kernel, taps)
        results.append(conv.rewriter.add(op, conv.x, weight, part="phase"))

        axes = tensor_axes(results[-1].type.shape)
        n, channel, *steps = axes
        g, *rs, o = unflatten(channel, extents((conv.g, *phases, conv.o)))
        at = (
            w.stride * (step + p.steps.start) + w.dilation * (r + p.firsts.start) - w.before
            for w, p, step, r in zip(conv.windows, group, steps, rs, strict=True)
        )
        slices.append(ops.SliceMap(axes, (index(n), g * conv.o.extent + o, *at)))

    if not slices:
        return conv.add_bias(conv.rewriter.constant(np.zeros(conv.shape, conv.dtype), "zero"))
    # Where there are fewer phases with taps than the stride, the other outputs are zero.
    gaps = any(axis[-1].firsts.stop < axis[-1].window.stride for axis in per_axis)
    return conv.add_bias(
        conv.rewriter.add(ops.InsertSlices(conv.shape, tuple(slices), gaps), *results)
    )


def _lower(rewriter: Rewriter, node: Node) -> Node | None:
    op = node.op
    if not isinstance(op, ops.ConvTranspose):
        return None
    conv = Geometry(rewriter, node, op)
    if op.algorithm == "subpixel":
        return subpixel(conv, op.shared_window, op.phase_algorithm)
    algorithms = {"zero_insert": zero_insert, "direct": direct, "gemm_col2im": gemm_col2im}
    return algorithms[op.algorithm](conv)


def lower_transposed(network: Network) -> Network:
    """Lowers each transposed convolution by the algorithm that the planner chose."""
    return rewrite(network, _lower)
