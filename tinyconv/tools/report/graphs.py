"""Lays out the report's graphs of layers and of kernels, in the manner of `git log --graph`.

Each vertex has a row. Its value runs down a vertical lane, from which edges curve to its readers.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tinyconv.frontends.builder.graph import Graph
from tinyconv.ir import ops
from tinyconv.ir.binding import bind
from tinyconv.ir.module import Copy, Module, walk_steps
from tinyconv.ir.text.values import format_name
from tinyconv.tools.analysis.costs import nodes_by_layer
from tinyconv.tools.analysis.kernels import KernelProfile
from tinyconv.tools.display.formatting import format_extents, format_names
from tinyconv.tools.report.figures import LETTER_WIDTH, Pixel

ROW_HEIGHT = 22
LANE_WIDTH = 14
RIGHT_MARGIN = 24


@dataclass(frozen=True)
class Vertex:
    """A layer or a kernel's call."""

    key: str
    sources: Sequence[str]  # the keys of the vertices that it reads
    title: str
    detail: str
    kind: str  # a class in the style sheet
    share: float = 0.0  # of the time of a call


class PlacedVertex(NamedTuple):
    x: float
    y: float
    vertex: Vertex


@dataclass(frozen=True)
class GraphFigure:
    rows: Sequence[PlacedVertex]
    edges: Sequence[str]  # as SVG paths
    left: int  # where the text starts
    width: int
    height: int


def layer_graph(graph: Graph, sizes: Mapping[str, int]) -> GraphFigure:
    """Lays out the graph as built, with a vertex for each layer."""
    network, vertices = bind(graph.network, sizes).flattened, []
    for layer, nodes in nodes_by_layer(network).items():
        read = (operand.layer for node in nodes for operand in network.operands(node))
        sources = [source for source in dict.fromkeys(read) if source != layer]
        if isinstance(nodes[0].op, ops.Input):
            kind = "input"
        elif any(node.op.is_product and node.op.has_weights for node in nodes):
            kind = "product"
        else:
            kind = "other"
        detail = f"{graph.kinds[layer]} {format_extents(nodes[-1].type.shape)}"
        vertices.append(Vertex(layer, sources, format_name(layer), detail, kind))
    return _lay_out(vertices)


def kernel_graph(graph: Graph, module: Module, kernels: Sequence[KernelProfile]) -> GraphFigure:
    """Lays out the compiled program, with a vertex for each input and each call of a kernel."""
    vertices = [Vertex(p.name, (), format_name(p.name), "input", "input") for p in graph.inputs]
    # A call may have several results. Its key is the last.
    keys_of = {name: [call.results[-1]] for call in module.calls for name in call.results}
    for step in walk_steps(module.steps):
        if isinstance(step, Copy):  # An edge passes through it.
            keys_of.setdefault(step.target, []).extend(keys_of.get(step.source, [step.source]))
    for call, kernel in zip(module.calls, kernels, strict=True):
        operands = call.arguments[: -call.result_count]
        sources = [key for name in operands for key in dict.fromkeys(keys_of.get(name, [name]))]
        kind = "product" if kernel.multiply_adds else "other"
        layers = format_names(call.layers)
        vertices.append(Vertex(call.results[-1], sources, call.kernel, layers, kind, kernel.share))
    return _lay_out(vertices)


def _lay_out(vertices: Sequence[Vertex]) -> GraphFigure:
    """Gives each vertex the leftmost free lane, which it keeps until its last reader."""
    last_read = {source: row for row, vertex in enumerate(vertices) for source in vertex.sources}
    busy_until: dict[int, int] = {}  # the last row in which each lane is taken
    places: dict[str, Pixel] = {}
    rows, edges = [], []
    for row, vertex in enumerate(vertices):
        free_lanes = (lane for lane, until in busy_until.items() if until <= row)
        lane = next(free_lanes, len(busy_until))
        busy_until[lane] = last_read.get(vertex.key, row)
        place = Pixel(LANE_WIDTH * (lane + 1), ROW_HEIGHT * row + ROW_HEIGHT // 2)
        places[vertex.key] = place
        edges += [_edge(places[source], place) for source in vertex.sources if source in places]
        rows.append(PlacedVertex(place.x, place.y, vertex))
    left = LANE_WIDTH * (len(busy_until) + 1)
    letters = max((len(vertex.title) + len(vertex.detail) for vertex in vertices), default=0)
    width = left + LETTER_WIDTH * letters + RIGHT_MARGIN
    return GraphFigure(rows, edges, left, width, ROW_HEIGHT * len(rows))


def _edge(start: Pixel, end: Pixel) -> str:
    """Returns a path that runs down from `start` to the row above `end`, and curves over to it."""
    down = f"M{start.x} {start.y}V{end.y - ROW_HEIGHT}"
    controls = f"{start.x} {end.y - ROW_HEIGHT // 3} {end.x} {end.y - ROW_HEIGHT // 2}"
    return f"{down}C{controls} {end.x} {end.y}"
