"""Computes the constants and polynomials that elementary.py emits.

No polynomial is copied from a table. Each is a Taylor series, or is fitted here to Python's `math`
functions when a kernel first needs it. Coefficients are listed from the constant term up.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from fractions import Fraction
from functools import cache

import numpy as np
from numpy.polynomial import chebyshev

RealFunction = Callable[[float], float]

# These add up to ln(2). The first is 355/512, so short that its product with an exponent is exact.
LN2_HIGH = 0.693359375
LN2_LOW = -2.121944400546905827679e-4
# Likewise for log10(2), with 1233/4096.
LOG10_2_HIGH = 0.301025390625
LOG10_2_LOW = 4.605038981195214e-06
PI = Fraction("3.14159265358979323846264338327950288419716939937510")

ERF_IS_ONE = 4.0  # From here on erf rounds to 1 in float32: erfc(4) is 1.5e-8.

FIT_POINTS = 200
FIT_ROUNDS = 30
LEAST_EMPHASIS = 0.01  # keeps a point in the fit when its error happens to be zero


def expm1_series(terms: int) -> list[float]:
    """Returns the Taylor series of (exp(r) - 1) / r, in r."""
    return [1 / math.factorial(k + 1) for k in range(terms)]


def log_series(terms: int) -> list[float]:
    """Returns the Taylor series of 2*atanh(s) / s, in s*s."""
    return [2 / (2 * k + 1) for k in range(terms)]


def sin_series(terms: int) -> list[float]:
    """Returns the Taylor series of sin(r) / r, in r*r."""
    return [(-1) ** k / math.factorial(2 * k + 1) for k in range(terms)]


def parts_of_pi(bits: int) -> list[float]:
    """Splits pi into four terms, of which the first three have at most `bits` significant bits."""
    parts = []
    rest = PI
    for number in (1, 2, 3):
        scale = 2 ** (bits * number - 2)  # Two of pi's bits come before the point.
        parts.append(Fraction(round(rest * scale), scale))
        rest -= parts[-1]
    return [float(part) for part in (*parts, rest)]


@cache
def erf_exponent(limit: float, degree: int) -> list[float]:
    """Interpolates -ln(erfc(x)) / x on [0, limit] at Chebyshev points, in t = 2*x/limit - 1."""

    def exponent(t: float) -> float:
        x = (t + 1) * limit / 2
        log_erfc = math.log1p(-math.erf(x)) if x < 1 else math.log(math.erfc(x))
        return -log_erfc / x

    exact = np.vectorize(exponent)
    series = chebyshev.chebinterpolate(exact, degree)
    # A second fit, to the residual, removes the first one's rounding errors.
    series = series + chebyshev.chebinterpolate(
        lambda t: exact(t) - chebyshev.chebval(t, series), degree
    )
    return [float(coefficient) for coefficient in chebyshev.cheb2poly(series)]


@cache
def short_exp() -> list[float]:
    """Fits exp(r) for |r| <= ln(2)/2 with degree 5, for the least relative error."""
    return _minimax(math.exp, lambda x: math.exp(-x), -math.log(2) / 2, math.log(2) / 2, 5)


@cache
def fourth_root_of_erfc() -> list[float]:
    """Fits erfc(x)**(1/4) on [0, ERF_IS_ONE] with degree 8, for the least absolute error in erfc.

    An error in the root moves its fourth power by 4 * root**3 times as much, which is the weight.
    """
    return _minimax(
        lambda x: math.erfc(x) ** 0.25, lambda x: math.erfc(x) ** 0.75, 0, ERF_IS_ONE, 8
    )


def _minimax(
    function: RealFunction, weight: RealFunction, low: float, high: float, degree: int
) -> list[float]:
    """Fits 1 + a*x + b*x**2 + ... so that the largest weighted error is about the least.

    This is Lawson's iteration: least squares, repeated with more emphasis where the error is large.
    """
    x = low + (high - low) * (1 + chebyshev.chebpts1(FIT_POINTS)) / 2
    weights = np.array([*map(weight, x)])
    powers = np.vander(x, degree + 1, increasing=True)[:, 1:] * weights[:, None]
    targets = (np.array([*map(function, x)]) - 1) * weights
    emphasis = np.ones_like(x)
    for _ in range(FIT_ROUNDS):
        coefficients = np.linalg.lstsq(powers * emphasis[:, None], targets * emphasis)[0]
        errors = abs(powers @ coefficients - targets)
        emphasis *= np.sqrt(errors / errors.max() + LEAST_EMPHASIS)
    return [1.0, *map(float, coefficients)]
