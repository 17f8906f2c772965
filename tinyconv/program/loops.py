"""`LoopProgram`: runs a module that came from text, and so may be wrong in any way."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from itertools import takewhile
from typing import Any

from tinyconv.compiler.inputs import dense_input, like_inputs, real_input
from tinyconv.compiler.options import Options
from tinyconv.errors import CompilerError, Error, GraphError, InputError, LimitError, TargetError
from tinyconv.frontends import arguments
from tinyconv.frontends.builder.graph import Port
from tinyconv.ir.expr import Dot, subexpressions
from tinyconv.ir.index import clamp
from tinyconv.ir.loops import (
    Allocate,
    Body,
    For,
    If,
    Let,
    Module,
    Statement,
    When,
    map_bodies,
    stores,
    walk,
)
from tinyconv.ir.sizes import is_dynamic, larger, smaller
from tinyconv.ir.target import Cpu, Target
from tinyconv.ir.types import Layout
from tinyconv.ir.verify import verify
from tinyconv.passes.loop.memory import plan_for_cpu
from tinyconv.program.autograd import tracked_inputs, without_backward
from tinyconv.runtime.backend import Backend
from tinyconv.runtime.cpu.executable import CpuBackend

MOST_REGISTER_BYTES, MOST_COPIES = 1 << 18, 1 << 16  # of one kernel


def _copies(body: Body) -> Iterator[int]:
    for statement in body:
        match statement:
            case For(var, inner, kind):
                yield (var.extent if kind == "unrolled" else 1) * sum(_copies(inner))
            case If(_, then, otherwise):
                yield from _copies(then + otherwise)
            case When(_, inner):
                yield from _copies(inner)
            case _:
                yield 1


def _check_limits(module: Module, cpu: Cpu | None) -> None:
    """What would end the process, and no check of bounds would see."""
    for kernel in module.kernels:
        own = (s.buffer for s in walk(kernel.body) if isinstance(s, Allocate))
        held = sum(buffer.bytes for buffer in own if buffer.scope == "register")
        if (
            is_dynamic(held)
            or held > MOST_REGISTER_BYTES
            or sum(_copies(kernel.body)) > MOST_COPIES
        ):
            raise LimitError(
                f"{kernel.name} has over {MOST_REGISTER_BYTES:,} bytes in registers, or unrolls "
                f"to over {MOST_COPIES:,} statements"
            )
        parts = (part for store in stores(kernel.body) for part in subexpressions(store.value))
        for dot in {part.instruction for part in parts if isinstance(part, Dot)}:
            if not cpu or dot not in cpu.dots:
                raise TargetError(f"{kernel.name} uses {dot.name}, which this target lacks")
        written = {store.target.buffer for store in stores(kernel.body)}
        for call in module.calls_of(kernel):
            if not written.isdisjoint(kernel.parameters[: -call.result_count]):
                raise GraphError(f"{kernel.name} writes to one of its operands")
            if any(module.slots[name].space == "weights" for name in call.results):
                raise GraphError(f"{kernel.name} writes to a weight")
    for name, slot in module.slots.items():
        if slot.space == "weights" and slot.data is None:
            raise GraphError(f"the text only names {name!r}; give it to tc.parse(constants=...)")
        if slot.buffer.tail_padded and slot.space != "arena":
            raise GraphError(f"{name!r} is tail_padded, which only a value in the arena can be")


def _within_limits(body: Body) -> Body:
    """Loops and buffers trust a size to lie in the range that the text declares for it."""

    def held(statement: Statement) -> Statement:
        if not isinstance(statement, Let):
            return map_bodies(statement, _within_limits)
        own = statement.symbol
        return Let(own, clamp(statement.value, own.least, larger(smaller(*own.limits), own.least)))

    return tuple(map(held, body))


def _inputs(module: Module) -> Iterator[Port]:
    """The arguments before the first that a call writes."""
    results = {name for call in module.calls for name in call.results}
    names = {slot: name for name, slot in module.slots.items()}
    for slot in takewhile(lambda slot: names[slot] not in results, module.arguments):
        shape = slot.buffer.shape
        yield Port(names[slot], shape, slot.buffer.dtype, Layout.plain(len(shape)), shape)


def _backend(module: Module, target: Target, emulate: bool) -> Backend:
    if isinstance(target, Cpu):
        module = module.map_kernels(lambda k: replace(k, body=_within_limits(k.body)))
        return CpuBackend(plan_for_cpu(module, share=False), target, checked=True)
    from tinyconv.runtime.cuda.backend import CudaBackend  # loads torch

    tops = (statement for kernel in module.kernels for statement in kernel.body)
    spaces = {slot.space for slot in module.slots.values()}
    is_planned = module.weight_bytes or module.value_bytes or spaces == {"argument"}
    if not (is_planned and any(isinstance(top, For) and top.kind == "block" for top in tops)):
        raise TargetError("only a GPU's last stage runs on a GPU; use target='cpu'")
    return CudaBackend(module, target, True, emulate)


class LoopProgram:
    """Loops compiled as they stand, with every access checked. Call it with the inputs in order."""

    def __init__(self, module: Module, options: Options) -> None:
        try:
            verify(module)
        except CompilerError as error:
            raise GraphError(str(error)) from None
        target = options.resolve().target
        _check_limits(module, target if isinstance(target, Cpu) else None)
        self.module, self.inputs = module, list(_inputs(module))
        try:
            self.backend = _backend(module, target, options.emulate)
        except (AssertionError, ValueError) as error:
            if isinstance(error, Error):
                raise
            raise CompilerError(f"these loops cannot be compiled: {error}") from error

    def __call__(self, *arrays: Any) -> Any:
        if len(arrays) != len(self.inputs):
            raise InputError(f"got {len(arrays)} arrays, but it takes {len(self.inputs)}")
        given = list(map(real_input, arrays, self.inputs))
        for x, port in zip(given, self.inputs, strict=True):
            fixed = (a == b for a, b in zip(x.shape, port.sizes, strict=False) if not is_dynamic(b))
            if x.ndim != len(port.sizes) or not all(fixed):
                raise InputError(f"input {port.name!r} has shape {x.shape}, not {port.sizes}")
        sources = [arrays[place] for place in tracked_inputs(arrays, self.inputs)]
        found = self.backend.run(list(map(dense_input, given, self.inputs)))
        results = like_inputs(list(map(arguments.real_array, found)), arrays)
        results = without_backward(results, sources, "a program of loops")
        return results[0] if len(results) == 1 else tuple(results)
