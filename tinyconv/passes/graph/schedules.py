"""Reads schedules on the graph: finds the nodes that their steps are for, and marks their sums.

    %y = [n, o, w] += ...    ->    %y = [n, o, w] += ...
                                       WrittenSchedule(steps=(('split', 'o', 16), ...))

The planner leaves a marked sum alone. The passes that prepare operands read its graph steps, and
`tile` takes its loop steps.
"""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple, TypeVar

from tinyconv.errors import ScheduleError
from tinyconv.ir.formula import extents
from tinyconv.ir.graph import Network, Node
from tinyconv.ir.regions import in_every_region
from tinyconv.ir.schedules import (
    THE_LAYER,
    Schedules,
    Steps,
    WrittenSchedule,
    arguments_of,
    sections,
    written_sums,
)
from tinyconv.ir.target import Gpu, Target
from tinyconv.passes.graph.queries import is_reduction

T = TypeVar("T")

CPU_STEPS = ("stage_input", "store_sum", "fuse_tiles")
GPU_STEPS = ("implicit_gemm", "sum_in_threads")


class WantedAlgorithm(NamedTuple):
    """Names one of a convolution's candidates."""

    title: str
    is_required: bool  # otherwise it is skipped, with a warning, if the planner lacks it


class Requests:
    """Answers, for a planner's pass, what the schedules ask of each node."""

    def __init__(self, schedules: Schedules) -> None:
        self._of_layer: dict[str, Steps] = {}
        self._of_node: dict[str, Steps] = {}
        self._written_layers = {n for n, own in schedules.items() if THE_LAYER in written_sums(own)}
        for layer, steps in schedules.items():
            for subject, run in sections(steps):
                if subject == THE_LAYER:
                    self._of_layer[layer] = run
                else:
                    self._of_node[subject] = self._of_node.get(subject, ()) + run

    def _steps(self, node: Node) -> Steps:
        of_layers = tuple(step for layer in node.layers for step in self._of_layer.get(layer, ()))
        return of_layers + self._of_node.get(node.name, ())

    def algorithm(self, node: Node, is_automatic: bool) -> WantedAlgorithm | None:
        """Returns the algorithm that is asked of a convolution, if any."""
        if node.algorithm:
            # It is part of a transposed convolution, whose name it may have taken over.
            steps = self._of_node.get(node.name, ())
            titles = [s[1] for s in steps if s[0] == "algorithm" and s[1] != node.algorithm]
            return WantedAlgorithm(titles[-1], True) if titles else None
        steps = self._steps(node)
        if titles := [step[1] for step in steps if step[0] == "algorithm"]:
            return WantedAlgorithm(titles[0], True)
        if not self._written_layers.isdisjoint(node.layers):
            return WantedAlgorithm("direct", True) if is_automatic else None
        titles = [step[1] for step in steps if step[0] == "auto" and step[1:] and step[1]]
        return WantedAlgorithm(titles[0], False) if titles else None

    def tiling(self, node: Node) -> str | None:
        """Returns the title of the tiling that is asked of a sum, if any."""
        titles = [step[2] for step in self._steps(node) if step[0] == "auto" and step[2:]]
        return titles[-1] if titles else None


NO_REQUESTS = Requests({})


def among(candidates: Mapping[str, T], title: str, node: str) -> T | None:
    """Takes a candidate of the planner's own, or warns. So no stored choice can be wrong."""
    if title not in candidates:
        message = f"tinyconv: the choice for {node!r} is skipped, since {title!r} does not fit it"
        warnings.warn(message, stacklevel=1)
    return candidates.get(title)


def sums_of(network: Network, layer: str) -> list[Node]:
    """Lists the sums of a layer, in a graph whose convolutions are lowered."""
    return [node for node in network.nodes if layer in node.layers and is_reduction(node)]


def _subject_node(network: Network, layer: str, subject: str) -> Node | None:
    """Finds the sum that a section is for. A selected one may be made by a later pass."""
    if subject != THE_LAYER:
        node = network.by_name.get(subject)
        return node if node and is_reduction(node) else None
    sums = sums_of(network, layer)
    if len(sums) == 1:
        return sums[0]
    advice = f"; select one of {[node.name for node in sums]}" if sums else ""
    raise ScheduleError(f"its steps are for one sum, and this layer has {len(sums)}{advice}")


def _check_fits(network: Network, node: Node, written: WrittenSchedule, target: Target) -> None:
    formula = network.formula(node)
    if not formula.axes or 0 in extents(formula.axes + formula.over):
        raise ScheduleError("its sum is empty or has no axes, so there are no loops to schedule")
    unfit, owner = (CPU_STEPS, "the CPU") if isinstance(target, Gpu) else (GPU_STEPS, "a GPU")
    for name in unfit:
        if arguments_of(written.own_steps, name) is not None:
            raise ScheduleError(f"{name}(): it is for {owner}")
    if isinstance(node.tiling, WrittenSchedule) and node.tiling != written:
        raise ScheduleError(f"another layer's schedule is for the sum {node.name!r} too")
    if node.tiling and not isinstance(node.tiling, WrittenSchedule):
        raise ScheduleError(f"{node.name!r} is part of a fused reduction, which has no steps")


def _check_algorithm_steps(network: Network, layer: str, steps: Steps) -> None:
    """Refuses an `algorithm` step that no convolution has heeded."""
    for subject, run in sections(steps):
        if arguments_of(run, "algorithm"):
            node = network.by_name.get(subject)
            owner = layer if subject == THE_LAYER else node and node.layer
            if not any(other.algorithm and owner in other.layers for other in network.nodes):
                raise ScheduleError(f"algorithm(): {subject or layer!r} is no convolution")


def _attach(network: Network, layer: str, steps: Steps, target: Target, is_last: bool) -> Network:
    subjects: dict[str, list[str]] = {}
    flat = network.flattened
    for subject in written_sums(steps):
        if node := _subject_node(flat, layer, subject):
            subjects.setdefault(node.name, []).append(subject)
        elif is_last:
            names = [node.name for node in sums_of(flat, layer)]
            raise ScheduleError(f"select(): {subject!r} is no sum; this layer's are {names}")

    def marked(scope: Network) -> Network:
        nodes = dict(scope.by_name)
        for name, own in subjects.items():
            if name in nodes and is_reduction(nodes[name]):
                written = WrittenSchedule(steps, tuple(own))
                _check_fits(scope, nodes[name], written, target)
                nodes[name] = replace(nodes[name], tiling=written)
        return replace(scope, nodes=tuple(nodes.values()))

    return in_every_region(network, marked)


def attach_schedules(
    network: Network, schedules: Schedules, target: Target, is_last: bool = False
) -> Network:
    """Marks each sum whose loops a schedule writes, in regions too.

    It runs before `fuse_rows`, to keep those sums out of fused reductions, and a last time before
    `plan_tiles`, for the sums that `fuse_rows` has made.
    """
    for layer, steps in schedules.items():
        try:
            if not is_last:
                _check_algorithm_steps(network.flattened, layer, steps)
            network = _attach(network, layer, steps, target, is_last)
        except ScheduleError as error:
            raise ScheduleError(f"the schedule of {layer!r}: {error}") from None
    return network
