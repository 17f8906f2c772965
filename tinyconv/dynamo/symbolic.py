"""Compiles one program for all the sizes that Dynamo has left dynamic in a graph.

A trace holds for one shape only. So here the graph is imported whole, by `from_torch`, and the
trace of its first call only supplies layouts. That takes a graph which does nothing but compute new
tensors, and all of whose ops are supported. Any other gets a `ReplayPlan` for each shape.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule, Node

from tinyconv.dynamo.running import on_device
from tinyconv.dynamo.traces import Trace, is_dense, layout_of, root
from tinyconv.errors import UnsupportedError
from tinyconv.frontends.builder.graph import Graph
from tinyconv.frontends.pytorch.importer import from_torch
from tinyconv.ir import ops
from tinyconv.ir.index import row_major
from tinyconv.ir.sizes import is_dynamic
from tinyconv.ir.types import Shape
from tinyconv.program.compiling import compile
from tinyconv.runtime.cpu.shape_function import REMEMBERED_SIZES
from tinyconv.torch_internals import example_value, expr_of


def _dynamic_name(size: Any) -> str | None:
    """Returns torch's name for a dynamic size, such as "s0", and None for anything else."""
    return str(size) if isinstance(size, torch.SymInt) and expr_of(size).free_symbols else None


class DynamicSignature:
    """Says where the dynamic sizes are among a graph's arguments, which go by position.

    Dynamo passes each dynamic size as an argument of its own, beside the tensors that have it. For
    `f(s0, x)` with an `x` of shape (s0, 3), `size_names` is {1: ["s0", None]}, and `size_arguments`
    is {0: (1, 0)}: the position of a tensor, and an axis of it.
    """

    def __init__(self, placeholders: Sequence[Node]) -> None:
        examples = [example_value(node) for node in placeholders]
        self.size_names: dict[int, list[str | None]] = {}
        axis_by_name: dict[str, tuple[int, int]] = {}
        for position, example in enumerate(examples):
            if not isinstance(example, torch.Tensor):
                continue
            names = [_dynamic_name(size) for size in example.shape]
            if any(names):
                self.size_names[position] = names
            axis_by_name |= {name: (position, axis) for axis, name in enumerate(names) if name}

        self.size_arguments: dict[int, tuple[int, int]] = {}
        self.redundant: set[int] = set()  # the arguments that say nothing which the tensors do not
        for position, example in enumerate(examples):
            name = _dynamic_name(example)
            if name in axis_by_name:
                self.size_arguments[position] = axis_by_name[name]
                self.redundant.add(position)
            elif name and not placeholders[position].users:  # It may be a stride.
                self.redundant.add(position)


def _strides_like(example: torch.Tensor, shape: Shape) -> list[int]:
    """Returns the strides of a dense tensor of this shape, with the example's order of axes."""
    axes = range(example.ndim)
    order = sorted(axes, key=lambda axis: (-example.stride()[axis], -example.shape[axis]))
    stored_strides = row_major([max(shape[axis], 1) for axis in order])
    return [stored_strides[order.index(axis)] for axis in axes]


def _is_new_tensor(result: Any, trace: Trace) -> bool:
    """Tells whether a result is as good as a tensor that `DynamicPlan` would allocate."""
    if not isinstance(result, Node) or root(result).op == "placeholder":
        return False
    example, whole = result.meta["val"], root(result).meta["val"]
    if not (isinstance(whole, torch.Tensor) and is_dense(whole) and example.nbytes == whole.nbytes):
        return False
    has_usual_strides = _strides_like(example, example.shape) == list(example.stride())
    return has_usual_strides and result.meta["mode"] == trace.mode


def returns_only_new_tensors(trace: Trace) -> bool:
    """Tells whether the call stays on one device, and each result has new memory to itself."""
    calls = (node for node in trace.graph.nodes if node.op == "call_function")
    devices = {node.meta["device"] for node in calls if "device" in node.meta}
    if len(devices) != 1 or not all(_is_new_tensor(result, trace) for result in trace.results):
        return False
    return len(set(map(root, trace.results))) == len(trace.results)


def _check_matches_trace(graph: Graph, trace: Trace) -> None:
    """Raises UnsupportedError unless the trace shows what the graph's results are at every size."""
    # The stride of an axis of size 1 is arbitrary, and does not show where a longer one would lie.
    hides_an_axis = any(
        is_dynamic(size) and traced_size == 1
        for port, result in zip(graph.outputs, trace.results, strict=True)
        for size, traced_size in zip(port.sizes, result.meta["val"].shape, strict=True)
    )
    if graph.signature.has_late_outputs:
        raise UnsupportedError("a result's size depends on the data")
    if hides_an_axis or graph.state or graph.writes:
        raise UnsupportedError("the example does not show the strides at other sizes")


