"""Finds the results that Winograd's algorithm would spoil, and takes those from the definition.

    %tiles = <the output map>    ->    %unsafe = <whether a window is faint beside its tile>
                                       %exact = [h, u, o] += x[4*h + u + k, c] * weight[c, k, o]
                                       %safe = where(%unsafe, %exact, %tiles)

The maps mix a whole tile, so an output's rounding error follows the largest value in its tile, even
one outside its own window. That is harmless only while all the windows hold values of like size.
The measure of size is energy, the sum of squares. It is not finite if any value is not, or if the
maps could overflow.

The CPU's schedule computes the second operand of each `where` only where it is taken.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from functools import reduce
from itertools import product
from operator import add

import numpy as np

from tinyconv.ir import ops
from tinyconv.ir.expr import Cast, Expr, Load, apply, select, substitute
from tinyconv.ir.formula import Axes, Formula, extents
from tinyconv.ir.graph import Binding, Node
from tinyconv.ir.index import Condition, IndexLike, Var, ceil_div, clamp
from tinyconv.passes.algorithms.phases import Phases
from tinyconv.passes.algorithms.tile_axes import Axis
from tinyconv.passes.graph.filters import MOST_ZEROS, STEPS_IN_A_UNIT

MOST_ENERGY_RATIO = 1024.0  # rounding errors then grow at most 32 times
SAMPLED_CHANNELS = 8  # in and out, of weights that come with the call


def _stage(conv: Phases, kind: str, axes: Axes, value: Expr, over: Axes = ()) -> Load:
    """Adds a stage of the safeguard, and gives its element at `axes`."""
    formula = Formula(axes, value, over, "add" if over else None)
    node = conv.rewriter.compute(kind, formula, staged=True, safeguard=True)
    return conv.rewriter.read(node, kind)[axes]


def _choose(conv: Phases, is_unsafe: Expr, exact: Load, fast: Load, axes: Axes) -> Node:
    formula = Formula(axes, apply("where", is_unsafe, exact, fast))
    return conv.rewriter.compute("safe", formula, safeguard=True)


def _is_faint(part: Expr, whole: Expr) -> Expr:
    """Whether one energy is lost in the rounding of another. It is not if both are 0."""
    limit = part * MOST_ENERGY_RATIO + float(np.finfo(whole.dtype).tiny)
    return apply("xor", apply("lt", whole, limit), True)


class _Tiles:
    """The stages that judge each tile of the input."""

    def __init__(self, conv: Phases, axes: Sequence[Axis], padded: Node) -> None:
        self.conv, self.axes, self.padded = conv, axes, padded
        self.tiled = [axis for axis in axes if axis.outputs > 1]
        self.tiles = (*conv.leading, *(var for axis in axes for var in axis.tiles))
        self.points = tuple(axis.point for axis in self.tiled)
        self.terms = (*(axis.window.tap for axis in axes if axis not in self.tiled), conv.c)
        # A window is measured without the taps that only fill up a phase or a chunk.
        self.taps = [Var(a.window.tap.name, conv.real_taps(a.window)) for a in self.tiled]
        last = {a.window.tap: tap.extent - 1 for a, tap in zip(self.tiled, self.taps, strict=True)}
        self.is_real = [condition.substitute(last) for condition in conv.is_real]

    def square(self, offsets: Iterable[IndexLike]) -> Expr:
        """Squares the cell at these offsets from a tile's first."""
        at = dict(zip(self.tiled, offsets, strict=True))
        cells = (axis.cell(at[axis]) if axis in at else axis.under_tap for axis in self.axes)
        x = self.conv.rewriter.read(self.padded, "x")[*self.conv.leading, *cells, self.conv.c]
        return x * x

    def exists(self, offsets: Iterable[IndexLike]) -> list[Condition]:
        """Whether the output at these offsets lies inside the result."""
        pairs = zip(self.tiled, offsets, strict=True)
        return [axis.cell(offset) < axis.window.position.extent for axis, offset in pairs]

    def probes(self) -> tuple[Axes, Load, list[Condition]]:
        """Gives the energy of a few pixels, one of which lies in each window, and which exist."""
        pairs = list(zip(self.tiled, self.taps, strict=True))
        probes = tuple(Var(f"q{a.name}", ceil_div(a.outputs, tap.extent)) for a, tap in pairs)
        firsts = [tap.extent * probe for tap, probe in zip(self.taps, probes, strict=True)]
        shared = (
            clamp(first + tap.extent - 1, 0, axis.outputs - 1)
            for first, (axis, tap) in zip(firsts, pairs, strict=True)
        )
        square = select(self.is_real, self.square(shared), 0.0)
        energy = _stage(self.conv, "probes", self.tiles + probes, square, self.terms)
        return probes, energy, self.exists(firsts)

    def windows(self) -> tuple[Axes, Load, list[Condition]]:
        """Gives the energy of each window, and which exist."""
        square = select(self.is_real, self.square(self.points), 0.0)
        pixel = _stage(self.conv, "pixels", self.tiles + self.points, square, self.terms)
        offsets = tuple(axis.offset for axis in self.tiled)
        under = {a.point: a.offset + tap for a, tap in zip(self.tiled, self.taps, strict=True)}
        energy = _stage(self.conv, "windows", self.tiles + offsets, pixel.at(under), (*self.taps,))
        return offsets, energy, self.exists(offsets)

    def is_unsafe(self) -> Load:
        """The probes clear nearly every tile, so only the others have their windows measured."""
        whole = _stage(
            self.conv, "energy", self.tiles, self.square(self.points), self.points + self.terms
        )

        def count_faint(kind: str, parts: Axes, energy: Load, exists: list[Condition]) -> Load:
            term = select(exists, Cast(_is_faint(energy, whole), "int32"), 0)
            return _stage(self.conv, kind, self.tiles, term, parts)

        doubts = count_faint("faint_probes", *self.probes())
        faint = count_faint("faint_windows", *self.windows())
        return _stage(self.conv, "unsafe", self.tiles, apply("where", _any(doubts), faint, 0))


