"""Elementary functions as polynomials on whole vectors."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from functools import cache

import numpy as np
from numpy.polynomial import chebyshev

from tinyconv.codegen.llvm.arithmetic import ArithmeticEmitter, LlvmOperand
from tinyconv.codegen.llvm.function import splat, vector_of
from tinyconv.ir import expr

Curve = Callable[[float], float]

# ln(2) in two parts; the first is so short that its product with an exponent is exact.
LN2_HIGH, LN2_LOW = 0.693359375, -2.121944400546905827679e-4
PI = Fraction("3.14159265358979323846264338327950288419716939937510")
TANH_IS_ONE, ERF_IS_ONE = 20.0, 4.0  # the second only in float32


@cache
def _erf_exponent(limit: float, degree: int) -> list[float]:
    """-ln(erfc(x)) / x on [0, limit], as a polynomial in 2*x/limit - 1."""

    def exponent(t: float) -> float:
        x = (t + 1) * limit / 2
        return -(math.log1p(-math.erf(x)) if x < 1 else math.log(math.erfc(x))) / x

    exact = np.vectorize(exponent)
    series = chebyshev.chebinterpolate(exact, degree)
    # A second fit, to the residual, removes the first one's rounding errors.
    series = series + chebyshev.chebinterpolate(
        lambda t: exact(t) - chebyshev.chebval(t, series), degree
    )
    return [float(coefficient) for coefficient in chebyshev.cheb2poly(series)]


def _fit(function: Curve, weight: Curve, low: float, high: float, degree: int) -> list[float]:
    """The polynomial 1 + ... whose largest weighted error is least, by Lawson's iteration."""
    x = low + (high - low) * (1 + chebyshev.chebpts1(200)) / 2
    weights = np.array([*map(weight, x)])
    powers = np.vander(x, degree + 1, increasing=True)[:, 1:] * weights[:, None]
    wanted, emphasis = (np.array([*map(function, x)]) - 1) * weights, np.ones_like(x)
    for _ in range(30):
        found = np.linalg.lstsq(powers * emphasis[:, None], wanted * emphasis)[0]
        errors = abs(powers @ found - wanted)
        emphasis *= np.sqrt(errors / errors.max() + 0.01)
    return [1.0, *map(float, found)]


@cache
def _short_exp() -> list[float]:
    return _fit(math.exp, lambda x: math.exp(-x), -math.log(2) / 2, math.log(2) / 2, 5)


@cache
def _fourth_root_of_erfc() -> list[float]:
    return _fit(lambda x: math.erfc(x) ** 0.25, lambda x: math.erfc(x) ** 0.75, 0, ERF_IS_ONE, 8)


def _parts_of_pi(bits: int) -> list[float]:
    """Pi as a sum of which all terms but the last have only `bits` digits."""
    parts, rest = [], PI
    for number in (1, 2, 3):
        scale = 2 ** (bits * number - 2)
        parts.append(Fraction(round(rest * scale), scale))
        rest -= parts[-1]
    return [float(part) for part in (*parts, rest)]


