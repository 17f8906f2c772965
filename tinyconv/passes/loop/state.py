"""A kernel part of the way through its schedule, and how the steps' arguments refer to it."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import count, takewhile
from numbers import Integral
from typing import Any, NamedTuple, TypeVar

from tinyconv.errors import ScheduleError
from tinyconv.ir.expr import loads
from tinyconv.ir.frozen import cached_property
from tinyconv.ir.loops import Allocate, Body, For, Kernel, LoopId, LoopKind, When, walk
from tinyconv.passes.loop import nests
from tinyconv.passes.loop.even_splits import EvenSplit
from tinyconv.passes.loop.tree import ids, loops_around, perfect_nest, writers_of

T = TypeVar("T")
LoopName = LoopId | str

# In a nest, parallel loops come first, then threads, then most kinds, and a vector last.
RANKS: dict[LoopKind, int] = {"parallel": 0, "block": 0, "thread": 1, "warp": 1, "vector": 3}
USUAL_RANK = 2
MOST_MARKED_STEPS: dict[LoopKind, int] = {"thread": 1024, "unrolled": 4096, "vector": 64}
LARGEST_ARGUMENT = 1 << 20
SHOWN_KINDS = {"serial": "range", "thread": "threads"}  # the words that a user sees for these
MOST_UNROLLED_RESULTS = 256  # each takes a register


class Loop(NamedTuple):
    """Describes a loop as a user sees it. Steps take its `name`."""

    name: str
    extent: int
    is_reduction: bool
    kind: str


def whole_number(what: str, value: Any, least: int = 1, most: float = LARGEST_ARGUMENT) -> int:
    if not isinstance(value, Integral) or isinstance(value, bool) or int(value) < least:
        raise ScheduleError(f"{what} must be a whole number, at least {least}")
    if int(value) > most:
        raise ScheduleError(f"{what} is {value}, and the most is {most:,}")
    return int(value)


def one_of(what: str, value: Any, options: Collection[T]) -> T:
    for option in options:
        if type(value) is type(option) and value == option:
            return option
    raise ScheduleError(f"{what} is {value!r}; choose from {', '.join(map(repr, options))}")


def _is_word(name: Any) -> bool:
    word = name.replace(".", "_") if isinstance(name, str) else ""
    return word.isidentifier() and word.isascii() and word[0].isalpha()


def _rank(loop: For) -> int:
    return RANKS.get(loop.kind, USUAL_RANK)


def _is_vector(loop: For) -> bool:
    return loop.kind == "vector"


@dataclass(frozen=True, eq=False)
class KernelState:
    """Holds all that the next step of a schedule depends on."""

    kernel: Kernel
    selected: str = ""  # the stage of the selected sum, whose loops need no prefix
    splits: tuple[EvenSplit, ...] = ()
    unplaced: frozenset[LoopId] = frozenset()  # the splits that still wait for `place_bounds`
    staged_at: tuple[tuple[str, LoopId], ...] = ()  # each sum whose input is copied at a loop
    pipelined: frozenset[str] = frozenset()  # stages whose steps now depend on each other

    def with_kernel(self, kernel: Kernel) -> KernelState:
        return KernelState(
            kernel, self.selected, self.splits, self.unplaced, self.staged_at, self.pipelined
        )

    def name_of(self, loop: LoopId) -> str:
        return loop.name if loop.stage == self.selected else str(loop)

    @cached_property
    def _by_name(self) -> dict[str, For]:
        """Maps each spelling of a loop to it: as in a dump, in full, and without its stage."""
        loops = self.kernel.loops.values()
        names = {loop.var.name: loop for loop in loops} | {str(loop.id): loop for loop in loops}
        return names | {self.name_of(loop.id): loop for loop in loops}

    def loop(self, name: Any) -> For:
        """Looks up a loop. The outer loop of a split also answers to "o.o"."""
        loop = None
        if isinstance(name, LoopId):
            loop = self.kernel.loops.get(name)
        elif isinstance(name, str):
            loop = self._by_name.get(name) or self._by_name.get(name.removesuffix(".o"))
        if loop is None:
            raise ScheduleError(f"there is no loop {str(name)!r}")
        self.stage(loop.id.stage)
        return loop

    def loops(self, names: Sequence[Any], plain: bool = False) -> list[For]:
        """Looks up several loops. Those that must be `plain` may have no kind yet."""
        loops = [self.loop(name) for name in names]
        if not loops or len(set(ids(loops))) < len(loops):
            raise ScheduleError("name one or more loops, each once")
        for loop in loops:
            if plain and loop.kind != "serial":
                raise ScheduleError(f"{self.name_of(loop.id)} is marked as {loop.kind} already")
        return loops

    def stage(self, name: Any) -> str:
        """Checks the name of a stage or a buffer. The transforms find out whether it exists."""
        if not isinstance(name, str):
            raise ScheduleError(f"{name!r} is not the name of a buffer")
        if name in self.pipelined:
            raise ScheduleError(f"{name} is pipelined already, and that must be its last step")
        return name

    def new_loop(self, beside: LoopId, name: Any, usual: str, gone: Sequence[For] = ()) -> LoopId:
        """Identifies a new loop in the stage of `beside`: by `name`, or else like `usual`."""
        freed = ids(gone)
        taken = {loop.var.name for loop in self.kernel.loops.values() if loop.id not in freed}
        if name is None:
            numbered = (beside.sibling(f"{usual}{n}" if n > 1 else usual) for n in count(1))
            return next(new for new in numbered if new.var(1).name not in taken)
        if not _is_word(name) or beside.sibling(name).var(1).name in taken:
            raise ScheduleError("a new loop needs a name of its own, of letters, digits and dots")
        return beside.sibling(name)

    def new_buffer(self, beside: LoopId, suffix: Any) -> str:
        """Names a new buffer after a loop's stage. The prefix keeps it from any word of C."""
        name = f"{beside.stage}_{suffix}"
        taken = {loop.stage for loop in self.kernel.loops}
        taken |= {buffer.name for buffer in self.kernel.parameters}
        taken |= {s.buffer.name for s in walk(self.kernel.body) if isinstance(s, Allocate)}
        if (
            not (isinstance(suffix, str) and name.isidentifier() and name.isascii())
            or name in taken
        ):
            raise ScheduleError("a new buffer needs a name of its own, of letters and digits")
        return name

    def nest_around(self, loop: LoopId) -> list[For]:
        """Returns the longest perfect nest that has this loop."""
        top = self.kernel.loops[loop]
        for outer in reversed(loops_around(self.kernel.body, top) or []):
            if len(outer.body) > 1 or outer.body[0] is not top:
                break
            top = outer
        return perfect_nest((top,))[0]

    def outside_sum(self, stage: str) -> list[For]:
        """Returns the loops around a sum in each step of which some of its results are finished."""
        writers = writers_of(self.kernel.body, stage)
        around = loops_around(self.kernel.body, writers[0]) if writers else None
        return list(takewhile(lambda x: not x.reduction and x.kind != "vector", around or ()))

    def reordered(self, loops: Sequence[For]) -> KernelState:
        """Reorders a nest, unless that would put loops of different kinds out of their order."""
        new = self.with_kernel(nests.reorder(self.kernel, ids(loops)))
        if any(loop.kind != "serial" for loop in loops):
            before, after = (list(map(_rank, s.nest_around(loops[0].id))) for s in (self, new))
            moves_vector = RANKS["vector"] in after[:-1]
            if moves_vector or (before == sorted(before) and after != sorted(after)):
                raise ScheduleError("parallel loops come first, then threads, and a vector last")
        return new

    def marked(self, names: Sequence[Any], kind: LoopKind, moves: bool = False) -> KernelState:
        """Gives plain loops a kind. With `moves`, each goes to that kind's place in its nest."""
        # An unrolled loop may still become a vector, as the copy of one from `cache_read` does.
        is_unrolled = kind == "vector" and self.loop(names[0]).kind == "unrolled"
        loops, state = self.loops(names, plain=not is_unrolled), self
        chosen = set(ids(loops))
        while loops:
            nest = state.nest_around(loops[0].id)
            nest = [replace(loop, kind=kind) if loop.id in chosen else loop for loop in nest]
            _check_counts(nest, kind)
            order = ids(sorted(nest, key=_is_vector if kind == "vector" else _rank))
            if moves and order != ids(nest):
                state = state.with_kernel(nests.reorder(state.kernel, order))
            loops = [loop for loop in loops if loop.id not in order]
        return state.with_kernel(nests.mark(state.kernel, chosen, kind))

    def described(self, loop: For) -> Loop:
        kind = SHOWN_KINDS.get(loop.kind, loop.kind)
        return Loop(self.name_of(loop.id), loop.extent, loop.reduction, kind)

    def outline(self, body: Body | None = None) -> Iterator[str]:
        """Draws the kernel's loops as indented lines, without what they compute."""
        for statement in self.kernel.body if body is None else body:
            if isinstance(statement, For):
                name, extent, is_reduction, kind = self.described(statement)
                head = f"for {name} in {kind}({extent})"
                yield f"{head} reducing" if is_reduction else head
            elif isinstance(statement, When):
                yield f"when {loads(statement.condition)[0].buffer.name}"
            if isinstance(statement, For | When):
                yield from (f"  {line}" for line in self.outline(statement.body))


def _check_counts(nest: Sequence[For], kind: LoopKind) -> None:
    """Refuses a nest whose loops of one kind have too many steps together."""
    loops = [loop for loop in nest if loop.kind == kind]
    if kind == "vector" and len(loops) > 1:
        raise ScheduleError("another loop is a vector already")
    for loop in loops:
        nests.check_kind(loop, kind)
    limits = [(loops, MOST_MARKED_STEPS[kind])] if kind in MOST_MARKED_STEPS else []
    if kind == "unrolled":
        limits.insert(0, ([loop for loop in loops if not loop.reduction], MOST_UNROLLED_RESULTS))
    for counted, most in limits:
        if (steps := math.prod(loop.extent for loop in counted)) > most:
            raise ScheduleError(f"that makes {steps} steps, and the most is {most}; split first")
