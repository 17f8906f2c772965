"""Index expressions: the quasi-affine arithmetic that says which element an access touches.

Formulas in the graph IR and statements in the loop IR both use them. Import from here:

    algebra    `Var`, `Index` and `Condition`, which simplify as operators build them
    guards     conjunctions of conditions, such as the test that an access is in bounds
    offsets    the indices of an element to its offset in memory, and back
    lookups    indices that read a constant table, or are clamped
"""

from tinyconv.ir.index.algebra import (
    Atom,
    Condition,
    Division,
    Index,
    IndexLike,
    Lookup,
    Var,
    index,
    linear,
    union_of,
)
from tinyconv.ir.index.guards import Guard, conjoin, within
from tinyconv.ir.index.lookups import clamp, evenly_spaced, lookup
from tinyconv.ir.index.offsets import flatten, row_major, unflatten

__all__ = [
    "Atom",
    "Condition",
    "Division",
    "Guard",
    "Index",
    "IndexLike",
    "Lookup",
    "Var",
    "clamp",
    "conjoin",
    "evenly_spaced",
    "flatten",
    "index",
    "linear",
    "lookup",
    "row_major",
    "unflatten",
    "union_of",
    "within",
]
