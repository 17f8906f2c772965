"""Integer instructions, comparisons and conversions. A boolean is a byte, and a half 16 bits."""

from __future__ import annotations

import math
from collections.abc import Sequence

from tinyconv.codegen.llvm.arithmetic import ArithmeticEmitter, LlvmOperand
from tinyconv.codegen.llvm.elementary import Elementary
from tinyconv.codegen.llvm.function import FunctionBuilder, vector_of
from tinyconv.ir import expr
from tinyconv.ir.dtypes import FLOATS, HALVES, UNSIGNED, DType, limits, saturating_dtype

EXPONENT_GAP = 2.0**112  # between the biases of float32 and float16


def arithmetic_for(
    function: FunctionBuilder, dtype: DType, lanes: int, declared: set[str]
) -> ArithmeticEmitter:
    kind = Elementary if dtype in FLOATS - HALVES else Integers
    return kind(function, dtype, lanes, declared)


class Integers(ArithmeticEmitter):
    """Sums and products wrap round."""

    def binary(self, name: str, left: LlvmOperand, right: LlvmOperand) -> str:
        return self.function.value(f"{name} {self.type} {self.spell(left)}, {self.spell(right)}")

    def holds(self, test: str, left: LlvmOperand, right: LlvmOperand) -> str:
        """`test` is spelled as for floats."""
        test = test[1:] if test[1:] in ("eq", "ne") else "su"[self.dtype in UNSIGNED] + test[1:]
        return self.function.value(
            f"icmp {test} {self.type} {self.spell(left)}, {self.spell(right)}"
        )

    def apply(self, name: expr.FunctionName, operands: Sequence[LlvmOperand]) -> str:
        match name, operands:
            case "max" | "min", (x, y):
                return self.choose("ogt" if name == "max" else "olt", x, y, x, y)
            case "shift_right", (x, y):
                return self.binary("ashr", x, y)
            case "div" | "fmod", (x, y):
                return self._divide(name == "div", x, y)
            case "pow", (x, y):
                return self._power(x, y)
        return super().apply(name, operands)

    def _power(self, x: LlvmOperand, exponent: LlvmOperand) -> str:
        """Squares and multiplies once for each bit. LLVM drops the steps that a constant skips."""
        is_signed, square = self.dtype not in UNSIGNED, x
        result = self.spell(1)
        for bit in range(self.bits - is_signed):
            factor = self.choose("oeq", self.binary("and", exponent, 1 << bit), 0, 1, square)
            result, square = self.binary("mul", result, factor), self.binary("mul", square, square)
        if not is_signed:
            return result
        inverse = self.choose("oeq", x, 1, result, self.choose("oeq", x, -1, result, 0))
        return self.choose("olt", exponent, 0, inverse, result)

    def _divide(self, wants_quotient: bool, x: LlvmOperand, y: LlvmOperand) -> str:
        """The processor would trap on a divisor of 0, and on -1 under the lowest value."""
        is_signed, safe = self.dtype not in UNSIGNED, self.choose("oeq", y, 0, 1, y)
        safe = self.choose("oeq", y, -1, 1, safe) if is_signed else safe
        result = self.binary("us"[is_signed] + ("div" if wants_quotient else "rem"), x, safe)
        if wants_quotient and is_signed:
            result = self.choose("oeq", y, -1, self.binary("sub", 0, x), result)
        return self.choose("oeq", y, 0, 0, result)


def convert(old: ArithmeticEmitter, x: str, dtype: DType) -> str:
    """As `ops.Cast` defines it."""
    function, source = old.function, old.dtype

    def of(kind: DType) -> ArithmeticEmitter:
        return arithmetic_for(function, kind, old.lanes, old.declared)

    def by(instruction: str) -> str:
        return function.value(f"{instruction} {old.type} {x} to {new.type}")

    new = of(dtype)
    if source == dtype:
        return x
    if source in HALVES:
        return convert(of("float32"), _from_half(old, of("int32"), of("float32"), x), dtype)
    if dtype in HALVES:
        return _to_half(new, of("int32"), of("float32"), convert(old, x, "float32"))
    if dtype == "bool":
        return old.boolean(old.holds("une", x, 0))
    if source not in FLOATS and dtype in FLOATS:
        return by("uitofp" if source in UNSIGNED else "sitofp")
    if source not in FLOATS:
        widening = "zext" if source in UNSIGNED else "sext"
        return x if old.bits == new.bits else by("trunc" if new.bits < old.bits else widening)
    if dtype in FLOATS:
        return by("fpext" if dtype == "float64" else "fptrunc")
    wide = saturating_dtype(dtype)
    if wide != dtype:
        return convert(of(wide), convert(old, x, wide), dtype)
    # LLVM's own saturating conversion goes lane by lane.
    low, high = limits(dtype)
    is_large, x = old.holds("oge", x, -low), old.choose("uno", x, x, 0.0, x)
    x = old.choose("olt", x, low, low, x)
    return new.select(is_large, high, by("fptosi"))


def _from_half(
    half: ArithmeticEmitter, word: ArithmeticEmitter, real: ArithmeticEmitter, x: str
) -> str:
    """On the bits, since LLVM would call a library on an old processor."""
    emit = half.function.value
    bits = emit(f"zext {half.type} {x} to {word.type}")
    if half.dtype == "bfloat16":
        return _recast(word, word.binary("shl", bits, 16), real)
    size = word.binary("shl", word.binary("and", bits, 0x7FFF), 13)
    scaled = _recast(real, real.binary("mul", _recast(word, size, real), EXPONENT_GAP), word)
    size = word.choose("oge", size, 0x7C00 << 13, word.binary("or", size, 0xFF << 23), scaled)
    sign = word.binary("shl", word.binary("lshr", bits, 15), 31)
    return _recast(word, word.binary("or", size, sign), real)


def _to_half(
    half: ArithmeticEmitter, word: ArithmeticEmitter, real: ArithmeticEmitter, x: str
) -> str:
    nearest = real.rounded("round_bfloat16" if half.dtype == "bfloat16" else "round_float16", x)
    nearest = real.choose("uno", x, x, math.nan, nearest)  # whose upper bits say so
    if half.dtype == "bfloat16":
        bits = word.binary("lshr", _recast(real, nearest, word), 16)
    else:
        scaled = _recast(real, real.binary("mul", nearest, 1 / EXPONENT_GAP), word)
        sign = word.binary("shl", word.binary("lshr", _recast(real, x, word), 31), 15)
        size = word.binary("and", word.binary("lshr", scaled, 13), 0x7FFF)
        bits = word.binary("or", size, sign)
    return half.function.value(f"trunc {word.type} {bits} to {vector_of('i16', half.lanes)}")


def _recast(old: ArithmeticEmitter, x: str, new: ArithmeticEmitter) -> str:
    return old.function.value(f"bitcast {old.type} {x} to {new.type}")
