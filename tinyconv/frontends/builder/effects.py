"""Describes the side effects of an imported torch module, which the graph IR cannot have.

A module may update its buffers, or write to its arguments. The importer computes the new contents
as ordinary values, and the `Graph` records beside its nodes where each belongs.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tinyconv.ir.graph import Network
from tinyconv.ir.text.values import format_reference, format_value


@dataclass(frozen=True)
class Carried:
    """Names the two nodes of a buffer that a module carries from one call to the next.

    `before` is the constant that holds its first contents, and `after` is its value after a call.
    `after` is empty once a rewrite of the graph has dropped that value.
    """

    before: str
    after: str


def live_state(network: Network, state: Sequence[Carried]) -> list[Carried]:
    """Returns the buffers that a result of this call, or of a later one, may depend on."""
    if not state:
        return []
    needed = network.needed_for(network.results)
    # What a call reads of a buffer is what the call before it has left there.
    while earlier := {buffer.after for buffer in state if buffer.before in needed} - needed:
        needed = network.needed_for(needed | earlier)

    def is_live(buffer: Carried) -> bool:
        # Once a rewrite has dropped either node, nothing proves that the buffer is unused.
        is_intact = buffer.before in network.by_name and buffer.after in network.by_name
        return buffer.before in needed or not is_intact

    return [buffer for buffer in state if is_live(buffer)]


def format_effects(
    state: Sequence[Carried], writes: dict[str, str], against_gradients: str
) -> Iterator[str]:
    """Yields the lines of a graph's text that state its effects. They follow its outputs."""
    for buffer in state:
        after = f" = {format_reference(buffer.after)}" if buffer.after else ""
        yield f"carry {format_reference(buffer.before)}{after}"
    for output, argument in writes.items():
        yield f"write {format_reference(argument)} = {format_value(output)}"
    if against_gradients:
        yield f"nondifferentiable {format_value(against_gradients)}"
