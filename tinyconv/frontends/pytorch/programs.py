"""Turns a whole lowered program into a `Graph`: its ports, its ops, and the graphs inside them.

An op that is refused does not end the translation. A stand-in of torch's shape and dtype takes the
place of its result, so that one error can list all obstacles.
"""

from __future__ import annotations

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from itertools import zip_longest
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from tinyconv.errors import Error, GraphError, UnsupportedError
from tinyconv.frontends import arguments
from tinyconv.frontends.builder import control, functions, shapes, sizes
from tinyconv.frontends.builder.channels import DynamicChannelsError
from tinyconv.frontends.builder.graph import Graph, Value
from tinyconv.frontends.pytorch import scalars
from tinyconv.frontends.pytorch.branching import Fork
from tinyconv.frontends.pytorch.exported import (
    attribute_names,
    is_number,
    op_name,
    subgraph_of,
    user_outputs,
)
from tinyconv.frontends.pytorch.exporting import AxisNames
from tinyconv.frontends.pytorch.folding import draws_random_numbers, fold_constants, varying_calls
from tinyconv.frontends.pytorch.lowering import Lowered
from tinyconv.frontends.pytorch.obstacles import place_of, refusal
from tinyconv.frontends.pytorch.regions import REGION_CONVERTERS, as_flag, as_values
from tinyconv.frontends.pytorch.scalars import Number
from tinyconv.frontends.pytorch.translation import Translation, has_converter
from tinyconv.ir.binding import names_in
from tinyconv.ir.dtypes import DTYPES
from tinyconv.ir.sizes import Size, Symbol, can_prove, smaller
from tinyconv.torch_internals import is_scalar_assertion, python_type_of, tensors_in, tree_map


