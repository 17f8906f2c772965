"""Parses the key of `x[key]` by NumPy's rules, for indexing.py and assigning.py.

A key has *parts*: slices, integers, None, `...`, and arrays of integers or booleans. Slices and
integers alone are NumPy's basic indexing. With an array it is advanced indexing: the arrays and the
integers broadcast together, and their common axes replace those that they index. The new axes stay
in place if those parts are adjacent, and otherwise come first. For x of shape (4, 5, 6):

    x[1:3, [0, 2], [1, 1]]  has the shape (2, 2): the slice's axis, then the arrays'
    x[[0, 2, 3], :, 1]      has the shape (3, 5): the arrays' axis, then the slice's
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tinyconv.errors import GraphError, UnsupportedError
from tinyconv.frontends import arguments
from tinyconv.frontends.builder import masks
from tinyconv.frontends.builder.graph import Operand, Value
from tinyconv.frontends.builder.operands import as_value, check_graph
from tinyconv.frontends.builder.promotion import dtype_beside
from tinyconv.frontends.builder.sizes import slice_range
from tinyconv.ir.arrays import is_tensor
from tinyconv.ir.evaluate import Array
from tinyconv.ir.ops.requirements import all_equal
from tinyconv.ir.sizes import is_dynamic
from tinyconv.ir.types import AxisRange, Shape, length, span


@dataclass(frozen=True)
class ConstantKey:
    """A key that holds no values, as three steps: reshape, slice, then index by arrays."""

    shape: Shape  # the shape of x, with an axis of size 1 for each None
    ranges: tuple[AxisRange, ...]  # what slices and integers keep of each of those axes
    kept: tuple[int, ...]  # the axes that are sliced, and so remain in the result
    arrays: dict[int, Array]  # the indices for each axis that an array indexes, all of one rank
    place: int  # how many of the kept axes come before the arrays' axes in the result

    @property
    def arrays_shape(self) -> Shape:
        """Returns the shape to which the arrays broadcast."""
        return np.broadcast_shapes(*(array.shape for array in self.arrays.values()))

    @property
    def result_shape(self) -> Shape:
        """Returns the shape of `x[key]`."""
        sizes = [length(self.ranges[axis]) for axis in self.kept]
        return *sizes[: self.place], *self.arrays_shape, *sizes[self.place :]


class RuntimeKey(NamedTuple):
    """A key that holds values, as two steps: slice, then gather."""

    slices: tuple[Any, ...]  # the key, with `:` in the place of each value, array and integer
    indices: dict[int, Any]  # those other parts, by their axis in `x[slices]`
    place: int  # how many sliced axes come before the indices' axes in the result


def parts_of(key: Any) -> tuple[Any, ...]:
    """Returns the parts of a key, which has just one unless it is a tuple."""
    return key if isinstance(key, tuple) else (key,)


def values_in(key: Any) -> list[Value]:
    """Returns the parts of a key that are computed at run time."""
    return [part for part in parts_of(key) if isinstance(part, Value)]


def bounds_in(key: Any) -> list[Any]:
    """Returns the starts and the ends of a key's slices, which may be values too."""
    return [x for part in parts_of(key) if isinstance(part, slice) for x in (part.start, part.stop)]


def is_slicing(part: Any) -> bool:
    """Tells whether a part is a slice, None or `...`, and so holds no indices."""
    return part is None or part is ... or isinstance(part, slice)


def in_graph_of(key: Any, x: Operand) -> Operand:
    """Makes a constant of an array that values index, such as an embedding table, in their graph.

    It keeps its own dtype, but a NumPy array of float64 is taken as float32.
    """
    values = values_in((*parts_of(key), *bounds_in(key)))
    if isinstance(x, Value) or not values:
        return x
    dtype = None if is_tensor(x) else dtype_beside(x, "bool")
    return as_value(values[0].graph, x, dtype)


def constant_indices(indices: Any) -> Array:
    """Returns an integer, a list or a tensor of indices as an array. Refuses a value."""
    if isinstance(indices, Value):
        raise UnsupportedError(
            f"the indices {indices.name!r} are computed at run time; they must be constant"
        )
    if is_dynamic(indices):
        return np.array(indices, object)
    return np.asarray(indices.numpy(force=True) if is_tensor(indices) else indices)


def checked_indices(indices: Any, size: int) -> Array:
    """Checks constant indices into an axis of `size`, and counts negative ones from its start."""
    table = constant_indices(indices)
    if is_dynamic(size):
        if table.min(initial=0) < 0:
            raise UnsupportedError(f"an array counts from the end of the dynamic size {size}")
        size = int(table.max(initial=0)) + 1  # The op's shape constraint checks the real size.
    if table.size and (table.dtype.kind not in "iu" or table.min() < -size or table.max() >= size):
        raise GraphError(
            f"indices are out of bounds; they must be integers from {-size} to {size - 1}"
        )
    return np.asarray(table.astype(np.int64) % max(size, 1))


def _axes_indexed(part: Any) -> int:
    """Returns how many axes of x a part indexes, counting none for `...`."""
    if isinstance(part, np.ndarray):
        return part.ndim if part.dtype == bool else 1
    return 1 if isinstance(part, slice) else 0


