"""Rewrites each convolution as a gather, a contraction and an epilogue.

    %y = conv(%x, %w, algorithm='im2col')
        ->    %y.im2col = [n, c, kw, w] = x[n, c, kw + w]
              %y = [n, o, w] += cols[n, c, kw, w] * weight[o, c, kw]

Pools, reductions and matrix products only shed their bias or divisor.
"""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from tinyconv.ir import ops
from tinyconv.ir.expr import Expr, Load, loads, map_loads, select, substitute
from tinyconv.ir.formula import Formula
from tinyconv.ir.graph import Network, Node
from tinyconv.ir.index import Guard, Var, within
from tinyconv.passes.algorithms.geometry import Geometry
from tinyconv.passes.algorithms.winograd import winograd
from tinyconv.passes.graph.rewriter import Rewriter, rewrite


def _input_under_tap(conv: Geometry) -> tuple[Guard, Load]:
    x = conv.rewriter.read(conv.x, "x")
    cells = (w.stride * w.position + w.dilation * w.tap - w.before for w in conv.windows)
    element = x[conv.n, conv.input_channel, *cells]
    return within(element.indices, x.shape), element


def _contract(conv: Geometry, kind: str, inside: Guard, element: Expr) -> Node:
    weight = conv.rewriter.read(conv.weight, "weight")[conv.output_channel, conv.c, *conv.taps]
    axes = (*conv.leading, conv.o, *conv.positions)
    formula = Formula(axes, select(inside, element * weight, 0.0), (conv.c, *conv.taps), "add")
    return conv.place(conv.rewriter.compute(kind, formula), axes, conv.positions)


def direct(conv: Geometry) -> Node:
    return _contract(conv, "direct", *_input_under_tap(conv))


def im2col(conv: Geometry) -> Node:
    axes = (*conv.leading, conv.c, *conv.taps, *conv.positions)
    gather = Formula(axes, select(*_input_under_tap(conv), 0.0))
    cols = conv.rewriter.compute("im2col", gather, staged=True)
    return _contract(conv, "gemm", (), conv.rewriter.read(cols, "cols")[axes])


def _reduce_lanes_apart(rewriter: Rewriter, formula: Formula) -> Formula:
    """Reduce a long last axis in interleaved parts, which fill vectors; gives what remains."""
    along = next((i.variable for i in loads(formula.value)[0].indices[-1:]), None)
    if along is None or along not in formula.over:
        return formula
    count = next((n for n in (32, 16, 8) if along.extent % n == 0 and along.extent >= 4 * n), None)
    if count is None:
        return formula
    lane, step = Var("lane", count), Var(along.name, along.extent // count)
    over = tuple(step if axis == along else axis for axis in formula.over)
    value = substitute(formula.value, {along: count * step + lane})
    parts = rewriter.compute("reduce", Formula((*formula.axes, lane), value, over, formula.combine))
    return replace(formula, value=rewriter.read(parts, "x")[*formula.axes, lane], over=(lane,))


def _spell_out(rewriter: Rewriter, node: Node, formula: Formula, lanes_apart: bool) -> Node:
    terms = replace(formula, finish=None)
    if lanes_apart and isinstance(node.op, ops.Reduce):
        terms = _reduce_lanes_apart(rewriter, terms)
    totals = rewriter.compute(node.op.label, terms)
    if formula.finish is None:
        return totals
    total = rewriter.read(totals, "total")[formula.axes]
    finish = map_loads(formula.finish, lambda load: total if load.buffer.name == "total" else load)
    return rewriter.compute("finish", Formula(formula.axes, finish))


def _lower(rewriter: Rewriter, node: Node, lanes_apart: bool) -> Node | None:
    match op := node.op:
        case ops.Conv(algorithm="winograd"):
            return winograd(Geometry(rewriter, node, op), op.tile)
        case ops.Conv():
            return {"direct": direct, "im2col": im2col}[op.algorithm](Geometry(rewriter, node, op))
        case ops.Input() | ops.Constant() | ops.Compute() | ops.Assemble():
            return None
    formula = rewriter.open(node)
    return _spell_out(rewriter, node, formula, lanes_apart) if formula.combine else None


def lower_conv(network: Network, lanes_apart: bool = True) -> Network:
    return rewrite(network, partial(_lower, lanes_apart=lanes_apart))
