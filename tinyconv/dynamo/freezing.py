"""The option "freezing": a model's parameters, submodules and torch.nn layers will not change.

Before every call Dynamo checks each attribute of each layer and fetches each weight, which takes a
fifth as long as MobileNetV2 does. With frozen weights it is enough that the model is the same one,
and in the same mode. Attributes of the user's own modules are still checked.

    guards:  self.conv.stride == (1, 1), ...    ->    self is the same, self.training == False
    graph:   f(x, conv_weight, conv_bias)       ->    f(x), which holds the two weights
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch.fx import GraphModule, Node
from torch.nn import Parameter

from tinyconv import torch_internals


def freeze(module: GraphModule, arguments: Sequence[Any]) -> list[Any]:
    """Makes the frozen weights attributes of Dynamo's graph, and returns the other arguments."""
    _replace_guards()
    remaining = []
    placeholders = module.graph.find_nodes(op="placeholder")
    for node, argument in zip(placeholders, arguments, strict=True):
        is_weight = isinstance(argument, Parameter) or torch_internals.is_buffer_input(node)
        if is_weight and _is_frozen(torch_internals.source_of_input(node)):
            _make_attribute(module, node, argument)
        else:
            remaining.append(argument)
    module.recompile()
    return remaining


def _is_frozen(source: Any) -> bool:
    """Tells whether the option covers the value that Dynamo reaches by this path."""
    if torch_internals.is_in_torch_nn_layer(source):
        return True
    return torch_internals.is_in_parameters_or_submodules(source)


def _replace_guards() -> None:
    """Swaps Dynamo's guards on all that is frozen for two guards on each model as a whole."""
    models = set()
    for guard in torch_internals.current_guards():
        source = torch_internals.source_of_guard(guard)
        if torch_internals.is_guard_on_module_class(guard) or _is_frozen(source):
            models.add(torch_internals.outermost_module(source))
            torch_internals.remove_guard(guard)
    for model in models:
        torch_internals.guard_identity(model)
        torch_internals.guard_attribute(model, "training")


def _make_attribute(module: GraphModule, placeholder: Node, weight: Any) -> None:
    """Removes an input from the graph, whose readers get `weight` from the module instead."""
    graph = module.graph
    module.register_buffer(placeholder.name, weight)
    after_inputs = next(node for node in graph.nodes if node.op != "placeholder")
    with graph.inserting_before(after_inputs):
        attribute = graph.get_attr(placeholder.name)
    torch_internals.copy_example_value(placeholder, attribute)
    placeholder.replace_all_uses_with(attribute)
    graph.erase_node(placeholder)
