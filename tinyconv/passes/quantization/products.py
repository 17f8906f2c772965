"""Makes a convolution or a matrix product of quantised operands one of whole numbers.

    %y = conv(dequantize_linear(%x), dequantize_linear(%w))
        ->    %y.sums: i32 = conv(%x, %y.weight, bits=21)
              %y = multiply_add(cast(%y.sums), %y.scale, %y.bias)

Its operands get the narrowest types that the processor multiplies without saturating. A layer too
thin for a dot product stays in float32, whose sums are exact too while they are short.
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from tinyconv.ir import ops
from tinyconv.ir.dtypes import BYTES, FORMATS, DType, limits
from tinyconv.ir.evaluate import Array
from tinyconv.ir.graph import Node
from tinyconv.ir.lazy_arrays import Data, computed, type_of_data
from tinyconv.ir.ops.base import constant_of
from tinyconv.ir.sizes import ceil_div
from tinyconv.ir.target import Cpu
from tinyconv.passes.graph.constants import folded
from tinyconv.passes.graph.padding import UNPADDED
from tinyconv.passes.quantization.codes import Folder, Quantized, is_elementwise

IntegerLayer = ops.Conv | ops.ConvTranspose | ops.Linear


class _Weights(NamedTuple):
    """A quantised weight, which stands for `codes * scale`."""

    codes: Array  # less their zero point, in int16
    lazy_codes: Data  # the same numbers in any dtype, from the graph's own arrays
    scale: Array  # in the rank of the codes

    def permuted(self, dims: tuple[int, ...]) -> _Weights:
        lazy_codes = folded(ops.Permute(dims), self.lazy_codes)
        return _Weights(self.codes.transpose(dims), lazy_codes, self.scale.transpose(dims))

    def add_as(self, folder: Folder, dtype: DType) -> Node:
        """Adds the codes as a constant, in a dtype that holds them."""
        data = self.lazy_codes
        if type_of_data(data).dtype != dtype:
            data = folded(ops.Cast(dtype), data)
        return folder.rewriter.add(constant_of(data), part="weight")


def _weights(folder: Folder, node: Node) -> _Weights | None:
    """Returns the parts of a constant, if it dequantises bytes."""
    operands = folder.rewriter.operands(node)
    if isinstance(node.op, ops.Permute) and (unpermuted := _weights(folder, operands[0])):
        return unpermuted.permuted(node.op.dims)
    if not is_elementwise(node, "dequantize_linear") or operands[0].type.dtype not in BYTES:
        return None
    lazy_codes = folder.data(operands[0])
    scale, zero = map(folder.array, operands[1:])
    codes = computed(lazy_codes).astype("int16") - zero
    if zero.any() or codes.shape != operands[0].type.shape:
        wide = folded(ops.Cast("int16"), lazy_codes)
        lazy_codes = folded(ops.Elementwise("sub"), wide, zero.astype("int16"))
    scale = scale.reshape((1,) * (codes.ndim - scale.ndim) + scale.shape)
    return _Weights(codes, lazy_codes, scale.astype("float64"))


def _by_output(op: IntegerLayer, array: Array, shape: tuple[int, ...]) -> Array:
    """Reshapes an array that broadcasts to the weight's shape into a row for each output."""
    array = np.broadcast_to(array, shape[:2] + array.shape[2:])
    if isinstance(op, ops.ConvTranspose):
        grouped = array.reshape(op.groups, -1, *array.shape[1:]).swapaxes(1, 2)
        return grouped.reshape(op.groups * shape[1], -1)
    return array.reshape(shape[0], -1)


def _bound(rows: Array, ends: tuple[int, int]) -> int:
    """Returns the largest magnitude of any partial sum of a row's weights times inputs.

    The inputs lie between the two `ends`, and so does 0.
    """
    low, high = ends
    total = rows.sum(1, "int64")
    magnitude = np.abs(rows).sum(1, "int64")
    plus = (magnitude + total) // 2  # the sum of each row's positive weights
    minus = (magnitude - total) // 2  # and that of its negative ones, negated
    return int(np.maximum(high * plus - low * minus, high * minus - low * plus).max())


def _suits_floats(op: IntegerLayer, shape: tuple[int, ...], cpu: Cpu) -> bool:
    """Tells whether float32 is as fast, since the layer would leave the dot products idle."""
    outputs, inputs = shape[0] // getattr(op, "groups", 1), shape[1]
    if isinstance(op, ops.ConvTranspose):  # Its channels are swapped, and its phases are outputs.
        inputs, outputs = outputs, inputs * math.prod(op.stride)
    if not cpu.dots:
        return True
    dot = cpu.dots[0]
    lanes = cpu.lanes("float32")
    instructions = ceil_div(inputs, dot.group) * ceil_div(outputs, lanes)
    # Both sides count the lanes that are issued.
    return inputs * outputs <= instructions * dot.slots * lanes


