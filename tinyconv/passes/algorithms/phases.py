"""Views a strided or long convolution as a dense and short one with more channels, for Winograd.

    y[w] += x[c, 2*w + k] * weight[c, k]            k < 7
        ->    y[w] += x[c, 2*(w + t) + q] * weight[c, 2*t + q]    t < 4, with (c, q) as channels

Each remainder q of the stride is a *phase*. Where that still leaves too many taps, each *chunk* of
them is another set of channels. Taps past the kernel's end have weights of zero.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from tinyconv.ir import ops
from tinyconv.ir.expr import Load, select
from tinyconv.ir.formula import Formula
from tinyconv.ir.graph import Node
from tinyconv.ir.index import Guard, Index, Var, unflatten, within
from tinyconv.ir.sizes import ceil_div
from tinyconv.passes.algorithms.geometry import Geometry, Window
from tinyconv.passes.graph.rewriter import Rewriter

# With at least so many channels, those vary fastest among the new ones. With fewer the phases do,
# as the elements of an image lie in memory.
LEAST_INNER_CHANNELS = 8


class Phases(Geometry):
    """A convolution's geometry, made dense along each axis that the op's Winograd tile spans.

    `c`, `taps`, `windows` and `weight` are those of the dense convolution. `given_weight` and
    `weight_shape` are those of the original one.
    """

    def __init__(self, rewriter: Rewriter, node: Node, op: ops.Conv) -> None:
        super().__init__(rewriter, node, op)
        self.given_weight = self.weight
        self.chunks = [1] * len(self.windows)  # how many each axis has
        self.phases = [1] * len(self.windows)
        for dim, taps in enumerate(op.dense_taps(self.weight_shape)):
            if op.tile[dim] > 1:
                w = self.windows[dim]
                self.chunks[dim] = ceil_div(w.tap.extent, taps * w.stride)
                self.phases[dim] = w.stride
                self.windows[dim] = replace(w, tap=Var(w.tap.name, taps), stride=1)
        self.taps = tuple(w.tap for w in self.windows)

        # A dense channel stands for an original one, and for a chunk and a phase on each axis.
        channels = self.c.extent
        counts = [count for pair in zip(self.chunks, self.phases, strict=True) for count in pair]
        self.c = Var(self.c.name, channels * math.prod(counts))
        if channels < LEAST_INNER_CHANNELS:
            channel, *parts = unflatten(self.c, [channels, *counts])
        else:
            *parts, channel = unflatten(self.c, [*counts, channels])
        self.channel = self.g * channels + channel  # of the original input

        self.firsts = []  # on each axis, the original tap under the first dense one
        for dim, tap in enumerate(self.taps):
            chunk, phase = parts[2 * dim], parts[2 * dim + 1]
            self.firsts.append(self.phases[dim] * tap.extent * chunk + phase)
        dense = zip(self.phases, self.taps, self.firsts, strict=True)
        # These index the original filter, for a dense channel and tap.
        self.in_filter = (channel, *(phases * tap + first for phases, tap, first in dense))
        if self.c.extent != channels and isinstance(node.op, ops.Conv):
            self.weight = self._dense_weight()

    def _dense_weight(self) -> Node:
        o = Var("o", self.shape[1])
        element = self.rewriter.read(self.given_weight, "weight")[o, *self.in_filter]
        value = select(within(element.indices, element.buffer.shape), element, 0.0)
        return self.rewriter.compute("regroup", Formula((o, self.c, *self.taps), value))

    @property
    def is_real(self) -> Guard:
        """Gives the condition that a channel and a tap stand for a given weight, not a zero."""
        return within(self.in_filter, self.weight_shape[1:])

    def real_taps(self, window: Window) -> int:
        """Counts the first taps of a window that are real in every channel, but at least one."""
        dim = self.windows.index(window)
        in_shortest_phase = self.weight_shape[2 + dim] // self.phases[dim]
        return max(in_shortest_phase - (self.chunks[dim] - 1) * window.tap.extent, 1)

    def element(self, positions: Sequence[Var | Index]) -> Load:
        """Reads the original input, at positions in the dense convolution's padded input."""
        geometry = zip(self.windows, self.phases, positions, self.firsts, strict=True)
        at = (phases * p + w.dilation * first - w.before for w, phases, p, first in geometry)
        return self.rewriter.read(self.x, "x")[self.n, self.channel, *at]
