"""`tc.tune`: times the planner's runners-up on this machine, and keeps those that are faster.

Each trial is a schedule for each layer, such as `select("conv").auto(algorithm="direct")`. A round
compiles the network with every layer's next candidate, and times its kernels in turn with those of
the best program so far. Algorithms are settled first, and then the tilings of those.
"""

from __future__ import annotations

import math
import sys
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, cast

import numpy as np

from tinyconv.compiler.choices import Choices, describe_setting
from tinyconv.compiler.core import Compiled
from tinyconv.errors import GraphError, UnsupportedError
from tinyconv.frontends import arguments
from tinyconv.frontends.builder.graph import Graph
from tinyconv.ir.evaluate import Array
from tinyconv.ir.graph import Network, Node
from tinyconv.ir.target import Cpu
from tinyconv.passes.choice import Convolution, ranked_algorithms
from tinyconv.passes.cpu.tiles import ranked_tilings
from tinyconv.passes.gpu.plan import ranked_gpu_tilings
from tinyconv.passes.graph.queries import is_reduction
from tinyconv.passes.loop.schedule import Schedule
from tinyconv.program.compiling import compile

ROUNDS = {"algorithm": 2, "tiling": 16}
LEAST_LAYER_GAIN, LEAST_GAIN = 1.03, 1.01  # less is noise
ROUND_SECONDS, LEAST_TURNS = 0.7, 8
CONFIRMING_SHARE, MOST_CONFIRMING_SECONDS = 0.1, 6  # for timing the whole call at the end

Picks = dict[str, Schedule]  # by layer
Candidates = Iterator[tuple[str, list[Schedule]]]  # each layer's, the most promising first


def _nodes_before(program: Compiled, stage: str) -> Iterator[tuple[Network, Node]]:
    """Yields each node that a pass is given, with the graph or the region that has it."""
    graph = cast(Network, program.ir(program.stage_before(stage)))
    return ((network, node) for network in graph.all_networks() for node in network.nodes)


def _algorithms(program: Compiled) -> Candidates:
    """Yields the algorithms that the planner priced and passed over."""
    for network, node in _nodes_before(program, "plan_transposed"):
        if isinstance(node.op, Convolution):
            titles = list(ranked_algorithms(network, node, program.setting))[1:]
            yield node.layer, [Schedule().select(node.name).auto(title) for title in titles]


def _tilings(program: Compiled) -> Candidates:
    """Yields the tilings that it passed over. Layers that it fused depth first stay as they are."""
    target = program.target
    fused = set()
    for members in program.last_graph.flattened.kernels.values():
        if any(node.is_fused_tile for node in members):
            fused |= {layer for node in members for layer in node.layers}
    for network, node in _nodes_before(program, "plan_tiles"):
        if is_reduction(node) and not node.tiling and node.layer not in fused:
            if isinstance(target, Cpu):
                titles = list(ranked_tilings(network, node, target))[1:]
            else:
                titles = list(ranked_gpu_tilings(network, node, target))[1:]
            yield node.layer, [Schedule().select(node.name).auto(tiling=t) for t in titles]


def _in_turn(programs: Sequence[Compiled], inputs: Sequence[Array], seconds: float) -> list[Array]:
    """Times programs in turns. Each gets a row a turn: its kernels, and then a whole call."""
    rows: list[list[list[float]]] = [[] for _ in programs]
    turn, end = list(zip(programs, rows, strict=True)), time.perf_counter() + seconds
    while time.perf_counter() < end or len(rows[0]) <= LEAST_TURNS:
        for program, own in turn:
            kernels, whole = program.backend.time_kernels(program.with_key(inputs))
            own.append([*kernels, whole])
        turn.reverse()  # Neither program always runs in the other's wake.
    return [np.array(own[1:]) for own in rows]  # The first turn pays for its pages.


def _layer_times(program: Compiled, times: Array, layer: str) -> tuple[set[str], Array]:
    """Returns the layers of the kernels that compute this one, and their time in each turn."""
    calls = {n: call for n, call in enumerate(program.module.calls) if layer in call.layers}
    layers = {name for call in calls.values() for name in call.layers}
    return layers, times[:, list(calls)].sum(axis=1)


