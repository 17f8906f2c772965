"""Compiling CUDA C, and running it on a device or under emulation."""
