"""How much of the input one element of each value depends on, worked out from the formulas.

For each axis of the input, every element has a first and a last cell that can reach it. Each node
takes the hull of those over what its formula reads, so resizing, shuffling and transposing need no
rules of their own. Zero padding counts as if the input went on, as is the custom.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import reduce

import numpy as np

from tinyconv.ir import ops
from tinyconv.ir.evaluate import Array, Grid
from tinyconv.ir.expr import Const, Expr, Load, Select
from tinyconv.ir.formula import Formula
from tinyconv.ir.graph import Network, Node
from tinyconv.ir.index import Guard, conjoin, within

LARGEST_GRID = 1 << 22  # past this, an element is taken to depend on all that any does
WINDOWED = ops.Conv, ops.ConvTranspose, ops.MaxPool, ops.AvgPool

# An array that broadcasts to (2, *the value's shape): the last cell and minus the first, so that a
# hull is a maximum. Both are minus infinity where the input has no say.
Reach = Array


def _reads(expr: Expr, guard: Guard = ()) -> Iterator[tuple[Load, Guard]]:
    """Each load, and when it happens. Tests that only tell padding from data are left out."""
    if isinstance(expr, Load):
        yield expr, guard
    elif isinstance(expr, Select) and isinstance(expr.otherwise, Const):
        for load, inner in _reads(expr.then, guard):
            bounds = conjoin(within(load.indices, load.buffer.shape)) or ()
            yield load, (*inner, *(test for test in expr.guard if test not in bounds))
    else:
        for child in expr.children:
            for load, inner in _reads(child, guard):
                chosen = within(load.indices, load.buffer.shape) if isinstance(expr, Select) else ()
                yield load, inner + chosen


def _step(reach: Reach, dim: int) -> float:
    """How far the cells move, on average, from one element to the next along an axis."""
    last = np.moveaxis(reach[0], dim, 0).reshape(reach.shape[dim + 1], -1).max(axis=1)
    (known,) = np.isfinite(last).nonzero()
    return float(np.diff(last[known]).sum() / np.ptp(known)) if len(known) > 1 else 0.0


def _through(formula: Formula, load: Load, guard: Guard, reach: Reach) -> Reach:
    varying = [dim for dim in range(len(load.indices)) if reach.shape[dim + 1] > 1]
    variables = frozenset().union(*(load.indices[dim].variables for dim in varying))
    grid = Grid(formula.axes + formula.over, {})
    if math.prod(grid.shape(variables)) > LARGEST_GRID:
        return np.reshape(reach.reshape(2, -1).max(axis=1), (2, *[1] * len(formula.axes)))
    at, beyond = [np.zeros(grid.unit, int)] * reach.ndim, np.zeros(grid.unit)
    for dim in varying:
        cells = grid.index(load.indices[dim])
        at[dim + 1] = cells.clip(0, reach.shape[dim + 1] - 1)
        beyond = beyond + np.trunc((cells - at[dim + 1]) * _step(reach, dim))
    found = np.stack([reach[0, *at[1:]] + beyond, reach[1, *at[1:]] - beyond])
    applies = grid.holds(tuple(test for test in guard if test.slack.variables <= variables))
    summed = tuple(range(1 + len(formula.axes), found.ndim))
    return np.asarray(np.where(applies, found, -np.inf).max(axis=summed))


def _follow(network: Network, source: Node, axis: int) -> Iterator[tuple[Node, Reach]]:
    shape = source.type.shape
    cells = np.arange(float(shape[axis])).reshape(-1, *[1] * (len(shape) - axis - 1))
    reaches = {source.name: np.stack([cells, -cells]).reshape(2, *[1] * axis, *cells.shape)}
    for node in network.nodes:
        if (
            node.type.size
            and not isinstance(node.op, ops.Recurrence)
            and not reaches.keys().isdisjoint(node.inputs)
        ):
            formula = network.formula(node)
            operands = dict(zip(node.op.operand_names(len(node.inputs)), node.inputs, strict=True))
            parts = [
                _through(formula, load, guard, reaches[name])
                for load, guard in _reads(formula.value)
                if (name := operands[load.buffer.name]) in reaches
            ]
            if parts:
                reaches[node.name] = reduce(np.maximum, parts)
        if node.name in reaches:
            yield node, reaches[node.name]


def _spatial_axes(network: Network, reaches: Sequence[Mapping[str, Reach]]) -> list[int]:
    """The axes along which the first window slides. The input may be channels-last or unbatched."""
    usual = range(2, len(reaches))
    for node in network.nodes:
        if isinstance(node.op, WINDOWED) and reaches and node.inputs[0] in reaches[0]:
            slides = [max(found[node.inputs[0]].shape[3:]) > 1 for found in reaches]
            axes = [axis for axis, does in enumerate(slides) if does]
            return list(usual) if set(axes) <= set(usual) else axes
    return list(usual)


def receptive_fields(network: Network) -> dict[str, tuple[int, ...]]:
    """For each value, its largest field on the spatial axes of the first input that reaches it."""
    fields: dict[str, tuple[int, ...]] = {}
    for source in (node for node in network.inputs if node.type.size):
        rank = len(source.type.shape)
        reaches = [{n.name: r for n, r in _follow(network, source, axis)} for axis in range(rank)]
        spatial = [reaches[axis] for axis in _spatial_axes(network, reaches)]
        for name in spatial[0] if spatial else ():
            widths = (found[name].sum(axis=0).max(initial=-1) + 1 for found in spatial)
            fields.setdefault(name, tuple(map(int, widths)))
    return fields
