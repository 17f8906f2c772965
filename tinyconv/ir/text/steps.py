"""Reads the function `main` of a module's text: its slots, and then its steps.

    def main():
        %n: i64[] = argument[0]
        %y: f32[rows] = argument[1] in heap[0]
        rows = read(%n), 'it is negative'
        if rows > 0:
            %y = fill_0()

Each step is verified as soon as it is read, so that an error points at its line.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any, cast

from tinyconv.ir.loops import Kernel
from tinyconv.ir.module import (
    Branch,
    Call,
    Check,
    Copy,
    Module,
    ModuleStep,
    ReadSize,
    Repeat,
    SetSizes,
    ShapeConstraints,
    Slot,
    Space,
    StepList,
)
from tinyconv.ir.sizes import Symbol, is_dynamic
from tinyconv.ir.text.reading import Namespace
from tinyconv.ir.text.statements import (
    as_symbol,
    block_of,
    read_buffer,
    read_message,
    read_name,
    read_options,
)
from tinyconv.ir.text.syntax import PRIMARY, Line, Term, blaming
from tinyconv.ir.verify_loops import verify_call
from tinyconv.ir.verify_steps import Names, StepVerifier

MOST_BLOCKS = 1 << 20  # of the heap


class MainReader:
    """Reads the block of `main`, and puts the module together."""

    def __init__(self, names: Namespace, kernels: Mapping[str, Kernel]) -> None:
        self.names, self.kernels = names, kernels
        self.given: tuple[Symbol, ...] = ()
        self.constraints: list[int] = []
        self.byte_counts: dict[str, Any] = {}
        self.slots: dict[str, Slot] = {}

    def read(self, lines: Sequence[Line]) -> Module:
        step_lines = []
        for line in lines:
            with blaming(line.first):
                if not self._declare(line):
                    step_lines.append(line)
        self.verifier = StepVerifier(self.kernels, self.slots, self.given)
        return Module(
            tuple(self.kernels.values()),
            self._steps(step_lines, self.verifier.given),
            self.slots,
            shape_constraints=ShapeConstraints(self.given, tuple(self.constraints)),
            **self.byte_counts,
        )

    def _declare(self, line: Line) -> bool:
        """Reads the line unless it is a step, and tells whether it did."""
        if _assigns_sizes(line):
            return False
        if line.skip("given"):
            self.given = self._symbols(line)
        elif line.skip("assert"):
            self.constraints += [test.slack.constant for test in self.names.guard(line.term())]
        elif line.skip("with"):
            self.byte_counts = read_options(line, self.names, ("weight_bytes", "value_bytes"))
        elif line.first.kind == "value" and line.tokens[1].text == ":":
            self._slot(line)
        else:
            return False
        line.finish()
        return True

    def _symbols(self, line: Line) -> tuple[Symbol, ...]:
        return tuple(as_symbol(self.names.size(term)) for term in line.several(line.term))

    def _slot(self, line: Line) -> None:
        """Reads `%name: TYPE = SPACE[POSITION]`, where only the heap needs its position.

        An output of a late size is `argument[POSITION] in heap[BLOCK]`.
        """
        name = line.take("value").text
        line.expect(":")
        buffer = read_buffer("value", line, self.names)
        line.expect("=")
        place = line.term(PRIMARY)
        if place.text not in ("argument", "weights", "arena", "heap") or name in self.slots:
            raise place.error("a value is declared once, in argument, weights, arena or heap")
        position, block = 0, None
        if place.text == "heap":
            block = self._block(place)
        elif place.parts:
            (position,) = [self.names.size(part, least=0) for part in place.parts]
        if place.text == "argument" and line.skip("in"):
            block = self._block(line.term(PRIMARY))
        self.slots[name] = Slot(buffer, cast(Space, place.text), position, block=block)

    def _block(self, place: Term) -> int:
        if (place.kind, place.text, len(place.parts)) == ("subscript", "heap", 1):
            number = self.names.size(place.parts[0], least=0)
            if not is_dynamic(number) and number < MOST_BLOCKS:
                return number
        raise place.error("expected a block of the heap, such as heap[0]")

    def _steps(self, lines: Sequence[Line], known: Names) -> StepList:
        """Reads a block of steps, before which the sizes `known` are set."""
        steps, remaining = [], deque(lines)
        while remaining:
            line = remaining.popleft()
            with blaming(line.first):
                if _assigns_sizes(line) or not line.skip("pass"):
                    steps.append(self._step(line, remaining, known))
                    known = self.verifier.after(steps[-1], known)
                line.finish(has_block=line.first.text in ("if", "while"))
        return tuple(steps)

    def _step(self, line: Line, remaining: deque[Line], known: Names) -> ModuleStep:
        """Reads one step. A branch takes its `else` from `remaining`."""
        if _assigns_sizes(line):
            return self._assignment(line)
        if line.skip("if"):
            test, then = self._test(line, known), self._steps(block_of(line), known)
            if remaining and remaining[0].skip("else"):
                return Branch(test, then, self._steps(block_of(remaining.popleft()), known))
            return Branch(test, then)
        if line.skip("while"):
            return Repeat(self._test(line, known), self._steps(block_of(line), known))
        if line.skip("check"):
            slack = self._slack(line)
            line.expect(",")
            return Check(slack, read_message(line, self.names))
        if line.skip("copy"):
            return self._copy(line)
        if line.first.kind != "value":
            raise line.unexpected("a call, a copy, a check, sizes to set, `if` or `while`")
        call = _read_call(line)
        verify_call(call, self.kernels, self.slots)
        return call

    def _test(self, line: Line, known: Names) -> int:
        """Reads the comparison of an `if` or a `while`, as a size that is positive if it holds."""
        test = self._slack(line) + 1
        self.verifier.after(Branch(test, ()), known)
        return test

    def _slack(self, line: Line) -> int:
        """Reads one comparison of sizes, and returns what it requires not to be negative."""
        term = line.term()
        conditions = self.names.guard(term)
        if len(conditions) > 1:
            raise term.error("expected one comparison of sizes")
        return conditions[0].slack.constant

    def _assignment(self, line: Line) -> ReadSize | SetSizes:
        """Reads `SIZES = VALUES`, or `SIZE = read(%VALUE) [, MESSAGE]`."""
        symbols = self._symbols(line)
        line.expect("=")
        if len(symbols) > 1 or not line.skip("read", "("):
            return SetSizes(symbols, tuple(map(self.names.size, line.several(line.term))))
        source = line.take("value").text
        line.expect(")")
        return ReadSize(
            symbols[0], source, read_message(line, self.names) if line.skip(",") else ""
        )

    def _copy(self, line: Line) -> Copy:
        """Reads the rest of `copy SIZE bytes from %SOURCE[OFFSET] to %TARGET[OFFSET]`."""

        def read_place(word: str) -> tuple[str, int]:
            line.expect(word)
            name = line.take("value").text
            if not line.skip("["):
                return name, 0
            offset = self.names.size(line.term(), least=0)
            line.expect("]")
            return name, offset

        size = self.names.size(line.term(), least=0)
        line.expect("bytes")
        (source, start), (target, to) = read_place("from"), read_place("to")
        return Copy(target, source, size, to, start)


def _assigns_sizes(line: Line) -> bool:
    """Tells an assignment from a statement that starts with a word, which a size may be named."""
    return line.first.kind in ("name", "quoted") and line.tokens[1].text in ("=", ",")


def _read_call(line: Line) -> Call:
    """Reads `RESULTS = KERNEL(OPERANDS) [for LAYERS]`."""

    def read_references() -> tuple[str, ...]:
        return tuple(line.several(lambda: line.take("value").text, ")"))

    results = read_references()
    line.expect("=")
    kernel = read_name(line)
    line.expect("(")
    operands = read_references()
    line.expect(")")
    layers = read_references() if line.skip("for") else ()
    return Call(kernel, operands + results, layers, len(results))
