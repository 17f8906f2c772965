"""Reads elements at indices that are computed at run time, with the op `Gather`.

The public functions in indexing.py come here when an index is a graph value, and scattering.py
places its writes by the same rules. `options` are those of `Gather`: whether a negative index
`wraps` round to the end, and whether its bounds are `checked`.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from tinyconv.errors import GraphError
from tinyconv.frontends import arguments
from tinyconv.frontends.builder import functions, shapes
from tinyconv.frontends.builder.broadcasting import stretched
from tinyconv.frontends.builder.graph import Operand, Value
from tinyconv.frontends.builder.operands import building, check_graph
from tinyconv.frontends.builder.promotion import dtype_beside
from tinyconv.ir import ops
from tinyconv.ir.dtypes import INTEGERS, limits
from tinyconv.ir.ops.elementwise import broadcast_shape
from tinyconv.ir.types import Shape


class Selection(NamedTuple):
    """Names some elements of a tensor, as the fields and operands of `Gather` and `Scatter` do."""

    shape: Shape
    follows: tuple[int | None, ...]
    positions: list[Value]


def as_indices(x: Value, index: Operand) -> Value:
    """Returns `index` as an int64 value in the graph of x. Refuses masks and floats."""
    if not isinstance(index, Value):
        is_empty = arguments.is_sequence(index) and not len(index)
        index = x.graph.constant(index, "int64" if is_empty else dtype_beside(index, "bool"))
    check_graph(x.graph, index)
    if index.dtype not in INTEGERS:
        raise GraphError(f"the indices are {index.dtype}; they must be integers")
    if index.dtype == "uint64":  # A huge index must not wrap round to one that counts from the end.
        index = functions.minimum(index, limits("int64")[1])
    return functions.as_dtype(index, "int64")


def _unexpanded(index: Value) -> Value:
    """Undoes a broadcast of indices along the axes that had the size 1, so that rows move whole."""
    if not isinstance(index.node.op, ops.Expand):
        return index
    source = Value(index.graph, index.graph.network[index.node.inputs[0]])
    pairs = zip(source.shape, index.shape[index.ndim - source.ndim :], strict=True)
    shape = tuple(1 if size == 1 else wanted for size, wanted in pairs)
    return _unexpanded(source) if shape == source.shape else shapes.expand(source, shape)


def on_axes(x: Value, positions: Mapping[int, Operand], place: int) -> Selection:
    """Indexes some axes of x, as NumPy's advanced indexing does, and keeps the others whole.

    `positions` maps an axis to its indices, which all broadcast together. In the selection, their
    axes come after the first `place` of the kept axes.
    """
    indices = [as_indices(x, positions[axis]) for axis in sorted(positions)]
    with building("indices", None, x=x) as (step, _):
        indices = stretched(step, indices)
    indices_shape = broadcast_shape(*(index.shape for index in indices))
    kept = [axis for axis in range(x.ndim) if axis not in positions]
    sizes = [x.shape[axis] for axis in kept]
    shape = (*sizes[:place], *indices_shape, *sizes[place:])

    follows: list[int | None] = [None] * x.ndim
    for number, axis in enumerate(kept):
        follows[axis] = number if number < place else number + len(indices_shape)
    # The indices must broadcast against the whole selection.
    ones = (1,) * (len(kept) - place)
    if ones:
        indices = [shapes.reshape(i, i.shape + ones) if i.ndim else i for i in indices]
    return Selection(shape, tuple(follows), indices)


def along(x: Value, dim: int, index: Operand) -> Selection:
    """Selects as torch's `gather` does: each element of `index` is a position along `dim`."""
    dim = arguments.axis(dim, x.ndim)
    index = index if isinstance(index, Value) else as_indices(x, index)
    check_graph(x.graph, index)
    if index.ndim != x.ndim:
        raise GraphError(f"the indices have shape {index.shape}; they need {x.ndim} axes")
    follows = tuple(None if axis == dim else axis for axis in range(x.ndim))
    return Selection(index.shape, follows, [as_indices(x, _unexpanded(index))])


def gather_axes(x: Value, positions: Mapping[int, Operand], place: int, **options: bool) -> Value:
    """Reads the elements that `on_axes` selects."""
    with building("gather", None, x=x) as (step, _):
        shape, follows, indices = on_axes(x, positions, place)
        return step.add(ops.Gather(shape, follows, **options), x, *indices)


def gather_along(x: Value, dim: int, index: Operand, **options: bool) -> Value:
    """Reads the elements that `along` selects."""
    with building("gather", None, x=x) as (step, _):
        shape, follows, indices = along(x, dim, index)
        return step.add(ops.Gather(shape, follows, **options), x, *indices)
