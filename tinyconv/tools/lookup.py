"""The error for a user who names a layer, a kernel or a value that does not exist."""

from __future__ import annotations

import difflib
from collections.abc import Iterable
from typing import NoReturn

from tinyconv.errors import GraphError

MOST_SUGGESTIONS = 6


def refuse_name(what: str, name: object, known: Iterable[str]) -> NoReturn:
    """Raises a GraphError that suggests the known names that are most like `name`."""
    distinct = list(dict.fromkeys(known))
    nearest = difflib.get_close_matches(str(name), distinct, MOST_SUGGESTIONS, cutoff=0)
    raise GraphError(
        f"no {what} is named {name!r}; the nearest are {', '.join(map(repr, nearest))}"
    )
