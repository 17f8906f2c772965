"""Drops the states, rows and results of branches and loops that nothing reads.

    %s = scan(%h0, %n0, %xs)                 %s = scan(%h0, %xs)
        body(%h, %n, %x):            ->          body(%h, %x):
            return %h1, %n1, %h1, %h1                return %h1, %h1
    %y = result(%s, number=3)                %y = result(%s, number=1)

A row that repeats another is stacked once, and a sequence's own rows are not stacked at all.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import TypeVar

from tinyconv.ir.binding import names_in
from tinyconv.ir.graph import Control, Network, Node, Region, Result
from tinyconv.ir.regions import Cond, Iteration, Scan
from tinyconv.passes.graph.rewriter import (
    Rewriter,
    drop_detaches_and_dead_code,
    eliminate_dead_code,
    rewrite,
)

T = TypeVar("T")


def drop_all_that_is_dead(network: Network) -> Network:
    """Drops the nodes that no output depends on, and then such results of nodes with regions."""
    network = drop_detaches_and_dead_code(network)
    # A later loop goes first, since it may be all that reads an earlier one's stack.
    for name in [node.name for node in reversed(network.nodes) if node.regions]:
        if name in network.by_name:
            network = _without_repeated_rows(network, network[name])
        if name in network.by_name:
            network = _without_dead_results(network, network[name])
    return network


def _without_repeated_rows(network: Network, token: Node) -> Network:
    """Makes the readers of a stack read an earlier stack or a sequence with the same rows."""
    op = token.op
    if not isinstance(op, Iteration):
        return network
    body = op.body.network
    rows = [output.value for output in body.outputs[op.flags :]]
    sequences = range(op.states, len(body.inputs) - op.captures)
    place_of_sequence = {body.inputs[number].name: number for number in sequences}

    def rule(rewriter: Rewriter, node: Node) -> Node | None:
        if node.inputs != (token.name,) or not isinstance(node.op, Result):
            return None
        if node.op.number < op.states:
            return None
        row = rows[node.op.number]
        if row in place_of_sequence:
            sequence = rewriter.operands(rewriter.nodes[token.name])[place_of_sequence[row]]
            return sequence if sequence.type == node.type else None
        first = rows.index(row, op.states)
        is_alike = op.results[first] == op.results[node.op.number]
        return replace(node, op=replace(node.op, number=first)) if is_alike else None

    return rewrite(network, rule)


def _picked(items: Sequence[T], numbers: Collection[int]) -> tuple[T, ...]:
    return tuple(item for number, item in enumerate(items) if number in numbers)


def _ports_for(region: Region, outputs: Collection[int]) -> set[int]:
    """Numbers the inputs of a region that some of its outputs need."""
    network = region.network
    values = (output.value for output in _picked(network.outputs, outputs))
    needed = network.needed_for([*values, *network.guard_nodes])
    return {number for number, port in enumerate(network.inputs) if port.name in needed}


def _narrowed(region: Region, ports: Collection[int], outputs: Collection[int]) -> Region:
    """Returns a region with only these of its inputs and outputs."""
    kept = _picked(region.network.outputs, outputs)
    renamed = (replace(output, name=f"output{number}") for number, output in enumerate(kept))
    network = eliminate_dead_code(replace(region.network, outputs=tuple(renamed)))
    dropped = {port.name for number, port in enumerate(network.inputs) if number not in ports}
    nodes = tuple(node for node in network.nodes if node.name not in dropped)
    return replace(region, network=replace(network, nodes=nodes))


def _narrowed_cond(op: Cond, live: set[int]) -> tuple[Control, set[int]]:
    """Returns a branch with only the `live` results, and the ports that it keeps."""
    ports = _ports_for(op.then, live) | _ports_for(op.otherwise, live)
    then, otherwise = (_narrowed(region, ports, live) for region in op.regions)
    return replace(op, then=then, otherwise=otherwise, shapes=_picked(op.shapes, live)), ports


def _narrowed_loop(op: Iteration, live: set[int]) -> tuple[Control, set[int]]:
    """Does the same for a loop. It adds to `live` the states that live results depend on."""
    while True:
        outputs = {*range(op.flags), *(op.flags + number for number in live)}
        ports = _ports_for(op.body, outputs) | {number for number in live if number < op.states}
        states = {number for number in ports if number < op.states}
        if states <= live:
            break
        live |= states
    rows = _picked(op.rows, [number - op.states for number in live])
    narrowed = op.changed(body=_narrowed(op.body, ports, outputs), states=len(states), rows=rows)
    if isinstance(op, Scan):
        sequences = ports.intersection(range(op.states, op.states + op.sequences))
        narrowed = narrowed.changed(sequences=len(sequences))
    return narrowed, ports


def _without_dead_results(network: Network, token: Node) -> Network:
    op = token.op
    assert isinstance(op, Cond | Iteration)
    live = {x.op.number for x in network.readers(token) if isinstance(x.op, Result)}
    # A result that defines a size stays, since that size may be read.
    own_sizes = names_in(op.sizes) - (names_in(op.steps) if isinstance(op, Iteration) else set())
    live.update(number for number, y in enumerate(op.results) if names_in(y) & own_sizes)
    narrowed, ports = _narrowed_cond(op, live) if isinstance(op, Cond) else _narrowed_loop(op, live)
    flags = len(token.inputs) - len(op.regions[0].network.inputs)
    inputs = token.inputs[:flags] + _picked(token.inputs[flags:], ports)

    def changed(node: Node) -> Node:
        if node is token:
            return replace(node, op=narrowed, inputs=inputs)
        if node.inputs == (token.name,) and isinstance(node.op, Result):
            return replace(node, op=replace(node.op, number=sorted(live).index(node.op.number)))
        return node

    return eliminate_dead_code(replace(network, nodes=tuple(map(changed, network.nodes))))
