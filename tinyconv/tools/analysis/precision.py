"""What a program made of its `precision`: which products round their operands, or why none does."""

from __future__ import annotations

from dataclasses import dataclass

from tinyconv.compiler.core import Compiled
from tinyconv.ir import ops
from tinyconv.ir.expr import Expr, loads, rounds
from tinyconv.ir.graph import Network, Node
from tinyconv.ir.ops.convolution import Product
from tinyconv.ir.target import Gpu

LAST_EXACT_STAGE = "lower_conv"


@dataclass(frozen=True)
class Rounded:
    """A product that rounds its input."""

    weight: bool  # whether it rounds that too, as it must on tensor cores
    folded: tuple[str, ...]  # the layers that are part of the weight by then


def is_product(node: Node) -> bool:
    """Of a node's first two operands."""
    op = node.op.of if isinstance(node.op, ops.Pullback) and len(node.inputs) == 2 else node.op
    return isinstance(op, Product | ops.Matmul | ops.WeightGradient)


def may_round(program: Compiled, stage: str) -> bool:
    return program.stages.index(stage) > program.stages.index(LAST_EXACT_STAGE)


def _rounded_operands(expr: Expr) -> set[str]:
    if rounds(expr):
        return {load.buffer.name for load in loads(expr)}
    return set().union(*map(_rounded_operands, expr.children))


def rounded_products(program: Compiled) -> dict[str, Rounded]:
    """By their names in the graph as built."""
    if not program.target.precision:
        return {}
    products: dict[str, list[Node]] = {}
    for node in program.graph.network.nodes:
        if is_product(node):
            products.setdefault(node.layer, []).append(node)
    stage = "lower_reductions" if isinstance(program.target, Gpu) else "form_dots"
    lowered, found = program.ir(stage), dict[str, Rounded]()
    assert isinstance(lowered, Network)
    for node in lowered.nodes:
        if not isinstance(node.op, ops.Compute) or node.layer not in products:
            continue
        is_narrow = node.op.dot and node.op.dot.x == program.target.precision
        if operands := {"weight"} if is_narrow else _rounded_operands(node.op.definition.value):
            # Attention is one layer with two products. The parts of each are named after it.
            names = [product.name for product in products[node.layer]]
            name = max(names, key=lambda n: len(n) * f"{node.name}.".startswith(f"{n}."))
            if "weight" in operands or name not in found:
                found[name] = Rounded("weight" in operands, node.folded)
    return found


def why_ignored(program: Compiled) -> str | None:
    """A sentence, if a narrow precision was allowed and nothing uses it."""
    asked, target = program.options.precision, program.target
    if asked == "float32" or rounded_products(program):
        return None
    if not (isinstance(target, Gpu) or target.precision):
        reason = "this processor has no instruction that multiplies it faster"
    elif isinstance(target, Gpu) and not target.has_tensor_cores:
        reason = f"tensor cores are used from sm_80 on, and this is sm_{target.capability}"
    else:
        reason = "no float32 convolution or matrix product here would gain from it"
    return f"The precision {asked} was ignored: {reason}."
