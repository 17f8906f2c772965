"""Words the one error that names all that keeps a module from being imported.

    the model has 3 obstacles:
    - these torch ops are not supported: median (2 calls: net.py, line 12 in 'head'; net.py, line
      15), linalg_solve (net.py, line 20; it needs _linalg_solve_ex); torch.compile(...) ...
    - the module changes norm.running_mean as it runs, ...

An op goes by the name of the torch function that the model called, which torch notes on each node
that it decomposes that call into.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from traceback import StackSummary
from typing import Any

from torch.fx import Node

from tinyconv.errors import Error, UnsupportedError
from tinyconv.frontends.pytorch.exported import op_name
from tinyconv.frontends.pytorch.frames import is_users_file
from tinyconv.torch_internals import PatchPoint, patched

NO_CONVERTER = "tinyconv has no such op"
ADVICE = 'torch.compile(model, backend="tinyconv") leaves them to torch'
PLACES_SHOWN = 3  # for each op and reason
REASONS_SHOWN = 5  # for each op


def refusal(of_nodes: Mapping[Node, Error], of_module: Sequence[Error]) -> Error:
    """Returns an error that lists the obstacles, those at nodes grouped by op and reason."""
    errors = [*of_nodes.values(), *of_module]
    lines = [*_lines(of_nodes), *map(str, of_module)]
    kind = type(errors[0]) if len({*map(type, errors)}) == 1 else UnsupportedError
    if len(lines) == 1:
        return kind(lines[0])
    count = _count_of_calls(of_nodes) + len(of_module)
    return kind("\n- ".join([f"the model has {count} obstacles:", *lines]))


def _lines(of_nodes: Mapping[Node, Error]) -> Iterator[str]:
    groups: dict[str, dict[str, list[Node]]] = defaultdict(lambda: defaultdict(list))
    # The builder starts a message with its own name for the node.
    reasons = {node: re.sub(r"^\S+ '[^']*': ", "", str(x)) for node, x in of_nodes.items()}
    for node, reason in reasons.items():
        # Names and sizes differ from node to node.
        groups[_users_name(node)][re.sub(r"(?<!\w)'.*?'|\b\d+", "", reason)].append(node)

    lacking = {name: x.pop(NO_CONVERTER) for name, x in groups.items() if NO_CONVERTER in x}
    if lacking:
        listed = ", ".join(_heading(name, x, _needs(name, x)) for name, x in lacking.items())
        yield f"these torch ops are not supported: {listed}; {ADVICE}"
    for name, by_reason in groups.items():
        alike = list(by_reason.values())
        for nodes in alike[:REASONS_SHOWN]:
            yield f"{_heading(name, nodes)}: {reasons[nodes[0]]}"
        if rest := [node for nodes in alike[REASONS_SHOWN:] for node in nodes]:
            yield f"{_heading(name, rest)}: other reasons, such as that {reasons[rest[0]]}"


def _needs(name: str, nodes: Sequence[Node]) -> str:
    """Names the ops at fault, if torch has made others of the function that the model called."""
    parts = [part for part in dict.fromkeys(map(op_name, nodes)) if part != name]
    return f"; it needs {' and '.join(parts)}" if parts else ""


def _count_of_calls(nodes: Iterable[Node]) -> int:
    """Counts the model's calls that led to some nodes, of which each may have led to several."""
    return len({(node.graph, node.meta.get("torch_fn", node), place_of(node)) for node in nodes})


def _users_name(node: Node) -> str:
    """Returns the name of the torch function whose call led to a node."""
    if node.op == "placeholder":
        return f"the input {node.name!r}"
    name = op_name(node)
    if "torch_fn" not in node.meta or "::" in name or "," in name:
        return name
    called = re.sub(r"_\d+$", "", node.meta["torch_fn"][0]).partition(".")[0]
    return {"__getitem__": "x[...]", "__setitem__": "x[...] = y"}.get(called, called)


def _heading(name: str, nodes: Sequence[Node], note: str = "") -> str:
    if nodes[0].op == "placeholder":
        return name
    places = list(dict.fromkeys(map(place_of, nodes)))
    listed = "; ".join(places[:PLACES_SHOWN])
    if len(places) > PLACES_SHOWN:
        listed += f" and {len(places) - PLACES_SHOWN} more"
    calls = _count_of_calls(nodes)
    return f"{name} ({calls} calls: {listed}{note})" if calls > 1 else f"{name} ({listed}{note})"


def noting_innermost_lines() -> AbstractContextManager[None]:
    """Makes a trace note the very line of each call, where torch notes only those of `forward`s."""
    original = PatchPoint.FILTER_FRAMES.current()

    def kept_frames(tracer: Any, frames: StackSummary) -> StackSummary:
        kept: StackSummary = original(tracer, frames)
        for frame in reversed(frames):
            if frame.name == "forward" or not kept:
                break
            if is_users_file(frame.filename):
                return StackSummary.from_list([*kept, frame])
        return kept

    return patched({PatchPoint.FILTER_FRAMES: kept_frames})


def place_of(node: Node) -> str:
    """Says where the model made a node's call, as in "model.py, line 12 in 'head.conv'"."""
    frames = re.findall(r'File "(.*?)", line (\d+)', node.meta.get("stack_trace") or "")
    lines = [f"{Path(file).name}, line {line}" for file, line in frames if is_users_file(file)]
    paths = [path for path, _ in node.meta.get("nn_module_stack", {}).values() if path]
    parts = [*lines[-1:], *(f"in {path!r}" for path in paths[-1:])]
    return " ".join(parts) or f"node {node.name!r}"
