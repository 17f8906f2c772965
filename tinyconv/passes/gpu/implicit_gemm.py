"""Rewrites a sum of products as a matrix product, for the schedule step `implicit_gemm`.

    %y = [n, o, w] += x[n, c, w + kw] * weight[o, c, kw]
        ->    %y.patches = [m, k] = x[m // 56, k % 64, m % 56 + k // 64] if m < 112 else 0
              %y.filters = [o, k] = packed[k // 16, o, k % 16]
              %y.sum = [m, o] += patches[m, k] * filters[o, k]
              %y = insert_slices: y[m // 56, o, m % 56] = sum[m, o]

`m` counts pixels, `o` output channels and `k` terms. The product is implicit, since `patches` and
`filters` only ever exist in shared memory, a *slab* of terms at a time. Every axis is filled up
with zeros to whole tiles, so the inner loop needs no guard. `k` may be split into *parts*, each
with blocks of its own (split-K). The GPU's `lower_reductions` calls this.

In a *sliding* product, `m` counts the elements of padded rows and the last axis of taps stays out
of `k`: `patches[m + kw, k] * filters[kw, o, k]`. The results in the padding are dropped.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple, TypeVar

from tinyconv.errors import ScheduleError
from tinyconv.ir import ops
from tinyconv.ir.dtypes import Narrow
from tinyconv.ir.expr import ROUNDING, Apply, Expr, Load, apply, select, substitute
from tinyconv.ir.formula import Axes, Formula, extents, new_axis
from tinyconv.ir.graph import BindingTime, Node
from tinyconv.ir.index import Guard, Index, IndexLike, Var, index, unflatten, within
from tinyconv.ir.sizes import ceil_div, is_dynamic, larger
from tinyconv.ir.target import Gpu
from tinyconv.passes.gpu.plan import LONGEST_PRODUCT_SUM, longest_gemm_sum
from tinyconv.passes.gpu.problem import GpuProblem
from tinyconv.passes.graph.constants import fold_lazily
from tinyconv.passes.graph.rewriter import Rewriter

VarOrIndex = TypeVar("VarOrIndex", Var, Index)
AddParts = Callable[[Node, Formula], Node]
"""Adds the node that sums a node of partial results, by a formula that reads those as "x"."""


class GemmShape(NamedTuple):
    """Holds the arguments of the step `implicit_gemm`."""

    block: tuple[int, int]  # pixels and channels
    slab: int  # terms
    parts: int = 1
    slides: bool = False
    precision: Narrow | None = None  # of the operands, on tensor cores
    slices: int = 1  # groups of threads that divide a slab's terms among them


def implicit_gemm(
    rewriter: Rewriter, node: Node, shape: GemmShape, gpu: Gpu, add_parts: AddParts
) -> Node:
    """Adds the nodes of the picture above, and returns the one that takes the place of `node`."""
    problem = GpuProblem(rewriter.open(node))
    _check_gemm(problem, shape, gpu)
    gemm = _GemmBuilder(rewriter, problem, shape)
    result = rewriter.compute("parts" if gemm.part_axes else node.op.label, gemm.product())
    result = rewriter.put(replace(result, tiling=node.tiling))
    m, o = gemm.m, gemm.o
    if gemm.part_axes:
        # The second sum has no tiles, so it only needs whole vectors of channels.
        m = Var("m", gemm.matrix.rows)
        o = _padded_axis("o", gemm.channels, gpu.lanes(problem.formula.value.dtype))
        each_part = result.type.logical("x")[*gemm.part_axes, *problem.groups, m, o]
        total = Formula((*problem.groups, m, o), each_part, gemm.part_axes, "add")
        result = add_parts(result, total)
    return rewriter.add(ops.InsertSlices(problem.formula.shape, (gemm.result_map(m, o),)), result)


def rounded(value: Expr, precision: Narrow | None) -> Expr:
    """Rounds a value to `precision`, if there is one."""
    return apply(ROUNDING[precision], value) if precision else value


def has_constant_weight(rewriter: Rewriter, problem: GpuProblem) -> bool:
    """Says whether a sum has a weight that is known before any call, and so can be prepacked."""
    weight = problem.weight
    return weight is not None and rewriter.source(weight).binding < BindingTime.INPUT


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


def _padded_axis(name: str, size: int, tile: int) -> Var:
    return Var(name, ceil_div(size, tile) * tile)


def _unflattened(position: IndexLike, axes: Axes) -> dict[Var, Index]:
    """Returns the value of each axis at a flat position, which counts the last axis fastest."""
    return dict(zip(axes, unflatten(position, extents(axes)), strict=True))


def _term_axes(position: IndexLike, over: Axes, slab: int) -> dict[Var, Index]:
    """Returns the value of each summed axis, input channels first, at a position along `k`.

    Channels count fastest, since they are contiguous. If they divide into slabs, each slab goes
    through all the taps in turn, while a cache still holds the elements that the taps share.
    """
    channel, *taps = over
    if channel.extent % slab or not taps:
        return _unflattened(position, (*taps, channel))
    outer, inner = new_axis("slab", channel.extent // slab, over), new_axis("element", slab, over)
    values = _unflattened(position, (outer, *taps, inner))
    return values | {channel: (slab * outer + inner).substitute(values)}


class _GemmBuilder:
    """Maps the axes of a sum to those of a matrix product, and adds the product's operands."""

    def __init__(self, rewriter: Rewriter, problem: GpuProblem, shape: GemmShape) -> None:
        self.rewriter = rewriter
        self.problem = problem
        self.shape = shape
        sizes = problem.exact_sizes
        self.channels = sizes.channels
        self.matrix = sizes.product(shape.slides)
        self.tap = Var("tap", self.matrix.taps)  # It has one step unless the product slides.

        self.guard, term = problem.formula.term
        assert isinstance(term, Apply)
        self.x, self.weight = term.arguments
        self.pixel_axes = problem.pixels
        over = problem.formula.over
        sliding: dict[Var, Index] = {}
        if shape.slides and sizes.slide:
            # The patches are the first tap's, over rows long enough for the other taps too.
            padded_row = Var(self.pixel_axes[-1].name, sizes.slide.pitch)
            self.x = first_tap = problem.input.at({self.pixel_axes[-1]: padded_row, over[-1]: 0})
            self.guard = within(first_tap.indices, first_tap.buffer.shape)
            sliding[over[-1]] = index(self.tap)
            self.pixel_axes = (*self.pixel_axes[:-1], padded_row)
            over = over[:-1]

        parts = shape.parts
        if is_dynamic(self.matrix.terms):  # A sum much longer than planned must still be accurate.
            parts = larger(parts, ceil_div(self.matrix.terms, LONGEST_PRODUCT_SUM * shape.slices))
        self.m = _padded_axis("m", self.matrix.rows, shape.block[0])
        self.o = _padded_axis("o", self.channels, shape.block[1])
        self.k = _padded_axis("k", ceil_div(self.matrix.terms, parts), shape.slab)
        self.patch_row = Var("m", self.m.extent + self.matrix.reach)
        part = Var("part", parts)
        self.part_axes: Axes = (part,) if parts != 1 else ()
        self.batch_axes = (*self.part_axes, *problem.groups)
        self.term = part * self.k.extent + self.k  # its number in the whole sum

        self.old_axes = (
            _unflattened(self.patch_row, self.pixel_axes)
            | _unflattened(self.o, problem.channels)
            | _term_axes(self.term, over, shape.slab)
            | sliding
        )

    def product(self) -> Formula:
        """Adds the two operands to the graph, and returns the formula that multiplies them."""
        patches, filters = self._add_patches(), self._add_filters()
        dilation = self.matrix.reach // max(self.matrix.taps - 1, 1)
        row = self.m + dilation * self.tap
        x = self.rewriter.read(patches, "x")[*self.batch_axes, row, self.k]
        weight = self.rewriter.read(filters, "weight")[*self.batch_axes, *self._filter_axes(self.k)]
        value = rounded(x, self.shape.precision) * rounded(weight, self.shape.precision)
        return Formula((*self.batch_axes, self.m, self.o), value, (self.tap, self.k), "add")

    def result_map(self, m: Var, o: Var) -> ops.SliceMap:
        """Says where each element of the product goes. Those of the padding fall outside."""
        problem, formula = self.problem, self.problem.formula
        positions = _unflattened(o, problem.channels)
        positions |= zip(problem.pixels, unflatten(m, extents(self.pixel_axes)), strict=True)
        at = tuple(positions.get(axis, index(axis)) for axis in formula.axes)
        if not problem.pixels:  # No axis takes `m`, so the first must move its padding outside.
            at = (at[0] + formula.shape[0] * m, *at[1:])
        return ops.SliceMap((*problem.groups, m, o), at)

    def _zero_padded(self, element: Expr, inside: Guard) -> Expr:
        """Rewrites an operand in the product's axes. It is 0 unless `inside`, or past the sum."""
        tests = [self.term < self.matrix.terms, *(c.substitute(self.old_axes) for c in inside)]
        return select(tests, substitute(element, self.old_axes), 0.0)

    def _filter_axes(self, term: VarOrIndex) -> tuple[Var | VarOrIndex, ...]:
        """Orders the filters' last axes. Tensor cores want each operand's terms side by side."""
        return (self.tap, self.o, term) if self.shape.precision else (self.tap, term, self.o)

    def _add_patches(self) -> Node:
        value = self._zero_padded(self.x, (self.patch_row < self.matrix.rows, *self.guard))
        formula = Formula((*self.batch_axes, self.patch_row, self.k), value)
        return self.rewriter.compute("patches", formula, staged=True)

    def _add_filters(self) -> Node:
        value = self._zero_padded(self.weight, (self.o < self.channels,))
        if has_constant_weight(self.rewriter, self.problem):
            value = self._prepacked(value)
        formula = Formula((*self.batch_axes, *self._filter_axes(self.k)), value)
        return self.rewriter.compute("filters", formula, staged=True)

    def _prepacked(self, weight: Expr) -> Load:
        """Adds a constant that holds the filters slab after slab, and reads `weight` from it."""
        rewriter, k, size = self.rewriter, self.k, self.shape.slab
        slab, inner = Var("slab", k.extent // size), Var("k", size)
        value = substitute(weight, {k: size * slab + inner})
        formula = Formula((*self.batch_axes, slab, *self._filter_axes(inner)), value)
        packed = rewriter.compute("packed", formula)
        packed = rewriter.put(fold_lazily(rewriter, packed) or packed)
        at = (*self.batch_axes, k // size, *self._filter_axes(k % size))
        return rewriter.read(packed, "weight")[at]
