"""Reads an ONNX model, and finds the nodes that lie between two sets of tensors."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterator, Sequence
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import networkx as nx
import onnx
from google.protobuf.message import DecodeError, Message
from onnx import external_data_helper, inliner

from tinyconv.errors import GraphError, UnsupportedError

OLDEST_OPSET = 6
STANDARD_DOMAINS = ("", "ai.onnx")
RANDOM = ("Random", "Bernoulli", "Multinomial")  # how the names of such ops start


def _messages(message: Any) -> Iterator[Any]:
    """A protobuf message and all those in it. Text that is not UTF-8 would arrive as bytes."""
    yield message
    for field in message.DESCRIPTOR.fields:
        if field.type not in (field.TYPE_STRING, field.TYPE_MESSAGE):
            continue
        value = getattr(message, field.name)
        for item in [value] if isinstance(value, str | bytes | Message) else value:
            if isinstance(item, bytes) and field.name != "doc_string":
                raise GraphError(
                    f"the model is damaged: the {field.name} {item[:40]!r} is not text"
                )
            if isinstance(item, Message) and (item is not value or message.HasField(field.name)):
                yield from _messages(item)


def _load_external_data(tensors: Sequence[onnx.TensorProto], source: Any) -> None:
    for tensor in filter(external_data_helper.uses_external_data, tensors):
        if not isinstance(source, str | os.PathLike):
            raise GraphError(f"{tensor.name!r} is stored outside the model; give the model's path")
        folder = Path(source).absolute().parent
        location = external_data_helper.ExternalDataInfo(tensor).location
        # Older releases of onnx follow a symbolic link to anywhere.
        if not (folder / location).resolve().is_relative_to(folder.resolve()):
            raise ValueError(f"its data, {location!r}, lies outside the model's folder")
        external_data_helper.load_external_data_for_tensor(tensor, str(folder))
        tensor.data_location = onnx.TensorProto.DEFAULT
        del tensor.external_data[:]


def load(source: Any) -> onnx.ModelProto:
    """A model of our own to edit, with its functions inlined and its weights in memory."""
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
        _load_external_data([m for m in _messages(model) if type(m) is onnx.TensorProto], source)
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
        return inliner.inline_local_functions(model) if model.functions else model
    except (RuntimeError, ValueError, onnx.checker.ValidationError) as error:
        raise GraphError(f"cannot inline the functions of {label}: {error}") from None


def model_of(graph: onnx.GraphProto, opsets: Sequence[onnx.OperatorSetIdProto]) -> onnx.ModelProto:
    """In the oldest format that holds it, which the most runtimes read."""
    oldest = onnx.helper.find_min_ir_version_for(opsets, ignore_unknown=True)
    return onnx.helper.make_model(graph, opset_imports=opsets, ir_version=max(oldest, 4))


def op_type(node: onnx.NodeProto) -> str:
    return node.op_type if node.domain in STANDARD_DOMAINS else f"{node.domain}.{node.op_type}"


def nested(node: onnx.NodeProto) -> Iterator[onnx.NodeProto]:
    """A node, and those of its subgraphs."""
    yield node
    for inner in (inner for attribute in node.attribute for inner in attribute.g.node):
        yield from nested(inner)


def opset(model: onnx.ModelProto) -> int:
    versions = (entry.version for entry in model.opset_import if entry.domain in STANDARD_DOMAINS)
    return next(versions, onnx.defs.onnx_opset_version())


def reads(node: onnx.NodeProto) -> list[str]:
    """A node's inputs, and what its subgraphs take from around it."""
    names = [name for name in node.input if name]
    for graph in (attribute.g for attribute in node.attribute if attribute.HasField("g")):
        own = {value.name for value in (*graph.input, *graph.initializer)}
        own.update(name for inner in graph.node for name in inner.output)
        used = [
            *(name for inner in graph.node for name in reads(inner)),
            *(o.name for o in graph.output),
        ]
        names += [name for name in used if name not in own]
    return names


def check_names(what: str, names: Sequence[str], known: Collection[str]) -> None:
    for name in names:
        if name not in known:
            close = get_close_matches(str(name), list(known), cutoff=0 if len(known) < 4 else 0.6)
            hint = f"; did you mean {' or '.join(map(repr, close))}?" if close else ""
            raise GraphError(f"{what} names {name!r}, which the model does not have{hint}")


def nodes_between(
    graph: onnx.GraphProto, inputs: Collection[str], outputs: Sequence[str]
) -> list[onnx.NodeProto]:
    """The nodes that `outputs` need if `inputs` are given, each after those that it reads."""
    producers = {
        name: i for i, node in enumerate(graph.node) for name in node.output if name not in inputs
    }
    edges: nx.DiGraph[int] = nx.DiGraph()
    edges.add_edges_from(
        (producers[n], i)
        for i, node in enumerate(graph.node)
        for n in reads(node)
        if n in producers
    )
    edges.add_node(end := len(graph.node))
    edges.add_edges_from((producers[name], end) for name in outputs if name in producers)
    needed = edges.subgraph(nx.ancestors(edges, end))
    try:
        return [graph.node[i] for i in nx.lexicographical_topological_sort(needed)]
    except nx.NetworkXUnfeasible:
        cycle = " -> ".join(repr(graph.node[edge[0]].output[0]) for edge in nx.find_cycle(needed))
        raise GraphError(f"the model has a cycle through {cycle}; it must be acyclic") from None
