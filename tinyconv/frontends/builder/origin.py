"""Keeps the model that a graph was imported from, so that `compare` can run it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tinyconv.ir.dtypes import DType


@dataclass(frozen=True)
class Origin:
    """Runs the model that a graph was imported from."""

    description: str
    run: Callable[[Sequence[Any], DType], Sequence[Any]]  # its outputs, computed in that dtype
    is_exact: bool  # whether `run` honours float64, and so can stand in for the graph as built
    trace: Callable[[Sequence[Any]], Mapping[str, Any]] | None = None  # its values, by our names
