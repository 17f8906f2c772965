"""What happens on each call of a graph that `torch.compile` has handed to the backend.

A call takes the first of these ways that is open to it:

1. The plan that an earlier call with the same shapes and strides took.
2. One of the graph's general plans, if these sizes are in its domain.
3. A plan that `choosing` finds or makes now.
4. The graph itself, in torch, with one warning that says why.
"""

from __future__ import annotations

import threading
import warnings
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch
from torch.fx import GraphModule

from tinyconv.dynamo.arguments import CallGeometry, GraphArguments
from tinyconv.dynamo.caching import is_all_torch
from tinyconv.dynamo.choosing import NO_RESULT, ChosenPlan, GraphFacts, PlanOptions, PlanSearch
from tinyconv.dynamo.explaining import new_record
from tinyconv.dynamo.fallback import (
    example_tensors,
    needs_gradients,
    refusal_of_graph,
    refusal_of_modes,
    refusal_of_tensors,
)
from tinyconv.dynamo.traces import callers_state
from tinyconv.dynamo.versions import Trainee
from tinyconv.errors import CompilerError, Error
from tinyconv.runtime.garbage import without_collections
from tinyconv.torch_internals import may_generalize_sizes

MOST_SHAPES = 64  # A further shape takes the place of the oldest, which is then looked up again.
# A graph that has needed so many plans will need ever more. A new shape must then earn its own.
MOST_FREE_PLANS = 16
CALLS_TO_EARN_A_PLAN = 16
RARE = f"no one plan serves its sizes, and these have come fewer than {CALLS_TO_EARN_A_PLAN} times"
RESTLESS = "its weights changed before every call, and such a call does not repay packing them"


def _refusal_for(error: Exception) -> str:
    """Returns the reason to give when making a plan has raised this error."""
    is_our_fault = not isinstance(error, Error) or isinstance(error, CompilerError)
    return f"compiling failed: {error!r}" if is_our_fault else str(error)


