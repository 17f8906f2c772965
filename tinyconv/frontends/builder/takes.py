"""Builds the op `Take`, which reads elements at constant indices.

Each axis of its operand is indexed by a table, or by strides, which need no memory: the strides
(0, 2) give the index `2*j` for the result's element `[i, j]`. Reading (indexing.py) is a `Take`.
So is writing (assigning.py), as `where(is_written, take(source), x)`.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tinyconv.errors import LimitError
from tinyconv.frontends.builder.graph import Value
from tinyconv.frontends.builder.operands import building
from tinyconv.ir import ops
from tinyconv.ir.evaluate import Array

MOST_TABLE_ENTRIES = 1 << 27  # 1 GiB of int64


def check_table(entries: int) -> None:
    """Raises LimitError if a constant table of indices would be too large to build."""
    if entries > MOST_TABLE_ENTRIES:
        raise LimitError(
            f"indexing by arrays needs a table of {entries:,} entries here, and the most is "
            f"{MOST_TABLE_ENTRIES:,}; use slices, or a smaller input"
        )


def compress_table(table: Array, matters: Array | bool = True) -> Array:
    """Shrinks a table of indices to size 1 on each axis along which it does not change.

    The result broadcasts back to `table` wherever `matters` is True. It is False where a write
    leaves the old element, so that any index will do. No index is negative.
    """
    # Entries that do not matter are filled so that they change no minimum and no maximum.
    low = np.where(matters, table, table.max(initial=0))
    high = np.where(matters, table, 0)
    for axis, size in enumerate(table.shape):
        if size > 1:
            least, most = low.min(axis, keepdims=True), high.max(axis, keepdims=True)
            # They are equal where the entries agree, and `least` is greater where none matters.
            if (least >= most).all():
                low, high = least, most
    return high


def strides_along(axis: int, rank: int, step: int = 1) -> tuple[int, ...]:
    """Returns the strides of a `Take` index that follows one axis of the result."""
    return tuple(step if dim == axis else 0 for dim in range(rank))


def take(x: Value, shape: Sequence[int], indices: Sequence[Array | tuple[int, ...]]) -> Value:
    """Adds a `Take` with a result of `shape`. Each axis of x has a table of indices, or strides."""
    with building("take", name=None, x=x) as (step, _):
        return step.add(ops.Take(tuple(shape), tuple(indices)), x)
