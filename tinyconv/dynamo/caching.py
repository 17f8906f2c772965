"""Keeps plans, and the descriptions of traces, in the disk cache under the call that they are for.

The key is the text of Dynamo's graph, with all that its arguments and torch's settings could change
in a trace. So a later run of a script records, translates and differentiates nothing.
"""

from __future__ import annotations

import io
import pickle
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import reduce
from typing import Any, TypeVar, cast

import llvmlite.binding as llvm
import torch
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from tinyconv import cache, torch_internals
from tinyconv.dynamo.arguments import sizes_and_strides
from tinyconv.dynamo.traces import callers_state

Stored = TypeVar("Stored")

# The functions of these packages change only with Python or with torch, which the key has.
VERSIONED_PACKAGES = ("torch", "builtins", "math", "_operator", "operator")


def is_all_torch(module: GraphModule) -> bool:
    """Tells whether a graph calls only torch's own code, for its results.

    The graph's text then says all that it does, and a dry run of it leaves no sign.
    """
    for node in module.graph.nodes:
        if node.op == "call_module":
            return False
        if node.op != "call_function":
            continue
        if torch_internals.is_op(node.target):
            gives_results = torch_internals.example_value(node) is not None
            if not (str(node.target).startswith("aten.") and gives_results):
                return False
        elif _package_of(node.target) not in VERSIONED_PACKAGES:
            return False
    return True


def _package_of(function: Any) -> str:
    return str(getattr(function, "__module__", None) or "torch").partition(".")[0]


def _graph_text(module: GraphModule) -> list[object]:
    """Lists a graph's calls without the names of its values, so that equal layers give one key."""
    order = {node: f"%{n}" for n, node in enumerate(module.graph.nodes)}

    def target(node: Node) -> object:
        if node.op != "call_function":
            return node.op, node.target if node.op == "call_method" else None
        named = getattr(node.target, "__module__", ""), getattr(node.target, "__qualname__", "")
        return named, str(node.target).partition(" at 0x")[0]

    return [(target(node), map_arg((node.args, node.kwargs), order.get)) for node in order]


def call_key(module: GraphModule, tensors: Sequence[torch.Tensor], *more: object) -> str:
    """Returns the key for a call of a graph for which `is_all_torch` holds."""
    first_with_id: dict[int, int] = {}
    inputs = [
        (
            sizes_and_strides(x),
            x.dtype,
            x.device,
            x.requires_grad,
            first_with_id.setdefault(id(x), n),
        )
        for n, x in enumerate(tensors)
    ]
    # These choose torch's kernels, and so the strides of their results.
    libraries = torch.backends.mkldnn.enabled, torch.backends.cudnn.enabled
    settings = callers_state(), torch.get_default_dtype(), torch.get_default_device(), libraries
    versions = torch.__version__, llvm.llvm_version_info
    return cache.key_of(_graph_text(module), inputs, settings, versions, more)


def _op_named(name: str) -> Any:
    return reduce(getattr, name.split("."), torch.ops)


class _OpPickler(pickle.Pickler):
    """Stores each of torch's ops by its name."""

    def reducer_override(self, thing: Any) -> Any:
        if torch_internals.is_op_overload(thing):
            return _op_named, (str(thing),)
        return NotImplemented


class CachedCall:
    """Holds the cache's entries for one call. Without a key, nothing is found or kept."""

    def __init__(self, key: str | None) -> None:
        self.key = key
        self.has_missed = False  # whether anything had to be made

    def fetch(self, kind: str, make: Callable[[], Stored]) -> Stored:
        """Returns the entry of this kind. If there is none, it stores and returns `make()`."""
        key = self.key and cache.key_of(self.key, kind)
        if content := key and cache.recall(key):
            return cast(Stored, pickle.loads(content))
        self.has_missed = True
        entry = make()
        if key:
            with suppress(pickle.PicklingError, TypeError):  # An op has an unusual argument.
                _OpPickler(file := io.BytesIO()).dump(entry)
                cache.keep(key, file.getbuffer())
        return entry
