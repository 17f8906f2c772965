"""Chooses each convolution's algorithm: the one whose kernels the cost model finds cheapest.

    %y = conv(%x, %w)    ->    %y = conv(%x, %w, algorithm='winograd', tile=(4, 4))

A candidate is priced by lowering it alone with the real passes, so no algorithm needs a cost
formula of its own.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import product

from tinyconv.cache import remembered
from tinyconv.ir import ops
from tinyconv.ir.graph import Network, Node, Output, make_node
from tinyconv.ir.index import ceil_div
from tinyconv.ir.ops.convolution import (
    CONV_ALGORITHMS,
    LONGEST_WINOGRAD_KERNEL,
    TRANSPOSED_ALGORITHMS,
)
from tinyconv.ir.target import Gpu, Target
from tinyconv.ir.types import Shape, TensorType
from tinyconv.passes.algorithms.convolution import lower_conv
from tinyconv.passes.algorithms.toom_cook import MOST_PRODUCTS, matrices
from tinyconv.passes.algorithms.transposed import lower_transposed
from tinyconv.passes.cpu.cost import byte_cost
from tinyconv.passes.cpu.problem import describe
from tinyconv.passes.cpu.tiles import best_tiling
from tinyconv.passes.gpu.plan import best_gpu_tiling
from tinyconv.passes.graph.fusion import fuse_epilogues, is_reduction
from tinyconv.passes.graph.layout import assign_layout, preferred_layout

# A direct float32 sum is off by up to about 6e-7 of the largest result, and the bound is 2e-5.
MOST_ERROR_GROWTH = 20.0
WINOGRAD_FINALISTS = 3
LEAST_WINOGRAD_CHANNELS = 8
MOST_WINOGRAD_POINTS = 64  # each is unrolled code
MOST_SEPARATE_PHASES = 4  # each is a loop nest of its own

NEVER_CHOSEN = {
    "im2col": "does the work of direct, and copies every window too",
    "zero_insert": "does the work of direct, and multiplies inserted zeros too",
}

Convolution = ops.Conv | ops.ConvTranspose


@dataclass(frozen=True)
class Setting:
    """All that a choice depends on, apart from the convolution itself."""

    target: Target
    layout: str
    winograd: bool


def _winograd_tiles(op: ops.Conv, weight: Shape, result: Shape) -> list[tuple[int, ...]]:
    """Accurate enough tiles: for each number of points, the one with the fewest products."""
    kernel = weight[2:]
    sizes = (
        range(1, MOST_PRODUCTS - taps + 2) if applies else [1]
        for applies, taps in zip(op.winograd_axes(weight), kernel, strict=True)
    )
    found = []
    for tile in product(*sizes):
        tiled = [(m, r) for m, r in zip(tile, kernel, strict=True) if m > 1]
        points = math.prod(m + r - 1 for m, r in tiled)
        growth = math.prod(matrices(m, r).error_growth for m, r in tiled)
        if tiled and growth <= MOST_ERROR_GROWTH and points <= MOST_WINOGRAD_POINTS:
            geometry = zip(result[2:], op.dilation, tile, kernel, strict=True)
            products = math.prod(
                size * r if m == 1 else ceil_div(size, d * m) * d * (m + r - 1)
                for size, d, m, r in geometry
            )
            found.append((products, points, tile))

    # A tile with more products is still worth a look if it has fewer weights to stream.
    tiles: list[tuple[int, ...]] = []
    lightest = math.inf
    for _, _, tile in sorted(found):
        weights = math.prod(m + r - 1 for m, r in zip(tile, kernel, strict=True))
        if weights < lightest:
            tiles.append(tile)
            lightest = 0.8 * weights
    return tiles[:WINOGRAD_FINALISTS]


def _against_winograd(op: ops.Conv, weight: Shape, allowed: bool) -> str | None:
    """Why "auto" does not consider it, if so."""
    if not any(op.winograd_axes(weight)):
        return f"needs an axis with stride 1 and 2 to {LONGEST_WINOGRAD_KERNEL} taps"
    if not allowed:
        return "is off, as with winograd=False and on a GPU"
    if min(weight[0] // op.groups, weight[1]) < LEAST_WINOGRAD_CHANNELS:
        return f"needs {LEAST_WINOGRAD_CHANNELS} channels in and out to share its transforms"
    return None


def _candidates(
    op: Convolution, types: tuple[TensorType, ...], winograd: bool
) -> Iterator[Convolution]:
    auto, weight = op.algorithm == "auto", types[1].shape
    if auto:
        yield replace(op, algorithm="direct")
    if isinstance(op, ops.Conv):
        if op.algorithm == "winograd" or (auto and not _against_winograd(op, weight, winograd)):
            tiles = _winograd_tiles(op, weight, op.infer(*types).shape)
            yield from (replace(op, algorithm="winograd", tile=tile) for tile in tiles)
    elif auto or op.algorithm == "subpixel":
        phased = replace(op, algorithm="subpixel", phase_algorithm="auto" if auto else "direct")
        yield replace(phased, shared_window=True)
        if 1 < math.prod(op.stride) <= MOST_SEPARATE_PHASES:
            yield phased
        if auto:
            yield replace(op, algorithm="gemm_col2im")


def _node_cycles(network: Network, node: Node, target: Target) -> float:
    if isinstance(target, Gpu):
        return best_gpu_tiling(network.formula(node), target)[0] if is_reduction(node) else 0.0
    cycles = best_tiling(describe(network, node), target)[0] if is_reduction(node) else 0.0
    written = node.type.bytes * (node.kernel == node.name)
    return cycles + written * byte_cost(written, target)


@remembered
def _cycles(op: Convolution, types: tuple[TensorType, ...], setting: Setting) -> float:
    target = setting.target
    x = replace(types[0], layout=preferred_layout(types[0], target, setting.layout))
    inputs = [make_node("x", ops.Input(x), []), make_node("weight", ops.Input(types[1]), [])]
    y = make_node("y", op, inputs)
    network = Network(
        (*inputs, y), (Output("y", "y", preferred_layout(y.type, target, setting.layout)),)
    )
    if isinstance(op, ops.ConvTranspose):
        network = choose_algorithms(lower_transposed(network), ops.Conv, setting)
    network = assign_layout(fuse_epilogues(lower_conv(network)), target, setting.layout)

    cycles, from_x = 0.0, {"x"}  # what depends on the weights alone is computed once
    for node in network.nodes:
        if not from_x.isdisjoint(node.inputs):
            from_x.add(node.name)
            cycles += _node_cycles(network, node, target)
    return cycles


def _choose(op: Convolution, types: tuple[TensorType, ...], setting: Setting) -> Convolution:
    candidates = list(_candidates(op, types, setting.winograd))
    if len(candidates) < 2:
        return candidates[0] if candidates else op
    return min(candidates, key=lambda candidate: _cycles(candidate, types, setting))


def _plain_types(network: Network, node: Node) -> tuple[TensorType, ...]:
    return tuple(TensorType.plain(n.type.shape, n.type.dtype) for n in network.operands(node)[:2])


def choose_algorithms(network: Network, kind: type[Convolution], setting: Setting) -> Network:
    def decide(node: Node) -> Node:
        if not isinstance(node.op, kind):
            return node
        return replace(node, op=_choose(node.op, _plain_types(network, node), setting))

    return replace(network, nodes=tuple(map(decide, network.nodes)))


@dataclass(frozen=True)
class Choice:
    """A convolution's algorithm, and for each of the others, why it lost."""

    layer: str
    algorithm: str
    rivals: Mapping[str, str]


