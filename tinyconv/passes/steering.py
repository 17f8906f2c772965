"""What a user or the tuner has decided in the planner's place, as plain text that can be stored."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from typing import Any, Literal, TypeVar

T = TypeVar("T")

Decision = tuple[Literal["algorithm", "tiling", "steps"], str, Any]
"""For a node, the title of one of the planner's candidates; or for a layer, a schedule's steps."""
UNDECIDED: Mapping[str, str] = {}


def decided(decisions: tuple[Decision, ...], kind: str) -> dict[str, Any]:
    return {name: what for own, name, what in decisions if own == kind}


def among(candidates: Mapping[str, T], wanted: str, node: str) -> T | None:
    """Only a candidate of the planner's own is taken, so a stored choice cannot be wrong."""
    if wanted not in candidates:
        message = f"tinyconv: the choice for {node!r} is skipped, since {wanted!r} does not fit it"
        warnings.warn(message, stacklevel=1)
    return candidates.get(wanted)
