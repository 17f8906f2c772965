"""Evaluates the nodes that no input affects.

An op that has a converter means the same on constants as on inputs: it is converted, and its
formulas are evaluated. The rest is left to `onnx.reference`, with its gaps filled by gaps.py.
ONNX Runtime is never asked, so a file imports the same whether or not that is installed.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun

from tinyconv.errors import GraphError, UnsupportedError
from tinyconv.frontends.builder.graph import Graph
from tinyconv.frontends.onnx import gaps
from tinyconv.frontends.onnx import model as models
from tinyconv.frontends.onnx.call import CONVERTERS, OnnxCall, TrainingError, convert
from tinyconv.ir.dtypes import DTYPES, HALVES
from tinyconv.ir.evaluate import Array

# The bodies of loops are mostly made of these. `onnx.reference` is right about them in every opset,
# and far quicker than a converter.
SAME_IN_EVERY_OPSET = frozenset(
    ["Constant", "Identity", "Shape", "Add", "Sub", "Mul", "Equal", "Less", "Greater", "Not", "And"]
)
# A constant of one of these dtypes is widened first: a 16-bit float, as it would be in a kernel,
# and an integer of a dtype that graphs do not have.
COMPUTED_IN: dict[str, str] = {
    **dict.fromkeys(HALVES, "float32"),
    **dict.fromkeys({"int16", "uint16", "uint32"}.difference(DTYPES), "int64"),
}


def _keeps_dtype(node: onnx.NodeProto, position: int) -> bool:
    """Tells whether ONNX gives an output the dtype of the node's first input."""
    if node.domain not in models.STANDARD_DOMAINS:
        return False
    schema = onnx.defs.get_schema(node.op_type)
    # The last output of a schema may be variadic.
    output = schema.outputs[min(position, len(schema.outputs) - 1)]
    return bool(output.type_str == schema.inputs[0].type_str)


def _by_converter(node: onnx.NodeProto, operands: Mapping[str, Any], opset: int) -> list[Array]:
    """Converts the node as if its first operand were an input, and evaluates the formulas."""
    first = operands[node.input[0]]
    others = [operands.get(name) for name in node.input[1:]]
    if not all(isinstance(operand, np.ndarray) for operand in operands.values()):
        raise UnsupportedError("an operand is not a tensor")
    graph = Graph()
    x = graph.input("x", first.shape, COMPUTED_IN.get(first.dtype.name, first.dtype))
    results = convert(OnnxCall(graph, node, [x, *others], opset))
    if any(node.output[len(results) :]):
        raise UnsupportedError("only its first outputs are supported")
    values = graph.network.evaluate({"x": np.asarray(first, x.dtype)})
    return [
        np.asarray(values[result.name], first.dtype if _keeps_dtype(node, position) else None)
        for position, result in enumerate(results)
    ]


def _single_node_model(
    node: onnx.NodeProto, operands: Mapping[str, Any], opsets: Mapping[str, int]
) -> onnx.ModelProto:
    """Wraps the node in a model of its own, whose inputs are the operands."""
    inputs = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        if isinstance(x, np.ndarray)
        else helper.make_empty_tensor_value_info(name)
        for name, x in operands.items()
    ]
    outputs = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
    imports = [helper.make_opsetid(*entry) for entry in opsets.items()]
    return models.model_of(helper.make_graph([node], "constant", inputs, outputs), imports)


def _delegating_op(domain: str, name: str, opsets: Mapping[str, int]) -> type[OpRun]:
    """Makes an op for `onnx.reference` that hands its nodes back to `evaluate_constant`."""

    def initialize(self: Any, node: onnx.NodeProto, run_params: Any, schema: Any = None) -> None:
        # The base class would check the attributes against the op's newest schema.
        self.onnx_node, self.run_params = node, run_params
        self.has_subgraph = self.has_linked_attribute = False

    def run(self: Any, *inputs: Any, **_: Any) -> tuple[Any, ...]:
        pairs = zip(self.onnx_node.input, inputs, strict=True)
        operands = {name: _as_array(x) for name, x in pairs if name}
        return tuple(evaluate_constant(self.onnx_node, operands, opsets))

    members = {"op_domain": domain, "__init__": initialize, "run": run, "_run": run}
    return type(name, (OpRun,), members)


def _ops_in_subgraphs(node: onnx.NodeProto, opsets: Mapping[str, int]) -> list[type[OpRun]]:
    """Makes the nodes in a body, such as a Loop's, mean what they would mean outside it."""
    _, *inner_nodes = models.nested(node)
    op_types = {
        (inner.domain, inner.op_type)
        for inner in inner_nodes
        if not any(attribute.HasField("g") for attribute in inner.attribute)
        and inner.op_type not in SAME_IN_EVERY_OPSET
    }
    return [_delegating_op(domain, name, opsets) for domain, name in op_types]


def _as_array(value: Any) -> Any:
    """Turns a NumPy scalar into an array, and leaves a sequence or an optional value alone."""
    return np.asarray(value) if isinstance(value, np.generic) else value


def _by_onnx_reference(
    node: onnx.NodeProto, operands: Mapping[str, Any], opsets: Mapping[str, int]
) -> list[Any]:
    """Evaluates the node with `onnx.reference`. An output that is left out gives None."""
    delegating_ops = _ops_in_subgraphs(node, opsets)
    node, opset = gaps.restated(node, opsets[""])
    model = _single_node_model(node, operands, {**opsets, "": opset})
    try:
        results = iter(ReferenceEvaluator(model, new_ops=delegating_ops).run(None, dict(operands)))
    except Exception as error:  # It raises whatever NumPy does, and asserts.
        is_unimplemented = isinstance(error, RuntimeError | UnsupportedError)
        refusal = UnsupportedError if is_unimplemented else GraphError
        cause = str(error).partition("\n")[0][:200]
        raise refusal(f"it is a constant, but onnx cannot evaluate it: {cause}") from error
    return [_as_array(next(results)) if name else None for name in node.output]


def evaluate_constant(
    node: onnx.NodeProto, operands: Mapping[str, Any], opsets: Mapping[str, int]
) -> list[Any]:
    """Returns the node's first outputs, given an array for each name that it reads.

    `opsets` holds the model's version of each domain, where "" is the standard one.
    """
    op_type = models.op_type(node)
    opset = opsets[""]
    if any(inner.op_type.startswith(models.RANDOM_PREFIXES) for inner in models.nested(node)):
        raise UnsupportedError("it draws random numbers, so it is no constant")

    def scan_item(scan: onnx.NodeProto, inputs: Sequence[Array]) -> list[Any]:
        read = {**operands, **dict(zip(scan.input, inputs, strict=True))}
        return _by_onnx_reference(scan, {name: read[name] for name in models.reads(scan)}, opsets)

    call = OnnxCall(Graph(), node, list(map(operands.get, node.input)), opset)
    with np.errstate(all="ignore"):
        if op_type == "Hardmax":
            return [gaps.hardmax(call)]
        if op_type == "MaxRoiPool":
            return [gaps.max_roi_pool(call)]
        if op_type == "Range" and call[0].dtype.kind == "i":
            return [gaps.integer_range(call)]
        if op_type == "Scan" and opset < 9:
            return gaps.batched_scan(call, scan_item)
        if op_type in CONVERTERS:
            try:
                return _by_converter(node, operands, opset)
            except TrainingError:
                raise
            except (UnsupportedError, ValueError, TypeError):
                pass  # onnx may know a form that the converter does not, such as an empty operand.
        return _by_onnx_reference(node, operands, opsets)
