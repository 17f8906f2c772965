"""Holds what depends on a call's dynamic sizes as Python text, which pickles and is quick to run.

    (SymInt s7, 64, SymInt (s9 + 1) // 2)    ->    "((s7), 64, ((s9 + 1)//2),)"

The text is only ever printed from numbers and from torch's expressions, and holds none of a user's.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import lru_cache, partial
from types import CodeType
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from tinyconv.torch_internals import NAMES_IN_TEXT, SYMBOLIC_TYPES, expr_of, python_text

NAMES = NAMES_IN_TEXT | {"operator": operator}  # that a formula may use

CallSymbols = tuple[tuple[str, int | float], ...]
"""The name of each of a plan's symbols, with its value in one call."""

Allocator = Callable[[], torch.Tensor]
"""Returns an uninitialised tensor, for a program to write one result into."""


class Code(str):
    """Marks text as an expression, and not a string to quote."""


def text_of(tree: Any) -> Code:
    """Returns the Python text for a number, symbolic or not, or for nested tuples of numbers."""
    if isinstance(tree, Code):
        return tree
    if isinstance(tree, SYMBOLIC_TYPES):
        return _text_of_expression(expr_of(tree))
    if isinstance(tree, tuple | list):
        return Code("(" + "".join(f"{text_of(part)}, " for part in tree) + ")")
    return Code(f"float('{tree}')" if isinstance(tree, float) else repr(tree))


@lru_cache(1024)
def _text_of_expression(expr: Any) -> Code:
    return Code(int(expr) if expr.is_Integer else f"({python_text(expr)})")


@lru_cache(4096)
def _compiled(text: str) -> CodeType:
    return compile(text, "<sizes>", "eval")


class SizeFormula(NamedTuple):
    """Computes some numbers from a call's symbols."""

    text: str

    @classmethod
    def of(cls, tree: Any) -> SizeFormula:
        return cls(str(text_of(tree)))

    def at(self, symbols: CallSymbols) -> Any:
        return eval(_compiled(self.text), NAMES, dict(symbols))


class TensorForm(NamedTuple):
    """Describes the tensor that torch would give for a node, at any sizes."""

    geometry: SizeFormula  # of the shape and the strides
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def of(cls, node: Node) -> TensorForm:
        example = node.meta["val"]
        geometry = SizeFormula.of((example.shape, example.stride()))
        return cls(geometry, example.dtype, node.meta["device"])

    def allocator(self, symbols: CallSymbols) -> partial[torch.Tensor]:
        """Returns an allocator, whose `args` are the shape and the strides."""
        shape, strides = self.geometry.at(symbols)
        return partial(torch.empty_strided, shape, strides, dtype=self.dtype, device=self.device)
