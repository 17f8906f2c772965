"""The CPU's `unroll` pass: unrolls the innermost steps of each sum, to spread the loop's overhead.

    for c in range(64):              for c_outer in range(16):
        <12 multiply-adds>     ->        for c in unrolled(4):
                                             <12 multiply-adds>

It only marks loops. The code generator writes out the copies.
"""

from __future__ import annotations

import math
from dataclasses import replace
from itertools import product

from tinyconv.ir.formula import extents
from tinyconv.ir.loops import Body, For, Kernel, Statement, Store, map_bodies, stores
from tinyconv.ir.sizes import is_dynamic
from tinyconv.ir.target import Cpu
from tinyconv.passes.loop.nests import split_loop
from tinyconv.passes.loop.tree import is_tested, perfect_nest

MOST_STORES = 112  # in an unrolled body
MOST_STEPS = 9  # of a loop that is unrolled whole
FACTORS = (4, 3, 2)  # A longer loop is unrolled by the first of these that fits.
LONG_LOOP = 128  # A shorter one gets half the stores, since more would not repay compiling them.


def unroll(kernel: Kernel, cpu: Cpu) -> Kernel:
    """Unrolls a kernel's reduction loops, from the inside out, while the code stays small."""
    # A safeguard takes too little of the time to be worth more code.
    safeguards = {stage for plan in kernel.plans for stage in plan.safeguards}

    def visit(statement: Statement) -> Statement:
        if isinstance(statement, For) and statement.id.stage in safeguards:
            return statement
        statement = map_bodies(statement, lambda body: tuple(map(visit, body)))
        if isinstance(statement, For) and statement.reduction and statement.kind == "serial":
            return _unroll_loop(statement, cpu.registers)
        return statement

    return kernel.with_body(tuple(map(visit, kernel.body)))


def straight_line_stores(body: Body) -> int | None:
    """Counts the copies of one store that `body` comes to, or returns None if it is anything else.

    Only unrolled and vector loops may lie around the store, and a vector counts once.
    """
    match body:
        case (Store(),):
            return 1
        case (For(_, inner, "vector"),):
            return straight_line_stores(inner)
        case (For(var, inner, "unrolled"),):
            count = straight_line_stores(inner)
            return None if count is None else count * var.extent
    return None


def _unroll_loop(loop: For, registers: int) -> Statement:
    """Unrolls a reduction loop whole, by a divisor of its extent, or not at all."""
    if is_dynamic(loop.extent):
        return loop
    count = straight_line_stores(loop.body)
    if not count or _would_spill(loop, registers):
        return loop
    (inner,), (store,) = loop.body, stores(loop.body)
    if isinstance(inner, For) and inner.reduction and is_tested(store, loop.var):
        return loop  # Borders on two unrolled axes would multiply the cases to peel.
    unrolled = replace(loop, kind="unrolled")
    if loop.extent <= MOST_STEPS and loop.extent * count <= MOST_STORES:
        return unrolled
    most_stores = MOST_STORES if loop.extent >= LONG_LOOP else MOST_STORES // 2
    for factor in FACTORS:
        if loop.extent % factor == 0 and factor * count <= most_stores:
            return split_loop(unrolled, factor, loop.id.suffixed("outer"), loop.id)
    return loop


def _would_spill(loop: For, registers: int) -> bool:
    """Says whether unrolling a loop over a window's taps would need too many registers.

    In `x[pixel + tap]`, a later tap reads the same element for another pixel. Once both are in
    straight-line code, LLVM keeps the element in a register from the one to the other.
    """
    inner_loops, _ = perfect_nest(loop.body)
    (store,) = stores(loop.body)
    tile = [inner.var for inner in inner_loops if inner.kind == "unrolled" and not inner.reduction]
    for x, pixel in product(store.reads, tile):
        tap_stride, pixel_stride = x.offset.stride(loop.var), x.offset.stride(pixel)
        if not tap_stride or not pixel_stride or is_dynamic(tap_stride, pixel_stride):
            continue
        # An element comes again so many taps later, for a pixel so far away.
        period = math.lcm(tap_stride, pixel_stride)
        taps_apart, pixels_apart = period // abs(tap_stride), period // abs(pixel_stride)
        if taps_apart < loop.extent and pixels_apart < pixel.extent:
            inputs_per_tap = math.prod(var.extent for var in tile if var in x.variables)
            live_taps = min(taps_apart, loop.extent - taps_apart)
            accumulators = math.prod(extents(tile))
            # A long loop gains little from unrolling, so it must have room for all its weights too.
            weights = accumulators // inputs_per_tap if loop.extent > MOST_STEPS else 1
            return accumulators + inputs_per_tap * live_taps + weights > registers
    return False
