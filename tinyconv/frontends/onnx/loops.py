"""Converts ONNX's Loop and Scan.

A Loop whose condition stays true becomes a `Scan`, and any other a `WhileLoop`. Exporters write
a list that a loop appends to as a carried value, which each step would copy whole:

    all = Concat(all, row)    or    all = SequenceInsert(all, row)

If nothing else in the body reads it, the rows become a stack, and are joined once after the loop.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from tinyconv.errors import GraphError, UnsupportedError
from tinyconv.frontends import arguments
from tinyconv.frontends.builder import functions, shapes, sizes
from tinyconv.frontends.builder.control import add_scan, add_while, as_flag, moved
from tinyconv.frontends.builder.graph import Checkpoint, Value
from tinyconv.frontends.onnx import model as models
from tinyconv.frontends.onnx.call import OnnxCall, converts
from tinyconv.frontends.onnx.carried import CarriedError, LoopValue, carried_values
from tinyconv.frontends.onnx.protos import GraphProto
from tinyconv.frontends.onnx.size_arithmetic import as_data, has_sizes
from tinyconv.ir.sizes import LONGEST_AXIS, is_dynamic, larger

MOST_UNROLLED = 64  # steps


@converts("Loop")
def _loop(call: OnnxCall) -> list[Any]:
    body: GraphProto = call.need("body")
    count, is_counted = _trip_count(call), _keeps_going(call, body)
    steps = _steps(call, count) if is_counted and count is not None else None
    start = Checkpoint(call.graph)
    try:
        return _as_region(call, body, count, steps)
    except UnsupportedError:
        if type(steps) is not int or not 0 < steps <= MOST_UNROLLED:
            raise
    # Copies of the body may change ranks, and may index a list of tensors that differ.
    start.restore()
    return _unrolled(call, body, steps)


def _as_region(call: OnnxCall, body: GraphProto, count: Any, steps: int | None) -> list[Any]:
    """Adds the loop, and starts over whenever a carried value needs a more general form."""
    carried = carried_values(call.graph, body, call.inputs[2:])
    while True:
        start = Checkpoint(call.graph)
        try:
            return _add_loop(call, body, carried, count, steps)
        except CarriedError as error:
            start.restore()
            carried[carried.index(error.carried)] = error.remedy()


def _trip_count(call: OnnxCall) -> Any:
    """Returns the most steps as a size or a value, or None. A huge number stands for no limit."""
    (count,) = call.items("M", 0) or [None]
    return None if type(count) is int and count > LONGEST_AXIS else count


def _keeps_going(call: OnnxCall, body: GraphProto) -> bool:
    """Tells whether the body only passes its condition on, or else gives a constant true."""
    name = body.output[0].name
    nodes = models.needed_nodes(body, [name])
    if not all(node.op_type in ("Identity", "Constant", "Cast") for node in nodes):
        return False
    if models.source_of(body, name, ("Identity", "Cast")) == body.input[1].name:
        return True
    if any(
        value.name in {name, *(x for node in nodes for x in node.input)} for value in body.input
    ):
        return False
    (condition,) = call.subgraph(body, [], [name])
    return isinstance(condition, np.ndarray) and not has_sizes(condition) and bool(condition.all())


def _steps(call: OnnxCall, count: Any) -> int:
    """Returns how many steps a counted loop takes: none if its first condition is false."""
    (starts,) = call.items("cond", 1) or [True]
    if not isinstance(count, Value) and not isinstance(starts, Value):
        return larger(count, 0) * (starts if is_dynamic(starts) else int(starts))
    count = functions.maximum(count, 0) if isinstance(count, Value) else larger(count, 0)
    return sizes.measure(count if starts is True else count * starts)


def _first_inputs(call: OnnxCall, body: GraphProto, number: Any) -> list[Any]:
    """Returns the first two inputs of a Loop's body: the step's number, and a true condition."""
    declared = (len(value.type.tensor_type.shape.dim) for value in body.input[:2])
    number_shape, flag_shape = ((1,) * rank for rank in declared)
    if call[1] is not None:
        flag_shape = call[1].shape
    if isinstance(number, Value):
        return [shapes.as_shape(number, number_shape), np.ones(flag_shape, bool)]
    return [np.full(number_shape, number, "int64"), np.ones(flag_shape, bool)]


def _add_loop(
    call: OnnxCall, body: GraphProto, carried: Sequence[LoopValue], count: Any, steps: int | None
) -> list[Any]:
    """Adds a `Scan` of `steps` steps if that is given, and else a `WhileLoop`."""
    graph = call.graph
    scanned = [value.name for value in body.output[1 + len(carried) :]]
    names = [body.output[0].name, *(x.output for x in carried), *scanned]

    def trace(inputs: list[Value]) -> list[Value]:
        number, *rest = inputs
        own = _shares(rest, [len(x.first_states) for x in carried])
        given = [x.as_input(states) for x, states in zip(carried, own, strict=True)]
        condition, *outputs = call.subgraph(
            body, [*_first_inputs(call, body, number), *given], names
        )
        states, rows = [number + 1], []
        for x, output in zip(carried, outputs, strict=False):
            states += x.next_states(output)
            rows += x.rows(output)
        rows += (as_data(graph, output) for output in outputs[len(carried) :])
        if steps is not None:
            return [*states, *rows]
        return [_flag(call, condition, states[0], count), *states, *rows]

    zero = graph.constant(0, "int64")
    first = [zero, *(state for x in carried for state in x.first_states)]
    if steps is None:
        results = add_while(_flag(call, call[1], zero, count), trace, first, call.layer)
    else:
        results = add_scan(trace, first, [], steps, name=call.layer)
    states = _shares(results[1:], [len(x.first_states) for x in carried])
    stacks = iter(results[len(first) :])
    return [*(x.result(own, stacks) for x, own in zip(carried, states, strict=True)), *stacks]


def _shares(values: Sequence[Value], counts: Sequence[int]) -> list[list[Value]]:
    remaining: Iterator[Value] = iter(values)
    return [[next(remaining) for _ in range(count)] for count in counts]


def _flag(call: OnnxCall, condition: Any, number: Value, count: Any) -> Value:
    """Tells whether the step with this number runs.

    As ONNX's runtimes do, it heeds the body's condition even if the node is given no first one.
    """
    flag = as_flag(
        call.graph, as_data(call.graph, np.array(True) if condition is None else condition)
    )
    return flag if count is None else flag & (number < count)


def _unrolled(call: OnnxCall, body: GraphProto, steps: int) -> list[Any]:
    states, rows = call.inputs[2:], []
    for number in range(steps):
        _, *outputs = call.subgraph(body, [*_first_inputs(call, body, number), *states])
        states = outputs[: len(states)]
        rows.append([as_data(call.graph, output) for output in outputs[len(states) :]])
    return [*states, *map(shapes.stack, zip(*rows, strict=True))]


@converts("Scan")
def _scan(call: OnnxCall) -> list[Value]:
    if call.opset < 9:
        return _batched_scan(call)
    values = [call.value(number) for number in range(len(call.inputs))]
    count = call.need("num_scan_inputs")
    states, sequences = values[:-count], values[-count:]
    axes = call.get("scan_input_axes") or [0] * count
    sequences = [
        moved(x, arguments.axis(axis, x.ndim), 0) for x, axis in zip(sequences, axes, strict=True)
    ]
    results = _scan_rows(call, states, sequences, call.get("scan_input_directions"), call.layer)
    for number, axis in enumerate(call.get("scan_output_axes") or (), len(states)):
        results[number] = moved(results[number], 0, arguments.axis(axis, results[number].ndim))
    return results


def _scan_rows(
    call: OnnxCall,
    states: list[Value],
    sequences: list[Value],
    directions: Sequence[int] | None,
    name: str | None = None,
) -> list[Value]:
    """Adds a `Scan` along the first axis. What goes against its direction is flipped."""
    graph, body = call.graph, call.need("body")
    reverse = bool(directions and all(directions))

    def along(values: list[Value], directions: Sequence[int] | None) -> list[Value]:
        pairs = zip(values, directions or [0] * len(values), strict=True)
        return [x if direction == reverse else shapes.flip(x, 0) for x, direction in pairs]

    def trace(inputs: list[Value]) -> list[Value]:
        return [as_data(graph, output) for output in call.subgraph(body, inputs)]

    results = add_scan(
        trace, states, along(sequences, directions), sequences[0].shape[0], reverse, name
    )
    return results[: len(states)] + along(
        results[len(states) :], call.get("scan_output_directions")
    )


def sample_inputs(call: OnnxCall, body: GraphProto) -> list[Any]:
    """Returns inputs of the right types for a body, with which survey.py can check its nodes."""

    def varying(x: Any) -> Any:
        return as_data(call.graph, x) if isinstance(x, np.ndarray) else x

    if call.node.op_type == "Loop":
        number = call.graph.constant(0, "int64")
        return [*_first_inputs(call, body, number), *map(varying, call.inputs[2:])]
    inputs = list(map(varying, call.inputs))
    if call.opset < 9:
        inputs = [x[0] for x in inputs[1:]]
    count = call.need("num_scan_inputs")
    axes = zip(inputs[-count:], call.get("scan_input_axes") or [0] * count, strict=True)
    return [*inputs[:-count], *(shapes.select(x, axis, 0) for x, axis in axes)]


def _batched_scan(call: OnnxCall) -> list[Value]:
    """Converts opset 8's Scan, whose operands have a batch axis, as a scan of scans.

    Each item may have a length of its own. The stacks of a shorter one are padded with zeros.
    """
    operands = [call.value(number) for number in range(1, len(call.inputs))]
    count = call.need("num_scan_inputs")
    if operands[-1].ndim < 2:
        raise GraphError("before opset 9, a sequence needs a batch axis and an axis of steps")
    batch, longest = operands[-1].shape[:2]
    lengths = [] if call[0] is None else [call.value(0)]

    def item(inputs: list[Value]) -> list[Value]:
        steps = sizes.measure(inputs.pop(), longest) if lengths else longest
        call.graph.require(steps <= longest, f"a sequence's length is over {longest}")
        states, sequences = inputs[:-count], [x[:steps] for x in inputs[-count:]]
        results = _scan_rows(call, states, sequences, call.get("directions"))
        for number, y in enumerate(results[len(states) :], len(states)):
            results[number] = shapes.pad(y, [0, 0] * (y.ndim - 1) + [0, longest - y.shape[0]])
        return results

    return add_scan(item, [], operands + lengths, batch, name=call.layer)
