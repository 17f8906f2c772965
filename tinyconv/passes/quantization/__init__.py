"""Turns what lies between a graph's quantising ops into arithmetic on whole numbers.

    %a = dequantize_linear(%x, %s, %z)                %y.sums: i32 = conv(%x, %y.weight, bits=21)
    %c = conv(%a, dequantize_linear(%w))      ->      %y.steps = multiply_add(cast(%y.sums), ...)
    %y = quantize_linear(relu(%c), %t, 0)             %y = cast(clip(nearest(%y.steps), 0, 255))

Whatever it does not recognise stays as it is, and so stays right. Sums are exact and each other
step rounds in one defined way, so every instruction set gives the same results.
"""

from __future__ import annotations

from tinyconv.ir.graph import Network, Node
from tinyconv.ir.target import Cpu, Target
from tinyconv.passes.graph.rewriter import Rewriter, rewrite
from tinyconv.passes.quantization.codes import Reader, is_call, keep_coded
from tinyconv.passes.quantization.products import multiply_exactly
from tinyconv.passes.quantization.steps import requantize


def fold_quantization(network: Network, target: Target | None) -> Network:
    is_quantized = any(is_call(node, "dequantize_linear") for node in network.nodes)
    if not (is_quantized and isinstance(target, Cpu)):
        return network
    bounds: dict[str, float] = {}

    def rule(rewriter: Rewriter, node: Node) -> Node | None:
        reader = Reader(rewriter, bounds)
        if not node.type.size or reader.is_constant(node):
            return None
        if is_call(node, "quantize_linear"):
            return requantize(reader, node)
        return multiply_exactly(reader, node, target) or keep_coded(reader, node)

    return rewrite(network, rule)
