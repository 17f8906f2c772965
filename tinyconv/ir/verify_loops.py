"""Verifies the loop IR: scopes, types and calls, but not bounds, which `checked=True` tests."""

from __future__ import annotations

from collections.abc import Mapping
from typing import get_args

from tinyconv.errors import CompilerError
from tinyconv.ir.dtypes import IDENTITY
from tinyconv.ir.expr import (
    Apply,
    Buffer,
    Expr,
    IndirectLoad,
    Load,
    Scope,
    Select,
    Shuffle,
    lane_of,
    subexpressions,
)
from tinyconv.ir.index import Guard, Var
from tinyconv.ir.loops import (
    GRID_KINDS,
    Allocate,
    Await,
    Barrier,
    Body,
    For,
    If,
    Kernel,
    Let,
    LoopKind,
    Prefetch,
    Read,
    Store,
    When,
    While,
)
from tinyconv.ir.module import Call, Module, Slot
from tinyconv.ir.scalar_functions import SCALAR_FUNCTIONS
from tinyconv.ir.verify_steps import check, verify_steps


def verify_module(module: Module) -> None:
    """Checks every kernel and every call, and the numbering of the arguments."""
    kernels = {kernel.name: kernel for kernel in module.kernels}
    for kernel in module.kernels:
        verify_kernel(kernel)
    for call in module.calls:
        verify_call(call, kernels, module.slots)
    verify_steps(module)
    places = [slot.position for slot in module.arguments]
    check(places == list(range(len(places))), "the arguments are not numbered 0, 1, 2 and so on")


def verify_call(call: Call, kernels: Mapping[str, Kernel], slots: Mapping[str, Slot]) -> None:
    """Checks that a call names a kernel, and passes buffers like its parameters."""
    check(call.kernel in kernels, f"there is no kernel {call.kernel}")
    for name in call.arguments:
        check(name in slots, f"there is no value {name!r}")
    passed = [_buffer_type(slots[name].buffer) for name in call.arguments]
    expected = [_buffer_type(buffer) for buffer in kernels[call.kernel].parameters]
    check(passed == expected, f"{call.kernel} is called with the wrong buffers")


def _buffer_type(buffer: Buffer) -> tuple[object, ...]:
    return buffer.shape, buffer.dtype, buffer.storage, buffer.aligned


def verify_kernel(kernel: Kernel) -> None:
    try:
        verify_body(kernel.body, frozenset(kernel.parameters), frozenset())
    except CompilerError as error:
        raise CompilerError(f"{kernel.name}: {error}") from None


def verify_body(body: Body, buffers: frozenset[Buffer], loops: frozenset[Var]) -> None:
    """Checks statements, given the buffers and the loop variables that are in scope."""
    for statement in body:
        match statement:
            case For(var, inner, kind, reduction):
                check(all(var.name != outer.name for outer in loops), f"loop {var} is shadowed")
                check(kind in get_args(LoopKind), f"loop {var} has the unknown kind {kind!r}")
                racing = reduction and kind in ("parallel", *GRID_KINDS)
                check(not racing, f"the steps of {var} would race")
                if kind in ("unrolled", "vector"):  # Its copies would share the size.
                    reads = any(isinstance(step, Read) for step in statement.statements)
                    check(not reads, f"the {kind} loop {var} reads a size")
                verify_body(inner, buffers, loops | {var})
            case If(guard, then, otherwise):
                _verify_guard(guard, loops)
                verify_body(then, buffers, loops)
                verify_body(otherwise, buffers, loops)
            case Read(symbol, value):
                check(value.type == ("int64", 1), f"{symbol} is read from no single int64")
                verify_expr(value, buffers, loops)
            case When(condition, inner) | While(condition, inner):
                check(condition.type == ("bool", 1), "a condition is no single boolean")
                verify_expr(condition, buffers, loops)
                verify_body(inner, buffers, loops)
            case Store(target, value, combine, guard):
                check(combine in (None, *IDENTITY), f"a store combines by {combine!r}")
                check(target.type == value.type, f"a store to {target.buffer.name} is mistyped")
                with_lanes = loops | {lane_of(target.width)} if target.width > 1 else loops
                _verify_guard(guard, with_lanes)
                verify_expr(target, buffers, loops)
                verify_expr(value, buffers, with_lanes)
            case Prefetch(buffer, offset):
                check(buffer in buffers and offset.variables <= loops, "a prefetch is out of scope")
            case Let(symbol, value):
                check(value.variables <= loops, f"{symbol} uses a variable outside its loop")
            case Allocate(buffer):
                check(buffer.scope in get_args(Scope), f"{buffer.name} has an unknown scope")
                buffers |= {buffer}
            case other:
                check(isinstance(other, Barrier | Await), f"{type(other).__name__} is no statement")


def _verify_guard(guard: Guard, loops: frozenset[Var]) -> None:
    for condition in guard:
        check(condition.slack.variables <= loops, "a guard uses a variable outside its loop")


def verify_expr(expr: Expr, buffers: frozenset[Buffer], loops: frozenset[Var]) -> None:
    """Checks that an expression uses only what is in scope, and that its types agree."""
    if stray := expr.variables - loops:
        raise CompilerError(f"{', '.join(sorted(map(str, stray)))} used outside its loop")
    for part in subexpressions(expr):
        match part:
            case Load(buffer, indices) | IndirectLoad(buffer, indices):
                check(buffer in buffers, f"{buffer.name} is used outside its scope")
                check(len(indices) == len(buffer.shape), f"{buffer.name} has another rank")
            case Apply() | Select():
                if isinstance(part, Apply) and part.function not in SCALAR_FUNCTIONS:
                    raise CompilerError(f"there is no function {part.function!r}")
                types = [child.type for child in part.children]
                if isinstance(part, Apply) and part.function == "where":
                    check(types.pop(0) == ("bool", part.lanes), "a condition is no boolean")
                check(len(set(types)) == 1, "operands differ in type")
            case Shuffle(sources, picks):
                check(max(picks) < sum(s.lanes for s in sources), "a shuffle picks a missing lane")
                check(len({s.dtype for s in sources}) == 1, "a shuffle mixes dtypes")
