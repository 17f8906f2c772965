"""Compiles LLVM IR, and runs it in this process or exports it. Start at `executable.py`."""
