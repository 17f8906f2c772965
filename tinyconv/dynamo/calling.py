"""What happens on each call of a graph that `torch.compile` has handed to the backend.

A call takes the first of these ways that is open to it:

1. The plan of its *family*: all calls that differ only in the sizes that Dynamo left dynamic.
2. The plan for its exact shapes and strides. The first such call is recorded to make that plan.
3. The graph itself, in torch, with one warning that says why.

Two numberings of the inputs occur in this package. A *position* counts all of the graph's
arguments, which include sizes and other numbers. A *number* counts only the tensors among them,
followed by the tensors that the graph holds. Traces and plans know only the numbers.
"""

from __future__ import annotations

import threading
import warnings
from collections.abc import Mapping, Sequence
from functools import partial
from operator import attrgetter
from typing import Any

import torch
from torch.fx import GraphModule, Node

from tinyconv.dynamo.dry_run import trace_dry_run
from tinyconv.dynamo.fallback import (
    example_tensors,
    needs_gradients,
    refusal_of_graph,
    refusal_of_modes,
    refusal_of_tensors,
)
from tinyconv.dynamo.planning import ReplayPlan
from tinyconv.dynamo.symbolic import DynamicPlan, DynamicSignature, returns_only_new_tensors
from tinyconv.dynamo.traces import Trace, memory_order
from tinyconv.dynamo.tracing import Recorder, record
from tinyconv.dynamo.versions import Versions
from tinyconv.dynamo.weights import FrozenWeights
from tinyconv.errors import CompilerError, Error, InputError
from tinyconv.torch_internals import (
    example_value,
    is_buffer_input,
    is_static_input,
    is_wrapped_number,
)

MOST_SHAPES = 32  # A further shape takes the place of the oldest.
MOST_TRAINED_SHAPES = 8  # A further shape that needs gradients runs in torch.
NO_RESULT: Any = object()  # None cannot serve, since a graph may return it.


def _is_weight(placeholder: Node) -> bool:
    """Tells whether an input is a parameter, a buffer or another tensor that seldom changes."""
    return (
        isinstance(example_value(placeholder), torch.nn.Parameter)
        or is_static_input(placeholder)
        or is_buffer_input(placeholder)
    )


def _has_guarded_shape(placeholder: Node) -> bool:
    """Tells whether Dynamo's guards fix a weight's sizes and strides, so a call need not look."""
    if not _is_weight(placeholder):
        return False
    example = example_value(placeholder)
    return all(type(size) is int for size in (*example.shape, *example.stride()))


def _held_tensors(module: GraphModule) -> list[torch.Tensor]:
    """Returns the tensors that the graph reads from its own attributes."""
    names = dict.fromkeys(str(node.target) for node in module.graph.find_nodes(op="get_attr"))
    attributes = [attrgetter(name)(module) for name in names]
    return [attribute for attribute in attributes if torch.is_tensor(attribute)]


def _argument_key(argument: Any, is_wrapped: bool) -> object:
    """Returns what a plan assumes of an argument: a number's value, or a tensor's geometry."""
    if is_wrapped:
        return repr(argument.item())
    if not isinstance(argument, torch.Tensor):
        return repr(argument)
    if argument.layout != torch.strided or argument.is_nested:
        return None
    return argument.shape, argument.stride()


def _refusal_for(error: Exception) -> str:
    """Returns the reason to give when making a plan has raised this error."""
    is_our_fault = not isinstance(error, Error) or isinstance(error, CompilerError)
    return f"compiling failed: {error!r}" if is_our_fault else str(error)


