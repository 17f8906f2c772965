"""Differentiates a graph in reverse mode, by one sweep from its outputs that adds ordinary nodes.

    %c = conv(%x, %w)               %c.grad = relu_gradient(%dy, %y)
    %y = relu(%c)           ->      %dx = conv_transpose(%c.grad, %w)
                                    %dw = weight_gradient(%x, %c.grad)

A value's *cotangent* is the gradient of the loss with respect to it. An op needs no rule, since
`Pullback` works one out from its formula. `rules.py` has the ops for which something faster or
plainer is known.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from tinyconv.errors import UnsupportedError
from tinyconv.ir import ops
from tinyconv.ir.dtypes import FLOATS
from tinyconv.ir.graph import Network, Node, Output
from tinyconv.ir.names import Namer
from tinyconv.passes.gradients.rules import cotangent_of
from tinyconv.passes.gradients.sweep import Sweep


def _carries_gradient(node: Node) -> bool:
    """Tells whether a cotangent flows through a node to its operands.

    A quantised value counts too, so that it is refused and not taken for a constant.
    """
    is_real = node.type.dtype in FLOATS or node.op == ops.Elementwise("quantize_linear")
    return is_real and node.op != ops.Elementwise("detach")


def upstream(network: Network, results: Collection[str]) -> set[str]:
    """Names the values that the cotangents of `results` reach."""
    names = set(results)
    for node in reversed(network.nodes):
        if node.name in names and _carries_gradient(node):
            names.update(node.inputs)
    return names


def varying(network: Network, wrt: Collection[str]) -> set[str]:
    """Names the values that need a gradient if those in `wrt` do."""
    names = set(wrt)
    for node in network.nodes:
        if _carries_gradient(node) and names.intersection(node.inputs):
            names.add(node.name)
    return names


def differentiate(network: Network, seeds: Sequence[Output], wrt: Sequence[str]) -> Network:
    """Returns a network whose outputs are the gradients of the inputs in `wrt`.

    It has one more input for the cotangent of each output in `seeds`, and keeps all the forward
    nodes, needed or not. The padding of convolutions must be canonical.
    """
    sweep = Sweep(network)
    active = varying(network, wrt)
    cotangents: dict[str, Node] = {}

    def collect(name: str, part: Node) -> None:
        cotangents[name] = sweep.plus(cotangents[name], part) if name in cotangents else part

    for seed in seeds:
        type_ = replace(network[seed.value].type, layout=seed.layout)
        sweep.begin(f"grad_{seed.name}")
        cotangent = sweep.add(ops.Input(type_))
        if type_.dtype in FLOATS:
            collect(seed.value, cotangent)
    for node in reversed(network.nodes):
        if node.name not in active or node.name not in cotangents or not node.type.size:
            continue
        # Weights go first, so that what they read is freed before the earlier layers start.
        roles = list(enumerate(node.op.operand_names(len(node.inputs))))
        for number, role in reversed(roles):
            name = node.inputs[number]
            if name in active and network[name].type.size:
                sweep.begin(f"{node.layer}.grad_{role}")
                try:
                    part = cotangent_of(sweep, node, number, cotangents[node.name])
                except UnsupportedError as error:
                    problem = f"{node.op.label} {node.name!r} cannot be differentiated: {error}"
                    raise UnsupportedError(problem) from None
                if part:
                    collect(name, part)
    return _with_gradients(sweep, [network[name] for name in wrt], cotangents)


def _with_gradients(
    sweep: Sweep, inputs: Sequence[Node], cotangents: Mapping[str, Node]
) -> Network:
    """Finishes the network, with an output for the gradient of each of `inputs`."""
    outputs = []
    new_name = Namer()
    for node in inputs:
        name = new_name(f"grad_{node.name}")
        sweep.begin(name)
        gradient = cotangents.get(node.name) or sweep.zeros(node.type)
        outputs.append(Output(name, gradient.name, node.type.layout))
    return Network(tuple(sweep.nodes.values()), tuple(outputs))
