"""Turns a network's kernels and its control flow into the steps of a module.

    %s = scan(%start, %xs)              copy %last = %start
        body(%state, %x):               step = 0
            %new = add(%state, %x)      while t - step:
    %last = result(%s)           ->         copy %x = %xs[step]
                                            %new = add_0(%last, %x)
                                            copy %last = %new
                                            step = step + 1

A region's kernels see only whole values. Steps copy the rows that it reads and all that it returns,
and its captures are the very slots outside. A shape constraint becomes a check, as soon as the
sizes in it are known. A kernel that would do the same in every step, such as one that packs
weights, runs before the first.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from tinyconv.ir import ops
from tinyconv.ir.binding import names_in, symbols_in
from tinyconv.ir.graph import Control, Guarded, Network, Node, Region, Result
from tinyconv.ir.lazy_arrays import as_stored
from tinyconv.ir.module import (
    Branch,
    Call,
    Check,
    Copy,
    ModuleStep,
    ReadSize,
    Repeat,
    SetSizes,
    Slot,
    StepList,
)
from tinyconv.ir.names import Namer
from tinyconv.ir.regions import Cond, Iteration, Measure, Scan, WhileLoop
from tinyconv.ir.sizes import Size, Symbol, can_prove, distance
from tinyconv.ir.types import Shape, TensorType
from tinyconv.passes.lowering.distinct import DistinctKernels
from tinyconv.passes.lowering.kernels import kernel_operands


@dataclass
class _Frame:
    """One network that is being lowered: the outermost, or a region's."""

    network: Network
    slots: dict[str, str]  # the name of each value's slot
    known: set[str]  # the names of the sizes that are set by now

    @property
    def outputs(self) -> list[Node]:
        return [self.network[output.value] for output in self.network.outputs]


