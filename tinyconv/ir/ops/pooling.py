"""Defines the reductions over windows, which are pools, and those over whole axes."""

from __future__ import annotations

import math
from functools import reduce
from typing import Literal

from tinyconv.ir.dtypes import IDENTITY, Combiner
from tinyconv.ir.expr import Buffer, Const, Convert, Expr, Load, apply, select
from tinyconv.ir.formula import Axes, Formula, spatial_axes, tensor_axes, total
from tinyconv.ir.frozen import frozen
from tinyconv.ir.index import Var, flatten, row_major, within
from tinyconv.ir.ops.base import Op
from tinyconv.ir.ops.convolution import check_filled, spans
from tinyconv.ir.ops.elementwise import read_broadcast
from tinyconv.ir.ops.requirements import all_equal, require
from tinyconv.ir.sizes import can_prove, ceil_div, smaller
from tinyconv.ir.types import Shape, TensorType

__all__ = ["AdaptivePool", "AvgPool", "MaxPool", "MaxPoolIndices", "Reduce"]

COMBINERS: dict[str, Combiner] = {"sum": "add", "mean": "add", "prod": "mul", "amax": "max"}


@frozen
class Pool(Op):
    """The base class of the pools with a sliding window over (batch, channels, *size)."""

    kernel_size: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    ceil_mode: bool = False

    is_windowed = True
    uses_length_only_at_edge = True

    def shape(self, *shapes: Shape) -> Shape:
        (x,) = shapes
        require(
            all(2 * pad <= k for pad, k in zip(self.padding, self.kernel_size, strict=True)),
            f"padding {self.padding} must be at most half of the kernel {self.kernel_size}",
        )
        check_filled(x)
        reach = spans(self.kernel_size, self.dilation)
        sizes = []
        for size, span, s, pad in zip(x[2:], reach, self.stride, self.padding, strict=True):
            room = size + 2 * pad - span
            if self.ceil_mode:
                # Rounding up never adds a window that starts in the padding.
                last = smaller(ceil_div(room, s), (size + pad - 1) // s)
            else:
                last = room // s
            sizes.append(last + 1)
        require(
            [size > 0 for size in sizes],
            f"the window {tuple(reach)} is larger than the input {x[2:]} with padding "
            f"{self.padding}; use a smaller one",
        )
        return *x[:2], *sizes

    def window(self, axes: Axes, x: Buffer, combine: Combiner, finish: Expr | None) -> Formula:
        """Returns the formula that combines each window's elements. The padding takes no part."""
        taps = spatial_axes(self.kernel_size, "k")
        geometry = zip(axes[2:], taps, self.stride, self.dilation, self.padding, strict=True)
        at = (*axes[:2], *(s * p + d * k - pad for p, k, s, d, pad in geometry))
        term = select(within(at, x.shape), x[at], IDENTITY[combine])
        return Formula(axes, term, taps, combine, finish)


@frozen
class MaxPool(Pool):
    """Takes the maximum of each window."""

    takes_integers = True

    def formula(self, axes: Axes, *operands: Buffer) -> Formula:
        return self.window(axes, operands[0], "max", None)


@frozen
class AvgPool(Pool):
    """Averages each window. The attributes mean what they do in torch."""

    count_include_pad: bool = True
    divisor_override: int | None = None

    def formula(self, axes: Axes, *operands: Buffer) -> Formula:
        (x,) = operands
        return self.window(axes, x, "add", total(x.dtype) / self._divisor(axes, x))

    def _divisor(self, axes: Axes, x: Buffer) -> Expr:
        """Counts the elements of the window at `axes`, less those that hang over an edge."""
        if self.divisor_override is not None:
            return Const(self.divisor_override, x.dtype)
        counts: list[Expr] = []
        geometry = (axes[2:], x.shape[2:], self.kernel_size, self.stride, self.padding)
        for p, size, k, s, pad in zip(*geometry, strict=True):
            start = s * p - pad
            counted = pad if self.count_include_pad else 0
            count: Expr = Const(k, x.dtype)
            for overhang in (-counted - start, start + k - size - counted):
                if not can_prove(overhang.bounds[1] <= 0):
                    count -= apply("max", Convert(overhang, x.dtype), 0.0)
            counts.append(count)
        return reduce(Expr.__mul__, counts)


@frozen
class AdaptivePool(Op):
    """Pools over windows that spread evenly over the spatial axes.

    Windows may overlap, and their lengths may differ by one element.
    """

    kind: Literal["avg", "max"]
    output_size: tuple[int, ...]

    def shape(self, *shapes: Shape) -> Shape:
        check_filled(shapes[0])
        result = (*shapes[0][:2], *self.output_size)
        check_filled(result)
        return result

    def formula(self, axes: Axes, *operands: Buffer) -> Formula:
        (x,) = operands
        sizes = list(zip(axes[2:], x.shape[2:], strict=True))
        starts = [p * size // p.extent for p, size in sizes]
        ends = [(p * size + size - 1) // p.extent + 1 for p, size in sizes]
        # No window is wider than this.
        taps = spatial_axes([smaller(size, ceil_div(size, p.extent) + 1) for p, size in sizes], "k")
        positions = [start + k for start, k in zip(starts, taps, strict=True)]
        inside = [position < end for position, end in zip(positions, ends, strict=True)]
        if self.kind == "max":
            return Formula(axes, select(inside, x[*axes[:2], *positions], -math.inf), taps, "max")
        counts: list[Expr] = [
            Convert(end - start, x.dtype) for start, end in zip(starts, ends, strict=True)
        ]
        mean = total(x.dtype) / reduce(Expr.__mul__, counts)
        return Formula(axes, select(inside, x[*axes[:2], *positions], 0.0), taps, "add", mean)


@frozen
class MaxPoolIndices(Op):
    """Finds where in its channel of x each maximum of the pool `of` lies, as a flat index.

    As in torch, that is the first of equal elements, or the last NaN. The maxima say how many
    windows there are, so of a pool's padding only that before each axis counts.
    """

    of: MaxPool | AdaptivePool

    roles = ("top", "x")

    def infer(self, *types: TensorType) -> TensorType:
        top, x = types
        problem = f"the maxima are {top}, but x is {x}"
        require(len(top.shape) == len(x.shape) > 2 and top.dtype == x.dtype, problem)
        require(all_equal(top.shape[:2], x.shape[:2]), problem)
        return TensorType.plain(top.shape, "int64")

    def formula(self, axes: Axes, *operands: Buffer) -> Formula:
        top, x = operands
        pool = self.of.formula(axes, x)
        guard, element = pool.term
        if not isinstance(element, Load):  # Every window holds only padding.
            return Formula(axes, Const(0, "int64"))
        # The greatest score wins. That is the position for a NaN, and else its complement.
        position = Convert(flatten(element.indices[2:], row_major(x.shape[2:])), "int64")
        loses = Const(-math.inf, "int64")
        score = apply("where", apply("eq", element, top[axes]), -1 - position, loses)
        score = apply("where", apply("ne", element, element), position, score)
        best = total("int64")
        return Formula(
            axes, select(guard, score, loses), pool.over, "max", apply("max", best, -1 - best)
        )


@frozen
class Reduce(Op):
    """Reduces the axes `dims`. With a second operand, the terms are `(x - center) ** power`."""

    kind: Literal["sum", "mean", "prod", "amax"]
    dims: tuple[int, ...]
    keepdim: bool = False
    power: Literal[1, 2] = 1
    # Equal maxima share the gradient evenly, or the first gets it all. "none" is for a shift that
    # later nodes cancel, as in a softmax.
    gradient: Literal["even", "first", "none"] = "even"
    may_be_empty: bool = False  # whether a maximum of no elements is the lowest value, as in ONNX

    roles = ("x", "center")

    @property
    def takes_integers(self) -> bool:  # type: ignore[override]
        return self.kind != "mean"

    def shape(self, *shapes: Shape) -> Shape:
        x = shapes[0]
        if self.kind == "amax" and self.gradient != "none" and not self.may_be_empty:
            require([x[dim] > 0 for dim in self.dims], f"axes {self.dims} of {x} hold no elements")
        if self.keepdim:
            return tuple(1 if dim in self.dims else size for dim, size in enumerate(x))
        return tuple(size for dim, size in enumerate(x) if dim not in self.dims)

    def formula(self, axes: Axes, *operands: Buffer) -> Formula:
        x, *center = operands
        source = dict(enumerate(tensor_axes(x.shape)))
        over = {dim: Var(f"k{source[dim].name}", x.shape[dim]) for dim in self.dims}
        if not self.keepdim:
            axes = tuple(axis for dim, axis in source.items() if dim not in over)
        at = tuple((source | over).values())
        term = x[at] - read_broadcast(center[0], at) if center else x[at]
        count = math.prod(x.shape[dim] for dim in over)
        return Formula(
            axes,
            term * term if self.power == 2 else term,
            tuple(over.values()),
            COMBINERS[self.kind],
            total(x.dtype) / count if self.kind == "mean" else None,
        )
