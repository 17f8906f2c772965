"""Reads a call's open sizes from its arrays, and works out what they come to."""

from __future__ import annotations

import ctypes
import math
import operator
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from tinyconv.codegen.llvm.plan import MISFIT, PLAN, TOO_LARGE
from tinyconv.errors import InputError, LimitError
from tinyconv.ir.loops import Module
from tinyconv.ir.sizes import Size
from tinyconv.ir.types import Shape
from tinyconv.runtime.cpu.jit import Library
from tinyconv.runtime.quotas import check_fits, usable_memory

REMEMBERED_SIZES = 256


class Sized(NamedTuple):
    table: Any  # the module's `measures`, as a C array
    shapes: list[Shape]  # of its arguments
    arena_bytes: int


class Sizer:
    """`library` has the module's `tinyconv_plan`. With no `workers`, memory is not the host's."""

    def __init__(self, module: Module, library: Library, workers: int = 0) -> None:
        signature = ctypes.PYFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.c_int64)
        self.module, self._library, self._workers = module, library, workers
        self._plan, self._memory = signature(library.address(PLAN)), workers and usable_memory()
        self._new_table = ctypes.c_int64 * len(module.measures)
        buffers = [slot.buffer for slot in module.arguments]
        self._item_sizes = [buffer.item_size for buffer in buffers]
        # A shape picks from the start of the table, followed by the fixed sizes.
        read = [module.queue_bytes, *(size for buffer in buffers for size in buffer.shape)]
        fixed = dict.fromkeys(size for size in read if not isinstance(size, Size))
        self._count = 1 + max((module.measures[n] for n in read if n not in fixed), default=0)
        places = module.measures | {size: n for n, size in enumerate(fixed, self._count)}
        self._fixed, self._queues = list(fixed), places[module.queue_bytes]
        self._places = [[places[size] for size in buffer.shape] for buffer in buffers]
        axes = {
            size: (n, axis)
            for n, b in reversed([*enumerate(buffers)])
            for axis, size in enumerate(b.shape)
        }
        self._sources = [axes.get(symbol.size) for symbol in module.shape_constraints.sizes]
        self.for_shapes = lru_cache(REMEMBERED_SIZES)(self._for_shapes)

    def given(self, shapes: Sequence[Shape]) -> list[int]:
        return [shapes[source[0]][source[1]] for source in self._sources if source]

    def for_sizes(self, given: Sequence[int]) -> Sized:
        """Raises InputError, without saying why, or LimitError."""
        table = self._new_table(*given)
        if (arena_bytes := self._plan(table, self._workers)) == MISFIT:
            raise InputError("the sizes do not fit the program")
        if arena_bytes == TOO_LARGE:
            raise LimitError("the call needs more memory than any machine has; use a smaller input")
        size = (table[: self._count] + self._fixed).__getitem__
        shapes = [tuple(map(size, places)) for places in self._places]
        needed = arena_bytes + self.module.weight_bytes + size(self._queues)
        needed += sum(map(operator.mul, map(math.prod, shapes), self._item_sizes))
        if self._memory and needed > self._memory:
            check_fits("the call", needed)
        return Sized(table, shapes, arena_bytes)

    def _for_shapes(self, *shapes: Shape) -> Sized:
        """Those of the inputs."""
        if all(len(shape) == len(at) for shape, at in zip(shapes, self._places, strict=False)):
            sized = self.for_sizes(self.given(shapes))
            if sized.shapes[: len(shapes)] == list(shapes):
                return sized
        raise InputError("the shapes do not fit the program")