def _gain(old: Array, new: Array) -> float:
    """Returns the speed-up in the median turn, if there is one in two turns of three."""
    return float(np.median(old / new)) if np.mean(old > new) >= 2 / 3 else 1.0


def _gains(base: Compiled, rival: Compiled, layers: Picks) -> dict[str, float]:
    """Measures each layer's speed-up, unless its kernels now hold other layers than before."""
    old, new = _in_turn((base, rival), base.sample_inputs(), ROUND_SECONDS)
    gains = {}
    for layer in layers:
        old_layers, old_times = _layer_times(base, old, layer)
        new_layers, new_times = _layer_times(rival, new, layer)
        if old_layers == new_layers:
            gains[layer] = _gain(old_times, new_times)
    return gains


def _search(
    build: Callable[[Picks], Compiled], base: Compiled, seconds_left: Callable[[], float]
) -> tuple[Compiled, Picks]:
    """Returns the best program that the rounds find, and its schedules."""
    picks: Picks = {}
    round_seconds = 0.0
    for kind, candidates in (("algorithm", _algorithms), ("tiling", _tilings)):
        waiting = dict(candidates(base)) if seconds_left() > 2 * round_seconds else {}
        winners: Picks = {}
        best_gains: dict[str, float] = {}
        for number in range(ROUNDS[kind]):
            trial = {
                layer: Schedule(picks.get(layer, Schedule()).steps + own[number].steps)
                for layer, own in waiting.items()
                if number < len(own)
            }
            start = seconds_left()
            if not trial or start <= 2 * round_seconds:
                break
            for layer, gain in _gains(base, build(picks | trial), trial).items():
                if gain > best_gains.get(layer, LEAST_LAYER_GAIN):
                    winners[layer], best_gains[layer] = trial[layer], gain
            round_seconds = start - seconds_left()
        if winners:
            picks |= winners
            base = build(picks)
    return base, picks


def tune(graph: Graph, seconds: float = 60, **options: Any) -> Choices:
    """Times other algorithms and tilings here for about `seconds`. `options` are `compile`'s."""
    from rich.console import Console
    from rich.progress import Progress

    seconds, start = arguments.real("seconds", seconds), time.perf_counter()
    if not 0 < seconds < math.inf or "choices" in options:
        raise GraphError("tune takes a positive number of seconds, and no choices")
    if not isinstance(graph, Graph):
        raise GraphError(f"got {type(graph).__name__}; give a Graph")
    first = compile(graph, **options)
    if first.options.emulate:
        raise UnsupportedError("an emulated program cannot be timed; tune on a device")
    first.backend.time_kernels(first.with_key(first.sample_inputs()))
    target = describe_setting(first.setting)

    def build(picks: Picks) -> Compiled:
        # A tiling may stop fitting when a neighbour changes. The last check sees what that costs.
        with warnings.catch_warnings(action="ignore"):
            return compile(graph, choices=Choices.of(target, first.graph.network, picks), **options)

    # The bar is drawn between rounds, since a thread that drew it would disturb the timing.
    is_hidden = not sys.stderr.isatty() and "ipykernel" not in sys.modules
    with Progress(console=Console(stderr=True), auto_refresh=False, disable=is_hidden) as bar:
        task = bar.add_task("tuning", total=seconds)

        def seconds_left() -> float:
            spent = time.perf_counter() - start
            bar.update(task, completed=spent, refresh=True)
            return seconds * (1 - CONFIRMING_SHARE) - spent

        best, picks = _search(build, first, seconds_left)
        gain = 1.0
        if picks:
            confirming = min(seconds * CONFIRMING_SHARE, MOST_CONFIRMING_SECONDS)
            old, new = _in_turn((first, best), first.sample_inputs(), confirming)
            gain = _gain(old[:, -1], new[:, -1])
        bar.update(task, completed=seconds, refresh=True)
    if gain <= LEAST_GAIN:
        return Choices(target)
    return replace(Choices.of(target, first.graph.network, picks), speedup=gain)
