"""Keeps plans, and the descriptions of traces, in the disk cache under the call that they are for.

The key is the text of Dynamo's graph, with all that its arguments and torch's settings could change
in a trace. So a later run of a script records, translates and differentiates nothing.
"""

from __future__ import annotations

import io
import pickle
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import reduce
from inspect import isbuiltin
from operator import attrgetter
from types import MethodDescriptorType
from typing import Any, TypeVar, cast

import llvmlite.binding as llvm
import torch
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from tinyconv import cache, torch_internals
from tinyconv.dynamo.arguments import sizes_and_strides
from tinyconv.dynamo.traces import callers_state

Fetched = TypeVar("Fetched")

# The functions of these packages change only with Python or with torch, which the key has.
VERSIONED_PACKAGES = ("torch", "builtins", "math", "_operator", "operator")


def is_all_torch(module: GraphModule) -> bool:
    """Tells whether a graph calls only torch's own code, for its results.

    The graph's text then says all that it does, and a dry run of it leaves no sign.
    """
    return all(_target_name(module, node) for node in module.graph.nodes)


def _target_name(module: GraphModule, node: Node) -> str | None:
    """Returns a name that means this node's target in any process, or None if there is none."""
    target: Any = node.target
    if node.op == "get_attr":
        held = list(dict.fromkeys(x.target for x in module.graph.find_nodes(op="get_attr")))
        return f"held {held.index(target)}" if torch.is_tensor(attrgetter(target)(module)) else None
    if node.op != "call_function":
        return {"call_method": f"method {target}", "call_module": None}.get(node.op, node.op)
    if torch_internals.is_op(target):
        gives_results = torch_internals.example_value(node) is not None
        return str(target) if str(target).startswith("aten.") and gives_results else None
    return _function_name(target)


def _function_name(function: Any) -> str | None:
    home, name = getattr(function, "__module__", None), getattr(function, "__name__", "")
    if isinstance(function, MethodDescriptorType):
        home, name = function.__objclass__.__module__, function.__qualname__
    # Many closures have one name, so it counts only if it leads back to this one.
    elif (
        not isbuiltin(function) and getattr(sys.modules.get(str(home)), name, None) is not function
    ):
        return None
    return f"{home}.{name}" if str(home).partition(".")[0] in VERSIONED_PACKAGES else None


def _graph_text(module: GraphModule) -> list[object]:
    """Lists a graph's calls without the names of its values, so that equal layers give one key."""
    order = {node: f"%{n}" for n, node in enumerate(module.graph.nodes)}
    return [(_target_name(module, x), map_arg((x.args, x.kwargs), order.get)) for x in order]


def call_key(module: GraphModule, tensors: Sequence[torch.Tensor], *more: object) -> str:
    """Returns the key for a call of a graph for which `is_all_torch` holds."""
    inputs = [(sizes_and_strides(x), x.dtype, x.device, x.requires_grad) for x in tensors]
    first_places: dict[int, int] = {}
    repeats = [first_places.setdefault(id(x), n) for n, x in enumerate(tensors)]
    # These choose torch's kernels, and so the strides of their results.
    kernels = torch.backends.mkldnn.enabled, torch.backends.cudnn.enabled
    choices = kernels, torch.are_deterministic_algorithms_enabled()
    settings = callers_state(), torch.get_default_dtype(), torch.get_default_device(), choices
    versions = torch.__version__, llvm.llvm_version_info
    return cache.key_of(_graph_text(module), inputs, repeats, settings, versions, more)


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

    def fetch(self, kind: str, make: Callable[[], Fetched]) -> Fetched:
        """Returns the entry of this kind. If there is none, it stores and returns `make()`."""
        key = self.key and cache.key_of(self.key, kind)
        if content := key and cache.recall(key):
            with suppress(Exception):  # Another release of NumPy, say, may have written it.
                return cast(Fetched, pickle.loads(content))
        self.has_missed = True
        entry = make()
        if key:
            with suppress(Exception):  # An op may have an argument that does not pickle.
                _OpPickler(file := io.BytesIO()).dump(entry)
                cache.keep(key, file.getbuffer())
        return entry
