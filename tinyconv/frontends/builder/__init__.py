"""The graph builder: `Graph`, `Value`, and the `tc` functions that add nodes to a graph.

Users and both importers build graphs through these functions. Each one checks its arguments, and
adds either one op of `ir/ops` or a composition of other builder functions.

Start with graph.py and operands.py. A module that has an `__all__` holds public functions, which
`tinyconv/api.py` exports and docs/ops.md lists. Its other functions serve the importers.
"""

from tinyconv.frontends.builder.functions import pow
from tinyconv.frontends.builder.graph import OPERATORS, Graph, Value
from tinyconv.frontends.builder.indexing import index
from tinyconv.frontends.builder.logic import bitwise_not
from tinyconv.frontends.builder.matrices import matmul
from tinyconv.frontends.builder.operands import arithmetic

# `Value` reaches these through a table, since graph.py cannot import the modules that import it.
OPERATORS.update({"binary": arithmetic, "**": pow, "@": matmul, "[]": index, "~": bitwise_not})

__all__ = ["Graph", "Value"]  # Pickles find them here.
