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
from typing import NamedTuple

import numpy as np

from tinyconv.ir import ops
from tinyconv.ir.expr import Convert, Expr, Load, apply, select, substitute
from tinyconv.ir.formula import Axes, Formula, extents
from tinyconv.ir.graph import BindingTime, Node
from tinyconv.ir.index import Condition, IndexLike, Var, clamp
from tinyconv.ir.sizes import ceil_div
from tinyconv.passes.algorithms.geometry import StagedWeight
from tinyconv.passes.algorithms.phases import Phases
from tinyconv.passes.algorithms.tile_axes import TiledAxis
from tinyconv.passes.graph.filters import looks_designed

# A window is *faint* if its tile has more than so many times its energy. Up to that, rounding
# errors grow at most 32 times.
MOST_ENERGY_RATIO = 1024.0
# Of weights that come with the call, so many input and output channels are tested for a design.
SAMPLED_CHANNELS = 8


def _stage(conv: Phases, kind: str, axes: Axes, value: Expr, over: Axes = ()) -> Load:
    """Adds a stage of the safeguard, which sums `value` over `over`, and reads it at `axes`."""
    formula = Formula(axes, value, over, "add" if over else None)
    node = conv.rewriter.compute(kind, formula, staged=True, safeguard=True)
    return conv.rewriter.read(node, kind)[axes]


def _choose(conv: Phases, is_unsafe: Expr, exact: Load, fast: Load, axes: Axes) -> Node:
    """Adds the node that takes the exact result where the fast one is unsafe."""
    formula = Formula(axes, apply("where", is_unsafe, exact, fast))
    return conv.rewriter.compute("safe", formula, safeguard=True)


def _is_faint(part: Expr, whole: Expr) -> Expr:
    """Returns the condition that `part` is lost in the rounding of `whole`, as 0 is not in 0."""
    limit = part * MOST_ENERGY_RATIO + float(np.finfo(whole.dtype).tiny)
    # It is "not less" instead of "at least", so that it holds for NaN too.
    return apply("xor", apply("lt", whole, limit), True)


class _Energies(NamedTuple):
    """The energies of some parts of a tile."""

    parts: Axes  # the variables that count the parts
    energy: Load
    exists: list[Condition]  # the condition that a part belongs to an output inside the result


class _Tiles:
    """Builds the stages that judge each tile of the input."""

    def __init__(self, conv: Phases, axes: Sequence[TiledAxis], padded: Node) -> None:
        self.conv = conv
        self.axes = axes
        self.padded = padded
        self.tiled = [axis for axis in axes if axis.is_tiled]
        self.tiles = (*conv.leading, *(var for axis in axes for var in axis.tiles))
        self.points = tuple(axis.point for axis in self.tiled)
        # One pixel's energy is a sum over these.
        self.terms = (*(axis.window.tap for axis in axes if axis not in self.tiled), conv.c)
        # A window is measured without the taps that only fill up a phase or a chunk.
        self.taps = [Var(a.window.tap.name, conv.real_taps(a.window)) for a in self.tiled]
        last = {a.window.tap: tap.extent - 1 for a, tap in zip(self.tiled, self.taps, strict=True)}
        self.is_real = [condition.substitute(last) for condition in conv.is_real]

    def square(self, offsets: Iterable[IndexLike]) -> Expr:
        """Squares the input element at these offsets from a tile's start."""
        at = dict(zip(self.tiled, offsets, strict=True))
        positions = (
            axis.position(at[axis]) if axis in at else axis.under_tap for axis in self.axes
        )
        x = self.conv.rewriter.read(self.padded, "x")[*self.conv.leading, *positions, self.conv.c]
        return x * x

    def exists(self, offsets: Iterable[IndexLike]) -> list[Condition]:
        """Returns the condition that the output at these offsets lies inside the result."""
        pairs = zip(self.tiled, offsets, strict=True)
        return [axis.position(offset) < axis.window.position.extent for axis, offset in pairs]

    def probes(self) -> _Energies:
        """Measures a few pixels, one of which lies in each window.

        A window has at least its probe's energy, so it is faint only if that probe is.
        """
        pairs = list(zip(self.tiled, self.taps, strict=True))
        probes = tuple(Var(f"q{a.name}", ceil_div(a.outputs, tap.extent)) for a, tap in pairs)
        firsts = [tap.extent * probe for tap, probe in zip(self.taps, probes, strict=True)]
        # The last pixel of one window lies in the next windows too, as many as there are taps.
        shared = (
            clamp(first + tap.extent - 1, 0, axis.outputs - 1)
            for first, (axis, tap) in zip(firsts, pairs, strict=True)
        )
        square = select(self.is_real, self.square(shared), 0.0)
        energy = _stage(self.conv, "probes", self.tiles + probes, square, self.terms)
        return _Energies(probes, energy, self.exists(firsts))

    def windows(self) -> _Energies:
        """Measures each window."""
        square = select(self.is_real, self.square(self.points), 0.0)
        pixel = _stage(self.conv, "pixels", self.tiles + self.points, square, self.terms)
        offsets = tuple(axis.offset for axis in self.tiled)
        under = {a.point: a.offset + tap for a, tap in zip(self.tiled, self.taps, strict=True)}
        energy = _stage(self.conv, "windows", self.tiles + offsets, pixel.at(under), (*self.taps,))
        return _Energies(offsets, energy, self.exists(offsets))

    def is_unsafe(self) -> Load:
        """Counts the faint windows of each tile.

        The probes clear nearly every tile, so only the others have their windows measured.
        """
        whole = _stage(
            self.conv, "energy", self.tiles, self.square(self.points), self.points + self.terms
        )

        def count_faint(kind: str, energies: _Energies) -> Load:
            parts, energy, exists = energies
            term = select(exists, Convert(_is_faint(energy, whole), "int32"), 0)
            return _stage(self.conv, kind, self.tiles, term, parts)

        doubts = count_faint("faint_probes", self.probes())
        faint = count_faint("faint_windows", self.windows())
        return _stage(self.conv, "unsafe", self.tiles, apply("where", _any(doubts), faint, 0))


