"""`Graph`, `Value` and the functions that add nodes."""

from tinyconv.frontends.builder.functions import pow
from tinyconv.frontends.builder.graph import OPERATORS, Graph, Value
from tinyconv.frontends.builder.indexing import index
from tinyconv.frontends.builder.reductions import matmul

OPERATORS.update({"**": pow, "@": matmul, "[]": index})

__all__ = ["Graph", "Value"]
