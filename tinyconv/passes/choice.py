"""Chooses each convolution's algorithm: the one whose kernels the cost model finds cheapest.

    %y = conv(%x, %w)    ->    %y = conv(%x, %w, algorithm='winograd', tile=(4, 4))

A candidate is priced by lowering it alone with the real passes, so no algorithm needs a cost
formula of its own.
"""

from __future__ import annotations

import math
from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import product
from types import UnionType
from typing import NamedTuple

import numpy as np

from tinyconv.cache import remembered
from tinyconv.ir import ops
from tinyconv.ir.binding import at_typical
from tinyconv.ir.graph import Binding, Network, Node, Output, make_node
from tinyconv.ir.index import ceil_div
from tinyconv.ir.target import Cpu, Gpu, Target
from tinyconv.ir.types import Layout, Shape, TensorType
from tinyconv.passes.algorithms.convolution import lower_conv
from tinyconv.passes.algorithms.toom_cook import MOST_PRODUCTS, matrices
from tinyconv.passes.algorithms.transposed import lower_transposed
from tinyconv.passes.algorithms.winograd import is_exact
from tinyconv.passes.cpu.cost import byte_cost
from tinyconv.passes.cpu.dots import form_dots
from tinyconv.passes.cpu.operands import LEAST_PACKED_READS
from tinyconv.passes.cpu.problem import describe
from tinyconv.passes.cpu.tiles import best_tiling
from tinyconv.passes.gpu.plan import best_gpu_tiling
from tinyconv.passes.graph.fusion import fuse_epilogues, is_reduction, weight_stages
from tinyconv.passes.graph.layout import assign_layout, preferred_layout

# A direct float32 sum is off by up to about 6e-7 of the largest result, and the bound is 2e-5.
MOST_ERROR_GROWTH = 20.0
MOST_STEM_GROWTH = 10.0  # every later layer amplifies the first one's error
WINOGRAD_FINALISTS = 3
LEAST_WINOGRAD_CHANNELS = 8
LEAST_PHASE_SAVING = 1.75  # in products, since phases multiply the input to be transformed
MOST_WINOGRAD_POINTS = 64  # each is unrolled code
LEAST_STAGED_WEIGHTS = 1 << 16
# Of a weight gradient's sum. Each part is written and read again, so it needs some length.
LEAST_PARTS, SHORTEST_PART, FEWEST_TILES = 8, 512, 64
MOST_SEPARATE_PHASES = 4  # each is a loop nest of its own
PACKING, REWRITING = 1.2, 2.0  # cycles for each weight that a call packs, or regroups or transforms
REGROUPING_MARGIN = 1.2  # a transposed layer that regroups them runs this much over its prediction
ROUNDING_MARGIN = 1.15  # for converting its input, and since a tie should go to the accurate side

NOT_CONSIDERED = {
    "across_groups": "is for many groups that each fill no vector, on a CPU",
    "im2col": "does the work of direct, and copies every window too",
    "zero_insert": "does the work of direct, and multiplies inserted zeros too",
}

Convolution = ops.Conv | ops.ConvTranspose | ops.WeightGradient


@dataclass(frozen=True)
class Setting:
    """All that a choice depends on, apart from the convolution itself."""

    target: Target
    layout: str
    winograd: bool


def _winograd_tiles(op: ops.Conv, layer: _Layer) -> list[tuple[int, ...]]:
    """Accurate enough tiles: for each number of points, the one with the fewest products."""
    weight, result = layer.weight.shape, op.infer(layer.x, layer.weight).shape
    is_stem, axis_folds = layer.edges[0] and not layer.edges[1], op.folds(weight)
    kernel, dense, found = weight[2:], op.dense_taps(weight), []
    for tile in product(*(range(1, MOST_PRODUCTS - r + 2) if r > 1 else [1] for r in dense)):
        tiled = [(m, r) for m, r in zip(tile, dense, strict=True) if m > 1]
        growth = math.prod(matrices(m, r).error_growth for m, r in tiled)
        folds = math.prod(n for m, n in zip(tile, axis_folds, strict=True) if m > 1)
        is_accurate = growth <= (MOST_STEM_GROWTH if is_stem and folds > 1 else MOST_ERROR_GROWTH)
        if op.bits:
            is_accurate = layer.weight.dtype == "int8" and is_exact(tiled, op.bits)
        if not (tiled and is_accurate):
            continue
        points = math.prod(m + r - 1 for m, r in tiled)
        weights = folds * points * math.prod(k for m, k in zip(tile, kernel, strict=True) if m == 1)
        geometry = zip(result[2:], op.dilation, tile, strict=True)
        products = weights * math.prod(
            n if m == 1 else ceil_div(n, d * m) * d for n, d, m in geometry
        )
        is_worthwhile = weight[1] * folds >= LEAST_WINOGRAD_CHANNELS and (
            folds == 1 or LEAST_PHASE_SAVING * products <= math.prod(result[2:] + kernel)
        )
        if points <= MOST_WINOGRAD_POINTS and (is_worthwhile or op.algorithm == "winograd"):
            found.append((products, weights, tile))

    # A tile with more products is still worth a look if it has fewer weights to stream.
    tiles: list[tuple[int, ...]] = []
    lightest = math.inf
    for _, weights, tile in sorted(found):
        if weights < lightest:
            tiles.append(tile)
            lightest = 0.8 * weights
    return tiles[:WINOGRAD_FINALISTS]


