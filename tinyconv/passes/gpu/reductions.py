"""Rewrites each reduction into the form that its GPU tiling needs.

    %y = [n, o, w] += x[n, c, w + kw] * weight[o, c, kw]
        ->    %y.patches = [m, k] = x[m // 56, k % 64, m % 56 + k // 64] if m < 112 else 0
              %y.filters = [o, k] = packed[k // 16, o, k % 16]
              %y.sum = [m, o] += patches[m, k] * filters[o, k]
              %y = assemble: y[m // 56, o, m % 56] = sum[m, o]

That is an implicit GEMM, since `patches` and `filters` only ever exist a slab at a time, in shared
memory. Every axis is filled up with zeros to whole tiles, so the inner loop needs no guard. A split
sum becomes one reduction for the parts and another that adds them, in a fixed order.

In a sliding product, `m` counts the cells of padded rows and the last tap stays out of `k`:
`patches[m + kw, k] * filters[kw, o, k]`. The results in the padding are dropped.
"""

from __future__ import annotations

import math
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from tinyconv.errors import ScheduleError
from tinyconv.ir import ops
from tinyconv.ir.dtypes import IDENTITY, ITEM_SIZE, Narrow
from tinyconv.ir.expr import ROUNDING, Apply, Cast, Expr, apply, map_loads, select, substitute
from tinyconv.ir.formula import Axes, Formula, extents
from tinyconv.ir.graph import Binding, Network, Node
from tinyconv.ir.index import Guard, Index, IndexLike, Var, ceil_div, index, unflatten, within
from tinyconv.ir.schedules import Steps, WrittenSchedule, arguments_of
from tinyconv.ir.sizes import is_dynamic, larger
from tinyconv.ir.target import Gpu
from tinyconv.ir.tiling import AnyTiling, BlockTiling, ThreadTiling
from tinyconv.ir.types import Layout
from tinyconv.passes.gpu.plan import LONGEST_PRODUCT_SUM, best_gpu_tiling, longest_gemm_sum
from tinyconv.passes.gpu.problem import GpuProblem
from tinyconv.passes.graph.constants import fold
from tinyconv.passes.graph.operands import read_packed, read_padded
from tinyconv.passes.graph.rewriter import Rewriter, rewrite
from tinyconv.passes.loop.operand_order import weight_order

MOST_PARTS = 1 << 24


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


