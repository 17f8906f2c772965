"""Translates ONNX nodes, one at a time and in order, into a `Graph`.

Each of the model's tensors becomes one of three things:

- a `Value` of the graph, if it depends on the elements of an input;
- an array of symbolic sizes (see size_arithmetic.py), if it depends only on dynamic sizes;
- an ordinary NumPy array, if it is constant.

containers.py says what its sequences and optionals become.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from tinyconv.errors import Error, GraphError, UnsupportedError
from tinyconv.frontends.builder import shapes
from tinyconv.frontends.builder.channels import DynamicChannelsError
from tinyconv.frontends.builder.graph import BuildStep, Checkpoint, Graph, Value
from tinyconv.frontends.builder.user_converters import find_user_converter
from tinyconv.frontends.onnx import (  # noqa: F401 (they fill CONVERTERS)
    attention,
    branches,
    determinants,
    features,
    loops,
    movement,
    operators,
    positions,
    quantized,
    randomness,
    reductions,
    resizing,
    sampling,
    scattering,
    selecting,
    sequences,
    trees,
    windows,
)
from tinyconv.frontends.onnx import model as models
from tinyconv.frontends.onnx.bodies import body_of
from tinyconv.frontends.onnx.call import CONVERTERS, NeedsBodyError, OnnxCall, convert
from tinyconv.frontends.onnx.constants import evaluate_constant
from tinyconv.frontends.onnx.containers import varies
from tinyconv.frontends.onnx.guesses import Guesses
from tinyconv.frontends.onnx.loading import initializer_array
from tinyconv.frontends.onnx.protos import GraphProto, ModelProto, NodeProto
from tinyconv.frontends.onnx.size_arithmetic import (
    as_data,
    evaluate_sizes,
    has_sizes,
    size_tensor,
    with_data_operands,
)
from tinyconv.ir.binding import names_in
from tinyconv.ir.dtypes import FLOATS
from tinyconv.ir.names import Namer
from tinyconv.ir.ops.requirements import equal

SHAPE_READERS = ("Shape", "Size")  # These ops read none of their operand's elements.
# Converters do not validate a node, so a malformed one fails in any of these ways.
MALFORMED = (ValueError, TypeError, LookupError, AttributeError, ArithmeticError)
LARGE_WEIGHT = 1 << 15  # bytes; a copy of a smaller one does not matter


def user_converter_for(node: NodeProto, is_used: bool = False) -> Any:
    """Returns the node's entry in `converters=`, whose key may leave out the domain, or None."""
    return find_user_converter(models.op_type(node), is_used) or find_user_converter(
        node.op_type, is_used
    )


class _MissingOutput:
    """Stands for an optional output that a converter does not compute. Only reading it fails."""

    def __init__(self, node: NodeProto, name: str) -> None:
        self.problem = f"the output {name!r} of {node.op_type} is not supported; only its first is"


