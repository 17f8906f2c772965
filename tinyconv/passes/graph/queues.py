"""Two rewrites on a stream's queues, which keep elements from one call for the next.

`carry_state` keeps each of a module's buffers in a queue, with one element for each call:

    %h = constant()             %h.window = queue(from past - 1)
    %h1 = f(%h, %x)      ->     %h = %h.start if past < 1 else %h.window[0]
                                %h1 = f(%h, %x), which joins the queue

`copy_queues` serves a target whose runtime has no queues. What a queue held becomes an input:

    %w = queue(%a, from -2)     ->     %w = [i] = %a.held[i] if i < 2 else %a[i - 2]
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from tinyconv.ir import ops
from tinyconv.ir.expr import Const, Expr, Load, loads, select
from tinyconv.ir.formula import Formula, tensor_axes
from tinyconv.ir.graph import Network, Node, Output, make_node
from tinyconv.ir.index import index, within
from tinyconv.ir.names import Namer
from tinyconv.ir.sizes import Symbol, larger, size_hint
from tinyconv.ir.types import TensorType
from tinyconv.passes.graph.rewriter import Rewriter, rewrite


def all_loads(formula: Formula) -> list[Load]:
    """Returns the loads of a formula's terms, and then those of its `finish`."""
    return [*loads(formula.value), *(loads(formula.finish) if formula.finish else ())]


def as_compute(
    label: str, formula: Formula, sources: Mapping[str, Node]
) -> tuple[ops.Op, list[Node]]:
    """Returns an op that computes a formula, and its operands: the `sources` that it reads.

    `sources` maps the names of the formula's buffers to nodes.
    """
    buffers = tuple(dict.fromkeys(x.buffer for x in all_loads(formula) if x.buffer.name in sources))
    return ops.Compute(label, formula, buffers), [sources[buffer.name] for buffer in buffers]


def resumed(rewriter: Rewriter, start: Node, window: Node, done: int) -> Node:
    """Adds a state: the one row of a window, or `start` if its queue has no rows `done` yet."""
    axes = tensor_axes(start.type.shape)
    initial = rewriter.read(start, "start")[axes]
    carried = rewriter.read(window, "kept")[0, *axes]
    return rewriter.compute("state", Formula(axes, select([index(done) < 1], initial, carried)))


def carry_state(network: Network, state: Mapping[str, str], past: int) -> Network:
    """Makes each buffer start a call with the value that the call before left in it.

    `state` maps each buffer's node to that of its value after a call. `past` is the dynamic size
    that counts the calls so far.
    """
    new_output = Namer({output.name for output in network.outputs})
    new_name = Namer(network.by_name)
    nodes = list(network.nodes)
    queues: dict[str, Output] = {}
    for buffer, updated in state.items():
        as_row = ops.Reshape((1, *network[updated].type.shape))
        kept = make_node(new_name(f"{buffer}.kept"), as_row, [network[updated]], buffer)
        nodes.append(kept)
        queues[buffer] = Output(new_output(buffer), kept.name, kept.type.layout)

    def read_from_queue(rewriter: Rewriter, node: Node) -> Node | None:
        if node.name not in state:
            return None
        row = TensorType.plain((1, *node.type.shape), node.type.dtype)
        window = rewriter.add(ops.Queue(row, queues[node.name].name, past - 1, past), part="window")
        start = rewriter.add(node.op, part="start")
        return resumed(rewriter, start, window, past)

    outputs = (*network.outputs, *queues.values())
    return rewrite(replace(network, nodes=tuple(nodes), outputs=outputs), read_from_queue)


def _held_inputs(network: Network) -> dict[str, Node]:
    """Returns, by each queue's name, an input for the earlier elements that its windows read."""
    new_name = Namer(network.by_name)
    inputs = {}
    for number, (queue, windows) in enumerate(network.queues.items()):
        fresh, axis = network[queue.value].type, queue.layout.order[0]
        look_back = larger(0, *(window.done - window.first for window in windows))
        count = Symbol(f"held {number}", max(size_hint(look_back), 1), definition=look_back).size
        shape = (*fresh.shape[:axis], count, *fresh.shape[axis + 1 :])
        op = ops.Input(TensorType(shape, fresh.dtype, queue.layout))
        inputs[queue.name] = make_node(new_name(f"{queue.value}.held"), op, [], queue.value)
    return inputs


def _copied_window(network: Network, node: Node, held: Mapping[str, Node]) -> Node:
    """Turns a window on a queue into a copy of held elements, fresh ones, and zeros beyond both."""
    op = node.op
    if not isinstance(op, ops.Queue):
        return node
    axes, axis = tensor_axes(node.type.shape), node.type.layout.order[0]
    sources = {"held": held[op.source]}
    if node.inputs:  # A carried state is read before this call's value exists.
        sources["fresh"] = network[node.inputs[0]]
    among_fresh = axes[axis] + op.first - op.done
    value: Expr = Const(0.0, node.type.dtype)
    for role, source in reversed(sources.items()):
        count = source.type.shape[axis]
        position = among_fresh + count if role == "held" else among_fresh
        element = source.type.logical(role)[*axes[:axis], position, *axes[axis + 1 :]]
        value = select(within([position], [count]), element, value)
    copy, operands = as_compute("window", Formula(axes, value), sources)
    return make_node(node.name, copy, operands, node.layer)


def copy_queues(network: Network) -> Network:
    """Replaces each window on a queue with a copy. The network gains an input for each queue."""
    held = _held_inputs(network)
    inputs = [node for node in network.inputs if not isinstance(node.op, ops.Queue)]
    given = {node.name for node in inputs}
    rest = (_copied_window(network, node, held) for node in network.nodes if node.name not in given)
    return replace(network, nodes=(*inputs, *held.values(), *rest))
