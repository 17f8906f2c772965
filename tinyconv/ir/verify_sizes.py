"""Verifies that each late size is set before it is used, in a graph and in a module's steps.

Generated code trusts a value's shape. So a size that was never set, or that changes while a value
has it, would lead a kernel outside its buffers.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager

from tinyconv.errors import CompilerError
from tinyconv.ir.binding import names_in, symbols_in
from tinyconv.ir.graph import Control, Network, Node, Region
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
from tinyconv.ir.regions import Cond, Iteration, Scan
from tinyconv.ir.sizes import Size, Symbol
from tinyconv.ir.types import Shape

Names = frozenset[str]


def check(condition: object, problem: str) -> None:
    if not condition:
        raise CompilerError(problem)


@contextmanager
def at_node(node: Node) -> Iterator[None]:
    """Notes the node's name on a CompilerError, so that the parser can point at its line."""
    try:
        yield
    except CompilerError as error:
        vars(error).setdefault("node", node.name)
        raise


def _is_plain(symbol: Symbol) -> bool:
    """Tells whether a symbol claims no range or definition, which nothing would enforce."""
    return symbol == Symbol(symbol.name, symbol.typical)


# Graphs.


def verify_late_sizes(network: Network) -> None:
    """Checks that each late size has one definition where it is used, and that this comes first."""
    if any(node.op.is_control for node in network.nodes):
        late = frozenset(symbol.name for symbol in network.all_late_sizes())
        given = frozenset().union(*(node.size_names for node in network.inputs))
        _verify_scope(network, given, late)


def _verify_scope(network: Network, known: Names, late: Names) -> Names:
    """Checks a network where the sizes `known` are set. Returns those that are set after it."""
    for node in network.nodes:
        with at_node(node):
            own: Names = frozenset()
            if isinstance(node.op, Control):
                own = _own_sizes(node, node.op, known)
            if node.regions:
                _verify_regions(network, node, known, late)
            else:
                _check_known(node, node.size_names - own, known, late)
            known |= own
    return known


def _check_known(node: Node, used: Names, known: Names, late: Names) -> None:
    for name in sorted((used & late) - known):
        raise CompilerError(f"{node.name!r} uses the size {name} where it is not defined")


def _own_sizes(node: Node, op: Control, known: Names) -> Names:
    are_symbols = all(isinstance(size, Size) and size.symbol for size in op.sizes)
    check(are_symbols, f"{node.name!r} defines a size that has no name")
    for name in sorted(names_in(op.sizes) & known):
        raise CompilerError(f"{node.name!r} defines the size {name} a second time")
    return names_in(op.sizes)


def _verify_regions(network: Network, node: Node, known: Names, late: Names) -> None:
    """Checks the regions of a node, and the sizes with which values enter and leave them."""
    op = node.op
    assert isinstance(op, Control)

    def passed(declared: Sequence[Shape], actual: Sequence[Shape]) -> Names:
        """Checks values that take on declared shapes. Returns the op's sizes that this sets."""
        values: dict[int, int] = {}
        for shapes in zip(declared, actual, strict=False):
            for size, value in zip(*shapes, strict=True):
                if size not in op.sizes:  # Then the two must be equal, which is checked outside.
                    _check_known(node, names_in((size, value)), known, late)
                elif values.setdefault(size, value) != value:
                    raise CompilerError(f"{node.name!r} gives the size {size} two values")
        return names_in(tuple(values))

    def outputs_of(region: Region, inside: Names) -> list[Shape]:
        _check_known(node, names_in(tuple(region.input_types)), inside, late)
        after = _verify_scope(region.network, inside, late)
        _check_known(node, names_in(region.constraints), after, late)
        return [output.shape for output in region.output_types]

    if isinstance(op, Cond):
        for region in op.regions:
            are_set = passed(op.shapes, outputs_of(region, known)) == names_in(op.sizes)
            check(are_set, f"{node.name!r} defines a size that none of its results has")
    elif isinstance(op, Iteration):
        states = [state.shape for state in op.state_types]
        of_states = passed(states, [x.type.shape for x in network.operands(node)[op.flags :]])
        _check_known(node, names_in(tuple(op.body.input_types[op.states :])), known, late)
        outputs = outputs_of(op.body, known | of_states)[op.flags :]
        passed(states, outputs)
        of_rows = passed(op.rows, outputs[op.states :])
        of_steps = names_in(op.steps)
        if isinstance(op, Scan):
            _check_known(node, of_steps, known, late)
        are_apart = of_states.isdisjoint(of_rows) and of_steps.isdisjoint(of_states | of_rows)
        check(are_apart, f"{node.name!r} uses one of its sizes for two things")


# Modules.


def _needed(ir: object) -> Names:
    """Names the sizes that must be set for those in `ir` to have values."""
    symbols = symbols_in(ir)
    defined = (_needed(symbol.definition) for symbol in symbols if symbol.definition is not None)
    return frozenset(s.name for s in symbols if s.definition is None).union(*defined)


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
