"""Turns a trace into a plan (see `plans`).

`partitioning` has said which ops form compiled segments and which stay in torch. One backward walk
over those steps then drops the dead ones, makes each segment a program for the results that are
read, and finds the last use of each value, after which a call frees it.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from tinyconv.compiler.options import Options
from tinyconv.dynamo.formulas import SizeFormula, TensorForm
from tinyconv.dynamo.partitioning import TracePartition
from tinyconv.dynamo.plans import (
    CallPlan,
    PlannedStep,
    PlanSummary,
    ProgramStep,
    TorchStep,
    ValueName,
)
from tinyconv.dynamo.segments import Segment
from tinyconv.dynamo.traces import (
    Trace,
    function_of,
    is_dense,
    is_pure,
    is_view,
    mode_change,
    root,
    written_inputs,
    written_roots,
)
from tinyconv.frontends.pytorch.exported import example_of, is_number


def _names(nodes: Iterable[Node]) -> list[str]:
    return [node.name for node in nodes]


def _torch_step(node: Node, trace: Trace, constants: Mapping[Node, Any]) -> TorchStep:
    """Returns the step for an op. It holds those operands that are among `constants`."""
    args, kwargs = map_arg((node.args, node.kwargs), lambda x: constants.get(x, ValueName(x.name)))
    is_new_tensor = isinstance(node.meta.get("val"), torch.Tensor) and not node.meta.get("base")
    form = TensorForm.of(node) if is_new_tensor and is_dense(example_of(node)) else None
    mode, autocast = mode_change(node, trace), node.meta.get("autocast", ())
    return TorchStep(node.name, function_of(node), args, kwargs, form, mode, autocast)


def _has_visible_effect(node: Node, live_memory: set[Node]) -> bool:
    """Tells whether an op must run even if nothing reads its result."""
    if node.meta.get("effect"):
        return True
    return any(x in live_memory or x.op == "placeholder" for x in written_roots(node))


def make_plan(trace: Trace, partition: TracePartition, options: Options) -> CallPlan:
    """Returns the plan for a divided trace. Its programs are compiled when it is first loaded."""
    # The three sets describe the steps that come after the one in hand.
    live = set(trace.graph.output_node().all_input_nodes)  # the values that they read
    live_memory = set(map(root, live))
    overwritten: set[Node] = set()  # the roots that they write, if the call needs gradients
    steps: list[PlannedStep] = []
    segments: list[Segment] = []
    for part in reversed(partition.steps):
        step: TorchStep | ProgramStep
        if isinstance(part, Segment):
            outputs = [node for node in part.nodes if node in live]
            if not outputs:
                continue
            step, operands = part.as_step(outputs, trace, options), part.inputs
            segments.append(part)
            may_save_operands = True
        else:
            if part not in live and not _has_visible_effect(part, live_memory):
                continue
            step, operands = _torch_step(part, trace, {}), part.all_input_nodes
            may_save_operands = is_pure(part) and not is_view(part)

        # A backward pass needs the operands as they were, before a later step wrote to them.
        at_risk = [node for node in operands if may_save_operands and root(node) in overwritten]
        steps.append(PlannedStep(step, _names(at_risk), _names(set(operands) - live)))
        if trace.trains and isinstance(part, Node) and "placement" not in part.meta:
            overwritten.update(written_roots(part))
        live.update(operands)
        live_memory.update(map(root, operands))

    packed = {node for segment in segments for node in segment.weights}
    prologue = _prologue(partition.prologue, packed, trace)
    written = written_inputs(trace)
    leaves = tuple(range(len(trace.results)))
    compiled_ops = sum(len(segment.nodes) for segment in segments)
    return CallPlan(
        inputs={number: node.name for number, node in enumerate(trace.inputs) if node in live},
        weights={number: node.name for number, node in enumerate(trace.inputs) if node in packed},
        written=written,
        prologue=prologue,
        numbers={node.name: SizeFormula.of(node.meta["val"]) for node in live if is_number(node)},
        steps=steps[::-1],
        results=[ValueName(x.name) if isinstance(x, Node) else x for x in trace.results],
        structure=None if trace.structure.unflatten(leaves) == leaves else trace.structure,
        is_repeatable=not (written or any(node.meta.get("effect") for node in trace.graph.nodes)),
        summary=PlanSummary(
            len(segments), compiled_ops, list(partition.refusals.values()), partition.small_ops
        ),
    )


def _prologue(
    ops: Sequence[tuple[Node, Mapping[Node, Any]]], needed: set[Node], trace: Trace
) -> list[TorchStep]:
    """Returns the steps that compute the `needed` weights, and adds their operands to those."""
    steps = []
    for node, constants in reversed(ops):
        if node in needed:
            steps.append(replace(_torch_step(node, trace, constants), mode=None))
            needed.update(x for x in node.all_input_nodes if x not in constants)
    return steps[::-1]
