"""What both importers need for open sizes: arithmetic in floating point, and fixing by weights."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from tinyconv.errors import UnsupportedError
from tinyconv.frontends.builder.graph import DynamicChannelsError, Graph, Value
from tinyconv.ir.dtypes import DType
from tinyconv.ir.ops.base import constraints_of
from tinyconv.ir.sizes import Size, constant_of, content, is_dynamic, larger, scaled, smaller

LONGEST_EXACT = 1 << 10  # a float whose numerator is smaller multiplies sizes without rounding


@dataclass(frozen=True)
class Quotient:
    """A real number that a model works out from sizes, such as h / 32."""

    numerator: int
    denominator: int = 1
    rounding: tuple[int, float] | bool = False  # the size and the factor, if it is just those

    @staticmethod
    def of(number: Any) -> Quotient:
        if isinstance(number, Quotient):
            return number
        if isinstance(number, Size) or type(number) is int:
            return Quotient(number)
        above, below = float(number).as_integer_ratio()
        return Quotient(above, below, below > 1 and abs(above) >= LONGEST_EXACT)

    def __add__(self, other: Quotient) -> Quotient:
        above = self.numerator * other.denominator + other.numerator * self.denominator
        rounds = bool(self.rounding or other.rounding)
        return Quotient(above, self.denominator * other.denominator, rounds)

    def __mul__(self, other: Quotient) -> Quotient:
        rounding: tuple[int, float] | bool = bool(self.rounding or other.rounding)
        for size, factor in ((self, other), (other, self)):
            is_number = not is_dynamic(factor.numerator, factor.denominator)
            if factor.rounding and is_number and size == Quotient(size.numerator):
                rounding = size.numerator, factor.numerator / factor.denominator
        above, below = self.numerator * other.numerator, self.denominator * other.denominator
        return Quotient(above, below, rounding)

    def __neg__(self) -> Quotient:
        return Quotient(-self.numerator, self.denominator, bool(self.rounding))

    def __sub__(self, other: Quotient) -> Quotient:
        return self + -other

    def __truediv__(self, other: Quotient) -> Quotient:
        sign = 1 if is_dynamic(other.numerator) or other.numerator > 0 else -1
        above, below = self.numerator * other.denominator, self.denominator * other.numerator
        return Quotient(sign * above, sign * below, bool(self.rounding or other.rounding))

    def floor(self, dtype: Literal["float32", "float64"] = "float64") -> int:
        if isinstance(self.rounding, tuple):
            return scaled(*self.rounding, dtype)
        if self.rounding:
            raise UnsupportedError("it rounds a size that it has worked out with inexact floats")
        return self.numerator // self.denominator

    def ceil(self) -> int:
        return -(-self).floor()

    def trunc(self, dtype: Literal["float32", "float64"] = "float64") -> int:
        if self.rounding or self.denominator == 1:
            return self.floor(dtype)
        parts = larger(self.numerator, 0), larger(-self.numerator, 0)
        return parts[0] // self.denominator - parts[1] // self.denominator

    def smaller(self, other: Quotient) -> Quotient:
        above = smaller(self.numerator * other.denominator, other.numerator * self.denominator)
        rounds = bool(self.rounding or other.rounding)
        return Quotient(above, self.denominator * other.denominator, rounds)

    def value(self, graph: Graph, dtype: DType) -> Value:
        above = graph.constant(self.numerator, dtype)
        return above if self.denominator == 1 else above / self.denominator


def holds(slack: int) -> int:
    """1 if it is not negative, and else 0."""
    return smaller(larger(slack + 1, 0), 1)


def _pinned(graph: Graph) -> dict[str, int]:
    """The open sizes for which just one value works."""
    network = graph.network
    constraints = {slack for slack, _ in graph.assumptions}
    for node in network.nodes if network.is_dynamic else ():
        constraints.update(constraints_of(node.op, *(x.type for x in network.operands(node))))
    found = {}
    for slack in (slack for slack in constraints if -slack in constraints):
        factor = content(varying := slack - constant_of(slack))
        size, rest = divmod(-constant_of(slack), factor)
        if isinstance(alone := varying // factor, Size) and alone.symbol and not rest:
            found[alone.symbol.name] = size
    return found


def import_fixing(build: Callable[[dict[str, int]], Graph]) -> Graph:
    """Builds again, with numbers for the open sizes that the model turns out to fix."""
    fixed: dict[str, int] = {}
    while True:
        try:
            if not (more := _pinned(graph := build(fixed))):
                return graph
        except DynamicChannelsError as error:
            if not (more := dict(error.fixed)):
                raise
        fixed |= more
