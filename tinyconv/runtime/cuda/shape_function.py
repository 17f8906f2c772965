"""Specialises a CUDA program with dynamic sizes to one call.

The kernels take their sizes as parameters, so nothing is compiled again. But the host needs numbers
for each buffer's shape and offset, and for each launch's grid and parameters. They come from the
same compiled shape function that the CPU uses, which is asked to compute them as well.

What lies in a branch or a loop, or follows a late size, may mean nothing before its step is taken.
So a program that has any of those leaves its launches and its heap to `StepWalker`.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

from tinyconv.codegen.cuda import Source
from tinyconv.codegen.llvm.interface import SHAPE_FUNCTION
from tinyconv.codegen.llvm.shape_function import emit_shape_function, table_layout
from tinyconv.ir.binding import names_in, symbols_in
from tinyconv.ir.module import Module
from tinyconv.ir.sizes import Size, Symbol, largest
from tinyconv.ir.types import Shape
from tinyconv.runtime.cpu.host import resolve_cpu
from tinyconv.runtime.cpu.jit import cached_object_code, link
from tinyconv.runtime.cpu.shape_function import REMEMBERED_SIZES, NativeShapeFunction
from tinyconv.runtime.cuda.steps import (
    ConcreteCall,
    check_magnitude,
    concrete_launch,
    concrete_slot,
)


def _early_symbols(module: Module, source: Source) -> list[Symbol]:
    """Lists the symbols that a walk of the steps needs, and that are known before the call.

    A stream's counts are among them, and not the position in the signal that defines those.
    """
    on_heap = tuple(slot for slot in module.slots.values() if slot.block is not None)
    late = {symbol.name for symbol in module.late_sizes}
    used = symbols_in((module.steps, source.launches, on_heap))
    return [s for s in used if s.name not in late and late.isdisjoint(names_in(s.definition))]


def _host_sizes(module: Module, source: Source) -> tuple[int, ...]:
    """Returns each dynamic size that the host needs, to allocate memory and to launch kernels."""
    sizes: list[int] = []
    for slot in module.slots.values():
        if slot.block is None:
            sizes += [*slot.buffer.shape, slot.position]
    if module.is_straight:
        for launch in source.launches:
            sizes += [launch.blocks, *launch.sizes]
    else:
        sizes += [symbol.size for symbol in _early_symbols(module, source)]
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
        magnitudes = {launch.magnitude for launch in source.launches if module.is_straight}
        self._magnitude = largest(sorted({0, *magnitudes}, key=str))
        wanted = (*self._host_sizes, self._magnitude)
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
        if (place := self._module.size_positions.get(self._magnitude)) is not None:
            check_magnitude(table[place])
        return self._cached_specialize(*map(table.__getitem__, self._places))

    def _specialize(self, *numbers: int) -> ConcreteCall:
        """Substitutes `numbers` for the host's sizes."""
        values = dict(zip(self._host_sizes, numbers, strict=True))

        def value(size: int) -> int:
            return values.get(size, size)

        old, launches = self._module, self._source.launches
        slots = {
            name: concrete_slot(slot, value) if slot.block is None else slot
            for name, slot in old.slots.items()
        }
        module = Module(old.kernels, old.steps, slots, old.weight_bytes, value(old.value_bytes))
        if old.is_straight:
            return ConcreteCall(module, tuple(concrete_launch(each, value) for each in launches))
        early = {n.symbol: values[n] for n in values if isinstance(n, Size) and n.symbol}
        given = {symbol.name: n for symbol, n in early.items() if symbol.definition is None}
        return ConcreteCall(module, launches, given, early)
