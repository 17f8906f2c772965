"""Runs a graph node by node, through its branches and loops.

It knows nothing of the arrays but their shapes. So it serves both the evaluation of a stage with
NumPy, and the reference in torch.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from tinyconv.errors import GraphError, InputError
from tinyconv.ir.binding import bind, sizes_in
from tinyconv.ir.evaluate import Array
from tinyconv.ir.graph import Control, Network, Node, Region, Result
from tinyconv.ir.ops import Input
from tinyconv.ir.regions import Cond, Iteration, Measure, Scan, WhileLoop
from tinyconv.ir.types import Shape, TensorType

Watcher = Callable[[Node, Any], None]
"""Receives each value of a network as it is made: in regions too, and there on every run."""


@dataclass
class Interpreter:
    """Runs a network whose inputs' sizes are numbers. It learns each late size on the way."""

    compute: Callable[[Node, list[Any]], Any]  # gives a node's value, from its operands
    stack: Callable[[list[Any], TensorType], Any]  # joins rows; the type serves if there are none
    watch: Watcher | None = None
    sizes: dict[str, int] = field(default_factory=dict)

    def values(self, network: Network, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the values by name. Tokens, and the values inside regions, are left out."""
        values = dict(inputs)
        results: dict[str, list[Any]] = {}
        for node in network.nodes:
            if isinstance(node.op, Result):
                values[node.name] = results[node.inputs[0]][node.op.number]
            elif not isinstance(node.op, Input):
                operands = [values[name] for name in node.inputs]
                node = self._with_sizes(network, node)
                if isinstance(node.op, Control):
                    results[node.name] = self._results(node.op, operands)
                    self._learn(node.op.results, results[node.name])
                    continue
                values[node.name] = self.compute(node, operands)
            if self.watch:
                self.watch(node, values[node.name])
        return values

    def _with_sizes(self, network: Network, node: Node) -> Node:
        """Puts numbers for the sizes in a node, and raises InputError unless its op takes them."""
        if not self.sizes:
            return node
        bound = bind(node, self.sizes)
        types = bind(tuple(operand.type for operand in network.operands(node)), self.sizes)
        try:
            bound.op.checked_type(*types)
        except GraphError as error:
            raise InputError(f"{node.op.label} {node.name!r}: {error}") from None
        return bound

    def _learn(self, declared: Sequence[TensorType], values: Sequence[Any]) -> None:
        """Reads the sizes in some types from the values that have those types."""
        shapes: list[Shape] = [tuple(value.shape) for value in values]
        self.sizes |= sizes_in((type_.shape for type_ in declared), shapes)

    def _set(self, size: int, count: int) -> None:
        self.sizes |= sizes_in([(size,)], [(count,)])

    def _results(self, op: Control, operands: Sequence[Any]) -> list[Any]:
        match op:
            case Measure(size):
                if (count := int(operands[0])) < 0:
                    raise InputError(f"a size from the data is {count}")
                self._set(size, count)
                return []
            case Cond(then, otherwise):
                return self._call(then if operands[0] else otherwise, operands[1:])
            case Scan():
                return self._scan(op, operands)
            case WhileLoop():
                return self._while_loop(op, operands)
        raise TypeError(op)

    def _call(self, region: Region, operands: Sequence[Any]) -> list[Any]:
        """Returns a region's outputs. The sizes that it learns end with it."""
        network, inner = region.network, replace(self, sizes={})
        inner._learn(region.input_types, operands)
        inputs = {node.name: x for node, x in zip(network.inputs, operands, strict=True)}
        values = inner.values(network, inputs)
        return [values[output.value] for output in network.outputs]

    def _scan(self, op: Scan, operands: Sequence[Any]) -> list[Any]:
        end = op.states + op.sequences
        states, sequences = operands[: op.states], operands[op.states : end]
        order = -1 if op.reverse else 1
        steps = []
        for step in range(op.steps)[::order]:
            rows = (sequence[step] for sequence in sequences)
            outputs = self._call(op.body, [*states, *rows, *operands[end:]])
            states = outputs[: op.states]
            steps.append(outputs[op.states :])
        return [*states, *self._stacks(op, steps[::order])]

    def _while_loop(self, op: WhileLoop, operands: Sequence[Any]) -> list[Any]:
        goes_on, *rest = operands
        states, captures = rest[: op.states], rest[op.states :]
        steps = []
        while goes_on:
            goes_on, *outputs = self._call(op.body, [*states, *captures])
            states = outputs[: op.states]
            steps.append(outputs[op.states :])
        self._set(op.steps, len(steps))
        return [*states, *self._stacks(op, steps)]

    def _stacks(self, op: Iteration, steps: Sequence[Sequence[Any]]) -> Iterator[Any]:
        """Yields each of a loop's stacks, given the rows of each step."""
        for number, stack in enumerate(op.results[op.states :]):
            rows = [step[number] for step in steps]
            if len({tuple(row.shape) for row in rows}) > 1:
                raise InputError("the steps of a loop give rows of different shapes")
            shape = (0 if size in op.sizes else size for size in stack.shape)
            yield self.stack(rows, TensorType.plain(tuple(shape), stack.dtype))


def values_with_numpy(
    network: Network, inputs: Mapping[str, Array], watch: Watcher | None = None
) -> dict[str, Array]:
    """Computes every value with NumPy, and returns them by name in their logical shapes."""

    def compute(node: Node, operands: Sequence[Array]) -> Array:
        if not node.type.size:  # An empty result needs no operands.
            return np.empty(node.type.shape, node.type.dtype)
        return node.op.evaluate(*operands)

    def stack(rows: list[Array], empty: TensorType) -> Array:
        return np.stack(rows) if rows else np.empty(empty.shape, empty.dtype)

    return Interpreter(compute, stack, watch).values(network, inputs)
