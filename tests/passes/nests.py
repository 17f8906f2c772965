"""Writing, running and counting loop nests in tests."""

import math

import numpy as np

from tinyconv.ir.evaluate import Grid
from tinyconv.ir.expr import Select
from tinyconv.ir.index import Var
from tinyconv.ir.loops import Allocate, For, Store, walk
from tinyconv.ir.module import Call, Module, Slot
from tinyconv.ir.verify import verify
from tinyconv.passes.cpu.parallelize import parallelize
from tinyconv.passes.cpu.peel import peel
from tinyconv.passes.loop.memory import plan_for_cpu
from tinyconv.passes.loop.nests import textbook_nest
from tinyconv.passes.loop.vectorize import vectorize
from tinyconv.runtime.cpu.building import backend_of
from tinyconv.runtime.cpu.host import resolve_cpu


def axes(**extents):
    return [Var(name, extent) for name, extent in extents.items()]


def nest(spatial, over, target, value):
    """The textbook nest, with the declaration of its target if that is scratch."""
    store = Store(target, value, "add" if over else None)
    body = textbook_nest(target.buffer.name, tuple(spatial), tuple(over), store)
    if target.buffer.scope == "argument":
        return body
    return (Allocate(target.buffer, 0.0 if over else None), *body)


def finish(kernel):
    return parallelize(vectorize(peel(kernel)), threads=2)


def run_module(module, *inputs):
    """Run a module with one output, with every access checked."""
    verify(module)
    slots = [slot for slot in module.slots.values() if slot.space == "argument"]
    last = max(slots, key=lambda slot: slot.position).buffer
    result = np.empty(last.shape, last.dtype)
    backend = backend_of(plan_for_cpu(module, share=True), resolve_cpu(None, 2), checked=True)
    backend.run(inputs, [result])
    return result


def run_kernel(kernel, *inputs):
    slots = {b.name: Slot(b, "argument", i) for i, b in enumerate(kernel.parameters)}
    return run_module(Module((kernel,), (Call(kernel.name, tuple(slots)),), slots), *inputs)


def buffers(kernel):
    return {s.buffer.name: s.buffer for s in walk(kernel.body) if isinstance(s, Allocate)}


def multiply_adds(body, around=()):
    """How many times a nest adds a product to a sum, counting only where the guards hold."""
    count = 0
    for statement in body:
        if isinstance(statement, For):
            count += multiply_adds(statement.body, (*around, statement.var))
        elif isinstance(statement, Store) and statement.combine:
            guard, term = statement.guard, statement.value
            if isinstance(term, Select):
                guard, term = guard + term.guard, term.then
            if getattr(term, "function", None) == "mul":
                share = Grid(around, {}).holds(guard)
                count += math.prod(var.extent for var in around) // share.size * share.sum()
    return count
