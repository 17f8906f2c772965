"""Repeats an imported module's in-place writes, such as `x.relu_()`, on a call's arguments.

A graph never changes its inputs. It has an extra output with the new value of each input that the
module writes, and `write_back` copies that into the caller's array after the call.
"""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from tinyconv.compiler.core import Compiled
from tinyconv.errors import InputError
from tinyconv.ir.arrays import is_tensor, to_array, to_tensor
from tinyconv.program.overwriting import copy_into, why_unwritable


def check_writable(program: Compiled, inputs: Sequence[Any]) -> None:
    """Raises InputError unless the call can do to its arguments what the module would."""
    for place in program.written_inputs.values():
        problem = _obstacle(inputs[place], [*inputs[:place], *inputs[place + 1 :]])
        if _is_tracked_leaf(inputs[place]) and not program.signature.hides_writes:
            problem = "is a leaf that requires gradients"
        if problem:
            raise InputError(
                f"the module writes to its input {program.inputs[place].name!r}, which {problem}; "
                "pass a copy of it"
            )


def write_back(program: Compiled, inputs: Sequence[Any], results: Sequence[Any]) -> None:
    """Gives each argument that the module writes its new value."""
    for result_place, input_place in program.written_inputs.items():
        target, result = inputs[input_place], results[result_place]
        if is_tensor(target) and target.is_inference():
            with sys.modules["torch"].inference_mode():
                copy_into(target, result)
        elif _is_tracked_leaf(target):
            # `check_writable` let this pass, so the module hides its write from autograd too.
            copy_into(target.detach(), to_tensor(result).detach())
        else:
            copy_into(target, result)


def before_writes(program: Compiled, inputs: Sequence[Any]) -> list[Any]:
    """Returns the inputs for a backward pass to save, with a copy of each tensor to be written."""
    written = program.written_inputs.values()
    return [x.clone() if place in written and is_tensor(x) else x for place, x in enumerate(inputs)]


def _is_tracked_leaf(x: Any) -> bool:
    """Tells whether autograd forbids a write to `x`, as it does to a parameter or a view of one."""
    if not (is_tensor(x) and x.requires_grad and sys.modules["torch"].is_grad_enabled()):
        return False
    from tinyconv.torch_internals import view_base

    base = view_base(x)
    return bool(x.is_leaf if base is None else base.is_leaf)


def _obstacle(target: Any, others: Sequence[Any]) -> str | None:
    """Says why an argument cannot be written, given the call's other ones, or returns None."""
    if not (is_tensor(target) or isinstance(target, np.ndarray)):
        return f"is a {type(target).__name__} and not an array"
    if problem := why_unwritable(target):
        return problem
    if any(_share_memory(target, other) for other in others):
        return "shares memory with another input"
    return None


def _share_memory(*pair: Any) -> bool:
    """Tells whether two arguments overlap. On a device, sharing a storage counts as overlap."""
    if all(is_tensor(x) and not x.is_cpu for x in pair):
        return len({x.untyped_storage().data_ptr() for x in pair}) == 1
    first, second = (to_array(x.detach()) if is_tensor(x) and x.is_cpu else x for x in pair)
    are_arrays = isinstance(first, np.ndarray) and isinstance(second, np.ndarray)
    return are_arrays and np.shares_memory(first, second)
