"""Converts the ONNX ops that choose each element by its position, such as Trilu and OneHot."""

from __future__ import annotations

from typing import Any

from tinyconv.errors import GraphError
from tinyconv.frontends import arguments
from tinyconv.frontends.builder import functions, indexing, logic, reducing, shapes, sizes
from tinyconv.frontends.builder.functions import as_dtype
from tinyconv.frontends.builder.graph import Value
from tinyconv.frontends.builder.operands import as_value
from tinyconv.frontends.onnx.call import OnnxCall, converts
from tinyconv.frontends.onnx.protos import dtype_of
from tinyconv.ir.ops.requirements import all_equal


def _along(vector: Value, dim: int, rank: int) -> Value:
    """Reshapes a vector so that it broadcasts along the axis `dim` of a tensor of that rank."""
    return shapes.as_shape(vector, (*vector.shape, *[1] * (rank - 1 - dim)))


def _positions(x: Value, dim: int) -> Value:
    """Returns each element's position along an axis, in a shape that broadcasts against x."""
    dim = arguments.axis(dim, x.ndim)
    return _along(shapes.iota(x.graph, x.shape[dim]), dim, x.ndim)


def _diagonal_numbers(x: Value) -> Value:
    """Numbers the diagonals of the last two axes: the main one is 0, and the next above it 1."""
    return _positions(x, -1) - _positions(x, -2)


@converts("Trilu")
def _triangle(call: OnnxCall) -> Value:
    last: Any = 0 if call[1] is None else shapes.reshape(call.value(1), ())
    diagonals = _diagonal_numbers(call.x)
    is_kept = diagonals >= last if call.get("upper", 1) else diagonals <= last
    return functions.where(is_kept, call.x, False)


@converts("EyeLike")
def _eye(call: OnnxCall) -> Value:
    if call.x.ndim != 2:
        raise GraphError(f"x has shape {call.x.shape}; it must be a matrix")
    dtype = call.x.dtype if call.get("dtype") is None else dtype_of(call.get("dtype"))
    return as_dtype(logic.eq(_diagonal_numbers(call.x), call.get("k", 0)), dtype)


def _is_at(indices: Value, dim: int, count: int) -> Value:
    """Tells where the position along `dim`, on which `indices` has size 1, is that index."""
    return logic.eq(indices, _along(shapes.iota(indices.graph, count), dim, indices.ndim))


@converts("OneHot")
def _one_hot(call: OnnxCall) -> Value:
    """Converts OneHot. An index out of range gives a row that is off everywhere."""
    depth = sizes.measure(as_dtype(call.value(1), "int64"))
    dim = arguments.axis(call.get("axis", -1), call.x.ndim + 1)
    indices = shapes.unsqueeze(as_dtype(call.x, "int64"), dim)
    if call.opset >= 11:
        indices = functions.where(indices < 0, indices + depth, indices)
    off, on = call.value(2)
    return functions.where(_is_at(indices, dim, depth), on, off)


@converts("Hardmax")
def _hardmax(call: OnnxCall) -> Value:
    """Gives 1 at the first maximum. Before opset 13, it takes the axes from `axis` on as one."""
    x = call.x
    dim = arguments.axis(call.get("axis", -1 if call.opset >= 13 else 1), x.ndim)
    rows = x if call.opset >= 13 else shapes.flatten(x, dim)
    is_first = _is_at(reducing.argmax(rows, dim, keepdim=True), dim, rows.shape[dim])
    return shapes.as_shape(as_dtype(is_first, x.dtype), x.shape)


@converts("GatherND")
def _gather_nd(call: OnnxCall) -> Value:
    """Converts GatherND. Each of its batch axes is indexed by its own positions."""
    x, indices, batch = call.x, call[1], call.get("batch_dims", 0)
    coordinates = [indices[..., axis] for axis in range(indices.shape[-1])]
    if not batch:
        return indexing.index(x, tuple(coordinates))
    call.graph.require(
        all_equal(x.shape[:batch], indices.shape[:batch]),
        f"shapes {x.shape} and {indices.shape} must agree on their first {batch} axes",
    )
    items = (_along(shapes.iota(x.graph, x.shape[n]), n, indices.ndim - 1) for n in range(batch))
    return indexing.index(x, (*items, *(as_value(x.graph, part) for part in coordinates)))


def _gather_along(x: Value, dim: int, sources: Value, shape: tuple[int, ...]) -> Value:
    """Reads x along an axis at `sources`, which broadcast to the result's `shape`."""
    return indexing.gather(x, dim, shapes.expand(sources, shape))


@converts("ReverseSequence")
def _reverse_sequence(call: OnnxCall) -> Value:
    """Reverses the first steps of each item. A length outside the axis fails as an index does."""
    x = call.x
    batch, time = call.get("batch_axis", 1), call.get("time_axis", 0)
    if {batch, time} != {0, 1}:
        raise GraphError("batch_axis and time_axis must be 0 and 1, in either order")
    lengths, steps = _along(call.value(1), batch, x.ndim), _positions(x, time)
    sources = functions.where(steps < lengths, lengths - 1 - steps, steps)
    return _gather_along(x, time, functions.where(lengths < 0, x.shape[time], sources), x.shape)
