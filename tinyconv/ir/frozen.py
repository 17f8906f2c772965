"""The decorators that make IR classes immutable, comparable by structure and cheap to hash.

Nodes never change, so whatever is computed from one can be cached on it.
"""

import functools
from dataclasses import dataclass, fields
from typing import Any, TypeVar, dataclass_transform

T = TypeVar("T")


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


@dataclass_transform(frozen_default=True)
def frozen(cls: type[T]) -> type[T]:
    """Makes a class a frozen dataclass that computes its hash only once.

    Passes use every level of a tree as a key, and each would otherwise hash all that is below it.
    A pickle or a copy holds only the fields, and nothing that was cached.
    """
    cls = dataclass(frozen=True)(cls)
    hash_fields: Any = cls.__hash__

    def cached_hash(self: Any) -> int:
        if (value := self._hash) is None:
            value = self.__dict__["_hash"] = hash_fields(self)
        return value  # type: ignore[no-any-return]

    def fields_only(self: Any) -> dict[str, Any]:
        # String hashes differ between processes, so a cached one must not be pickled.
        return {field.name: getattr(self, field.name) for field in fields(self)}

    cls._hash = None  # type: ignore[attr-defined]
    cls.__hash__ = cached_hash  # type: ignore[method-assign]
    cls.__getstate__ = fields_only  # type: ignore[method-assign]
    return cls
