"""Stores a value in the narrow format to which all its readers round it anyway.

    %a: f32[1, 64, 56, 56] = relu(%c)          ->    %a: f32[1, 64, 56, 56] as float16 = relu(%c)
    %y = [m, o] += round_float16(a[..]) * ...

This is the GPU's pass `narrow_values`. No result changes. A 16-bit value is half the traffic, and
tensor cores take it as it is.
"""

from __future__ import annotations

from dataclasses import replace

from tinyconv.ir import ops
from tinyconv.ir.contraction import Contraction
from tinyconv.ir.expr import Apply, Expr, Load, Select, rounds
from tinyconv.ir.graph import Network, Node, Result
from tinyconv.ir.target import Gpu
from tinyconv.passes.graph.queries import is_reduction, roles

MOST_LOOKAHEAD = 3  # readers of readers through which `will_be_narrow` follows a value


def _read_exactly(expr: Expr, is_rounded: bool) -> set[str]:
    """Returns the operands whose last bits matter to `expr`, given whether it is itself rounded."""
    if isinstance(expr, Load):
        return set() if is_rounded else {expr.buffer.name}
    # Rounding commutes with choosing among values.
    is_extreme = isinstance(expr, Apply) and expr.function in ("max", "min")
    chooses = is_extreme or isinstance(expr, Select)
    children_are_rounded = rounds(expr) or (is_rounded and chooses)
    return set().union(*(_read_exactly(child, children_are_rounded) for child in expr.children))


def _needs_all_bits(network: Network, node: Node, reader: Node, is_rounded: bool) -> bool:
    """Whether `reader` needs `node` unrounded, given whether the reader's own result is rounded."""
    if isinstance(reader.op, ops.InsertSlices):
        return not is_rounded
    if reader.op.needs_own_loops:
        return True
    formula = network.formula(reader)
    exact = _read_exactly(formula.value, is_rounded and formula.combine != "add")
    return node.name in map(roles(reader).get, exact)


def _can_be_narrow(network: Network, node: Node) -> bool:
    """Whether a value is a float32 whose format in memory is the compiler's to choose."""
    is_callers = node.name in network.results or isinstance(node.op, ops.Input | Result)
    return node.type.dtype == "float32" and not (is_callers or node.op.is_routine)


def narrow_values(network: Network, gpu: Gpu) -> Network:
    """Stores in `gpu.precision` each value of which no reader needs more."""
    if not gpu.precision:
        return network
    rounded: set[str] = set()
    for node in reversed(network.nodes):
        needs = (
            _needs_all_bits(network, node, r, r.name in rounded) for r in network.readers(node)
        )
        if _can_be_narrow(network, node) and not any(needs):
            rounded.add(node.name)

    def narrowed(node: Node) -> Node:
        is_stored = node.name in rounded and node.kernel in (None, node.name)
        return replace(node, type=replace(node.type, storage=gpu.precision)) if is_stored else node

    return replace(network, nodes=tuple(map(narrowed, network.nodes)))


def will_be_narrow(network: Network, node: Node, depth: int = MOST_LOOKAHEAD) -> bool:
    """Estimates, by its own rules, whether `narrow_values` will narrow a value.

    This is for the planner, before products round their operands, so it takes all of them to.
    """

    def will_round(reader: Node) -> bool:
        if is_reduction(reader) and Contraction(network.formula(reader)).weight:
            return True
        passes_it_on = depth > 0 and not _needs_all_bits(network, node, reader, True)
        return passes_it_on and will_be_narrow(network, reader, depth - 1)

    return _can_be_narrow(network, node) and all(map(will_round, network.readers(node)))
