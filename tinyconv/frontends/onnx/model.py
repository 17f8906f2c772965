"""Answers questions about an ONNX graph, and cuts out the nodes between two sets of tensors."""

from __future__ import annotations

import copy
import heapq
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from graphlib import CycleError, TopologicalSorter
from typing import Any

from tinyconv.errors import GraphError
from tinyconv.frontends.onnx.protos import (
    GraphProto,
    ModelProto,
    NodeProto,
    OperatorSetIdProto,
    TensorProto,
)
from tinyconv.ir.names import Namer

STANDARD_DOMAINS = ("", "ai.onnx")
LAYERS = ("Conv", "ConvTranspose", "Gather", "Gemm", "MatMul")  # These take any value as a weight.
WEIGHT_CHANGES = ("Cast", "Transpose")  # Prepacking can do these on the way.
# These ops have subgraphs, or take or give sequences or optionals.
WITH_SUBGRAPHS = ("If", "Loop", "Scan", "SequenceMap")
ON_CONTAINERS = (
    "SequenceEmpty", "SequenceConstruct", "SequenceInsert", "SequenceErase", "SequenceAt",
    "SequenceLength", "SplitToSequence", "ConcatFromSequence", "Optional", "OptionalHasElement",
    "OptionalGetElement",
)  # fmt: skip
RANDOM_PREFIXES = ("Random", "Bernoulli", "Multinomial")  # of the ops that draw random numbers


def model_of(graph: GraphProto, opsets: Sequence[OperatorSetIdProto]) -> ModelProto:
    """Wraps a graph in a model of the oldest format that holds it, which most runtimes read."""
    from onnx import helper

    oldest = helper.find_min_ir_version_for(opsets, ignore_unknown=True)
    # Before version 4, every initializer had to be an input too.
    return helper.make_model(graph, opset_imports=opsets, ir_version=max(oldest, 4))


def op_type(node: NodeProto) -> str:
    """Returns the key of a node's op in `CONVERTERS`, which has the domain unless it is ONNX's."""
    return node.op_type if node.domain in STANDARD_DOMAINS else f"{node.domain}.{node.op_type}"


def nested(node: NodeProto) -> Iterator[NodeProto]:
    """Yields a node, and then those of its subgraphs at any depth."""
    yield node
    for attribute in node.attribute:
        for inner in attribute.g.node:
            yield from nested(inner)


def opset(model: ModelProto) -> int:
    """Returns the version of the standard ops that a model uses, or the newest if it names none."""
    for entry in model.opset_import:
        if entry.domain in STANDARD_DOMAINS:
            return int(entry.version)
    from onnx import defs

    return defs.onnx_opset_version()


def free_names(graph: GraphProto) -> list[str]:
    """Lists the names that a subgraph takes from around it."""
    defined = {value.name for value in (*graph.input, *graph.initializer)}
    defined.update(tensor.values.name for tensor in graph.sparse_initializer)
    names = []
    for node in graph.node:
        names += [name for name in reads(node) if name not in defined]
        defined.update(node.output)
    return names + [value.name for value in graph.output if value.name not in defined]


def reads(node: NodeProto) -> list[str]:
    """Lists a node's inputs, and what its subgraphs take from around it."""
    graphs = (attribute.g for attribute in node.attribute if attribute.HasField("g"))
    return [*filter(None, node.input), *(name for graph in graphs for name in free_names(graph))]


def needed_nodes(subgraph: GraphProto, outputs: Collection[str]) -> list[NodeProto]:
    """Lists the nodes of a subgraph that some of its tensors need, in the subgraph's order."""
    needed, nodes = set(outputs), []
    for node in reversed(subgraph.node):
        if not needed.isdisjoint(node.output):
            needed.update(reads(node))
            nodes.append(node)
    return nodes[::-1]


def source_of(graph: GraphProto, name: str, copies: Collection[str] = ("Identity",)) -> str:
    """Follows a tensor back through the ops in `copies`, and returns the name that it comes to."""
    for node in reversed(graph.node):
        if op_type(node) in copies and name in node.output:
            name = node.input[0]
    return name


def read_only_by_layers(graph: GraphProto) -> set[str]:
    """Returns the tensors that only layers read, directly or through casts and transposes."""
    verdicts: dict[str, bool] = {}
    for node in reversed(graph.node):
        passes_on = op_type(node) in WEIGHT_CHANGES and any(map(verdicts.get, node.output))
        for name in reads(node):
            verdicts[name] = verdicts.get(name, True) and (passes_on or op_type(node) in LAYERS)
    return {name for name, is_weight in verdicts.items() if is_weight}


