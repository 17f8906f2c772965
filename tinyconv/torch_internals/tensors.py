"""Reads what torch keeps privately about a tensor, and copies many tensors at once."""

from __future__ import annotations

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


def copy_all(targets: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
    """Copies each source into its target, in a single call of torch."""
    torch._foreach_copy_(targets, sources)
