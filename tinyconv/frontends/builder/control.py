"""Builds branches and loops, by calling the user's functions once on values of the graph.

The nodes that a function adds then move into a region. Whatever it has read from outside is
captured. Its constants stay outside, so that all of a built graph's weights are in one place.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from tinyconv.errors import GraphError
from tinyconv.frontends import arguments
from tinyconv.frontends.builder import functions, shapes
from tinyconv.frontends.builder.callbacks import Literals, as_values, call_on, graph_of
from tinyconv.frontends.builder.graph import BuildStep, Checkpoint, Graph, Operand, Value
from tinyconv.frontends.builder.nesting import Nesting
from tinyconv.frontends.builder.random_keys import current_key, drawing_from, existing_key, new_key
from tinyconv.frontends.builder.sizes import new_size
from tinyconv.ir import ops
from tinyconv.ir.binding import names_in
from tinyconv.ir.graph import Control, Guarded, Node, Region, Result
from tinyconv.ir.regions import Cond, Scan, WhileLoop
from tinyconv.ir.sizes import Constraint, holds, larger
from tinyconv.ir.types import Shape, TensorType

__all__ = ["cond", "scan", "while_loop"]

Tracer = Callable[[list[Value]], Sequence[Value]]
"""Builds a region's outputs from its own inputs."""


def cond(
    predicate: Operand,
    if_true: Callable[..., Any],
    if_false: Callable[..., Any],
    *operands: Any,
    name: str | None = None,
) -> Any:
    """Returns `if_true(*operands)` or `if_false(*operands)`, and runs only that one.

    Both must give values of the same ranks and dtypes, nested alike. Their sizes may differ.
    """
    graph = graph_of("cond", (predicate, operands), if_true, if_false)
    given = operands[0] if len(operands) == 1 else operands
    literals, nestings = Literals(graph), list[Nesting]()

    def then(_: list[Value]) -> list[Value]:
        nestings[:] = [Nesting(call_on(if_true, given, spreads=given is operands))]
        return literals.first(nestings[0].leaves)

    def otherwise(_: list[Value]) -> list[Value]:
        returned = Nesting(call_on(if_false, given, spreads=given is operands))
        return literals.second(nestings[0].leaves_of(returned, "its branches"))

    results = literals.settled(lambda: add_cond(as_flag(graph, predicate), then, otherwise, name))
    return nestings[0].filled(results)


def scan(
    step: Callable[[Any, Any], tuple[Any, Any]],
    state: Any,
    xs: Any,
    dim: int = 0,
    reverse: bool = False,
    *,
    name: str | None = None,
) -> tuple[Any, Any]:
    """Runs `state, y = step(state, x)` for each x along `dim`. Returns the last state and all y.

    Each of `state`, `xs` and y may be a tuple or a dict of values, and y may be None. The ys are
    stacked along `dim`, or along their last axis if they have too few.
    """
    graph = graph_of("scan", (state, xs), step)
    literals, of_state, of_xs = Literals(graph), Nesting(state), Nesting(xs)
    of_ys: list[Nesting] = []

    def trace(inputs: list[Value]) -> list[Value]:
        count = len(of_state.leaves)
        returned = step(of_state.filled(inputs[:count]), of_xs.filled(inputs[count:]))
        if not isinstance(returned, tuple | list) or len(returned) != 2:
            raise GraphError("scan: its step must return a pair: the next state, and y or None")
        of_ys[:] = [Nesting(returned[1])]
        states = of_state.leaves_of(Nesting(returned[0]), "its first and next states")
        return literals.second([*states, *of_ys[0].leaves])

    def build() -> tuple[Any, Any]:
        sequences = as_values(graph, of_xs.leaves)
        if not sequences or min(x.ndim for x in sequences) == 0:
            raise GraphError("scan: xs must hold values with an axis to step along")
        dims = [arguments.axis(dim, x.ndim) for x in sequences]
        sequences = [moved(x, axis, 0) for x, axis in zip(sequences, dims, strict=True)]
        first = literals.first(of_state.leaves)
        results = add_scan(trace, first, sequences, sequences[0].shape[0], bool(reverse), name)
        stacks = [moved(y, 0, min(dims[0], y.ndim - 1)) for y in results[len(first) :]]
        return of_state.filled(results[: len(first)]), of_ys[0].filled(stacks)

    return literals.settled(build)


def while_loop(
    test: Callable[..., Operand], body: Callable[..., Any], state: Any, *, name: str | None = None
) -> Any:
    """Sets `state = body(state)` for as long as `test(state)` is true, and returns the last state.

    A tuple is passed whole or as several arguments, as the function takes it. The state's sizes
    may change from step to step, but not its ranks or dtypes.
    """
    graph = graph_of("while_loop", state, test, body)
    literals, nesting = Literals(graph), Nesting(state)

    tested: list[Operand] = []

    def flag_for(states: Sequence[Value]) -> Value:
        tested.append(call_on(test, nesting.filled(states)))
        return _flag(graph, tested[-1])

    def trace(inputs: list[Value]) -> list[Value]:
        returned = Nesting(call_on(body, nesting.filled(inputs)))
        states = literals.second(nesting.leaves_of(returned, "its first and next states"))
        return [flag_for(states), *states]

    def build() -> Any:
        first = literals.first(nesting.leaves)
        last = add_while(flag_for(first), trace, first, name)
        # A state's size may be a plain number until the last trace, once it is seen to change.
        _check_is_no_equality(graph, tested[-1])
        return nesting.filled(last)

    return literals.settled(build)


