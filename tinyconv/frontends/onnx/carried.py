"""Decides how each value that an ONNX Loop carries is kept: as states, as a stack, or not at all.

loops.py traces the body once for each attempt. A way that turns out not to fit raises
`CarriedError`, which names a more general one.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from tinyconv.errors import UnsupportedError
from tinyconv.frontends import arguments
from tinyconv.frontends.builder import shapes
from tinyconv.frontends.builder.graph import Graph, Value
from tinyconv.frontends.onnx import model as models
from tinyconv.frontends.onnx.containers import SEQUENCES, Form, Stacked, joined, rows_of, zeros
from tinyconv.frontends.onnx.movement import concat_without_empties
from tinyconv.frontends.onnx.protos import GraphProto, NodeProto
from tinyconv.frontends.onnx.size_arithmetic import as_data
from tinyconv.ir.binding import names_in
from tinyconv.ir.ops.requirements import all_equal
from tinyconv.ir.types import Shape


class CarriedError(Exception):
    """Says that `carried` must give way to what `remedy` makes, once the body has been undone."""

    def __init__(self, carried: LoopValue, remedy: Callable[[], LoopValue]) -> None:
        self.carried = carried
        self.remedy = remedy


class LoopValue:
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

    def next_states(self, output: Any) -> list[Value]:
        return []

    def rows(self, output: Any) -> list[Value]:
        return []

    def result(self, states: list[Value], stacks: Iterator[Value]) -> Any:
        """Returns what it is after the loop. It takes one of `stacks` for each of its rows."""
        return self.as_input(states)


class _Tensor(LoopValue):
    """Keeps a tensor as one state.

    If it starts empty and a Concat along `axis` gives the next, that decides its other axes.
    """

    def __init__(self, graph: Graph, first: Any, output: str, axis: int | None = None) -> None:
        super().__init__(graph, first, output)
        self.first_states = [as_data(graph, first)]
        self.axis = axis if 0 in first.shape else None

    def as_input(self, states: list[Value]) -> Any:
        return states[0]

    def next_states(self, output: Any) -> list[Value]:
        graph, following = self.graph, as_data(self.graph, output)
        if self.axis is not None:
            axes = [arguments.axis(self.axis, following.ndim), *self._varying(following)]
            shape = [0 if axis in axes else size for axis, size in enumerate(following.shape)]
            raise CarriedError(
                self, lambda: _Tensor(graph, zeros(graph, shape, following.dtype), self.output)
            )
        if following.ndim != self.first.ndim:
            raise UnsupportedError(
                f"a step changes {self.output!r} from {self.first.shape} to {following.shape}; "
                "its rank must stay the same"
            )
        return [following]


class _Sequence(LoopValue):
    """Keeps a sequence in some form. Without one, the body gets the first, and so shows which."""

    def __init__(self, graph: Graph, first: Any, output: str, form: Form | None = None) -> None:
        super().__init__(graph, first, output)
        self.form = form
        self.first_states = form.values(graph, first) if form else []

    def as_input(self, states: list[Value]) -> Any:
        return self.form.sequence(iter(states)) if self.form else self.first

    def next_states(self, output: Any) -> list[Value]:
        if not isinstance(output, SEQUENCES):
            raise UnsupportedError("it carries an optional that is empty at times")
        form = Form.of(output, self._outer_sizes) or Form.of(self.first, self._outer_sizes)
        if form and form.improves_on(self.form):
            raise CarriedError(self, lambda: _Sequence(self.graph, self.first, self.output, form))
        return self.form.values(self.graph, output) if self.form else []


class _Growing(LoopValue):
    """Keeps what steps append to a tensor along `axis`, or else to a sequence, as a stack.

    Pieces of different lengths make no stack. It then gives way to what `general` makes.
    """

    def __init__(
        self,
        graph: Graph,
        first: Any,
        piece: str,
        axis: int | None,
        general: Callable[[], LoopValue],
    ) -> None:
        super().__init__(graph, first, piece)
        self.axis = axis
        self.general = general

    def rows(self, output: Any) -> list[Value]:
        piece = as_data(self.graph, output)
        if self.axis is None:
            # If several of an item's sizes vary, each call checks that its items agree.
            is_ragged = len(self._varying(piece)) == 1 or not _all_like(self.first, piece)
        else:
            axis = arguments.axis(self.axis, piece.ndim)
            if self.first.ndim == piece.ndim and 0 not in _without(self.first.shape, axis):
                piece = _conformed(piece, self.first.shape, axis)
            is_ragged = axis in self._varying(piece)
        if is_ragged:
            raise CarriedError(self, self.general)
        return [piece]

    def result(self, states: list[Value], stacks: Iterator[Value]) -> Any:
        rows = next(stacks)
        if self.axis is not None:
            parts = [self.first, joined(rows, self.axis)]
            return concat_without_empties(self.graph, parts, self.axis)
        if isinstance(self.first, list) and not self.first:
            return Stacked(rows)
        return Stacked(shapes.concat([rows_of(self.graph, self.first), rows]))


def _all_like(sequence: Any, item: Value) -> bool:
    """Tells whether a sequence's items are known to have the shape of one more."""
    if isinstance(sequence, list):
        return all(earlier.shape == item.shape for earlier in sequence)
    return isinstance(sequence, Stacked) and sequence.rows.shape[1:] == item.shape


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


def carried_values(graph: Graph, body: GraphProto, firsts: Sequence[Any]) -> list[LoopValue]:
    """Returns the simplest way to keep each of a Loop's carried values, given their first."""
    joins = {
        node.output[0]: node
        for node in body.node
        if models.op_type(node) in ("Concat", "SequenceInsert")
    }
    carried: list[LoopValue] = []
    for number, first in enumerate(firsts):
        after = body.output[1 + number].name
        source = models.source_of(body, after)
        join = joins.get(source)
        axis = join.attribute[0].i if join and join.attribute else None
        general = partial(_as_states, graph, first, after, axis)
        if source == body.input[2 + number].name:
            carried.append(LoopValue(graph, first, after))
        elif join and _only_appends(body, number, join):
            carried.append(_Growing(graph, first, join.input[1], axis, general))
        else:
            carried.append(general())
    return carried


def _as_states(graph: Graph, first: Any, output: str, axis: int | None) -> LoopValue:
    if isinstance(first, SEQUENCES):
        return _Sequence(graph, first, output)
    return _Tensor(graph, first, output, axis)
