"""Finds or makes the plan for a call that none of its graph's plans takes.

It takes the first of these that there is:

1. A plan of any graph in this process, whose trace is this call's symbolic one.
2. A new plan from the symbolic trace, if that agrees with the trace of the real call.
3. A plan of any graph, whose trace at these sizes is the real one. A last batch of 1 finds one so.
4. A new plan from the real trace, for these sizes alone.

The disk cache only spares the work of each step, and never changes which is taken. So a run gives
the same bits whether the cache was empty or full.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import torch
from torch.fx import GraphModule, Node

from tinyconv.compiler.options import Options
from tinyconv.dynamo.arguments import GraphArguments
from tinyconv.dynamo.caching import CachedCall, call_key
from tinyconv.dynamo.descriptions import TraceDescription, describe, first_difference
from tinyconv.dynamo.dry_run import trace_dry_run
from tinyconv.dynamo.explaining import GraphRecord
from tinyconv.dynamo.formulas import CallSymbols
from tinyconv.dynamo.partitioning import TracePartition, partition
from tinyconv.dynamo.payoff import is_layer_name
from tinyconv.dynamo.planning import make_plan
from tinyconv.dynamo.plans import CallPlan, SizedPlan
from tinyconv.dynamo.running import on_device
from tinyconv.dynamo.symbolic import BATCH, Domain, SymbolicCall, take_idle_strides
from tinyconv.dynamo.traces import Trace, written_inputs
from tinyconv.dynamo.tracing import Recorder, record
from tinyconv.dynamo.versions import Versions
from tinyconv.errors import Error, InputError, UnsupportedError

NO_RESULT: Any = object()  # None cannot serve, since a graph may return it.
MOST_SHARED_PLANS = 64
# A plan is tuned for its first batch. If the first other one is so much larger, it gets its own.
LARGEST_GROWTH = 4


class PlanOptions(NamedTuple):
    compiling: Options
    least_bytes: int  # that a segment without a convolution or a product must move, to be compiled


@dataclass(frozen=True)
class GraphFacts:
    """Holds what is known of one of Dynamo's graphs before any call."""

    module: GraphModule
    roles: GraphArguments
    options: PlanOptions
    trains: bool
    is_all_torch: bool
    guesses_batch: bool
    record: GraphRecord


class _Recording(NamedTuple):
    """Holds all that is needed of a trace once it has a plan."""

    description: TraceDescription
    domain: Domain


@dataclass
class _SharedPlan:
    """Offers a plan to other graphs."""

    context: str  # the options, and which inputs are weights
    recording: _Recording
    hints: CallSymbols
    plan: CallPlan
    is_guess: bool  # whether only a guess has made it general, and no graph has yet taken it


# It holds its plans strongly, since a choice must not depend on when the garbage collector ran.
_shared: deque[_SharedPlan] = deque(maxlen=MOST_SHARED_PLANS)
# Packed weights last only as long as some graph uses their plan.
_versions = WeakValueDictionary[CallPlan, Versions]()


def forget_plans() -> None:
    _shared.clear()


class ChosenPlan(NamedTuple):
    """Holds the plan for a call, and says for which other calls of the graph it holds."""

    versions: Versions
    sized: SizedPlan
    domain: Domain | None


def _volume(symbols: CallSymbols) -> int:
    return math.prod(value for _, value in symbols if isinstance(value, int))


