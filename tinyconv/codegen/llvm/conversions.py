"""Emits conversions between dtypes, as `ops.Cast` defines them.

A 16-bit float is kept as an `i16`, and converts to and from float32 by arithmetic on its bits,
since LLVM would call a library on an old processor. The formats are:

               sign   exponent   mantissa   bias
    float32       1          8         23    127
    bfloat16      1          8          7    127    the upper half of a float32
    float16       1          5         10     15
"""

from __future__ import annotations

import math

from tinyconv.codegen.llvm.arithmetic import ArithmeticEmitter
from tinyconv.codegen.llvm.elementary import Elementary
from tinyconv.codegen.llvm.function import FunctionBuilder
from tinyconv.codegen.llvm.integers import Integers
from tinyconv.ir.dtypes import FLOATS, HALVES, UNSIGNED, DType, limits, saturating_dtype

# A float16 without its sign, shifted left by MANTISSA_GAP, reads as a float32 that is too small by
# the factor EXPONENT_GAP. That holds of subnormal numbers too.
MANTISSA_GAP = 23 - 10
EXPONENT_GAP = 2.0 ** (127 - 15)
FLOAT16_MAGNITUDE = 0x7FFF  # all bits but the sign
FLOAT16_INFINITY = 0x7C00
FLOAT32_INFINITY = 0xFF << 23


def arithmetic_for(
    function: FunctionBuilder, dtype: DType, lanes: int, declared: set[str]
) -> ArithmeticEmitter:
    """Returns the emitter for values of one type. That of a 16-bit float only moves its bits."""
    kind = Elementary if dtype in FLOATS and dtype not in HALVES else Integers
    return kind(function, dtype, lanes, declared)


def _retyped(emitter: ArithmeticEmitter, dtype: DType) -> ArithmeticEmitter:
    """Returns the emitter for as many lanes of another dtype."""
    return arithmetic_for(emitter.function, dtype, emitter.lanes, emitter.declared)


def _cast(instruction: str, old: ArithmeticEmitter, x: str, new: ArithmeticEmitter) -> str:
    return old.function.value(f"{instruction} {old.type} {x} to {new.type}")


def convert(old: ArithmeticEmitter, x: str, dtype: DType) -> str:
    """Converts `x`, which is of the type that `old` emits, to `dtype`."""
    source = old.dtype
    if source == dtype:
        return x
    new = _retyped(old, dtype)
    if source in HALVES:
        return convert(_retyped(old, "float32"), _from_half(old, x), dtype)
    if dtype in HALVES:
        return _to_half(new, convert(old, x, "float32"))
    if dtype == "bool":
        return old.boolean(old.holds("une", x, 0))
    if source in FLOATS:
        if dtype in FLOATS:
            return _cast("fpext" if dtype == "float64" else "fptrunc", old, x, new)
        return _to_integer(old, x, new)
    if dtype in FLOATS:
        return _cast("uitofp" if source in UNSIGNED else "sitofp", old, x, new)
    if new.bits == old.bits:
        return x
    if new.bits < old.bits:
        return _cast("trunc", old, x, new)
    return _cast("zext" if source in UNSIGNED else "sext", old, x, new)


def _to_integer(floats: ArithmeticEmitter, x: str, integers: ArithmeticEmitter) -> str:
    """Truncates a float, saturating at 32 or 64 bits. NaN gives 0, and a narrower dtype wraps."""
    wide = saturating_dtype(integers.dtype)
    if wide != integers.dtype:
        return convert(_retyped(floats, wide), convert(floats, x, wide), integers.dtype)
    if wide == "uint64":
        # The upper half of its range is that of int64, moved up by the top bit.
        top = 1 << 63
        is_high = floats.holds("oge", x, top)
        rest = convert(floats, floats.binary("sub", x, floats.select(is_high, top, 0.0)), "int64")
        return integers.binary("or", rest, integers.select(is_high, top, 0))
    # LLVM's own saturating conversion goes lane by lane.
    lowest, highest = limits(wide)
    is_too_large = floats.holds("oge", x, -lowest)  # A float holds this exactly, unlike `highest`.
    x = floats.choose("uno", x, x, 0.0, x)
    x = floats.choose("olt", x, lowest, lowest, x)
    return integers.select(is_too_large, highest, _cast("fptosi", floats, x, integers))


def _from_half(halves: ArithmeticEmitter, x: str) -> str:
    """Widens a 16-bit float to float32."""
    words, floats = _retyped(halves, "int32"), _retyped(halves, "float32")
    bits = _cast("zext", halves, x, words)
    if halves.dtype == "bfloat16":
        return _cast("bitcast", words, words.binary("shl", bits, 16), floats)
    shifted = words.binary("shl", words.binary("and", bits, FLOAT16_MAGNITUDE), MANTISSA_GAP)
    scaled = floats.binary("mul", _cast("bitcast", words, shifted, floats), EXPONENT_GAP)
    if_finite = _cast("bitcast", floats, scaled, words)
    # An infinity or a NaN keeps its mantissa, and gets the highest exponent.
    otherwise = words.binary("or", shifted, FLOAT32_INFINITY)
    magnitude = words.choose("oge", shifted, FLOAT16_INFINITY << MANTISSA_GAP, otherwise, if_finite)
    sign = words.binary("shl", words.binary("lshr", bits, 15), 31)
    return _cast("bitcast", words, words.binary("or", magnitude, sign), floats)


def _to_half(halves: ArithmeticEmitter, x: str) -> str:
    """Rounds a float32 to the nearest 16-bit float."""
    words, floats = _retyped(halves, "int32"), _retyped(halves, "float32")
    is_bfloat = halves.dtype == "bfloat16"
    nearest = floats.rounded("round_bfloat16" if is_bfloat else "round_float16", x)
    # A NaN with only low bits set would become an infinity, so it gives way to the usual NaN.
    nearest = floats.choose("uno", x, x, math.nan, nearest)
    if is_bfloat:
        bits = words.binary("lshr", _cast("bitcast", floats, nearest, words), 16)
    else:
        scaled = _cast("bitcast", floats, floats.binary("mul", nearest, 1 / EXPONENT_GAP), words)
        sign = words.binary("shl", words.binary("lshr", _cast("bitcast", floats, x, words), 31), 15)
        shifted = words.binary("lshr", scaled, MANTISSA_GAP)
        bits = words.binary("or", words.binary("and", shifted, FLOAT16_MAGNITUDE), sign)
    return _cast("trunc", words, bits, halves)
