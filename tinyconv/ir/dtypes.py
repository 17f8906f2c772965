"""The one table of number formats: those that values have, and those that operands round to."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Literal, NamedTuple, get_args

DType = Literal["float32", "float64"]
Narrow = Literal["tf32", "float16", "bfloat16"]
Combiner = Literal["add", "max"]


class Format(NamedTuple):
    bytes: int
    digits: int  # significant bits
    short: str  # in dumps
    spelled: str  # in C and LLVM, or for a narrow one in PTX
    aliases: tuple[str, ...] = ()


FORMATS: dict[DType | Narrow, Format] = {
    "float64": Format(8, 53, "f64", "double"),
    "float32": Format(4, 24, "f32", "float", ("fp32", "single")),
    "tf32": Format(4, 11, "tf32", "tf32", ("tensorfloat32", "tfloat32")),
    "float16": Format(2, 11, "f16", "f16", ("fp16", "half")),
    "bfloat16": Format(2, 8, "bf16", "bf16"),
}
DTYPES: tuple[DType, ...] = get_args(DType)
ITEM_SIZE = {name: format.bytes for name, format in FORMATS.items()}
IDENTITY: dict[Combiner, float] = {"add": 0.0, "max": -math.inf}


def promoted(dtypes: Iterable[DType]) -> DType:
    """The dtype of arithmetic on values of these."""
    return max(dtypes, key=lambda dtype: FORMATS[dtype].digits)
