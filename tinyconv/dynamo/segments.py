"""Compiles a segment, which is a run of pure ops of a trace on one device, as one program.

`partitioning` chooses the ops, and `planning` asks for the results that later steps read. The
program fills new tensors, which have the strides that torch gave them in the recorded call.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch.autograd.graph import saved_tensors_hooks
from torch.fx import Node
from torch.fx.node import map_arg

from tinyconv.dynamo.autograd import Differentiable
from tinyconv.dynamo.running import Allocator, Runner
from tinyconv.dynamo.traces import (
    GradMode,
    Trace,
    layout_of,
    may_need_gradient,
    ran_with_gradients,
    read_roots,
    root,
    run_in_torch,
)
from tinyconv.frontends.builder.functions import detach
from tinyconv.frontends.builder.graph import Value
from tinyconv.frontends.pytorch.translation import Translation
from tinyconv.torch_internals import storage_id


def allocator_for(node: Node) -> Allocator:
    """Returns a function that allocates a tensor like the one that the node gave."""
    example, device = node.meta["val"], node.meta["device"]
    shape, strides = example.shape, example.stride()
    return partial(torch.empty_strided, shape, strides, dtype=example.dtype, device=device)


def in_recorded_mode(
    function: Callable[..., Any], node: Node, callers_mode: GradMode
) -> Callable[..., Any]:
    """Wraps a function to run in the mode that the node ran in, which a new tensor remembers."""
    mode = node.meta.get("mode", callers_mode)
    if mode == callers_mode:
        return function

    def switching(*args: Any) -> Any:
        with torch.inference_mode(mode.inference), torch.set_grad_enabled(mode.gradients):
            return function(*args)

    return switching


class TraceTranslation(Translation):
    """Translates some of a trace's ops, and makes an input of each operand that it lacks.

    `constants` has the values that are known. A node among `views` is no input: it is computed
    again from its base, in each program that reads it.
    """

    def __init__(self, constants: Mapping[Node, Any], views: set[Node]) -> None:
        super().__init__({})
        self.constants, self.views = constants, views
        self.inputs: list[Node] = []

    def add(self, node: Node) -> None:
        """Translates one op, after any operands that are not there yet."""
        for operand in node.all_input_nodes:
            if operand in self.constants:
                self.results[operand] = self.constants[operand]
            elif operand in self.views and operand not in self.results:
                self.add(operand)
            elif not isinstance(self.results.get(operand), Value | tuple | list):
                # It is new here, or was a constant until torch overwrote it.
                self._add_input(operand)
        self.call(node)
        if isinstance(self.results[node], Value) and _stops_gradient(node):
            self.results[node] = detach(self.results[node])

    def _add_input(self, node: Node) -> None:
        layout, example = layout_of(node), node.meta["val"]
        name = self._new_name(node.name)
        shape = layout.shape(example.shape)
        self.results[node] = self.graph.input(name, shape, example.dtype, layout)
        self.inputs.append(node)

    def convert(self, node: Node) -> Any:
        """Translates the op by its converter, or else by the ops of its decomposition."""
        decomposition: Trace | None = node.meta.get("decomposition")
        if decomposition is None:
            return super().convert(node)
        operands: list[Node] = []  # in order and with repeats, unlike `all_input_nodes`
        map_arg((node.args, node.kwargs), operands.append)
        for placeholder, operand in zip(decomposition.inputs, operands, strict=True):
            self.results[placeholder] = self.results[operand]

        varying = {x for x in decomposition.inputs if isinstance(self.results[x], Value)}
        for part in decomposition.graph.nodes:
            if part.op != "call_function":
                continue
            if varying.isdisjoint(part.all_input_nodes):
                self.results[part] = run_in_torch(part, self.results)
            else:
                self.call(part)
                varying.add(part)
        results = map_arg(decomposition.results, self.results.__getitem__)
        return decomposition.structure.unflatten(results)


def _stops_gradient(node: Node) -> bool:
    """Tells whether the op ran under `no_grad`, on an operand that may need a gradient."""
    return not ran_with_gradients(node) and any(
        may_need_gradient(root(operand)) or operand.meta.get("needs_grad")
        for operand in node.all_input_nodes
    )


def _operands_saved_by_torch(node: Node) -> list[Node]:
    """Finds the operands that autograd saves for an op, by running it on tensors without data."""
    saved: set[int] = set()

    def pack(x: torch.Tensor) -> None:
        saved.add(storage_id(x))

    examples = {
        operand: operand.meta["val"].detach().requires_grad_(may_need_gradient(operand))
        for operand in node.all_input_nodes
    }
    # If the op cannot run like that, its operands are copied, which is always safe.
    with suppress(Exception), torch.enable_grad(), saved_tensors_hooks(pack, lambda x: x):
        run_in_torch(node, examples)
    return [operand for operand, x in examples.items() if storage_id(x) in saved]


class Segment:
    """Collects ops with `add`, is compiled once with `compile`, and is then a step of a plan."""

    def __init__(self, translation: TraceTranslation, device: torch.device) -> None:
        self.translation, self.device = translation, device
        self.nodes: list[Node] = []
        self.inputs = translation.inputs  # It grows as ops are added.
        self.outputs: Sequence[Node] = ()
        self._run: Callable[..., Sequence[torch.Tensor]]

    def add(self, node: Node) -> None:
        self.translation.add(node)
        self.nodes.append(node)

    def compile(self, outputs: Sequence[Node], callers_mode: GradMode, **options: Any) -> None:
        """Compiles the program that gives these of its nodes. `options` go to `tc.compile`."""
        graph = self.translation.graph
        self.outputs = outputs
        for node in outputs:
            graph.output(self.translation.results[node], layout=layout_of(node))
        wrt = [position for position, x in enumerate(self.inputs) if may_need_gradient(x)]
        if wrt:
            allocators = [allocator_for(node) for node in outputs]
            savable = self._inputs_saved_by_torch()
            self._run = Differentiable(
                graph.network, self.device, wrt, savable, allocators, **options
            )
        else:
            allocators = [in_recorded_mode(allocator_for(y), y, callers_mode) for y in outputs]
            self._run = Runner(graph, self.device, allocators, **options)
        del self.translation  # It would keep the weights alive.

    def _inputs_saved_by_torch(self) -> list[int]:
        """Finds the inputs that torch would save, and that the caller may thus not overwrite."""
        input_roots = set(map(root, self.inputs))
        saved: set[Node] = set()
        for node in self.nodes:
            reads_input = not input_roots.isdisjoint(read_roots(node))
            if reads_input and node.meta.get("needs_grad") and node.target is not operator.getitem:
                saved.update(map(root, _operands_saved_by_torch(node)))
        return [position for position, node in enumerate(self.inputs) if root(node) in saved]

    def __call__(self, values: dict[Node, Any]) -> None:
        """Runs the program on its inputs in `values`, and adds its results there."""
        results = self._run(*map(values.get, self.inputs))
        values.update(zip(self.outputs, results, strict=True))
