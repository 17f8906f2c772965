"""Converts ONNX's ops on sequences and optionals, which no graph has values for.

An optional is its element, or None. A sequence is one of three things:

- a `list` of tensors, if its length is known on import;
- `Stacked`, if only a call knows its length;
- `Joined`, if its items differ in one size too, as those that a loop appends may.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from tinyconv.errors import GraphError, UnsupportedError
from tinyconv.frontends import arguments
from tinyconv.frontends.builder import functions, indexing, reducing, shapes, sizes
from tinyconv.frontends.builder.control import add_scan, moved
from tinyconv.frontends.builder.graph import Graph, Value
from tinyconv.frontends.onnx.call import OnnxCall, converts
from tinyconv.frontends.onnx.size_arithmetic import as_data, has_sizes, model_dtype, size_tensor
from tinyconv.ir.binding import names_in
from tinyconv.ir.sizes import is_dynamic
from tinyconv.ir.types import Shape


@dataclass(frozen=True)
class Stacked:
    """Holds a sequence's items along the first axis of one value."""

    rows: Value


@dataclass(frozen=True)
class Joined:
    """Holds a sequence's items end to end along `axis`, and their `lengths` on that axis."""

    whole: Value
    axis: int
    lengths: Value


SEQUENCES = (list, Stacked, Joined)


class Form(NamedTuple):
    """Says which values hold a sequence that leaves a branch, or that a loop carries."""

    item: Shape  # with 0 for a size that varies
    dtype: Any
    axis: int | None  # on which the items differ, if on just one

    @staticmethod
    def of(sequence: Any, outer_sizes: set[str]) -> Form | None:
        """Returns the form that suits a sequence, or None for an empty list.

        A size varies if items differ in it, or if it is not made of `outer_sizes`.
        """
        if isinstance(sequence, Stacked):
            sample, items = sequence.rows, [sequence.rows.shape[1:]]
        elif isinstance(sequence, Joined):
            sample, items = sequence.whole, [sequence.whole.shape]
        elif sequence:
            sample, items = sequence[0], [item.shape for item in sequence]
        else:
            return None
        if len(set(map(len, items))) > 1:
            raise UnsupportedError("a sequence whose length varies has items of different ranks")
        axes = enumerate(zip(*items, strict=True))
        varying = {axis for axis, n in axes if len(set(n)) > 1 or names_in(n) - outer_sizes}
        axis = min(varying) if len(varying) == 1 else None
        axis = sequence.axis if isinstance(sequence, Joined) else axis
        item = tuple(0 if n == axis or n in varying else size for n, size in enumerate(items[0]))
        return Form(item, model_dtype(sample), axis)

    def improves_on(self, other: Form | None) -> bool:
        return other is None or (other.axis is None and self.axis is not None)

    def values(self, graph: Graph, sequence: Any) -> list[Value]:
        """Returns the values that hold a sequence in this form."""
        is_list, axis = isinstance(sequence, list), self.axis
        if axis is None:
            if is_list and not sequence:
                return [zeros(graph, (0, *self.item), self.dtype)]
            return [rows_of(graph, sequence)]
        if is_list:
            start = Joined(zeros(graph, self.item, self.dtype), axis, zeros(graph, (0,), "int64"))
            sequence = reduce(_appended, (as_data(graph, item) for item in sequence), start)
        elif not isinstance(sequence, Joined) or sequence.axis != axis:
            rows = rows_of(graph, sequence)
            lengths = shapes.expand(graph.constant(rows.shape[axis + 1], "int64"), rows.shape[:1])
            sequence = Joined(joined(rows, axis), axis, lengths)
        return [sequence.whole, sequence.lengths]

    def sequence(self, values: Iterator[Value]) -> Stacked | Joined:
        """Undoes `values`, with the next one or two."""
        if self.axis is None:
            return Stacked(next(values))
        return Joined(next(values), self.axis, next(values))


def zeros(graph: Graph, shape: Sequence[int], dtype: Any) -> Value:
    return shapes.expand(graph.constant(0, dtype), shape)


def varies(tensor: Any) -> bool:
    """Tells whether a tensor, a sequence or an optional depends on the elements of an input."""
    if isinstance(tensor, list):
        return any(map(varies, tensor))
    return isinstance(tensor, Value | Stacked | Joined)


