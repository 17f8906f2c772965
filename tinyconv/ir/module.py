"""A whole program in the loop IR: its kernels, the calls of those, and where each value is kept."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from tinyconv.ir.binding import map_sizes
from tinyconv.ir.expr import (
    TAIL_PADDING,
    Buffer,
)
from tinyconv.ir.frozen import cached_property, frozen
from tinyconv.ir.lazy_arrays import Data
from tinyconv.ir.loops import Kernel
from tinyconv.ir.sizes import Size, Symbol, evaluator

BAD_INDEX = -3  # what such a kernel writes to the status word, and what exported code then returns

Space = Literal["argument", "weights", "arena", "queue"]


@dataclass(frozen=True, eq=False)
class Slot:
    """Says where a value that outlives a kernel is kept."""

    buffer: Buffer
    space: Space
    position: int = 0  # an argument's number, or a byte offset once memory is planned
    data: Data | None = None  # a weight, in the buffer's shape
    queue: int = 0  # its number; `position` then counts from the first byte that this call adds


class QueueSizes(NamedTuple):
    """Measures, in bytes, a queue: memory that outlasts a stream's calls, which each add to it."""

    done: int  # what earlier calls added
    held: int  # the end of that, which this call reads
    new: int  # what this call adds
    ahead: int  # that and the zeros after it


@frozen
class Call:
    """Runs a kernel on the slots that `arguments` names. The last few are its results."""

    kernel: str
    arguments: tuple[str, ...]
    layers: tuple[str, ...] = ()
    result_count: int = 1

    @property
    def results(self) -> tuple[str, ...]:
        return self.arguments[-self.result_count :]


@frozen
class ShapeConstraints:
    """Lists the dynamic sizes that each call gives, and what must hold of them."""

    sizes: tuple[Symbol, ...] = ()
    constraints: tuple[int, ...] = ()  # none may be negative
    wanted: tuple[
        int, ...
    ] = ()  # further sizes that a back end needs the shape function to compute


STATIC = ShapeConstraints()


@dataclass(frozen=True, eq=False)
class Module:
    """A whole program. Its arguments are the inputs and then the outputs."""

    kernels: tuple[Kernel, ...]
    calls: tuple[Call, ...]
    slots: Mapping[str, Slot]
    weight_bytes: int = 0
    value_bytes: int = 0  # the part of the arena that holds values; scratch follows it
    shape_constraints: ShapeConstraints = STATIC
    queues: tuple[QueueSizes, ...] = ()

    @property
    def arguments(self) -> list[Slot]:
        found = (slot for slot in self.slots.values() if slot.space == "argument")
        return sorted(found, key=lambda slot: slot.position)

    @cached_property
    def checks_indices(self) -> bool:
        return any(kernel.checks_indices for kernel in self.kernels)

    def calls_of(self, kernel: Kernel) -> list[Call]:
        return self._calls_by_kernel.get(kernel.name, [])

    @cached_property
    def _calls_by_kernel(self) -> dict[str, list[Call]]:
        found: dict[str, list[Call]] = {}
        for call in self.calls:
            found.setdefault(call.kernel, []).append(call)
        return found

    def map_kernels(self, change: Callable[[Kernel], Kernel]) -> Module:
        return replace(self, kernels=tuple(map(change, self.kernels)))

    @property
    def outline(self) -> Module:
        """Drops the kernels' statements, which leaves all that a runtime needs beside the code."""
        return self.map_kernels(lambda kernel: replace(kernel, body=(), plans=()))

    def at(self, given: Sequence[int]) -> Module:
        """Fixes its memory for one call's sizes, given in order. Statements stay dynamic."""
        if not self.shape_constraints.sizes:
            return self
        value = evaluator(
            {s.name: n for s, n in zip(self.shape_constraints.sizes, given, strict=False)}
        )
        slots = {name: map_sizes(slot, value) for name, slot in self.slots.items()}
        kernels = tuple(
            replace(k, shared_bytes=value(k.shared_bytes), worker_bytes=value(k.worker_bytes))
            for k in self.kernels
        )
        return Module(kernels, self.calls, slots, self.weight_bytes, value(self.value_bytes))

    @property
    def scratch_sizes(self) -> list[tuple[int, int]]:
        """Lists the distinct needs of kernels: the bytes that workers share, and each one's own."""
        return list(dict.fromkeys((k.shared_bytes, k.worker_bytes) for k in self.kernels))

    @property
    def arena_padding(self) -> int:
        """The bytes after the scratch, into which a vector may reach if sizes are dynamic."""
        return TAIL_PADDING if self.shape_constraints.sizes else 0

    def arena_bytes(self, workers: int) -> int:
        """Returns the working memory of a call: the values, and the most scratch of any kernel.

        The sizes must be static. Otherwise, the shape function computes this for each call.
        """
        scratch = (shared + workers * private for shared, private in self.scratch_sizes)
        return self.value_bytes + max(scratch, default=0)

    @cached_property
    def size_positions(self) -> dict[int, int]:
        """Maps each size that the shape function computes before a call to its place in a table.

        The table starts with the sizes that the call gives.
        """
        wanted = [
            *(symbol.size for symbol in self.shape_constraints.sizes),
            *(symbol.size for kernel in self.kernels for symbol in kernel.sizes),
            *(slot.position for slot in self.slots.values()),
            *self.shape_constraints.wanted,
            self.value_bytes,
        ]
        found = dict.fromkeys(size for size in wanted if isinstance(size, Size))
        return {size: place for place, size in enumerate(found)}
