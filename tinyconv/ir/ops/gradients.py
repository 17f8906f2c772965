"""The ops that `tc.grad` adds. One of them serves any op that has a formula."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from tinyconv.errors import UnsupportedError
from tinyconv.ir.derivatives import pull, total_of
from tinyconv.ir.dtypes import IDENTITY
from tinyconv.ir.expr import (
    Buffer,
    Cast,
    Const,
    Expr,
    Gather,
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
from tinyconv.ir.index import Condition, Index, Var, conjoin, unflatten, within
from tinyconv.ir.inversion import Inverse
from tinyconv.ir.names import Namer
from tinyconv.ir.ops.base import Op, equal, require
from tinyconv.ir.ops.convolution import Conv
from tinyconv.ir.ops.movement import Pads
from tinyconv.ir.sizes import largest
from tinyconv.ir.types import Shape, TensorType


def _check_shape(what: str, given: Shape, wanted: Shape) -> None:
    same = [claim for pair in zip(given, wanted, strict=False) for claim in equal(*pair)]
    require(len(given) == len(wanted) and same, f"{what} has shape {given}; it must be {wanted}")


def _countdown(formula: Formula) -> Expr:
    """Numbers the terms of a reduction, from the last one back."""
    return Cast(math.prod(extents(formula.over)) - counter(formula.over), "int32")


@frozen
class _OfAnother(Op):
    of: Op

    @property
    def is_built_in(self) -> bool:
        return self.of.is_built_in


@frozen
class FirstMaximum(_OfAnother):
    """Which term gave each result of `of`, a maximum. It takes that result, then its operands."""

    @property
    def attributes(self) -> str:
        return f"of {self.of.label}, {self.of.attributes}"

    def operand_names(self, count: int) -> Sequence[str]:
        return ["top", *self.of.operand_names(count - 1)]

    def infer(self, *types: TensorType) -> TensorType:
        _check_shape("the maximum", types[0].shape, self.of.infer(*types[1:]).shape)
        return TensorType.plain(types[0].shape, "int32")

    def formula(self, axes: Axes, *operands: Buffer) -> Formula:
        own = self.of.formula_for(*(TensorType.plain(x.shape, x.dtype) for x in operands[1:]))
        guard, term = own.term
        wins = apply("or", apply("eq", term, operands[0][own.axes]), apply("ne", term, term))
        value = select(guard, apply("where", wins, _countdown(own), 0), IDENTITY["max"])
        return Formula(own.axes, value, own.over, "max")


def _guarded(term: Expr) -> tuple[list[Condition], Expr]:
    """The conditions outside which a term is zero, and the term inside them."""
    match term:
        case Select(guard, then, Const(0)):
            inner, term = _guarded(then)
            return [*guard, *inner], term
        case Select((condition,), Const(0), otherwise):
            inner, term = _guarded(otherwise)
            return [condition.slack < 0, *inner], term
    return [], term


def _gathered(
    read: Load | Gather, term: Expr, variables: Axes, cell: Axes
) -> Iterator[tuple[Axes, Expr]]:
    """The sum, if it has terms, of `term` over the steps in which `read` is of `cell`."""
    guard, term = _guarded(term)
    inverse, chosen = Inverse(variables, guard), []
    for position, axis in zip(read.indices, cell, strict=True):
        if isinstance(position, Index):
            inverse.equate(position, axis)
        else:
            chosen.append((position, axis))
    inverse.narrow()
    term = substitute(term, inverse.values)
    for position, axis in chosen:
        is_here = apply("eq", substitute(position, inverse.values), Cast(axis + 0, position.dtype))
        term = apply("where", is_here, term, 0.0)
    if conjoin(inverse.guard) is not None:
        yield tuple(inverse.free), select(inverse.guard, term, 0.0)


@frozen
class Pullback(_OfAnother):
    """The cotangent of one operand of `of`, from that of its result.

    It takes that cotangent, then a `FirstMaximum` if `of` is a maximum, and then those operands
    that it `needs`.
    """

    shapes: tuple[Shape, ...]  # of all the operands
    operand: int
    needs: tuple[int, ...]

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
        own = map(Namer(self._roles), ("dy", "first")[: count - len(self.needs)])
        return [*own, *(self._roles[number] for number in self.needs)]

    def operand_types(self, given: Sequence[TensorType | Buffer]) -> list[TensorType]:
        """Those of `of`, given this op's."""
        needed = dict(zip(self.needs, given[len(given) - len(self.needs) :], strict=True))
        return [
            TensorType.plain(
                needed[n].shape if n in needed else shape, needed.get(n, given[0]).dtype
            )
            for n, shape in enumerate(self.shapes)
        ]

    def infer(self, *types: TensorType) -> TensorType:
        operands = self.operand_types(types)
        _check_shape("the cotangent", types[0].shape, self.of.infer(*operands).shape)
        return operands[self.operand]

    def _terms(self, own: Formula, dy: Buffer, first: Buffer) -> Iterator[tuple[Expr, Expr, Axes]]:
        """Each expression that may read the operand, its cotangent and its variables."""
        cotangent: Expr | None = dy[own.axes]
        if own.finish is not None:
            yield own.finish, dy[own.axes], own.axes
            cotangent = pull(own.finish, total(own.value.dtype), dy[own.axes])
        if cotangent and own.combine == "max":
            is_first = apply("eq", first[own.axes], _countdown(own))
            cotangent = apply("where", is_first, cotangent, 0.0)
        if cotangent:
            yield own.value, cotangent, own.axes + own.over

    def formula(self, axes: Axes, *operands: Buffer) -> Formula:
        types, role = self.operand_types(operands), self._roles[self.operand]
        own, sums = self.of.formula_for(*types), list[tuple[Axes, Expr]]()
        for value, dy, variables in self._terms(own, operands[0], operands[:2][-1]):
            reads = (part for part in subexpressions(value) if isinstance(part, Load | Gather))
            for read in dict.fromkeys(read for read in reads if read.buffer.name == role):
                if 0 not in extents(variables) and (term := pull(value, read, dy)):
                    sums += _gathered(read, term, variables, axes)
        if len(sums) > 1:  # they take their terms in step
            step = Var("k", largest(math.prod(extents(over)) for over, _ in sums))
            sums = [((step,)[: step.extent != 1], _in_step(*own, step)) for own in sums]
        value = total_of(term for _, term in sums) or Const(0.0, types[self.operand].dtype)
        if total(own.value.dtype) in loads(value):
            raise UnsupportedError("its `finish` must be linear in the total; make it two ops")
        over = sums[0][0] if sums else ()
        return Formula(axes, value, over, "add" if over else None)


