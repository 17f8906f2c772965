"""Writes the words of a plan for prepacking: a job's programs, its loops and its offsets.

`codegen/llvm/prepack_plan.py` describes the format, and `weights.py` says what each job computes.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np

from tinyconv.codegen.llvm.prepack_plan import (
    COPIED_BYTES,
    FRAME_WORDS,
    LANES,
    USUAL_OPERATIONS,
    Instruction,
    Job,
    OffsetTerm,
)
from tinyconv.ir.evaluate import Array
from tinyconv.ir.formula import Axes, extents
from tinyconv.ir.index import Atom, Division, Index, Var
from tinyconv.ir.sizes import ceil_div

FEWEST_COLUMNS = 64  # Fewer do not repay the work for each row.
ENOUGH_COLUMNS = 512  # More only leave fewer rows to repay the work for each column.
TASK_ELEMENTS = 1 << 18  # of the result, for each task of the thread pool


class NamedInstruction(NamedTuple):
    """An `Instruction` whose operation still has its name, and whose offset is still an index."""

    operation: str
    register: int
    offset: Index | None = None
    source: int = 0
    argument: int = 0


class JobStage(NamedTuple):
    """The statements that run for each value of `axes`, which are the taps or the points."""

    axes: Axes
    statements: Sequence[NamedInstruction]


class _Digit(NamedTuple):
    """A loop of `extent` steps, each of which adds `stride` to `axis`."""

    axis: Var
    extent: int
    stride: int = 1


# For each axis, its value as terms of the number of a step or a column.
_Counter = dict[Var, list[OffsetTerm]]


def _counter(digits: Sequence[_Digit]) -> _Counter:
    counter: _Counter = defaultdict(list)
    inside = 1
    for axis, extent, stride in reversed(digits):
        counter[axis].append(OffsetTerm(stride, 0, inside, extent))
        inside *= extent
    return counter


def _counts(offset: Index, counter: _Counter) -> bool:
    """Tells whether an offset goes up by one from each of a counter's numbers to the next."""
    return all(offset.stride(axis) == term.divisor for axis, (term,) in counter.items())


def _whole(axes: Iterable[Var]) -> list[_Digit]:
    return [_Digit(axis, axis.extent) for axis in axes]


