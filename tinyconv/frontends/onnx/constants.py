"""Evaluates the nodes that no input affects.

An op that has a converter means the same on constants as on inputs: it is converted, and its
formulas are evaluated. The rest is left to `onnx.reference`, with its gaps filled by gaps.py.
ONNX Runtime is never asked, so a file imports the same whether or not that is installed.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from tinyconv.errors import UnsupportedError
from tinyconv.frontends.builder.graph import Graph
from tinyconv.frontends.onnx import gaps
from tinyconv.frontends.onnx import model as models
from tinyconv.frontends.onnx.call import CONVERTERS, OnnxCall, TrainingError, convert
from tinyconv.frontends.onnx.protos import NodeProto, array_of
from tinyconv.ir.dtypes import HALVES
from tinyconv.ir.evaluate import Array
from tinyconv.ir.interpreter import values_with_numpy

# The attributes in which a Constant node may hold numbers that are not a tensor.
PLAIN_VALUES = {
    "value_float": "float32",
    "value_floats": "float32",
    "value_int": "int64",
    "value_ints": "int64",
}


def _keeps_dtype(node: NodeProto, position: int) -> bool:
    """Tells whether ONNX gives an output the dtype of the node's first input."""
    if node.domain not in models.STANDARD_DOMAINS:
        return False
    if node.op_type == "EyeLike":
        return all(attribute.name != "dtype" for attribute in node.attribute)
    from onnx import defs

    schema = defs.get_schema(node.op_type)
    # The last output of a schema may be variadic.
    output = schema.outputs[min(position, len(schema.outputs) - 1)]
    return bool(output.type_str == schema.inputs[0].type_str)


def _by_converter(node: NodeProto, operands: Mapping[str, Any], opset: int) -> list[Array]:
    """Converts the node as if its first operand were an input, and evaluates the formulas."""
    first = operands[node.input[0]]
    others = [operands.get(name) for name in node.input[1:]]
    if not all(isinstance(operand, np.ndarray) for operand in operands.values()):
        raise UnsupportedError("an operand is not a tensor")
    graph = Graph()
    is_half = first.dtype.name in HALVES  # It is widened first, as it would be in a kernel.
    x = graph.input("x", first.shape, "float32" if is_half else first.dtype)
    results = convert(OnnxCall(graph, node, [x, *others], opset))
    if any(node.output[len(results) :]):
        raise UnsupportedError("only its first outputs are supported")
    values = values_with_numpy(graph.network, {"x": np.asarray(first, x.dtype)})
    arrays = [np.asarray(values[result.name]) for result in results]
    if not is_half:
        return arrays
    return [
        np.asarray(array, first.dtype) if _keeps_dtype(node, position) else array
        for position, array in enumerate(arrays)
    ]


def _by_onnx_reference(
    node: NodeProto, operands: Mapping[str, Any], opsets: Mapping[str, int]
) -> list[Any]:
    from tinyconv.frontends.onnx import reference  # It imports onnx, which is slow.

    return reference.evaluate(node, operands, opsets, evaluate_constant)


def _stored(call: OnnxCall) -> Array | None:
    """Returns the value of a Constant node, or None if that is sparse or text."""
    if (tensor := call.get("value")) is not None:
        return array_of(tensor)
    for name, dtype in PLAIN_VALUES.items():
        if (value := call.get(name)) is not None:
            return np.array(value, dtype)
    return None


def fill_of(call: OnnxCall) -> Array:
    """Returns the scalar that a ConstantOfShape node repeats."""
    tensor = call.get("value")
    return np.zeros((), "float32") if tensor is None else array_of(tensor).reshape(())


def evaluate_constant(
    node: NodeProto, operands: Mapping[str, Any], opsets: Mapping[str, int]
) -> list[Any]:
    """Returns the node's first outputs, given an array for each name that it reads.

    `opsets` holds the model's version of each domain, where "" is the standard one.
    """
    op_type = models.op_type(node)
    opset = opsets[""]

    call = OnnxCall(Graph(), node, list(map(operands.get, node.input)), opset)
    if op_type == "Constant" and (value := _stored(call)) is not None:
        return [value]
    if op_type == "Identity":
        return [call[0]]
    if op_type == "ConstantOfShape":
        return [np.full(call[0].tolist(), fill_of(call))]
    with np.errstate(all="ignore"):
        if op_type == "Range" and call[0].dtype.kind == "i":
            return [gaps.integer_range(call)]
        if op_type in CONVERTERS and op_type not in (*models.WITH_SUBGRAPHS, *models.ON_CONTAINERS):
            try:
                return _by_converter(node, operands, opset)
            except TrainingError:
                raise
            except (UnsupportedError, ValueError, TypeError):
                pass  # onnx may know a form that the converter does not, such as an empty operand.
        return _by_onnx_reference(node, operands, opsets)
