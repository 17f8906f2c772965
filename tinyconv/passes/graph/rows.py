"""Makes one kernel of the reductions over a value's rows, and the nodes between and after them.

    %top = [n] max= x[n, k]                   %top = [n] max= x[n, k]      # in %y
    %e = exp(%x - %top)               ->          rows(64 of 1000)
    %sum = [n] += e[n, k]                     ...
    %y = div(%e, %sum)                        %y = div(%e, %sum)

A group is whatever the target can schedule row by row. Any member that later nodes need too is
another result of its kernel. Nodes before the first reduction may still end in an epilogue;
`fuse_gathers` moves in those that do not.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from tinyconv.ir import ops
from tinyconv.ir.binding import at_size_hints
from tinyconv.ir.contraction import Contraction
from tinyconv.ir.expr import Apply, Buffer, Const, Load, substitute
from tinyconv.ir.formula import Formula, extents
from tinyconv.ir.graph import Network, Node
from tinyconv.ir.index import Var
from tinyconv.ir.sizes import size_hint
from tinyconv.ir.tiling import RowTiling, Steps
from tinyconv.passes.graph.fusion import (
    LARGEST_GATHER,
    inlined_size,
    is_inlined,
    is_reduction,
    roles,
)
from tinyconv.passes.graph.rewriter import Rewriter, rewrite

Fits = Callable[[Network, Sequence[Node]], bool]

MOST_NODES, MOST_REDUCTIONS, MOST_RESULTS = 64, 6, 4


def _reads_each_cell_once(network: Network, node: Node) -> bool:
    is_real = is_reduction(node) and node.type.size != 0 and not isinstance(node.tiling, Steps)
    return is_real and Contraction(network.formula(node)).reads_each_cell_once


def _join_nested(rewriter: Rewriter, node: Node) -> Node | None:
    """A mean of means, as over a group's channels, is one reduction over a longer row."""
    network = rewriter.old
    if not _reads_each_cell_once(network, node := network[node.name]):
        return None
    outer, inner, divisor = network.formula(node), node, 1.0
    term = outer.value
    while inner is node or is_inlined(inner):
        match term:
            case Apply("div", (dividend, Const(value))) if outer.combine == "add" and value >= 1:
                term, divisor = dividend, divisor * value
        if not isinstance(term, Load):
            return None
        inner = network[roles(inner)[term.buffer.name]]
        is_computed = inner.inputs and not isinstance(
            inner.op, ops.InsertSlices | ops.Input | ops.Gather | ops.Recurrence
        )
        if not (is_computed and network.is_private(inner)):
            return None
        formula = network.formula(inner)
        over = {axis: Var(f"{axis.name}_{len(outer.over)}", axis.extent) for axis in formula.over}
        term = substitute(
            formula.value, {**dict(zip(formula.axes, term.indices, strict=True)), **over}
        )
    if not _reads_each_cell_once(network, inner) or formula.combine != outer.combine:
        return None
    rewriter.open(inner)
    total = rewriter.compute(
        node.op.label, replace(outer, value=term, over=(*outer.over, *over.values()))
    )
    if divisor == 1:
        return total
    return rewriter.compute(
        "finish", Formula(outer.axes, rewriter.read(total, "total")[outer.axes] / divisor)
    )


def join_nested(network: Network) -> Network:
    return rewrite(network, _join_nested)


def row_shape(network: Network, node: Node) -> tuple[Buffer, int, int]:
    """What a reduction reads, the terms of each row, and how far apart the nearest two lie.

    All are at the typical sizes.
    """
    formula = at_size_hints(network.formula(node))
    x = Contraction(formula).input
    stored = at_size_hints(network[roles(node)[x.buffer.name]].type)
    offset = stored.physical("x")[stored.layout.indices(x.indices)].offset
    steps = (abs(offset.stride(axis) or x.buffer.size) for axis in formula.over if axis.extent > 1)
    return x.buffer, math.prod(extents(formula.over)), min(steps, default=1)


