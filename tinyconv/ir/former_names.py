"""Keeps the former names of IR classes and fields, only so that stored pickles still load.

A pickle holds ops as plain data. But older ones hold the formulas of a lowered stage by the
modules, class names and field names that they had then. The same goes for the sizes in a user's op
that is no dataclass. Whoever renames or moves a class that a formula can hold adds a row here. A
renamed field needs its row for files too.
"""

from __future__ import annotations

import sys
from collections.abc import Iterable
from dataclasses import is_dataclass

from tinyconv.ir.expr import Convert, IndirectLoad
from tinyconv.ir.index import Condition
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


def rename_fields(unpickled: Iterable[object]) -> None:
    """Gives today's field names, in place, to the records in some values that were just loaded."""
    pending = list(unpickled)
    seen: set[int] = set()  # Formulas share their parts.
    while pending:
        value = pending.pop()
        if id(value) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, tuple):
            pending += value
        elif is_dataclass(value) and type(value).__module__.startswith("tinyconv.ir."):
            state = vars(value)
            for (kind, former), name in FIELDS.items():
                if isinstance(value, kind) and former in state:
                    state[name] = state.pop(former)
            pending += state.values()
