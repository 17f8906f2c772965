"""Transforms that change where a scratch buffer's elements lie, and never their values.

    sum = scratch(f32[36, 64, 64])    pad_stride ->    sum = scratch(f32[36, 64, 64], padded_axis=0)

Each sets one field of the `Buffer`, from which its strides and addresses follow.
"""

from __future__ import annotations

from dataclasses import replace

from tinyconv.errors import ScheduleError
from tinyconv.ir.dtypes import Narrow
from tinyconv.ir.expr import ROUNDING, Apply, Buffer, Expr, Load
from tinyconv.ir.loops import Kernel, stores
from tinyconv.passes.loop.tree import edit, find_allocation, redirect, writers_of


def redeclare(kernel: Kernel, new: Buffer) -> Kernel:
    """Puts `new` in the place of the scratch buffer of the same name."""
    allocation = find_allocation(kernel, new.name)
    kernel = edit(kernel, (allocation, (replace(allocation, buffer=new),)))
    return kernel.with_body(redirect(kernel.body, new, lambda x: Load(new, x.indices, x.width)))


def pad_stride(kernel: Kernel, buffer: str, axis: int) -> Kernel:
    """Leaves a cache line between the steps of one axis, to spread them over the cache's sets."""
    old = find_allocation(kernel, buffer).buffer
    if axis >= len(old.shape) - 1 or old.scope != "scratch":
        raise ScheduleError(f"{buffer} must be scratch, with further axes after axis {axis}")
    return redeclare(kernel, replace(old, padded_axis=axis))


def swizzle(kernel: Kernel, buffer: str) -> Kernel:
    """Permutes the 16-byte pieces of each row, so that a column is spread over the banks."""
    old = find_allocation(kernel, buffer).buffer
    if old.scope != "shared":
        raise ScheduleError(f"{buffer} is not in shared memory")
    return redeclare(kernel, replace(old, swizzled=True))


def _is_rounding(value: Expr, storage: Narrow) -> bool:
    return isinstance(value, Apply) and value.function == ROUNDING[storage]


def _reads_unrounded(value: Expr, buffer: str, storage: Narrow) -> bool:
    if isinstance(value, Load):
        return value.buffer.name == buffer
    if _is_rounding(value, storage) and isinstance(value.children[0], Load):
        return False
    return any(_reads_unrounded(child, buffer, storage) for child in value.children)


def narrow(kernel: Kernel, buffer: str, storage: Narrow) -> Kernel:
    """Keeps a buffer in a shorter format, to which its writers or its readers all round anyway."""
    old, writers = find_allocation(kernel, buffer).buffer, writers_of(kernel.body, buffer)
    writers_round = all(_is_rounding(store.value, storage) for store in writers)
    readers_round = not any(_reads_unrounded(s.value, buffer, storage) for s in stores(kernel.body))
    if any(store.combine for store in writers) or not (writers_round or readers_round):
        raise ScheduleError(f"not all uses of {buffer} round it to {storage}")
    return redeclare(kernel, replace(old, storage=storage))
