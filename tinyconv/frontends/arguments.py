"""Checks the arguments that users pass, and normalises each to the one form that ops take.

For example, `per_axis("stride", 2, rank=2, least=1)` is `(2, 2)`. In these functions `what` names
the argument in the error's message, and `least` is the smallest value allowed.
"""

from __future__ import annotations

import numbers
from collections.abc import Sequence
from typing import Any, Literal, TypeVar, cast, get_args

import numpy as np

from tinyconv.errors import GraphError, UnsupportedError
from tinyconv.ir.dtypes import DTYPES, FORMATS, DType, Narrow, teach_numpy
from tinyconv.ir.ops.convolution import Padding
from tinyconv.ir.ops.movement import PadMode
from tinyconv.ir.sizes import Size, can_prove, ceil_div, is_dynamic, larger, smaller
from tinyconv.ir.types import AxisRange, Layout, span

Word = TypeVar("Word", bound=str)
Ints = int | Sequence[int]
Precision = Literal["float32"] | Narrow

PRECISIONS: tuple[Precision, ...] = ("float32", *get_args(Narrow))


def choice(what: str, value: object, options: Sequence[Word]) -> Word:
    """Returns the option that a string names, ignoring its case and the spaces around it."""
    for option in options:
        if isinstance(value, str) and value.strip().lower() == option.lower():
            return option
    raise GraphError(f"{what} is {value!r}; choose from {', '.join(map(repr, options))}")


def _unwrapped(value: Any) -> Any:
    """Returns the Python number in an array or tensor with no axes, and anything else as it is."""
    return value.item() if getattr(value, "ndim", None) == 0 and hasattr(value, "item") else value


def integer(what: str, value: Any, least: int | None = None) -> int:
    """Returns an int. Refuses a bool, a float and a dynamic size."""
    if is_dynamic(value):
        raise UnsupportedError(f"{what} is the dynamic size {value}; it must be fixed")
    number = _unwrapped(value)
    if isinstance(number, bool) or not isinstance(number, numbers.Integral):
        raise GraphError(f"{what} is {value!r}; it must be an integer")
    if least is not None and int(number) < least:
        raise GraphError(f"{what} is {number}; it must be {least} or more")
    return int(number)


def real(what: str, value: Any) -> float:
    """Returns any real number as a float."""
    number = _unwrapped(value)
    if not isinstance(number, numbers.Real):
        raise GraphError(f"{what} is {value!r}; it must be a real number")
    return float(number)


def exact_real(what: str, value: Any) -> float:
    """Returns a float, or the integer itself where a float would round it."""
    number = _unwrapped(value)
    rounded = real(what, number)
    return number if isinstance(number, int) and number != rounded else rounded


def is_sequence(value: object) -> bool:
    """Tells whether `value` is a list, a tuple, a range, or an array with at least one axis."""
    return isinstance(value, list | tuple | range) or getattr(value, "ndim", 0) > 0


def integers(what: str, value: Any, least: int | None = None) -> tuple[int, ...]:
    """Returns one integer, or a sequence of them, as a tuple."""
    return tuple(integer(what, item, least) for item in (value if is_sequence(value) else [value]))


def size(what: str, value: Any, least: int | None = None) -> int:
    """Returns an int or a dynamic size. The range of a dynamic one is for the op to check."""
    return value if isinstance(value, Size) else integer(what, value, least)


def sizes(what: str, value: Any, least: int | None = None) -> tuple[int, ...]:
    """Returns one size, or a sequence of them, as a tuple. They may be dynamic."""
    return tuple(size(what, item, least) for item in (value if is_sequence(value) else [value]))


def per_axis(
    what: str, value: Any, rank: int, least: int, may_be_dynamic: bool = False
) -> tuple[int, ...]:
    """Returns an integer for each of `rank` axes. A single one applies to them all."""
    items = sizes(what, value, least) if may_be_dynamic else integers(what, value, least)
    if len(items) not in (1, rank):
        raise GraphError(f"{what} is {value!r}; give one integer, or one for each of {rank} axes")
    return items * rank if len(items) == 1 else items


def axis(value: Any, rank: int) -> int:
    """Returns an axis counted from the start. A negative `value` counts from the end."""
    dim = integer("dim", value)
    if not -rank <= dim < rank:
        raise GraphError(f"dim is {dim}; with {rank} axes it must be from {-rank} to {rank - 1}")
    return dim % rank


def axes(value: Any, rank: int) -> tuple[int, ...]:
    """Returns distinct axes, counted from the start and sorted."""
    dims = sorted(axis(dim, rank) for dim in integers("dim", value))
    if len(set(dims)) < len(dims):
        raise GraphError(f"dims {value!r} name an axis twice; give each once")
    return tuple(dims)


def from_start(bound: int, size: int) -> int:
    """Returns an index counted from the start of an axis. A negative one counts from the end."""
    if not is_dynamic(bound):
        return bound + size if bound < 0 else bound
    is_negative = smaller(larger(-bound, 0), 1)  # 1 or 0, since `if` cannot test a dynamic size
    return bound + size * is_negative


