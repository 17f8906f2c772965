"""Widens the bounds of `compare` for a program that has a narrow precision or is quantised.

No fixed bound suits those, since their error depends on the model. So torch evaluates the graph
with the same roundings, and the bounds follow from its error.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence

from torch import Tensor

from tinyconv.compiler.core import Compiled
from tinyconv.ir.dtypes import FORMATS
from tinyconv.ir.graph import Node
from tinyconv.ir.text.values import format_name
from tinyconv.tools.analysis.precision import rounded_products, why_ignored
from tinyconv.tools.checking.quantized import QuantizedReference, quantizers
from tinyconv.tools.display.results import Paragraph, Table
from tinyconv.tools.reference.rounding import Overflow, RoundedReference

TIMES_ROUNDING_ERROR = 2


class RoundingBounds:
    """The error that rounding explains in a program's values, for one set of inputs.

    `for_precision` and `for_quantization` hold a bound for each output, which is 0 if the program
    does no such rounding.
    """

    def __init__(self, program: Compiled, inputs: Sequence[Tensor]) -> None:
        self.network = program.graph.network
        self.precision = program.options.precision
        self.ignored = why_ignored(program)
        self.products = rounded_products(program)

        self.overflow: Overflow | None = None
        self._precision_bounds: dict[str, float] = {}  # by the name of a value
        if self.products:
            rounded = RoundedReference(self.network, inputs, self.precision, self.products)
            self.overflow = rounded.overflow
            for name, error in rounded.errors.items():
                if math.isfinite(error):
                    self._precision_bounds[name] = TIMES_ROUNDING_ERROR * error
        self.for_precision = self._of_outputs(self._precision_bounds)

        self.losses: tuple[Paragraph | Table, ...] = ()
        self._quantization_bounds: dict[str, float] = {}
        if quantizers(self.network):
            quantized = QuantizedReference(self.network, inputs)
            self._quantization_bounds = quantized.bounds()
            self.losses = tuple(quantized.parts())
        self.for_quantization = self._of_outputs(self._quantization_bounds)

    def _of_outputs(self, bounds: Mapping[str, float]) -> list[float]:
        return [bounds.get(output.value, 0.0) for output in self.network.outputs]

    def of_value(self, name: str) -> float:
        """Returns the error that either kind of rounding explains in a value of the built graph."""
        return max(self._precision_bounds.get(name, 0.0), self._quantization_bounds.get(name, 0.0))

    def leeway(self, node: Node) -> float:
        """Returns the error that the precision explains in a value of any stage."""
        if not self.products:
            return 0.0
        as_built = [other for other in self.network.all_nodes() if other.layer in node.layers]
        inherited = max((self._precision_bounds.get(n.name, 0.0) for n in as_built), default=0.0)
        # The value may itself be stored rounded, which costs one more unit roundoff.
        return inherited + 2.0 ** -FORMATS[self.precision].digits

    def notes(self) -> Iterator[str]:
        """Yields the sentences that explain these bounds to the user."""
        if self._quantization_bounds:
            yield "A bound allows for quantised values near a tie, which may round either way."
        if self.ignored:
            yield f"{self.ignored} The ordinary bounds apply."
        if self.products:
            count = len(self.products)
            products = f"{count} products" if count > 1 else "product"
            yield (
                f"A bound for {self.precision} is twice the error of torch with the operands of "
                f"the same {products} rounded to it."
            )
        if self.overflow:
            note = (
                f"An operand of {format_name(self.overflow.node.layer)} reaches "
                f"{self.overflow.magnitude:.3g}, which is infinity in {self.precision}"
            )
            if self.precision == "float16":
                note += "; bfloat16 and tf32 have the range of float32"
            yield f"{note}."
