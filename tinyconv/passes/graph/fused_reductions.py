"""Forms fused reductions: one kernel for the reductions over a value's rows and all that follows.

    %top = [n] max= x[n, k]                   %top = [n] max= x[n, k]      # in %y
    %e = exp(%x - %top)               ->          rows(64 of 1000)
    %sum = [n] += e[n, k]                     ...
    %y = div(%e, %sum)                        %y = div(%e, %sum)

This is the part of the pass `fuse_rows` that both targets share. It makes one kernel of a softmax
or a norm, or of any other nodes that the target can schedule row by row. A member that later nodes
need too is another result of its kernel. Nodes before the first reduction stay out, since they may
end in an earlier kernel's epilogue; `fuse_gathers` moves in those that do not.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from tinyconv.ir import ops
from tinyconv.ir.binding import at_size_hints
from tinyconv.ir.contraction import Contraction
from tinyconv.ir.expr import Apply, Buffer, Const, Load, substitute
from tinyconv.ir.formula import Formula, extents, new_axis
from tinyconv.ir.graph import Network, Node
from tinyconv.ir.index import Var
from tinyconv.ir.schedules import WrittenSchedule
from tinyconv.ir.sizes import size_hint
from tinyconv.ir.tiling import RowTiling
from tinyconv.passes.graph.inlining import LARGEST_GATHER, inlined_size
from tinyconv.passes.graph.queries import is_inlined, is_reduction, roles
from tinyconv.passes.graph.rewriter import Rewriter, rewrite

FitsOneKernel = Callable[[Network, Sequence[Node]], bool]
"""Says whether some nodes, lowered as one kernel, can be scheduled row by row."""

# Limits on one kernel.
MOST_NODES = 64
MOST_REDUCTIONS = 6
MOST_RESULTS = 4


def _is_plain_reduction(network: Network, node: Node) -> bool:
    """Whether a node is a reduction that reads each element once, and has no user's schedule."""
    if not is_reduction(node) or node.type.size == 0 or isinstance(node.tiling, WrittenSchedule):
        return False
    return Contraction(network.formula(node)).reads_each_element_once


def _join_nested(rewriter: Rewriter, node: Node) -> Node | None:
    network = rewriter.old
    node = network[node.name]
    if not _is_plain_reduction(network, node):
        return None
    outer = network.formula(node)

    # Inline the outer term's producers, back to the first that has loops of its own. Only views
    # and divisions by a constant, as in a mean, may lie between.
    inner, term, divisor = node, outer.value, 1.0
    while inner is node or is_inlined(inner):
        match term:
            case Apply("div", (dividend, Const(value))) if outer.combine == "add" and value >= 1:
                term = dividend
                divisor *= value
        if not isinstance(term, Load):
            return None
        inner = network[roles(inner)[term.buffer.name]]
        if not inner.inputs or inner.op.is_source or inner.op.needs_own_loops:
            return None
        if not network.has_one_reader(inner):
            return None
        formula = network.formula(inner)
        renamed: dict[Var, Var] = {}
        for axis in formula.over:
            beside = (*outer.over, *renamed.values())
            renamed[axis] = new_axis(f"{axis.name}_{len(outer.over)}", axis.extent, beside)
        positions = dict(zip(formula.axes, term.indices, strict=True))
        term = substitute(formula.value, {**positions, **renamed})
    if not _is_plain_reduction(network, inner) or formula.combine != outer.combine:
        return None

    rewriter.open(inner)
    joined = replace(outer, value=term, over=(*outer.over, *renamed.values()))
    total = rewriter.compute(node.op.label, joined)
    if divisor == 1:
        return total
    quotient = rewriter.read(total, "total")[outer.axes] / divisor
    return rewriter.compute("finish", Formula(outer.axes, quotient))


def join_nested(network: Network) -> Network:
    """Turns a reduction of a reduction, such as a mean of means, into one over a longer row."""
    return rewrite(network, _join_nested)


class RowShape(NamedTuple):
    """How the rows of a reduction lie in memory, at the size hints."""

    operand: Buffer
    terms: int  # in each row
    stride: int  # elements between the nearest two terms of a row


def row_shape(network: Network, node: Node) -> RowShape:
    """Measures the rows of a reduction, in a network that has its layouts."""
    formula = at_size_hints(network.formula(node))
    x = Contraction(formula).input
    stored = at_size_hints(network[roles(node)[x.buffer.name]].type)
    offset = stored.physical("x")[stored.layout.indices(x.indices)].offset
    # A stride that varies counts as the farthest possible.
    strides = (abs(offset.stride(a) or x.buffer.size) for a in formula.over if a.extent > 1)
    return RowShape(x.buffer, math.prod(extents(formula.over)), min(strides, default=1))


def _count_reductions(members: Sequence[Node]) -> int:
    return sum(map(is_reduction, members))


