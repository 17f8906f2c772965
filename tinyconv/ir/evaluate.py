"""NumPy evaluation of formulas, for constant folding and for running a graph between passes.

Every expression becomes an array with one dimension for each axis of the formula, of length 1
where it does not depend on that axis, and broadcasting does the rest.
"""

import math
from collections.abc import Mapping
from functools import reduce
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tinyconv.errors import InputError
from tinyconv.ir.dtypes import (
    FLOATS,
    HALVES,
    IDENTITY,
    DType,
    limits,
    nearest_integer,
    saturating_dtype,
)
from tinyconv.ir.expr import (
    Apply,
    Const,
    Convert,
    Expr,
    IndirectLoad,
    Load,
    Select,
    select,
    substitute,
)
from tinyconv.ir.formula import Axes, Formula, extents, total
from tinyconv.ir.index import Guard, Index, Lookup, Var, flatten, within
from tinyconv.ir.scalar_functions import SCALAR_FUNCTIONS

Array = NDArray[Any]


def converted(values: Array, dtype: DType) -> Array:
    """As `ops.Cast` defines it."""
    if dtype in HALVES:
        return values.astype("float32").astype(dtype)
    if dtype in FLOATS or dtype == "bool" or values.dtype.name not in FLOATS:
        return values.astype(dtype)
    wide = saturating_dtype(dtype)
    (low, high), values = limits(wide), np.nan_to_num(values.astype("float64"))
    inside = np.where(values < -low, np.maximum(values, low), 0).astype(wide)
    return np.where(values < -low, inside, high).astype(dtype)


def _constant(value: float, dtype: DType) -> float:
    return value if dtype in FLOATS else nearest_integer(value, dtype)


FUNCTIONS = SCALAR_FUNCTIONS  # TEMPORARY

# A reduction whose terms would fill a larger array is taken one slice at a time.
LARGEST_GRID = 1 << 24


class Grid:
    """Evaluates indices, guards and expressions at every point of some axes."""

    def __init__(self, axes: Axes, operands: Mapping[str, Array]) -> None:
        self.axes, self.operands = axes, operands
        self.unit = (1,) * len(axes)

    def shape(self, variables: frozenset[Var]) -> tuple[int, ...]:
        return tuple(axis.extent if axis in variables else 1 for axis in self.axes)

    def index(self, index: Index) -> Array:
        result = np.full(self.unit, index.constant)
        for atom, factor in index.terms:
            if isinstance(atom, Var):
                values = np.arange(atom.extent).reshape(self.shape(atom.variables))
            elif isinstance(atom, Lookup):
                values = atom.table.at(self.index(atom.position))
            else:
                values = np.divmod(self.index(atom.dividend), atom.divisor)[atom.remainder]
            result = result + factor * values
        return result

    def holds(self, guard: Guard) -> Array:
        tests = (self.index(condition.slack) >= 0 for condition in guard)
        return reduce(np.logical_and, tests, np.full(self.unit, True))

    def value(self, expr: Expr) -> Array:
        match expr:
            case Const(value, dtype):
                return np.full(self.unit, _constant(value, dtype), dtype)
            case Load():
                return self.load(expr)
            case IndirectLoad():
                return self.gather(expr)
            case Apply(function, arguments):
                return SCALAR_FUNCTIONS[function].numpy(*map(self.value, arguments))
            case Select(guard, then, otherwise):
                return np.where(self.holds(guard), self.value(then), self.value(otherwise))
            case Convert(source, dtype):
                values = self.index(source) if isinstance(source, Index) else self.value(source)
                return converted(values, dtype)
        raise TypeError(f"a formula cannot hold {type(expr).__name__}")

    def gather(self, gather: IndirectLoad) -> Array:
        array = self.operands[gather.buffer.name]
        given = [self.value(i) if isinstance(i, Expr) else self.index(i) for i in gather.indices]
        inside = tuple(
            np.clip(at, 0, size - 1) for at, size in zip(given, array.shape, strict=True)
        )
        if gather.checked and not all(map(np.array_equal, given, inside)):
            raise InputError(f"an index is out of range for the shape {array.shape}")
        return np.asarray(array[inside])

    def load(self, load: Load) -> Array:
        array = self.operands[load.buffer.name]
        offset = flatten(load.indices, array.strides)
        strides = [offset.stride(axis) for axis in self.axes]
        if None in strides or within(load.indices, array.shape):
            # Clipping only touches elements that an enclosing select discards.
            pairs = zip(load.indices, array.shape, strict=True)
            return np.asarray(array[tuple(np.clip(self.index(i), 0, n - 1) for i, n in pairs)])
        origin = load.at(dict.fromkeys(self.axes, 0))
        corner: Any = (*(slice(i.constant, None) for i in origin.indices), ...)
        first = array[corner]
        steps = [stride or 0 for stride in strides]
        return np.lib.stride_tricks.as_strided(first, self.shape(load.variables), steps)


def evaluate(formula: Formula, operands: Mapping[str, Array]) -> Array:
    """The formula's result, given an array for each buffer that it reads. It may be a view."""
    with np.errstate(all="ignore"):
        if not formula.combine:
            result = Grid(formula.axes, operands).value(formula.value)
        else:
            result = _reduce(formula, operands).astype(formula.value.dtype, copy=False)
        if formula.finish is not None:
            finish = formula.finish
            result = _Finishing(formula.axes, operands, result).value(finish)
    return np.broadcast_to(result, formula.shape)


class _Finishing(Grid):
    def __init__(self, axes: Axes, operands: Mapping[str, Array], sums: Array) -> None:
        super().__init__(axes, operands)
        self.sums = sums

    def load(self, load: Load) -> Array:
        return self.sums if load == total(load.dtype) else super().load(load)


def _reduce(formula: Formula, operands: Mapping[str, Array]) -> Array:
    """Sums run in float64, so that a folded constant is rounded once."""
    assert formula.combine
    (guard, term), dtype = formula.term, formula.value.dtype
    factors = [formula.value]
    if formula.combine == "add" and isinstance(term, Apply) and term.function == "mul":
        factors = [select(guard, term.arguments[0], 0.0), term.arguments[1]]

    largest = max(math.prod(extents(list(factor.variables))) for factor in factors)
    if largest > LARGEST_GRID and formula.over:
        sliced, *rest = sorted(formula.over, key=lambda axis: axis.extent)
        values = (substitute(formula.value, {sliced: step}) for step in range(sliced.extent))
        slices = (Formula(formula.axes, value, tuple(rest), formula.combine) for value in values)
        combine = SCALAR_FUNCTIONS[formula.combine].numpy
        return reduce(combine, (_reduce(part, operands) for part in slices))

    grid = Grid(formula.axes + formula.over, operands)
    kept, dropped = range(len(formula.axes)), range(len(formula.axes), len(grid.axes))
    shapes = [grid.shape(factor.variables | set(formula.over)) for factor in factors]
    arrays = [np.broadcast_to(grid.value(f), s) for f, s in zip(factors, shapes, strict=True)]
    if formula.combine == "max":
        return np.asarray(arrays[0].max(tuple(dropped), initial=_constant(IDENTITY["max"], dtype)))
    labelled: list[Any] = []
    for array in arrays:
        labels = [axis for axis, size in enumerate(array.shape) if size != 1]
        labelled += [array.squeeze().astype("float64" if dtype in FLOATS else dtype), labels]
    shape = np.broadcast_shapes(*shapes)[: len(kept)]
    result = np.einsum(*labelled, [axis for axis in kept if shape[axis] != 1], optimize=True)
    return np.reshape(result, shape)
