"""Lowers an exported program, with torch's own passes, to pure ops that all have converters.

    y.add_(1)                   y2 = add(y, 1)
    z = addcmul(y, a, b)  ->    z = add(y2, mul(a, b))

An op that has a converter stays whole. The `refuse_...` functions raise UnsupportedError: for what
torch would lower wrongly, and for what is still unsupported afterwards.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from tinyconv.errors import UnsupportedError
from tinyconv.frontends.builder.gathering import DATA_DEPENDENT
from tinyconv.frontends.pytorch.effects import may_overlap_itself, operands_written_by
from tinyconv.frontends.pytorch.exported import op_name, user_inputs, written_placeholders
from tinyconv.frontends.pytorch.folding import varying_calls
from tinyconv.frontends.pytorch.translation import has_converter
from tinyconv.torch_internals import depends_on_data, hint_of, size_ranges, tensors_in


def functional_form(exported: ExportedProgram) -> ExportedProgram:
    """Returns the program without in-place ops, and with unknown ops decomposed where torch can."""
    available = torch.export.default_decompositions()
    chosen: dict[Any, Any] = {}
    while True:  # A decomposition may bring further unknown ops.
        with _hiding_derived_ranges(exported):
            exported = exported.run_decompositions(dict(chosen))
        inputs = [*user_inputs(exported), *written_placeholders(exported)]
        calls = varying_calls(exported.graph.nodes, inputs)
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


def _repeats_elements(example: torch.Tensor) -> bool:
    """Tells whether a tensor overlaps itself, at the traced sizes or along a dynamic axis."""
    sizes = [hint_of(size) for size in example.shape]
    strides = [hint_of(stride) for stride in example.stride()]
    if None in (*sizes, *strides):  # A size that depends on data is refused for that.
        return False
    for size, stride in zip(example.shape, strides, strict=True):
        if type(size) is not int and stride == 0:
            return True
    return may_overlap_itself(torch.empty_strided(sizes, strides, device="meta"))


def refuse_overlapping_writes(exported: ExportedProgram) -> None:
    """Refuses a write to a tensor whose elements share memory.

    torch removes such a write wrongly: it adds up what each copy of an element is changed by.
    """
    for node in exported.graph.nodes:
        if torch.Tag.inplace_view in getattr(node.target, "tags", ()):  # It writes no element.
            continue
        if any(_repeats_elements(target.meta["val"]) for target in operands_written_by(node)):
            raise UnsupportedError(
                f"{op_name(node)} {node.name!r} writes to a tensor whose elements share "
                "memory, as after `expand`; clone it first"
            )


def refuse_unsupported(calls: Sequence[Node]) -> None:
    """Refuses a shape that depends on data, and then all ops without a converter in one error."""
    for node in calls:
        sizes = [size for x in tensors_in(node.meta.get("val")) for size in x.shape]
        if depends_on_data(sizes):
            raise UnsupportedError(
                f"{op_name(node)} {node.name!r}: {DATA_DEPENDENT}; import the part of the model "
                'before it, or let torch.compile(model, backend="tinyconv") cut it there'
            )
    missing = {op_name(node): node.name for node in calls if not has_converter(node)}
    if missing:
        listed = ", ".join(f"{op} (node {name!r})" for op, name in missing.items())
        raise UnsupportedError(
            f"these torch ops are not supported: {listed}; "
            'torch.compile(model, backend="tinyconv") leaves them to torch'
        )
