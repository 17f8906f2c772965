"""How a method of `Schedule` becomes a step: recorded as plain data, and printed as Python."""

from __future__ import annotations

import inspect
import json
from numbers import Integral
from typing import Any

from tinyconv.ir.loops import LoopId
from tinyconv.ir.schedules import Step

SIGNATURES: dict[str, inspect.Signature] = {}  # of the steps, which register themselves


def _plain(argument: Any) -> Any:
    """Gives an argument the form in which it is stored, compared and printed."""
    if type(argument) in (int, str):
        return argument
    if isinstance(argument, LoopId):
        return str(argument)
    if isinstance(argument, tuple | list):
        return tuple(map(_plain, argument))
    if isinstance(argument, Integral) and not isinstance(argument, bool):
        return int(argument)
    return argument


def recorded(name: str, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Step:
    """Makes a step of a call. Its arguments are all positional, without defaults at the end."""
    values = list(map(_plain, arguments))
    parameters = list(SIGNATURES[name].parameters.values())[1:]
    if keywords:
        rest = parameters[len(values) :]
        values += [_plain(keywords.get(parameter.name, parameter.default)) for parameter in rest]
    while 0 < len(values) <= len(parameters) and _is_default(
        values[-1], parameters[len(values) - 1]
    ):
        values.pop()
    return (name, *values)


def _is_default(value: Any, parameter: inspect.Parameter) -> bool:
    return type(value) is type(parameter.default) and value == parameter.default


def _literal(value: Any) -> str:
    if isinstance(value, str):
        return json.dumps(value)
    if isinstance(value, tuple):
        items = ", ".join(map(_literal, value))
        return f"({items},)" if len(value) == 1 else f"({items})"
    return repr(value)


def spelled(step: Step) -> str:
    """Writes a step as the call that makes it, with keywords for the optional arguments."""
    name, *values = step
    parameters = list(SIGNATURES[name].parameters.values())[1:]
    texts = []
    for place, value in enumerate(values):
        parameter = parameters[min(place, len(parameters) - 1)]
        if parameter.default is inspect.Parameter.empty:
            texts.append(_literal(value))
        elif not _is_default(value, parameter):
            texts.append(f"{parameter.name}={_literal(value)}" if place else _literal(value))
    return f"{name}({', '.join(texts)})"
