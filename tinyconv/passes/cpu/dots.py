"""Cuts a sum's channels into the groups that a dot-product instruction takes in one step.

    %y = [o, w] += int32(x[c, w]) * int32(weight[o, c])
        ->    %y.grouped = [o, c, q] = weight[o, 4*c + q] if 4*c + q < 6 else 0
              %y = [o, w] += int32(x[4*c + q, w]) * int32(weight[o, c, q])

This is the pass `form_dots`, for instructions such as VNNI's and Arm's `sdot`. Where the user
allows bfloat16, a float32 product first has its operands rounded to that.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from functools import partial

from tinyconv.ir import ops
from tinyconv.ir.contraction import Contraction
from tinyconv.ir.dtypes import DotProduct
from tinyconv.ir.expr import Convert, Expr, Load, select
from tinyconv.ir.formula import Axes, Formula, new_axis
from tinyconv.ir.graph import BindingTime, Network, Node
from tinyconv.ir.index import Var, within
from tinyconv.ir.sizes import ceil_div, is_dynamic, size_hint
from tinyconv.ir.target import Cpu, Target
from tinyconv.passes.graph.queries import is_linear_map, is_reduction, is_staged
from tinyconv.passes.graph.rewriter import Rewriter, rewrite

FEWEST_ROUNDED_CHANNELS = 16  # in and out; with fewer, rounding costs as much as it saves


def _summed_channels(contraction: Contraction) -> Var | None:
    """Returns the longest static axis of the sum that steps by 1 through a single axis of x."""
    candidates = []
    for axis in contraction.formula.over:
        strides = [i.stride(axis) for i in contraction.input.indices if axis in i.variables]
        if strides == [1] and axis not in contraction.taps and not is_dynamic(axis.extent):
            candidates.append(axis)
    return max(candidates, key=lambda axis: axis.extent, default=None)


def _gains_by_rounding(rewriter: Rewriter, node: Node, contraction: Contraction, c: Var) -> bool:
    """Whether a float32 product over the channels `c` is worth computing in bfloat16."""
    assert contraction.weight
    network = rewriter.old
    x, weight = rewriter.source(contraction.input), rewriter.source(contraction.weight)
    _, term = contraction.formula.term
    if x.type.dtype != "float32" or term.children != (contraction.input, contraction.weight):
        return False
    if min(c.extent, size_hint(contraction.channels[-1].extent)) < FEWEST_ROUNDED_CHANNELS:
        return False
    if c.extent % 2 and any(group.extent != 1 for group in contraction.groups):
        return False  # A pair of channels would straddle two groups.
    if is_staged(x) or any(map(is_linear_map, network.readers(node))):
        return False  # Winograd's transforms would multiply the error.
    return (
        network.bindings[weight.name] < BindingTime.INPUT
    )  # Rounding them in each call is too slow.


def _grouped(rewriter: Rewriter, contraction: Contraction, c: Var, dot: DotProduct) -> Formula:
    """Returns the sum with `c` split into steps of `dot.group`, and adds nodes for its operands."""
    formula, x, weight = contraction.formula, contraction.input, contraction.weight
    assert weight
    outer = Var(c.name, ceil_div(c.extent, dot.group))
    inner = new_axis("q", dot.group, formula.over)
    channel = outer * dot.group + inner
    split = {c: channel}

    def split_axes(axes: Iterable[Var]) -> Axes:
        return *(outer if axis == c else axis for axis in axes), inner

    # The weights are regrouped, converted, and padded with zeros to a whole step.
    element: Expr = weight.at(split)
    if weight.dtype != dot.weight:
        element = Convert(element, dot.weight)
    weight_axes = split_axes(a for a in formula.axes + formula.over if a in weight.variables)
    padded = Formula(weight_axes, select([channel < c.extent], element, 0.0))
    weight = rewriter.read(rewriter.compute("grouped", padded), weight.buffer.name)[weight_axes]

    if x.dtype != dot.x:
        rounded = rewriter.add(ops.Cast(dot.x), rewriter.source(x), part=dot.x)
        x = Load(rewriter.read(rounded, x.buffer.name), x.indices)
    x = x.at(split)

    old_guard, _ = formula.term
    guard = [*(test.substitute(split) for test in old_guard), *within(x.indices, x.buffer.shape)]
    term = select(guard, Convert(x, dot.sums) * Convert(weight, dot.sums), 0.0)
    return Formula(formula.axes, term, split_axes(formula.over), "add")


def _form_dot(rewriter: Rewriter, node: Node, cpu: Cpu) -> Node | None:
    if not is_reduction(node) or not node.type.size:
        return None
    if isinstance(node.op, ops.Compute) and node.op.dot:
        # It was read from text, and may name an instruction of another processor.
        return None if node.op.dot in cpu.dots else replace(node, op=replace(node.op, dot=None))
    contraction = Contraction(rewriter.open(node))
    if not (contraction.weight and contraction.channels):
        return None
    c = _summed_channels(contraction)
    if c is None:
        return None
    dot = cpu.dot_for(contraction.input.dtype, contraction.weight.dtype)
    if cpu.precision and _gains_by_rounding(rewriter, node, contraction, c):
        dot = cpu.dot_for("bfloat16", "bfloat16")
    if dot is None or contraction.formula.value.dtype != dot.sums:
        return None
    if c.extent % dot.group and is_staged(rewriter.source(contraction.input)):
        return None  # No later copy would pad the input's last group.
    node = rewriter.redefine(node, _grouped(rewriter, contraction, c, dot))
    assert isinstance(node.op, ops.Compute)
    return replace(node, op=replace(node.op, dot=dot))


def form_dots(network: Network, target: Target) -> Network:
    """Gives a dot-product instruction to each sum for which a CPU has one."""
    if not isinstance(target, Cpu):
        return network
    may_have_dots = target.precision or any(
        node.type.dtype == "int32" or getattr(node.op, "dot", None) for node in network.nodes
    )
    return rewrite(network, partial(_form_dot, cpu=target)) if may_have_dots else network
