"""Builds non-maximum suppression, which keeps the best of the boxes that overlap."""

from __future__ import annotations

import numpy as np

from tinyconv.errors import GraphError
from tinyconv.frontends import arguments
from tinyconv.frontends.builder import functions, keys, masks, shapes, sorting
from tinyconv.frontends.builder.gathering import as_indices
from tinyconv.frontends.builder.graph import BuildStep, Operand, Value
from tinyconv.frontends.builder.operands import building, check_graph
from tinyconv.frontends.builder.selecting import rows_at
from tinyconv.ir import ops
from tinyconv.ir.dtypes import DType, real
from tinyconv.ir.ops.requirements import equal

__all__ = ["batched_nms", "nms"]


def _scalar(step: BuildStep, x: Operand, dtype: DType, role: str) -> Value:
    if not isinstance(x, Value):
        x = step.constant(x, dtype, role, is_parameter=False)
    check_graph(step.graph, x)
    return shapes.as_shape(functions.as_dtype(x, dtype), ())


def _rounded_down(threshold: float, dtype: DType) -> float:
    """Returns the number of a dtype that just those of its numbers exceed which exceed this one."""
    with np.errstate(over="ignore"):
        nearest = np.array(threshold, dtype)
    return float(
        np.nextafter(nearest, -np.inf, dtype=dtype) if float(nearest) > threshold else nearest
    )


def survivors(
    boxes: Value, order: Value, counts: Operand, threshold: Operand, limit: Operand, *groups: Value
) -> Value:
    """Adds a `SuppressOverlaps`. `counts` broadcasts, and it and the two scalars may be numbers."""
    with building("suppress", None, boxes=boxes) as (step, _):
        boxes = functions.as_dtype(boxes, real(boxes.dtype))
        if not isinstance(threshold, Value):
            threshold = _rounded_down(arguments.real("iou_threshold", threshold), boxes.dtype)
        if not isinstance(counts, Value):
            counts = shapes.expand(_scalar(step, counts, "int64", "count"), order.shape[:2])
        scalars = (
            _scalar(step, threshold, boxes.dtype, "iou"),
            _scalar(step, limit, "int64", "most"),
        )
        return step.add(ops.SuppressOverlaps(), boxes, order, counts, *scalars, *groups)


def _kept(boxes: Value, scores: Value, threshold: Operand, limit: Operand, *groups: Value) -> Value:
    if boxes.ndim != 2 or any(x.ndim != 1 for x in (scores, *groups)):
        raise GraphError("the boxes must be (count, 4), with one score for each")
    count = boxes.shape[0]
    boxes.graph.require(equal(scores.shape[0], count), "each box needs one score")
    order = sorting.argsort(shapes.reshape(scores, (1, 1, scores.shape[0])), descending=True)
    boxes, *batched = (shapes.unsqueeze(x, 0) for x in (boxes, *groups))
    is_kept = survivors(boxes, order, count, threshold, count if limit is None else limit, *batched)
    return rows_at(shapes.flatten(order), masks.true_positions(is_kept))


def nms(
    boxes: Operand,
    scores: Operand,
    iou_threshold: Operand,
    limit: Operand = None,
    *,
    name: str | None = None,
) -> Value:
    """Returns the indices of the boxes that no better kept box overlaps, from the best score down.

    A box is (x1, y1, x2, y2), and overlaps if its intersection over union exceeds the threshold.
    Equal scores keep their order. The search stops once it has kept `limit` boxes.
    """
    with building("nms", name, boxes=boxes, scores=scores) as (step, (boxes, scores)):
        return step.finish(_kept(boxes, scores, iou_threshold, limit))


def batched_nms(
    boxes: Operand,
    scores: Operand,
    idxs: Operand,
    iou_threshold: Operand,
    limit: Operand = None,
    *,
    name: str | None = None,
) -> Value:
    """Does what `nms` does, but only boxes with the same integer in `idxs` suppress each other."""
    operands = {"boxes": keys.in_graph_of(idxs, boxes), "scores": scores}
    with building("batched_nms", name, **operands) as (step, (boxes, scores)):
        return step.finish(_kept(boxes, scores, iou_threshold, limit, as_indices(boxes, idxs)))
