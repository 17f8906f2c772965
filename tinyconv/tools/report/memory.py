"""Lays out the report's plot of the memory plan: calls from left to right, and offsets upwards."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count
from typing import NamedTuple

from tinyconv.ir.module import Module, slots_of, walk_steps
from tinyconv.ir.text.values import format_name
from tinyconv.passes.loop.memory import lifetimes
from tinyconv.tools.display.formatting import scaled
from tinyconv.tools.report.figures import LETTER_WIDTH, PLOT_HEIGHT, PLOT_WIDTH, Tick

TEXT_HEIGHT = 16
MOST_X_TICKS = 16
MOST_Y_TICKS = 6


class ValueBox(NamedTuple):
    """A value in the arena: as wide as its live range, and as tall as its bytes."""

    x: float
    y: float
    width: float
    height: float
    tooltip: str
    name: str  # empty if the box is too small for it


@dataclass(frozen=True)
class MemoryFigure:
    x_ticks: Sequence[Tick]
    y_ticks: Sequence[Tick]
    boxes: Sequence[ValueBox]


def memory_plan(module: Module) -> MemoryFigure | None:
    """Lays out a box for each value in the arena, or returns None if the arena is empty."""
    if not module.value_bytes:
        return None
    calls = sum(1 for step in walk_steps(module.steps) if slots_of(step))
    call_width = PLOT_WIDTH / calls
    byte_height = PLOT_HEIGHT / module.value_bytes
    boxes = []
    for value, live in lifetimes(module).items():
        slot, name = module.slots[value], format_name(value)
        width, height = call_width * len(live), byte_height * slot.buffer.bytes
        has_room = height > TEXT_HEIGHT and width > LETTER_WIDTH * (len(name) + 1)
        box = ValueBox(
            x=round(call_width * live.start, 1),
            y=round(PLOT_HEIGHT - byte_height * (slot.position + slot.buffer.bytes), 1),
            width=round(width, 1),
            height=round(height, 1),
            tooltip=f"{name}: {scaled(slot.buffer.bytes, 'B')} at {slot.position:,}",
            name=name if has_room else "",
        )
        boxes.append(box)
    marked_calls = range(0, calls, math.ceil(calls / MOST_X_TICKS))
    marked_offsets = _round_numbers(module.value_bytes)
    return MemoryFigure(
        x_ticks=[Tick(call_width * (n + 0.5), str(n + 1)) for n in marked_calls],
        y_ticks=[Tick(PLOT_HEIGHT - byte_height * n, scaled(n, "B")) for n in marked_offsets],
        boxes=boxes,
    )


def _round_numbers(end: int) -> range:
    """Returns a few numbers from 0 to `end`, in steps of 1, 2 or 5 times a power of ten."""
    steps = (digit * 10**power for power in count() for digit in (1, 2, 5))
    step = next(step for step in steps if end < MOST_Y_TICKS * step)
    return range(0, int(end) + 1, step)
