"""Makes a convolution or a matrix product of quantised operands one of whole numbers.

Its operands get the narrowest types that the processor multiplies without saturating. A layer too
thin for a dot product stays in float32, whose sums are exact too while they are short.
"""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from tinyconv.ir import ops
from tinyconv.ir.dtypes import BYTES, FORMATS, DType, limits
from tinyconv.ir.evaluate import Array
from tinyconv.ir.graph import Node
from tinyconv.ir.index import ceil_div
from tinyconv.ir.target import Cpu
from tinyconv.passes.graph.padding import UNPADDED
from tinyconv.passes.quantization.codes import Coded, Reader, is_call

Layer = ops.Conv | ops.ConvTranspose | ops.Linear


def _weights(reader: Reader, node: Node) -> tuple[Array, Array] | None:
    """Whole numbers, and scales of the same rank."""
    operands = reader.rewriter.operands(node)
    if isinstance(op := node.op, ops.Permute) and (found := _weights(reader, operands[0])):
        return found[0].transpose(op.dims), found[1].transpose(op.dims)
    if not is_call(node, "dequantize_linear") or operands[0].type.dtype not in BYTES:
        return None
    cells, scale, zero = map(reader.array, operands)
    scale = scale.reshape((1,) * (cells.ndim - scale.ndim) + scale.shape)
    return cells.astype("int16") - zero, scale.astype("float64")


def _by_output(op: Layer, array: Array, shape: tuple[int, ...]) -> Array:
    """A row for each output channel, of an array that broadcasts to the weight's shape."""
    array = np.broadcast_to(array, shape[:2] + array.shape[2:])
    if isinstance(op, ops.ConvTranspose):
        grouped = array.reshape(op.groups, -1, *array.shape[1:]).swapaxes(1, 2)
        return grouped.reshape(op.groups * shape[1], -1)
    return array.reshape(shape[0], -1)


def _bound(rows: Array, ends: tuple[int, int]) -> int:
    """On the magnitude of any part of a sum, for inputs between two ends that have 0 between."""
    total, magnitude = rows.sum(1, "int64"), np.abs(rows).sum(1, "int64")
    (low, high), plus, minus = ends, (magnitude + total) // 2, (magnitude - total) // 2
    return int(np.maximum(high * plus - low * minus, high * minus - low * plus).max())


def _suits_floats(op: Layer, shape: tuple[int, ...], cpu: Cpu) -> bool:
    """Whether it would leave most of each dot product idle."""
    outputs, inputs = shape[0] // getattr(op, "groups", 1), shape[1]
    if isinstance(op, ops.ConvTranspose):  # its phases are further outputs
        inputs, outputs = outputs, inputs * math.prod(op.stride)
    lanes = cpu.lanes("float32")
    return not cpu.dots or inputs * outputs <= (
        ceil_div(inputs, cpu.dots[0].group) * ceil_div(outputs, lanes) * lanes * cpu.dots[0].slots
    )


def _as_bytes(reader: Reader, x: Coded, dtype: DType) -> Coded:
    if x.cells.type.dtype == dtype:
        return x
    flipped = reader.call(
        "bitwise_xor", reader.cast(x.cells, dtype), reader.number(128, dtype, "sign")
    )
    return Coded(flipped, x.scale, x.zero + (128 if dtype == "uint8" else -128))


def _sums(reader: Reader, op: Layer, x: Coded, weight: Array, cpu: Cpu) -> Node:
    def product(x: Node, dtype: DType) -> Node:
        return rewriter.add(op, x, reader.number(weight, dtype, "weight"), part="sums")

    rewriter, dot = reader.rewriter, next((dot for dot in cpu.dots if dot.x in BYTES), None)
    assert op.bits
    if op.bits <= FORMATS["float32"].digits and _suits_floats(op, weight.shape, cpu):
        return product(reader.centered(x, "float32"), "float32")
    fits = weight.min() >= -128 and weight.max() < 128
    own = _as_bytes(reader, x, dot.x) if dot and fits else None
    # What a transposed layer would have to take off for a zero point varies from pixel to pixel.
    if own is None or (own.zero and isinstance(op, ops.ConvTranspose)):
        return product(reader.centered(x, "int16"), "int8" if fits else "int16")
    operands = [own.cells, reader.number(weight, "int8", "weight")]
    if own.zero:
        rows = weight.reshape(len(weight), -1)
        op = replace(op, bits=_bound(rows, limits(own.cells.type.dtype)).bit_length() or 1)
        excess = own.zero * rows.sum(1, "int64")
        operands.append(reader.number(-excess, "int32", "excess"))
    if own.zero and isinstance(op, ops.Conv) and op.padding_mode == "constant":
        pads = op.pads(own.cells.type.shape, weight.shape)
        if any(map(any, pads)):
            operands[0] = rewriter.add(ops.Pad(UNPADDED + pads, value=own.zero), own.cells)
        op = replace(op, padding="valid")
    return rewriter.add(op, *operands, part="sums")


def multiply_exactly(reader: Reader, node: Node, cpu: Cpu) -> Node | None:
    op = ops.Linear() if isinstance(node.op, ops.Matmul) else node.op
    if not isinstance(op, Layer) or getattr(op, "algorithm", "auto") == "winograd":
        return None
    source, weight, *bias = reader.rewriter.operands(node)
    x, is_known = reader.coded(source), all(map(reader.is_constant, (weight, *bias)))
    if not (x and is_known and weight.type.size and (found := _weights(reader, weight))):
        return None
    cells, scale = (array.T if op is not node.op else array for array in found)
    if isinstance(op, ops.Linear) and cells.ndim != 2:
        return None
    rows, scales = (_by_output(op, array, cells.shape) for array in (cells, scale))
    bound = _bound(rows, x.range)
    if bound >= 2**31 or (scales != scales[:, :1]).any():
        return None
    sums = _sums(reader, replace(op, bits=max(bound.bit_length(), 1)), x, cells, cpu)
    by_channel = (-1, *[1] * (cells.ndim - 2))
    offset = reader.array(bias[0]).reshape(by_channel) if bias else 0
    return reader.scaled(sums, bound, x.scale * scales[:, 0].reshape(by_channel), offset)
