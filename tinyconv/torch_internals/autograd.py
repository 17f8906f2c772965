"""Asks autograd about its modes, its graph and the backward pass that is running."""

from __future__ import annotations

from types import FrameType
from typing import Any

import torch
from torch.autograd import forward_ad

# For the parts that have no type annotations.
_torch: Any = torch


def is_forward_ad_active() -> bool:
    """Tells whether the caller is inside `forward_ad.dual_level()`."""
    return forward_ad._current_level >= 0


def backward_retains_graph() -> bool:
    """Tells whether the backward pass that is running now has `retain_graph=True`."""
    return bool(_torch._C._autograd._get_current_graph_task_keep_graph())


def is_gradient_requested(ctx: Any, position: int) -> bool:
    """Tells whether the running backward pass will use a node's gradient for one tensor input.

    Unlike `ctx.needs_input_grad`, it knows which tensors were passed to `torch.autograd.grad`.
    """
    next_node, _ = ctx.next_functions[position]
    if next_node is None:
        return False
    try:
        return bool(_torch._C._will_engine_execute_node(next_node))
    except RuntimeError:  # It refuses to answer just for a leaf whose gradient is to be returned.
        return True


def release_saved_tensors(ctx: Any) -> None:
    """Frees what an `autograd.Function` has saved, before its `backward` returns."""
    ctx.maybe_clear_saved_tensors()


def has_saved_tensors_hooks() -> bool:
    """Tells whether the caller is inside `saved_tensors_hooks`, as under checkpointing."""
    return _torch._C._autograd._top_saved_tensors_default_hooks(False) is not None


def function_of_node(node: Any) -> type:
    """Returns the subclass of `autograd.Function` that a node of autograd's graph belongs to."""
    function: type = node._forward_cls
    return function


def is_in_grad_mode_switch(frame: FrameType) -> bool:
    """Tells whether the frame is inside `no_grad` or its kin, used as a block or as a decorator."""
    module_name = frame.f_globals.get("__name__")
    return module_name in ("torch.autograd.grad_mode", "torch.utils._contextlib")
