"""The decorators behind every IR class."""

import functools
from dataclasses import dataclass, fields
from typing import Any, TypeVar, dataclass_transform

T = TypeVar("T")


class cached_property(functools.cached_property[T]):
    """Without the lock that Python 3.11 takes, which can deadlock two compiling threads."""

    def __get__(self, instance: Any, owner: Any = None) -> T:  # type: ignore[override]
        if instance is None:
            return self  # type: ignore[return-value]
        value = instance.__dict__[self.attrname] = self.func(instance)
        return value


@dataclass_transform(frozen_default=True)
def frozen(cls: type[T]) -> type[T]:
    """A frozen dataclass that computes its hash once, since trees are hashed at every level."""
    cls = dataclass(frozen=True)(cls)
    hash_fields: Any = cls.__hash__

    def cached_hash(self: Any) -> int:
        if (value := self._hash) is None:
            value = self.__dict__["_hash"] = hash_fields(self)
        return value  # type: ignore[no-any-return]

    def state(self: Any) -> dict[str, Any]:
        # String hashes differ between processes, so a cached one must not be pickled.
        return {field.name: getattr(self, field.name) for field in fields(self)}

    cls._hash = None  # type: ignore[attr-defined]
    cls.__hash__ = cached_hash  # type: ignore[method-assign]
    cls.__getstate__ = state  # type: ignore[method-assign]
    return cls
