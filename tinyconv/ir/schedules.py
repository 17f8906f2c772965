"""`Schedule`: the loops of one sum, as a user's steps have cut and ordered them.

It keeps each axis as an index of those loops, with a guard for each cut that leaves a remainder.
So the loops visit every term once, and the only step that could race is refused.
"""

from __future__ import annotations

import json
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any, Literal, NamedTuple, NoReturn

from tinyconv.errors import ScheduleError
from tinyconv.ir.formula import Axes
from tinyconv.ir.index import Guard, Index, IndexLike, Var, ceil_div, index, unflatten
from tinyconv.ir.tiling import Step, Steps

Kind = Literal["parallel", "threads", "range", "unrolled", "vector"]
DEPTH = {"parallel": 0, "threads": 1, "range": 2, "unrolled": 2, "vector": 3}
MOST = {"threads": 1024, "unrolled": 256, "vector": 64}  # steps of all such loops together
MOST_STEPS = 48
STEPS = "split fuse reorder vectorize unroll parallelize threads stage_input pack_weights"


class Loop(NamedTuple):
    name: str
    extent: int
    is_reduction: bool
    kind: Kind = "range"

    @property
    def var(self) -> Var:
        return Var(self.name, self.extent)


def spelled(step: Sequence[Any]) -> str:
    parts = (json.dumps(part) if isinstance(part, str) else repr(part) for part in step[1:])
    return f"{step[0]}({', '.join(parts)})"


