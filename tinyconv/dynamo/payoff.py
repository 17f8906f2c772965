"""Judges whether compiling one of Dynamo's graphs would repay the wait.

A *layer* here is a convolution, a matrix product, an attention or a recurrent call. A graph with
one always repays. Any other can only save passes over memory, so it must move many bytes.

    relu(conv2d(x, w))             compiled, at any size
    (x * 2 + 1).clamp(0, 5)        compiled for a batch of pictures, but not for a list of boxes
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import GraphModule, Node

from tinyconv.dynamo.fallback import is_trusted
from tinyconv.torch_internals import example_value, hint_of, tensors_in, view_base

# torch moves this much in a few milliseconds, so a few hundred calls repay a small compilation.
WORTHWHILE_BYTES = 32 << 20

# It covers functions, methods, operators and ATen's ops, also in place and with a library's prefix.
LAYER_NAME = re.compile(
    r"""(\w*_)?(
        conv(olution|_transpose\dd|\dd|_tbc)
        | (bi)?linear | [ir]?matmul | (add|addb|baddb|b)?mm | (add)?mv
        | einsum | (tensor|vec)?dot | inner | matrix_power
        | attention(_forward)? | transformer_encoder_layer_fwd
        | (lstm|gru|rnn_tanh|rnn_relu)(_cell)?
    )_*""",
    re.VERBOSE,
)


def why_not_worthwhile(module: GraphModule) -> str | None:
    """Returns why the graph is better left to torch, or None if it is worth compiling."""
    calls = list(_calls_in(module))
    if any(map(_may_be_layer, calls)):
        return None
    moved = sum(map(_bytes_moved, calls))
    if moved >= WORTHWHILE_BYTES:
        return None
    return f"it has no convolution or matrix product, and moves only {moved / 2**20:.1f} MB"


def is_layer_name(name: str) -> bool:
    """Tells whether torch calls a layer by this name. An overload's suffix is ignored."""
    return bool(LAYER_NAME.fullmatch(name.partition(".")[0]))


def bytes_of(tensor: torch.Tensor) -> int:
    """Returns the size of a tensor's elements at the example's sizes, or 0 if that is unknown."""
    if tensor.is_nested:
        return 0
    return int(math.prod(hint_of(size) or 0 for size in tensor.shape)) * tensor.element_size()


def _calls_in(module: GraphModule) -> Iterator[Node]:
    """Yields the graph's calls, and those of the subgraphs that its higher-order ops take."""
    for part in module.modules():
        if isinstance(part, GraphModule):
            yield from (node for node in part.graph.nodes if node.op.startswith("call"))


def _may_be_layer(call: Node) -> bool:
    """Tells whether a call is a layer, or may hide one because Dynamo has left it whole."""
    target: Any = call.target
    if call.op == "call_module" or not is_trusted(target):
        return True
    return is_layer_name(getattr(target, "__name__", str(target)))


def _bytes_moved(call: Node) -> int:
    """Returns the size of a call's operands and results, or 0 if it gives only views or numbers."""
    operands = tensors_in([example_value(node) for node in call.all_input_nodes])
    results = tensors_in(example_value(call))
    if all(view_base(y) is not None and not any(y is x for x in operands) for y in results):
        return 0
    return sum(map(bytes_of, operands + results))
