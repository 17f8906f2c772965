"""Keeps a CUDA stream program's history between pushes, in ordinary arrays or tensors.

On the CPU, generated code manages a stream's queues. For CUDA, the pass `copy_queues` gives the
program one more input and one more output for each queue, and this module connects them:

    outputs..., new = program(inputs..., held)      `held` is the end of all `new` so far
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch

from tinyconv.ir.arrays import to_array, to_tensor
from tinyconv.ir.module import Slot
from tinyconv.ir.types import Shape
from tinyconv.runtime.backend import Push
from tinyconv.runtime.cuda.shape_function import CudaShapeFunction
from tinyconv.runtime.cuda.steps import ConcreteCall

# The `run` of a `Device` or an `Emulator`.
RunCall = Callable[[Sequence[Any], Sequence[Any], ConcreteCall], list[Any]]


def with_queues(shape_function: CudaShapeFunction, run: RunCall, count: int) -> Push:
    """Returns the push of a new stream, whose last `count` inputs and outputs are its queues."""
    histories: list[Any] = []

    def push(
        shapes: Sequence[Shape], chunks: Iterable[Any], position: int, is_last: bool
    ) -> list[Any]:
        call = shape_function.for_push(shapes, position, is_last)
        inputs = list(chunks)
        slots = call.module.arguments[len(inputs) : len(inputs) + count]
        # At the start of a signal there is no history.
        held = [_tail(histories[n] if position else None, slot) for n, slot in enumerate(slots)]
        results = run([*inputs, *held], (), call)
        output_count = len(results) - count
        histories[:] = map(_concatenate, held, results[output_count:])
        return results[:output_count]

    return push


def _concatenate(first: Any, second: Any) -> Any:
    """Joins arrays or tensors on the first axis. The result is of the kind that `second` is."""
    if not isinstance(second, torch.Tensor):
        return np.concatenate([to_array(to_tensor(first).cpu()), second])
    return torch.cat([to_tensor(first).to(second.device), second])


def _tail(history: Any, slot: Slot) -> Any:
    """Returns as much of the end of `history` as fills the slot, after zeros if it is too short."""
    zeros = np.zeros(slot.buffer.shape, slot.buffer.dtype)
    if history is None:
        return zeros
    if len(history) < len(zeros):
        history = _concatenate(zeros, history)
    return history[len(history) - len(zeros) :]
