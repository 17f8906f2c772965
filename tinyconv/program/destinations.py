"""`out=`: results that go into the caller's own arrays."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import combinations
from typing import Any

import numpy as np

from tinyconv.errors import InputError
from tinyconv.frontends.arguments import is_tensor
from tinyconv.frontends.builder.graph import Port
from tinyconv.ir.arrays import to_array, to_tensor
from tinyconv.ir.types import Shape


def checked_targets(out: Any, ports: Sequence[Port], shapes: Sequence[Shape]) -> list[Any]:
    """An array for each output, or a tensor if it is on a device."""
    given = list(out) if isinstance(out, tuple | list) else [out]
    if len(given) != len(ports):
        raise InputError(f"out has {len(given)} arrays, but there are {len(ports)} outputs")
    targets = list(map(_target, given, ports, shapes))
    arrays = (target for target in targets if isinstance(target, np.ndarray))
    if any(np.shares_memory(*pair) for pair in combinations(arrays, 2)):
        raise InputError("two arrays of out share memory")
    return targets


def _target(given: Any, port: Port, shape: Shape) -> Any:
    if not (isinstance(given, np.ndarray) or is_tensor(given)):
        raise InputError(f"out for {port.name!r} is {type(given).__name__}; give an array")
    found = tuple(given.shape), str(given.dtype).removeprefix("torch.")
    if found != (shape, port.dtype):
        raise InputError(
            f"out for {port.name!r} is {found[1]}{list(found[0])}; "
            f"it must be {port.dtype}{list(shape)}"
        )
    if is_tensor(given) and given.requires_grad:
        raise InputError(f"out for {port.name!r} requires gradients; detach it")
    target: Any = to_array(given) if is_tensor(given) and given.is_cpu else given
    is_array = isinstance(target, np.ndarray)
    steps = zip(shape, target.strides if is_array else target.stride(), strict=True)
    is_broadcast = 0 not in shape and any(size > 1 and not step for size, step in steps)
    if is_broadcast or (is_array and not target.flags.writeable):
        raise InputError(f"out for {port.name!r} is read-only, or repeats its elements")
    return target


def can_fill(targets: Sequence[Any], inputs: Sequence[Any]) -> bool:
    """Whether kernels on the host can write straight into them."""
    return all(
        isinstance(target, np.ndarray)
        and target.flags.c_contiguous
        and target.flags.aligned
        and not any(np.may_share_memory(target, x) for x in inputs)
        for target in targets
    )


def copy_into(target: Any, result: Any) -> None:
    if is_tensor(target):
        target.copy_(to_tensor(result))
    else:
        target[...] = to_array(result.cpu()) if is_tensor(result) else result