class Elementary(ArithmeticEmitter):
    def apply(self, name: expr.FunctionName, operands: Sequence[LlvmOperand]) -> str:
        if name in ("exp", "expm1", "log", "tanh", "erf", "sin", "cos", "pow"):
            return str(getattr(self, name)(*map(self.spell, operands)))
        return super().apply(name, operands)

    def _by_precision(self, single: int, double: int) -> int:
        return single if self.dtype == "float32" else double

    @property
    def _mantissa(self) -> int:
        return self._by_precision(23, 52)

    @property
    def _bias(self) -> int:
        return self._by_precision(127, 1023)

    def _multiply_add(self, a: LlvmOperand, b: LlvmOperand, c: LlvmOperand) -> str:
        return self.binary("add", self.binary("mul", a, b), c)

    def _polynomial(self, x: str, coefficients: Sequence[float]) -> LlvmOperand:
        result: LlvmOperand = coefficients[-1]
        for coefficient in coefficients[-2::-1]:
            result = self._multiply_add(result, x, coefficient)
        return result

    @property
    def _integers(self) -> str:
        return vector_of(f"i{self.bits}", self.lanes)

    def _integer(self, name: str, left: str, right: str | int) -> str:
        right = right if isinstance(right, str) else splat(f"i{self.bits}", str(right), self.lanes)
        return self.function.value(f"{name} {self._integers} {left}, {right}")

    def _to_bits(self, x: str) -> str:
        return self.function.value(f"bitcast {self.type} {x} to {self._integers}")

    def _from_bits(self, bits: str) -> str:
        return self.function.value(f"bitcast {self._integers} {bits} to {self.type}")

    def _round(self, x: str, offset: int = 0) -> tuple[str, str]:
        """The integer nearest to a small x, and a word whose low bits are that plus `offset`."""
        shifter = 1.5 * 2.0**self._mantissa + offset  # adding it leaves no room for a fraction
        shifted = self.binary("add", x, shifter)
        return self.binary("sub", shifted, shifter), self._to_bits(shifted)

    def _reduce(self, x: str, low: float, high: float, offset: int) -> tuple[str, str]:
        """r and the word of n, where x = n*ln(2) + r once it is clamped."""
        x = self.extremum("ogt", self.extremum("olt", x, high), low)
        n, word = self._round(self.binary("mul", x, 1 / math.log(2)), offset)
        return self._multiply_add(n, -LN2_LOW, self._multiply_add(n, -LN2_HIGH, x)), word

    def _with_exponent(self, word: str) -> str:
        return self._from_bits(self._integer("shl", word, self._mantissa))

    def _exp_parts(self, x: str, low: float) -> tuple[str, str, str]:
        """exp(r) - 1 and two factors of 2**n, where x = n*ln(2) + r.

        2**n alone could leave the range although the result does not.
        """
        r, word = self._reduce(x, low, self._by_precision(110, 750), 2 * self._bias)
        half = self._integer("ashr", word, 1)
        first, second = map(self._with_exponent, (half, self._integer("sub", word, half)))
        return self._series(r), first, second

    def _series(self, r: str) -> str:
        taylor = [1 / math.factorial(k + 1) for k in range(self._by_precision(7, 13))]
        return self.binary("mul", self._polynomial(r, taylor), r)

    def expm1_up_to_zero(self, x: str) -> str:
        """expm1(min(x, 0)), for which one factor is enough."""
        r, word = self._reduce(x, -50.0, 0.0, self._bias)
        power = self._with_exponent(word)
        return self._multiply_add(self._series(r), power, self.binary("sub", power, 1.0))

    def exp(self, x: str) -> str:
        series, first, second = self._exp_parts(x, -self._by_precision(110, 750))
        return self.binary("mul", self._multiply_add(series, first, first), second)

    def expm1(self, x: str) -> str:
        series, first, second = self._exp_parts(x, -50.0)
        # 1 / second, by mirroring its exponent.
        mirrored = self._integer("sub", self._to_bits(second), 2 * self._bias << self._mantissa)
        inverse = self._from_bits(self._integer("mul", mirrored, -1))
        scaled = self._multiply_add(series, first, self.binary("sub", first, inverse))
        return self.binary("mul", scaled, second)

    def tanh(self, x: str) -> str:
        size = self.extremum("olt", self.intrinsic("fabs", x), TANH_IS_ONE)
        e = self.expm1(self.binary("add", size, size))
        return self.intrinsic("copysign", self.binary("div", e, self.binary("add", e, 2.0)), x)

    def erf(self, x: str) -> str:
        limit, degree = self._by_precision(4, 6), self._by_precision(12, 30)
        size = self.extremum("olt", self.intrinsic("fabs", x), limit)
        slope = self._polynomial(
            self._multiply_add(size, 2 / limit, -1.0), _erf_exponent(limit, degree)
        )
        exponent = self.binary("mul", self.binary("mul", size, -1.0), slope)
        return self.intrinsic("copysign", self.expm1(exponent), x)

    def one_plus(self, name: expr.FunctionName, x: str) -> str:
        """1 + exp(x) or 1 + erf(x) in float32, as in a sigmoid or GELU, in half the instructions.

        The sum rounds away all that is tiny, so no care is spent on that.
        """
        if name == "exp":
            r, word = self._reduce(x, -20.0, 89.0, self._bias - 1)  # 2**n alone could overflow
            doubled = self._polynomial(r, [2 * coefficient for coefficient in _short_exp()])
            return self._multiply_add(doubled, self._with_exponent(word), 1.0)
        size = self.extremum("olt", self.intrinsic("fabs", x), ERF_IS_ONE)
        root = self._polynomial(size, _fourth_root_of_erfc())
        square = self.binary("mul", root, root)
        erf = self.binary("sub", 1.0, self.binary("mul", square, square))
        return self.binary("add", self.intrinsic("copysign", erf, x), 1.0)

    def log(self, x: str) -> str:
        """n*ln(2) + 2*atanh((m - 1) / (m + 1)), where x = m * 2**n and m is near 1."""
        smallest_normal, lift = 2.0 ** (1 - self._bias), self._mantissa + 1
        lifted = self.choose("olt", x, smallest_normal, self.binary("mul", x, 2.0**lift), x)
        raw, root_half = self._to_bits(lifted), self._to_bits(self.spell(math.sqrt(0.5)))
        whole = self._integer("ashr", self._integer("sub", raw, root_half), self._mantissa)
        m = self._from_bits(self._integer("sub", raw, self._integer("shl", whole, self._mantissa)))
        n = self.function.value(f"sitofp {self._integers} {whole} to {self.type}")
        n = self.binary("sub", n, self.choose("olt", x, smallest_normal, lift, 0.0))
        s = self.binary("div", self.binary("sub", m, 1.0), self.binary("add", m, 1.0))
        taylor = [2 / (2 * k + 1) for k in range(self._by_precision(5, 11))]
        small = self._multiply_add(
            self._polynomial(self.binary("mul", s, s), taylor), s, self.binary("mul", n, LN2_LOW)
        )
        result = self.choose("oeq", x, math.inf, x, self._multiply_add(n, LN2_HIGH, small))
        return self.choose("ogt", x, 0.0, result, self.choose("oeq", x, 0.0, -math.inf, math.nan))

    def pow(self, x: str, y: str) -> str:
        size, whole = self.intrinsic("fabs", x), self.intrinsic("trunc", y)
        power = self.choose("oeq", size, 1.0, 1.0, self.exp(self.binary("mul", y, self.log(size))))
        half = self.binary("mul", y, 0.5)
        odd = self.intrinsic("copysign", power, x)
        of_integer = self.choose("oeq", half, self.intrinsic("trunc", half), power, odd)
        of_fraction = self.choose(
            "oeq", size, math.inf, power, self.choose("olt", x, 0.0, math.nan, power)
        )
        return self.choose(
            "oeq", y, 0.0, 1.0, self.choose("oeq", y, whole, of_integer, of_fraction)
        )

    def sin(self, x: str) -> str:
        return self._wave("sin", x, 0.0)

    def cos(self, x: str) -> str:
        return self._wave("cos", x, 0.5)

    def _wave(self, name: str, x: str, phase: float) -> str:
        """(-1)**n * sin(r), where x = (n - phase)*pi + r."""
        digits = self._by_precision(10, 24)
        n, whole = self._round(self._multiply_add(x, 1 / math.pi, phase))
        r, turns = x, self.binary("sub", n, phase)
        for part in _parts_of_pi(digits):
            r = self._multiply_add(turns, -part, r)
        taylor = [(-1) ** k / math.factorial(2 * k + 1) for k in range(self._by_precision(7, 11))]
        wave = self.binary("mul", self._polynomial(self.binary("mul", r, r), taylor), r)
        sign = self._integer("shl", whole, self.bits - 1)
        result = self._from_bits(self._integer("xor", self._to_bits(wave), sign))

        # Further out, n times a part of pi is no longer exact. That is rare, so libm takes over.
        function, size = self.function, self.intrinsic("fabs", x)
        far = function.value(
            f"fcmp ogt {self.type} {size}, {self.spell(2.0 ** (self._mantissa - digits))}"
        )
        if self.lanes > 1:
            packed = function.value(f"bitcast <{self.lanes} x i1> {far} to i{self.lanes}")
            far = function.value(f"icmp ne i{self.lanes} {packed}, 0")
        return function.choose(far, self.type, lambda: self.intrinsic(name, x), lambda: result)
