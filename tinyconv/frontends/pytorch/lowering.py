"""Lowers an exported program, with torch's own passes, to pure ops that all have converters.

    y.add_(1)                   y2 = add(y, 1)
    z = addcmul(y, a, b)  ->    z = add(y2, mul(a, b))

An op that has a converter stays whole. `lower` then sorts the program's nodes for the translation,
and notes the writes that torch would lower wrongly, or that a program cannot carry.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from tinyconv.errors import Error, UnsupportedError
from tinyconv.frontends.pytorch.branching import Fork
from tinyconv.frontends.pytorch.effects import may_overlap_itself, operands_written_by
from tinyconv.frontends.pytorch.exported import (
    all_nodes,
    example_of,
    known_placeholders,
    op_name,
    user_inputs,
    user_outputs,
    written_placeholders,
)
from tinyconv.frontends.pytorch.exporting import Export
from tinyconv.frontends.pytorch.failures import first_line
from tinyconv.frontends.pytorch.folding import (
    fold_constants,
    varying_calls,
    varying_calls_at_any_depth,
)
from tinyconv.frontends.pytorch.gradients import detaching_no_grad_blocks, parameter_inputs
from tinyconv.frontends.pytorch.obstacles import place_of, refusal
from tinyconv.frontends.pytorch.size_tracing import SizeCondition, tracing_sizes
from tinyconv.frontends.pytorch.state import refuse_statistics, refuse_untracked_writes, state_of
from tinyconv.frontends.pytorch.translation import has_converter
from tinyconv.torch_internals import size_ranges


@dataclass
class Lowered:
    """Holds a functional program, with its nodes sorted by what the translation does with them."""

    exported: ExportedProgram
    conditions: list[SizeCondition]  # all that it assumes of the inputs' sizes
    known: dict[Node, Any]  # the placeholders whose values are known now
    inputs: list[Node]
    parameters: dict[Node, str]  # those that become inputs, each with that input's name
    state: dict[Node, Node]  # the known placeholders that carry over, each with its new value
    written_inputs: dict[Node, Node]  # likewise with their new values
    calls: list[Node]  # those that are left to translate
    constants: dict[Node, Any]  # the values of all other nodes
    obstacles: list[Error]
    fork: Fork[Lowered] | None  # if the program only computes the test of a Python `if`

    def paths(self) -> Iterator[Lowered]:
        """Yields this program, and then all that follow its `if`."""
        yield self
        for side in self.fork.traced if self.fork else ():
            yield from side.paths()


def lower(export: Export, has_dynamic_sizes: bool, input_names: Mapping[str, str]) -> Lowered:
    """Lowers a program. `input_names` names the input for each parameter that becomes one."""
    obstacles = [
        *_raised(refuse_overlapping_writes, export.program),
        *_raised(refuse_untracked_writes, export.program),
    ]
    try:
        with (
            detaching_no_grad_blocks(export.program, export.gradient_obstacles),
            tracing_sizes(has_dynamic_sizes) as further_conditions,
        ):
            exported = functional_form(export.program)
    except (RuntimeError, AssertionError) as error:
        why = UnsupportedError(f"torch cannot remove its in-place ops: {first_line(error)}")
        raise refusal({}, obstacles or [why]) from None

    # Each placeholder is an input, a parameter that becomes an input, or known now.
    known = known_placeholders(exported)
    inputs = [node for node in user_inputs(exported) if node not in known]
    parameters = parameter_inputs(exported, input_names)
    known = {node: value for node, value in known.items() if node not in parameters}

    # A write to an input becomes a further output. One to a known tensor may make that state.
    written = written_placeholders(exported)
    state = state_of(exported, known, user_outputs(exported))
    obstacles += _raised(refuse_statistics, exported, state)
    calls = varying_calls(exported.graph.nodes, [*inputs, *parameters, *state])
    fork = export.fork
    return Lowered(
        exported,
        conditions=[*export.conditions, *further_conditions],
        known=known,
        inputs=inputs,
        parameters=parameters,
        state=state,
        written_inputs={node: new for node, new in written.items() if node not in known},
        calls=calls,
        constants=fold_constants(exported.graph_module, known, set(calls)),
        obstacles=obstacles,
        fork=fork.map(lambda x: lower(x, has_dynamic_sizes, input_names)) if fork else None,
    )


def _raised(check: Callable[..., None], *arguments: Any) -> list[Error]:
    try:
        check(*arguments)
    except UnsupportedError as error:
        return [error]
    return []


def functional_form(exported: ExportedProgram) -> ExportedProgram:
    """Returns the program without in-place ops, and with unknown ops decomposed where torch can."""
    available = torch.export.default_decompositions()
    chosen: dict[Any, Any] = {}
    while True:  # A decomposition may bring further unknown ops.
        with _hiding_derived_ranges(exported):
            exported = exported.run_decompositions(dict(chosen))
        inputs = [*user_inputs(exported), *written_placeholders(exported)]
        calls = varying_calls_at_any_depth(exported.graph, inputs)
        unknown = [node.target for node in calls if not has_converter(node)]
        further = {op: available[op] for op in unknown if op not in chosen and op in available}
        if not further:
            return exported
        chosen |= further


@contextmanager
def _hiding_derived_ranges(exported: ExportedProgram) -> Iterator[None]:
    """Hides the range that torch loads for a dimension such as `2 * n`, and would then fail on."""
    ranges = size_ranges(exported)
    derived = {size: ranges.pop(size) for size in list(ranges) if not size.is_Symbol}
    try:
        yield
    finally:
        ranges.update(derived)


def _repeats_elements(node: Node) -> bool:
    """Tells whether a tensor overlaps itself, at the traced sizes or along a dynamic axis."""
    example = example_of(node)
    for size, stride in zip(node.meta["val"].shape, example.stride(), strict=True):
        if type(size) is not int and stride == 0:
            return True
    return may_overlap_itself(example)


def refuse_overlapping_writes(exported: ExportedProgram) -> None:
    """Refuses a write to a tensor whose elements share memory.

    torch removes such a write wrongly: it adds up what each copy of an element is changed by.
    """
    for node in all_nodes(exported.graph_module):
        if torch.Tag.inplace_view in getattr(node.target, "tags", ()):  # It writes no element.
            continue
        if any(map(_repeats_elements, operands_written_by(node))):
            raise UnsupportedError(
                f"{op_name(node)} ({place_of(node)}) writes to a tensor whose elements share "
                "memory, as after `expand`; clone it first"
            )
