"""Tells a wrong result from a discrete choice that rounding has tipped the other way.

A score of 0.50000001 in float64 may be 0.49999999 in a right program. A box is then dropped, and
all that follows differs, even in shape. No bound can allow for that. So the reference runs again,
and takes over each choice of the program's that the program's own operands justify, provided that
those are within their bound. It computes every float itself, so the outputs' bounds still hold.
ONNX Runtime computes in float32 too, so it is followed in the same way.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tinyconv.ir import ops
from tinyconv.ir.arrays import real_array, to_tensor
from tinyconv.ir.evaluate import Array
from tinyconv.ir.graph import Network, Node
from tinyconv.tools.analysis.differences import relative_error
from tinyconv.tools.reference.choices import PinnedChoices, makes_a_choice
from tinyconv.tools.reference.graphs import run_with_torch, values_with_torch
from tinyconv.tools.reference.rounding import apply_any
from tinyconv.tools.runs import Run, ValueLog


class Followed(NamedTuple):
    """The reference's outputs, once it has followed the program's close calls."""

    outputs: list[Array]
    tipped: list[str]  # the layers whose choices it took over
    close: list[str]  # the layers with an element that rounding could tip


class _Choice(NamedTuple):
    operands: list[Tensor]
    result: Tensor


def errors_in_float32(network: Network, tensors: Sequence[Tensor]) -> dict[str, float]:
    """Returns torch's own error in each float value, which is large in an ill-conditioned model."""
    choices = PinnedChoices(network)
    exact = values_with_torch(network, tensors, "float64", choices.recording(apply_any))
    single = values_with_torch(network, tensors, "float32", choices.repeating(apply_any))
    floats = (name for name, value in single.items() if value.is_floating_point())
    errors = {x: relative_error(real_array(single[x]), real_array(exact[x])) for x in floats}
    return {name: error for name, error in errors.items() if math.isfinite(error)}


def _choices_of(
    network: Network, tensors: Sequence[Tensor], stored: Mapping[Run, Array]
) -> dict[Run, _Choice]:
    """Returns the program's choices. What fusion has hidden is computed from what was stored."""
    choices = ValueLog()

    def apply(node: Node, operands: list[Tensor]) -> Tensor:
        run, result = choices.next_run(node.name), apply_any(node, operands)
        if run in stored and stored[run].shape == result.shape:
            result = to_tensor(stored[run].copy())
        if makes_a_choice(node, operands):
            choices[run] = _Choice(operands, result)
        return result

    run_with_torch(network, tensors, "float32", apply)
    return choices


def _equal(first: Tensor, second: Tensor) -> bool:
    return not relative_error(real_array(first), real_array(second))


def _within_reach(node: Node, operands: list[Tensor], bound: float) -> list[Tensor]:
    """Returns an element-wise op's results if its first operand is off by `bound`, either way.

    Operands that are equal in float64 stay so, since `>` and `>=` must not pass for each other.
    """
    x, *others = operands
    if not isinstance(node.op, ops.Elementwise) or not x.is_floating_point() or not x.numel():
        return []
    reach = bound * x.nan_to_num(0, 0, 0).abs().max() * (x != (others[0] if others else x.round()))
    return [apply_any(node, [x + sign * reach, *others]) for sign in (-1, 1)]


def follow_close_calls(
    network: Network,
    tensors: Sequence[Tensor],
    stored: Mapping[Run, Array],
    bound_of: Callable[[str], float],
) -> Followed:
    """Runs the reference with the choices of a program that has `stored` these values.

    `bound_of` gives the error that a value may have.
    """
    theirs, runs = _choices_of(network, tensors, stored), ValueLog()
    tipped: dict[str, None] = {}
    close: dict[str, None] = {}

    def is_justified(node: Node, operands: list[Tensor], choice: _Choice) -> bool:
        for name, got, want in zip(node.inputs, choice.operands, operands, strict=True):
            bound = bound_of(name) if want.is_floating_point() else 0.0
            if relative_error(real_array(got), real_array(want)) > bound:
                return False
        return _equal(choice.result, apply_any(node, choice.operands))

    def apply(node: Node, operands: list[Tensor]) -> Tensor:
        choice, result = theirs.get(runs.next_run(node.name)), apply_any(node, operands)
        if choice is None:
            return result
        reachable = _within_reach(node, operands, max(map(bound_of, node.inputs)))
        if not all(_equal(other, result) for other in reachable):
            close[node.layer] = None
        if choice.result.shape != result.shape or _equal(choice.result, result):
            return result
        is_reached = torch.stack([choice.result == x for x in (result, *reachable)]).any(0).all()
        if not (is_reached or is_justified(node, operands, choice)):
            return result
        tipped[node.layer] = None
        return choice.result

    outputs = run_with_torch(network, tensors, "float64", apply)
    return Followed(list(map(real_array, outputs)), list(tipped), list(close))
