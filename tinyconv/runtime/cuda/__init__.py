"""Compiles CUDA C, and runs it on a device or under emulation. Start at `backend.py`."""
