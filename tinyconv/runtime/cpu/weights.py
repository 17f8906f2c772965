"""Prepacks a program's weights: computes each lazy constant straight into its place in memory.

Passes do not rearrange weights themselves. They leave a `LazyArray`, a formula over other arrays.
NumPy can compute any of those, but slowly and with large temporaries. So a large one is matched
against the only form that the native function of `codegen/llvm/prepack.py` computes:

    result[axes] = sum over taps of source[...] * scale[...] * matrix[points, taps] if guard else 0

The scale, the matrix and the guard are optional. The points are the result's axes that index the
matrix. Its other axes are divided into rows and columns, so that every offset is a row's part plus
a column's part, and two short tables describe all of them. What does not match is left to NumPy.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import NamedTuple

import numpy as np

from tinyconv.codegen.llvm.prepack import LANES, MOST_TAPS, PREPACK, PrepackJob, emit_prepack
from tinyconv.ir.dtypes import DType, real
from tinyconv.ir.evaluate import Array, Grid
from tinyconv.ir.expr import Apply, Buffer, Const, Convert, Expr, Load, Select, substitute
from tinyconv.ir.formula import Axes, counter, extents
from tinyconv.ir.frozen import cached_property
from tinyconv.ir.index import Guard, Index, Var
from tinyconv.ir.lazy_arrays import Data, LazyArray, computed
from tinyconv.ir.module import Module
from tinyconv.ir.precision import encoded
from tinyconv.ir.sizes import ceil_div
from tinyconv.runtime.cpu.host import host_cpu
from tinyconv.runtime.cpu.jit import Library, cached_object_code, link
from tinyconv.runtime.cpu.pool import run_tasks
from tinyconv.runtime.memory import address_of, view_of

FEWEST_ELEMENTS = 1 << 12  # NumPy computes a smaller weight sooner than the tables are built.
ENOUGH_COLUMNS = 64
TASK_ELEMENTS = 1 << 15  # of the result, for each task of the thread pool


@cache
def _library(dtype: DType) -> Library:
    return link([cached_object_code(emit_prepack(dtype), host_cpu())], PREPACK)


def _is_product(value: Expr) -> bool:
    """Tells whether `value` is a product of loads, perhaps cast, and perhaps 0 outside a guard."""
    match value:
        case Select(_, inner, Const(0.0)) | Convert(Expr() as inner, "float32" | "float64"):
            return _is_product(inner)
        case Apply("mul", factors):
            return all(map(_is_product, factors))
    return isinstance(value, Load)


class _Factor(NamedTuple):
    """An array, and the load that picks its element for a term of the sum."""

    data: Data
    load: Load


_ONE = _Factor(np.ones(()), Buffer("one", (), "float64")[()])


@dataclass
class _SumOfProducts:
    """A chain of lazy constants, inlined as the sum over `taps` of the product of `factors`.

    A term is 0 where `guard` fails.
    """

    factors: list[_Factor] = field(default_factory=list)
    guard: Guard = ()
    taps: Axes = ()

    def multiply_by(self, value: Expr, operands: Mapping[str, Data]) -> None:
        """Takes in the factors of `value`, a product of loads from `operands`."""
        if isinstance(value, Select):
            self.guard += value.guard
            self.multiply_by(value.children[0], operands)
        elif not isinstance(value, Load):
            for child in value.children:
                self.multiply_by(child, operands)
        else:
            data = operands[value.buffer.name]
            if isinstance(data, LazyArray) and self._can_inline(data, value):
                self._inline(data, value)
            else:
                self.factors.append(_Factor(data, value))

    def _inline(self, lazy: LazyArray, load: Load) -> None:
        """Takes in the formula of the element of `lazy` that `load` reads."""
        formula = lazy.formula
        taps = {axis: Var(f"tap.{axis.name}", axis.extent) for axis in formula.over}
        self.taps += tuple(taps.values())
        indices = dict(zip(formula.axes, load.indices, strict=True))
        self.multiply_by(substitute(formula.value, {**indices, **taps}), lazy.operands)

    def _can_inline(self, lazy: LazyArray, load: Load) -> bool:
        """Tells whether `lazy` is a product, or else the first plain sum of products to be met."""
        formula = lazy.formula
        if isinstance(formula.value, Select):
            indices = dict(zip(formula.axes, load.indices, strict=True))
            for test in formula.value.guard:
                if test.substitute(indices).slack.variables.intersection(self.taps):
                    return False  # The native code cannot test a tap.
        is_first_sum = formula.combine == "add" and not self.taps and not formula.finish
        return (is_first_sum or not formula.combine) and _is_product(formula.value)


@dataclass(frozen=True)
class _NativeForm:
    """A lazy constant in the form at the top of this file."""

    axes: Axes  # of the result
    taps: Axes
    source: _Factor
    scale: _Factor
    matrix: _Factor
    guard: Guard

    @cached_property
    def points(self) -> Axes:
        matrix_variables = self.matrix.load.variables
        return tuple(axis for axis in self.axes if axis in matrix_variables)

    @cached_property
    def guard_variables(self) -> list[frozenset[Var]]:
        return [test.slack.variables for test in self.guard]

    @cached_property
    def couplings(self) -> list[frozenset[Var]]:
        """Returns the sets of variables that one table must cover together.

        Those of a set meet in a test, or in a term of an offset such as `(a + b) // 4`.
        """
        terms = (*self.source.load.offset.terms, *self.scale.load.offset.terms)
        return [*self.guard_variables, *(atom.variables for atom, _ in terms)]

    @property
    def is_separable(self) -> bool:
        """Tells whether the taps and the points can each have a table of their own."""
        taps, couplings = frozenset(self.taps), self.couplings
        reads_by_point = any(coupled.intersection(self.points) for coupled in couplings)
        tests_a_tap = any(tested & taps for tested in self.guard_variables)
        mixes_taps = any(coupled & taps and coupled - taps for coupled in couplings)
        return not (reads_by_point or tests_a_tap or mixes_taps)


def _native_form(data: Data, shape: tuple[int, ...], dtype: DType) -> _NativeForm | None:
    """Matches a constant against what the native function computes. Returns None if it differs."""
    axes = tuple(Var(f"a{n}", size) for n, size in enumerate(shape))
    product = _SumOfProducts()
    product.multiply_by(Buffer("whole", shape, dtype)[axes], {"whole": data})
    if not product.factors or math.prod(extents(product.taps)) > MOST_TAPS:
        return None
    # The largest array is the source. Another is a matrix if a tap indexes it, and else a scale.
    source, *others = sorted(product.factors, key=lambda factor: -factor.load.buffer.size)
    taps = frozenset(product.taps)
    scales = [factor for factor in others if not taps & factor.load.variables] or [_ONE]
    matrices = [factor for factor in others if taps & factor.load.variables] or [_ONE]
    if len(scales) > 1 or len(matrices) > 1 or source.load.dtype != dtype:
        return None
    form = _NativeForm(axes, product.taps, source, scales[0], matrices[0], product.guard)
    return form if form.is_separable else None


def _connected_components(axes: Axes, couplings: Iterable[frozenset[Var]]) -> list[frozenset[Var]]:
    """Groups the axes that couplings join. The group with the innermost axis comes first."""
    group_of = {axis: frozenset([axis]) for axis in axes}
    for coupled in couplings:
        joined = frozenset().union(*(group_of[axis] for axis in coupled))
        group_of |= dict.fromkeys(joined, joined)
    return list(dict.fromkeys(group_of[axis] for axis in reversed(axes)))


def _rows_and_columns(form: _NativeForm) -> tuple[list[Var], list[Var]]:
    """Divides the axes that are not points into outer ones for rows and inner ones for columns."""
    points = form.points
    axes = tuple(axis for axis in form.axes if axis not in points)
    couplings = [coupled for coupled in form.couplings if coupled.isdisjoint(form.taps)]
    columns: set[Var] = set()
    for group in _connected_components(axes, couplings):
        count = math.prod(axis.extent for axis in columns)
        wastes_lanes = count % LANES != 0 and count < TASK_ELEMENTS // ENOUGH_COLUMNS
        if count < ENOUGH_COLUMNS or wastes_lanes:
            columns |= group
    return [a for a in axes if a not in columns], [a for a in axes if a in columns]


def _offset_table(axes: Sequence[Var], offsets: Sequence[Index], guard: Guard = ()) -> Array:
    """Returns a line for each point of `axes`: their part of each offset, and a flag.

    The flag is 1 where a test that reads only these axes fails. Constant terms are left out.
    """
    grid, variables = Grid(tuple(axes), {}), frozenset(axes)
    table = np.empty((*extents(axes), len(offsets) + 1), np.int64)
    for number, offset in enumerate(offsets):
        _, part = offset.separate(variables)
        table[..., number] = grid.index(Index(part.terms))
    tests = tuple(test for test in guard if test.slack.variables <= variables)
    table[..., -1] = ~grid.holds(tests)
    return table.reshape(-1, len(offsets) + 1)


def _in_vectors(columns: Array) -> Array:
    """Rearranges a table of columns as [vector][field][lane].

    The last vector is filled up with the last column, which is then written more than once.
    """
    lanes = np.arange(ceil_div(len(columns), LANES) * LANES)
    filled = columns[np.minimum(lanes, len(columns) - 1)]
    return filled.reshape(-1, LANES, columns.shape[1]).transpose(0, 2, 1)


def _prepack_natively(data: Data, result: Array, dtype: DType, threads: int) -> bool:
    """Computes `data` into `result` in native code if it has the form. Tells whether it did."""
    form = _native_form(data, result.shape, dtype)
    if form is None:
        return False
    source_offset, result_offset = form.source.load.offset, counter(form.axes)
    offsets = source_offset, form.scale.load.offset, result_offset
    row_axes, column_axes = _rows_and_columns(form)
    rows = _offset_table(row_axes, offsets, form.guard)
    rows[:, : len(offsets)] += [offset.constant for offset in offsets]
    columns = _in_vectors(_offset_table(column_axes, offsets, form.guard))
    taps = _offset_table(form.taps, [source_offset])[:, 0]
    points = _offset_table(form.points, [result_offset])[:, 0]
    matrix_load = form.matrix.load
    grid = Grid((*form.points, *form.taps), {matrix_load.buffer.name: computed(form.matrix.data)})
    matrix = np.broadcast_to(grid.value(matrix_load), extents(grid.axes))

    # The job holds only addresses, so this dict keeps the arrays alive.
    arrays = {
        "source": np.ascontiguousarray(computed(form.source.data), dtype),
        "scale": np.ascontiguousarray(computed(form.scale.data), "float64"),
        "matrix": np.ascontiguousarray(matrix, "float64"),
        "result": np.ascontiguousarray(result, dtype),
        "rows": np.ascontiguousarray(rows),
        "columns": np.ascontiguousarray(columns),
        "taps": np.ascontiguousarray(taps),
        "points": np.ascontiguousarray(points),
    }
    job = PrepackJob(
        **{name: address_of(array) for name, array in arrays.items()},
        row_count=len(rows),
        vector_count=len(columns),
        tap_count=len(taps),
        point_count=len(points),
        rows_per_task=ceil_div(TASK_ELEMENTS * len(rows), result.size),
    )
    words = np.array(job, np.int64)
    tasks = ceil_div(job.row_count, job.rows_per_task)
    run_tasks(_library(dtype).address(PREPACK), address_of(words), tasks, threads)
    return True


def prepack_weights(module: Module, memory: Array, threads: int = 1) -> None:
    """Computes every constant of `module` into `memory`, an array of its `weight_bytes` bytes."""
    for slot in module.slots.values():
        if slot.data is None:
            continue
        buffer = slot.buffer
        place = view_of(memory, slot.position, buffer)
        # A weight that is stored in a narrow format is first computed in its own dtype.
        values = np.empty(buffer.shape, buffer.dtype) if buffer.storage else place
        suits_native_code = buffer.size >= FEWEST_ELEMENTS and buffer.dtype == real(buffer.dtype)
        if not (suits_native_code and _prepack_natively(slot.data, values, buffer.dtype, threads)):
            values[...] = computed(slot.data)
        if buffer.storage:
            place[...] = encoded(values, buffer.storage)
