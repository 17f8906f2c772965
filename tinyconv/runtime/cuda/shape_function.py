"""Specialises a CUDA program with dynamic sizes to one call.

The kernels take their sizes as parameters, so nothing is compiled again. But the host needs numbers
for each buffer's shape and offset, and for each launch's grid and parameters. They come from the
same compiled shape function that the CPU uses, which is asked to compute them as well.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

from tinyconv.codegen.cuda import Launch, Source
from tinyconv.codegen.cuda.spelling import LARGEST_INT
from tinyconv.codegen.llvm.interface import SHAPE_FUNCTION
from tinyconv.codegen.llvm.shape_function import emit_shape_function, table_layout
from tinyconv.errors import LimitError
from tinyconv.ir.module import Module, Slot
from tinyconv.ir.sizes import Size
from tinyconv.ir.types import Shape
from tinyconv.runtime.cpu.host import resolve_cpu
from tinyconv.runtime.cpu.jit import cached_object_code, link
from tinyconv.runtime.cpu.shape_function import REMEMBERED_SIZES, NativeShapeFunction


class ConcreteCall(NamedTuple):
    """A program's memory and launches, with a number for every size."""

    module: Module
    launches: tuple[Launch, ...]


def _host_sizes(module: Module, source: Source) -> tuple[int, ...]:
    """Returns each dynamic size that the host needs, to allocate memory and to launch kernels."""
    sizes: list[int] = []
    for slot in module.slots.values():
        sizes += [*slot.buffer.shape, slot.position]
    for launch in source.launches:
        sizes += [launch.blocks, *launch.sizes]
    sizes.append(module.value_bytes)
    return tuple(dict.fromkeys(size for size in sizes if isinstance(size, Size)))


class CudaShapeFunction:
    """Maps a call's input shapes to a `ConcreteCall`.

    Recent calls that launch alike, as most of a stream's do, get the very same object. By that
    identity, the device finds the CUDA graph that it has captured for them.
    """

    def __init__(self, module: Module, source: Source) -> None:
        self._source = source
        self._host_sizes = _host_sizes(module, source)
        wanted = (*self._host_sizes, source.magnitude)
        constraints = replace(module.shape_constraints, wanted=wanted)
        self._module = replace(module, shape_constraints=constraints)
        self._places = [self._module.size_positions[size] for size in self._host_sizes]
        text = emit_shape_function(self._module) + "\nattributes #0 = { nounwind }\n"
        library = link([cached_object_code(text, resolve_cpu(None, 1))], SHAPE_FUNCTION)
        self._native = NativeShapeFunction(table_layout(self._module), library, None)
        self._cached_specialize = lru_cache(REMEMBERED_SIZES)(self._specialize)

    def for_shapes(self, *shapes: Shape) -> ConcreteCall:
        return self._for_table(self._native.for_shapes(*shapes).table)

    def for_push(self, shapes: Sequence[Shape], position: int, is_last: bool) -> ConcreteCall:
        return self._for_table(self._native.for_push(shapes, position, is_last).table)

    def _for_table(self, table: Any) -> ConcreteCall:
        """Returns the call for a filled table, unless its indices would overflow 32 bits."""
        place = self._module.size_positions.get(self._source.magnitude)
        if place is not None and table[place] > LARGEST_INT:
            raise LimitError(
                f"with dynamic sizes, a CUDA kernel counts up to {LARGEST_INT:,}, and this call "
                f"needs {table[place]:,}; use a smaller input, or compile for its shape"
            )
        return self._cached_specialize(*map(table.__getitem__, self._places))

    def _specialize(self, *numbers: int) -> ConcreteCall:
        """Substitutes `numbers` for the host's sizes. A negative extent means an empty one."""
        values = dict(zip(self._host_sizes, numbers, strict=True))

        def value(size: int) -> int:
            return values.get(size, size)

        def concrete_slot(slot: Slot) -> Slot:
            buffer = slot.buffer
            shape = tuple(max(value(size), 0) for size in buffer.shape)
            if shape != buffer.shape:
                buffer = replace(buffer, shape=shape)
            return replace(slot, buffer=buffer, position=value(slot.position))

        def concrete_launch(launch: Launch) -> Launch:
            sizes = tuple(map(value, launch.sizes))
            return replace(launch, blocks=max(value(launch.blocks), 0), sizes=sizes)

        old = self._module
        slots = {name: concrete_slot(slot) for name, slot in old.slots.items()}
        module = Module(old.kernels, old.steps, slots, old.weight_bytes, value(old.value_bytes))
        return ConcreteCall(module, tuple(map(concrete_launch, self._source.launches)))
