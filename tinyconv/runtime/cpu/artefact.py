"""What compiling for a CPU gives: plain data, from which a program runs with no compiler.

The JIT and `tc.load` run an `Artefact`. A saved program stores it whole. The cache of programs
stores its `MachineCode`, which serves any weights.
"""

from __future__ import annotations

from functools import cache
from typing import TYPE_CHECKING, NamedTuple

from tinyconv.codegen.llvm.interface import TableLayout
from tinyconv.ir.dtypes import DType
from tinyconv.ir.target import Cpu
from tinyconv.runtime.cpu.jit import Library, link
from tinyconv.runtime.cpu.native import load_runtime
from tinyconv.runtime.cpu.prepacking import PREPACK, Prepacking, run_prepacking
from tinyconv.runtime.memory import aligned_bytes, make_room
from tinyconv.runtime.status import Suspects

if TYPE_CHECKING:
    from tinyconv.ir.evaluate import Array


class MachineCode(NamedTuple):
    """A compiled module, with what a caller must know of it."""

    cpu: Cpu  # what it was planned and compiled for
    objects: tuple[bytes, ...]  # an object file for each kernel, and one that joins them
    runtime: bytes  # the object file of the native runtime
    table: TableLayout
    dtypes: tuple[DType, ...]  # of the inputs and the outputs
    calls: tuple[int | None, ...]  # for each step, the number of the kernel call that it is
    problems: tuple[str, ...]  # the errors with which a step can end a call
    may_never_end: bool
    queues: int
    weight_bytes: int  # once they are prepacked
    suspects: Suspects | None  # None unless the code reports errors
    # These two hold at the size hints, and decide whether a call is long enough to let Ctrl-C in.
    work: int  # in loads and stores that hit the cache
    elements: int  # of the arguments


@cache
def _linked(prepacker: bytes) -> Library:
    """Links each of the few prepackers once, since LLVM keeps some memory for every link."""
    return link([prepacker], PREPACK)


class Weights(NamedTuple):
    """A program's weights at their own size, with the means to prepack them."""

    prepacking: Prepacking
    prepacker: bytes  # the object file that carries out the plan

    def prepack(self, memory: Array, pool: int) -> None:
        """Fills zeroed memory, with the threads of the pool at that address."""
        if memory.size:
            run_prepacking(self.prepacking, _linked(self.prepacker).address(PREPACK), memory, pool)


class Artefact(NamedTuple):
    code: MachineCode
    weights: Weights

    def prepacked(self, threads: int) -> Array:
        """Returns the weights as the kernels read them."""
        make_room(self.code.weight_bytes)
        memory = aligned_bytes(self.code.weight_bytes)
        self.weights.prepack(memory, load_runtime(self.code.runtime).pool(threads))
        return memory
