"""Imports an ONNX model, or a part of one, as a `Graph`. `tc.from_onnx` starts here."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from tinyconv.errors import Error, GraphError
from tinyconv.frontends.builder.broadcasting import SizeTest, is_one_size, taking_as_equal
from tinyconv.frontends.builder.graph import Graph
from tinyconv.frontends.dynamic_sizes import build_until_sizes_settle
from tinyconv.frontends.onnx import loading
from tinyconv.frontends.onnx import model as models
from tinyconv.frontends.onnx.call import CONVERTERS as CONVERTERS
from tinyconv.frontends.onnx.description import description_of
from tinyconv.frontends.onnx.external_data import Extent
from tinyconv.frontends.onnx.guesses import Guesses
from tinyconv.frontends.onnx.inputs import (
    OnnxInputType,
    input_types,
    with_independent_sizes,
    with_values,
)
from tinyconv.frontends.onnx.model import ModelPart
from tinyconv.frontends.onnx.origin import onnxruntime_origin
from tinyconv.frontends.onnx.protos import ModelProto
from tinyconv.frontends.onnx.survey import Survey
from tinyconv.frontends.onnx.translation import user_converter_for
from tinyconv.ir.binding import bind
from tinyconv.ir.evaluate import Array
from tinyconv.ir.sizes import Symbol


def from_onnx(
    source: Any,
    shapes: Mapping[str, Sequence[int | str]],
    inputs: Sequence[str] | None,
    outputs: Sequence[str] | None,
    values: Mapping[str, Any] | None = None,
) -> Graph:
    """Imports the nodes between `inputs` and `outputs`. `tc.from_onnx` describes the arguments."""
    model, outside, _ = loading.load(source)
    model = with_values(model, values or {})
    part = models.cut(model.graph, inputs, outputs)
    if not isinstance(shapes, Mapping):
        raise GraphError(
            f"shapes is {shapes!r}; give a dict with the keys {', '.join(map(repr, part.inputs))}"
        )
    models.check_names("shapes", list(shapes), part.inputs)
    _check_complete(model, part)
    types = input_types(model, part.inputs, shapes)
    arrays = _initializer_arrays(model, part, outside)
    graph, tensors = _translate(model, part, types, arrays)
    has_custom_op = any(
        user_converter_for(node) and node.domain not in models.STANDARD_DOMAINS
        for node in part.nodes
    )
    if find_spec("onnxruntime") and not has_custom_op:
        graph.origin = onnxruntime_origin(model, part, graph, tensors)
    return graph


def from_onnx_described(source: Any) -> tuple[Graph, dict[str, Any]]:
    """Imports a whole model for a session, and returns its graph and what `describe` would.

    The graph has no origin, and its inputs and outputs are in the description's order.
    """
    model, outside, files = loading.load(source)
    graph = _session_graph(model, outside)
    return graph, description_of(model, sorted(files), graph)


def describe(source: Any) -> dict[str, Any]:
    """Returns what ONNX Runtime's session says of a model, and its external files, as JSON data.

    If the model does not import, its outputs have only the sizes that it declares.
    """
    model, outside, files = loading.load(source)
    try:
        graph = _session_graph(model, outside)
    except Error:
        graph = None
    return description_of(model, sorted(files), graph)


def _session_graph(model: ModelProto, outside: Mapping[str, Extent]) -> Graph:
    """Imports a whole model so that axes which share a name may differ, as in ONNX Runtime."""
    part = models.cut(model.graph, None, None)
    _check_complete(model, part)
    declared = input_types(model, part.inputs, {})
    arrays = _initializer_arrays(model, part, outside)
    independent = with_independent_sizes(declared)
    if independent != declared:
        # Some node may have to know that two sizes are equal.
        with suppress(Error), taking_as_equal(_equality_as_declared(declared, independent)):
            return _translate(model, part, independent, arrays)[0]
    return _translate(model, part, declared, arrays)[0]


def _equality_as_declared(
    declared: Mapping[str, OnnxInputType], independent: Mapping[str, OnnxInputType]
) -> SizeTest:
    """Returns a test by which sizes that the file gives one name never broadcast to each other."""
    names = {
        new: Symbol(old).size
        for name, (shape, _) in declared.items()
        for old, new in zip(shape or (), independent[name].shape or (), strict=True)
        if isinstance(old, str) and isinstance(new, str)
    }
    return lambda *sizes: is_one_size(*bind(sizes, names))


def _initializer_arrays(
    model: ModelProto, part: ModelPart, outside: Mapping[str, Extent]
) -> dict[str, Array]:
    """Reads the stored tensors that the part uses. One that `values=` replaced is inside."""
    return {
        name: loading.initializer_array(tensor, outside[name] if tensor.data_location else None)
        for name, tensor in part.initializers(model).items()
    }


def _translate(
    model: ModelProto,
    part: ModelPart,
    types: Mapping[str, OnnxInputType],
    arrays: Mapping[str, Array],
) -> tuple[Graph, dict[str, Any]]:
    """Returns the part's graph, and what each of the model's tensors became in it."""
    tensors: dict[str, Any] = {}  # those of the latest build
    guesses = Guesses()

    def build(fixed_sizes: dict[str, int]) -> Graph:
        nonlocal tensors
        translator = Survey(model, part, fixed_sizes)
        translator.tensors.update(arrays)
        translator.guesses = guesses
        for name, (shape, dtype) in types.items():
            sizes = shape and [fixed_sizes.get(size, size) for size in shape]
            translator.add_input(name, sizes, dtype)
        for node in part.nodes:
            translator.add_node(node)
        for name in part.outputs:
            translator.add_output(name)
        tensors = translator.tensors
        return translator.finish()

    def has_declared_ranks(graph: Graph) -> bool:
        types = {value.name: value.type.tensor_type for value in model.graph.output}
        return all(
            len(types[port.name].shape.dim) == len(port.shape)
            for port in graph.outputs
            if port.name in types and types[port.name].HasField("shape")
        )

    graph = guesses.retrying(partial(build_until_sizes_settle, build), has_declared_ranks)
    return graph, tensors


def input_names(
    source: Any, inputs: Sequence[str] | None, outputs: Sequence[str] | None
) -> list[str]:
    """Lists the inputs that `from_onnx` would give the graph."""
    return models.cut(loading.load(source).model.graph, inputs, outputs).inputs


def data_files(path: Path) -> set[Path]:
    """Lists the files that `from_onnx` reads beside the model."""
    return set(loading.load(path).data_files.values())


def _check_complete(model: ModelProto, part: ModelPart) -> None:
    """Raises if the part reads a tensor that is no input, initializer or output of a node."""
    provided = {*part.inputs, *part.initializers(model)}
    provided.update(name for node in part.nodes for name in node.output)
    if lacking := part.used_names() - provided:
        name = min(lacking)
        is_model_input = any(declared.name == name for declared in model.graph.input)
        remedy = "add it to inputs" if is_model_input else "the model is incomplete"
        raise GraphError(f"the outputs need {name!r}, which nothing provides; {remedy}")
