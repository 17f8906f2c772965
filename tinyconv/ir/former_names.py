"""Keeps the former names of IR classes and fields, only so that stored pickles still load.

A pickle holds ops as plain data. But older ones hold the formulas of a lowered stage by the
modules, class names and field names that they had then. The same goes for the sizes in a user's op
that is no dataclass. Whoever renames or moves a class that a formula can hold adds a row here. A
renamed field needs its row for files too.
"""

from __future__ import annotations

import sys
from dataclasses import fields, is_dataclass
from typing import Any

from tinyconv.ir.expr import Convert, IndirectLoad
from tinyconv.ir.frozen import INTERNED_TYPES
from tinyconv.ir.index import Condition
from tinyconv.ir.ops.base import Op
from tinyconv.ir.ops.lowered import SliceMap
from tinyconv.ir.sizes import SizeFunction

# From a former module and name to the class.
CLASSES: dict[tuple[str, str], type] = {
    ("tinyconv.ir.expr", "Cast"): Convert,
    ("tinyconv.ir.expr", "Gather"): IndirectLoad,
    ("tinyconv.ir.ops.lowered", "Piece"): SliceMap,
    ("tinyconv.ir.sizes", "Function"): SizeFunction,
}
# From a class and a former field to today's. A field that keeps its default in a graph needs none.
FIELDS: dict[tuple[type, str], str] = {(Condition, "margin"): "slack"}

# Pickle looks a class up as an attribute of its module, and has no hook for a library.
for (_module, _name), _class in CLASSES.items():
    setattr(sys.modules[_module], _name, _class)


def up_to_date(unpickled: Any, done: dict[int, tuple[Any, Any]] | None = None) -> Any:
    """Returns a value that was just loaded, with today's field names and its records interned.

    Whatever can be is changed in place. `done` has the old and the new form of each part so far.
    """
    done = {} if done is None else done  # Formulas share their parts.
    if id(unpickled) in done:
        return done[id(unpickled)][1]
    done[id(unpickled)] = unpickled, unpickled
    kind, result = type(unpickled), unpickled
    if kind in (tuple, frozenset):
        result = kind(up_to_date(item, done) for item in unpickled)
    elif kind is list:
        unpickled[:] = [up_to_date(item, done) for item in unpickled]
    elif kind is dict:
        unpickled.update({key: up_to_date(item, done) for key, item in unpickled.items()})
    elif isinstance(unpickled, Op) or (is_dataclass(kind) and hasattr(unpickled, "__dict__")):
        state = vars(unpickled)
        for (owner, former), name in FIELDS.items():
            if kind is owner and former in state:
                state[name] = state.pop(former)
        if kind in INTERNED_TYPES:
            values = (getattr(unpickled, field.name) for field in fields(unpickled))
            result = kind(*(up_to_date(value, done) for value in values))
        else:
            up_to_date(state, done)
    done[id(unpickled)] = unpickled, result
    return result
