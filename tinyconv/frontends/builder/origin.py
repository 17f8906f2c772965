"""Keeps the model that a graph was imported from, so that `compare` can run it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tinyconv.ir.dtypes import DType


@dataclass(frozen=True)
class Origin:
    """Runs the torch or ONNX model that a graph was imported from.

    `run(inputs, dtype)` returns the model's outputs, computed in that dtype if it can be.
    `trace(inputs)` returns its intermediate values, by the names of the graph's nodes.
    """

    description: str
    run: Callable[[Sequence[Any], DType], Sequence[Any]]
    is_exact: bool  # whether `run` honours float64, and so can stand in for the graph as built
    trace: Callable[[Sequence[Any]], Mapping[str, Any]] | None = None
