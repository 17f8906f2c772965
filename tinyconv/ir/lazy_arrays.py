"""Weights that are made from parameters, kept as the way to make them.

Passes scale, transform and pack a weight by adding to its recipe, and never read its values. So no
stage holds a copy of it, and a compiled program serves any weights of the same shapes.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from tinyconv.ir.evaluate import Array, evaluate
from tinyconv.ir.expr import select
from tinyconv.ir.formula import Formula
from tinyconv.ir.index import Var, index, within
from tinyconv.ir.types import Layout, TensorType


@dataclass(frozen=True, eq=False)
class LazyArray:
    formula: Formula
    operands: Mapping[str, Data]  # by the names of the formula's buffers


Data = Array | LazyArray


def computed(data: Data) -> Array:
    """With NumPy. A compiled program prepares its weights in native code instead."""
    if not isinstance(data, LazyArray):
        return data
    return evaluate(data.formula, {name: computed(x) for name, x in data.operands.items()})


def source_arrays(data: Data) -> Iterator[Array]:
    if isinstance(data, LazyArray):
        for operand in data.operands.values():
            yield from source_arrays(operand)
    else:
        yield data


def as_stored(data: Data, type_: TensorType) -> Data:
    """A logical array as it lies in memory, with zeros to fill up a last block."""
    layout = type_.layout
    if layout == Layout.plain(len(type_.shape)):
        return data
    axes = tuple(Var(f"a{n}", size) for n, size in enumerate(layout.shape(type_.shape)))
    outer = list(axes)
    in_block = outer.pop(-1 - layout.inner) if layout.block else 0
    at = [index(outer[layout.order.index(dim)]) for dim in range(len(type_.shape))]
    if layout.block:
        at[layout.block[0]] = at[layout.block[0]] * layout.block[1] + in_block
    cell = select(within(at, type_.shape), type_.logical("x")[tuple(at)], 0.0)
    return LazyArray(Formula(axes, cell), {"x": data})
