"""The backend behind `torch.compile(model, backend="tinyconv")`.

Dynamo hands over a graph whose parameters are inputs, and calls the result for every instance of
the class and every shape. So the work happens on calls. The first at each shape runs in torch and
is recorded (`tracing`); the trace becomes a plan for those weights (`planning`); later calls check
the weights (`versions`) and run the plan. Where sizes are symbolic, one plan may serve them all
(`symbolic`). A first call that needs gradients is undone again (`rehearsal`), and each program of
its plan is a node of torch's autograd (`autograd`).
"""

from __future__ import annotations

import threading
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from operator import attrgetter
from typing import Any

import torch
from torch.fx import GraphModule, Node

from tinyconv.dynamo.freezing import freeze
from tinyconv.dynamo.instances import count_recompiles_by_instance
from tinyconv.dynamo.planning import Plan
from tinyconv.dynamo.rehearsal import rehearse
from tinyconv.dynamo.screening import (
    against_call,
    against_graph,
    against_modes,
    example,
    examples,
    needs_gradients,
)
from tinyconv.dynamo.symbolic import OpenPlan, Signature, gives_new_tensors
from tinyconv.dynamo.tracing import Recorder, Trace, current_mode, memory_order, record
from tinyconv.dynamo.versions import Versions
from tinyconv.dynamo.weights import Promised
from tinyconv.errors import CompilerError, Error, InputError
from tinyconv.frontends.arguments import precision

MOST_SHAPES, MOST_TRAINED_SHAPES = 32, 8


def backend(
    module: GraphModule,
    example_inputs: Sequence[Any],
    options: Mapping[str, Any] | None = None,
    **hints: Any,
) -> Callable[..., Any]:
    """Any `mode`, and the `options` that are not read here, are for torch's own backend."""
    options = options or {}
    compiling: dict[str, Any] = {"winograd": options.get("winograd", True)}
    if "precision" in options:
        compiling["precision"] = precision(options["precision"])
    count_recompiles_by_instance()
    if freezing := bool(options.get("freezing")):
        example_inputs = freeze(module, example_inputs)
    return _Compiled(module, example_inputs, freezing, compiling)


def _is_weight(placeholder: Node) -> bool:
    is_static = placeholder.meta.get("tensor_dict", {}).get("_dynamo_static_input_type")
    return (
        isinstance(example(placeholder), torch.nn.Parameter)
        or bool(is_static)
        or "_buffers_" in placeholder.name
    )


def _is_wrapped_number(placeholder: Node) -> bool:
    """Dynamo passes a Python float that may vary as a tensor."""
    return bool(getattr(placeholder.meta.get("grapharg"), "pass_arg_as_tensor", False))


def _has_fixed_form(placeholder: Node) -> bool:
    """Whether Dynamo's guards hold a weight's sizes and strides, so that a call need not look."""
    x = example(placeholder)
    return _is_weight(placeholder) and all(type(n) is int for n in (*x.shape, *x.stride()))


def _key(argument: Any, is_wrapped: bool) -> object:
    if is_wrapped or not isinstance(argument, torch.Tensor):
        return repr(argument.item() if is_wrapped else argument)
    is_strided = argument.layout == torch.strided and not argument.is_nested
    return is_strided and (argument.shape, argument.stride())


