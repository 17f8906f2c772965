"""Emits the basic floating-point instructions and shuffles, on scalars or vectors.

elementary.py extends this with exp, log and the like, and integers.py adapts it to integers.
Comparisons go by LLVM's predicates: "olt" is false if either side is NaN, "une" is true then, and
"uno" tests for just that.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache

from tinyconv.codegen.llvm.function import FunctionBuilder
from tinyconv.codegen.llvm.spelling import literal, splat, type_name, vector_of
from tinyconv.ir import expr
from tinyconv.ir.dtypes import ITEM_SIZE, Combiner, DType

LlvmOperand = str | float
"""The name of an LLVM value, or a number that fills every lane."""

FLOAT16_SMALLEST_NORMAL = 2.0**-14
FLOAT16_OVERFLOW = 65520.0  # halfway from the largest float16 to 2**16


@lru_cache(maxsize=1 << 8)
def _shuffle_mask(picks: tuple[int | None, ...]) -> str:
    items = ", ".join(f"i32 {'poison' if pick is None else pick}" for pick in picks)
    return f"<{len(picks)} x i32> <{items}>"


class ArithmeticEmitter:
    """Emits operations on values of one type. Operands are LLVM values or Python numbers."""

    def __init__(
        self, function: FunctionBuilder, dtype: DType, lanes: int, declared: set[str]
    ) -> None:
        """`declared` collects the declarations of the intrinsics that it calls."""
        self.function, self.declared = function, declared
        self.dtype, self.lanes = dtype, lanes
        self.type = type_name(dtype, lanes)
        self.bits = 8 * ITEM_SIZE[dtype]  # of one lane

    def spell(self, value: LlvmOperand) -> str:
        return value if isinstance(value, str) else literal(value, self.dtype, self.lanes)

    def binary(self, name: str, left: LlvmOperand, right: LlvmOperand) -> str:
        """Emits an instruction such as "add", whose name lacks the "f" of its form for floats."""
        # `contract` lets a product and a sum fuse, and allows nothing else.
        operands = f"{self.spell(left)}, {self.spell(right)}"
        return self.function.value(f"f{name} contract {self.type} {operands}")

    def holds(self, test: str, left: LlvmOperand, right: LlvmOperand) -> str:
        """Emits a comparison, which gives an `i1` for each lane."""
        operands = f"{self.spell(left)}, {self.spell(right)}"
        return self.function.value(f"fcmp {test} {self.type} {operands}")

    def select(self, holds: str, then: LlvmOperand, otherwise: LlvmOperand) -> str:
        sides = f"{self.type} {self.spell(then)}, {self.type} {self.spell(otherwise)}"
        return self.function.value(f"select {vector_of('i1', self.lanes)} {holds}, {sides}")

    def choose(
        self,
        test: str,
        left: LlvmOperand,
        right: LlvmOperand,
        then: LlvmOperand,
        otherwise: LlvmOperand,
    ) -> str:
        """Emits `then if left <test> right else otherwise`, lane by lane."""
        return self.select(self.holds(test, left, right), then, otherwise)

    def boolean(self, holds: str) -> str:
        """Widens the result of a comparison to the dtype bool, which is a byte."""
        bits, bytes_ = vector_of("i1", self.lanes), type_name("bool", self.lanes)
        result = self.function.value(f"zext {bits} {holds} to {bytes_}")
        if ("truth", result) not in self.function.known:
            self.function.remember(("truth", result), holds)
        return result

    def truth(self, boolean: LlvmOperand) -> str:
        """Undoes `boolean`. It reuses a comparison, which LLVM would pack into bytes and unpack."""
        if known := self.function.known.get(("truth", boolean)):
            return str(known)
        bytes_, false = type_name("bool", self.lanes), literal(0, "bool", self.lanes)
        boolean = boolean if isinstance(boolean, str) else literal(boolean, "bool", self.lanes)
        return self.function.value(f"icmp ne {bytes_} {boolean}, {false}")

    def _mangled(self, scalar: str) -> str:
        """Spells a type as the name of an intrinsic does: "f32", or "v8f32" for 8 lanes."""
        return f"v{self.lanes}{scalar}" if self.lanes > 1 else scalar

    def intrinsic(self, name: str, *operands: LlvmOperand) -> str:
        """Emits a call of `llvm.NAME`, whose operands and result are all of this float type."""
        callee = f"{self.type} @llvm.{name}.{self._mangled(f'f{self.bits}')}"
        self.declared.add(f"declare {callee}({', '.join([self.type] * len(operands))})")
        typed = ", ".join([f"{self.type} {self.spell(operand)}" for operand in operands])
        return self.function.value(f"call {callee}({typed})")

    def apply(self, name: expr.FunctionName, operands: Sequence[LlvmOperand]) -> str:
        """Emits one of the IR's scalar functions."""
        match name, operands:
            case "max" | "min", (left, right):
                return self.extremum("ogt" if name == "max" else "olt", left, right)
            case "if_positive", (x, then, otherwise):
                return self.choose("ogt", x, 0.0, then, otherwise)
            case "sqrt" | "abs" | "rint" | "floor" | "ceil" | "trunc", (x,):
                return self.intrinsic("fabs" if name == "abs" else name, x)
            case "copysign", _:
                return self.intrinsic(name, *operands)
            case "fma", _:
                return self.intrinsic("fmuladd", *operands)
            case "lrint", (x,):
                types = f"{self._mangled('i32')}.{self._mangled(f'f{self.bits}')}"
                callee = f"{vector_of('i32', self.lanes)} @llvm.lrint.{types}"
                self.declared.add(f"declare {callee}({self.type})")
                return self.function.value(f"call {callee}({self.type} {self.spell(x)})")
            case "bits32" | "bits64", (x,):
                words = vector_of(f"i{self.bits}", self.lanes)
                return self.function.value(f"bitcast {self.type} {self.spell(x)} to {words}")
            case "fmod", (x, y):
                return self.binary("rem", x, y)
            case "eq" | "ne" | "lt" | "le", (x, y):
                return self.boolean(self.holds("une" if name == "ne" else f"o{name}", x, y))
            case "where", (test, then, otherwise):
                return self.select(self.truth(test), then, otherwise)
            case "round_tf32" | "round_float16" | "round_bfloat16", (x,):
                return self.rounded(name, self.spell(x))
        return self.binary(name, *operands)

    def rounded(self, name: expr.FunctionName, x: str) -> str:
        """Rounds a float32 to the nearest value of a narrow format. The result is still a float32.

        It works on the bits, since LLVM would call a library for the narrow types. Adding half of
        the last kept bit and clearing those below it rounds, and any carry goes into the exponent.
        """
        emit, words = self.function.value, vector_of("i32", self.lanes)

        def on_bits(operation: str, left: str, right: str | int) -> str:
            right = right if isinstance(right, str) else splat("i32", str(right), self.lanes)
            return emit(f"{operation} {words} {left}, {right}")

        dropped = 16 if name == "round_bfloat16" else 13  # of the mantissa's 23 bits
        half = 1 << (dropped - 1)
        bits = emit(f"bitcast {self.type} {x} to {words}")
        if name == "round_tf32":  # Ties go away from zero, as on a GPU.
            raised = on_bits("add", bits, half)
        else:  # Ties go to even: they carry only if the last kept bit is set.
            raised = on_bits("add", bits, half - 1)
            raised = on_bits("add", raised, on_bits("and", on_bits("lshr", bits, dropped), 1))
        cleared = on_bits("and", raised, -1 << dropped)
        result = emit(f"bitcast {words} {cleared} to {self.type}")
        if name == "round_float16":  # Only this format has a narrower range too.
            magnitude = self.intrinsic("fabs", x)
            # Near 0.75, float32 has the spacing of float16's subnormal numbers, 2**-24.
            subnormal = self.binary("sub", self.binary("add", x, 0.75), 0.75)
            result = self.choose("olt", magnitude, FLOAT16_SMALLEST_NORMAL, subnormal, result)
            infinity = self.binary("mul", x, math.inf)
            result = self.choose("oge", magnitude, FLOAT16_OVERFLOW, infinity, result)
        return self.choose("uno", x, x, x, result)

    def extremum(self, test: str, left: LlvmOperand, right: LlvmOperand) -> str:
        """Emits a maximum for "ogt" or a minimum for "olt". A NaN on either side gives NaN."""
        # A comparison with NaN is false, so this passes on a NaN in `left` for free.
        result = self.choose(test, right, left, right, left)
        if isinstance(right, str) or math.isnan(right):
            return self.choose("uno", right, right, right, result)
        return result

    def shuffle(self, sources: Sequence[tuple[str, int]], picks: Sequence[int]) -> str:
        """Emits the vector whose lanes are `picks`, which count through all the sources in turn.

        Each source is a value and its number of lanes.
        """
        scalar, emit = type_name(self.dtype), self.function.value

        def as_vector(value: str, lanes: int) -> str:
            if lanes > 1:
                return value
            return emit(f"insertelement <1 x {scalar}> poison, {scalar} {value}, i32 0")

        def shufflevector(left: str, right: str, lanes: int, mask: Sequence[int | None]) -> str:
            operands = f"<{lanes} x {scalar}> {left}, <{lanes} x {scalar}> {right}"
            return emit(f"shufflevector {operands}, {_shuffle_mask(tuple(mask))}")

        vectors = [as_vector(*source) for source in sources]
        widths = [lanes for _, lanes in sources]
        if len(sources) <= 2 and len(set(widths)) == 1:
            second = vectors[1] if len(vectors) == 2 else "poison"
            result = shufflevector(vectors[0], second, widths[0], picks)
        else:
            # LLVM shuffles only two vectors of one width. So each source first moves its lanes to
            # their places in a vector as wide as the result, and is then blended in.
            result = "poison"
            start = 0
            for vector, lanes in zip(vectors, widths, strict=True):
                places = [p - start if start <= p < start + lanes else None for p in picks]
                placed = shufflevector(vector, "poison", lanes, places)
                blend = [i if pick is None else len(picks) + i for i, pick in enumerate(places)]
                result = shufflevector(result, placed, len(picks), blend)
                start += lanes
        return result if len(picks) > 1 else emit(f"extractelement <1 x {scalar}> {result}, i32 0")

    def reduce_lanes(self, combine: Combiner, vector: str, lanes: int) -> str:
        """Combines a vector's lanes by halving it again and again. This emitter is for scalars."""
        if lanes == 1:
            return vector
        half = lanes // 2
        source = [(vector, lanes)]
        halves = [self.shuffle(source, range(start, start + half)) for start in (0, half)]
        folded = type(self)(self.function, self.dtype, half, self.declared).apply(combine, halves)
        total = self.reduce_lanes(combine, folded, half)
        if lanes % 2:
            return self.apply(combine, (total, self.shuffle(source, [lanes - 1])))
        return total
