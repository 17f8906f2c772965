"""The GPU's `lower_reductions` pass: rewrites each sum into the form that its schedule needs.

It reads the graph steps of the schedule, whether a user wrote it or the planner chose it.
`implicit_gemm` makes a matrix product, which has a file of its own. `pack_weights` reorders the
weights. `sum_in_threads` prepares the operands for threads that each read their own terms, and may
split a long sum so that more threads share it:

    %y = [c] += x[c, w]    ->    %y.parts = [w_part, c] += x[c, 32*w + w_part]
                                 %y = [c] += parts[w_part, c]

The parts are added in a fixed order, without atomics.
"""

from __future__ import annotations

import math
from dataclasses import replace
from functools import partial

from tinyconv.errors import ScheduleError
from tinyconv.ir import ops
from tinyconv.ir.dtypes import IDENTITY, ITEM_SIZE, Narrow
from tinyconv.ir.expr import Convert, Expr, Load, map_loads, select, substitute
from tinyconv.ir.formula import Formula, extents
from tinyconv.ir.graph import Network, Node
from tinyconv.ir.index import Var
from tinyconv.ir.schedules import Steps, WrittenSchedule, arguments_of
from tinyconv.ir.sizes import ceil_div, is_dynamic
from tinyconv.ir.target import Gpu
from tinyconv.ir.tiling import AnyTiling, BlockTiling, ThreadTiling
from tinyconv.ir.types import Layout
from tinyconv.passes.gpu.implicit_gemm import GemmShape, has_constant_weight, implicit_gemm, rounded
from tinyconv.passes.gpu.plan import best_gpu_tiling
from tinyconv.passes.gpu.problem import GpuProblem
from tinyconv.passes.graph.operands import read_packed, read_padded
from tinyconv.passes.graph.rewriter import Rewriter, rewrite
from tinyconv.passes.loop.operand_order import weight_order

MOST_PARTS = 1 << 24  # that a written schedule may ask for


def lower_reductions(network: Network, gpu: Gpu) -> Network:
    """Takes the graph steps of each sum's schedule."""
    return rewrite(network, partial(_lower_node, gpu=gpu))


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


def with_thread_operands(rewriter: Rewriter, formula: Formula, gpu: Gpu) -> Formula:
    """Returns a sum's formula with operands that suit threads which each read their own terms."""
    problem = GpuProblem(formula)
    if not problem.weight:
        return formula
    if has_constant_weight(rewriter, problem):
        # Neighbouring threads have neighbouring channels, so the weights end in those.
        used = problem.weight.variables
        order = [axis.name for axis in formula.over + formula.axes if axis in used]
        formula = read_packed(rewriter, formula, order)
    x = GpuProblem(formula).input
    if not gpu.precision or ITEM_SIZE[gpu.precision] == x.buffer.item_size or x.dtype != "float32":
        return formula

    # An input that is rounded wherever it is read can be stored in half the bytes.
    def round_input(load: Load) -> Expr:
        return rounded(load, gpu.precision) if load == x else load

    return replace(formula, value=map_loads(formula.value, round_input))


def _lower_node(rewriter: Rewriter, node: Node, gpu: Gpu) -> Node | None:
    """Returns what takes the place of one node, or None if it stays."""
    if isinstance(node.op, ops.Compute) and node.op.staged:
        # An algorithm's gather becomes a kernel, unless `fuse_gathers` moves it into its reader.
        return replace(node, op=replace(node.op, staged=False))
    steps = operand_steps(node)
    gemm = arguments_of(steps, "implicit_gemm")
    threads = arguments_of(steps, "sum_in_threads", (False, ()))
    packing = arguments_of(steps, "pack_weights", (None, None))
    if sum(arguments is not None for arguments in (gemm, threads, packing)) > 1:
        raise ScheduleError("take only one of implicit_gemm, sum_in_threads and pack_weights")
    if gemm is not None:
        add_parts = partial(_add_parts, rewriter, node.op.label, gpu=gpu)
        return implicit_gemm(rewriter, node, GemmShape(*gemm), gpu, add_parts)
    if threads is not None:
        window, parts = threads
        return _sum_in_threads(rewriter, node, window, parts, gpu)
    if packing is not None:
        formula = rewriter.open(node)
        order, block = packing
        if order is None:
            order, block = weight_order(formula, steps)
        return rewriter.redefine(node, read_packed(rewriter, formula, order, block))
    return None


