"""The `plan_memory` pass: gives every weight, value and scratch buffer its offset.

    a = f(x); b = g(a); c = h(b); y = k(c)    ->    a at 0, b after it, c at 0 again

The *arena* is the working memory of one call. The values that pass between kernels share it where
their lifetimes do not meet. Scratch follows them: first what a kernel allocates outside its
parallel loops, then one share for each worker. With dynamic sizes, the plan for the size hints
says which value lies above which, and each call's shape function works out the offsets. Values on
the heap share its blocks in the same way.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from tinyconv.ir.evaluate import Array
from tinyconv.ir.expr import CACHE_LINE, Buffer
from tinyconv.ir.loops import Allocate, Body, For, Kernel, Statement, map_bodies
from tinyconv.ir.module import Branch, Module, Repeat, Slot, Space, StepList, slots_of
from tinyconv.ir.sizes import Symbol, ceil_div, largest, size_hint


def plan_memory(module: Module, share: bool = True) -> Module:
    """Sets every offset. Without `share`, no value lies where another did."""
    values = _place_values(module) if share else _place_end_to_end(module, "arena")
    weights = _place_end_to_end(module, "weights")
    offsets, blocks = values | weights, _assign_blocks(module, share)
    slots = {
        name: replace(slot, position=offsets.get(name, slot.position), block=blocks.get(name))
        for name, slot in module.slots.items()
    }
    return replace(
        module.map_kernels(place_scratch),
        slots=slots,
        value_bytes=_bytes_spanned(module, values),
        weight_bytes=_bytes_spanned(module, weights),
    )


def plan_for_cpu(module: Module, share: bool) -> Module:
    """Plans the loops of any stage and either target anew, so that a CPU can run them as a check.

    It undoes what only a GPU does: storing buffers in a narrower type, and overlaying shared ones.
    """

    def reset(statement: Statement) -> Statement:
        if isinstance(statement, Allocate):
            return Allocate(replace(statement.buffer, storage=None), statement.fill)
        return map_bodies(statement, lambda body: tuple(map(reset, body)))

    slots = {
        name: replace(slot, buffer=replace(slot.buffer, storage=None))
        for name, slot in module.slots.items()
    }
    module = module.map_kernels(lambda kernel: kernel.with_body(tuple(map(reset, kernel.body))))
    return plan_memory(replace(module, slots=slots), share)


def place_scratch(kernel: Kernel) -> Kernel:
    """Places a kernel's own buffers as on a stack: each is freed when the body it is in ends."""
    peak_bytes = {"shared": 0, "worker": 0}

    def visit(body: Body, area: str, used: int) -> Body:
        result: list[Statement] = []
        for statement in body:
            if isinstance(statement, Allocate) and _needs_scratch(statement):
                result.append(replace(statement, offset=used))
                used += _aligned_bytes(statement.buffer)
                peak_bytes[area] = largest([peak_bytes[area], used])
            elif isinstance(statement, For) and statement.kind == "parallel" and area == "shared":
                result.append(statement.around(visit(statement.body, "worker", 0)))
            else:
                result.append(map_bodies(statement, partial(visit, area=area, used=used)))
        return tuple(result)

    body = visit(kernel.body, "shared", 0)
    return replace(
        kernel, body=body, shared_bytes=peak_bytes["shared"], worker_bytes=peak_bytes["worker"]
    )


def lifetimes(
    module: Module, is_wanted: Callable[[Slot], bool] = lambda slot: slot.space == "arena"
) -> dict[str, range]:
    """Returns, for each value in the arena, the numbers of the steps from its first to its last.

    A value that is used both inside a loop and outside it lives through all of the loop.
    """
    lifetime: dict[str, range] = {}
    loops: list[range] = []

    def visit(steps: StepList, time: int) -> int:
        for step in steps:
            if isinstance(step, Branch):
                time = visit(step.then + step.otherwise, time)
            elif isinstance(step, Repeat):
                loops.append(range(time, end := visit(step.body, time)))
                time = end
            elif names := slots_of(step):
                for name in names:
                    lifetime[name] = range(lifetime.get(name, range(time, time)).start, time + 1)
                time += 1
        return time

    visit(module.steps, 0)
    lifetime = {name: times for name, times in lifetime.items() if is_wanted(module.slots[name])}
    for loop in loops:
        for name, times in lifetime.items():
            if (times.start in loop) != (times[-1] in loop):
                lifetime[name] = range(min(times.start, loop.start), max(times.stop, loop.stop))
    return lifetime


def _assign_blocks(module: Module, share: bool) -> dict[str, int]:
    """Gives each value on the heap the idle block that is nearest to it in size, or a new one."""
    on_heap = [name for name, slot in module.slots.items() if slot.block is not None]
    if not (share and on_heap):
        return {name: number for number, name in enumerate(on_heap)}
    lifetime = lifetimes(module, lambda slot: slot.block is not None)
    idle_from: list[float] = []
    hinted_bytes: list[int] = []
    blocks = {}
    for name in sorted(on_heap, key=lambda name: lifetime.get(name, range(0)).start):
        slot, times = module.slots[name], lifetime.get(name, range(0))
        size = size_hint(slot.buffer.bytes)
        idle = (number for number, time in enumerate(idle_from) if time <= times.start)
        number = min(idle, key=lambda n: abs(hinted_bytes[n] - size), default=len(idle_from))
        if number == len(idle_from):
            idle_from.append(0)
            hinted_bytes.append(0)
        # The caller reads an output after the last step.
        idle_from[number] = math.inf if slot.space == "argument" else times.stop
        hinted_bytes[number] = max(hinted_bytes[number], size)
        blocks[name] = number
    return blocks


