"""What a call of one of torch's ops does, apart from giving its results: writes and randomness.

`op` is always one overload, such as `aten.add_.Tensor`. Its arguments may be tensors, as in the
`torch.compile` backend, or the nodes of an exported graph, as in the importer.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.fx import Node

from tinyconv import torch_internals

# The arguments by which an op is told that it is training.
TRAINING_FLAGS = ("train", "training", "use_input_stats")


def arguments_by_name(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Returns all of a call's arguments in the schema's order, with defaults for those left out."""
    defaults = torch_internals.argument_defaults(op)
    return defaults | dict(zip(defaults, args, strict=False)) | dict(kwargs)


def is_random(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """Tells whether the call draws random numbers. An op with dropout does so only if it drops."""
    if torch.Tag.nondeterministic_seeded not in getattr(op, "tags", ()):
        return False
    arguments = arguments_by_name(op, args, kwargs)
    probability = arguments.get("p" if "dropout" in op.__name__ else "dropout_p")
    is_evaluating = any(arguments.get(flag) is False for flag in TRAINING_FLAGS)
    return probability != 0 and not is_evaluating


def written_by(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    """Returns the operands that the call overwrites, which include a norm's running statistics."""
    arguments = arguments_by_name(op, args, kwargs)
    flags = {name: arguments[name] for name in TRAINING_FLAGS if type(arguments.get(name)) is bool}
    mutated = torch_internals.mutated_arguments(op, flags)
    if "update_stats" in op.__name__ or "gather_stats" in op.__name__:  # Their schemas omit it.
        mutated.update(name for name in arguments if name.startswith("running_"))
    written = [value for name, value in arguments.items() if name in mutated]
    return [leaf for leaf in torch_internals.tree_leaves(written) if leaf is not None]


def operands_written_by(node: Node) -> list[Node]:
    """Returns the operands that a node of an exported graph overwrites, if it is an op at all."""
    if not torch_internals.is_op_overload(node.target):
        return []
    return written_by(node.target, node.args, node.kwargs)


def size_operands(node: Node) -> list[Any]:
    """Returns the operands of a node that its op's schema declares as integers or as sizes."""
    if not torch_internals.is_op_overload(node.target):
        return []
    arguments = arguments_by_name(node.target, node.args, node.kwargs)
    names = torch_internals.integer_arguments(node.target)
    return torch_internals.tree_leaves([arguments[name] for name in names])


def aliases_of(node: Any) -> Iterator[Node]:
    """Yields a node of an exported graph, the one that it is a view of, and so on."""
    while isinstance(node, Node):
        yield node
        node = node.args[0] if torch_internals.returns_alias(node.target) else None


def may_overlap_itself(tensor: torch.Tensor) -> bool:
    """Tells whether two elements may share an address, as after `expand`.

    The result of a write to such a tensor depends on the order in which its elements are written.
    """
    last_offset = 0  # that the axes with smaller strides can reach
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride <= last_offset:
            return tensor.numel() > 0
        last_offset += stride * (size - 1)
    return False