def _in_step(over: Axes, term: Expr, step: Var) -> Expr:
    values = dict(zip(over, unflatten(step, extents(over)), strict=True))
    return select([step < math.prod(extents(over))], substitute(term, values), 0.0)


@frozen
class WeightGradient(Op):
    """Of a convolution, from its input and the cotangent of its result."""

    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    padding: Pads
    dilation: tuple[int, ...]
    groups: int = 1
    algorithm: str = "auto"
    tile: tuple[int, ...] = ()  # for "winograd", as for the convolution
    part: int = 0  # about so many terms of the sum make one, if it is split
    staged_weights: bool = False  # as for the convolution; here the cotangent plays the weights

    roles = ("x", "dy")
    algorithms = ("direct", "winograd")
    is_product = True

    @property
    def conv(self) -> Conv:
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
        o, c, taps = Var("o", dy.shape[1]), axes[1], spatial_axes(self.kernel, "k")
        n, _, *position = tensor_axes(dy.shape)
        geometry = zip(position, taps, self.stride, self.dilation, self.padding, strict=True)
        channel = o // (o.extent // self.groups) * c.extent + c
        at = (n + 0, channel, *(s * p + d * k - before for p, k, s, d, (before, _) in geometry))
        term = select(within(at, x.shape), x[at] * dy[n, o, *position], 0.0)
        return Formula((o, c, *taps), term, (n, *position), "add")