def rows_of(graph: Graph, sequence: Any) -> Value:
    """Stacks a sequence's items. They must have one shape, which a call checks if it has to."""
    if isinstance(sequence, Stacked):
        return sequence.rows
    if isinstance(sequence, Joined):
        whole, axis, lengths = sequence.whole, sequence.axis, sequence.lengths
        longest = sizes.measure(reducing.amax(shapes.pad(lengths, (0, 1))))
        parted = (*whole.shape[:axis], *lengths.shape, longest, *whole.shape[axis + 1 :])
        return moved(shapes.reshape(whole, parted), axis, 0)
    if not sequence:
        raise UnsupportedError("it needs the items of an empty sequence")
    items = [as_data(graph, item) for item in sequence]
    try:
        return shapes.stack(items)
    except GraphError:
        listed = ", ".join(str(item.shape) for item in items)
        raise UnsupportedError(
            f"a sequence's items have the shapes {listed}; "
            "they must have one, since only a call knows which is where"
        ) from None


def _sequence(call: OnnxCall, position: int = 0) -> Any:
    if not isinstance(call[position], SEQUENCES):
        raise GraphError("its operand is not a sequence")
    return call[position]


def _length(sequence: Any) -> int:
    if isinstance(sequence, list):
        return len(sequence)
    return (sequence.rows if isinstance(sequence, Stacked) else sequence.lengths).shape[0]


def _position(call: OnnxCall, number: int, default: int, last: int) -> Any:
    """Returns a position counted from the start: a size, or a value. It may be at most `last`."""
    (position,) = call.items("position", number) or [default]
    count = _length(call[0])
    if isinstance(position, Value):
        position = functions.as_dtype(position, "int64")
        # The gather checks it, and must not count it from the end a second time.
        position = functions.where(position < -count, last + 1, position + (position < 0) * count)
        return indexing.index_select(shapes.iota(call.graph, last + 1), 0, position)
    problem = f"the position is {position}, and the sequence has {count} items"
    call.graph.require([position >= -count, position <= last], problem)
    return arguments.from_start(position, count)


def _is_fixed(sequence: Any, position: Any) -> bool:
    return isinstance(sequence, list) and type(position) is int


converts("SequenceEmpty")(lambda call: [[]])
converts("SequenceConstruct")(lambda call: [list(call.inputs)])
converts("SequenceLength")(lambda call: [size_tensor(_length(_sequence(call)), "int64")])


@converts("SequenceAt")
def _at(call: OnnxCall) -> list[Any]:
    sequence = _sequence(call)
    position = _position(call, 1, 0, _length(sequence) - 1)
    if _is_fixed(sequence, position):
        return [sequence[position]]
    if not isinstance(sequence, Joined):
        return [indexing.index_select(rows_of(call.graph, sequence), 0, position)]
    start = reducing.sum(sequence.lengths[:position])
    return [shapes.slice(sequence.whole, sequence.axis, start, start + sequence.lengths[position])]


@converts("SequenceInsert")
def _insert(call: OnnxCall) -> list[Any]:
    sequence = _sequence(call)
    position = _position(call, 2, _length(sequence), _length(sequence))
    if _is_fixed(sequence, position):
        return [[*sequence[:position], call[1], *sequence[position:]]]
    if isinstance(sequence, Joined) and call[2] is None:
        return [_appended(sequence, as_data(call.graph, call[1]))]
    row = rows_of(call.graph, [call[1]])
    rows = row[:0] if _length(sequence) == 0 else rows_of(call.graph, sequence)
    parts = [rows, row] if call[2] is None else [rows[:position], row, rows[position:]]
    return [Stacked(shapes.concat(parts))]


def _appended(sequence: Joined, item: Value) -> Joined:
    """Returns a sequence with one more item at its end."""
    length = item.graph.constant(item.shape[sequence.axis], "int64")
    lengths = shapes.concat([sequence.lengths, shapes.reshape(length, 1)])
    return Joined(shapes.concat([sequence.whole, item], sequence.axis), sequence.axis, lengths)


@converts("SequenceErase")
def _erase(call: OnnxCall) -> list[Any]:
    sequence = _sequence(call)
    position = _position(call, 1, -1, _length(sequence) - 1)
    if _is_fixed(sequence, position):
        return [[*sequence[:position], *sequence[position + 1 :]]]
    rows = rows_of(call.graph, sequence)
    return [Stacked(shapes.concat([rows[:position], rows[position + 1 :]]))]