def check_names(what: str, names: Sequence[str], known: Collection[str]) -> None:
    """Raises, with a suggestion, if the argument `what` names a tensor that is not `known`."""
    for name in names:
        if name not in known:
            cutoff = 0 if len(known) < 4 else 0.6  # Of a few names, all are worth showing.
            close = get_close_matches(str(name), list(known), cutoff=cutoff)
            hint = f"; did you mean {' or '.join(map(repr, close))}?" if close else ""
            raise GraphError(f"{what} names {name!r}, which the model does not have{hint}")


@dataclass(frozen=True)
class ModelPart:
    """Holds the nodes to import, in topological order, and the names of the tensors at each end."""

    inputs: list[str]
    nodes: list[NodeProto]
    outputs: list[str]

    def used_names(self) -> set[str]:
        """Returns the names of the tensors that a node reads or that are outputs."""
        return {*self.outputs, *(name for node in self.nodes for name in reads(node))}

    def initializers(self, model: ModelProto) -> dict[str, TensorProto]:
        """Returns the model's stored tensors that this part uses and does not take as inputs."""
        names = self.used_names().difference(self.inputs)
        return {tensor.name: tensor for tensor in model.graph.initializer if tensor.name in names}


def cut(
    graph: GraphProto, inputs: Sequence[str] | None, outputs: Sequence[str] | None
) -> ModelPart:
    """Returns the part that computes `outputs` from `inputs`. None stands for the graph's own.

    An input of the graph that has an initializer is a constant, unless `inputs` names it.
    """
    stored = {tensor.name for tensor in graph.initializer}
    starts = [value.name for value in graph.input if value.name not in stored]
    ends = [value.name for value in graph.output]
    known = {*stored, *starts, *(name for node in graph.node for name in node.output)}
    if inputs is not None:
        starts = _checked_names("inputs", inputs, known)
    if outputs is not None:
        ends = _checked_names("outputs", outputs, known)
    part = ModelPart(starts, nodes_between(graph, starts, ends), ends)
    if inputs is None and outputs is not None:  # Drop the inputs that only the rest needed.
        used = part.used_names()
        return ModelPart([name for name in starts if name in used], part.nodes, ends)
    return part


def _checked_names(what: str, names: Sequence[str], known: set[str]) -> list[str]:
    names = [names] if isinstance(names, str) else list(names)
    check_names(what, names, known)
    return names


def nodes_between(
    graph: GraphProto, inputs: Collection[str], outputs: Sequence[str]
) -> list[NodeProto]:
    """Lists the nodes that `outputs` need if `inputs` are given, each after those that it reads."""
    producers = {}  # the number of the node that computes each tensor
    for number, node in enumerate(graph.node):
        producers.update({name: number for name in node.output if name not in inputs})

    sources: dict[int, list[int]] = {}  # for each needed node, the nodes that it reads
    pending = [producers[name] for name in outputs if name in producers]
    while pending:
        number = pending.pop()
        if number not in sources:
            names = reads(graph.node[number])
            sources[number] = [producers[name] for name in names if name in producers]
            pending += sources[number]
    try:
        nodes = [graph.node[number] for number in _in_order(sources)]
    except CycleError as error:
        cycle = " -> ".join(repr(graph.node[number].output[0]) for number in error.args[1][:-1])
        raise GraphError(f"the model has a cycle through {cycle}; it must be acyclic") from None
    new_name = Namer({*producers, *inputs, *(tensor.name for tensor in graph.initializer)})
    return [_rename_outputs(node, inputs, new_name) for node in nodes]


def _in_order(sources: dict[int, list[int]]) -> Iterator[int]:
    """Yields each number after its sources, and otherwise the lowest first."""
    sorter = TopologicalSorter(sources)
    sorter.prepare()
    ready: list[int] = []
    while sorter.is_active():
        for number in sorter.get_ready():
            heapq.heappush(ready, number)
        lowest = heapq.heappop(ready)
        sorter.done(lowest)
        yield lowest


def _rename_outputs(node: NodeProto, inputs: Collection[str], new_name: Namer) -> Any:
    """Renames those of a node's outputs that are now inputs, so that it does not overwrite them."""
    if not any(name in inputs for name in node.output):
        return node
    renamed = copy.deepcopy(node)
    renamed.output[:] = [new_name(name) if name in inputs else name for name in node.output]
    return renamed
