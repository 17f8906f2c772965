"""`tc.quantize`: post-training quantisation of a float graph to int8, calibrated on some samples.

    %y = conv(%x, %w, %b)    ->    %q = quantize_linear(%x, step, zero_point)
                                   %y = conv(dequantize_linear(%q, step, zero_point),
                                             dequantize_linear(int8 weights, scales, 0),
                                             corrected bias)

The result is in ONNX's "QDQ" form, which the pass `fold_quantization` turns into integer sums.
Activations are unsigned with one scale, and weights are signed with a scale for each output.

Only what a convolution or a matrix product reads becomes bytes. What lies between a sum and that,
such as a residual addition, is not rounded, since it never leaves the registers.
"""

from __future__ import annotations

import warnings
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any, cast

import numpy as np

from tinyconv.errors import GraphError, InputError, UnsupportedError
from tinyconv.frontends.builder.graph import Graph
from tinyconv.ir import ops
from tinyconv.ir.evaluate import Array
from tinyconv.ir.graph import Network, Node
from tinyconv.ir.regions import in_every_region
from tinyconv.passes.graph.constants import constant_value
from tinyconv.passes.graph.rewriter import Rewriter, rewrite
from tinyconv.passes.pipeline import with_weights
from tinyconv.passes.quantization.codes import is_average, is_elementwise, on_codes
from tinyconv.passes.running import apply_passes
from tinyconv.tools.lookup import refuse_name
from tinyconv.tools.transforms.statistics import ValueStatistics, observe

ACTIVATION_STEPS = 255  # from 0 to 255
WEIGHT_STEPS = 127  # on either side of 0
# The ops whose bias is corrected, each with the axis of its input that it sums over.
CHANNEL_AXES: dict[type, int] = {ops.Conv: 1, ops.Linear: -1}


def quantize(graph: Graph, samples: Iterable[Any], *, skip: Iterable[str] = ()) -> Graph:
    """Returns a graph with the same inputs and outputs whose convolutions and products are int8.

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
    skipped = _skipped_layers(graph, skip)
    # Batch norms are folded first. A skipped layer must not be merged with an equal one.
    network = apply_passes(graph.network, with_weights(kept=skipped))
    if not any(_can_quantize(each, node) for each in network.all_networks() for node in each.nodes):
        raise UnsupportedError("the graph has no float32 layer with constant weights to quantise")

    def products_of(scope: Network) -> list[Node]:
        candidates = (node for node in scope.nodes if _can_quantize(scope, node))
        return [node for node in candidates if skipped.isdisjoint(node.layers)]

    statistics: dict[str, ValueStatistics] = {}
    for scope in network.all_networks():
        for source in _values_to_quantize(scope, products_of(scope)):
            statistics.setdefault(source.name, ValueStatistics())
        for node in products_of(scope):
            statistics[node.inputs[0]] = ValueStatistics(CHANNEL_AXES.get(type(node.op)))
    if statistics:
        observe(graph, network, statistics, samples)

    def with_integers(scope: Network) -> Network:
        products = [node for node in products_of(scope) if _is_calibrated(node, statistics)]
        sources = {node.name for node in _values_to_quantize(scope, products)}
        rewritten = _insert_quantization(scope, products, sources, statistics, skipped)
        return rewrite(rewritten, _as_dense_array)

    quantized = graph.with_network(in_every_region(network, with_integers))
    quantized.state = []
    quantized.origin = None  # It no longer computes what that model does.
    return quantized


def _is_calibrated(product: Node, statistics: Mapping[str, ValueStatistics]) -> bool:
    """Tells whether any sample has reached a product, and warns if none has."""
    if not statistics[product.inputs[0]].is_seen:
        message = f"tinyconv: {product.layer!r} stays in float, since no sample gives it any input"
        warnings.warn(message, stacklevel=1)
    return statistics[product.inputs[0]].is_seen


def _as_dense_array(rewriter: Rewriter, node: Node) -> Node | None:
    """Computes a lazy constant, or a view, so that the new graph keeps no other array alive."""
    if not isinstance(node.op, ops.Constant):
        return None
    return replace(
        node, op=ops.Constant(np.asarray(node.op.array, order="C"), node.op.is_parameter)
    )


def _skipped_layers(graph: Graph, skip: Iterable[str]) -> set[str]:
    """Expands each name to the layers inside it, as a torch module's path stands for its parts."""
    names = [skip] if isinstance(skip, str) else skip
    skipped: set[str] = set()
    for name in names:
        inside = [layer for layer in graph.kinds if f"{layer}.".startswith(f"{name}.")]
        if not inside:
            refuse_name("layer", name, graph.kinds)
        skipped.update(inside)
    return skipped


def _can_quantize(network: Network, node: Node) -> bool:
    """Tells whether a node is a float32 product with constant weights that is not quantised yet."""
    if not (node.op.is_product and node.op.has_weights):
        return False
    if node.type.dtype != "float32" or not node.type.size:
        return False
    x, *weights = network.operands(node)
    if not all(isinstance(weight.op, ops.Constant) for weight in weights):
        return False
    if isinstance(node.op, ops.Matmul) and len(weights[0].type.shape) != 2:
        return False
    return not is_elementwise(x, "dequantize_linear")


