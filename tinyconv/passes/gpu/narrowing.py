"""Stores a value in the narrow format to which all its readers round it anyway.

    %a: f32[1, 64, 56, 56] = relu(%c)          ->    %a: f32[1, 64, 56, 56] as float16 = relu(%c)
    %y = [m, o] += round_float16(a[..]) * ...

No result changes. A 16-bit value is half the traffic, and tensor cores take it as it is.
"""

from __future__ import annotations

from dataclasses import replace

from tinyconv.ir import ops
from tinyconv.ir.contraction import Contraction
from tinyconv.ir.expr import Apply, Expr, Load, Select, rounds
from tinyconv.ir.graph import Network, Node
from tinyconv.ir.target import Gpu
from tinyconv.passes.graph.fusion import is_reduction, roles


def _read_exactly(expr: Expr, is_rounded: bool) -> set[str]:
    """The operands whose last bits count. Rounding commutes with choosing among values."""
    if isinstance(expr, Load):
        return set() if is_rounded else {expr.buffer.name}
    chooses = isinstance(expr, Select) or (
        isinstance(expr, Apply) and expr.function in ("max", "min")
    )
    is_rounded = rounds(expr) or (is_rounded and chooses)
    return set().union(*(_read_exactly(child, is_rounded) for child in expr.children))


def _needs(network: Network, node: Node, reader: Node, is_rounded: bool) -> bool:
    """Whether `reader` needs all of `node`, given whether its own result is rounded."""
    if isinstance(reader.op, ops.InsertSlices):
        return not is_rounded
    if isinstance(reader.op, ops.Gather | ops.Recurrence):
        return True
    formula = network.formula(reader)
    exact = _read_exactly(formula.value, is_rounded and formula.combine != "add")
    return node.name in map(roles(reader).get, exact)


def _is_internal(network: Network, node: Node) -> bool:
    is_own = node.name not in network.results and not isinstance(node.op, ops.Input)
    return is_own and node.type.dtype == "float32" and not isinstance(node.op, ops.Recurrence)


def may_be_narrow(network: Network, node: Node, depth: int = 3) -> bool:
    """A forecast, before products have been told to round."""

    def will_round(reader: Node) -> bool:
        if is_reduction(reader) and Contraction(network.formula(reader)).weight:
            return True
        passes_it_on = depth > 0 and not _needs(network, node, reader, True)
        return passes_it_on and may_be_narrow(network, reader, depth - 1)

    return _is_internal(network, node) and all(map(will_round, network.readers(node)))


def narrow_values(network: Network, gpu: Gpu) -> Network:
    if not gpu.precision:
        return network
    rounded: set[str] = set()
    for node in reversed(network.nodes):
        needs = (_needs(network, node, r, r.name in rounded) for r in network.readers(node))
        if _is_internal(network, node) and not any(needs):
            rounded.add(node.name)

    def narrowed(node: Node) -> Node:
        is_stored = node.name in rounded and node.kernel in (None, node.name)
        return replace(node, type=replace(node.type, storage=gpu.precision)) if is_stored else node

    return replace(network, nodes=tuple(map(narrowed, network.nodes)))
