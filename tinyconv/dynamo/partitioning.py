"""Divides a trace between compiled programs and torch.

Runs of pure ops that tinyconv supports become segments. All else stays in torch, op by op and in
order: writes, random ops, and views that outlive a program. So the call's aliasing, strides and
state are torch's own. traces.py defines the keys of a node's `meta`, and its *root*: the node that
owns its memory.

    a = conv(x); b = relu(a)          Segment(a, b)
    c = b.sort()[0]             ->    sort, in torch
    d = c * 2; e = d[0]               Segment(d), then the view e in torch

An op in torch ends the open segment only if it must come after it. Any other goes ahead, as does a
random draw (see `draws`) or a lookup of the call's own indices.

An op on constants alone runs now. One on weights and constants joins the *prologue*, which runs
whenever the weights are packed, and its result is a weight in turn.
"""

from __future__ import annotations

import operator
import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from tinyconv.dynamo.payoff import bytes_of
from tinyconv.dynamo.plans import LOOKUP
from tinyconv.dynamo.segments import KnownValues, Segment, TraceTranslation, dynamic_sizes
from tinyconv.dynamo.traces import (
    Trace,
    is_dense,
    is_pure,
    is_view,
    may_need_gradient,
    read_roots,
    root,
    run_in_torch,
    written_roots,
)
from tinyconv.errors import Error, UnsupportedError
from tinyconv.frontends.builder.graph import Value
from tinyconv.frontends.pytorch.effects import arguments_by_name
from tinyconv.frontends.pytorch.exported import example_of, op_name
from tinyconv.ir import ops
from tinyconv.ir.ops.elementwise import QUANTIZING
from tinyconv.ir.regions import Measure
from tinyconv.torch_internals import map_tensors

DIVISIONS = ("div", "floor_divide", "remainder", "fmod")
PRODUCTS = ("linear", "matmul", "mm", "addmm")
SORTS = ("topk", "sort", "argsort")
# The last two look up each sample's class.
LOOKUPS = re.compile(
    r"embedding(_bag)?|index(_select)?|gather|take(_along_dim)?|grid_sampler.*"
    r"|cross_entropy_loss|nll_loss.*"
)


class TracePartition(NamedTuple):
    """Says where each op of a trace runs."""

    steps: list[Segment | Node]  # in order; a node runs in torch, if anything needs it
    prologue: list[tuple[Node, dict[Node, Any]]]  # each op with its constant operands
    refusals: dict[str, str]  # by name, why each kind of op that stays in torch does so
    small_ops: int  # how many more stay there, since their segments would not repay compiling


def partition(
    trace: Trace,
    constants: dict[Node, Any],
    weights: Iterable[Node],
    frozen: Iterable[Node],
    least_bytes: int,
) -> TracePartition:
    """Divides the trace. A program may embed the inputs in `constants`, and pack the `weights`.

    A segment without a convolution or a product stays in torch, unless it moves `least_bytes`. So
    does the product of one row with a weight of that size, unless the weight is among the `frozen`.
    """
    known = KnownValues(dict(constants), set(weights), set(), dynamic_sizes(trace))
    watched = known.weights.difference(frozen)
    large = {node for node in watched if 0 < least_bytes <= bytes_of(node.meta["val"])}
    divider = _Partitioner(known, trace.graph.output_node().all_input_nodes, large, least_bytes)
    for node in trace.graph.nodes:
        if node.op == "call_function" and node.target is not operator.getitem:
            divider.place(node)
    divider.end_segment()
    return TracePartition(divider.steps, divider.prologue, divider.refusals, divider.small_ops)


def _with_items(node: Node) -> list[Node]:
    """Returns an op and its `getitem`s, which stay together since a program returns no tuples."""
    return [node, *(user for user in node.users if user.target is operator.getitem)]


def _feeds_gradient_path(node: Node) -> bool:
    """Tells whether a gradient may reach the value from a later op of the trace."""
    readers = [user for user in node.users if user.op != "output"]
    return may_need_gradient(node) and any(reader.meta.get("needs_grad") for reader in readers)


def _has_better_gradient_in_torch(op: ops.Op) -> bool:
    """Tells whether training should leave the op to torch.

    torch has one kernel for the whole gradient of a lookup such as `grid_sample`. That of a fake
    quantisation is its own straight-through estimate.
    """
    is_quantizing = isinstance(op, ops.Elementwise) and op.function in QUANTIZING
    return is_quantizing or isinstance(op, ops.Gather)


