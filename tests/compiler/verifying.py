"""A stricter stand-in for `running.verify_last`, with which the tests verify after every pass."""

import operator
from itertools import pairwise

from tinyconv.ir.graph import Network
from tinyconv.ir.verify import verify


def verify_every_stage(stages):
    for before, stage in pairwise(stages):
        # Nothing has verified the graph as built, so the first result counts even if unchanged.
        if before is stages[0] or not _is_unchanged(before.ir, stage.ir):
            verify(stage.ir)


def _is_unchanged(before, after):
    """Tells whether a pass gave back the very nodes that it took, as most do on most graphs."""
    if not (isinstance(before, Network) and isinstance(after, Network)):
        return before is after
    is_same_form = before.outputs == after.outputs and len(before.nodes) == len(after.nodes)
    return is_same_form and all(map(operator.is_, before.nodes, after.nodes))