class CompiledGraph:
    """Stands in for one of Dynamo's graphs, and compiles it as calls arrive.

    `arguments` are those of the call for which Dynamo made the graph.
    """

    def __init__(
        self, module: GraphModule, arguments: Sequence[Any], is_frozen: bool, options: PlanOptions
    ) -> None:
        self.module = module
        trains = needs_gradients(module)
        self.trainee = Trainee() if trains else None
        self.refusal = refusal_of_graph(module, arguments)
        if trains and is_frozen:
            self.refusal = "it needs gradients, but its weights are frozen; use torch.no_grad()"
        self.uses_cuda = any(x.is_cuda for x in example_tensors(module.graph.nodes))
        self.roles = roles = GraphArguments(module, is_frozen, trains)
        self.record = record = new_record(trains)
        self.facts = GraphFacts(
            module, roles, options, trains, is_all_torch(module), may_generalize_sizes(), record
        )

        # A string says why that shape runs in torch.
        self.shapes: dict[object, ChosenPlan | str] = {}
        self.general: list[tuple[object, ChosenPlan]] = []  # each with its mode
        self.searches = 0
        self.waiting: Counter[object] = Counter()  # the calls of each shape that is earning a plan
        self.first_geometry: CallGeometry | None = None
        self.varying_floats: set[int] = set()  # by position
        self.lock = threading.RLock()
        self.has_warned = False

    def __call__(self, *arguments: Any) -> Any:
        if self.trainee:
            self.trainee.note_call(arguments)
        if refusal := self.refusal or refusal_of_modes():
            return self._run_in_torch(arguments, refusal)

        key = callers_state(), self.roles.geometry(arguments)
        entry, recorded_result = self.shapes.get(key), NO_RESULT
        if entry is None:
            entry, recorded_result = self._enter(key, arguments)
        if isinstance(entry, str):
            return self._run_in_torch(arguments, entry, key, recorded_result)

        versions, plan = entry.versions, entry.versions.plan
        # If it can, a recorded call runs again, to give the same bits as every later one.
        if recorded_result is not NO_RESULT and not plan.is_repeatable:
            return recorded_result
        tensors = self.roles.tensors(arguments)
        if not plan.summary.programs or versions.writes_a_weight(tensors):
            return self.module(*arguments)
        try:
            may_decline = self.facts.options.least_bytes and not entry.sized.repays_packing
            if may_decline and versions.is_restless(tensors):
                programs = None
            else:
                programs = versions.programs(tensors, self.record)
        except Exception as error:  # Even after a fault of ours, torch can give the result.
            self.shapes[key] = refusal = _refusal_for(error)
            return self._run_in_torch(arguments, refusal)
        if programs is None:
            self.record.refusals.setdefault(RESTLESS)
            return self.module(*arguments)
        return entry.sized(tensors, programs)

    def _run_in_torch(
        self, arguments: Sequence[Any], why: str, key: object = None, result: Any = NO_RESULT
    ) -> Any:
        if result is NO_RESULT:
            try:
                result = self.module(*arguments)
            except Exception:  # The recording may have failed only for these values.
                self.shapes.pop(key, None)
                raise
        self.record.refusals.setdefault(why)
        self._warn_once(f"this call runs in torch, because {why}")
        return result

    def _warn_once(self, message: str) -> None:
        if not self.has_warned:
            self.has_warned = True
            warnings.warn(f"tinyconv: {message}", stacklevel=2)

    def _enter(
        self, key: tuple[object, CallGeometry], arguments: Sequence[Any]
    ) -> tuple[ChosenPlan | str, Any]:
        """Enters a new shape in `shapes`. Returns its entry, and the result if the call has run."""
        with self.lock:
            if key in self.shapes:  # Another thread came first.
                return self.shapes[key], NO_RESULT
            tensors, result = self.roles.tensors(arguments), NO_RESULT
            entry = refusal_of_tensors(tensors) or self._general_plan(key, tensors)
            if entry is None:
                if self.uses_cuda and torch.cuda.is_current_stream_capturing():
                    return "it is the first of its shape, and inside a CUDA graph's capture", result
                if self._must_wait(key):
                    return RARE, result
                self.searches += 1
                with self.record.searching(), without_collections():
                    entry, result = self._search(key, arguments)
            if len(self.shapes) == MOST_SHAPES:
                del self.shapes[next(iter(self.shapes))]
            self.shapes[key] = entry
        if isinstance(entry, ChosenPlan):
            summary = entry.versions.plan.summary
            if summary.programs and (listed := "; ".join(summary.warnings())):
                self._warn_once(f"these ops run in torch, and the rest is compiled: {listed}")
        return entry, result

    def _must_wait(self, key: object) -> bool:
        """Counts a call that has no plan, and tells whether it is too soon to make one."""
        if self.searches < MOST_FREE_PLANS or not self.facts.options.least_bytes:
            return False
        self.waiting[key] = calls = self.waiting.pop(key, 0) + 1
        if len(self.waiting) > MOST_SHAPES:
            del self.waiting[next(iter(self.waiting))]
        return calls < CALLS_TO_EARN_A_PLAN

    def _general_plan(
        self, key: tuple[object, CallGeometry], tensors: Sequence[torch.Tensor]
    ) -> ChosenPlan | None:
        mode, geometry = key
        for its_mode, chosen in self.general:
            symbols = chosen.domain and its_mode == mode and chosen.domain.symbols_for(geometry)
            if symbols:
                with suppress(Exception):  # A new plan may still work, or else will say why not.
                    programs = chosen.versions.programs(tensors, self.record)
                    return chosen._replace(sized=chosen.versions.plan.at(symbols, programs))
        return None

    def _search(
        self, key: tuple[object, CallGeometry], arguments: Sequence[Any]
    ) -> tuple[ChosenPlan | str, Any]:
        mode, geometry = key
        # A float is built into the plan, until a call brings another value for it.
        self.first_geometry = self.first_geometry or geometry
        entries = zip(self.roles.keyed, self.first_geometry, geometry, strict=True)
        self.varying_floats.update(i for (i, wraps), old, new in entries if wraps and old != new)

        search = PlanSearch(self.facts, arguments, self.varying_floats)
        try:
            chosen = search.choose()
        except Exception as error:  # If the mistake is the caller's, torch will now raise it.
            return _refusal_for(error), search.result
        if chosen.domain:
            self.general.append((mode, chosen))
        return chosen, search.result
