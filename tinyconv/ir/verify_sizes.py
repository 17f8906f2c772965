"""Verifies that a graph defines each late size before it is used, and only once.

Generated code trusts a value's shape. So a size that was never set, or that changes while a value
has it, would lead a kernel outside its buffers.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from tinyconv.errors import CompilerError
from tinyconv.ir.binding import names_in
from tinyconv.ir.graph import Control, Network, Node, Region
from tinyconv.ir.regions import Cond, Iteration, Scan
from tinyconv.ir.sizes import Size
from tinyconv.ir.types import Shape
from tinyconv.ir.verify_steps import Names, check


@contextmanager
def at_node(node: Node) -> Iterator[None]:
    """Notes the node's name on a CompilerError, so that the parser can point at its line."""
    try:
        yield
    except CompilerError as error:
        vars(error).setdefault("node", node.name)
        raise


def verify_late_sizes(network: Network) -> None:
    """Checks that each late size has one definition where it is used, and that this comes first."""
    if any(node.op.is_control for node in network.nodes):
        late = frozenset(symbol.name for symbol in network.all_late_sizes())
        given = frozenset().union(*(node.size_names for node in network.inputs))
        _verify_scope(network, given, late)


def _verify_scope(network: Network, known: Names, late: Names) -> Names:
    """Checks a network where the sizes `known` are set. Returns those that are set after it."""
    for node in network.nodes:
        with at_node(node):
            own: Names = frozenset()
            if isinstance(node.op, Control):
                own = _own_sizes(node, node.op, known)
            if node.regions:
                _verify_regions(network, node, known, late)
            else:
                _check_known(node, node.size_names - own, known, late)
            known |= own
    return known


def _check_known(node: Node, used: Names, known: Names, late: Names) -> None:
    for name in sorted((used & late) - known):
        raise CompilerError(f"{node.name!r} uses the size {name} where it is not defined")


def _own_sizes(node: Node, op: Control, known: Names) -> Names:
    are_symbols = all(isinstance(size, Size) and size.symbol for size in op.sizes)
    check(are_symbols, f"{node.name!r} defines a size that has no name")
    for name in sorted(names_in(op.sizes) & known):
        raise CompilerError(f"{node.name!r} defines the size {name} a second time")
    return names_in(op.sizes)


def _verify_regions(network: Network, node: Node, known: Names, late: Names) -> None:
    """Checks the regions of a node, and the sizes with which values enter and leave them."""
    op = node.op
    assert isinstance(op, Control)

    def passed(declared: Sequence[Shape], actual: Sequence[Shape]) -> Names:
        """Checks values that take on declared shapes. Returns the op's sizes that this sets."""
        values: dict[int, int] = {}
        for shapes in zip(declared, actual, strict=False):
            for size, value in zip(*shapes, strict=True):
                if size not in op.sizes:  # Then the two must be equal, which is checked outside.
                    _check_known(node, names_in((size, value)), known, late)
                elif values.setdefault(size, value) != value:
                    raise CompilerError(f"{node.name!r} gives the size {size} two values")
        return names_in(tuple(values))

    def outputs_of(region: Region, inside: Names) -> list[Shape]:
        _check_known(node, names_in(tuple(region.input_types)), inside, late)
        after = _verify_scope(region.network, inside, late)
        _check_known(node, names_in(region.constraints), after, late)
        return [output.shape for output in region.output_types]

    if isinstance(op, Cond):
        for region in op.regions:
            are_set = passed(op.shapes, outputs_of(region, known)) == names_in(op.sizes)
            check(are_set, f"{node.name!r} defines a size that none of its results has")
    elif isinstance(op, Iteration):
        states = [state.shape for state in op.state_types]
        of_states = passed(states, [x.type.shape for x in network.operands(node)[op.flags :]])
        _check_known(node, names_in(tuple(op.body.input_types[op.states :])), known, late)
        outputs = outputs_of(op.body, known | of_states)[op.flags :]
        passed(states, outputs)
        of_rows = passed(op.rows, outputs[op.states :])
        of_steps = names_in(op.steps)
        if isinstance(op, Scan):
            _check_known(node, of_steps, known, late)
        are_apart = of_states.isdisjoint(of_rows) and of_steps.isdisjoint(of_states | of_rows)
        check(are_apart, f"{node.name!r} uses one of its sizes for two things")
