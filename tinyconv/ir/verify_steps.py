"""Verifies the steps of a module: above all, that each late size is set before it is used."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

from tinyconv.errors import CompilerError
from tinyconv.ir.binding import symbols_in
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
    Slot,
    slots_of,
)
from tinyconv.ir.sizes import Symbol

Names = frozenset[str]


def check(condition: object, problem: str) -> None:
    if not condition:
        raise CompilerError(problem)


def _is_plain(symbol: Symbol) -> bool:
    """Tells whether a symbol claims no range or definition, which nothing would enforce."""
    return symbol == Symbol(symbol.name, symbol.typical)


def _needed(ir: object) -> Names:
    """Names the sizes that must be set for those in `ir` to have values."""
    pending, seen = symbols_in(ir), set[Symbol]()
    while pending:  # Definitions share their symbols, so each is visited only once.
        if (symbol := pending.pop()) not in seen:
            seen.add(symbol)
            pending += symbols_in(symbol.definition)
    return frozenset(symbol.name for symbol in seen if symbol.definition is None)


def _check_set(ir: object, known: Names) -> None:
    for name in sorted(_needed(ir) - known):
        raise CompilerError(f"the size {Symbol(name)} may be used before it is set")


class StepVerifier:
    """Checks steps in order. `known` names the sizes that are certainly set by a step."""

    def __init__(
        self, kernels: Mapping[str, Kernel], slots: Mapping[str, Slot], given: Iterable[Symbol]
    ) -> None:
        self.kernels, self.slots = kernels, slots
        self.given = frozenset(symbol.name for symbol in given)

    def after_all(self, steps: Iterable[ModuleStep], known: Names) -> Names:
        for step in steps:
            known = self.after(step, known)
        return known

    def after(self, step: ModuleStep, known: Names) -> Names:
        """Checks a step, and returns the sizes that are certainly set after it."""
        for name in slots_of(step):
            check(name in self.slots, f"there is no value {name!r}")
        match step:
            case Call(name, arguments):
                kernel = self.kernels[name]
                buffers = tuple(self.slots[argument].buffer for argument in arguments)
                sizes = tuple(symbol.size for symbol in kernel.sizes)
                _check_set((buffers, sizes, kernel.shared_bytes, kernel.worker_bytes), known)
            case Copy(_, source, size, to, start):
                _check_set((self.slots[source].buffer, size, to, start), known)
            case ReadSize(symbol, source):
                buffer = self.slots[source].buffer
                is_scalar = not buffer.shape and buffer.dtype in ("bool", "int64")
                check(is_scalar and not buffer.storage, f"{source!r} is no bool[] or i64[]")
                return self._with([symbol], known)
            case SetSizes(symbols, values):
                is_one_each = len({symbol.name for symbol in symbols}) == len(values)
                check(is_one_each and len(symbols) == len(values), "each size takes one value")
                _check_set(values, known)
                return self._with(symbols, known)
            case Check(slack):
                _check_set(slack, known)
            case Branch(test, then, otherwise):
                _check_set(test, known)
                return self.after_all(then, known) & self.after_all(otherwise, known)
            case Repeat(test, body):
                _check_set(test, known)
                self.after_all(body, known)
            case _:
                raise CompilerError(f"{type(step).__name__} is no step")
        return known

    def _with(self, symbols: Sequence[Symbol], known: Names) -> Names:
        for symbol in symbols:
            check(symbol.name not in self.given, f"the call gives {symbol}, so no step can set it")
            check(_is_plain(symbol), f"a step sets {symbol}, so it can declare only its hint")
        return known.union(symbol.name for symbol in symbols)


def verify_steps(module: Module) -> None:
    """Checks a module's steps, and that only its heap depends on the sizes that they set."""
    for name, slot in module.slots.items():
        may_have_block = slot.space in ("heap", "argument") and not module.is_straight
        has_place = slot.space != "heap" if slot.block is None else may_have_block
        check(has_place, f"{name!r} is on a heap, which only a program with late sizes has")
    if module.is_straight:
        return
    kernels = {kernel.name: kernel for kernel in module.kernels}
    verifier = StepVerifier(kernels, module.slots, module.shape_constraints.sizes)
    for name, slot in module.slots.items():
        is_early = _needed((slot.buffer, slot.position)) <= verifier.given
        check(is_early or slot.block is not None, f"{name!r} has a late size, so it needs a heap")
    _check_set((module.shape_constraints.constraints, module.value_bytes), verifier.given)
    known = verifier.after_all(module.steps, verifier.given)
    _check_set(tuple(slot.buffer for slot in module.arguments), known)
