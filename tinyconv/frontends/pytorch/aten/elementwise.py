"""Converts ATen's activations, arithmetic, comparisons and casts."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

from tinyconv.frontends.builder import functions, logic
from tinyconv.frontends.builder.graph import Operand, Value
from tinyconv.frontends.builder.operands import arithmetic
from tinyconv.frontends.pytorch.aten.registry import converts, converts_as_named
from tinyconv.ir.scalar_functions import MATH_FUNCTIONS
from tinyconv.ir.sizes import is_dynamic

SELU_ALPHA = 1.6732632423543772
SELU_SCALE = 1.0507009873554805

converts_as_named(functions, "relu leaky_relu prelu sigmoid silu gelu glu mish softplus")
converts_as_named(functions, "hardsigmoid hardswish mul neg abs reciprocal rsqrt pow")
converts_as_named(functions, "minimum maximum detach")
converts_as_named(logic, "eq ne lt le gt ge floor ceil trunc sign floor_divide remainder fmod")
converts_as_named(logic, "bitwise_and bitwise_or bitwise_xor bitwise_not")
converts_as_named(logic, "logical_and logical_or logical_xor logical_not")
converts("bitwise_left_shift", "__lshift__")(logic.bitwise_left_shift)
converts("bitwise_right_shift", "__rshift__")(logic.bitwise_right_shift)
converts("__and__")(logic.bitwise_and)
converts("__or__")(logic.bitwise_or)
converts("__xor__")(logic.bitwise_xor)
for _name in MATH_FUNCTIONS:
    converts(_name)(partial(functions.math_function, _name))


@converts("clone", "contiguous", "alias", "_to_copy", "lift_fresh_copy")
def with_dtype(x: Value, *, dtype: Any = None, **placement: Any) -> Value:
    """Returns x, cast if there is a `dtype`. A graph has no devices or strides to change."""
    return x if dtype is None else functions.as_dtype(x, dtype)


converts("isnan")(lambda x: logic.ne(x, x))
converts("signbit")(lambda x: functions.copysign(1.0, x) < 0)
converts("fmax")(lambda x, y: functions.where(logic.ge(x, y) | (y != y), x, y))
converts("fmin")(lambda x, y: functions.where(logic.le(x, y) | (y != y), x, y))
converts("isinf")(lambda x: logic.eq(abs(x), math.inf))


@converts("round")
def _round(x: Value, decimals: int = 0) -> Value:
    if decimals == 0:
        return logic.round(x)
    scale = 10.0**decimals
    return logic.round(x * scale) / scale


@converts("clamp", "clip", "clamp_min")
def _clamp(x: Value, min: Operand = None, max: Operand = None) -> Value:
    if all(bound is None or isinstance(bound, int | float) for bound in (min, max)):
        return functions.clip(x, min, max)
    x = x if min is None else functions.maximum(x, min)
    return x if max is None else functions.minimum(x, max)


converts("clamp_max")(lambda x, max: _clamp(x, None, max))
converts("relu6")(lambda x: functions.clip(x, 0, 6))
converts("square")(lambda x: x * x)


@converts("hardtanh")
def _hardtanh(x: Value, min_val: float = -1, max_val: float = 1) -> Value:
    """Clips x to bounds that take its dtype, where `clamp` would promote x."""
    if "float" in x.dtype:
        return functions.clip(x, min_val, max_val)
    return functions.clip(x, int(min_val), int(max_val))


@converts("masked_fill")
def _masked_fill(x: Operand, mask: Operand, value: Operand) -> Value:
    """Fills x with a value that takes its dtype, where `where` would promote x."""
    if isinstance(value, Value):
        value = functions.as_dtype(value, x.dtype)
    elif "float" not in str(x.dtype) and not is_dynamic(value):
        value = bool(value) if "bool" in str(x.dtype) else int(value)
    return functions.where(mask, value, x)


def scaled(value: Operand, alpha: float) -> Operand:
    """Returns `value * alpha`, and adds no op if `alpha` is 1."""
    return value if alpha == 1 else value * alpha


converts("add")(lambda x, other, alpha=1: functions.add(x, scaled(other, alpha)))
converts("sub")(lambda x, other, alpha=1: functions.sub(x, scaled(other, alpha)))
converts("rsub")(lambda x, other, alpha=1: functions.sub(other, scaled(x, alpha)))
converts("selu")(lambda x: functions.elu(x, SELU_ALPHA) * SELU_SCALE)
converts("celu")(lambda x, alpha=1: functions.scaled_elu(x, alpha, 1 / alpha))


@converts("elu")
def _elu(x: Value, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Any:
    return scaled(functions.scaled_elu(x, alpha, input_scale), scale)


@converts("div", "true_divide")
def _div(x: Operand, other: Operand, rounding_mode: str | None = None) -> Value:
    return arithmetic(f"{rounding_mode}_divide" if rounding_mode else "div", x, other)
