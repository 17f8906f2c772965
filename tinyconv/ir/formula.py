"""Formulas: what an op computes, as an expression for each element of its result.

A formula is like the definition of a Halide `Func` or a TVM `compute`. This is a 1-d convolution:

    [n, o, w] += x[n, c, w + k] * weight[o, c, k] for c < 2, k < 3

Fusion, gradients and lowering to loops all work from formulas, so an op needs no rule for each.
"""

from __future__ import annotations

from collections.abc import Sequence

from tinyconv.ir.dtypes import Combiner, DType
from tinyconv.ir.expr import Buffer, Expr, Load, Select, loads
from tinyconv.ir.frozen import cached_property, frozen
from tinyconv.ir.index import Guard, Index, Var, flatten, index, row_major
from tinyconv.ir.names import Namer

Axes = tuple[Var, ...]


@frozen
class Formula:
    """The definition `result[axes] = value`, or a reduction of `value` over the axes `over`.

    A reduction may have an epilogue, `finish`, which is an expression of `total(dtype)`: it adds a
    bias, say, or divides by a count.
    """

    axes: Axes  # one for each axis of the result
    value: Expr  # It loads from buffers that are named after the op's operands.
    over: Axes = ()  # the reduction axes
    combine: Combiner | None = None  # how terms are reduced; None if it is no reduction
    finish: Expr | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return extents(self.axes)

    @property
    def term(self) -> tuple[Guard, Expr]:
        """The guard under which a step of a reduction contributes, and what it contributes.

        A padded convolution's value is a select: the product in bounds, and otherwise 0.
        """
        if isinstance(self.value, Select):
            return self.value.guard, self.value.then
        return (), self.value

    @cached_property
    def _loads_by_operand(self) -> dict[str, list[Load]]:
        by_operand: dict[str, list[Load]] = {}
        for load in loads(self.value):
            by_operand.setdefault(load.buffer.name, []).append(load)
        return by_operand

    def reads(self, operand: str) -> list[Load]:
        """Returns the loads of an operand in `value`. Those in `finish` are not included."""
        return self._loads_by_operand.get(operand, [])

    def is_pointwise_in(self, operand: str) -> bool:
        """Returns whether each element reads no element of `operand` but the one at its place."""
        if self.combine:
            return False
        identity = tuple(map(index, self.axes))
        return all(
            load.buffer.shape == self.shape and load.indices == identity
            for load in self.reads(operand)
        )


def total(dtype: DType) -> Load:
    """Returns the placeholder for the reduced value in a formula's `finish`."""
    return Buffer("total", (), dtype)[()]


def new_axis(stem: str, extent: int, beside: Sequence[Var]) -> Var:
    """Makes an axis that is distinct from those `beside` it, whatever a user has called them."""
    return Var(Namer({axis.name for axis in beside})(stem), extent)


def extents(axes: Sequence[Var]) -> tuple[int, ...]:
    return tuple(axis.extent for axis in axes)


def counter(axes: Sequence[Var]) -> Index:
    """Returns the index that counts the steps of nested loops over `axes`, outermost first."""
    return flatten(axes, row_major(extents(axes)))


def spatial_axes(shape: Sequence[int], prefix: str = "") -> Axes:
    """Returns axes named (w), (h, w) or (d, h, w), and from rank 4 on (s0, s1, ...).

    Each name starts with `prefix`: a kernel's axes are `kh` and `kw`.
    """
    rank = len(shape)
    names = ["d", "h", "w"][3 - rank :] if rank <= 3 else [f"s{axis}" for axis in range(rank)]
    return tuple(Var(prefix + name, size) for name, size in zip(names, shape, strict=True))


def tensor_axes(shape: Sequence[int]) -> Axes:
    """Returns axes named n, c and then as by `spatial_axes`. A vector's only axis is c."""
    if len(shape) < 2:
        return tuple(Var("c", size) for size in shape)
    return Var("n", shape[0]), Var("c", shape[1]), *spatial_axes(shape[2:])
