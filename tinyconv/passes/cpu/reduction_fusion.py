"""The CPU's `fuse_rows` pass: forms fused reductions, and splits the long sums that are left.

`graph/fused_reductions.py` does the fusing. This file tells it which reductions a CPU should take
row by row, and `fused_reductions.py` later schedules them. Each other long reduction becomes two:

    %y = [c] += x[c, h, w]    ->    %parts = [c, h] += x[c, h, w]
                                    %y = [c] += parts[c, h]
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from tinyconv.ir.contraction import Contraction
from tinyconv.ir.expr import substitute
from tinyconv.ir.formula import Axes, Formula, new_axis
from tinyconv.ir.graph import Network, Node
from tinyconv.ir.index import Var
from tinyconv.ir.sizes import size_hint
from tinyconv.ir.target import Cpu
from tinyconv.ir.tiling import RowTiling
from tinyconv.passes.graph.fused_reductions import fuse_reductions, row_shape
from tinyconv.passes.graph.lookahead import after_layout
from tinyconv.passes.graph.queries import is_reduction
from tinyconv.passes.graph.rewriter import Rewriter, rewrite
from tinyconv.passes.lowering.kernels import lowers_to_fused_reduction

# A block of strided rows stays in the cache if the rows are short, or the whole operand is small.
LONGEST_STRIDED_ROW = 1024  # elements
MOST_STRIDED_BYTES = 512 << 10

SMALLEST_SPLIT_PLANE = 100  # elements
SHORTEST_LINE = 16  # Lines with fewer elements are not worth a partial sum each.
INTERLEAVED_PARTS = (32, 16, 8)  # the counts to try
FEWEST_TERMS_IN_A_PART = 4


def fuse_cpu_rows(network: Network, cpu: Cpu, layout: str) -> Network:
    """Forms fused reductions, and then splits in two each long reduction that is left alone."""
    look_ahead = partial(after_layout, target=cpu, option=layout)
    tiling_of = partial(_row_tiling, cpu=cpu)
    network = fuse_reductions(network, look_ahead, tiling_of, lowers_to_fused_reduction, math.inf)
    return _reduce_in_parts(network, look_ahead)


def _row_tiling(network: Network, node: Node, cpu: Cpu) -> RowTiling | None:
    """Returns the tiling of a reduction that should go row by row, or else None.

    The planes of a large channels-last image should not, since they are best read all together.
    Nor should a few huge rows, which would leave threads idle.
    """
    x, terms, stride = row_shape(network, node)
    rows = size_hint(node.type.size)
    stays_cached = stride == 1 or terms <= LONGEST_STRIDED_ROW or x.bytes <= MOST_STRIDED_BYTES
    are_few_and_huge = rows < cpu.threads and terms * x.item_size > cpu.l2
    if stays_cached and not are_few_and_huge and Contraction(network.formula(node)).is_over_rows:
        return RowTiling(rows, terms)
    return None


def _reduce_in_parts(network: Network, look_ahead: Callable[[Network], Network]) -> Network:
    """Splits each long reduction outside the fused ones into partial results and their total."""
    if not any(_is_unfused_row_reduction(network, node) for node in network.nodes):
        return network
    return rewrite(network, partial(_split_reduction, laid_out=look_ahead(network)))


def _is_unfused_row_reduction(network: Network, node: Node) -> bool:
    if not is_reduction(node) or node.tiling:
        return False
    return Contraction(network.formula(node)).is_over_rows


def _split_reduction(rewriter: Rewriter, node: Node, laid_out: Network) -> Node | None:
    """Splits one reduction, if that pays. `laid_out` is the network with its later layouts."""
    if not _is_unfused_row_reduction(laid_out, node):
        return None
    formula = rewriter.open(node)
    _, terms, stride = row_shape(laid_out, node)
    summed = tuple(axis for axis in formula.over if axis.extent != 1)
    if stride > 1 and len(summed) > 1:
        parts = _parts_by_line(formula, summed) if terms >= SMALLEST_SPLIT_PLANE else None
    else:
        parts = _interleaved_parts(formula)
    if parts is None:
        return None
    each_part = rewriter.read(rewriter.compute("reduce", parts), "x")[parts.axes]
    part_axes = parts.axes[len(formula.axes) :]
    return rewriter.redefine(node, replace(formula, value=each_part, over=part_axes))


def _parts_by_line(formula: Formula, summed: Axes) -> Formula:
    """Returns the partial results of a channels-last plane, one for each of its lines.

    The layer that makes a line can then add it up. `summed` are the plane's axes.
    """
    indices = Contraction(formula).input.indices
    sums_first_axis = any(position.variable in summed for position in indices[:1])
    if sums_first_axis and size_hint(summed[-1].extent) >= SHORTEST_LINE:
        part_axes = summed[:-1]  # The first axis is the batch, whose parts would be whole images.
    else:
        part_axes = summed[:1]
    over = tuple(axis for axis in formula.over if axis not in part_axes)
    return Formula((*formula.axes, *part_axes), formula.value, over, formula.combine)


def _interleaved_parts(formula: Formula) -> Formula | None:
    """Returns partial results that each take every nth term of the last axis, to fill vectors."""
    indices = Contraction(formula).input.indices
    last = indices[-1].variable if indices else None
    if last is None or last not in formula.over:
        return None
    for count in INTERLEAVED_PARTS:
        if last.extent % count == 0 and size_hint(last.extent) >= FEWEST_TERMS_IN_A_PART * count:
            part = new_axis("lane", count, formula.over)
            turn = Var(last.name, last.extent // count)
            over = tuple(turn if axis == last else axis for axis in formula.over)
            value = substitute(formula.value, {last: count * turn + part})
            return Formula((*formula.axes, part), value, over, formula.combine)
    return None