class _Compiled:
    def __init__(
        self,
        module: GraphModule,
        arguments: Sequence[Any],
        freezing: bool,
        options: Mapping[str, Any],
    ) -> None:
        self.module, self.options = module, options
        self.refusal, self.trains = against_graph(module, arguments), needs_gradients(module)
        if self.trains and freezing:
            self.refusal = "it needs gradients, but its weights are frozen; use torch.no_grad()"
        placeholders = module.graph.find_nodes(op="placeholder")
        self.tensors = [i for i, x in enumerate(arguments) if isinstance(x, torch.Tensor)]
        inputs = list(enumerate(placeholders[i] for i in self.tensors))
        self.numbers = [number for number, node in inputs if _is_wrapped_number(node)]
        # Tensors that the graph holds follow those among its arguments.
        names = dict.fromkeys(str(node.target) for node in module.graph.find_nodes(op="get_attr"))
        self.held = [x for name in names if torch.is_tensor(x := attrgetter(name)(module))]
        held = range(len(inputs), len(inputs) + len(self.held))
        self.weights = [*(number for number, node in inputs if _is_weight(node)), *held]
        self.weights = [] if self.trains else self.weights  # they change with every step
        self.frozen = held if freezing else range(0)
        self.keyed = [
            (i, _is_wrapped_number(node))
            for i, node in enumerate(placeholders)
            if not _has_fixed_form(node)
        ]
        self.uses_cuda = any(x.is_cuda for x in examples(module.graph.nodes))
        self.shapes: dict[object, Versions | str] = {}
        self.signature = Signature(placeholders)
        self.families: dict[object, Versions | None] = {}  # of shapes that one plan serves
        self.lock = threading.RLock()
        self.has_warned = False

    def warn(self, message: str) -> None:
        if not self.has_warned:
            self.has_warned = True
            warnings.warn(f"tinyconv: {message}", stacklevel=2)

    def _family(self, arguments: Sequence[Any]) -> object:
        """As a shape's key, with the order of a tensor's axes in the place of symbolic sizes."""
        names, ignored = self.signature.names, self.signature.ignored
        return current_mode(), *(
            tuple(memory_order(arguments[i])) if i in names else _key(arguments[i], is_wrapped)
            for i, is_wrapped in self.keyed
            if i not in ignored
        )

    def _for_family(self, family: object, tensors: Sequence[torch.Tensor]) -> list[Any]:
        """The result in a list, if the family's plan can give it."""
        if not (versions := self.families.get(family)):
            return []
        try:
            plan = versions.plan(tensors)
        except Exception:  # a plan for each shape may still work, or else will say why not
            self.families[family] = None
            return []
        with suppress(InputError):
            return [plan(tensors)]
        return []

    def _start_family(
        self, family: object, arguments: Sequence[Any], first: Versions | str
    ) -> None:
        if isinstance(first, str):
            return
        others = [None if torch.is_tensor(x) else x for x in arguments]
        plan = partial(OpenPlan, self.module, self.signature, others, self.tensors, **self.options)
        versions = Versions(first.trace, first.numbers, self.weights, self.frozen, plan)
        is_pure = first.is_repeatable and gives_new_tensors(first.trace)
        if len(self.families) < MOST_SHAPES:
            self.families.setdefault(family, versions if is_pure else None)

    def __call__(self, *arguments: Any) -> Any:
        tensors = [*map(arguments.__getitem__, self.tensors), *self.held]
        refusal = self.refusal or against_modes()
        if self.trains:
            Promised.note_training()
        is_dynamic = self.signature.names and not (refusal or self.trains)
        family = self._family(arguments) if is_dynamic else None
        if self.families.get(family) and (results := self._for_family(family, tensors)):
            return results[0]
        key = current_mode(), *[_key(arguments[i], is_wrapped) for i, is_wrapped in self.keyed]
        recorded: list[Any] = []  # the result, if torch has given it while being recorded
        if family and family not in self.families:
            with self.lock:  # importing changes torch's settings, which would spoil a recording
                if family not in self.families:
                    self._start_family(
                        family, arguments, self._record(key, arguments, tensors, recorded)
                    )
                if results := self._for_family(family, tensors):
                    return results[0]
        shape = refusal or self.shapes.get(key) or self._record(key, arguments, tensors, recorded)
        if isinstance(shape, Versions):
            try:
                plan = shape.plan(tensors)
            except Exception as error:  # even after a fault of ours, torch can give the result
                is_fault = not isinstance(error, Error) or isinstance(error, CompilerError)
                shape = self.shapes[key] = (
                    f"compiling failed: {error!r}" if is_fault else str(error)
                )
            else:
                if plan.refusals and not self.has_warned:
                    listed = "; ".join(plan.refusals)
                    self.warn(f"these ops run in torch, and the rest is compiled: {listed}")
                # If it can, the first call runs again, to give the same bits as every later one.
                return recorded[0] if recorded and not shape.is_repeatable else plan(tensors)
        self.warn(f"this call runs in torch, because {shape}")
        return recorded[0] if recorded else self.module(*arguments)

    def _record(
        self,
        key: object,
        arguments: Sequence[Any],
        tensors: Sequence[torch.Tensor],
        results: list[Any],
    ) -> Versions | str:
        if self.uses_cuda and torch.cuda.is_current_stream_capturing():
            return "it is the first of its shape, and inside a CUDA graph's capture"
        with self.lock:
            if known := self.shapes.get(key):
                return known
            trace: Trace | str | None = against_call(tensors)
            call = partial(self.module, *arguments)
            if self.trains and len(self.shapes) == MOST_TRAINED_SHAPES:
                return f"it needs gradients, and {MOST_TRAINED_SHAPES} shapes are compiled already"
            if trace is None and self.trains:
                trace = rehearse(call, tensors, self.numbers)
            elif trace is None:
                result, trace = record(call, Recorder(tensors, self.numbers, 0))
                results.append(result)
            numbers = {number: tensors[number] for number in self.numbers}
            shape = (
                trace
                if isinstance(trace, str)
                else Versions(
                    trace, numbers, self.weights, self.frozen, partial(Plan, **self.options)
                )
            )
            if len(self.shapes) == MOST_SHAPES:
                del self.shapes[next(iter(self.shapes))]
            self.shapes[key] = shape
            return shape
