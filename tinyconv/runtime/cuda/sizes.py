"""A CUDA program at the sizes of one call, and the queues of a stream."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch

from tinyconv.codegen.cuda import Launch, Source
from tinyconv.codegen.cuda.expressions import LARGEST_INT
from tinyconv.codegen.llvm.plan import PLAN, emit_plan
from tinyconv.errors import LimitError
from tinyconv.ir.arrays import to_array, to_tensor
from tinyconv.ir.loops import Module, Slot
from tinyconv.ir.sizes import Size
from tinyconv.ir.types import Shape
from tinyconv.runtime.backend import Push
from tinyconv.runtime.cpu.host import resolve_cpu
from tinyconv.runtime.cpu.jit import cached_object_code, link
from tinyconv.runtime.cpu.sizes import REMEMBERED_SIZES, Sizer


class Fitted(NamedTuple):
    """With numbers for every size."""

    module: Module
    launches: tuple[Launch, ...]


class Fitter:
    def __init__(self, module: Module, source: Source) -> None:
        self._source, slots = source, module.slots.values()
        self._wanted = (
            *(size for slot in slots for size in (*slot.buffer.shape, slot.position)),
            *(size for launch in source.launches for size in (launch.blocks, *launch.sizes)),
            module.value_bytes,
        )
        self._wanted = tuple(dict.fromkeys(n for n in self._wanted if isinstance(n, Size)))
        shape_constraints = replace(
            module.shape_constraints, wanted=(*self._wanted, source.magnitude)
        )
        self._module = replace(module, shape_constraints=shape_constraints)
        self._places = [self._module.measures[size] for size in self._wanted]
        text = emit_plan(self._module) + "\nattributes #0 = { nounwind }\n"
        self._sizer = Sizer(
            self._module, link([cached_object_code(text, resolve_cpu(None, 1))], PLAN)
        )
        self._with_numbers = lru_cache(REMEMBERED_SIZES)(self._fit)

    def for_shapes(self, *shapes: Shape) -> Fitted:
        return self._for_table(self._sizer.for_shapes(*shapes).table)

    def for_sizes(self, sizes: Sequence[int]) -> Fitted:
        return self._for_table(self._sizer.for_sizes(sizes).table)

    def _for_table(self, table: Any) -> Fitted:
        """The same object for all calls that launch alike, as most of a stream's do."""
        place = self._module.measures.get(self._source.magnitude)
        if place is not None and table[place] > LARGEST_INT:
            raise LimitError(
                f"with open sizes, a CUDA kernel counts up to {LARGEST_INT:,}, and this call needs "
                f"{table[place]:,}; use a smaller input, or compile for its shape"
            )
        return self._with_numbers(*map(table.__getitem__, self._places))

    def _fit(self, *numbers: int) -> Fitted:
        known = dict(zip(self._wanted, numbers, strict=True))

        def value(size: int) -> int:
            return known.get(size, size)

        def fitted(slot: Slot) -> Slot:
            shape = tuple(max(value(size), 0) for size in slot.buffer.shape)
            buffer = (
                slot.buffer if shape == slot.buffer.shape else replace(slot.buffer, shape=shape)
            )
            return replace(slot, buffer=buffer, position=value(slot.position))

        old = self._module
        slots = {name: fitted(slot) for name, slot in old.slots.items()}
        launches = tuple(
            replace(x, blocks=max(value(x.blocks), 0), sizes=tuple(map(value, x.sizes)))
            for x in self._source.launches
        )
        module = Module(old.kernels, old.calls, slots, old.weight_bytes, value(old.value_bytes))
        return Fitted(module, launches)


def with_queues(
    fitter: Fitter, run: Callable[[Sequence[Any], Sequence[Any], Fitted], list[Any]], count: int
) -> Push:
    """The last `count` inputs are the ends of what the last `count` outputs have been so far."""
    kept: list[Any] = []

    def push(given: Iterable[Any], sizes: Sequence[int]) -> list[Any]:
        fitted, inputs, past = fitter.for_sizes(sizes), list(given), sizes[-2]
        slots = fitted.module.arguments[len(inputs) : len(inputs) + count]
        held = [_last(kept[n] if past else None, slot) for n, slot in enumerate(slots)]
        results = run([*inputs, *held], (), fitted)
        own, new = results[: len(results) - count], results[len(results) - count :]
        kept[:] = map(_joined, held, new)
        return own

    return push


def _joined(first: Any, second: Any) -> Any:
    if not isinstance(second, torch.Tensor):
        return np.concatenate([to_array(to_tensor(first).cpu()), second])
    return torch.cat([to_tensor(first).to(second.device), second])


def _last(cells: Any, slot: Slot) -> Any:
    """As many as the slot holds, after zeros if there are too few."""
    zeros = np.zeros(slot.buffer.shape, slot.buffer.dtype)
    if cells is None:
        return zeros
    cells = _joined(zeros, cells) if len(cells) < len(zeros) else cells
    return cells[len(cells) - len(zeros) :]
