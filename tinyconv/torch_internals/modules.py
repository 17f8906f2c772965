"""Reads a module's registries and hooks."""

from __future__ import annotations

from typing import Any

import torch

# The attributes of an `nn.Module` that are dicts of its submodules, parameters and buffers.
MODULE_REGISTRIES = ("_modules", "_parameters", "_buffers")


def buffer_registry(module: torch.nn.Module) -> dict[str, Any]:
    """Returns the very dict that holds the module's own buffers. Changing it runs no hook."""
    return module._buffers


def has_backward_hook(module: torch.nn.Module) -> bool:
    """Tells whether a hook runs before or after this module's backward pass."""
    return bool(module._backward_hooks or module._backward_pre_hooks)


def has_global_backward_hook() -> bool:
    """Tells whether a hook runs before or after every module's backward pass."""
    registry = torch.nn.modules.module
    return bool(registry._global_backward_hooks or registry._global_backward_pre_hooks)


def has_gradient_hook(tensor: torch.Tensor) -> bool:
    """Tells whether `register_hook` has put a hook on the tensor."""
    return bool(tensor._backward_hooks)
