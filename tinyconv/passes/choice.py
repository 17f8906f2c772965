"""Chooses each convolution's algorithm: the one whose kernels the cost model finds cheapest.

    %y = conv(%x, %w)    ->    %y = conv(%x, %w, algorithm='winograd', tile=(4, 4))

A candidate is priced by lowering it alone with the real passes, so no algorithm needs a cost
formula of its own.
"""

from __future__ import annotations

from collections.abc import Container, Mapping
from dataclasses import dataclass, replace
from types import UnionType

import numpy as np

from tinyconv.cache import remembered
from tinyconv.ir import ops
from tinyconv.ir.binding import at_size_hints
from tinyconv.ir.graph import Binding, Network, Node, Output, make_node
from tinyconv.ir.target import Cpu, Gpu, Target
from tinyconv.ir.types import Shape
from tinyconv.passes.algorithms.convolution import lower_conv
from tinyconv.passes.algorithms.transposed import lower_transposed
from tinyconv.passes.candidates import Convolution as Convolution
from tinyconv.passes.candidates import Layer, against_winograd, candidates_for
from tinyconv.passes.candidates import Setting as Setting
from tinyconv.passes.cpu.cost import byte_cost
from tinyconv.passes.cpu.dots import form_dots
from tinyconv.passes.cpu.problem import describe
from tinyconv.passes.cpu.tiles import best_tiling
from tinyconv.passes.gpu.plan import best_gpu_tiling
from tinyconv.passes.graph.fusion import fuse_epilogues, is_reduction, is_safeguard, weight_stages
from tinyconv.passes.graph.layout import assign_layout, preferred_layout
from tinyconv.passes.steering import UNDECIDED, among

PACKING, REWRITING = 1.2, 2.0  # cycles for each weight that a call packs, or regroups or transforms
REGROUPING_MARGIN = 1.2  # a transposed layer that regroups them runs this much over its prediction
ROUNDING_MARGIN = 1.15  # for converting its input, and since a tie should go to the accurate side

NOT_CONSIDERED = {
    "across_groups": "is for many groups that each fill no vector, on a CPU",
    "im2col": "does the work of direct, and copies every window too",
    "zero_insert": "does the work of direct, and multiplies inserted zeros too",
}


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
def _cycles(op: Convolution, layer: Layer, setting: Setting) -> float:
    target = setting.target
    x = replace(layer.x, layout=layer.edges[0] or preferred_layout(layer.x, target, setting.layout))
    zeros = np.broadcast_to(np.zeros((), layer.weight.dtype), layer.weight.shape)
    constant = ops.Constant(zeros, is_parameter=layer.binding == Binding.PARAMETER)
    weight = ops.Input(layer.weight) if layer.is_passed else constant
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
        if is_prepared and not is_safeguard(node):
            cycles += _preparing(network, node, from_x, target)
    regroups = layer.is_passed and isinstance(op, ops.ConvTranspose) and op.algorithm != "direct"
    return cycles * (REGROUPING_MARGIN if regroups and is_prepared else 1)


def _choose(op: Convolution, layer: Layer, setting: Setting) -> Convolution:
    candidates = list(candidates_for(op, layer, setting))
    if len(candidates) < 2:
        return candidates[0] if candidates else op
    return min(candidates, key=lambda candidate: _cycles(candidate, layer, setting))


def ranked_algorithms(network: Network, node: Node, setting: Setting) -> dict[str, Convolution]:
    """By title, the cheapest first."""
    op, layer = at_size_hints(node.op), Layer.of(network, node)
    assert isinstance(op, Convolution)
    ranked = sorted(candidates_for(op, layer, setting), key=lambda c: _cycles(c, layer, setting))
    return {_title(own, layer.weight_shape(own)): own for own in ranked}


def choose_algorithms(
    network: Network,
    kind: type[Convolution] | UnionType,
    setting: Setting,
    wanted: Mapping[str, str] = UNDECIDED,
) -> Network:
    def decide(node: Node) -> Node:
        if not (isinstance(node.op, kind) and isinstance(node.op, Convolution)):
            return node
        # It is chosen for the typical sizes, and any algorithm serves all the others too.
        chosen = _choose(at_size_hints(node.op), layer := Layer.of(network, node), setting)
        if (title := wanted.get(node.name)) and not node.algorithm:  # it is no phase of another
            chosen = among(ranked_algorithms(network, node, setting), title, node.name) or chosen
        titles = filter(None, [node.algorithm, _title(chosen, layer.weight_shape(chosen))])
        op = replace(chosen, padding=node.op.padding)  # type: ignore[arg-type]
        return replace(node, op=op, algorithm=", ".join(dict.fromkeys(titles)))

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
    op, layer = at_size_hints(node.op), Layer.of(network, node)
    assert isinstance(op, Convolution)
    weight, winner = layer.weight_shape(op), _choose(op, layer, setting)
    candidates = list(candidates_for(op, layer, setting))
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
            against = against_winograd(op, layer, setting)
            rivals[other] = against or "has no accurate tile that saves enough"
        else:
            rivals[other] = NOT_CONSIDERED[other]
    return Choice(node.layer, _title(winner, weight), rivals)
