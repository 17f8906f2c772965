"""Prints the small things in a dump: names, types, ops' attributes and declarations of sizes.

`printing.py` builds statements from these, and `reading.py` reads them back.
"""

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
from tinyconv.ir.graph import Control, Region, Result
from tinyconv.ir.sizes import Size, Symbol
from tinyconv.ir.types import TensorType

MESSAGE_PART = 72  # characters at most


def listed(items: Iterable[object]) -> str:
    """Returns the items with commas between them."""
    return ", ".join(map(str, items))


def format_name(name: str) -> str:
    """Returns a user's name, quoted if it is not one token.

    Unprintable characters are escaped, so that a name from a model file cannot steer a terminal.
    """
    if re.fullmatch(r"[\w./-]+", name):
        return name
    return json.dumps(name, ensure_ascii=not name.isprintable())


def format_reference(name: str) -> str:
    """Returns the name of a graph's value as a dump has it: `%conv1`."""
    return "%" + format_name(name)


def format_type(type_: TensorType | Buffer) -> str:
    """Returns the type of a value or a buffer, such as `f32[8, 16] aligned`."""
    if isinstance(type_, TensorType):
        return str(type_)
    text = f"{FORMATS[type_.dtype].short}[{listed(type_.shape)}]"
    if type_.storage:
        text += f" as {type_.storage}"
    if type_.aligned:
        text += " aligned"
    if type_.tail_padded:
        text += " tail_padded"
    return text


def format_elements(array: Any) -> str:
    """Returns an array as nested lists, with the fewest digits that read back the same."""
    if array.ndim:
        return f"[{listed(map(format_elements, array))}]"
    # Halves are shown by their exact values. NumPy gives bfloat16 the kind "V".
    is_half = array.dtype.kind == "V" or array.dtype == "float16"
    return str(float(array) if is_half else array[()])


def format_value(value: Any) -> str:
    """Returns the value of an attribute, much as Python would write it."""
    match value:
        case str():
            # Double quotes alone would make it a name, so text with escapes goes in `str(...)`.
            is_plain = re.fullmatch(r"[\w ,.()-]*", value, re.ASCII)
            return f"'{value}'" if is_plain else f"str({json.dumps(value)})"
        case (*pairs,) if pairs and all(map(_is_axis_and_size, pairs)):
            return "{" + listed(f"{axis}: {size}" for axis, size in pairs) + "}"
        case tuple():
            items = listed(map(format_value, value))
            return f"({items},)" if len(value) == 1 else f"({items})"
        case np.ndarray():
            return f"table({format_value(value.shape)}, {format_elements(value.ravel())})"
        case np.generic():
            return str(value.item())
        case Symbol() | Size():
            return str(value)
        case ops.Op():
            return f"{value.label}({listed(format_attributes(value))})"
    if is_dataclass(value):
        return f"{type(value).__name__}({listed(format_fields(value))})"
    return repr(value)


def _is_axis_and_size(pair: Any) -> bool:
    """Returns whether it is a pair such as ("h", 4). A tuple of those prints as {h: 4, w: 8}."""
    return type(pair) is tuple and list(map(type, pair)) == [str, int] and pair[0].isidentifier()


def format_fields(record: Any, *skipped: str) -> Iterator[str]:
    """Yields `name=value` for each field of a dataclass that is not skipped or at its default."""
    for field in fields(record):
        if field.name in skipped:
            continue
        value = getattr(record, field.name)
        if field.default is MISSING or value != field.default:
            yield f"{field.name}={format_value(value)}"


def format_message(text: str) -> str:
    """Returns a text in parts, with commas between them at which a line can break."""
    parts = re.findall(rf"(?s).{{1,{MESSAGE_PART}}}(?:$|(?<= ))|.{{{MESSAGE_PART}}}", text)
    return listed(map(format_value, parts or [""]))


def regions_by_field(op: ops.Op) -> dict[str, Region]:
    return {name: value for name, value in vars(op).items() if isinstance(value, Region)}


def format_attributes(op: ops.Op) -> Iterable[str]:
    """Returns what follows the operands in an op's brackets.

    It leaves out the fields that a node shows elsewhere: in its type, or on the lines under it.
    """
    match op:
        case ops.Elementwise(_, parameters):
            return map(format_value, parameters)
        case ops.Compute():
            return format_fields(op, "kind", "definition", "operands")
        case ops.InsertSlices():
            return format_fields(op, "to", "pieces")
        case ops.Input():
            return format_fields(op, "type")
        case Result():
            return format_fields(op, "to", "dtype")
        case Control():
            return format_fields(op, *regions_by_field(op))
        case ops.Constant():
            attributes = []
            if op.is_shown:
                attributes.append(format_elements(op.array.reshape(())))
            if not op.is_parameter:
                attributes.append("is_parameter=False")
            return attributes
    return format_fields(op)


def declarations(ir: object, known: set[Symbol], *extra: Symbol) -> Iterator[str]:
    """Yields a line such as `h = size(typical=224)` for each symbol of `extra` and of `ir`.

    It skips those in `known`, and adds the others to it. A symbol comes after those that its
    limits and its definition use.
    """
    for symbol in (*extra, *symbols_in(ir)):
        if symbol not in known:
            known.add(symbol)
            yield from declarations((*symbol.limits, symbol.definition), known)
            yield f"{symbol} = size({listed(format_fields(symbol, 'name'))})"