@converts("SplitToSequence")
def _split(call: OnnxCall) -> list[Any]:
    """Converts SplitToSequence. As torch's exporter expects, a `split` of 1 heeds `keepdims`."""
    x = call[0]
    dim = arguments.axis(call.get("axis", 0), x.ndim)
    size = x.shape[dim]
    if call[1] is not None and call[1].ndim:
        return [_parts(call, dim, call.sizes("split", 1, 0), keeps_axis=True)]
    each = arguments.integer("split", call.get("split", 1, 1), 1)
    keeps_axis = each > 1 or call.get("keepdims", 1)
    if not is_dynamic(size):
        lengths = [min(each, size - start) for start in range(0, size, each)]
        return [_parts(call, dim, lengths, keeps_axis)]
    if each != 1:
        raise UnsupportedError(f"it cuts the dynamic size {size} into parts of {each}")
    rows = moved(x, dim, 0)
    return [Stacked(shapes.unsqueeze(rows, dim + 1) if keeps_axis else rows)]


def _parts(call: OnnxCall, dim: int, lengths: Sequence[int], keeps_axis: bool) -> list[Any]:
    """Cuts the first operand into a list. The parts of a constant or of sizes stay so."""
    x = call[0]
    if isinstance(x, Value) or is_dynamic(*lengths):
        values = shapes.split(as_data(call.graph, x), lengths, dim)
        return [part if keeps_axis else shapes.squeeze(part, dim) for part in values]
    if sum(lengths) != x.shape[dim]:
        raise GraphError(f"the sections {lengths} must add up to the axis's size, {x.shape[dim]}")
    arrays = np.split(x, list(accumulate(lengths)), dim)[:-1]
    arrays = [part if keeps_axis else part.squeeze(dim) for part in arrays]
    return [size_tensor(part, model_dtype(x)) if has_sizes(x) else part for part in arrays]


@converts("ConcatFromSequence")
def _concat(call: OnnxCall) -> Value:
    sequence, axis, is_new = _sequence(call), call.need("axis"), call.get("new_axis")
    if isinstance(sequence, list):
        items = [as_data(call.graph, item) for item in sequence]
        return (shapes.stack if is_new else shapes.concat)(items, axis)
    is_joined = isinstance(sequence, Joined) and not is_new
    if is_joined and arguments.axis(axis, sequence.whole.ndim) == sequence.axis:
        return as_data(call.graph, sequence.whole)
    rows = rows_of(call.graph, sequence)
    return moved(rows, 0, arguments.axis(axis, rows.ndim)) if is_new else joined(rows, axis)


def joined(rows: Value, axis: int) -> Value:
    """Concatenates the rows of a stack along one of their own axes."""
    axis = arguments.axis(axis, rows.ndim - 1)
    return shapes.flatten(moved(rows, 0, axis), axis, axis + 1)


@converts("SequenceMap")
def _map(call: OnnxCall) -> list[Any]:
    """Converts SequenceMap: as a copy of its body for each item of a list, and else as a scan."""
    body, graph = call.need("body"), call.graph
    mapped = [n for n, x in enumerate(call.inputs) if isinstance(x, SEQUENCES)]

    def step(items: list[Any]) -> list[Any]:
        given = dict(zip(mapped, items, strict=True))
        return call.subgraph(body, [given.get(n, x) for n, x in enumerate(call.inputs)])

    sequences = [call[n] for n in mapped]
    if all(isinstance(sequence, list) for sequence in sequences):
        steps = [step(list(items)) for items in zip(*sequences, strict=True)]
        return [[results[n] for results in steps] for n in range(len(body.output))]
    rows = [rows_of(graph, sequence) for sequence in sequences]
    stacks = add_scan(
        lambda items: [as_data(graph, y) for y in step(items)], [], rows, rows[0].shape[0]
    )
    return list(map(Stacked, stacks))


converts("Optional")(lambda call: [call[0]])
converts("OptionalHasElement")(lambda call: [np.array(call[0] is not None)])


@converts("OptionalGetElement")
def _element(call: OnnxCall) -> list[Any]:
    if call[0] is None:
        raise GraphError("its optional is empty")
    return [call[0]]
