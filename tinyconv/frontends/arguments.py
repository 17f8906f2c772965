"""Turns arguments, as people write them, into the one form that ops take."""

from __future__ import annotations

import numbers
import sys
from collections.abc import Sequence
from typing import Any, Literal, TypeVar, cast, get_args

import numpy as np

from tinyconv.errors import GraphError, UnsupportedError
from tinyconv.ir.arrays import is_exotic_float
from tinyconv.ir.dtypes import DTYPES, FORMATS, DType, Narrow, teach_numpy
from tinyconv.ir.evaluate import Array
from tinyconv.ir.ops.convolution import Padding
from tinyconv.ir.sizes import Size, can_prove, ceil_div, is_dynamic, larger, smaller
from tinyconv.ir.types import AxisRange, Layout, span

Word = TypeVar("Word", bound=str)
Ints = int | Sequence[int]
Precision = Literal["float32"] | Narrow

PRECISIONS: tuple[Precision, ...] = ("float32", *get_args(Narrow))


def is_tensor(value: object) -> bool:
    """Whether `value` is a torch tensor, without importing torch."""
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)


def real_array(value: Any) -> Array:
    """Any array, tensor, nested list or scalar of real numbers. Raises ValueError otherwise."""
    try:
        if is_tensor(value):
            # NumPy lacks bfloat16 and the 8-bit floats; float32 holds them all exactly.
            narrow = value.is_floating_point() and value.element_size() < 4
            value = (value.float() if narrow else value).numpy(force=True)
        array = np.asarray(value)
        array = array.astype(np.float32) if is_exotic_float(array) else array
    except (TypeError, RuntimeError) as error:
        raise ValueError(str(error)) from error
    if array.dtype.kind not in "biuf":
        found = type(value).__name__ if array.dtype.kind == "O" else f"dtype {array.dtype}"
        raise ValueError(f"got {found}; give an array or tensor of real numbers")
    return array


def choice(what: str, value: object, options: Sequence[Word]) -> Word:
    for option in options:
        if isinstance(value, str) and value.strip().lower() == option.lower():
            return option
    raise GraphError(f"{what} is {value!r}; choose from {', '.join(map(repr, options))}")


def integer(what: str, value: Any, least: int | None = None) -> int:
    if is_dynamic(value):
        raise UnsupportedError(f"{what} is the open size {value}; it must be fixed")
    number = value.item() if getattr(value, "ndim", None) == 0 else value
    if isinstance(number, bool) or not isinstance(number, numbers.Integral):
        raise GraphError(f"{what} is {value!r}; it must be an integer")
    if least is not None and int(number) < least:
        raise GraphError(f"{what} is {number}; it must be {least} or more")
    return int(number)


def real(what: str, value: Any) -> float:
    number = value.item() if getattr(value, "ndim", None) == 0 else value
    if not isinstance(number, numbers.Real):
        raise GraphError(f"{what} is {value!r}; it must be a real number")
    return float(number)


def exact_real(what: str, value: Any) -> float:
    """Gives a float, or the integer itself where a float would round it."""
    number = value.item() if getattr(value, "ndim", None) == 0 else value
    rounded = real(what, number)
    return number if isinstance(number, int) and number != rounded else rounded


def is_sequence(value: object) -> bool:
    return isinstance(value, list | tuple | range) or getattr(value, "ndim", 0) > 0


def integers(what: str, value: Any, least: int | None = None) -> tuple[int, ...]:
    return tuple(integer(what, item, least) for item in (value if is_sequence(value) else [value]))


def size(what: str, value: Any, least: int | None = None) -> int:
    """An integer or an open size, whose range is then for the op to check."""
    return value if isinstance(value, Size) else integer(what, value, least)


def sizes(what: str, value: Any, least: int | None = None) -> tuple[int, ...]:
    return tuple(size(what, item, least) for item in (value if is_sequence(value) else [value]))


