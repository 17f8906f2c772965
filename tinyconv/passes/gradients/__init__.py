"""Differentiates a graph in reverse mode, by one sweep from its outputs that adds ordinary nodes.

    %c = conv(%x, %w)               %c.grad = relu_gradient(%dy, %y)
    %y = relu(%c)           ->      %dx = conv_transpose(%c.grad, %w)
                                    %dw = weight_gradient(%x, %c.grad)

A value's *cotangent* is the gradient of the loss with respect to it. An op needs no rule, since
`Pullback` works one out from its formula. `rules.py` has the ops for which something faster or
plainer is known, and `regions.py` has branches and loops.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from tinyconv.errors import UnsupportedError
from tinyconv.ir import ops
from tinyconv.ir.binding import names_in
from tinyconv.ir.dtypes import FLOATS
from tinyconv.ir.graph import Network, Node, Output, Result
from tinyconv.ir.names import Namer
from tinyconv.ir.regions import in_every_region
from tinyconv.ir.sizes import Symbol
from tinyconv.passes.gradients.flow import varying
from tinyconv.passes.gradients.regions import through_regions
from tinyconv.passes.gradients.rules import cotangent_of
from tinyconv.passes.gradients.sweep import Sweep
from tinyconv.passes.graph.padding import canonicalize_padding


def prepared(network: Network) -> Network:
    """Returns a network in the form that `differentiate` takes."""
    return in_every_region(network, canonicalize_padding)


def differentiate(network: Network, seeds: Sequence[Output], wrt: Sequence[str]) -> Network:
    """Returns a network whose outputs are the gradients of the inputs in `wrt`.

    It has one more input for the cotangent of each output in `seeds`. Where an output has a late
    size, that input has a new size, which the caller must require to be equal. The result keeps
    all the forward nodes, needed or not. The network must be `prepared`.
    """
    sweep = Sweep(network)
    given: dict[int, int] = {}

    def as_given(size: int) -> int:
        if network.late_sizes.keys().isdisjoint(names_in(size)):
            return size
        if size not in given:
            given[size] = Symbol(sweep.new_name("grad_count")).size
        return given[size]

    cotangents = []
    for seed in seeds:
        type_ = network[seed.value].type
        sweep.begin(f"grad_{seed.name}")
        shape = tuple(map(as_given, type_.shape))
        cotangent = sweep.add(ops.Input(replace(type_, shape=shape, layout=seed.layout)))
        if type_.dtype in FLOATS:
            cotangents.append((seed.value, cotangent))
    gradients = _propagate(sweep, cotangents, varying(network, wrt))
    return _with_gradients(sweep, [network[name] for name in wrt], gradients)


def _propagate(
    sweep: Sweep, seeds: Iterable[tuple[str, Node]], active: Collection[str]
) -> dict[str, Node]:
    """Returns the cotangents of the `active` values, given those of some values by their names."""
    network = sweep.forward
    cotangents: dict[str, Node] = {}

    def collect(name: str, part: Node) -> None:
        cotangents[name] = sweep.plus(cotangents[name], part) if name in cotangents else part

    def is_reached(node: Node) -> bool:
        return node.name in active and node.name in cotangents and bool(node.type.size)

    def parts_from(node: Node) -> Iterable[tuple[str, Node]]:
        if not node.op.is_control:
            return (
                _through_op(sweep, node, cotangents[node.name], active) if is_reached(node) else ()
            )
        by_number: dict[int, Node] = {}
        for result in filter(is_reached, network.readers(node) if node.regions else ()):
            assert isinstance(result.op, Result)
            dy, earlier = cotangents[result.name], by_number.get(result.op.number)
            by_number[result.op.number] = sweep.plus(earlier, dy) if earlier else dy
        if not by_number:
            return ()
        sweep.begin(f"{node.layer}.grad")
        return through_regions(sweep, node, by_number, active, _propagate)

    for name, seed in seeds:
        collect(name, sweep.fitted(seed, network[name].type.shape))
    for node in reversed(network.nodes):
        try:
            for name, part in parts_from(node):
                collect(name, part)
        except UnsupportedError as error:
            problem = f"{node.op.label} {node.name!r} cannot be differentiated: {error}"
            raise UnsupportedError(problem) from None
    return cotangents


def _through_op(
    sweep: Sweep, node: Node, dy: Node, active: Collection[str]
) -> Iterator[tuple[str, Node]]:
    """Yields what a node's cotangent adds to those of its active operands, with their names."""
    # Weights go first, so that what they read is freed before the earlier layers start.
    roles = list(enumerate(node.op.operand_names(len(node.inputs))))
    for number, role in reversed(roles):
        name = node.inputs[number]
        if name in active and sweep.nodes[name].type.size:
            sweep.begin(f"{node.layer}.grad_{role}")
            if part := cotangent_of(sweep, node, number, dy):
                yield name, part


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
