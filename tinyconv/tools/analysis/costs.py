"""`tc.summary`: what each layer of a graph costs by its definition, before any compiling."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from tinyconv.compiler.shape_function import ShapeFunction, format_sizes
from tinyconv.errors import GraphError
from tinyconv.frontends.builder.graph import Graph
from tinyconv.ir import ops
from tinyconv.ir.binding import bind
from tinyconv.ir.expr import Apply, loads
from tinyconv.ir.formula import Formula, extents
from tinyconv.ir.graph import Network, Node
from tinyconv.ir.regions import Iteration
from tinyconv.ir.text.values import format_name
from tinyconv.ir.types import Shape
from tinyconv.tools.analysis.receptive_fields import receptive_fields
from tinyconv.tools.display.formatting import format_extents, scaled
from tinyconv.tools.display.results import Paragraph, Shown, Table


@dataclass(frozen=True)
class LayerSummary:
    """One layer's row of a `Summary`."""

    name: str
    op: str
    shape: Shape  # of its result, channels-first
    parameters: int
    multiply_adds: int
    activation_bytes: int
    receptive_field: tuple[int, ...]  # in elements of the input; empty if that has no spatial axes


@dataclass(frozen=True, repr=False)
class Summary(Shown):
    """A row for each layer, and totals. `summary[name]` is one layer's row."""

    layers: tuple[LayerSummary, ...]
    receptive_field: tuple[int, ...]  # the largest of any output
    sizes: Mapping[str, int] = field(default_factory=dict)  # the values given to dynamic sizes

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

    def parts(self) -> Iterator[Paragraph | Table]:
        def figures(row: LayerSummary | Summary) -> list[str]:
            counts = [f"{n:,}" if n else "" for n in (row.parameters, row.multiply_adds)]
            return [*counts, scaled(row.activation_bytes, "B"), format_extents(row.receptive_field)]

        rows = [
            [format_name(layer.name), layer.op, format_extents(layer.shape), *figures(layer)]
            for layer in self.layers
        ]
        columns = "layer", "op", "output", "parameters", "multiply-adds", "bytes", "field"
        yield Table(columns, rows, text_columns=2, total=["total", "", "", *figures(self)])
        if self.sizes:
            yield Paragraph(f"These are for {format_sizes(self.sizes)}.")


def summary(graph: Graph, typical: Mapping[str, int] | None = None) -> Summary:
    """Returns each layer's shape, parameters, multiply-adds, activation bytes and receptive field.

    Dynamic sizes count at their hints, which `typical` gives as it does in `compile`. Both
    sides of a branch count, and a loop's multiply-adds count for each of its steps.
    """
    if not isinstance(graph, Graph):
        raise GraphError(
            f"got {type(graph).__name__}; give a Graph, such as one from tc.from_torch, "
            "or program.graph"
        )
    shape_function = ShapeFunction(graph, typical)
    return summary_at(graph, shape_function.typical | shape_function.late_hints)


def summary_at(graph: Graph, sizes: Mapping[str, int]) -> Summary:
    """Returns the summary for a value of each dynamic size."""
    nested = bind(graph.network, sizes)
    network, fields, repeats = nested.flattened, receptive_fields(nested), dict(_repeats(nested))
    layers = []
    for name, nodes in nodes_by_layer(network).items():
        results = _results(network, nodes)
        activations = [node for node in results if not isinstance(node.op, ops.Constant)]
        activations = [node for node in activations if not node.is_token]
        layer = LayerSummary(
            name=name,
            op=graph.kinds[name],
            shape=results[-1].type.shape,
            parameters=sum(_parameters(network, node) for node in nodes),
            multiply_adds=sum(repeats[node.name] * _multiply_adds(network, node) for node in nodes),
            activation_bytes=sum(node.type.bytes for node in activations),
            receptive_field=fields.get(results[-1].name, ()),
        )
        layers.append(layer)
    # A graph that is still being built may have no outputs yet.
    final_fields = [fields.get(output.value, ()) for output in network.outputs] or fields.values()
    return Summary(tuple(layers), max(final_fields, key=sum, default=()), sizes)


def _repeats(network: Network, times: int = 1) -> Iterator[tuple[str, int]]:
    """Yields the name of each node, with how often the loops around it make it run."""
    for node in network.nodes:
        steps = node.op.steps if isinstance(node.op, Iteration) else 1
        for region in node.regions:
            yield from _repeats(region.network, times * steps)
        yield node.name, times


def nodes_by_layer(network: Network) -> dict[str, list[Node]]:
    layers: dict[str, list[Node]] = {}
    for node in network.nodes:
        layers.setdefault(node.layer, []).append(node)
    return layers


def _results(network: Network, nodes: Sequence[Node]) -> list[Node]:
    """Selects the nodes whose values leave a layer: one, or several for an op such as `split`."""
    return [
        node
        for node in nodes
        if node is nodes[-1]
        or node.name in network.results
        or any(reader.layer != node.layer for reader in network.readers(node))
    ]


def _parameters(network: Network, node: Node) -> int:
    """Counts a constant's elements, unless it is a scalar or a batch norm's running statistic."""
    if not (isinstance(node.op, ops.Constant) and node.op.is_parameter and node.type.shape):
        return 0
    for reader in network.readers(node):
        if isinstance(reader.op, ops.BatchNorm):
            _, mean, variance, *_ = reader.inputs
            if node.name in (mean, variance):
                return 0
    return node.type.size


def _multiply_adds(network: Network, node: Node) -> int:
    """Counts as torch does: taps on padding count, and so do products that are cropped away."""
    operands = [operand.type for operand in network.operands(node)]
    match node.op:
        case ops.Conv() | ops.Linear():
            return node.type.size * math.prod(operands[1].shape[1:])
        case ops.ConvTranspose():
            return operands[0].size * math.prod(operands[1].shape[1:])
        case op if (op.has_formula and not op.is_built_in) or isinstance(op, ops.Compute):
            return _products_in(network.formula(node))
        case ops.Matmul():
            return node.type.size * operands[0].shape[-1]
        case ops.WeightGradient():
            return operands[1].size * math.prod(node.type.shape[1:])
        case ops.Pullback(ops.Linear() | ops.Matmul(), shapes, 0 | 1):
            # The gradient of either matrix costs as much as the product did. A bias's is free.
            return operands[0].size * shapes[0][-1]
    return 0


def _products_in(formula: Formula) -> int:
    """Counts the terms of a formula that sums products of elements. Any other has none."""
    _, term = formula.term
    is_product = isinstance(term, Apply) and term.function == "mul"
    if formula.combine == "add" and is_product and all(map(loads, term.children)):
        return math.prod(extents(formula.axes + formula.over))
    return 0
