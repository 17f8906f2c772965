"""Builds `unfold`, which copies an image's windows into columns, and `fold`, which adds them back.

They are also known as im2col and col2im. The first is a strided view of the padded image, and the
second is that view's `Pullback`, in which each pixel gathers from the windows that cover it.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from tinyconv.errors import GraphError
from tinyconv.frontends import arguments
from tinyconv.frontends.arguments import Ints
from tinyconv.frontends.builder import functions, shapes, takes
from tinyconv.frontends.builder.graph import Operand, Value
from tinyconv.frontends.builder.operands import building
from tinyconv.ir import ops
from tinyconv.ir.dtypes import FLOATS, ITEM_SIZE
from tinyconv.ir.ops.convolution import spans
from tinyconv.ir.ops.requirements import all_equal
from tinyconv.ir.types import Shape

__all__ = ["fold", "unfold"]


class _Patches(NamedTuple):
    """Describes the windows of an image."""

    pads: list[int]  # as `pad` takes them
    padded: Shape  # of the image with those
    view: ops.Take  # from that to (*batch, channels, *kernel, *windows)
    columns: Shape  # of the same elements as (*batch, channels * taps, windows)


def _patches(
    x: Value,
    leading: Shape,
    size: Shape,
    kernel_size: Ints,
    dilation: Ints,
    padding: Any,
    stride: Ints,
) -> _Patches:
    """Checks the arguments for an image of shape (*leading, *size)."""
    rank = len(size)
    kernel = arguments.per_axis("kernel_size", kernel_size, rank, 1)
    dilations = arguments.per_axis("dilation", dilation, rank, 1)
    strides = arguments.per_axis("stride", stride, rank, 1)
    amounts: Any = arguments.padding(padding, rank, ())
    pairs = [amount if isinstance(amount, tuple) else (amount, amount) for amount in amounts]
    padded = [before + extent + after for extent, (before, after) in zip(size, pairs, strict=True)]
    rooms = [extent - span for extent, span in zip(padded, spans(kernel, dilations), strict=True)]
    x.graph.require(
        [room >= 0 for room in rooms],
        f"a window of {tuple(spans(kernel, dilations))} is larger than the padded {tuple(padded)}",
    )
    windows = [room // step + 1 for room, step in zip(rooms, strides, strict=True)]

    to = (*leading, *kernel, *windows)
    indices = [takes.strides_along(axis, len(to)) for axis in range(len(leading))]
    for axis in range(rank):
        by_tap = takes.strides_along(len(leading) + axis, len(to) - rank, dilations[axis])
        indices.append(by_tap + takes.strides_along(axis, rank, strides[axis]))
    return _Patches(
        pads=[amount for pair in reversed(pairs) for amount in pair],
        padded=(*leading, *padded),
        view=ops.Take(to, tuple(indices)),
        columns=(*leading[:-1], leading[-1] * math.prod(kernel), math.prod(windows)),
    )


def _rank(*per_axis: Any) -> int:
    """Returns the length of the first sequence among some arguments. As in torch, it is else 2."""
    return next((len(value) for value in per_axis if arguments.is_sequence(value)), 2)


def unfold(
    x: Operand,
    kernel_size: Ints,
    dilation: Ints = 1,
    padding: Any = 0,
    stride: Ints = 1,
    *,
    name: str | None = None,
) -> Value:
    """Copies each window of an image into a column, as `torch.nn.functional.unfold`, in any rank.

    The result is (batch, channels * taps, windows), and x may lack the batch. One number for
    `kernel_size` means two axes. `padding` may hold (before, after) pairs.
    """
    with building("unfold", name, x=x) as (step, (x,)):
        rank = _rank(kernel_size)
        if not rank or x.ndim - rank not in (1, 2):
            raise GraphError(f"x has shape {x.shape}; it must be channels of {rank}-D images")
        geometry = kernel_size, dilation, padding, stride
        patches = _patches(x, x.shape[:-rank], x.shape[-rank:], *geometry)
        padded = x if patches.padded == x.shape else shapes.pad(x, patches.pads)
        return step.add(
            ops.Reshape(patches.columns), step.add(patches.view, padded, part="windows")
        )


def fold(
    x: Operand,
    output_size: Any,
    kernel_size: Ints,
    dilation: Ints = 1,
    padding: Any = 0,
    stride: Ints = 1,
    *,
    name: str | None = None,
) -> Value:
    """Adds columns into their windows of an image, as `torch.nn.functional.fold`, in any rank.

    x is what `unfold` gives for an image of `output_size`, with the same further arguments.
    """
    with building("fold", name, x=x) as (step, (x,)):
        rank = _rank(output_size, kernel_size)
        if not rank or x.ndim not in (2, 3):
            raise GraphError(f"x has shape {x.shape}; it must be (batch, channels * taps, windows)")
        size = arguments.per_axis("output_size", output_size, rank, 1, may_be_dynamic=True)
        taps = math.prod(arguments.per_axis("kernel_size", kernel_size, rank, 1))
        leading = (*x.shape[:-2], x.shape[-2] // taps)
        patches = _patches(x, leading, size, kernel_size, dilation, padding, stride)
        x.graph.require(
            all_equal(x.shape, patches.columns),
            f"x has shape {x.shape}; it must have a multiple of {taps} rows, and a column for "
            f"each of {patches.columns[-1]} windows",
        )
        adjoint = ops.Pullback(patches.view, (patches.padded,), operand=0, needs=())

        def summed(columns: Value) -> Value:
            return step.add(adjoint, shapes.reshape(columns, patches.view.to), part="sums")

        image = summed(x) if x.dtype in FLOATS else _on_integers(summed, x)
        if patches.padded != (*leading, *size):
            image = shapes.pad(image, [-amount for amount in patches.pads])
        return step.finish(image)


def _on_integers(summed: Callable[[Value], Value], x: Value) -> Value:
    """Applies a sum of floats to integers, in parts of 32 bits whose sums float64 holds exactly."""

    def exactly(part: Value) -> Value:
        return functions.cast(summed(functions.cast(part, "float64")), "int64")

    wide = functions.as_dtype(x, "int64")
    if ITEM_SIZE[x.dtype] <= 4:
        return functions.as_dtype(exactly(wide), x.dtype)
    return functions.as_dtype((exactly(wide >> 32) << 32) + exactly(wide & 0xFFFFFFFF), x.dtype)
