"""Takes a graph through the passes to machine code. Start with `compiling.py`.

This package sits above the passes and the runtime, and below the tools: its `Compiled` is a graph
with its stages and its back end, which the tools inspect and `tinyconv.Program` extends.
"""
