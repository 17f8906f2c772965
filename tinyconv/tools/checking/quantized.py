"""Evaluates a quantised graph with torch, to bound its error and to find its worst layers.

A value that lies near the midpoint of two integers may be quantised to either, depending on the
order of a sum. So two right results can differ by whole steps, and `compare` must allow for that.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from tinyconv.ir.graph import BindingTime, Network, Node
from tinyconv.ir.text.values import format_name
from tinyconv.tools.analysis.differences import relative_error
from tinyconv.tools.display.results import Paragraph, Table
from tinyconv.tools.reference.choices import PinnedChoices
from tinyconv.tools.reference.graphs import values_with_torch
from tinyconv.tools.reference.rounding import apply_any

NEAR_TIE = 1 / 16  # A value within this many steps of a tie is taken to round either way.
SAFETY_FACTOR = 3  # A bound is this many times the error of one random trial.
MOST_LAYERS = 8  # in the table of losses


def quantizers(network: Network) -> list[Node]:
    """Returns the nodes that quantise activations. Weights round the same way in every call."""
    network = network.flattened
    return [
        node
        for node in network.nodes
        if node.op.label == "quantize_linear" and network.bindings[node.name] == BindingTime.INPUT
    ]


class QuantizedReference:
    """Holds every value of a quantised graph for some inputs, as torch computes it in float64."""

    def __init__(self, network: Network, inputs: Sequence[Tensor]) -> None:
        self.network = network
        self.inputs = inputs
        self._choices = PinnedChoices(network)
        self.values = values_with_torch(
            network, inputs, "float64", self._choices.recording(apply_any)
        )

    def bounds(self) -> dict[str, float]:
        """Returns, for each value, the error that near ties explain.

        It runs the graph again with a little noise before each quantiser, which flips some ties.
        """
        generator = torch.Generator().manual_seed(0)
        noisy_nodes = {node.name for node in quantizers(self.network)}

        def apply_with_noise(node: Node, operands: list[Tensor]) -> Tensor:
            if node.name in noisy_nodes:
                x, step, *rest = operands
                noise = 2 * torch.rand(x.shape, generator=generator) - 1
                operands = [x + NEAR_TIE * noise * step, step, *rest]
            return apply_any(node, operands)

        apply = self._choices.repeating(apply_with_noise)
        noisy = values_with_torch(self.network, self.inputs, "float64", apply)
        bounds = {}
        for name, value in noisy.items():
            error = relative_error(value.numpy(), self.values[name].numpy())
            if math.isfinite(error):
                bounds[name] = SAFETY_FACTOR * error
        return bounds

    def losses(self) -> Iterator[tuple[float, str]]:
        """Yields the error that each quantised value causes, with the layer that suffers it.

        That is each product that reads the value or, if there is none, the value's own layer.
        """
        network, values = self.network.flattened, self.values
        for quantizer in (node for node in quantizers(self.network) if node.name in values):
            source = network[quantizer.inputs[0]]
            exact = values[source.name]
            for rounded in network.readers(quantizer):
                if rounded.op.label != "dequantize_linear" or rounded.name not in values:
                    continue
                readers = [node for node in network.readers(rounded) if node.name in values]
                products = [node for node in readers if node.op.is_product and node.op.has_weights]
                for node in products:
                    operands = [exact if x == rounded.name else values[x] for x in node.inputs]
                    yield _distance(values[node.name], apply_any(node, operands)), node.layer
                if not products:
                    yield _distance(values[rounded.name], exact), source.layer

    def parts(self) -> Iterator[Paragraph | Table]:
        """Yields a table of the layers with the largest losses."""
        worst: dict[str, float] = {}
        for loss, layer in sorted(self.losses(), reverse=True):
            worst.setdefault(layer, loss)
        if worst:
            yield Paragraph("The layers that lose most when values are quantised:")
            rows = [[format_name(layer), f"{loss:.2%}"] for layer, loss in worst.items()]
            yield Table(("layer", "error of its result"), rows[:MOST_LAYERS])


def _distance(got: Tensor, want: Tensor) -> float:
    """Returns the relative error in the Euclidean norm."""
    return float(((got - want).norm() / want.norm()).nan_to_num(0))
