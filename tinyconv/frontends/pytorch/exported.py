"""Reads an `ExportedProgram`: what its placeholders and results stand for, and its ops' names.

The placeholders are the parameters, buffers and constants of the module, and
then the user's arguments. The results are the new values of whatever the module writes, and then
what it returns. `graph_signature` says which is which. Each node's `meta["val"]` describes its
value. For a tensor it is a fake one: it has no data, and its sizes may be symbolic.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, InputSpec, OutputKind, OutputSpec
from torch.fx import GraphModule, Node

from tinyconv.torch_internals import SYMBOLIC_TYPES, expr_of, hint_of

ANY_SIZE = 8


def op_name(node: Node) -> str:
    """Returns "conv2d" for any overload of `aten.conv2d`, and "torchvision::nms" outside ATen.

    An op that torch has wrapped for its side effects gets a phrase in place of a name. That matches
    no converter, so the op is refused, and the error that lists it says why.
    """
    target: Any = node.target
    if target is torch.ops.higher_order.with_effects:
        wrapped: Any = node.args[1]
        return f"{wrapped.overloadpacket.__name__}, which has effects"
    name = str(getattr(target, "overloadpacket", target).__name__)
    namespace = getattr(target, "namespace", "aten")
    return name if namespace == "aten" else f"{namespace}::{name}"


def is_number(node: Node) -> bool:
    """Tells whether the node's value is a Python number, symbolic or not, and no tensor."""
    return isinstance(node.meta.get("val"), (*SYMBOLIC_TYPES, int, float))


def example_of(node: Node) -> torch.Tensor:
    """Returns a tensor without data like the node's, with each symbolic size as it was traced.

    If a size depends on the data, every symbol stands for `ANY_SIZE` instead.
    """
    fake = node.meta["val"]
    sizes = [*fake.shape, *fake.stride()]
    numbers = list(map(hint_of, sizes))
    if None in numbers:
        numbers = [max(value_at(size, ANY_SIZE), 0) for size in sizes]
    shape, strides = numbers[: fake.ndim], numbers[fake.ndim :]
    return torch.empty_strided(shape, strides, dtype=fake.dtype, device="meta")


def value_at(size: Any, number: int) -> int:
    """Returns a size's value if each of its symbols is that number."""
    if not isinstance(size, torch.SymInt):
        return int(size)
    expr = expr_of(size)
    return int(expr.subs(dict.fromkeys(expr.free_symbols, number)))


def subgraph_of(node: Node) -> GraphModule | None:
    """Returns the graph that a node fetches for a higher-order op, or None for any other node."""
    if node.op != "get_attr":
        return None
    attribute = getattr(node.graph.owning_module, str(node.target))
    return attribute if isinstance(attribute, GraphModule) else None


def all_nodes(module: GraphModule) -> Iterator[Node]:
    """Yields the nodes of a graph, and those of the graphs inside it."""
    for node in module.graph.nodes:
        if inner := subgraph_of(node):
            yield from all_nodes(inner)
        yield node


def _inputs(exported: ExportedProgram) -> list[tuple[InputSpec, Node]]:
    placeholders = exported.graph.find_nodes(op="placeholder")
    return list(zip(exported.graph_signature.input_specs, placeholders, strict=True))


def _outputs(exported: ExportedProgram) -> list[tuple[OutputSpec, Any]]:
    results = exported.graph.output_node().args[0]
    return list(zip(exported.graph_signature.output_specs, results, strict=True))


def user_inputs(exported: ExportedProgram) -> list[Node]:
    """Returns the placeholders of the module's arguments, whether they are tensors or not."""
    return [node for spec, node in _inputs(exported) if spec.kind == InputKind.USER_INPUT]


def user_outputs(exported: ExportedProgram) -> list[Any]:
    """Returns what the module returns: nodes, and any Python values."""
    return [result for spec, result in _outputs(exported) if spec.kind == OutputKind.USER_OUTPUT]


def attribute_names(exported: ExportedProgram) -> dict[Node, str]:
    """Returns the name, such as "conv.weight", of each placeholder that is no argument."""
    return {node: str(spec.target) for spec, node in _inputs(exported) if spec.target}


def known_placeholders(exported: ExportedProgram) -> dict[Node, Any]:
    """Returns the values of all placeholders but the tensor arguments.

    The weights share the module's memory, so whoever writes or keeps one must copy it.
    """
    tensors = {**exported.state_dict, **exported.constants}
    known = {}
    for spec, node in _inputs(exported):
        if spec.kind == InputKind.TOKEN:  # It only orders the ops that have effects.
            known[node] = torch.empty(0)
        elif spec.kind != InputKind.USER_INPUT:
            known[node] = tensors[str(spec.target)].detach()
        elif not isinstance(node.meta["val"], torch.Tensor):
            known[node] = node.meta["val"]
    return known


def written_placeholders(exported: ExportedProgram) -> dict[Node, Node]:
    """Returns the arguments, buffers and parameters that the module writes, with their new values.

    The program must have been through `run_decompositions`. That replaces in-place ops by pure
    ones, and makes the new value of each written tensor a result of the graph.
    """
    inputs = _inputs(exported)
    arguments = {node.name: node for _, node in inputs}
    attributes = {spec.target: node for spec, node in inputs if spec.kind != InputKind.USER_INPUT}
    written = {}
    for spec, new_value in _outputs(exported):
        if spec.kind == OutputKind.USER_INPUT_MUTATION:
            written[arguments[str(spec.target)]] = new_value
        elif spec.kind.name.endswith("_MUTATION"):
            written[attributes[spec.target]] = new_value
    return written
