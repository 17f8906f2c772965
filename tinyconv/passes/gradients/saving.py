"""Cuts a graph with its gradients in two for training, and chooses what the first half saves.

    %c = conv(%x, %w)                           forward: saves %c
    %y = relu(batch_norm(%c, ...))        ->    backward: %y.again = relu(batch_norm(%c, ...))
    %dv = weight_gradient(%y, %dz)                        %dv = weight_gradient(%y.again, %dz)

The *joint* graph has the forward nodes and the backward ones, which are those that depend on a
cotangent. A forward value that follows cheaply from saved ones is rematerialised: the backward
half computes it again for each reader, which then fuses it. A value of a late size is never saved,
since its memory would have to be there before the call. The backward half computes that again too.

Bytes are compared at the size hints, so the symbols of a dynamic network should carry theirs. An
empty input may be there just to give the dynamic sizes, so every part of the backward half has it.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np

from tinyconv.ir import ops
from tinyconv.ir.binding import names_in
from tinyconv.ir.graph import BindingTime, Network, Node, Output
from tinyconv.ir.names import Namer
from tinyconv.ir.sizes import size_hint
from tinyconv.ir.target import Target
from tinyconv.ir.types import Layout
from tinyconv.passes.graph.lookahead import estimate_layouts
from tinyconv.passes.graph.rewriter import Rewriter, eliminate_dead_code, rewrite

# A value is computed again through at most so many nodes before it.
DEEPEST_RECOMPUTATION = 6
# That may read at most so many times the value's own bytes.
MOST_READ = 1.25
# An operand with so many times fewer bytes than its reader is saved, as a norm's statistics are.
SMALL = 8
# A gradient of at most so many bytes is not worth computing in a network of its own.
LIGHT = 1 << 20


def is_cheap(network: Network, node: Node) -> bool:
    """Tells whether a node may be computed again, inlined into its reader."""
    if node.op.is_source or node.op.needs_own_loops or not node.type.size:
        return False
    # Two kernels may round a value differently, so a test for equality is made only once.
    return node.op != ops.Elementwise("eq") and not network.formula(node).combine


def hinted_bytes(*nodes: Node) -> int:
    """Adds up the bytes of some values, at the size hints."""
    return sum(size_hint(node.type.bytes) for node in nodes)


def downstream(network: Network, sources: Collection[str]) -> set[str]:
    """Names `sources` and every value that depends on one of them."""
    names = set(sources)
    for node in network.nodes:
        if names.intersection(node.inputs):
            names.add(node.name)
    return names


def _cannot_be_saved(joint: Network) -> set[str]:
    late = joint.late_sizes.keys()
    return {x.name for x in joint.nodes if x.is_token or (late and late & names_in(x.type))}


def with_zero_cotangents(
    joint: Network, cotangents: Collection[str], absent: Collection[str]
) -> Network:
    """Simplifies the joint graph for a call on which the `absent` cotangents are zero.

    The other nodes keep their names, so the same saved values serve.
    """
    present = downstream(joint, [name for name in cotangents if name not in absent])
    zero = downstream(joint, absent) - present

    def rule(rewriter: Rewriter, node: Node) -> Node | None:
        if node.name in zero:
            nothing = rewriter.constant(np.zeros((), node.type.dtype), "zero")
            return rewriter.add(ops.Expand(node.type.shape), nothing)
        others = [x for x in rewriter.operands(node) if x.name not in zero]
        return others[0] if node.op == ops.Elementwise("add") and len(others) == 1 else None

    return rewrite(joint, rule)


def choose_saved(joint: Network, cotangents: Collection[str]) -> list[str]:
    """Names the forward values to save, from which the backward half can compute what it reads.

    `joint` must have no dead code, and `cotangents` are some of its inputs.
    """
    backward = downstream(joint, cotangents)
    unsavable = _cannot_be_saved(joint)
    saved: set[str] = set()

    def may_repeat(node: Node) -> bool:
        has_late_sizes = bool(joint.late_sizes and joint.late_sizes.keys() & node.size_names)
        return is_cheap(joint, node) and unsavable.isdisjoint(node.inputs) and not has_late_sizes

    def sources(node: Node, depth: int) -> set[Node]:
        """Returns the values that must be saved to compute `node` again."""
        needed = set()
        for x in joint.operands(node):
            if joint.bindings[x.name] < BindingTime.INPUT:
                continue
            is_small = SMALL * hinted_bytes(x) <= hinted_bytes(node)
            if depth and x.name not in saved and not is_small and may_repeat(x):
                needed |= sources(x, depth - 1)
            else:
                needed.add(x)
        return needed

    savable = joint.by_name.keys() - backward - unsavable
    read = joint.needed_for(joint.results | backward, savable) & savable
    for node in joint.nodes:
        if node.name not in read or joint.bindings[node.name] < BindingTime.INPUT:
            continue
        instead = sources(node, DEEPEST_RECOMPUTATION) if may_repeat(node) else {node}
        # Inputs take no more memory, since the caller holds them anyway.
        new = [x for x in instead if x.name not in saved and not isinstance(x.op, ops.Input)]
        saves_memory = hinted_bytes(*new) < hinted_bytes(node)
        reads_little = hinted_bytes(*instead) <= MOST_READ * hinted_bytes(node)
        if saves_memory and reads_little:
            saved.update(x.name for x in instead)
        else:
            saved.add(node.name)
    return [node.name for node in joint.nodes if node.name in saved]


def unsaved_inputs(
    joint: Network, cotangents: Collection[str], saved: Collection[str]
) -> list[str]:
    """Finds the inputs that the gradients need besides the saved values and the cotangents."""
    needed = joint.needed_for(joint.results, saved)
    names = (node.name for node in joint.inputs if node.name in needed)
    return [name for name in names if name not in saved and name not in cotangents]


def as_input(node: Node, layout: Layout) -> Node:
    """Returns an input that stands for a node's value, in the given layout."""
    type_ = replace(node.type, layout=layout)
    return Node(node.name, ops.Input(type_), (), type_, node.name)


