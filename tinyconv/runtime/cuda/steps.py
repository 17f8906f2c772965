"""Takes the steps of a CUDA program on the host, for a device and for the emulator alike.

    %n = count_0(%x)           launch count_0
    rows = read(%n)       ->   wait, and fetch %n
    %y = gather_1(%x)          grow the block of %y; launch gather_1 with a grid for `rows`

The host evaluates every size, and so decides each branch and loop itself. All other work is only
queued. A program with no `ReadSize` thus never waits, and its work depends on its sizes alone.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import NamedTuple

from tinyconv.codegen.cuda import Launch
from tinyconv.codegen.cuda.spelling import LARGEST_INT
from tinyconv.errors import CompilerError, InputError, LimitError
from tinyconv.ir.evaluate import Array
from tinyconv.ir.module import (
    Branch,
    Call,
    Check,
    Copy,
    Module,
    ReadSize,
    Repeat,
    SetSizes,
    Slot,
    StepList,
)
from tinyconv.ir.precision import decoded
from tinyconv.ir.sizes import LONGEST_AXIS, Size, Symbol, evaluator, substitute
from tinyconv.runtime.backend import KernelRun, KernelWatcher
from tinyconv.runtime.status import COPY_OUTSIDE, OUT_OF_MEMORY

LARGEST_BLOCK = 1 << 52  # bytes, which no machine has


class ConcreteCall(NamedTuple):
    """A program's memory and launches, with a number for every size that is known before a call.

    Unless the module is straight, its steps, launches and heap keep their dynamic sizes. `sizes`
    then has the given ones among them, by name. `early` also has the symbols that those define.
    """

    module: Module
    launches: tuple[Launch, ...]
    sizes: Mapping[str, int] = {}
    early: Mapping[Symbol, int] = {}


def check_magnitude(magnitude: int) -> None:
    """Raises LimitError if a kernel's indices would overflow 32 bits."""
    if magnitude > LARGEST_INT:
        raise LimitError(
            f"with dynamic sizes, a CUDA kernel counts up to {LARGEST_INT:,}, and this call "
            f"needs {magnitude:,}; use a smaller input, or compile for its shape"
        )


def concrete_slot(slot: Slot, value: Callable[[int], int]) -> Slot:
    """Puts numbers for the sizes of a slot. A negative extent means an empty one."""
    buffer = slot.buffer
    shape = tuple(max(value(size), 0) for size in buffer.shape)
    if shape != buffer.shape:
        buffer = replace(buffer, shape=shape)
    return replace(slot, buffer=buffer, position=value(slot.position))


def concrete_launch(launch: Launch, value: Callable[[int], int]) -> Launch:
    sizes = tuple(map(value, launch.sizes))
    return replace(launch, blocks=max(value(launch.blocks), 0), sizes=sizes)