def _as_bytes(folder: Folder, x: Quantized, dtype: DType) -> Quantized:
    """Converts between uint8 and int8 codes, by flipping the top bit and moving the zero point."""
    if x.codes.type.dtype == dtype:
        return x
    flipped = folder.apply(
        "bitwise_xor", folder.cast(x.codes, dtype), folder.number(128, dtype, "sign")
    )
    return Quantized(flipped, x.scale, x.zero + (128 if dtype == "uint8" else -128))


def _sums(folder: Folder, op: IntegerLayer, x: Quantized, weights: _Weights, cpu: Cpu) -> Node:
    """Adds the exact sums of `(codes - zero) * weight`, in the cheapest types that hold them."""
    weight = weights.codes

    def product(centered: Node, dtype: DType) -> Node:
        return folder.rewriter.add(op, centered, weights.add_as(folder, dtype), part="sums")

    assert op.bits
    if op.bits <= FORMATS["float32"].digits and _suits_floats(op, weight.shape, cpu):
        return product(folder.centered(x, "float32"), "float32")
    low, high = limits("int8")
    fits_int8 = low <= weight.min() and weight.max() <= high
    dot = next((dot for dot in cpu.dots if dot.x in BYTES), None)
    if dot and fits_int8:
        as_bytes = _as_bytes(folder, x, dot.x)
        # What a transposed layer would have to take off for a zero point varies between pixels.
        if not (as_bytes.zero and isinstance(op, ops.ConvTranspose)):
            return _byte_sums(folder, op, as_bytes, weights)
    return product(folder.centered(x, "int16"), "int8" if fits_int8 else "int16")


def _byte_sums(folder: Folder, op: IntegerLayer, x: Quantized, weights: _Weights) -> Node:
    """Multiplies the codes as they are, and takes off the zero point's share as a bias."""
    codes, weight = x.codes, weights.codes
    constant = weights.add_as(folder, "int8")
    if not x.zero:
        return folder.rewriter.add(op, codes, constant, part="sums")

    rows = weight.reshape(len(weight), -1)
    op = replace(op, bits=max(_bound(rows, limits(codes.type.dtype)).bit_length(), 1))
    bias = folder.number(-x.zero * rows.sum(1, "int64"), "int32", "excess")
    if isinstance(op, ops.Conv) and op.padding_mode == "constant":
        # The padding must hold the code for zero, which a convolution's own padding does not.
        pads = op.pads(codes.type.shape, weight.shape)
        if any(map(any, pads)):
            codes = folder.rewriter.add(ops.Pad(UNPADDED + pads, value=x.zero), codes)
        op = replace(op, padding="valid")
    return folder.rewriter.add(op, codes, constant, bias, part="sums")


def multiply_exactly(folder: Folder, node: Node, cpu: Cpu) -> Node | None:
    """Rewrites a layer with a quantised input and quantised weights as exact sums and a scale.

    It returns None unless int32 holds every sum, and each output's weights share one scale.
    """
    is_matmul = isinstance(node.op, ops.Matmul)
    op = ops.Linear() if is_matmul else node.op
    if not isinstance(op, IntegerLayer) or getattr(op, "algorithm", "auto") == "winograd":
        return None
    source, weight, *bias = folder.rewriter.operands(node)
    x = folder.quantized(source)
    if x is None or not weight.type.size or not all(map(folder.is_constant, (weight, *bias))):
        return None
    if (weights := _weights(folder, weight)) is None:
        return None
    if isinstance(op, ops.Linear) and weights.codes.ndim != 2:
        return None
    if is_matmul:  # A linear layer's weight is the transpose of a matrix product's.
        weights = weights.permuted((1, 0))
    codes, _, scale = weights

    scales = _by_output(op, scale, codes.shape)
    bound = _bound(_by_output(op, codes, codes.shape), x.range)
    if bound >= 2**31 or (scales != scales[:, :1]).any():
        return None
    sums = _sums(folder, replace(op, bits=max(bound.bit_length(), 1)), x, weights, cpu)
    by_channel = (-1, *[1] * (codes.ndim - 2))
    offset = folder.array(bias[0]).reshape(by_channel) if bias else 0
    return folder.scaled(sums, bound, x.scale * scales[:, 0].reshape(by_channel), offset)
