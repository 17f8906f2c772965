"""A whole program in the loop IR: its kernels, its steps, and where each value is kept.

Most programs' steps only call kernels. The other steps serve control flow, and the *late sizes*,
which the program sets as it runs. A value of such a size has no place in the arena, which is laid
out before the call. It lies in a *block* of the heap, which grows before a step writes to it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from tinyconv.ir.binding import bind, map_sizes, names_in
from tinyconv.ir.expr import (
    TAIL_PADDING,
    Buffer,
)
from tinyconv.ir.frozen import cached_property, frozen
from tinyconv.ir.lazy_arrays import Data
from tinyconv.ir.loops import Kernel, While, walk
from tinyconv.ir.sizes import Size, Symbol, evaluator, is_dynamic, size_hint

BAD_INDEX = -3  # what such a kernel writes to the status word, and what exported code then returns

Space = Literal["argument", "weights", "arena", "queue", "heap"]


@dataclass(frozen=True, eq=False)
class Slot:
    """Says where a value that outlives a kernel is kept."""

    buffer: Buffer
    space: Space
    position: int = 0  # an argument's number, or a byte offset once memory is planned
    data: Data | None = None  # a weight, in the buffer's shape
    queue: int = 0  # its number; `position` then counts from the first byte that this call adds
    block: int | None = None  # on the heap, where an output of a late size lies too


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
class Copy:
    """Copies `size` bytes between two slots, each from an offset in bytes."""

    target: str
    source: str
    size: int
    to: int = 0
    start: int = 0


@frozen
class ReadSize:
    """Sets a late size to the boolean or the int64 in a slot. It must not be negative."""

    symbol: Symbol
    source: str
    problem: str = ""  # the error if it is


@frozen
class SetSizes:
    """Sets some late sizes. It computes all the values before it sets any."""

    symbols: tuple[Symbol, ...]
    values: tuple[int, ...]


@frozen
class Check:
    """Ends the call with the error `problem` if `slack` is negative."""

    slack: int
    problem: str


@frozen
class Branch:
    """Takes the steps `then` if the size `test` is positive, and else the others."""

    test: int
    then: StepList
    otherwise: StepList = ()


@frozen
class Repeat:
    """Takes the steps `body` again and again, while the size `test` is positive."""

    test: int
    body: StepList


ModuleStep = Call | Copy | ReadSize | SetSizes | Check | Branch | Repeat
StepList = tuple[ModuleStep, ...]


def walk_steps(steps: StepList) -> Iterator[ModuleStep]:
    """Yields every step, each before those inside it."""
    for step in steps:
        yield step
        if isinstance(step, Branch):
            yield from walk_steps(step.then + step.otherwise)
        elif isinstance(step, Repeat):
            yield from walk_steps(step.body)


def map_steps(steps: StepList, change: Callable[[ModuleStep], ModuleStep]) -> StepList:
    """Applies `change` to every step that holds no others."""

    def visit(step: ModuleStep) -> ModuleStep:
        if isinstance(step, Branch):
            return Branch(
                step.test, map_steps(step.then, change), map_steps(step.otherwise, change)
            )
        if isinstance(step, Repeat):
            return Repeat(step.test, map_steps(step.body, change))
        return change(step)

    return tuple(map(visit, steps))


def expected_calls(steps: StepList, times: int = 1) -> Iterator[tuple[Call, int]]:
    """Yields each call, with how often it runs at the size hints if every branch is taken."""
    starts: dict[str, int] = {}  # the values with which counters enter a loop
    for step in steps:
        if isinstance(step, Call):
            yield step, times
        elif isinstance(step, Branch):
            yield from expected_calls(step.then + step.otherwise, times)
        elif isinstance(step, SetSizes):
            starts = {s.name: n for s, n in zip(step.symbols, step.values, strict=True)}
        elif isinstance(step, Repeat):
            count = size_hint(bind(step.test, starts))
            yield from expected_calls(step.body, times * max(count, 1))


def _counts_down(loop: Repeat) -> bool:
    """Tells whether a loop's last step takes 1 from its test, and no other step changes that."""
    if not loop.body or not isinstance(last := loop.body[-1], SetSizes):
        return False
    inner = (step for step in walk_steps(loop.body[:-1]) if isinstance(step, SetSizes))
    changed = {symbol.name for step in inner for symbol in step.symbols}
    following = {symbol.name: n for symbol, n in zip(last.symbols, last.values, strict=True)}
    return changed.isdisjoint(names_in(loop.test)) and bind(loop.test, following) == loop.test - 1


def slots_of(step: ModuleStep) -> tuple[str, ...]:
    """Names the slots that a step itself reads or writes."""
    match step:
        case Call(_, arguments):
            return arguments
        case Copy(target, source):
            return source, target
        case ReadSize(_, source):
            return (source,)
    return ()


@frozen
class ShapeConstraints:
    """Lists the dynamic sizes that each call gives, and what must hold of them."""

    sizes: tuple[Symbol, ...] = ()
    constraints: tuple[int, ...] = ()  # none may be negative
    # Further sizes that a back end needs the shape function to compute.
    wanted: tuple[int, ...] = ()
    # The constraints on late sizes, with their messages. Lowering makes a `Check` of each.
    late: tuple[tuple[int, str], ...] = ()


STATIC = ShapeConstraints()


