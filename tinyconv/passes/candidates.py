"""The algorithms that are worth pricing for a convolution, with their tiles and parts."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product
from typing import NamedTuple

from tinyconv.ir import ops
from tinyconv.ir.binding import at_size_hints
from tinyconv.ir.graph import Binding, Network, Node
from tinyconv.ir.index import ceil_div
from tinyconv.ir.target import Cpu, Target
from tinyconv.ir.types import Layout, Shape, TensorType
from tinyconv.passes.algorithms.toom_cook import MOST_PRODUCTS, matrices
from tinyconv.passes.algorithms.winograd import is_exact
from tinyconv.passes.cpu.operands import LEAST_PACKED_READS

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

Convolution = ops.Conv | ops.ConvTranspose | ops.WeightGradient


@dataclass(frozen=True)
class Setting:
    """All that a choice depends on, apart from the convolution itself."""

    target: Target
    layout: str
    winograd: bool


def _winograd_tiles(op: ops.Conv, layer: Layer) -> list[tuple[int, ...]]:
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


def against_winograd(
    op: ops.Conv | ops.WeightGradient, layer: Layer, setting: Setting
) -> str | None:
    """Why "auto" does not consider it, if so."""
    weight = layer.weight_shape(op)
    if isinstance(op, ops.WeightGradient):
        op = op.conv
    if not any(op.winograd_axes(weight)):
        return "needs an axis on which the kernel is longer than the stride"
    if not setting.winograd:
        return "is off, as with winograd=False and on a GPU"
    inputs = weight[1] * math.prod(op.folds(weight))
    if min(weight[0] // op.groups, inputs) < LEAST_WINOGRAD_CHANNELS:
        return f"needs {LEAST_WINOGRAD_CHANNELS} channels in and out to share its transforms"
    if layer.binding == Binding.CONSTANT and not op.bits:
        return "would blur the exact results of a designed filter"
    return None


class Layer(NamedTuple):
    x: TensorType
    weight: TensorType
    binding: Binding  # of the weight
    edges: tuple[Layout | None, Layout | None]  # of x and the result, where the caller sets them

    @property
    def is_passed(self) -> bool:
        """Whether the weight comes with each call, and so must be prepared on each."""
        return self.binding == Binding.INPUT

    @staticmethod
    def of(network: Network, node: Node) -> Layer:
        types = (operand.type for operand in network.operands(node)[:2])
        x, weight = (TensorType.plain(at_size_hints(type_.shape), type_.dtype) for type_ in types)
        source, shape = network[node.inputs[0]], node.type.shape
        if isinstance(node.op, ops.Conv) and 0 in at_size_hints(shape):  # a phase, at other sizes
            lacking = zip(x.shape[2:], at_size_hints(shape[2:]), node.op.stride, strict=True)
            cells = (size + stride * (not made) for size, made, stride in lacking)
            x = TensorType.plain((*x.shape[:2], *cells), x.dtype)
        binding = network.bindings[node.inputs[1]]
        given = source.type.layout if isinstance(source.op, ops.Input) else None
        while network.is_private(node) and isinstance(network.readers(node)[0].op, ops.Elementwise):
            node = network.readers(node)[0]
        wanted = next((o.layout for o in network.outputs if o.value == node.name), None)
        return Layer(x, weight, binding, (given, wanted if node.type.shape == shape else None))

    def weight_shape(self, op: Convolution) -> Shape:
        is_gradient = isinstance(op, ops.WeightGradient)
        return op.infer(self.x, self.weight).shape if is_gradient else self.weight.shape


def _gradient_candidates(
    op: ops.WeightGradient, layer: Layer, setting: Setting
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
    is_allowed = op.algorithm == "auto" and not against_winograd(op, layer, setting)
    if op.algorithm == "winograd" or is_allowed:
        twin = layer._replace(weight=TensorType.plain(weight, layer.x.dtype), edges=(None, None))
        for tile in _winograd_tiles(op.conv, twin)[:2]:
            sides = zip(tile, op.conv.dense_taps(weight), strict=True)
            points, tiles = (
                math.prod(m + r - 1 for m, r in sides if m > 1),
                pixels // math.prod(tile),
            )
            part = max(min(fitting // points, tiles // LEAST_PARTS), FEWEST_TILES)
            yield replace(op, algorithm="winograd", tile=tile, part=part, staged_weights=True)


def candidates_for(op: Convolution, layer: Layer, setting: Setting) -> Iterator[Convolution]:
    if isinstance(op, ops.WeightGradient):
        yield from _gradient_candidates(op, layer, setting)
        return
    weight, is_cpu = layer.weight, isinstance(setting.target, Cpu)
    is_large = layer.is_passed and is_cpu and weight.size >= LEAST_STAGED_WEIGHTS
    for own in _algorithms(op, layer, setting):
        yield own
        if isinstance(own, ops.Conv) and own.algorithm in ("direct", "winograd") and is_large:
            is_wide = weight.shape[0] // own.groups >= LEAST_WINOGRAD_CHANNELS
            yield from [replace(own, staged_weights=True)] * (is_wide and not own.bits)


def _algorithms(
    op: ops.Conv | ops.ConvTranspose, layer: Layer, setting: Setting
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
        if op.algorithm == "winograd" or (auto and not against_winograd(op, layer, setting)):
            tiles = _winograd_tiles(op, layer)
            yield from (replace(op, algorithm="winograd", tile=tile) for tile in tiles)
    elif auto or op.algorithm == "subpixel":
        phased = replace(op, algorithm="subpixel", phase_algorithm="auto") if auto else op
        yield replace(phased, shared_window=True)
        if 1 < math.prod(op.stride) <= MOST_SEPARATE_PHASES:
            yield phased
        if auto:
            yield replace(op, algorithm="gemm_col2im")
