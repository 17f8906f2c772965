"""The option `algorithms=`: writes the algorithm that a user names into a layer's convolutions.

Every other convolution keeps "auto", and the planner chooses for it in `passes/choice.py`.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from tinyconv.errors import GraphError, UnsupportedError
from tinyconv.frontends import arguments
from tinyconv.ir import ops
from tinyconv.ir.graph import Network, Node
from tinyconv.ir.regions import map_nodes
from tinyconv.ir.target import Cpu, Target
from tinyconv.passes.choice import Convolution


def with_algorithms(network: Network, algorithms: Mapping[str, str]) -> Network:
    """Returns the graph with the given algorithm in the convolutions of each named layer."""
    if not isinstance(algorithms, Mapping):
        raise GraphError(f"algorithms is {algorithms!r}; give a dict from a layer's name to one")
    if not algorithms:
        return network
    chosen: dict[Node, Node] = {}
    convolutions = _convolutions_by_layer(network)
    for layer, requested in algorithms.items():
        if layer not in convolutions:
            known = ", ".join(map(repr, convolutions)) or "none"
            raise GraphError(f"algorithms names {layer!r}, but the convolutions are {known}")
        for node in convolutions[layer]:
            assert isinstance(node.op, Convolution)
            allowed = ("auto", *node.op.algorithms)
            algorithm = arguments.choice(f"the algorithm of {node.name!r}", requested, allowed)
            chosen[node] = replace(node, op=replace(node.op, algorithm=algorithm))
    return map_nodes(network, lambda x: chosen.get(x, x) if isinstance(x.op, Convolution) else x)


def restore_algorithms(network: Network, algorithms: Mapping[str, str], pass_name: str) -> Network:
    """Gives the convolutions that a user's pass put in a layer's place that layer's algorithm.

    Raises GraphError if the pass left no convolution there, or chose another algorithm.
    """
    convolutions = _convolutions_by_layer(network)
    restored = {}
    for layer, requested in algorithms.items():
        algorithm = requested.strip().lower()
        if algorithm == "auto":
            continue
        conflict = f"algorithms asks for {requested!r} in {layer!r}, but the pass {pass_name}"
        if layer not in convolutions:
            raise GraphError(f"{conflict} leaves no convolution of that layer")
        for node in convolutions[layer]:
            assert isinstance(node.op, Convolution)
            if node.op.algorithm not in ("auto", algorithm):
                raise GraphError(f"{conflict} chooses another there")
        restored[layer] = algorithm
    return with_algorithms(network, restored)


def check_winograd(network: Network, target: Target) -> None:
    """Raises UnsupportedError if a convolution asks for Winograd's algorithm and cannot have it."""
    for node in filter(_asks_for_winograd, network.flattened.nodes):
        try:
            if isinstance(node.op, ops.Conv):
                weight = network.flattened.operands(node)[1]
                node.op.check_winograd(weight.type.shape)
            elif isinstance(node.op, ops.WeightGradient):
                node.op.conv.check_winograd(node.type.shape)
            if not isinstance(target, Cpu):
                raise UnsupportedError("'winograd' is for the CPU; use 'direct'")
        except UnsupportedError as error:
            raise UnsupportedError(f"conv {node.name!r}: {error}") from None


def _asks_for_winograd(node: Node) -> bool:
    if not isinstance(node.op, Convolution):
        return False
    # A transposed convolution also names an algorithm for the convolutions that it splits into.
    return "winograd" in (node.op.algorithm, getattr(node.op, "phase_algorithm", ""))


def _convolutions_by_layer(network: Network) -> dict[str, list[Node]]:
    convolutions: dict[str, list[Node]] = {}
    for node in network.all_nodes():
        if isinstance(node.op, Convolution):
            convolutions.setdefault(node.layer, []).append(node)
    return convolutions