@dataclass(frozen=True, eq=False)
class Module:
    """A whole program. Its arguments are the inputs, any random key, and then the outputs."""

    kernels: tuple[Kernel, ...]
    steps: StepList
    slots: Mapping[str, Slot]
    weight_bytes: int = 0
    value_bytes: int = 0  # the part of the arena that holds values; scratch follows it
    shape_constraints: ShapeConstraints = STATIC
    queues: tuple[QueueSizes, ...] = ()

    @cached_property
    def calls(self) -> tuple[Call, ...]:
        """Lists the steps that call a kernel, those in branches and loops too."""
        return tuple(step for step in walk_steps(self.steps) if isinstance(step, Call))

    @cached_property
    def problems(self) -> tuple[str, ...]:
        """Lists the distinct errors with which its steps can end a call."""
        checks = (step for step in walk_steps(self.steps) if isinstance(step, Check | ReadSize))
        return tuple(dict.fromkeys(check.problem for check in checks))

    @cached_property
    def may_never_end(self) -> bool:
        """Tells whether any loop lacks a count that is known before the call."""
        steps = list(walk_steps(self.steps))
        read = {step.symbol.name for step in steps if isinstance(step, ReadSize)}
        loops = (step for step in steps if isinstance(step, Repeat))
        inner = (s for kernel in self.kernels for s in walk(kernel.body) if isinstance(s, While))
        if any(loop.typical is None for loop in inner):
            return True
        return any(read & names_in(loop.test) or not _counts_down(loop) for loop in loops)

    @cached_property
    def reads_sizes(self) -> bool:
        """Tells whether the data has a say in any size, branch or loop."""
        return any(isinstance(step, ReadSize) for step in walk_steps(self.steps))

    @cached_property
    def is_straight(self) -> bool:
        """Tells whether its steps only call kernels, so that it has no late size and no heap."""
        return all(isinstance(step, Call) for step in self.steps)

    @cached_property
    def late_sizes(self) -> tuple[Symbol, ...]:
        found: list[Symbol] = []
        for step in walk_steps(self.steps):
            if isinstance(step, ReadSize):
                found.append(step.symbol)
            elif isinstance(step, SetSizes):
                found += step.symbols
        return tuple(dict.fromkeys(found))

    @cached_property
    def blocks(self) -> int:
        """Counts the blocks of its heap. The last is for scratch."""
        numbers = (slot.block + 1 for slot in self.slots.values() if slot.block is not None)
        return 0 if self.is_straight else max(numbers, default=0) + 1

    def has_scratch_on_heap(self, kernel: Kernel) -> bool:
        """Tells whether a kernel's scratch has a size that may mean nothing before it is called."""
        return not self.is_straight and is_dynamic(kernel.shared_bytes, kernel.worker_bytes)

    @property
    def argument_names(self) -> list[str]:
        found = (name for name, slot in self.slots.items() if slot.space == "argument")
        return sorted(found, key=lambda name: self.slots[name].position)

    @property
    def arguments(self) -> list[Slot]:
        return [self.slots[name] for name in self.argument_names]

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

    def at(self, sizes: Mapping[str, int]) -> Module:
        """Fixes its memory for some sizes, and the hints of any others. Statements stay dynamic."""
        symbols = (*self.shape_constraints.sizes, *self.late_sizes)
        if not symbols:
            return self
        value = evaluator({s.name: sizes.get(s.name, s.typical) for s in symbols})
        slots = {name: map_sizes(slot, value) for name, slot in self.slots.items()}
        kernels = tuple(
            replace(k, shared_bytes=value(k.shared_bytes), worker_bytes=value(k.worker_bytes))
            for k in self.kernels
        )
        return Module(kernels, self.steps, slots, self.weight_bytes, value(self.value_bytes))

    @property
    def scratch_sizes(self) -> list[tuple[int, int]]:
        """Lists the distinct needs of kernels: the bytes that workers share, and each one's own."""
        in_arena = (k for k in self.kernels if not self.has_scratch_on_heap(k))
        return list(dict.fromkeys((k.shared_bytes, k.worker_bytes) for k in in_arena))

    @property
    def arena_padding(self) -> int:
        """The bytes after the scratch, into which a vector may reach if sizes are dynamic."""
        return TAIL_PADDING if self.shape_constraints.sizes or self.late_sizes else 0

    @property
    def heap_bytes(self) -> int:
        """Adds up the largest value of each block. The sizes must be static."""
        blocks: dict[int, int] = {}
        for slot in self.slots.values():
            if slot.block is not None:
                blocks[slot.block] = max(blocks.get(slot.block, 0), slot.buffer.bytes)
        return sum(blocks.values())

    def arena_bytes(self, workers: int) -> int:
        """Returns the working memory of a call: the values, and the most scratch of any kernel.

        The sizes must be static. Otherwise, the shape function computes this for each call.
        """
        scratch = (shared + workers * private for shared, private in self.scratch_sizes)
        return self.value_bytes + max(scratch, default=0)

    @cached_property
    def size_positions(self) -> dict[int, int]:
        """Maps each size that the shape function computes before a call to its place in a table.

        The table starts with the sizes that the call gives. The late sizes follow, which the steps
        set and the shape function leaves alone.
        """
        wanted = [
            *(symbol.size for symbol in self.shape_constraints.sizes),
            *(symbol.size for symbol in self.late_sizes),
            *(symbol.size for kernel in self.kernels for symbol in kernel.sizes),
            *(slot.position for slot in self.slots.values()),
            *self.shape_constraints.wanted,
            self.value_bytes,
        ]
        found = dict.fromkeys(size for size in wanted if isinstance(size, Size))
        return {size: place for place, size in enumerate(found)}
