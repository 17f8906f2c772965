"""`Graph`, which collects nodes, and `Value`, the handle that builder functions pass around."""

from __future__ import annotations

from collections.abc import Callable, Iterator, KeysView, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import astuple, dataclass, field, replace
from typing import Any

import networkx as nx

from tinyconv.errors import GraphError, UnsupportedError
from tinyconv.frontends import arguments
from tinyconv.frontends.builder.effects import Carried, format_effects, live_state
from tinyconv.frontends.builder.promotion import dtype_beside, exact_dtype
from tinyconv.frontends.builder.structure import Structure
from tinyconv.ir import ops
from tinyconv.ir.arrays import exactly
from tinyconv.ir.binding import bind
from tinyconv.ir.dtypes import FLOATS, DType, promoted
from tinyconv.ir.graph import Network, Node, Output
from tinyconv.ir.names import Namer
from tinyconv.ir.ops.base import require
from tinyconv.ir.ops.elementwise import COMPARISONS, ON_INTEGERS
from tinyconv.ir.ops.movement import LARGEST_BROADCAST
from tinyconv.ir.sizes import Size, Symbol
from tinyconv.ir.storage import load_network, load_sizes, migrated, store_network, store_sizes
from tinyconv.ir.text.listing import Listing
from tinyconv.ir.text.printing import format_network
from tinyconv.ir.types import Layout, Shape, TensorType

Operand = Any
"""A `Value`, or an array, tensor, list or scalar, which becomes a constant."""

OPERATORS: dict[str, Callable[..., Value]] = {}
"""Those of `Value` that are builder functions. The package fills it in."""


@dataclass(frozen=True)
class Port:
    """An input or an output. `shape` is that of the caller's array, with open sizes as text."""

    name: str
    shape: tuple[Any, ...]
    dtype: DType
    layout: Layout
    sizes: Shape = field(default=(), repr=False, compare=False)  # the same, for arithmetic


class DynamicChannelsError(GraphError):
    """A weight meets an open size. An importer starts again, with `fixed` in its place."""

    def __init__(self, message: str, fixed: Mapping[str, int] | None = None) -> None:
        super().__init__(message)
        self.fixed = fixed or {}


@dataclass(frozen=True)
class Origin:
    """The model that a graph was imported from."""

    description: str
    run: Callable[[Sequence[Any], DType], Sequence[Any]]  # its outputs, computed in that dtype
    is_exact: bool  # whether `run` honours float64, and so can stand in for the graph as built
    trace: Callable[[Sequence[Any]], Mapping[str, Any]] | None = None  # its values, by our names


class Graph:
    """A network under construction."""

    __module__ = "tinyconv.frontends.builder"  # where pickles find it

    def __init__(self) -> None:
        self._nodes: dict[str, Node] = {}
        self._outputs: dict[str, Output] = {}
        self._new_output_name = Namer(self._outputs)
        self._new_name = Namer(self._nodes)
        self._open: list[Step] = []  # the builder calls in progress, outermost first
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
        with Step(self, "input", name).atomically() as step:
            listed = shape if arguments.is_sequence(shape) else [shape]
            sizes = arguments.sizes("a size", list(map(_named, listed)), 0)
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
        with Step(self, "constant", name).atomically() as step:
            return step.constant(array, arguments.dtype(dtype), None)

    def require(self, condition: object, problem: str) -> None:
        """Of sizes. A comparison that depends on open ones is checked by each call."""
        self.assumptions += [(slack, problem) for slack in require(condition, problem)]

    @property
    def inputs(self) -> tuple[Port, ...]:
        return tuple(_port(node.name, node, node.type.layout) for node in self.network.inputs)

    @property
    def outputs(self) -> tuple[Port, ...]:
        return tuple(_port(o.name, self._nodes[o.value], o.layout) for o in self._outputs.values())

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
            (_shown(sizes.get(name, Symbol(name).size)), n) for name, n in self.typical.items()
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


def _port(name: str, node: Node, layout: Layout) -> Port:
    sizes = layout.shape(node.type.shape)
    return Port(name, tuple(map(_shown, sizes)), node.type.dtype, layout, sizes)


def _shown(size: int) -> int | str:
    if not isinstance(size, Size):
        return size
    return size.symbol.name if size.symbol else str(size)