def _match_axes(parts: list[Any], shape: Shape) -> list[tuple[int, Any]]:
    """Pairs the size of each axis with the slice, or the array of integers, that indexes it.

    None adds an axis of size 1. A mask becomes the indices of its True elements, on each axis.
    """
    unindexed = len(shape) - sum(map(_axes_indexed, parts))
    if unindexed < 0 or sum(part is ... for part in parts) > 1:
        raise GraphError(f"too many indices, or ellipses, for the shape {shape}")
    remaining = list(shape)
    axes: list[tuple[int, Any]] = []
    for part in parts:
        if part is None:
            axes.append((1, slice(None)))
        elif part is ...:
            axes += [(remaining.pop(0), slice(None)) for _ in range(unindexed)]
        elif isinstance(part, slice) or part.dtype != bool:
            axes.append((remaining.pop(0), part))
        else:
            sizes = tuple(remaining.pop(0) for _ in part.shape)
            if sizes != part.shape and part.size:
                raise GraphError(f"a mask has the shape {part.shape}, but its axes have {sizes}")
            # A lone True or False masks a new axis of size 1.
            axes += zip(sizes or (1,), np.atleast_1d(part).nonzero(), strict=True)
    return axes + [(size, slice(None)) for size in remaining]


def _are_adjacent(numbers: list[int]) -> bool:
    """Tells whether increasing numbers have no gap."""
    return numbers[-1] - numbers[0] < len(numbers)


def _integer_range(index: Array, size: int) -> AxisRange:
    """Returns the range of the one element that an integer part keeps."""
    if is_dynamic(size, index.item()):
        return arguments.index_range(arguments.size("an index", index.item()), size)
    position = int(checked_indices(index, size))
    return range(position, position + 1)


def _aligned_arrays(arrays: dict[int, Array], shape: Shape) -> dict[int, Array]:
    """Checks the array of indices for each axis, and gives them all one rank."""
    try:
        common = np.broadcast_shapes(*(array.shape for array in arrays.values()))
    except ValueError:
        raise GraphError("the arrays of indices must broadcast to one shape") from None
    aligned = {}
    for axis, array in arrays.items():
        if 0 in common:  # Nothing is read, so no index is out of bounds.
            array = np.broadcast_to(array, common)
        array = checked_indices(array, shape[axis])
        aligned[axis] = array.reshape((1,) * (len(common) - array.ndim) + array.shape)
    return aligned


def parse_constant_key(key: Any, shape: Shape) -> ConstantKey:
    """Parses a key that holds no values, for a tensor of `shape`."""
    parts = [part if is_slicing(part) else constant_indices(part) for part in parts_of(key)]
    numbers = [number for number, part in enumerate(parts) if not is_slicing(part)]
    is_basic = all(parts[n].ndim == 0 and parts[n].dtype != bool for n in numbers)
    axes = _match_axes(parts, shape)

    ranges, kept, arrays = [], [], {}
    for axis, (size, part) in enumerate(axes):
        if isinstance(part, slice):
            ranges.append(slice_range(part.start, part.stop, part.step, size))
            kept.append(axis)
        elif is_basic:
            ranges.append(_integer_range(part, size))
        else:
            ranges.append(span(0, 1, size))
            arrays[axis] = part

    shape = tuple(size for size, _ in axes)
    place = min(arrays) if arrays and _are_adjacent(numbers) else 0
    return ConstantKey(shape, tuple(ranges), tuple(kept), _aligned_arrays(arrays, shape), place)


def check_mask(x: Value, mask: Value | Array, first: int) -> None:
    """Requires that a mask has the sizes of the axes of x from `first` on."""
    sizes = x.shape[first : first + mask.ndim]
    problem = f"a mask has the shape {mask.shape}, but its axes have {sizes}"
    x.graph.require(len(sizes) == mask.ndim and all_equal(sizes, mask.shape), problem)


def _without_masks(key: Any, x: Value) -> list[Any]:
    """Returns a key's parts, with the indices of its true elements in the place of each mask."""
    check_graph(x.graph, *values_in(key))
    parts = [
        p if is_slicing(p) or isinstance(p, Value) or is_dynamic(p) else constant_indices(p)
        for p in parts_of(key)
    ]
    is_mask = [getattr(part, "dtype", None) == "bool" for part in parts]
    widths = [
        part.ndim if masks_axes else int(part is not None and part is not ...)
        for part, masks_axes in zip(parts, is_mask, strict=True)
    ]
    result: list[Any] = []
    axis = 0
    for part, masks_axes, width in zip(parts, is_mask, widths, strict=True):
        if not masks_axes:
            result.append(part)
        elif not width:
            raise UnsupportedError("a mask with no axes is not supported; give it and x one more")
        else:
            check_mask(x, part, axis)
            result += masks.true_indices(part) if isinstance(part, Value) else part.nonzero()
        axis += x.ndim - sum(widths) if part is ... else width
    return result


def parse_runtime_key(key: Any, x: Value) -> RuntimeKey:
    """Parses a key for x that holds at least one index or mask, which may be a value."""
    parts, rank = _without_masks(key, x), x.ndim
    ellipsis_axes = rank - sum(part is not None and part is not ... for part in parts)
    numbers = [number for number, part in enumerate(parts) if not is_slicing(part)]
    indices = {}
    for number in numbers:
        follows_ellipsis = any(part is ... for part in parts[:number])
        axis = number + ellipsis_axes - 1 if follows_ellipsis else number
        indices[axis] = parts[number]
    slices = tuple(part if is_slicing(part) else slice(None) for part in parts)
    place = next(iter(indices)) if _are_adjacent(numbers) else 0
    return RuntimeKey(slices, indices, place)
