"""Prepares a program's weights from their recipes, in native code, straight into their places."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache

import numpy as np

from tinyconv.codegen.llvm.prepare import LANES, MOST_TAPS, PREPARE, Job, emit_prepare
from tinyconv.ir.dtypes import DType, real
from tinyconv.ir.evaluate import Array, Grid
from tinyconv.ir.expr import Apply, Buffer, Cast, Const, Expr, Load, Select, substitute
from tinyconv.ir.formula import Axes, counter, extents
from tinyconv.ir.index import Guard, Index, Var, ceil_div
from tinyconv.ir.lazy_arrays import Data, LazyArray, computed
from tinyconv.ir.loops import Module
from tinyconv.ir.precision import encoded
from tinyconv.runtime.cpu.host import host_cpu
from tinyconv.runtime.cpu.jit import Library, cached_object_code, link
from tinyconv.runtime.cpu.pool import run_tasks
from tinyconv.runtime.memory import address_of, view_of

FEWEST_CELLS = 1 << 12  # NumPy prepares a smaller weight sooner than the tables are built
ENOUGH_COLUMNS, TASK_CELLS = 64, 1 << 15


@cache
def _library(dtype: DType) -> Library:
    return link([cached_object_code(emit_prepare(dtype), host_cpu())], PREPARE)


def _is_product(value: Expr) -> bool:
    match value:
        case Select(_, then, Const(0.0)) | Cast(Expr() as then, "float32" | "float64"):
            return _is_product(then)
        case Apply("mul", factors):
            return all(map(_is_product, factors))
    return isinstance(value, Load)


@dataclass
class _Product:
    """A recipe and those that it reads as one sum, under one guard, of products of elements."""

    factors: list[tuple[Data, Load]] = field(default_factory=list)
    guard: Guard = ()
    over: Axes = ()

    def add(self, value: Expr, operands: Mapping[str, Data]) -> None:
        if not isinstance(value, Load):
            self.guard += value.guard if isinstance(value, Select) else ()
            for child in value.children[: 1 if isinstance(value, Select) else None]:
                self.add(child, operands)
            return
        data = operands[value.buffer.name]
        if not (isinstance(data, LazyArray) and self._can_inline(data, value)):
            return self.factors.append((data, value))
        formula = data.formula
        over = {axis: Var(f"tap.{axis.name}", axis.extent) for axis in formula.over}
        self.over += tuple(over.values())
        at = {**dict(zip(formula.axes, value.indices, strict=True)), **over}
        self.add(substitute(formula.value, at), data.operands)

    def _can_inline(self, recipe: LazyArray, load: Load) -> bool:
        formula = recipe.formula
        if isinstance(value := formula.value, Select):  # the native code cannot test a tap
            at = dict(zip(formula.axes, load.indices, strict=True))
            if any(test.substitute(at).slack.variables & {*self.over} for test in value.guard):
                return False
        is_sum = formula.combine == "add" and not self.over and not formula.finish
        return (is_sum or not formula.combine) and _is_product(formula.value)


def _linked(axes: Axes, links: Iterable[frozenset[Var]]) -> list[frozenset[Var]]:
    """The axes in sets that no link crosses, from the one with the innermost axis outwards."""
    sets = {axis: frozenset([axis]) for axis in axes}
    for together in links:
        joined = frozenset().union(*(sets[axis] for axis in together))
        sets |= dict.fromkeys(joined, joined)
    return list(dict.fromkeys(sets[axis] for axis in reversed(axes)))


def _table(axes: Sequence[Var], offsets: Sequence[Index], guard: Guard = ()) -> Array:
    """For each step of `axes`, their part of each offset, and whether they fail the guard."""
    grid, own = Grid(tuple(axes), {}), frozenset(axes)
    table = np.empty((*extents(axes), len(offsets) + 1), np.int64)
    for number, offset in enumerate(offsets):
        table[..., number] = grid.index(Index(offset.separate(own)[1].terms))
    table[..., -1] = ~grid.holds(tuple(test for test in guard if test.slack.variables <= own))
    return table.reshape(-1, len(offsets) + 1)


def _prepare(data: Data, result: Array, dtype: DType, threads: int) -> bool:
    """Whether it could: the recipe must be a gather, perhaps with a scale and a small matrix."""
    axes = tuple(Var(f"a{n}", size) for n, size in enumerate(result.shape))
    product, none = _Product(), (np.ones(()), Buffer("one", (), "float64")[()])
    product.add(Buffer("whole", result.shape, dtype)[axes], {"whole": data})
    if not product.factors:
        return False
    taps, guard = frozenset(product.over), product.guard
    (source, x), *others = sorted(product.factors, key=lambda pair: -pair[1].buffer.size)
    (scales, scale), *more = [pair for pair in others if not taps & pair[1].variables] or [none]
    (matrices, matrix), *rest = [pair for pair in others if taps & pair[1].variables] or [none]
    tested = [test.slack.variables for test in guard]
    points = matrix.variables - taps
    links = [*tested, *(atom.variables for load in (x, scale) for atom, _ in load.offset.terms)]
    if (
        more
        or rest
        or x.dtype != dtype
        or math.prod(extents(product.over)) > MOST_TAPS
        or any(together & points for together in links)
        or any(together & taps for together in tested)
        or any(together & taps and together - taps for together in links)
    ):
        return False

    across: frozenset[Var] = frozenset()
    plane = tuple(axis for axis in axes if axis not in points)
    for linked in _linked(plane, (together for together in links if not together & taps)):
        count = math.prod(extents([*across]))
        if count < ENOUGH_COLUMNS or (count % LANES and count < TASK_CELLS // ENOUGH_COLUMNS):
            across |= linked
    offsets, along = (x.offset, scale.offset, counter(axes)), [a for a in axes if a in points]
    rows = _table([axis for axis in plane if axis not in across], offsets, guard)
    rows[:, :3] += [offset.constant for offset in offsets]
    columns = _table([axis for axis in plane if axis in across], offsets, guard)
    # A last vector is filled up with the last column, which is then written twice.
    vectors = np.minimum(np.arange(ceil_div(len(columns), LANES) * LANES), len(columns) - 1)
    grid = Grid((*along, *product.over), {matrix.buffer.name: computed(matrices)})
    tables = [
        np.ascontiguousarray(table, kind)
        for table, kind in (
            (computed(source), dtype),
            (computed(scales), "float64"),
            (np.broadcast_to(grid.value(matrix), extents(grid.axes)), "float64"),
            (result, dtype),
            (rows, "int64"),
            (columns[vectors].reshape(-1, LANES, 4).transpose(0, 2, 1), "int64"),
            (_table(product.over, [x.offset])[:, 0], "int64"),
            (_table(along, [counter(axes)])[:, 0], "int64"),
        )
    ]
    each = ceil_div(TASK_CELLS * len(rows), result.size)
    counts = len(rows), len(vectors) // LANES, len(tables[-2]), len(tables[-1]), each
    job = np.array(Job(*map(address_of, tables), *counts), np.int64)  # type: ignore[call-arg]
    run_tasks(_library(dtype).address(PREPARE), address_of(job), ceil_div(len(rows), each), threads)
    return True


def prepare_weights(module: Module, memory: Array, threads: int = 1) -> None:
    for slot in module.slots.values():
        if slot.data is None:
            continue
        buffer, place = slot.buffer, view_of(memory, slot.position, slot.buffer)
        cells = np.empty(buffer.shape, buffer.dtype) if buffer.storage else place
        is_native = buffer.size >= FEWEST_CELLS and buffer.dtype == real(buffer.dtype)
        if not is_native or not _prepare(slot.data, cells, buffer.dtype, threads):
            cells[...] = computed(slot.data)
        if buffer.storage:
            place[...] = encoded(cells, buffer.storage)
