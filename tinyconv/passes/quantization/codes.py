"""Values that are bytes with one scale and zero point, and the ops that can work on those bytes."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from tinyconv.ir import ops
from tinyconv.ir.dtypes import BYTES, DType, limits
from tinyconv.ir.evaluate import Array
from tinyconv.ir.graph import Binding, Node, evaluate_node
from tinyconv.ir.ops.movement import Movement
from tinyconv.passes.graph.rewriter import Rewriter


def is_call(node: Node, function: str) -> bool:
    return isinstance(node.op, ops.Elementwise) and node.op.function == function


class Coded(NamedTuple):
    """The value `scale * (cells - zero)`."""

    cells: Node
    scale: float
    zero: int

    @property
    def range(self) -> tuple[int, int]:
        """Of `cells - zero`."""
        low, high = limits(self.cells.type.dtype)
        return low - self.zero, high - self.zero


@dataclass(frozen=True)
class Reader:
    """Looks back through the nodes that a rewrite has made so far."""

    rewriter: Rewriter
    bounds: dict[str, float]  # the largest magnitude of each sum of whole numbers

    def is_constant(self, node: Node) -> bool:
        known = self.rewriter.old.bindings.get(node.name, node.binding)
        return known < Binding.INPUT

    def is_private(self, node: Node) -> bool:
        old = self.rewriter.old
        return node.name not in old.by_name or old.is_private(old[node.name])

    def array(self, node: Node) -> Array:
        """Of a constant, which need not be folded yet."""
        return evaluate_node(node, [self.array(x) for x in self.rewriter.operands(node)])

    def parameters(self, node: Node) -> tuple[float, int] | None:
        """The scale and zero point of a quantising op, if it has one of each."""
        x, scale, zero = self.rewriter.operands(node)
        if (
            (scale.type.size, zero.type.size, scale.type.dtype) == (1, 1, "float32")
            and zero.type.dtype in BYTES
            and x.type.shape == node.type.shape
            and all(map(self.is_constant, (scale, zero)))
            and 0 < self.array(scale).item() < math.inf
        ):
            return self.array(scale).item(), self.array(zero).item()
        return None

    def coded(self, node: Node) -> Coded | None:
        if not is_call(node, "dequantize_linear") or self.is_constant(node):
            return None
        found = self.parameters(node)
        return found and Coded(self.rewriter.operands(node)[0], *found)

    def number(self, value: Any, dtype: DType, part: str) -> Node:
        return self.rewriter.constant(np.asarray(value).astype(dtype), part)

    def call(self, function: str, *operands: Node, part: str | None = None) -> Node:
        return self.rewriter.add(ops.Elementwise(function), *operands, part=part)

    def cast(self, x: Node, dtype: DType) -> Node:
        return x if x.type.dtype == dtype else self.rewriter.add(ops.Cast(dtype), x, part=dtype)

    def centered(self, x: Coded, dtype: DType) -> Node:
        cells = self.cast(x.cells, dtype)
        return self.call("sub", cells, self.number(x.zero, dtype, "zero")) if x.zero else cells

    def scaled(self, sums: Node, bound: float, factor: Any, offset: Any) -> Node:
        """The real value of exact sums, none of which exceeds `bound`."""
        self.bounds[(real := self.cast(sums, "float32")).name] = bound
        constants = self.number(factor, "float32", "scale"), self.number(offset, "float32", "bias")
        return self.call("multiply_add", real, *constants)


def on_cells(op: ops.Op, zero: int) -> ops.Op | None:
    """The op that does to the cells what `op` does to their values."""
    match op:
        case ops.Pad(mode="constant"):
            return replace(op, value=zero) if op.value == 0 else None
        case ops.MaxPool():  # a dilated window may hold only padding
            return None if any(op.padding) and max(op.dilation) > 1 else op
        case Movement() | ops.Elementwise("copy") | ops.Resample(kind="floor" | "ceil"):
            return op if op.takes_integers else None
    return None


def is_average(op: ops.Op) -> bool:
    match op:
        case ops.AvgPool(divisor_override=None) | ops.AdaptivePool("avg"):
            return True
    return isinstance(op, ops.Reduce) and (op.kind, op.power) == ("mean", 1)


def keep_coded(reader: Reader, node: Node) -> Node | None:
    """Move an op ahead of the dequantising of its operands."""
    rewriter = reader.rewriter
    operands = [x for operand in rewriter.operands(node) if (x := reader.coded(operand))]
    if (
        len(operands) < len(node.inputs)
        or len({(x.cells.type.dtype, *x[1:]) for x in operands}) != 1
    ):
        return None
    x = operands[0]
    if is_average(node.op) and len(operands) == 1:
        mean = rewriter.add(node.op, reader.centered(x, "float32"))
        return reader.scaled(mean, max(map(abs, x.range)), x.scale, 0)
    if op := on_cells(node.op, x.zero):
        moved = rewriter.add(op, *(operand.cells for operand in operands))
        parameters = rewriter.operands(rewriter.operands(node)[0])[1:]
        if all(parameter.type.shape == () for parameter in parameters):
            return reader.call("dequantize_linear", moved, *parameters)
    return None
