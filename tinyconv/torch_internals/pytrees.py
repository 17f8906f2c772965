"""Opens and closes pytrees: nested tuples, lists and dicts, seen as leaves and a structure."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.utils import _pytree

TreeSpec = _pytree.TreeSpec
tree_flatten = _pytree.tree_flatten
tree_leaves = _pytree.tree_leaves
tree_map = _pytree.tree_map


def is_container(kind: type) -> bool:
    """Tells whether a class is registered as a node of pytrees."""
    return kind in _pytree.SUPPORTED_NODES


def open_container(container: Any) -> tuple[Any, list[Any]]:
    """Returns the context and the children of a registered container."""
    children, context = _pytree.SUPPORTED_NODES[type(container)].flatten_fn(container)
    return context, children


def close_container(kind: type, context: Any, children: list[Any]) -> Any:
    """Undoes `open_container`."""
    return _pytree.SUPPORTED_NODES[kind].unflatten_fn(children, context)


def tensors_in(tree: Any) -> list[torch.Tensor]:
    """Returns the leaves of a pytree that are tensors."""
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def map_tensors(function: Callable[[torch.Tensor], Any], tree: Any) -> Any:
    """Returns the pytree with `function` applied to each tensor in it."""
    return _pytree.tree_map_only(torch.Tensor, function, tree)


def leaves_by_path(tree: Any) -> dict[str, Any]:
    """Returns each leaf of a pytree under the subscripts that reach it, such as "[0]['x']"."""
    return {_pytree.keystr(path): leaf for path, leaf in _pytree.tree_leaves_with_path(tree)}
