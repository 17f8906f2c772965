"""Chooses each convolution's algorithm: the one whose kernels the cost model finds cheapest.

    %y = conv(%x, %w)    ->    %y = conv(%x, %w, algorithm='winograd', tile=(4, 4))

These are the passes `plan_transposed` and `plan_conv`. Each candidate is priced by lowering it, in
a network of its own, with the real passes. So no algorithm needs a cost formula. If the cheapest
ones would together add too much to the weights, budget.py picks the layers that keep theirs.
"""

from __future__ import annotations

from collections.abc import Container, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from types import UnionType
from typing import cast

import numpy as np

from tinyconv.cache import remembered
from tinyconv.errors import ScheduleError, UnsupportedError
from tinyconv.ir import ops
from tinyconv.ir.binding import at_size_hints
from tinyconv.ir.graph import BindingTime, Network, Node, Output, make_node
from tinyconv.ir.target import Cpu, Gpu, Target
from tinyconv.ir.types import Layout, Shape, TensorType
from tinyconv.passes.algorithms.convolution import lower_conv
from tinyconv.passes.algorithms.transposed import lower_transposed
from tinyconv.passes.budget import Offer, growth_budget, spend
from tinyconv.passes.candidates import Convolution as Convolution
from tinyconv.passes.candidates import (
    ConvSite,
    candidates_for,
    site_of,
    weight_growth,
    why_not_winograd,
)
from tinyconv.passes.candidates import Setting as Setting
from tinyconv.passes.cpu.cost import byte_cost
from tinyconv.passes.cpu.dots import form_dots
from tinyconv.passes.cpu.problem import describe_reduction
from tinyconv.passes.cpu.tiles import best_tiling
from tinyconv.passes.gpu.plan import best_gpu_tiling
from tinyconv.passes.graph.layout import preferred_layout
from tinyconv.passes.graph.lookahead import after_layout
from tinyconv.passes.graph.queries import is_reduction, weight_stages
from tinyconv.passes.graph.schedules import NO_REQUESTS, Requests, among

# Cycles for each weight that comes with a call, and so must be prepared by that call.
PACKING_CYCLES = 1.2
TRANSFORMING_CYCLES = 2.0
# A transposed convolution that regroups its weights in each call runs this much over its price.
REGROUPING_PENALTY = 1.2
# A sum in a narrow precision must convert its input, and a tie should go to the accurate side.
ROUNDING_PENALTY = 1.15

# Why "auto" may pass over an algorithm without pricing it.
NOT_CONSIDERED = {
    "across_groups": "is for many groups that each fill no vector, on a CPU",
    "im2col": "does the work of direct, and copies every window too",
    "zero_insert": "does the work of direct, and multiplies inserted zeros too",
}


def _lowered_alone(op: Convolution, site: ConvSite, setting: Setting) -> Network:
    """Returns a network of just this convolution, of the input "x", lowered and laid out."""
    target = setting.target

    def usual_layout(value: TensorType) -> Layout:
        return preferred_layout(value, target, setting.layout)

    x = ops.Input(replace(site.x, layout=site.input_layout or usual_layout(site.x)))
    weight: ops.Op
    if isinstance(op, ops.WeightGradient):  # Its second operand is a gradient, laid out as usual.
        weight = ops.Input(replace(site.weight, layout=usual_layout(site.weight)))
    elif site.weight_is_input:
        weight = ops.Input(site.weight)
    else:
        zeros = np.broadcast_to(np.zeros((), site.weight.dtype), site.weight.shape)
        weight = ops.Constant(zeros, is_parameter=site.binding == BindingTime.PARAMETER)
    operands = [make_node("x", x, []), make_node("weight", weight, [])]
    y = make_node("y", op, operands)
    result = Output("y", "y", site.result_layout or usual_layout(y.type))

    network = Network((*operands, y), (result,))
    if isinstance(op, ops.ConvTranspose):
        network = choose_algorithms(lower_transposed(network), ops.Conv, setting)
    network = lower_conv(network, is_safe=False)  # Safeguards seldom run, and so have no price.
    return after_layout(form_dots(network, target), target, setting.layout)


def _node_cycles(network: Network, node: Node, target: Target) -> float:
    """Returns the cycles for a node's sums under its best tiling, and for writing its result."""
    if isinstance(target, Gpu):
        return best_gpu_tiling(network.formula(node), target)[0] if is_reduction(node) else 0.0
    cycles = 0.0
    if is_reduction(node):
        cycles = best_tiling(describe_reduction(network, node), target).cycles
    if isinstance(node.op, ops.Compute) and node.op.dot and node.op.dot.x == target.precision:
        cycles *= ROUNDING_PENALTY
    if node.kernel == node.name:
        cycles += node.type.bytes * byte_cost(node.type.bytes, target)
    return cycles