class ProgramTranslation(Translation):
    """Builds the graph of one program, with numbers for the dynamic sizes in `fixed_sizes`."""

    def __init__(self, program: Lowered, fixed_sizes: Mapping[str, int]) -> None:
        super().__init__(program.constants, fixed_sizes)
        self.program = program
        self._obstacles: dict[Node, Error] = {}
        self._depth = 0  # how many regions enclose the present node
        self._asserted: list[int] = []  # the slacks of the assertions in the innermost one
        # The traces of a Python `if` repeat one another. Equal computations get equal numbers.
        self._numbering = _ValueNumbering()
        self._computed: dict[str, Any] = {}

    def build(self, axis_names: Sequence[AxisNames]) -> Graph:
        """Returns the graph, or raises one error for all obstacles."""
        program, names = self.program, attribute_names(self.program.exported)
        for node, axes in zip_longest(program.inputs, axis_names):
            with self._going_on_after(node):
                self.add_input(node, axes)
        for node, name in program.parameters.items():
            self.add_input(node, None, name)
        for node in program.state:
            self.add_state(node, names[node])

        problems = [*(x for path in program.paths() for x in path.obstacles), *_of_forks(program)]
        try:
            for output in self._after_assertions(self._outputs_of(program)):
                self.graph.output(output)
            for node, new_value in program.written_inputs.items():
                self.write_input(node, new_value)
            for node, new_value in program.state.items():
                self.update_state(node, new_value)
        except (GraphError, UnsupportedError) as error:
            if self._fixes_a_size(error):
                raise
            problems.append(error)
        if self._obstacles or problems:
            raise refusal(self._obstacles, problems) from None
        return self.finish()

    def _outputs_of(self, program: Lowered) -> list[Value]:
        """Translates one trace, whose inputs are in `results`, and all that follow its `if`."""
        for test, where in program.conditions:
            self.symbols.require(test, f"that differs from the example, for a test in {where}")
        if self.program.fork:
            self._numbering.add(program)
        self._run(program.calls)
        results = user_outputs(program.exported)
        if program.fork:
            return self._outputs_after(self.operand(results[0]), program.fork)
        return list(map(self._as_value, results))

    def _outputs_after(self, test: Any, fork: Fork[Lowered]) -> list[Value]:
        def side(answer: bool, _: list[Value]) -> list[Value]:
            with self._inside_region():
                return self._after_assertions(self._outputs_of_side(fork.taken(answer)))

        if isinstance(test, bool):  # Its size was that of a constant.
            return self._outputs_of_side(fork.taken(test))
        if len(fork.traced) == 2:
            flag, name = as_flag(self.graph, test), self._new_name("if")
            return control.add_cond(flag, partial(side, True), partial(side, False), name)
        answer, slack = isinstance(fork.otherwise, str), scalars.slack_of(self.graph, test)
        self._require(slack if answer else -slack - 1, fork.problem(not answer))
        return self._outputs_of_side(fork.taken(answer))

    def _outputs_of_side(self, side: Lowered) -> list[Value]:
        self.results |= side.constants
        self.symbols.known = {}  # Each trace has symbols of its own.
        ports = [*side.inputs, *side.parameters], [*self.program.inputs, *self.program.parameters]
        for node, first in zip(*ports, strict=True):
            self.results[node] = self.results[first]
            self.symbols.redeclare(node.meta["val"].shape, self.results[node].shape)
        return self._outputs_of(side)

    def _run(self, calls: Sequence[Node]) -> None:
        for node in calls:
            number = self._numbering.numbers.get(node)
            if number in self._computed:
                self.results[node] = self._computed[number]
                continue
            with self._going_on_after(node):
                if is_scalar_assertion(node.target):
                    self._add_assertion(node)
                elif op_name(node) in REGION_CONVERTERS:
                    self._call_with_regions(node)
                else:
                    self.call(node)
            if number and tensors_in(node.meta.get("val")):
                self._computed[number] = self.results[node]

    def _add_assertion(self, node: Node) -> None:
        """Makes a shape constraint. Outside regions, those on the inputs' sizes are conditions."""
        (test,) = node.all_input_nodes
        if not (self._depth or self._is_from_data(test)):
            return
        number = self.operand(test)
        if not scalars.is_about_strides(number):
            why = f"the module, or an op in it, asserts that {number} ({place_of(test)})"
            if _is_least_count_of_nms(test):
                why += "; torch.export assumes that of nms, so import the module itself"
            self._require(scalars.slack_of(self.graph, number), why)

    def _require(self, slack: int, why: str) -> None:
        self.graph.require(slack >= 0, why)
        if not can_prove(slack >= 0):
            self._asserted.append(slack)

    def _after_assertions(self, outputs: Sequence[Any]) -> list[Any]:
        """Makes an output depend on each asserted size, which would otherwise be dead code."""
        late = [slack for slack in self._asserted if sizes.is_late(self.graph, slack)]
        if not (late and outputs) or self._obstacles:
            return list(outputs)
        network = self.graph.network
        needed = network.needed_for(y.name for y in outputs if isinstance(y, Value))
        dead = {size for size, definer in network.late_sizes.items() if definer not in needed}
        if not (unchecked := [slack for slack in late if names_in(slack) & dead]):
            return list(outputs)
        (first,) = as_values(self.graph, outputs[:1])
        flag = self.graph.constant(smaller(*unchecked), "int64") >= 0
        return [functions.where(flag, first, first), *outputs[1:]]

    def _call_with_regions(self, node: Node) -> None:
        def operand(x: Node) -> Any:
            inner = subgraph_of(x)
            return partial(self._call_graph, inner) if inner else self.operand(x)

        if node.kwargs:
            raise UnsupportedError(f"it has the options {', '.join(node.kwargs)}")
        converter, name = REGION_CONVERTERS[op_name(node)], self._new_name(node.name)
        self.results[node] = converter(self.graph, name, *map_arg(node.args, operand))

    def _call_graph(self, module: GraphModule, *operands: Any) -> list[Any]:
        """Translates a graph that a higher-order op takes, and returns its outputs."""
        known, varying = {}, []
        with self._inside_region():
            for port, x in zip(module.graph.find_nodes(op="placeholder"), operands, strict=True):
                if isinstance(x, Value | Number | Size):
                    if is_number(port) and isinstance(x, Value):  # A loop carries it as a value.
                        x = scalars.number_in(x)
                    self.results[port] = x
                    varying.append(port)
                else:
                    known[port] = x
            calls = varying_calls(module.graph.nodes, varying)
            self.results |= fold_constants(module, known, set(calls))
            self._run(calls)
            outputs = map_arg(module.graph.output_node().args[0], self.operand)
            return self._after_assertions(
                outputs if isinstance(outputs, list | tuple) else [outputs]
            )

    @contextmanager
    def _inside_region(self) -> Iterator[None]:
        """Keeps what is learnt of sizes and values to the region, along with its constraints."""
        outside = self.symbols.known, self._computed, self._shape_agreements, self._asserted
        self.symbols.known, self._computed = dict(self.symbols.known), dict(self._computed)
        self._shape_agreements, self._asserted = [], []
        self._depth += 1
        try:
            yield
            for constraints, problem in self._shape_agreements:
                self.graph.require(constraints, problem)
        finally:
            self._depth -= 1
            self.symbols.known, self._computed, self._shape_agreements, self._asserted = outside

    def _fixes_a_size(self, error: Error) -> bool:
        """Tells whether the error asks to start again, with a number for a size of the inputs."""
        names = error.fixed if isinstance(error, DynamicChannelsError) else ()
        return any(not sizes.is_late(self.graph, Symbol(name).size) for name in names)

    @contextmanager
    def _going_on_after(self, node: Node) -> Iterator[None]:
        """Notes an error at a node as an obstacle, and gives the node a stand-in for its result."""
        try:
            yield
        except Error as error:
            if self._fixes_a_size(error):
                raise
            if not (_reads_unknown_dtype(node) and self._obstacles and has_converter(node)):
                is_of_channels = isinstance(error, DynamicChannelsError)
                self._obstacles[node] = UnsupportedError(error) if is_of_channels else error
            self.results[node] = tree_map(self._stand_in, node.meta.get("val"))

    def _stand_in(self, example: Any) -> Any:
        if example is None:
            return None
        if not isinstance(example, torch.Tensor):
            dtype = scalars.DTYPES.get(python_type_of(example), "int64")
            return shapes.expand(self.graph.constant(1, dtype) * 1, ())
        shape = []
        for size in example.shape:
            shape.append(sizes.new_size(self.graph, "count") if type(size) is not int else size)
            with suppress(UnsupportedError):
                shape[-1] = self.symbols.expected(size, shape[-1])
        dtype = arguments.dtype(example.dtype) if _has_known_dtype(example) else "float32"
        return shapes.expand(self.graph.constant(0, dtype), shape)


