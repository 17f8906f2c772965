"""Turns a trace into a plan: the list of steps that a later call at the same shapes replays.

`partitioning` has said which ops form compiled segments and which stay in torch. One backward walk
over those steps then drops the dead ones, compiles each segment for the results that are read, and
finds the last use of each value, after which a call frees it.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch.fx import Node

from tinyconv.dynamo.partitioning import partition
from tinyconv.dynamo.segments import Segment, allocator_for, in_recorded_mode
from tinyconv.dynamo.traces import (
    Trace,
    is_dense,
    is_pure,
    is_view,
    root,
    run_in_torch,
    written_roots,
)

# A step reads its operands from the call's values, and adds its results to them.
RunStep = Callable[[dict[Node, Any]], None]


def _replay(node: Node, values: dict[Node, Any]) -> None:
    """Runs one op in torch. A new tensor gets the recorded strides, on which later views rely."""
    result = run_in_torch(node, values)
    example: Any = node.meta.get("val")
    is_new_tensor = isinstance(example, torch.Tensor) and not node.meta.get("base")
    if is_new_tensor and result.stride() != example.stride() and is_dense(example):
        result = allocator_for(node)().copy_(result)
    values[node] = result


def _run_on_copies(step: RunStep, operands: Sequence[Node], values: dict[Node, Any]) -> None:
    """Runs a step on copies of some operands, which it may then save for a backward pass."""
    originals = {node: values[node] for node in operands}
    with torch.enable_grad():
        values.update((node, x.clone()) for node, x in originals.items())
    step(values)
    values.update(originals)


def _has_visible_effect(node: Node, live_memory: set[Node]) -> bool:
    """Tells whether an op must run even if nothing reads its result."""
    if node.meta.get("effect"):
        return True
    return any(x in live_memory or x.op == "placeholder" for x in written_roots(node))


class ReplayPlan:
    """Computes what a traced call did, for other values of its inputs.

    `constants` has the inputs, by number, that are built into the programs. `options` go to
    `tc.compile`. `refusals` says which ops run in torch, and why.
    """

    def __init__(self, trace: Trace, constants: Mapping[int, torch.Tensor], **options: Any) -> None:
        known = {trace.inputs[number]: x.detach() for number, x in constants.items()}
        steps, self.refusals = partition(trace, known)

        # The three sets describe the steps that come after the one in hand.
        live = set(trace.graph.output_node().all_input_nodes)  # the values that they read
        live_memory = set(map(root, live))
        overwritten: set[Node] = set()  # the roots that they write, if the call needs gradients
        self._steps: list[tuple[RunStep, set[Node]]] = []  # each with the values that it reads last
        for step in reversed(steps):
            run: RunStep
            if isinstance(step, Segment):
                outputs = [node for node in step.nodes if node in live]
                if not outputs:
                    continue
                step.compile(outputs, trace.mode, **options)
                run, operands = step, step.inputs
                may_save_operands = True
            else:
                if step not in live and not _has_visible_effect(step, live_memory):
                    continue
                run = in_recorded_mode(partial(_replay, step), step, trace.mode)
                operands = step.all_input_nodes
                may_save_operands = is_pure(step) and not is_view(step)

            # A backward pass needs the operands as they were, before a later step wrote to them.
            at_risk = [node for node in operands if root(node) in overwritten]
            if may_save_operands and at_risk:
                run = partial(_run_on_copies, run, at_risk)
            self._steps.append((run, set(operands) - live))
            if trace.trains and isinstance(step, Node) and "placement" not in step.meta:
                overwritten.update(written_roots(step))
            live.update(operands)
            live_memory.update(map(root, operands))
        self._steps.reverse()

        self._trace = trace
        self._inputs = [(number, node) for number, node in enumerate(trace.inputs) if node in live]
        # Most graphs return a flat tuple, for which a call can skip the slow `unflatten`.
        leaves = tuple(range(len(trace.results)))
        self._returns_flat_tuple = trace.structure.unflatten(leaves) == leaves

    def __call__(self, tensors: Sequence[torch.Tensor]) -> Any:
        values = {node: tensors[number] for number, node in self._inputs}
        for run, last_uses in self._steps:
            run(values)
            for node in last_uses:
                del values[node]
        results = [values[x] if type(x) is Node else x for x in self._trace.results]
        if self._returns_flat_tuple:
            return tuple(results)
        return self._trace.structure.unflatten(results)
