"""Computes a small depthwise layer inside the pointwise one that reads it, where that is cheaper.

    %d = [n, g, w] += x[n, g, w + k] * weight[g, k]       %d = [n, c, w] = x[n, c, w] * weight[0, c]
    %y = [n, o, w] += d[n, c, w] * weight[o, c]      ->        + x[n, c, w + 1] * weight[1, c]

Spelled out, it is no longer a reduction, so `fuse_gathers` moves it into the product's copy to
shared memory. That saves a launch, and the widest values of a mobile network never reach memory.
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
from tinyconv.passes.gpu.problem import Feed, Problem
from tinyconv.passes.gpu.reductions import in_threads
from tinyconv.passes.graph.fusion import is_inlined, is_reduction, pointwise_operands, roles
from tinyconv.passes.graph.rewriter import Rewriter, rewrite

MOST_TAPS = 9
LONGEST_ACTIVATION = 3  # nodes, with the bias


def _pointwise_reader(network: Network, node: Node) -> Node | None:
    """The product, if any, that reads each element once after a bias and an activation."""
    for _ in range(LONGEST_ACTIVATION + 1):
        if not network.is_private(node):
            break
        (reader,) = network.readers(node)
        if is_reduction(reader):
            problem = Problem(network.formula(reader))
            sizes, own = problem.exact_sizes, problem.input.buffer.name
            is_dense = sizes.weighted and sizes.groups == 1 and sizes.depth == sizes.terms
            is_input = [role for role, name in roles(reader).items() if name == node.name] == [own]
            fits = is_dense and is_input and sizes.pixels * sizes.terms == node.type.size
            return reader if fits else None
        if not is_inlined(reader) or node.name not in pointwise_operands(network, reader):
            break
        node = reader
    return None


def _is_worth_it(
    network: Network, depthwise: Node, pointwise: Node, gpu: Gpu, choice: bool | None
) -> bool:
    first, second = network.formula(depthwise), network.formula(pointwise)
    feed = plan.feed_of(network, depthwise)
    inlined = Feed(computed=True, rounded=False, loads=Problem(first).sizes.terms)
    together, tiling = plan.best_gpu_tiling(second, gpu, inlined)
    apart = plan.best_gpu_tiling(first, gpu, feed)[0] + plan.best_gpu_tiling(second, gpu)[0]
    is_wanted = together < apart if choice is None else choice
    return is_wanted and feed.contiguous and isinstance(tiling, BlockTiling)


def _spell_out(rewriter: Rewriter, node: Node, gpu: Gpu, choice: bool | None) -> Node | None:
    """`node` puts the groups of a reduction in the place of channels."""
    network = rewriter.old
    if not isinstance(node.op, ops.InsertSlices) or len(node.inputs) > 1:
        return None
    depthwise = network[node.inputs[0]]
    if not is_reduction(depthwise) or depthwise.tiling:
        return None
    problem, pointwise = Problem(network.formula(depthwise)), _pointwise_reader(network, node)
    sizes, (piece, *_) = problem.exact_sizes, node.op.pieces
    own = dict(zip(piece.axes, problem.formula.axes, strict=True))
    at = [position.substitute(own).variable for position in piece.at]
    is_small = (
        sizes.weighted
        and sizes.channels == sizes.depth == 1
        and sizes.terms in range(2, MOST_TAPS + 1)
    )
    is_renaming = [v for v in at if v] == [a for a in problem.formula.axes if a.extent != 1]
    is_whole = is_renaming and sizes.results == node.type.size
    if not (
        is_small
        and is_whole
        and pointwise
        and _is_worth_it(network, depthwise, pointwise, gpu, choice)
    ):
        return None

    formula = in_threads(rewriter, rewriter.open(depthwise), gpu)
    axes = tensor_axes(node.type.shape)
    names: dict[Var, IndexLike] = {old: new for old, new in zip(at, axes, strict=True) if old}
    taps = (
        dict(zip(formula.over, steps, strict=True))
        for steps in product(*map(range, extents(formula.over)))
    )
    terms = (substitute(formula.value, {**names, **tap}) for tap in taps)
    return rewriter.compute("depthwise", Formula(axes, reduce(add, terms)))


def inline_depthwise(network: Network, gpu: Gpu, choice: bool | None = None) -> Network:
    """A `choice` overrules the cost model, for timing both ways."""
    return rewrite(network, partial(_spell_out, gpu=gpu, choice=choice))