def _preparation_cycles(
    network: Network, node: Node, depends_on_x: Container[str], target: Target
) -> float:
    """Returns the cycles that each call spends on weights for a node.

    A node that depends on x packs the weights that it reads, and any other transforms them.
    Weights that are known before the call cost nothing.
    """
    weights = [operand for operand in network.operands(node) if operand.name not in depends_on_x]
    if all(network.bindings[weight.name] < BindingTime.INPUT for weight in weights):
        return 0.0
    if node.name in depends_on_x:
        cycles = PACKING_CYCLES * weights[0].type.size
    else:
        cycles = TRANSFORMING_CYCLES * node.type.size
    if isinstance(target, Cpu):
        return cycles * (target.prices.far_copy / target.threads)
    return cycles * (1 / target.processors)


@remembered
def _cycles(op: Convolution, site: ConvSite, setting: Setting) -> float:
    """Returns the predicted cycles of a convolution whose algorithm is set."""
    network = _lowered_alone(op, site, setting)
    # Where each task prepares its own weights, the price of the sum includes that already.
    prepares_weights_first = not isinstance(op, ops.WeightGradient) and not any(
        weight_stages(network, node) for node in network.nodes if is_reduction(node)
    )
    cycles = 0.0
    depends_on_x = {"x"}
    for node in network.nodes:
        if not depends_on_x.isdisjoint(node.inputs):
            depends_on_x.add(node.name)
            cycles += _node_cycles(network, node, setting.target)
        if prepares_weights_first:
            cycles += _preparation_cycles(network, node, depends_on_x, setting.target)
    regroups = isinstance(op, ops.ConvTranspose) and op.algorithm != "direct"
    if regroups and site.weight_is_input and prepares_weights_first:
        cycles *= REGROUPING_PENALTY
    return cycles


def _cheapest(op: Convolution, site: ConvSite, setting: Setting) -> Convolution:
    """Returns the cheapest candidate, or `op` itself if that leaves nothing to choose."""
    candidates = list(candidates_for(op, site, setting))
    if not candidates:
        return op
    if len(candidates) == 1:
        return candidates[0]
    return min(candidates, key=lambda candidate: _cycles(candidate, site, setting))


def _dimensions(sizes: Iterable[int]) -> str:
    return "x".join(map(str, sizes))


def _title(op: Convolution, weight: Shape) -> str:
    """Returns a candidate's name, such as "winograd F(4x4, 3x3)". Stored choices hold these."""
    if isinstance(op, ops.WeightGradient):
        title = _title(op.conv, weight)
        return f"{title}, in parts of {op.part}" if op.part else title
    if isinstance(op, ops.Conv) and op.staged_weights:
        return f"{_title(replace(op, staged_weights=False), weight)} with staged weights"
    if isinstance(op, ops.Conv) and op.tile:
        axes = zip(op.tile, op.dense_taps(weight), weight[2:], strict=True)
        taps = [dense if outputs > 1 else whole for outputs, dense, whole in axes]
        return f"winograd F({_dimensions(op.tile)}, {_dimensions(taps)})"
    if isinstance(op, ops.ConvTranspose) and op.algorithm == "subpixel":
        return "subpixel" if op.shared_window else "subpixel by phase"
    return op.algorithm


def ranked_algorithms(network: Network, node: Node, setting: Setting) -> dict[str, Convolution]:
    """Returns a convolution's candidates by their titles, the cheapest first."""
    op = at_size_hints(node.op)
    assert isinstance(op, Convolution)
    site = site_of(network, node)
    ranked = sorted(candidates_for(op, site, setting), key=lambda c: _cycles(c, site, setting))
    return {_title(candidate, site.weight_shape(candidate)): candidate for candidate in ranked}


def title_of(network: Network, node: Node) -> str:
    """Returns the title of a convolution whose algorithm is set."""
    op = at_size_hints(node.op)
    assert isinstance(op, Convolution)
    return _title(op, site_of(network, node).weight_shape(op))


def _required(network: Network, node: Node, title: str, setting: Setting) -> Convolution:
    """Finds the candidate that a schedule names, even among those that "auto" passes over.

    The plain name of an algorithm stands for its cheapest candidate.
    """
    op, site = at_size_hints(node.op), site_of(network, node)
    assert isinstance(op, Convolution)
    known: dict[str, Convolution] = {}
    for algorithm in (op.algorithm, *(op.algorithms if op.algorithm == "auto" else ())):
        forced = replace(op, algorithm=algorithm)
        if algorithm == "winograd" and not _can_have_winograd(forced, site, setting):
            continue
        for candidate in list(candidates_for(forced, site, setting)) or [forced]:
            known.setdefault(_title(candidate, site.weight_shape(candidate)), candidate)
        if title in known:
            return known[title]
        if title == algorithm:
            return _cheapest(forced, site, setting)
    raise ScheduleError(f"algorithm(): {node.name!r} has no {title!r}; it has {list(known)}")


def _can_have_winograd(op: Convolution, site: ConvSite, setting: Setting) -> bool:
    conv = op.conv if isinstance(op, ops.WeightGradient) else op
    if isinstance(conv, ops.Conv) and isinstance(setting.target, Cpu):
        with suppress(UnsupportedError):
            conv.check_winograd(site.weight_shape(op))
            return True
    return False


