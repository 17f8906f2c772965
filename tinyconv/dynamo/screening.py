"""Keeps Dynamo from tracing the frames in which it would find nothing worth compiling.

After a graph break, Dynamo traces each function that is called, and again for new sizes. Most of
a detector's are arithmetic on a few boxes, and tracing one takes longer than all its calls will.
So a frame runs as it is, unless a layer or a large tensor can be reached from it:

    def clip(boxes, size): return boxes.clamp(0, size)       left, while `boxes` is small
    def head(x, w): return F.conv2d(x, w)                    traced: its code names a layer
    def apply(f, x): return f(x)                             traced when `f` leads to a layer

The search runs none of the user's code. It is repeated as a guard on every call, and the frames
that a left frame calls are screened in turn.
"""

from __future__ import annotations

import dis
import gc
import sys
import types
import weakref
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any, NamedTuple

import torch

from tinyconv.dynamo import payoff
from tinyconv.dynamo.explaining import note_untraced
from tinyconv.runtime.garbage import without_collections
from tinyconv.torch_internals import FrameGuard, is_op, screen_frames

# A frame that leads to more values is traced. The second limit keeps each call's guard quick.
MOST_VALUES = 10_000
MOST_GUARDED_VALUES = 200
# Two ops move four times their operand's bytes, by reading and by writing.
MOVES_OF_A_TENSOR = 4

# The globals of these packages' functions hold none of the user's layers.
LIBRARIES = frozenset(("torch", "numpy", *sys.stdlib_module_names))
CONSTANTS = frozenset((type(None), bool, int, float, str, torch.dtype, torch.device, torch.Size))
BUILT_INS = (types.BuiltinFunctionType, types.MethodDescriptorType, types.WrapperDescriptorType)


def leave_idle_frames() -> None:
    """Screens the later frames of the `torch.compile` whose graph is being compiled."""
    # Tracing makes many objects, and each full collection would walk all of torch.
    screen_frames(_guard_if_idle, without_collections)


class _CodeSummary(NamedTuple):
    names: frozenset[str]  # of globals and of attributes
    has_layer: bool
    has_hidden_lookup: bool  # It imports, or gets a value by a name that it computes.


@lru_cache(1024)
def _summarise(code: types.CodeType) -> _CodeSummary:
    """Returns what a function's code mentions, with its lambdas and its comprehensions."""
    nested = [_summarise(x) for x in code.co_consts if isinstance(x, types.CodeType)]
    names = frozenset(code.co_names).union(*(summary.names for summary in nested))
    instructions = list(dis.get_instructions(code))
    has_layer = any(x.opname == "BINARY_OP" and "@" in x.argrepr for x in instructions)
    imports = any(x.opname == "IMPORT_NAME" for x in instructions)
    return _CodeSummary(
        names,
        has_layer or any(map(payoff.is_layer_name, names)) or any(x.has_layer for x in nested),
        imports or bool(names & {"getattr", "globals"}) or any(x.has_hidden_lookup for x in nested),
    )


def _guard_if_idle(
    code: types.CodeType, namespace: dict[str, Any], variables: Mapping[str, Any]
) -> FrameGuard | None:
    """Returns a test that a later call is idle too, or None if this one must be traced."""
    names, has_layer, has_hidden_lookup = _summarise(code)
    if has_layer or has_hidden_lookup:
        return None

    def roots(variables: Mapping[str, Any]) -> list[Any]:
        return [*variables.values(), *_named_values(names, namespace)]

    try:
        reached = _reach_if_idle(roots(variables), {}, MOST_VALUES)
    except Exception:  # An odd object may refuse even `isinstance`. In a guard that is a miss too.
        return None
    if reached is None:
        return None
    definitions = {key: value for key, value in reached.items() if _is_definition(value)}

    def is_idle(variables: Mapping[str, Any]) -> bool:
        return _reach_if_idle(roots(variables), definitions, MOST_GUARDED_VALUES) is not None

    if not is_idle(variables):
        return None
    note_untraced(code)
    return is_idle


def _is_definition(value: Any) -> bool:
    """Tells whether a value is a class or a function without state. One search serves those."""
    kind = type(value)
    return issubclass(kind, type) or (kind is types.FunctionType and not value.__closure__)


def _reach_if_idle(
    pending: list[Any], known_idle: Mapping[int, Any], most: int
) -> dict[int, Any] | None:
    """Returns by id the values that these lead to, or None if one calls for tracing."""
    reached: dict[int, Any] = {}
    for count, value in enumerate(pending):  # The list grows, so the search is breadth-first.
        if count == most:
            return None
        if type(value) in CONSTANTS or id(value) in reached or id(value) in known_idle:
            continue
        reached[id(value)] = value
        parts = _parts_of(value)
        if parts is None:
            return None
        pending += parts
    return reached


def _parts_of(value: Any) -> Iterable[Any] | None:
    """Returns the values that one leads to, or None if it is a layer, large, or hard to search."""
    kind = type(value)
    if issubclass(kind, torch.Tensor):
        is_plain = kind in (torch.Tensor, torch.nn.Parameter)
        moved = value.numel() * value.element_size() * MOVES_OF_A_TENSOR
        return () if is_plain and moved < payoff.WORTHWHILE_BYTES else None
    if kind is types.FunctionType:
        return _parts_of_function(value)
    if issubclass(kind, type):
        is_layer_class = issubclass(value, torch.nn.Module) and value is not torch.nn.Module
        if _is_library(value.__module__) and not is_layer_class:
            return ()
        return [*vars(value).values(), *value.__bases__]
    if issubclass(kind, types.ModuleType):
        return () if _is_library(value.__name__) else None
    if issubclass(kind, weakref.ref) or kind in weakref.ProxyTypes:
        return [value()] if kind is weakref.ref else None
    if kind in BUILT_INS or is_op(value):
        return None if payoff.is_layer_name(value.__name__) else ()
    return gc.get_referents(value)  # a container's items, or an object's attributes and class


def _parts_of_function(function: types.FunctionType) -> Iterable[Any] | None:
    names, has_layer, _ = _summarise(function.__code__)
    if has_layer or payoff.is_layer_name(function.__name__):
        return None
    parts = [function.__closure__, function.__defaults__, function.__kwdefaults__]
    if not _is_library(function.__globals__.get("__name__")):
        parts += _named_values(names, function.__globals__)
    return parts


def _named_values(names: frozenset[str], namespace: dict[str, Any]) -> list[Any]:
    """Returns the globals with these names, and likewise those of any modules among them."""
    namespaces, values = [namespace], []
    for current in namespaces:
        for name in current.keys() & names:
            value: Any = current.get(name)
            if not issubclass(type(value), types.ModuleType):
                values.append(value)
            elif not _is_library(value.__name__) and all(vars(value) is not x for x in namespaces):
                namespaces.append(vars(value))
    return values


def _is_library(module_name: object) -> bool:
    return str(module_name).partition(".")[0] in LIBRARIES
