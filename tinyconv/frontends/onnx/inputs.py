"""Works out the shape and dtype of each input of a model, and fixes those that `values=` names."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from tinyconv.errors import GraphError
from tinyconv.frontends import arguments
from tinyconv.frontends.onnx.model import check_names
from tinyconv.frontends.onnx.protos import (
    ModelProto,
    TensorProto,
    TensorShapeProto,
    TypeProto,
    dtype_of,
)
from tinyconv.ir.arrays import exactly, real_array
from tinyconv.ir.names import Namer

# Exporters write these for any unknown size, so two axes that share one need not be equally long.
PLACEHOLDER_NAMES = ("", "?", "None", "none", "unk", "unknown")


class OnnxInputType(NamedTuple):
    """Holds what `Graph.input` needs to declare one input of a model."""

    shape: list[Any] | None  # a number or a name for each size, or None if the rank is unknown
    dtype: Any  # NumPy's, or None if the input is no tensor


def with_values(model: ModelProto, values: Mapping[str, Any]) -> ModelProto:
    """Returns the model with an initializer for each input in `values`, which makes it constant."""
    if not isinstance(values, Mapping):
        raise GraphError(f"values is {values!r}; give a dict from names of inputs to arrays")
    if not values:
        return model
    from onnx import numpy_helper

    types = {declared.name: declared.type.tensor_type for declared in model.graph.input}
    check_names("values", list(values), list(types))
    fixed = ModelProto()
    fixed.CopyFrom(model)
    for name, value in values.items():
        dtype = arguments.dtype(dtype_of(types[name].elem_type))
        try:
            array = exactly(real_array(value), dtype)
        except ValueError as error:
            raise GraphError(f"the value of {name!r}: {error}") from None
        if array.ndim == 0:  # A number stands for a tensor of one element, in any rank.
            array = array.reshape((1,) * len(types[name].shape.dim))
        fixed.graph.initializer.append(numpy_helper.from_array(array, name))
    return fixed


def input_types(
    model: ModelProto, names: Sequence[str], shapes: Mapping[str, Any]
) -> dict[str, OnnxInputType]:
    """Returns the type of each named tensor. The user's `shapes` refine what the model declares."""
    declared = _declared_types(model, names)
    return {name: _input_type(name, declared.get(name), shapes.get(name)) for name in names}


def with_independent_sizes(types: Mapping[str, OnnxInputType]) -> dict[str, OnnxInputType]:
    """Gives a name of its own to each dynamic size that repeats an earlier one's."""
    new_name = Namer({size for shape, _ in types.values() for size in shape or ()})
    seen = set()
    independent = {}
    for name, (shape, dtype) in types.items():
        sizes = []
        for size in shape or ():
            sizes.append(new_name(size) if isinstance(size, str) and size in seen else size)
            seen.add(size)
        independent[name] = OnnxInputType(None if shape is None else sizes, dtype)
    return independent


def _declared_types(model: ModelProto, names: Sequence[str]) -> dict[str, TypeProto]:
    """Returns the types that the model states, and has onnx infer more if `names` lack theirs."""
    types = {value.name: value.type for value in (*model.graph.value_info, *model.graph.input)}
    if any(name not in types for name in names):
        from onnx import shape_inference

        try:
            inferred = shape_inference.infer_shapes(model).graph
        except (shape_inference.InferenceError, ValueError) as error:
            raise GraphError(f"onnx cannot infer the model's types: {error}") from None
        types |= {value.name: value.type for value in (*inferred.value_info, *inferred.output)}
    return types


def _input_type(name: str, declared: TypeProto | None, user_shape: Any) -> OnnxInputType:
    """Returns one input's type. A tensor of which the model says nothing is float32."""
    if declared is None:
        declared = TypeProto()
        declared.tensor_type.elem_type = TensorProto.FLOAT
    tensor = declared.tensor_type
    if not tensor.elem_type:
        return OnnxInputType(None, None)
    has_rank = tensor.HasField("shape") or user_shape is not None
    shape = list(_input_shape(name, tensor, user_shape)) if has_rank else None
    try:
        return OnnxInputType(shape, dtype_of(tensor.elem_type))
    except KeyError:
        raise GraphError(
            f"input {name!r} has the unknown element type {tensor.elem_type}"
        ) from None


def _input_shape(name: str, tensor: TypeProto.Tensor, user_shape: Any) -> Sequence[int | str]:
    """Returns the user's shape, checked against the model's, or else the model's own."""
    declared = [_declared_size(dim) for dim in tensor.shape.dim]
    if user_shape is None:
        return [
            f"{name}_{axis}" if _is_placeholder(size) else size
            for axis, size in enumerate(declared)
        ]

    shape = tuple(
        size if isinstance(size, str) else arguments.integer(f"a size of {name!r}", size, 0)
        for size in (user_shape if arguments.is_sequence(user_shape) else [user_shape])
    )
    fits = len(shape) == len(declared) and all(
        isinstance(stated, str) or stated == size
        for stated, size in zip(declared, shape, strict=True)
    )
    if tensor.HasField("shape") and not fits:
        raise GraphError(
            f"input {name!r} is given the shape {shape}, "
            f"but the model fixes [{', '.join(map(str, declared))}]"
        )
    return shape


def _declared_size(dim: TensorShapeProto.Dimension) -> int | str:
    if dim.HasField("dim_value") and dim.dim_value >= 0:
        return int(dim.dim_value)
    return dim.dim_param or "?"


def _is_placeholder(size: int | str) -> bool:
    """Tells whether a size is dynamic but has no real name. Some exporters write "-1"."""
    return isinstance(size, str) and (size in PLACEHOLDER_NAMES or size.lstrip("-").isdecimal())