def _title(op: Convolution, weight: Shape) -> str:
    if isinstance(op, ops.Conv) and op.tile:
        return "winograd F({}, {})".format(*("x".join(map(str, s)) for s in (op.tile, weight[2:])))
    if isinstance(op, ops.ConvTranspose) and op.algorithm == "subpixel":
        return "subpixel" if op.shared_window else "subpixel by phase"
    return op.algorithm


def explain_choice(network: Network, node: Node, setting: Setting) -> Choice:
    """What `choose_algorithms` does with a node, priced again."""
    op, types = node.op, _plain_types(network, node)
    assert isinstance(op, Convolution)
    weight, winner = types[1].shape, _choose(op, types, setting)
    candidates = list(_candidates(op, types, setting.winograd))
    rivals = {}
    for loser in (candidate for candidate in candidates if candidate != winner):
        ratio = _cycles(loser, types, setting) / _cycles(winner, types, setting)
        rivals[_title(loser, weight)] = f"is predicted to take {ratio:.2f} times as long"
    for other in CONV_ALGORITHMS if isinstance(op, ops.Conv) else TRANSPOSED_ALGORITHMS:
        if other in (winner.algorithm, *(candidate.algorithm for candidate in candidates)):
            continue
        if op.algorithm != "auto":
            rivals[other] = f"was not considered: {op.algorithm} was asked for"
        elif isinstance(op, ops.Conv) and other == "winograd":
            against = _against_winograd(op, weight, setting.winograd)
            rivals[other] = against or "has no tile that is accurate enough"
        else:
            rivals[other] = NEVER_CHOSEN[other]
    return Choice(node.layer, _title(winner, weight), rivals)
