"""Evaluates a constant node with `onnx.reference`. Few models need that, so it is imported late."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import onnx
from onnx import helper
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun

from tinyconv.errors import GraphError, UnsupportedError
from tinyconv.frontends.onnx import gaps
from tinyconv.frontends.onnx import model as models

# The bodies of loops are mostly made of these. `onnx.reference` is right about them in every opset,
# and far quicker than a converter.
SAME_IN_EVERY_OPSET = frozenset(
    ["Constant", "Identity", "Shape", "Add", "Sub", "Mul", "Equal", "Less", "Greater", "Not", "And"]
)

# It takes a node, its operands by name and the opsets by domain, and returns the results.
Evaluator = Callable[[onnx.NodeProto, Mapping[str, Any], Mapping[str, int]], list[Any]]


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


def _delegating_op(
    domain: str, name: str, opsets: Mapping[str, int], delegate: Evaluator
) -> type[OpRun]:
    """Makes an op for `onnx.reference` that hands its nodes to `delegate`."""

    def initialize(self: Any, node: onnx.NodeProto, run_params: Any, schema: Any = None) -> None:
        # The base class would check the attributes against the op's newest schema.
        self.onnx_node, self.run_params = node, run_params
        self.has_subgraph = self.has_linked_attribute = False

    def run(self: Any, *inputs: Any, **_: Any) -> tuple[Any, ...]:
        pairs = zip(self.onnx_node.input, inputs, strict=True)
        operands = {name: _as_array(x) for name, x in pairs if name}
        return tuple(delegate(self.onnx_node, operands, opsets))

    members = {"op_domain": domain, "__init__": initialize, "run": run, "_run": run}
    return type(name, (OpRun,), members)


def _ops_in_subgraphs(
    node: onnx.NodeProto, opsets: Mapping[str, int], delegate: Evaluator
) -> list[type[OpRun]]:
    """Makes the nodes in a body, such as a Loop's, mean what they would mean outside it."""
    _, *inner_nodes = models.nested(node)
    op_types = {
        (inner.domain, inner.op_type)
        for inner in inner_nodes
        if not any(attribute.HasField("g") for attribute in inner.attribute)
        and inner.op_type not in SAME_IN_EVERY_OPSET
    }
    return [_delegating_op(domain, name, opsets, delegate) for domain, name in op_types]


def _as_array(value: Any) -> Any:
    """Turns a NumPy scalar into an array, and leaves a sequence or an optional value alone."""
    return np.asarray(value) if isinstance(value, np.generic) else value


def evaluate(
    node: onnx.NodeProto,
    operands: Mapping[str, Any],
    opsets: Mapping[str, int],
    delegate: Evaluator,
) -> list[Any]:
    """Evaluates the node with `onnx.reference`. An output that is left out gives None.

    `delegate` evaluates the nodes in its subgraphs.
    """
    delegating_ops = _ops_in_subgraphs(node, opsets, delegate)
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
