"""Converts the ONNX ops that pick elements by their values: top-k, masks, Unique and NMS."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from tinyconv.errors import GraphError
from tinyconv.frontends import arguments
from tinyconv.frontends.builder import (
    functions,
    gathering,
    masks,
    reducing,
    running,
    selecting,
    shapes,
    sizes,
    sorting,
    suppression,
)
from tinyconv.frontends.builder.graph import Value
from tinyconv.frontends.onnx.call import OnnxCall, converts
from tinyconv.ir.ops.requirements import all_equal


def _scalar(call: OnnxCall, position: int, default: Any = None) -> Any:
    """Returns an input of one element: as a value with no axes, or as a number if constant."""
    operand = call[position]
    if operand is None or 0 in operand.shape:
        return default
    return shapes.as_shape(operand, ()) if isinstance(operand, Value) else operand.item()


@converts("CumSum", "CumProd")
def _accumulate(call: OnnxCall) -> Value:
    function = running.cumsum if call.node.op_type == "CumSum" else running.cumprod
    x, dim = call.x, np.ravel(call.need("axis", 1))[0]
    totals = function(x, dim, exclusive=call.get("exclusive"), reverse=call.get("reverse"))
    return functions.soft_cast(totals, x.dtype)


@converts("TopK")
def _topk(call: OnnxCall) -> Any:
    count = call.need("k") if call[1] is None else _scalar(call, 1)
    return sorting.topk(call.x, count, call.get("axis", -1), call.get("largest", 1))


@converts("NonZero")
def _nonzero(call: OnnxCall) -> Value:
    if not call.x.ndim:
        return shapes.transpose(selecting.nonzero(call.x), 0, 1)
    return shapes.stack(masks.true_indices(call.x))


@converts("Compress")
def _compress(call: OnnxCall) -> Value:
    """Converts Compress, whose condition may be shorter than the axis."""
    x, dim = call.x, call.get("axis")
    x, dim = (shapes.flatten(x), 0) if dim is None else (x, arguments.axis(dim, x.ndim))
    return gathering.gather_axes(x, {dim: masks.true_positions(call.value(1))}, dim, wraps=False)


@converts("Unique")
def _unique(call: OnnxCall) -> Any:
    return selecting.distinct(call.x, call.get("axis"), call.get("sorted", 1))


def _corners(boxes: Value, is_centered: bool) -> Value:
    """Returns each box as its low corner and then its high one."""
    first, second = boxes[..., :2], boxes[..., 2:]
    if is_centered:
        return shapes.concat([first - second / 2, first + second / 2], 2)
    return shapes.concat([functions.minimum(first, second), functions.maximum(first, second)], 2)


@converts("NonMaxSuppression")
def _non_max_suppression(call: OnnxCall) -> Value:
    """Converts NonMaxSuppression. Each row of its result is a batch, a class and a box."""
    boxes, scores = call.x, call.value(1)
    if boxes.ndim != 3 or scores.ndim != 3:
        raise GraphError(
            "the boxes must be (batch, count, 4), and the scores (batch, classes, count)"
        )
    expected = (scores.shape[0], scores.shape[2], 4)
    call.graph.require(all_equal(boxes.shape, expected), f"the boxes must have shape {expected}")
    limit, overlap, least_score = _scalar(call, 2, 0), _scalar(call, 3, 0.0), _scalar(call, 4)

    counts: Any = scores.shape[2]
    steps = counts
    if least_score is not None:  # Only as many are sorted as any class has candidates.
        passes = scores > least_score
        counts = reducing.sum(passes, 2)
        hint = masks.usual_count(call.graph, steps)
        steps = steps and sizes.measure(selecting.largest_of(counts, 0), hint)
        scores = functions.where(passes, scores, -math.inf)
    _, order = sorting.topk(scores, steps)
    corners = _corners(boxes, call.get("center_point_box", 0))
    is_kept = suppression.survivors(corners, order, counts, overlap, limit)

    positions = masks.true_positions(is_kept)
    image, class_, _ = masks.coordinates(positions, order.shape)
    return shapes.stack([image, class_, selecting.rows_at(shapes.flatten(order), positions)], 1)
