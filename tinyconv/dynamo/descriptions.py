"""Describes a trace in a form that can be stored and compared, at symbolic or at given sizes.

Equal descriptions give equal plans. So they tell whether a trace on fake tensors agrees with the
real call, and whether a graph can use the plan that was made for another.
"""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from itertools import filterfalse
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from tinyconv.dynamo.formulas import CallSymbols, Code, SizeFormula, text_of
from tinyconv.dynamo.traces import Trace
from tinyconv.frontends.pytorch.exported import is_number, op_name
from tinyconv.torch_internals import hint_of

aten = torch.ops.aten
# These keys of a node's `meta` say what it does. traces.py explains them.
NOTES = ("device", "mode", "autocast", "base", "writes", "effect", "needs_grad", "placement")


class TraceDescription(NamedTuple):
    """Holds a trace's numbers apart from all the rest."""

    skeleton: str  # a hash of the ops, of what each reads, and of the dtypes and ranks
    numbers: SizeFormula  # the shapes, the strides, and the numbers among the arguments

    def equals_at(self, symbols: CallSymbols, exact: TraceDescription) -> bool:
        """Tells whether, with these values of its symbols, it is one that has none."""
        if self.skeleton != exact.skeleton:
            return False
        # Unlike `==`, the text tells 0.0 from -0.0, and finds NaN equal to itself.
        return repr(self.numbers.at(symbols)) == repr(exact.numbers.at(()))


def describe(trace: Trace) -> TraceDescription:
    """Describes all that a plan would be made from."""
    return _description_of(_DescriptionWriter(trace, at_hints=False).rows(trace))


def first_difference(symbolic: Trace, symbols: CallSymbols, real: Trace) -> str | None:
    """Names the first op at which two traces of one call differ in shapes, strides or aliases."""
    traces = (_DescriptionWriter(trace, at_hints=True).rows(trace) for trace in (symbolic, real))
    for ours, theirs in zip(*traces, strict=False):  # Each ends in its output.
        if not _description_of([ours]).equals_at(symbols, _description_of([theirs])):
            return str(theirs.name)
    return None


class _NodeDescription(NamedTuple):
    """Describes one node."""

    name: str
    skeleton: object
    numbers: list[Any]


def _description_of(rows: Sequence[_NodeDescription]) -> TraceDescription:
    skeleton = hashlib.sha256(repr([row.skeleton for row in rows]).encode()).hexdigest()
    return TraceDescription(skeleton, SizeFormula.of([row.numbers for row in rows]))


class _DescriptionWriter:
    """Turns the parts of a trace into plain data, and collects the numbers that it leaves out.

    If it is `at_hints`, it describes only what torch has done in the call that was recorded.
    """

    def __init__(self, trace: Trace, at_hints: bool) -> None:
        self.at_hints = at_hints
        self.numbers: list[Any] = []  # of the node in hand
        self.order: dict[Node, int] = {}
        self.returned = set(trace.graph.output_node().all_input_nodes)

    def rows(self, trace: Trace) -> list[_NodeDescription]:
        rows: list[_NodeDescription] = []
        for node in filterfalse(is_number, trace.graph.nodes):
            is_whole = self._is_whole_view(node)
            if is_whole and node not in trace.results:
                self.order[node] = self.order[node.all_input_nodes[0]]
                continue
            self.order[node], self.numbers = len(rows), []
            skeleton = self._value(node.args[0]) if is_whole else self._node(node)
            if node.op == "output":
                skeleton = skeleton, repr(trace.structure), trace.mode, trace.trains
            name = op_name(node) if node.op == "call_function" else node.op
            rows.append(_NodeDescription(name, skeleton, self.numbers))
            if not self.at_hints and (decomposition := node.meta.get("decomposition")):
                rows += self.rows(decomposition)
        return rows

    def _is_whole_view(self, node: Node) -> bool:
        """Tells whether it is like `x[:]`. Indexing leaves that out only where sizes are fixed."""
        if node.target not in (aten.slice.Tensor, aten.alias.default):
            return False
        whole = node.all_input_nodes[0]
        spell = hint_of if self.at_hints else text_of
        part_sizes, whole_sizes = (list(map(spell, x.meta["val"].shape)) for x in (node, whole))
        return part_sizes == whole_sizes and node.meta["mode"] == whole.meta["mode"]

    def _node(self, node: Node) -> object:
        target = getattr(node.target, "__qualname__", None), str(node.target).partition(" at ")[0]
        notes = [self._value(node.meta.get(key) or None) for key in NOTES]
        return target, self._value((node.args, node.kwargs)), notes, self._result(node)

    def _result(self, node: Node) -> object:
        example = node.meta.get("val")
        if not isinstance(example, torch.Tensor):
            return None
        for size, stride in zip(example.shape, example.stride(), strict=True):
            # The stride of an axis of size 1 moves no element, and torch's kernels differ on it.
            # But in a result it can choose the memory format of the caller's next op.
            if_it_moves = Code(f"{text_of(stride)} * ({text_of(size)} > 1)")
            self.numbers += [size, stride if node in self.returned else if_it_moves]
        return example.dtype, example.ndim

    def _value(self, value: Any) -> object:
        if isinstance(value, Node):
            return self._value(value.meta["val"]) if is_number(value) else self.order[value]
        if isinstance(value, tuple | list):
            return list(map(self._value, value))
        if isinstance(value, dict):
            return {key: self._value(item) for key, item in value.items()}
        if isinstance(value, torch.Tensor):  # It is a literal.
            return value.dtype, value.shape, value.tolist()
        if type(value) in (int, float, torch.SymInt, torch.SymFloat):
            self.numbers.append(value)
            return "number"
        return repr(value)
