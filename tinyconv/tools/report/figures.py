"""The geometry of the report's pictures, in pixels. `templates/figures.html` draws them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any

from tinyconv.frontends.builder.graph import Graph
from tinyconv.ir import ops
from tinyconv.ir.loops import Module
from tinyconv.ir.text.printing import format_name
from tinyconv.passes.loop.memory import lifetimes
from tinyconv.tools.analysis.costs import nodes_by_layer
from tinyconv.tools.analysis.profiling import KernelProfile, Profile
from tinyconv.tools.display.results import names, scaled, sizes

ROW, LANE = 22, 14
PLOT_WIDTH, PLOT_HEIGHT = 860, 340
MOST_LABELS, LABEL_WIDTH, LETTER_WIDTH = 6, 230, 8

Figure = dict[str, Any]


@dataclass(frozen=True)
class _Vertex:
    key: str
    sources: Sequence[str]
    title: str
    detail: str
    kind: str  # a class in the style sheet
    share: float = 0.0


def _lanes(vertices: Sequence[_Vertex]) -> Figure:
    """A row for each vertex, in order. A value keeps a lane of its own until its last reader."""
    last_read = {source: row for row, v in enumerate(vertices) for source in v.sources}
    busy_until: list[int] = []
    places: dict[str, tuple[int, int]] = {}
    rows, edges = [], []
    for row, vertex in enumerate(vertices):
        lane = next((n for n, until in enumerate(busy_until) if until <= row), len(busy_until))
        busy_until[lane : lane + 1] = [last_read.get(vertex.key, row)]
        x, y = places[vertex.key] = LANE * (lane + 1), ROW * row + ROW // 2
        for x0, y0 in (places[source] for source in vertex.sources if source in places):
            edges.append(f"M{x0} {y0}V{y - ROW}C{x0} {y - ROW // 3} {x} {y - ROW // 2} {x} {y}")
        rows.append({"x": x, "y": y, "vertex": vertex})
    left = LANE * (len(busy_until) + 1)
    longest = max((len(v.title) + len(v.detail) for v in vertices), default=0)
    size = {"width": left + 8 * longest + 24, "height": ROW * len(rows)}
    return {"rows": rows, "edges": edges, "left": left, **size}


def layer_graph(graph: Graph) -> Figure:
    network, vertices = graph.network, []
    for layer, nodes in nodes_by_layer(network).items():
        read = (operand.layer for node in nodes for operand in network.operands(node))
        sources = [source for source in dict.fromkeys(read) if source != layer]
        weighted = ops.Conv, ops.ConvTranspose, ops.Linear, ops.Matmul
        kind = "product" if any(isinstance(node.op, weighted) for node in nodes) else "other"
        kind = "input" if isinstance(nodes[0].op, ops.Input) else kind
        detail = f"{graph.kinds[layer]} {sizes(nodes[-1].type.shape)}"
        vertices.append(_Vertex(layer, sources, format_name(layer), detail, kind))
    return _lanes(vertices)


def kernel_graph(graph: Graph, module: Module, kernels: Sequence[KernelProfile]) -> Figure:
    vertices = [_Vertex(p.name, (), format_name(p.name), "input", "input") for p in graph.inputs]
    writers = {name: call.results[-1] for call in module.calls for name in call.results}
    for call, kernel in zip(module.calls, kernels, strict=True):
        *_, result = call.results
        sources = [writers.get(name, name) for name in call.arguments[: -call.result_count]]
        kind = "product" if kernel.multiply_adds else "other"
        vertices.append(
            _Vertex(result, sources, call.kernel, names(call.layers), kind, kernel.share)
        )
    return _lanes(vertices)


def roofline(profile: Profile) -> Figure | None:
    """Rate against arithmetic intensity, on logarithmic axes, for the kernels that multiply."""
    kernels, roofs = [kernel for kernel in profile.kernels if kernel.gflops], profile.roofs
    if not kernels:
        return None
    points = [(2 * kernel.multiply_adds / kernel.bytes, kernel.gflops) for kernel in kernels]
    peaks = {"peak": roofs.flops, "tensor cores": profile.tensor_flops}
    flops = max(filter(None, peaks.values()))
    peak, fastest = flops / 1e9, max(roofs.memory_bytes, roofs.cache_bytes or 0)
    rates = {"memory": roofs.memory_bytes, "second cache": roofs.cache_bytes}
    ridges = {name: flops / rate for name, rate in rates.items() if rate}

    def decades(values: Sequence[float]) -> range:
        low, high = math.log10(min(values) / 1.5), math.log10(max(values) * 1.3)
        return range(math.floor(low), math.ceil(high) + 1)

    across = decades([*(x for x, _ in points), *ridges.values(), roofs.flops / fastest])
    up = decades([*(y for _, y in points), peak, roofs.flops / 1e9])

    def at(x: float, y: float) -> tuple[float, float]:
        right = (math.log10(x) - across[0]) / (len(across) - 1)
        high = (math.log10(y) - up[0]) / (len(up) - 1)
        return round(PLOT_WIDTH * right, 1), round(PLOT_HEIGHT * (1 - high), 1)

    slopes = []
    for name, ridge in ridges.items():
        start = max(10.0 ** across[0], ridge * 10.0 ** up[0] / peak)
        label = f"{name}, {scaled(flops / ridge, 'B/s')}"
        slopes.append((at(start, peak * start / ridge), at(ridge, peak), label))
    rise = PLOT_HEIGHT / (len(up) - 1) / (PLOT_WIDTH / (len(across) - 1))
    return {
        "x_ticks": [(at(10.0**n, 1)[0], f"{10.0**n:g}") for n in across],
        "y_ticks": [(at(1, 10.0**n)[1], f"{10.0**n:g}") for n in up],
        "slopes": slopes,
        "angle": round(math.degrees(math.atan(rise)), 1),
        "peaks": [
            (at(rate / fastest, rate / 1e9), f"{name}, {scaled(rate, 'FLOP/s')}")
            for name, rate in peaks.items()
            if rate
        ],
        "dots": (dots := [(at(*point), k) for point, k in zip(points, kernels, strict=True)]),
        "labels": _labels(dots),
    }


def _labels(dots: Sequence[tuple[tuple[float, float], KernelProfile]]) -> list[tuple[Any, ...]]:
    """The slowest kernels' names, each on the first free line under its dot."""
    placed: list[tuple[Any, ...]] = []
    for (x, y), kernel in sorted(dots, key=lambda dot: -dot[1].share):
        if len(placed) < MOST_LABELS and all(kernel.name != own[-1] for own in placed):
            rivals = [own[2] for own in placed if abs(own[0] - x) < LABEL_WIDTH]
            lines = (y + 28 + 17 * step for step in count())
            line = next(at for at in lines if all(abs(at - other) >= 16 for other in rivals))
            placed += [(x, y, line, kernel.name)] * (line < PLOT_HEIGHT)
    return placed


