"""Builds `roi_align` and `roi_pool`, which cut boxes out of an image at one fixed size.

A box is divided into *bins*, one for each pixel of its result. Along each axis, small tables list
a bin's *taps*: the pixels that it reads, with their weights. One `GatherReduce` then combines every
pair of a row's tap and a column's, for all the channels.

Where boxes differ in their number of taps, the tables have room for the most, and a mask says which
taps exist. No box has more than a few for each pixel of the image, however large it is.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from tinyconv.errors import GraphError
from tinyconv.frontends import arguments
from tinyconv.frontends.arguments import Ints
from tinyconv.frontends.builder import logic, reducing, shapes
from tinyconv.frontends.builder.functions import (
    as_dtype,
    detach,
    maximum,
    minimum,
    soft_cast,
    where,
)
from tinyconv.frontends.builder.gathering import gather_axes
from tinyconv.frontends.builder.graph import BuildStep, Operand, Value
from tinyconv.frontends.builder.operands import building, promote
from tinyconv.frontends.builder.sizes import measure
from tinyconv.ir import ops
from tinyconv.ir.dtypes import FLOATS, Combiner, DType
from tinyconv.ir.ops.elementwise import broadcast_shape

__all__ = ["roi_align", "roi_pool"]

# The terms are (box, channel, bin's row, bin's column, tap's row, tap's column).
BIN_AXIS, TAP_AXIS, RANK = 2, 4, 6
TYPICAL_TAPS = 4  # on each axis of a bin, where the boxes decide


class Boxes(NamedTuple):
    """Boxes in the form that ONNX has."""

    corners: Value  # (boxes, 4): x1, y1, x2, y2
    images: Value  # (boxes,): each one's index in the batch


class _Taps(NamedTuple):
    """The taps along one axis. Each table broadcasts to the shape of all the terms."""

    pixels: Value
    exists: Value | None  # None if all do
    weights: Value | None = None


def _named_boxes(boxes: Any) -> dict[str, Operand]:
    """Returns the operands that torchvision's argument holds: one, or one for each image."""
    is_list = isinstance(boxes, list | tuple) and all(
        len(getattr(x, "shape", ())) == 2 for x in boxes
    )
    if not is_list:
        return {"boxes": boxes}
    if not boxes:
        raise GraphError("boxes is an empty list; give an array of shape (0, 4) for each image")
    return {f"boxes{image}": part for image, part in enumerate(boxes)}


def _as_boxes(parts: Sequence[Value], is_list: bool) -> Boxes:
    """Separates torchvision's boxes from their images' indices."""
    columns = 4 if is_list else 5
    for part in parts:
        if part.ndim != 2:
            raise GraphError(f"the boxes have shape {part.shape}; it must be (boxes, {columns})")
        if part.shape[1] != columns:
            raise GraphError(f"the boxes have {part.shape[1]} columns; they must have {columns}")
    if not is_list:
        return Boxes(shapes.slice(parts[0], 1, 1), shapes.select(parts[0], 1, 0))
    images = [
        shapes.expand(part.graph.constant(image, "int64"), part.shape[:1])
        for image, part in enumerate(parts)
    ]
    return Boxes(shapes.concat(parts), shapes.concat(images))


def _checked_images(x: Value, boxes: Boxes) -> Value:
    """Returns the boxes' images as int64. A call fails if one is not in the batch."""
    if x.ndim != 4 or x.dtype not in FLOATS:
        raise GraphError(
            f"x is {x.node.type}; it must be floats of (batch, channels, height, width)"
        )
    corners, images = boxes
    if corners.ndim != 2 or corners.shape[1] != 4 or images.ndim != 1:
        raise GraphError(
            f"the boxes have shape {corners.shape}, and their batch indices {images.shape}; "
            "those must be (boxes, 4) and (boxes,)"
        )
    if images.dtype in FLOATS:  # A cast would make 0 of NaN.
        images = as_dtype(where(images > -1, images, -1), "int64")
    return gather_axes(shapes.iota(x.graph, x.shape[0]), {0: images}, 0, wraps=False)


