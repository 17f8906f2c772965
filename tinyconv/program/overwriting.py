"""Writes a result into a caller's array or tensor, for `out=` and for a module's in-place ops."""

from __future__ import annotations

from typing import Any

from tinyconv.ir.arrays import is_tensor, to_array, to_tensor


def why_unwritable(target: Any) -> str | None:
    """Says why an array or a tensor cannot take a value for each element, or returns None."""
    strides = target.stride() if is_tensor(target) else target.strides
    axes = zip(target.shape, strides, strict=True)
    is_broadcast = any(size > 1 and stride == 0 for size, stride in axes)
    if is_broadcast and 0 not in target.shape:
        return "repeats its elements"
    if not is_tensor(target) and not target.flags.writeable:
        return "is read-only"
    return None


def copy_into(target: Any, result: Any) -> None:
    """Copies a result into a target. Each may be an array, or a tensor on any device."""
    if is_tensor(target):
        target.copy_(to_tensor(result))
    elif is_tensor(result):
        target[...] = to_array(result.detach().cpu())
    else:
        target[...] = result
