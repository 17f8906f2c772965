"""Verifies both IRs between passes, so that broken IR is blamed on the pass that made it.

Each function raises `CompilerError` at the first fault. They check names, scopes and types, and
do not check that indices are in bounds.
"""

from __future__ import annotations

from tinyconv.errors import CompilerError, GraphError
from tinyconv.ir.graph import Control, Network, Node, Result
from tinyconv.ir.module import Module
from tinyconv.ir.ops import Input
from tinyconv.ir.types import TensorType
from tinyconv.ir.verify_loops import verify_module
from tinyconv.ir.verify_sizes import at_node, verify_late_sizes
from tinyconv.ir.verify_steps import check


def verify(ir: Network | Module) -> None:
    if isinstance(ir, Network):
        verify_network(ir)
    else:
        verify_module(ir)


def verify_network(network: Network) -> None:
    """Checks that each value is defined once, before its uses, and has its op's type."""
    _verify_values(network)
    verify_late_sizes(network)


def _verify_values(network: Network) -> None:
    defined: dict[str, Node] = {}
    places = {node.name: place for place, node in enumerate(network.nodes)}
    for node in network.nodes:
        check(node.name not in defined, f"{node.name!r} is defined twice")
        for name in node.inputs:
            check(name in defined, f"{node.name!r} reads {name!r} before it is defined")
            kernel = defined[name].kernel
            is_earlier = places.get(kernel or name, 0) < places.get(node.kernel or node.name, 0)
            # Only a fused reduction or a fused tile stores more than its last node.
            may_be_stored = kernel in network.fused_reductions or defined[name].is_fused_tile
            visible = kernel in (None, name, node.kernel) or (may_be_stored and is_earlier)
            check(visible, f"{node.name!r} reads {name!r}, which stays inside another kernel")
        try:
            inferred = node.op.checked_type(*(defined[name].type for name in node.inputs))
        except GraphError as error:
            raise CompilerError(f"{node.name!r}: {error}") from error
        if (inferred.shape, inferred.dtype) != (node.type.shape, node.type.dtype):
            raise CompilerError(f"{node.name!r} is typed {node.type} but computes {inferred}")
        order = sorted(node.type.layout.order)
        check(order == list(range(len(inferred.shape))), f"{node.name!r} has a bad layout")
        with at_node(node):
            _verify_control(node, [defined[name] for name in node.inputs])
        defined[node.name] = node
    for output in network.outputs:
        check(output.value in defined, f"output {output.name!r} has no value")
        check(not defined[output.value].is_token, f"output {output.name!r} is a token")


def _verify_control(node: Node, operands: list[Node]) -> None:
    """Checks a node's regions, and that only a `Result` of the right type reads a token."""
    for region in node.regions:
        _verify_values(region.network)
        for port in region.network.inputs:
            plain = Input(TensorType.plain(port.type.shape, port.type.dtype))
            check(port.op == plain, f"{port.name!r} is a region's input, so it must be plain")
    if not isinstance(node.op, Result):
        check(not any(x.is_token for x in operands), f"{node.name!r} reads a token")
        return
    results = [y for x in operands if isinstance(x.op, Control) for y in x.op.results]
    is_there = len(operands) == 1 and 0 <= node.op.number < len(results)
    check(is_there, f"{node.name!r} picks a result that its operand lacks")
    picked = results[node.op.number]
    is_alike = (picked.shape, picked.dtype) == (node.type.shape, node.type.dtype)
    check(is_alike, f"{node.name!r} is typed {node.type} but picks {picked}")