class _Grouper:
    """Gathers nodes into fused reductions. Each grows backwards from its last result, the root."""

    def __init__(
        self, network: Network, tilings: Mapping[str, RowTiling], fits: FitsOneKernel
    ) -> None:
        self.network = network
        self.tilings = tilings  # of the reductions that may be fused
        self.fits = fits
        self.places = {node.name: place for place, node in enumerate(network.nodes)}
        self.grouped: dict[str, Node] = {}  # the members of finished groups, with their kernels set
        # Both of these hold the reductions. The first adds the inlined nodes that read nothing else
        # but constants, such as a variance's square root, and the second all that depend on one.
        self.statistics = set(tilings)
        self.candidates = set(tilings)
        for node in network.nodes:
            if not is_inlined(node) or isinstance(node.op, ops.Input):
                continue
            varying = {n.name for n in network.operands(node) if not isinstance(n.op, ops.Constant)}
            if varying and varying <= self.statistics:
                self.statistics.add(node.name)
            if varying & self.candidates:
                self.candidates.add(node.name)

    def as_kernel(self, root: Node, names: set[str]) -> list[Node]:
        """Returns those of `names` that are reductions or depend on one, as nodes of one kernel."""
        members: dict[str, Node] = {}
        for name in sorted(names, key=self.places.__getitem__):
            node = self.network[name]
            if name in self.tilings or not members.keys().isdisjoint(node.inputs):
                members[name] = replace(node, kernel=root.name, tiling=self.tilings.get(name))
        return list(members.values())

    def is_small(self, members: Sequence[Node]) -> bool:
        """Whether a kernel is within the limits, and inlining would not explode its expressions."""
        sizes: dict[str, int] = {}
        for node in members:
            size = inlined_size(self.network, node, sizes)
            if size > 2 * LARGEST_GATHER:
                return False
            sizes[node.name] = size if is_inlined(node) else 0
        return (
            len(members) <= MOST_NODES
            and _count_reductions(members) <= MOST_REDUCTIONS
            and len(self.network.written_by(members)) <= MOST_RESULTS
        )

    def can_join(self, name: str, root: Node, names: set[str], may_share: bool) -> bool:
        """Whether a node can be computed with `names`, at the place of `root` in the network."""
        if name in self.grouped:
            return False
        outsiders = {reader.name for reader in self.network.readers(self.network[name])} - names
        if any(self.places[reader] < self.places[root.name] for reader in outsiders):
            return False
        return may_share or not (outsiders or name in self.network.results)

    def grow(self, root: Node, may_share: bool) -> list[Node]:
        """Returns the largest fused reduction that ends in `root`, or no nodes if there is none.

        With `may_share`, it takes in values that the caller or nodes after `root` read too.
        """
        names: set[str] = set()
        pending = {root.name}
        largest: list[Node] = []
        # A group that reaches a limit falls back on this, so as not to stop halfway through a norm.
        self_contained: list[Node] = []
        while pending and len(names) <= MOST_NODES:
            name = max(pending, key=self.places.__getitem__)
            pending.remove(name)
            if name != root.name and not self.can_join(name, root, names, may_share):
                continue
            if name in self.tilings:
                members = self.as_kernel(root, names | {name})
                if not self.is_small(members):
                    return self_contained
                if not self.fits(self.network, members):
                    continue
                largest = members
                operands = {operand for member in members for operand in member.inputs}
                if self.statistics.isdisjoint(operands - {member.name for member in members}):
                    self_contained = members
            names.add(name)
            pending |= self.candidates.intersection(self.network[name].inputs)
        return self_contained if pending else largest


def fuse_reductions(
    network: Network,
    look_ahead: Callable[[Network], Network],
    tiling_of: Callable[[Network, Node], RowTiling | None],
    fits: FitsOneKernel,
    shortest_lone_row: float,
) -> Network:
    """Sets the kernel of each node of a fused reduction, and gives its reductions a `RowTiling`.

    The target supplies the rest. `look_ahead` returns the network with the layouts that it will
    have, and `tiling_of` says, on that, whether a reduction suits being done row by row. A single
    reduction with only an epilogue is fused if its rows have at least `shortest_lone_row` terms.
    """
    reductions = [node for node in network.nodes if _is_plain_reduction(network, node)]
    if not reductions:
        return network
    laid_out = look_ahead(network)
    tilings = {node.name: tiling for node in reductions if (tiling := tiling_of(laid_out, node))}
    grouper = _Grouper(network, tilings, fits)
    for root in reversed(network.nodes):
        if (
            root.name not in grouper.candidates
            or root.name in grouper.grouped
            or not root.type.size
        ):
            continue
        private = grouper.grow(root, may_share=False)
        shared = grouper.grow(root, may_share=True)
        members = max(private, shared, key=_count_reductions)
        terms = [tilings[node.name].terms for node in members if node.tiling]
        # The root is larger than a statistic if it applies that to the whole row, as a norm does.
        broadcasts = any(size_hint(root.type.size - node.type.size) > 0 for node in members)
        if len(terms) > 1 or sum(terms) >= shortest_lone_row or broadcasts:
            grouper.grouped.update((node.name, node) for node in members)
    nodes = (grouper.grouped.get(node.name, node) for node in network.nodes)
    return replace(network, nodes=tuple(nodes))
