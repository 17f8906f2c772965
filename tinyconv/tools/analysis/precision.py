"""Finds what a program made of the option `precision`: which products round their operands.

The option only allows rounding, and the planner decides layer by layer. `compare` needs the
outcome to set its bounds, and the profile reports it.
"""

from __future__ import annotations

from dataclasses import dataclass

from tinyconv.compiler.core import Compiled
from tinyconv.ir import ops
from tinyconv.ir.expr import Expr, loads, rounds
from tinyconv.ir.graph import Network, Node
from tinyconv.ir.target import Gpu

LAST_EXACT_STAGE = "lower_conv"  # No operand is rounded up to and including this stage.


@dataclass(frozen=True)
class Rounded:
    """Describes a convolution or a matrix product that rounds its input."""

    weight: bool  # whether it rounds its weight too, as it must on tensor cores
    folded: tuple[str, ...]  # the layers, such as batch norms, that are in the weight by then


def may_round(program: Compiled, stage: str) -> bool:
    """Tells whether a stage is late enough to have rounded operands."""
    return program.stages.index(stage) > program.stages.index(LAST_EXACT_STAGE)


def rounded_products(program: Compiled) -> dict[str, Rounded]:
    """Returns the products that round an operand, by their names in the graph as built."""
    if not program.target.precision:
        return {}
    products: dict[str, list[str]] = {}  # by layer
    for node in filter(_may_be_product, program.graph.network.all_nodes()):
        products.setdefault(node.layer, []).append(node.name)
    lowered = program.ir("lower_reductions" if isinstance(program.target, Gpu) else "form_dots")
    assert isinstance(lowered, Network)
    rounded: dict[str, Rounded] = {}
    for node in lowered.all_nodes():
        if not isinstance(node.op, ops.Compute):
            continue
        if node.op.dot and node.op.dot.x == program.target.precision:
            operands = {"weight"}  # A narrow dot product rounds its weight as well as its input.
        else:
            operands = _rounded_operands(node.op.definition.value)
        if not operands:
            continue
        # After common-subexpression elimination, one node can stand for several layers.
        for layer in filter(products.__contains__, node.layers):
            name = _owner(layer + node.name.removeprefix(node.layer), products[layer])
            if "weight" in operands or name not in rounded:
                rounded[name] = Rounded("weight" in operands, node.folded)
    return rounded


def why_ignored(program: Compiled) -> str | None:
    """Returns a sentence that says why, if a narrow precision was allowed and nothing uses it."""
    allowed, target = program.options.precision, program.target
    if allowed == "float32" or rounded_products(program):
        return None
    if not (isinstance(target, Gpu) or target.precision):
        reason = "this processor has no instruction that multiplies it faster"
    elif isinstance(target, Gpu) and not target.has_tensor_cores:
        reason = f"tensor cores are used from sm_80 on, and this is sm_{target.capability}"
    else:
        reason = "no float32 convolution or matrix product here would gain from it"
    return f"The precision {allowed} was ignored: {reason}."


def _may_be_product(node: Node) -> bool:
    """Tells whether a node is a product, the gradient of one, or a user's op, which may be one."""
    if not node.op.is_built_in:
        return True
    if isinstance(node.op, ops.Pullback) and len(node.inputs) == 2:
        return node.op.of.is_product
    return node.op.is_product


def _rounded_operands(expr: Expr) -> set[str]:
    """Returns the names of the operands that an expression reads under a rounding."""
    if rounds(expr):
        return {load.buffer.name for load in loads(expr)}
    return set().union(*map(_rounded_operands, expr.children))


def _owner(part: str, products: list[str]) -> str:
    """Returns which of a layer's products a lowered node is a part of, and so is named after.

    Most layers have one product, but attention has two.
    """
    prefixes = [name for name in products if f"{part}.".startswith(f"{name}.")]
    return max(prefixes, key=len, default=products[0])