# These three take and return flat lists of values, and serve the importers too.


def add_cond(flag: Value, then: Tracer, otherwise: Tracer, name: str | None = None) -> list[Value]:
    """Adds a `Cond`, and returns its results."""
    graph = flag.graph
    first, second = _trace(graph, then), _trace(graph, otherwise)
    with BuildStep(graph, "cond", name).atomically() as step:
        _check_alike("its branches give", first.types, second.types)
        sizes: dict[tuple[int, int], int] = {}  # one for each distinct pair that disagrees

        def merged(one: int, other: int) -> int:
            if one == other:
                return one
            if (one, other) not in sizes:
                sizes[one, other] = new_size(graph, "count", larger(one, other))
            return sizes[one, other]

        pairs = zip(first.types, second.types, strict=True)
        result_shapes = tuple(tuple(map(merged, x.shape, y.shape)) for x, y in pairs)
        captures = _captures(graph, first, second)
        regions = first.region(captures), second.region(captures)
        return _add(step, Cond(*regions, result_shapes, tuple(sizes.values())), flag, *captures)


def add_scan(
    trace: Tracer,
    states: Sequence[Value],
    sequences: Sequence[Value],
    steps: int,
    reverse: bool = False,
    name: str | None = None,
) -> list[Value]:
    """Adds a `Scan` along the first axis. Returns the last states, and then the stacks.

    `trace` takes the states and the sequences' rows. It returns the next states, and rows to stack.
    """
    graph = [*states, *sequences][0].graph
    row_types = [TensorType.plain(x.shape[1:], x.dtype) for x in sequences]
    body, sizes, keys = _trace_with_key(graph, trace, states, row_types, flags=0)
    count, states = len(states), [*states, *keys]
    with BuildStep(graph, "scan", name).atomically() as step:
        rows, captures = _rows(graph, body, len(states), sizes), _captures(graph, body)
        op = Scan(
            body.region(captures), steps, len(states), len(sequences), rows, tuple(sizes), reverse
        )
        results = _add(step, op, *states, *sequences, *captures)
    return results[:count] + results[len(states) :]


def add_while(
    flag: Value, trace: Tracer, states: Sequence[Value], name: str | None = None
) -> list[Value]:
    """Adds a `WhileLoop`. Returns the last states, and then the stacks.

    `trace` takes the states. It returns the next flag, the next states, and rows to stack.
    """
    graph = flag.graph
    body, sizes, keys = _trace_with_key(graph, trace, states, [], flags=1)
    count, states = len(states), [*states, *keys]
    with BuildStep(graph, "while_loop", name).atomically() as step:
        rows, captures = _rows(graph, body, 1 + len(states), sizes), _captures(graph, body)
        steps = new_size(graph, "steps")
        op = WhileLoop(body.region(captures), steps, len(states), rows, (steps, *sizes))
        results = _add(step, op, flag, *states, *captures)
    return results[:count] + results[len(states) :]


def as_flag(graph: Graph, predicate: Operand) -> Value:
    """Returns a condition as a boolean with no axes. It may be a comparison of dynamic sizes."""
    _check_is_no_equality(graph, predicate)
    return _flag(graph, predicate)


def _check_is_no_equality(graph: Graph, predicate: Operand) -> None:
    if isinstance(predicate, bool) and (graph._given_sizes or graph._late_sizes):
        raise GraphError(
            f"a condition is Python's {predicate}, as `==` and `!=` on a dynamic size always are; "
            "compare with < or >, or use Python's `if` for what is known already"
        )


def _flag(graph: Graph, predicate: Operand) -> Value:
    if isinstance(predicate, Constraint):
        predicate = graph.constant(holds(predicate.slack), "int64")
    (flag,) = as_values(graph, [predicate])
    if flag.node.type.size != 1:
        raise GraphError(f"a condition has shape {flag.shape}; it must be one element")
    return shapes.as_shape(functions.as_dtype(flag, "bool"), ())


@dataclass(frozen=True)
class _Traced:
    """The nodes of a region, before its captures are known."""

    nodes: list[Node]  # its own inputs are first
    outputs: Sequence[Value]
    assumptions: Guarded

    @property
    def types(self) -> list[TensorType]:
        return [output.node.type for output in self.outputs]

    def region(self, captures: Sequence[Value]) -> Region:
        """Makes the region. Each capture becomes an input with the name of the value outside."""
        own = [node for node in self.nodes if isinstance(node.op, ops.Input)]
        ports = [_input(x.name, x.node.type, x.node.layer) for x in captures]
        nodes = [*own, *ports, *self.nodes[len(own) :]]
        return Region.of(nodes, [output.name for output in self.outputs], self.assumptions)