class CompiledGraph:
    """Stands in for one of Dynamo's graphs, and compiles it as calls arrive.

    `arguments` are those of the call for which Dynamo made the graph, and `options` are passed on
    to `tc.compile`.
    """

    def __init__(
        self,
        module: GraphModule,
        arguments: Sequence[Any],
        is_frozen: bool,
        options: Mapping[str, Any],
    ) -> None:
        self.module, self.options = module, options
        self.trains = needs_gradients(module)
        self.refusal = refusal_of_graph(module, arguments)
        if self.trains and is_frozen:
            self.refusal = "it needs gradients, but its weights are frozen; use torch.no_grad()"
        self.uses_cuda = any(x.is_cuda for x in example_tensors(module.graph.nodes))

        placeholders = module.graph.find_nodes(op="placeholder")
        self.signature = DynamicSignature(placeholders)
        self.tensor_positions = [i for i, x in enumerate(arguments) if isinstance(x, torch.Tensor)]
        self.held_tensors = _held_tensors(module)
        # These are the positions that a key must cover, each with whether it is a wrapped number.
        self.keyed = [
            (position, is_wrapped_number(node))
            for position, node in enumerate(placeholders)
            if not _has_guarded_shape(node)
        ]

        # The next three list tensors by number.
        inputs = [placeholders[position] for position in self.tensor_positions]
        held = range(len(inputs), len(inputs) + len(self.held_tensors))
        self.scalars = [number for number, node in enumerate(inputs) if is_wrapped_number(node)]
        self.frozen = held if is_frozen else range(0)
        self.weights: list[int] = []
        if not self.trains:  # Weights in training change with every step, so are plain inputs.
            self.weights = [number for number, node in enumerate(inputs) if _is_weight(node)]
            self.weights += held

        # A string says why that shape runs in torch. None marks a family that has no single plan.
        self.shapes: dict[object, Versions | str] = {}
        self.families: dict[object, Versions | None] = {}
        self.lock = threading.RLock()
        self.has_warned = False

    def __call__(self, *arguments: Any) -> Any:
        tensors = [*map(arguments.__getitem__, self.tensor_positions), *self.held_tensors]
        refusal = self.refusal or refusal_of_modes()
        if self.trains:
            FrozenWeights.note_training()
        recorded_result = NO_RESULT  # what torch has given, if it ran this call to record it

        if self.signature.size_names and not (refusal or self.trains):
            family = self._family_key(arguments)
            if family in self.families:
                result = self._run_family(family, tensors)
            else:
                # Making the plan changes torch's settings, which would spoil another's recording.
                with self.lock:
                    if family not in self.families:
                        recorded_result = self._start_family(family, arguments, tensors)
                    result = self._run_family(family, tensors)
            if result is not NO_RESULT:
                return result

        key = self._shape_key(arguments)
        entry = refusal or self.shapes.get(key)
        if not entry:
            entry, recorded_result = self._record(key, arguments, tensors)
        if isinstance(entry, Versions):
            try:
                plan = entry.plan(tensors)
            except Exception as error:  # Even after a fault of ours, torch can give the result.
                entry = self.shapes[key] = _refusal_for(error)
            else:
                if plan.refusals and not self.has_warned:
                    listed = "; ".join(plan.refusals)
                    self._warn_once(f"these ops run in torch, and the rest is compiled: {listed}")
                # If it can, the first call runs again, to give the same bits as every later one.
                if recorded_result is NO_RESULT or entry.is_repeatable:
                    return plan(tensors)
                return recorded_result

        self._warn_once(f"this call runs in torch, because {entry}")
        return self.module(*arguments) if recorded_result is NO_RESULT else recorded_result

    def _warn_once(self, message: str) -> None:
        if not self.has_warned:
            self.has_warned = True
            warnings.warn(f"tinyconv: {message}", stacklevel=2)

    def _shape_key(self, arguments: Sequence[Any]) -> object:
        """Returns a key that two calls share if one trace holds for both."""
        keys = [_argument_key(arguments[i], is_wrapped) for i, is_wrapped in self.keyed]
        return torch.is_inference_mode_enabled(), torch.is_grad_enabled(), *keys

    def _family_key(self, arguments: Sequence[Any]) -> object:
        """Returns a key like `_shape_key`, but with only the axis order of each dynamic tensor."""
        key: list[object] = [torch.is_inference_mode_enabled(), torch.is_grad_enabled()]
        for position, is_wrapped in self.keyed:
            if position in self.signature.size_names:
                key.append(tuple(memory_order(arguments[position])))
            elif position not in self.signature.redundant:
                key.append(_argument_key(arguments[position], is_wrapped))
        return tuple(key)

    def _run_family(self, family: object, tensors: Sequence[torch.Tensor]) -> Any:
        """Runs the family's plan. Returns NO_RESULT if there is none that takes these sizes."""
        versions = self.families.get(family)
        if versions is None:
            return NO_RESULT
        try:
            plan = versions.plan(tensors)
        except Exception:  # A plan for each shape may still work, or else will say why not.
            self.families[family] = None
            return NO_RESULT
        try:
            return plan(tensors)
        except InputError:
            return NO_RESULT

    def _start_family(
        self, family: object, arguments: Sequence[Any], tensors: Sequence[torch.Tensor]
    ) -> Any:
        """Records a family's first call, and decides from it whether one plan may serve them all.

        It returns the call's result, as `_record` does.
        """
        first, result = self._record(self._shape_key(arguments), arguments, tensors)
        if isinstance(first, str) or len(self.families) >= MOST_SHAPES:
            return result
        versions = None
        if first.is_repeatable and returns_only_new_tensors(first.trace):
            # Only the numbers are kept, so that the plan holds none of this call's tensors alive.
            numbers = [None if torch.is_tensor(x) else x for x in arguments]
            graph = self.module, self.signature, numbers, self.tensor_positions
            make_plan = partial(DynamicPlan, *graph, **self.options)
            versions = Versions(first.trace, first.scalars, self.weights, self.frozen, make_plan)
        self.families.setdefault(family, versions)
        return result

    def _record(
        self, key: object, arguments: Sequence[Any], tensors: Sequence[torch.Tensor]
    ) -> tuple[Versions | str, Any]:
        """Traces the first call at a shape, and enters it in `shapes`.

        It returns that entry and the call's result. The result is NO_RESULT if the call did not
        run, or was only a dry run.
        """
        if self.uses_cuda and torch.cuda.is_current_stream_capturing():
            return "it is the first of its shape, and inside a CUDA graph's capture", NO_RESULT
        with self.lock:
            if key in self.shapes:  # Another thread came first.
                return self.shapes[key], NO_RESULT
            if self.trains and len(self.shapes) == MOST_TRAINED_SHAPES:
                why = f"it needs gradients, and {MOST_TRAINED_SHAPES} shapes are compiled already"
                return why, NO_RESULT

            call = partial(self.module, *arguments)
            result = NO_RESULT
            trace: Trace | str
            if refusal := refusal_of_tensors(tensors):
                trace = refusal
            elif self.trains:
                trace = trace_dry_run(call, tensors, self.scalars)
            else:
                result, trace = record(call, Recorder(tensors, self.scalars))

            entry: Versions | str
            if isinstance(trace, str):
                entry = trace
            else:
                scalars = {number: tensors[number] for number in self.scalars}
                make_plan = partial(ReplayPlan, **self.options)
                entry = Versions(trace, scalars, self.weights, self.frozen, make_plan)
            if len(self.shapes) == MOST_SHAPES:
                del self.shapes[next(iter(self.shapes))]
            self.shapes[key] = entry
            return entry, result
