"""Builds `call`, which copies one graph into another.

The copy is no region, so that its layers fuse with those around it, and every tool sees them.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from tinyconv.errors import GraphError, UnsupportedError
from tinyconv.frontends.builder import shapes
from tinyconv.frontends.builder.graph import BuildStep, Graph, Value
from tinyconv.frontends.builder.operands import as_value, check_graph
from tinyconv.frontends.builder.random_keys import new_key
from tinyconv.frontends.builder.sizes import new_size
from tinyconv.ir import ops
from tinyconv.ir.binding import bind, sizes_in
from tinyconv.ir.graph import Control, Network, Node
from tinyconv.ir.ops.requirements import all_equal
from tinyconv.ir.sizes import Size

__all__ = ["call"]


def call(graph: Graph, *inputs: Any, name: str | None = None, **by_name: Any) -> Any:
    """Applies another graph to values, one for each of its inputs, and returns its outputs.

    Values are channels-first, whatever layouts that graph declares. Its layers are named
    `NAME.LAYER` here. An imported module takes and returns its own containers.
    """
    if not isinstance(graph, Graph):
        raise GraphError(f"call: got {type(graph).__name__}; give a tc.Graph")
    if graph.structure:
        inputs = tuple(graph.structure.flatten(inputs))
    first = next((x for x in (*inputs, *by_name.values()) if isinstance(x, Value)), None)
    if first is None:
        raise GraphError("call: an operand must be a value from Graph.input")
    with BuildStep(first.graph, "call", name).atomically() as step:
        if graph.live_state or graph.writes:
            raise UnsupportedError("its module keeps state or writes to an input")
        ports = [port.name for port in graph.inputs]
        if by_name.keys() != set(ports[len(inputs) :]) or len(inputs) > len(ports):
            raise GraphError(f"its inputs are {', '.join(map(repr, ports))}; give each once")
        given = [*inputs, *(by_name[port] for port in ports[len(inputs) :])]
        check_graph(first.graph, *given)
        values = [
            as_value(first.graph, x, p.dtype) for x, p in zip(given, graph.inputs, strict=True)
        ]
        results = _inline(step, graph, values)
    if graph.structure:
        return graph.structure.restructure(results)
    return results[0] if len(results) == 1 else tuple(results)


def _inline(step: BuildStep, callee: Graph, values: Sequence[Value]) -> list[Value]:
    graph, network = step.graph, callee.network
    sizes = sizes_in((node.type.shape for node in network.inputs), (x.shape for x in values))
    for name, size in sizes.items():
        if isinstance(size, Size) and size.symbol and name in callee.typical:
            graph.typical.setdefault(size.symbol.name, callee.typical[name])
    sizes |= {s.name: new_size(graph, s.name, s.typical) for s in network.all_late_sizes()}
    network = bind(network, sizes)
    for slack, problem in bind(tuple(callee.assumptions), sizes):
        graph.require(slack >= 0, problem)

    names: dict[str, str] = {}
    for port, x in zip(network.inputs, values, strict=True):
        problem = f"its input {port.name!r} is {port.type}, and got {x.node.type}"
        graph.require((x.ndim, x.dtype) == (len(port.type.shape), port.type.dtype), problem)
        graph.require(all_equal(x.shape, port.type.shape), problem)
        graph._check_visible(x)
        names[port.name] = shapes.as_shape(x, port.type.shape).name

    keys = {node.name for node in network.nodes if isinstance(node.op, ops.RandomKey)}
    names |= dict.fromkeys(keys, new_key(graph).name if keys else "")

    def renamed(name: str) -> str:
        if name not in names:
            names[name] = graph._new_name(f"{step.name}.{name}")
        return names[name]

    for node in _renamed(network, renamed, step.name).nodes:
        if not isinstance(node.op, ops.Input | ops.RandomKey):
            operands = (graph._nodes[name].type for name in node.inputs)
            _check(node, *operands)
            graph._nodes[node.name] = node
        inner = (n for region in node.regions for n in region.network.all_nodes())
        graph._enclosed.update((n.name, n) for n in inner if n.name not in graph._nodes)
    graph.kinds |= {f"{step.name}.{layer}": kind for layer, kind in callee.kinds.items()}
    graph.against_gradients = graph.against_gradients or callee.against_gradients
    return [Value(graph, graph._nodes[names[output.value]]) for output in network.outputs]


def _check(node: Node, *operands: Any) -> None:
    """Raises unless a node takes the sizes that the call has put in it."""
    try:
        node.op.checked_type(*operands)
    except GraphError as error:
        raise GraphError(f"{node.op.label} {node.name!r}: {error}") from None


def _renamed(network: Network, renamed: Callable[[str], str], prefix: str) -> Network:
    """Renames a network's values, and puts a prefix before its layers. So too in its regions."""
    nodes = []
    for node in network.nodes:
        op = node.op
        if isinstance(op, Control):
            regions = (replace(r, network=_renamed(r.network, renamed, prefix)) for r in op.regions)
            op = op.with_regions(list(regions))
        layer, *folded = (f"{prefix}.{layer}" for layer in node.layers)
        name, inputs = renamed(node.name), tuple(map(renamed, node.inputs))
        nodes.append(replace(node, name=name, op=op, inputs=inputs, layer=layer, folded=(*folded,)))
    outputs = tuple(replace(output, value=renamed(output.value)) for output in network.outputs)
    return replace(network, nodes=tuple(nodes), outputs=outputs)
