"""Defines `Graph`, which collects nodes, and `Value`, the handle that builder functions pass on.

A `BuildStep` adds the nodes of one call to a graph. The three refer to one another.
"""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Container, Iterator, KeysView, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import astuple, dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from tinyconv.archive import Archive
from tinyconv.errors import GraphError, UnsupportedError
from tinyconv.files import FilePath
from tinyconv.frontends import arguments
from tinyconv.frontends.builder.effects import Carried, format_effects, live_state
from tinyconv.frontends.builder.interning import interned
from tinyconv.frontends.builder.origin import Origin
from tinyconv.frontends.builder.ports import named_size, port_of, shown_size
from tinyconv.frontends.graph_files import decode_into, save_graph
from tinyconv.frontends.signature import Port, Signature
from tinyconv.frontends.structure import Structure
from tinyconv.ir import ops
from tinyconv.ir.arrays import exactly, real_array
from tinyconv.ir.binding import bind, names_in
from tinyconv.ir.dtypes import DType
from tinyconv.ir.evaluate import Array
from tinyconv.ir.graph import Guarded, Network, Node, Output
from tinyconv.ir.names import Namer
from tinyconv.ir.ops.movement import LARGEST_BROADCAST
from tinyconv.ir.ops.requirements import require
from tinyconv.ir.sizes import Size, Symbol
from tinyconv.ir.storage import load_network, load_value, migrated, store_network, store_value
from tinyconv.ir.text.listing import Listing
from tinyconv.ir.text.printing import format_network
from tinyconv.ir.types import Layout, Shape, TensorType

if TYPE_CHECKING:
    import networkx as nx

Operand = Any
"""A `Value`, or an array, tensor, list or scalar, which becomes a constant."""

OPERATORS: dict[str, Callable[..., Value]] = {}
"""The builder functions behind `Value`'s operators. They import this module, so the package's
`__init__` fills them in."""


