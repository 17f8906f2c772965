"""Checks the argument `out=`, with which a call puts its results into the caller's own arrays."""

from __future__ import annotations

import sys
from collections.abc import Collection, Sequence
from itertools import combinations
from typing import TYPE_CHECKING, Any

import numpy as np

from tinyconv.errors import InputError
from tinyconv.frontends.signature import Port
from tinyconv.ir.arrays import is_tensor, to_array
from tinyconv.program.autograd import has_tangent
from tinyconv.program.overwriting import why_unwritable

if TYPE_CHECKING:
    from tinyconv.ir.types import Shape


def checked_targets(out: Any, ports: Sequence[Port], shapes: Sequence[Shape]) -> list[Any]:
    """Returns the memory to write for each output: an array, or a tensor if it is on a device.

    Raises InputError unless `out` has a distinct, writable array of the right type for each.
    """
    items = _as_list(out)
    if len(items) != len(ports):
        raise InputError(f"out has {len(items)} arrays, but there are {len(ports)} outputs")
    targets = list(map(_checked_target, items, ports, shapes))
    arrays = (target for target in targets if isinstance(target, np.ndarray))
    if any(np.shares_memory(*pair) for pair in combinations(arrays, 2)):
        raise InputError("two arrays of out share memory")
    return targets


def _as_list(out: Any) -> list[Any]:
    return list(out) if isinstance(out, tuple | list) else [out]


def _checked_target(item: Any, port: Port, shape: Shape) -> Any:
    if not (isinstance(item, np.ndarray) or is_tensor(item)):
        raise InputError(f"out for {port.name!r} is {type(item).__name__}; give an array")
    dtype = str(item.dtype).removeprefix("torch.")
    if tuple(item.shape) != shape or dtype != port.dtype:
        raise InputError(
            f"out for {port.name!r} is {dtype}{list(item.shape)}; "
            f"it must be {port.dtype}{list(shape)}"
        )
    target = _memory_of(item, port) if is_tensor(item) else item
    if why_unwritable(target):
        raise InputError(f"out for {port.name!r} is read-only, or repeats its elements")
    return target


def _memory_of(tensor: Any, port: Port) -> Any:
    """Returns a view of a tensor that autograd does not track, as an array if it is on the host."""
    torch = sys.modules["torch"]
    if (tensor.requires_grad and torch.is_grad_enabled()) or has_tangent(tensor):
        raise InputError(f"out for {port.name!r} requires gradients; detach it")
    if tensor.layout != torch.strided or tensor.is_meta or tensor.is_neg():
        raise InputError(f"out for {port.name!r} is no plain, dense tensor")
    return to_array(tensor.detach()) if tensor.is_cpu else tensor.detach()


def check_untracked(out: Any, ports: Sequence[Port], active: Collection[int]) -> None:
    """Refuses a tensor for an output that needs gradients, as torch's own `out=` does.

    `active` holds the places of those outputs.
    """
    for place, (item, port) in enumerate(zip(_as_list(out), ports, strict=True)):
        if place in active and is_tensor(item):
            raise InputError(
                f"out for {port.name!r} cannot carry gradients, but an input requires them; "
                "leave out `out`, or call under torch.no_grad()"
            )


def note_writes(out: Any) -> None:
    """Tells autograd that the tensors change, so that no backward pass reads them unawares."""
    for tensor in filter(is_tensor, _as_list(out)):
        sys.modules["torch"].autograd.graph.increment_version(tensor)


def can_fill(targets: Sequence[Any], inputs: Sequence[Any]) -> bool:
    """Tells whether kernels on the host can write straight into the targets, with no copy."""
    return all(
        isinstance(target, np.ndarray)
        and target.flags.c_contiguous
        and target.flags.aligned
        and not any(np.may_share_memory(target, x) for x in inputs)
        for target in targets
    )
