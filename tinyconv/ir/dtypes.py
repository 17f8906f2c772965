"""The table of dtypes, and the rules that follow from it: limits, promotion and casts.

To add an integer dtype, put its name in `DType` and its row in `FORMATS`. Other code asks the table
for what it needs, and lists no names. NumPy and torch know a dtype by the name that it has here,
and ONNX knows it through NumPy.

The table also has the narrow formats to which a GPU's matrix unit rounds its operands.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from functools import cache, reduce
from importlib import import_module
from typing import Literal, NamedTuple, get_args

from tinyconv.errors import GraphError
from tinyconv.ir.frozen import frozen

DType = Literal[
    "bool",
    "uint8", "uint16", "uint32", "uint64",
    "int8", "int16", "int32", "int64",
    "float16", "bfloat16", "float32", "float64",
]  # fmt: skip
Narrow = Literal["tf32", "float16", "bfloat16"]
Combiner = Literal["add", "mul", "max"]


class Format(NamedTuple):
    """Describes how a number is stored, and what each language calls its type."""

    kind: Literal["bool", "unsigned", "signed", "float"]
    bytes: int
    digits: int  # significant bits, apart from a sign
    short: str  # in the IR's text
    c_name: str  # in C, or for a narrow format in PTX
    cuda: str  # in CUDA C, where the generated source defines the names that the language lacks
    llvm: str  # A half is an integer there, since only its bits are moved.
    aliases: tuple[str, ...] = ()  # other names that `precision=` accepts


FORMATS: dict[DType | Narrow, Format] = {
    "float64": Format("float", 8, 53, "f64", "double", "double", "double"),
    "float32": Format("float", 4, 24, "f32", "float", "float", "float", ("fp32", "single")),
    "tf32": Format("float", 4, 11, "tf32", "tf32", "tf32", "i32", ("tensorfloat32", "tfloat32")),
    "float16": Format("float", 2, 11, "f16", "f16", "float16", "i16", ("fp16", "half")),
    "bfloat16": Format("float", 2, 8, "bf16", "bf16", "bfloat16", "i16"),
    # CUDA C gets names of its own for 64 bits, since headers differ on what int64_t is.
    "int64": Format("signed", 8, 63, "i64", "int64_t", "int64", "i64"),
    "int32": Format("signed", 4, 31, "i32", "int32_t", "int32_t", "i32"),
    "int16": Format("signed", 2, 15, "i16", "int16_t", "int16_t", "i16"),
    "int8": Format("signed", 1, 7, "i8", "int8_t", "int8_t", "i8"),
    "uint64": Format("unsigned", 8, 64, "u64", "uint64_t", "uint64", "i64"),
    "uint32": Format("unsigned", 4, 32, "u32", "uint32_t", "uint32_t", "i32"),
    "uint16": Format("unsigned", 2, 16, "u16", "uint16_t", "uint16_t", "i16"),
    "uint8": Format("unsigned", 1, 8, "u8", "uint8_t", "uint8_t", "i8"),
    "bool": Format("bool", 1, 1, "bool", "bool", "bool", "i8"),
}

DTYPES: tuple[DType, ...] = get_args(DType)
ITEM_SIZE = {name: format.bytes for name, format in FORMATS.items()}


def _of_kind(*kinds: str) -> frozenset[str]:
    return frozenset(dtype for dtype in DTYPES if FORMATS[dtype].kind in kinds)


FLOATS = _of_kind("float")
INTEGERS = _of_kind("signed", "unsigned")
UNSIGNED = _of_kind("bool", "unsigned")
# Halves occur only at a program's edges; see `widen_halves`.
HALVES = frozenset(dtype for dtype in DTYPES if dtype in FLOATS and ITEM_SIZE[dtype] == 2)
# These are the dtypes of quantised values.
BYTES = frozenset(dtype for dtype in DTYPES if dtype in INTEGERS and ITEM_SIZE[dtype] == 1)

# What a reduction starts from. In an integer dtype, -inf stands for the lowest value.
IDENTITY: dict[Combiner, float] = {"add": 0.0, "mul": 1.0, "max": -math.inf}


def teach_numpy(dtype: DType) -> None:
    """Makes NumPy know the dtype's name. For bfloat16 that takes a library, which loads late."""
    if dtype == "bfloat16":
        import_module("ml_dtypes")


