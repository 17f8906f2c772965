"""Reads the text of a module in the loop IR, at any stage. It is the inverse of `printing`.

    def double(x: f32[8], y: f32[8]):
        for i in range(8):
            y[i] = x[i] * 2.0
    def main():
        %x: f32[8] = argument[0]
        %y: f32[8] = argument[1]
        %y = double(%x)

This is a recursive-descent parser over the `Line`s of `syntax`. A `Namespace` holds the sizes,
counters and buffers in scope, and reads the expressions. Each statement is verified as soon as it
is read, so that an error points at its line. steps.py reads `main`.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import cast, get_args

from tinyconv.ir.expr import Buffer, Expr, Scope, lane_of
from tinyconv.ir.index import Var
from tinyconv.ir.loops import (
    Allocate,
    Await,
    Barrier,
    Body,
    For,
    If,
    Kernel,
    Let,
    LoopId,
    LoopKind,
    Prefetch,
    Read,
    Statement,
    Store,
    When,
    While,
)
from tinyconv.ir.module import Module
from tinyconv.ir.ops.field_checks import check_fields
from tinyconv.ir.sizes import is_dynamic, size_hint
from tinyconv.ir.text.graphs import read_combiner
from tinyconv.ir.text.reading import Namespace, alike
from tinyconv.ir.text.statements import (
    as_symbol,
    block_of,
    is_word,
    read_buffer,
    read_name,
    read_options,
)
from tinyconv.ir.text.steps import MainReader
from tinyconv.ir.text.syntax import PRIMARY, Line, Term, blaming
from tinyconv.ir.verify_loops import verify_body, verify_kernel, verify_module

LOOP_KINDS = {"range" if kind == "serial" else kind: kind for kind in get_args(LoopKind)}
KERNEL_OPTIONS = (
    "algorithm", "sizes", "shared_bytes", "worker_bytes", "checks_indices", "prefetches"
)  # fmt: skip
BUFFER_OPTIONS = ("fill", "padded_axis", "offset", "swizzled")


def read_module(lines: Sequence[Line]) -> Module:
    """Reads the top-level statements: declarations of sizes, kernels, and last of all `main`."""
    names = Namespace()
    kernels: dict[str, Kernel] = {}
    for line in lines:
        with blaming(line.first):
            if names.declare(line):
                continue
            line.expect("def")
            name = read_name(line)
            line.expect("(")
            if name in kernels or not is_word(name):
                raise line.first.error(f"{name!r} cannot name another kernel")
            if name != "main":
                kernels[name] = _read_kernel(name, line, names.inside())
                continue
            _finish_signature(line)
            if line is not lines[-1]:
                raise line.first.error("main must come last")
            module = MainReader(names, kernels).read(line.block)
            verify_module(module)
            return module
    raise lines[-1].first.error("a program ends with `def main():`")


def _finish_signature(line: Line) -> None:
    line.expect(")")
    line.expect(":")
    line.finish(has_block=True)


# Kernels.


def _read_kernel(name: str, line: Line, names: Namespace) -> Kernel:
    """Reads a kernel, from just after the opening bracket of its `def`."""

    def read_parameter() -> Buffer:
        parameter = read_name(line)
        line.expect(":")
        return read_buffer(parameter, line, names)

    kernel = Kernel(name, tuple(line.several(read_parameter, ")")), ())
    names.buffers = {buffer.name: buffer for buffer in kernel.parameters}
    if len(names.buffers) < len(kernel.parameters) or not kernel.parameters:
        raise line.first.error("a kernel needs parameters, each with a name of its own")
    _finish_signature(line)

    # Its options, plans and declarations of sizes come before its first statement.
    lines = deque(line.block)
    while lines:
        head = lines[0]
        with blaming(head.first):
            if head.skip("with"):
                options = read_options(head, names, KERNEL_OPTIONS)
                sizes = tuple(map(as_symbol, options.pop("sizes", ())))
                kernel = check_fields(replace(kernel, sizes=sizes, **options))
            elif head.skip("forks", "if"):
                kernel = replace(kernel, forks_if=names.guard(head.term()))
            elif head.sees("Plan", "("):
                kernel = replace(kernel, plans=(*kernel.plans, names.value(head.term())))
            elif head.sees("let") or not names.declare(head):
                break
            lines.popleft().finish()
    kernel = kernel.with_body(tuple(_read_statements(lines, names)))
    verify_kernel(kernel)
    return kernel


def _read_statements(lines: Iterable[Line], names: Namespace) -> Iterator[Statement]:
    """Yields the statements of one block."""
    remaining = deque(lines)
    while remaining:
        line = remaining.popleft()
        with blaming(line.first):
            lanes = _lane_of_next_store(remaining, names) if line.first.text == "let" else []
            # The copy shares its tables with `names`, so the declaration holds there too.
            if replace(names, variables=(*names.variables, *lanes)).declare(line):
                continue
            if line.skip("pass"):
                line.finish()
            elif line.skip("for"):
                yield _read_loop(line, names)
            elif _opens_block(line) and line.skip("if"):
                yield _read_branch(line, remaining, names)
            elif _opens_block(line) and line.skip("when"):
                condition, often = _read_value(line.term(PRIMARY), names), line.skip("often")
                yield When(condition, _read_block(line, names.inside()), often)
            elif _opens_block(line) and line.skip("while"):
                yield _read_while(line, names)
            else:
                statement = _read_simple_statement(line, names)
                line.finish()
                buffers = frozenset(names.buffers.values())
                verify_body((statement,), buffers, frozenset(names.variables))
                yield statement


def _read_value(term: Term, names: Namespace) -> Expr:
    names.weigh(term)  # This refuses a value that is too large.
    return names.expr(term)


def _opens_block(line: Line) -> bool:
    """Says whether a line ends in a colon. Its very last token only marks the end."""
    return line.tokens[-2].text == ":"


def _read_block(line: Line, names: Namespace) -> Body:
    """Reads the colon that ends a line, and the statements that are indented under it."""
    return tuple(_read_statements(block_of(line), names))


def _read_loop(line: Line, names: Namespace) -> For:
    """Reads `NAME in KIND(COUNT) [reducing]:` and its block, after the word `for`."""
    name = read_name(line)
    line.expect("in")
    steps = line.term(PRIMARY)
    if steps.kind != "call" or steps.text not in LOOP_KINDS or len(steps.parts) != 1:
        raise steps.error(f"expected a count in one of: {', '.join(LOOP_KINDS)}")
    var = Var(name, names.size(steps.parts[0], least=1))
    is_reduction = line.skip("reducing")
    if is_dynamic(var.extent) and steps.text in ("unrolled", "vector"):
        raise steps.error("such a loop needs a fixed count")
    stage, _, name_in_stage = name.rpartition(".")  # The text spells an identity as `stage.name`.
    loop = For(var, (), LOOP_KINDS[steps.text], is_reduction, LoopId(stage, name_in_stage))
    verify_body((loop,), frozenset(), frozenset(names.variables))
    return loop.around(_read_block(line, names.inside(var)))


def _read_while(line: Line, names: Namespace) -> While:
    """Reads `CONDITION [about COUNT times]:` and its block, after the word `while`."""
    condition, typical = _read_value(line.term(PRIMARY), names), None
    if line.skip("about"):
        typical = size_hint(names.size(line.term(PRIMARY), least=0))
        line.expect("times")
    return While(condition, _read_block(line, names.inside()), typical)


def _read_branch(line: Line, remaining: deque[Line], names: Namespace) -> If:
    """Reads a branch after its `if` or `elif`, and takes its other arms from `remaining`."""
    guard = names.guard(line.term())
    then = _read_block(line, names.inside())
    if remaining and remaining[0].skip("elif"):
        return If(guard, then, (_read_branch(remaining.popleft(), remaining, names),))
    if remaining and remaining[0].skip("else"):
        return If(guard, then, _read_block(remaining.popleft(), names.inside()))
    return If(guard, then)


def _read_simple_statement(line: Line, names: Namespace) -> Statement:
    """Reads a statement that has no block. Its first few tokens say which kind it is."""
    match [token.text for token in line.tokens[:4]]:
        case [_, "=", "scratch" | "register" | "shared" | "private" | "fragment", "("]:
            return _read_allocation(line, names)
        case [_, "=", *_]:
            symbol = as_symbol(names.size(line.term(PRIMARY)))
            line.expect("=")
            match term := line.term():
                case Term(kind="call", text="read" | "checked_read", parts=[value]):
                    return Read(symbol, _read_value(value, names), term.text == "checked_read")
            return Let(symbol, names.index(term))
        case ["if", *_] | [_, "[", *_]:
            return _read_store(line, names)
    match line.term():
        case Term(kind="call", text="barrier", parts=[]):
            return Barrier()
        case Term(kind="call", text="await_copies", parts=[pending]):
            return Await(int(names.size(pending, least=0)))
        case Term(kind="call", text="prefetch", parts=[buffer, offset, *flags]):
            if buffer.text in names.buffers:
                return Prefetch(names.buffers[buffer.text], names.index(offset), bool(flags))
    raise line.first.error("expected a loop, a branch, a buffer or a store")


def _read_allocation(line: Line, names: Namespace) -> Allocate:
    """Reads `NAME = SCOPE(TYPE, OPTIONS)`, and adds the buffer to `names`."""
    name = read_name(line)
    line.expect("=")
    scope = cast(Scope, line.take("name").text)
    line.expect("(")
    buffer = read_buffer(name, line, names)
    options = read_options(line, names, BUFFER_OPTIONS) if line.skip(",") else {}
    line.expect(")")
    padded_axis, swizzled = options.pop("padded_axis", None), options.pop("swizzled", False)
    buffer = replace(buffer, scope=scope, padded_axis=padded_axis, swizzled=swizzled)
    # Where `peel` has written out a loop's steps, each declares the same buffer anew.
    if names.buffers.get(name, buffer) != buffer:
        raise line.first.error(f"there is a buffer {name} already")
    names.buffers[name] = check_fields(buffer)
    return check_fields(Allocate(buffer, **options))


def _read_store(line: Line, names: Namespace) -> Store:
    """Reads `[if GUARD:] TARGET = VALUE`, or the same with `+=`, `*=` or `max=`."""
    guard_term = None
    if line.skip("if"):
        guard_term = line.term()
        line.expect(":")
    target_term = line.term(PRIMARY)
    combine = read_combiner(line)
    value_term = line.term()
    names.weigh(value_term)  # This refuses a value that is too large.
    target = names.access(target_term)
    names = names.inside(*_lane_variable(names, target.width))
    _, value = alike(target, names.expr(value_term))
    return Store(target, value, combine, names.guard(guard_term) if guard_term else ())


def _lane_variable(names: Namespace, width: int) -> list[Var]:
    """Returns the variable `lane` of a store so wide. A scalar has none, and a loop can hide it."""
    is_hidden = any(var.name == "lane" for var in names.variables)
    return [lane_of(width)] if width > 1 and not is_hidden else []


def _lane_of_next_store(lines: Iterable[Line], names: Namespace) -> list[Var]:
    """Looks ahead for the variable `lane` of the next statement, which a `let` may already test."""
    statement = next((line for line in lines if line.first.text != "let"), None)
    words = [token.text for token in statement.tokens] if statement else []
    assignment = next((place for place, word in enumerate(words) if word in ("=", "+=", "*=")), 0)
    target = words[:assignment]
    if ":+" not in target:
        return []
    return _lane_variable(names, width=int(target[target.index(":+") + 1]))
