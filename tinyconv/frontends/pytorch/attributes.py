"""Records what a module holds in Python, to see what a call changes and to put it all back.

It covers:

- the attributes of the torch module and of its submodules;
- the containers and plain objects among those;
- the class attributes, closures and globals that its own code names.

`torch.export` sees none of these change, so a module that counts its calls in `self.calls` would
import as if every call were the first. exporting.py looks for such changes, and cross_check.py
then refuses the module only if a later call depends on them.

A `Snapshot` walks from the module to each `Holder`, which is anything whose entries can be
replaced. Every object gets a path for messages, such as "self.cache[0]".
"""

from __future__ import annotations

import copy
import random
import sys
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from types import CellType, CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch

from tinyconv.torch_internals import MODULE_REGISTRIES

# The walk does not enter the objects, classes or globals of these packages, except an `nn.Module`.
LIBRARIES = sys.stdlib_module_names | {"numpy", "sympy", "tinyconv", "torch"}
# A module can refer to its trainer, and so to a whole data set. Farther objects go unseen.
MOST_OBJECTS = 100_000
# These keep their state where no snapshot sees it, so any call may have changed one.
OPAQUE_STATE_TYPES = Iterator, random.Random, np.random.Generator, np.random.RandomState
ABSENT = object()  # the value of a key that a holder lacks

# What a holder holds: by key, name or index. A set's items are keys, and a closure's cell has "".
Entries = dict[Any, Any]


@dataclass(frozen=True)
class Holder:
    """Presents a container, a closure's cell, a class or a namespace as a dict."""

    path: str
    target: Any
    names: tuple[str, ...] | None = None  # For a function's globals, the ones that it names.
    has_attributes: bool = False  # whether the path of an entry is `path.key`, not `path[key]`

    def read(self) -> Entries:
        """Returns a shallow copy of the entries."""
        match self.target:
            case dict() if self.names is not None:
                return {name: self.target[name] for name in self.names if name in self.target}
            case dict():
                return dict(self.target)
            case set():
                return dict.fromkeys(self.target)
            case type():
                return {k: v for k, v in vars(self.target).items() if not k.startswith("__")}
            case CellType():
                with suppress(ValueError):  # The cell may be empty.
                    return {"": self.target.cell_contents}
                return {}
        return dict(enumerate(self.target))

    def write(self, entries: Entries) -> None:
        """Makes these the entries, and touches nothing that is right already."""
        changed = _differing_keys(self.read(), entries)
        if not changed:
            return
        match self.target:
            case list() | deque():
                self.target.clear()
                self.target.extend(entries.values())
            case set():
                self.target.symmetric_difference_update(changed)
            case _:
                for key in changed:
                    self._set(key, entries.get(key, ABSENT))

    def _set(self, key: Any, value: Any) -> None:
        if isinstance(self.target, dict):
            if value is ABSENT:
                del self.target[key]
            else:
                self.target[key] = value
            return
        attribute = "cell_contents" if isinstance(self.target, CellType) else key
        if value is ABSENT:
            delattr(self.target, attribute)
        else:
            setattr(self.target, attribute, value)

    def path_of(self, key: Any) -> str:
        """Returns the path of one entry."""
        if isinstance(self.target, set | CellType):
            return self.path
        if self.has_attributes:
            return f"{self.path}.{key}" if self.path else str(key)
        return f"{self.path}[{key!r}]"


def _differing_keys(old: Entries, new: Entries) -> list[Any]:
    """Lists the keys whose values are not the very same object in both."""
    return [key for key in old | new if old.get(key, ABSENT) is not new.get(key, ABSENT)]


def is_array(value: Any) -> bool:
    """Tells whether it is a plain tensor or NumPy array of numbers, which can be compared."""
    if type(value) in (torch.Tensor, torch.nn.Parameter):
        return value.layout == torch.strided and not (value.is_meta or value.is_quantized)
    return type(value) is np.ndarray and value.dtype.kind in "biufc"


def _is_user_defined(thing: Any) -> bool:
    """Tells whether a class or a function is defined outside the known libraries."""
    return (thing.__module__ or "builtins").partition(".")[0] not in LIBRARIES


def _global_names(code: CodeType) -> Iterator[str]:
    """Yields every name that the code, or a function inside it, may look up as a global."""
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _global_names(inner)


def _holders_of(path: str, value: Any) -> Iterator[Holder]:
    """Yields the holders through which code could change what this object refers to."""
    if isinstance(value, dict | list | deque | set):
        yield Holder(path, value)
    elif isinstance(value, FunctionType):
        for name, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
            yield Holder(name, cell)
        if _is_user_defined(value):
            names = tuple(_global_names(value.__code__))
            yield Holder("", value.__globals__, names, has_attributes=True)
    elif isinstance(value, type):
        if _is_user_defined(value):
            yield Holder(value.__name__, value, has_attributes=True)
    elif isinstance(value, torch.nn.Module | SimpleNamespace) or _is_user_defined(type(value)):
        attributes = getattr(value, "__dict__", {})
        registries = [attributes.get(name) for name in MODULE_REGISTRIES]
        for namespace in (attributes, *registries):
            if type(namespace) is dict:
                yield Holder(path, namespace, has_attributes=True)


