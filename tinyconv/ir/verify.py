"""Verifies both IRs between passes, so that broken IR is blamed on the pass that made it.

Each function raises `CompilerError` at the first fault. They check names, scopes and types, and
do not check that indices are in bounds.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import get_args

from tinyconv.errors import CompilerError, GraphError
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
from tinyconv.ir.graph import Network, Node
from tinyconv.ir.index import Guard, Var
from tinyconv.ir.loops import (
    GRID_KINDS,
    Allocate,
    Await,
    Barrier,
    Body,
    Call,
    For,
    If,
    Kernel,
    Let,
    LoopKind,
    Module,
    Prefetch,
    Slot,
    Store,
    When,
)
from tinyconv.ir.scalar_functions import SCALAR_FUNCTIONS


def _check(condition: object, problem: str) -> None:
    if not condition:
        raise CompilerError(problem)


def verify(ir: Network | Module) -> None:
    if isinstance(ir, Network):
        verify_network(ir)
    else:
        verify_module(ir)


def verify_network(network: Network) -> None:
    """Checks that each value is defined once, before its uses, and has its op's type."""
    defined: dict[str, Node] = {}
    places = {node.name: place for place, node in enumerate(network.nodes)}
    for node in network.nodes:
        _check(node.name not in defined, f"{node.name!r} is defined twice")
        for name in node.inputs:
            _check(name in defined, f"{node.name!r} reads {name!r} before it is defined")
            kernel = defined[name].kernel
            is_earlier = places.get(kernel or name, 0) < places.get(node.kernel or node.name, 0)
            # Only a fused reduction or a fused tile stores more than its last node.
            may_be_stored = kernel in network.row_kernels or defined[name].banded
            visible = kernel in (None, name, node.kernel) or (may_be_stored and is_earlier)
            _check(visible, f"{node.name!r} reads {name!r}, which stays inside another kernel")
        try:
            inferred = node.op.checked_type(*(defined[name].type for name in node.inputs))
        except GraphError as error:
            raise CompilerError(f"{node.name!r}: {error}") from error
        if (inferred.shape, inferred.dtype) != (node.type.shape, node.type.dtype):
            raise CompilerError(f"{node.name!r} is typed {node.type} but computes {inferred}")
        order = sorted(node.type.layout.order)
        _check(order == list(range(len(inferred.shape))), f"{node.name!r} has a bad layout")
        defined[node.name] = node
    for output in network.outputs:
        _check(output.value in defined, f"output {output.name!r} has no value")


def verify_module(module: Module) -> None:
    """Checks every kernel and every call, and the numbering of the arguments."""
    kernels = {kernel.name: kernel for kernel in module.kernels}
    for kernel in module.kernels:
        verify_kernel(kernel)
    for call in module.calls:
        verify_call(call, kernels, module.slots)
    places = [slot.position for slot in module.arguments]
    _check(places == list(range(len(places))), "the arguments are not numbered 0, 1, 2 and so on")


def verify_call(call: Call, kernels: Mapping[str, Kernel], slots: Mapping[str, Slot]) -> None:
    """Checks that a call names a kernel, and passes buffers like its parameters."""
    _check(call.kernel in kernels, f"there is no kernel {call.kernel}")
    for name in call.arguments:
        _check(name in slots, f"there is no value {name!r}")
    passed = [_buffer_type(slots[name].buffer) for name in call.arguments]
    expected = [_buffer_type(buffer) for buffer in kernels[call.kernel].parameters]
    _check(passed == expected, f"{call.kernel} is called with the wrong buffers")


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
                _check(all(var.name != outer.name for outer in loops), f"loop {var} is shadowed")
                _check(kind in get_args(LoopKind), f"loop {var} has the unknown kind {kind!r}")
                racing = reduction and kind in ("parallel", *GRID_KINDS)
                _check(not racing, f"the steps of {var} would race")
                verify_body(inner, buffers, loops | {var})
            case If(guard, then, otherwise):
                _verify_guard(guard, loops)
                verify_body(then, buffers, loops)
                verify_body(otherwise, buffers, loops)
            case When(flag, inner):
                _check(flag.type == ("bool", 1), f"{flag.buffer.name} is no single boolean")
                verify_expr(flag, buffers, loops)
                verify_body(inner, buffers, loops)
            case Store(target, value, combine, guard):
                _check(combine in (None, *IDENTITY), f"a store combines by {combine!r}")
                _check(target.type == value.type, f"a store to {target.buffer.name} is mistyped")
                with_lanes = loops | {lane_of(target.width)} if target.width > 1 else loops
                _verify_guard(guard, with_lanes)
                verify_expr(target, buffers, loops)
                verify_expr(value, buffers, with_lanes)
            case Prefetch(buffer, offset):
                _check(
                    buffer in buffers and offset.variables <= loops, "a prefetch is out of scope"
                )
            case Let(symbol, value):
                _check(value.variables <= loops, f"{symbol} uses a variable outside its loop")
            case Allocate(buffer):
                _check(buffer.scope in get_args(Scope), f"{buffer.name} has an unknown scope")
                buffers |= {buffer}
            case other:
                _check(
                    isinstance(other, Barrier | Await), f"{type(other).__name__} is no statement"
                )


def _verify_guard(guard: Guard, loops: frozenset[Var]) -> None:
    for condition in guard:
        _check(condition.slack.variables <= loops, "a guard uses a variable outside its loop")


def verify_expr(expr: Expr, buffers: frozenset[Buffer], loops: frozenset[Var]) -> None:
    """Checks that an expression uses only what is in scope, and that its types agree."""
    if stray := expr.variables - loops:
        raise CompilerError(f"{', '.join(sorted(map(str, stray)))} used outside its loop")
    for part in subexpressions(expr):
        match part:
            case Load(buffer, indices) | IndirectLoad(buffer, indices):
                _check(buffer in buffers, f"{buffer.name} is used outside its scope")
                _check(len(indices) == len(buffer.shape), f"{buffer.name} has another rank")
            case Apply() | Select():
                if isinstance(part, Apply) and part.function not in SCALAR_FUNCTIONS:
                    raise CompilerError(f"there is no function {part.function!r}")
                types = [child.type for child in part.children]
                if isinstance(part, Apply) and part.function == "where":
                    _check(types.pop(0) == ("bool", part.lanes), "a condition is no boolean")
                _check(len(set(types)) == 1, "operands differ in type")
            case Shuffle(sources, picks):
                _check(max(picks) < sum(s.lanes for s in sources), "a shuffle picks a missing lane")
                _check(len({s.dtype for s in sources}) == 1, "a shuffle mixes dtypes")