def per_axis(
    what: str, value: Any, rank: int, least: int, may_be_dynamic: bool = False
) -> tuple[int, ...]:
    given = (sizes if may_be_dynamic else integers)(what, value, least)
    if len(given) not in (1, rank):
        raise GraphError(f"{what} is {value!r}; give one integer, or one for each of {rank} axes")
    return given * (rank // len(given))


def axis(value: Any, rank: int) -> int:
    dim = integer("dim", value)
    if not -rank <= dim < rank:
        raise GraphError(f"dim is {dim}; with {rank} axes it must be from {-rank} to {rank - 1}")
    return dim % rank


def axes(value: Any, rank: int) -> tuple[int, ...]:
    dims = sorted(axis(dim, rank) for dim in integers("dim", value))
    if len(set(dims)) < len(dims):
        raise GraphError(f"dims {value!r} name an axis twice; give each once")
    return tuple(dims)


def _from_start(bound: int, size: int) -> int:
    """A negative bound counts from the end."""
    if not is_dynamic(bound):
        return bound + size if bound < 0 else bound
    return bound + size * smaller(larger(-bound, 0), 1)


def cell(position: int, count: int) -> AxisRange:
    if not is_dynamic(position, count) and not -count <= position < count:
        raise GraphError(f"index is {position}; it must be from {-count} to {count - 1}")
    return span(_from_start(position, count), 1, 1)


def cells(start: Any, end: Any, step: Any, count: int) -> AxisRange:
    """What `start:end:step` keeps of an axis."""
    bounds = [None if v is None else size("a slice's bound", v) for v in (start, end)]
    if (step := 1 if step is None else integer("a slice's bound", step)) == 0:
        raise GraphError("a slice's step is 0; it must be positive or negative")
    if not is_dynamic(*bounds, count):
        return range(count)[bounds[0] : bounds[1] : step]
    low, high = (0, count) if step > 0 else (-1, count - 1)
    first, stop = (
        default if bound is None else larger(smaller(_from_start(bound, count), high), low)
        for bound, default in zip(bounds, (low, high) if step > 0 else (high, low), strict=True)
    )
    if step > 0 and bounds[0] and can_prove(bounds[0] >= 0):
        first = bounds[0]  # past the end it keeps nothing, so it needs no clipping
    distance = stop - first if step > 0 else first - stop
    return span(first, step, larger(ceil_div(distance, abs(step)), 0))


def padding(value: Any, rank: int, rules: Sequence[str]) -> Padding:
    if isinstance(value, str):
        return cast(Padding, choice("padding", value, rules))
    if not is_sequence(value) or not any(map(is_sequence, value)):
        if rank == 1 and len(pair := sizes("padding", value)) == 2:
            raise GraphError(f"padding {value!r} has 2 axes, not 1; write a pair as [{pair}]")
        return per_axis("padding", value, rank, 0, may_be_dynamic=True)
    pairs = [sizes("padding", pair, 0) for pair in value]
    if len(pairs) != rank or not all(len(pair) in (1, 2) for pair in pairs):
        raise GraphError(f"padding is {value!r}; give a (before, after) for each of {rank} axes")
    return tuple((pair[0], pair[-1]) for pair in pairs)


def dtype(value: Any) -> DType:
    """A name, or a NumPy, torch or Python type."""
    name, listed = str(value).lower().removeprefix("torch."), ", ".join(map(repr, DTYPES))
    try:
        name = np.dtype(value if isinstance(value, type | np.dtype) else name).name
    except TypeError:
        if name != "bfloat16" and not str(value).startswith("torch."):
            raise GraphError(f"dtype is {value!r}; choose from {listed}") from None
    for known in DTYPES:
        if name == known:
            teach_numpy(known)
            return known
    raise UnsupportedError(f"dtype is {name}; choose from {listed}")


def precision(value: Any) -> Precision:
    """A name or its abbreviation, or a NumPy or torch type."""
    if value is None:
        return "float32"
    is_numpy = isinstance(value, type) and issubclass(value, np.generic)
    name = value.__name__ if is_numpy else str(value)
    name = name.strip().lower().removeprefix("torch.")
    for known in PRECISIONS:
        if name in (known, FORMATS[known].short, FORMATS[known].spelled, *FORMATS[known].aliases):
            return known
    raise GraphError(f"precision is {value!r}; choose from {', '.join(map(repr, PRECISIONS))}")


def layout(value: object, rank: int) -> Layout:
    if isinstance(value, Layout) and value == Layout(value.order) and len(value.order) == rank:
        return value
    if choice("layout", value, ("NCHW", "NHWC")) == "NCHW":
        return Layout.plain(rank)
    if rank < 2:
        raise GraphError(f"'NHWC' needs a batch axis and a channel axis, but the rank is {rank}")
    return Layout.channels_last(rank)
