"""ONNX's `If` on an input: either the user fixes that input, or both branches run."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import onnx
from onnx import helper, numpy_helper

from tinyconv.errors import Error, GraphError, UnsupportedError
from tinyconv.frontends import arguments
from tinyconv.frontends.builder import functions, shapes
from tinyconv.frontends.builder.graph import Graph, Value
from tinyconv.frontends.builder.operands import as_value
from tinyconv.frontends.onnx import size_arithmetic
from tinyconv.frontends.onnx.call import OnnxCall
from tinyconv.frontends.onnx.model import check_names
from tinyconv.ir.arrays import exactly

ADVICE = "fix the input that it tests with values={name: value}"


def with_values(model: onnx.ModelProto, values: Mapping[str, Any]) -> onnx.ModelProto:
    """A copy in which those inputs are initializers."""
    if not isinstance(values, Mapping):
        raise GraphError(f"values is {values!r}; give a dict from names of inputs to arrays")
    if not values:
        return model
    types = {given.name: given.type.tensor_type for given in model.graph.input}
    check_names("values", list(values), list(types))
    fixed = onnx.ModelProto()
    fixed.CopyFrom(model)
    for name, value in values.items():
        dtype = arguments.dtype(helper.tensor_dtype_to_np_dtype(types[name].elem_type))
        try:
            array = exactly(arguments.real_array(value), dtype)
        except ValueError as error:
            raise GraphError(f"the value of {name!r}: {error}") from None
        array = array.reshape(array.shape or (1,) * len(types[name].shape.dim))
        fixed.graph.initializer.append(numpy_helper.from_array(array, name))
    return fixed


def _as_value(graph: Graph, x: Any) -> Value:
    return (
        size_arithmetic.as_value(graph, x) if size_arithmetic.has_sizes(x) else as_value(graph, x)
    )


def either_branch(call: OnnxCall, run: Callable[[onnx.GraphProto], list[Any]]) -> list[Value]:
    try:
        sides = [run(call.need(name)) for name in ("then_branch", "else_branch")]
    except Error as error:
        raise UnsupportedError(f"a branch does not import ({error}); {ADVICE}") from None
    holds, results = shapes.reshape(call[0], ()), []
    for pair in zip(*sides, strict=True):
        if pair[0].shape != pair[1].shape:
            raise UnsupportedError(
                f"its branches give {pair[0].shape} and {pair[1].shape}; {ADVICE}"
            )
        results.append(functions.where(holds, *(_as_value(call.graph, x) for x in pair)))
    return results