class OnnxTranslator:
    """Builds `graph`, and keeps in `tensors` what each ONNX name in scope has become."""

    def __init__(
        self,
        model: ModelProto,
        inputs: Sequence[str],
        outputs: Sequence[str],
        graph: Graph | None = None,
    ) -> None:
        self.graph = graph or Graph()
        self.tensors: dict[str, Any] = {}
        self.guesses = Guesses()
        self._opset = models.opset(model)
        self._opsets = {entry.domain: entry.version for entry in model.opset_import}
        self._opsets[""] = self._opset
        self._weights = models.read_only_by_layers(model.graph)
        self._reserved = list(inputs)  # the names that no layer may take
        self._new_output_name = Namer(set(outputs))
        self._outputs_so_far: set[str] = set()

    def add_input(self, name: str, shape: Sequence[int | str] | None, dtype: Any) -> None:
        if dtype is None:
            raise UnsupportedError(f"input {name!r}: it is not a tensor")
        if shape is None:
            raise GraphError(
                f"input {name!r}: it has no stated rank; "
                f"give shapes={{{name!r}: (...)}}, or --shape on the command line"
            )
        self.tensors[name] = self.graph.input(name, shape, dtype)

    def add_node(self, node: NodeProto) -> None:
        """Translates a node as one named layer, so that errors and profiles point at it."""
        # A loop's body may be traced several times, and its nodes must keep their names.
        new_name = Namer(self.graph.names, self.graph.kinds, self._reserved)
        layer = new_name(node.name or next(iter(node.output), "") or node.op_type)
        with BuildStep(self.graph, node.op_type, layer).atomically() as step:
            try:
                results = self._results(node, step)
            except GraphError as error:
                if self._has_empty_operand(node):  # ONNX allows that, so the model is not at fault.
                    raise UnsupportedError(f"an operand is empty: {error}") from None
                raise
            except Error:
                raise
            except MALFORMED as error:
                raise GraphError(f"its inputs or attributes are invalid: {error}") from error
            has_subgraph = node.op_type in models.WITH_SUBGRAPHS
            if len(results) == 1 and type(results[0]) is Value and not has_subgraph:
                results[0] = step.finish(results[0])
        for position, name in enumerate(node.output):
            if name:
                is_computed = position < len(results)
                self.tensors[name] = (
                    results[position] if is_computed else _MissingOutput(node, name)
                )

    def add_output(self, name: str) -> None:
        """Makes a tensor an output of the graph. One that is listed again gets a new name."""
        value = self._read(name)
        if not isinstance(value, Value | np.ndarray):
            raise UnsupportedError(f"output {name!r}: it is not a tensor")
        value = as_data(self.graph, value)
        is_repeat = name in self._outputs_so_far
        self.graph.output(value, self._new_output_name(name) if is_repeat else name)
        self._outputs_so_far.add(name)

    def _read(self, name: str) -> Any:
        tensor = self.tensors[name]
        if isinstance(tensor, _MissingOutput):
            raise UnsupportedError(tensor.problem)
        return tensor

    def _has_empty_operand(self, node: NodeProto) -> bool:
        return any(0 in getattr(self.tensors.get(name), "shape", ()) for name in node.input)

    def _results(self, node: NodeProto, step: BuildStep) -> list[Any]:
        """Returns the node's first outputs: evaluated now if they can be, and else converted."""
        op_type = models.op_type(node)
        operands = {name: self._read(name) for name in models.reads(node)}
        inputs = [operands.get(name) for name in node.input]
        subgraph = partial(self._subgraph_of, step)
        call = OnnxCall(self.graph, node, inputs, self._opset, step.name, subgraph, self.guesses)
        if converter := user_converter_for(node, is_used=True):
            return _call_user_converter(converter, call)
        if op_type == "Identity":
            return inputs
        if op_type in SHAPE_READERS:
            shape = call[0].shape[call.get("start", 0) : call.get("end")]
            return [size_tensor(shape if op_type == "Shape" else math.prod(shape), "int64")]

        if not any(map(varies, operands.values())) and self._is_evaluated(call):
            if not any(map(_holds_sizes, operands.values())):
                return evaluate_constant(node, operands, self._opsets)
            results = evaluate_sizes(call, operands, self._opsets)
            if results is not None:
                return results

        if op_type in CONVERTERS:
            with suppress(NeedsBodyError):
                return _convert_with_fixed_channels(with_data_operands(call))
        return self._translate_body(call)

    def _is_evaluated(self, call: OnnxCall) -> bool:
        """Tells whether a node that reads no value is evaluated now. Any other is converted."""
        op_type = models.op_type(call.node)
        if op_type in models.ON_CONTAINERS:  # The others' converters keep constants as they are.
            return op_type == "ConcatFromSequence"
        if op_type == "If" or (op_type == "Scan" and self._opset < 9):
            return False
        nested = models.nested(call.node)
        if any(models.op_type(node).startswith(models.RANDOM_PREFIXES) for node in nested):
            return False
        if op_type == "Dropout" and randomness.drops_elements(call):
            return False
        if op_type != "Dropout" and any(n.op_type == "Dropout" for n in models.nested(call.node)):
            return False  # Only its converter can tell whether that one drops anything.
        return not self._keeps_stored_form(call)

    def _translate_body(self, call: OnnxCall) -> list[Any]:
        """Imports the nodes by which ONNX defines an op. They become parts of the node's layer."""
        body = body_of(call.node, call.inputs, self._opsets)
        inner = OnnxTranslator(body, [], [], self.graph)
        inner.tensors.update(zip((x.name for x in body.graph.input), call.inputs, strict=False))
        outputs = [output.name for output in body.graph.output]
        for node in models.nodes_between(body.graph, [], outputs):
            node.name = f"{call.node.name or call.node.output[0]}.{node.output[0]}"
            try:
                inner.add_node(node)
            except (UnsupportedError, GraphError) as error:
                error.args = (f"the {node.op_type} in ONNX's definition of it: {error}",)
                raise
        return [inner._read(name) if name else None for name in outputs]

    def _keeps_stored_form(self, call: OnnxCall) -> bool:
        """Tells whether a node on a weight should become an op, which leaves the weight as it is.

        Evaluating it would leave a second or a wider copy in the graph, and in a saved file.
        """
        op_type, operand = models.op_type(call.node), call[0]
        if op_type.endswith("DequantizeLinear"):
            return quantized.is_weight(operand)
        if op_type not in models.WEIGHT_CHANGES or call.node.output[0] not in self._weights:
            return False
        return bool(operand.dtype.name in FLOATS and operand.nbytes >= LARGE_WEIGHT)

    def _subgraph_of(self, step: BuildStep, *arguments: Any) -> list[Any]:
        """Imports a subgraph of the node in hand. Its nodes are layers of their own."""
        start = Checkpoint(self.graph)

        def attempt() -> list[Any]:
            start.restore()
            return self._subgraph(*arguments)

        self._reserved.append(step.name)
        try:
            with step.suspended():
                return self.guesses.retrying(attempt)
        finally:
            self._reserved.pop()

    def _subgraph(
        self, subgraph: GraphProto, inputs: Sequence[Any], outputs: Sequence[str] | None = None
    ) -> list[Any]:
        """Imports a subgraph in a scope of its own, whose names may hide those around it.

        It returns the tensors that `outputs` names, and by default the subgraph's own outputs.
        """
        outputs = [value.name for value in subgraph.output] if outputs is None else outputs
        outer = self.tensors
        self.tensors = {name: outer[name] for name in models.free_names(subgraph)}
        try:
            for tensor in subgraph.initializer:
                self.tensors[tensor.name] = initializer_array(tensor)
            self.tensors.update(zip((value.name for value in subgraph.input), inputs, strict=False))
            for node in models.needed_nodes(subgraph, outputs):
                self.add_node(node)
            return list(map(self._read, outputs))
        finally:
            self.tensors = outer


