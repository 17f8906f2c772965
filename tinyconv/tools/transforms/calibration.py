"""`quantize`: makes a float graph an int8 one, from the ranges that some samples reach.

Only what a convolution or a matrix product reads becomes bytes. What lies between a sum and that,
such as a residual addition, is not rounded, since it never leaves the registers.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np

from tinyconv.compiler.core import Compiled
from tinyconv.compiler.options import Options
from tinyconv.errors import GraphError, InputError, UnsupportedError
from tinyconv.frontends.builder.graph import Graph
from tinyconv.ir import ops
from tinyconv.ir.evaluate import Array
from tinyconv.ir.graph import Network, Node, Output
from tinyconv.ir.types import Layout
from tinyconv.passes.graph.constants import constant_value
from tinyconv.passes.graph.rewriter import Rewriter, rewrite
from tinyconv.passes.pipeline import with_weights
from tinyconv.passes.quantization.codes import is_average, is_call, on_cells
from tinyconv.passes.running import Stage, run_passes
from tinyconv.tools.display.listings import refuse_name

PRODUCTS = ops.Conv, ops.ConvTranspose, ops.Linear, ops.Matmul
CHANNEL_DIMS: dict[type, int] = {ops.Conv: 1, ops.Linear: -1}  # of those whose bias is corrected


def _can_quantize(network: Network, node: Node) -> bool:
    if not (isinstance(node.op, PRODUCTS) and node.type.dtype == "float32" and node.type.size):
        return False
    x, *weights = network.operands(node)
    is_known = all(isinstance(weight.op, ops.Constant) for weight in weights)
    is_stack = isinstance(node.op, ops.Matmul) and len(weights[0].type.shape) != 2
    return is_known and not (is_stack or is_call(x, "dequantize_linear"))


def _sources(network: Network, layers: Iterable[Node]) -> Iterator[Node]:
    """What to quantise for each: its input, as far back as bytes can be pooled or moved."""
    for layer in layers:
        node = network[layer.inputs[0]]
        while len(node.inputs) == 1 and on_cells(node.op, 0):
            node = network[node.inputs[0]]
        yield node
        if is_average(node.op):  # whose sums are then exact too
            yield from _sources(network, [node])


def _inputs(program: Compiled, sample: Any) -> Sequence[Any]:
    if isinstance(sample, Mapping) and not program.structure:
        return program.in_order((), sample)
    arrays = program.in_order(sample if isinstance(sample, tuple | list) else [sample], {})
    pairs = zip(arrays, program.inputs, strict=True)  # a stack of samples yields them unbatched
    return [x[None] if np.ndim(x) == len(port.shape) - 1 else x for x, port in pairs]


@dataclass
class _Seen:
    """What the samples make of one value."""

    channel_dim: int | None = None  # that which a layer sums over
    low: float = 0.0
    high: float = 0.0
    totals: Any = 0.0  # of each channel
    count: int = 0

    def add(self, value: Array) -> None:
        self.low, self.high = (
            float(value.min(initial=self.low)),
            float(value.max(initial=self.high)),
        )
        if self.channel_dim is not None:
            others = tuple(d for d in range(value.ndim) if d != self.channel_dim % value.ndim)
            self.totals += value.sum(others, "float64")
            self.count += value.size // value.shape[self.channel_dim]


def _observe(
    graph: Graph, network: Network, seen: Mapping[str, _Seen], samples: Iterable[Any]
) -> None:
    shown = tuple(Output(n, n, Layout.plain(len(network[n].type.shape))) for n in seen)
    program, number = Compiled(graph.with_network(replace(network, outputs=shown)), Options()), 0
    for number, sample in enumerate(samples, 1):
        try:
            values = program.run_in_order(_inputs(program, sample))
        except InputError as error:
            raise InputError(f"sample {number}: {error}") from None
        for (name, own), value in zip(seen.items(), values, strict=True):
            own.add(value)
            if not math.isfinite(own.high - own.low):
                raise InputError(f"sample {number}: it makes {name!r} infinite or NaN")
    if not number:
        raise InputError(
            "there are no samples; give some inputs like those that the model will get"
        )


def _largest_of_each_output(op: ops.Op, weight: Array) -> Array:
    """Magnitudes, in a shape that broadcasts to the weight's."""
    taps = tuple(range(2, weight.ndim))
    largest = np.abs(weight).max(taps, keepdims=True)
    if isinstance(op, ops.ConvTranspose):
        by_group = largest.reshape(op.groups, -1, *largest.shape[1:]).max(1)
        return np.repeat(by_group, len(weight) // op.groups if op.groups > 1 else 1, 0)
    return np.asarray(largest.max(0 if isinstance(op, ops.Matmul) else 1, keepdims=True))


def _scale(span: Any, steps: int) -> Array:
    scale = np.asarray(span / steps, np.float32)
    return np.where(scale < np.finfo(np.float32).tiny, np.float32(1), scale)


def _coded_weights(rewriter: Rewriter, layer: Node, x: _Seen) -> list[Node]:
    """The bias takes back what rounding the weights adds to the average result."""
    _, *given = rewriter.operands(layer)
    weight, *bias = (cast(Array, constant_value(operand)) for operand in given)
    if not np.isfinite(weight).all():
        raise GraphError(f"{layer.layer!r} has weights that are not finite; name it in skip")
    scale = _scale(_largest_of_each_output(layer.op, weight), 127)
    cells = np.rint(weight / scale).astype("int8")
    parts = {"cells": cells, "scale": scale, "zero": np.zeros((), "int8")}
    operands = (rewriter.constant(array, f"weight.{part}") for part, array in parts.items())
    coded = rewriter.add(ops.Elementwise("dequantize_linear"), *operands, part="weight")
    if not (x.count and x.channel_dim == CHANNEL_DIMS.get(type(layer.op), 0)):
        return [coded, *given[1:]]
    groups, inputs = getattr(layer.op, "groups", 1), weight.shape[1]
    excess = (cells * scale - weight).reshape(groups, len(weight) // groups, inputs, -1).sum(3)
    shift = (excess @ (x.totals / x.count).reshape(groups, inputs, 1)).ravel()
    return [coded, rewriter.constant((sum(bias) - shift).astype("float32"), "bias")]


def _coded(rewriter: Rewriter, x: Node, low: float, high: float) -> Node:
    reader, rewriter.current = rewriter.current, x  # so that the new nodes are named after x
    scale = _scale(high - low, 255)
    zero = np.asarray(np.rint(-low / scale), "uint8")
    parameters = rewriter.constant(scale, "step"), rewriter.constant(zero, "zero_point")
    cells = rewriter.add(ops.Elementwise("quantize_linear"), x, *parameters, part="bytes")
    coded = rewriter.add(ops.Elementwise("dequantize_linear"), cells, *parameters, part="rounded")
    rewriter.current = reader
    return coded


def _skipped(graph: Graph, skip: Iterable[str]) -> set[str]:
    """A name stands for the layers inside it too, as a torch module's path does."""
    found = set[str]()
    for name in [skip] if isinstance(skip, str) else skip:
        if not (own := [n for n in graph.kinds if f"{n}.".startswith(f"{name}.")]):
            refuse_name("layer", name, graph.kinds)
        found.update(own)
    return found


def quantize(graph: Graph, samples: Iterable[Any], *, skip: Iterable[str] = ()) -> Graph:
    """A graph with the same inputs and outputs whose convolutions and matrix products are int8.

    A sample is an array, or a tuple with one for each input. The layers in `skip` stay in float.
    """
    if not isinstance(graph, Graph):
        raise GraphError(
            f"got {type(graph).__name__}; give a Graph, such as one from tc.from_torch"
        )
    if not isinstance(samples, Iterable):
        raise InputError(f"samples is {samples!r}; give arrays, or tuples of them")
    if graph.live_state:
        raise UnsupportedError(
            "a module that writes to its buffers cannot be quantised; pass its state in and out "
            "as tensors"
        )
    skipped, built = _skipped(graph, skip), Stage("graph", graph.network)
    network = cast(Network, run_passes(built, with_weights())[-1].ir)
    able = [node for node in network.nodes if _can_quantize(network, node)]
    if not able:
        raise UnsupportedError("the graph has no float32 layer with constant weights to quantise")
    layers = {node.name: node for node in able if skipped.isdisjoint(node.layers)}
    sources = dict.fromkeys(node.name for node in _sources(network, layers.values()))
    seen = {name: _Seen() for name in sources}
    seen |= {n.inputs[0]: _Seen(CHANNEL_DIMS.get(type(n.op))) for n in layers.values()}
    if layers:
        _observe(graph, network, seen, samples)
    coded: dict[str, Node] = {}
    on_the_way = {*layers}
    for node in reversed(network.nodes):
        if node.name in on_the_way and node.inputs and node.inputs[0] not in sources:
            on_the_way.add(node.inputs[0])

    def read(rewriter: Rewriter, node: Node, x: Node) -> Node:
        """Once a value is bytes, it is not kept in float too, unless that costs nothing."""
        is_wanted = node.name in on_the_way or (node.name in sources and is_average(node.op))
        is_spared = isinstance(x.op, ops.Input) or not skipped.isdisjoint(node.layers)
        if x.name not in sources or (is_spared and not is_wanted):
            return x
        if x.name not in coded:
            coded[x.name] = _coded(rewriter, x, seen[x.name].low, seen[x.name].high)
        return coded[x.name]

    def rule(rewriter: Rewriter, node: Node) -> Node:
        operands = [read(rewriter, node, x) for x in rewriter.operands(node)]
        if node.name in layers:
            operands[1:] = _coded_weights(rewriter, node, seen[node.inputs[0]])
        return replace(node, inputs=tuple(x.name for x in operands))

    small = graph.with_network(rewrite(network, rule))
    small.state = []
    small.origin = None  # it no longer computes what that model does
    return small
