"""The fallback checks: why a call in a graph from Dynamo, or the whole graph, must stay in torch.

A plan replays the ATen ops that were recorded in one call, so it is wrong for a graph that does
anything else: one that has a hook, say, or takes a size from its data. `splitting` cuts such nodes
out where it can. Each `refusal_of_...` returns None, or a reason that completes "this call runs in
torch, because ...". Single ops that cannot be compiled are no such reason: see `partitioning`.
"""

from __future__ import annotations

import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction
from torch.fx import GraphModule, Node

from tinyconv.dynamo.autocast import DEVICE_TYPES
from tinyconv.torch_internals import (
    ENTER_AUTOCAST,
    ENTER_INFERENCE_MODE,
    EXIT_AUTOCAST,
    EXIT_INFERENCE_MODE,
    SET_GRAD_ENABLED,
    data_symbols,
    example_value,
    has_storage,
    is_bookkeeping,
    is_forward_ad_active,
    is_higher_order_op,
    is_op,
    tensors_in,
    tree_leaves,
)

MODE_SWITCHES = (
    SET_GRAD_ENABLED,
    ENTER_INFERENCE_MODE,
    EXIT_INFERENCE_MODE,
    ENTER_AUTOCAST,
    EXIT_AUTOCAST,
)
# These calls return nothing, and do nothing that a trace of ops would miss.
HARMLESS = (operator.setitem, *MODE_SWITCHES)
# These give a number that follows from the call's shapes and strides. The exception is `item`,
# which the recorder judges for itself.
SIZE_QUERIES = "size", "stride", "numel", "nelement", "dim", "ndimension", "len", "getattr", "item"
TRUSTED_PACKAGES = ("torch", "builtins", "math", "_operator", "operator", "einops")


def is_plain(tensor: torch.Tensor) -> bool:
    """Tells whether a tensor is just strided elements in memory, on a device that is a target."""
    return (
        type(tensor) in (torch.Tensor, torch.nn.Parameter)
        and tensor.layout == torch.strided
        and tensor.device.type in DEVICE_TYPES
        and not (tensor.is_nested or tensor.is_quantized or tensor.is_conj() or tensor.is_neg())
        and has_storage(tensor)
    )


def is_trusted(target: Any) -> bool:
    """Tells whether a function that Dynamo has left whole hides no hook, and no unnamed layer."""
    return (getattr(target, "__module__", None) or "torch").partition(".")[0] in TRUSTED_PACKAGES


def example_tensors(nodes: Iterable[Node]) -> list[torch.Tensor]:
    """Returns Dynamo's stand-ins for all the tensors that these nodes give."""
    return tensors_in([example_value(node) for node in nodes])


def _has_operand_needing_gradients(node: Node) -> bool:
    return any(x.requires_grad for x in example_tensors(node.all_input_nodes))


def grad_modes(module: GraphModule) -> dict[Node, bool]:
    """Tells whether gradients are on at each node, if the graph starts in the present mode."""
    modes = {}
    blocks = [torch.is_grad_enabled()]  # with one more for each open `inference_mode` block
    for node in module.graph.nodes:
        if node.target is SET_GRAD_ENABLED:
            blocks[-1] = bool(node.args[0])
        elif node.target is ENTER_INFERENCE_MODE:
            blocks.append(node.args == (False,))
        elif node.target is EXIT_INFERENCE_MODE:
            blocks.pop()
        modes[node] = blocks[-1]
    return modes


def calls_with_gradients(module: GraphModule) -> Iterator[Node]:
    """Yields the graph's calls that autograd would record, in the present grad mode."""
    for node, is_on in grad_modes(module).items():
        if is_on and node.op.startswith("call") and _has_operand_needing_gradients(node):
            yield node


def needs_gradients(module: GraphModule) -> bool:
    return any(calls_with_gradients(module))


def _may_hide_backward(node: Node) -> bool:
    """Tells whether a call may hold a hook or a custom backward, as `allow_in_graph` lets it."""
    if node.op != "call_function" or not _has_operand_needing_gradients(node):
        return False
    if not is_trusted(node.target):
        return True
    results, operands = example_tensors([node]), example_tensors(node.all_input_nodes)
    has_custom_backward = any(isinstance(y.grad_fn, BackwardCFunction) for y in results)
    returns_an_operand = any(y is x for y in results for x in operands)
    return has_custom_backward and not returns_an_operand and not is_op(node.target)


def refusal_of_node(node: Node, trains: bool) -> str | None:
    """Returns why a trace of ops would miss something that this node does."""
    # `vmap` is harmless too, since inside it the recorder sees ordinary ops on whole batches.
    if not node.op.startswith("call") or node.target in HARMLESS or is_bookkeeping(node.target):
        return None
    name = getattr(node.target, "__name__", node.target)
    if trains and name in ("requires_grad_", "detach_", "retain_grad"):
        return f"it calls {name}"

    # A call without results is there for its effect. A trace can hold that only if it is an op, and
    # not if there is a dry run, after which the effect would happen twice.
    results = [leaf for leaf in tree_leaves(example_value(node)) if leaf is not None]
    is_traceable = bool(results) or (is_op(node.target) and not trains)
    if is_higher_order_op(node.target) or not is_traceable:
        return f"{name} has an effect that a trace of ops cannot hold"
    if trains and _may_hide_backward(node):
        return f"{name} may have a hook or a backward that a trace of ops cannot hold"

    gives_only_numbers = bool(results) and not example_tensors([node])
    is_size_query = str(name).removeprefix("sym_").partition(".")[0] in SIZE_QUERIES
    if gives_only_numbers and example_tensors(node.all_input_nodes) and not is_size_query:
        return f"{name} gives a number that a trace of ops cannot hold"
    # An earlier call may have taken a size from the data, which is then a dynamic size like any.
    operands = tree_leaves([example_value(operand) for operand in node.all_input_nodes])
    sizes = [x for x in operands if isinstance(x, torch.Tensor | torch.SymInt)]
    if data_symbols([*operands, *results]) - data_symbols(sizes):
        return f"{name} has a size or a number that depends on the data"
    return None


def refusal_of_graph(module: GraphModule, arguments: Sequence[Any]) -> str | None:
    """Returns why no call of the graph can be compiled.

    `arguments`, and torch's modes, must be those of the call for which Dynamo made the graph.
    """
    trains = needs_gradients(module)
    before = [x for x in arguments if isinstance(x, torch.Tensor)]
    # Dynamo has run the graph on its stand-ins, so they show the state after a call.
    after = example_tensors(module.graph.find_nodes(op="placeholder"))
    pairs = zip(before, after, strict=True)
    if not trains and any(old.requires_grad != new.requires_grad for old, new in pairs):
        return "it makes one of its arguments need gradients"
    for node in module.graph.nodes:
        if refusal := refusal_of_node(node, trains):
            return refusal
    return None


def refusal_of_tensors(tensors: Sequence[torch.Tensor]) -> str | None:
    """Returns why the first call at a shape, which has these inputs, cannot be recorded."""
    if not all(map(is_plain, tensors)):
        return "only plain, dense tensors on the CPU or a CUDA device are compiled"
    return None


def refusal_of_modes() -> str | None:
    """Returns why no plan may run just now. Dynamo has no guard for this, so every call asks."""
    return "it may need forward-mode gradients" if is_forward_ad_active() else None
