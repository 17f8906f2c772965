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
ONE_MEANING = frozenset(
    ["Constant", "Identity", "Shape", "Add", "Sub", "Mul", "Equal", "Less", "Greater", "Not", "And"]
)
# A kernel computes halves in float32 too. The integers are those that no graph value can be.
WIDER: dict[str, str] = {
    **dict.fromkeys(HALVES, "float32"),
    **dict.fromkeys({"int16", "uint16", "uint32"}.difference(DTYPES), "int64"),
}


def _keeps_dtype(node: onnx.NodeProto, position: int) -> bool:
    """Tells whether ONNX gives an output the dtype of the node's first input."""
    if node.domain not in models.STANDARD_DOMAINS:
        return False
    schema = onnx.defs.get_schema(node.op_type)
    output = schema.outputs[min(position, len(schema.outputs) - 1)]
    return bool(output.type_str == schema.inputs[0].type_str)


def _by_converter(node: onnx.NodeProto, operands: Mapping[str, Any], opset: int) -> list[Array]:
    """Converts the node as if its first operand were an input, and evaluates the formulas."""
    first, others = operands[node.input[0]], list(map(operands.get, node.input[1:]))
    if not all(isinstance(operand, np.ndarray) for operand in operands.values()):
        raise UnsupportedError("an operand is not a tensor")
    graph = Graph()
    x = graph.input("x", first.shape, WIDER.get(first.dtype.name, first.dtype))
    results = convert(OnnxCall(graph, node, [x, *others], opset))
    if any(node.output[len(results) :]):
        raise UnsupportedError("only its first outputs are supported")
    values = graph.network.evaluate({"x": np.asarray(first, x.dtype)})
    return [
        np.asarray(values[result.name], first.dtype if _keeps_dtype(node, position) else None)
        for position, result in enumerate(results)
    ]


def _alone(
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


def _library_op(domain: str, name: str, opsets: Mapping[str, int]) -> type[OpRun]:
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
    kinds = {
        (inner.domain, inner.op_type)
        for inner in inner_nodes
        if not any(attribute.HasField("g") for attribute in inner.attribute)
        and inner.op_type not in ONE_MEANING
    }
    return [_library_op(domain, name, opsets) for domain, name in kinds]


def _as_array(value: Any) -> Any:
    """Turns a NumPy scalar into an array, and leaves a sequence or an optional value alone."""
    return np.asarray(value) if isinstance(value, np.generic) else value


def _by_library(
    node: onnx.NodeProto, operands: Mapping[str, Any], opsets: Mapping[str, int]
) -> list[Any]:
    """Evaluates the node with `onnx.reference`. An output that is left out gives None."""
    own_ops = _ops_in_subgraphs(node, opsets)
    node, opset = gaps.restated(node, opsets[""])
    model = _alone(node, operands, {**opsets, "": opset})
    try:
        results = iter(ReferenceEvaluator(model, new_ops=own_ops).run(None, dict(operands)))
    except Exception as error:  # it raises whatever NumPy does, and asserts
        is_lacking = isinstance(error, RuntimeError | UnsupportedError)
        refusal = UnsupportedError if is_lacking else GraphError
        cause = str(error).partition("\n")[0][:200]
        raise refusal(f"it is a constant, but onnx cannot evaluate it: {cause}") from error
    return [_as_array(next(results)) if name else None for name in node.output]


def evaluate_constant(
    node: onnx.NodeProto, operands: Mapping[str, Any], opsets: Mapping[str, int]
) -> list[Any]:
    """Returns one result for each of the node's first outputs."""
    kind, opset = models.op_type(node), opsets[""]
    if any(inner.op_type.startswith(models.RANDOM) for inner in models.nested(node)):
        raise UnsupportedError("it draws random numbers, so it is no constant")

    def scan_item(scan: onnx.NodeProto, inputs: Sequence[Array]) -> list[Any]:
        read = {**operands, **dict(zip(scan.input, inputs, strict=True))}
        return _by_library(scan, {name: read[name] for name in models.reads(scan)}, opsets)

    call = OnnxCall(Graph(), node, list(map(operands.get, node.input)), opset)
    with np.errstate(all="ignore"):
        if kind == "Hardmax":
            return [gaps.hardmax(call)]
        if kind == "MaxRoiPool":
            return [gaps.max_roi_pool(call)]
        if kind == "Range" and call[0].dtype.kind == "i":
            return [gaps.integer_range(call)]
        if kind == "Scan" and opset < 9:
            return gaps.batched_scan(call, scan_item)
        if kind in CONVERTERS:
            try:
                return _by_converter(node, operands, opset)
            except TrainingError:
                raise
            except (UnsupportedError, ValueError, TypeError):
                pass  # a form that tinyconv has no definition for, such as an empty operand
        return _by_library(node, operands, opsets)
