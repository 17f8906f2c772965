"""Rewrites each convolution as a gather, a contraction and an epilogue.

    %y = conv(%x, %w, algorithm='im2col')
        ->    %y.im2col = [n, c, kw, w] = x[n, c, kw + w]
              %y = [n, o, w] += cols[n, c, kw, w] * weight[o, c, kw]

Every other reduction, such as a pool or a matrix product, becomes a `Compute` with its own formula.
Its bias or divisor becomes a second node, so that a reduction is a bare sum or maximum.
"""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from tinyconv.ir import ops
from tinyconv.ir.contraction import Contraction, can_be_packed
from tinyconv.ir.expr import Apply, Expr, Load, replaced, select, widened
from tinyconv.ir.formula import Formula, spatial_axes, total
from tinyconv.ir.graph import Network, Node
from tinyconv.ir.index import Guard, within
from tinyconv.passes.algorithms import weight_gradients
from tinyconv.passes.algorithms.geometry import Geometry
from tinyconv.passes.algorithms.phases import Phases
from tinyconv.passes.algorithms.winograd import winograd
from tinyconv.passes.graph.rewriter import Rewriter, rewrite


def _contract(
    conv: Geometry, kind: str, inside: Guard, element: Expr, staged_weights: bool = False
) -> Node:
    """Sums `element` times the weight over channels and taps, where `inside` holds."""
    if staged_weights:
        copy, at = conv.staged_weight()
        weight = conv.rewriter.read(copy, "weight")[at]
    else:
        weight = conv.rewriter.read(conv.weight, "weight")[conv.output_channel, conv.c, *conv.taps]
    axes = (*conv.leading, conv.o, *conv.positions)
    term = select(inside, widened(element) * widened(weight), 0.0)
    formula = Formula(axes, term, (conv.c, *conv.taps), "add")
    return conv.place(conv.rewriter.compute(kind, formula), axes, conv.positions)


def direct(conv: Geometry, staged_weights: bool) -> Node:
    """Spells out the definition, which reads the input where it lies."""
    return _contract(conv, "direct", *conv.under_tap(), staged_weights)


def im2col(conv: Geometry) -> Node:
    """Stages a copy of every window, so that the sum is a matrix product with no conditions."""
    axes = (*conv.leading, conv.c, *conv.taps, *conv.positions)
    gather = Formula(axes, select(*conv.under_tap(), 0.0))
    cols = conv.rewriter.compute("im2col", gather, staged=True)
    return _contract(conv, "gemm", (), conv.rewriter.read(cols, "cols")[axes])


def across_groups(conv: Geometry) -> Node:
    """Stages the input with its groups innermost, so that a vector has one lane for each."""
    n, g, c = conv.n, conv.g, conv.c
    under_taps = [w.stride * w.position + w.dilation * w.tap for w in conv.windows]
    positions = spatial_axes([position.bounds[1] + 1 for position in under_taps])
    element = conv.element(positions)
    padded = select(within(element.indices, element.buffer.shape), element, 0.0)
    copy = Formula((n, *positions[:-1], c, positions[-1], g), padded)
    x = conv.rewriter.read(conv.rewriter.compute("regrouped", copy, staged=True), "x")
    weight = conv.rewriter.read(conv.weight, "weight")[conv.output_channel, c, *conv.taps]
    axes = (n, conv.o, g, *conv.positions)
    term = widened(x[n, *under_taps[:-1], c, under_taps[-1], g]) * widened(weight)
    sums = conv.rewriter.compute("groups", Formula(axes, term, (c, *conv.taps), "add"))
    return conv.place(sums, axes, conv.positions)


def _weight_last(rewriter: Rewriter, formula: Formula) -> Formula:
    """Orders the two factors of a product, since later passes take the second as the weight.

    That should be the one that can be packed, or else the one that is known earlier.
    """

    def fitness(factor: Load) -> tuple[bool, int]:
        return can_be_packed(factor), -rewriter.source(factor).binding

    factors = Contraction(formula).factors
    if not factors or fitness(factors[0]) <= fitness(factors[1]):
        return formula
    _, term = formula.term
    swapped = Apply("mul", tuple(reversed(term.children)))
    return replace(formula, value=replaced(formula.value, term, swapped))


def _spell_out(rewriter: Rewriter, node: Node, formula: Formula) -> Node:
    """Rewrites a reduction as a `Compute` for its total, and another for its `finish`."""
    terms = _weight_last(rewriter, replace(formula, finish=None))
    totals = rewriter.compute(node.op.label, terms)
    if formula.finish is None:
        return totals
    sums = rewriter.read(totals, "total")[formula.axes]
    finish = replaced(formula.finish, total(sums.dtype), sums)
    return rewriter.compute("finish", Formula(formula.axes, finish))


def _lower(rewriter: Rewriter, node: Node, is_safe: bool) -> Node | None:
    match op := node.op:
        case ops.Conv(algorithm="winograd"):
            return winograd(Phases(rewriter, node, op), op.tile, op.staged_weights, is_safe)
        case ops.Conv(algorithm="direct"):
            return direct(Geometry(rewriter, node, op), op.staged_weights)
        case ops.WeightGradient(algorithm="winograd"):
            return weight_gradients.winograd(Phases(rewriter, node, op.conv), op, is_safe)
        case ops.WeightGradient():
            return weight_gradients.direct(Geometry(rewriter, node, op.conv), op)
        case ops.Conv():
            algorithms = {"im2col": im2col, "across_groups": across_groups}
            return algorithms[op.algorithm](Geometry(rewriter, node, op))
        case ops.Compute(definition=Formula(finish=Expr())):
            pass  # Its `finish` is split off below.
        case ops.Compute() if op.definition.combine:
            formula = _weight_last(rewriter, rewriter.open(node))
            return None if formula is op.definition else rewriter.redefine(node, formula)
        case ops.Compute():
            return None
    if not op.has_formula:
        return None
    formula = rewriter.open(node)
    return _spell_out(rewriter, node, formula) if formula.combine else None


def lower_conv(network: Network, is_safe: bool = True) -> Network:
    """Lowers convolutions by their chosen algorithms, and spells out all other reductions.

    Without `is_safe`, Winograd's algorithm gets no safeguards. That is only for pricing it.
    """
    return rewrite(network, partial(_lower, is_safe=is_safe))