class _Groups:
    """Grows each group backwards from its last result."""

    def __init__(self, network: Network, tilings: Mapping[str, RowTiling], fits: Fits) -> None:
        self.network, self.tilings, self.fits = network, tilings, fits
        self.places = {node.name: place for place, node in enumerate(network.nodes)}
        self.taken: dict[str, Node] = {}
        self.statistics = set(tilings)  # the reductions, and what is made of them alone
        self.after = set(tilings)  # and all that plain nodes make of them
        for node in (n for n in network.nodes if is_inlined(n) and not isinstance(n.op, ops.Input)):
            varying = {n.name for n in network.operands(node) if not isinstance(n.op, ops.Constant)}
            if varying and varying <= self.statistics:
                self.statistics.add(node.name)
            if varying & self.after:
                self.after.add(node.name)

    def members(self, root: Node, names: set[str]) -> list[Node]:
        """Those of `names` that are reductions or depend on one, as nodes of one kernel."""
        found: dict[str, Node] = {}
        for node in (self.network[name] for name in sorted(names, key=self.places.__getitem__)):
            if node.name in self.tilings or not found.keys().isdisjoint(node.inputs):
                found[node.name] = replace(
                    node, kernel=root.name, tiling=self.tilings.get(node.name)
                )
        return list(found.values())

    def is_small(self, members: Sequence[Node]) -> bool:
        sizes: dict[str, int] = {}
        for node in members:
            if (size := inlined_size(self.network, node, sizes)) > 2 * LARGEST_GATHER:
                return False
            sizes[node.name] = size if is_inlined(node) else 0
        return (
            len(members) <= MOST_NODES
            and sum(map(is_reduction, members)) <= MOST_REDUCTIONS
            and len(self.network.written_by(members)) <= MOST_RESULTS
        )

    def grow(self, root: Node, shares: bool) -> list[Node]:
        """With `shares`, through values that the caller or nodes after `root` read too."""
        names, pending = set[str](), {root.name}
        group = whole = list[Node]()
        while pending and len(names) <= MOST_NODES:
            pending.remove(name := max(pending, key=self.places.__getitem__))
            readers = {reader.name for reader in self.network.readers(self.network[name])} - names
            is_early = any(self.places[reader] < self.places[root.name] for reader in readers)
            is_shared = name in self.network.results or readers
            if names and (name in self.taken or is_early or (is_shared and not shares)):
                continue
            if name in self.tilings:
                members = self.members(root, names | {name})
                if not self.is_small(members):
                    return whole
                if not self.fits(self.network, members):
                    continue
                group = members
                read = {n for member in group for n in member.inputs} - {m.name for m in group}
                # A group that must stop early does not stop halfway through a norm.
                whole = group if read.isdisjoint(self.statistics) else whole
            names.add(name)
            pending |= self.after.intersection(self.network[name].inputs)
        return whole if pending else group


def fuse_rows(
    network: Network,
    foresee: Callable[[Network], Network],
    tiling_of: Callable[[Network, Node], RowTiling | None],
    fits: Fits,
    shortest_lone_row: float,
) -> Network:
    """`foresee` gives the layouts to come, and `fits` says whether nodes can be one such kernel."""
    rows = [node for node in network.nodes if _reads_each_cell_once(network, node)]
    if not rows:
        return network
    foreseen = foresee(network)
    tilings = {node.name: tiling for node in rows if (tiling := tiling_of(foreseen, node))}
    groups = _Groups(network, tilings, fits)
    for root in reversed(network.nodes):
        if root.name in groups.after and root.name not in groups.taken and root.type.size:
            members = max(groups.grow(root, False), groups.grow(root, True), key=_sums)
            terms = [tilings[node.name].terms for node in members if node.tiling]
            is_wider = any(size_hint(root.type.size - node.type.size) > 0 for node in members)
            if len(terms) > 1 or sum(terms) >= shortest_lone_row or is_wider:
                groups.taken |= {node.name: node for node in members}
    nodes = (groups.taken.get(node.name, node) for node in network.nodes)
    return replace(network, nodes=tuple(nodes))


def _sums(members: Sequence[Node]) -> int:
    return sum(map(is_reduction, members))
