"""Splits one of Dynamo's graphs around the calls that a trace cannot hold.

Such a *cut* is a custom `autograd.Function`, a hook, a branch, a checkpoint, or an op that takes a
size from its data. It stays in the graph, which torch runs. Each run of calls between the cuts
becomes a *piece*, a graph that is compiled like any other:

    a = relu(conv(x, w))                    a = first_piece(x, w)
    b = ReverseGradient.apply(a)     ->     b = ReverseGradient.apply(a)
    c = relu(conv(b, v))                    c = second_piece(b, v)

A piece must leave torch's modes as it found them. So in a graph that is split, the start and the
end of each `no_grad`, `inference_mode` or `autocast` block stay outside the pieces too.
"""

from __future__ import annotations

import operator
import warnings
from collections.abc import Callable, Collection, Sequence
from functools import partial
from itertools import groupby
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from tinyconv import torch_internals
from tinyconv.dynamo.checkpointing import Function, restore_checkpoints
from tinyconv.dynamo.explaining import new_record
from tinyconv.dynamo.fallback import MODE_SWITCHES, grad_modes, needs_gradients, refusal_of_node
from tinyconv.torch_internals import example_value

CompileGraph = Callable[[GraphModule, Sequence[Any]], Function]
"""Returns what to call in the place of a graph, given that and the arguments of one call."""

NUMBERS = (int, float, *torch_internals.SYMBOLIC_TYPES)
# Dynamo's stand-ins show the state after a call, so these would mislead the pieces before them.
# The last is `x.data = y`, after which a stand-in no longer says that it needs gradients.
GRADIENT_SWITCHES = ("requires_grad_", "detach_", "shallow_copy_data_")


def leave_to_torch(module: GraphModule) -> Function:
    """Returns a function that runs the whole graph as eager torch would."""
    restore_checkpoints(module, leave_to_torch)
    return module.forward


def split(module: GraphModule, arguments: Sequence[Any], compile_graph: CompileGraph) -> Function:
    """Returns what to call in the place of the graph. One without cuts is compiled whole."""
    if any(map(_forbids_splitting, module.graph.nodes)):
        restore_checkpoints(module, leave_to_torch)
        return compile_graph(module, arguments)
    restore_checkpoints(module, partial(_split_body, compile_graph))
    trains = needs_gradients(module)
    cuts = {node: why for node in module.graph.nodes if (why := refusal_of_node(node, trains))}
    if not cuts:
        return compile_graph(module, arguments)

    # A checkpoint is no cause for a warning, since its body is compiled.
    refusals = (node.meta.get("refusal", why) for node, why in cuts.items())
    reasons = list(dict.fromkeys(filter(None, refusals)))
    if reasons:
        new_record(trains).ops_in_torch += reasons
    outer = _with_pieces(module, _runs_between(cuts, module.graph), compile_graph)
    return _warning_once(outer.forward, reasons) if reasons else outer.forward


def _split_body(compile_graph: CompileGraph, body: GraphModule) -> Function:
    """Splits the subgraph of a checkpoint, which always runs with gradients on."""
    with torch.enable_grad():
        return split(body, _example_arguments(body), compile_graph)


def _example_arguments(module: GraphModule) -> list[Any]:
    return [example_value(node) for node in module.graph.find_nodes(op="placeholder")]


def _forbids_splitting(node: Node) -> bool:
    name = getattr(node.target, "__name__", node.target)
    return name in GRADIENT_SWITCHES or torch_internals.enters_transform(node.target)


def _warning_once(function: Function, reasons: Sequence[str]) -> Function:
    pending = [
        f"tinyconv: these calls run in torch, and the rest is compiled: {'; '.join(reasons)}"
    ]

    def call(*arguments: Any) -> Any:
        for message in pending[:]:
            pending.clear()
            warnings.warn(message, stacklevel=2)
        return function(*arguments)

    return call


def _is_repeated(node: Node) -> bool:
    """Tells whether each piece that reads a value gets it for itself, and not as an argument.

    That goes for an attribute, and for a float that may vary. Dynamo passes such a float in a
    tensor, and a piece would take a bare one as a constant.
    """
    if node.op == "get_attr":
        return True
    if node.op == "placeholder" or not isinstance(example_value(node), torch.SymFloat):
        return False
    return all(
        torch_internals.is_wrapped_number(x) or _is_repeated(x) for x in node.all_input_nodes
    )


def _can_cross(node: Node) -> bool:
    """Tells whether a value can be an argument or a result of a piece, as a tuple cannot."""
    return isinstance(example_value(node), (torch.Tensor, *NUMBERS))


def _runs_between(cuts: Collection[Node], graph: Graph) -> list[list[Node]]:
    """Returns the calls of each piece."""
    calls = [node for node in graph.nodes if node.op.startswith("call") and not _is_repeated(node)]
    outside = {node for node in calls if node in cuts or node.target in MODE_SWITCHES}
    while True:
        runs = [
            list(run) for is_outside, run in groupby(calls, outside.__contains__) if not is_outside
        ]
        run_of = {node: number for number, run in enumerate(runs) for node in run}
        stranded: set[Node] = set()
        for node in graph.nodes:
            is_shared = any(run_of.get(user) != run_of.get(node) for user in node.users)
            if is_shared and not (_can_cross(node) or _is_repeated(node)):
                stranded.update(x for x in (node, *node.users) if x in run_of)
        if not stranded:
            return runs
        outside |= stranded


def _with_pieces(
    module: GraphModule, runs: Sequence[Sequence[Node]], compile_graph: CompileGraph
) -> GraphModule:
    """Returns the outer graph, in which a call of a piece stands for each run."""
    graph, has_gradients = Graph(), grad_modes(module)
    copies: dict[Node, Node] = {}
    ending_with = {run[-1]: run for run in runs}
    inside = {node for run in runs for node in run}
    for node in module.graph.nodes:
        if node not in inside:
            copies[node] = graph.node_copy(node, copies.__getitem__)
        elif run := ending_with.get(node):
            piece, inputs, outputs = _extract(module, run)
            with torch.set_grad_enabled(has_gradients[node]):
                function = _named(compile_graph(piece, _example_arguments(piece)))
            call = graph.call_function(function, tuple(copies[x] for x in inputs))
            for position, output in enumerate(outputs):
                copies[output] = graph.call_function(operator.getitem, (call, position))
    return GraphModule(module, graph)


def _named(function: Function) -> Function:
    """Wraps any callable in a function, since a graph calls its targets by their names."""

    def piece(*arguments: Any) -> Any:
        return function(*arguments)

    return piece


def _extract(
    module: GraphModule, run: Sequence[Node]
) -> tuple[GraphModule, list[Node], list[Node]]:
    """Returns a run of calls as a graph, with the nodes that are its arguments and its results."""
    members = set(run)
    inputs: dict[Node, None] = {}
    repeated: dict[Node, None] = {}

    def note_operands(node: Node) -> None:
        for operand in node.all_input_nodes:
            if operand in members:
                continue
            if _is_repeated(operand):
                note_operands(operand)
                repeated[operand] = None
            else:
                inputs[operand] = None

    for node in run:
        note_operands(node)
    graph = Graph()
    copies = {node: graph.placeholder(node.name) for node in inputs}
    for node, placeholder in copies.items():
        placeholder.meta.update(node.meta)
    for node in (*repeated, *run):
        copies[node] = graph.node_copy(node, copies.__getitem__)
    outputs = [node for node in run if not members.issuperset(node.users)]
    graph.output(tuple(copies[node] for node in outputs))
    return GraphModule(module, graph), list(inputs), outputs
