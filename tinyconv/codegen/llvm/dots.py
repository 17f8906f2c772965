"""The dot-product instructions, none of which LLVM would choose by itself on every target."""

from __future__ import annotations

from collections.abc import Callable

from tinyconv.codegen.llvm.arithmetic import Arithmetic
from tinyconv.codegen.llvm.function import type_name, vector_of
from tinyconv.ir.expr import Dot, Expr, Shuffle, broadcast

# For each, the intrinsic's name and the type of its operands' cells.
INTRINSICS = {
    "vpdpbusd": ("x86.avx512.vpdpbusd.{bits}", "i32"),
    "vpdpwssd": ("x86.avx512.vpdpwssd.{bits}", "i32"),
    "vdpbf16ps": ("x86.avx512bf16.dpbf16ps.{bits}", "bfloat"),
    "pmaddwd": ("x86.{pmaddwd}", "i16"),
    "sdot": ("aarch64.neon.sdot.v4i32.v16i8", "i8"),
}
PMADDWD = {128: "sse2.pmadd.wd", 256: "avx2.pmadd.wd", 512: "avx512.pmaddw.d.512"}


def emit_dot(own: Arithmetic, dot: Dot, sums: str, emit: Callable[[Expr], str]) -> str:
    """`sums` plus `dot`. A short vector is filled up to the instruction's length."""
    instruction, function = dot.instruction, own.function
    lanes, bits, (name, cell) = (
        instruction.lanes,
        32 * instruction.lanes,
        INTRINSICS[instruction.name],
    )
    whole = vector_of(cell, lanes * (1 if cell == "i32" else instruction.group))

    def filled(arithmetic: Arithmetic, value: str, count: int) -> str:
        picks = [lane % count for lane in range(lanes)]
        return value if count == lanes else arithmetic.shuffle([(value, count)], picks)

    def operand(expr: Expr) -> str:
        """By way of words, of which a processor can broadcast one as it loads it."""
        if isinstance(expr, Shuffle) and expr == broadcast(expr.sources[0], dot.lanes):
            expr = expr.sources[0]
        words = Arithmetic(function, "int32", expr.lanes // instruction.group, own.declared)
        value = function.value(f"bitcast {type_name(*expr.type)} {emit(expr)} to {words.type}")
        value = f"{type_name('int32', lanes)} {filled(words, value, words.lanes)}"
        return f"{whole} {function.value(f'bitcast {value} to {whole}')}"

    result, types = type_name(dot.dtype, lanes), [whole, whole]
    operands = [operand(dot.x), operand(dot.weight)]
    if instruction.accumulates:
        types, operands = [result, *types], [f"{result} {filled(own, sums, dot.lanes)}", *operands]
    callee = f"{result} @llvm.{name.format(bits=bits, pmaddwd=PMADDWD[bits])}"
    own.declared.add(f"declare {callee}({', '.join(types)})")
    value = function.value(f"call {callee}({', '.join(operands)})")
    value = value if dot.lanes == lanes else own.shuffle([(value, lanes)], range(dot.lanes))
    return value if instruction.accumulates else own.binary("add", sums, value)
