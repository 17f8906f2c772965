"""The GPU's code generator, which spells the loop IR as CUDA C. From the top down:

    module         a whole program as one source, and the launches that run it
    preamble       the .cuh files and other definitions that come before the kernels
    kernel         one `__global__` function: its loops, branches, stores and buffers
    grid           the blocks, threads and shared memory that such a function is launched with
    instructions   the loop nests that become one asynchronous copy or tensor-core instruction
    expressions    values
    accesses       the elements of buffers
    indices        sizes, indices and guards
    spelling       types, literals and the names of loops

The writers in `indices`, `accesses`, `expressions` and `kernel` each extend the one before, so one
object writes a whole function.
"""

from tinyconv.codegen.cuda.module import Launch, Source, emit_source

__all__ = ["Launch", "Source", "emit_source"]
