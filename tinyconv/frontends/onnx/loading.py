"""Reads an ONNX model into memory, with its external data loaded and its functions inlined."""

from __future__ import annotations

import copy
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import networkx as nx
import onnx
from google.protobuf.message import DecodeError, Message
from onnx import external_data_helper, inliner

from tinyconv.errors import GraphError, UnsupportedError
from tinyconv.frontends.onnx.model import nested, opset

OLDEST_OPSET = 6


class Loaded(NamedTuple):
    """Holds a model that is ready to import, and says which other files it came from."""

    model: onnx.ModelProto
    data_files: list[str]  # relative to the model's folder


def _messages(message: Any) -> Iterator[Any]:
    """Yields a protobuf message and all those in it.

    It raises on a string that is not UTF-8, which protobuf would hand over as bytes.
    """
    yield message
    for field in message.DESCRIPTOR.fields:
        if field.type not in (field.TYPE_STRING, field.TYPE_MESSAGE):
            continue
        value = getattr(message, field.name)
        is_repeated = not isinstance(value, str | bytes | Message)
        for item in value if is_repeated else [value]:
            if isinstance(item, bytes) and field.name != "doc_string":
                raise GraphError(
                    f"the model is damaged: the {field.name} {item[:40]!r} is not text"
                )
            if isinstance(item, Message) and (is_repeated or message.HasField(field.name)):
                yield from _messages(item)


def _external_tensors(model: onnx.ModelProto) -> list[onnx.TensorProto]:
    tensors = (message for message in _messages(model) if type(message) is onnx.TensorProto)
    return list(filter(external_data_helper.uses_external_data, tensors))


def _data_file(tensor: onnx.TensorProto, source: str | os.PathLike[str]) -> Path:
    """Finds the file that holds a tensor, and refuses one outside the model's folder.

    In a download cache, the model and its data are both links into one folder of blobs. So a link
    may also lead into the folder where the model really is.
    """
    location = external_data_helper.ExternalDataInfo(tensor).location
    folder = Path(source).parent
    written = Path(os.path.normpath(location))
    file = Path(os.path.realpath(folder / location))
    allowed_folders = Path(os.path.realpath(folder)), Path(os.path.realpath(source)).parent
    if (
        written.anchor
        or ".." in written.parts
        or not any(map(file.is_relative_to, allowed_folders))
    ):
        raise ValueError(f"its data, {location!r}, lies outside the model's folder")
    return file


def _load_external_data(model: onnx.ModelProto, source: Any) -> list[str]:
    """Copies into the model each tensor that it stores in another file, and lists those files."""
    locations = set()
    for tensor in _external_tensors(model):
        if not isinstance(source, str | os.PathLike):
            raise GraphError(f"{tensor.name!r} is stored outside the model; give the model's path")
        # onnx gets the real file, since its newer releases refuse every link.
        file = _data_file(tensor, source)
        for entry in tensor.external_data:
            if entry.key == "location":
                locations.add(entry.value)
                entry.value = file.name
        external_data_helper.load_external_data_for_tensor(tensor, str(file.parent))
        tensor.data_location = onnx.TensorProto.DEFAULT
        del tensor.external_data[:]
    return sorted(locations)


def data_files(path: Path) -> set[Path]:
    """Lists the files of external data that a model reads. The model must be one that loads."""
    model = onnx.load_model(path, format="protobuf", load_external_data=False)
    return {_data_file(tensor, path) for tensor in _external_tensors(model)}


def _calls(nodes: Sequence[onnx.NodeProto]) -> Iterator[tuple[onnx.NodeProto, Any]]:
    """Yields each node, in subgraphs too, with the key of the function that it may call."""
    for outer in nodes:
        for node in nested(outer):
            yield node, (node.domain, node.op_type, node.overload)


def _inlined(model: onnx.ModelProto) -> onnx.ModelProto:
    """Replaces each call of a function with the function's nodes.

    onnx's inliner ignores the defaults of attributes. So they are written into the calls first,
    one level at a time, since a caller may pass on an attribute that it was not given.
    """
    if not any(function.attribute_proto for function in model.functions):
        return inliner.inline_local_functions(model)
    functions = {(f.domain, f.name, f.overload): copy.deepcopy(f) for f in model.functions}
    callees = {
        key: [callee for _, callee in _calls(function.node) if callee in functions]
        for key, function in functions.items()
    }
    for level in nx.topological_generations(nx.DiGraph(callees)):
        for node, key in _calls(model.graph.node):
            if key in level:
                stated = {attribute.name for attribute in node.attribute}
                defaults = functions[key].attribute_proto
                node.attribute.extend(default for default in defaults if default.name not in stated)
        del model.functions[:]
        model.functions.extend(functions[key] for key in level)
        model = inliner.inline_local_functions(model)
    return model


def load(source: Any) -> Loaded:
    """Returns a private copy of the model in a path, bytes or a `ModelProto`, ready to import."""
    label = repr(os.fspath(source)) if isinstance(source, str | os.PathLike) else "the model"
    try:
        if isinstance(source, onnx.ModelProto):
            model = onnx.ModelProto()
            model.CopyFrom(source)
        elif isinstance(source, bytes | bytearray | memoryview):
            model = onnx.load_model_from_string(bytes(source))
        elif isinstance(source, str | os.PathLike):
            model = onnx.load_model(source, format="protobuf", load_external_data=False)
        else:
            raise GraphError(f"got {type(source).__name__}; give a path, bytes or a ModelProto")
        files = _load_external_data(model, source)
    except GraphError:
        raise
    except DecodeError:
        raise GraphError(f"{label} is not an ONNX model, or is cut short") from None
    except (OSError, ValueError, onnx.checker.ValidationError) as error:
        raise GraphError(f"cannot read {label}: {error}") from None
    if not model.graph.output or not model.opset_import:
        raise GraphError(
            f"{label} is not an ONNX model, or is cut short: it lacks outputs or an opset"
        )
    if opset(model) < OLDEST_OPSET:
        raise UnsupportedError(
            f"{label} has opset {opset(model)}; convert it to {OLDEST_OPSET} or later"
        )
    try:
        return Loaded(_inlined(model) if model.functions else model, files)
    except nx.NetworkXUnfeasible:
        raise GraphError(f"a function of {label} calls itself") from None
    except (RuntimeError, ValueError, onnx.checker.ValidationError) as error:
        raise GraphError(f"cannot inline the functions of {label}: {error}") from None
