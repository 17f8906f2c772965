"""A trace: the ATen ops of one call as torch really ran them, held in a `torch.fx.Graph`.

`tracing` records one, and `partitioning` and `planning` read it. Each node's `meta` holds:

    val            a tensor without data, of the result's shape, strides and dtype
    device         where the result was
    mode           the `GradMode` in which the op ran
    base           the operand whose memory the result shares, if there is one
    writes         the operands that the op overwrote
    effect         whether it must run on every call: it is random, is a check, or is not ATen's
    autocast       the state of autocast in which its parts ran, if that was on (see `autocast`)
    placement      "early" or "late", for an op in torch that can go before or after those around it
    decomposition  for an op without a converter, a trace of simpler ops that compute it, or None

The trace of a call that needs gradients, which comes from `dry_run`, also has:

    needs_grad     whether a gradient may flow back through the value

An op with several results is followed by a `getitem` node for each. In a trace from `symbolic`,
each `val` is a fake tensor, and a symbolic number that an op takes is a node of its own.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_aggregate, map_arg

from tinyconv.dynamo.autocast import DEVICE_TYPES, call_under_autocast, current_autocast
from tinyconv.frontends.pytorch.exported import example_of
from tinyconv.ir.types import Layout
from tinyconv.torch_internals import SYMBOLIC_TYPES, TreeSpec, expr_of, python_type_of

aten = torch.ops.aten


class GradMode(NamedTuple):
    """Says whether inference mode, and gradients, are on."""

    inference: bool
    gradients: bool


def current_mode() -> GradMode:
    return GradMode(torch.is_inference_mode_enabled(), torch.is_grad_enabled())


def callers_state() -> tuple[object, ...]:
    """Returns the modes that decide a call's ops, so that a trace holds only under the same."""
    # Even while autocast is off, its dtypes are those of a block in the graph that names none.
    return current_mode(), current_autocast(), *map(torch.get_autocast_dtype, DEVICE_TYPES)


class TraceGraph(Graph):
    """Gives each symbolic number among an op's arguments a node, which has that number as `val`."""

    def __init__(self) -> None:
        super().__init__()
        self._numbers: dict[Any, Node] = {}  # by their expressions

    def create_node(
        self, op: str, target: Any, args: Any = None, kwargs: Any = None, *rest: Any, **more: Any
    ) -> Node:
        args, kwargs = map_aggregate((args, kwargs), self._as_operand)
        return super().create_node(op, target, args, kwargs, *rest, **more)

    def _as_operand(self, argument: Any) -> Any:
        if not isinstance(argument, SYMBOLIC_TYPES):
            return argument
        expr, kind = expr_of(argument), python_type_of(argument)
        if expr.is_number or kind is bool:
            return kind(argument)
        if expr not in self._numbers:
            with self.inserting_before():
                self._numbers[expr] = super().create_node("get_attr", "number")
            self._numbers[expr].meta["val"] = argument
        return self._numbers[expr]


@dataclass(frozen=True)
class Trace:
    """Holds the recorded graph, and how a call's inputs and results map to its nodes."""

    graph: Graph
    inputs: list[Node]
    results: list[Any]  # nodes, and numbers that follow from shapes
    structure: TreeSpec  # the containers in which the call returns `results`
    mode: GradMode  # the caller's
    trains: bool = False  # whether the call needs gradients
    sizes: Mapping[Any, int] = field(default_factory=dict)  # the hint for each of sympy's symbols


def mode_change(node: Node, trace: Trace) -> GradMode | None:
    """Returns the mode in which an op ran, or None if that is the caller's."""
    mode: GradMode = node.meta.get("mode", trace.mode)
    return None if mode == trace.mode else mode


def in_mode(function: Callable[..., Any], mode: GradMode | None) -> Callable[..., Any]:
    """Wraps a function to run in a mode, unless that is None."""
    if mode is None:
        return function

    def switching(*args: Any) -> Any:
        with torch.inference_mode(mode.inference), torch.set_grad_enabled(mode.gradients):
            return function(*args)

    return switching


def root(node: Node) -> Node:
    """Returns the node that allocated the memory which this one uses."""
    while base := node.meta.get("base"):
        node = base
    return node


def read_roots(node: Node) -> list[Node]:
    """Returns the root of each operand."""
    return [root(operand) for operand in node.all_input_nodes]


def written_roots(node: Node) -> list[Node]:
    """Returns the root of each operand that the op overwrites."""
    return [root(operand) for operand in node.meta.get("writes", ())]


def written_inputs(trace: Trace) -> list[int]:
    """Returns the numbers of the inputs that the call overwrites."""
    written = {memory for node in trace.graph.nodes for memory in written_roots(node)}
    return [number for number, node in enumerate(trace.inputs) if node in written]


def is_pure(node: Node) -> bool:
    """Tells whether an op does nothing but give its results."""
    return not (node.meta.get("effect") or node.meta.get("writes"))


def is_view(node: Node) -> bool:
    """Tells whether an op only gives another way to index an operand's memory."""
    return bool(node.meta.get("base")) and is_pure(node)


def ran_with_gradients(node: Node) -> bool:
    """Tells whether gradients were on for the op. A node without a mode counts as such."""
    return "mode" not in node.meta or node.meta["mode"].gradients


def may_need_gradient(node: Node) -> bool:
    """Tells whether a value is a float tensor that may need a gradient, itself or as a view."""
    example = node.meta.get("val")
    if not (isinstance(example, torch.Tensor) and example.is_floating_point()):
        return False
    if node.meta.get("needs_grad"):
        return True
    return node.target is not aten.detach.default and bool(root(node).meta.get("needs_grad"))


def run_in_torch(node: Node, values: Mapping[Node, Any]) -> Any:
    """Calls a node's op on the values of its operands, and returns the result."""
    args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
    return call_under_autocast(node.meta.get("autocast", ()), function_of(node), args, kwargs)


def function_of(node: Node) -> Any:
    """Returns what to call in order to run a node's op."""
    return _copy if node.target is aten.copy.default else node.target


def _copy(blank: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
    """Computes ATen's pure `copy`, which itself has no gradient."""
    return torch.empty_like(blank).copy_(source)


def memory_order(tensor: torch.Tensor) -> list[int]:
    """Returns a tensor's axes from the outermost in memory to the innermost."""
    return sorted(range(tensor.ndim), key=lambda axis: -tensor.stride()[axis])


def is_dense(tensor: torch.Tensor) -> bool:
    """Tells whether a tensor is contiguous in some order of its axes."""
    return tensor.permute(memory_order(tensor)).is_contiguous()


def layout_of(node: Node) -> Layout:
    """Returns the layout that a value had, and a usual one if axes of size 1 leave a choice."""
    example = example_of(node)
    for layout in (Layout.plain(example.ndim), Layout.channels_last(example.ndim)):
        if example.permute(layout.order).is_contiguous():
            return layout
    return Layout(tuple(memory_order(example)))
