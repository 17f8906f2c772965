"""Computes a small depthwise layer inside the pointwise one that reads it, where that is cheaper.

    %d = [n, g, w] += x[n, g, w + k] * weight[g, k]       %d = [n, c, w] = x[n, c, w] * weight[0, c]
    %y = [n, o, w] += d[n, c, w] * weight[o, c]      ->        + x[n, c, w + 1] * weight[1, c]

This is the GPU's pass `inline_depthwise`. With its taps unrolled the layer is no longer a
reduction, so `fuse_gathers` moves it into the product's copy to shared memory. That saves a launch,
and the widest values of a mobile network never reach memory.
"""

from __future__ import annotations

from functools import partial, reduce
from itertools import product
from operator import add

from tinyconv.ir import ops
from tinyconv.ir.expr import substitute
from tinyconv.ir.formula import Formula, extents, tensor_axes
from tinyconv.ir.graph import Network, Node
from tinyconv.ir.index import IndexLike, Var
from tinyconv.ir.target import Gpu
from tinyconv.ir.tiling import BlockTiling
from tinyconv.passes.gpu import plan
from tinyconv.passes.gpu.feed import feed_of
from tinyconv.passes.gpu.problem import Feed, GpuProblem
from tinyconv.passes.gpu.reductions import with_thread_operands
from tinyconv.passes.graph.queries import is_inlined, is_reduction, pointwise_operands, roles
from tinyconv.passes.graph.rewriter import Rewriter, rewrite

MOST_TAPS = 9
LONGEST_ACTIVATION = 3  # nodes between the two layers, with the bias


def _is_pointwise_product(network: Network, reduction: Node, node: Node) -> bool:
    """Whether `reduction` is a 1x1 layer, with no groups or stride, whose input is `node`."""
    problem = GpuProblem(network.formula(reduction))
    sizes = problem.exact_sizes
    read_as = [role for role, name in roles(reduction).items() if name == node.name]
    is_dense = sizes.weighted and sizes.groups == 1 and sizes.depth == sizes.terms
    reads_each_once = sizes.pixels * sizes.terms == node.type.size
    return is_dense and reads_each_once and read_as == [problem.input.buffer.name]


def _pointwise_reader(network: Network, node: Node) -> Node | None:
    """Returns the 1x1 layer, if any, that alone reads `node` after a bias and an activation."""
    for _ in range(LONGEST_ACTIVATION + 1):
        if not network.has_one_reader(node):
            break
        (reader,) = network.readers(node)
        if is_reduction(reader):
            return reader if _is_pointwise_product(network, reader, node) else None
        if not is_inlined(reader) or node.name not in pointwise_operands(network, reader):
            break
        node = reader
    return None


def _should_inline(
    network: Network, depthwise: Node, pointwise: Node, gpu: Gpu, choice: bool | None
) -> bool:
    """Whether the two layers can be one kernel, and that is cheaper than two or is the `choice`."""
    first, second = network.formula(depthwise), network.formula(pointwise)
    feed = feed_of(network, depthwise)
    inlined = Feed(computed=True, rounded=False, loads=GpuProblem(first).sizes.terms)
    together, tiling = plan.best_gpu_tiling(second, gpu, inlined)
    apart = plan.best_gpu_tiling(first, gpu, feed)[0] + plan.best_gpu_tiling(second, gpu)[0]
    is_wanted = together < apart if choice is None else choice
    return is_wanted and feed.contiguous and isinstance(tiling, BlockTiling)


def _unroll_depthwise(rewriter: Rewriter, node: Node, gpu: Gpu, choice: bool | None) -> Node | None:
    """Replaces a depthwise layer with the sum of its taps, written out.

    A lowered depthwise layer is a reduction over each group, and then an `InsertSlices` that makes
    channels of the groups. This rule matches when `node` is the latter.
    """
    network = rewriter.old
    if not isinstance(node.op, ops.InsertSlices) or len(node.inputs) > 1:
        return None
    depthwise = network[node.inputs[0]]
    if not is_reduction(depthwise) or depthwise.tiling:
        return None
    problem = GpuProblem(network.formula(depthwise))
    sizes, sum_axes = problem.exact_sizes, problem.formula.axes
    is_depthwise = sizes.weighted and sizes.channels == sizes.depth == 1
    if not (is_depthwise and sizes.terms in range(2, MOST_TAPS + 1)):
        return None

    # The insertion must do no more than drop or add axes of size 1.
    piece = node.op.pieces[0]
    renaming = dict(zip(piece.axes, sum_axes, strict=True))
    placed = [position.substitute(renaming).variable for position in piece.at]
    keeps_order = [axis for axis in placed if axis] == [a for a in sum_axes if a.extent != 1]
    if not (keeps_order and sizes.results == node.type.size):
        return None
    pointwise = _pointwise_reader(network, node)
    if not (pointwise and _should_inline(network, depthwise, pointwise, gpu, choice)):
        return None

    formula = with_thread_operands(rewriter, rewriter.open(depthwise), gpu)
    axes = tensor_axes(node.type.shape)
    new_axes: dict[Var, IndexLike] = {
        old: new for old, new in zip(placed, axes, strict=True) if old
    }
    terms = []
    for tap in product(*map(range, extents(formula.over))):
        at_tap = dict(zip(formula.over, tap, strict=True))
        terms.append(substitute(formula.value, {**new_axes, **at_tap}))
    return rewriter.compute("depthwise", Formula(axes, reduce(add, terms)))


def inline_depthwise(network: Network, gpu: Gpu, choice: bool | None = None) -> Network:
    """Unrolls each depthwise layer that is cheaper inside its reader.

    `choice` overrules the cost model, so that both ways can be timed.
    """
    return rewrite(network, partial(_unroll_depthwise, gpu=gpu, choice=choice))
