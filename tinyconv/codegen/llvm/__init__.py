"""The CPU's code generator, which spells the loop IR as LLVM IR text.

Start at `module.py` for a whole program, or at `kernel.py` for one kernel's statements.
`interface.py` says how the runtime meets that code. `families` has what differs between CPUs, and
`c_library` wraps a program for export to C.
"""
