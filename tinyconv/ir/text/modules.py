"""Reads the text of a program in the loop IR, at any stage."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, cast, get_args

from tinyconv.ir.expr import Buffer, lane_of
from tinyconv.ir.expr import Scope as Place
from tinyconv.ir.index import Var
from tinyconv.ir.loops import (
    Allocate,
    Await,
    Barrier,
    Body,
    Call,
    For,
    If,
    Kernel,
    Let,
    LoopId,
    LoopKind,
    Module,
    Prefetch,
    ShapeConstraints,
    Slot,
    Statement,
    Store,
    When,
)
from tinyconv.ir.ops.base import check_fields
from tinyconv.ir.sizes import Size, Symbol, is_dynamic
from tinyconv.ir.text.graphs import combiner, is_word
from tinyconv.ir.text.reading import Scope, alike
from tinyconv.ir.text.syntax import PRIMARY, Line, Term, blaming
from tinyconv.ir.verify import verify_body, verify_call, verify_kernel, verify_module

KINDS = {"range" if kind == "serial" else kind: kind for kind in get_args(LoopKind)}
KERNEL_OPTIONS = (
    "algorithm", "sizes", "shared_bytes", "worker_bytes", "checks_indices", "prefetches"
)  # fmt: skip
DEEPEST = 64  # levels of blocks


def _name(line: Line) -> str:
    token = line.take("name")
    if not all(map(is_word, (name := token.text.removesuffix("'")).split("."))):
        raise token.error("a name is made of ASCII letters, digits and underscores")
    return name


def _buffer(name: str, line: Line, scope: Scope) -> Buffer:
    if not is_word(name):
        raise line.first.error(f"{name!r} cannot name a buffer")
    return scope.type(line).physical(name)


def _options(line: Line, scope: Scope, *known: str) -> dict[str, Any]:
    def option() -> Term:
        name = line.take("name")
        line.expect("=")
        if name.text not in known:
            raise name.error(f"the options here are {', '.join(known)}")
        return name._replace(kind="keyword", parts=[line.term()])

    return scope.keywords(line.several(option, ")"))


def _symbol(size: Any) -> Symbol:
    if not (isinstance(size, Size) and size.symbol):
        raise ValueError(f"{size} is no declared size")
    return size.symbol


def _block(line: Line, scope: Scope) -> Body:
    line.expect(":")
    line.finish(has_block=True)
    if not line.block or line.first.column > 4 * DEEPEST:
        raise line.next.error(f"expected an indented block, at most {DEEPEST} deep")
    return tuple(_statements(line.block, scope))


def _branch(line: Line, later: list[Line], scope: Scope) -> If:
    guard, then = scope.guard(line.term()), _block(line, scope.inside())
    if later and later[-1].skip("elif"):
        return If(guard, then, (_branch(later.pop(), later, scope),))
    if later and later[-1].skip("else"):
        return If(guard, then, _block(later.pop(), scope.inside()))
    return If(guard, then)


def _lane(scope: Scope, width: int) -> list[Var]:
    """What counts the lanes of a vector, unless a loop has its name."""
    return [lane_of(width)] if width > 1 and all(v.name != "lane" for v in scope.variables) else []


def _store(line: Line, scope: Scope) -> Store:
    test = line.term() if line.skip("if") else None
    if test:
        line.expect(":")
    cell, combine, value = line.term(PRIMARY), combiner(line), line.term()
    scope.weigh(value)
    target = scope.access(cell)
    scope = scope.inside(*_lane(scope, target.width))
    return Store(
        target, alike(target, scope.expr(value))[1], combine, scope.guard(test) if test else ()
    )


def _allocation(line: Line, scope: Scope) -> Allocate:
    name = _name(line)
    line.expect("=")
    place = line.take("name").text
    line.expect("(")
    buffer = replace(_buffer(name, line, scope), scope=cast(Place, place))
    options = _options(line, scope, "fill", "skew", "offset", "swizzled") if line.skip(",") else {}
    line.expect(")")
    if name in scope.buffers:
        raise line.first.error(f"there is a buffer {name} already")
    buffer = replace(
        buffer, skew=options.pop("skew", None), swizzled=options.pop("swizzled", False)
    )
    scope.buffers[name] = check_fields(buffer)
    return check_fields(Allocate(buffer, **options))


def _simple(line: Line, scope: Scope) -> Statement:
    """A statement with no block."""
    match [token.text for token in line.tokens[:4]]:
        case [_, "=", "scratch" | "register" | "shared" | "private" | "fragment", "("]:
            return _allocation(line, scope)
        case [_, "=", *_]:
            symbol = _symbol(scope.size(line.term(PRIMARY)))
            line.expect("=")
            return Let(symbol, scope.index(line.term()))
        case ["if", *_] | [_, "[", *_]:
            return _store(line, scope)
    match line.term():
        case Term("call", "barrier", _, _, []):
            return Barrier()
        case Term("call", "await_copies", _, _, [pending]):
            return Await(int(scope.size(pending, 0)))
        case Term("call", "prefetch", _, _, [buffer, at, *more]) if buffer.text in scope.buffers:
            return Prefetch(scope.buffers[buffer.text], scope.index(at), bool(more))
    raise line.first.error("expected a loop, a branch, a buffer or a store")


def _lane_of_next_store(lines: Sequence[Line], scope: Scope) -> list[Var]:
    """A `let` may test the lanes of the vector that the statement after it stores."""
    store = next((line for line in lines if line.first.text != "let"), None)
    words = [token.text for token in store.tokens] if store else []
    target = words[: next((n for n, word in enumerate(words) if word in ("=", "+=")), 0)]
    return _lane(scope, int(target[target.index(":+") + 1])) if ":+" in target else []


def _statements(lines: Sequence[Line], scope: Scope) -> Iterator[Statement]:
    later = [*reversed(lines)]
    while later:
        with blaming((line := later.pop()).first):
            lanes = _lane_of_next_store(later[::-1], scope) if line.first.text == "let" else []
            if replace(scope, variables=(*scope.variables, *lanes)).declare(line):
                continue
            if line.skip("pass"):
                line.finish()
            elif line.skip("for"):
                name = _name(line)
                line.expect("in")
                steps = line.term(PRIMARY)
                if steps.kind != "call" or steps.text not in KINDS or len(steps.parts) != 1:
                    raise steps.error(f"expected a count in one of: {', '.join(KINDS)}")
                var, reducing = Var(name, scope.size(steps.parts[0], 1)), line.skip("reducing")
                if is_dynamic(var.extent) and steps.text in ("unrolled", "vector"):
                    raise steps.error("such a loop needs a fixed count")
                stage, _, own_name = name.rpartition(".")
                loop = For(var, (), KINDS[steps.text], reducing, LoopId(stage, own_name))
                verify_body((loop,), frozenset(), frozenset(scope.variables))
                yield replace(loop, body=_block(line, scope.inside(var)))
            elif line.tokens[-2].text == ":" and line.skip("if"):
                yield _branch(line, later, scope)
            elif line.tokens[-2].text == ":" and line.skip("when"):
                yield When(scope.access(line.term(PRIMARY)), _block(line, scope.inside()))
            else:
                statement = _simple(line, scope)
                line.finish()
                verify_body(
                    (statement,), frozenset(scope.buffers.values()), frozenset(scope.variables)
                )
                yield statement


def _kernel(name: str, line: Line, scope: Scope) -> Kernel:
    def parameter() -> Buffer:
        own = _name(line)
        line.expect(":")
        return _buffer(own, line, scope)

    kernel = Kernel(name, tuple(line.several(parameter, ")")), ())
    scope.buffers = {buffer.name: buffer for buffer in kernel.parameters}
    if len(scope.buffers) < len(kernel.parameters) or not kernel.parameters:
        raise line.first.error("a kernel needs parameters, each with a name of its own")
    line.expect(")")
    line.expect(":")
    line.finish(has_block=True)
    lines = list(line.block)
    while lines:
        with blaming((head := lines[0]).first):
            if head.skip("with"):
                given = _options(head, scope, *KERNEL_OPTIONS)
                sizes = tuple(map(_symbol, given.pop("sizes", ())))
                kernel = check_fields(replace(kernel, sizes=sizes, **given))
            elif head.skip("forks", "if"):
                kernel = replace(kernel, forks_if=scope.guard(head.term()))
            elif head.sees("Plan", "("):
                kernel = replace(kernel, plans=(*kernel.plans, scope.value(head.term())))
            elif head.sees("let") or not scope.declare(head):
                break
            lines.pop(0).finish()
    kernel = replace(kernel, body=tuple(_statements(lines, scope)))
    verify_kernel(kernel)
    return kernel


def _main(lines: Sequence[Line], scope: Scope, kernels: dict[str, Kernel]) -> Module:
    slots, calls, shape_constraints, totals = (
        dict[str, Slot](),
        list[Call](),
        ShapeConstraints(),
        dict[str, Any](),
    )
    for line in lines:

        def names(line: Line = line) -> tuple[str, ...]:
            return tuple(line.several(lambda: line.take("value").text, ")"))

        with blaming(line.first):
            if line.skip("given"):
                given = (_symbol(scope.size(term)) for term in line.several(line.term))
                shape_constraints = replace(shape_constraints, sizes=tuple(given))
            elif line.skip("assert"):
                constraints = (condition.slack.constant for condition in scope.guard(line.term()))
                shape_constraints = replace(
                    shape_constraints, constraints=(*shape_constraints.constraints, *constraints)
                )
            elif line.skip("with"):
                totals = _options(line, scope, "weight_bytes", "value_bytes")
            elif line.tokens[1].text == ":":
                name = line.take("value").text
                line.expect(":")
                buffer = _buffer("value", line, scope)
                line.expect("=")
                place = line.term()
                if place.text not in ("argument", "weights", "arena") or name in slots:
                    raise place.error("a value is declared once, in argument, weights or arena")
                (position,) = [scope.size(part, 0) for part in place.parts] or [0]
                slots[name] = Slot(buffer, cast(Any, place.text), position)
            else:
                results = names()
                line.expect("=")
                kernel = _name(line)
                line.expect("(")
                operands = names()
                line.expect(")")
                layers = names() if line.skip("for") else ()
                calls.append(Call(kernel, operands + results, layers, len(results)))
                verify_call(calls[-1], kernels, slots)
            line.finish()
    return Module(
        tuple(kernels.values()), tuple(calls), slots, shape_constraints=shape_constraints, **totals
    )


def read_module(lines: Sequence[Line]) -> Module:
    scope, kernels = Scope(), dict[str, Kernel]()
    for line in lines:
        with blaming(line.first):
            if scope.declare(line):
                continue
            line.expect("def")
            name = _name(line)
            line.expect("(")
            if name in kernels or not is_word(name):
                raise line.first.error(f"{name!r} cannot name another kernel")
            if name != "main":
                kernels[name] = _kernel(name, line, scope.inside())
                continue
            line.expect(")")
            line.expect(":")
            line.finish(has_block=True)
            if line is not lines[-1]:
                raise line.first.error("main must come last")
            verify_module(module := _main(line.block, scope, kernels))
            return module
    raise lines[-1].first.error("a program ends with `def main():`")
