"""Puts together the definitions that come before the kernels in a CUDA source.

NVRTC has no headers, so the source brings its own: the .cuh files beside this one, and some lines
that are generated from the compiler's tables. A file that no kernel needs is left out.
"""

from __future__ import annotations

from importlib.resources import files

from tinyconv.ir.dtypes import FLOATS, FORMATS, HALVES, INTEGERS
from tinyconv.ir.expr import rounds, subexpressions
from tinyconv.ir.loops import control_values, stores
from tinyconv.ir.module import Module
from tinyconv.ir.scalar_functions import MATH_FUNCTIONS

C_INTEGERS = {1: "char", 2: "short", 4: "int", 8: "long long"}  # by their bytes


def _header(name: str) -> str:
    return (files(__package__) / name).read_text(encoding="utf-8").rstrip()


def _integer_typedefs() -> str:
    formats = (format for dtype, format in FORMATS.items() if dtype in INTEGERS)
    return "\n".join(f"typedef {f.kind} {C_INTEGERS[f.bytes]} {f.cuda};" for f in formats)


def _math_functions() -> str:
    """Defines each function of <math.h> in the table of scalar functions on vectors too."""
    return "\n".join(f"MATH_OF_{row.arity}({name})" for name, row in MATH_FUNCTIONS.items())


def preamble(module: Module) -> list[str]:
    """Returns the pieces of text that the module's kernels rely on, in order."""
    all_stores = [store for kernel in module.kernels for store in stores(kernel.body)]
    exprs = [expr for store in all_stores for expr in (store.target, *store.parts)]
    steering = (value for kernel in module.kernels for value in control_values(kernel.body))
    exprs += [expr for value in steering for expr in subexpressions(value)]
    dtypes = {expr.dtype for expr in exprs}
    dtypes |= {buffer.dtype for kernel in module.kernels for buffer in kernel.parameters}
    stores_narrow = any(store.target.buffer.storage for store in all_stores)

    pieces = [_header("prelude.cuh"), _math_functions()]
    if stores_narrow or dtypes & HALVES or any(map(rounds, exprs)):
        pieces.append(_header("narrow.cuh"))
    if dtypes - FLOATS:
        pieces += [_integer_typedefs(), _header("integers.cuh")]
    return pieces