def _sum_in_threads(
    rewriter: Rewriter, node: Node, window: bool, parts: tuple[int, ...], gpu: Gpu
) -> Node:
    """Takes the step `sum_in_threads`, whose arguments are `window` and `parts`."""
    formula = with_thread_operands(rewriter, rewriter.open(node), gpu)
    if parts:
        return _split_sum(rewriter, node, formula, parts, gpu)
    if is_dynamic(*extents(formula.over)):
        return _add_thread_sum(rewriter, node.op.label, formula, node.tiling)
    if window:
        problem = GpuProblem(formula)
        if not problem.has_lone_input:
            raise ScheduleError(
                "sum_in_threads(): no padded copy can stand in for this sum's input"
            )
        formula = read_padded(rewriter, formula, Layout.channels_last(len(problem.input.indices)))
    return rewriter.redefine(node, formula)


def _add_thread_sum(
    rewriter: Rewriter, kind: str, formula: Formula, tiling: AnyTiling | None
) -> Node:
    """Adds a node for a reduction in which one thread takes all the terms of a result.

    A float32 sum of dynamic length is kept in float64, so that it is accurate at any length.
    """
    is_float_sum = formula.combine == "add" and formula.value.dtype == "float32"
    if not (is_float_sum and is_dynamic(*extents(formula.over))):
        return rewriter.put(replace(rewriter.compute(kind, formula), tiling=tiling))
    wide = replace(formula, value=Convert(formula.value, "float64"))
    sums = rewriter.put(replace(rewriter.compute(kind, wide), tiling=tiling))
    total = rewriter.read(sums, "total")[formula.axes]
    return rewriter.compute("finish", Formula(formula.axes, Convert(total, "float32")))


def _split_sum(
    rewriter: Rewriter, node: Node, formula: Formula, counts: tuple[int, ...], gpu: Gpu
) -> Node:
    """Splits each summed axis into its count of parts, and returns the node of their total.

    The parts interleave, so that neighbouring threads read neighbouring elements.
    """
    assert formula.combine
    if len(counts) != len(formula.over) or math.prod(counts) > MOST_PARTS:
        names = [axis.name for axis in formula.over]
        raise ScheduleError(
            f"sum_in_threads(): give parts for each of {names}, at most {MOST_PARTS:,} in all"
        )
    parts, steps, positions = [], [], {}
    for axis, count in zip(formula.over, counts, strict=True):
        parts.append(Var(f"{axis.name}_part", count))
        steps.append(Var(axis.name, ceil_div(axis.extent, count)))
        positions[axis] = count * steps[-1] + parts[-1]
    inside = [position < axis.extent for axis, position in positions.items()]
    value = select(inside, substitute(formula.value, positions), IDENTITY[formula.combine])
    each_part = Formula((*parts, *formula.axes), value, tuple(steps), formula.combine)
    sums = _add_thread_sum(rewriter, "parts", each_part, node.tiling)
    total = replace(formula, value=sums.type.logical("x")[each_part.axes], over=tuple(parts))
    return _add_parts(rewriter, node.op.label, sums, total, gpu)


def _add_parts(rewriter: Rewriter, kind: str, parts: Node, total: Formula, gpu: Gpu) -> Node:
    """Adds a node for `total`, a formula that reads `parts` as "x".

    That sum is planned and lowered in its turn, since it may itself be long enough to split.
    """
    rewriter.read(parts, "x")
    _, tiling = best_gpu_tiling(total, gpu)
    node = rewriter.put(replace(rewriter.compute(kind, total), tiling=tiling))
    return rewriter.put(_lower_node(rewriter, node, gpu) or node)
