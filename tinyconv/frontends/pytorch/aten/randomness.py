"""Converts ATen's random ops. The torch.compile back end leaves them all to torch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from tinyconv.errors import UnsupportedError
from tinyconv.frontends.builder import functions, logic, randomness
from tinyconv.frontends.builder.graph import Graph, Operand, Value
from tinyconv.frontends.builder.operands import as_value
from tinyconv.frontends.pytorch.aten.registry import converts
from tinyconv.ir.dtypes import DType


class Draw:
    """Draws in the shape and the dtype that torch gives an op's result."""

    def __init__(self, graph: Graph, shape: Sequence[int], dtype: DType) -> None:
        self.graph, self.shape, self.dtype = graph, shape, dtype

    def uniform(self, low: float = 0, high: float = 1) -> Value:
        drawn = randomness.rand(self.graph, self.shape, self.dtype)
        return drawn if (low, high) == (0, 1) else drawn * (high - low) + low

    def normal(self, mean: Operand = None, std: Operand = None) -> Value:
        drawn = randomness.randn(self.graph, self.shape, self.dtype)
        # As in torch, the result has no gradient.
        mean, std = (functions.detach(x) if isinstance(x, Value) else x for x in (mean, std))
        drawn = drawn if std is None else drawn * std
        return drawn if mean is None else drawn + mean

    def integers(self, *bounds: int) -> Value:
        low, high = (0, *bounds)[-2:]
        return randomness.randint(self.graph, low, high, self.shape, self.dtype)

    def bernoulli(self, p: Operand) -> Value:
        return logic.lt(randomness.rand(self.graph, self.shape), p)

    def exponential(self, rate: float = 1) -> Value:
        return functions.log(1 - randomness.rand(self.graph, self.shape, "float64")) / -rate

    def multinomial(self, x: Operand, count: int, replacement: bool = False) -> Value:
        return randomness.multinomial(as_value(self.graph, x), count, replacement)


DRAWS: dict[str, Callable[..., Value]] = {
    "rand": lambda draw, size: draw.uniform(),
    "rand_like": lambda draw, x: draw.uniform(),
    "uniform": lambda draw, x, *bounds: draw.uniform(*bounds),
    "randn": lambda draw, size: draw.normal(),
    "randn_like": lambda draw, x: draw.normal(),
    "normal": lambda draw, mean, std=None, size=None: draw.normal(mean, std),
    "normal_functional": lambda draw, x, *moments: draw.normal(*moments),
    "randint": lambda draw, *bounds_and_size: draw.integers(*bounds_and_size[:-1]),
    "randint_like": lambda draw, x, *bounds: draw.integers(*bounds),
    "bernoulli": lambda draw, x, p=None: draw.bernoulli(x if p is None else p),
    "exponential": lambda draw, x, *rate: draw.exponential(*rate),
    "multinomial": Draw.multinomial,
}
"""Each takes a `Draw`, and then the op's arguments but for those that are keywords."""


def refuse_dropping(p: float, train: bool | None) -> None:
    """Refuses a kind of dropout that has no converter, unless it drops nothing."""
    if train is not False and p:
        raise UnsupportedError("this dropout is in training mode; call .eval() on the module first")


@converts("alpha_dropout", "feature_alpha_dropout")
def _alpha_dropout(x: Value, p: float, train: bool) -> Value:
    refuse_dropping(p, train)
    return x


converts("dropout")(randomness.dropout)


@converts("feature_dropout")
def _feature_dropout(x: Value, p: float, train: bool) -> Value:
    channels = (*x.shape[:2], *[1] * (x.ndim - 2))
    return randomness.drop_elements(x, p, channels)[0] if train and p else x


@converts("native_dropout")
def _native_dropout(x: Value, p: float, train: bool | None) -> Any:
    return randomness.drop_elements(x, p, x.shape) if train is not False and p else (x,)
