"""For a quantised graph: how far two right results may differ, and which layers lose most."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from tinyconv.ir.graph import Binding, Network, Node
from tinyconv.ir.ops.convolution import Product
from tinyconv.ir.ops.matrices import Matmul
from tinyconv.tools.analysis.differences import relative_error
from tinyconv.tools.display.results import Line, Table, names
from tinyconv.tools.reference.graphs import values_with_torch
from tinyconv.tools.reference.rounding import apply_any

# A value this near a tie, in steps, is taken to round either way. Later layers spread the flip.
NEAR_TIE, TIMES_FLIPS = 1 / 16, 3
MOST_LAYERS = 8


def quantizers(network: Network) -> list[Node]:
    """Those of weights round the same way in every call."""
    found = (node for node in network.nodes if node.op.label == "quantize_linear")
    return [node for node in found if network.bindings[node.name] == Binding.INPUT]


class QuantizedReference:
    def __init__(self, network: Network, inputs: Sequence[Tensor]) -> None:
        self.network, self.inputs = network, inputs
        self.values = values_with_torch(network, inputs, "float64", apply_any)

    def bounds(self) -> dict[str, float]:
        """For each value, the error that flips explain."""
        generator, own = (
            torch.Generator().manual_seed(0),
            {n.name for n in quantizers(self.network)},
        )

        def shaken(node: Node, operands: list[Tensor]) -> Tensor:
            if node.name in own:
                noise = 2 * torch.rand(operands[0].shape, generator=generator) - 1
                operands = [operands[0] + NEAR_TIE * noise * operands[1], *operands[1:]]
            return apply_any(node, operands)

        values = values_with_torch(self.network, self.inputs, "float64", shaken)
        errors = ((n, relative_error(x.numpy(), self.values[n].numpy())) for n, x in values.items())
        return {name: TIMES_FLIPS * error for name, error in errors if error < float("inf")}

    def losses(self) -> Iterator[tuple[float, str]]:
        """What rounding a value costs each product that reads it, or else the value itself."""
        network, values = self.network, self.values
        for cells in quantizers(network):
            exact = values[cells.inputs[0]]
            for rounded in (n for n in network.readers(cells) if n.op.label == "dequantize_linear"):
                readers = [
                    n for n in network.readers(rounded) if isinstance(n.op, Product | Matmul)
                ]
                for node in readers:
                    operands = [exact if x == rounded.name else values[x] for x in node.inputs]
                    yield _distance(values[node.name], apply_any(node, operands)), node.layer
                if not readers:
                    yield _distance(values[rounded.name], exact), network[cells.inputs[0]].layer

    def parts(self) -> Iterator[Line | Table]:
        worst: dict[str, float] = {}
        for loss, layer in sorted(self.losses(), reverse=True):
            worst.setdefault(layer, loss)
        if worst:
            yield Line("The layers that lose most when values are quantised:")
            rows = [[names([layer]), f"{loss:.2%}"] for layer, loss in worst.items()]
            yield Table(("layer", "error of its result"), rows[:MOST_LAYERS])


def _distance(got: Tensor, want: Tensor) -> float:
    return float(((got - want).norm() / want.norm()).nan_to_num(0))
