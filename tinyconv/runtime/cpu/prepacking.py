"""Runs a plan that prepacks a program's weights. `weights.py` makes the plan.

A saved program loads through this module, so it imports nothing of the compiler.
"""

from __future__ import annotations

import ctypes
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

PREPACK = "tinyconv_prepack"


class Prepacking(NamedTuple):
    """Says how a program's memory of weights is computed from a few dense arrays."""

    plan: NDArray[np.int64]  # It holds no addresses; see `codegen/llvm/prepack_plan.py`.
    sources: list[NDArray[Any]]  # the graph's own arrays where possible, and small computed ones
    scratch_bytes: int
    operations: tuple[str, ...]  # the argument of `emit_prepack`; it is empty for most of float32


def run_prepacking(
    prepacking: Prepacking, function_address: int, memory: NDArray[Any], pool_address: int
) -> None:
    """Fills `memory`, which is zeroed, by the native function for `prepacking.operations`."""
    plan, sources, scratch_bytes, _ = prepacking
    addresses = np.array([source.ctypes.data for source in sources], np.uintp)
    scratch = np.empty(scratch_bytes, np.uint8)
    prepack = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 5)(function_address)
    prepack(*(array.ctypes.data for array in (plan, addresses, memory, scratch)), pool_address)