class Graph:
    """Collects the nodes of a network while it is built.

    Declare the inputs, pass their values to `tc` functions, and declare the outputs:

        g = tc.Graph()
        x = g.input("x", (1, 3, 224, 224))
        g.output(tc.relu(tc.conv(x, weight)))
        program = tc.compile(g)

    A graph is mutable. The compiler works on its `network`, which is an immutable snapshot.
    """

    __module__ = "tinyconv.frontends.builder"  # where pickles find it

    def __init__(self) -> None:
        self._nodes: dict[str, Node] = {}
        self._outputs: dict[str, Output] = {}
        self._new_output_name = Namer(self._outputs)
        self._enclosed: dict[str, Node] = {}  # the nodes that have moved into regions
        self._new_name = Namer(self._nodes, self._enclosed)
        self._given_sizes: set[str] = set()  # the names of those in the inputs' shapes
        self._late_sizes: set[str] = set()  # and of those that nodes define
        self._measured: dict[object, tuple[tuple[Node, ...], Any]] = {}  # see sizes.py
        self._steps: list[BuildStep] = []  # the builder calls in progress, outermost first
        self._loop_keys: list[Value] = []  # the random key of each loop in progress that draws
        # Maps each layer (the nodes of one outermost step) to the function or op that made it.
        self.kinds: dict[str, str] = {}
        # The shape constraints. Each is a size that must not be negative, and the message if it is.
        self.assumptions: list[tuple[int, str]] = []

        # An importer fills in the rest.
        self.name = ""  # the model's name, for its report
        self.origin: Origin | None = None
        self.structure: Structure | None = None
        self.typical: dict[str, int] = {}  # a hint for each dynamic size, from the example inputs
        self.state: list[Carried] = []  # the buffers that the model updates
        self.writes: dict[str, str] = {}  # maps an output to the input that it overwrites
        self.against_gradients = ""  # why the graph's gradients would not be the model's, if so

    def input(
        self,
        name: str,
        shape: Sequence[int | str],
        dtype: Any = "float32",
        layout: str | Layout = "NCHW",
    ) -> Value:
        """Declares an input, and returns its value.

        `shape` is that of the array which the caller passes, in `layout` ("NCHW" or "NHWC"). The
        value's own shape is always channels-first. A string in `shape` names a dynamic size, which
        each call reads from its arrays.
        """
        with BuildStep(self, "input", name).atomically() as step:
            listed = shape if arguments.is_sequence(shape) else [shape]
            sizes = arguments.sizes("a size", list(map(named_size, listed)), 0)
            for late in sorted(names_in(sizes) & self._late_sizes):
                raise GraphError(f"the size {late!r} depends on the data; choose another name")
            self._given_sizes |= names_in(sizes)
            order = arguments.layout(layout, len(sizes))
            logical = tuple(sizes[order.order.index(axis)] for axis in range(len(sizes)))
            return step.add(ops.Input(TensorType(logical, arguments.dtype(dtype), order)))

    def output(self, value: Value, name: str | None = None, layout: str | Layout = "NCHW") -> None:
        """Declares a value as an output, which a call returns in `layout` ("NCHW" or "NHWC")."""
        with _blaming("output", "output" if name is None else name):
            if name is not None:
                _check_name(name, self._outputs)
            if not isinstance(value, Value) or value.graph is not self:
                raise GraphError(f"got {type(value).__name__}; give one value of this graph")
            self._check_visible(value)
            order = arguments.layout(layout, value.ndim)
        name = name or self._new_output_name("output")
        self._outputs[name] = Output(name, value.name, order)

    def _check_visible(self, value: Value) -> None:
        if value.name not in self._nodes and value.name in self._enclosed:
            raise GraphError(f"{value.name!r} exists only inside a branch or a loop; return it")

    def constant(self, array: Operand, dtype: Any = "float32", name: str | None = None) -> Value:
        """Returns a value that holds a copy of `array`.

        It is seldom needed, since builder functions make constants of the arrays that they get.
        """
        with BuildStep(self, "constant", name).atomically() as step:
            return step.constant(array, arguments.dtype(dtype), None)

    def require(self, condition: object, problem: str) -> None:
        """Adds a shape constraint: a comparison of sizes, or a list of them.

        If it cannot hold, this raises GraphError(problem). If it depends on dynamic sizes, each
        call of the program checks it.
        """
        self.assumptions += [(slack, problem) for slack in require(condition, problem)]

    @property
    def inputs(self) -> tuple[Port, ...]:
        """Describes the inputs, in the order in which a call takes them."""
        return tuple(port_of(node.name, node, node.type.layout) for node in self.network.inputs)

    @property
    def outputs(self) -> tuple[Port, ...]:
        """Describes the outputs, in the order in which a call returns them."""
        return tuple(
            port_of(o.name, self._nodes[o.value], o.layout) for o in self._outputs.values()
        )

    @property
    def signature(self) -> Signature:
        """Describes how the graph is called."""
        inputs, outputs = self.inputs, self.outputs
        input_places = {port.name: place for place, port in enumerate(inputs)}
        # A module that writes to an argument is imported with one extra output for it.
        written_inputs = {
            place: input_places[self.writes[port.name]]
            for place, port in enumerate(outputs)
            if port.name in self.writes
        }
        return Signature(
            inputs=inputs,
            outputs=outputs,
            is_dynamic=self.network.has_dynamic_inputs,
            has_late_outputs=any(names_in(port.sizes) & self._late_sizes for port in outputs),
            structure=self.structure,
            written_inputs=written_inputs,
            hides_writes=bool(self.against_gradients),
            state=tuple(buffer.before for buffer in self.live_state),
        )

    @property
    def names(self) -> KeysView[str]:
        """Returns the names of the nodes, those in regions too, as a live view."""
        return ChainMap(self._nodes, self._enclosed).keys()

    @property
    def network(self) -> Network:
        """Returns the graph as it stands, as immutable IR."""
        nodes, outputs = tuple(self._nodes.values()), tuple(self._outputs.values())
        guarded = self._late_sizes and self._late_sizes & names_in(tuple(self.assumptions))
        return Network(nodes, outputs, guarded_sizes=tuple(sorted(guarded)))

    @property
    def live_state(self) -> list[Carried]:
        """Returns the buffers by which one call changes the results of a later one."""
        return live_state(self.network, self.state)

    def with_network(self, network: Network) -> Graph:
        """Returns a graph with the nodes and outputs of `network`, and all else from this one."""
        graph = Graph()
        graph._adopt(network, self.kinds)
        graph.assumptions = list(self.assumptions)
        graph.name = self.name
        graph.origin = self.origin
        graph.structure = self.structure
        graph.typical = dict(self.typical)
        graph.state = list(self.state)
        graph.writes = dict(self.writes)
        graph.against_gradients = self.against_gradients
        return graph

    def at(self, sizes: Mapping[str, int]) -> Graph:
        """Returns this graph with some dynamic sizes replaced by numbers, or by other sizes.

        Raises GraphError if they break a shape constraint.
        """
        if not sizes:
            return self
        graph = self.with_network(bind(self.network, sizes))
        graph.assumptions = []
        for slack, problem in bind(tuple(self.assumptions), sizes):
            if isinstance(slack, Size):
                graph.assumptions.append((slack, problem))
            elif slack < 0:
                listed = ", ".join(f"{Symbol(name)}={size}" for name, size in sizes.items())
                raise GraphError(f"the graph cannot take {listed}: {problem}")
        graph.typical = {}
        for name, hint in self.typical.items():
            new_name = shown_size(sizes.get(name, Symbol(name).size))
            if isinstance(new_name, str):  # A size that became a number needs no hint.
                graph.typical[new_name] = hint
        return graph

    def _adopt(self, network: Network, kinds: Mapping[str, str]) -> None:
        """Fills an empty graph from a network. A layer that `kinds` lacks takes its op's label."""
        self._nodes.update(network.by_name)
        self._outputs.update((output.name, output) for output in network.outputs)
        self._enclosed.update((n.name, n) for n in network.all_nodes() if n.name not in self._nodes)
        if network.is_dynamic:
            self._given_sizes.update(*(node.size_names for node in network.inputs))
            self._late_sizes.update(symbol.name for symbol in network.all_late_sizes())
        self.kinds = {
            layer: kinds.get(layer, node.op.label)
            for node in network.all_nodes()
            for layer in node.layers
        }

    def __copy__(self, memo: object = None) -> Graph:
        """Returns a graph that can grow apart from this one. They share their read-only weights."""
        return self.with_network(self.network)

    __deepcopy__ = __copy__

    def __getstate__(self) -> dict[str, Any]:
        """Returns what a pickle or a file stores. That leaves out `origin`, the source model."""
        structure = None
        if self.structure is not None:
            structure = (self.structure.arguments, self.structure.results, self.structure.fixed)
        return store_network(self.network) | {
            "name": self.name,
            "kinds": self.kinds,
            "structure": structure,
            "typical": self.typical,
            "assumptions": store_value(tuple(self.assumptions)),
            "state": list(map(astuple, self.state)),
            "writes": self.writes,
            "against_gradients": self.against_gradients,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        Graph.__init__(self)
        state = migrated(state)
        self._adopt(load_network(state), state["kinds"])
        self.name = state.get("name", "")
        self.typical = dict(state["typical"])
        self.assumptions = list(load_value(state["assumptions"]))
        self.state = [Carried(*names) for names in state["state"]]
        self.writes = dict(state["writes"])
        self.against_gradients = state["against_gradients"]
        if state["structure"]:
            self.structure = Structure(*state["structure"])

    def save(self, path: FilePath) -> None:
        """Writes a `.tinyconv` file with no machine code, which `tc.load_graph` reads.

        An earlier file is replaced whole or not at all.
        """
        save_graph(self, path)

    def to_networkx(self) -> nx.DiGraph[str]:
        """Returns the dataflow graph. Each vertex has its node's `op`, `shape` and `dtype`.

        The nodes of a branch or a loop lie between its operands and the node that holds them.
        """
        import networkx as nx  # Nothing else needs it, and it is slow to import.

        edges: nx.DiGraph[str] = nx.DiGraph()
        network = self.network.flattened
        for name, node in network.by_name.items():
            edges.add_node(name, op=node.op.label, shape=node.type.shape, dtype=node.type.dtype)
            edges.add_edges_from((source, name) for source in node.inputs)
            # A node depends on the `measure` of each size in it too.
            definers = (network.late_sizes.get(size) for size in sorted(node.size_names))
            measures = (x for x in definers if x and x != name and not network[x].regions)
            edges.add_edges_from((measure, name) for measure in measures)
        return edges

    def __repr__(self) -> str:
        effects = format_effects(self.state, self.writes, self.against_gradients)
        return format_network(self.network, self.assumptions, effects)

    def _repr_html_(self) -> str:
        return Listing.of(repr(self), "python")._repr_html_()


def load_graph(path: FilePath) -> Graph:
    """Reads the graph from a `.tinyconv` file, a program's included. It runs nothing in the file.

    A user's ops and containers are found by name, so their modules must have been imported.
    """
    archive = Archive(path)
    archive.verify()
    return decode_graph(archive)


def decode_graph(archive: Archive) -> Graph:
    """Returns the graph in a file whose content has `"graph": encode_graph(...)`."""
    graph = Graph()
    decode_into(graph, archive)
    return graph


def _check_name(name: object, taken: Container[str]) -> None:
    if not isinstance(name, str) or not name:
        raise GraphError("a name must be a string that is not empty")
    if name in taken:
        raise GraphError("that name is in use; choose another")


@contextmanager
def _blaming(label: str, name: object) -> Iterator[None]:
    """Starts the message of an error from the block with the call's label and name."""
    try:
        yield
    except (GraphError, UnsupportedError) as error:
        error.args = (f"{label} {name!r}: {error}",)
        raise error from None


class Checkpoint:
    """Remembers how far a graph has been built."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self._tables: list[dict[str, Any]] = [graph._nodes, graph._enclosed, graph.kinds]
        self._lengths = list(map(len, self._tables))
        self._assumptions = len(graph.assumptions)

    def restore(self) -> None:
        """Removes all that has been added since."""
        for table, length in zip(self._tables, self._lengths, strict=True):
            while len(table) > length:
                table.popitem()
        del self.graph.assumptions[self._assumptions :]

    def enclose(self) -> tuple[list[Node], Guarded]:
        """Takes out the nodes and the constraints since, for a region. Constants and keys stay."""
        graph = self.graph
        added = [graph._nodes.popitem()[1] for _ in range(len(graph._nodes) - self._lengths[0])]
        for node in reversed(added):
            stays = isinstance(node.op, ops.Constant | ops.RandomKey)
            (graph._nodes if stays else graph._enclosed)[node.name] = node
        assumptions = tuple(graph.assumptions[self._assumptions :])
        del graph.assumptions[self._assumptions :]
        return [node for node in reversed(added) if node.name in graph._enclosed], assumptions


class BuildStep:
    """Adds the nodes of one call of a builder function, or of one imported op.

    The result takes the step's `name`, such as "conv". The nodes that lead up to it are its
    *parts*, with names such as "conv.weight". Steps nest when one builder function calls another.
    The outermost is the *layer* that the user wrote, which errors and profiles name.
    """

    def __init__(self, graph: Graph, label: str, name: str | None) -> None:
        self.graph = graph
        self.label = label
        stem = f"{graph._steps[0].name}.{label}" if graph._steps else label
        self.name: str = graph._new_name(stem) if name is None else name

    @contextmanager
    def atomically(self) -> Iterator[BuildStep]:
        """Runs the step. If it raises, its nodes are removed, and the error names the layer."""
        graph = self.graph
        self._nodes_before = len(graph._nodes)
        start = Checkpoint(graph)
        is_outermost = not graph._steps
        graph._steps.append(self)
        try:
            with _blaming(self.label, self.name) if is_outermost else nullcontext():
                _check_name(self.name, graph.names)
                yield self
        except BaseException:
            start.restore()
            raise
        finally:
            graph._steps.pop()

    @contextmanager
    def suspended(self) -> Iterator[None]:
        """Leaves the innermost step, which is this one, so that a region's layers are their own."""
        self.graph._steps.pop()
        try:
            yield
        finally:
            self.graph._steps.append(self)

    def finish(self, value: Value) -> Value:
        """Gives the step's name to a result that other builder functions made.

        Only the newest node is renamed, and only if this step added it: others may have readers.
        """
        nodes = self.graph._nodes
        if len(nodes) == self._nodes_before or value.name != next(reversed(nodes)):
            return value
        nodes[self.name] = replace(nodes.pop(value.name), name=self.name)
        return Value(self.graph, nodes[self.name])

    def add(self, op: ops.Op, *operands: Value, part: str | None = None) -> Value:
        """Adds a node and infers its type. It is the step's result, unless `part` names it."""
        layer = self.graph._steps[0]
        stem = layer.name if isinstance(op, ops.Constant) else self.name
        name = self.graph._new_name(f"{stem}.{part}") if part else self.name
        for operand in operands:
            self.graph._check_visible(operand)
        inferred = op.infer(*(operand.node.type for operand in operands))
        node = Node(name, op, tuple(operand.name for operand in operands), inferred, layer.name)
        self.graph._nodes[name] = node
        self.graph.kinds[layer.name] = layer.label
        return Value(self.graph, node)

    def constant(
        self, array: Operand, dtype: DType, role: str | None, is_parameter: bool = True
    ) -> Value:
        """Adds a read-only copy of an array as the part `role`. A dynamic size becomes a scalar.

        `is_parameter` is False for a table that the builder made up, which is no model's weight.
        """
        if isinstance(array, Size):
            vector = self.add(ops.Arange(array, 0, 1, dtype), part=f"{role or 'size'}.elements")
            return self.add(ops.Reshape(()), vector, part=role)
        try:
            whole = real_array(array)
            is_shared = whole.dtype == dtype and _is_immutable(whole)
            copy = whole.view() if is_shared else exactly(_without_broadcast(whole), dtype)
        except ValueError as error:
            raise GraphError(f"{role or 'the array'}: {error}") from None
        copy.flags.writeable = False
        copy = interned(copy)
        if copy.shape == whole.shape:
            return self.add(ops.Constant(copy, is_parameter), part=role)
        small = self.add(ops.Constant(copy, is_parameter), part=f"{role or 'array'}.elements")
        return self.add(ops.Expand(whole.shape), small, part=role)


def _is_immutable(array: Array) -> bool:
    """Tells whether an array lies densely in `bytes` that nothing can write, so needs no copy."""
    owner: object = array
    while type(owner) is np.ndarray and not owner.flags.writeable:
        owner = owner.base
    return type(owner) is bytes and array.flags.c_contiguous and array.flags.aligned


def _without_broadcast(array: Array) -> Array:
    """Cuts each broadcast axis of a large array to size 1, so that a copy of it stays small."""
    if array.size <= LARGEST_BROADCAST:
        return array
    return array[tuple(slice(1) if stride == 0 else slice(None) for stride in array.strides)]


def _operator(function: str) -> Callable[[Value, Operand], Value]:
    """Makes the method of `Value` for a binary operator, such as `__add__`."""
    return lambda x, other: OPERATORS["binary"](function, x, other)


def _reflected(function: str) -> Callable[[Value, Operand], Value]:
    """Makes the method for a binary operator with the value on its right, such as `__radd__`."""
    return lambda x, other: OPERATORS["binary"](function, other, x)


@dataclass(frozen=True, eq=False)
class Value:
    """Stands for a tensor in a graph. Builder functions take and return these.

    It has a shape and a dtype, but no data until the program runs. Its shape is channels-first,
    whatever the layout. Python's operators and NumPy's indexing add nodes to its graph.
    """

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

    @property
    def is_visible(self) -> bool:
        """Tells whether new nodes may read it: no region has enclosed it, and it was not undone."""
        return self.graph._nodes.get(self.name) is self.node

    __add__, __radd__ = _operator("add"), _reflected("add")
    __sub__, __rsub__ = _operator("sub"), _reflected("sub")
    __mul__, __rmul__ = _operator("mul"), _reflected("mul")
    __truediv__, __rtruediv__ = _operator("div"), _reflected("div")
    __floordiv__, __rfloordiv__ = _operator("floor_divide"), _reflected("floor_divide")
    __mod__, __rmod__ = _operator("remainder"), _reflected("remainder")
    __and__, __rand__ = _operator("bitwise_and"), _reflected("bitwise_and")
    __or__, __ror__ = _operator("bitwise_or"), _reflected("bitwise_or")
    __xor__, __rxor__ = _operator("bitwise_xor"), _reflected("bitwise_xor")
    __lshift__, __rlshift__ = _operator("bitwise_left_shift"), _reflected("bitwise_left_shift")
    __rshift__, __rrshift__ = _operator("bitwise_right_shift"), _reflected("bitwise_right_shift")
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
            raise GraphError(
                f"{self.name!r} is known only in a call; use tc.cond or tc.where, not `if`"
            )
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
    """The result of `==` or `!=`: an elementwise comparison that also has a truth value.

    `bool(x == y)` tells whether x and y are one object, so that `x in values` works on a list.
    """

    truth: bool

    def __bool__(self) -> bool:
        return self.truth


def _equality(function: str, x: Value, other: Operand) -> Any:
    """Adds the comparison "eq" or "ne". If `other` is no operand, Python compares identities."""
    try:
        result = OPERATORS["binary"](function, x, other)
    except GraphError:
        return NotImplemented
    truth = x is other if function == "eq" else x is not other
    return _Equality(result.graph, result.node, truth)
