"""Lists the algorithms that are worth pricing for a convolution, each with its parameters.

A candidate is the convolution's own op with `algorithm` set, and with it Winograd's tile or the
length of a partial sum. The rules here only prune; `choice.py` prices what is left.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import NamedTuple

from tinyconv.ir import ops
from tinyconv.ir.binding import at_size_hints
from tinyconv.ir.graph import BindingTime, Network, Node
from tinyconv.ir.sizes import ceil_div
from tinyconv.ir.target import Cpu, Target
from tinyconv.ir.types import Layout, Shape, TensorType
from tinyconv.passes.algorithms.toom_cook import MOST_PRODUCTS, matrices
from tinyconv.passes.algorithms.winograd import is_exact
from tinyconv.passes.cpu.operands import LEAST_PACKED_READS
from tinyconv.passes.graph.layout import input_layout
from tinyconv.passes.graph.lookahead import layout_after_epilogue

# How many times Winograd may multiply the rounding error. A direct float32 sum is off by up to
# about 6e-7 of the largest result, and the promised bound is 2e-5.
MOST_ERROR_GROWTH = 20.0
MOST_STEM_GROWTH = 10.0  # Every later layer amplifies the first one's error.

WINOGRAD_FINALISTS = 3  # tiles that are priced
LEAST_WINOGRAD_CHANNELS = 8  # With fewer, the transforms cost more than they save.
MOST_WINOGRAD_POINTS = 64  # Each point of a transformed tile is unrolled code.
# A strided convolution is split into phases, which multiplies the input to be transformed. So it
# must need this many times fewer products.
LEAST_PHASE_SAVING = 1.75
LIGHTER = 0.8  # A tile with more products is priced only if its weights shrink by this factor.

LEAST_STAGED_WEIGHTS = 1 << 16  # Fewer weights are prepared before the sum, and not in its tasks.
MOST_SEPARATE_PHASES = 4  # Each phase of a transposed convolution is a loop nest of its own.

# A weight gradient's sum is split into parts. Each is written and read again, so it needs length.
LEAST_PARTS = 8
SHORTEST_PART = 512  # pixels
SHORTEST_WINOGRAD_PART = 64  # tiles

Convolution = ops.Conv | ops.ConvTranspose | ops.WeightGradient


@dataclass(frozen=True)
class Setting:
    """All that a choice depends on, apart from the convolution itself."""

    target: Target
    layout: str  # "auto", "NCHW" or "NHWC"
    winograd: bool  # whether "auto" may choose it


class ConvSite(NamedTuple):
    """What a choice needs to know of the place where a convolution stands, at the size hints.

    It holds no names, so equal layers share one cached price.
    """

    x: TensorType
    weight: TensorType  # the second operand; for a weight gradient, the gradient of the result
    binding: BindingTime  # when the weight is known
    input_layout: Layout | None  # of x, if the caller fixes it
    result_layout: Layout | None  # of the result, if the caller fixes it

    @property
    def weight_is_input(self) -> bool:
        """Whether the weight comes with each call, and so must be prepared on each."""
        return self.binding == BindingTime.INPUT

    def weight_shape(self, op: Convolution) -> Shape:
        """Returns the shape of the filters, which for a weight gradient is that of its result."""
        if isinstance(op, ops.WeightGradient):
            return op.infer(self.x, self.weight).shape
        return self.weight.shape


def site_of(network: Network, node: Node) -> ConvSite:
    """Describes the operands and surroundings of a convolution."""
    x, weight = network.operands(node)[:2]
    x_shape = at_size_hints(x.type).shape
    result_shape = at_size_hints(node.type.shape)
    if isinstance(node.op, ops.Conv) and 0 in result_shape:
        # This phase of a transposed convolution has results only at other sizes. Price it with one.
        axes = zip(x_shape[2:], result_shape[2:], node.op.stride, strict=True)
        spatial = (size if results else size + stride for size, results, stride in axes)
        x_shape = (*x_shape[:2], *spatial)
    return ConvSite(
        TensorType.plain(x_shape, x.type.dtype),
        TensorType.plain(at_size_hints(weight.type).shape, weight.type.dtype),
        network.bindings[weight.name],
        input_layout(x),
        layout_after_epilogue(network, node),
    )


def why_not_winograd(
    op: ops.Conv | ops.WeightGradient, site: ConvSite, setting: Setting
) -> str | None:
    """Returns the reason why "auto" does not consider Winograd, or None if it does."""
    weight = site.weight_shape(op)
    if isinstance(op, ops.WeightGradient):
        op = op.conv
    if not any(op.winograd_axes(weight)):
        return "needs an axis on which the kernel is longer than the stride"
    if not setting.winograd:
        return "is off, as with winograd=False and on a GPU"
    inputs = weight[1] * math.prod(op.folds(weight))
    if min(weight[0] // op.groups, inputs) < LEAST_WINOGRAD_CHANNELS:
        return f"needs {LEAST_WINOGRAD_CHANNELS} channels in and out to share its transforms"
    if site.binding == BindingTime.CONSTANT and not op.bits:
        return "would blur the exact results of a designed filter"
    return None


class _WinogradTile(NamedTuple):
    """A tile and its work for one pair of channels. Tiles sort by their products."""

    products: int
    weights: int  # once they are transformed
    tile: tuple[int, ...]  # results on each spatial axis; 1 leaves an axis untransformed


def _is_accurate(op: ops.Conv, site: ConvSite, axes: list[tuple[int, int]], phases: int) -> bool:
    """Whether F(m, r) on each of `axes` is exact for integers, or close enough for floats."""
    if op.bits:
        return site.weight.dtype == "int8" and is_exact(axes, op.bits)
    is_strided_stem = site.input_layout and not site.result_layout and phases > 1
    growth = math.prod(matrices(m, r).error_growth for m, r in axes)
    return growth <= (MOST_STEM_GROWTH if is_strided_stem else MOST_ERROR_GROWTH)


def _transformed_taps(op: ops.Conv, weight: Shape, tile: Sequence[int]) -> int:
    """Counts the weights that Winograd's algorithm has for one pair of channels."""
    axes = zip(tile, op.dense_taps(weight), op.folds(weight), weight[2:], strict=True)
    return math.prod(phases * (m + r - 1) if m > 1 else whole for m, r, phases, whole in axes)


