"""Calls a program's compiled shape function, and reads a call's shapes from the table it fills.

`codegen/llvm/shape_function.py` emits that function. This runs before every call that has new
sizes, so all that can be looked up once is looked up in the constructor.
"""

from __future__ import annotations

import ctypes
import math
import operator
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from tinyconv.codegen.llvm.shape_function import MISFIT, SHAPE_FUNCTION, TOO_LARGE
from tinyconv.errors import InputError, LimitError
from tinyconv.ir.module import Module
from tinyconv.ir.sizes import Size
from tinyconv.ir.types import Shape
from tinyconv.runtime.cpu.jit import Library
from tinyconv.runtime.quotas import check_fits, usable_memory

REMEMBERED_SIZES = 256  # how many sets of sizes a program keeps the results for


class CallSizes(NamedTuple):
    """The sizes of everything in one call."""

    table: Any  # the values of the module's `measures`, as a C array; None with static shapes
    shapes: list[Shape]  # of the inputs and the outputs
    arena_bytes: int


class NativeShapeFunction:
    """Maps a call's input shapes, or its dynamic sizes, to its `CallSizes`.

    `library` has the module's shape function. `workers` is the number of threads that need scratch.
    It is 0 for a GPU's program, whose memory is then not held against the host's.
    """

    def __init__(self, module: Module, library: Library, workers: int = 0) -> None:
        self._module = module
        self._library = library  # This keeps the code loaded.
        self._workers = workers
        self._memory_limit = usable_memory() if workers else math.inf
        # The function is too short to be worth releasing the GIL for.
        signature = ctypes.PYFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.c_int64)
        self._fill_table = signature(library.address(SHAPE_FUNCTION))
        self._new_table = ctypes.c_int64 * len(module.measures)
        buffers = [slot.buffer for slot in module.arguments]
        self._item_sizes = [buffer.item_size for buffer in buffers]

        # `for_sizes` appends the static sizes to the part of the table that it needs. Then every
        # size, dynamic or not, is one index into that list.
        needed = [module.queue_bytes, *(size for buffer in buffers for size in buffer.shape)]
        self._static_sizes = list(dict.fromkeys(n for n in needed if not isinstance(n, Size)))
        dynamic_places = (module.measures[n] for n in needed if isinstance(n, Size))
        self._table_prefix = 1 + max(dynamic_places, default=0)
        static_places = {size: n for n, size in enumerate(self._static_sizes, self._table_prefix)}
        places = module.measures | static_places
        self._queue_bytes_place = places[module.queue_bytes]
        self._shape_places = [[places[size] for size in buffer.shape] for buffer in buffers]

        # Each dynamic size is read from the first (argument, axis) that has it.
        first_axis: dict[int, tuple[int, int]] = {}
        for argument, buffer in enumerate(buffers):
            for axis, size in enumerate(buffer.shape):
                first_axis.setdefault(size, (argument, axis))
        sizes = (symbol.size for symbol in module.shape_constraints.sizes)
        self._sources = [first_axis[size] for size in sizes if size in first_axis]

        self.for_shapes = lru_cache(REMEMBERED_SIZES)(self._for_shapes)

    def for_sizes(self, sizes: Sequence[int]) -> CallSizes:
        """Runs the shape function on the dynamic sizes, in the order of `shape_constraints`.

        It raises LimitError, or an InputError that leaves it to the caller to explain the misfit.
        """
        table = self._new_table(*sizes)
        arena_bytes = self._fill_table(table, self._workers)
        if arena_bytes == MISFIT:
            raise InputError("the sizes do not fit the program")
        if arena_bytes == TOO_LARGE:
            raise LimitError("the call needs more memory than any machine has; use a smaller input")
        size_at = (table[: self._table_prefix] + self._static_sizes).__getitem__
        shapes = [tuple(map(size_at, places)) for places in self._shape_places]
        needed = arena_bytes + self._module.weight_bytes + size_at(self._queue_bytes_place)
        needed += sum(map(operator.mul, map(math.prod, shapes), self._item_sizes))
        if needed > self._memory_limit:
            check_fits("the call", needed)
        return CallSizes(table, shapes, arena_bytes)

    def _for_shapes(self, *shapes: Shape) -> CallSizes:
        """Reads the dynamic sizes from the inputs' shapes, and checks those shapes against them."""
        pairs = zip(shapes, self._shape_places, strict=False)
        if all(len(shape) == len(places) for shape, places in pairs):
            call = self.for_sizes([shapes[argument][axis] for argument, axis in self._sources])
            if call.shapes[: len(shapes)] == list(shapes):
                return call
        raise InputError("the shapes do not fit the program")
