"""Checks at run time that the fields of a built-in dataclass have their annotated types.

Ops and other records also come from parsed text and from users' passes, which no type checker has
seen. This turns a mistake there into a `GraphError` that names the field.
"""

from __future__ import annotations

from collections.abc import Callable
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
    for name, (test, hint_text) in _annotations(cast(type, type(record))).items():
        value = getattr(record, name)
        if not test(value):
            raise GraphError(
                f"{type(record).__name__}: {name} is {value!r}; it must be {hint_text}"
            )
    return record


@cache
def _annotations(kind: type) -> dict[str, tuple[Callable[[Any], bool], str]]:
    """Maps each field to a test for its type and the text of that. A user's class has none."""
    if not kind.__module__.startswith("tinyconv."):
        return {}
    hints = get_type_hints(kind)
    own = {field.name: hints[field.name] for field in fields(kind)}
    return {name: (_test_for(hint), formatannotation(hint)) for name, hint in own.items()}


def has_type(value: Any, hint: Any) -> bool:
    """Does what `isinstance` does, for unions, literals and tuples too."""
    return type(value) is hint or _test_for(hint)(value)


@cache
def _test_for(hint: Any) -> Callable[[Any], bool]:
    origin, arguments = get_origin(hint), get_args(hint)
    if origin in (Union, UnionType):
        options = list(map(_test_for, arguments))
        return lambda value: any(test(value) for test in options)
    if origin is Literal:
        return lambda value: isinstance(value, str | int) and value in arguments
    if origin is tuple and arguments[-1] is ...:
        each = _test_for(arguments[0])
        return lambda value: isinstance(value, tuple) and all(map(each, value))
    if origin is tuple:
        return lambda value: (
            isinstance(value, tuple)
            and len(value) == len(arguments)
            and all(map(has_type, value, arguments))
        )
    if hint is Any:
        return lambda value: True
    kinds = np.ndarray | np.generic if hint == Array else NUMBERS.get(hint, origin or hint)
    return lambda value: type(value) is hint or isinstance(value, kinds)
