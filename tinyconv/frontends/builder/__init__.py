"""`Graph`, `Value` and the functions that add nodes."""

from tinyconv.frontends.builder.functions import pow
from tinyconv.frontends.builder.graph import OPERATORS, Graph, Value
from tinyconv.frontends.builder.indexing import index
from tinyconv.frontends.builder.logic import bitwise_not
from tinyconv.frontends.builder.operands import arithmetic
from tinyconv.frontends.builder.reductions import matmul

OPERATORS.update({"binary": arithmetic, "**": pow, "@": matmul, "[]": index, "~": bitwise_not})

__all__ = ["Graph", "Value"]  # Pickles find them here.
