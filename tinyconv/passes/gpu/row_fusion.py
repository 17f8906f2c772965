"""Makes one kernel of the reductions over a value's rows, and the nodes between and after them.

    %top = [n] max= x[n, k]                   %top = [n] max= x[n, k]      # in %y
    %e = exp(%x - %top)               ->          rows(64 of 1000)
    %sum = [n] += e[n, k]                     ...
    %y = div(%e, %sum)                        %y = div(%e, %sum)

A group is whatever `rows.py` can schedule, and a lone reduction is a group too. Nodes before the
first reduction may still end in an epilogue; `fuse_gathers` moves in those that do not.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from tinyconv.ir import ops
from tinyconv.ir.expr import ITEM_SIZE, Apply, Const, Load, loads, substitute
from tinyconv.ir.formula import Formula, extents
from tinyconv.ir.graph import Network, Node
from tinyconv.ir.index import Var
from tinyconv.ir.loops import Kernel
from tinyconv.ir.target import MOST_BLOCK_THREADS, Gpu
from tinyconv.ir.tiling import RowTiling
from tinyconv.passes.gpu.plan import LONGEST_SUM
from tinyconv.passes.gpu.rows import find_rows
from tinyconv.passes.gpu.strides import SECTOR_BYTES, step
from tinyconv.passes.graph.fusion import (
    LARGEST_GATHER,
    fuse_epilogues,
    inlined_size,
    is_inlined,
    is_reduction,
    roles,
)
from tinyconv.passes.graph.layout import assign_layout
from tinyconv.passes.graph.rewriter import Rewriter, rewrite

Lower = Callable[[Network, Sequence[Node], str], Kernel]

MOST_NODES, MOST_REDUCTIONS = 64, 6
SHORTEST_LONE_ROW = 16  # a thread reads a shorter one as fast on its own
BLOCK_BYTES, SPLIT_CYCLES = 40, 4000  # what one block reads in a cycle; the cost of more launches


def _reads_each_cell_once(network: Network, node: Node) -> bool:
    """Whether it reduces rows, as opposed to windows or the terms of a contraction."""
    if not (is_reduction(node) and node.type.size):
        return False
    formula = network.formula(node)
    cells = math.prod(extents(formula.axes + formula.over))
    plain = not (formula.weight or formula.term[0])
    return plain and [load.buffer.size for load in loads(formula.value)[:1]] == [cells]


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
        if not (inner.inputs and network.is_private(inner)) or isinstance(inner.op, ops.Assemble):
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


def _tiling(network: Network, node: Node, gpu: Gpu) -> RowTiling | None:
    """None for a few huge rows, which only a split spreads over the device."""
    formula = network.formula(node)
    x, terms = loads(formula.value)[0], math.prod(extents(formula.over))
    stored, size = network[roles(node)[x.buffer.name]].type, ITEM_SIZE[x.dtype]
    x = stored.physical("x")[stored.layout.indices(x.indices)]
    # Rows that lie side by side share their sectors, and so their block.
    run = min((step(x, axis) for axis in formula.over if axis.extent > 1), default=1)
    together = min(run, SECTOR_BYTES // size) * terms
    alone, spread = together * size / BLOCK_BYTES, stored.bytes / gpu.memory_bytes
    fits = together <= LONGEST_SUM * MOST_BLOCK_THREADS and alone <= spread + SPLIT_CYCLES
    return RowTiling(node.type.size, terms) if fits else None


class _Groups:
    """Grows each group backwards from its result, since a kernel has only one."""

    def __init__(self, network: Network, tilings: Mapping[str, RowTiling], lower: Lower) -> None:
        self.network, self.tilings, self.lower = network, tilings, lower
        self.places = {node.name: place for place, node in enumerate(network.nodes)}
        self.statistics = set(tilings)  # the reductions, and what is made of them alone
        self.after = set(tilings)  # and all that plain nodes make of them
        for node in filter(is_inlined, network.nodes):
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
        return len(members) <= MOST_NODES and sum(map(is_reduction, members)) <= MOST_REDUCTIONS

    def grow(self, root: Node) -> list[Node]:
        names, pending = set[str](), {root.name}
        group = whole = list[Node]()
        while pending and len(names) <= MOST_NODES:
            pending.remove(name := max(pending, key=self.places.__getitem__))
            readers = {reader.name for reader in self.network.readers(self.network[name])}
            if names and (name in self.network.results or not readers <= names):
                continue
            if name in self.tilings:
                members = self.members(root, names | {name})
                if not self.is_small(members):
                    return whole
                kernel = self.lower(self.network, members, "trial")
                if not find_rows(kernel):
                    continue
                group = members
                read = {n for member in group for n in member.inputs} - {m.name for m in group}
                # A group that must stop early does not stop halfway through a norm.
                whole = group if read.isdisjoint(self.statistics) else whole
            names.add(name)
            pending |= self.after.intersection(self.network[name].inputs)
        return whole if pending else group


def fuse_rows(network: Network, gpu: Gpu, layout: str, lower: Lower) -> Network:
    network = rewrite(network, _join_nested)
    rows = [node for node in network.nodes if _reads_each_cell_once(network, node)]
    if not rows:
        return network
    foreseen = assign_layout(fuse_epilogues(network), gpu, layout)
    tilings = {node.name: tiling for node in rows if (tiling := _tiling(foreseen, node, gpu))}
    groups, fused = _Groups(network, tilings, lower), dict[str, Node]()
    for root in reversed(network.nodes):
        if root.name in groups.after and root.name not in fused and root.type.size:
            members = groups.grow(root)
            terms = [tilings[node.name].terms for node in members if node.tiling]
            if (
                len(terms) > 1
                or sum(terms) >= SHORTEST_LONE_ROW
                or any(root.type.size > n.type.size for n in members)
            ):
                fused |= {node.name: node for node in members}
    return replace(network, nodes=tuple(fused.get(node.name, node) for node in network.nodes))
