"""What an op computes, as an expression for each element of its result."""

from __future__ import annotations

from collections.abc import Sequence

from tinyconv.ir.dtypes import Combiner, DType
from tinyconv.ir.expr import Buffer, Expr, Load, Select, loads
from tinyconv.ir.frozen import cached_property, frozen
from tinyconv.ir.index import Guard, Index, Var, flatten, index, row_major

Axes = tuple[Var, ...]


@frozen
class Formula:
    """`result[axes] = value`, combined over the axes `over` if `combine` is set.

    A reduction may end with `finish`, an expression of `total(dtype)`: a bias, or a divisor.
    """

    axes: Axes
    value: Expr
    over: Axes = ()
    combine: Combiner | None = None
    finish: Expr | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return extents(self.axes)

    @property
    def term(self) -> tuple[Guard, Expr]:
        """Where a reduction has a term at all, and that term."""
        if isinstance(self.value, Select):
            return self.value.guard, self.value.then
        return (), self.value

    @cached_property
    def _reads(self) -> dict[str, list[Load]]:
        found: dict[str, list[Load]] = {}
        for load in loads(self.value):
            found.setdefault(load.buffer.name, []).append(load)
        return found

    def reads(self, operand: str) -> list[Load]:
        return self._reads.get(operand, [])

    def is_pointwise_in(self, operand: str) -> bool:
        """Whether each element depends on the same element of `operand`, and on no other."""
        same = (self.shape, tuple(map(index, self.axes)))
        reads = self.reads(operand)
        return not self.combine and all((r.buffer.shape, r.indices) == same for r in reads)


def total(dtype: DType) -> Load:
    """The combined terms, as a formula's `finish` refers to them."""
    return Buffer("total", (), dtype)[()]


def extents(axes: Sequence[Var]) -> tuple[int, ...]:
    return tuple(axis.extent for axis in axes)


def counter(axes: Sequence[Var]) -> Index:
    """Counts the steps of nested loops over `axes`, outermost first."""
    return flatten(axes, row_major(extents(axes)))


def spatial_axes(shape: Sequence[int], prefix: str = "") -> Axes:
    """Axes named d, h and w from the last one back: `kh` and `kw` with the prefix "k"."""
    names = "dhw"[3 - len(shape) :] if len(shape) <= 3 else [f"s{i}" for i in range(len(shape))]
    return tuple(Var(prefix + name, size) for name, size in zip(names, shape, strict=True))


def tensor_axes(shape: Sequence[int]) -> Axes:
    """Axes named n, c and then by `spatial_axes`."""
    if len(shape) < 2:
        return tuple(Var("c", size) for size in shape)
    return Var("n", shape[0]), Var("c", shape[1]), *spatial_axes(shape[2:])
