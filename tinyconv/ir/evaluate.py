"""Evaluates formulas with NumPy, for constant folding and for running a graph between passes.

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
from tinyconv.ir.index import Guard, Index, Lookup, Var, flatten, index, within
from tinyconv.ir.scalar_functions import SCALAR_FUNCTIONS

Array = NDArray[Any]


def converted(values: Array, dtype: DType) -> Array:
    """Casts an array by the rules of `ops.Cast`, which define what NumPy leaves undefined."""
    if dtype in HALVES:
        return values.astype("float32").astype(dtype)
    if dtype in FLOATS or dtype == "bool" or values.dtype.name not in FLOATS:
        return values.astype(dtype)
    wide = saturating_dtype(dtype)
    low, high = limits(wide)
    values = np.nan_to_num(values.astype("float64"))
    if wide == "uint64" and (is_negative := values < 0).any():
        below, above = converted(values, "int64"), converted(np.maximum(values, 0), wide)
        return np.where(is_negative, below.astype(wide), above)
    fits = values < float(high + 1)  # A float64 holds that power of two, but not `high` itself.
    inside = np.where(fits, np.maximum(values, low), 0).astype(wide)
    return np.where(fits, inside, np.array(high, wide)).astype(dtype)


def _constant(value: float, dtype: DType) -> float:
    return value if dtype in FLOATS else nearest_integer(value, dtype)


# A reduction whose terms would fill a larger array is taken one slice at a time.
LARGEST_GRID = 1 << 24


class Grid:
    """Evaluates indices, guards and expressions at every point of some axes."""

    def __init__(self, axes: Axes, operands: Mapping[str, Array]) -> None:
        self.axes, self.operands = axes, operands
        self.unit = (1,) * len(axes)  # the shape of what depends on no axis

    def shape(self, variables: frozenset[Var]) -> tuple[int, ...]:
        """Returns the shape of an array that varies only along the axes `variables`."""
        return tuple(axis.extent if axis in variables else 1 for axis in self.axes)

    def index(self, index: Index) -> Array:
        """Returns the value of an index at every point."""
        result = np.full(self.unit, index.constant)
        for atom, factor in index.terms:
            if isinstance(atom, Var):
                values = np.arange(atom.extent).reshape(self.shape(atom.variables))
            elif isinstance(atom, Lookup):
                values = atom.table.at(self.index(atom.position))
            else:
                divide = np.remainder if atom.remainder else np.floor_divide
                values = divide(self.index(atom.dividend), atom.divisor)
            result = result + factor * values
        return result

    def holds(self, guard: Guard) -> Array:
        """Returns where a guard holds."""
        tests = (self.index(condition.slack) >= 0 for condition in guard)
        return reduce(np.logical_and, tests, np.full(self.unit, True))

    def value(self, expr: Expr) -> Array:
        """Returns the value of an expression at every point. A select evaluates both its sides."""
        match expr:
            case Const(value, dtype):
                return np.full(self.unit, _constant(value, dtype), dtype)
            case Load():
                return self.load(expr)
            case IndirectLoad():
                return self.gather(expr)
            case Apply(function, arguments):
                return np.asarray(SCALAR_FUNCTIONS[function].numpy(*map(self.value, arguments)))
            case Select(guard, then, otherwise):
                return np.where(self.holds(guard), self.value(then), self.value(otherwise))
            case Convert(source, dtype):
                values = self.index(source) if isinstance(source, Index) else self.value(source)
                return converted(values, dtype)
        raise TypeError(f"a formula cannot hold {type(expr).__name__}")

    def gather(self, gather: IndirectLoad) -> Array:
        """Reads at computed indices. A checked load raises if one of them is out of range."""
        array = self.operands[gather.buffer.name]
        indices = [self.value(i) if isinstance(i, Expr) else self.index(i) for i in gather.indices]
        inside = tuple(
            np.clip(at, 0, size - 1) for at, size in zip(indices, array.shape, strict=True)
        )
        if gather.checked and not all(map(np.array_equal, indices, inside)):
            raise InputError(f"an index is out of range for the shape {array.shape}")
        return np.asarray(array[inside])

    def load(self, load: Load) -> Array:
        """Reads an operand at every point, as a view if that is possible."""
        array = self.operands[load.buffer.name]
        if array.shape == extents(self.axes) and load.indices == tuple(map(index, self.axes)):
            return np.asarray(array)
        offset = flatten(load.indices, array.strides)
        strides = [offset.stride(axis) for axis in self.axes]
        if None in strides or within(load.indices, array.shape):
            # Clipping only touches elements that an enclosing select discards.
            pairs = zip(load.indices, array.shape, strict=True)
            return np.asarray(array[tuple(np.clip(self.index(i), 0, n - 1) for i, n in pairs)])
        # The indices are affine and in range, so a strided view reads them with no copy.
        origin = load.at(dict.fromkeys(self.axes, 0))
        corner: Any = (*(slice(i.constant, None) for i in origin.indices), ...)
        first = array[corner]
        steps = [stride or 0 for stride in strides]
        return np.lib.stride_tricks.as_strided(first, self.shape(load.variables), steps)


def evaluate(formula: Formula, operands: Mapping[str, Array]) -> Array:
    """Computes a formula, given an array for each buffer that it reads. It may return a view."""
    with np.errstate(all="ignore"):
        if not formula.combine:
            result = Grid(formula.axes, operands).value(formula.value)
        else:
            result = _reduce(formula, operands).astype(formula.value.dtype, copy=False)
        if formula.finish is not None:
            result = _FinishingGrid(formula.axes, operands, result).value(formula.finish)
    return np.broadcast_to(result, formula.shape)


class _FinishingGrid(Grid):
    """Evaluates a reduction's `finish`, in which a load of `total` reads the combined terms."""

    def __init__(self, axes: Axes, operands: Mapping[str, Array], sums: Array) -> None:
        super().__init__(axes, operands)
        self.sums = sums

    def load(self, load: Load) -> Array:
        return self.sums if load == total(load.dtype) else super().load(load)


def _reduce(formula: Formula, operands: Mapping[str, Array]) -> Array:
    """Combines a reduction's terms. Sums run in float64, so that a folded constant rounds once."""
    assert formula.combine
    guard, term = formula.term
    dtype = formula.value.dtype
    # The two factors of a product stay apart, so that einsum never holds all the terms at once.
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
    kept = range(len(formula.axes))
    dropped = range(len(formula.axes), len(grid.axes))
    shapes = [grid.shape(factor.variables | set(formula.over)) for factor in factors]
    arrays = [np.broadcast_to(grid.value(f), s) for f, s in zip(factors, shapes, strict=True)]
    if formula.combine == "max":
        return np.asarray(arrays[0].max(tuple(dropped), initial=_constant(IDENTITY["max"], dtype)))
    if formula.combine == "mul":
        return np.asarray(arrays[0].prod(tuple(dropped), "float64" if dtype in FLOATS else dtype))
    labelled: list[Any] = []  # einsum takes each array, and then the numbers of its axes
    for array in arrays:
        labels = [axis for axis, size in enumerate(array.shape) if size != 1]
        labelled += [array.squeeze().astype("float64" if dtype in FLOATS else dtype), labels]
    shape = np.broadcast_shapes(*shapes)[: len(kept)]
    result = np.einsum(*labelled, [axis for axis in kept if shape[axis] != 1], optimize=True)
    return np.reshape(result, shape)