def _planned(
    network: Network, sites: Mapping[str, ConvSite], setting: Setting
) -> dict[str, Convolution]:
    """Returns the cheapest candidate at each site, as far as the budget for weights allows.

    A layer whose op names its algorithm does not count against the budget.
    """
    # The choice is made at the size hints, and every algorithm serves all other sizes too.
    given = {name: cast(Convolution, at_size_hints(network[name].op)) for name in sites}
    chosen = {name: _cheapest(op, sites[name], setting) for name, op in given.items()}
    growing = {
        name: growth
        for name, op in given.items()
        if op.algorithm == "auto" and (growth := weight_growth(chosen[name], sites[name]))
    }
    if not growing or sum(growing.values()) <= (budget := growth_budget(network)):
        return chosen
    offers = {
        name: [
            Offer(op, _cycles(op, sites[name], setting), weight_growth(op, sites[name]))
            for op in candidates_for(given[name], sites[name], setting)
        ]
        for name in growing
    }
    return chosen | spend(budget, offers)


def _sites(network: Network, kind: type[Convolution] | UnionType) -> dict[str, ConvSite]:
    nodes = (node for node in network.nodes if isinstance(node.op, kind))
    return {node.name: site_of(network, node) for node in nodes}


def choose_algorithms(
    network: Network,
    kind: type[Convolution] | UnionType,
    setting: Setting,
    requests: Requests = NO_REQUESTS,
) -> Network:
    """Sets the algorithm of each convolution whose op is a `kind`, as requested or by price."""
    sites = _sites(network, kind)
    planned = _planned(network, sites, setting)

    def decide(node: Node) -> Node:
        if not (isinstance(node.op, kind) and isinstance(node.op, Convolution)):
            return node
        site, chosen = sites[node.name], None
        wanted = requests.algorithm(node, is_automatic=node.op.algorithm == "auto")
        if wanted and wanted.is_required:
            chosen = _required(network, node, wanted.title, setting)
        elif wanted:
            chosen = among(ranked_algorithms(network, node, setting), wanted.title, node.name)
        chosen = chosen or planned[node.name]
        algorithm = _title(chosen, site.weight_shape(chosen))
        if node.algorithm and node.algorithm != algorithm:
            algorithm = f"{node.algorithm}, {algorithm}"
        # The padding may be dynamic, and `chosen` has it at the size hints.
        op = replace(chosen, padding=node.op.padding)  # type: ignore[arg-type]
        return replace(node, op=op, algorithm=algorithm)

    return replace(network, nodes=tuple(map(decide, network.nodes)))


@dataclass(frozen=True)
class Choice:
    """A convolution's algorithm, and for each of the others, why it lost."""

    layer: str
    algorithm: str
    rivals: Mapping[str, str]


def explain_choices(
    network: Network, kind: type[Convolution] | UnionType, setting: Setting, requests: Requests
) -> dict[str, Choice]:
    """Prices the convolutions again, to say what `choose_algorithms` picks for each and why."""
    planned = _planned(network, _sites(network, kind), setting)
    return {
        name: _explained(network, network[name], winner, setting, requests)
        for name, winner in planned.items()
    }


def _explained(
    network: Network, node: Node, winner: Convolution, setting: Setting, requests: Requests
) -> Choice:
    op = at_size_hints(node.op)
    assert isinstance(op, Convolution)
    site = site_of(network, node)
    weight = site.weight_shape(op)
    wanted = requests.algorithm(node, is_automatic=op.algorithm == "auto")
    if wanted and wanted.title != _title(winner, weight):
        if wanted.is_required:
            title = _title(_required(network, node, wanted.title, setting), weight)
            return Choice(node.layer, title, {_title(winner, weight): "is not the schedule's"})
        if wanted.title in ranked_algorithms(network, node, setting):
            return Choice(node.layer, wanted.title, {_title(winner, weight): "was timed slower"})

    rivals = {}
    priced = {winner.algorithm}
    for candidate in candidates_for(op, site, setting):
        priced.add(candidate.algorithm)
        if candidate != winner:
            ratio = _cycles(candidate, site, setting) / max(_cycles(winner, site, setting), 1)
            verdict = f"is predicted to take {ratio:.2f} times as long"
            if ratio < 1 and weight_growth(candidate, site):
                verdict += ", but its weights exceed the network's budget"
            rivals[_title(candidate, weight)] = verdict
    for algorithm in op.algorithms:
        if algorithm in priced:
            continue
        if op.algorithm != "auto":
            rivals[algorithm] = f"was not considered: {op.algorithm} was asked for"
        elif not isinstance(op, ops.ConvTranspose) and algorithm == "winograd":
            reason = why_not_winograd(op, site, setting)
            rivals[algorithm] = reason or "has no accurate tile that saves enough"
        else:
            rivals[algorithm] = NOT_CONSIDERED[algorithm]
    return Choice(node.layer, _title(winner, weight), rivals)
