"""`LoopProgram`, which `tc.compile` returns for a module of loops that was parsed from text.

No pass runs on such a module. A user may have edited it in any way, so it is compiled with a bounds
check on every access, after checks for the faults that those would not catch.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from tinyconv.compiler.inputs import dense_input, like_inputs, real_input
from tinyconv.compiler.options import Options
from tinyconv.errors import CompilerError, Error, GraphError, InputError, TargetError
from tinyconv.frontends.signature import Port
from tinyconv.ir.arrays import real_array
from tinyconv.ir.expr import Dot
from tinyconv.ir.index import clamp
from tinyconv.ir.loops import Body, For, Kernel, Let, Statement, map_bodies, stores
from tinyconv.ir.module import (
    Branch,
    Call,
    Check,
    Copy,
    Module,
    ModuleStep,
    Repeat,
    SetSizes,
    StepList,
    walk_steps,
)
from tinyconv.ir.sizes import can_prove, is_dynamic, larger, smaller
from tinyconv.ir.target import Cpu, Target
from tinyconv.ir.types import Shape
from tinyconv.ir.verify import verify
from tinyconv.ir.work import check_kernel_size
from tinyconv.passes.loop.memory import plan_for_cpu
from tinyconv.program.autograd import tracked_inputs, without_backward
from tinyconv.runtime.backend import Backend
from tinyconv.runtime.cpu.building import backend_of


class LoopProgram:
    """Loops compiled as they stand, with every access checked. Call it with the inputs in order."""

    def __init__(self, module: Module, options: Options) -> None:
        try:
            verify(module)
        except CompilerError as error:  # The fault is in the user's text, and not in a pass.
            raise GraphError(str(error)) from None
        target = options.resolve().target
        for kernel in module.kernels:
            check_kernel_size(kernel)
            _check_instructions(kernel, target)
            _check_stores(module, kernel)
        _check_slots(module)
        self.module = module
        self.inputs = list(_input_ports(module))
        try:
            self.backend = _backend(_with_checked_sizes(module), target, options.emulate)
        except (AssertionError, ValueError) as error:
            if isinstance(error, Error):
                raise
            raise CompilerError(f"these loops cannot be compiled: {error}") from error

    def __call__(self, *arrays: Any) -> Any:
        if len(arrays) != len(self.inputs):
            raise InputError(f"got {len(arrays)} arrays, but it takes {len(self.inputs)}")
        inputs = list(map(real_input, arrays, self.inputs))
        for x, port in zip(inputs, self.inputs, strict=True):
            if not _fits(x.shape, port):
                raise InputError(f"input {port.name!r} has shape {x.shape}, not {port.sizes}")
        tracked = [arrays[place] for place in tracked_inputs(arrays, self.inputs)]
        results = self.backend.run(list(map(dense_input, inputs, self.inputs)))
        results = like_inputs(list(map(real_array, results)), arrays)
        results = without_backward(results, tracked, "a program of loops")
        return results[0] if len(results) == 1 else tuple(results)


def _fits(shape: Shape, port: Port) -> bool:
    """Compares the rank and the static sizes. The back end checks the dynamic ones."""
    if len(shape) != len(port.sizes):
        return False
    return all(is_dynamic(size) or size == n for size, n in zip(port.sizes, shape, strict=True))


def _check_instructions(kernel: Kernel, target: Target) -> None:
    """Refuses a dot-product instruction that the target lacks, on which LLVM would abort."""
    available = target.dots if isinstance(target, Cpu) else ()
    for store in stores(kernel.body):
        for part in store.parts:
            if isinstance(part, Dot) and part.instruction not in available:
                name = part.instruction.name
                raise TargetError(f"{kernel.name} uses {name}, which this target lacks")


def _check_stores(module: Module, kernel: Kernel) -> None:
    """Refuses a store that is in bounds, but to memory that a kernel may only read."""
    written = {store.target.buffer for store in stores(kernel.body)}
    for call in module.calls_of(kernel):
        if not written.isdisjoint(kernel.parameters[: -call.result_count]):
            raise GraphError(f"{kernel.name} writes to one of its operands")
        if any(module.slots[name].space == "weights" for name in call.results):
            raise GraphError(f"{kernel.name} writes to a weight")


def _check_slots(module: Module) -> None:
    if module.queues:
        raise GraphError("these loops are a stream's, and run only as part of one")
    for step in walk_steps(module.steps):
        if isinstance(step, Copy) and module.slots[step.target].space == "weights":
            raise GraphError(f"a copy writes to the weight {step.target!r}")
    for name, slot in module.slots.items():
        if slot.space == "weights" and slot.data is None:
            raise GraphError(f"the text only names {name!r}; give it to tc.parse(constants=...)")
        if slot.buffer.tail_padded and slot.space not in ("arena", "heap"):
            raise GraphError(f"{name!r} is tail_padded, which no argument or weight can be")


def _input_ports(module: Module) -> Iterator[Port]:
    """Yields the module's inputs, which are its arguments before the first that a step writes."""
    results = {name for call in module.calls for name in call.results}
    results |= {step.target for step in walk_steps(module.steps) if isinstance(step, Copy)}
    for name, slot in zip(module.argument_names, module.arguments, strict=True):
        if name in results or slot.block is not None:
            return
        shape = slot.buffer.shape
        yield Port(name, shape, slot.buffer.dtype, tuple(range(len(shape))), shape)