def _is_least_count_of_nms(test: Node) -> bool:
    sources = (x for size in test.all_input_nodes for x in size.all_input_nodes)
    return op_name(test) == "ge" and any(
        x.op == "call_function" and op_name(x) == "torchvision::nms" for x in sources
    )


def _has_known_dtype(example: torch.Tensor) -> bool:
    return str(example.dtype).removeprefix("torch.") in DTYPES


def _reads_unknown_dtype(node: Node) -> bool:
    """Tells whether an operand is complex, say. Then the op that made it is the obstacle."""
    examples = tensors_in([operand.meta.get("val") for operand in node.all_input_nodes])
    return not all(map(_has_known_dtype, examples))


def _of_forks(program: Lowered) -> Iterator[Error]:
    """Yields what keeps the traces of a Python `if` from being the sides of one branch."""
    if not program.fork:
        return
    paths = list(program.paths())
    problems = {
        "writes to an argument or a buffer": any(x.state or x.written_inputs for x in paths),
        "draws random numbers for that test": any(
            draws_random_numbers(node) for x in paths if x.fork for node in x.exported.graph.nodes
        ),
        "then returns its results in different containers": any(
            x.exported.call_spec.out_spec != paths[-1].exported.call_spec.out_spec
            for x in paths
            if not x.fork
        ),
    }
    for problem in filter(problems.get, problems):
        yield UnsupportedError(
            f"the module tests a size from the data in {program.fork.where}, and {problem}; "
            "use torch.cond there"
        )


class _ValueNumbering:
    """Gives the same number to the nodes of several traces that are sure to have the same value."""

    def __init__(self) -> None:
        self.numbers: dict[Node, str] = {}
        self._by_definition: dict[object, str] = {}

    def add(self, program: Lowered) -> None:
        definitions: dict[Node, object] = {node: n for n, node in enumerate(program.inputs)}
        names = attribute_names(program.exported)
        # torch names the tensors that a call makes from literals by their order, which may differ.
        literals = program.exported.graph_signature.inputs_to_lifted_tensor_constants
        for node, name in names.items():
            definitions[node] = _content(program.known[node]) if node.name in literals else name
        for node in program.exported.graph.nodes:
            if node.op == "call_function" and not draws_random_numbers(node):
                operands = map_arg((node.args, node.kwargs), self.numbers.__getitem__)
                definitions[node] = node.target, repr(operands)
            fresh = f"%{len(self._by_definition)}"
            self.numbers[node] = self._by_definition.setdefault(definitions.get(node, node), fresh)


def _content(tensor: torch.Tensor) -> object:
    elements = tensor.cpu().contiguous().flatten().view(torch.uint8).numpy()
    return tensor.dtype, tensor.shape, tensor.stride(), hashlib.sha256(elements.data).digest()
