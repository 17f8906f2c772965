"""Keeps a symbolic trace from being used where its floats would round otherwise than Python's.

torch holds a symbolic float in sympy, which regroups it. That can change a size that follows:

    int(h * 0.7 * 10)    ->    int(7.0 * h)        At h = 90 these are 629 and 630.

So each such integer gets a condition that the two are equal. A call that fails it has its own plan.
"""

from __future__ import annotations

import builtins
import math
import operator
from typing import Any

import torch
from torch.fx import GraphModule, Interpreter, Node

from tinyconv.dynamo.formulas import Code, text_of

NUMBERS = (int, float, torch.SymInt, torch.SymFloat)
PREFIXES = {"operator.": operator, "math.": math, "torch.": torch, "": builtins}


def _spelling(function: Any) -> str | None:
    """Returns how a formula calls this function, or None if it cannot."""
    name = getattr(function, "__name__", "")
    homes = (prefix for prefix, home in PREFIXES.items() if getattr(home, name, None) is function)
    return next((prefix + name for prefix in homes), None)


class RoundingInterpreter(Interpreter):
    """Runs a graph on symbolic numbers, and collects those `conditions`."""

    def __init__(self, module: GraphModule) -> None:
        super().__init__(module)
        self.conditions: list[Code] = []
        self._floats: dict[Node, str] = {}  # the text that computes each, step by step

    def run_node(self, node: Node) -> Any:
        result = super().run_node(node)
        reads_float = not self._floats.keys().isdisjoint(node.all_input_nodes)
        if isinstance(result, torch.SymFloat) and (text := self._as_in_python(node)):
            self._floats[node] = text
        elif (
            isinstance(result, torch.SymInt) and reads_float and (text := self._as_in_python(node))
        ):
            self.conditions.append(Code(f"{text} == {text_of(result)}"))
        return result

    def _as_in_python(self, node: Node) -> str | None:
        """Returns the text of a call on numbers, or None for any other node."""
        function = _spelling(node.target)
        values, keywords = self.fetch_args_kwargs_from_env(node)
        if not function or keywords or not all(isinstance(x, NUMBERS) for x in values):
            return None
        known = (self._floats.get(x) if isinstance(x, Node) else None for x in node.args)
        operands = (text or text_of(value) for text, value in zip(known, values, strict=True))
        return f"{function}({', '.join(operands)})"