def backward_half(joint: Network, cotangents: Collection[str], saved: Sequence[Node]) -> Network:
    """Builds the backward network, whose inputs are the `saved` values and then the cotangents."""
    nodes = {node.name: node for node in saved}
    new_name = Namer(joint.by_name, nodes)

    def available(name: str, copies: dict[str, str]) -> str:
        """Returns the name of a value here, adding copies of the forward nodes that it needs."""
        if name not in nodes and name not in copies:
            inputs = tuple(available(operand, copies) for operand in joint[name].inputs)
            copies[name] = new_name(f"{name}.again") if inputs else name
            nodes[copies[name]] = replace(
                joint[name], name=copies[name], inputs=inputs, rematerialized=bool(inputs)
            )
        return copies.get(name, name)

    backward = downstream(joint, cotangents)
    # A late size has one definition, and a loop should run once, so these nodes are shared.
    missing = joint.needed_for(joint.results, nodes) - nodes.keys()
    shared = _cannot_be_saved(joint) | {node.name for node in joint.nodes if node.op.is_control}
    for node in joint.nodes:
        if node.name in backward or (node.name in missing and node.name in shared):
            copies: dict[str, str] = {}  # Each reader gets its own, which can then fuse with it.
            inputs = tuple(available(name, copies) for name in node.inputs)
            nodes[node.name] = replace(node, inputs=inputs)
    outputs = [replace(output, value=available(output.value, {})) for output in joint.outputs]
    return Network(tuple(nodes.values()), tuple(outputs))


def _is_heavy(backward: Network, output: Output) -> bool:
    """Tells whether an output is a gradient that is far larger than what it is computed from."""
    node = backward[output.value]
    if not isinstance(node.op, ops.WeightGradient | ops.Pullback) or backward.readers(node):
        return False
    return hinted_bytes(node) > max(2 * hinted_bytes(*backward.operands(node)), LIGHT)


def heavy_last(backward: Network, target: Target) -> list[Network]:
    """Splits the heavy gradients, if there are any, into a second network that runs last.

    Those then take no memory until most saved values are freed. Each input of the second network
    has the name of an input or an output of the first.
    """
    candidates = () if backward.late_sizes else backward.outputs
    heavy = tuple(output for output in candidates if _is_heavy(backward, output))
    if not heavy:
        return [backward]

    # The forward values that the heavy gradients compute again move with them.
    moved = {output.value for output in heavy}
    for node in reversed(backward.nodes):
        if node.name in moved:
            moved.update(name for name in node.inputs if backward[name].rematerialized)
    late = [node for node in backward.nodes if node.name in moved]
    empty = [node.name for node in backward.inputs if not node.type.size]
    read = [name for node in late for name in node.inputs if name not in moved]
    passed = dict.fromkeys([*empty, *read])

    layouts = estimate_layouts(backward, target)
    outputs = [output for output in backward.outputs if output not in heavy]
    for name in passed:
        if not isinstance(backward[name].op, ops.Input):
            outputs.append(Output(name, name, layouts[name]))
    if not outputs:
        return [backward]
    first = eliminate_dead_code(Network(backward.nodes, tuple(outputs)))
    inputs = [as_input(backward[name], layouts[name]) for name in passed]
    return [first, Network((*inputs, *late), heavy)]
