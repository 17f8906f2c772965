"""Keeps what `tc.grad` needs to know of a module, and what `torch.export` would lose.

An exported graph has the forward ops only. Differentiating those is wrong if the module has a hook
or a custom backward, so each such *obstacle* is noted, as a clause for the error of `tc.grad`. A
`no_grad` block is no obstacle: its results get a `detach`.
"""

from __future__ import annotations

import sys
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from types import FrameType
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Node
from torch.utils.hooks import RemovableHandle

from tinyconv import torch_internals
from tinyconv.frontends.pytorch.attributes import Snapshot
from tinyconv.frontends.pytorch.effects import aliases_of, operands_written_by
from tinyconv.frontends.pytorch.frames import is_in_model, is_in_torch
from tinyconv.torch_internals import PatchPoint, is_in_grad_mode_switch

aten = torch.ops.aten


def parameter_names(source: torch.nn.Module | ExportedProgram) -> dict[str, str]:
    """Maps each name of a parameter, in the module's order, to the first name that it has.

    A parameter that two layers share has two names, and must become one input.
    """
    if isinstance(source, torch.nn.Module):
        named = source.named_parameters(remove_duplicate=False)
    else:
        named = source.named_parameters()
    first_names: dict[int, str] = {}
    return {name: first_names.setdefault(id(parameter), name) for name, parameter in named}


def parameter_inputs(exported: ExportedProgram, names: Mapping[str, str]) -> dict[Node, str]:
    """Returns one placeholder for each parameter, with its first name from `parameter_names`.

    It changes the graph, so that nothing reads the placeholders of the parameter's other names.
    """
    placeholders = {node.name: node for node in exported.graph.find_nodes(op="placeholder")}
    by_parameter = {
        parameter: placeholders[placeholder]
        for placeholder, parameter in exported.graph_signature.inputs_to_parameters.items()
    }
    chosen: dict[str, Node] = {}
    for name, first_name in names.items():
        if name in by_parameter:
            node = by_parameter[name]
            node.replace_all_uses_with(chosen.setdefault(first_name, node))
    return {node: name for name, node in chosen.items()}


def backward_hooks(snapshot: Snapshot, has_parameter_inputs: bool) -> Iterator[str]:
    """Yields an obstacle for each hook that could change a gradient."""
    if torch_internals.has_global_backward_hook():
        yield "every module has a backward hook"
    for path, module in snapshot.instances(torch.nn.Module).items():
        if torch_internals.has_backward_hook(module):
            yield f"{path} has a backward hook"
    if has_parameter_inputs:
        for path, parameter in snapshot.instances(torch.nn.Parameter).items():
            if torch_internals.has_gradient_hook(parameter):
                yield f"{path} has a hook on its gradient"


class GradientWatch:
    """Notes what a traced call says to autograd, and what it asks of it."""

    def __init__(self) -> None:
        self.obstacles: list[str] = []
        self.changed: list[str] = []  # what the call has changed behind the trace's back
        self.depends_on_autograd = False  # whether the call might go otherwise with gradients

    def watching(self) -> AbstractContextManager[None]:
        """Returns the context that does the watching, for the length of the module's call."""
        tensor: Any = torch.Tensor
        on_switch = partial(self._on_grad_mode_switch, torch.is_grad_enabled())
        on_inference_mode = partial(self._on_obstacle, "it enters inference_mode")
        on_hook = partial(self._on_obstacle, "it puts a hook on a tensor")

        def ignore_hook(*_: Any) -> RemovableHandle:
            return RemovableHandle(OrderedDict())

        replacements = {
            # A module may have bound `Function.apply` long ago, but each call makes a node.
            PatchPoint.NEW_FUNCTION_NODE: _observed(lambda node: None, self._on_function_node),
            PatchPoint.IS_GRAD_ENABLED: _observed(torch.is_grad_enabled, self._on_question),
            PatchPoint.SET_GRAD_ENABLED: _observed(torch.set_grad_enabled.__init__, on_switch),
            PatchPoint.ENTER_INFERENCE_MODE: _observed(
                torch.inference_mode.__enter__, on_inference_mode
            ),
            PatchPoint.REGISTER_HOOK: _observed(ignore_hook, on_hook),
            PatchPoint.REQUIRES_GRAD: property(
                _observed(tensor.requires_grad.__get__, self._on_question),
                tensor.requires_grad.__set__,
            ),
            PatchPoint.GRAD_FN: property(_observed(tensor.grad_fn.__get__, self._on_grad_fn)),
            # A trace loses sight of `.data`, so that becomes `detach`, which means the same.
            PatchPoint.DATA: property(tensor.detach, self._set_data),
        }
        return torch_internals.patched(replacements)

    def _on_question(self, caller: FrameType, *_: Any) -> None:
        """Notes that the user's code asks whether gradients are on, or are needed."""
        if not is_in_torch(caller):
            self.depends_on_autograd = True

    def _on_grad_mode_switch(self, began_with_gradients: bool, caller: FrameType, *_: Any) -> None:
        """Notes a `no_grad` block that torch will drop from the trace, as gradients are off."""
        while is_in_grad_mode_switch(caller) and caller.f_back:
            caller = caller.f_back
        if not began_with_gradients and is_in_model(caller):
            self.depends_on_autograd = True

    def _on_obstacle(self, obstacle: str, caller: FrameType, *_: Any) -> None:
        if is_in_model(caller) or is_in_grad_mode_switch(caller):
            self.obstacles.append(obstacle)

    def _on_function_node(self, caller: FrameType, node: Any) -> None:
        function = torch_internals.function_of_node(node)
        if not function.__module__.startswith("torch."):
            self.obstacles.append(f"{function.__name__} has a backward of its own")

    def _on_grad_fn(self, caller: FrameType, *_: Any) -> None:
        if not is_in_torch(caller):
            self.obstacles.append("it uses grad_fn, as to register a hook")

    def _set_data(self, old: torch.Tensor, new: torch.Tensor) -> None:
        """Traces `old.data = new` as a copy, where it can."""
        self.changed.append("the .data of a tensor")
        if (old.shape, old.dtype) == (new.shape, new.dtype):
            old.detach().copy_(new.detach())