def _edges(corners: Value, axis: int, dtype: DType, spatial_scale: float) -> list[Value]:
    """Returns the pixels at which the boxes start and end, along axis 0 or 1 of an image."""
    scale = arguments.real("spatial_scale", spatial_scale)
    edges = (shapes.select(detach(corners), 1, column) for column in (1 - axis, 3 - axis))
    return [_along(0, as_dtype(edge, dtype)) * scale for edge in edges]


def _along(axis: int, vector: Value) -> Value:
    """Lays a vector along one axis of the terms."""
    return shapes.reshape(vector, (*vector.shape, *[1] * (RANK - 1 - axis)))


def _count_along(axis: int, count: int, like: Value) -> Value:
    return _along(axis, shapes.iota(like.graph, count, like.dtype))


def _most(counts: Value, limit: int) -> int:
    """Returns the largest of some counts as a size, which is from 1 to `limit`. NaN counts as 1."""
    counts = shapes.flatten(where(counts > 1, minimum(counts, limit), 1))
    largest = reducing.amax(shapes.pad(counts, (0, 1), value=1))  # There may be no boxes.
    return measure(as_dtype(largest - 1, "int64"), hint=TYPICAL_TAPS - 1) + 1


def _bilinear_taps(
    axis: int, start: Value, length: Value, bins: int, size: int, ratio: int, keeps_outside: bool
) -> _Taps:
    """Returns two taps for each sample of each bin, along an axis of `size` pixels.

    A bin has `ratio` samples or, if that is 0, one for each pixel that it spans. With
    `keeps_outside`, a sample outside the image exists, and has a weight of 0.
    """
    width = length / bins
    bin_start = start + _count_along(BIN_AXIS + axis, bins, start) * width
    samples: Any = ratio or logic.ceil(width)
    # Samples are then over half a pixel apart, so this many cross the image and its margins.
    listed = ratio or _most(samples, 2 * size + 8)
    half_taps = _count_along(TAP_AXIS + axis, 2 * listed, start) * 0.5
    sample = logic.floor(half_taps)
    is_upper = half_taps > sample
    if not ratio:  # The table starts just before the first sample that is inside the image.
        skipped = logic.floor((-1 - bin_start) * samples / width) - 2
        sample += where(skipped > 0, minimum(skipped, samples - 1), 0)

    place = bin_start + (sample + 0.5) * width / samples
    is_inside = (place >= -1) & (place <= size)
    place = minimum(maximum(place, 0), size - 1)
    lower = logic.floor(place)
    pixels = as_dtype(where(is_upper, minimum(lower + 1, size - 1), lower), "int64")
    weights = where(is_upper, place - lower, 1 - (place - lower))
    if keeps_outside:
        return _Taps(pixels, None if ratio else sample < samples, where(is_inside, weights, 0))
    return _Taps(pixels, is_inside if ratio else is_inside & (sample < samples), weights / samples)


def _whole_taps(axis: int, edges: Sequence[Value], bins: int, size: int) -> _Taps:
    """Returns a tap for each pixel of each bin, as far as that lies in an axis of `size` pixels."""
    start, end = (logic.trunc(edge + where(edge < 0, -0.5, 0.5)) for edge in edges)
    width, number = maximum(end - start + 1, 1) / bins, _count_along(BIN_AXIS + axis, bins, start)
    first = maximum(logic.floor(number * width) + start, 0)
    stop = minimum(logic.ceil((number + 1) * width) + start, size)
    pixels = first + _count_along(TAP_AXIS + axis, _most(stop - first, size), start)
    return _Taps(as_dtype(pixels, "int64"), pixels < stop)


