"""Decides how each value that an ONNX Loop carries is kept: as states, as a stack, or not at all.

loops.py traces the body once for each attempt. A way that turns out not to fit raises
`CarriedError`, which names a more general one.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from typing import Any

import numpy as np

from tinyconv.errors import UnsupportedError
from tinyconv.frontends import arguments
from tinyconv.frontends.builder import shapes
from tinyconv.frontends.builder.graph import Graph, Value
from tinyconv.frontends.onnx import model as models
from tinyconv.frontends.onnx.containers import Joined, Stacked, appended, joined, rows_of
from tinyconv.frontends.onnx.movement import concat_without_empties
from tinyconv.frontends.onnx.protos import GraphProto, NodeProto
from tinyconv.frontends.onnx.size_arithmetic import as_data
from tinyconv.ir.binding import names_in
from tinyconv.ir.ops.requirements import all_equal
from tinyconv.ir.types import Shape


class CarriedError(Exception):
    """Says that `carried` must give way to what `remedy` makes."""

    def __init__(
        self, carried: Carried, remedy: Callable[[], Carried], is_ragged: bool = False
    ) -> None:
        self.carried = carried
        self.remedy = remedy
        self.is_ragged = is_ragged  # whether it is a sequence whose items differ in shape


class Carried:
    """Keeps a value that no step changes. Its subclasses keep the others."""

    def __init__(self, graph: Graph, first: Any, output: str) -> None:
        self.graph = graph
        self.first = first
        self.output = output  # the tensor of the body that it needs after each step
        self.first_states: list[Value] = []
        self._outer_sizes = graph._given_sizes | graph._late_sizes

    def _varying(self, x: Value) -> list[int]:
        """Lists the axes of a value in the body whose sizes may change from step to step."""
        return [axis for axis, size in enumerate(x.shape) if names_in(size) - self._outer_sizes]

    def as_input(self, states: list[Value]) -> Any:
        """Returns what the body is given for it."""
        return self.first

    def next_states(self, states: list[Value], output: Any) -> list[Value]:
        return []

    def rows(self, output: Any) -> list[Value]:
        return []

    def result(self, states: list[Value], stacks: Iterator[Value]) -> Any:
        """Returns what it is after the loop. It takes one of `stacks` for each of its rows."""
        return self.as_input(states)


class _State(Carried):
    """Keeps a tensor, or a sequence's stacked items, as one state.

    If it starts empty and a Concat along `axis` gives the next, that decides its other axes.
    """

    def __init__(self, graph: Graph, first: Any, output: str, axis: int | None = None) -> None:
        super().__init__(graph, first, output)
        self.is_sequence = isinstance(first, list | Stacked | Joined)
        self.first_states = [self._value(first)]
        self.axis = axis if 0 in self.first_states[0].shape else None

    def _value(self, tensor: Any) -> Value:
        if tensor is None:
            raise UnsupportedError("it carries an optional that is empty at times")
        return rows_of(self.graph, tensor) if self.is_sequence else as_data(self.graph, tensor)

    def as_input(self, states: list[Value]) -> Any:
        return Stacked(states[0]) if self.is_sequence else states[0]

    def next_states(self, states: list[Value], output: Any) -> list[Value]:
        (state,), following = states, self._value(output)
        if self.axis is not None:
            axes = [arguments.axis(self.axis, following.ndim), *self._varying(following)]
            empty = _emptied(following, axes)
            raise CarriedError(self, lambda: _State(self.graph, empty(), self.output))
        if following.ndim != state.ndim:
            raise UnsupportedError(
                f"a step changes {self.output!r} from {state.shape} to {following.shape}; "
                "its rank must stay the same"
            )
        return [following]


class _Growing(Carried):
    """Keeps what steps append to a tensor along `axis`, or else to a sequence, as a stack."""

    def __init__(self, graph: Graph, first: Any, piece: str, axis: int | None) -> None:
        super().__init__(graph, first, piece)
        self.axis = axis

    def rows(self, output: Any) -> list[Value]:
        piece = as_data(self.graph, output)
        if self.axis is None:
            # If several of an item's sizes vary, each call checks that its items agree.
            varying = self._varying(piece)
            if len(varying) == 1:
                self._give_way(_Appended, piece, varying[0])
            return [piece]
        axis = arguments.axis(self.axis, piece.ndim)
        if self.first.ndim == piece.ndim and 0 not in _without(self.first.shape, axis):
            piece = _conformed(piece, self.first.shape, axis)
        if axis in self._varying(piece):
            self._give_way(_Concatenated, piece, axis)
        return [piece]

    def _give_way(self, kind: type[_Concatenated], piece: Value, axis: int) -> None:
        empty = _emptied(piece, self._varying(piece))
        raise CarriedError(
            self, lambda: kind(self.first, self.output, axis, empty()), is_ragged=self.axis is None
        )

    def result(self, states: list[Value], stacks: Iterator[Value]) -> Any:
        rows = next(stacks)
        if self.axis is not None:
            return concat_without_empties(
                self.graph, [self.first, joined(rows, self.axis)], self.axis
            )
        if isinstance(self.first, list) and not self.first:
            return Stacked(rows)
        return Stacked(shapes.concat([rows_of(self.graph, self.first), rows]))


class _Concatenated(Carried):
    """Keeps a tensor that grows by pieces of different lengths, which each step then copies."""

    def __init__(self, first: Any, piece: str, axis: int, empty: Value) -> None:
        super().__init__(empty.graph, first, piece)
        self.axis = axis
        self.first_states = self._start(empty)

    def _start(self, empty: Value) -> list[Value]:
        return [empty if 0 in self.first.shape else as_data(self.graph, self.first)]

    def as_input(self, states: list[Value]) -> Any:
        return states[0]

    def next_states(self, states: list[Value], output: Any) -> list[Value]:
        return [shapes.concat([states[0], as_data(self.graph, output)], self.axis)]


class _Appended(_Concatenated):
    """Does the same for a sequence, and keeps each item's length too."""

    def _start(self, empty: Value) -> list[Value]:
        graph, first, axis = self.graph, self.first, self.axis
        if isinstance(first, list):
            start = Joined(empty, axis, graph.constant(np.zeros(0), "int64"))
            first = reduce(appended, (as_data(graph, item) for item in first), start)
        elif not isinstance(first, Joined) or first.axis != axis:
            rows = rows_of(graph, first)
            lengths = shapes.expand(graph.constant(rows.shape[axis + 1], "int64"), rows.shape[:1])
            first = Joined(joined(rows, axis), axis, lengths)
        return [first.whole, first.lengths]

    def as_input(self, states: list[Value]) -> Any:
        return Joined(states[0], self.axis, states[1])

    def next_states(self, states: list[Value], output: Any) -> list[Value]:
        sequence = appended(self.as_input(states), as_data(self.graph, output))
        return [sequence.whole, sequence.lengths]


