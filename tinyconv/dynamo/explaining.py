"""Keeps a record of each graph that Dynamo has handed over, and shows them in `tc.explain()`."""

from __future__ import annotations

import os
import time
from collections import Counter, deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from types import CodeType
from typing import TYPE_CHECKING

from tinyconv import torch_internals

if TYPE_CHECKING:
    from tinyconv.dynamo.plans import PlanSummary

MOST_RECORDS = 4096  # A further one takes the place of the oldest.
# This says where a plan came from, for each origin that `choosing` names.
ORIGINS = {
    "compiled": "compiled",
    "cached": "from the cache",
    "shared": "from another graph",
}


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


@dataclass
class GraphRecord:
    """Says what has become of one graph."""

    function: str  # with its file and line
    trains: bool
    # These count the graph's plans by their origin, and describe the latest.
    plans: Counter[str] = field(default_factory=Counter)
    programs: int = 0
    compiled_ops: int = 0
    is_general: bool = False  # whether it serves other sizes too
    why_fixed: str = ""  # why a plan could not, although Dynamo has made a size dynamic
    ops_in_torch: list[str] = field(default_factory=list)  # for each kind of op, why
    refusals: dict[str, None] = field(default_factory=dict)  # why whole calls ran in torch
    seconds: float = 0  # to record, compile and load
    repacks: int = 0  # for weights that had changed
    repack_seconds: float = 0
    _is_searching: bool = field(default=False, repr=False)

    def add_plan(self, summary: PlanSummary, origin: str, is_general: bool) -> None:
        self.plans[origin] += 1
        self.programs, self.compiled_ops = summary.programs, summary.compiled_ops
        self.is_general, self.ops_in_torch = is_general, list(summary.refusals)
        if summary.small_ops:
            small = _counted(summary.small_ops, "op")
            self.ops_in_torch.append(f"{small} in pieces that are too small to repay compiling")

    @contextmanager
    def searching(self) -> Iterator[None]:
        """Counts the block's time as that of compiling."""
        start, self._is_searching = time.perf_counter(), True
        try:
            yield
        finally:
            self._is_searching = False
            self.seconds += time.perf_counter() - start

    @contextmanager
    def packing(self) -> Iterator[None]:
        """Counts the block as a repack, unless it is part of a search."""
        start = time.perf_counter()
        yield
        if not self._is_searching:
            self.repacks += 1
            self.repack_seconds += time.perf_counter() - start

    def __str__(self) -> str:
        lines = [f"{self.function}, {'training' if self.trains else 'inference'}"]
        if self.programs:
            ops, programs = _counted(self.compiled_ops, "op"), _counted(self.programs, "program")
            sizes = "dynamic" if self.is_general else "fixed"
            origins = ", ".join(f"{n} {ORIGINS[origin]}" for origin, n in self.plans.items())
            lines.append(f"{ops} in {programs}, at {sizes} sizes")
            lines.append(f"plans: {origins}; {self.seconds:.2f} s")
        if self.why_fixed:
            lines.append(f"a new size needs a new plan: {self.why_fixed}")
        if self.repacks:
            repacks = _counted(self.repacks, "time")
            lines.append(f"changed weights were packed {repacks}; {self.repack_seconds:.2f} s")
        lines += [f"in torch: {why}" for why in self.ops_in_torch]
        lines += [f"in torch as a whole: {why}" for why in self.refusals]
        return "\n    ".join(lines)


_records: deque[GraphRecord] = deque(maxlen=MOST_RECORDS)
_untraced: deque[str] = deque(maxlen=MOST_RECORDS)


def _name_of(code: CodeType) -> str:
    name = code.co_name.removeprefix("torch_dynamo_resume_in_")
    return f"{name} ({os.path.basename(code.co_filename)}, line {code.co_firstlineno})"


def new_record(trains: bool = False) -> GraphRecord:
    """Starts the record of the graph that Dynamo is compiling."""
    code = torch_internals.traced_function()
    _records.append(record := GraphRecord(_name_of(code) if code else "a graph", trains))
    return record


def note_untraced(code: CodeType) -> None:
    """Records that `screening` has kept a function from Dynamo."""
    _untraced.append(_name_of(code))


def forget_records() -> None:
    _records.clear()
    _untraced.clear()


@dataclass(frozen=True, repr=False)
class Explanation:
    """Says what `torch.compile` has done with this backend. Print it, or read its fields."""

    graphs: list[GraphRecord]
    dynamo_seconds: float  # that Dynamo itself has spent on tracing, for any backend
    untraced: list[str]  # the functions that have run as they are, for leading to no layer

    @property
    def seconds(self) -> float:
        """The time that tinyconv has spent on recording, compiling, loading and packing."""
        return sum(graph.seconds + graph.repack_seconds for graph in self.graphs)

    def __repr__(self) -> str:
        if not self.graphs:
            return "No graph has reached tinyconv. A compiled model sends one at its first call."
        compiled = sum(bool(graph.programs) for graph in self.graphs)
        total = (
            f"Compiled {compiled} of {_counted(len(self.graphs), 'graph')}. That cost "
            f"{self.seconds:.2f} s in tinyconv, and {self.dynamo_seconds:.2f} s in Dynamo."
        )
        # A function that Dynamo has traced again and again for nothing is listed once.
        texts = Counter(map(str, sorted(self.graphs, key=lambda graph: not graph.programs)))
        listed = [text if n == 1 else f"{n} times: {text}" for text, n in texts.items()]
        if self.untraced:
            heading = "Not traced, since they lead to no layer and no large tensor:"
            listed.append("\n    ".join([heading, *self.untraced]))
        return "\n".join([total, *listed])


def explain() -> Explanation:
    """Returns a copy of the records as they stand."""
    graphs = [
        replace(graph, plans=graph.plans.copy(), refusals=graph.refusals.copy())
        for graph in _records.copy()
    ]
    untraced = list(dict.fromkeys(_untraced.copy()))
    return Explanation(graphs, torch_internals.seconds_in_dynamo(), untraced)
