"""Builds the instructions, basic blocks and loops of an LLVM function, as text.

It does two of an optimizer's jobs on the way, so that LLVM needs few passes of its own:

- Value numbering: an instruction that repeats one which dominates it is not emitted again.
- Loop-invariant code motion: arithmetic goes before every loop that does not change its operands.

function.py extends this with the arithmetic of sizes and indices.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import count, repeat
from typing import Any, NamedTuple, TypeVar

T = TypeVar("T")
Integer = int | str
"""An i64 that is known now, or the name of one that is not."""

LOCAL_NAME = re.compile(r"%[\w.]+")
NEVER_HOISTED = ("load", "phi", "call")
LONGEST_HINT = 200  # LLVM refuses a local name of over 1,024 characters.


class _OpenLoop(NamedTuple):
    """Describes the place just before a loop whose body is being emitted."""

    hoisted: list[str]  # the instructions that have moved there
    scope: list[object]  # that of the function or the branch in which the place lies


class BlockBuilder:
    """Collects the body of one function. A value is its name in the text, such as "%v.12"."""

    def __init__(self) -> None:
        self.allocas: list[str] = []
        self.lines: list[str] = []
        self.block = "entry"  # the label of the current block
        self.sizes: dict[int, Integer] = {}  # dynamic sizes that are arguments, or that `Let` sets
        self.known: dict[object, Any] = {}  # the values that dominate this place, by their keys
        self._scopes: list[list[object]] = [[]]  # those keys, for the function and each open branch
        self._loops: list[_OpenLoop] = []  # from the outermost inward
        self._depths: dict[str, int] = {}  # how many loops are around each value
        self._numbers = count()

    def name(self, hint: str = "v") -> str:
        """Returns a new name for a value or a label, which a number makes unique."""
        return f"{hint[:LONGEST_HINT]}.{next(self._numbers)}"

    def do(self, instruction: str) -> None:
        """Emits an instruction where it stands, as one with an effect must be."""
        self.lines.append(f"  {instruction}")

    def value(self, instruction: str, epoch: object = None) -> str:
        """Returns the result of an instruction, which it emits unless that is known already.

        Only an instruction of the same `epoch` counts as a repeat. A load passes one that changes
        when its memory does. Anything but a load or a call may be hoisted, so it must not trap.
        """
        key = instruction if epoch is None else (instruction, epoch)
        name: str | None = self.known.get(key)
        if name:
            return name
        name = self.known[key] = f"%v.{next(self._numbers)}"
        depth = innermost = len(self._loops)
        if innermost and not instruction.startswith(NEVER_HOISTED):
            depth = max([0, *map(self._depths.get, LOCAL_NAME.findall(instruction), repeat(0))])
        lines, scope = self.lines, self._scopes[-1]
        if depth < innermost:
            lines = self._loops[depth].hoisted
            if self.sizes:  # Dynamic loops lie under branches, whose ends would forget the value.
                scope = self._loops[depth].scope
        else:
            depth = innermost
        self._depths[name] = depth
        lines.append(f"  {name} = {instruction}")
        scope.append(key)
        return name

    def remember(self, key: object, result: T) -> T:
        """Adds the result of several instructions to `known`, until the open branch ends."""
        self.known[key] = result
        self._scopes[-1].append(key)
        return result

    def alloca(self, type_: str, hint: str) -> str:
        """Reserves stack memory in the entry block, on a cache line, and returns its address."""
        name = f"%{self.name(hint)}"
        self.allocas.append(f"  {name} = alloca {type_}, align 64")
        return name

    def start_block(self, label: str) -> None:
        self.lines.append(f"{label}:")
        self.block = label

    @contextmanager
    def branch(self, label: str, then: str) -> Iterator[None]:
        """Opens a block that may not run, and ends it with a jump to the block `then`."""
        self.start_block(label)
        self._scopes.append([])
        yield
        for key in self._scopes.pop():
            del self.known[key]
        self.do(f"br label %{then}")

    def choose(self, holds: str, type_: str, *sides: Callable[[], str]) -> str:
        """Returns the first side's value if `holds`, and else the second's. Only one runs."""
        label = self.name("select")
        self.do(f"br i1 {holds}, label %{label}.then, label %{label}.else")
        incoming = []
        for name, emit_side in zip(("then", "else"), sides, strict=True):
            with self.branch(f"{label}.{name}", f"{label}.end"):
                result = emit_side()
                incoming.append(f"[{result}, %{self.block}]")
        self.start_block(f"{label}.end")
        return self.value(f"phi {type_} {', '.join(incoming)}")

    @contextmanager
    def only_if(self, holds: bool | str) -> Iterator[None]:
        """Runs what is emitted inside only if `holds`, which is an `i1` or is known now."""
        if holds is True:
            yield
            return
        label = self.name("if")
        self.do(f"br i1 {holds or 'false'}, label %{label}.then, label %{label}.end")
        with self.branch(f"{label}.then", f"{label}.end"):
            yield
        self.start_block(f"{label}.end")

    @contextmanager
    def loop(self, hint: str, extent: Integer) -> Iterator[str]:
        """Repeats what is emitted inside `extent` times, at least once, and yields the counter."""
        label = self.name(hint)
        predecessor, start = self.block, len(self.lines)
        self._loops.append(_OpenLoop([], self._scopes[-1]))
        self._depths[f"%{label}"] = len(self._loops)
        self.do(f"br label %{label}.body")
        self.start_block(f"{label}.body")
        self.do(f"%{label} = phi i64 [0, %{predecessor}], [%{label}.next, %{label}.latch]")
        yield f"%{label}"
        self.do(f"br label %{label}.latch")
        self.start_block(f"{label}.latch")
        self.do(f"%{label}.next = add nuw nsw i64 %{label}, 1")
        self.do(f"%{label}.more = icmp ne i64 %{label}.next, {extent}")
        self.do(f"br i1 %{label}.more, label %{label}.body, label %{label}.end")
        self.start_block(f"{label}.end")
        self.lines[start:start] = self._loops.pop().hoisted
