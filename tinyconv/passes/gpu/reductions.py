"""Rewrites each reduction into the form that its GPU tiling needs.

    %y = [n, o, w] += x[n, c, w + kw] * weight[o, c, kw]
        ->    %y.patches = [k, m] = x[m // 56, k % 64, m % 56 + k // 64] if m < 112 else 0
              %y.filters = [k, o] = packed[k, o]
              %y.sum = [m, o] += patches[k, m] * filters[k, o]
              %y = assemble: y[m // 56, o, m % 56] = sum[m, o]

That is an implicit GEMM, since `patches` and `filters` only ever exist a slab at a time, in shared
memory. Every axis is filled up with zeros to whole tiles, so the inner loop needs no guard. A split
sum becomes one reduction for the parts and another that adds them, in a fixed order.
"""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from tinyconv.ir import ops
from tinyconv.ir.expr import IDENTITY, Apply, Expr, loads, select, substitute
from tinyconv.ir.formula import Axes, Formula, extents
from tinyconv.ir.graph import Network, Node
from tinyconv.ir.index import Guard, Index, IndexLike, Var, ceil_div, index, unflatten
from tinyconv.ir.target import Gpu
from tinyconv.ir.tiling import BlockTiling, ThreadTiling
from tinyconv.ir.types import Layout
from tinyconv.passes.gpu.plan import Contraction, best_gpu_tiling
from tinyconv.passes.graph.constants import fold
from tinyconv.passes.graph.layout import PARTIAL_SUMS
from tinyconv.passes.graph.operands import read_packed, read_padded
from tinyconv.passes.graph.rewriter import Rewriter, rewrite


def _digits(position: IndexLike, axes: Axes) -> dict[Var, Index]:
    return dict(zip(axes, unflatten(position, extents(axes)), strict=True))


def _whole_tiles(name: str, size: int, tile: int) -> Var:
    return Var(name, ceil_div(size, tile) * tile)


def _add_parts(rewriter: Rewriter, kind: str, parts: Node, total: Formula, gpu: Gpu) -> Node:
    """`total` sums the buffer "x" of `parts`, and may itself be long enough to split."""
    rewriter.read(parts, "x")
    node = rewriter.compute(kind, total)
    node = rewriter.put(replace(node, tiling=best_gpu_tiling(total, gpu)[1]))
    return rewriter.put(_lower(rewriter, node, gpu) or node)


def _implicit_gemm(
    rewriter: Rewriter, node: Node, formula: Formula, tiling: BlockTiling, gpu: Gpu
) -> Node:
    problem = Contraction(formula)
    guard, term = formula.term
    assert isinstance(term, Apply)
    x, weight = term.arguments
    _, pixels, channels, terms = problem.sizes
    m, o = _whole_tiles("m", pixels, tiling.block[0]), _whole_tiles("o", channels, tiling.block[1])
    k = _whole_tiles("k", ceil_div(terms, tiling.parts), tiling.slab)
    part = (Var("part", tiling.parts),) if tiling.parts > 1 else ()
    step = sum(part) * k.extent + k
    # With input channels innermost, a slab of a channels-last input is contiguous.
    over = tuple(sorted(formula.over, key=lambda axis: axis.name == "c"))
    places = _digits(m, problem.pixels) | _digits(o, problem.channels)
    digits, leading = places | _digits(step, over), (*part, *problem.groups)

    def matrix(along: Var, size: int, inside: Guard, element: Expr) -> Formula:
        tests = [along < size, step < terms, *(c.substitute(digits) for c in inside)]
        return Formula((*leading, k, along), select(tests, substitute(element, digits), 0.0))

    patches = rewriter.compute("patches", matrix(m, pixels, guard, x), staged=True)
    weights = matrix(o, channels, (), weight)
    if _has_constant_weight(rewriter, formula):
        packed = rewriter.compute("packed", weights)
        packed = rewriter.put(fold(rewriter, packed) or packed)
        weights = replace(weights, value=rewriter.read(packed, "weight")[weights.axes])
    filters = rewriter.compute("filters", weights, staged=True)

    product = rewriter.read(patches, "x")[*leading, k, m]
    gemm = Formula(
        (*leading, m, o), product * rewriter.read(filters, "weight")[*leading, k, o], (k,), "add"
    )
    result = rewriter.compute(PARTIAL_SUMS if part else node.op.label, gemm)
    result = rewriter.put(replace(result, tiling=tiling))
    axes = (*problem.groups, m, o)
    if part:
        axes = (*problem.groups, Var("m", pixels), _whole_tiles("o", channels, tiling.thread[1]))
        total = Formula(axes, result.type.logical("x")[*part, *axes], part, "add")
        result = _add_parts(rewriter, node.op.label, result, total, gpu)
        places = _digits(axes[-2], problem.pixels) | _digits(axes[-1], problem.channels)
    at = tuple(places.get(axis, index(axis)) for axis in formula.axes)
    return rewriter.add(ops.Assemble(formula.shape, (ops.Piece(axes, at),)), result)


def _split(rewriter: Rewriter, formula: Formula, counts: tuple[int, ...]) -> tuple[Node, Formula]:
    """The parts and their total. Parts interleave, so that neighbouring threads read neighbours."""
    assert formula.combine
    pairs = list(zip(formula.over, counts, strict=True))
    parts = tuple(Var(f"{axis.name}_part", count) for axis, count in pairs)
    steps = tuple(Var(axis.name, ceil_div(axis.extent, count)) for axis, count in pairs)
    terms = {a: p.extent * s + p for a, p, s in zip(formula.over, parts, steps, strict=True)}
    inside = (position < axis.extent for axis, position in terms.items())
    value = select(inside, substitute(formula.value, terms), IDENTITY[formula.combine])
    each = Formula((*parts, *formula.axes), value, steps, formula.combine)
    sums = rewriter.put(replace(rewriter.compute(PARTIAL_SUMS, each), tiling=ThreadTiling()))
    return sums, replace(formula, value=sums.type.logical("x")[each.axes], over=parts)


def _has_constant_weight(rewriter: Rewriter, formula: Formula) -> bool:
    return formula.weight is not None and isinstance(
        rewriter.source(formula.weight).op, ops.Constant
    )


def _lower(rewriter: Rewriter, node: Node, gpu: Gpu) -> Node | None:
    if isinstance(node.op, ops.Compute) and node.op.staged:
        # An algorithm's gather becomes a kernel, unless `fuse_gathers` moves it into its reader.
        return replace(node, op=replace(node.op, staged=False))
    if isinstance(tiling := node.tiling, BlockTiling):
        return _implicit_gemm(rewriter, node, rewriter.open(node), tiling, gpu)
    if not isinstance(tiling, ThreadTiling):
        return None

    formula = rewriter.open(node)
    if formula.weight and _has_constant_weight(rewriter, formula):
        # Neighbouring threads have neighbouring channels, so the weights end in those.
        axes = tuple(a for a in formula.over + formula.axes if a in formula.weight.variables)
        formula = read_packed(rewriter, formula, axes)
    if tiling.parts:
        return _add_parts(rewriter, node.op.label, *_split(rewriter, formula, tiling.parts), gpu)
    if tiling.pixels > 1:
        rank = len(loads(formula.value)[0].indices)
        formula = read_padded(rewriter, formula, Layout.channels_last(rank))
    return rewriter.redefine(node, formula)


def lower_reductions(network: Network, gpu: Gpu) -> Network:
    return rewrite(network, partial(_lower, gpu=gpu))
