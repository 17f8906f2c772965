"""The decorator behind every IR class."""

from dataclasses import dataclass
from typing import Any, TypeVar, dataclass_transform

T = TypeVar("T")


@dataclass_transform(frozen_default=True)
def frozen(cls: type[T]) -> type[T]:
    """A frozen dataclass that computes its hash once, since trees are hashed at every level."""
    cls = dataclass(frozen=True)(cls)
    hash_fields: Any = cls.__hash__

    def cached_hash(self: Any) -> int:
        try:
            return self._hash  # type: ignore[no-any-return]
        except AttributeError:
            self.__dict__["_hash"] = value = hash_fields(self)
            return value  # type: ignore[no-any-return]

    def state(self: Any) -> dict[str, Any]:
        # String hashes differ between processes, so a cached one must not be pickled.
        return {name: self.__dict__[name] for name in self.__dataclass_fields__}

    cls.__hash__ = cached_hash  # type: ignore[method-assign, assignment]
    cls.__getstate__ = state  # type: ignore[method-assign, assignment]
    return cls