def _against_winograd(op: ops.Conv, weight: Shape, allowed: bool) -> str | None:
    """Why "auto" does not consider it, if so."""
    if not any(op.winograd_axes(weight)):
        return "needs an axis on which the kernel is longer than the stride"
    if not allowed:
        return "is off, as with winograd=False and on a GPU"
    inputs = weight[1] * math.prod(op.folds(weight))
    if min(weight[0] // op.groups, inputs) < LEAST_WINOGRAD_CHANNELS:
        return f"needs {LEAST_WINOGRAD_CHANNELS} channels in and out to share its transforms"
    return None


class _Layer(NamedTuple):
    x: TensorType
    weight: TensorType
    is_passed: bool  # whether the weight comes with each call, and so must be prepared on each
    edges: tuple[Layout | None, Layout | None]  # of x and the result, where the caller sets them

    @staticmethod
    def of(network: Network, node: Node) -> _Layer:
        types = (operand.type for operand in network.operands(node)[:2])
        x, weight = (TensorType.plain(at_typical(type_.shape), type_.dtype) for type_ in types)
        source, shape = network[node.inputs[0]], node.type.shape
        if isinstance(node.op, ops.Conv) and 0 in at_typical(shape):  # a phase, at other sizes
            lacking = zip(x.shape[2:], at_typical(shape[2:]), node.op.stride, strict=True)
            cells = (size + stride * (not made) for size, made, stride in lacking)
            x = TensorType.plain((*x.shape[:2], *cells), x.dtype)
        is_passed = network.bindings[node.inputs[1]] == Binding.INPUT
        given = source.type.layout if isinstance(source.op, ops.Input) else None
        while network.is_private(node) and isinstance(network.readers(node)[0].op, ops.Elementwise):
            node = network.readers(node)[0]
        wanted = next((o.layout for o in network.outputs if o.value == node.name), None)
        return _Layer(x, weight, is_passed, (given, wanted if node.type.shape == shape else None))

    def weight_shape(self, op: Convolution) -> Shape:
        is_gradient = isinstance(op, ops.WeightGradient)
        return op.infer(self.x, self.weight).shape if is_gradient else self.weight.shape


def _gradient_candidates(
    op: ops.WeightGradient, layer: _Layer, setting: Setting
) -> Iterator[ops.WeightGradient]:
    """A part of the sum is as long as half the second cache holds of the input."""
    weight, cpu = layer.weight_shape(op), setting.target
    if not isinstance(cpu, Cpu):
        yield replace(op, algorithm="direct")
        return
    pixels, outputs = layer.weight.size // weight[0], weight[0] // op.groups
    fitting = cpu.l2 // 2 * pixels // layer.x.bytes
    if op.algorithm != "winograd":
        part = max(min(fitting, pixels // LEAST_PARTS), SHORTEST_PART)
        stages = math.prod(weight[1:]) >= LEAST_PACKED_READS and outputs > 1
        is_heavy = 4 * math.prod(weight) * (pixels // part) > layer.x.size  # all the parts are
        for own in (part, 0)[: 1 + is_heavy]:
            yield replace(op, algorithm="direct", part=own, staged_weights=stages)
    is_allowed = op.algorithm == "auto" and not _against_winograd(op.conv, weight, setting.winograd)
    if op.algorithm == "winograd" or is_allowed:
        twin = layer._replace(weight=TensorType.plain(weight, layer.x.dtype), edges=(None, None))
        for tile in _winograd_tiles(op.conv, twin)[:2]:
            points = math.prod(m + r - 1 for m, r in zip(tile, op.conv.dense_taps(weight)) if m > 1)
            part = max(
                min(fitting // points, pixels // math.prod(tile) // LEAST_PARTS), FEWEST_TILES
            )
            yield replace(op, algorithm="winograd", tile=tile, part=part, staged_weights=True)


def _candidates(op: Convolution, layer: _Layer, setting: Setting) -> Iterator[Convolution]:
    if isinstance(op, ops.WeightGradient):
        yield from _gradient_candidates(op, layer, setting)
        return
    weight, is_cpu = layer.weight, isinstance(setting.target, Cpu)
    is_large = layer.is_passed and is_cpu and weight.size >= LEAST_STAGED_WEIGHTS
    for own in _algorithms(op, layer, setting):
        yield own
        if is_large and isinstance(own, ops.Conv) and own.algorithm in ("direct", "winograd"):
            if weight.shape[0] // own.groups >= LEAST_WINOGRAD_CHANNELS and not own.bits:
                yield replace(own, staged_weights=True)


def _algorithms(
    op: ops.Conv | ops.ConvTranspose, layer: _Layer, setting: Setting
) -> Iterator[Convolution]:
    auto, weight = op.algorithm == "auto", layer.weight.shape
    is_cpu = isinstance(setting.target, Cpu)
    if auto:
        yield replace(op, algorithm="direct")
    if isinstance(op, ops.Conv):
        outputs, lanes = weight[0] // op.groups, setting.target.lanes(layer.x.dtype)
        is_narrow = 2 * op.groups > lanes > outputs and outputs * weight[1] > 1
        if auto and is_narrow and is_cpu:
            yield replace(op, algorithm="across_groups")
        # Vectors along a strided signal need shuffles, which a column needs only once.
        if auto and is_cpu and op.stride[-1] > 1 and weight[1] == 1 and lanes <= outputs:
            yield replace(op, algorithm="im2col")
        if op.algorithm == "winograd" or (
            auto and not _against_winograd(op, weight, setting.winograd)
        ):
            tiles = _winograd_tiles(op, layer)
            yield from (replace(op, algorithm="winograd", tile=tile) for tile in tiles)
    elif auto or op.algorithm == "subpixel":
        phased = replace(op, algorithm="subpixel", phase_algorithm="auto") if auto else op
        yield replace(phased, shared_window=True)
        if 1 < math.prod(op.stride) <= MOST_SEPARATE_PHASES:
            yield phased
        if auto:
            yield replace(op, algorithm="gemm_col2im")


def _node_cycles(network: Network, node: Node, target: Target) -> float:
    if isinstance(target, Gpu):
        return best_gpu_tiling(network.formula(node), target)[0] if is_reduction(node) else 0.0
    cycles = best_tiling(describe(network, node), target)[0] if is_reduction(node) else 0.0
    if isinstance(node.op, ops.Compute) and node.op.dot and node.op.dot.x == target.precision:
        cycles *= ROUNDING_MARGIN
    written = node.type.bytes * (node.kernel == node.name)
    return cycles + written * byte_cost(written, target)


def _preparing(network: Network, node: Node, from_x: Container[str], target: Target) -> float:
    """Cycles for a step on the weights of a call, or for packing those that a product reads."""
    weights = [x for x in network.operands(node) if x.name not in from_x]
    if all(network.bindings[x.name] < Binding.INPUT for x in weights):
        return 0.0
    cycles = PACKING * weights[0].type.size if node.name in from_x else REWRITING * node.type.size
    return cycles * (
        target.prices.far_copy / target.threads
        if isinstance(target, Cpu)
        else 1 / target.processors
    )


@remembered
def _cycles(op: Convolution, layer: _Layer, setting: Setting) -> float:
    target = setting.target
    x = replace(layer.x, layout=layer.edges[0] or preferred_layout(layer.x, target, setting.layout))
    zeros = np.broadcast_to(np.zeros((), layer.weight.dtype), layer.weight.shape)
    weight = ops.Input(layer.weight) if layer.is_passed else ops.Constant(zeros)
    if is_gradient := isinstance(op, ops.WeightGradient):
        layout = preferred_layout(layer.weight, target, setting.layout)
        weight = ops.Input(replace(layer.weight, layout=layout))
    operands = [make_node("x", ops.Input(x), []), make_node("weight", weight, [])]
    y = make_node("y", op, operands)
    result = Output("y", "y", layer.edges[1] or preferred_layout(y.type, target, setting.layout))
    network = Network((*operands, y), (result,))
    if isinstance(op, ops.ConvTranspose):
        network = choose_algorithms(lower_transposed(network), ops.Conv, setting)
    network = fuse_epilogues(form_dots(lower_conv(network), target))
    network = assign_layout(network, target, setting.layout)

    cycles, from_x = 0.0, {operands[0].name}
    sums = filter(is_reduction, network.nodes)
    is_prepared = not (is_gradient or any(weight_stages(network, node) for node in sums))
    for node in network.nodes:
        if not from_x.isdisjoint(node.inputs):
            from_x.add(node.name)
            cycles += _node_cycles(network, node, target)
        cycles += _preparing(network, node, from_x, target) if is_prepared else 0
    regroups = layer.is_passed and isinstance(op, ops.ConvTranspose) and op.algorithm != "direct"
    return cycles * (REGROUPING_MARGIN if regroups and is_prepared else 1)


def _choose(op: Convolution, layer: _Layer, setting: Setting) -> Convolution:
    candidates = list(_candidates(op, layer, setting))
    if len(candidates) < 2:
        return candidates[0] if candidates else op
    return min(candidates, key=lambda candidate: _cycles(candidate, layer, setting))


def choose_algorithms(
    network: Network, kind: type[Convolution] | UnionType, setting: Setting
) -> Network:
    def decide(node: Node) -> Node:
        if not (isinstance(node.op, kind) and isinstance(node.op, Convolution)):
            return node
        # It is chosen for the typical sizes, and any algorithm serves all the others too.
        chosen = _choose(at_typical(node.op), _Layer.of(network, node), setting)
        return replace(node, op=replace(chosen, padding=node.op.padding))

    return replace(network, nodes=tuple(map(decide, network.nodes)))


@dataclass(frozen=True)
class Choice:
    """A convolution's algorithm, and for each of the others, why it lost."""

    layer: str
    algorithm: str
    rivals: Mapping[str, str]


def _title(op: Convolution, weight: Shape) -> str:
    if isinstance(op, ops.WeightGradient):
        return _title(op.conv, weight) + f", in parts of {op.part}" * bool(op.part)
    if isinstance(op, ops.Conv) and op.staged_weights:
        return f"{_title(replace(op, staged_weights=False), weight)} with staged weights"
    if isinstance(op, ops.Conv) and op.tile:
        sizes = zip(op.tile, op.dense_taps(weight), weight[2:], strict=True)
        taps = [dense if m > 1 else whole for m, dense, whole in sizes]
        return "winograd F({}, {})".format(*("x".join(map(str, s)) for s in (op.tile, taps)))
    if isinstance(op, ops.ConvTranspose) and op.algorithm == "subpixel":
        return "subpixel" if op.shared_window else "subpixel by phase"
    return op.algorithm


def explain_choice(network: Network, node: Node, setting: Setting) -> Choice:
    """What `choose_algorithms` does with a node, priced again."""
    op, layer = at_typical(node.op), _Layer.of(network, node)
    assert isinstance(op, Convolution)
    weight, winner = layer.weight_shape(op), _choose(op, layer, setting)
    candidates = list(_candidates(op, layer, setting))
    rivals = {}
    for loser in (candidate for candidate in candidates if candidate != winner):
        ratio = _cycles(loser, layer, setting) / max(_cycles(winner, layer, setting), 1)
        rivals[_title(loser, weight)] = f"is predicted to take {ratio:.2f} times as long"
    for other in op.algorithms:
        if other in (winner.algorithm, *(candidate.algorithm for candidate in candidates)):
            continue
        if op.algorithm != "auto":
            rivals[other] = f"was not considered: {op.algorithm} was asked for"
        elif not isinstance(op, ops.ConvTranspose) and other == "winograd":
            against = _against_winograd(
                op if isinstance(op, ops.Conv) else op.conv, weight, setting.winograd
            )
            rivals[other] = against or "has no accurate tile that saves enough"
        else:
            rivals[other] = NOT_CONSIDERED[other]
    return Choice(node.layer, _title(winner, weight), rivals)
