"""Calls a program's compiled shape function, and reads a call's shapes from the table it fills.

`codegen/llvm/shape_function.py` emits that function. This runs before every call that has new
sizes, so all that can be looked up once is looked up in the constructor.

The *table* is an array of integers. It starts with the dynamic sizes that the call gives, and the
function fills in those that follow from them: the outputs' shapes, the kernels' extents and the
offsets in the arena. `Module.size_positions` maps each such size to its index in the table.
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

    table: Any  # the filled table, as a C array; None with static shapes
    shapes: list[Shape]  # of the inputs and the outputs
    arena_bytes: int


class NativeShapeFunction:
    """Maps a call's input shapes, or its dynamic sizes, to its `CallSizes`.

    `library` has the module's shape function. `cpu_threads` is how many threads run the program,
    each with scratch of its own, or None if it runs on a GPU. Only a call on the CPU has to fit in
    the host's memory.
    """

    def __init__(self, module: Module, library: Library, cpu_threads: int | None = None) -> None:
        self._module = module
        self._library = library  # This keeps the code loaded.
        self._workers = cpu_threads or 0
        self._memory_limit = usable_memory() if cpu_threads else math.inf
        # The function is too short to be worth releasing the GIL for.
        signature = ctypes.PYFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.c_int64)
        self._fill_table = signature(library.address(SHAPE_FUNCTION))
        self._new_table = ctypes.c_int64 * len(module.size_positions)
        buffers = [slot.buffer for slot in module.arguments]
        self._item_sizes = [buffer.item_size for buffer in buffers]

        # `for_sizes` needs the arguments' shapes, and the bytes in which a streaming program keeps
        # its history between calls. Each of those sizes is a symbolic `Size` or a plain number.
        history_bytes = module.queue_bytes
        needed = [history_bytes, *(size for buffer in buffers for size in buffer.shape)]

        # To read both kinds alike, it joins them in one list: the start of the table, as far as it
        # is needed, and then the plain numbers. `index_of` gives a size's index in that list.
        table_indices = (module.size_positions[size] for size in needed if isinstance(size, Size))
        self._table_prefix = 1 + max(table_indices, default=0)
        self._static_sizes = list(dict.fromkeys(n for n in needed if not isinstance(n, Size)))

        def index_of(size: int) -> int:
            if isinstance(size, Size):
                return module.size_positions[size]
            return self._table_prefix + self._static_sizes.index(size)

        self._history_index = index_of(history_bytes)
        self._shape_indices = [[index_of(size) for size in buffer.shape] for buffer in buffers]

        # Each dynamic size is read from the first (argument, axis) that has it. Only a stream has
        # sizes that are on no axis, and it passes them to `for_sizes` itself.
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
        shapes = [tuple(map(size_at, indices)) for indices in self._shape_indices]
        needed = arena_bytes + self._module.weight_bytes + size_at(self._history_index)
        needed += sum(map(operator.mul, map(math.prod, shapes), self._item_sizes))
        # `check_fits` reads the limit from the system again, which is too slow for every call.
        if needed > self._memory_limit:
            check_fits("the call", needed)
        return CallSizes(table, shapes, arena_bytes)

    def _for_shapes(self, *shapes: Shape) -> CallSizes:
        """Reads the dynamic sizes from the inputs' shapes, and checks those shapes against them."""
        pairs = zip(shapes, self._shape_indices, strict=False)
        if all(len(shape) == len(indices) for shape, indices in pairs):
            call = self.for_sizes([shapes[argument][axis] for argument, axis in self._sources])
            if call.shapes[: len(shapes)] == list(shapes):
                return call
        raise InputError("the shapes do not fit the program")
