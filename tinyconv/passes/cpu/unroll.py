"""Unrolls the innermost steps of each reduction, so that loop overhead is spread over more work.

    for c in range(64):              for c_outer in range(16):
        <12 multiply-adds>     ->        for c in unrolled(4):
                                             <12 multiply-adds>

Unrolling is an annotation; the back end writes out the copies.
"""

from __future__ import annotations

import math
from dataclasses import replace
from itertools import product

from tinyconv.ir.expr import loads
from tinyconv.ir.formula import extents
from tinyconv.ir.loops import Body, For, Kernel, Statement, Store, map_bodies, stores
from tinyconv.ir.sizes import is_dynamic
from tinyconv.ir.target import Cpu
from tinyconv.passes.loop.nests import split_loop
from tinyconv.passes.loop.tree import conditions, perfect_nest

MOST_STORES = 112  # a loop is unrolled whole, or by a divisor, if that gives no more
MOST_STEPS = 9
LONG_LOOP = 128  # a shorter one gains too little from the last doubling to pay for compiling it


def straight_line_stores(body: Body) -> int | None:
    """How many stores `body` comes to, or None if it holds a real loop."""
    match body:
        case (Store(),):
            return 1
        case (For(var, inner, kind),) if kind in ("unrolled", "vector"):
            count = straight_line_stores(inner)
            return count and count * (var.extent if kind == "unrolled" else 1)
    return None


def _would_spill(loop: For, registers: int) -> bool:
    """Unrolled, a tap keeps in registers the inputs that the next tap gives to other pixels."""
    inner, (store,) = perfect_nest(loop.body)[0], stores(loop.body)
    tile = [step.var for step in inner if step.kind == "unrolled" and not step.reduction]
    for x, row in product(loads(store.value), tile):
        steps = [x.offset.stride(var) or 0 for var in (loop.var, row)]
        pairs = zip(steps, (loop.var, row), strict=True)
        if (
            all(steps)
            and not is_dynamic(*steps)
            and all(math.lcm(*steps) < abs(step) * var.extent for step, var in pairs)
        ):
            later = math.lcm(*steps) // abs(steps[0])  # so many taps on, an input comes again
            kept = math.prod(var.extent for var in tile if var in x.variables)
            kept *= min(later, loop.var.extent - later)
            return math.prod(extents(tile)) + kept >= registers
    return False


def _unroll(statement: Statement, registers: int, minor: tuple[str, ...]) -> Statement:
    if isinstance(statement, For) and statement.id.stage in minor:
        return statement
    loop = map_bodies(statement, lambda body: tuple(_unroll(s, registers, minor) for s in body))
    if not (isinstance(loop, For) and loop.reduction and loop.kind == "serial") or is_dynamic(
        loop.var.extent
    ):
        return loop
    if not (count := straight_line_stores(loop.body)) or _would_spill(loop, registers):
        return loop
    extent = loop.var.extent
    tested = [c.slack.variables for store in stores(loop.body) for c in conditions(store)]
    around_unrolled = isinstance(inner := loop.body[0], For) and inner.reduction
    if around_unrolled and any(loop.var in variables for variables in tested):
        return loop  # borders on two unrolled axes would multiply the cases to peel
    if extent <= MOST_STEPS and extent * count <= MOST_STORES:
        return replace(loop, kind="unrolled")
    most = MOST_STORES if extent >= LONG_LOOP else MOST_STORES // 2
    factor = next((f for f in (4, 3, 2) if extent % f == 0 and f * count <= most), None)
    if factor is None:
        return loop
    return split_loop(replace(loop, kind="unrolled"), factor, loop.id.suffixed("outer"), loop.id)


def unroll(kernel: Kernel, cpu: Cpu) -> Kernel:
    # A safeguard takes too little of the time to be worth more code.
    minor = tuple(stage for plan in kernel.plans for stage in plan.safeguards)
    return replace(kernel, body=tuple(_unroll(s, cpu.registers, minor) for s in kernel.body))
