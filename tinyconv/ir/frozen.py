"""The decorators that make IR classes immutable, comparable by structure and cheap to hash.

Nodes never change, so whatever is computed from one can be cached on it.
"""

import functools
import threading
import weakref
from collections.abc import Callable, Iterable
from dataclasses import MISSING, dataclass, fields
from numbers import Real
from operator import attrgetter
from typing import Any, TypeVar, cast, dataclass_transform

from tinyconv.forks import wait_for_at_fork

T = TypeVar("T")

RECENT = 1 << 13  # instances of each interned class that outlive their last use

# This keeps two threads from making equal instances. A fork waits until it is free.
_LOCK = threading.RLock()
wait_for_at_fork(_LOCK)


class cached_property(functools.cached_property[T]):
    """A `functools.cached_property` that takes no lock.

    Python 3.11's lock is shared by all instances, and can deadlock two compiling threads. Without
    it, two threads at worst compute the same value twice.
    """

    def __get__(self, instance: Any, owner: Any = None) -> T:  # type: ignore[override]
        if instance is None:
            return self  # type: ignore[return-value]
        # The instance's dict bypasses a frozen `__setattr__`, and later reads find the value there.
        value = instance.__dict__[self.attrname] = self.func(instance)
        return value


def _initializer(cls: Any) -> Callable[..., None]:
    """Writes the `__init__` of a dataclass whose defaults are plain values.

    It fills the instance's dict. `dataclass` would call `object.__setattr__` for each field, which
    takes three times as long.
    """
    every = fields(cls)
    spelled = {f.name: f.name if f.default is MISSING else f"{f.name}={f.name}" for f in every}
    parameters = ["self", *(spelled[f.name] for f in every if not f.kw_only)]
    if by_keyword := [spelled[f.name] for f in every if f.kw_only]:
        parameters += "*", *by_keyword
    lines = [f"def __init__({', '.join(parameters)}):", "_state = self.__dict__"]
    lines += [f"_state[{name!r}] = {name}" for name in spelled]
    if hasattr(cls, "__post_init__"):
        lines.append("self.__post_init__()")
    scope: dict[str, Any] = {field.name: field.default for field in every}
    exec("\n    ".join(lines), {}, scope)
    scope["__init__"].__qualname__ = f"{cls.__qualname__}.__init__"
    return cast(Callable[..., None], scope["__init__"])


def _immutable(cls: type[T]) -> list[str]:
    """Makes a class a frozen dataclass with no `__eq__` of its own, and returns its fields' names.

    `dataclass` compiles each method anew for each class, which would be much of the import's time.
    """
    dataclass(frozen=True, init=False, eq=False, repr=False)(cls)
    cls.__init__ = _initializer(cls)  # type: ignore[method-assign]
    names = [field.name for field in fields(cast(Any, cls))]

    def show(self: Any) -> str:
        shown = ", ".join([f"{name}={getattr(self, name)!r}" for name in names])
        return f"{type(self).__qualname__}({shown})"

    if "__repr__" not in vars(cls):
        cls.__repr__ = show  # type: ignore[method-assign]
    return names


@dataclass_transform(frozen_default=True)
def frozen(cls: type[T]) -> type[T]:
    """Makes a class a frozen dataclass that computes its hash only once.

    Passes use every level of a tree as a key, and each would otherwise hash all that is below it.
    A pickle or a copy holds only the fields, and nothing that was cached.
    """
    names = _immutable(cls)
    content = attrgetter("__class__", *names)

    def equal(self: Any, other: Any) -> Any:
        if type(other) is not type(self):
            return NotImplemented
        return self is other or content(self) == content(other)

    def cached_hash(self: Any) -> int:
        if (value := self._hash) is None:
            value = self.__dict__["_hash"] = hash(content(self))
        return value  # type: ignore[no-any-return]

    def fields_only(self: Any) -> dict[str, Any]:
        # String hashes differ between processes, so a cached one must not be pickled.
        return {name: getattr(self, name) for name in names}

    cls._hash = None  # type: ignore[attr-defined]
    if "__eq__" not in vars(cls):
        cls.__eq__ = equal  # type: ignore[method-assign]
    cls.__hash__ = cached_hash  # type: ignore[method-assign]
    cls.__getstate__ = fields_only  # type: ignore[method-assign]
    return cls