class StepLowering:
    """Makes the steps of a network, and gathers in `slots` every value that they may use."""

    def __init__(self, network: Network, kernels: DistinctKernels, given: Sequence[Symbol]) -> None:
        self.kernels = kernels
        self.slots: dict[str, Slot] = {}
        self.key_slots: list[str] = []  # the one for the call's random key, if it has any
        self._late = {symbol.name for symbol in network.all_late_sizes()}
        self._given = {symbol.size for symbol in given}
        self._new_slot_name = Namer(self.slots)
        known = {symbol.name for symbol in given}
        self._new_size_name = Namer(known | self._late)
        self._outermost = self._enter(network, {}, known, is_region=False)

    def lower(self, constraints: Guarded) -> StepList:
        return tuple(self._steps(self._outermost, constraints))

    def _enter(
        self, network: Network, passed: dict[str, str], known: set[str], is_region: bool = True
    ) -> _Frame:
        """Gives a slot to each value of a network, but for the inputs whose slots are `passed`."""
        slots = dict(passed)
        for node in network.nodes:
            if isinstance(node.op, ops.RandomKey):
                self.key_slots = self.key_slots or [self._new_slot(node.name, node.type, False)]
                slots[node.name] = self.key_slots[0]
            elif node.name not in passed:
                slots[node.name] = self._new_slot(node.name, node.type, is_region, node.op)
        return _Frame(network, slots, set(known))

    def _new_slot(
        self, stem: str, type_: TensorType, in_region: bool, op: ops.Op | None = None
    ) -> str:
        name, buffer = self._new_slot_name(stem), type_.physical("value")
        # A size in a region may be nonsense, even negative, in a call that does not enter it.
        # That cannot happen if its one dynamic axis is an input's, as a batch is.
        dynamic = [size for size in type_.shape if isinstance(size, Size)]
        may_be_nonsense = in_region and (len(dynamic) > 1 or not self._given.issuperset(dynamic))
        is_late = may_be_nonsense or bool(dynamic and names_in(type_.shape) & self._late)
        if isinstance(op, ops.Constant):
            self.slots[name] = Slot(buffer, "weights", data=as_stored(op.data, type_))
        elif is_late:
            self.slots[name] = Slot(buffer, "heap", block=len(self.slots))
        else:
            self.slots[name] = Slot(buffer, "arena")
        return name

    def _steps(self, frame: _Frame, constraints: Guarded) -> Iterator[ModuleStep]:
        network = frame.network
        pending = {slack: problem for slack, problem in constraints if not can_prove(slack >= 0)}

        def is_due(slack: int) -> bool:
            """A size whose node was dead code is never known, and nothing relies on its checks."""
            return all(s.name in frame.known or s.definition for s in symbols_in(slack))

        def due_checks() -> list[Check]:
            due = list(filter(is_due, pending))
            return [Check(slack, pending.pop(slack)) for slack in due]

        yield from due_checks()
        for node in network.nodes:
            if isinstance(node.op, Control):
                yield from self._control(frame, node)
                frame.known |= names_in(node.op.sizes)
                yield from due_checks()
            elif node.kernel == node.name and node.type.size:
                yield self._call(frame, network.kernels[node.name])

    def _call(self, frame: _Frame, members: Sequence[Node]) -> Call:
        results = tuple(node.name for node in frame.network.written_by(members))
        arguments = kernel_operands(members) + results
        kernel = self.kernels.name_for(frame.network, members, arguments)
        layers = tuple(dict.fromkeys(layer for node in members for layer in node.layers))
        return Call(kernel, tuple(frame.slots[name] for name in arguments), layers, len(results))

    def _control(self, frame: _Frame, node: Node) -> Iterator[ModuleStep]:
        match node.op:
            case Measure(size):
                problem = f"{node.layer!r}: a size from the data is negative"
                yield ReadSize(_symbol(size), frame.slots[node.inputs[0]], problem)
            case Cond():
                yield from self._cond(frame, node, node.op)
            case Iteration():
                yield from self._loop(frame, node, node.op)

    def _result_slots(self, frame: _Frame, node: Node) -> dict[int, str]:
        """Maps the number of each result that is read to its slot, which its readers then share."""
        slots: dict[int, str] = {}
        for reader in frame.network.readers(node):
            assert isinstance(reader.op, Result)
            frame.slots[reader.name] = slots.setdefault(reader.op.number, frame.slots[reader.name])
        return slots

    def _region_frame(self, region: Region, inputs: Sequence[str], known: set[str]) -> _Frame:
        names = (node.name for node in region.network.inputs)
        return self._enter(region.network, dict(zip(names, inputs, strict=True)), known)

    def _new_size(self, stem: str) -> Symbol:
        return Symbol(self._new_size_name(stem))

    def _cond(self, frame: _Frame, node: Node, op: Cond) -> Iterator[ModuleStep]:
        flag, *captures = (frame.slots[name] for name in node.inputs)
        targets = self._result_slots(frame, node)

        def side(region: Region) -> Iterator[ModuleStep]:
            inner = self._region_frame(region, captures, frame.known)
            yield from self._steps(inner, region.constraints)
            outputs = inner.outputs
            for number, target in targets.items():
                yield from _copy(target, inner.slots[outputs[number].name], outputs[number].type)
            yield from _set(_own_sizes(op, op.shapes, outputs))

        taken = self._new_size("taken")
        yield ReadSize(taken, flag)
        yield Branch(taken.size, tuple(side(op.then)), tuple(side(op.otherwise)))

    def _loop(self, frame: _Frame, node: Node, op: Iteration) -> Iterator[ModuleStep]:
        operands = frame.network.operands(node)[op.flags :]
        targets, declared = self._result_slots(frame, node), [x.shape for x in op.state_types]
        states = [
            targets.get(number) or self._new_slot(f"{node.name}.state", type_, in_region=True)
            for number, type_ in enumerate(op.state_types)
        ]
        for state, first in zip(states, operands, strict=False):
            yield from _copy(state, frame.slots[first.name], first.type)

        # `done` counts the steps so far, and `row` is the one that this step reads and writes.
        done = self._new_size("step") if isinstance(op, Scan) else _symbol(op.steps)
        row = op.steps - 1 - done.size if isinstance(op, Scan) and op.reverse else done.size
        state_sizes = _own_sizes(op, declared, operands)
        yield from _set(dict.fromkeys(map(_symbol, op.sizes), 0) | state_sizes | {done: 0})

        inputs, body = list(states), []
        end = len(operands) - op.captures
        ports = op.body.network.inputs[op.states : end]
        for port, sequence in zip(ports, operands[op.states : end], strict=True):
            inputs.append(self._new_slot(port.name, port.type, in_region=True))
            start = row * port.type.bytes
            body += _copy(inputs[-1], frame.slots[sequence.name], port.type, start=start)
        inputs += (frame.slots[capture.name] for capture in operands[end:])
        inner = self._region_frame(op.body, inputs, frame.known | {s.name for s in state_sizes})
        varying_sizes = self._late - frame.known
        hoisted, repeated = self._split_invariants(
            self._steps(inner, op.body.constraints), inputs[end:], varying_sizes
        )
        body += repeated

        outputs = inner.outputs[op.flags :]
        row_sizes = _own_sizes(op, op.rows, outputs[op.states :])
        for symbol, size in row_sizes.items():
            problem = f"{node.layer!r}: its steps give rows of different shapes"
            body.append(Check(-done.size * distance(symbol.size, size), problem))
        for number, output in enumerate(outputs[op.states :], op.states):
            if number in targets:
                source = inner.slots[output.name]
                body += _copy(targets[number], source, output.type, to=row * output.type.bytes)

        test = op.steps - done.size
        if isinstance(op, WhileLoop):
            goes_on = self._new_size("goes_on")
            test = goes_on.size
            yield ReadSize(goes_on, frame.slots[node.inputs[0]])
            body.append(ReadSize(goes_on, inner.slots[inner.outputs[0].name]))
        body += self._next_states(inner, states, outputs[: op.states])
        body += _set(_own_sizes(op, declared, outputs) | row_sizes | {done: done.size + 1})
        loop = Repeat(test, tuple(body))
        yield Branch(test, (*hoisted, loop)) if hoisted else loop

    def _split_invariants(
        self, steps: Iterable[ModuleStep], captures: Sequence[str], varying_sizes: set[str]
    ) -> tuple[list[ModuleStep], list[ModuleStep]]:
        """Returns the steps of a loop's body that need be taken only once, and then the others."""
        fixed = set(captures)
        hoisted: list[ModuleStep] = []
        repeated: list[ModuleStep] = []
        for step in steps:
            is_invariant = isinstance(step, Check) and not names_in(step.slack) & varying_sizes
            if isinstance(step, Call):
                operands = step.arguments[: -step.result_count]
                sizes = (symbol.name for symbol in self.kernels.by_name[step.kernel].sizes)
                is_invariant = varying_sizes.isdisjoint(sizes) and all(
                    name in fixed or self.slots[name].space == "weights" for name in operands
                )
                fixed.update(step.results if is_invariant else ())
            (hoisted if is_invariant else repeated).append(step)
        return hoisted, repeated

    def _next_states(
        self, body: _Frame, states: Sequence[str], outputs: Sequence[Node]
    ) -> list[ModuleStep]:
        """Copies the next states into place. One that is another's old value is set aside first."""
        aside: list[ModuleStep] = []
        copies: list[ModuleStep] = []
        for state, output in zip(states, outputs, strict=True):
            source = body.slots[output.name]
            if source == state:
                continue
            if source in states:
                old, source = source, self._new_slot(f"{source}.old", output.type, in_region=True)
                aside += _copy(source, old, output.type)
            copies += _copy(state, source, output.type)
        return aside + copies


def _symbol(size: int) -> Symbol:
    assert isinstance(size, Size) and size.symbol
    return size.symbol


def _own_sizes(op: Control, declared: Sequence[Shape], values: Sequence[Node]) -> dict[Symbol, int]:
    """Maps each of the op's sizes in some declared shapes to what the matching value has there."""
    return {
        _symbol(size): actual
        for shape, value in zip(declared, values, strict=False)
        for size, actual in zip(shape, value.type.shape, strict=True)
        if size in op.sizes
    }


def _copy(
    target: str, source: str, type_: TensorType, to: int = 0, start: int = 0
) -> list[ModuleStep]:
    """Returns the step that copies a value of this type, or none if it is always empty."""
    return [Copy(target, source, type_.bytes, to, start)] if type_.size else []


def _set(sizes: dict[Symbol, int]) -> list[ModuleStep]:
    return [SetSizes(tuple(sizes), tuple(sizes.values()))] if sizes else []
