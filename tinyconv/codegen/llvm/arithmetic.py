"""Floating-point instructions and shuffles, on scalars or vectors."""

from __future__ import annotations

import math
from collections.abc import Sequence

from tinyconv.codegen.llvm.function import (
    FunctionBuilder,
    literal,
    splat,
    type_name,
    vector_of,
)
from tinyconv.ir import expr
from tinyconv.ir.dtypes import ITEM_SIZE, Combiner, DType

LlvmOperand = str | float
"""The name of an LLVM value, or a number that fills every lane."""


class ArithmeticEmitter:
    """Emits operations on values of one type. Operands are LLVM values or Python numbers."""

    def __init__(
        self, function: FunctionBuilder, dtype: DType, lanes: int, declared: set[str]
    ) -> None:
        self.function, self.dtype, self.lanes, self.declared = function, dtype, lanes, declared
        self.type, self.bits = type_name(dtype, lanes), 8 * ITEM_SIZE[dtype]

    def spell(self, value: LlvmOperand) -> str:
        return value if isinstance(value, str) else literal(value, self.dtype, self.lanes)

    def binary(self, name: str, left: LlvmOperand, right: LlvmOperand) -> str:
        # `contract` lets a product and a sum fuse, and allows nothing else.
        operands = f"{self.spell(left)}, {self.spell(right)}"
        return self.function.value(f"f{name} contract {self.type} {operands}")

    def holds(self, test: str, left: LlvmOperand, right: LlvmOperand) -> str:
        return self.function.value(
            f"fcmp {test} {self.type} {self.spell(left)}, {self.spell(right)}"
        )

    def select(self, holds: str, then: LlvmOperand, otherwise: LlvmOperand) -> str:
        sides = f"{self.type} {self.spell(then)}, {self.type} {self.spell(otherwise)}"
        return self.function.value(f"select {vector_of('i1', self.lanes)} {holds}, {sides}")

    def choose(self, test: str, *operands: LlvmOperand) -> str:
        """`then if left <test> right else otherwise`, for operands in that order."""
        return self.select(self.holds(test, *operands[:2]), *operands[2:])

    def boolean(self, holds: str) -> str:
        bits, bytes_ = vector_of("i1", self.lanes), type_name("bool", self.lanes)
        return self.function.value(f"zext {bits} {holds} to {bytes_}")

    def intrinsic(self, name: str, *operands: LlvmOperand) -> str:
        suffix = f"{f'v{self.lanes}' * (self.lanes > 1)}f{self.bits}"
        callee = f"{self.type} @llvm.{name}.{suffix}"
        self.declared.add(f"declare {callee}({', '.join(self.type for _ in operands)})")
        typed = ", ".join(f"{self.type} {self.spell(operand)}" for operand in operands)
        return self.function.value(f"call {callee}({typed})")

    def apply(self, name: expr.FunctionName, operands: Sequence[LlvmOperand]) -> str:
        match name, operands:
            case "max" | "min", (left, right):
                return self.extremum("ogt" if name == "max" else "olt", left, right)
            case "if_positive", (x, then, otherwise):
                return self.choose("ogt", x, 0.0, then, otherwise)
            case "sqrt" | "abs" | "rint" | "floor" | "ceil" | "trunc", (x,):
                return self.intrinsic("fabs" if name == "abs" else name, x)
            case "fma", _:
                return self.intrinsic("fmuladd", *operands)
            case "lrint", (x,):
                words, count = vector_of("i32", self.lanes), f"v{self.lanes}" * (self.lanes > 1)
                callee = f"{words} @llvm.lrint.{count}i32.{count}f{self.bits}"
                self.declared.add(f"declare {callee}({self.type})")
                return self.function.value(f"call {callee}({self.type} {self.spell(x)})")
            case "fmod", (x, y):
                return self.binary("rem", x, y)
            case "eq" | "ne" | "lt" | "le", (x, y):
                return self.boolean(self.holds("une" if name == "ne" else f"o{name}", x, y))
            case "where", (test, then, otherwise):
                bytes_, false = type_name("bool", self.lanes), literal(0, "bool", self.lanes)
                test = test if isinstance(test, str) else literal(test, "bool", self.lanes)
                holds = self.function.value(f"icmp ne {bytes_} {test}, {false}")
                return self.select(holds, then, otherwise)
            case "round_tf32" | "round_float16" | "round_bfloat16", (x,):
                return self.rounded(name, self.spell(x))
        return self.binary(name, *operands)

    def rounded(self, name: expr.FunctionName, x: str) -> str:
        """On the bits, since LLVM would call a library for the narrow types."""
        emit, words = self.function.value, vector_of("i32", self.lanes)

        def bitwise(operation: str, left: str, right: str | int) -> str:
            right = right if isinstance(right, str) else splat("i32", str(right), self.lanes)
            return emit(f"{operation} {words} {left}, {right}")

        bits, dropped = emit(f"bitcast {self.type} {x} to {words}"), 16 if "bfloat" in name else 13
        nearest = bitwise("add", bits, (1 << dropped - 1) - (name != "round_tf32"))
        if name != "round_tf32":  # ties go to even
            nearest = bitwise("add", nearest, bitwise("and", bitwise("lshr", bits, dropped), 1))
        result = emit(f"bitcast {words} {bitwise('and', nearest, -1 << dropped)} to {self.type}")
        if name == "round_float16":
            size = self.intrinsic("fabs", x)
            # Near 0.75, float32 has the spacing of float16's subnormal numbers.
            tiny = self.binary("sub", self.binary("add", x, 0.75), 0.75)
            result = self.choose("olt", size, 2.0**-14, tiny, result)
            result = self.choose("oge", size, 65520.0, self.binary("mul", x, math.inf), result)
        return self.choose("uno", x, x, x, result)

    def extremum(self, test: str, left: LlvmOperand, right: LlvmOperand) -> str:
        """A comparison with NaN is false, which passes on a NaN in `left` for free."""
        result = self.choose(test, right, left, right, left)
        if isinstance(right, str) or math.isnan(right):
            return self.choose("uno", right, right, right, result)
        return result

    def shuffle(self, sources: Sequence[tuple[str, int]], picks: Sequence[int]) -> str:
        """`sources` are values with their numbers of lanes."""
        scalar, emit = type_name(self.dtype), self.function.value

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

    def reduce_lanes(self, combine: Combiner, vector: str, lanes: int) -> str:
        """By halves, so that the steps are few."""
        if lanes == 1:
            return vector
        half, whole = lanes // 2, [(vector, lanes)]
        halves = [self.shuffle(whole, range(start, start + half)) for start in (0, half)]
        folded = type(self)(self.function, self.dtype, half, self.declared).apply(combine, halves)
        total = self.reduce_lanes(combine, folded, half)
        odd = [self.shuffle(whole, [lanes - 1])] if lanes % 2 else []
        return self.apply(combine, (total, *odd)) if odd else total


Arithmetic = ArithmeticEmitter  # TEMPORARY
