"""Turns generated code into something to call: the JIT, the thread pool and memory."""
