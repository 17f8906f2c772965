"""Turns a mask from the data into indices. It counts first, so that memory follows the count."""

from __future__ import annotations

import math

from tinyconv.frontends.builder import logic, sizes
from tinyconv.frontends.builder.graph import BuildStep, Graph, Value
from tinyconv.frontends.builder.operands import building
from tinyconv.ir import ops
from tinyconv.ir.graph import Node
from tinyconv.ir.sizes import larger

USUAL_SHARE = 4  # The planner guesses that one element in so many is true,
USUAL_COUNT = 128  # or else this many. So a detector's heads are not planned for one box.


def usual_count(graph: Graph, size: int) -> int:
    """Guesses how many of `size` elements a mask keeps."""
    hint = sizes.hint_of(graph, size)
    return max(hint // USUAL_SHARE, min(hint, USUAL_COUNT))


def _readers(x: Value) -> list[Node]:
    return [node for node in x.graph.network.nodes if node.inputs == (x.name,)]


def _add_once(step: BuildStep, op: ops.Op, x: Value, part: str) -> Value:
    """Applies an op to x, unless a node does so already."""
    earlier = next((node for node in _readers(x) if node.op == op), None)
    return Value(x.graph, earlier) if earlier else step.add(op, x, part=part)


def true_positions(x: Value, count: int | None = None) -> Value:
    """Returns the flat positions of the elements that are not 0, or of the first `count` of them.

    For the same x it returns the same value, so that all that one mask selects has one size.
    """
    with building("positions", None, x=x) as (step, _):
        size = x.node.type.size
        if x.dtype != "bool":
            x = _add_once(step, ops.Cast("bool"), x, "mask")
        if x.ndim != 1:
            x = _add_once(step, ops.Reshape((size,)), x, "flat")
        if count is not None:
            return step.add(ops.TruePositions(count), x, part="first")
        if isinstance(x.node.op, ops.Constant):
            return step.add(ops.TruePositions(int(x.node.op.array.sum())), x)
        total = _add_once(step, ops.CountTrue(), x, "total")
        count = size and sizes.measure(total, hint=usual_count(x.graph, size))
        return _add_once(step, ops.TruePositions(count), x, "found")


def coordinates(positions: Value, shape: tuple[int, ...]) -> list[Value]:
    """Splits flat positions in an array of `shape` into an index for each axis."""
    indices = []
    for axis, size in enumerate(shape):
        stride = math.prod(shape[axis + 1 :])
        index = positions if stride == 1 else logic.floor_divide(positions, larger(stride, 1))
        indices.append(logic.fmod(index, larger(size, 1)) if axis else index)
    return indices


def true_indices(x: Value) -> list[Value]:
    """Returns, for each axis, the indices of the elements that are not 0, in row-major order."""
    return coordinates(true_positions(x), x.shape)