@dataclass(frozen=True, repr=False)
class Schedule:
    """The loops of a layer's sum, outermost first. Each step gives a new schedule."""

    loops: tuple[Loop, ...]
    positions: Mapping[str, Index]  # of each axis of the sum
    guard: Guard = ()
    steps: tuple[Step, ...] = ()
    site: str | None = None  # where the input is staged; "" is outside every loop
    packs: bool = False

    @staticmethod
    def of(axes: Axes, over: Axes, steps: Iterable[Step] = ()) -> Schedule:
        """The textbook nest, after `steps`."""
        loops = tuple(Loop(a.name, a.extent, a in over) for a in axes + over)
        schedule = Schedule(loops, {axis.name: index(axis) for axis in axes + over})
        for step in steps:
            if not step or step[0] not in STEPS.split():
                raise ScheduleError(f"{step} is no step; the steps are {STEPS}")
            schedule = getattr(schedule, str(step[0]))(*step[1:])
        return schedule

    def split(self, loop: str, factor: int, inner: str | None = None) -> Schedule:
        """Make `factor` steps of `loop` a loop just inside it: "o.i" for "o", or else `inner`."""
        step = "split", loop, factor, *[inner] * (inner is not None)
        (old,) = self._plain(step, [loop])
        if not isinstance(factor, Integral) or isinstance(factor, bool) or factor < 1:
            self._refuse(step, "the factor must be a whole number, at least 1")
        size = min(int(factor), old.extent)
        name = self._new_name(step, inner, f"{old.name}.i")
        pair = old._replace(extent=ceil_div(old.extent, size)), old._replace(name=name, extent=size)
        position = pair[0].var * size + pair[1].var
        guard = (position < old.extent,) if old.extent % size else ()
        changed = self._with_loops([old], pair, {old.var: position}, guard)
        return changed._after(("split", loop, int(factor), *step[3:]))

    def fuse(self, *loops: str) -> Schedule:
        """Make one loop of several, in the place of the last: "hw" for "h" and "w"."""
        old = self._plain(step := ("fuse", *loops), loops)
        if len({loop.is_reduction for loop in old}) > 1:
            self._refuse(step, "it joins a loop of the sum and a loop of the result")
        name = self._new_name(step, None, "".join(loop.name.replace(".", "") for loop in old), old)
        sizes = [loop.extent for loop in old]
        new = Loop(name, math.prod(sizes), old[0].is_reduction)
        values = dict(zip((loop.var for loop in old), unflatten(new.var, sizes), strict=True))
        return self._with_loops(old, [new], values)._after(step)

    def reorder(self, *loops: str) -> Schedule:
        """Put these loops in this order, outermost first. The others keep their places."""
        wanted = iter(found := self._named(step := ("reorder", *loops), loops))
        order = tuple(next(wanted) if loop in found else loop for loop in self.loops)
        return replace(self, loops=order)._after(step, self)

    def vectorize(self, loop: str) -> Schedule:
        """Run the steps of a loop as the lanes of a vector. It moves innermost."""
        if any(other.kind == "vector" for other in self.loops):
            self._refuse(("vectorize", loop), "another loop is a vector already")
        return self._marked(("vectorize", loop), "vector")

    def unroll(self, *loops: str) -> Schedule:
        """Write out their steps. Inside the sum, each then has a register of its own."""
        return self._marked(("unroll", *loops), "unrolled")

    def parallelize(self, *loops: str) -> Schedule:
        """Share their steps among a CPU's threads or a GPU's blocks. They move outermost."""
        return self._marked(("parallelize", *loops), "parallel")

    def threads(self, *loops: str) -> Schedule:
        """Share their steps among the threads of a GPU's block. They follow the parallel loops."""
        return self._marked(("threads", *loops), "threads")

    def stage_input(self, loop: str | None = None) -> Schedule:
        """In each step of `loop`, or else once, copy the input that it reads, with its padding."""
        step = ("stage_input",) if loop is None else ("stage_input", loop)
        site = "" if loop is None else self._named(step, [loop])[0].name
        return replace(self, site=site)._after(step)

    def pack_weights(self) -> Schedule:
        """Store the weights in the order in which the final loops read them."""
        return replace(self, packs=True)._after(("pack_weights",))

    @property
    def outer(self) -> tuple[Loop, ...]:
        """The loops in each step of which some results are finished."""
        ends = (n for n, x in enumerate(self.loops) if x.is_reduction or x.kind == "vector")
        return self.loops[: next(ends, None)]

    @property
    def tile(self) -> tuple[Loop, ...]:
        """The loops over those results."""
        return tuple(loop for loop in self.loops[len(self.outer) :] if not loop.is_reduction)

    def axes_of(self, loop: Loop) -> list[str]:
        return [axis for axis, at in self.positions.items() if loop.var in at.variables]

    @property
    def tiling(self) -> Steps:
        return Steps(self.steps)

    def __repr__(self) -> str:
        """The steps as Python, and the nest that they make."""
        lines = ["(", "    s", *(f"    .{spelled(step)}" for step in self.steps), ")"]
        for depth, (name, extent, is_reduction, kind) in enumerate(self.loops):
            lines.append(
                f"# {'  ' * depth}for {name} in {kind}({extent}){' reducing' * is_reduction}"
            )
        return "\n".join(lines)

    def _refuse(self, step: Sequence[Any], reason: str) -> NoReturn:
        loops = (f"{x.name} ({x.extent}{', reducing' * x.is_reduction})" for x in self.loops)
        raise ScheduleError(f"{spelled(step)}: {reason}. The loops are {', '.join(loops)}")

    def _named(self, step: Sequence[Any], names: Sequence[Any]) -> list[Loop]:
        """A loop that was split also goes by "o.o"."""
        known, found = {loop.name: loop for loop in self.loops}, list[Loop]()
        for name in names:
            own = name if not isinstance(name, str) or name in known else name.removesuffix(".o")
            if not isinstance(own, str) or own not in known:
                self._refuse(step, f"there is no loop {name!r}")
            found.append(known[own])
        if not found or len(set(found)) < len(found):
            self._refuse(step, "name one or more loops, each once")
        return found

    def _plain(self, step: Sequence[Any], names: Sequence[Any]) -> list[Loop]:
        for loop in (found := self._named(step, names)):
            if loop.kind != "range":
                self._refuse(step, f"{loop.name} is marked as {loop.kind} already")
        return found

    def _new_name(
        self, step: Sequence[Any], given: Any, usual: str, gone: Sequence[Loop] = ()
    ) -> str:
        taken = {loop.name.replace(".", "_") for loop in self.loops if loop not in gone}
        if given is None:
            names = (usual + str(n or "") for n in (0, *range(2, len(taken) + 3)))
            return next(name for name in names if name.replace(".", "_") not in taken)
        word = given.replace(".", "_") if isinstance(given, str) else ""
        if not (word.isidentifier() and word.isascii() and word[0].isalpha()) or word in taken:
            self._refuse(step, "a new loop needs a name of its own, of letters, digits and dots")
        return str(given)

    def _with_loops(
        self,
        old: Sequence[Loop],
        new: Sequence[Loop],
        values: Mapping[Var, IndexLike],
        guard: Guard = (),
    ) -> Schedule:
        kept = (new if x == old[-1] else [x] * (x not in old) for x in self.loops)
        return replace(
            self,
            loops=tuple(loop for some in kept for loop in some),
            positions={axis: at.substitute(values) for axis, at in self.positions.items()},
            guard=(*(condition.substitute(values) for condition in self.guard), *guard),
        )

    def _marked(self, step: Step, kind: Kind) -> Schedule:
        found = self._plain(step, step[1:])
        for loop in (loop for loop in found if loop.is_reduction and DEPTH[kind] < 2):
            self._refuse(step, f"the steps of {loop.name} add to one result, so they would race")
        marked = [loop._replace(kind=kind) if loop in found else loop for loop in self.loops]
        count = math.prod(loop.extent for loop in marked if loop.kind == kind)
        if count > MOST.get(kind, count):
            self._refuse(
                step, f"that makes {count} steps, and the most is {MOST[kind]}; split first"
            )
        marked.sort(key=lambda loop: DEPTH[loop.kind])
        return replace(self, loops=tuple(marked))._after(step, self)

    def _after(self, step: Any, before: Schedule | None = None) -> Schedule:
        depths, before = [DEPTH[loop.kind] for loop in self.loops], before or self
        if depths != sorted(depths):
            before._refuse(step, "parallel loops come first, then threads, and a vector last")
        if self.site and self.site not in (loop.name for loop in self.outer):
            before._refuse(
                step, f"the input is staged at {self.site}, which must stay outside the sum"
            )
        if len(self.steps) == MOST_STEPS:
            before._refuse(step, f"a schedule has at most {MOST_STEPS} steps")
        return replace(self, steps=(*self.steps, step))