def _any(count: Expr) -> Expr:
    return apply("lt", 0, count)


def _at_its_source(conv: Phases, at: Sequence[IndexLike]) -> Load:
    """Reads the given weight through the views before it, so that no call has to store those."""
    rewriter, node = conv.rewriter, conv.given_weight
    while len(node.inputs) == 1 and not isinstance(node.op, ops.InsertSlices):
        (source,) = rewriter.operands(node)
        view = node.op.formula_for(source.type)
        if view.combine or not isinstance(view.value, Load):
            break
        node, at = source, view.value.at(dict(zip(view.axes, at, strict=True))).indices
    return rewriter.read(node, "weight")[*at]


def _is_designed(conv: Phases) -> Expr:
    """Does what `find_designed_filters` does for constants, on a sample of a call's weights."""
    filters, channels, *kernel = conv.weight_shape
    sample = (
        Var("o", min(filters, SAMPLED_CHANNELS)),
        Var("c", min(channels, SAMPLED_CHANNELS)),
        *(Var(tap.name, size) for tap, size in zip(conv.taps, kernel, strict=True)),
    )
    steps = _at_its_source(conv, sample) * float(STEPS_IN_A_UNIT)

    def count(kind: str, holds: Expr) -> Load:
        return _stage(conv, kind, (), Cast(holds, "int32"), sample)

    is_fine = apply("ne", apply("rint", steps), steps)
    negative = count("negative", apply("and", is_fine, apply("lt", steps, 0)))
    positive = count("positive", apply("and", is_fine, apply("lt", 0, steps)))
    most_zeros = int(MOST_ZEROS * math.prod(extents(sample)))
    is_sparse = apply("lt", most_zeros, count("zeros", apply("eq", steps, 0)))
    return apply("or", is_sparse, apply("eq", apply("min", negative, positive), 0))


def safeguard_tiles(conv: Phases, axes: Sequence[Axis], padded: Node, fast: Node, at: Axes) -> Node:
    """Gives the tiles of a convolution, of which `fast` has Winograd's on the axes `at`."""
    rewriter = conv.rewriter
    is_unsafe = _any(_Tiles(conv, axes, padded).is_unsafe())
    if rewriter.old.bindings[rewriter.current.inputs[1]] == Binding.INPUT:
        is_unsafe = apply("or", is_unsafe, _is_designed(conv))
        weight = _at_its_source(conv, (conv.output_channel, *conv.in_filter))
    else:
        order = (conv.g, conv.c, *conv.taps, conv.o)
        cell = rewriter.read(conv.weight, "weight")[conv.output_channel, conv.c, *conv.taps]
        weight = rewriter.read(rewriter.compute("plain", Formula(order, cell)), "weight")[order]
    x = rewriter.read(padded, "x")[*conv.leading, *(axis.under_tap for axis in axes), conv.c]
    exact = _stage(conv, "exact", at, select(conv.is_real, x * weight, 0.0), (conv.c, *conv.taps))
    return _choose(conv, is_unsafe, exact, rewriter.read(fast, "x")[at], at)


def _each(steps: Mapping[Var, int]) -> list[dict[Var, int]]:
    return [dict(zip(steps, at, strict=True)) for at in product(*map(range, steps.values()))]


def safeguard_taps(
    conv: Phases, tiled: Sequence[Axis], sums: Node, fast: Node, definition: Formula
) -> Node:
    """Gives a weight gradient, of which `fast` has Winograd's, mapped from the points' `sums`.

    Its window is the whole signal, so the test is on the result: a filter is unsafe if its taps are
    faint beside the sums, which have then cancelled. They do where a cotangent masks huge values.
    """
    assert isinstance(sums.op, ops.Compute)
    rewriter, at = conv.rewriter, definition.axes
    exact = _stage(conv, "exact", at, definition.value, definition.over)
    total, tap = rewriter.read(sums, "sums")[sums.op.definition.axes], rewriter.read(fast, "x")[at]

    taps = _each({axis.window.tap: conv.real_taps(axis.window) for axis in tiled})
    found = reduce(add, (substitute(tap * tap, step) for step in taps))

    # These factors make the two energies equal on random data.
    points = _each({axis.point: axis.point.extent for axis in tiled})
    share = len(taps) * math.prod(extents([axis.offset for axis in tiled])) / len(points)
    terms = []
    for step in points:
        gain = math.prod(axis.maps.gradient_gain(step[axis.point]) for axis in tiled)
        terms.append(substitute(total * total, step) * (share / gain))
    return _choose(conv, _is_faint(found, reduce(add, terms)), exact, tap, at)
