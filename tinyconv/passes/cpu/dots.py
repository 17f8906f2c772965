"""Cuts a sum's channels into the groups that a dot-product instruction takes in one step.

    %y = [o, w] += int32(x[c, w]) * int32(weight[o, c])
        ->    %y.grouped = [o, c, q] = weight[o, 4*c + q] if 4*c + q < 6 else 0
              %y = [o, w] += int32(x[4*c + q, w]) * int32(weight[o, c, q])

Where a narrow precision is allowed, a float32 product first gets its operands in that.
"""

from __future__ import annotations

from dataclasses import replace

from tinyconv.ir import ops
from tinyconv.ir.contraction import Contraction
from tinyconv.ir.dtypes import DotProduct
from tinyconv.ir.expr import Cast, Expr, Load, select
from tinyconv.ir.formula import Formula
from tinyconv.ir.graph import Binding, Network, Node
from tinyconv.ir.index import Var, ceil_div, within
from tinyconv.ir.sizes import is_dynamic, size_hint
from tinyconv.ir.target import Cpu, Target
from tinyconv.passes.graph.fusion import is_linear_map, is_reduction, is_staged
from tinyconv.passes.graph.rewriter import Rewriter, rewrite

FEWEST_ROUNDED_CHANNELS = 16  # in and out; with fewer, rounding costs as much as it saves


def _summed_channels(parts: Contraction) -> Var | None:
    """The longest axis of the sum that steps through one axis of x, cell by cell."""
    steps = {
        axis: [i.stride(axis) for i in parts.input.indices if axis in i.variables]
        for axis in parts.formula.over
        if axis not in parts.taps and not is_dynamic(axis.extent)
    }
    return max((a for a in steps if steps[a] == [1]), key=lambda a: a.extent, default=None)


def _gains_by_rounding(rewriter: Rewriter, node: Node, parts: Contraction, c: Var) -> bool:
    """Winograd's maps would multiply the error, and weights that a call rounds cost too much."""
    assert parts.weight
    x, weight = map(rewriter.source, (parts.input, parts.weight))
    is_whole = c.extent % 2 == 0 or all(group.extent == 1 for group in parts.groups)
    return (
        min(c.extent, size_hint(parts.channels[-1].extent)) >= FEWEST_ROUNDED_CHANNELS
        and parts.formula.term[1].children == (parts.input, parts.weight)
        and (x.type.dtype, is_whole) == ("float32", True)
        and not (is_staged(x) or any(map(is_linear_map, rewriter.old.readers(node))))
        and rewriter.old.bindings[weight.name] < Binding.INPUT
    )


def _grouped(rewriter: Rewriter, parts: Contraction, c: Var, dot: DotProduct) -> Formula:
    formula, x, weight = parts.formula, parts.input, parts.weight
    assert weight
    outer, q = Var(c.name, ceil_div(c.extent, dot.group)), Var("q", dot.group)
    at = {c: outer * dot.group + q}
    cell: Expr = weight.at(at) if weight.dtype == dot.weight else Cast(weight.at(at), dot.weight)
    axes = (
        *(outer if a == c else a for a in formula.axes + formula.over if a in weight.variables),
        q,
    )
    grouped = rewriter.compute("grouped", Formula(axes, select([at[c] < c.extent], cell, 0.0)))
    if x.dtype != dot.x:
        rounded = rewriter.add(ops.Cast(dot.x), rewriter.source(x), part=dot.x)
        x = Load(rewriter.read(rounded, x.buffer.name), x.indices)
    x, weight = x.at(at), rewriter.read(grouped, weight.buffer.name)[axes]
    guard = [*(test.substitute(at) for test in formula.term[0]), *within(x.indices, x.buffer.shape)]
    term = select(guard, Cast(x, dot.sums) * Cast(weight, dot.sums), 0.0)
    return Formula(formula.axes, term, (*(outer if a == c else a for a in formula.over), q), "add")


def form_dots(network: Network, target: Target) -> Network:
    def rule(rewriter: Rewriter, node: Node) -> Node | None:
        assert isinstance(target, Cpu)
        if not is_reduction(node) or not node.type.size:
            return None
        if isinstance(op := node.op, ops.Compute) and op.dot:  # it was read from text
            return None if op.dot in target.dots else replace(node, op=replace(op, dot=None))
        parts = Contraction(rewriter.open(node))
        if not (parts.weight and parts.channels and (c := _summed_channels(parts))):
            return None
        dot = target.dot_for(parts.input.dtype, parts.weight.dtype)
        if target.precision and _gains_by_rounding(rewriter, node, parts, c):
            dot = target.dot_for("bfloat16", "bfloat16")
        if dot is None or parts.formula.value.dtype != dot.sums:
            return None
        if c.extent % dot.group and is_staged(rewriter.source(parts.input)):
            return None  # no later copy would fill up its last group
        node = rewriter.redefine(node, _grouped(rewriter, parts, c, dot))
        assert isinstance(node.op, ops.Compute)
        return replace(node, op=replace(node.op, dot=dot))

    is_narrow = any(n.type.dtype == "int32" or getattr(n.op, "dot", None) for n in network.nodes)
    applies = isinstance(target, Cpu) and (is_narrow or target.precision)
    return rewrite(network, rule) if applies else network
