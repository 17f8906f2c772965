"""A schedule as plain data: the steps that `passes/loop/schedule.py` records and applies.

    (("select", "conv.gemm"), ("pack_weights",), ("split", "o", 16), ("vectorize", "o.i"))

A step is the name of a method of `Schedule`, and its arguments. A `select` step says which node
the steps after it are for. Those before the first are for the layer's own convolution and sum.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from tinyconv.ir.frozen import frozen

Step = tuple[Any, ...]
Steps = tuple[Step, ...]
Schedules = Mapping[str, Steps]  # by layer

NO_SCHEDULES: Schedules = {}
THE_LAYER = ""  # the subject of the steps before any `select`
MOST_SHOWN_STEPS = 16


class Section(NamedTuple):
    """Holds a run of steps, and the name of the node that they are for."""

    subject: str
    steps: Steps


def sections(steps: Steps) -> Iterator[Section]:
    """Cuts a schedule at each `select`. The first section is there even if it is empty."""
    subject = THE_LAYER
    run: list[Step] = []
    for step in steps:
        if step[0] == "select":
            yield Section(subject, tuple(run))
            subject, run = step[1], []
        else:
            run.append(step)
    yield Section(subject, tuple(run))


def written_sums(steps: Steps) -> list[str]:
    """Lists the subjects whose loops a schedule takes out of the planner's hands."""
    written, left = dict[str, None](), set[str]()
    for subject, run in sections(steps):
        names = {step[0] for step in run}
        # Beside other sections, this one may be there only for a convolution, or not at all.
        is_about_no_sum = names == {"algorithm"} or (subject == THE_LAYER and not run)
        if "auto" in names:
            left.add(subject)
        elif run == steps or not is_about_no_sum:
            written[subject] = None
    return [subject for subject in written if subject not in left]


def written_layers(schedules: Schedules) -> list[str]:
    """Lists the layers whose schedules write any loops, as opposed to naming candidates."""
    return [layer for layer, steps in schedules.items() if written_sums(steps)]


def steps_for(steps: Steps, subjects: Sequence[str]) -> Steps:
    """Returns the steps of all the sections that have one of these subjects."""
    return tuple(step for subject, run in sections(steps) if subject in subjects for step in run)


def arguments_of(steps: Steps, name: str, defaults: tuple[Any, ...] = ()) -> tuple[Any, ...] | None:
    """Returns the arguments of the last step called `name`, filled up from `defaults`."""
    for step in reversed(steps):
        if step[0] == name:
            return step[1:] + defaults[len(step) - 1 :]
    return None


@frozen
class WrittenSchedule:
    """Marks a sum that follows a given schedule, in the place of a tiling of the planner's."""

    steps: Steps  # all of the schedule, since its sums may share a kernel
    subjects: tuple[str, ...] = (THE_LAYER,)  # the names by which it selects this sum

    @property
    def own_steps(self) -> Steps:
        return steps_for(self.steps, self.subjects)

    @property
    def parts(self) -> int | tuple[int, ...]:
        """Says, as a GPU's tilings do, into how many parts the sum is split among kernels."""
        if gemm := arguments_of(self.own_steps, "implicit_gemm", (None, None, 1)):
            return int(gemm[2])
        in_threads = arguments_of(self.own_steps, "sum_in_threads", (False, ()))
        return tuple(in_threads[1]) if in_threads else ()

    def __str__(self) -> str:
        if len(self.steps) > MOST_SHOWN_STEPS:
            return f"a schedule of {len(self.steps)} steps"
        return ", ".join(f"{name}({' '.join(map(str, rest))})" for name, *rest in self.steps)
