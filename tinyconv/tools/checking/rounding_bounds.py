"""The bounds of `compare` for a program that rounds or quantises. They are 0 for any other."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from torch import Tensor

from tinyconv.compiler.core import Compiled
from tinyconv.ir.dtypes import FORMATS
from tinyconv.ir.graph import Node
from tinyconv.tools.analysis.precision import rounded_products, why_ignored
from tinyconv.tools.checking.quantized import QuantizedReference, quantizers
from tinyconv.tools.display.results import names
from tinyconv.tools.reference.rounding import RoundedReference

TIMES_ROUNDING_ERROR = 2


class RoundingBounds:
    def __init__(self, program: Compiled, inputs: Sequence[Tensor]) -> None:
        self.network, self.precision = program.graph.network, program.options.precision
        self.ignored, self.products = why_ignored(program), rounded_products(program)
        self.overflow, errors = None, {}
        if self.products:
            rounded = RoundedReference(self.network, inputs, self.precision, self.products)
            self.overflow, errors = rounded.overflow, rounded.errors
        self._bounds = {n: TIMES_ROUNDING_ERROR * e for n, e in errors.items() if math.isfinite(e)}
        self.outputs = [self._bounds.get(output.value, 0.0) for output in self.network.outputs]
        quantized = QuantizedReference(self.network, inputs) if quantizers(self.network) else None
        self._flips = quantized.bounds() if quantized else {}
        self.of_flips = [self._flips.get(output.value, 0.0) for output in self.network.outputs]
        self.losses = tuple(quantized.parts()) if quantized else ()

    def leeway(self, node: Node) -> float:
        """The error that rounding explains in a value of any stage, which may be stored rounded."""
        if not self.products:
            return 0.0
        own = (self._bounds.get(n.name, 0.0) for n in self.network.nodes if n.layer in node.layers)
        return max(own, default=0.0) + 2.0 ** -FORMATS[self.precision].digits

    def notes(self) -> Iterator[str]:
        if self._flips:
            yield "A bound allows for quantised values near a tie, which may round either way."
        if self.ignored:
            yield f"{self.ignored} The ordinary bounds apply."
        if count := len(self.products):
            yield (
                f"A bound for {self.precision} is twice the error of torch with the operands of "
                f"the same {f'{count} products' if count > 1 else 'product'} rounded to it."
            )
        if self.overflow:
            advice = "; bfloat16 and tf32 have the range of float32" * (self.precision == "float16")
            yield (
                f"An operand of {names([self.overflow.node.layer])} reaches "
                f"{self.overflow.magnitude:.3g}, which is infinity in {self.precision}{advice}."
            )
