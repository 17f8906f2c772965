"""Gives each draw of random numbers a key of its own, by splitting one that changes.

That is the call's key or, inside a loop, a state of the loop which is split again at each step.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain

from tinyconv.frontends.builder.graph import BuildStep, Graph, Value
from tinyconv.ir import ops


def existing_key(graph: Graph) -> Value | None:
    """Returns the key that a draw would split now, unless the graph has none yet."""
    if graph._loop_keys:
        return graph._loop_keys[-1]
    keys = (node for node in graph._nodes.values() if isinstance(node.op, ops.RandomKey))
    return next((Value(graph, node) for node in keys), None)


def current_key(graph: Graph) -> Value:
    """Returns the key that a draw would split now. The first draw adds the call's key."""
    with BuildStep(graph, "random_key", None).atomically() as step:
        return existing_key(graph) or step.add(ops.RandomKey())


def new_key(graph: Graph) -> Value:
    """Returns a key that no other draw has."""
    nodes = chain(graph._enclosed.values(), graph.network.all_nodes())
    taken = (node.op.start for node in nodes if isinstance(node.op, ops.RandomBits))
    split = ops.RandomBits((), start=max(taken, default=0) + 1)
    with BuildStep(graph, "key", None).atomically() as step:
        return step.add(split, current_key(graph))


@contextmanager
def drawing_from(key: Value) -> Iterator[None]:
    """Makes the draws in a loop's body split `key`."""
    key.graph._loop_keys.append(key)
    try:
        yield
    finally:
        key.graph._loop_keys.pop()