INTERNED_TYPES: set[type] = set()
# The types that equal no int, or are one. Each interned class joins them.
_PLAIN_TYPES: set[type] = {int, str, type(None)}


def _are_plain(values: Iterable[Any]) -> bool:
    for value in values:
        if type(value) not in _PLAIN_TYPES and not (type(value) is tuple and _are_plain(value)):
            return False
    return True


def _with_ints(value: Any) -> Any:
    """Converts each number in a value that equals an int, such as 1.0 or True, to that int."""
    if type(value) is tuple:
        return tuple(map(_with_ints, value))
    is_number = isinstance(value, Real)
    return int(value) if is_number and value % 1 == 0 else value


class _Instances:
    """Refers weakly to the instances of one interned class, by the values of their fields.

    A `WeakValueDictionary` would run Python code for each one that is made, and again as it dies.
    """

    def __init__(self) -> None:
        self.references: dict[tuple[Any, ...], weakref.ref[Any]] = {}
        self.sweep_at = 2 * RECENT

    def canonical(self, instance: T) -> T:
        """Returns the living instance that equals a new one, or else records and returns that."""
        key = tuple(instance.__dict__.values())
        with _LOCK:
            reference = self.references.get(key)
            earlier: T | None = reference() if reference else None
            if earlier is not None:
                return earlier
            self.references[key] = weakref.ref(instance)
            if len(self.references) > self.sweep_at:
                self.sweep()
        return instance

    def sweep(self) -> None:
        """Drops the keys of the dead, the latest first, since a key keeps earlier ones alive."""
        keys = list(self.references)
        while keys:
            key = keys.pop()
            if self.references[key]() is None:
                del self.references[key]
        self.sweep_at = 2 * max(len(self.references), RECENT)


@dataclass_transform(frozen_default=True)
def interned(cls: type[T]) -> type[T]:
    """Makes a class a frozen dataclass whose equal instances are one object (hash-consing).

    Comparing and hashing then take no time, however deep an instance is, and equal instances share
    what is cached on them. An instance must not cache another that contains it, or both would stay
    for ever. Whole numbers become ints, or one caller's 3.0 would be every later caller's 3.
    """
    names = _immutable(cls)
    made: Any = cls
    initialize = made.__init__
    flags = {field.name for field in fields(made) if field.type in (bool, "bool")}
    instances = _Instances()

    @functools.lru_cache(RECENT)
    def instance_for(*values: Any, **named: Any) -> T:
        instance = object.__new__(cls)
        initialize(instance, *values, **named)
        state = vars(instance)
        if not _are_plain(state.values()):
            for name, value in state.items():
                state[name] = bool(value) if name in flags else _with_ints(value)
        return instances.canonical(instance)

    def new(cls: type[T], *values: Any, **named: Any) -> Any:
        # Only an old pickle gives no fields. It fills them in, and former_names.py interns it.
        return instance_for(*values, **named) if values or named else object.__new__(cls)

    def by_fields(self: Any) -> tuple[Any, ...]:
        return cls, tuple([getattr(self, name) for name in names])

    def forget_unused() -> None:
        instance_for.cache_clear()
        with _LOCK:
            instances.sweep()

    del made.__init__
    made.forget_unused = staticmethod(forget_unused)
    made.__new__ = staticmethod(new)
    made.__reduce__ = by_fields
    INTERNED_TYPES.add(cls)
    _PLAIN_TYPES.add(cls)
    return cls
