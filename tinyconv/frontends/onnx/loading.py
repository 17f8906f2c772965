"""Reads an ONNX model into memory, finds its external data, and inlines its functions."""

from __future__ import annotations

import copy
import os
from collections.abc import Iterator, Sequence
from functools import cache
from graphlib import CycleError, TopologicalSorter
from pathlib import Path
from typing import Any, NamedTuple

from google.protobuf.message import DecodeError, Message
from google.protobuf.message_factory import GetMessageClass

from tinyconv.errors import GraphError, UnsupportedError
from tinyconv.frontends.onnx.external_data import Extent, extent_of
from tinyconv.frontends.onnx.model import STANDARD_DOMAINS, nested, opset
from tinyconv.frontends.onnx.protos import ModelProto, NodeProto, TensorProto, array_of
from tinyconv.ir.evaluate import Array

OLDEST_OPSET = 6
# A smaller external initializer is copied into the model, where onnx's shape inference can read it.
LEAST_LEFT_OUTSIDE = 1024  # bytes


class Loaded(NamedTuple):
    """Holds a model that is ready to import. It may be the caller's own, so it must not change."""

    model: ModelProto
    outside: dict[str, Extent]  # by name, the initializers whose elements the model does not hold
    data_files: dict[str, Path]  # each file of external data, by the location that the model writes


@cache
def _fields_to_check(descriptor: Any) -> list[tuple[str, bool]]:
    """Lists the fields of a kind of message that hold text or messages, and whether they repeat."""
    empty = GetMessageClass(descriptor)()
    return [
        (field.name, not isinstance(getattr(empty, field.name), str | Message))
        for field in descriptor.fields
        if field.type in (field.TYPE_STRING, field.TYPE_MESSAGE) and field.name != "doc_string"
    ]


def _external_tensors(model: ModelProto) -> list[TensorProto]:
    """Lists the tensors, at any depth, that are stored in other files.

    It raises on a string that is not UTF-8, which protobuf would hand over as bytes.
    """
    tensors = []
    pending: list[Any] = [model]
    while pending:
        message = pending.pop()
        if type(message) is TensorProto and message.data_location == TensorProto.EXTERNAL:
            tensors.append(message)
        for name, is_repeated in _fields_to_check(message.DESCRIPTOR):
            if not is_repeated and not message.HasField(name):
                continue
            for item in getattr(message, name)[:] if is_repeated else [getattr(message, name)]:
                if type(item) is bytes:
                    raise GraphError(f"the model is damaged: the {name} {item[:40]!r} is not text")
                if type(item) is not str:
                    pending.append(item)
    return tensors


def _with_external_data(model: ModelProto, source: Any) -> Loaded:
    """Finds each external tensor. All but the large initializers are copied into the model."""
    initializers = list(model.graph.initializer)
    initializer_ids = set(map(id, initializers))
    outside, files = {}, {}
    for tensor in _external_tensors(model):
        if not isinstance(source, str | os.PathLike):
            raise GraphError(f"{tensor.name!r} is stored outside the model; give the model's path")
        extent = extent_of(tensor, source)
        files[extent.location] = extent.file
        if id(tensor) in initializer_ids and extent.length >= LEAST_LEFT_OUTSIDE:
            outside[tensor.name] = extent
        else:
            tensor.raw_data = extent.read()
            tensor.data_location = TensorProto.DEFAULT
            del tensor.external_data[:]
    return Loaded(model, outside, files)


def _calls(nodes: Sequence[NodeProto]) -> Iterator[tuple[NodeProto, Any]]:
    """Yields each node, in subgraphs too, with the key of the function that it may call."""
    for outer in nodes:
        for node in nested(outer):
            yield node, (node.domain, node.op_type, node.overload)


def _inlined(model: ModelProto) -> ModelProto:
    """Returns a copy of the model with each call of a function replaced by the function's nodes.

    onnx's inliner ignores the defaults of attributes. So they are written into the calls first,
    one level at a time, since a caller may pass on an attribute that it was not given.
    """
    from onnx import inliner

    if not any(function.attribute_proto for function in model.functions):
        return inliner.inline_local_functions(model)
    model = copy.deepcopy(model)
    functions = {(f.domain, f.name, f.overload): copy.deepcopy(f) for f in model.functions}
    callers_first = TopologicalSorter[Any](dict.fromkeys(functions, ()))
    for key, function in functions.items():
        for _, callee in _calls(function.node):
            if callee in functions:
                callers_first.add(callee, key)
    callers_first.prepare()
    while level := callers_first.get_ready():
        for node, key in _calls(model.graph.node):
            if key in level:
                stated = {attribute.name for attribute in node.attribute}
                defaults = functions[key].attribute_proto
                node.attribute.extend(default for default in defaults if default.name not in stated)
        del model.functions[:]
        model.functions.extend(functions[key] for key in level)
        model = inliner.inline_local_functions(model)
        callers_first.done(*level)
    return model


def _parsed(source: Any) -> ModelProto:
    if isinstance(source, ModelProto):
        return source
    model = ModelProto()
    if isinstance(source, bytes | bytearray | memoryview):
        model.ParseFromString(bytes(source))
    elif isinstance(source, str | os.PathLike):
        model.ParseFromString(Path(source).read_bytes())
    else:
        raise GraphError(f"got {type(source).__name__}; give a path, bytes or a ModelProto")
    return model


def _means_the_same_later(model: ModelProto) -> bool:
    """Tells whether no op of an old model changed between its opset and `OLDEST_OPSET`."""
    from onnx import defs

    def is_unchanged(node: NodeProto) -> bool:
        if node.domain not in STANDARD_DOMAINS:
            return True
        try:
            return bool(defs.get_schema(node.op_type, OLDEST_OPSET).since_version <= opset(model))
        except defs.SchemaError:
            return False

    return all(is_unchanged(node) for node, _ in _calls(model.graph.node))


def load(source: Any) -> Loaded:
    """Reads the model in a path, bytes or a `ModelProto`."""
    label = repr(os.fspath(source)) if isinstance(source, str | os.PathLike) else "the model"
    try:
        loaded = _with_external_data(_parsed(source), source)
    except GraphError:
        raise
    except DecodeError:
        raise GraphError(f"{label} is not an ONNX model, or is cut short") from None
    except (OSError, ValueError) as error:
        raise GraphError(f"cannot read {label}: {error}") from None
    model = loaded.model
    if not model.graph.output or not model.opset_import:
        raise GraphError(
            f"{label} is not an ONNX model, or is cut short: it lacks outputs or an opset"
        )
    if opset(model) < OLDEST_OPSET and not _means_the_same_later(model):
        raise UnsupportedError(
            f"{label} has opset {opset(model)}; convert it to {OLDEST_OPSET} or later"
        )
    if not model.functions:
        return loaded

    from onnx.checker import ValidationError

    try:
        return loaded._replace(model=_inlined(model))
    except CycleError:
        raise GraphError(f"a function of {label} calls itself") from None
    except (RuntimeError, ValueError, ValidationError) as error:
        raise GraphError(f"cannot inline the functions of {label}: {error}") from None


def initializer_array(tensor: TensorProto, extent: Extent | None = None) -> Array:
    """Reads an initializer's elements, from `extent` if they are outside the model."""
    try:
        return array_of(tensor, extent.read() if extent else None)
    except OSError as error:
        raise GraphError(f"cannot read the initializer {tensor.name!r}: {error}") from None
    except (ValueError, TypeError, KeyError) as error:
        raise GraphError(f"the initializer {tensor.name!r} is damaged: {error}") from None
