"""Gives every weight, value and scratch buffer its place.

    a = f(x); b = g(a); c = h(b); y = k(c)    ->    a at 0, b after it, c at 0 again

Values share the arena when their lifetimes do not meet. Scratch follows them: first what a
kernel allocates outside its parallel loops, then one share for each worker. With open sizes, the
plan for the typical ones says which value lies above which, and each call works out the offsets.
"""

from __future__ import annotations

from dataclasses import replace
from itertools import accumulate

import numpy as np

from tinyconv.ir.expr import CACHE_LINE, Buffer
from tinyconv.ir.index import ceil_div
from tinyconv.ir.loops import Allocate, Body, For, Kernel, Module, Space, Statement, map_bodies
from tinyconv.ir.sizes import Symbol, largest, size_hint


def _aligned(buffer: Buffer) -> int:
    return ceil_div(buffer.bytes, CACHE_LINE) * CACHE_LINE


def _needs_scratch(allocation: Allocate) -> bool:
    return allocation.buffer.scope != "register" and allocation.offset is None


def place_scratch(kernel: Kernel) -> Kernel:
    """A buffer's space is free again when the body that declares it ends."""
    needed = {False: 0, True: 0}

    def visit(body: Body, used: int, in_worker: bool) -> Body:
        result: list[Statement] = []
        for statement in body:
            if isinstance(statement, Allocate) and _needs_scratch(statement):
                result.append(replace(statement, offset=used))
                used += _aligned(statement.buffer)
                needed[in_worker] = largest([needed[in_worker], used])
            else:
                forks = isinstance(statement, For) and statement.kind == "parallel"
                state = (0, True) if forks and not in_worker else (used, in_worker)
                result.append(map_bodies(statement, lambda b, state=state: visit(b, *state)))  # type: ignore[misc]
        return tuple(result)

    body = visit(kernel.body, 0, False)
    return replace(kernel, body=body, shared_bytes=needed[False], worker_bytes=needed[True])


def lifetimes(module: Module) -> dict[str, range]:
    """For each value in the arena, the calls from its first use to its last."""
    first_use: dict[str, int] = {}
    life: dict[str, range] = {}
    for time, call in enumerate(module.calls):
        for name in call.arguments:
            if module.slots[name].space == "arena":
                life[name] = range(first_use.setdefault(name, time), time + 1)
    return life


def _place_values(module: Module) -> dict[str, int]:
    """Largest first, each in the middle of a larger one's place or else at the lowest offset.

    Threads divide each value in order, so in the middle most lines stay with their core.
    """
    life = lifetimes(module)
    names = sorted(life, key=lambda name: -size_hint(module.slots[name].buffer.bytes))
    born, dead = np.array([(life[n].start, life[n].stop) for n in names]).reshape(-1, 2).T
    starts, ends = np.zeros((2, len(names)), np.int64)
    hosts: list[int] = []  # the values that did not go into another's place
    host_of: dict[str, str] = {}
    for number, name in enumerate(names):
        (rivals,) = ((born[:number] < dead[number]) & (born[number] < dead[:number])).nonzero()
        rivals = rivals[starts[rivals].argsort()]
        size = size_hint(_aligned(module.slots[name].buffer)) or CACHE_LINE
        free = np.maximum.accumulate(np.append(0, ends[rivals]))  # before each, and after the last
        limits = np.append(starts[rivals], np.iinfo(np.int64).max)
        centred = (starts[hosts] + ends[hosts] - size) // (2 * CACHE_LINE) * CACHE_LINE
        wanted = np.append(centred, free)
        gaps = np.searchsorted(free, wanted, "right") - 1
        starts[number] = wanted[(fits := wanted + size <= limits[gaps]).argmax()]
        if not fits[: len(hosts)].any():
            hosts.append(number)
        else:
            host_of[name] = names[hosts[fits.argmax()]]
        ends[number] = starts[number] + size
    places = dict(zip(names, starts.tolist(), strict=True))
    return (
        _stacked(module, sorted(names, key=places.__getitem__), host_of)
        if module.shape_constraints.sizes
        else places
    )


def _stacked(module: Module, names: list[str], host_of: dict[str, str]) -> dict[str, int]:
    """Offsets for any sizes, in which values that live together keep the order of `names`."""
    life, places = lifetimes(module), dict[str, int]()
    sizes = {name: _aligned(module.slots[name].buffer) for name in names}
    for number, name in enumerate(names):
        own = life[name]
        below = (n for n in places if life[n].start < own.stop and own.start < life[n].stop)
        floors = [0, *(places[other] + sizes[other] for other in below)]
        if (host := host_of.get(name)) in places:
            floors.append(
                places[host] + (sizes[host] - sizes[name]) // (2 * CACHE_LINE) * CACHE_LINE
            )
        place = largest(floors)
        places[name] = (
            Symbol(f"at{number}", size_hint(place), definition=place).size if place else 0
        )
    return places


def _in_a_row(module: Module, space: Space) -> dict[str, int]:
    sizes = {name: _aligned(s.buffer) for name, s in module.slots.items() if s.space == space}
    return dict(zip(sizes, accumulate(sizes.values(), initial=0), strict=False))


def _end(module: Module, offsets: dict[str, int]) -> int:
    return largest([0, *(at + _aligned(module.slots[n].buffer) for n, at in offsets.items())])


def plan_memory(module: Module, share: bool = True) -> Module:
    values = _place_values(module) if share else _in_a_row(module, "arena")
    weights = _in_a_row(module, "weights")
    offsets, value_bytes, weight_bytes = (
        values | weights,
        _end(module, values),
        _end(module, weights),
    )
    slots = {n: replace(s, position=offsets.get(n, s.position)) for n, s in module.slots.items()}
    placed = module.map_kernels(place_scratch)
    return replace(placed, slots=slots, weight_bytes=weight_bytes, value_bytes=value_bytes)


def plan_for_cpu(module: Module, share: bool) -> Module:
    """A plan for loops of either target. On the CPU, no buffer is narrow or lies on another."""

    def widened(body: Body) -> Body:
        return tuple(
            Allocate(replace(s.buffer, storage=None), s.fill)
            if isinstance(s, Allocate)
            else map_bodies(s, widened)
            for s in body
        )

    slots = {n: replace(s, buffer=replace(s.buffer, storage=None)) for n, s in module.slots.items()}
    module = module.map_kernels(lambda kernel: replace(kernel, body=widened(kernel.body)))
    return plan_memory(replace(module, slots=slots), share)
