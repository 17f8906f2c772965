"""The description of a library to export, from which both its code and its header are made."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from tinyconv.ir.module import Module
from tinyconv.ir.sizes import Symbol
from tinyconv.ir.target import Cpu

StreamAdvance = Symbol | Literal[1]
"""How far a push moves a stream: by the chunk's length, or by 1 if it has no time axis."""


class StoredWeights(NamedTuple):
    """Lays out the weights in the object file, from which the first context prepacks them."""

    offsets: Sequence[int]  # of the plan, and then of each source
    bytes: int
    scratch_bytes: int  # that prepacking needs


@dataclass(frozen=True)
class LibrarySpec:
    module: Module
    cpu: Cpu
    name: str  # a C identifier, with which every public name starts
    inputs: Sequence[str]  # the user's names for the module's arguments
    outputs: Sequence[str]
    advance: StreamAdvance | None  # None unless the library is a stream
    stored: StoredWeights

    @property
    def has_dynamic_sizes(self) -> bool:
        return bool(self.module.shape_constraints.sizes)

    @property
    def can_fail(self) -> bool:
        """Tells whether a call returns an error's code."""
        return self.has_dynamic_sizes or self.module.checks_indices or not self.module.is_straight

    @property
    def output_blocks(self) -> tuple[int | None, ...]:
        """Gives each output's block on the heap, or None if the caller provides its memory."""
        return tuple(slot.block for slot in self.module.arguments[len(self.inputs) :])

    @property
    def is_stream(self) -> bool:
        return self.advance is not None

    @property
    def size_parameters(self) -> tuple[Symbol, ...]:
        """Returns the dynamic sizes that the caller passes as `int64_t`.

        A stream's module has two more: its position, which the context keeps, and the flag `last`.
        """
        sizes = self.module.shape_constraints.sizes
        return sizes[:-2] if self.is_stream else sizes

    @property
    def run_symbol(self) -> str:
        return f"{self.name}_push" if self.is_stream else f"{self.name}_run"
