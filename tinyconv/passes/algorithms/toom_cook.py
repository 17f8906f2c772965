"""Derives the matrices of Winograd's F(m, r) from its interpolation points, in exact fractions.

m outputs of an r-tap correlation take m + r - 1 products, one for each point:

    y = output @ ((weight @ w) * (input @ x))

In the notation of Lavin and Gray, `input` is B transposed, `weight` is G and `output` is A
transposed. The construction is Toom and Cook's.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from fractions import Fraction
from functools import cache

from tinyconv.ir.frozen import cached_property

Matrix = list[list[Fraction]]

# For each number of products, the positive points. Their negatives and infinity are points too,
# and so is zero where one is still missing. Points of size near 1 keep the rounding error low.
POSITIVE_POINTS = {
    3: ["1"],
    4: ["1"],
    5: ["1/2", "3/2"],
    6: ["3/4", "3/2"],
    7: ["3/8", "1", "2"],
    8: ["1/2", "1", "2"],
}
MOST_PRODUCTS = max(POSITIVE_POINTS)
# The same for quantised layers, whose matrices must be integers.
WHOLE_POINTS = {3: ["1"], 4: ["1"], 5: ["1", "2"], 6: ["1", "2"]}
# If an int8 weight grows at most so many times on each of two axes, int16 still holds it.
MOST_WEIGHT_GAIN = 15


@dataclass(frozen=True)
class Matrices:
    """Holds the three matrices of one F(m, r)."""

    input: Matrix
    weight: Matrix
    output: Matrix
    mirrored: list[tuple[int, ...]]  # the points' numbers, with those of opposite points paired
    divisor: int = 1  # by which the outputs must still be divided

    @cached_property
    def error_growth(self) -> float:
        """Estimates how many times a direct sum's rounding error it has, on random data."""
        sizes = [
            sum(a * a for a in data) * sum(b * b for b in taps)
            for data, taps in zip(self.input, self.weight, strict=True)
        ]
        worst = max(
            sum(a * a * size for a, size in zip(row, sizes, strict=True)) for row in self.output
        )
        return math.sqrt(worst / len(self.weight[0]))

    @cached_property
    def gradient_gains(self) -> list[float]:
        """Gives the mean square of a weight gradient's product at each point, on unit noise."""
        points = zip(self.input, zip(*self.output, strict=True), strict=True)
        return [float(sum(a * a for a in data) * sum(b * b for b in out)) for data, out in points]


def _polynomial(roots: list[Fraction]) -> list[Fraction]:
    """The coefficients of the product of (x - root), lowest power first."""
    zero = Fraction(0)
    coefficients = [Fraction(1)]
    for root in roots:
        pairs = zip([zero, *coefficients], [*coefficients, zero], strict=True)
        coefficients = [lower - root * same for lower, same in pairs]
    return coefficients


def gain(matrix: Matrix) -> Fraction:
    """Returns how many times larger than its largest input a result of the matrix can be."""
    return max(sum(map(abs, row), Fraction()) for row in matrix)


@cache
def matrices(outputs: int, taps: int) -> Matrices:
    """Returns the matrices of F(outputs, taps) for floats."""
    return _interpolating(outputs, taps, POSITIVE_POINTS[outputs + taps - 1])


@cache
def whole_matrices(outputs: int, taps: int) -> Matrices:
    """Returns matrices of integers, whose outputs are `divisor` times too large.

    The weights' matrix takes as much of that common denominator as int16 has room for, and the
    outputs' matrix takes the rest.
    """
    exact = _interpolating(outputs, taps, WHOLE_POINTS[outputs + taps - 1])
    divisor = math.lcm(*(a.denominator for row in exact.weight for a in row))
    weight = []
    factors = []  # for each point, the power of two that moves from the weights to the outputs
    for exact_row in exact.weight:
        row = [a * divisor for a in exact_row]
        factor = 1
        while gain([row]) > MOST_WEIGHT_GAIN and all(a % 2 == 0 for a in row):
            row = [a / 2 for a in row]
            factor *= 2
        weight.append(row)
        factors.append(factor)
    output = [[a * factor for a, factor in zip(row, factors, strict=True)] for row in exact.output]
    return Matrices(exact.input, weight, output, exact.mirrored, divisor)


def _interpolating(outputs: int, taps: int, positive: list[str]) -> Matrices:
    """Derives the matrices for the points `positive`, their negatives, and infinity."""
    products = outputs + taps - 1
    points = [sign * Fraction(point) for point in positive for sign in (1, -1)]
    mirrored: list[tuple[int, ...]] = [(i, i + 1) for i in range(0, len(points), 2)]
    mirrored += [(i,) for i in range(len(points), products)]
    # The last point is infinity, which is not in this list. Zero fills any place that is left.
    points += [Fraction(0)] * (products - 1 - len(points))

    def at_infinity(length: int) -> list[Fraction]:
        """Returns the row that picks a polynomial's leading coefficient."""
        return [Fraction(power == length - 1) for power in range(length)]

    # Each finite point has a Lagrange polynomial. The input takes its numerator's coefficients,
    # and the weight its denominator.
    others = [[other for other in points if other != point] for point in points]
    inputs = [[*_polynomial(rest), Fraction(0)] for rest in others] + [_polynomial(points)]
    weights = [
        [point**power / math.prod(point - other for other in rest) for power in range(taps)]
        for point, rest in zip(points, others, strict=True)
    ]
    columns = [[point**power for power in range(outputs)] for point in points]
    rows = [list(row) for row in zip(*columns, at_infinity(outputs), strict=True)]
    return Matrices(inputs, [*weights, at_infinity(taps)], rows, mirrored)
