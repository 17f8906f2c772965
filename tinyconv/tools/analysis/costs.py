"""`summary`: what each layer of a graph costs by its definition, before any compiling."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from tinyconv.compiler.shape_function import ShapeFunction, format_sizes
from tinyconv.errors import GraphError
from tinyconv.frontends.builder.graph import Graph
from tinyconv.ir import ops
from tinyconv.ir.expr import Apply, loads
from tinyconv.ir.formula import extents
from tinyconv.ir.graph import Network, Node
from tinyconv.ir.text.printing import format_name
from tinyconv.ir.types import Shape
from tinyconv.tools.analysis.receptive_fields import receptive_fields
from tinyconv.tools.display.results import Line, Shown, Table, scaled, sizes


@dataclass(frozen=True)
class LayerSummary:
    name: str
    op: str
    shape: Shape  # channels-first
    parameters: int
    multiply_adds: int
    activation_bytes: int
    receptive_field: tuple[int, ...]  # in cells of the input; empty if that has no spatial axes


@dataclass(frozen=True, repr=False)
class Summary(Shown):
    """A row for each layer, and totals. `summary[name]` is one layer's row."""

    layers: tuple[LayerSummary, ...]
    receptive_field: tuple[int, ...]  # the largest of any output
    sizes: Mapping[str, int] = field(default_factory=dict)  # the values given to open ones

    @property
    def parameters(self) -> int:
        return sum(layer.parameters for layer in self.layers)

    @property
    def multiply_adds(self) -> int:
        return sum(layer.multiply_adds for layer in self.layers)

    @property
    def activation_bytes(self) -> int:
        return sum(layer.activation_bytes for layer in self.layers)

    def __getitem__(self, name: str) -> LayerSummary:
        return {layer.name: layer for layer in self.layers}[name]

    def __iter__(self) -> Iterator[LayerSummary]:
        return iter(self.layers)

    def parts(self) -> Iterator[Line | Table]:
        def figures(of: LayerSummary | Summary) -> list[str]:
            counts = (f"{count:,}" if count else "" for count in (of.parameters, of.multiply_adds))
            return [*counts, scaled(of.activation_bytes, "B"), sizes(of.receptive_field)]

        rows = [[format_name(x.name), x.op, sizes(x.shape), *figures(x)] for x in self.layers]
        columns = "layer", "op", "output", "parameters", "multiply-adds", "bytes", "field"
        yield Table(columns, rows, 2, ["total", "", "", *figures(self)])
        if self.sizes:
            yield Line(f"These are for {format_sizes(self.sizes)}.")


def _multiply_adds(network: Network, node: Node) -> int:
    """As torch counts them: taps on padding count, and so do products that are cropped away."""
    operands = [operand.type for operand in network.operands(node)]
    match node.op:
        case ops.Conv() | ops.Linear():
            return node.type.size * math.prod(operands[1].shape[1:])
        case ops.ConvTranspose():
            return operands[0].size * math.prod(operands[1].shape[1:])
        case op if not op.is_built_in or isinstance(op, ops.Compute):
            formula = network.formula(node)
            terms = math.prod(extents(formula.axes + formula.over))
            term = formula.term[1]
            is_product = isinstance(term, Apply) and term.function == "mul"
            is_sum = formula.combine == "add" and all(map(loads, term.children))
            return terms if is_product and is_sum else 0
        case ops.Matmul():
            return node.type.size * operands[0].shape[-1]
        case ops.WeightGradient():
            return operands[1].size * math.prod(node.type.shape[1:])
        case ops.Pullback(ops.Linear() | ops.Matmul(), shapes, 0 | 1):
            return operands[0].size * shapes[0][-1]
    return 0


def _parameters(network: Network, node: Node) -> int:
    """Scalars and running statistics are not parameters."""
    if not (isinstance(node.op, ops.Constant) and node.op.is_parameter and node.type.shape):
        return 0
    norms = (reader for reader in network.readers(node) if isinstance(reader.op, ops.BatchNorm))
    return 0 if any(node.name in norm.inputs[1:3] for norm in norms) else node.type.size


def nodes_by_layer(network: Network) -> dict[str, list[Node]]:
    layers: dict[str, list[Node]] = {}
    for node in network.nodes:
        layers.setdefault(node.layer, []).append(node)
    return layers


def _results(network: Network, nodes: Sequence[Node]) -> list[Node]:
    """The values that leave a layer: one, or several for an op such as `split`."""
    return [
        node
        for node in nodes
        if node is nodes[-1]
        or node.name in network.results
        or any(reader.layer != node.layer for reader in network.readers(node))
    ]


def summary(graph: Graph, typical: Mapping[str, int] | None = None) -> Summary:
    """Each layer's shape, parameters, multiply-adds, activation bytes and receptive field.

    Open sizes have their `typical` values, as in `compile`.
    """
    if not isinstance(graph, Graph):
        raise GraphError(
            f"got {type(graph).__name__}; give a Graph, such as one from tc.from_torch, "
            "or program.graph"
        )
    sizes = ShapeFunction(graph, typical).typical
    network, layers = graph.at(sizes).network, []
    fields = receptive_fields(network)
    for name, nodes in nodes_by_layer(network).items():
        results = _results(network, nodes)
        layer = LayerSummary(
            name,
            graph.kinds[name],
            results[-1].type.shape,
            sum(_parameters(network, node) for node in nodes),
            sum(_multiply_adds(network, node) for node in nodes),
            sum(node.type.bytes for node in results if not isinstance(node.op, ops.Constant)),
            fields.get(results[-1].name, ()),
        )
        layers.append(layer)
    last = [fields.get(output.value, ()) for output in network.outputs] or fields.values()
    return Summary(tuple(layers), max(last, key=sum, default=()), sizes)
