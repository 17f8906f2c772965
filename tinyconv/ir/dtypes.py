"""The one table of number formats: those that values have, and those that operands round to."""

from __future__ import annotations

import math
from collections.abc import Iterable
from functools import reduce
from importlib import import_module
from typing import Literal, NamedTuple, get_args

from tinyconv.ir.frozen import frozen

DType = Literal[
    "bool", "uint8", "int8", "int16", "int32", "int64", "float16", "bfloat16", "float32", "float64"
]
Narrow = Literal["tf32", "float16", "bfloat16"]
Combiner = Literal["add", "max"]


class Format(NamedTuple):
    bytes: int
    digits: int  # significant bits, apart from a sign
    short: str  # in dumps
    spelled: str  # in C, or for a narrow one in PTX
    aliases: tuple[str, ...] = ()


FORMATS: dict[DType | Narrow, Format] = {
    "float64": Format(8, 53, "f64", "double"),
    "float32": Format(4, 24, "f32", "float", ("fp32", "single")),
    "tf32": Format(4, 11, "tf32", "tf32", ("tensorfloat32", "tfloat32")),
    "float16": Format(2, 11, "f16", "f16", ("fp16", "half")),
    "bfloat16": Format(2, 8, "bf16", "bf16"),
    "int64": Format(8, 63, "i64", "int64_t"),
    "int32": Format(4, 31, "i32", "int32_t"),
    "int16": Format(2, 15, "i16", "int16_t"),
    "int8": Format(1, 7, "i8", "int8_t"),
    "uint8": Format(1, 8, "u8", "uint8_t"),
    "bool": Format(1, 1, "bool", "bool"),
}
DTYPES: tuple[DType, ...] = tuple(d for d in get_args(DType) if d != "int16")  # only passes make it
BYTES = frozenset(["uint8", "int8"])
HALVES = frozenset(["float16", "bfloat16"])  # only at a program's edges; see `widen_halves`
FLOATS = HALVES | {"float32", "float64"}
UNSIGNED = frozenset(["bool", "uint8"])
ITEM_SIZE = {name: format.bytes for name, format in FORMATS.items()}
IDENTITY: dict[Combiner, float] = {"add": 0.0, "max": -math.inf}  # see `nearest_integer`


def teach_numpy(dtype: DType) -> None:
    """It knows bfloat16 only from a library that nothing else needs."""
    if dtype == "bfloat16":
        import_module("ml_dtypes")


def category(dtype: DType) -> int:
    """Booleans come before integers, and those before floats."""
    return (dtype != "bool") + (dtype in FLOATS)


def limits(dtype: DType) -> tuple[int, int]:
    """Of one that is not a float."""
    end = 1 << FORMATS[dtype].digits
    return 0 if dtype in UNSIGNED else -end, end - 1


def nearest_integer(number: float, dtype: DType) -> int:
    """What a constant means in an integer type, in which -inf is the lowest value."""
    low, high = limits(dtype)
    return int(min(max(number, low), high))


def _promoted(first: DType, second: DType) -> DType:
    if {first, second} in (BYTES, HALVES):
        return "float32" if first in HALVES else "int32"
    return max(first, second, key=lambda dtype: (category(dtype), FORMATS[dtype].digits))


def promoted(dtypes: Iterable[DType]) -> DType:
    """The dtype of arithmetic on values of these. Where torch has int16, it is int32."""
    return reduce(_promoted, dtypes)


def real(dtype: DType) -> Literal["float32", "float64"]:
    """That in which a kernel computes with fractions."""
    return "float64" if dtype == "float64" else "float32"


def lane_bytes(dtype: DType) -> int:
    """Smaller values mostly meet float32 in a kernel, so they get no more lanes than it."""
    return max(ITEM_SIZE[dtype], 4)


@frozen
class DotProduct:
    """An instruction that adds to each 32-bit lane the products of the operands' cells in it."""

    name: str
    x: DType
    weight: DType
    lanes: int
    slots: float = 1.0  # its cost, in multiply-adds
    accumulates: bool = True  # otherwise an addition follows it

    @property
    def group(self) -> int:
        return 4 // ITEM_SIZE[self.x]

    @property
    def sums(self) -> DType:
        return "float32" if self.x in FLOATS else "int32"
