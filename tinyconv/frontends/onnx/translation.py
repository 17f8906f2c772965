"""Translates ONNX nodes, one at a time and in order, into a `Graph`.

Each of the model's tensors becomes one of three things:

- a `Value` of the graph, if it depends on the elements of an input;
- an array of symbolic sizes (see size_arithmetic.py), if it depends only on dynamic sizes;
- an ordinary NumPy array, if it is constant.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tinyconv.errors import Error, GraphError, UnsupportedError
from tinyconv.frontends.builder import functions, shapes
from tinyconv.frontends.builder.graph import BuildStep, Graph, Value
from tinyconv.frontends.builder.operands import as_value
from tinyconv.frontends.builder.user_converters import find_user_converter
from tinyconv.frontends.onnx import (  # noqa: F401 (they fill CONVERTERS)
    attention,
    determinants,
    features,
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
from tinyconv.frontends.onnx.loading import initializer_array
from tinyconv.frontends.onnx.obstacles import IF_ADVICE
from tinyconv.frontends.onnx.protos import GraphProto, ModelProto, NodeProto
from tinyconv.frontends.onnx.size_arithmetic import (
    TAKES_SIZES,
    evaluate_sizes,
    has_sizes,
    size_tensor,
    sizes_as_value,
)
from tinyconv.ir.dtypes import FLOATS
from tinyconv.ir.names import Namer

SHAPE_READERS = ("Shape", "Size")  # These ops read none of their operand's elements.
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
        self._opset = models.opset(model)
        self._opsets = {entry.domain: entry.version for entry in model.opset_import}
        self._opsets[""] = self._opset
        self._weights = models.read_only_by_layers(model.graph)
        self._new_layer_name = Namer(self.graph.names, inputs)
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
        first_output = node.output[0] if node.output else ""
        layer = self._new_layer_name(node.name or first_output or node.op_type)
        with BuildStep(self.graph, node.op_type, layer).atomically() as step:
            try:
                results = self._results(node)
            except GraphError as error:
                if self._has_empty_operand(node):  # ONNX allows that, so the model is not at fault.
                    raise UnsupportedError(f"an operand is empty: {error}") from None
                raise
            except Error:
                raise
            except (ValueError, TypeError, LookupError, AttributeError, ArithmeticError) as error:
                # Converters do not validate a node, so a malformed one fails in any of these ways.
                raise GraphError(f"its inputs or attributes are invalid: {error}") from error
            if len(results) == 1 and type(results[0]) is Value and node.op_type != "If":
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
        if has_sizes(value):
            value = sizes_as_value(self.graph, value)
        if not isinstance(value, Value | np.ndarray):
            raise UnsupportedError(f"output {name!r}: it is not a tensor")
        if not isinstance(value, Value):
            value = self.graph.constant(value, value.dtype)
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

    def _results(self, node: NodeProto) -> list[Any]:
        """Returns the node's first outputs: evaluated now if they can be, and else converted."""
        op_type = models.op_type(node)
        operands = {name: self._read(name) for name in models.reads(node)}
        call = OnnxCall(self.graph, node, [operands.get(name) for name in node.input], self._opset)
        if converter := user_converter_for(node, is_used=True):
            return _call_user_converter(converter, call)
        if op_type == "If":
            return self._translate_if(call)
        if op_type in SHAPE_READERS:
            shape = call[0].shape[call.get("start", 0) : call.get("end")]
            return [size_tensor(shape if op_type == "Shape" else math.prod(shape), "int64")]

        reads_value = any(isinstance(operand, Value) for operand in operands.values())
        draws = op_type.startswith(models.RANDOM_PREFIXES) or (
            op_type == "Dropout" and randomness.drops_elements(call)
        )
        if not (reads_value or draws) and not self._keeps_stored_form(call):
            if not any(map(has_sizes, operands.values())):
                return evaluate_constant(node, operands, self._opsets)
            results = evaluate_sizes(call, operands, self._opsets)
            if results is not None:
                return results

        if op_type not in CONVERTERS:
            return self._translate_body(call)
        # Sizes that the op reads as data, and not as a shape, must be computed at run time.
        data_operands = call.inputs[:1] if op_type in TAKES_SIZES else call.inputs
        for position, operand in enumerate(data_operands):
            if has_sizes(operand):
                call.inputs[position] = sizes_as_value(self.graph, operand)
        try:
            return convert(call)
        except NeedsBodyError:
            return self._translate_body(call)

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

    def _translate_if(self, call: OnnxCall) -> list[Any]:
        """Imports the branch that a constant condition picks, or else both with a select."""
        condition = call[0]
        if has_sizes(condition):
            raise UnsupportedError("its condition depends on a dynamic size; fix that with shapes=")
        if not isinstance(condition, Value):
            return self._subgraph(call.need("then_branch" if np.all(condition) else "else_branch"))

        then_results = self._subgraph(call.need("then_branch"))
        else_results = self._subgraph(call.need("else_branch"))
        condition = shapes.reshape(condition, ())
        results = []
        for then, otherwise in zip(then_results, else_results, strict=True):
            if then.shape != otherwise.shape:
                raise UnsupportedError(
                    f"its branches give {then.shape} and {otherwise.shape}; {IF_ADVICE}"
                )
            results.append(functions.where(condition, self._value(then), self._value(otherwise)))
        return results

    def _subgraph(self, subgraph: GraphProto, inputs: Sequence[Any] = ()) -> list[Any]:
        """Imports a subgraph in a scope of its own, whose names may hide those around it."""
        outer = self.tensors
        self.tensors = {name: outer[name] for name in models.free_names(subgraph)}
        try:
            for tensor in subgraph.initializer:
                self.tensors[tensor.name] = initializer_array(tensor)
            self.tensors.update(zip((value.name for value in subgraph.input), inputs, strict=False))
            for node in subgraph.node:
                self.add_node(node)
            return [self._read(output.name) for output in subgraph.output]
        finally:
            self.tensors = outer

    def _value(self, tensor: Any) -> Value:
        if has_sizes(tensor):
            return sizes_as_value(self.graph, tensor)
        return as_value(self.graph, tensor)


def _call_user_converter(converter: Any, call: OnnxCall) -> list[Any]:
    """Calls a function from `converters=` with the node's inputs, and its attributes by name."""
    attributes = {attribute.name: call.get(attribute.name) for attribute in call.node.attribute}
    inputs = call.inputs
    if models.reads(call.node) and not any(isinstance(x, Value) for x in inputs):
        inputs = [call.x, *inputs[1:]]  # The builder's functions find their graph through a value.
    result = converter(*inputs, **attributes)
    return [result] if isinstance(result, Value) else list(result)
