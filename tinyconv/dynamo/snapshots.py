"""Spares a call Dynamo's walk through the model, for as long as nothing in the model has changed.

Before every call Dynamo checks each attribute of each layer, and then fetches each weight. The last
call has emptied the caches, so that takes a sixth as long as MobileNetV2 does. But nearly all that
it reads lies in dicts, and Python counts the writes to each. So once a model has passed those
guards, a snapshot keeps those counts, the modules' classes, and the weights with their metadata.

    guards:  self.conv.stride == (1, 1), ...    ->    the snapshot of self holds, or else they pass
    inputs:  self.conv.weight, self.conv.bias   ->    snapshot.values[4], snapshot.values[5]

Guards on anything else, such as a list or a property, stay as they are.
"""

from __future__ import annotations

import gc
import operator
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any, NamedTuple

import torch
from torch.nn import Module, Parameter

from tinyconv import torch_internals
from tinyconv.torch_internals import dict_version, watch_metadata

FEWEST_GUARDS = 150  # Dynamo checks fewer as quickly as Python can look at a snapshot.

_Path = tuple[str, ...]  # the attributes and keys that lead from a model to a value in it
_Step = tuple[int, str]  # the index of a module or dict among the values so far, and a name in it


def _is_constant(value: Any) -> bool:
    if type(value) is tuple:
        return all(map(_is_constant, value))
    return type(value) in (bool, int, float, str, type(None), torch.dtype, torch.device)


def _is_trackable(value: Any) -> bool:
    """Tells whether a snapshot sees every change to the value that a shallow guard could see."""
    if isinstance(value, Module):
        return type(value).__getattribute__ is object.__getattribute__
    if isinstance(value, dict):
        return type(value) is dict or not value  # An OrderedDict's order is not in its version.
    if type(value) in (torch.Tensor, Parameter):
        return value.layout == torch.strided and not value.is_nested
    return False


def _walk(model: Module, steps: list[_Step]) -> Iterator[Any]:
    """Yields the model, and the value that each step reaches."""
    values: list[Any] = [model]
    yield model
    for index, name in steps:
        holder = values[index]
        values.append(holder[name] if isinstance(holder, dict) else vars(holder)[name])
        yield values[-1]


class _Snapshot:
    """Holds the state of the modules, dicts and tensors that some steps reach in one model."""

    def __init__(self, model: Module, steps: list[_Step], forget: Callable[[Any], object]) -> None:
        self.values: list[Any] = []
        self._modules: list[Module] = []
        self._referents: list[Any] = []  # each module's class and its `__dict__`
        self._dicts: list[dict[str, Any]] = []
        self._versions: list[int] = []
        self._empty_dicts: list[dict[str, Any]] = []
        tensors = {}
        # Each version is read before the step into its dict, in case another thread writes there.
        for value in _walk(model, steps):
            self.values.append(value)
            if isinstance(value, Module):
                self._modules.append(value)
                self._track(vars(value))
                self._referents += gc.get_referents(value)
            elif not isinstance(value, dict):
                tensors[id(value)] = value
            elif value:
                self._track(value)
            else:
                self._empty_dicts.append(value)
        self._tensors = tuple(tensors.values())
        self._looks_the_same = watch_metadata(self._tensors)
        # The model itself is free to die, and then `forget` is called.
        del self._modules[0]
        self.values[0] = weakref.ref(model, forget)

    def _track(self, mapping: dict[str, Any]) -> None:
        self._dicts.append(mapping)
        self._versions.append(dict_version(mapping))

    def holds(self, model: Module) -> bool:
        """Tells whether the model is as it was. Every loop here runs in C."""
        referents = gc.get_referents(model, *self._modules)
        return (
            len(referents) == len(self._referents)
            and all(map(operator.is_, referents, self._referents))
            and list(map(dict_version, self._dicts)) == self._versions
            and not any(self._empty_dicts)
            and self._looks_the_same(*self._tensors)
        )


_snapshots: dict[tuple[_Shortcut, int], _Snapshot] = {}  # by the `id` of the model


def _forget_all(phase: str, info: dict[str, int]) -> None:
    """Drops the snapshots before a full collection, since a layer may refer to its model."""
    if phase == "start" and info["generation"] == 2:
        _snapshots.clear()


gc.callbacks.append(_forget_all)


class _Shortcut:
    """Checks and fetches what one graph needs of a model, for any instance of that model."""

    def __init__(self) -> None:
        self._indices: dict[_Path, int] = {(): 0}
        self._steps: list[_Step] = []

    def track(self, path: _Path) -> int:
        """Adds a value and the way there to all snapshots, and returns its index in them."""
        if path not in self._indices:
            self._steps.append((self.track(path[:-1]), path[-1]))
            self._indices[path] = len(self._steps)
        return self._indices[path]

    def check(self, model: Any, full_check: Callable[[Any], bool]) -> bool:
        """Tells whether the model would pass `full_check`, which it runs only if it has to."""
        key = self, id(model)
        if (snapshot := _snapshots.get(key)) and snapshot.holds(model):
            return True
        _snapshots.pop(key, None)
        if not full_check(model):
            return False
        snapshot = _Snapshot(model, self._steps, lambda _: _snapshots.pop(key, None))
        if full_check(model):  # Another thread may have changed it just before the snapshot.
            _snapshots[key] = snapshot
        return True

    def fetch(self, model: Module) -> list[Any]:
        """Returns the tracked values of a model that has just been checked."""
        snapshot = _snapshots.get((self, id(model)))
        return snapshot.values if snapshot else list(_walk(model, self._steps))


class _Place(NamedTuple):
    """Says where a value lies in a model."""

    model: Any  # Dynamo's source of it
    path: _Path
    value: Any


def _locator() -> Callable[[Any], _Place | None]:
    """Returns a function that finds a source's place, if only dicts of modules lead there."""

    @cache
    def locate(source: Any) -> _Place | None:
        if not (step := torch_internals.last_step(source)):
            return None
        kind, base, name = step
        place = locate(base)
        if kind == "module":
            return place or _Place(base, (), torch_internals.value_at(base))
        if not place or not _is_trackable(holder := place.value):
            return None
        if kind == "attribute" and isinstance(holder, Module) and not hasattr(type(holder), name):
            holder = vars(holder)
        elif kind != "item" or type(holder) is not dict:
            return None
        return _Place(place.model, (*place.path, name), holder[name]) if name in holder else None

    return locate


def guard_by_snapshots() -> None:
    """Gives a shortcut to each model of many layers that the graph being compiled uses."""
    torch_internals.always_check_weights(torch_internals.current_guards())
    locate = _locator()
    guards_by_model = defaultdict(list)
    for guard in filter(torch_internals.is_shallow_guard, torch_internals.current_guards()):
        place = locate(torch_internals.source_of_guard(guard))
        if place and (_is_trackable(place.value) or _is_constant(place.value)):
            guards_by_model[place.model].append((guard, place))

    for model, guards in guards_by_model.items():
        if len(guards) < FEWEST_GUARDS:
            continue
        shortcut, tensors = _Shortcut(), {}
        for guard, place in guards:
            torch_internals.remove_guard(guard)
            index = shortcut.track(place.path[:-1] if _is_constant(place.value) else place.path)
            if isinstance(place.value, torch.Tensor):
                tensors[torch_internals.source_of_guard(guard)] = index
        torch_internals.delegate_guards(model, [guard for guard, _ in guards], shortcut.check)
        torch_internals.delegate_inputs(model, shortcut.fetch, tensors)
