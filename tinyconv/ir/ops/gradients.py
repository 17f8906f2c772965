"""Defines the ops that `tc.grad` adds to a graph.

`Pullback` differentiates any op that has a formula. It takes the derivative of each read of the
operand, and inverts that read's indices, so that the gradient is a gather and needs no scatter:

    y[w] += x[2*w + k] * weight[k]    ->    dx[i] += dy[w] * weight[k], where 2*w + k = i

A *cotangent* is the gradient of the loss with respect to a value.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from tinyconv.errors import UnsupportedError
from tinyconv.ir.derivatives import pull, total_of
from tinyconv.ir.dtypes import IDENTITY
from tinyconv.ir.expr import (
    Buffer,
    Const,
    Convert,
    Expr,
    IndirectLoad,
    Load,
    Select,
    apply,
    loads,
    select,
    subexpressions,
    substitute,
)
from tinyconv.ir.formula import Axes, Formula, counter, extents, spatial_axes, tensor_axes, total
from tinyconv.ir.frozen import frozen
from tinyconv.ir.index import Condition, Index, Var, conjoin, index, unflatten, within
from tinyconv.ir.inversion import Inverse
from tinyconv.ir.names import Namer
from tinyconv.ir.ops.base import Op
from tinyconv.ir.ops.convolution import Conv
from tinyconv.ir.ops.movement import Pads
from tinyconv.ir.ops.requirements import all_equal, require
from tinyconv.ir.sizes import largest
from tinyconv.ir.types import Shape, TensorType

__all__ = ["FirstMaximum", "Pullback", "WeightGradient"]


def _check_shape(what: str, shape: Shape, expected: Shape) -> None:
    problem = f"{what} has shape {shape}; it must be {expected}"
    require(len(shape) == len(expected), problem)
    require(all_equal(shape, expected), problem)


def _countdown(formula: Formula) -> Expr:
    """Numbers the terms of a reduction down to 1, so that the first has the largest number."""
    return Convert(math.prod(extents(formula.over)) - counter(formula.over), "int32")


@frozen
class _DerivedOp(Op):
    """An op that is defined from the formula of another, `of`."""

    of: Op

    @property
    def is_built_in(self) -> bool:
        return self.of.is_built_in

    @property
    def reads_indirectly(self) -> bool:  # type: ignore[override]
        return self.of.reads_indirectly

    @property
    def needs_own_loops(self) -> bool:  # type: ignore[override]
        return self.of.reads_indirectly


@frozen
class FirstMaximum(_DerivedOp):
    """Finds the first term that gave each result of `of`, which is a maximum.

    It takes that result and then the operands of `of`. It gives the term's number by `_countdown`.
    """

    @property
    def attributes(self) -> str:
        return f"of {self.of.label}, {self.of.attributes}"

    def operand_names(self, count: int) -> Sequence[str]:
        return ["top", *self.of.operand_names(count - 1)]

    def infer(self, *types: TensorType) -> TensorType:
        _check_shape("the maximum", types[0].shape, self.of.infer(*types[1:]).shape)
        return TensorType.plain(types[0].shape, "int32")

    def formula(self, axes: Axes, *operands: Buffer) -> Formula:
        top, *others = operands
        forward = self.of.formula_for(*(TensorType.plain(x.shape, x.dtype) for x in others))
        guard, term = forward.term
        # The maximum is NaN if any term is.
        wins = apply("or", apply("eq", term, top[forward.axes]), apply("ne", term, term))
        value = select(guard, apply("where", wins, _countdown(forward), 0), IDENTITY["max"])
        return Formula(forward.axes, value, forward.over, "max")


def _split_guard(term: Expr) -> tuple[list[Condition], Expr]:
    """Returns the conditions outside which a term is zero, and the term inside them."""
    match term:
        case Select(guard, then, Const(0)):
            inner, term = _split_guard(then)
            return [*guard, *inner], term
        case Select((condition,), Const(0), otherwise):
            inner, term = _split_guard(otherwise)
            return [condition.slack < 0, *inner], term
    return [], term


def _sum_over_reads(
    read: Load | IndirectLoad, term: Expr, variables: Axes, element: Axes
) -> tuple[Axes, Expr] | None:
    """Sums `term` over the values of `variables` at which `read` reads the given element.

    Returns the axes of that sum and its term, or None if the element is never read.
    """
    guard, term = _split_guard(term)
    inverse = Inverse(variables, guard)
    indirect = []  # Positions that come from data cannot be solved for, so they are compared.
    for position, axis in zip(read.indices, element, strict=True):
        if isinstance(position, Index):
            inverse.equate(position, axis)
        else:
            indirect.append((position, axis))
    inverse.narrow()
    term = substitute(term, inverse.values)
    for position, axis in indirect:
        here = Convert(index(axis), position.dtype)
        term = apply("where", apply("eq", substitute(position, inverse.values), here), term, 0.0)
    if conjoin(inverse.guard) is None:
        return None
    return tuple(inverse.free), select(inverse.guard, term, 0.0)


@frozen
class Pullback(_DerivedOp):
    """Computes the cotangent of one operand of `of` from that of its result.

    That is the vector-Jacobian product. It takes the result's cotangent, then a `FirstMaximum` if
    `of` is a maximum, and then those operands of `of` that it `needs`.
    """

    shapes: tuple[Shape, ...]  # of all the operands of `of`
    operand: int  # the number of the one whose cotangent this is
    needs: tuple[int, ...]  # the numbers of those that the derivative reads

    @property
    def label(self) -> str:
        return f"{self.of.label}_gradient"

    @property
    def attributes(self) -> str:
        return ", ".join(filter(None, [f"of {self._roles[self.operand]}", self.of.attributes]))

    @property
    def _roles(self) -> Sequence[str]:
        return self.of.operand_names(len(self.shapes))

    def operand_names(self, count: int) -> Sequence[str]:
        leading = ("dy", "first")[: count - len(self.needs)]
        return [*map(Namer(self._roles), leading), *(self._roles[number] for number in self.needs)]

    def operand_types(self, operands: Sequence[TensorType | Buffer]) -> list[TensorType]:
        """Returns the types of the operands of `of`, given the operands of this op."""
        types = [TensorType.plain(shape, operands[0].dtype) for shape in self.shapes]
        needed = operands[len(operands) - len(self.needs) :]
        for number, operand in zip(self.needs, needed, strict=True):
            types[number] = TensorType.plain(operand.shape, operand.dtype)
        return types

    def infer(self, *types: TensorType) -> TensorType:
        operands = self.operand_types(types)
        _check_shape("the cotangent", types[0].shape, self.of.infer(*operands).shape)
        return operands[self.operand]

    def _expressions(
        self, forward: Formula, operands: Sequence[Buffer]
    ) -> Iterator[tuple[Expr, Expr, Axes]]:
        """Yields the `finish` and the term of a formula, each with its cotangent and its axes."""
        dy = operands[0][forward.axes]
        cotangent: Expr | None = dy
        if forward.finish is not None:
            yield forward.finish, dy, forward.axes
            cotangent = pull(forward.finish, total(forward.value.dtype), dy)
        if cotangent is None:
            return
        if forward.combine == "mul":
            raise UnsupportedError("its formula is a product of terms; take that with tc.prod")
        if forward.combine == "max":
            is_first = apply("eq", operands[1][forward.axes], _countdown(forward))
            cotangent = apply("where", is_first, cotangent, 0.0)
        yield forward.value, cotangent, forward.axes + forward.over

    def _sums(
        self, forward: Formula, axes: Axes, operands: Sequence[Buffer]
    ) -> Iterator[tuple[Axes, Expr]]:
        """Yields the axes and the term of one sum for each read of the operand in `forward`."""
        role = self._roles[self.operand]
        for value, dy, variables in self._expressions(forward, operands):
            if 0 in extents(variables):
                continue
            reads = (
                part for part in subexpressions(value) if isinstance(part, Load | IndirectLoad)
            )
            for read in dict.fromkeys(read for read in reads if read.buffer.name == role):
                term = pull(value, read, dy)
                if term is not None and (summed := _sum_over_reads(read, term, variables, axes)):
                    yield summed

    def formula(self, axes: Axes, *operands: Buffer) -> Formula:
        types = self.operand_types(operands)
        forward = self.of.formula_for(*types)
        sums = list(self._sums(forward, axes, operands))
        over = sums[0][0] if sums else ()
        terms = [term for _, term in sums]
        if len(sums) > 1:
            # A formula has one reduction, so the sums share an axis as long as the longest.
            k = Var("k", largest(math.prod(extents(summed)) for summed, _ in sums))
            over = (k,) if k.extent != 1 else ()
            terms = [_on_shared_axis(summed, term, k) for summed, term in sums]
        value = total_of(terms) or Const(0.0, types[self.operand].dtype)
        if total(forward.value.dtype) in loads(value):
            raise UnsupportedError("its `finish` must be linear in the total; make it two ops")
        return Formula(axes, value, over, "add" if over else None)


def _on_shared_axis(over: Axes, term: Expr, step: Var) -> Expr:
    """Rewrites the term of a sum for the one axis `step`. Steps past its end give zero."""
    values = dict(zip(over, unflatten(step, extents(over)), strict=True))
    return select([step < math.prod(extents(over))], substitute(term, values), 0.0)


@frozen
class WeightGradient(Op):
    """Computes the gradient of a convolution's weight, from its input and its cotangent."""

    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    padding: Pads
    dilation: tuple[int, ...]
    groups: int = 1
    algorithm: str = "auto"
    tile: tuple[int, ...] = ()  # for "winograd", as for the convolution
    part: int = 0  # if not 0, the sum is split into parts of about so many terms
    staged_weights: bool = False  # as for the convolution; here the cotangent plays the weights

    roles = ("x", "dy")
    algorithms = ("direct", "winograd")
    is_product = True

    @property
    def conv(self) -> Conv:
        """Returns the convolution whose gradient this is."""
        attributes = self.stride, self.padding, self.dilation, self.groups
        return Conv(*attributes, algorithm=self.algorithm, tile=self.tile)

    def shape(self, *shapes: Shape) -> Shape:
        x, dy = shapes
        known = ("auto", *self.algorithms)
        require(
            self.algorithm in known, f"the algorithm is {self.algorithm!r}; choose from {known}"
        )
        weight = dy[1], x[1] // self.groups, *self.kernel
        _check_shape("the cotangent", dy, self.conv.shape(x, weight))
        return weight

    def formula(self, axes: Axes, *operands: Buffer) -> Formula:
        x, dy = operands
        o, c = Var("o", dy.shape[1]), axes[1]
        taps = spatial_axes(self.kernel, "k")
        n, _, *position = tensor_axes(dy.shape)
        geometry = zip(position, taps, self.stride, self.dilation, self.padding, strict=True)
        channel = o // (o.extent // self.groups) * c.extent + c
        at = (index(n), channel, *(s * p + d * k - before for p, k, s, d, (before, _) in geometry))
        term = select(within(at, x.shape), x[at] * dy[n, o, *position], 0.0)
        return Formula((o, c, *taps), term, (n, *position), "add")
