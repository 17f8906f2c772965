"""Turns parsed `Term`s and `Line`s into attributes, ops, layouts and types.

It reads what values.py writes. reading.py extends it with sizes, indices and expressions.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, cast, get_args

import numpy as np

from tinyconv.ir import ops, tiling
from tinyconv.ir.dtypes import FORMATS, DotProduct, DType, Narrow
from tinyconv.ir.graph import Control, Region
from tinyconv.ir.loops import Plan
from tinyconv.ir.ops.base import label_of
from tinyconv.ir.ops.elementwise import DEFINITIONS
from tinyconv.ir.ops.field_checks import check_fields
from tinyconv.ir.regions import Iteration
from tinyconv.ir.tables import Ratio
from tinyconv.ir.text.syntax import PRIMARY, Line, Term
from tinyconv.ir.types import Layout, Span, TensorType

DTYPES_BY_SHORT_NAME: dict[str, DType] = {FORMATS[dtype].short: dtype for dtype in get_args(DType)}
# An attribute can be one of these classes, written as a call with keywords.
RECORDS = {
    k.__name__: k for k in (*get_args(tiling.AnyTiling), tiling.Tile, DotProduct, Plan, Ratio, Span)
}
WORDS = {"True": True, "False": False, "None": None, "inf": math.inf, "nan": math.nan}
# These ops have syntax of their own, or cannot be written at all.
NOT_CALLED = (ops.Op, ops.Queue, ops.Compute, ops.InsertSlices, ops.Input, ops.Constant)
ABSTRACT = (Control, Iteration)


def _op_classes(base: type[ops.Op] = ops.Op) -> Iterator[type[ops.Op]]:
    """Yields every subclass of `Op` that has been defined, a user's included."""
    for kind in base.__subclasses__():
        yield from (kind, *_op_classes(kind))


def read_number(term: Term) -> float | None:
    """Returns the number that a term spells, or None if it is anything else."""
    if term.kind == "negative":
        inner = read_number(term.parts[0])
        return None if inner is None else -inner
    if term.kind == "number":
        return int(term.text) if term.text.isdecimal() else float(term.text)
    return WORDS[term.text] if term.kind == "name" and term.text in ("inf", "nan") else None


class AttributeReader(ABC):
    """Reads all that depends on no loop or buffer. Any number in it may be a dynamic size."""

    @abstractmethod
    def size(self, term: Term, least: int | None = None) -> int:
        """Reads a whole number or a dynamic size. A number below `least` is an error."""

    def keywords(self, parts: Sequence[Term]) -> dict[str, Any]:
        """Reads arguments of the form `NAME=VALUE`."""
        for part in parts:
            if part.kind != "keyword":
                raise part.error("expected NAME=VALUE")
        return {part.text: self.value(part.parts[0]) for part in parts}

    def value(self, term: Term) -> Any:
        """Reads the value of an attribute, which is written much as in Python."""
        if (number := read_number(term)) is not None:
            return number
        match term.kind, term.text, term.parts:
            case ("string", text, _) | ("call", "str", [Term("quoted", text)]):
                return text
            case "name", word, _ if word in WORDS:
                return WORDS[word]
            case "tuple" | "list", _, parts:
                return tuple(map(self.value, parts))
            case "dict", _, parts:
                return tuple(self.keywords(parts).items())
            case "call", "range", parts:
                return range(*map(self.size, parts))
            case "call", "table", [shape, Term("list", _, _, _, entries)]:
                table = np.array([self.size(entry, 0) for entry in entries], np.int64)
                return table.reshape(self.value(shape))
            case "call", name, parts if name in RECORDS:
                return check_fields(RECORDS[name](**self.keywords(parts)))
            case "call", name, parts if name not in ("min", "max", "floor"):
                return self.op(term, parts)
        return self.size(term)

    def op(self, call: Term, parts: Sequence[Term], /, **regions: Region) -> ops.Op:
        """Builds the op that a call names, with `parts` as its attributes.

        Of the classes that have that name, a built-in one wins, or else the one defined last.
        """
        if call.text in DEFINITIONS and not regions:
            return ops.Elementwise(call.text, tuple(map(self.value, parts)))
        attributes: dict[str, Any] = self.keywords(parts) | regions
        built_in = [kind for kind in vars(ops).values() if isinstance(kind, type)]
        kinds: dict[str, Any] = {label_of(kind): kind for kind in (*_op_classes(), *built_in)}
        is_pullback = "operand" in attributes and "of" in attributes  # Its label is its op's.
        kind = ops.Pullback if is_pullback else kinds.get(call.text)
        if kind is None or kind in NOT_CALLED + ABSTRACT:
            raise call.error(f"there is no op {call.text!r}")
        return cast(ops.Op, kind(**attributes))

    def layout(self, line: Line, rank: int) -> Layout:
        """Reads the layout that may follow a type, such as `NHWC` or `order(0, 1, 2, 8 of 1)`."""
        if any(map(line.skip, ("NWC", "NHWC", "NDHWC"))):
            return Layout.channels_last(rank)
        if not line.skip("order", "("):
            return Layout.plain(rank)

        def entry() -> tuple[int, int | None]:
            """Reads `axis` or `size of axis`, and returns the axis and any block size."""
            first = self.size(line.take("number"))
            return (self.size(line.take("number")), first) if line.skip("of") else (first, None)

        start = line.next
        entries = line.several(entry, ")")
        line.expect(")")
        order = tuple(axis for axis, size in entries if size is None)
        blocks = [(axis, size) for axis, size in entries if size is not None]
        blocks_fit = len(blocks) <= 1 and all(axis < rank and size >= 1 for axis, size in blocks)
        if sorted(order) != list(range(rank)) or not blocks_fit:
            raise start.error(f"an order names each of the {rank} axes once, and at most one block")
        if not blocks:
            return Layout(order)
        return Layout(order, blocks[0], inner=len(entries) - 1 - entries.index(blocks[0]))

    def type(self, line: Line) -> TensorType:
        """Reads a type such as `f32[1, 3, 8, 8] as float16 aligned NHWC`."""
        term = line.term(PRIMARY)
        if term.kind != "subscript" or term.text not in DTYPES_BY_SHORT_NAME:
            raise term.error(
                "expected a type such as f32[1, 3]; "
                f"the dtypes are {', '.join(DTYPES_BY_SHORT_NAME)}"
            )
        shape = tuple(self.size(part, 0) for part in term.parts)
        storage: Any = None
        if line.skip("as"):
            storage = line.take("name").text
            if storage not in get_args(Narrow):
                raise term.error(f"{storage!r} is no narrow format")
        aligned = line.skip("aligned")
        tail_padded = line.skip("tail_padded")
        dtype, layout = DTYPES_BY_SHORT_NAME[term.text], self.layout(line, len(shape))
        return TensorType(shape, dtype, layout, storage, aligned, tail_padded)
