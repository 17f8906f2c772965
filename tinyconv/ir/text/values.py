"""Names, types and attributes as text."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import MISSING, fields, is_dataclass
from typing import Any

import numpy as np

from tinyconv.ir import ops
from tinyconv.ir.binding import symbols_in
from tinyconv.ir.dtypes import FORMATS
from tinyconv.ir.expr import Buffer
from tinyconv.ir.sizes import Size, Symbol
from tinyconv.ir.types import TensorType


def listed(items: Iterable[object]) -> str:
    return ", ".join(map(str, items))


def format_name(name: str) -> str:
    """A user's name, quoted if it could be taken for anything else, or would steer a terminal."""
    if re.fullmatch(r"[\w./-]+", name):
        return name
    return json.dumps(name, ensure_ascii=not name.isprintable())


def format_reference(name: str) -> str:
    return "%" + format_name(name)


def format_type(type_: TensorType | Buffer) -> str:
    if isinstance(type_, TensorType):
        return str(type_)
    text = f"{FORMATS[type_.dtype].short}[{listed(type_.shape)}]"
    text += f" as {type_.storage}" * bool(type_.storage)
    return text + " aligned" * type_.aligned + " tail_padded" * type_.tail_padded


def format_cells(array: Any) -> str:
    """With the fewest digits that give the same numbers."""
    if array.ndim:
        return f"[{listed(map(format_cells, array))}]"
    return str(array[()] if array.dtype.kind != "V" and array.dtype != "float16" else float(array))


def format_value(value: Any) -> str:
    match value:
        case str():
            is_plain = re.fullmatch(r"[\w ,.()-]*", value, re.ASCII)
            return f"'{value}'" if is_plain else f"str({json.dumps(value)})"
        case (*pairs,) if pairs and all(_is_extent(pair) for pair in pairs):
            return "{" + listed(f"{axis}: {size}" for axis, size in pairs) + "}"
        case tuple():
            return f"({listed(map(format_value, value))}{',' * (len(value) == 1)})"
        case np.ndarray():
            return f"table({format_value(value.shape)}, {format_cells(value.ravel())})"
        case np.generic():
            return str(value.item())
        case Symbol() | Size():
            return str(value)
        case ops.Op():
            return f"{value.label}({listed(format_attributes(value))})"
    if is_dataclass(value):
        return f"{type(value).__name__}({listed(format_fields(value))})"
    return repr(value)


def _is_extent(pair: Any) -> bool:
    return type(pair) is tuple and list(map(type, pair)) == [str, int] and pair[0].isidentifier()


def format_fields(thing: Any, *skipped: str) -> Iterator[str]:
    """Those that differ from their defaults."""
    for field in fields(thing):
        value = getattr(thing, field.name)
        if field.name not in skipped and (field.default is MISSING or value != field.default):
            yield f"{field.name}={format_value(value)}"


def format_attributes(op: ops.Op) -> Iterable[str]:
    match op:
        case ops.Elementwise(_, parameters):
            return map(format_value, parameters)
        case ops.Compute():
            return format_fields(op, "kind", "definition", "operands")
        case ops.InsertSlices():
            return format_fields(op, "to", "pieces")
        case ops.Constant():
            cells = [format_cells(op.array.reshape(()))] if op.is_shown else []
            return cells + ["is_parameter=False"] * (not op.is_parameter)
    return format_fields(op, "type" if isinstance(op, ops.Input) else "")


def declarations(thing: object, known: set[Symbol], *more: Symbol) -> Iterator[str]:
    """Of the open sizes that are not `known` yet, each after those that it depends on."""
    for symbol in (*more, *symbols_in(thing)):
        if symbol not in known:
            known.add(symbol)
            yield from declarations((*symbol.limits, symbol.definition), known)
            yield f"{symbol} = size({listed(format_fields(symbol, 'name'))})"
