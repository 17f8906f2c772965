"""Reads elements at indices that are computed at run time, with the op `Gather`.

The public functions in indexing.py come here when an index is a graph value. `options` are those of
`Gather`: whether a negative index `wraps` round to the end, and whether its bounds are `checked`.
"""

from __future__ import annotations

from collections.abc import Mapping

from tinyconv.errors import GraphError, UnsupportedError
from tinyconv.frontends import arguments
from tinyconv.frontends.builder import functions, shapes
from tinyconv.frontends.builder.graph import Operand, Value
from tinyconv.frontends.builder.operands import building, check_graph
from tinyconv.frontends.builder.promotion import dtype_beside
from tinyconv.ir import ops
from tinyconv.ir.dtypes import FLOATS, limits
from tinyconv.ir.ops.elementwise import broadcast_shape

# The reason for refusing an op such as `nonzero`. The importers give it too.
DATA_DEPENDENT = "the size of its result depends on the data"


def _as_indices(x: Value, index: Operand) -> Value:
    """Returns `index` as an int64 value in the graph of x. Refuses masks and floats."""
    if not isinstance(index, Value):
        index = x.graph.constant(index, dtype_beside(index, "bool"))
    check_graph(x.graph, index)
    if index.dtype == "bool":
        raise UnsupportedError(f"with a mask from an input, {DATA_DEPENDENT}; use `where`")
    if index.dtype in FLOATS:
        raise GraphError(f"the indices are {index.dtype}; they must be integers")
    if index.dtype == "uint64":  # A huge index must not wrap round to one that counts from the end.
        index = functions.minimum(index, limits("int64")[1])
    return functions.as_dtype(index, "int64")


def gather_axes(x: Value, positions: Mapping[int, Operand], place: int, **options: bool) -> Value:
    """Indexes some axes of x, as NumPy's advanced indexing does, and keeps the others whole.

    `positions` maps an axis to its indices, which all broadcast together. In the result, their
    axes come after the first `place` of the kept axes.
    """
    with building("gather", None, x=x) as (step, _):
        indices = [_as_indices(x, positions[axis]) for axis in sorted(positions)]
        indices_shape = broadcast_shape(*(index.shape for index in indices))
        kept = [axis for axis in range(x.ndim) if axis not in positions]
        sizes = [x.shape[axis] for axis in kept]
        shape = (*sizes[:place], *indices_shape, *sizes[place:])

        follows: list[int | None] = [None] * x.ndim
        for number, axis in enumerate(kept):
            follows[axis] = number if number < place else number + len(indices_shape)
        # The indices must broadcast against the whole result.
        ones = (1,) * (len(kept) - place)
        if ones:
            indices = [shapes.reshape(i, i.shape + ones) if i.ndim else i for i in indices]
        return step.add(ops.Gather(shape, tuple(follows), **options), x, *indices)


def gather_along(x: Value, dim: int, index: Operand, **options: bool) -> Value:
    """Computes torch's `gather`: each element of `index` is a position along the axis `dim`."""
    with building("gather", None, x=x) as (step, _):
        dim = arguments.axis(dim, x.ndim)
        index = _as_indices(x, index)
        if index.ndim != x.ndim:
            raise GraphError(f"the indices have shape {index.shape}; they need {x.ndim} axes")
        follows = tuple(None if axis == dim else axis for axis in range(x.ndim))
        return step.add(ops.Gather(index.shape, follows, **options), x, index)
