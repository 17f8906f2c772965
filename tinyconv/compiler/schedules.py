"""The option `schedules=`: calls each of the user's functions, and keeps the steps that it takes.

A function gets a `Schedule` that is bound to its layer. That lowers the graph as far as the layer's
kernel whenever it needs to, so each step is checked, and printed, on the loops that it will meet.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import replace
from typing import Any, cast

from tinyconv.errors import GraphError, ScheduleError
from tinyconv.ir.binding import symbols_in
from tinyconv.ir.graph import Network
from tinyconv.ir.loops import Kernel
from tinyconv.ir.module import Module, ShapeConstraints
from tinyconv.ir.schedules import Step, Steps, WrittenSchedule, sections
from tinyconv.passes.choice import Setting
from tinyconv.passes.loop.completion import replay, written_plans
from tinyconv.passes.loop.schedule import GRAPH_STEPS, Schedule
from tinyconv.passes.loop.state import KernelState
from tinyconv.passes.pipeline import built_in_passes
from tinyconv.passes.running import Stage, run_passes, split_after

Scheduler = Callable[[Schedule], Schedule] | Schedule

SOME_LOOP_STEPS: Step = ("loops",)  # stands for any run of them, where only the graph matters


def _graph_steps(steps: Steps) -> Iterator[Step]:
    """Yields the steps that decide a kernel's stages, and a marker where others have been."""
    is_marked = False
    for step in (*steps, SOME_LOOP_STEPS):  # The last section is about to get a loop step.
        if step[0] in GRAPH_STEPS and step != ("pack_weights",):
            is_marked = is_marked and step[0] != "select"
            yield step
        elif not is_marked:
            is_marked = True
            yield SOME_LOOP_STEPS


class LayerLowering:
    """Lowers a graph under a draft of one layer's schedule, to give that schedule its kernel."""

    def __init__(self, network: Network, setting: Setting, layer: str) -> None:
        self.network, self.setting, self.layer = network, setting, layer
        self._modules: dict[Steps, Module] = {}

    def bound(self, steps: Steps = ()) -> Schedule:
        """Returns a schedule of these steps, whose next ones are checked on the layer's kernel."""
        return Schedule(steps, None, self._state_after)

    def module(self, steps: Steps) -> Module:
        """Returns the textbook loops of the whole graph, under the graph steps among `steps`."""
        draft = tuple(_graph_steps(steps))
        if draft not in self._modules:
            given = ShapeConstraints(tuple(symbols_in(self.network.inputs)))
            passes = built_in_passes(self.setting, given, {self.layer: draft})
            stages = run_passes(
                Stage("graph", self.network), split_after(passes, "lower_to_loops")[0]
            )
            self._modules[draft] = cast(Module, stages[-1].ir)
        return self._modules[draft]

    def _state_after(self, steps: Steps) -> KernelState:
        *_, (subject, _) = sections(steps)
        for kernel in self.module(steps).kernels:
            for plan, written in written_plans(kernel).items():
                if subject in written.subjects and plan.reduction:
                    kernel = _with_steps(kernel, steps)
                    return (
                        replay(Schedule.of(kernel), written_plans(kernel)).on(plan.reduction).state
                    )
        raise ScheduleError(f"the planner has the loops of {subject or self.layer!r}, by auto()")


def _with_steps(kernel: Kernel, steps: Steps) -> Kernel:
    """Puts the whole schedule in the place of the draft that a kernel was lowered with."""
    plans = (
        replace(plan, tiling=replace(plan.tiling, steps=steps))
        if isinstance(plan.tiling, WrittenSchedule)
        else plan
        for plan in kernel.plans
    )
    return replace(kernel, plans=tuple(plans))


def write_schedules(
    schedules: Any, layers: Collection[str], network: Network, setting: Setting
) -> dict[str, Steps]:
    """Returns the steps of each layer's schedule. It calls each of the user's functions once."""
    if not isinstance(schedules, Mapping):
        raise GraphError(f"schedules is {schedules!r}; give a dict from a layer's name to one")
    written = {}
    for layer, given in schedules.items():
        if not any(layer in node.layers for node in network.all_nodes()):
            raise GraphError(f"schedules names {layer!r}, but the layers are {list(layers)}")
        try:
            is_function = callable(given)
            schedule = (
                given(LayerLowering(network, setting, layer).bound()) if is_function else given
            )
            if not isinstance(schedule, Schedule):
                raise ScheduleError(f"got {type(schedule).__name__}; give or return a Schedule")
        except ScheduleError as error:
            prefix = f"the schedule of {layer!r}: "
            raise ScheduleError(prefix + str(error).replace(prefix, "")) from None
        written[layer] = schedule.steps
    return written