def index_range(position: int, count: int) -> AxisRange:
    """Returns the range of the one element that `[position]` keeps of `count` elements."""
    if not is_dynamic(position, count) and not -count <= position < count:
        raise GraphError(f"index is {position}; it must be from {-count} to {count - 1}")
    return span(from_start(position, count), 1, 1)


def slice_step(step: Any) -> int:
    """Returns a slice's step, which is 1 if it is None."""
    checked = 1 if step is None else integer("a slice's bound", step)
    if checked == 0:
        raise GraphError("a slice's step is 0; it must be positive or negative")
    return checked


def slice_limits(step: int, count: int) -> tuple[int, int]:
    """Returns the least and the greatest position at which a slice can start or end."""
    return (0, count) if step > 0 else (-1, count - 1)


def slice_bound(bound: Any, step: int, count: int, is_end: bool) -> int:
    """Returns a slice's start or end as `slice.indices` would, in the arithmetic of sizes."""
    low, high = slice_limits(step, count)
    if bound is None:
        return high if is_end == (step > 0) else low
    return larger(smaller(from_start(size("a slice's bound", bound), count), high), low)


def slice_range(start: Any, end: Any, step: Any, count: int) -> AxisRange:
    """Returns the range that `[start:end:step]` keeps of `count` elements, by Python's rules."""
    start = None if start is None else size("a slice's bound", start)
    end = None if end is None else size("a slice's bound", end)
    step = slice_step(step)
    if not is_dynamic(start, end, count):
        return range(count)[start:end:step]
    # A start past the end keeps nothing, so it can go unclamped, which is simpler.
    is_plain = step > 0 and start and can_prove(start >= 0)
    first = start if is_plain else slice_bound(start, step, count, is_end=False)
    stop = slice_bound(end, step, count, is_end=True)
    distance = stop - first if step > 0 else first - stop
    return span(first, step, larger(ceil_div(distance, abs(step)), 0))


def padding(value: Any, rank: int, rules: Sequence[str]) -> Padding:
    """Returns a convolution's padding: one of `rules`, or an amount or a pair for each axis."""
    if isinstance(value, str):
        return cast(Padding, choice("padding", value, rules))
    if not is_sequence(value) or not any(map(is_sequence, value)):
        amounts = sizes("padding", value)
        if rank == 1 and len(amounts) == 2:
            raise GraphError(f"padding {value!r} has 2 axes, not 1; write a pair as [{amounts}]")
        return per_axis("padding", value, rank, 0, may_be_dynamic=True)
    pairs = [sizes("padding", pair, 0) for pair in value]
    if len(pairs) != rank or not all(len(pair) in (1, 2) for pair in pairs):
        raise GraphError(f"padding is {value!r}; give a (before, after) for each of {rank} axes")
    return tuple((pair[0], pair[-1]) for pair in pairs)


def pad_mode(what: str, value: object) -> PadMode:
    """Returns how padding is filled. torch's convolutions say "zeros" for "constant"."""
    mode = choice(what, value, ("zeros", "constant", "reflect", "replicate", "circular"))
    return "constant" if mode == "zeros" else cast(PadMode, mode)


def dtype(value: Any) -> DType:
    """Returns the dtype for a name, or for a NumPy, torch or Python type."""
    name = str(value).lower().removeprefix("torch.")
    listed = ", ".join(map(repr, DTYPES))
    try:
        name = np.dtype(value if isinstance(value, type | np.dtype) else name).name
    except TypeError:  # NumPy does not know bfloat16, nor some of torch's other types.
        if name != "bfloat16" and not str(value).startswith("torch."):
            raise GraphError(f"dtype is {value!r}; choose from {listed}") from None
    for known in DTYPES:
        if name == known:
            teach_numpy(known)
            return known
    raise UnsupportedError(f"dtype is {name}; choose from {listed}")


def precision(value: Any) -> Precision:
    """Returns the precision for a name, its abbreviation, or a NumPy or torch type."""
    if value is None:
        return "float32"
    is_numpy = isinstance(value, type) and issubclass(value, np.generic)
    name = value.__name__ if is_numpy else str(value)
    name = name.strip().lower().removeprefix("torch.")
    for known in PRECISIONS:
        if name in (known, FORMATS[known].short, FORMATS[known].c_name, *FORMATS[known].aliases):
            return known
    raise GraphError(f"precision is {value!r}; choose from {', '.join(map(repr, PRECISIONS))}")


def layout(value: object, rank: int) -> Layout:
    """Returns the layout for "NCHW" or "NHWC" in any rank, or for a `Layout` with no blocks."""
    if isinstance(value, Layout) and value == Layout(value.order) and len(value.order) == rank:
        return value
    if choice("layout", value, ("NCHW", "NHWC")) == "NCHW":
        return Layout.plain(rank)
    if rank < 2:
        raise GraphError(f"'NHWC' needs a batch axis and a channel axis, but the rank is {rank}")
    return Layout.channels_last(rank)
