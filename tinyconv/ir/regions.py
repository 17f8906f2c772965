"""Defines the ops of control flow, and the op that makes a size of a value.

    %n = sum(%mask)                            %c = cond(%flag, %x)
    %m = measure(%n, size=count)                   then:      <a network of %x>
    %y: f32[count] = ...                           otherwise: <a network of %x>
                                               %y = result(%c, number=0)

A size that a node defines is a *late size*: no call knows it before that node has run. From there
on it is a dynamic size like any other.

A node with regions has several results, which `Result` nodes pick. Each region is a closed network.
The values that it needs from outside, its *captures*, are the node's last operands and the region's
last inputs.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

from tinyconv.ir.dtypes import DType
from tinyconv.ir.frozen import frozen
from tinyconv.ir.graph import TOKEN, Control, Network, Node, Output, Region, Result
from tinyconv.ir.ops.requirements import all_equal, equal, require
from tinyconv.ir.sizes import Size
from tinyconv.ir.types import Layout, Shape, TensorType

__all__ = ["Cond", "Measure", "Result", "Scan", "WhileLoop"]

FLAG = TensorType.plain((), "bool")


@frozen
class Measure(Control):
    """Defines the late size `size` as the value of an int64 scalar, which must not be negative."""

    size: int

    @property
    def sizes(self) -> tuple[int, ...]:  # type: ignore[override]
        return (self.size,)

    def infer(self, *types: TensorType) -> TensorType:
        require(_kinds(types) == [(0, "int64")], "it takes one int64 with no axes")
        return TOKEN


@frozen
class Cond(Control):
    """Runs one of two regions on its captures. Its first operand, a boolean, says which.

    `shapes` has one for each result. Where the two regions disagree, it holds one of `sizes`.
    """

    then: Region
    otherwise: Region
    shapes: tuple[Shape, ...]
    sizes: tuple[int, ...] = ()

    @property
    def regions(self) -> tuple[Region, ...]:
        return self.then, self.otherwise

    def with_regions(self, regions: Sequence[Region]) -> Control:
        return replace(self, then=regions[0], otherwise=regions[1])

    @property
    def captures(self) -> int:
        return len(self.then.network.inputs)

    @property
    def results(self) -> list[TensorType]:
        dtypes = (result.dtype for result in self.then.output_types)
        return list(map(TensorType.plain, self.shapes, dtypes))

    def infer(self, *types: TensorType) -> TensorType:
        _check_passed("its condition", types[:1], [FLAG])
        require(len(self.shapes) == len(self.then.output_types), "it lacks a shape for a result")
        for region in self.regions:
            _check_passed("its operands", types[1:], region.input_types)
            _check_passed("its results", region.output_types, self.results, self.sizes)
        return TOKEN


class Iteration(Control):
    """Is the base of the two loops. Each step gives the next `states`, and then rows to stack.

    The results are the last states, and then the stacks. A state's axis that changes from step to
    step has one of `sizes`, which the body's input declares. `rows` has the shape of each stack's
    rows. That may hold one of `sizes` too, for an axis that only the body knows. Every step must
    then agree on it, and it is 0 if there are no steps.
    """

    body: Region
    states: int
    rows: tuple[Shape, ...]
    steps: int

    # So many operands, and so many of the body's outputs, precede the states.
    flags: ClassVar[int]

    @property
    def regions(self) -> tuple[Region, ...]:
        return (self.body,)

    def with_regions(self, regions: Sequence[Region]) -> Control:
        return self.changed(body=regions[0])

    def changed(self, **attributes: Any) -> Iteration:
        """Returns a loop of the same kind with some other attributes."""
        return replace(self, **attributes)

    def also_stacking(self, names: Sequence[str]) -> Iteration:
        """Returns the loop with one more stack for each of these values of its body."""
        network = self.body.network
        outputs, shapes = list(network.outputs), [network[name].type.shape for name in names]
        for name, shape in zip(names, shapes, strict=True):
            outputs.append(Output(f"output{len(outputs)}", name, Layout.plain(len(shape))))
        body = replace(self.body, network=replace(network, outputs=tuple(outputs)))
        return self.changed(body=body, rows=(*self.rows, *shapes))

    @property
    def state_types(self) -> list[TensorType]:
        return self.body.input_types[: self.states]

    @property
    def results(self) -> list[TensorType]:
        rows = zip(self.rows, self.body.output_types[self.flags + self.states :], strict=True)
        stacks = (TensorType.plain((self.steps, *shape), row.dtype) for shape, row in rows)
        return [*self.state_types, *stacks]

    def _check_states_and_rows(self, types: Sequence[TensorType]) -> None:
        require(self.states >= 0, "it has fewer than no states")
        first = types[self.flags :][: self.states]
        outputs = self.body.output_types[self.flags :]
        _check_passed("its first states", first, self.state_types, self.sizes)
        _check_passed("its next states", outputs[: self.states], self.state_types, self.sizes)
        stacks = self.results[self.states :]
        rows = [TensorType.plain(stack.shape[1:], stack.dtype) for stack in stacks]
        _check_passed("its rows", outputs[self.states :], rows, self.sizes)


@frozen
class Scan(Iteration):
    """Runs `body` on the states and on one row of each sequence, for each of `steps` rows.

    Its operands are the first states, the sequences and the captures. With `reverse` it starts at
    the last row, and fills its stacks from the end.
    """

    body: Region
    steps: int
    states: int
    sequences: int
    rows: tuple[Shape, ...] = ()
    sizes: tuple[int, ...] = ()
    reverse: bool = False

    flags = 0

    @property
    def captures(self) -> int:
        return len(self.body.network.inputs) - self.states - self.sequences

    def infer(self, *types: TensorType) -> TensorType:
        require([self.steps >= 0, self.sequences >= 0], f"it cannot take {self.steps} steps")
        self._check_states_and_rows(types)
        end, inputs = self.states + self.sequences, self.body.input_types
        for sequence in types[self.states : end]:
            problem = f"a sequence has shape {sequence.shape}; it must have {self.steps} steps"
            require(bool(sequence.shape) and equal(sequence.shape[0], self.steps), problem)
        rows = [TensorType.plain(x.shape[1:], x.dtype) for x in types[self.states : end]]
        _check_passed("its operands", [*rows, *types[end:]], inputs[self.states :])
        return TOKEN


@frozen
class WhileLoop(Iteration):
    """Runs `body` on the states for as long as a boolean is true.

    Its operands are that boolean's first value, the first states and the captures. The body's first
    output is the boolean's next value. `steps` is one of `sizes`, and counts the steps taken.
    """

    body: Region
    steps: int
    states: int
    rows: tuple[Shape, ...] = ()
    sizes: tuple[int, ...] = ()

    flags = 1

    @property
    def captures(self) -> int:
        return len(self.body.network.inputs) - self.states

    def infer(self, *types: TensorType) -> TensorType:
        require(self.steps in self.sizes, "its steps must be one of its own sizes")
        _check_passed("its conditions", [*types[:1], *self.body.output_types[:1]], [FLAG, FLAG])
        self._check_states_and_rows(types)
        _check_passed(
            "its operands", types[1:][self.states :], self.body.input_types[self.states :]
        )
        return TOKEN


CONTROL_OPS: Mapping[str, type[Control]] = {name: globals()[name] for name in __all__}
"""These ops by name, for pickles and the text parser. `ir/ops` cannot import a `Network`."""


def _kinds(types: Sequence[TensorType]) -> list[tuple[int, DType]]:
    return [(len(each.shape), each.dtype) for each in types]


def _check_passed(
    what: str,
    passed: Sequence[TensorType],
    declared: Sequence[TensorType],
    free: Sequence[int] = (),
) -> None:
    """Requires values to have their declared types. An axis that is one of `free` may be any."""

    def listed(types: Sequence[TensorType]) -> str:
        return ", ".join(str(TensorType.plain(x.shape, x.dtype)) for x in types) or "nothing"

    problem = f"{what} are {listed(passed)}; they must be {listed(declared)}"
    require(_kinds(passed) == _kinds(declared), problem)
    require(all(isinstance(size, Size) and size.symbol for size in free), "a size has no name")
    for value, wanted in zip(passed, declared, strict=True):
        pairs = zip(value.shape, wanted.shape, strict=True)
        shape = (actual if size in free else size for actual, size in pairs)
        require(all_equal(value.shape, shape), problem)


def with_region_constraints(network: Network) -> Network:
    """Gives each region the constraints of its nodes, which a user's edits may have changed."""

    def completed(region: Region) -> Region:
        inner = with_region_constraints(region.network)
        return Region.of(inner.nodes, (o.value for o in inner.outputs), region.constraints)

    def with_completed(node: Node) -> Node:
        if not (isinstance(node.op, Control) and node.regions):
            return node
        return replace(node, op=node.op.with_regions(list(map(completed, node.regions))))

    if not network.has_regions:
        return network
    return replace(network, nodes=tuple(map(with_completed, network.nodes)))


def map_nodes(network: Network, change: Callable[[Node], Node]) -> Network:
    """Replaces each node, in regions too, by one of the same name."""
    return in_every_region(
        network, lambda each: replace(each, nodes=tuple(map(change, each.nodes)))
    )


def in_every_region(network: Network, transform: Callable[[Network], Network]) -> Network:
    """Applies a function from a network to a network, first to this one and then to its regions."""
    changed = transform(network)
    if not changed.has_regions:
        return changed
    nodes = []
    for node in changed.nodes:
        if isinstance(node.op, Control) and node.op.regions:
            regions = [
                replace(region, network=in_every_region(region.network, transform))
                for region in node.op.regions
            ]
            if tuple(regions) != node.op.regions:
                node = replace(node, op=node.op.with_regions(regions))
        nodes.append(node)
    return replace(changed, nodes=tuple(nodes))