def _observed(function: Any, observer: Callable[..., None]) -> Any:
    """Wraps a function, so that its calls on this thread first go to `observer(caller, *args)`."""
    thread = threading.get_ident()

    def call(*args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() == thread:
            observer(sys._getframe(1), *args)
        return function(*args, **kwargs)

    return call


def _writes_through_detach(node: Node) -> bool:
    """Tells whether an op writes, through a `detach`, into a tensor that has other readers."""
    for target in operands_written_by(node):
        is_behind_detach = False
        for alias in aliases_of(target):
            if is_behind_detach and len(alias.users) > 1:
                return True
            if alias.target is aten.detach.default:
                is_behind_detach = True
    return False


def _obstacles_in_graph(exported: ExportedProgram) -> Iterator[str]:
    """Yields what the graph does to autograd that its functional form would not show."""
    if any(map(_writes_through_detach, exported.graph.nodes)):
        yield "it writes in place through detach, which autograd does not see"
    detaches = exported.graph.find_nodes(op="call_function", target=aten.detach_.default)
    # `torch.tensor(...)` detaches the tensor that it makes, which has no history to lose.
    if any(node.args[0].target is not aten.lift_fresh_copy.default for node in detaches):
        yield "it detaches a tensor in place"
    _, *blocks = exported.graph_module.modules()
    if any("set_grad_enabled" in str(n.target) for block in blocks for n in block.graph.nodes):
        yield "it has a no_grad block inside another kind of block"


def _is_no_grad_block(node: Node) -> bool:
    """Tells whether it is `wrap_with_set_grad_enabled(False, subgraph, *operands)`."""
    return "wrap_with_set_grad_enabled" in str(node.target) and node.args[0] is False


def _insert_detach(node: Node) -> Node:
    """Makes all of a node's readers read a new `detach` of it, and returns that."""
    with node.graph.inserting_after(node):
        detached = node.graph.call_function(aten.detach.default, (node,))
    node.replace_all_uses_with(detached, lambda user: user is not detached)
    detached.meta.update(node.meta)
    return detached


@contextmanager
def detaching_no_grad_blocks(exported: ExportedProgram, obstacles: list[str]) -> Iterator[None]:
    """Detaches the results of each `no_grad` block, so that lowering can inline the block.

    It adds to `obstacles` where that is not enough. The program may be the user's, so the change is
    undone on leaving.
    """
    obstacles += _obstacles_in_graph(exported)
    inserted: list[Node] = []
    for block in [node for node in exported.graph.nodes if _is_no_grad_block(node)]:
        body = getattr(exported.graph_module, block.args[1].target).graph
        if any(operands_written_by(node) for node in body.nodes):
            obstacles.append("it writes in place under no_grad")
            continue
        results = [user for user in block.users if isinstance(user.meta.get("val"), torch.Tensor)]
        inserted += map(_insert_detach, results)
    exported.graph_module.recompile()
    try:
        yield
    finally:
        for detached in inserted:
            detached.replace_all_uses_with(detached.all_input_nodes[0])
            exported.graph.erase_node(detached)
        exported.graph_module.recompile()