def _any(count: Expr) -> Expr:
    return apply("lt", 0, count)


def _is_designed(conv: Phases) -> Expr:
    """Returns the condition that the weights of a call are designed, judged on a sample."""
    filters, channels, *kernel = conv.weight_shape
    sample = (
        Var("o", min(filters, SAMPLED_CHANNELS)),
        Var("c", min(channels, SAMPLED_CHANNELS)),
        *(Var(tap.name, size) for tap, size in zip(conv.taps, kernel, strict=True)),
    )

    def count(kind: str, holds: Expr) -> Load:
        return _stage(conv, kind, (), Convert(holds, "int32"), sample)

    return looks_designed(
        conv.at_its_source(conv.given_weight, sample), math.prod(extents(sample)), count
    )


def safeguard_tiles(
    conv: Phases,
    axes: Sequence[TiledAxis],
    padded: Node,
    fast: Node,
    at: Axes,
    staged: StagedWeight | None,
) -> Node:
    """Returns the safe tiles of a convolution. `fast` has Winograd's, on the axes `at`.

    `staged` is the copy of the weights that each task packs, if there is one.
    """
    rewriter = conv.rewriter
    is_unsafe = _any(_Tiles(conv, axes, padded).is_unsafe())
    if rewriter.old.bindings[rewriter.current.inputs[1]] == BindingTime.INPUT:
        is_unsafe = apply("or", is_unsafe, _is_designed(conv))
        if staged:
            weight = rewriter.read(staged.copy, "weight")[staged.at]
        else:
            weight = conv.at_its_source(conv.given_weight, (conv.output_channel, *conv.in_filter))
    else:
        # The definition reads a second prepacked copy of the weights, with its outputs innermost.
        order = (conv.g, conv.c, *conv.taps, conv.o)
        element = rewriter.read(conv.weight, "weight")[conv.output_channel, conv.c, *conv.taps]
        weight = rewriter.read(rewriter.compute("plain", Formula(order, element)), "weight")[order]
    x = rewriter.read(padded, "x")[*conv.leading, *(axis.under_tap for axis in axes), conv.c]
    exact = _stage(conv, "exact", at, select(conv.is_real, x * weight, 0.0), (conv.c, *conv.taps))
    return _choose(conv, is_unsafe, exact, rewriter.read(fast, "x")[at], at)


def _grid(steps: Mapping[Var, int]) -> list[dict[Var, int]]:
    """Lists every assignment of values to some variables, given how many values each takes."""
    return [dict(zip(steps, at, strict=True)) for at in product(*map(range, steps.values()))]


def safeguard_taps(
    conv: Phases, tiled: Sequence[TiledAxis], sums: Node, fast: Node, definition: Formula
) -> Node:
    """Returns a safe weight gradient. `fast` has Winograd's, mapped from the points' `sums`.

    Its window is the whole signal, so the test is on the result: a filter is unsafe if its taps are
    faint beside the sums, which have then cancelled. They do where a cotangent masks huge values.
    """
    assert isinstance(sums.op, ops.Compute)
    at = definition.axes
    exact = _stage(conv, "exact", at, definition.value, definition.over)
    total = conv.rewriter.read(sums, "sums")[sums.op.definition.axes]
    tap = conv.rewriter.read(fast, "x")[at]

    taps = _grid({axis.window.tap: conv.real_taps(axis.window) for axis in tiled})
    tap_energy = reduce(add, (substitute(tap * tap, step) for step in taps))

    # These factors make the two energies equal on random data.
    points = _grid({axis.point: axis.point.extent for axis in tiled})
    share = len(taps) * math.prod(extents([axis.offset for axis in tiled])) / len(points)
    terms = []
    for step in points:
        gain = math.prod(axis.maps.gradient_gains[step[axis.point]] for axis in tiled)
        terms.append(substitute(total * total, step) * (share / gain))
    return _choose(conv, _is_faint(tap_energy, reduce(add, terms)), exact, tap, at)
