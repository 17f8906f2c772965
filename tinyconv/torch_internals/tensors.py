"""Reads what torch keeps privately about a tensor, and copies many tensors at once."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch


def version_of(tensor: torch.Tensor) -> int:
    """Returns autograd's count of writes to the tensor. An inference tensor has none, and gives 0.

    The count misses writes through `.data` and through NumPy.
    """
    return 0 if tensor.is_inference() else tensor._version


def view_base(tensor: torch.Tensor) -> torch.Tensor | None:
    """Returns the tensor of which autograd knows this one to be a view, or None."""
    return tensor._base


def storage_id(tensor: torch.Tensor) -> int:
    """Returns a number that live tensors share only if they share a storage, even an empty one."""
    return int(tensor.untyped_storage()._cdata)


def has_storage(tensor: torch.Tensor) -> bool:
    """Tells whether the tensor has memory of its own, which one that `vmap` has wrapped lacks."""
    return torch._C._has_storage(tensor)


def is_zero_tensor(tensor: torch.Tensor) -> bool:
    """Tells whether the tensor only stands for zeros, as some of autograd's gradients do."""
    return tensor._is_zerotensor()


def watch_metadata(tensors: Sequence[torch.Tensor]) -> Callable[..., bool]:
    """Returns a quick test of whether its arguments are like these tensors in all but their data.

    It compares classes, shapes, strides, dtypes, devices, dispatch keys and `requires_grad`, and
    keeps no tensor alive. It also fails in another mode of dispatch, or if a tensor occurs twice.
    """
    guards: Any = torch._C._dynamo.guards
    checker = guards.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
    return checker.check  # type: ignore[no-any-return]


def copy_all(targets: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
    """Copies each source into its target, in a single call of torch."""
    torch._foreach_copy_(targets, sources)