def _round_ticks(end: float) -> range:
    """At most six, at multiples of 1, 2 or 5 times a power of ten."""
    steps = (digit * 10**power for power in count() for digit in (1, 2, 5))
    return range(0, int(end) + 1, next(step for step in steps if end < 6 * step))


def memory_plan(module: Module) -> Figure | None:
    """A box for each value in the arena: as wide as its life, and as tall as its bytes."""
    if not module.value_bytes:
        return None
    step, byte = PLOT_WIDTH / len(module.calls), PLOT_HEIGHT / module.value_bytes
    boxes = []
    for name, life in lifetimes(module).items():
        slot = module.slots[name]
        top = PLOT_HEIGHT - byte * (slot.position + slot.buffer.bytes)
        frame = step * life.start, top, step * len(life), byte * slot.buffer.bytes
        label = f"{format_name(name)}: {scaled(slot.buffer.bytes, 'B')} at {slot.position:,}"
        fits = frame[3] > 16 and frame[2] > LETTER_WIDTH * (len(short := format_name(name)) + 1)
        boxes.append((*(round(side, 1) for side in frame), label, short if fits else ""))
    every = math.ceil(len(module.calls) / 16)
    return {
        "x_ticks": [(step * (n + 0.5), n + 1) for n in range(0, len(module.calls), every)],
        "y_ticks": [
            (PLOT_HEIGHT - byte * n, scaled(n, "B")) for n in _round_ticks(module.value_bytes)
        ],
        "boxes": boxes,
    }
