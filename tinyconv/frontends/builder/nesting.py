"""Takes apart the tuples, lists and dicts in which a branch or a loop passes its values."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from tinyconv.errors import GraphError


class Nesting:
    """Holds some nested containers, and lists their `leaves`. None counts as an empty container."""

    def __init__(self, whole: Any) -> None:
        self.whole = whole
        self.leaves = list(_leaves(whole))

    def filled(self, leaves: Sequence[Any]) -> Any:
        """Returns the same containers around other leaves."""
        return _filled(self.whole, iter(leaves))

    def leaves_of(self, other: Nesting, what: str) -> list[Any]:
        """Returns the leaves of another nesting, which must be alike. A lone one may be wrapped."""
        if len(self.leaves) == len(other.leaves) == 1:
            return other.leaves
        if _outline(self.whole) != _outline(other.whole):
            outlines = f"{_outline(self.whole)} and {_outline(other.whole)}"
            raise GraphError(f"{what} are nested as {outlines}; they must be alike")
        return other.leaves


def _leaves(whole: Any) -> Iterator[Any]:
    if isinstance(whole, Mapping):
        whole = [whole[key] for key in sorted(whole, key=repr)]
    if isinstance(whole, tuple | list):
        for part in whole:
            yield from _leaves(part)
    elif whole is not None:
        yield whole


def _filled(whole: Any, leaves: Iterator[Any]) -> Any:
    if isinstance(whole, Mapping):
        parts = {key: _filled(whole[key], leaves) for key in sorted(whole, key=repr)}
        return {key: parts[key] for key in whole}
    if isinstance(whole, tuple | list):
        # A namedtuple is made from an iterable only by its `_make`.
        make: Any = getattr(whole, "_make", type(whole))
        return make([_filled(part, leaves) for part in whole])
    return None if whole is None else next(leaves)


def _outline(whole: Any) -> str:
    """Returns text such as "(value, {'h': value})", in which a list counts as a tuple."""
    if isinstance(whole, Mapping):
        items = (f"{key!r}: {_outline(whole[key])}" for key in sorted(whole, key=repr))
        return f"{{{', '.join(items)}}}"
    if isinstance(whole, tuple | list):
        return f"({', '.join(map(_outline, whole))})"
    return "None" if whole is None else "value"