def _fixed_references(value: Any) -> Iterator[Any]:
    """Yields the object's references that cannot be rebound. Each may be a holder in its turn."""
    match value:
        case tuple():
            yield from value
        case MethodType():
            yield from (value.__self__, value.__func__)
        case partial():
            yield from (value.func, value.args, value.keywords)
        case FunctionType():
            yield value.__defaults__
        case type():
            yield from value.__bases__
        case _ if _is_user_defined(type(value)):
            yield type(value)


class Snapshot:
    """Records every holder that a module reaches, with the entries that it has now."""

    def __init__(self, module: torch.nn.Module) -> None:
        self.holders: list[tuple[Holder, Entries]] = []
        self.objects: dict[int, tuple[str, Any]] = {}  # by id, each with its path
        # The walk is breadth first, so that each object gets its shortest path.
        queue: deque[tuple[str, Any]] = deque([("self", module)])
        while queue and len(self.objects) < MOST_OBJECTS:
            path, value = queue.popleft()
            if id(value) in self.objects or issubclass(type(value), str | int | float | ModuleType):
                continue
            self.objects[id(value)] = path, value
            for holder in _holders_of(path, value):
                # An object's `__dict__` is not to be walked again. Globals are, since another
                # function may name others of them.
                if holder.names is None:
                    self.objects.setdefault(id(holder.target), (path, holder.target))
                entries = holder.read()
                self.holders.append((holder, entries))
                queue.extend((holder.path_of(key), item) for key, item in entries.items())
            queue.extend((path, reference) for reference in _fixed_references(value))

    def instances(self, kind: Any) -> dict[str, Any]:
        """Returns the objects of a class, or of a tuple of classes, by path."""
        return {path: value for path, value in self.objects.values() if isinstance(value, kind)}

    def read(self) -> list[Entries]:
        """Returns the present entries of each holder, for `changed_since`."""
        return [holder.read() for holder, _ in self.holders]

    def changed_since(self, earlier: list[Entries]) -> list[str]:
        """Returns the paths of the entries that were replaced, added or removed since a `read`."""
        paths = []
        for (holder, _), old in zip(self.holders, earlier, strict=True):
            paths += [holder.path_of(key) for key in _differing_keys(old, holder.read())]
        return paths

    def restore(self) -> None:
        """Gives each holder its recorded entries. It does not undo writes into an array."""
        for holder, entries in self.holders:
            holder.write(entries)

    @contextmanager
    def with_copied_arrays(self) -> Iterator[None]:
        """Lets the module run on copies of its arrays, and then undoes all that it did."""
        copier = _ArrayCopier()
        try:
            for holder, entries in self.holders:
                holder.write({key: copier.copy(value) for key, value in entries.items()})
            yield
        finally:
            self.restore()


class _ArrayCopier:
    """Copies each array once, so that the copies of tensors share memory as the originals do."""

    def __init__(self) -> None:
        self._copies: dict[int, Any] = {}  # by the original's id
        self._storages: dict[int, Any] = {}  # the memo of `copy.deepcopy`

    def copy(self, value: Any) -> Any:
        """Returns the copy of an array, or of a tuple with arrays, and anything else as it is."""
        if type(value) is tuple and any(map(is_array, value)):
            return tuple(map(self.copy, value))
        if not is_array(value):
            return value
        if id(value) not in self._copies:
            self._copies[id(value)] = self._new_copy(value)
        return self._copies[id(value)]

    def _new_copy(self, array: Any) -> Any:
        if isinstance(array, np.ndarray):
            return array.copy("K")
        tensor = copy.deepcopy(array.detach(), self._storages)
        if isinstance(array, torch.nn.Parameter):
            tensor = torch.nn.Parameter(tensor, array.requires_grad)
        vars(tensor).update(vars(array))
        return tensor


def copy_arrays(value: Any) -> Any:
    """Returns the value with copies of its arrays, to compare with after a call has run."""
    if isinstance(value, tuple):
        return tuple(map(copy_arrays, value))
    if not is_array(value):
        return value
    return value.copy() if isinstance(value, np.ndarray) else value.detach().clone()


def have_same_value(old: Any, new: Any) -> bool:
    """Compares numbers, text and arrays by value, where NaN elements count as equal.

    Any other two objects of one class pass, since their entries are compared as a holder's.
    """
    if isinstance(old, tuple) and isinstance(new, tuple):
        return len(old) == len(new) and all(map(have_same_value, old, new))
    if is_array(old) and is_array(new):
        if old.shape != new.shape or old.dtype != new.dtype:
            return False
        both_nan = (old != old) & (new != new)
        return bool(((old == new) | both_nan).all())
    if type(old) is not type(new):
        return False
    if isinstance(old, int | float | complex | str | np.generic):
        return bool(old == new)
    return True