def _aligned_bytes(buffer: Buffer) -> int:
    return ceil_div(buffer.bytes, CACHE_LINE) * CACHE_LINE


def _needs_scratch(allocation: Allocate) -> bool:
    return allocation.buffer.scope != "register" and allocation.offset is None


def _place_end_to_end(module: Module, space: Space) -> dict[str, int]:
    offsets, end = {}, 0
    for name, slot in module.slots.items():
        if slot.space == space:
            offsets[name] = end
            end += _aligned_bytes(slot.buffer)
    return offsets


def _bytes_spanned(module: Module, offsets: Mapping[str, int]) -> int:
    ends = (offset + _aligned_bytes(module.slots[name].buffer) for name, offset in offsets.items())
    return largest([0, *ends])


class _ArenaPacking(NamedTuple):
    """Says where the values lie at the size hints."""

    offsets: dict[str, int]
    host_of: dict[str, str]  # for a value that is centred in a larger one's place


def _place_values(module: Module) -> dict[str, int]:
    """Returns offsets in the arena at which no two values that are live together overlap."""
    packing = _pack_at_size_hints(module)
    return (
        _offsets_for_any_sizes(module, packing)
        if module.shape_constraints.sizes
        else packing.offsets
    )


def _rivals(births: Array, deaths: Array, number: int) -> Array:
    """Returns the numbers of the earlier values that are live along with the value `number`."""
    return np.flatnonzero((births[:number] < deaths[number]) & (births[number] < deaths[:number]))


def _pack_at_size_hints(module: Module) -> _ArenaPacking:
    """Packs the values greedily, largest first.

    Each goes in the middle of a larger one's place, its *host*, if that is free for its lifetime.
    Threads divide every value in order, so in the middle most cache lines stay with their core.
    Otherwise it takes the lowest gap that fits, and can be a host itself. The work is quadratic in
    the values, which is why it uses NumPy.
    """
    lifetime = lifetimes(module)
    names = sorted(lifetime, key=lambda name: -size_hint(module.slots[name].buffer.bytes))
    births = np.array([lifetime[name].start for name in names])
    deaths = np.array([lifetime[name].stop for name in names])
    starts = np.zeros(len(names), np.int64)
    ends = np.zeros(len(names), np.int64)
    hosts: list[int] = []
    host_of: dict[str, str] = {}
    for number, name in enumerate(names):
        size = size_hint(_aligned_bytes(module.slots[name].buffer)) or CACHE_LINE

        # There is a gap, perhaps an empty one, below each rival, and an endless one above the last.
        rivals = _rivals(births, deaths, number)
        rivals = rivals[starts[rivals].argsort()]
        gap_starts = np.maximum.accumulate(np.append(0, ends[rivals]))
        gap_ends = np.append(starts[rivals], np.iinfo(np.int64).max)

        # It takes the first candidate from which it ends within the same gap.
        centred = (starts[hosts] + ends[hosts] - size) // (2 * CACHE_LINE) * CACHE_LINE
        candidates = np.append(centred, gap_starts)
        gaps = np.searchsorted(gap_starts, candidates, "right") - 1
        choice = (candidates + size <= gap_ends[gaps]).argmax()
        starts[number] = candidates[choice]
        ends[number] = starts[number] + size
        if choice < len(hosts):
            host_of[name] = names[hosts[choice]]
        else:
            hosts.append(number)
    return _ArenaPacking(dict(zip(names, starts.tolist(), strict=True)), host_of)


def _offsets_for_any_sizes(module: Module, packing: _ArenaPacking) -> dict[str, int]:
    """Returns dynamic offsets, at which values that are live together keep the packing's order."""
    lifetime = lifetimes(module)
    lowest_first = sorted(packing.offsets, key=packing.offsets.__getitem__)
    sizes = {name: _aligned_bytes(module.slots[name].buffer) for name in lowest_first}
    births = np.array([lifetime[name].start for name in lowest_first])
    deaths = np.array([lifetime[name].stop for name in lowest_first])
    offsets: dict[str, int] = {}
    for number, name in enumerate(lowest_first):
        below = (lowest_first[rival] for rival in _rivals(births, deaths, number))
        floors = [0, *(offsets[other] + sizes[other] for other in below)]
        host = packing.host_of.get(name)
        if host in offsets:
            margin = (sizes[host] - sizes[name]) // (2 * CACHE_LINE) * CACHE_LINE
            floors.append(offsets[host] + margin)
        offset = largest(floors)
        if offset:  # As a symbol, it keeps the expressions of the values above it short.
            offset = Symbol(f"at{number}", size_hint(offset), definition=offset).size
        offsets[name] = offset
    return offsets
