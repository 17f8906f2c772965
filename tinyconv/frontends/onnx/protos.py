"""Gives ONNX's protobuf classes, and reads their tensors and attributes, without `import onnx`.

That import takes most of a second, nearly all of it to teach NumPy dtypes that few models have.
So the importer takes its classes from here, and imports onnx only inside the functions that need
more of it: for a rare dtype, for its reference evaluator, or for its inliner.
"""

from __future__ import annotations

import sys
from importlib import import_module
from importlib.machinery import PathFinder
from importlib.util import find_spec, module_from_spec
from types import ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np

from tinyconv.ir.evaluate import Array


def _generated_module() -> ModuleType:
    """Runs the module that protoc generated for onnx, which itself imports only protobuf.

    protobuf keeps one class for each kind of message, so these are the classes that onnx has too.
    """
    package = None if "onnx" in sys.modules else find_spec("onnx")
    spec = package and PathFinder.find_spec("onnx.onnx_ml_pb2", package.submodule_search_locations)
    if spec is None or spec.loader is None:
        return import_module("onnx")
    module = module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


if TYPE_CHECKING:
    from onnx import AttributeProto as AttributeProto
    from onnx import GraphProto as GraphProto
    from onnx import ModelProto as ModelProto
    from onnx import NodeProto as NodeProto
    from onnx import OperatorSetIdProto as OperatorSetIdProto
    from onnx import TensorProto as TensorProto
    from onnx import TensorShapeProto as TensorShapeProto
    from onnx import TypeProto as TypeProto
    from onnx import ValueInfoProto as ValueInfoProto
else:
    _generated = _generated_module()
    AttributeProto = _generated.AttributeProto
    GraphProto = _generated.GraphProto
    ModelProto = _generated.ModelProto
    NodeProto = _generated.NodeProto
    OperatorSetIdProto = _generated.OperatorSetIdProto
    TensorProto = _generated.TensorProto
    TensorShapeProto = _generated.TensorShapeProto
    TypeProto = _generated.TypeProto
    ValueInfoProto = _generated.ValueInfoProto

# The common element types, each with its dtype and the field that holds it if `raw_data` does not.
COMMON_TYPES: dict[int, tuple[str, str]] = {
    TensorProto.FLOAT: ("float32", "float_data"),
    TensorProto.DOUBLE: ("float64", "double_data"),
    TensorProto.FLOAT16: ("float16", "int32_data"),
    TensorProto.INT64: ("int64", "int64_data"),
    TensorProto.INT32: ("int32", "int32_data"),
    TensorProto.INT16: ("int16", "int32_data"),
    TensorProto.INT8: ("int8", "int32_data"),
    TensorProto.UINT64: ("uint64", "uint64_data"),
    TensorProto.UINT32: ("uint32", "uint64_data"),
    TensorProto.UINT16: ("uint16", "int32_data"),
    TensorProto.UINT8: ("uint8", "int32_data"),
    TensorProto.BOOL: ("bool", "int32_data"),
}
# The fields that hold the common types of attribute.
SINGLE_FIELDS = {
    AttributeProto.FLOAT: "f",
    AttributeProto.INT: "i",
    AttributeProto.STRING: "s",
    AttributeProto.TENSOR: "t",
    AttributeProto.GRAPH: "g",
}
LIST_FIELDS = {
    AttributeProto.FLOATS: "floats",
    AttributeProto.INTS: "ints",
    AttributeProto.STRINGS: "strings",
}


def dtype_of(element_type: int) -> np.dtype[Any]:
    """Returns NumPy's dtype for one of ONNX's element types, or raises KeyError."""
    if element_type in COMMON_TYPES:
        return np.dtype(COMMON_TYPES[element_type][0])
    from onnx import helper

    return helper.tensor_dtype_to_np_dtype(element_type)


def array_of(tensor: TensorProto, raw_data: bytes | None = None) -> Array:
    """Returns a tensor's elements. `raw_data` holds those of a tensor that is in another file.

    Raw data becomes an array over those very bytes, which a graph need not copy.
    """
    if tensor.data_type not in COMMON_TYPES or tensor.HasField("segment"):
        from onnx import numpy_helper

        if raw_data is not None:
            tensor = TensorProto(data_type=tensor.data_type, dims=tensor.dims, raw_data=raw_data)
        return numpy_helper.to_array(tensor)
    if min(tensor.dims, default=0) < 0:
        raise ValueError(f"its shape is {tensor.dims}")
    dtype, field = COMMON_TYPES[tensor.data_type]
    if raw_data is None and tensor.HasField("raw_data"):
        raw_data = tensor.raw_data
    if raw_data is not None:
        elements = np.frombuffer(raw_data, dtype)
    elif dtype == "float16":  # The field holds each number's bits.
        elements = np.array(tensor.int32_data, "int32").astype("uint16").view(dtype)
    else:
        elements = np.array(getattr(tensor, field), "uint64" if field == "uint64_data" else None)
        elements = elements.astype(dtype)
    return elements.reshape(tuple(tensor.dims))


def attribute_value(attribute: AttributeProto) -> Any:
    """Returns an attribute as a number, bytes, a message, or a list of those."""
    if not attribute.ref_attr_name:
        if attribute.type in SINGLE_FIELDS:
            return getattr(attribute, SINGLE_FIELDS[attribute.type])
        if attribute.type in LIST_FIELDS:
            return list(getattr(attribute, LIST_FIELDS[attribute.type]))
    from onnx import helper

    return helper.get_attribute_value(attribute)
