"""Holds the `converters=` of `from_torch` or `from_onnx` while that import runs.

A converter is a function that builds an op of the model from builder functions. The importers look
for a user's converter before their own.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

from tinyconv.errors import GraphError

UserConverter = Callable[..., Any]


class _ActiveConverters(NamedTuple):
    """The converters of the import in progress, and the keys of those that it has used."""

    by_key: dict[str, UserConverter]
    used: set[str]


_active: ContextVar[_ActiveConverters | None] = ContextVar("converters", default=None)


def _key(name: Any) -> str:
    """Normalises an op's name: "aten::gelu", `torch.ops.aten.gelu` and its overloads are "gelu"."""
    text = str(getattr(name, "overloadpacket", name)).replace("::", ".").lower()
    return text.removeprefix("aten.").removesuffix(".default")


def find_user_converter(name: str, is_used: bool = False) -> UserConverter | None:
    """Returns the user's converter for an op, if any. Pass `is_used` if it will be called."""
    active = _active.get()
    key = _key(name)
    if active is None or key not in active.by_key:
        return None
    if is_used:
        active.used.add(key)
    return active.by_key[key]


@contextmanager
def converting(converters: Mapping[Any, UserConverter] | None) -> Iterator[None]:
    """Makes the converters visible inside the block, and then warns of any that went unused."""
    if converters is None:
        converters = {}
    if not isinstance(converters, Mapping) or not all(map(callable, converters.values())):
        raise GraphError(
            f"converters is {converters!r}; give a dict from an op's name to a function"
        )
    by_key = {_key(name): converter for name, converter in converters.items()}
    active = _ActiveConverters(by_key, used=set())
    token = _active.set(active)
    try:
        yield
    finally:
        _active.reset(token)
    unused = [str(name) for name in converters if _key(name) not in active.used]
    if unused:
        # The user's line is above this function, contextlib, and `from_torch` or `from_onnx`.
        warnings.warn(f"tinyconv: the model has no op for the converters {unused}", stacklevel=4)
