"""Emits exp, log, tanh, erf, sin and their kin inline, on whole vectors of float32 or float64.

LLVM would call the C library for each lane. Here each function reduces its argument to a small
range, evaluates a polynomial from coefficients.py there, and undoes the reduction:

    exp(x) = 2**n * exp(r)             where x = n*ln(2) + r
    log(x) = n*ln(2) + log(m)          where x = 2**n * m
    sin(x) = (-1)**n * sin(r)          where x = n*pi + r

ln(2) and pi are subtracted in parts whose products with n are exact (Cody-Waite reduction).
tests/codegen/llvm/test_elementary.py holds the results to a relative error of 4 epsilons, but 64
for erf in float64, and 256 for pow.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from tinyconv.codegen.llvm import coefficients
from tinyconv.codegen.llvm.arithmetic import ArithmeticEmitter, LlvmOperand
from tinyconv.codegen.llvm.coefficients import (
    ERF_IS_ONE,
    LN2_HIGH,
    LN2_LOW,
    LOG10_2_HIGH,
    LOG10_2_LOW,
)
from tinyconv.codegen.llvm.spelling import splat, vector_of
from tinyconv.ir import expr

# Beyond these arguments a result no longer changes, so they are clamped.
TANH_IS_ONE = 20.0
EXPM1_IS_MINUS_ONE = -50.0
ONE_PLUS_EXP_IS_ONE = -20.0  # in float32
EXP_IS_INFINITE = 89.0  # in float32

# Each of these is a method.
INLINE_FUNCTIONS = (
    *("exp", "exp2", "expm1", "log", "log2", "log10"),
    *("tanh", "erf", "sin", "cos", "pow"),
)


class Elementary(ArithmeticEmitter):
    """Emits arithmetic on float32 or float64, the elementary functions included."""

    def apply(self, name: expr.FunctionName, operands: Sequence[LlvmOperand]) -> str:
        if name in INLINE_FUNCTIONS:
            return str(getattr(self, name)(*map(self.spell, operands)))
        return super().apply(name, operands)

    def _by_precision(self, single: int, double: int) -> int:
        return single if self.dtype == "float32" else double

    @property
    def _mantissa_bits(self) -> int:
        return self._by_precision(23, 52)

    @property
    def _exponent_bias(self) -> int:
        return self._by_precision(127, 1023)

    @property
    def _exp_limit(self) -> int:
        """exp overflows above this, and rounds to 0 below its negative."""
        return self._by_precision(110, 750)

    def _multiply_add(self, a: LlvmOperand, b: LlvmOperand, c: LlvmOperand) -> str:
        return self.binary("add", self.binary("mul", a, b), c)

    def _polynomial(self, x: str, terms: Sequence[float]) -> LlvmOperand:
        """Evaluates terms[0] + terms[1]*x + ... by Horner's rule."""
        result: LlvmOperand = terms[-1]
        for coefficient in reversed(terms[:-1]):
            result = self._multiply_add(result, x, coefficient)
        return result

    def _magnitude_up_to(self, x: str, limit: float) -> str:
        return self.extremum("olt", self.intrinsic("fabs", x), limit)

    # A float's bits, as an integer of the same width

    @property
    def _integer_type(self) -> str:
        return vector_of(f"i{self.bits}", self.lanes)

    def _on_bits(self, instruction: str, left: str, right: str | int) -> str:
        if isinstance(right, int):
            right = splat(f"i{self.bits}", str(right), self.lanes)
        return self.function.value(f"{instruction} {self._integer_type} {left}, {right}")

    def _to_bits(self, x: str) -> str:
        return self.function.value(f"bitcast {self.type} {x} to {self._integer_type}")

    def _from_bits(self, bits: str) -> str:
        return self.function.value(f"bitcast {self._integer_type} {bits} to {self.type}")

    def _round(self, x: str, offset: int = 0) -> tuple[str, str]:
        """Returns the integer n nearest to a small x, and a word whose low bits are n + offset.

        Floats near 1.5 * 2**mantissa_bits are 1 apart. So adding that rounds x, and leaves the
        integer at the low end of the mantissa.
        """
        shifter = 1.5 * 2.0**self._mantissa_bits + offset
        shifted = self.binary("add", x, shifter)
        return self.binary("sub", shifted, shifter), self._to_bits(shifted)

    def _power_of_two(self, biased_exponent: str) -> str:
        """Moves a word's low bits into the exponent of a float. Its other bits fall off the top."""
        return self._from_bits(self._on_bits("shl", biased_exponent, self._mantissa_bits))

    # The exponential, and what is built on it

    def _reduce_by_ln2(self, x: str, low: float, high: float, offset: int) -> tuple[str, str]:
        """Clamps x, and splits it as n*ln(2) + r. Returns r, and n + offset as `_round` does."""
        x = self.extremum("ogt", self.extremum("olt", x, high), low)
        n, word = self._round(self.binary("mul", x, 1 / math.log(2)), offset)
        return self._multiply_add(n, -LN2_LOW, self._multiply_add(n, -LN2_HIGH, x)), word

    def _small_expm1(self, r: str) -> str:
        """Emits exp(r) - 1 for |r| <= ln(2)/2."""
        series = coefficients.expm1_series(self._by_precision(7, 13))
        return self.binary("mul", self._polynomial(r, series), r)

    def _exp_parts(self, x: str, low: float) -> tuple[str, str, str]:
        """Returns exp(r) - 1 and two factors of 2**n, where max(x, low) = n*ln(2) + r.

        2**n alone could overflow or underflow although the result does not.
        """
        r, word = self._reduce_by_ln2(x, low, self._exp_limit, 2 * self._exponent_bias)
        first, second = self._factors_of_power(word)
        return self._small_expm1(r), first, second

    def _factors_of_power(self, word: str) -> tuple[str, str]:
        """Returns two factors of 2**n, given a word that holds n and twice the exponent's bias."""
        half = self._on_bits("ashr", word, 1)  # Each half has one of the two biases.
        other_half = self._on_bits("sub", word, half)
        return self._power_of_two(half), self._power_of_two(other_half)

    def exp(self, x: str) -> str:
        small, first, second = self._exp_parts(x, -self._exp_limit)
        return self.binary("mul", self._multiply_add(small, first, first), second)

    def exp2(self, x: str) -> str:
        """Emits 2**n * exp((x - n)*ln(2)), which is exact where x is whole."""
        limit = self._exp_limit / math.log(2)
        x = self.extremum("ogt", self.extremum("olt", x, limit), -limit)
        n, word = self._round(x, 2 * self._exponent_bias)
        small = self._small_expm1(self.binary("mul", self.binary("sub", x, n), math.log(2)))
        first, second = self._factors_of_power(word)
        return self.binary("mul", self._multiply_add(small, first, first), second)

    def expm1(self, x: str) -> str:
        """Emits (small*first + (first - 1/second)) * second, which is just `small` near 0."""
        small, first, second = self._exp_parts(x, EXPM1_IS_MINUS_ONE)
        # The inverse of a power of two with the biased exponent e has the exponent 2*bias - e.
        two_biases = (2 * self._exponent_bias) << self._mantissa_bits
        negated = self._on_bits("sub", self._to_bits(second), two_biases)
        inverse = self._from_bits(self._on_bits("mul", negated, -1))
        scaled = self._multiply_add(small, first, self.binary("sub", first, inverse))
        return self.binary("mul", scaled, second)

    def expm1_up_to_zero(self, x: str) -> str:
        """Emits expm1(min(x, 0)), as in ELU. There 2**n is in range, and needs no splitting."""
        r, word = self._reduce_by_ln2(x, EXPM1_IS_MINUS_ONE, 0.0, self._exponent_bias)
        power = self._power_of_two(word)
        return self._multiply_add(self._small_expm1(r), power, self.binary("sub", power, 1.0))

    def tanh(self, x: str) -> str:
        """Emits e / (e + 2) with the sign of x, where e = expm1(2*|x|)."""
        magnitude = self._magnitude_up_to(x, TANH_IS_ONE)
        e = self.expm1(self.binary("add", magnitude, magnitude))
        return self.intrinsic("copysign", self.binary("div", e, self.binary("add", e, 2.0)), x)

    def erf(self, x: str) -> str:
        """Emits 1 - exp(-|x| * p(|x|)) with the sign of x, where p is a polynomial."""
        limit = self._by_precision(4, 6)  # From here on it rounds to 1.
        fit = coefficients.erf_exponent(limit, degree=self._by_precision(12, 30))
        magnitude = self._magnitude_up_to(x, limit)
        p = self._polynomial(self._multiply_add(magnitude, 2 / limit, -1.0), fit)
        exponent = self.binary("mul", self.binary("mul", magnitude, -1.0), p)
        return self.intrinsic("copysign", self.expm1(exponent), x)

    def one_plus(self, name: expr.FunctionName, x: str) -> str:
        """Emits 1 + exp(x) or 1 + erf(x) in float32, as in a sigmoid or GELU.

        The sum rounds away all that is tiny, so half the usual instructions are enough.
        """
        if name == "exp":
            # 2**n alone could overflow, so this takes 2**(n - 1) and doubles the polynomial.
            offset = self._exponent_bias - 1
            r, word = self._reduce_by_ln2(x, ONE_PLUS_EXP_IS_ONE, EXP_IS_INFINITE, offset)
            doubled = self._polynomial(r, [2 * term for term in coefficients.short_exp()])
            return self._multiply_add(doubled, self._power_of_two(word), 1.0)
        magnitude = self._magnitude_up_to(x, ERF_IS_ONE)
        root = self._polynomial(magnitude, coefficients.fourth_root_of_erfc())
        square = self.binary("mul", root, root)
        erf = self.binary("sub", 1.0, self.binary("mul", square, square))
        return self.binary("add", self.intrinsic("copysign", erf, x), 1.0)

    # The logarithm, and powers

    def _split_exponent(self, x: str) -> tuple[str, str]:
        """Returns m and n as floats, where x = m * 2**n and sqrt(1/2) <= m < sqrt(2)."""
        # A subnormal number is scaled up first, so that its exponent field tells its size.
        smallest_normal = 2.0 ** (1 - self._exponent_bias)
        lift = self._mantissa_bits + 1
        normal = self.choose("olt", x, smallest_normal, self.binary("mul", x, 2.0**lift), x)
        # Subtracting the bits of sqrt(1/2) borrows from the exponent just where m would be less.
        bits = self._to_bits(normal)
        difference = self._on_bits("sub", bits, self._to_bits(self.spell(math.sqrt(0.5))))
        exponent = self._on_bits("ashr", difference, self._mantissa_bits)
        in_place = self._on_bits("shl", exponent, self._mantissa_bits)
        m = self._from_bits(self._on_bits("sub", bits, in_place))
        n = self.function.value(f"sitofp {self._integer_type} {exponent} to {self.type}")
        return m, self.binary("sub", n, self.choose("olt", x, smallest_normal, lift, 0.0))

    def log(self, x: str) -> str:
        return self._logarithm(x, 1.0, LN2_HIGH, LN2_LOW)

    def log2(self, x: str) -> str:
        return self._logarithm(x, 1 / math.log(2), 1.0, 0.0)

    def log10(self, x: str) -> str:
        return self._logarithm(x, 1 / math.log(10), LOG10_2_HIGH, LOG10_2_LOW)

    def _logarithm(self, x: str, of_e: float, of_two_high: float, of_two_low: float) -> str:
        """Emits n*log(2) + 2*atanh(s)*log(e), where x = m * 2**n and s = (m - 1) / (m + 1).

        The arguments are the logarithms of e and of 2. At a power of two, `log2` is exact.
        """
        m, n = self._split_exponent(x)
        s = self.binary("div", self.binary("sub", m, 1.0), self.binary("add", m, 1.0))
        series = coefficients.log_series(self._by_precision(5, 11))
        quotient = self._polynomial(self.binary("mul", s, s), [term * of_e for term in series])
        small = self._multiply_add(quotient, s, self.binary("mul", n, of_two_low))
        if_positive = self.choose("oeq", x, math.inf, x, self._multiply_add(n, of_two_high, small))
        otherwise = self.choose("oeq", x, 0.0, -math.inf, math.nan)
        return self.choose("ogt", x, 0.0, if_positive, otherwise)

    def pow(self, x: str, y: str) -> str:
        """Emits exp(y * log|x|), with C's special cases. Its error grows with that exponent."""
        magnitude = self.intrinsic("fabs", x)
        whole_y = self.intrinsic("trunc", y)
        power = self.exp(self.binary("mul", y, self.log(magnitude)))
        power = self.choose("oeq", magnitude, 1.0, 1.0, power)  # even if y is infinite or NaN
        # An odd y keeps the sign of x.
        half_y = self.binary("mul", y, 0.5)
        if_odd = self.intrinsic("copysign", power, x)
        if_whole = self.choose("oeq", half_y, self.intrinsic("trunc", half_y), power, if_odd)
        # A finite negative x has no fractional powers.
        if_finite = self.choose("olt", x, 0.0, math.nan, power)
        if_fraction = self.choose("oeq", magnitude, math.inf, power, if_finite)
        result = self.choose("oeq", y, whole_y, if_whole, if_fraction)
        return self.choose("oeq", y, 0.0, 1.0, result)

    # Sine and cosine

    def sin(self, x: str) -> str:
        return self._shifted_sine("sin", x, 0.0)

    def cos(self, x: str) -> str:
        return self._shifted_sine("cos", x, 0.5)

    def _shifted_sine(self, name: str, x: str, phase: float) -> str:
        """Emits sin(x + phase*pi) as (-1)**n * sin(r), where x = (n - phase)*pi + r.

        `name` is the function of the C library that computes the same.
        """
        part_bits = self._by_precision(10, 24)
        n, word = self._round(self._multiply_add(x, 1 / math.pi, phase))
        multiple = self.binary("sub", n, phase)
        r = x
        for part in coefficients.parts_of_pi(part_bits):
            r = self._multiply_add(multiple, -part, r)
        series = coefficients.sin_series(self._by_precision(7, 11))
        sine = self.binary("mul", self._polynomial(self.binary("mul", r, r), series), r)
        sign = self._on_bits("shl", word, self.bits - 1)  # The last bit of n becomes a sign bit.
        result = self._from_bits(self._on_bits("xor", self._to_bits(sine), sign))

        # Further out, n times a part of pi is no longer exact. That is rare, so if it holds of any
        # lane, the C library takes the whole vector.
        function = self.function
        limit = 2.0 ** (self._mantissa_bits - part_bits)
        is_far = self.holds("ogt", self.intrinsic("fabs", x), limit)
        if self.lanes > 1:
            packed = function.value(f"bitcast <{self.lanes} x i1> {is_far} to i{self.lanes}")
            is_far = function.value(f"icmp ne i{self.lanes} {packed}, 0")
        return function.choose(is_far, self.type, lambda: self.intrinsic(name, x), lambda: result)
