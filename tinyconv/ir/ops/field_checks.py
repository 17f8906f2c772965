"""Checks at run time that the fields of a built-in dataclass have their annotated types.

Ops and other records also come from parsed text and from users' passes, which no type checker has
seen. This turns a mistake there into a `GraphError` that names the field.
"""

from __future__ import annotations

from dataclasses import fields
from functools import cache
from inspect import formatannotation
from numbers import Integral, Real
from types import UnionType
from typing import Any, Literal, TypeVar, Union, cast, get_args, get_origin, get_type_hints

import numpy as np

from tinyconv.errors import GraphError
from tinyconv.ir.evaluate import Array
from tinyconv.ir.sizes import Size

T = TypeVar("T")

# The classes that each numeric annotation admits. A dynamic size counts as an `int`.
NUMBERS: dict[object, Any] = {int: Integral | Size, float: Real, bool: Integral | np.bool_}


def check_fields(record: T) -> T:
    """Returns `record`, or raises GraphError if one of its fields has the wrong type."""
    for name, (hint, hint_text) in _annotations(cast(type, type(record))).items():
        value = getattr(record, name)
        if not has_type(value, hint):
            raise GraphError(
                f"{type(record).__name__}: {name} is {value!r}; it must be {hint_text}"
            )
    return record


@cache
def _annotations(kind: type) -> dict[str, tuple[Any, str]]:
    """Maps each field to its type and to the text of that type. A user's class is not checked."""
    if not kind.__module__.startswith("tinyconv."):
        return {}
    hints = get_type_hints(kind)
    return {f.name: (hints[f.name], formatannotation(hints[f.name])) for f in fields(kind)}


@cache
def _taken_apart(hint: Any) -> tuple[Any, tuple[Any, ...]]:
    return get_origin(hint), get_args(hint)


def has_type(value: Any, hint: Any) -> bool:
    """Does what `isinstance` does, for unions, literals and tuples too."""
    if type(value) is hint:
        return True
    origin, arguments = _taken_apart(hint)
    if origin in (Union, UnionType):
        return any(has_type(value, argument) for argument in arguments)
    if origin is Literal:
        return isinstance(value, str | int) and value in arguments
    if origin is tuple and isinstance(value, tuple):
        if arguments[-1] is ...:
            arguments = arguments[:1] * len(value)
        return len(arguments) == len(value) and all(map(has_type, value, arguments))
    if hint is Any:
        return True
    if hint == Array:
        return isinstance(value, np.ndarray | np.generic)
    return isinstance(value, NUMBERS.get(hint, origin or hint))
