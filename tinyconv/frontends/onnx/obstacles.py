"""Words the one error that names all that keeps a model from being imported.

The error reads:

    the model has 4 obstacles:
    - these ONNX ops are not supported: Sinh (nodes 'a', 'b'), Tan (node 'c' in Loop 'steps'); ...
    - NonZero (node 'found'): the size of its result depends on the data; ...
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tinyconv.errors import UnsupportedError

NO_CONVERTER = "tinyconv has no such op"
IF_ADVICE = "fix the input that it tests with values={name: value}"
NODES_SHOWN = 3  # for each op and reason
REASONS_SHOWN = 5  # for each op


class Obstacle(NamedTuple):
    """Says why one node, input or output of a model cannot be imported."""

    op_type: str  # or "input" or "output"
    name: str
    reason: str
    owners: tuple[tuple[str, str], ...] = ()  # the op and name of each node whose subgraph holds it


def refusal(obstacles: Sequence[Obstacle]) -> UnsupportedError:
    """Returns an error that lists the obstacles, grouped by op and reason."""
    lines = list(_lines(obstacles))
    if any(op_type == "If" for obstacle in obstacles for op_type, _ in obstacle.owners):
        lines.append(f"to import only one branch of an If, {IF_ADVICE}")
    if len(lines) == 1:
        return UnsupportedError(lines[0])
    count = f"{len(obstacles)} obstacles" if len(obstacles) > 1 else "an obstacle"
    return UnsupportedError("\n- ".join([f"the model has {count}:", *lines]))


def _lines(obstacles: Sequence[Obstacle]) -> Iterator[str]:
    groups: dict[str, dict[str, list[Obstacle]]] = defaultdict(lambda: defaultdict(list))
    for obstacle in obstacles:
        groups[obstacle.op_type][_gist(obstacle.reason)].append(obstacle)

    lacking = [group.pop(NO_CONVERTER) for group in groups.values() if NO_CONVERTER in group]
    if lacking:
        listed = ", ".join(map(_heading, lacking))
        yield f"these ONNX ops are not supported: {listed}; inputs= and outputs= can cut them out"
    for by_reason in groups.values():
        alike = list(by_reason.values())
        for group in alike[:REASONS_SHOWN]:
            yield f"{_heading(group)}: {group[0].reason}"
        if rest := [obstacle for group in alike[REASONS_SHOWN:] for obstacle in group]:
            yield f"{_heading(rest)}: other reasons, such as that {rest[0].reason}"


def _gist(reason: str) -> str:
    """Returns a reason without the names in it, which differ from node to node."""
    return re.sub(r"\['.*?'\]|(?<!\w)'.*?'", "", reason)


def _heading(group: Sequence[Obstacle]) -> str:
    """Names an op and some of its nodes, as in "Sinh (nodes 'a', 'b', 'c' and 40 more)"."""
    names = ", ".join(map(_place, group[:NODES_SHOWN]))
    if len(group) > NODES_SHOWN:
        names += f" and {len(group) - NODES_SHOWN} more"
    op_type, plural = group[0].op_type, "s" if len(group) > 1 else ""
    if op_type in ("input", "output"):
        return f"{op_type}{plural} {names}"
    return f"{op_type} (node{plural} {names})"


def _place(obstacle: Obstacle) -> str:
    if not obstacle.owners:
        return repr(obstacle.name)
    op_type, name = obstacle.owners[-1]
    return f"{obstacle.name!r} in {op_type} {name!r}"
