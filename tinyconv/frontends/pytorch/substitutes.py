"""Replaces, while a module is traced, functions that cannot be traced with sizes from the data.

    len(x)                       must give a Python int     ->    x.shape[0]
    torchvision's batched_nms    loops over the classes     ->    the op tinyconv::batched_nms
    its paste_masks_in_image     loops over the boxes       ->    two batched matrix products

Each substitute computes what the original does, since other threads may call it too.
"""

from __future__ import annotations

import builtins
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from types import ModuleType
from typing import Any

import torch

from tinyconv.frontends.builder import suppression
from tinyconv.frontends.pytorch.aten.registry import as_values, converts

# These are known to take `len` of a list of boxes, which spares a trace that would find that out.
TORCHVISIONS_LENGTHS = ("torchvision.ops.poolers", "torchvision.models.detection.roi_heads")
ABSENT = object()


@contextmanager
def overriding(namespace: dict[str, Any], name: str, value: Any) -> Iterator[None]:
    """Gives a name another value for a while."""
    before = namespace.get(name, ABSENT)
    namespace[name] = value
    try:
        yield
    finally:
        if before is ABSENT:
            namespace.pop(name, None)
        else:
            namespace[name] = before


@contextmanager
def substituting(len_namespaces: Sequence[dict[str, Any]]) -> Iterator[None]:
    """Replaces `len` among these globals, and torchvision's functions in every module."""
    modules = dict(sys.modules)
    lengths = [vars(modules[name]) for name in TORCHVISIONS_LENGTHS if name in modules]
    with ExitStack() as overrides:
        for namespace in (*len_namespaces, *lengths):
            overrides.enter_context(overriding(namespace, "len", _length))
        for (owner, name), substitute in SUBSTITUTES.items():
            if owner not in modules:
                continue
            original = _originals.setdefault(name, getattr(modules[owner], name))
            for namespace in _namespaces(modules.values()):
                if namespace.get(name) is original:
                    overrides.enter_context(overriding(namespace, name, substitute))
        yield


_originals: dict[str, Any] = {}


def _namespaces(modules: Iterable[Any]) -> list[dict[str, Any]]:
    """Returns the globals of some modules. `vars` would make a lazy one load."""
    real = (module for module in modules if issubclass(type(module), ModuleType))
    return [object.__getattribute__(module, "__dict__") for module in real]


def _length(x: Any) -> Any:
    return x.shape[0] if isinstance(x, torch.Tensor) and x.ndim else builtins.len(x)


def _run_batched_nms(boxes: Any, scores: Any, idxs: Any, iou_threshold: float) -> Any:
    return _originals["batched_nms"](boxes, scores, idxs, iou_threshold)


def _kept_boxes(boxes: Any, *_: Any) -> Any:
    return boxes.new_empty(torch.library.get_ctx().new_dynamic_size(), dtype=torch.int64)


_BATCHED_NMS = torch.library.custom_op(
    "tinyconv::batched_nms",
    _run_batched_nms,
    mutates_args=(),
    schema="(Tensor boxes, Tensor scores, Tensor idxs, float iou_threshold) -> Tensor",
)
_BATCHED_NMS.register_fake(_kept_boxes)


def _batched_nms(boxes: Any, scores: Any, idxs: Any, iou_threshold: float) -> Any:
    return _BATCHED_NMS(boxes.detach(), scores.detach(), idxs.long(), iou_threshold)


@converts("tinyconv::batched_nms")
def _convert_batched_nms(boxes: Any, scores: Any, idxs: Any, iou_threshold: float) -> Any:
    boxes, scores, idxs = as_values(boxes, scores, idxs)
    return suppression.batched_nms(boxes, scores, idxs, iou_threshold)


def _paste_masks(masks: Any, boxes: Any, img_shape: Sequence[int], padding: int = 1) -> Any:
    """Resizes each square mask to its box, bilinearly, in an image of zeros."""
    heads = sys.modules["torchvision.models.detection.roi_heads"]
    masks, scale = heads.expand_masks(masks, padding=padding)
    left, top, right, bottom = heads.expand_boxes(boxes, scale).long().unbind(1)
    rows = _resizing_weights(top, bottom, img_shape[0], masks)
    columns = _resizing_weights(left, right, img_shape[1], masks)
    return (rows @ (masks[:, 0] @ columns.mT)).unsqueeze(1)


def _resizing_weights(first: Any, last: Any, pixels: int, masks: Any) -> Any:
    """Returns, for each box and each pixel along one axis, the weight of each element of a mask."""
    side, device = masks.shape[-1], masks.device
    offsets = torch.arange(pixels, device=device) - first.unsqueeze(1)
    lengths = (last - first + 1).unsqueeze(1)
    dtype = torch.promote_types(masks.dtype, torch.float32)
    sources = (offsets.to(dtype) + 0.5) * (side / lengths.clamp(min=1).to(dtype)) - 0.5
    distances = sources.clamp(0, side - 1).unsqueeze(2) - torch.arange(side, device=device)
    is_inside = (offsets >= 0) & (offsets < lengths)
    return ((1 - distances.abs()).relu() * is_inside.unsqueeze(2)).to(masks.dtype)


SUBSTITUTES = {
    ("torchvision.ops.boxes", "batched_nms"): _batched_nms,
    ("torchvision.models.detection.roi_heads", "paste_masks_in_image"): _paste_masks,
}