def _with_checked_sizes(module: Module) -> Module:
    """Checks that no late size, and no axis on the heap, is negative. Bounds checks trust that."""

    def checks(sizes: Iterable[int]) -> list[Check]:
        doubtful = (size for size in dict.fromkeys(sizes) if not can_prove(size >= 0))
        return [Check(size, f"the size {size} is negative") for size in doubtful]

    def axes(names: Iterable[str]) -> Iterator[int]:
        for slot in map(module.slots.__getitem__, names):
            yield from () if slot.block is None else slot.buffer.shape

    def checked(steps: StepList) -> StepList:
        result: list[ModuleStep] = []
        for step in steps:
            match step:
                case Call(_, arguments):
                    result += checks(axes(arguments))
                case SetSizes(_, values):
                    result += checks(values)
                case Branch(test, then, otherwise):
                    step = Branch(test, checked(then), checked(otherwise))
                case Repeat(test, body):
                    step = Repeat(test, checked(body))
            result.append(step)
        return tuple(result)

    return replace(module, steps=(*checked(module.steps), *checks(axes(module.argument_names))))


def _backend(module: Module, target: Target, emulate: bool) -> Backend:
    if isinstance(target, Cpu):
        module = module.map_kernels(lambda k: replace(k, body=_with_clamped_sizes(k.body)))
        return backend_of(plan_for_cpu(module, share=False), target, checked=True)
    from tinyconv.runtime.cuda.backend import CudaBackend  # loads torch

    if not _is_last_gpu_stage(module):
        raise TargetError("only a GPU's last stage runs on a GPU; use target='cpu'")
    return CudaBackend(module, target, True, emulate)


def _is_last_gpu_stage(module: Module) -> bool:
    """Tells whether the module has a memory plan, and loops that are bound to thread blocks."""
    needs_no_plan = {slot.space for slot in module.slots.values()} <= {"argument", "heap"}
    if not (module.weight_bytes or module.value_bytes or needs_no_plan):
        return False
    outermost = (statement for kernel in module.kernels for statement in kernel.body)
    is_bound = any(isinstance(loop, For) and loop.kind == "block" for loop in outermost)
    return is_bound or not module.kernels


def _with_clamped_sizes(body: Body) -> Body:
    """Clamps each size that a `Let` computes to its declared range, which bounds checks trust."""

    def clamped(statement: Statement) -> Statement:
        if not isinstance(statement, Let):
            return map_bodies(statement, _with_clamped_sizes)
        symbol = statement.symbol
        most = larger(smaller(*symbol.limits), symbol.least)
        return Let(symbol, clamp(statement.value, symbol.least, most))

    return tuple(map(clamped, body))
