"""Defines `Graph`, which collects nodes, and `Value`, the handle that builder functions pass on.

A `BuildStep` adds the nodes of one call to a graph. The three refer to one another.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, KeysView, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import astuple, dataclass, replace
from typing import Any

import networkx as nx

from tinyconv.errors import GraphError, UnsupportedError
from tinyconv.frontends import arguments
from tinyconv.frontends.builder.channels import (
    DynamicChannelsError as DynamicChannelsError,  # TEMPORARY
)
from tinyconv.frontends.builder.effects import Carried, format_effects, live_state
from tinyconv.frontends.builder.origin import Origin as Origin  # TEMPORARY
from tinyconv.frontends.builder.ports import Port as Port  # TEMPORARY
from tinyconv.frontends.builder.ports import named_size, port_of, shown_size
from tinyconv.frontends.builder.structure import Structure
from tinyconv.ir import ops
from tinyconv.ir.arrays import exactly
from tinyconv.ir.binding import bind
from tinyconv.ir.dtypes import DType
from tinyconv.ir.graph import Network, Node, Output
from tinyconv.ir.names import Namer
from tinyconv.ir.ops.movement import LARGEST_BROADCAST
from tinyconv.ir.ops.requirements import require
from tinyconv.ir.sizes import Size, Symbol
from tinyconv.ir.storage import load_network, load_sizes, migrated, store_network, store_sizes
from tinyconv.ir.text.listing import Listing
from tinyconv.ir.text.printing import format_network
from tinyconv.ir.types import Layout, Shape, TensorType

Operand = Any
"""A `Value`, or an array, tensor, list or scalar, which becomes a constant."""

OPERATORS: dict[str, Callable[..., Value]] = {}
"""The builder functions behind `Value`'s operators. They import this module, so the package's
`__init__` fills them in."""


class Graph:
    """A network under construction."""

    __module__ = "tinyconv.frontends.builder"  # where pickles find it

    def __init__(self) -> None:
        self._nodes: dict[str, Node] = {}
        self._outputs: dict[str, Output] = {}
        self._new_output_name = Namer(self._outputs)
        self._new_name = Namer(self._nodes)
        self._open: list[BuildStep] = []  # the builder calls in progress, outermost first
        self.kinds: dict[str, str] = {}  # for each layer, the function or imported op that made it
        self.name = ""  # of the model, for its report
        self.origin: Origin | None = None
        self.structure: Structure | None = None
        self.typical: dict[str, int] = {}  # open sizes, as an importer's example had them
        self.assumptions: list[tuple[int, str]] = []  # sizes that must not be negative, and why
        self.state: list[Carried] = []
        self.writes: dict[str, str] = {}  # the outputs that are new values of inputs, and of which
        self.against_gradients = ""  # why the graph's would not be the model's, if so

    def input(
        self,
        name: str,
        shape: Sequence[int | str],
        dtype: Any = "float32",
        layout: str | Layout = "NCHW",
    ) -> Value:
        """Declare an argument. `shape` is that of the array which the caller passes.

        A string in it names a size that each call reads from its arrays.
        """
        with BuildStep(self, "input", name).atomically() as step:
            listed = shape if arguments.is_sequence(shape) else [shape]
            sizes = arguments.sizes("a size", list(map(named_size, listed)), 0)
            order = arguments.layout(layout, len(sizes))
            logical = tuple(sizes[order.order.index(axis)] for axis in range(len(sizes)))
            return step.add(ops.Input(TensorType(logical, arguments.dtype(dtype), order)))

    def output(self, value: Value, name: str | None = None, layout: str | Layout = "NCHW") -> None:
        """Declare a result."""
        with _blaming("output", "output" if name is None else name):
            if name is not None:
                _check_name(name, isinstance(name, str) and name in self._outputs)
            if not isinstance(value, Value) or value.graph is not self:
                raise GraphError(f"got {type(value).__name__}; give one value of this graph")
            order = arguments.layout(layout, value.ndim)
        name = name or self._new_output_name("output")
        self._outputs[name] = Output(name, value.name, order)

    def constant(self, array: Operand, dtype: Any = "float32", name: str | None = None) -> Value:
        """A copy of `array` as a value. Operands become constants without this."""
        with BuildStep(self, "constant", name).atomically() as step:
            return step.constant(array, arguments.dtype(dtype), None)

    def require(self, condition: object, problem: str) -> None:
        """Of sizes. A comparison that depends on open ones is checked by each call."""
        self.assumptions += [(slack, problem) for slack in require(condition, problem)]

    @property
    def inputs(self) -> tuple[Port, ...]:
        return tuple(port_of(node.name, node, node.type.layout) for node in self.network.inputs)

    @property
    def outputs(self) -> tuple[Port, ...]:
        return tuple(
            port_of(o.name, self._nodes[o.value], o.layout) for o in self._outputs.values()
        )

    @property
    def names(self) -> KeysView[str]:
        """The names in use, as a live view."""
        return self._nodes.keys()

    @property
    def network(self) -> Network:
        """The graph as it stands, as immutable IR."""
        return Network(tuple(self._nodes.values()), tuple(self._outputs.values()))

    @property
    def live_state(self) -> list[Carried]:
        """The buffers by which one call changes the results of a later one."""
        return live_state(self.network, self.state)

    def with_network(self, network: Network) -> Graph:
        """A graph from the same model, with these nodes and outputs."""
        twin = Graph()
        twin._adopt(network, self.kinds)
        twin.name, twin.origin, twin.structure = self.name, self.origin, self.structure
        twin.typical, twin.assumptions = dict(self.typical), list(self.assumptions)
        twin.state, twin.writes = list(self.state), dict(self.writes)
        twin.against_gradients = self.against_gradients
        return twin

    def at(self, sizes: Mapping[str, int]) -> Graph:
        """This graph with numbers, or other sizes, for some of its open ones. They must fit."""
        if not sizes:
            return self
        twin = self.with_network(bind(self.network, sizes))
        assumptions = bind(tuple(self.assumptions), sizes)
        for slack, why in assumptions:
            if not isinstance(slack, Size) and slack < 0:
                given = ", ".join(f"{Symbol(name)}={size}" for name, size in sizes.items())
                raise GraphError(f"the graph cannot take {given}: {why}")
        twin.assumptions = [(slack, why) for slack, why in assumptions if isinstance(slack, Size)]
        names = (
            (shown_size(sizes.get(name, Symbol(name).size)), n) for name, n in self.typical.items()
        )
        twin.typical = {name: size for name, size in names if isinstance(name, str)}
        return twin

    def _adopt(self, network: Network, kinds: Mapping[str, str]) -> None:
        self._nodes.update(network.by_name)
        self._outputs.update((output.name, output) for output in network.outputs)
        self.kinds = {k: kinds.get(k, node.op.label) for node in network.nodes for k in node.layers}

    def __copy__(self, memo: object = None) -> Graph:
        """It can grow apart from this graph. Weights are shared, since none ever changes."""
        return self.with_network(self.network)

    __deepcopy__ = __copy__

    def __getstate__(self) -> dict[str, Any]:
        """All but the origin, which holds the torch or ONNX model."""
        own = self.structure
        structure = own and (own.arguments, own.results, own.fixed)
        return store_network(self.network) | {
            "kinds": self.kinds,
            "structure": structure,
            "typical": self.typical,
            "assumptions": store_sizes(tuple(self.assumptions)),
            "state": list(map(astuple, self.state)),
            "writes": self.writes,
            "against_gradients": self.against_gradients,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        Graph.__init__(self)
        state = migrated(state)
        self._adopt(load_network(state), state["kinds"])
        self.typical, self.assumptions = state["typical"], list(load_sizes(state["assumptions"]))
        self.state = [Carried(*names) for names in state["state"]]
        self.writes, self.against_gradients = state["writes"], state["against_gradients"]
        self.structure = state["structure"] and Structure(*state["structure"])

    def to_networkx(self) -> nx.DiGraph[str]:
        """A vertex for each node, with its `op`, `shape` and `dtype`, and an edge for each read."""
        edges = self.network.edges
        for name, node in self._nodes.items():
            edges.add_node(name, op=node.op.label, shape=node.type.shape, dtype=node.type.dtype)
        return edges

    def __repr__(self) -> str:
        effects = format_effects(self.state, self.writes, self.against_gradients)
        return format_network(self.network, self.assumptions, effects)

    def _repr_html_(self) -> str:
        return Listing.of(repr(self), "python")._repr_html_()


def _check_name(name: object, taken: bool) -> None:
    if not isinstance(name, str) or not name:
        raise GraphError("a name must be a string that is not empty")
    if taken:
        raise GraphError("that name is in use; choose another")


@contextmanager
def _blaming(label: str, name: object) -> Iterator[None]:
    try:
        yield
    except (GraphError, UnsupportedError) as error:
        error.args = (f"{label} {name!r}: {error}",)
        raise error from None


class BuildStep:
    """One call of a builder function: a named node, and the parts that lead up to it."""

    def __init__(self, graph: Graph, label: str, name: str | None) -> None:
        self.graph, self.label = graph, label
        hint = f"{graph._open[0].name}.{label}" if graph._open else label
        self.name: str = graph._new_name(hint) if name is None else name

    @contextmanager
    def atomically(self) -> Iterator[BuildStep]:
        """A mistake raises with the node's name, and leaves the graph as it was."""
        nodes, kinds = self.graph._nodes, self.graph.kinds
        self._nodes_before, kinds_before = len(nodes), len(kinds)
        assumed = len(self.graph.assumptions)
        self.graph._open.append(self)
        try:
            with nullcontext() if self.graph._open[1:] else _blaming(self.label, self.name):
                _check_name(self.name, isinstance(self.name, str) and self.name in nodes)
                yield self
        except BaseException:
            for added, before in ((nodes, self._nodes_before), (kinds, kinds_before)):
                while len(added) > before:
                    added.popitem()
            del self.graph.assumptions[assumed:]
            raise
        finally:
            self.graph._open.pop()

    def finish(self, value: Value) -> Value:
        """Give this step's name to the value that its parts ended with."""
        nodes = self.graph._nodes
        if len(nodes) == self._nodes_before or value.name != next(reversed(nodes)):
            return value
        nodes[self.name] = replace(nodes.pop(value.name), name=self.name)
        return Value(self.graph, nodes[self.name])

    def add(self, op: ops.Op, *operands: Value, part: str | None = None) -> Value:
        stem = self.graph._open[0].name if isinstance(op, ops.Constant) else self.name
        name = self.graph._new_name(f"{stem}.{part}") if part else self.name
        inferred = op.infer(*(operand.node.type for operand in operands))
        layer = self.graph._open[0]
        node = Node(name, op, tuple(operand.name for operand in operands), inferred, layer.name)
        self.graph._nodes[name], self.graph.kinds[layer.name] = node, layer.label
        return Value(self.graph, node)

    def constant(
        self, array: Operand, dtype: DType, role: str | None, is_parameter: bool = True
    ) -> Value:
        """A large array that is only a broadcast of a small one is kept as that."""
        if isinstance(array, Size):
            listed = self.add(ops.Arange(array, 0, 1, dtype), part=f"{role or 'size'}.cells")
            return self.add(ops.Reshape(()), listed, part=role)
        try:
            whole = arguments.real_array(array)
        except ValueError as error:
            raise GraphError(f"{role or 'the array'}: {error}") from None
        is_large = whole.size > LARGEST_BROADCAST
        cells: Any = (*(slice(1 if is_large and not step else None) for step in whole.strides), ...)
        try:
            copy = exactly(whole[cells], dtype)
        except ValueError as error:
            raise GraphError(f"{role or 'the array'}: {error}") from None
        copy.flags.writeable = False
        if copy.shape == whole.shape:
            return self.add(ops.Constant(copy, is_parameter), part=role)
        small = self.add(ops.Constant(copy, is_parameter), part=f"{role or 'array'}.cells")
        return self.add(ops.Expand(whole.shape), small, part=role)