def _emptied(x: Value, axes: Sequence[int]) -> Callable[[], Value]:
    """Returns what makes a value like x, but empty on these axes, once the body is undone."""
    shape = [0 if axis in axes else size for axis, size in enumerate(x.shape)]
    return lambda: shapes.expand(x.graph.constant(0, x.dtype), shape)


def _without(shape: Shape, axis: int) -> Shape:
    return (*shape[:axis], *shape[axis + 1 :])


def _conformed(piece: Value, shape: Shape, axis: int) -> Value:
    """Gives a piece the sizes of what it is appended to, which it must have on the other axes."""
    wanted = (*shape[:axis], piece.shape[axis], *shape[axis + 1 :])
    problem = f"shapes {shape} and {piece.shape} may differ only on axis {axis}"
    piece.graph.require(all_equal(piece.shape, wanted), problem)
    return shapes.as_shape(piece, wanted)


def _only_appends(body: GraphProto, number: int, node: NodeProto) -> bool:
    """Tells whether the node appends to a carried value, and the body has no other use for that."""
    before, operands = body.input[2 + number].name, list(filter(None, node.input))
    if len(operands) != 2 or models.source_of(body, operands[0]) != before:
        return False
    wanted = [operands[1], *(value.name for n, value in enumerate(body.output) if n != 1 + number)]
    read = (name for needed in models.needed_nodes(body, wanted) for name in models.reads(needed))
    return before not in {*wanted, *read}


def carried_values(graph: Graph, body: GraphProto, firsts: Sequence[Any]) -> list[Carried]:
    """Returns the simplest way to keep each of a Loop's carried values, given their first."""
    joins = {
        node.output[0]: node
        for node in body.node
        if models.op_type(node) in ("Concat", "SequenceInsert")
    }
    carried: list[Carried] = []
    for number, first in enumerate(firsts):
        after = body.output[1 + number].name
        source = models.source_of(body, after)
        join = joins.get(source)
        axis = join.attribute[0].i if join and join.attribute else None
        if source == body.input[2 + number].name:
            carried.append(Carried(graph, first, after))
        elif join and _only_appends(body, number, join):
            carried.append(_Growing(graph, first, join.input[1], axis))
        else:
            carried.append(_State(graph, first, after, axis))
    return carried
