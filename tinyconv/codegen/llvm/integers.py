"""Emits arithmetic and comparisons on integers, and on booleans, which are bytes."""

from __future__ import annotations

from collections.abc import Sequence

from tinyconv.codegen.llvm.arithmetic import ArithmeticEmitter, LlvmOperand
from tinyconv.ir import expr
from tinyconv.ir.dtypes import UNSIGNED


class Integers(ArithmeticEmitter):
    """Emits operations on integers of one type. Sums and products wrap round, and nothing traps."""

    @property
    def _is_signed(self) -> bool:
        return self.dtype not in UNSIGNED

    def binary(self, name: str, left: LlvmOperand, right: LlvmOperand) -> str:
        return self.function.value(f"{name} {self.type} {self.spell(left)}, {self.spell(right)}")

    def holds(self, test: str, left: LlvmOperand, right: LlvmOperand) -> str:
        """Emits a comparison. `test` is spelled as for floats, so "olt" becomes "slt" or "ult"."""
        predicate = test[1:]
        if predicate not in ("eq", "ne"):
            predicate = f"s{predicate}" if self._is_signed else f"u{predicate}"
        operands = f"{self.spell(left)}, {self.spell(right)}"
        return self.function.value(f"icmp {predicate} {self.type} {operands}")

    def apply(self, name: expr.FunctionName, operands: Sequence[LlvmOperand]) -> str:
        match name, operands:
            case "max" | "min", (x, y):
                return self.choose("ogt" if name == "max" else "olt", x, y, x, y)
            case "shift_left", (x, y):
                return self._shift("shl", x, y)
            case "shift_right", (x, y):
                return self._shift("ashr" if self._is_signed else "lshr", x, y)
            case "div", (x, y):
                return self._divide("div", x, y)
            case "fmod", (x, y):
                return self._divide("rem", x, y)
            case "pow", (x, y):
                return self._power(x, y)
        return super().apply(name, operands)

    def _shift(self, instruction: str, x: LlvmOperand, count: LlvmOperand) -> str:
        """Emits a shift, which LLVM defines only for a count from 0 to the width less 1."""
        if not isinstance(count, str) and 0 <= count < self.bits:
            return self.binary(instruction, x, count)
        fits = self.function.value(
            f"icmp ult {self.type} {self.spell(count)}, {self.spell(self.bits)}"
        )
        shifted = self.binary(instruction, x, self.select(fits, count, self.bits - 1))
        return shifted if instruction == "ashr" else self.select(fits, shifted, 0)

    def _power(self, x: LlvmOperand, exponent: LlvmOperand) -> str:
        """Squares and multiplies once for each bit. LLVM drops the steps that a constant skips."""
        result = self.spell(1)
        square = x
        for bit in range(self.bits - 1 if self._is_signed else self.bits):
            factor = self.choose("oeq", self.binary("and", exponent, 1 << bit), 0, 1, square)
            result = self.binary("mul", result, factor)
            square = self.binary("mul", square, square)
        if not self._is_signed:
            return result
        # A negative power rounds to 0, except for the bases 1 and -1.
        if_negative = self.choose("oeq", x, 1, result, self.choose("oeq", x, -1, result, 0))
        return self.choose("olt", exponent, 0, if_negative, result)

    def _divide(self, operation: str, x: LlvmOperand, y: LlvmOperand) -> str:
        """Emits a truncating "div" or "rem", which gives 0 for a divisor of 0.

        A processor traps on that divisor, and on -1 under the lowest value. So both become 1, and
        the result is put right afterwards.
        """
        divisor = self.choose("oeq", y, 0, 1, y)
        if self._is_signed:
            divisor = self.choose("oeq", y, -1, 1, divisor)
            result = self.binary(f"s{operation}", x, divisor)
            if operation == "div":
                result = self.choose("oeq", y, -1, self.binary("sub", 0, x), result)
        else:
            result = self.binary(f"u{operation}", x, divisor)
        return self.choose("oeq", y, 0, 0, result)
