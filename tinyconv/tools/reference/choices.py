"""Finds a graph's discrete choices, and lets one run of the reference repeat those of another.

Two runs that round differently may keep different boxes, or take different branches. Their values
can be compared only if the second makes the choices that the first made.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from torch import Tensor

from tinyconv.ir.dtypes import FLOATS
from tinyconv.ir.graph import Network, Node
from tinyconv.tools.runs import ValueLog

NodeFunction = Callable[[Node, list[Tensor]], Tensor]

STEP_FUNCTIONS = ("floor", "ceil", "round", "trunc", "sign")


def _is_discrete(node: Node) -> bool:
    """Leaves out quantising, for which the bounds allow as for any rounding."""
    has_steps = node.type.dtype not in FLOATS or node.op.label in STEP_FUNCTIONS
    return has_steps and node.op.label != "quantize_linear"


def makes_a_choice(node: Node, operands: Sequence[Tensor]) -> bool:
    """Tells whether the least change in a float operand can change a node's result by a step."""
    return _is_discrete(node) and any(x.is_floating_point() for x in operands)


def has_choices(network: Network) -> bool:
    flat = network.flattened
    discrete = (node for node in flat.nodes if _is_discrete(node) and not node.op.is_control)
    return any(x.type.dtype in FLOATS for node in discrete for x in flat.operands(node))


class PinnedChoices:
    """Records the choices of a first run, for a second.

    In a graph with no control flow nothing is pinned, since there no choice can change a shape.
    """

    def __init__(self, network: Network) -> None:
        self._is_needed = any(node.op.is_control for node in network.nodes)
        self._made = ValueLog(math.inf)

    def recording(self, apply: NodeFunction) -> NodeFunction:
        def record(node: Node, operands: list[Tensor]) -> Tensor:
            result = apply(node, operands)
            if self._is_needed and makes_a_choice(node, operands):
                self._made.add(node.name, result)
            return result

        return record

    def repeating(self, apply: NodeFunction) -> NodeFunction:
        runs = ValueLog()

        def repeat(node: Node, operands: list[Tensor]) -> Tensor:
            made = self._made.get(runs.next_run(node.name))
            return apply(node, operands) if made is None else made

        return repeat
