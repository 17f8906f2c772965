"""Plans how weights are prepacked: each lazy constant straight into its place in memory.

Passes do not rearrange weights themselves. They leave a `LazyArray`, a formula over other arrays.
NumPy can compute any of those, but slowly, with large temporaries, and not in an exported library.
So a chain of formulas is inlined into one job for the native function of `codegen/llvm/prepack.py`:

    packed[b, c, i] = scaled[16*b + i, c]             ->    load weight[16*b + i, c]
    scaled[o, c] = weight[o, c] * scale[o]                  load scale[16*b + i]
                                                            mul
                                                            store packed[b, c, i]

A job may hold one sum over a few taps, which is Winograd's transform. What does not fit in a job is
computed by an earlier one, into scratch. NumPy computes small arrays, and any formula that the
native function has no operations for. Those become sources, as the graph's own arrays are.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from functools import cache, partial
from typing import cast

import numpy as np

from tinyconv.codegen.llvm.prepack import emit_prepack
from tinyconv.codegen.llvm.prepack_plan import FUNCTIONS, SCRATCH, USUAL_OPERATIONS
from tinyconv.ir.dtypes import FLOATS, ITEM_SIZE, DType, holds, teach_numpy
from tinyconv.ir.evaluate import Array, Grid
from tinyconv.ir.expr import (
    CACHE_LINE,
    Apply,
    Buffer,
    Const,
    Convert,
    Expr,
    Load,
    Select,
    subexpressions,
    substitute,
)
from tinyconv.ir.formula import Axes, Formula, extents
from tinyconv.ir.index import Index, Var, row_major
from tinyconv.ir.lazy_arrays import Data, LazyArray, computed
from tinyconv.ir.module import Module
from tinyconv.ir.sizes import ceil_div
from tinyconv.ir.tapes import derived
from tinyconv.ir.target import Cpu
from tinyconv.runtime.cpu.artefact import Weights
from tinyconv.runtime.cpu.host import host_cpu
from tinyconv.runtime.cpu.jit import cached_object_code
from tinyconv.runtime.cpu.native import load_runtime
from tinyconv.runtime.cpu.prepacking import Prepacking
from tinyconv.runtime.cpu.runtime_code import runtime_code
from tinyconv.runtime.cpu.weight_jobs import JobStage, NamedInstruction, PlanWriter

FEWEST_ELEMENTS = 64  # A smaller array takes less room than the job that would compute it.
# These keep a job's registers and offsets within its frame.
MOST_TAPS = 64
MOST_NODES = 96  # of the formulas that are inlined into one job, with their conditions
LARGEST_MATRIX = 1 << 14  # A plan holds it.

# These functions are computed as others. A truth value is 0 or 1, and `lrint` is then cast.
SYNONYMS = {"where": "if_positive", "lrint": "rint"}

Operands = Mapping[str, Data]


def _is_native(part: Expr) -> bool:
    """Tells whether float64 arithmetic, rounded afterwards, computes this one node exactly."""
    if not holds("float64", part.dtype):
        return False
    if not isinstance(part, Apply):
        return isinstance(part, Load | Const | Select | Convert)
    if part.dtype not in FLOATS and part.function in ("div", "mul"):
        return part.function == "mul" and ITEM_SIZE[part.dtype] <= 2
    return SYNONYMS.get(part.function, part.function) in FUNCTIONS


def _is_transform(formula: Formula) -> bool:
    """Tells whether a sum multiplies a few taps by a small matrix, which other axes index."""
    match formula:
        case Formula(axes, Apply("mul", (weights, Load() as matrix)), taps, "add"):
            is_small = 0 < math.prod(extents(taps)) <= MOST_TAPS and bool(taps)
            is_apart = (weights.variables & matrix.variables).isdisjoint(axes)
            entries = math.prod(extents([*matrix.variables.union(taps)]))
            return is_small and is_apart and entries <= LARGEST_MATRIX
    return False


def _node_count(data: LazyArray) -> int | None:
    """Measures the formula of `data`, or returns None if it is one for NumPy."""
    formula = data.formula
    if math.prod(formula.shape) < FEWEST_ELEMENTS or formula.finish is not None:
        return None
    parts = list(subexpressions(formula.value))
    if not all(map(_is_native, parts)) or (formula.combine and not _is_transform(formula)):
        return None
    count = len(parts) + sum(len(part.guard) for part in parts if isinstance(part, Select))
    return count if count <= MOST_NODES else None


def _bits(values: object) -> list[int]:
    return np.asarray(values, np.float64).ravel().view(np.int64).tolist()


class _Planner:
    """Collects the jobs and the sources of a module."""

    def __init__(self) -> None:
        self.writer = PlanWriter()
        self.sources: list[Array] = []
        self.scratch_bytes = 0
        self._numbers: dict[int, int] = {}  # of the sources, by the id of their data
        self._scratch_used = 0  # by the weight at hand

    def source(self, data: Data, dtype: DType) -> int:
        """Returns the number of the source that holds `data`, which NumPy computes if it must."""
        if id(data) not in self._numbers:
            teach_numpy(dtype)
            self._numbers[id(data)] = len(self.sources)
            # Of weights that may change this is a variable, which each load replaces by its value.
            dense = derived(partial(np.asarray, dtype=dtype, order="C"), data)
            self.sources.append(cast(Array, dense))
        return self._numbers[id(data)]

    def temporary(self, data: LazyArray, dtype: DType) -> int:
        """Adds jobs that compute `data` into scratch, and returns its position there in bytes."""
        buffer, position = Buffer("temporary", data.formula.shape, dtype), self._scratch_used
        self._scratch_used += ceil_div(buffer.bytes, CACHE_LINE) * CACHE_LINE
        self.scratch_bytes = max(self.scratch_bytes, self._scratch_used)
        _Job(self, buffer).add(data, position, in_scratch=True)
        return position

    def add_weight(self, data: Data, buffer: Buffer, position: int) -> None:
        self._scratch_used = 0
        is_dense = buffer.strides == row_major(buffer.shape) and not buffer.storage
        is_source = not isinstance(data, LazyArray) or _node_count(data) is None
        if is_source and is_dense:
            self.writer.add_copy(position, self.source(data, buffer.dtype), buffer.bytes)
        else:
            _Job(self, buffer).add(data, position, in_scratch=False)


class _Job:
    """Translates a chain of formulas into the statements that compute one buffer.

    Each method leaves a value in `register`, and may use those after it. `pending` is the dtype to
    which whatever takes the value will round it, so that it need not be rounded to that before.
    """

    def __init__(self, planner: _Planner, result: Buffer) -> None:
        self.planner, self.result = planner, result
        self.axes = tuple(Var(f"a{n}", size) for n, size in enumerate(result.shape))
        self.taps, self.points = JobStage((), []), JobStage((), [])
        self.statements: list[NamedInstruction] = []  # of the stage at hand
        self.node_count = 0

    def add(self, data: Data, position: int, in_scratch: bool) -> None:
        result = self.result
        whole = Buffer("whole", result.shape, result.dtype)[self.axes]
        self._load(whole, data, 0, result.dtype)
        self._emit(f"store {result.storage or result.dtype}", 0, result[self.axes].offset)
        others = tuple(axis for axis in self.axes if axis not in self.points.axes)
        points = self.points._replace(statements=self.statements)
        self.planner.writer.add_job(in_scratch, position, others, self.taps, points)

    def _emit(
        self, operation: str, register: int, offset: Index | None = None, **rest: int
    ) -> None:
        self.statements.append(NamedInstruction(operation, register, offset, **rest))

    def _round(self, dtype: DType, register: int, pending: DType | None) -> None:
        if dtype not in ("float64", pending):
            self._emit(f"round {dtype}", register)

    def _value(self, value: Expr, operands: Operands, register: int, pending: DType | None) -> None:
        match value:
            case Load(buffer):
                self._load(value, operands[buffer.name], register, pending)
            case Const():
                (bits,) = _bits(Grid((), {}).value(value))
                self._emit("constant", register, argument=bits)
            case Select(guard, then, otherwise):
                for number, condition in enumerate(guard):
                    self._emit("index", register + min(number, 1), condition.slack + 1)
                    if number:
                        self._emit("min", register)
                self._value(then, operands, register + 1, pending)
                self._value(otherwise, operands, register + 2, pending)
                self._emit("if_positive", register)
            case Convert(Index() as position, dtype):
                self._emit("index", register, position)
                self._round(dtype, register, pending)
            case Convert(Expr() as source, dtype):
                self._value(source, operands, register, None)
                self._convert(source.dtype, dtype, register, pending)
            case Apply(function, arguments):
                for number, argument in enumerate(arguments):
                    self._value(argument, operands, register + number, None)
                self._emit(SYNONYMS.get(function, function), register)
                if function == "lrint":
                    self._convert("float64", value.dtype, register, pending)
                elif function in ("add", "sub", "mul", "div", "sqrt", "abs"):
                    self._round(value.dtype, register, pending)

    def _convert(self, old: DType, new: DType, register: int, pending: DType | None) -> None:
        if old in FLOATS and new not in FLOATS:
            self._emit(f"cast {new}", register)
        elif not holds(new, old):
            self._round(new, register, pending)

    def _load(self, load: Load, data: Data, register: int, pending: DType | None) -> None:
        """Inlines the formula of the element that `load` reads, or else reads it from memory."""
        size, start = math.prod(load.buffer.shape), 0
        if not size:  # A select discards it.
            return self._emit("constant", register)
        if not isinstance(data, LazyArray) or (count := _node_count(data)) is None:
            source = self.planner.source(data, load.dtype)
        elif self._inline(load, data, count, register, pending):
            return None
        else:
            source = SCRATCH
            start = self.planner.temporary(data, load.dtype) // ITEM_SIZE[load.dtype]
        offset = load.offset + start if start else load.offset
        operation = f"load {load.dtype}"
        return self._emit(operation, register, offset, source=source, argument=start + size - 1)

    def _inline(
        self, load: Load, data: LazyArray, count: int, register: int, pending: DType | None
    ) -> bool:
        """Computes an element of `data` in this job if it fits. Tells whether it did."""
        formula = data.formula
        if self.node_count + count > MOST_NODES or (formula.combine and self.taps.axes):
            return False
        at = dict(zip(formula.axes, load.indices, strict=True))
        if not formula.combine:
            self.node_count += count
            self._value(substitute(formula.value, at), data.operands, register, pending)
            return True
        taps = {axis: Var(f"tap.{axis.name}", axis.extent) for axis in formula.over}
        value = substitute(formula.value, {**at, **taps})
        weights, matrix = cast(tuple[Expr, Load], value.children)
        points = tuple(axis for axis in self.axes if axis in matrix.variables)
        entry_count = math.prod(extents([*points, *formula.over]))
        if entry_count > LARGEST_MATRIX or not weights.variables.isdisjoint(points):
            return False
        self.node_count += count
        entries = self._add_taps(weights, matrix, data.operands, (*taps.values(),), points)
        self._emit("transform", register, argument=self.planner.writer.record(_bits(entries)))
        self._round(value.dtype, register, pending)
        return True

    def _add_taps(
        self, weights: Expr, matrix: Load, operands: Operands, taps: Axes, points: Axes
    ) -> Array:
        """Makes `weights` the job's stage for taps. Returns the matrix, by points and taps."""
        for_points, self.statements = self.statements, []
        self.taps, self.points = JobStage(taps, self.statements), JobStage(points, [])
        # A scaled weight is rounded only once, after the transform.
        self._value(weights, operands, 0, "float32" if weights.dtype == "float32" else None)
        self.statements = for_points
        name = matrix.buffer.name
        grid = Grid(points + taps, {name: computed(operands[name])})
        return np.broadcast_to(grid.value(matrix), extents(grid.axes))


def plan_prepacking(module: Module) -> Prepacking:
    """Returns the plan that computes every constant of `module`, on any processor."""
    planner = _Planner()
    for slot in module.slots.values():
        if slot.data is not None and slot.buffer.size:
            planner.add_weight(slot.data, slot.buffer, slot.position)
    operations = tuple(planner.writer.operations[len(USUAL_OPERATIONS) :])
    return Prepacking(planner.writer.finish(), planner.sources, planner.scratch_bytes, operations)


def stored_weights(module: Module, cpu: Cpu) -> Weights:
    """Returns a module's weights at their own size, with code for `cpu` that prepacks them."""
    prepacking = plan_prepacking(module)
    return Weights(prepacking, _prepacker(prepacking.operations, cpu))


@cache
def _prepacker(operations: tuple[str, ...], cpu: Cpu) -> bytes:
    return cached_object_code(emit_prepack(operations), cpu)


def prepack_weights(module: Module, memory: Array, threads: int = 1) -> None:
    """Computes every constant of `module` into `memory`, its `weight_bytes` zeroed bytes."""
    host = host_cpu()
    stored_weights(module, host).prepack(memory, load_runtime(runtime_code(host)).pool(threads))
