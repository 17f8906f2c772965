"""Sorts the arguments of one of Dynamo's graphs into weights, other tensors and numbers.

Two numberings of the inputs occur in this package. A *position* counts all of the graph's
arguments, which include sizes and other numbers. A *number* counts only the tensors among them,
followed by the tensors that the graph holds. Traces and plans know only the numbers.
"""

from __future__ import annotations

from collections.abc import Sequence
from operator import attrgetter
from typing import Any

import torch
from torch.fx import GraphModule, Node

from tinyconv.torch_internals import (
    example_value,
    expr_of,
    hint_of,
    is_buffer_input,
    is_static_input,
    is_wrapped_number,
)

CallGeometry = tuple[tuple[Any, ...], ...]
"""All that may differ between two calls of a graph, apart from the values in its tensors.

It has a tuple for each of `GraphArguments.keyed`: a tensor's sizes and then its strides, an
integer, or the `repr` of any other value.
"""


def is_weight(placeholder: Node) -> bool:
    """Tells whether an input is a parameter, a buffer or another tensor that seldom changes."""
    return (
        isinstance(example_value(placeholder), torch.nn.Parameter)
        or is_static_input(placeholder)
        or is_buffer_input(placeholder)
    )


def _likely_state(module: GraphModule) -> set[Node]:
    """Finds the inputs that each call may replace, as `self.h = cell(x, self.h)` does.

    The graph returns the new value, so one of its results looks like the old. As a weight, that
    would have all the others packed again on every call. A wrong guess only leaves one unpacked.
    """

    def form(x: torch.Tensor) -> tuple[object, ...]:
        return x.dtype, *map(hint_of, x.shape)

    results = (x for x in module.graph.output_node().all_input_nodes if x.op != "placeholder")
    forms = set(map(form, filter(_may_be_state, map(example_value, results))))
    inputs = {x: example_value(x) for x in module.graph.find_nodes(op="placeholder")}
    return {node for node, x in inputs.items() if _may_be_state(x) and form(x) in forms}


def _may_be_state(x: Any) -> bool:
    return torch.is_tensor(x) and not (isinstance(x, torch.nn.Parameter) or x.is_nested)


def dynamic_name(size: Any) -> str | None:
    """Returns Dynamo's name for a dynamic size, such as "s0", and None for anything else."""
    return str(size) if isinstance(size, torch.SymInt) and expr_of(size).free_symbols else None


def sizes_and_strides(tensor: torch.Tensor) -> tuple[Any, ...]:
    """Returns those of a strided tensor, and nothing for any other."""
    if tensor.layout != torch.strided or tensor.is_nested:
        return ()
    return *tensor.shape, *tensor.stride()


def _entry(argument: Any, is_wrapped: bool) -> tuple[Any, ...]:
    if is_wrapped:
        return (repr(argument.item()),)
    if isinstance(argument, torch.Tensor):
        return sizes_and_strides(argument)
    return (argument if type(argument) is int else repr(argument),)


class GraphArguments:
    """Says what each argument of a graph is. Weights in training count as plain inputs."""

    def __init__(self, module: GraphModule, is_frozen: bool, trains: bool) -> None:
        self.placeholders = placeholders = module.graph.find_nodes(op="placeholder")
        self.examples = examples = [example_value(node) for node in placeholders]
        self.tensor_positions = [i for i, x in enumerate(examples) if isinstance(x, torch.Tensor)]
        names = dict.fromkeys(str(node.target) for node in module.graph.find_nodes(op="get_attr"))
        attributes = {name: attrgetter(name)(module) for name in names}
        self.held = {name: x for name, x in attributes.items() if torch.is_tensor(x)}

        # The next three list tensors by number.
        inputs = [placeholders[position] for position in self.tensor_positions]
        held = range(len(inputs), len(inputs) + len(self.held))
        self.scalars = [number for number, node in enumerate(inputs) if is_wrapped_number(node)]
        self.frozen = list(held) if is_frozen else []
        self.weights: list[int] = []
        if not trains:
            state = _likely_state(module)
            self.weights = [n for n, x in enumerate(inputs) if is_weight(x) and x not in state]
            self.weights += held

        # Dynamo's guards fix a weight's sizes, and tie the sizes that it passes to their tensors.
        tensors, in_tensors = [], set()
        for position, node in zip(self.tensor_positions, inputs, strict=True):
            dynamic = set(filter(None, map(dynamic_name, sizes_and_strides(examples[position]))))
            in_tensors |= dynamic
            if dynamic or not is_weight(node):
                tensors.append(position)
        numbers = [
            position
            for position, (node, x) in enumerate(zip(placeholders, examples, strict=True))
            if node.users and not torch.is_tensor(x) and dynamic_name(x) not in in_tensors
        ]
        # These are the positions that a `CallGeometry` covers, each with whether it wraps a number.
        self.keyed = [(i, is_wrapped_number(placeholders[i])) for i in tensors + numbers]

    def tensors(self, arguments: Sequence[Any]) -> list[torch.Tensor]:
        """Returns a call's tensors by number."""
        return [*map(arguments.__getitem__, self.tensor_positions), *self.held.values()]

    def geometry(self, arguments: Sequence[Any]) -> CallGeometry:
        return tuple([_entry(arguments[position], wraps) for position, wraps in self.keyed])
