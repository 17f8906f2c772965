"""Keeps a module's buffers in queues, and does without queues where a target has none.

%h = constant()                     %h.window = queue(from past - 1)
%h1 = f(%h, %x)    carry_state ->   %h = %h.start if past < 1 else %h.window[0]
                                    %h1 = f(%h, %x), which joins the queue
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from tinyconv.ir import ops
from tinyconv.ir.expr import Const, Expr, loads, select
from tinyconv.ir.formula import Formula, tensor_axes
from tinyconv.ir.graph import Network, Node, Output, make_node
from tinyconv.ir.index import index, within
from tinyconv.ir.names import Namer
from tinyconv.ir.sizes import Symbol, larger, size_hint
from tinyconv.ir.types import TensorType
from tinyconv.passes.graph.rewriter import Rewriter, rewrite


def spelled_out(
    label: str, formula: Formula, sources: Mapping[str, Node]
) -> tuple[ops.Op, list[Node]]:
    """An op and its operands. `sources` are by the names of the formula's buffers."""
    reads = (x for part in (formula.value, formula.finish) if part for x in loads(part))
    buffers = tuple(dict.fromkeys(x.buffer for x in reads if x.buffer.name in sources))
    return ops.Compute(label, formula, buffers), [sources[buffer.name] for buffer in buffers]


def carry_state(network: Network, state: Mapping[str, str], past: int) -> Network:
    """`state` gives each buffer's value after a call, and `past` counts the calls so far."""
    new_output, new_name = Namer({o.name for o in network.outputs}), Namer(network.by_name)
    nodes, outputs, queues = list(network.nodes), list(network.outputs), dict[str, str]()
    for before, after in state.items():
        row = ops.Reshape((1, *network[after].type.shape))
        nodes.append(kept := make_node(new_name(f"{before}.kept"), row, [network[after]], before))
        outputs.append(Output(new_output(before), kept.name, kept.type.layout))
        queues[before] = outputs[-1].name

    def rule(rewriter: Rewriter, node: Node) -> Node | None:
        if node.name not in state:
            return None
        row = TensorType.plain((1, *node.type.shape), node.type.dtype)
        window = rewriter.add(ops.Queue(row, queues[node.name], past - 1, past), part="window")
        start, axes = rewriter.add(node.op, part="start"), tensor_axes(node.type.shape)
        first, later = rewriter.read(start, "start")[axes], rewriter.read(window, "kept")[0, *axes]
        return rewriter.compute("state", Formula(axes, select([index(past) < 1], first, later)))

    return rewrite(Network(tuple(nodes), tuple(outputs)), rule)


def copy_queues(network: Network) -> Network:
    """Each window joins what a call makes to the cells before it, which are one more input."""
    new_name, held = Namer(network.by_name), dict[str, Node]()
    for number, (output, windows) in enumerate(network.queues.items()):
        fresh, axis = network[output.value].type, output.layout.order[0]
        cells = larger(0, *(window.done - window.first for window in windows))
        count = Symbol(f"held {number}", max(size_hint(cells), 1), definition=cells).size
        shape = (*fresh.shape[:axis], count, *fresh.shape[axis + 1 :])
        given = ops.Input(TensorType(shape, fresh.dtype, output.layout))
        held[output.name] = make_node(new_name(f"{output.value}.held"), given, [], output.value)

    def joined(node: Node) -> Node:
        if not isinstance(op := node.op, ops.Queue):
            return node
        axes, axis = tensor_axes(node.type.shape), node.type.layout.order[0]
        sources = dict(
            zip(("held", "fresh"), (held[op.source], *network.operands(node)), strict=False)
        )
        value: Expr = Const(0.0, node.type.dtype)
        place = axes[axis] + op.first - op.done
        for role, source in reversed(sources.items()):
            cells = source.type.shape[axis]
            at = (*axes[:axis], place + cells * (role == "held"), *axes[axis + 1 :])
            value = select(within([at[axis]], [cells]), source.type.logical(role)[at], value)
        return make_node(
            node.name, *spelled_out("window", Formula(axes, value), sources), node.layer
        )

    own = [node for node in network.inputs if not isinstance(node.op, ops.Queue)]
    rest = (joined(node) for node in network.nodes if node not in own)
    return replace(network, nodes=(*own, *held.values(), *rest))
