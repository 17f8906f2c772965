"""What both importers need for dynamic sizes.

Models compute sizes in floating point, as in `floor(h * 0.5)`, but a `Size` is an integer.
`Quotient` carries such a number exactly until the model rounds it. And a size that the user calls
dynamic may be fixed after all, as channels are by a weight: `build_until_sizes_settle` finds those.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from tinyconv.errors import UnsupportedError
from tinyconv.frontends.builder.channels import DynamicChannelsError
from tinyconv.frontends.builder.graph import Graph, Value
from tinyconv.ir.dtypes import DType
from tinyconv.ir.ops.requirements import constraints_of
from tinyconv.ir.sizes import Size, constant_of, content, is_dynamic, larger, scaled, smaller

# A float whose numerator is smaller than this multiplies sizes without rounding, as 0.75 does.
LONGEST_EXACT = 1 << 10


class ScaledSize(NamedTuple):
    """Stands for `size * factor` in floating point, whose rounding `sizes.scaled` can follow."""

    size: int
    factor: float


@dataclass(frozen=True)
class Quotient:
    """Holds a real number that a model works out from sizes, such as h / 32, as a ratio of sizes.

    The denominator is positive. The model itself computes with floats, so where a factor such as
    0.1 takes part, its number may differ from the ratio, and may round to another integer.
    """

    numerator: int
    denominator: int = 1
    is_inexact: bool = False  # whether such a factor has taken part
    as_scaled: ScaledSize | None = None  # the product, if it is just one size times such a factor

    @staticmethod
    def of(number: Any) -> Quotient:
        """Returns a size, a float or a quotient as a quotient."""
        if isinstance(number, Quotient):
            return number
        if isinstance(number, Size) or type(number) is int:
            return Quotient(number)
        numerator, denominator = float(number).as_integer_ratio()
        is_inexact = denominator > 1 and abs(numerator) >= LONGEST_EXACT
        return Quotient(numerator, denominator, is_inexact)

    def __add__(self, other: Quotient) -> Quotient:
        numerator = self.numerator * other.denominator + other.numerator * self.denominator
        denominator = self.denominator * other.denominator
        return Quotient(numerator, denominator, self.is_inexact or other.is_inexact)

    def __mul__(self, other: Quotient) -> Quotient:
        as_scaled = None
        for size, factor in ((self, other), (other, self)):
            is_integer = size.denominator == 1 and not size.is_inexact
            is_constant = not is_dynamic(factor.numerator, factor.denominator)
            if is_integer and is_constant and factor.is_inexact:
                as_scaled = ScaledSize(size.numerator, factor.numerator / factor.denominator)
        numerator = self.numerator * other.numerator
        denominator = self.denominator * other.denominator
        return Quotient(numerator, denominator, self.is_inexact or other.is_inexact, as_scaled)

    def __neg__(self) -> Quotient:
        return Quotient(-self.numerator, self.denominator, self.is_inexact)

    def __sub__(self, other: Quotient) -> Quotient:
        return self + -other

    def __truediv__(self, other: Quotient) -> Quotient:
        # The denominator must stay positive. A dynamic divisor is taken to be so.
        sign = 1 if is_dynamic(other.numerator) or other.numerator > 0 else -1
        numerator = sign * (self.numerator * other.denominator)
        denominator = sign * (self.denominator * other.numerator)
        return Quotient(numerator, denominator, self.is_inexact or other.is_inexact)

    def floor(self, dtype: Literal["float32", "float64"] = "float64") -> int:
        """Rounds down as a model that computes in `dtype` would, or raises UnsupportedError."""
        if self.as_scaled is not None:
            return scaled(self.as_scaled.size, self.as_scaled.factor, dtype)
        if self.is_inexact:
            raise UnsupportedError("it rounds a size that it has worked out with inexact floats")
        return self.numerator // self.denominator

    def ceil(self) -> int:
        return -(-self).floor()

    def trunc(self, dtype: Literal["float32", "float64"] = "float64") -> int:
        """Rounds towards zero."""
        if self.is_inexact or self.denominator == 1:
            return self.floor(dtype)
        positive_part, negative_part = larger(self.numerator, 0), larger(-self.numerator, 0)
        return positive_part // self.denominator - negative_part // self.denominator

    def smaller(self, other: Quotient) -> Quotient:
        """Returns the minimum of the two."""
        numerator = smaller(self.numerator * other.denominator, other.numerator * self.denominator)
        denominator = self.denominator * other.denominator
        return Quotient(numerator, denominator, self.is_inexact or other.is_inexact)

    def value(self, graph: Graph, dtype: DType) -> Value:
        """Returns the number as a scalar of the graph, which each call computes from its sizes."""
        numerator = graph.constant(self.numerator, dtype)
        return numerator if self.denominator == 1 else numerator / self.denominator


def _sizes_with_one_value(graph: Graph) -> dict[str, int]:
    """Returns the dynamic sizes that the shape constraints fix, each with its value."""
    network = graph.network
    slacks = {slack for slack, _ in graph.assumptions}  # Each stands for `slack >= 0`.
    if network.is_dynamic:
        for node in network.nodes:
            slacks.update(constraints_of(node.op, *(x.type for x in network.operands(node))))

    values = {}
    for slack in slacks:
        if -slack not in slacks:
            continue
        # So `slack` is 0. Solve that, if it has the form `factor * symbol + offset`.
        offset = constant_of(slack)
        factor = content(slack - offset)
        unknown = (slack - offset) // factor
        value, remainder = divmod(-offset, factor)
        if isinstance(unknown, Size) and unknown.symbol and remainder == 0:
            values[unknown.symbol.name] = value
    return {name: value for name, value in values.items() if name not in network.late_sizes}


def build_until_sizes_settle(build: Callable[[dict[str, int]], Graph]) -> Graph:
    """Builds a graph again and again, with numbers for the dynamic sizes that it turns out to fix.

    `build` takes the numbers that are known so far, by the sizes' names.
    """
    fixed: dict[str, int] = {}
    while True:
        try:
            graph = build(fixed)
            newly_fixed = _sizes_with_one_value(graph)
            if not newly_fixed:
                return graph
        except DynamicChannelsError as error:
            newly_fixed = dict(error.fixed)
            if newly_fixed.keys() <= fixed.keys():  # A size from the data cannot be fixed.
                raise
        fixed |= newly_fixed
