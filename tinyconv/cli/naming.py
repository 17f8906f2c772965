"""Matches arguments of the form [NAME=]TEXT to a model's inputs or outputs.

In each function, `what` is the word for such an argument in an error, such as "input" or "shape".
"""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import TypeVar

import tinyconv as tc

T = TypeVar("T")


def by_name(what: str, items: Sequence[str], names: Sequence[str]) -> dict[str, str]:
    """Assigns items of the form [NAME=]TEXT to `names`. Those without a name go in order."""
    return assign(what, [split_name(what, item, names) for item in items], names)


def split_name(what: str, item: str, names: Sequence[str]) -> tuple[str | None, str]:
    """Returns an item's name, or None, and its text. Either of them may itself hold an "="."""
    prefixes = [name for name in names if item.startswith(f"{name}=")]
    if prefixes:
        name = max(prefixes, key=len)
        return name, item.removeprefix(f"{name}=")
    if "=" in item and not Path(item).exists():
        raise tc.InputError(f"{what} {item!r} names none of {', '.join(map(repr, names))}")
    return None, item


def assign(what: str, items: Sequence[tuple[str | None, T]], names: Sequence[str]) -> dict[str, T]:
    """Returns the items by name. Any without one must be just enough for the remaining names."""
    named, unnamed = {}, []
    for name, item in items:
        if name is None:
            unnamed.append(item)
        elif name in named:
            raise tc.InputError(f"the {what} {name!r} is given twice")
        else:
            named[name] = item
    remaining = [name for name in names if name not in named]
    if unnamed and len(unnamed) != len(remaining):
        raise tc.InputError(
            f"got {len(items)} {what}s for {', '.join(map(repr, names))}; write NAME= before each"
        )
    return named | dict(zip(remaining, unnamed, strict=False))
