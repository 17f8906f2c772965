"""Emits a `Dot` as a call of its instruction's intrinsic, since LLVM would not reliably pick it.

Such an instruction multiplies groups of two or four narrow elements, and sums each group into one
32-bit lane. The table of CPU families has the intrinsics' names.
"""

from __future__ import annotations

from collections.abc import Callable

from tinyconv.codegen.llvm.arithmetic import ArithmeticEmitter
from tinyconv.codegen.llvm.families import DOT_INTRINSICS
from tinyconv.codegen.llvm.spelling import type_name, vector_of
from tinyconv.ir.expr import Dot, Expr, Shuffle, broadcast


def emit_dot(
    arithmetic: ArithmeticEmitter, dot: Dot, sums: str, emit: Callable[[Expr], str]
) -> str:
    """Emits `sums + dot`, and returns the result.

    `arithmetic` is for the type of `dot`, and `emit` emits an operand. A `Dot` with fewer lanes
    than its instruction repeats them to fill a vector, and drops the extra results.
    """
    instruction, function = dot.instruction, arithmetic.function
    lanes = instruction.lanes
    intrinsic = DOT_INTRINSICS[instruction.name]
    elements = lanes if intrinsic.element == "i32" else lanes * instruction.group
    operand_type = vector_of(intrinsic.element, elements)

    def fill_vector(emitter: ArithmeticEmitter, value: str, count: int) -> str:
        if count == lanes:
            return value
        return emitter.shuffle([(value, count)], [lane % count for lane in range(lanes)])

    def emit_operand(expr: Expr) -> str:
        # Each group is treated as one 32-bit word, which a processor can broadcast as it loads it.
        if isinstance(expr, Shuffle) and expr == broadcast(expr.sources[0], dot.lanes):
            expr = expr.sources[0]
        words = ArithmeticEmitter(
            function, "int32", expr.lanes // instruction.group, arithmetic.declared
        )
        packed = function.value(f"bitcast {type_name(*expr.type)} {emit(expr)} to {words.type}")
        filled = fill_vector(words, packed, words.lanes)
        operand = function.value(f"bitcast {type_name('int32', lanes)} {filled} to {operand_type}")
        return f"{operand_type} {operand}"

    result_type = type_name(dot.dtype, lanes)
    types = [operand_type, operand_type]
    operands = [emit_operand(dot.x), emit_operand(dot.weight)]
    if instruction.accumulates:
        types.insert(0, result_type)
        operands.insert(0, f"{result_type} {fill_vector(arithmetic, sums, dot.lanes)}")
    callee = f"{result_type} @llvm.{intrinsic.names[32 * lanes]}"
    arithmetic.declared.add(f"declare {callee}({', '.join(types)})")
    result = function.value(f"call {callee}({', '.join(operands)})")
    if dot.lanes != lanes:
        result = arithmetic.shuffle([(result, lanes)], range(dot.lanes))
    return result if instruction.accumulates else arithmetic.binary("add", sums, result)
