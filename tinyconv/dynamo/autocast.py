"""Reads and sets the state of torch's autocast, for recording a call and for replaying it.

The recorder sits below autocast, so it sees the casts as ordinary ops, and a program needs no more:

    with autocast("cpu"):            a = x.to(bfloat16); b = w.to(bfloat16)
        y = conv2d(x, w)       ->    y = conv2d(a, b)

But autocast has no rule for most ops, and then casts inside them, as it does for the `bmm` in an
`einsum`. So each node of a trace notes the state that its parts saw, and is replayed in that state.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from tinyconv import torch_internals

DEVICE_TYPES = ("cpu", "cuda")

# It has each kind of device on which autocast is on, with the dtype that it casts to.
Autocast = tuple[tuple[str, torch.dtype], ...]


def current_autocast() -> Autocast:
    """Returns this thread's state. It decides a call's ops, so a trace holds for just one."""
    if not torch_internals.is_any_autocast_enabled():
        return ()
    enabled = filter(torch.is_autocast_enabled, DEVICE_TYPES)
    return tuple((device, torch.get_autocast_dtype(device)) for device in enabled)


def autocast_inside(op: Any) -> Autocast:
    """Returns the state in which torch runs the parts of an op. It is for use inside a recorder.

    Where autocast has a rule for the op, it has cast the operands and turned itself off.
    """
    with torch_internals.callers_dispatch_state():
        callers = current_autocast()
    return tuple(x for x in callers if not torch_internals.has_autocast_rule(op, x[0]))


@contextmanager
def autocasting(state: Autocast) -> Iterator[None]:
    """Puts autocast in a state, without its cache of weights, and afterwards back as it was.

    That holds even if an exception has skipped the end of an `autocast` block within.
    """
    before = [(x, torch.is_autocast_enabled(x), torch.get_autocast_dtype(x)) for x in DEVICE_TYPES]
    depth = torch.autocast_increment_nesting()
    try:
        for device in DEVICE_TYPES:
            torch.set_autocast_enabled(device, device in dict(state))
        for device, dtype in state:
            torch.set_autocast_dtype(device, dtype)
        with _without_cache():
            yield
    finally:
        while torch.autocast_decrement_nesting() >= depth:
            pass
        for device, was_enabled, dtype in before:
            torch.set_autocast_enabled(device, was_enabled)
            torch.set_autocast_dtype(device, dtype)


def call_under_autocast(state: Autocast, function: Any, args: Any, kwargs: Any) -> Any:
    """Calls a function with autocast in a state."""
    if state == current_autocast():
        return function(*args, **kwargs)
    with autocasting(state):
        return function(*args, **kwargs)


@contextmanager
def casting_afresh() -> Iterator[None]:
    """Keeps a recording apart from autocast's cache of cast weights.

    The recorder would not know a cast from the cache, and its own casts have no gradients, so later
    calls must not find them there. A block may turn the cache on again, hence the clearing.
    """
    torch.clear_autocast_cache()
    try:
        with _without_cache():
            yield
    finally:
        torch.clear_autocast_cache()


@contextmanager
def _without_cache() -> Iterator[None]:
    was_enabled = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        yield
    finally:
        torch.set_autocast_cache_enabled(was_enabled)