def category(dtype: DType) -> int:
    """Returns the dtype's rank in promotion: booleans come before integers, and floats last."""
    return {"bool": 0, "unsigned": 1, "signed": 1, "float": 2}[FORMATS[dtype].kind]


def limits(dtype: DType) -> tuple[int, int]:
    """Returns the lowest and the highest value of an integer or boolean dtype."""
    end = 1 << FORMATS[dtype].digits
    return 0 if dtype in UNSIGNED else -end, end - 1


def nearest_integer(number: float, dtype: DType) -> int:
    """Returns what a constant means in an integer dtype, in which -inf is the lowest value."""
    low, high = limits(dtype)
    return int(min(max(number, low), high))


def wrapped(number: int, dtype: DType) -> int:
    """Returns the value of an integer dtype that has the same low bits as `number`."""
    low, high = limits(dtype)
    return (number - low) % (high - low + 1) + low


def holds(wide: DType, narrow: DType) -> bool:
    """Tells whether `wide` has every value of `narrow`."""
    if wide == narrow:
        return True
    if narrow in FLOATS:
        return wide in FLOATS and ITEM_SIZE[wide] > ITEM_SIZE[narrow]
    if wide in FLOATS:
        return FORMATS[wide].digits >= FORMATS[narrow].digits
    (low, high), (narrow_low, narrow_high) = limits(wide), limits(narrow)
    return low <= narrow_low and narrow_high <= high


@cache
def _promoted(first: DType, second: DType) -> DType:
    if category(first) != category(second):
        return max(first, second, key=category)
    alike = [dtype for dtype in DTYPES if category(dtype) == category(first)]
    wide_enough = [dtype for dtype in alike if holds(dtype, first) and holds(dtype, second)]
    if not wide_enough:
        raise GraphError(f"no dtype holds both {first} and {second}; convert one with tc.cast")
    return min(wide_enough, key=ITEM_SIZE.__getitem__)


def promoted(dtypes: Iterable[DType]) -> DType:
    """Returns the dtype of arithmetic on values of these dtypes, by torch's rule.

    That is the smallest dtype that holds all those of the highest category. There is none for
    uint64 and a signed integer, which raises GraphError.
    """
    return reduce(_promoted, dtypes)


def saturating_dtype(dtype: DType) -> DType:
    """Returns the dtype at whose limits a float stops when it is cast to the integer `dtype`.

    From there it wraps round into `dtype`, if that is narrower. On the way to uint64, a negative
    float stops at the lowest int64, and wraps round likewise.
    """
    return dtype if dtype == "uint64" else promoted([dtype, "int32"])


def real(dtype: DType) -> Literal["float32", "float64"]:
    """Returns the dtype in which a kernel computes with fractions, for operands of `dtype`."""
    return "float64" if dtype == "float64" else "float32"


def lane_bytes(dtype: DType) -> int:
    """Returns the room that one element takes in a vector.

    Smaller values mostly meet float32 in a kernel, so they get no more lanes than it.
    """
    return max(ITEM_SIZE[dtype], 4)


@frozen
class DotProduct:
    """Describes an instruction that adds to each 32-bit lane the products of the elements in it."""

    name: str
    x: DType
    weight: DType
    lanes: int
    slots: float = 1.0  # its cost, in multiply-adds
    accumulates: bool = True  # otherwise an addition follows it

    @property
    def group(self) -> int:
        """The number of products that go into one lane."""
        return 4 // ITEM_SIZE[self.x]

    @property
    def sums(self) -> DType:
        """The dtype of the result."""
        return "float32" if self.x in FLOATS else "int32"
