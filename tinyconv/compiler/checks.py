"""Refuses, before any pass runs, a graph that cannot fit in memory or that reads out of bounds."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate

from tinyconv.errors import GraphError
from tinyconv.ir import ops
from tinyconv.ir.binding import at_size_hints, bind
from tinyconv.ir.bounds import check_formula
from tinyconv.ir.graph import Network, Node
from tinyconv.ir.target import Cpu, Target
from tinyconv.passes.choice import Convolution
from tinyconv.passes.graph.rewriter import eliminate_dead_code
from tinyconv.runtime.quotas import check_fits

# Returns some sets of values for the dynamic sizes, at each of which a formula is checked.
SampleSizes = Callable[[], Sequence[Mapping[str, int]]]


def check_memory(network: Network, target: Target) -> None:
    """Raises LimitError if no memory plan could fit a graph of static shapes in the host's memory.

    This is only a quick lower bound. The back end checks the real plan before it allocates.
    """
    if not isinstance(target, Cpu) or network.is_dynamic:
        return
    largest = max(network.nodes, key=lambda node: node.type.bytes)
    check_fits(f"{largest.name!r}, of shape {largest.type.shape},", largest.type.bytes)
    check_fits("the program", _least_peak_bytes(eliminate_dead_code(network)))


def _least_peak_bytes(network: Network) -> int:
    """Returns the most bytes that are live at once, of values that no fusion could remove."""
    step_of = {node.name: step for step, node in enumerate(network.nodes)}
    growth = [0] * (len(step_of) + 1)  # of the live bytes, at each step
    for node in network.nodes:
        readers = network.readers(node)
        if node.name in network.results or isinstance(node.op, ops.Input):
            growth[0] += node.type.bytes
        elif len(readers) > 1 and any(isinstance(reader.op, Convolution) for reader in readers):
            # Nothing fuses with a value that a convolution shares with another reader.
            last_read = max(step_of[reader.name] for reader in readers)
            growth[step_of[node.name]] += node.type.bytes
            growth[last_read] -= node.type.bytes
    return max(accumulate(growth))


def check_user_ops(network: Network, samples: SampleSizes) -> None:
    """Raises GraphError if a formula that the user wrote, in Python or as text, reads outside."""
    for node in network.nodes:
        for region in node.regions:
            check_user_ops(region.network, samples)
        if not node.op.is_built_in or type(node.op) is ops.Compute:
            check_reads(network, node, samples)


def check_reads(network: Network, node: Node, samples: SampleSizes) -> None:
    """Raises GraphError if a node's formula can read outside its operands at any sample sizes."""
    if not node.op.has_formula or not node.type.size:
        return
    names = node.op.operand_names(len(node.inputs))
    operands = tuple(
        operand.type.logical(name)
        for operand, name in zip(network.operands(node), names, strict=False)
    )
    try:
        formula = network.formula(node)
        for sizes in samples():
            # The samples leave out the late sizes.
            check_formula(*at_size_hints(bind((formula, operands, node.type.shape), sizes)))
    except (TypeError, ValueError, LookupError) as error:
        raise GraphError(f"{node.op.label} {node.name!r}: {error}") from error