def _holds_sizes(operand: Any) -> bool:
    return any(map(has_sizes, operand if isinstance(operand, list) else [operand]))


def _convert_with_fixed_channels(call: OnnxCall) -> list[Any]:
    """Runs a converter. A size from the data that a weight fixes is checked, and then is fixed."""
    try:
        return convert(call)
    except DynamicChannelsError as error:
        if names_in(error.size).isdisjoint(call.graph._late_sizes):
            raise
        if error.size not in call.x.shape:
            raise UnsupportedError(str(error)) from None
        problem = f"{call.layer!r} got {call.x.shape}, and its weight needs {error.required} there"
        call.graph.require(equal(error.size, error.required), problem)
        shape = [error.required if size == error.size else size for size in call.x.shape]
        x = shapes.reshape(call.x, shape)
    return _convert_with_fixed_channels(replace(call, inputs=[x, *call.inputs[1:]]))


def _call_user_converter(converter: Any, call: OnnxCall) -> list[Any]:
    """Calls a function from `converters=` with the node's inputs, and its attributes by name."""
    attributes = {attribute.name: call.get(attribute.name) for attribute in call.node.attribute}
    inputs = call.inputs
    if models.reads(call.node) and not any(isinstance(x, Value) for x in inputs):
        inputs = [call.x, *inputs[1:]]  # The builder's functions find their graph through a value.
    result = converter(*inputs, **attributes)
    return [result] if isinstance(result, Value) else list(result)