def _input(name: str, type_: TensorType, layer: str) -> Node:
    plain = TensorType.plain(type_.shape, type_.dtype)
    return Node(name, ops.Input(plain), (), plain, layer)


def _trace(graph: Graph, trace: Tracer, types: Sequence[TensorType] = ()) -> _Traced:
    """Calls `trace` on new inputs of these types, and takes what it adds out of the graph."""
    start = Checkpoint(graph)
    inputs = []
    for type_ in types:
        with BuildStep(graph, "argument", None).atomically() as step:
            inputs.append(step.add(ops.Input(TensorType.plain(type_.shape, type_.dtype))))
    outputs = trace(inputs)
    for output in outputs:
        graph._check_visible(output)
    nodes, assumptions = start.enclose()
    if sum(isinstance(node.op, ops.Input) for node in nodes) > len(types):
        raise GraphError("an input is declared inside a branch or a loop; declare it before")
    return _Traced(nodes, outputs, assumptions)


def _trace_with_key(
    graph: Graph, trace: Tracer, states: Sequence[Value], rows: Sequence[TensorType], flags: int
) -> tuple[_Traced, list[int], list[Value]]:
    """Does as `_trace_loop`, and also returns the first values of any further states.

    A body that turns out to draw random numbers gets one, a key that changes with each step.
    """
    start, count = Checkpoint(graph), len(states)
    body, sizes = _trace_loop(graph, trace, states, rows, flags)
    key = existing_key(graph)
    if key is None or not any(key.name in node.inputs for node in body.nodes):
        return body, sizes, []

    def keyed(inputs: list[Value]) -> list[Value]:
        with drawing_from(inputs[count]):
            outputs = list(trace(inputs[:count] + inputs[count + 1 :]))
            outputs.insert(flags + count, new_key(graph))
        return outputs

    start.restore()
    key = current_key(graph)
    return *_trace_loop(graph, keyed, [*states, key], rows, flags), [key]


def _trace_loop(
    graph: Graph, trace: Tracer, states: Sequence[Value], rows: Sequence[TensorType], flags: int
) -> tuple[_Traced, list[int]]:
    """Traces a loop's body. Returns it with the sizes of the states' axes that change.

    Once a step turns out to change an axis, that gets a size of its own and the trace starts over.
    """
    types = [state.node.type for state in states]
    sizes: list[int] = []
    while True:
        start = Checkpoint(graph)
        body = _trace(graph, trace, [*types, *rows])
        following = body.types[flags:][: len(types)]
        _check_alike("a loop's first and next states are", types, following)

        def general(size: int, next_size: int) -> int:
            if size == next_size or size in sizes:
                return size
            sizes.append(new_size(graph, "count", larger(size, next_size, 8)))
            return sizes[-1]

        count = len(sizes)
        pairs = zip(types, following, strict=True)
        types = [replace(x, shape=tuple(map(general, x.shape, y.shape))) for x, y in pairs]
        if len(sizes) == count:
            return body, sizes
        start.restore()


def _rows(graph: Graph, body: _Traced, first: int, sizes: list[int]) -> tuple[Shape, ...]:
    """Returns the shapes of a body's outputs from `first` on, as they are known outside it.

    An axis that depends on a size from inside the loop gets a new one, which joins `sizes`.
    """
    defined = (node.op.sizes for node in body.nodes if isinstance(node.op, Control))
    inner = names_in((*sizes, *defined))

    def outside(size: int) -> int:
        if inner.isdisjoint(names_in(size)):
            return size
        sizes.append(new_size(graph, "count", size))
        return sizes[-1]

    return tuple(tuple(map(outside, row.shape)) for row in body.types[first:])


def _captures(graph: Graph, *regions: _Traced) -> list[Value]:
    """Returns the values from outside that any of the regions reads."""
    names: list[str] = []
    for region in regions:
        read = [name for node in region.nodes for name in node.inputs]
        names += [x for x in (*read, *(y.name for y in region.outputs)) if x in graph._nodes]
    return [Value(graph, graph._nodes[name]) for name in dict.fromkeys(names)]


def _add(step: BuildStep, op: Control, *operands: Value) -> list[Value]:
    """Adds a node with regions, and one that picks each of its results."""
    token = step.add(op, *operands)
    picks = (Result(number, y.shape, y.dtype) for number, y in enumerate(op.results))
    return [step.add(pick, token, part="result") for pick in picks]


def _check_alike(what: str, first: Sequence[TensorType], second: Sequence[TensorType]) -> None:
    kinds = [[(len(x.shape), x.dtype) for x in types] for types in (first, second)]
    if kinds[0] != kinds[1]:
        one, other = (", ".join(map(str, types)) or "nothing" for types in (first, second))
        raise GraphError(f"{what} {one} and {other}; they must have the same ranks and dtypes")


def moved(x: Value, source: int, destination: int) -> Value:
    """Moves one axis to another place. Both count from the start."""
    if source == destination:
        return x
    order = [axis for axis in range(x.ndim) if axis != source]
    order.insert(destination, source)
    return shapes.permute(x, order)
