"""Follows one call of a program through its branches and loops.

A node or a kernel in a loop runs many times, and one in a branch perhaps never. So the tools speak
of its *runs*, each of which has late sizes and a value of its own.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, cast

from tinyconv.compiler.core import Compiled
from tinyconv.ir.binding import bind, names_in
from tinyconv.ir.evaluate import Array
from tinyconv.ir.graph import Network, Node
from tinyconv.ir.module import Call, Module, expected_calls
from tinyconv.ir.ops import Input
from tinyconv.runtime.backend import KernelRun

MOST_TRACED_RUNS = 256  # of one value

Run = tuple[str, int]
"""The name of a value, and how many times it has been computed before."""

RunSizes = tuple[tuple[str, int], ...]


class ValueLog(dict[Run, Any]):
    """Holds the values of a call in the order of their making. It leaves out a long loop's end."""

    def __init__(self, most_runs: float = MOST_TRACED_RUNS) -> None:
        self._runs: Counter[str] = Counter()
        self._most_runs = most_runs

    def next_run(self, name: str) -> Run:
        self._runs[name] += 1
        return name, self._runs[name] - 1

    def add(self, name: str, value: Any) -> None:
        if (run := self.next_run(name))[1] < self._most_runs:
            self[run] = value

    def watch(self, node: Node, value: Any) -> None:
        """Adds what an `Interpreter` reports, unless a region is only handed it."""
        if not isinstance(node.op, Input):
            self.add(node.name, value)


class KernelSource(NamedTuple):
    """The nodes that a call of a kernel computes, with the graph or the region that has them."""

    network: Network
    members: Sequence[Node]


def kernel_sources(program: Compiled) -> dict[str, KernelSource]:
    """Maps the last result of each call to its nodes. A slot's name is not always its node's."""

    def in_order(network: Network) -> Iterator[KernelSource]:
        for node in network.nodes:
            for region in node.regions:
                yield from in_order(region.network)
            if node.kernel == node.name and node.type.size and not node.op.is_control:
                yield KernelSource(network, network.kernels[node.name])

    calls = cast(Module, program.ir("lower_to_loops")).calls
    pairs = zip(calls, in_order(program.last_graph), strict=True)
    return {call.results[-1]: source for call, source in pairs}


class Workload(NamedTuple):
    """Says how often each of a module's calls runs, and at which sizes."""

    runs: Sequence[Counter[RunSizes]]
    sizes: dict[str, int]  # the given ones, and the greatest value that each late one has


def workload(program: Compiled, inputs: Sequence[Array]) -> Workload:
    """Follows a call. Where the code cannot run, it takes every branch, at the size hints."""
    module, given = program.module, program.shape_function.typical | program.sizes_of(inputs)
    hints = {symbol.name: symbol.typical for symbol in module.late_sizes} | given
    sources = kernel_sources(program)

    def needed(call: Call) -> list[str]:
        network, members = sources[call.results[-1]]
        nodes = (*members, *(x.type for node in members for x in network.operands(node)))
        buffers = tuple(module.slots[name].buffer for name in call.arguments)
        return sorted(names_in((nodes, buffers)) & hints.keys()) if hints else []

    names = list(map(needed, module.calls))
    runs: list[Counter[RunSizes]] = [Counter() for _ in module.calls]
    greatest: dict[str, int] = {}

    def count(number: int, sizes: Mapping[str, int], times: int = 1) -> None:
        own = tuple((name, sizes.get(name, hints[name])) for name in names[number])
        runs[number][own] += times
        greatest.update((name, max(size, greatest.get(name, 0))) for name, size in own)

    def watch(run: KernelRun) -> None:
        count(run.call, {**given, **run.sizes})

    if module.is_straight or not program.backend.is_runnable:
        for number, (_, times) in enumerate(expected_calls(bind(module.steps, given))):
            count(number, hints, times)
    else:
        program.backend.watch_kernels(module, program.with_key(inputs), watch)
    return Workload(runs, hints | greatest)