def _values_to_quantize(network: Network, readers: Iterable[Node]) -> Iterator[Node]:
    """Yields each reader's input, traced back through the ops that can pool or move bytes."""
    for reader in readers:
        node = network[reader.inputs[0]]
        while len(node.inputs) == 1 and not node.op.is_control and on_codes(node.op, 0):
            node = network[node.inputs[0]]
        yield node
        if is_average(node.op):  # If its input is bytes too, it can sum them exactly.
            yield from _values_to_quantize(network, [node])


def _insert_quantization(
    network: Network,
    products: Iterable[Node],
    sources: Collection[str],
    statistics: Mapping[str, ValueStatistics],
    skipped: set[str],
) -> Network:
    """Quantises the values named in `sources`, and the weights of the `products`."""
    product_names = {node.name for node in products}
    # These nodes must read bytes: the products, the ops between them and their sources, and
    # averages that are sources themselves.
    need_bytes = set(product_names)
    for node in reversed(network.nodes):
        if node.name in need_bytes and node.inputs and node.inputs[0] not in sources:
            need_bytes.add(node.inputs[0])
    need_bytes |= {name for name in sources if is_average(network[name].op)}
    rounded: dict[str, Node] = {}

    def operand_for(rewriter: Rewriter, reader: Node, x: Node) -> Node:
        if x.name not in sources:
            return x
        # Other readers take the bytes too, so that the value is not also stored in float. But an
        # input is there in float anyway, and a skipped layer is to stay exact, in a region too.
        is_exact = reader.op.is_control or not skipped.isdisjoint(reader.layers)
        prefers_float = isinstance(x.op, ops.Input) or is_exact
        if prefers_float and reader.name not in need_bytes:
            return x
        if x.name not in rounded:
            rounded[x.name] = _quantized_activation(rewriter, x, statistics[x.name])
        return rounded[x.name]

    def rule(rewriter: Rewriter, node: Node) -> Node:
        operands = [operand_for(rewriter, node, x) for x in rewriter.operands(node)]
        if node.name in product_names:
            operands[1:] = _quantized_weights(rewriter, node, statistics[node.inputs[0]])
        return replace(node, inputs=tuple(x.name for x in operands))

    return rewrite(network, rule)


def _quantized_activation(rewriter: Rewriter, x: Node, seen: ValueStatistics) -> Node:
    """Adds nodes that quantise `x` over its observed range and dequantise it. Returns the last."""
    reader = rewriter.current
    rewriter.current = x  # New nodes are named after the current one.
    scale = _scale(seen.high - seen.low, ACTIVATION_STEPS)
    zero_point = np.asarray(np.rint(-seen.low / scale), "uint8")
    parameters = rewriter.constant(scale, "step"), rewriter.constant(zero_point, "zero_point")
    codes = rewriter.add(ops.Elementwise("quantize_linear"), x, *parameters, part="bytes")
    rounded = rewriter.add(ops.Elementwise("dequantize_linear"), codes, *parameters, part="rounded")
    rewriter.current = reader
    return rounded


def _quantized_weights(rewriter: Rewriter, product: Node, of_input: ValueStatistics) -> list[Node]:
    """Returns a product's new operands after its first: a dequantised weight, and any bias."""
    _, weight_node, *bias_nodes = rewriter.operands(product)
    weight = cast(Array, constant_value(weight_node))
    if not np.isfinite(weight).all():
        raise GraphError(f"{product.layer!r} has weights that are not finite; name it in skip")
    scale = _scale(_largest_of_each_output(product.op, weight), WEIGHT_STEPS)
    codes = np.rint(weight / scale).astype("int8", order="C")
    dequantized = rewriter.add(
        ops.Elementwise("dequantize_linear"),
        rewriter.constant(codes, "weight.codes"),
        rewriter.constant(scale, "weight.scale"),
        rewriter.constant(np.zeros((), "int8"), "weight.zero"),
        part="weight",
    )
    has_means = of_input.count > 0 and of_input.channel_axis == CHANNEL_AXES.get(type(product.op))
    if not has_means:
        return [dequantized, *bias_nodes]

    # Bias correction: the bias takes back what rounding the weights adds to the average result.
    groups, in_channels = getattr(product.op, "groups", 1), weight.shape[1]
    errors = (codes * scale - weight).reshape(groups, len(weight) // groups, in_channels, -1)
    means = (of_input.channel_sums / of_input.count).reshape(groups, in_channels, 1)
    shift = (errors.sum(3) @ means).ravel()
    bias = cast(Array, constant_value(bias_nodes[0])) if bias_nodes else 0
    return [dequantized, rewriter.constant((bias - shift).astype("float32"), "bias")]


def _largest_of_each_output(op: ops.Op, weight: Array) -> Array:
    """Returns each output channel's largest magnitude, in a shape that broadcasts to the weight."""
    tap_axes = tuple(range(2, weight.ndim))
    largest = np.abs(weight).max(tap_axes, keepdims=True)
    if isinstance(op, ops.ConvTranspose):
        # The weight is (inputs, outputs of a group, ...), and each group's inputs are adjacent.
        by_group = largest.reshape(op.groups, -1, *largest.shape[1:]).max(1)
        return np.repeat(by_group, len(weight) // op.groups if op.groups > 1 else 1, 0)
    input_axis = 0 if isinstance(op, ops.Matmul) else 1
    return np.asarray(largest.max(input_axis, keepdims=True))


def _scale(span: Any, steps: int) -> Array:
    """Returns the size of a step. A span of about 0 gets 1, so that dividing by it is safe."""
    scale = np.asarray(span / steps, np.float32)
    return np.where(scale < np.finfo(np.float32).tiny, np.float32(1), scale)
