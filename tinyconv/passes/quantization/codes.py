"""Recognises quantised values, and moves the ops that can work on bytes ahead of dequantising.

    %a = dequantize_linear(%x, %s, %z)    ->    %y.max_pool = max_pool(%x)
    %y = max_pool(%a)                           %y = dequantize_linear(%y.max_pool, %s, %z)

A *code* is one of the bytes that stand for real numbers.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from tinyconv.ir import ops
from tinyconv.ir.dtypes import BYTES, DType, limits
from tinyconv.ir.evaluate import Array
from tinyconv.ir.graph import BindingTime, Node
from tinyconv.ir.lazy_arrays import Data, computed
from tinyconv.passes.graph.constants import folded
from tinyconv.passes.graph.rewriter import Rewriter


def is_elementwise(node: Node, function: str) -> bool:
    return isinstance(node.op, ops.Elementwise) and node.op.function == function


class Quantized(NamedTuple):
    """The real value `scale * (codes - zero)`, with one scale and one zero point."""

    codes: Node
    scale: float
    zero: int

    @property
    def range(self) -> tuple[int, int]:
        """Gives the least and the greatest value of `codes - zero`."""
        low, high = limits(self.codes.type.dtype)
        return low - self.zero, high - self.zero


@dataclass(frozen=True)
class Folder:
    """Inspects the nodes that the rewrite has made so far, and adds new ones."""

    rewriter: Rewriter
    bounds: dict[str, float]  # the largest magnitude of each sum of whole numbers

    def is_constant(self, node: Node) -> bool:
        """Tells whether a value depends on no input, though it may not be folded yet."""
        known = self.rewriter.old.bindings.get(node.name, node.binding)
        return known < BindingTime.INPUT

    def has_one_reader(self, node: Node) -> bool:
        """Tells whether a value has one reader. A node that this rewrite added counts as such."""
        old = self.rewriter.old
        return node.name not in old.by_name or old.has_one_reader(old[node.name])

    def array(self, node: Node) -> Array:
        """Computes the value of a node for which `is_constant` holds."""
        return computed(self.data(node))

    def data(self, node: Node) -> Data:
        """Returns the same value, but leaves it lazy if it is large."""
        if isinstance(node.op, ops.Constant):
            return node.op.data
        return folded(node.op, *map(self.data, self.rewriter.operands(node)))

    def parameters(self, node: Node) -> tuple[float, int] | None:
        """Returns the scale and the zero point of a quantising op, if it has one of each."""
        x, scale, zero = self.rewriter.operands(node)
        is_per_tensor = scale.type.size == zero.type.size == 1 and x.type.shape == node.type.shape
        has_usual_dtypes = scale.type.dtype == "float32" and zero.type.dtype in BYTES
        is_known = self.is_constant(scale) and self.is_constant(zero)
        if not (is_per_tensor and has_usual_dtypes and is_known):
            return None
        step = self.array(scale).item()
        return (step, self.array(zero).item()) if 0 < step < math.inf else None

    def quantized(self, node: Node) -> Quantized | None:
        """Returns the codes behind a value, if it dequantises them and is no constant."""
        if not is_elementwise(node, "dequantize_linear") or self.is_constant(node):
            return None
        if (parameters := self.parameters(node)) is None:
            return None
        return Quantized(self.rewriter.operands(node)[0], *parameters)

    def number(self, value: Any, dtype: DType, part: str) -> Node:
        """Adds a constant, from a number or an array."""
        return self.rewriter.constant(np.asarray(value).astype(dtype), part)

    def apply(self, function: str, *operands: Node, part: str | None = None) -> Node:
        """Adds an elementwise function."""
        return self.rewriter.add(ops.Elementwise(function), *operands, part=part)

    def cast(self, x: Node, dtype: DType) -> Node:
        return x if x.type.dtype == dtype else self.rewriter.add(ops.Cast(dtype), x, part=dtype)

    def centered(self, x: Quantized, dtype: DType) -> Node:
        """Adds `codes - zero`, computed in `dtype`."""
        codes = self.cast(x.codes, dtype)
        return self.apply("sub", codes, self.number(x.zero, dtype, "zero")) if x.zero else codes

    def scaled(self, sums: Node, bound: float, factor: Any, offset: Any) -> Node:
        """Adds `sums * factor + offset` in float32, and notes that no sum exceeds `bound`."""
        real = self.cast(sums, "float32")
        self.bounds[real.name] = bound
        constants = self.number(factor, "float32", "scale"), self.number(offset, "float32", "bias")
        return self.apply("multiply_add", real, *constants)


def on_codes(op: ops.Op, zero: int) -> ops.Op | None:
    """Returns the op that does to the codes what `op` does to their values, if there is one."""
    match op:
        case ops.Pad(mode="constant"):
            return replace(op, value=zero) if op.value == 0 else None
        case ops.MaxPool():  # A dilated window may hold only padding, whose -inf has no code.
            return None if any(op.padding) and max(op.dilation) > 1 else op
        case ops.Elementwise("copy") | ops.Resample(kind="floor" | "ceil"):
            return op
    return op if op.moves_elements and op.takes_integers else None


def is_average(op: ops.Op) -> bool:
    """Tells whether an op is a plain mean, over windows or over whole axes."""
    match op:
        case ops.AvgPool(divisor_override=None) | ops.AdaptivePool("avg"):
            return True
    return isinstance(op, ops.Reduce) and (op.kind, op.power) == ("mean", 1)


def keep_quantized(folder: Folder, node: Node) -> Node | None:
    """Moves an op ahead of the dequantising of its operands, if they are all encoded alike."""
    rewriter = folder.rewriter
    operands = list(filter(None, map(folder.quantized, rewriter.operands(node))))
    encodings = {(x.codes.type.dtype, x.scale, x.zero) for x in operands}
    if len(operands) < len(node.inputs) or len(encodings) != 1:
        return None
    x = operands[0]
    if is_average(node.op) and len(operands) == 1:
        mean = rewriter.add(node.op, folder.centered(x, "float32"))
        return folder.scaled(mean, max(map(abs, x.range)), x.scale, 0)
    if op := on_codes(node.op, x.zero):
        moved = rewriter.add(op, *(operand.codes for operand in operands))
        parameters = rewriter.operands(rewriter.operands(node)[0])[1:]
        if all(parameter.type.shape == () for parameter in parameters):
            return folder.apply("dequantize_linear", moved, *parameters)
    return None