def _named(size: Any) -> Any:
    if not isinstance(size, str):
        return size
    if not size.strip() or size.strip().lstrip("+-").isdecimal():
        raise GraphError(f"a size is the text {size!r}; give an integer, or a name such as 'n'")
    return Symbol(size).size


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


class Step:
    """One call of a builder function: a named node, and the parts that lead up to it."""

    def __init__(self, graph: Graph, label: str, name: str | None) -> None:
        self.graph, self.label = graph, label
        hint = f"{graph._open[0].name}.{label}" if graph._open else label
        self.name: str = graph._new_name(hint) if name is None else name

    @contextmanager
    def atomically(self) -> Iterator[Step]:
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


def as_value(graph: Graph, x: Operand, dtype: Any = None) -> Value:
    """An array becomes a constant, by default of its own dtype. A value stays as it is."""
    return x if isinstance(x, Value) else graph.constant(x, x.dtype if dtype is None else dtype)


def check_graph(graph: Graph, *operands: Operand) -> None:
    if any(isinstance(x, Value) and x.graph is not graph for x in operands):
        raise GraphError("its operands belong to different graphs; build them in one")


def check_fixed(what: str, size: int, wanted: int) -> None:
    """For an axis that a weight meets."""
    if isinstance(size, Size):
        fixed = {size.symbol.name: wanted} if size.symbol else {}
        raise DynamicChannelsError(
            f"{what} is the open size {size}, but the weight fixes it; give {wanted}", fixed
        )


@contextmanager
def building(
    label: str, name: str | None, **operands: Operand
) -> Iterator[tuple[Step, list[Value]]]:
    """Start a node in the graph of its operands, and give those as values."""
    first = next((x for x in operands.values() if isinstance(x, Value)), None)
    if first is None:
        kinds = ", ".join(type(x).__name__ for x in operands.values()) or "nothing"
        raise GraphError(f"{label}: got {kinds}; an operand must be a value from Graph.input")
    with Step(first.graph, label, name).atomically() as step:
        check_graph(first.graph, *operands.values())
        dtype = promoted(x.dtype for x in operands.values() if isinstance(x, Value))
        values = [
            x if isinstance(x, Value) else step.constant(x, dtype_beside(x, dtype), role)
            for role, x in operands.items()
        ]
        yield step, values


def promote(step: Step, values: Sequence[Value], *least: DType) -> list[Value]:
    """The values in the widest of their dtypes, and of any that are named."""
    widest = promoted([*least, *(value.dtype for value in values)])
    return [v if v.dtype == widest else step.add(ops.Cast(widest), v, part="cast") for v in values]


def arithmetic(function: str, x: Operand, other: Operand, name: str | None = None) -> Value:
    """A number keeps its value: the op runs in a dtype that holds it, and its result is cast."""
    operands = {"x": x, "other": other}
    given = {role: value for role, value in operands.items() if isinstance(value, Value)}
    with building(function, name, **given or operands) as (step, values):
        dtype = promoted(value.dtype for value in values)
        for constant in (operands[role] for role in operands.keys() - given):
            dtype = dtype_beside(constant, dtype)
        if dtype not in FLOATS and function not in ON_INTEGERS:
            dtype = "float32"
        if dtype == "bool":
            function = {"add": "bitwise_or", "mul": "bitwise_and"}.get(function, function)
        is_rounded = function in COMPARISONS and dtype in FLOATS  # as torch compares
        values = [
            x
            if role in given
            else step.constant(x, dtype if is_rounded else exact_dtype(x, dtype), role)
            for role, x in operands.items()
        ]
        values, op = promote(step, values, dtype), ops.Elementwise(function)
        if function in COMPARISONS or values[0].dtype == dtype:
            return step.add(op, *values)
        return step.add(ops.Cast(dtype, rounds=False), step.add(op, *values, part="wide"))


def _operator(function: str, is_reflected: bool = False) -> Callable[[Value, Operand], Value]:
    return lambda x, other: arithmetic(function, *((other, x) if is_reflected else (x, other)))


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
        return arithmetic("pow", base, self)

    def __abs__(self) -> Value:
        with building("abs", None, x=self) as (step, values):
            return step.add(ops.Elementwise("abs"), *values)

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
        result = arithmetic(function, x, other)
    except GraphError:
        return NotImplemented
    return _Equality(result.graph, result.node, (x is other) == (function == "eq"))