def weight_growth(op: Convolution, site: ConvSite) -> int:
    """Returns the bytes of weights that a program keeps for a candidate, besides the plain ones."""
    if not (isinstance(op, ops.Conv) and op.tile) or site.weight_is_input:
        return 0
    weight = site.weight.shape
    shape = (*weight[:2], _transformed_taps(op, weight, op.tile))
    return TensorType.plain(shape, "int16" if op.bits else site.weight.dtype).bytes


def _usable_tiles(op: ops.Conv, site: ConvSite) -> Iterator[_WinogradTile]:
    """Yields each Winograd tile that is accurate and, unless Winograd was asked for, saves enough.

    As in F(m, r), `m` counts the results of a tile on one axis, and `r` the taps.
    """
    weight = site.weight.shape
    kernel = weight[2:]
    pixels = op.infer(site.x, site.weight).shape[2:]
    taps = op.dense_taps(weight)
    axis_phases = op.folds(weight)
    for tile in product(*(range(1, MOST_PRODUCTS - r + 2) if r > 1 else [1] for r in taps)):
        axes = [(m, r) for m, r in zip(tile, taps, strict=True) if m > 1]
        phases = math.prod(n for m, n in zip(tile, axis_phases, strict=True) if m > 1)
        points = math.prod(m + r - 1 for m, r in axes)
        if not axes or points > MOST_WINOGRAD_POINTS or not _is_accurate(op, site, axes, phases):
            continue
        weights = _transformed_taps(op, weight, tile)
        products = weights
        for size, dilation, m in zip(pixels, op.dilation, tile, strict=True):
            products *= size if m == 1 else ceil_div(size, dilation * m) * dilation
        has_channels = weight[1] * phases >= LEAST_WINOGRAD_CHANNELS
        saves = phases == 1 or LEAST_PHASE_SAVING * products <= math.prod(pixels + kernel)
        if (has_channels and saves) or op.algorithm == "winograd":
            yield _WinogradTile(products, weights, tile)


def _winograd_tiles(op: ops.Conv, site: ConvSite) -> list[tuple[int, ...]]:
    """Returns the tile with the fewest products, and then a few with fewer weights to stream."""
    tiles = []
    most_weights = math.inf
    for option in sorted(_usable_tiles(op, site)):
        if option.weights < most_weights:
            tiles.append(option.tile)
            most_weights = LIGHTER * option.weights
    return tiles[:WINOGRAD_FINALISTS]


