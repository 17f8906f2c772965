"""Says which values a gradient flows through, in branches and loops too."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from weakref import WeakKeyDictionary

from tinyconv.ir import ops
from tinyconv.ir.dtypes import FLOATS
from tinyconv.ir.graph import Network, Node, Region, Result
from tinyconv.ir.regions import Cond, Iteration

# Without this, the work would be exponential in how deeply regions nest.
_PORTS_BEHIND = WeakKeyDictionary[ops.Op, list[set[int]]]()


def upstream(network: Network, results: Collection[str]) -> set[str]:
    """Names the values that the cotangents of `results` reach."""
    names = set(results)
    for node in reversed(network.nodes):
        if node.name in names:
            names.update(_sources(network, node))
    return names


def varying(network: Network, wrt: Collection[str]) -> set[str]:
    """Names the values that need a gradient if those in `wrt` do."""
    names = set(wrt)
    for node in network.nodes:
        if not names.isdisjoint(_sources(network, node)):
            names.add(node.name)
    return names


def passed_to_ports(node: Node) -> tuple[str, ...]:
    """Names the operands of a node with regions, one for each input of those. It skips a flag."""
    return node.inputs[len(node.inputs) - len(node.regions[0].network.inputs) :]


def ports_behind(op: ops.Op) -> list[set[int]]:
    """Lists, for each result of a branch or a loop, the inputs of its regions that it depends on.

    Only what a gradient flows through counts.
    """
    if op not in _PORTS_BEHIND:
        if isinstance(op, Cond):
            sides = zip(_behind_outputs(op.then), _behind_outputs(op.otherwise), strict=True)
            _PORTS_BEHIND[op] = [one | other for one, other in sides]
        else:
            assert isinstance(op, Iteration)
            _PORTS_BEHIND[op] = _behind_any_step(op)
    return _PORTS_BEHIND[op]


def _behind_outputs(region: Region) -> list[set[int]]:
    network = region.network
    reached = (upstream(network, [output.value]) for output in network.outputs)
    return [{n for n, x in enumerate(network.inputs) if x.name in names} for names in reached]


def _behind_any_step(op: Iteration) -> list[set[int]]:
    behind = _behind_outputs(op.body)[op.flags :]
    for state in range(op.states):
        behind[state].add(state)  # With no steps, the last state is the first.
        for ports in behind:  # This is Warshall's transitive closure.
            if state in ports:
                ports |= behind[state]
    return behind


def _sources(network: Network, node: Node) -> Sequence[str]:
    """Names the values to which a node's cotangent flows.

    A quantised value counts too, so that it is refused and not taken for a constant.
    """
    if isinstance(node.op, Result):
        (token,) = network.operands(node)
        passed = passed_to_ports(token)
        return [passed[port] for port in ports_behind(token.op)[node.op.number]]
    is_real = node.type.dtype in FLOATS or node.op == ops.Elementwise("quantize_linear")
    return node.inputs if is_real and node.op != ops.Elementwise("detach") else ()
