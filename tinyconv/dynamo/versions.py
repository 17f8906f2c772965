"""Keeps a plan for each set of weights that one trace has met.

A plan is fastest when the weights are its constants, which are folded and prepacked once. But
Dynamo passes them as inputs, and they differ between instances of a model and over time. So each
call looks for a version of the plan that was compiled for weights equal to its own.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch

from tinyconv.dynamo.planning import ReplayPlan
from tinyconv.dynamo.symbolic import DynamicPlan
from tinyconv.dynamo.traces import Trace, written_roots
from tinyconv.dynamo.weights import FrozenWeights, WatchedWeights, overlap

# Past either limit, the weights are no longer constants, and are passed in on each call.
MOST_CHANGES = 8  # versions that have gone stale
MOST_INSTANCES = 256  # versions in use at once

AnyPlan = ReplayPlan | DynamicPlan


class _Version(NamedTuple):
    """A plan, and the weights that it has as constants."""

    frozen: FrozenWeights
    watched: WatchedWeights
    plan: AnyPlan

    def is_stale(self) -> bool:
        return self.frozen.is_stale() or self.watched.is_stale()


def _select(tensors: Sequence[torch.Tensor], numbers: Sequence[int]) -> list[torch.Tensor]:
    return [tensors[number] for number in numbers]


class Versions:
    """Holds the plans of one trace, and makes a new one when a call brings other weights.

    Inputs go by their number in the trace. `scalars` are the wrapped Python numbers, which are the
    same in every call that comes here. `weights` may become constants, and of those the user has
    promised not to change the `frozen`. `make_plan` takes the trace and the constant inputs.
    """

    def __init__(
        self,
        trace: Trace,
        scalars: dict[int, torch.Tensor],
        weights: Sequence[int],
        frozen: range,
        make_plan: Callable[[Trace, Mapping[int, torch.Tensor]], AnyPlan],
    ) -> None:
        self.trace, self.scalars, self.make_plan = trace, scalars, make_plan
        written = {memory for node in trace.graph.nodes for memory in written_roots(node)}
        self.written = [number for number, node in enumerate(trace.inputs) if node in written]
        self.writes_frozen = any(number in frozen for number in self.written)
        has_effects = any(node.meta.get("effect") for node in trace.graph.nodes)
        self.is_repeatable = not (self.written or has_effects)  # Running a call twice is harmless.

        unwritten = [number for number in weights if trace.inputs[number] not in written]
        self.frozen = [number for number in unwritten if number in frozen]
        # To compare weights on a device, every call would have to wait for it. They stay inputs.
        on_host = [n for n in unwritten if trace.inputs[n].meta["device"].type == "cpu"]
        self.watched = [number for number in on_host if number not in frozen]
        self.constant = self.frozen + self.watched

        self.lock = threading.Lock()
        self.versions: list[_Version] = []  # Calls read it without the lock, so it is replaced.
        self.versions_made = 0  # including those that have gone stale
        self.general: AnyPlan | None = None  # the plan that takes every weight as an input

    def plan(self, tensors: Sequence[torch.Tensor]) -> AnyPlan:
        """Returns a plan that is right for a call with these inputs, and compiles it if need be."""
        if self.writes_frozen:  # as batch norm does in training mode
            FrozenWeights.note_training()
        watched = _select(tensors, self.watched)
        if self.written and overlap(
            _select(tensors, self.written), _select(tensors, self.constant)
        ):
            # The call would change a weight in its course, through another name for that memory.
            with self.lock, torch.no_grad():
                return self._general_plan()
        if plan := self._find(watched):
            return plan

        with self.lock, torch.no_grad():
            self.versions = [version for version in self.versions if not version.is_stale()]
            changes = self.versions_made - len(self.versions)
            if changes >= MOST_CHANGES or len(self.versions) == MOST_INSTANCES:
                return self._general_plan()
            # Another thread may have compiled it while this one waited.
            return self._find(watched) or self._add_version(tensors)

    def _find(self, watched: Sequence[torch.Tensor]) -> AnyPlan | None:
        for version in self.versions:
            if not version.frozen.is_stale() and version.watched.matches(watched):
                return version.plan
        return None

    def _general_plan(self) -> AnyPlan:
        if self.general is None:
            self.general = self.make_plan(self.trace, self.scalars)
        return self.general

    def _add_version(self, tensors: Sequence[torch.Tensor]) -> AnyPlan:
        frozen = FrozenWeights(_select(tensors, self.frozen))
        watched = WatchedWeights(_select(tensors, self.watched))
        constants = {number: tensors[number] for number in self.constant}
        plan = self.make_plan(self.trace, self.scalars | constants)
        self.versions = [*self.versions, _Version(frozen, watched, plan)]
        self.versions_made += 1
        return plan
