"""Describes how a graph is called. A saved program has this without the graph itself."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from tinyconv.frontends.structure import Structure
from tinyconv.ir.dtypes import DType

if TYPE_CHECKING:
    from tinyconv.ir.types import Shape

ADVICE_ON_STATE = (
    "use program.stream(), in which each push is one call of the module; or use "
    'torch.compile(module, backend="tinyconv"); or pass the state in and out as tensors'
)


@dataclass(frozen=True)
class Port:
    """Describes an input or an output.

    `shape` is that of the caller's array, with dynamic sizes as text.
    """

    name: str
    shape: tuple[Any, ...]
    dtype: DType
    order: tuple[int, ...]  # the value's channels-first axis for each axis of the array
    sizes: Shape = field(default=(), repr=False, compare=False)  # `shape`, with `Size`s for text


class Signature(NamedTuple):
    """Holds all that a call needs to know of a graph."""

    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    is_dynamic: bool  # whether an input has a dynamic size
    has_late_outputs: bool  # whether an output has a size that depends on the data
    # The rest concerns an imported torch module.
    structure: Structure | None  # how it nests its arguments and results
    written_inputs: dict[int, int]  # from each output that is an input's new value to that input
    hides_writes: bool  # whether it may write where autograd does not see it
    state: tuple[str, ...]  # the buffers by which one call changes the results of a later one
