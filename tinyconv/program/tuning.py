"""`tune`: times the planner's runners-up inside the network, where weights are cold.

A round compiles one program in which every layer tries its next candidate, and times that in turn
with the program before. What wins must then win again as a whole, against the planner's program.
"""

from __future__ import annotations

import sys
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, cast

import numpy as np

from tinyconv.compiler.choices import Choices, describe_setting, signatures
from tinyconv.compiler.core import Compiled
from tinyconv.errors import GraphError, UnsupportedError
from tinyconv.frontends import arguments
from tinyconv.frontends.builder.graph import Graph
from tinyconv.ir.evaluate import Array
from tinyconv.ir.graph import Network
from tinyconv.ir.target import Cpu
from tinyconv.ir.tiling import RowTiling, Steps
from tinyconv.passes.choice import Convolution, ranked_algorithms
from tinyconv.passes.cpu.tiles import ranked_tilings
from tinyconv.passes.gpu.plan import ranked_gpu_tilings
from tinyconv.passes.graph.fusion import is_reduction
from tinyconv.passes.steering import Decision
from tinyconv.program import compile

ROUNDS = {"algorithm": 2, "tiling": 16}
LEAST_LAYER_GAIN, LEAST_GAIN = 1.03, 1.01  # less is noise
ROUND_SECONDS, LEAST_TURNS, CONFIRMING = 0.7, 8, 0.1  # the last is a share of the time

Picks = dict[str, list[Decision]]  # by layer
Trial = tuple[Compiled, Picks]


def _before(program: Compiled, stage: str) -> Network:
    return cast(Network, program.ir(program.stage_before(stage)))


def _algorithms(program: Compiled) -> Iterator[tuple[str, list[Decision]]]:
    """Each layer with its untried candidates, the most promising first."""
    network = _before(program, "plan_transposed")
    for node in network.nodes:
        if isinstance(node.op, Convolution):
            titles = list(ranked_algorithms(network, node, program.setting))[1:]
            yield node.layer, [("algorithm", node.name, title) for title in titles]


def _tilings(program: Compiled) -> Iterator[tuple[str, list[Decision]]]:
    """Layers that are fused in bands have been tiled together, and are left so."""
    network, target, last = _before(program, "plan_tiles"), program.target, program.last_graph
    fused = {
        layer
        for n in last.nodes
        if n.banded
        for x in last.kernels[n.kernel or ""]
        for layer in x.layers
    }
    for node in filter(is_reduction, network.nodes):
        if node.layer not in fused and not isinstance(node.tiling, RowTiling | Steps):
            if isinstance(target, Cpu):
                texts = list(ranked_tilings(network, node, target))
            else:
                texts = list(ranked_gpu_tilings(network, node, target))
            yield node.layer, [("tiling", node.name, text) for text in texts[1:]]


def _in_turn(programs: Sequence[Compiled], inputs: Sequence[Array], seconds: float) -> list[Array]:
    """For each program, a row for each turn: its kernels' seconds, and then a whole call's."""
    rows, end = [list[list[float]]() for _ in programs], time.perf_counter() + seconds
    while time.perf_counter() < end or len(rows[0]) <= LEAST_TURNS:
        for program, own in list(zip(programs, rows, strict=True))[:: 1 - len(rows[0]) % 2 * 2]:
            kernels, whole = program.backend.time_kernels(inputs)
            own.append([*kernels, whole])
    return [np.array(own[1:]) for own in rows]  # the first turn pays for its pages


def _share(program: Compiled, times: Array, layer: str) -> tuple[set[str], Array]:
    """The layers of the kernels that compute this one, and those kernels' time in each turn."""
    calls = {n: call for n, call in enumerate(program.module.calls) if layer in call.layers}
    layers = {name for call in calls.values() for name in call.layers}
    return layers, times[:, list(calls)].sum(axis=1)


def _gain(old: Array, new: Array) -> float:
    """In the median turn, if there is one in two turns of three."""
    return float(np.median(old / new)) if np.mean(old > new) >= 2 / 3 else 1.0


def _gains(base: Compiled, rival: Compiled, layers: Picks) -> dict[str, float]:
    old, new = _in_turn((base, rival), base.sample_inputs(), ROUND_SECONDS)
    shares = ((name, *_share(base, old, name), *_share(rival, new, name)) for name in layers)
    return {name: _gain(x, y) for name, before, x, after, y in shares if before == after}


def _search(build: Callable[[Picks], Compiled], base: Compiled, left: Callable[[], float]) -> Trial:
    """Algorithms first, and then the tilings of those. `left` gives the seconds that remain."""
    picks, cost = Picks(), 0.0
    for kind, candidates in (("algorithm", _algorithms), ("tiling", _tilings)):
        waiting = dict(candidates(base)) if left() > 2 * cost else {}
        won, best = Picks(), dict[str, float]()
        for turn in range(ROUNDS[kind]):
            tried = {n: [*picks.get(n, ()), own[turn]] for n, own in waiting.items() if own[turn:]}
            if not tried or (start := left()) <= 2 * cost:
                break
            for layer, gain in _gains(base, build(picks | tried), tried).items():
                if gain > best.get(layer, LEAST_LAYER_GAIN):
                    won[layer], best[layer] = tried[layer], gain
            cost = start - left()
        base = build(picks := picks | won) if won else base
    return base, picks


def tune(graph: Graph, seconds: float = 60, **options: Any) -> Choices:
    """Time other algorithms and tilings here for about `seconds`. `options` are `compile`'s."""
    from rich.console import Console
    from rich.progress import Progress

    seconds, start = arguments.real("seconds", seconds), time.perf_counter()
    if not 0 < seconds < float("inf") or "choices" in options:
        raise GraphError("tune takes a positive number of seconds, and no choices")
    if not isinstance(graph, Graph):
        raise GraphError(f"got {type(graph).__name__}; give a Graph")
    first = compile(graph, **options)
    if first.options.emulate:
        raise UnsupportedError("an emulated program cannot be timed; tune on a device")
    first.backend.time_kernels(first.sample_inputs())
    none, known = Choices(describe_setting(first.setting)), signatures(first.graph.network)

    def choices_of(picks: Picks) -> Choices:
        layers: dict[str, Any] = {name: {"signature": known.get(name)} for name in picks}
        for name, (kind, node, text) in ((n, pick) for n in picks for pick in picks[n]):
            layers[name].setdefault(kind, {})[node] = text
        return replace(none, layers=layers)

    def build(picks: Picks) -> Compiled:
        # A tiling may stop fitting when a neighbour changes. The last check sees what that costs.
        with warnings.catch_warnings(action="ignore"):
            return compile(graph, choices=choices_of(picks), **options)

    # It is drawn between rounds, since a thread that drew it would disturb the timing.
    is_hidden = not sys.stderr.isatty() and "ipykernel" not in sys.modules
    with Progress(console=Console(stderr=True), auto_refresh=False, disable=is_hidden) as bar:
        task = bar.add_task("tuning", total=seconds)

        def left() -> float:
            bar.update(task, completed=(spent := time.perf_counter() - start), refresh=True)
            return seconds * (1 - CONFIRMING) - spent

        best, picks = _search(build, first, left)
        if picks:
            turns = _in_turn((first, best), first.sample_inputs(), min(seconds * CONFIRMING, 6))
            old, new = (times[:, -1] for times in turns)
        bar.update(task, completed=seconds, refresh=True)
    gain = _gain(old, new) if picks else 1.0
    return replace(choices_of(picks), speedup=gain) if gain > LEAST_GAIN else none
