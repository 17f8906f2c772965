"""Defines lazy arrays, which are formulas over other arrays and are computed only when needed.

Passes scale, transform and prepack a weight by wrapping it in one more formula, and never read its
values. So no stage holds a copy of it, and compiled code serves any weights of the same shapes.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, cast

import numpy as np

from tinyconv.ir.dtypes import DType
from tinyconv.ir.evaluate import Array, evaluate
from tinyconv.ir.expr import select
from tinyconv.ir.formula import Formula
from tinyconv.ir.index import Var, index, within
from tinyconv.ir.types import Layout, TensorType


@dataclass(frozen=True, eq=False)
class LazyArray:
    """The array that `formula` would compute from `operands`."""

    formula: Formula
    operands: Mapping[str, Data]  # by the names of the formula's buffers


@dataclass(frozen=True, eq=False)
class Placeholder:
    """Stands for an array whose elements may differ each time that the program is loaded."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    def read(self) -> Array:
        """Returns its present elements, and so ties the code to them. `tapes.py` says how."""
        raise NotImplementedError


Data = Array | LazyArray | Placeholder


def computed(data: Data, read: Callable[[Placeholder], Array] | None = None) -> Array:
    """Computes an array with NumPy. A compiled program prepacks in native code instead.

    `read` gives the elements of any placeholder.
    """
    if isinstance(data, Placeholder):
        return read(data) if read else data.read()
    if not isinstance(data, LazyArray):
        return data
    return evaluate(data.formula, {name: computed(x, read) for name, x in data.operands.items()})


def type_of_data(data: Data) -> TensorType:
    if isinstance(data, LazyArray):
        return TensorType.plain(data.formula.shape, data.formula.value.dtype)
    return TensorType.plain(data.shape, cast(DType, data.dtype.name))


def formulas_of(data: Data) -> Iterator[Formula]:
    """Yields the formulas by which `data` is computed, once for each use."""
    if isinstance(data, LazyArray):
        yield data.formula
        for operand in data.operands.values():
            yield from formulas_of(operand)


def source_arrays(data: Data) -> Iterator[Array | Placeholder]:
    """Yields the real arrays and the placeholders from which `data` is computed."""
    if isinstance(data, LazyArray):
        for operand in data.operands.values():
            yield from source_arrays(operand)
    else:
        yield data


def as_stored(data: Data, type_: TensorType) -> Data:
    """Lazily rearranges an array from its logical shape into the layout of `type_`.

    A blocked layout's last block is filled up with zeros.
    """
    layout = type_.layout
    if layout == Layout.plain(len(type_.shape)):
        return data
    axes = tuple(Var(f"a{n}", size) for n, size in enumerate(layout.shape(type_.shape)))
    outer = list(axes)
    in_block = outer.pop(-1 - layout.inner) if layout.block else 0
    at = [index(outer[layout.order.index(dim)]) for dim in range(len(type_.shape))]
    if layout.block:
        blocked_dim, block_size = layout.block
        at[blocked_dim] = at[blocked_dim] * block_size + in_block
    element = select(within(at, type_.shape), type_.logical("x")[tuple(at)], 0.0)
    return LazyArray(Formula(axes, element), {"x": data})
