"""Works out from the formulas how much of the input one element of each value depends on.

Take one axis of the input. Each element of a value has a *field* on it: the first and the last
element of the input that can affect it. A node's fields are the hull of those of the elements that
its formula reads, which bounds inference gives. So resizing, shuffling and transposing need no
rules of their own. Zero padding counts as if the input went on, as is the custom.
A field passes through a branch, but not through the states or the rows of a loop.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import reduce

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from tinyconv.ir.evaluate import Array, Grid
from tinyconv.ir.expr import Const, Expr, Load, Select
from tinyconv.ir.footprint import Interval, bound
from tinyconv.ir.formula import Formula
from tinyconv.ir.graph import Network, Node, Result
from tinyconv.ir.index import Guard, Index, Var, conjoin, within
from tinyconv.ir.regions import Cond
from tinyconv.passes.graph.queries import roles

LARGEST_GRID = 1 << 22  # Past this, each element is taken to depend on all that any element does.

Fields = Array
"""The field of each element of a value, as an array that broadcasts to (2, *the value's shape).

It holds the last element and minus the first, so that a hull is a maximum. Both are minus infinity
where the input has no effect.
"""


def _guarded_reads(expr: Expr) -> Iterator[tuple[Load, Guard]]:
    """Yields each load with when it counts. Tests that only tell padding from data are left out."""
    if isinstance(expr, Load):
        yield expr, ()
    elif isinstance(expr, Select) and isinstance(expr.otherwise, Const):
        for load, guard in _guarded_reads(expr.then):
            bounds = conjoin(within(load.indices, load.buffer.shape)) or ()
            yield load, (*guard, *(test for test in expr.guard if test not in bounds))
    else:
        for child in expr.children:
            for load, guard in _guarded_reads(child):
                if isinstance(expr, Select):  # As in a concatenation, each side has its own part.
                    guard += within(load.indices, load.buffer.shape)
                yield load, guard


def _pace(fields: Fields, dim: int) -> float:
    """Returns how far the field moves, on average, from one element to the next along an axis."""
    last = np.moveaxis(fields[0], dim, 0).reshape(fields.shape[dim + 1], -1).max(axis=1)
    (known,) = np.isfinite(last).nonzero()
    return float(np.diff(last[known]).sum() / np.ptp(known)) if len(known) > 1 else 0.0


def _window_hulls(fields: Fields, dim: int, interval: Interval, pace: float) -> Fields:
    """Returns the hull of the fields in an interval on one axis, for each start that it can have.

    In the padding, fields go on moving at `pace`.
    """
    lowest, highest = interval.start.bounds
    positions = np.arange(lowest, highest + interval.extent)
    nearest = positions.clip(0, fields.shape[dim + 1] - 1)
    shift = np.trunc((positions - nearest) * pace)
    shifts = np.stack([shift, -shift]).reshape(2, *[1] * dim, -1, *[1] * (fields.ndim - dim - 2))
    padded = fields.take(nearest, axis=dim + 1) + shifts
    return np.asarray(sliding_window_view(padded, interval.extent, axis=dim + 1).max(axis=-1))


def _dense_axes(formula: Formula, positions: Sequence[Index], guard: Guard) -> frozenset[Var]:
    """Returns the axes of the sum that only sweep a whole interval of one of the `positions`.

    An interval is exact for those. The others, such as dilated taps, leave holes in it.
    """
    uses = Counter(
        var for i in (*positions, *(test.slack for test in guard)) for var in i.variables
    )
    return frozenset(
        axis
        for axis in formula.over
        if uses[axis] == 1 and any(position.stride(axis) in (1, -1) for position in positions)
    )


def _through_load(formula: Formula, load: Load, guard: Guard, fields: Fields) -> Fields:
    """Returns the fields that a formula's result gets by one load of an operand with `fields`."""
    positions = {dim: i for dim, i in enumerate(load.indices) if fields.shape[dim + 1] > 1}
    variables = frozenset().union(*(position.variables for position in positions.values()))
    grid = Grid(formula.axes + formula.over, {})
    if math.prod(grid.shape(variables)) > LARGEST_GRID:
        return np.reshape(fields.reshape(2, -1).max(axis=1), (2, *[1] * len(formula.axes)))
    guard = tuple(test for test in guard if test.slack.variables <= variables)

    # Take the hull over the dense axes, and look it up at each point of the others.
    dense = _dense_axes(formula, list(positions.values()), guard)
    hulls = fields
    at = [np.zeros(grid.unit, int)] * len(load.indices)
    for dim, position in positions.items():
        interval = bound(position, dense)
        hulls = _window_hulls(hulls, dim, interval, _pace(fields, dim))
        at[dim] = grid.index(interval.start - interval.start.bounds[0])
    read = np.stack([hulls[0, *at], hulls[1, *at]])
    summed = tuple(range(1 + len(formula.axes), read.ndim))
    return np.asarray(np.where(grid.holds(guard), read, -np.inf).max(axis=summed))


def _branch_outputs(network: Network, node: Node) -> list[str]:
    """Names the values of its own shape that a branch's result may be, in a flattened network."""
    if not (isinstance(node.op, Result) and isinstance(op := network[node.inputs[0]].op, Cond)):
        return []
    count = len(op.shapes)
    names = network[node.inputs[0]].inputs[-2 * count :][node.op.number :: count]
    return [name for name in names if network[name].type.shape == node.type.shape]


def _fields_on_axis(network: Network, source: Node, axis: int) -> dict[str, Fields]:
    """Returns the fields, on one axis of the input `source`, of each value that depends on it."""
    shape = [size if dim == axis else 1 for dim, size in enumerate(source.type.shape)]
    elements = np.arange(float(shape[axis])).reshape(shape)
    fields = {source.name: np.stack([elements, -elements])}
    for node in network.nodes:
        if sides := [fields[name] for name in _branch_outputs(network, node) if name in fields]:
            fields[node.name] = reduce(np.maximum, sides)
        is_known = node.op.has_formula and node.type.size > 0
        if not is_known or fields.keys().isdisjoint(node.inputs):
            continue
        formula, operands = network.formula(node), roles(node)
        parts = []
        for load, guard in _guarded_reads(formula.value):
            operand = operands[load.buffer.name]
            if operand in fields:
                parts.append(_through_load(formula, load, guard, fields[operand]))
        if parts:
            fields[node.name] = reduce(np.maximum, parts)
    return fields


def _spatial_axes(network: Network, by_axis: Sequence[Mapping[str, Fields]]) -> list[int]:
    """Returns the axes of an input along which the first window after it slides.

    Those are mostly all but the first two, but the input may be channels-last or have no batch.
    """
    usual = list(range(2, len(by_axis)))
    for node in network.nodes:
        if node.op.is_windowed and by_axis and node.inputs[0] in by_axis[0]:
            spatial_shapes = (fields[node.inputs[0]].shape[3:] for fields in by_axis)
            axes = [axis for axis, shape in enumerate(spatial_shapes) if max(shape) > 1]
            return usual if set(axes) <= set(usual) else axes
    return usual


def _widest(fields: Fields) -> int:
    return int(fields.sum(axis=0).max(initial=-1) + 1)


def receptive_fields(network: Network) -> dict[str, tuple[int, ...]]:
    """Returns each value's widest field on the spatial axes of the first input that affects it."""
    widths: dict[str, tuple[int, ...]] = {}
    sources, network = network.inputs, network.flattened
    for source in sources:
        if not source.type.size:
            continue
        by_axis = [_fields_on_axis(network, source, axis) for axis in range(len(source.type.shape))]
        spatial = [by_axis[axis] for axis in _spatial_axes(network, by_axis)]
        for name in spatial[0] if spatial else ():
            widths.setdefault(name, tuple(_widest(fields[name]) for fields in spatial))
    return widths
