"""Floating-point functions and shuffles, on scalars or vectors, with no call into libm."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import reduce

from tinyconv.codegen.llvm.function import (
    SCALAR_TYPES,
    Function,
    literal,
    splat,
    type_name,
    vector_of,
)
from tinyconv.ir import expr
from tinyconv.ir.expr import DType

# For each dtype: its bits, its mantissa's bits, the Taylor terms that fill them on
# [-ln(2)/2, ln(2)/2], and an argument beyond which exp is 0 or infinite.
FORMATS: dict[DType, tuple[int, int, int, float]] = {
    "float32": (32, 23, 7, 110.0),
    "float64": (64, 52, 13, 750.0),
}

# ln(2) in two parts; the first is so short that its product with an exponent is exact.
LN2_HIGH, LN2_LOW = 0.693359375, -2.121944400546905827679e-4

TANH_IS_ONE = 20.0


class Arithmetic:
    """Emits operations on values of one type. Operands are LLVM values or Python numbers."""

    def __init__(self, function: Function, dtype: DType, lanes: int, declared: set[str]) -> None:
        self.function, self.dtype, self.lanes, self.declared = function, dtype, lanes, declared
        self.type = type_name(dtype, lanes)

    def _operand(self, value: str | float) -> str:
        return value if isinstance(value, str) else literal(value, self.dtype, self.lanes)

    def binary(self, name: str, left: str | float, right: str | float) -> str:
        # `contract` lets a product and a sum fuse, and allows nothing else.
        operands = f"{self._operand(left)}, {self._operand(right)}"
        return self.function.value(f"f{name} contract {self.type} {operands}")

    def choose(self, test: str, *operands: str | float) -> str:
        """`then if left <test> right else otherwise`, for operands in that order."""
        left, right, then, otherwise = map(self._operand, operands)
        holds = self.function.value(f"fcmp {test} {self.type} {left}, {right}")
        mask = vector_of("i1", self.lanes)
        return self.function.value(
            f"select {mask} {holds}, {self.type} {then}, {self.type} {otherwise}"
        )

    def intrinsic(self, name: str, *operands: str) -> str:
        suffix = f"{f'v{self.lanes}' * (self.lanes > 1)}f{FORMATS[self.dtype][0]}"
        callee = f"{self.type} @llvm.{name}.{suffix}"
        self.declared.add(f"declare {callee}({', '.join(self.type for _ in operands)})")
        typed = ", ".join(f"{self.type} {operand}" for operand in operands)
        return self.function.value(f"call {callee}({typed})")

    def apply(self, name: expr.Function, operands: Sequence[str | float]) -> str:
        match name, operands:
            case "max" | "min", (left, right):
                return self.extremum("ogt" if name == "max" else "olt", left, right)
            case "if_positive", (x, then, otherwise):
                return self.choose("ogt", x, 0.0, then, otherwise)
            case "sqrt", (x,):
                return self.intrinsic("sqrt", self._operand(x))
            case "exp", (x,):
                return self.exp(self._operand(x))
            case "tanh", (x,):
                return self.tanh(self._operand(x))
        return self.binary(name, *operands)

    def extremum(self, test: str, left: str | float, right: str | float) -> str:
        """A comparison with NaN is false, which passes on a NaN in `left` for free."""
        result = self.choose(test, right, left, right, left)
        if isinstance(right, str) or math.isnan(right):
            return self.choose("uno", right, right, right, result)
        return result

    def _reduce_argument(self, x: str) -> tuple[str, str]:
        """An integer n and exp(r) - 1, where x = n*ln(2) + r."""
        bits, mantissa, terms, _ = FORMATS[self.dtype]
        # Adding this rounds to an integer, and leaves that integer in the low bits.
        shifter = 1.5 * 2.0**mantissa
        shifted = self.binary("add", self.binary("mul", x, 1 / math.log(2)), shifter)
        n = self.binary("sub", shifted, shifter)
        r = self.binary("sub", x, self.binary("mul", n, LN2_HIGH))
        r = self.binary("sub", r, self.binary("mul", n, LN2_LOW))
        series: str | float = 1 / math.factorial(terms)
        for power in range(terms - 1, 0, -1):
            series = self.binary("add", self.binary("mul", series, r), 1 / math.factorial(power))
        integers = vector_of(f"i{bits}", self.lanes)
        raw = self.function.value(f"bitcast {self.type} {shifted} to {integers}")
        shifter_bits = (self._exponent_bias + mantissa << mantissa) + (1 << mantissa - 1)
        return self._integer("sub", raw, shifter_bits), self.binary("mul", series, r)

    @property
    def _exponent_bias(self) -> int:
        bits, mantissa, _, _ = FORMATS[self.dtype]
        return (1 << bits - mantissa - 2) - 1

    def _integer(self, name: str, left: str, right: str | int) -> str:
        scalar = f"i{FORMATS[self.dtype][0]}"
        right = right if isinstance(right, str) else splat(scalar, str(right), self.lanes)
        return self.function.value(f"{name} {vector_of(scalar, self.lanes)} {left}, {right}")

    def _power_of_two(self, n: str) -> str:
        bits, mantissa, _, _ = FORMATS[self.dtype]
        raw = self._integer("shl", self._integer("add", n, self._exponent_bias), mantissa)
        return self.function.value(
            f"bitcast {vector_of(f'i{bits}', self.lanes)} {raw} to {self.type}"
        )

    def exp(self, x: str) -> str:
        limit = FORMATS[self.dtype][3]
        n, series = self._reduce_argument(
            self.extremum("ogt", self.extremum("olt", x, limit), -limit)
        )
        # Two factors, since 2**n alone can leave the range while the product does not.
        half = self._integer("ashr", n, 1)
        scaled = self.binary("mul", self.binary("add", series, 1.0), self._power_of_two(half))
        return self.binary("mul", scaled, self._power_of_two(self._integer("sub", n, half)))

    def tanh(self, x: str) -> str:
        """e / (e + 2) with e = exp(2|x|) - 1, which keeps its digits near zero."""
        size = self.extremum("olt", self.intrinsic("fabs", x), TANH_IS_ONE)
        n, series = self._reduce_argument(self.binary("add", size, size))
        power = self._power_of_two(n)
        e = self.binary("add", self.binary("mul", series, power), self.binary("sub", power, 1.0))
        return self.intrinsic("copysign", self.binary("div", e, self.binary("add", e, 2.0)), x)

    def shuffle(self, sources: Sequence[tuple[str, int]], picks: Sequence[int]) -> str:
        """`sources` are values with their numbers of lanes."""
        scalar, emit = SCALAR_TYPES[self.dtype], self.function.value

        def vector(value: str, lanes: int) -> str:
            return (
                value
                if lanes > 1
                else emit(f"insertelement <1 x {scalar}> poison, {scalar} {value}, i32 0")
            )

        def mix(left: str, right: str, lanes: int, mask: Sequence[int | None]) -> str:
            type_ = f"<{lanes} x {scalar}>"
            items = ", ".join(f"i32 {'poison' if pick is None else pick}" for pick in mask)
            return emit(
                f"shufflevector {type_} {left}, {type_} {right}, <{len(mask)} x i32> <{items}>"
            )

        vectors = [vector(*source) for source in sources]
        widths = [lanes for _, lanes in sources]
        if len(sources) <= 2 and len(set(widths)) == 1:
            result = mix(
                vectors[0], vectors[1] if len(vectors) == 2 else "poison", widths[0], picks
            )
        else:
            result, first, size = "poison", 0, len(picks)
            for value, lanes in zip(vectors, widths, strict=True):
                own = [p - first if first <= p < first + lanes else None for p in picks]
                merge = [i if pick is None else size + i for i, pick in enumerate(own)]
                result = mix(result, mix(value, "poison", lanes, own), size, merge)
                first += lanes
        return result if len(picks) > 1 else emit(f"extractelement <1 x {scalar}> {result}, i32 0")

    def reduce_lanes(self, combine: expr.Combiner, vector: str, lanes: int) -> str:
        scalars = (self.shuffle([(vector, lanes)], [lane]) for lane in range(lanes))
        return reduce(lambda left, right: self.apply(combine, (left, right)), scalars)