def _with_traced_layouts(graph: Graph, inputs: Sequence[Node], results: Sequence[Node]) -> Graph:
    """Returns the graph with the layouts of these traced values at its inputs and outputs."""
    network = graph.network
    nodes = dict(network.by_name)
    for node, traced in zip(network.inputs, inputs, strict=True):
        type_ = replace(node.type, layout=layout_of(traced))
        nodes[node.name] = replace(node, op=ops.Input(type_), type=type_)
    outputs = tuple(
        replace(output, layout=layout_of(traced))
        for output, traced in zip(network.outputs, results, strict=True)
    )
    return graph.with_network(replace(network, nodes=tuple(nodes.values()), outputs=outputs))


def _import_graph(
    module: GraphModule,
    signature: DynamicSignature,
    trace: Trace,
    fixed: Mapping[int, Any],
    inputs: Mapping[int, Node],
) -> Graph:
    """Imports Dynamo's graph with dynamic sizes, as a function of `inputs` alone.

    Both mappings go by position. `fixed` has a value for every argument, but those of the inputs
    and of the dynamic sizes are not used.
    """

    class Wrapper(torch.nn.Module):
        def forward(self, *tensors: torch.Tensor) -> Any:
            arguments = {**fixed, **dict(zip(inputs, tensors, strict=True))}
            for position, (tensor_position, axis) in signature.size_arguments.items():
                arguments[position] = arguments[tensor_position].shape[axis]
            return tuple(trace.structure.flatten_up_to(module.forward(*arguments.values())))

    examples, shapes = [], []
    for position, node in inputs.items():
        example = torch.zeros_like(node.meta["val"], device=node.meta["device"])
        shape = None
        if names := signature.size_names.get(position):
            shape = [name or size for name, size in zip(names, example.shape, strict=True)]
        examples.append(example)
        shapes.append(shape)
    return from_torch(Wrapper(), *examples, shapes=shapes)


class _ResultTensor(NamedTuple):
    """Describes the tensor for one result, at one set of input shapes."""

    shape: Shape
    strides: list[int]
    dtype: torch.dtype


class DynamicPlan:
    """Runs one of Dynamo's graphs as a single program with dynamic sizes.

    `arguments` are those of the traced call, with None for each tensor, and `tensor_positions` says
    where the tensors go. The other parameters are as for `ReplayPlan`.
    """

    refusals: tuple[str, ...] = ()  # No op runs in torch.

    def __init__(
        self,
        module: GraphModule,
        signature: DynamicSignature,
        arguments: Sequence[Any],
        tensor_positions: Sequence[int],
        trace: Trace,
        constants: Mapping[int, torch.Tensor],
        **options: Any,
    ) -> None:
        self._input_numbers = [n for n in range(len(trace.inputs)) if n not in constants]
        if any(number >= len(tensor_positions) for number in self._input_numbers):
            raise UnsupportedError("the graph holds a tensor that may change")
        inputs = {tensor_positions[number]: trace.inputs[number] for number in self._input_numbers}
        fixed = dict(enumerate(arguments))
        for number, position in enumerate(tensor_positions):
            if number in constants:
                fixed[position] = constants[number].detach()

        graph = _import_graph(module, signature, trace, fixed, inputs)
        _check_matches_trace(graph, trace)
        graph = _with_traced_layouts(graph, list(inputs.values()), trace.results)
        self._device = trace.results[0].meta["device"]
        with on_device(self._device):
            threads = torch.get_num_threads()
            self._program = compile(graph, target=self._device.type, threads=threads, **options)

        self._result_examples = [node.meta["val"] for node in trace.results]
        self._structure = trace.structure
        self._allocations = lru_cache(REMEMBERED_SIZES)(self._allocations_for)

    def _allocations_for(self, *input_shapes: Shape) -> list[_ResultTensor]:
        """Checks the inputs' shapes, and works out those of the results."""
        stored_shapes = self._program.backend.output_shapes(*input_shapes)
        allocations = []
        results = zip(stored_shapes, self._program.outputs, self._result_examples, strict=True)
        for stored, port, example in results:
            shape = tuple(stored[port.order.index(axis)] for axis in range(len(stored)))
            allocations.append(_ResultTensor(shape, _strides_like(example, shape), example.dtype))
        return allocations

    def __call__(self, tensors: Sequence[torch.Tensor]) -> Any:
        """Runs the program. Raises InputError, having done nothing, if it refuses these sizes."""
        ports = zip(self._input_numbers, self._program.inputs, strict=True)
        inputs = [tensors[number].permute(port.order) for number, port in ports]
        results = [
            torch.empty_strided(shape, strides, dtype=dtype, device=self._device)
            for shape, strides, dtype in self._allocations(*[tuple(x.shape) for x in inputs])
        ]
        stored = zip(results, self._program.outputs, strict=True)
        self._program.run_into(inputs, [y.permute(port.order) for y, port in stored])
        return self._structure.unflatten(results)