def _term_order(over: Axes, slab: int) -> tuple[Axes, dict[Var, IndexLike]]:
    """Channels come last, since they are contiguous. Whole slabs of them go through all the taps
    in turn, while a cache still holds the cells that the taps share."""
    depth, *taps = over
    if depth.extent % slab or not taps:
        return (*taps, depth), {}
    outer, inner = Var("slab", depth.extent // slab), Var("cell", slab)
    return (outer, *taps, inner), {depth: slab * outer + inner}


def _rounded(value: Expr, precision: Narrow | None) -> Expr:
    return apply(ROUNDING[precision], value) if precision else value


class GemmShape(NamedTuple):
    """Holds the arguments of the step `implicit_gemm`."""

    block: tuple[int, int]
    slab: int
    parts: int = 1
    slides: bool = False
    precision: Narrow | None = None
    slices: int = 1


def _check_gemm(problem: GpuProblem, shape: GemmShape, gpu: Gpu) -> None:
    """Refuses a matrix product that would not compute the sum, or not accurately enough."""
    sizes, formula = problem.exact_sizes, problem.formula
    if not (sizes.weighted and problem.channels and isinstance(formula.term[1], Apply)):
        raise ScheduleError("implicit_gemm(): this sum is no product with channels of weights")
    if shape.slides and not sizes.slide:
        raise ScheduleError("implicit_gemm(): this sum has no taps that could slide")
    allowed = gpu.precision if formula.value.dtype == "float32" else None
    if shape.precision not in (None, allowed):
        raise ScheduleError(f"implicit_gemm(): this program may not round to {shape.precision}")
    # The planner rounds its parts to whole slabs, which can make them up to twice as long.
    longest = 2 * longest_gemm_sum(shape.slices, shape.precision)
    if not is_dynamic(sizes.terms) and sizes.terms > shape.parts * longest:
        needed = ceil_div(sizes.terms, longest)
        raise ScheduleError(f"implicit_gemm(): so long a sum needs {needed} parts to be accurate")


def _implicit_gemm(
    rewriter: Rewriter, node: Node, formula: Formula, tiling: GemmShape, gpu: Gpu
) -> Node:
    problem, (guard, term) = GpuProblem(formula), formula.term
    _check_gemm(problem, tiling, gpu)
    assert isinstance(term, Apply)
    x, weight = term.arguments
    channels, (pixels, terms, count, reach) = (
        problem.exact_sizes.channels,
        problem.exact_sizes.product(tiling.slides),
    )
    pixel_axes, over, tap = problem.pixels, formula.over, Var("tap", count)
    if tiling.slides and problem.exact_sizes.slide:
        cell = Var(pixel_axes[-1].name, problem.exact_sizes.slide.pitch)
        x = problem.input.at({pixel_axes[-1]: cell, over[-1]: 0})
        guard, weight = within(x.indices, x.buffer.shape), substitute(weight, {over[-1]: tap})
        pixel_axes, over = (*pixel_axes[:-1], cell), over[:-1]

    m, o = _whole_tiles("m", pixels, tiling.block[0]), _whole_tiles("o", channels, tiling.block[1])
    parts = tiling.parts
    if is_dynamic(terms):  # a sum that is much longer than planned must still be accurate
        parts = larger(parts, ceil_div(terms, LONGEST_PRODUCT_SUM * tiling.slices))
    k = _whole_tiles("k", ceil_div(terms, parts), tiling.slab)
    part = (Var("part", parts),) if parts != 1 else ()
    step, leading, row = (
        sum(part) * k.extent + k,
        (*part, *problem.groups),
        Var("m", m.extent + reach),
    )
    order, joined = _term_order(over, tiling.slab)
    digits = _digits(row, pixel_axes) | _digits(o, problem.channels) | _digits(step, order)
    digits |= {axis: index(value).substitute(digits) for axis, value in joined.items()}

    def cell_of(inside: Guard, element: Expr) -> Expr:
        tests = [step < terms, *(c.substitute(digits) for c in inside)]
        return select(tests, substitute(element, digits), 0.0)

    def in_order(side: Var, along: IndexLike) -> tuple[Any, ...]:
        """Tensor cores want the terms of both operands side by side."""
        return (tap, side, along) if tiling.precision else (tap, along, side)

    gather = Formula((*leading, row, k), cell_of((row < pixels, *guard), x))
    patches = rewriter.compute("patches", gather, staged=True)
    weights = cell_of((o < channels,), weight)
    if _has_constant_weight(rewriter, formula):
        slab, inner = Var("slab", k.extent // tiling.slab), Var("k", tiling.slab)
        in_slabs = substitute(weights, {k: tiling.slab * slab + inner})
        packed = rewriter.compute(
            "packed", Formula((*leading, slab, *in_order(o, inner)), in_slabs)
        )
        packed = rewriter.put(fold(rewriter, packed) or packed)
        weights = rewriter.read(packed, "weight")[
            *leading, k // tiling.slab, *in_order(o, k % tiling.slab)
        ]
    filters = rewriter.compute(
        "filters", Formula((*leading, *in_order(o, k)), weights), staged=True
    )

    first = rewriter.read(patches, "x")[*leading, m + reach // max(count - 1, 1) * tap, k]
    second = rewriter.read(filters, "weight")[*leading, *in_order(o, k)]
    product = _rounded(first, tiling.precision) * _rounded(second, tiling.precision)
    gemm = Formula((*leading, m, o), product, (tap, k), "add")
    result = rewriter.compute("parts" if part else node.op.label, gemm)
    result = rewriter.put(replace(result, tiling=node.tiling))
    if part:
        m, o = Var("m", pixels), _whole_tiles("o", channels, gpu.lanes(formula.value.dtype))
        sums = result.type.logical("x")[*part, *problem.groups, m, o]
        total = Formula((*problem.groups, m, o), sums, part, "add")
        result = _add_parts(rewriter, node.op.label, result, total, gpu)
    places = _digits(o, problem.channels)
    places |= zip(problem.pixels, unflatten(m, extents(pixel_axes)), strict=True)
    at = tuple(places.get(axis, index(axis)) for axis in formula.axes)
    if not problem.pixels:  # no axis takes `m`, so it moves the rows of padding out of the result
        at = (at[0] + formula.shape[0] * m, *at[1:])
    piece = ops.SliceMap((*problem.groups, m, o), at)
    return rewriter.add(ops.InsertSlices(formula.shape, (piece,)), result)


def _in_each_thread(
    rewriter: Rewriter, kind: str, formula: Formula, tiling: AnyTiling | None
) -> Node:
    """A sum of open length is in float64, so that it can have any number of terms."""
    dtype = formula.value.dtype
    is_wide = formula.combine == "add" and is_dynamic(*extents(formula.over)) and dtype == "float32"
    wide = replace(formula, value=Cast(formula.value, "float64")) if is_wide else formula
    sums = rewriter.put(replace(rewriter.compute(kind, wide), tiling=tiling))
    if not is_wide:
        return sums
    total = rewriter.read(sums, "total")[formula.axes]
    return rewriter.compute("finish", Formula(formula.axes, Cast(total, dtype)))


def _split(
    rewriter: Rewriter, node: Node, formula: Formula, counts: tuple[int, ...]
) -> tuple[Node, Formula]:
    """The parts and their total. Parts interleave, so that neighbouring threads read neighbours."""
    assert formula.combine
    if len(counts) != len(formula.over) or math.prod(counts) > MOST_PARTS:
        names = [axis.name for axis in formula.over]
        raise ScheduleError(
            f"sum_in_threads(): give parts for each of {names}, at most {MOST_PARTS:,} in all"
        )
    pairs = list(zip(formula.over, counts, strict=True))
    parts = tuple(Var(f"{axis.name}_part", count) for axis, count in pairs)
    steps = tuple(Var(axis.name, ceil_div(axis.extent, count)) for axis, count in pairs)
    terms = {a: p.extent * s + p for a, p, s in zip(formula.over, parts, steps, strict=True)}
    inside = (position < axis.extent for axis, position in terms.items())
    value = select(inside, substitute(formula.value, terms), IDENTITY[formula.combine])
    each = Formula((*parts, *formula.axes), value, steps, formula.combine)
    sums = _in_each_thread(rewriter, "parts", each, node.tiling)
    return sums, replace(formula, value=sums.type.logical("x")[each.axes], over=parts)


def _has_constant_weight(rewriter: Rewriter, formula: Formula) -> bool:
    weight = GpuProblem(formula).weight
    return weight is not None and rewriter.source(weight).binding < Binding.INPUT


def in_threads(rewriter: Rewriter, formula: Formula, gpu: Gpu) -> Formula:
    """A reduction's formula for threads that each read their own terms."""
    if not (weight := GpuProblem(formula).weight):
        return formula
    if _has_constant_weight(rewriter, formula):
        # Neighbouring threads have neighbouring channels, so the weights end in those.
        order = [a.name for a in formula.over + formula.axes if a in weight.variables]
        formula = read_packed(rewriter, formula, order)
    x = GpuProblem(formula).input
    if not gpu.precision or ITEM_SIZE[gpu.precision] == x.buffer.item_size or x.dtype != "float32":
        return formula
    # The input may then be stored in half the bytes.
    rounding = map_loads(
        formula.value, lambda load: _rounded(load, gpu.precision if load == x else None)
    )
    return replace(formula, value=rounding)


def operand_steps(node: Node) -> Steps:
    """Returns the steps that `lower_reductions` reads for a node: as written, or as planned."""
    match node.tiling:
        case WrittenSchedule() as written:
            return written.own_steps
        case BlockTiling(block, _, slab, parts, slices, _, slides, precision):
            return (("implicit_gemm", block, slab, parts, slides, precision, slices),)
        case ThreadTiling(pixels, parts):
            return (("sum_in_threads", pixels > 1, parts),)
    return ()


def tensor_core_precision(node: Node) -> Narrow | None:
    """Returns the precision of a sum's operands, if it is a product for tensor cores."""
    gemm = arguments_of(operand_steps(node), "implicit_gemm")
    return GemmShape(*gemm).precision if gemm else None


def _sum_in_threads(
    rewriter: Rewriter, node: Node, window: bool, parts: tuple[int, ...], gpu: Gpu
) -> Node:
    formula = in_threads(rewriter, rewriter.open(node), gpu)
    if parts:
        return _add_parts(rewriter, node.op.label, *_split(rewriter, node, formula, parts), gpu)
    if is_dynamic(*extents(formula.over)):
        return _in_each_thread(rewriter, node.op.label, formula, node.tiling)
    if window:
        problem = GpuProblem(formula)
        if not problem.has_lone_input:
            raise ScheduleError(
                "sum_in_threads(): no padded copy can stand in for this sum's input"
            )
        formula = read_padded(rewriter, formula, Layout.channels_last(len(problem.input.indices)))
    return rewriter.redefine(node, formula)


def _lower(rewriter: Rewriter, node: Node, gpu: Gpu) -> Node | None:
    if isinstance(node.op, ops.Compute) and node.op.staged:
        # An algorithm's gather becomes a kernel, unless `fuse_gathers` moves it into its reader.
        return replace(node, op=replace(node.op, staged=False))
    steps = operand_steps(node)
    gemm = arguments_of(steps, "implicit_gemm")
    threads = arguments_of(steps, "sum_in_threads", (False, ()))
    packing = arguments_of(steps, "pack_weights", (None, None))
    if [gemm, threads, packing].count(None) < 2:
        raise ScheduleError("take only one of implicit_gemm, sum_in_threads and pack_weights")
    if gemm is not None:
        return _implicit_gemm(rewriter, node, rewriter.open(node), GemmShape(*gemm), gpu)
    if threads is not None:
        return _sum_in_threads(rewriter, node, threads[0], threads[1], gpu)
    if packing is not None:
        formula = rewriter.open(node)
        order, block = weight_order(formula, steps) if packing[0] is None else packing
        return rewriter.redefine(node, read_packed(rewriter, formula, order, block))
    return None


def lower_reductions(network: Network, gpu: Gpu) -> Network:
    return rewrite(network, partial(_lower, gpu=gpu))