def _gradient_candidates(
    op: ops.WeightGradient, site: ConvSite, setting: Setting
) -> Iterator[ops.WeightGradient]:
    """Yields candidates whose sum over pixels goes in parts, each with its input in half of L2."""
    cpu = setting.target
    if not isinstance(cpu, Cpu):
        yield replace(op, algorithm="direct")
        return
    weight = site.weight_shape(op)
    pixels = site.weight.size // weight[0]
    pixels_in_cache = cpu.l2 // 2 * pixels // site.x.bytes

    if op.algorithm != "winograd":
        part = max(min(pixels_in_cache, pixels // LEAST_PARTS), SHORTEST_PART)
        staged = math.prod(weight[1:]) >= LEAST_PACKED_READS and weight[0] // op.groups > 1
        yield replace(op, algorithm="direct", part=part, staged_weights=staged)
        # If the partial sums are large beside the input, one unsplit sum may be cheaper.
        partial_sums = math.prod(weight) * (pixels // part)
        if 4 * partial_sums > site.x.size:
            yield replace(op, algorithm="direct", part=0, staged_weights=staged)

    if _considers_winograd(op, site, setting):
        forward = ConvSite(site.x, TensorType.plain(weight, site.x.dtype), site.binding, None, None)
        for tile in _winograd_tiles(op.conv, forward)[:2]:
            axes = zip(tile, op.conv.dense_taps(weight), strict=True)
            points = math.prod(m + r - 1 for m, r in axes if m > 1)
            tiles = pixels // math.prod(tile)
            part = max(min(pixels_in_cache // points, tiles // LEAST_PARTS), SHORTEST_WINOGRAD_PART)
            yield replace(op, algorithm="winograd", tile=tile, part=part, staged_weights=True)


def _considers_winograd(
    op: ops.Conv | ops.WeightGradient, site: ConvSite, setting: Setting
) -> bool:
    if op.algorithm == "auto":
        return why_not_winograd(op, site, setting) is None
    return op.algorithm == "winograd"


def _conv_candidates(op: ops.Conv, site: ConvSite, setting: Setting) -> Iterator[ops.Conv]:
    if op.algorithm == "auto":
        yield replace(op, algorithm="direct")
    if op.algorithm == "auto" and isinstance(setting.target, Cpu):
        outputs = site.weight.shape[0] // op.groups
        inputs = site.weight.shape[1]
        lanes = setting.target.lanes(site.x.dtype)
        if 2 * op.groups > lanes > outputs and outputs * inputs > 1:
            yield replace(op, algorithm="across_groups")
        # Vectors along a strided signal need shuffles, which im2col does only once.
        if op.stride[-1] > 1 and inputs == 1 and lanes <= outputs:
            yield replace(op, algorithm="im2col")
    if _considers_winograd(op, site, setting):
        for tile in _winograd_tiles(op, site):
            yield replace(op, algorithm="winograd", tile=tile)


def _may_stage_weights(op: ops.Conv, site: ConvSite, setting: Setting) -> bool:
    """Whether it is worth pricing tasks that each prepare the weights that they read."""
    if not (site.weight_is_input and isinstance(setting.target, Cpu)):
        return False
    is_large = site.weight.size >= LEAST_STAGED_WEIGHTS
    is_wide = site.weight.shape[0] // op.groups >= LEAST_WINOGRAD_CHANNELS
    return is_large and is_wide and op.algorithm in ("direct", "winograd") and not op.bits


def _transposed_candidates(op: ops.ConvTranspose) -> Iterator[ops.ConvTranspose]:
    if op.algorithm == "auto":
        yield replace(op, algorithm="direct")
        subpixel = replace(op, algorithm="subpixel", phase_algorithm="auto")
    elif op.algorithm == "subpixel":
        subpixel = op
    else:
        return
    yield replace(subpixel, shared_window=True)
    if 1 < math.prod(op.stride) <= MOST_SEPARATE_PHASES:
        yield subpixel
    if op.algorithm == "auto":
        yield replace(op, algorithm="gemm_col2im")


def candidates_for(op: Convolution, site: ConvSite, setting: Setting) -> Iterator[Convolution]:
    """Yields the candidates to price. There are none if `op` names an algorithm with no options."""
    if isinstance(op, ops.WeightGradient):
        yield from _gradient_candidates(op, site, setting)
    elif isinstance(op, ops.ConvTranspose):
        yield from _transposed_candidates(op)
    else:
        for candidate in _conv_candidates(op, site, setting):
            yield candidate
            if _may_stage_weights(candidate, site, setting):
                yield replace(candidate, staged_weights=True)
