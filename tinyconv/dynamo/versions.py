"""Keeps a plan for each set of weights that one trace has met."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch

from tinyconv.dynamo.planning import Plan
from tinyconv.dynamo.symbolic import OpenPlan
from tinyconv.dynamo.tracing import Trace, root
from tinyconv.dynamo.weights import Contents, Promised, overlap

# After that many, weights are passed in on each call.
MOST_CHANGES, MOST_INSTANCES = 8, 256

AnyPlan = Plan | OpenPlan


class _Version(NamedTuple):
    promised: Promised
    contents: Contents
    plan: AnyPlan


class Versions:
    def __init__(
        self,
        trace: Trace,
        numbers: dict[int, torch.Tensor],
        weights: Sequence[int],
        frozen: range,
        make_plan: Callable[[Trace, Mapping[int, torch.Tensor]], AnyPlan],
    ) -> None:
        """Inputs go by number. `numbers` never change, and `frozen` are promised not to."""
        self.trace, self.numbers, self.lock = trace, numbers, threading.Lock()
        self.make_plan = make_plan
        written = {root(target) for n in trace.graph.nodes for target in n.meta.get("writes", ())}
        self.written = [number for number, node in enumerate(trace.inputs) if node in written]
        has_effects = any(node.meta.get("effect") for node in trace.graph.nodes)
        self.is_repeatable = not (self.written or has_effects)
        steady = [number for number in weights if trace.inputs[number] not in written]
        self.frozen = [number for number in steady if number in frozen]
        self.trains = any(number in frozen for number in self.written)
        # To compare weights on a device, every call would have to wait for it.
        on_host = (n for n in steady if trace.inputs[n].meta["device"].type == "cpu")
        self.watched = [number for number in on_host if number not in frozen]
        self.constant = self.frozen + self.watched
        self.versions: list[_Version] = []
        self.made = 0  # versions, with those that have gone stale
        self.general: AnyPlan | None = None  # takes every weight as an input

    def plan(self, tensors: Sequence[torch.Tensor]) -> AnyPlan:
        def chosen(numbers: Sequence[int]) -> list[torch.Tensor]:
            return list(map(tensors.__getitem__, numbers))

        if self.trains:
            Promised.note_training()
        weights = chosen(self.watched)
        hold_still = not (self.written and overlap(chosen(self.written), chosen(self.constant)))
        if hold_still and (plan := self._known(weights)):
            return plan
        with self.lock, torch.no_grad():
            self.versions = [
                v for v in self.versions if not (v.promised.is_stale() or v.contents.is_stale())
            ]
            changes = self.made - len(self.versions)
            if not hold_still or changes >= MOST_CHANGES or len(self.versions) == MOST_INSTANCES:
                self.general = self.general or self.make_plan(self.trace, self.numbers)
                return self.general
            if not (plan := self._known(weights)):
                constants = dict(zip(self.constant, chosen(self.constant), strict=True))
                snapshots = Promised(chosen(self.frozen)), Contents(weights)
                plan = self.make_plan(self.trace, self.numbers | constants)
                self.versions = [*self.versions, _Version(*snapshots, plan)]
                self.made += 1
            return plan

    def _known(self, weights: Sequence[torch.Tensor]) -> AnyPlan | None:
        fresh = (v for v in self.versions if not v.promised.is_stale())
        return next((v.plan for v in fresh if v.contents.matches(weights)), None)
