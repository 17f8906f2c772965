"""Reads an ONNX model, and finds the nodes that lie between two sets of tensors."""

from __future__ import annotations

import os
from collections.abc import Collection, Sequence
from difflib import get_close_matches
from typing import Any

import networkx as nx
import onnx
from google.protobuf.message import DecodeError
from onnx import external_data_helper, inliner

from tinyconv.errors import GraphError, UnsupportedError

OLDEST_OPSET = 6
STANDARD_DOMAINS = ("", "ai.onnx")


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
            # onnx itself refuses external data that lies outside the model's folder.
            model = onnx.load_model(source, format="protobuf")
        else:
            raise GraphError(f"got {type(source).__name__}; give a path, bytes or a ModelProto")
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
    for tensor in model.graph.initializer:
        if external_data_helper.uses_external_data(tensor):
            raise GraphError(f"{tensor.name!r} is stored outside the model; give the model's path")
    if opset(model) < OLDEST_OPSET:
        raise UnsupportedError(
            f"{label} has opset {opset(model)}; convert it to {OLDEST_OPSET} or later"
        )
    return inliner.inline_local_functions(model) if model.functions else model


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