def _combine_taps(
    step: BuildStep, x: Value, images: Value, rows: _Taps, columns: _Taps, combine: Combiner
) -> Value:
    """Adds the op that combines every pair of a row's tap and a column's."""
    tables = [
        table for pair in zip(rows, columns, strict=True) for table in pair if table is not None
    ]
    count, _, *others = broadcast_shape(rows.pixels.shape, columns.pixels.shape)
    op = ops.GatherReduce((count, x.shape[1], *others), (None, 1, None, None), 2, combine)
    pooled = step.add(op, x, _along(0, images), *tables, part="bins")
    for taps in rows, columns:
        if combine == "max" and taps.exists is not None:  # A bin without a first tap gives 0.
            pooled = where(taps.exists[..., 0, 0], pooled, 0)
    return pooled


def align_boxes(
    x: Value,
    boxes: Boxes,
    output_size: Ints,
    spatial_scale: float,
    sampling_ratio: int,
    aligned: bool,
    combine: Combiner = "add",
) -> Value:
    """Computes `roi_align`. With "max" it takes the largest weighted tap instead, as ONNX does."""
    with building("roi_align", None, x=x, boxes=boxes.corners) as (step, _):
        images = _checked_images(x, boxes)
        bins = arguments.per_axis("output_size", output_size, 2, 1)
        ratio = max(arguments.integer("sampling_ratio", sampling_ratio), 0)
        (wide,) = promote(step, [x], "float32")
        taps = []
        for axis, size in enumerate(x.shape[2:]):
            start, end = _edges(boxes.corners, axis, wide.dtype, spatial_scale)
            if aligned:
                start, end = start - 0.5, end - 0.5
            length = end - start if aligned else maximum(end - start, 1)
            geometry = start, length, bins[axis], size
            taps.append(_bilinear_taps(axis, *geometry, ratio, keeps_outside=combine == "max"))
        pooled = _combine_taps(step, wide, images, taps[0], taps[1], combine)
        return step.finish(soft_cast(pooled, x.dtype))


def roi_align(
    x: Operand,
    boxes: Any,
    output_size: Ints,
    spatial_scale: float = 1.0,
    sampling_ratio: int = -1,
    aligned: bool = False,
    *,
    name: str | None = None,
) -> Value:
    """Averages bilinear samples from each bin of each box, as `torchvision.ops.roi_align` does.

    x is (batch, channels, height, width), and the result is (boxes, channels, *output_size).

    - `boxes` has rows of (index in the batch, x1, y1, x2, y2). Or it is a list with rows of
      (x1, y1, x2, y2) for each image. `spatial_scale` turns those coordinates into pixels of x.
    - A bin has `sampling_ratio` samples on each axis. If that is not positive, it has one for each
      pixel that it spans.
    - With `aligned`, a pixel's centre is at 0.5 and not at 0.

    An index outside the batch makes the call fail. Only x has a gradient.
    """
    parts = _named_boxes(boxes)
    with building("roi_align", name, x=x, **parts) as (step, (x, *values)):
        separated = _as_boxes(values, "boxes" not in parts)
        options = output_size, spatial_scale, sampling_ratio, bool(aligned)
        return step.finish(align_boxes(x, separated, *options))


def roi_pool(
    x: Operand,
    boxes: Any,
    output_size: Ints,
    spatial_scale: float = 1.0,
    *,
    name: str | None = None,
) -> Value:
    """Takes the largest pixel in each bin of each box, as `torchvision.ops.roi_pool` does.

    The arguments are those of `roi_align`. Boxes and bins are rounded to whole pixels.
    """
    parts = _named_boxes(boxes)
    with building("roi_pool", name, x=x, **parts) as (step, (x, *values)):
        separated = _as_boxes(values, "boxes" not in parts)
        images = _checked_images(x, separated)
        bins = arguments.per_axis("output_size", output_size, 2, 1)
        (wide,) = promote(step, [x], "float32")
        taps = []
        for axis, size in enumerate(x.shape[2:]):
            edges = _edges(separated.corners, axis, wide.dtype, spatial_scale)
            taps.append(_whole_taps(axis, edges, bins[axis], size))
        pooled = _combine_taps(step, wide, images, taps[0], taps[1], "max")
        return step.finish(soft_cast(pooled, x.dtype))
