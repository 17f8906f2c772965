"""Evaluates the nodes that no input affects.

An op that has a converter means the same on constants as on inputs: it is converted, and its
formulas are evaluated. The rest is left to `onnx.reference`, which knows only the latest meaning of
some ops and ignores attributes of others. So it is believed unseen only for the plain ones.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from importlib.util import find_spec
from typing import Any

import numpy as np
import onnx
from onnx import helper
from onnx.reference import ReferenceEvaluator

from tinyconv.errors import GraphError, UnsupportedError
from tinyconv.frontends import arguments
from tinyconv.frontends.builder.graph import Graph
from tinyconv.frontends.onnx import model as models
from tinyconv.frontends.onnx.call import CONVERTERS, Call, TrainingError, convert
from tinyconv.ir.dtypes import DTYPES, HALVES
from tinyconv.ir.evaluate import Array
from tinyconv.ir.index import ceil_div

# What exporters compute shapes and masks with. Each has had one meaning in every opset.
PLAIN = (
    *("Constant", "ConstantOfShape", "Identity", "Shape", "Size", "Range", "Cast", "CastLike"),
    *("Floor", "Ceil", "Equal", "Greater", "Less", "GreaterOrEqual", "LessOrEqual"),
    *("Not", "And", "Or", "Xor", "Where", "Round", "IsNaN", "Mod", "ArgMax", "ArgMin"),
    *("BitwiseNot", "BitwiseAnd", "BitwiseOr", "BitwiseXor"),
)
# A kernel computes halves in float32 too. The integers are those that no graph value can be.
WIDER = {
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
    results = convert(Call(graph, node, [x, *others], opset))
    if any(node.output[len(results) :]):
        raise UnsupportedError("only its first outputs are supported")
    values = graph.network.evaluate({"x": np.asarray(first, x.dtype)})
    return [
        np.asarray(values[result.name], first.dtype if _keeps_dtype(node, position) else None)
        for position, result in enumerate(results)
    ]


def _integer_range(start: Array, limit: Array, delta: Array) -> Array:
    """Counts the steps exactly, where NumPy would divide in float64."""
    count = max(ceil_div(limit.item() - start.item(), delta.item()), 0)
    return np.asarray(start.reshape(()) + delta.reshape(()) * np.arange(count, dtype=start.dtype))


def _hardmax(node: onnx.NodeProto, x: Array, opset: int) -> Array:
    """Before opset 13, it takes all the axes from `axis` on as one."""
    call = Call(Graph(), node, [x], opset)
    dim = arguments.axis(call.get("axis", -1 if opset >= 13 else 1), x.ndim)
    rows = x if opset >= 13 else x.reshape(*x.shape[:dim], math.prod(x.shape[dim:]))
    result = np.zeros_like(rows)
    np.put_along_axis(result, rows.argmax(dim, keepdims=True), 1, dim)
    return result.reshape(x.shape)


def run_with_onnxruntime(model: onnx.ModelProto, inputs: Sequence[Any]) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    try:
        feed = {v.name: np.asarray(x) for v, x in zip(model.graph.input, inputs, strict=True)}
        session = onnxruntime.InferenceSession(
            model.SerializeToString(), options, ["CPUExecutionProvider"]
        )
        return session.run(None, feed)
    except Exception as error:  # its errors share no narrower base
        raise UnsupportedError(str(error).partition("\n")[0]) from error


def _alone(
    node: onnx.NodeProto, operands: Mapping[str, Any], opsets: Mapping[str, int]
) -> onnx.ModelProto:
    inputs = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        if isinstance(x, np.ndarray)
        else helper.make_empty_tensor_value_info(name)
        for name, x in operands.items()
    ]
    outputs = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
    imports = [helper.make_opsetid(*entry) for entry in opsets.items()]
    return models.model_of(helper.make_graph([node], "constant", inputs, outputs), imports)


def _agree(first: Any, second: Any) -> bool:
    if not (isinstance(first, np.ndarray) and first.dtype.kind == "f"):
        return not isinstance(first, np.ndarray) or np.array_equal(first, second)
    scale = float(np.abs(first[np.isfinite(first)]).max(initial=0))
    tolerance = scale * max(1e-4, 10 * float(np.finfo(first.dtype).eps))
    return first.shape == second.shape and np.allclose(first, second, 0, tolerance, equal_nan=True)


def _by_library(
    node: onnx.NodeProto, operands: Mapping[str, Any], opsets: Mapping[str, int]
) -> list[Any]:
    model, runtimes = _alone(node, operands, opsets), None
    kind = models.op_type(node)
    # ONNX Runtime multiplies integers in float64.
    is_whole_product = kind == "ReduceProd" and operands[node.input[0]].dtype.kind in "iu"
    if kind not in (*PLAIN, "Dropout") and not is_whole_product and find_spec("onnxruntime"):
        with suppress(UnsupportedError):
            runtimes = run_with_onnxruntime(model, list(operands.values()))
    try:
        found = ReferenceEvaluator(model).run(None, dict(operands))
    except Exception as error:  # it raises whatever NumPy does, and asserts
        if runtimes is not None:
            return list(runtimes)
        refusal = UnsupportedError if isinstance(error, RuntimeError) else GraphError
        cause = str(error).partition("\n")[0][:200]
        raise refusal(f"it is a constant, but onnx cannot evaluate it: {cause}") from error
    results = [np.asarray(x) if isinstance(x, np.generic) else x for x in found]
    if runtimes is not None and not all(map(_agree, results, runtimes)):
        raise UnsupportedError(
            "it is a constant, but onnx.reference and ONNX Runtime disagree on its value; "
            "fold it with the tool that made the model"
        )
    return results


def evaluate_constant(
    node: onnx.NodeProto, operands: Mapping[str, Any], opsets: Mapping[str, int]
) -> list[Any]:
    """One result for each of the node's first outputs."""
    kind, opset = models.op_type(node), opsets[""]
    if any(inner.op_type.startswith(models.RANDOM) for inner in models.nested(node)):
        raise UnsupportedError("it draws random numbers, so it is no constant")
    with np.errstate(all="ignore"):
        if kind == "Hardmax":
            return [_hardmax(node, operands[node.input[0]], opset)]
        if kind == "Range" and operands[node.input[0]].dtype.kind == "i":
            return [_integer_range(*(operands[name] for name in node.input))]
        if kind in CONVERTERS:
            try:
                return _by_converter(node, operands, opset)
            except TrainingError:
                raise
            except (UnsupportedError, ValueError, TypeError):
                pass  # a form that tinyconv has no definition for, such as an empty operand
        found = iter(_by_library(node, operands, opsets))
    return [next(found) if name else None for name in node.output]
