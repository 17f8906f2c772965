"""Finds the function body by which ONNX defines an op, for a node that no converter takes.

    y = Softsign(x)    ->    one = CastLike(1, x)    y = Div(x, Add(one, Abs(x)))

The bodies are in the `onnx` package, which is slow to import, so only such a node imports it.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from tinyconv.errors import GraphError, UnsupportedError
from tinyconv.frontends.builder.graph import Value
from tinyconv.frontends.onnx import model as models
from tinyconv.frontends.onnx.obstacles import NO_CONVERTER
from tinyconv.frontends.onnx.protos import AttributeProto, ModelProto, NodeProto, TypeProto
from tinyconv.frontends.onnx.size_arithmetic import model_dtype


def _schema(node: NodeProto, opsets: Mapping[str, int]) -> Any:
    """Returns the schema of the node's op if that has a body, and otherwise None."""
    from onnx import defs

    domain = "" if node.domain in models.STANDARD_DOMAINS else node.domain
    try:
        schema: Any = defs.get_schema(node.op_type, opsets.get(domain, 1), domain)
    except defs.SchemaError:
        return None
    return schema if schema.has_function or schema.has_context_dependent_function else None


def has_body(node: NodeProto, opsets: Mapping[str, int]) -> bool:
    """Tells whether ONNX defines the node's op by others, in a model of these opsets."""
    return _schema(node, opsets) is not None


def type_of(operand: Any) -> TypeProto:
    """Returns the type of a value or an array in ONNX's terms, and an empty one for all else."""
    from onnx import helper

    if not isinstance(operand, Value | np.ndarray):
        return TypeProto()
    shape = [size if type(size) is int else str(size) for size in operand.shape]
    element_type = helper.np_dtype_to_tensor_dtype(np.dtype(model_dtype(operand)))
    return helper.make_tensor_type_proto(element_type, shape)


def _function(schema: Any, node: NodeProto, operands: Sequence[Any], opset: int) -> Any:
    """Returns the body in the newest opset that is not above the model's, or else in its oldest."""
    from onnx import FunctionProto

    in_context = schema.context_dependent_function_opset_versions
    versions = sorted({*in_context, *schema.function_opset_versions})
    version = max((version for version in versions if version <= opset), default=versions[0])
    if version not in in_context:
        return FunctionProto.FromString(schema.get_function_with_opset_version(version))
    types = [type_of(operand).SerializeToString() for operand in operands]
    try:
        written = schema.get_context_dependent_function_with_opset_version(
            version, node.SerializeToString(), types
        )
    except Exception as error:  # onnx's errors share no narrower base class.
        raise GraphError(f"its inputs or attributes are invalid: {error}") from error
    if not written:
        raise UnsupportedError("ONNX gives no definition of it for these inputs and attributes")
    return FunctionProto.FromString(written)


def _bind(
    nodes: Iterable[NodeProto], attributes: Mapping[str, AttributeProto], absent: set[str]
) -> None:
    """Writes a call's attributes into the nodes that refer to them, and omits `absent` inputs."""
    for node in (inner for outer in nodes for inner in models.nested(outer)):
        node.input[:] = ["" if name in absent else name for name in node.input]
        for attribute in list(node.attribute):
            if attribute.ref_attr_name in attributes:
                name = attribute.name
                attribute.CopyFrom(attributes[attribute.ref_attr_name])
                attribute.name = name
            elif attribute.ref_attr_name:
                node.attribute.remove(attribute)


def body_of(node: NodeProto, operands: Sequence[Any], opsets: Mapping[str, int]) -> ModelProto:
    """Returns a model that computes the node's outputs, and has an input for each operand.

    An output that the node leaves out has an empty name there too.
    """
    schema = _schema(node, opsets)
    if schema is None:
        raise UnsupportedError(NO_CONVERTER)
    function = _function(schema, node, operands, opsets.get(schema.domain, 1))
    attributes = {
        name: formal.default_value
        for name, formal in schema.attributes.items()
        if formal.default_value.type
    }
    attributes |= {attribute.name: attribute for attribute in node.attribute}
    given = {name for name, x in zip(function.input, operands, strict=False) if x is not None}
    _bind(function.node, attributes, set(function.input) - given)

    body = ModelProto(opset_import=function.opset_import)
    body.graph.node.extend(function.node)
    for name in function.input:
        body.graph.input.add(name=name)
    for name, wanted in zip(function.output, node.output, strict=False):
        body.graph.output.add(name=name if wanted else "")
    return body