class PlanSearch:
    """Chooses the plan for one call. `varying_floats` is as for `SymbolicCall`.

    If torch had to run the call for real in order to record it, `result` has what it gave.
    """

    def __init__(
        self, graph: GraphFacts, arguments: Sequence[Any], varying_floats: Collection[int]
    ) -> None:
        self.graph, self.arguments, roles = graph, arguments, graph.roles
        self.tensors, self.geometry = roles.tensors(arguments), roles.geometry(arguments)
        self.options = replace(graph.options.compiling, threads=torch.get_num_threads())
        self.symbolic = SymbolicCall(roles, arguments, varying_floats, graph.guesses_batch)
        self.context = repr((self._settings(), roles.weights, roles.frozen, roles.scalars))
        self.result = NO_RESULT
        key = None
        if graph.is_all_torch:
            call = self.context, self.geometry, _anonymous(self.symbolic.names)
            key = call_key(graph.module, self.tensors, call)
        self.cache = CachedCall(key)

    def _settings(self) -> list[object]:
        """Returns the options as they resolve on each device that the graph may use."""
        settings = []
        for device in dict.fromkeys([torch.device("cpu"), *(x.device for x in self.tensors)]):
            with on_device(device):
                settings.append(replace(self.options, target=device.type).resolve())
        return [self.graph.options, *settings]

    def choose(self) -> ChosenPlan:
        """Returns the plan, or raises UnsupportedError with the reason why the call has none."""
        general = self._general_plan() if self.symbolic.has_symbols else ""
        if isinstance(general, ChosenPlan):
            return general
        if general and not self.symbolic.is_only_a_guess:
            self.graph.record.why_fixed = general
        return self._exact_plan()

    def _general_plan(self) -> ChosenPlan | str:
        """Returns a plan for dynamic sizes, or why there is none."""
        recording = self.cache.fetch("symbolic recording", self._symbolic_recording)
        if isinstance(recording, str):
            return recording
        if not (symbols := recording.domain.symbols_for(self.geometry)):
            return "torch's conditions on the sizes do not hold for this call"
        for shared in self._candidates():
            is_far = shared.is_guess and _volume(symbols) > LARGEST_GROWTH * _volume(shared.hints)
            if shared.recording.description == recording.description and not is_far:
                with suppress(InputError):
                    chosen = self._chosen(shared.plan, symbols, recording.domain, "shared")
                    shared.is_guess &= self.symbolic.is_only_a_guess
                    return chosen
        plan = self.cache.fetch("general plan", partial(self._make_general_plan, symbols))
        return plan if isinstance(plan, str) else self._offered(plan, recording, symbols)

    def _exact_plan(self) -> ChosenPlan:
        description = self.cache.fetch("real description", lambda: describe(self._real_trace))
        for shared in self._candidates():
            # Inference on one sample is better served by a plan of its own.
            if shared.hints and not self.graph.trains:
                continue
            with suppress(InputError, IndexError, ArithmeticError, ValueError):
                symbols = shared.recording.domain.read(self.geometry)
                if shared.recording.description.equals_at(symbols, description):
                    return self._chosen(shared.plan, symbols, None, "shared")
        plan = self.cache.fetch("exact plan", self._make_exact_plan)
        return self._offered(plan, _Recording(description, Domain.of_one(self.geometry)), ())

    def _candidates(self) -> list[_SharedPlan]:
        return [shared for shared in _shared.copy() if shared.context == self.context]

    def _offered(self, plan: CallPlan, recording: _Recording, symbols: CallSymbols) -> ChosenPlan:
        """Chooses a plan that is new to this process, and offers it to other graphs."""
        origin = "compiled" if self.cache.has_missed else "cached"
        chosen = self._chosen(plan, symbols, recording.domain if symbols else None, origin)
        is_guess = self.symbolic.is_only_a_guess
        _shared.appendleft(_SharedPlan(self.context, recording, symbols, plan, is_guess))
        return chosen

    def _chosen(
        self, plan: CallPlan, symbols: CallSymbols, domain: Domain | None, origin: str
    ) -> ChosenPlan:
        versions, sized = self._loaded(plan, symbols)
        self.graph.record.add_plan(plan.summary, origin, is_general=bool(symbols))
        return ChosenPlan(versions, sized, domain)

    def _loaded(self, plan: CallPlan, symbols: CallSymbols) -> tuple[Versions, SizedPlan]:
        """Loads a plan for this call, which compiles it if it is new."""
        # The search holds the versions too, so that they last until the graph has them.
        self._held = versions = _versions.setdefault(plan, Versions(plan, self.graph.roles.frozen))
        return versions, plan.at(symbols, versions.programs(self.tensors, self.graph.record))

    # Recording.

    def _record(self, function: Callable[[], Any], tensors: Sequence[torch.Tensor]) -> Trace:
        graph = self.graph
        if graph.trains or graph.is_all_torch:
            trace = trace_dry_run(function, tensors, graph.roles.scalars, graph.trains)
        else:  # What other code does cannot be undone.
            result, trace = record(function, Recorder(tensors, graph.roles.scalars))
            if tensors is self.tensors:
                self.result = result
        if isinstance(trace, str):
            raise UnsupportedError(trace)
        return trace

    @cached_property
    def _real_trace(self) -> Trace:
        return self._record(partial(self.graph.module, *self.arguments), self.tensors)

    @cached_property
    def _symbolic_trace(self) -> tuple[Trace, Domain] | str:
        try:
            return self.symbolic.record(self.graph.module, self._record)
        except Exception as error:  # Fake tensors fail in many ways. The real call may still work.
            return str(error).partition("\n")[0] or repr(error)

    def _symbolic_recording(self) -> _Recording | str:
        if isinstance(self._symbolic_trace, str):
            return self._symbolic_trace
        trace, domain = self._symbolic_trace
        return _Recording(describe(trace), domain)

    # Planning.

    def _partition(self, trace: Trace) -> TracePartition:
        roles = self.graph.roles
        constants = {trace.inputs[number]: self.tensors[number] for number in roles.scalars}
        weights = packable_weights(trace, roles.weights, roles.frozen)
        frozen = [trace.inputs[number] for number in roles.frozen]
        return partition(trace, constants, weights, frozen, self.graph.options.least_bytes)

    @cached_property
    def _real_partition(self) -> TracePartition:
        return self._partition(self._real_trace)

    def _make_general_plan(self, symbols: CallSymbols) -> CallPlan | str:
        if isinstance(self._symbolic_trace, str):
            return self._symbolic_trace
        trace, _ = self._symbolic_trace
        take_idle_strides(trace, self._real_trace)
        if op := first_difference(trace, symbols, self._real_trace):
            return f"torch's rule for {op} at symbolic sizes differs from its kernel"
        divided = self._partition(trace)
        for op, refusal in divided.refusals.items():
            # Dynamic sizes must not cost us a layer, and a mere guess at them no op at all.
            matters = self.symbolic.is_only_a_guess or is_layer_name(op)
            if matters and op not in self._real_partition.refusals:
                return refusal
        try:
            self._loaded(plan := make_plan(trace, divided, self.options), symbols)
        except Error as error:  # Fixed sizes may still work, or else will say why not.
            return str(error)
        return plan

    def _make_exact_plan(self) -> CallPlan:
        self._loaded(plan := make_plan(self._real_trace, self._real_partition, self.options), ())
        return plan


def packable_weights(trace: Trace, candidates: Sequence[int], frozen: Sequence[int]) -> list[Node]:
    """Returns those of the weights, which go by number, that programs can hold prepacked."""
    written, weights = written_inputs(trace), []
    for number in candidates:
        node = trace.inputs[number]
        # To compare weights on a device, every call would have to wait for it.
        is_watchable = number in frozen or node.meta["device"].type == "cpu"
        is_static = all(type(size) is int for size in node.meta["val"].shape)
        if is_watchable and is_static and number not in written:
            weights.append(node)
    return weights


def _anonymous(names: Sequence[Sequence[str | None]]) -> list[list[object]]:
    """Numbers Dynamo's names of sizes in their order. A guessed batch keeps its name."""
    numbers: dict[str | None, object] = {None: None, BATCH: BATCH}
    return [[numbers.setdefault(name, len(numbers)) for name in row] for row in names]