def _operator(function: str, is_reflected: bool = False) -> Callable[[Value, Operand], Value]:
    """Makes the method of `Value` for a binary operator."""
    if is_reflected:
        return lambda x, other: OPERATORS["binary"](function, other, x)
    return lambda x, other: OPERATORS["binary"](function, x, other)


@dataclass(frozen=True, eq=False)
class Value:
    """A tensor in a graph. Its shape is channels-first, whatever the layout."""

    graph: Graph
    node: Node

    __array_ufunc__ = None  # makes `array + value` call __radd__

    @property
    def name(self) -> str:
        return self.node.name

    @property
    def shape(self) -> Shape:
        return self.node.type.shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def dtype(self) -> DType:
        return self.node.type.dtype

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", True)
    __floordiv__, __rfloordiv__ = _operator("floor_divide"), _operator("floor_divide", True)
    __mod__, __rmod__ = _operator("remainder"), _operator("remainder", True)
    __and__, __rand__ = _operator("bitwise_and"), _operator("bitwise_and", True)
    __or__, __ror__ = _operator("bitwise_or"), _operator("bitwise_or", True)
    __xor__, __rxor__ = _operator("bitwise_xor"), _operator("bitwise_xor", True)
    __lt__, __le__, __gt__, __ge__ = map(_operator, ("lt", "le", "gt", "ge"))
    __hash__ = object.__hash__

    def __eq__(self, other: Operand) -> Any:
        return _equality("eq", self, other)

    def __ne__(self, other: Operand) -> Any:
        return _equality("ne", self, other)

    def __invert__(self) -> Value:
        return OPERATORS["~"](self)

    def __bool__(self) -> bool:
        if self.dtype == "bool":
            raise GraphError(f"{self.name!r} is known only in a call; use tc.where, not `if`")
        return True

    def __neg__(self) -> Value:
        return self * -1

    def __pow__(self, exponent: Operand) -> Value:
        return OPERATORS["**"](self, exponent)

    def __rpow__(self, base: Operand) -> Value:
        return OPERATORS["binary"]("pow", base, self)

    def __abs__(self) -> Value:
        with BuildStep(self.graph, "abs", None).atomically() as step:
            return step.add(ops.Elementwise("abs"), self)

    def __matmul__(self, other: Operand) -> Value:
        return OPERATORS["@"](self, other)

    def __rmatmul__(self, other: Operand) -> Value:
        return OPERATORS["@"](other, self)

    def __getitem__(self, key: Any) -> Value:
        return OPERATORS["[]"](self, key)

    def __iter__(self) -> Iterator[Value]:
        return (self[position] for position in range(self.shape[0]))

    def __repr__(self) -> str:
        return f"Value({self.name!r}, shape={self.shape}, dtype={self.dtype!r})"


@dataclass(frozen=True, eq=False, repr=False)
class _Equality(Value):
    """As a truth value it compares the handles, so that `in` and `index` work on lists of them."""

    truth: bool

    def __bool__(self) -> bool:
        return self.truth


def _equality(function: str, x: Value, other: Operand) -> Any:
    try:
        result = OPERATORS["binary"](function, x, other)
    except GraphError:
        return NotImplemented
    return _Equality(result.graph, result.node, (x is other) == (function == "eq"))


Step = BuildStep  # TEMPORARY
