"""Picks the nests of a kernel that become functions of their own, and finds their arguments.

    for each task:                                   for each task:
        spectrum = scratch; <input map>                  nest_1f3a(x, spectrum)
        sum = scratch; <contraction>          ->         nest_9c04(spectrum, weight, sum)
        <output map, and the epilogue>                   nest_77d2(sum, bias, y)

A network has many kernels that differ in one stage alone, such as the epilogue. A nest is named by
a hash of its code, so the stages that they have in common are emitted and compiled once.
"""

from __future__ import annotations

from typing import NamedTuple

from tinyconv.ir.binding import symbols_in
from tinyconv.ir.expr import Buffer, IndirectLoad, Load, all_reads
from tinyconv.ir.index import Var
from tinyconv.ir.loops import (
    Allocate,
    For,
    If,
    Kernel,
    Let,
    Prefetch,
    Read,
    Statement,
    Store,
    When,
    While,
    walk,
)
from tinyconv.ir.sizes import Symbol
from tinyconv.ir.work import count_accesses, count_unrolled

LEAST_STATEMENTS = 16  # Fewer take less time to compile than a function does.
LEAST_ACCESSES = 1024  # Beside so many loads and stores, the call costs nothing.


class NestUses(NamedTuple):
    """What a nest refers to. Its function takes those that are in scope where it is called."""

    buffers: tuple[Buffer, ...]
    counters: frozenset[Var]
    sizes: tuple[Symbol, ...]


def may_outline(kernel: Kernel) -> bool:
    """Tells whether a kernel can safely go on after a nest that a cancelled call has cut short.

    It cannot if it takes sizes, or the end of a loop, from the data.
    """
    return not any(isinstance(statement, Read | While) for statement in walk(kernel.body))


def _needs_its_kernel(statement: Statement) -> bool:
    """Tells whether a statement takes the kernel's scratch or its threads."""
    if isinstance(statement, Allocate):
        return statement.buffer.scope != "register"
    return isinstance(statement, For) and statement.kind == "parallel"


def _buffers(statement: Statement) -> list[Buffer]:
    """Lists the buffers that a statement itself touches, without those inside it."""
    match statement:
        case Store():
            accesses = (*statement.parts, statement.target)
            return [x.buffer for x in accesses if isinstance(x, Load | IndirectLoad)]
        case When(condition):
            return [access.buffer for access in all_reads(condition)]
        case Prefetch(buffer):
            return [buffer]
    return []


def _variables(statement: Statement) -> frozenset[Var]:
    """Returns the counters that a statement itself reads, without those inside it."""
    match statement:
        case Store(target, value, _, guard):
            return target.variables.union(value.variables, *(c.slack.variables for c in guard))
        case If(guard):
            return frozenset().union(*(condition.slack.variables for condition in guard))
        case When(value) | Prefetch(_, value) | Let(_, value):
            return value.variables
    return frozenset()


def _symbols(ir: object) -> list[Symbol]:
    """Lists the symbols in some IR, and those from which any of them is computed."""
    return [x for symbol in symbols_in(ir) for x in (symbol, *_symbols(symbol.definition))]


def _pays(loop: For) -> bool:
    """Tells whether a loop has enough code to be worth sharing, and enough work to hide a call."""
    statements = len(loop.statements) + count_unrolled(loop.body)
    return statements >= LEAST_STATEMENTS and count_accesses((loop,)) >= LEAST_ACCESSES


def uses_if_outlined(loop: For) -> NestUses | None:
    """Returns what a loop refers to, or None if it is to stay in its kernel's function."""
    if loop.kind != "serial" or any(map(_needs_its_kernel, loop.statements)) or not _pays(loop):
        return None
    inside = loop.statements
    own = {statement.buffer for statement in inside if isinstance(statement, Allocate)}
    buffers = dict.fromkeys(x for statement in inside for x in _buffers(statement) if x not in own)
    scopes = {buffer.scope for buffer in buffers}
    # Stages hand each other values in scratch. A call would move registers to memory.
    if "scratch" not in scopes or "register" in scopes:
        return None
    counters = frozenset().union(*map(_variables, inside))
    return NestUses(tuple(buffers), counters, tuple(dict.fromkeys(_symbols(loop))))
