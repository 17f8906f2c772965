"""Prepares transposed convolutions for streaming, by making each start and end on a whole stride.

    %y = conv_transpose(%x, stride=4, padding=(2, 2))    ->    %w = conv_transpose(%x, stride=4)
                                                               %y = slice(%w, from 2)

Each step of the input then makes exactly one stride of results, so every chunk is the same layer
with the same phases.
"""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from tinyconv.ir import ops
from tinyconv.ir.graph import Network, Node
from tinyconv.ir.sizes import Symbol, ceil_div, is_dynamic
from tinyconv.ir.types import length, span
from tinyconv.passes.graph.clocks import time_axes
from tinyconv.passes.graph.rewriter import Rewriter, rewrite


def _transposed_axis(node: Node, time: Symbol) -> int | None:
    """Returns the time axis of a transposed convolution that slides along it, or else None."""
    axes = time_axes(node.type.shape, time)
    return axes[0] if isinstance(node.op, ops.ConvTranspose) and axes and axes[0] > 1 else None


def _crop_afterwards(rewriter: Rewriter, node: Node, axis: int, start: int, count: int) -> Node:
    """Computes `count` results of a transposed convolution from `start`, out of whole strides."""
    op = node.op
    assert isinstance(op, ops.ConvTranspose)
    operands = rewriter.operands(node)
    shapes = operands[0].type.shape, operands[1].type.shape
    spatial = axis - 2
    padding = list(op.pads(*shapes))
    start += padding[spatial][0]
    elements = ceil_div(start + count, op.stride[spatial]) * op.stride[spatial]
    padding[spatial] = 0, op.full_size(*shapes)[spatial] - elements
    uncropped = rewriter.add(replace(op, padding=tuple(padding)), *operands)
    uncropped = rewriter.put(replace(uncropped, layer=node.layer))
    if (start, count) == (0, elements):
        return uncropped
    kept = [span(0, 1, size) for size in node.type.shape]
    kept[axis] = span(start, 1, count)
    return rewriter.add(ops.Slice(tuple(kept)), uncropped)


def _rule(rewriter: Rewriter, node: Node, time: Symbol) -> Node | None:
    if (axis := _transposed_axis(node, time)) is not None:
        return _crop_afterwards(rewriter, node, axis, 0, node.type.shape[axis])
    if not isinstance(node.op, ops.Slice):
        return None
    # A crop of the user's own, along time alone, merges with the new one.
    source = rewriter.old[node.inputs[0]]
    axis = _transposed_axis(source, time)
    if axis is None or not rewriter.old.has_one_reader(source):
        return None
    kept = node.op.cells[axis]
    cropped_shape = (*source.type.shape[:axis], length(kept), *source.type.shape[axis + 1 :])
    is_crop = node.type.shape == cropped_shape and all(part.step == 1 for part in node.op.cells)
    if is_crop and is_dynamic(length(kept)):
        return _crop_afterwards(rewriter, source, axis, kept.start, length(kept))
    return None


def in_whole_strides(network: Network, time: Symbol) -> Network:
    """Moves the cropping of each transposed convolution along `time` into a slice after it."""
    return rewrite(network, partial(_rule, time=time))
