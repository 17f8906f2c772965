"""Turns what lies between a graph's quantising ops into arithmetic on whole numbers.

    %a = dequantize_linear(%x, %s, %z)                %y.sums: i32 = conv(%x, %y.weight, bits=21)
    %c = conv(%a, dequantize_linear(%w))      ->      %y.steps = multiply_add(cast(%y.sums), ...)
    %y = quantize_linear(relu(%c), %t, 0)             %y = cast(clip(nearest(%y.steps), 0, 255))

`products.py` makes the sums exact, `steps.py` requantises them, and `codes.py` moves ops such as
pools onto the bytes.

Whatever is not recognised stays as it is, and so stays right. Sums are exact and each other
step rounds in one defined way, so every instruction set gives the same results.
"""

from __future__ import annotations

from tinyconv.ir.graph import Network, Node
from tinyconv.ir.target import Cpu, Target
from tinyconv.passes.graph.rewriter import Rewriter, rewrite
from tinyconv.passes.quantization.codes import Folder, is_elementwise, keep_quantized
from tinyconv.passes.quantization.products import multiply_exactly
from tinyconv.passes.quantization.steps import requantize


def fold_quantization(network: Network, target: Target | None) -> Network:
    """Rewrites a quantised graph for a CPU. Other targets run it as written, in float."""
    is_quantized = any(is_elementwise(node, "dequantize_linear") for node in network.nodes)
    if not (is_quantized and isinstance(target, Cpu)):
        return network
    bounds: dict[str, float] = {}

    def rule(rewriter: Rewriter, node: Node) -> Node | None:
        folder = Folder(rewriter, bounds)
        if not node.type.size or folder.is_constant(node):
            return None
        if is_elementwise(node, "quantize_linear"):
            return requantize(folder, node)
        return multiply_exactly(folder, node, target) or keep_quantized(folder, node)

    return rewrite(network, rule)
