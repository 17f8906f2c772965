"""Keeps what `tc.grad` needs to know of a module, and what `torch.export` would lose."""

from __future__ import annotations

import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any
from unittest.mock import patch

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from tinyconv.frontends.pytorch.effects import written_by


def parameter_names(module: Any, exported: ExportedProgram) -> dict[str, str]:
    """For each name of a parameter, its first one. They are in the module's order."""
    is_module = isinstance(module, torch.nn.Module)
    named = (
        module.named_parameters(remove_duplicate=False)
        if is_module
        else exported.named_parameters()
    )
    first: dict[int, str] = {}
    return {name: first.setdefault(id(parameter), name) for name, parameter in named}


def parameter_inputs(exported: ExportedProgram, names: Mapping[str, str]) -> dict[Node, str]:
    """A placeholder for each parameter, which takes over from those of its other names."""
    nodes = {node.name: node for node in exported.graph.find_nodes(op="placeholder")}
    held = {name: nodes[n] for n, name in exported.graph_signature.inputs_to_parameters.items()}
    chosen: dict[str, Node] = {}
    for name in filter(held.__contains__, names):
        held[name].replace_all_uses_with(chosen.setdefault(names[name], held[name]))
    return {node: name for name, node in chosen.items()}


@contextmanager
def watching_gradients(must_be_on: bool) -> Iterator[list[str]]:
    """Lists the functions that have a backward of their own, of which export keeps no trace."""
    objections, thread = list[str](), threading.get_ident()
    original = vars(torch.autograd.Function)["apply"]

    def apply(function: type, *args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() == thread and not function.__module__.startswith("torch."):
            objections.append(f"{function.__name__} has a backward of its own")
        return original.__get__(None, function)(*args, **kwargs)

    with (
        patch.object(torch.autograd.Function, "apply", classmethod(apply)),
        torch.enable_grad() if must_be_on else nullcontext(),
    ):
        yield objections


def _writes_past_autograd(node: Node) -> bool:
    """Whether it writes through `detach` into a tensor that has other readers."""
    if not isinstance(node.target, torch._ops.OpOverload):
        return False
    for alias in written_by(node.target, node.args, node.kwargs):
        is_detached = False
        while isinstance(alias, Node):
            if is_detached and len(alias.users) > 1:
                return True
            is_detached |= alias.target is torch.ops.aten.detach.default
            schema = getattr(alias.target, "_schema", None)
            alias = alias.args[0] if schema and schema.returns[0].alias_info else None
    return False


@contextmanager
def detaching(exported: ExportedProgram, objections: list[str]) -> Iterator[None]:
    """For a while, what a `no_grad` block computes is detached, since the block is inlined."""
    graph, added = exported.graph, []
    if any(map(_writes_past_autograd, graph.nodes)):
        objections.append("it writes in place through detach, which autograd does not see")
    blocks = (n for n in graph.nodes if "wrap_with_set_grad_enabled" in str(n.target))
    for block in [block for block in blocks if block.args[0] is False]:
        inner = getattr(exported.graph_module, block.args[1].target).graph.nodes
        calls = (n for n in inner if isinstance(n.target, torch._ops.OpOverload))
        if any(written_by(n.target, n.args, n.kwargs) for n in calls):
            objections.append("it writes in place under no_grad")
            continue
        for item in [n for n in block.users if isinstance(n.meta.get("val"), torch.Tensor)]:
            with graph.inserting_after(item):
                added.append(mark := graph.call_function(torch.ops.aten.detach.default, (item,)))
            item.replace_all_uses_with(mark, lambda user, mark=mark: user is not mark)
            mark.meta.update(item.meta)
    exported.graph_module.recompile()
    try:
        yield
    finally:
        for mark in added:
            mark.replace_all_uses_with(mark.args[0])
            graph.erase_node(mark)
        exported.graph_module.recompile()
