"""Describes a model's inputs, outputs and metadata as plain data, in ONNX Runtime's terms.

{"name": "x", "type": "tensor(float)", "shape": ["batch", 3, None, None]}
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from tinyconv.frontends.builder.graph import Graph
from tinyconv.frontends.onnx import model as models
from tinyconv.frontends.onnx.protos import (
    ModelProto,
    TensorProto,
    TensorShapeProto,
    TypeProto,
    ValueInfoProto,
)
from tinyconv.frontends.onnx.stand_ins import MOST_ELEMENTS_READ

NO_VERSION = 2**63 - 1  # ONNX Runtime gives this for a model that states none.
FIRST_FORMAT_WITH_DEFAULTS = 4  # Before it, every initializer was listed as an input too.


def description_of(
    model: ModelProto, data_files: Sequence[str], graph: Graph | None
) -> dict[str, Any]:
    """Describes a model. The `graph` that it became, if any, fills in the sizes of its outputs."""
    stored = {tensor.name for tensor in model.graph.initializer}
    stored.update(tensor.values.name for tensor in model.graph.sparse_initializer)
    declared = [_described(value) for value in model.graph.input]
    inputs = [entry for entry in declared if entry["name"] not in stored]
    has_defaults = model.ir_version >= FIRST_FORMAT_WITH_DEFAULTS
    outputs = [_described(value) for value in model.graph.output]
    if graph is not None:
        names = _declared_names(inputs, graph)
        inferred = _inferred_after_subgraphs(model)
        for entry, port in zip(outputs, graph.outputs, strict=True):
            found = [size if type(size) is int else names.get(size) for size in port.shape]
            if entry["name"] in inferred:
                found = inferred[entry["name"]] or entry["shape"]
            entry["shape"] = _merged(entry["shape"], found)
    return {
        "inputs": inputs,
        "outputs": outputs,
        "overridable_initializers": [
            entry for entry in declared if has_defaults and entry["name"] in stored
        ],
        "meta": {
            "producer_name": model.producer_name,
            "graph_name": model.graph.name,
            "domain": model.domain,
            "description": _text(model.doc_string),
            "graph_description": _text(model.graph.doc_string),
            "version": model.model_version if model.HasField("model_version") else NO_VERSION,
            "custom_metadata_map": {entry.key: entry.value for entry in model.metadata_props},
        },
        "data_files": list(data_files),
    }


def _inferred_after_subgraphs(model: ModelProto) -> dict[str, list[Any]]:
    """Returns the shapes that onnx infers for the outputs that depend on a branch or a loop.

    ONNX Runtime knows no more of them than that, though the imported graph may.
    """
    after: set[str] = set()
    for node in model.graph.node:
        if node.op_type in models.WITH_SUBGRAPHS or not after.isdisjoint(node.input):
            after.update(filter(None, node.output))
    if not after:
        return {}
    from onnx import helper, shape_inference

    graph = model.graph
    light = ModelProto(ir_version=model.ir_version, opset_import=model.opset_import)
    for field in ("node", "input", "output", "value_info"):
        getattr(light.graph, field).extend(getattr(graph, field))
    for tensor in graph.initializer:  # Inference copies the model, and reads no weight.
        if math.prod(tensor.dims) <= MOST_ELEMENTS_READ:
            light.graph.initializer.append(tensor)
        elif all(value.name != tensor.name for value in graph.input):
            declared = helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims)
            light.graph.input.append(declared)
    with suppress(shape_inference.InferenceError, ValueError):
        graph = shape_inference.infer_shapes(light).graph
    return {
        value.name: [None if str(n).startswith("unk__") else n for n in _described(value)["shape"]]
        for value in graph.output
        if value.name in after
    }


def _text(doc_string: str | bytes) -> str:
    return doc_string.decode(errors="replace") if isinstance(doc_string, bytes) else doc_string


def _described(value: ValueInfoProto) -> dict[str, Any]:
    """Describes an input or output. One of unknown rank has the shape [], as a scalar has."""
    shape = [_size(dim) for dim in value.type.tensor_type.shape.dim]
    return {"name": value.name, "type": type_name(value.type), "shape": shape}


def _size(dim: TensorShapeProto.Dimension) -> int | str | None:
    if dim.HasField("dim_value") and dim.dim_value >= 0:
        return int(dim.dim_value)
    return dim.dim_param or None


def type_name(declared: TypeProto) -> str:
    """Spells a type as ONNX's specification does, such as "seq(tensor(float))"."""
    match declared.WhichOneof("value"):
        case "sequence_type":
            return f"seq({type_name(declared.sequence_type.elem_type)})"
        case "optional_type":
            return f"optional({type_name(declared.optional_type.elem_type)})"
        case "map_type":
            key, value = declared.map_type.key_type, declared.map_type.value_type
            return f"map({_element_name(key)},{type_name(value)})"
        case "sparse_tensor_type":
            return f"sparse_tensor({_element_name(declared.sparse_tensor_type.elem_type)})"
    return f"tensor({_element_name(declared.tensor_type.elem_type)})"


def _element_name(element_type: int) -> str:
    names: dict[int, str] = {number: name for name, number in TensorProto.DataType.items()}
    return names.get(element_type, "undefined").lower()


def _declared_names(inputs: Sequence[dict[str, Any]], graph: Graph) -> dict[Any, Any]:
    """Maps each dynamic size of the graph's inputs to what the model calls it."""
    return {
        size: name
        for entry, port in zip(inputs, graph.inputs, strict=True)
        for name, size in zip(entry["shape"], port.shape, strict=True)
    }


def _merged(declared: list[Any], found: list[Any]) -> list[Any]:
    """Merges two shapes as ONNX Runtime does: a number beats a name, and `found` wins a clash."""
    if len(declared) != len(found):
        return found
    pairs = list(zip(declared, found, strict=True))
    if any(type(stated) is type(size) is int and stated != size for stated, size in pairs):
        return found
    return [size if type(size) is int or stated is None else stated for stated, size in pairs]