class StepWalker:
    """Takes the steps of one call. A subclass gives it a machine, by overriding the last methods.

    This class itself queues nothing, and so tells how large each block of the heap must be. With
    `checked`, a kernel's results are first filled with NaN, so that an unwritten element shows.
    """

    def __init__(
        self, call: ConcreteCall, checked: bool = False, watch: KernelWatcher | None = None
    ) -> None:
        self.module = call.module
        self.capacities: dict[int, int] = {}  # the bytes of each block
        self._checked = checked
        self._watch = watch
        self._sizes, self._early = dict(call.sizes), call.early
        self._values: dict[int, int] = {}  # of expressions, until a size changes
        self._numbers = {id(step): number for number, step in enumerate(self.module.calls)}
        self._launches: dict[int, list[Launch]] = {}
        for launch in call.launches:
            self._launches.setdefault(launch.call, []).append(launch)

    def run(self) -> None:
        """Takes all the steps, after which `slot` gives each output its shape."""
        self._take(self.module.steps)
        for name in self.module.argument_names:
            self._reserve_for(name, is_read=True)

    def value(self, size: int) -> int:
        if not isinstance(size, Size):
            return size
        if size not in self._values:
            late = substitute(size, lambda symbol: self._early.get(symbol, symbol.size))
            self._values[size] = evaluator(self._sizes)(late)
        return self._values[size]

    def slot(self, name: str) -> Slot:
        """Returns a slot with the shape that it has now."""
        slot = self.module.slots[name]
        return slot if slot.block is None else concrete_slot(slot, self.value)

    def _take(self, steps: StepList) -> None:
        for step in steps:
            match step:
                case Call():
                    self.call(self._numbers[id(step)])
                case Copy():
                    self._copy(step)
                case ReadSize(symbol, source, problem):
                    self._reserve_for(source, is_read=True)
                    if (number := int(self.fetch(source).item())) < 0:
                        raise InputError(problem)
                    self._set({symbol.name: number})
                case SetSizes(symbols, values):
                    self._set({s.name: self.value(n) for s, n in zip(symbols, values, strict=True)})
                case Check(slack, problem):
                    if self.value(slack) < 0:
                        raise InputError(problem)
                case Branch(test, then, otherwise):
                    self._take(then if self.value(test) > 0 else otherwise)
                case Repeat(test, body):
                    while self.value(test) > 0:
                        self._take(body)

    def _set(self, sizes: Mapping[str, int]) -> None:
        if max(sizes.values(), default=0) > LONGEST_AXIS:
            raise LimitError(OUT_OF_MEMORY)
        self._sizes |= sizes
        self._values.clear()

    def call(self, number: int) -> None:
        """Queues the launches of one of the module's calls."""
        step = self.module.calls[number]
        for name in step.arguments if self.module.blocks else ():
            self._reserve_for(name, is_read=name not in step.results)
        for name in step.results if self._checked else ():
            self.poison(name)
        for launch in self._launches.get(number, ()):
            if not self.module.is_straight:  # Otherwise the shape function has done this.
                launch = concrete_launch(launch, self.value)
                check_magnitude(self.value(launch.magnitude) if launch.blocks else 0)
            if launch.blocks:  # CUDA refuses an empty grid.
                self.launch(launch)
        if self._watch:
            self._watch(KernelRun(number, self._sizes, self._decoded))

    def _decoded(self, name: str) -> Array:
        narrow_format = self.module.slots[name].buffer.storage
        return decoded(self.fetch(name), narrow_format) if narrow_format else self.fetch(name)

    def _copy(self, step: Copy) -> None:
        size, to, start = map(self.value, (step.size, step.to, step.start))
        if not size:
            return
        source, target = self.slot(step.source), self.module.slots[step.target]
        # A target on the heap takes its new shape only after the copy.
        fits = target.block is not None or to + size <= target.buffer.bytes
        if min(size, to, start) < 0 or start + size > source.buffer.bytes or not fits:
            raise CompilerError(COPY_OUTSIDE)
        self._reserve_for(step.source, is_read=True)
        if target.block is not None:
            self._reserve(target.block, to + size, kept=to)
        self.copy(step.target, step.source, size, to, start)

    def _reserve_for(self, name: str, is_read: bool) -> None:
        if (block := self.module.slots[name].block) is not None:
            size = self.slot(name).buffer.bytes
            self._reserve(block, size, kept=size if is_read else 0)

    def _reserve(self, block: int, size: int, kept: int) -> None:
        """Makes a block hold `size` bytes, of which the first `kept` stay as they are."""
        capacity = self.capacities.get(block, 0)
        if size <= capacity:
            return
        if size > LARGEST_BLOCK:
            raise LimitError(OUT_OF_MEMORY)
        # A loop adds to its stacks row by row, so doubling keeps the copies linear in all.
        self.capacities[block] = max(size, 2 * capacity) if kept else size
        self.grow(block, self.capacities[block], min(kept, capacity))

    # The machine.

    def launch(self, launch: Launch) -> None:
        """Queues a launch whose sizes are numbers."""

    def copy(self, target: str, source: str, size: int, to: int, start: int) -> None:
        """Queues a copy of bytes between two slots."""

    def poison(self, name: str) -> None:
        """Queues the setting of every bit of a slot, which is NaN in every format."""

    def grow(self, block: int, size: int, kept: int) -> None:
        """Gives a block new memory, and queues a copy of its first `kept` bytes."""

    def fetch(self, name: str) -> Array:
        """Waits for the queue, raises any error that a kernel reported, and copies out a slot."""
        raise NotImplementedError