def _rows_and_columns(axes: Axes, offsets: Iterable[Index]) -> tuple[list[_Digit], list[_Digit]]:
    """Divides some axes into outer ones for rows and inner ones for columns.

    Those that meet in a term such as `(a + b) // 4` stay together, so that every offset is a sum of
    two parts. If they meet a tap or a point there, they are rows.
    """
    coupled: dict[Var, frozenset[Var]] = {}
    for atom in {atom for offset in offsets for atom, _ in offset.terms}:
        if not isinstance(atom, Var):
            joined = atom.variables.union(*(coupled.get(axis, ()) for axis in atom.variables))
            coupled |= dict.fromkeys(joined, joined)
    in_columns = dict.fromkeys(axes, 1)  # each axis's extent there
    for axis in reversed(axes):
        count = math.prod(in_columns.values())
        room = ENOUGH_COLUMNS // count
        if axis in coupled:
            if count < FEWEST_COLUMNS and coupled[axis] <= in_columns.keys():
                in_columns |= {member: member.extent for member in coupled[axis]}
        elif room:
            part = next(n for n in range(min(room, axis.extent), 0, -1) if axis.extent % n == 0)
            in_columns[axis] = part if count * part >= FEWEST_COLUMNS else axis.extent
    rows = [_Digit(axis, axis.extent // n, n) for axis, n in in_columns.items() if n < axis.extent]
    return rows, [_Digit(axis, n) for axis, n in in_columns.items() if n > 1]


class PlanWriter:
    """Collects the words of a plan. Equal records are written once, since layers repeat."""

    def __init__(self) -> None:
        self.operations = list(USUAL_OPERATIONS)
        self._words = [0, 0]
        self._positions: dict[tuple[int, ...], int] = {}
        self._jobs: list[Job] = []

    def record(self, words: Iterable[int]) -> int:
        """Writes some words, and returns their position."""
        key = tuple(words)
        if key not in self._positions:
            self._positions[key] = len(self._words)
            self._words += key
        return self._positions[key]

    def finish(self) -> Array:
        self._words[:2] = self.record(chain(*self._jobs)), len(self._jobs)
        return np.array(self._words, np.int64)

    def _sum(self, constant: int, terms: Iterable[tuple[Atom, int]], counter: _Counter) -> int:
        """Writes the sum of a constant and of those terms whose axes `counter` has."""
        written: list[OffsetTerm] = []
        for atom, factor in terms:
            if not atom.variables <= counter.keys():
                continue
            if isinstance(atom, Var):
                written += [OffsetTerm(factor * term.factor, *term[1:]) for term in counter[atom]]
                continue
            inner = atom.dividend if isinstance(atom, Division) else atom.position
            low, high = inner.bounds
            if not isinstance(atom, Division):
                table = self.record(atom.table.at(np.arange(low, high + 1)).tolist())
                term = OffsetTerm(factor, 0, 1, high - low + 1, table)
            elif atom.remainder:
                low -= low % atom.divisor
                term = OffsetTerm(factor, 0, 1, atom.divisor)
            else:
                low -= low % atom.divisor
                constant += low // atom.divisor * factor
                term = OffsetTerm(factor, 0, atom.divisor, high - low + 1)
            # Counted from `low`, the inner sum is never negative.
            written.append(
                term._replace(inner=self._sum(inner.constant - low, inner.terms, counter))
            )
        return self.record(chain((constant, len(written)), *written))

    def _code(self, operation: str) -> int:
        if operation not in self.operations:
            self.operations.append(operation)
        return self.operations.index(operation)

    def add_copy(self, result: int, source: int, size: int) -> None:
        """Adds a job that copies `size` bytes to the position `result` among the weights."""
        program = self.record(Instruction(self._code("copy"), 0, source=source, argument=size))
        steps = ceil_div(size, COPIED_BYTES)
        self._jobs.append(Job(False, result, steps, steps, 1, 1, LANES, 1, program, 1))

    def add_job(
        self, in_scratch: bool, result: int, axes: Axes, taps: JobStage, points: JobStage
    ) -> None:
        """Adds a job that runs the two stages for each value of `axes`. It ends with its store."""
        statements = [*taps.statements, *points.statements]
        offsets = [s.offset for s in statements if s.offset is not None]
        rows, columns = _rows_and_columns(axes, offsets)
        by_column = _counter(columns)
        column_parts: list[int] = []

        def program(stage: JobStage) -> tuple[int, int, int]:
            by_step = _counter(rows + _whole(stage.axes))
            words: list[int] = []
            for operation, register, offset, source, argument in stage.statements:
                parts = 0, 0
                if offset is not None:
                    column_part = self._sum(0, offset.terms, by_column)
                    if column_part not in column_parts:
                        column_parts.append(column_part)
                    step_part = self._sum(offset.constant, offset.terms, by_step)
                    parts = column_parts.index(column_part), step_part
                words += Instruction(self._code(operation), register, *parts, source, argument)
            count = math.prod(extents(stage.axes)) if words else 0
            return count, self.record(words), len(stage.statements)

        for_taps, for_points = program(taps), program(points)
        row_count = math.prod(digit.extent for digit in rows)
        column_count = math.prod(digit.extent for digit in columns)
        in_frame = len(column_parts) + for_taps[0] + max(s.register for s in statements) + 1
        width = min(ENOUGH_COLUMNS, FRAME_WORDS // in_frame // LANES * LANES)
        rows_per_task = ceil_div(TASK_ELEMENTS, min(width, column_count) * for_points[0])
        tasks = ceil_div(row_count, rows_per_task) * ceil_div(column_count, width)
        is_dense = column_count % LANES == 0 and _counts(offsets[-1], by_column)
        loops = tasks, row_count, rows_per_task, column_count, width
        parts = self.record(column_parts), len(column_parts)
        self._jobs.append(Job(in_scratch, result, *loops, *for_points, *for_taps, *parts, is_dense))