def _has_sparse_gradient(node: Node) -> bool:
    if op_name(node) not in ("embedding", "gather"):
        return False
    arguments = arguments_by_name(node.target, node.args, node.kwargs)
    return bool(arguments.get("sparse") or arguments.get("sparse_grad"))


class _Partitioner:
    """Goes through a trace once, and adds each op to the open segment or to the steps."""

    def __init__(
        self, known: KnownValues, results: Sequence[Node], large: set[Node], least_bytes: int
    ) -> None:
        self.steps: list[Segment | Node] = []
        self.prologue: list[tuple[Node, dict[Node, Any]]] = []
        self.refusals: dict[str, str] = {}  # by the op's name
        self.least_bytes, self.small_ops = least_bytes, 0
        self.large_weights = large  # among those that each call would hash
        self.known = known  # It changes as ops are placed.
        # If a call returns both `a` and `relu(a)`, a hook from `a.register_hook` must see the
        # gradient through the relu too. So no such result shares a program with its readers.
        self.hookable = set(filter(_feeds_gradient_path, results))

        self.segment: Segment | None = None
        self.deferred: list[Node] = []  # the views and effects that follow the segment
        self.waiting: set[Node] = set()  # the segment's nodes, and those
        self.deferred_writes: set[Node] = set()  # the roots that those effects will write

    def place(self, node: Node) -> None:
        """Decides where one op runs."""
        group = _with_items(node)
        if self._must_follow_segment(node):
            self.end_segment()

        if node.meta.get("placement") == "late":
            self._defer(group)
            self.deferred_writes.update(written_roots(node))
        elif self._is_foldable(node):
            for member in group:
                self.known.constants[member] = run_in_torch(member, self.known.constants)
            self._keep_in_order(group)
        elif "placement" in node.meta:
            self._leave_to_torch(group)
        elif self._reads_only_weights(node):
            self._add_to_prologue(group)
            self._keep_in_order(group)
        elif self._reads_a_large_weight_once(node):
            self.small_ops += 1
            self._leave_to_torch(group)
        elif refusal := self._refusal(group):
            if not self._only_moves_data(node):
                self.refusals.setdefault(op_name(node), refusal)
            self._leave_to_torch(group)
        elif is_view(node) and not self.hookable.isdisjoint(group):
            self._leave_to_torch(group)
        elif is_view(node):
            self.known.views.update(group)
            self._keep_in_order(group)
        else:
            self._add_to_segment(group)

    def end_segment(self) -> None:
        """Appends the open segment, if there is one, and then all that has waited for it."""
        if self.segment and self.segment.is_worthwhile(self.least_bytes):
            self.steps.append(self.segment)
        elif self.segment:
            self.small_ops += len(self.segment.nodes)
            self.deferred = sorted([*self.segment.nodes, *self.deferred])  # in the trace's order
        self.steps += self.deferred
        self.segment = None
        self.deferred = []
        self.waiting = set()
        self.deferred_writes = set()

    def _leave_to_torch(self, group: Sequence[Node]) -> None:
        if not self._can_go_ahead(group[0]):
            self.end_segment()
        self.steps += group
        self._forget_values_in(written_roots(group[0]))

    def _keep_in_order(self, group: Sequence[Node]) -> None:
        """Places an op that no segment needs to have run, and that thus ends none."""
        if self._can_go_ahead(group[0]):
            self.steps += group
        else:
            self._defer(group)

    def _defer(self, group: Sequence[Node]) -> None:
        self.deferred += group
        self.waiting.update(group)

    def _add_to_segment(self, group: Sequence[Node]) -> None:
        device = group[0].meta["device"]
        if self.segment is None or self.segment.device != device:
            self.end_segment()
            self.segment = Segment(TraceTranslation(self.known), device)
        for node in group:
            self.segment.add(node)
        self.waiting.update(group)

    def _must_follow_segment(self, node: Node) -> bool:
        """Tells whether the op reads a deferred write, or a hookable result of the segment."""
        if not self.deferred_writes.isdisjoint(read_roots(node)):
            return True
        if self.segment is None or not node.meta.get("needs_grad"):
            return False
        hookable_operands = self.hookable.intersection(node.all_input_nodes)
        return not hookable_operands.isdisjoint(self.segment.nodes)

    def _can_go_ahead(self, node: Node) -> bool:
        """Tells whether an op may run before the open segment, and the ops that wait for that."""
        if not self.waiting.isdisjoint(node.all_input_nodes):
            return False
        written = set(written_roots(node))
        # Another library's op may do anything, and an input may share its memory with another.
        is_foreign = getattr(node.target, "namespace", "aten") != "aten"
        if (
            is_foreign or any(x.op == "placeholder" for x in written)
        ) and "placement" not in node.meta:
            return False
        return not written or all(written.isdisjoint(read_roots(x)) for x in self.waiting)

    def _is_foldable(self, node: Node) -> bool:
        """Tells whether the op can run once, now, instead of on every call."""
        writes_input = any(memory.op == "placeholder" for memory in written_roots(node))
        if writes_input or node.meta.get("effect"):
            return False
        return all(operand in self.known.constants for operand in node.all_input_nodes)

    def _reads_only_weights(self, node: Node) -> bool:
        return is_pure(node) and all(map(self.known.is_fixed, node.all_input_nodes))

    def _reads_a_large_weight_once(self, node: Node) -> bool:
        """Tells whether it is a product of one row, which takes no longer than hashing a weight."""
        if op_name(node) not in PRODUCTS or self.large_weights.isdisjoint(read_roots(node)):
            return False
        return all(type(size) is int and size == 1 for size in node.meta["val"].shape[:-1])

    def _add_to_prologue(self, group: Sequence[Node]) -> None:
        constants = self.known.constants
        for node in group:
            # A later op may overwrite a constant as it is folded.
            operands = {x: constants[x] for x in node.all_input_nodes if x in constants}
            if node.target is torch.ops.aten.copy.default:
                # Its blank is as large as a weight, and may hold an old one's bytes.
                self.prologue.append((blank := node.all_input_nodes[0], {}))
                operands.pop(blank, None)
            self.prologue.append((node, map_tensors(torch.clone, operands)))
        self.known.weights.update(group)

    def _forget_values_in(self, overwritten: Sequence[Node]) -> None:
        """Stops treating as constants or weights the values whose memory an op in torch writes."""
        if overwritten:
            known = self.known
            for node in [node for node in known.constants if root(node) in overwritten]:
                del known.constants[node]
            known.weights.difference_update([x for x in known.weights if root(x) in overwritten])

    def _devices(self, node: Node) -> set[torch.device]:
        """Returns the devices of an op's result and of its operands that vary."""
        operands = [x for x in node.all_input_nodes if not self.known.is_fixed(x)]
        return {value.meta["device"] for value in (node, *operands) if "device" in value.meta}

    def _only_moves_data(self, node: Node) -> bool:
        """Tells whether it is a view or a copy. Leaving one to torch is not worth a warning."""
        is_transfer = op_name(node) in ("to", "_to_copy") and len(self._devices(node)) > 1
        return is_view(node) or op_name(node) in ("copy", "copy_") or is_transfer

    def _refusal(self, group: Sequence[Node]) -> str | None:
        """Returns why an op, which comes with its `getitem`s, cannot be compiled, or else None."""
        node = group[0]
        name = op_name(node)
        if node.meta.get("writes"):
            return f"{name}: it writes in place"
        if not is_pure(node):
            return f"{name}: it is random, an assertion, or not an ATen op"
        if len(self._devices(node)) > 1:
            return f"{name}: its tensors are on several devices"
        try:
            self._translate_alone(group)
        except Error as error:
            if LOOKUPS.fullmatch(name):
                return f"{name}: {LOOKUP}"
            return str(error) if name in str(error) else f"{name}: {error}"
        return None

    def _translate_alone(self, group: Sequence[Node]) -> None:
        """Translates an op into a scratch graph, and raises if it could differ from torch."""
        node = group[0]
        name = op_name(node)
        if node.meta.get("needs_grad") and _has_sparse_gradient(node):
            raise UnsupportedError("its gradient is sparse")
        scratch = TraceTranslation(self.known)
        for member in group:
            scratch.add(member)
            example = member.meta["val"]
            if not isinstance(example, torch.Tensor):
                continue
            if name in DIVISIONS and not example.is_floating_point():
                raise UnsupportedError(f"{name}: torch checks for a divisor of 0")
            is_new = is_dense(example_of(member)) and not member.meta.get("base")
            if not isinstance(scratch.results[member], Value) or not (is_new or is_view(node)):
                raise UnsupportedError(f"{name}: its result is no new tensor")

        translated = [added.op for added in scratch.graph.network.nodes]
        if node.meta.get("needs_grad") and any(map(_has_better_gradient_in_torch, translated)):
            raise UnsupportedError("torch has a better gradient for it")
        if any(isinstance(op, ops.Gather | ops.Scatter) and op.checked for op in translated):
            raise UnsupportedError(f"{name}: torch has its own error for an index out of range")
        if any(isinstance(op, Measure) for op in translated):
            raise UnsupportedError("a size in it depends on the data")
        if name in SORTS:
            raise UnsupportedError("torch has its own order for equal values")
