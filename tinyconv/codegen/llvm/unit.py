"""Collects the text of one LLVM module while its kernels are emitted."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass, field
from typing import NamedTuple

from tinyconv.codegen.llvm.function import FunctionBuilder
from tinyconv.ir.expr import Buffer

UNNAMED = "unnamed.function"  # what a function is called until its text has been hashed


class Definition(NamedTuple):
    """Holds the text of a function that is named by its hash, with all that it needs."""

    symbol: str
    functions: tuple[str, ...]  # one has that symbol and external linkage, and calls the others
    declarations: frozenset[str]


@dataclass
class Unit:
    """Holds the functions and declarations of a whole LLVM module."""

    checked: bool  # whether every access is tested against its buffer's bounds
    functions: list[str] = field(default_factory=list)
    declarations: set[str] = field(default_factory=set)
    # The outlined nests that the functions call, each under its declaration.
    nests: dict[str, Definition] = field(default_factory=dict)

    def named_by_hash(self, prefix: str) -> Definition:
        """Returns the unit's functions, with a symbol of their own in the place of `UNNAMED`."""
        digest = hashlib.sha256("\n".join(self.functions).encode()).hexdigest()
        symbol = prefix + digest[:32]
        functions = tuple(text.replace(f"@{UNNAMED}", f"@{symbol}") for text in self.functions)
        return Definition(symbol, functions, frozenset(self.declarations))

    def set_bytes(self, function: FunctionBuilder, pointer: str, byte: int, size: int) -> None:
        """Emits a memset of `size` bytes, which may be a dynamic size."""
        self.declarations.add("declare void @llvm.memset.p0.i64(ptr, i8, i64, i1)")
        count = function.size(size)
        function.do(
            f"call void @llvm.memset.p0.i64(ptr {pointer}, i8 {byte}, i64 {count}, i1 false)"
        )

    def fill_with_nan_if_checked(
        self, function: FunctionBuilder, pointer: str, buffer: Buffer
    ) -> None:
        """In checked code, fills a buffer with NaN, which is all ones in every float."""
        if self.checked:
            self.set_bytes(function, pointer, -1, buffer.bytes)
