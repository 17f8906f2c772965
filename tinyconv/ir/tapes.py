"""Records what the passes make of weights that may change, so that it can be done again for others.

    scale = derived(scale_of, gain, variance)           %2 = scale_of(%0, %1)
    if decided(is_finite, scale):                 ->    is_finite(%2) must be True again
        return rewriter.constant(scale, "scale")

On real arrays, `derived` and `decided` just call the function. On *variables*, which stand for the
weights that may change, they also add a step to a tape. Replaying the tape on new weights gives the
new value of each variable, and shows whether the passes would decide as they did. If so, they would
make the same code.

A pass that reads a variable in any other way is still right, since the tape then insists on the
very same elements.
"""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple, TypeVar

import numpy as np

from tinyconv.errors import InputError
from tinyconv.ir.evaluate import Array
from tinyconv.ir.lazy_arrays import Data, LazyArray, Placeholder, computed, source_arrays

Answer = TypeVar("Answer", bound=Hashable)

# Many small values may be cut from one lazy array, as the rows of a table are.
LAZY_ARRAYS_REMEMBERED = 4


@dataclass(frozen=True, eq=False)
class Variable(Placeholder):
    """A weight that may change, or an array that a tape computes from such."""

    number: int
    tape: Tape | None = None  # A pickle leaves it out, since it holds the weights.

    def read(self) -> Array:
        assert self.tape
        self.tape.decide(_digest, (self,))
        return self.tape.values.array(self).copy()

    def __reduce__(self) -> tuple[Any, ...]:
        return Variable, (self.shape, self.dtype, self.number)


def _digest(array: Array) -> bytes:
    return hashlib.sha256(array.tobytes()).digest()


class TapeStep(NamedTuple):
    """A call that defines the next variable or, if it has an `answer`, must give that again."""

    function: Callable[..., Any]
    operands: tuple[Data, ...]
    answer: Hashable = None


class Values:
    """Holds the value of each variable, for one set of weights."""

    def __init__(self, weights: Sequence[Array]) -> None:
        self.arrays = arrays = list(weights)

        def leaf(placeholder: Any) -> Any:
            return arrays[placeholder.number]

        self._leaf = leaf
        self._lazy = lru_cache(LAZY_ARRAYS_REMEMBERED)(lambda data: computed(data, leaf))

    def array(self, data: Data) -> Array:
        return self._lazy(data) if isinstance(data, LazyArray) else computed(data, self._leaf)

    def call(self, function: Callable[..., Any], operands: Sequence[Data]) -> Any:
        return function(*map(self.array, operands))


class Tape:
    """Records steps while the passes run on the variables `weights`, until it is closed."""

    def __init__(self, weights: Sequence[Array]) -> None:
        self.values = Values(weights)
        self.weights = [Variable(x.shape, x.dtype, n, self) for n, x in enumerate(weights)]
        self._steps: list[TapeStep] = []
        self._results: dict[Hashable, Any] = {}  # A repeated call takes no second step.

    def derive(self, function: Callable[..., Array], operands: tuple[Data, ...]) -> Variable:
        key = function, *map(id, operands)
        if key not in self._results:
            try:
                array = self.values.call(function, operands)
            except InputError:  # A pass may go on without the value, which is a decision too.
                for operand in operands:
                    self.decide(_digest, (operand,))
                raise
            self._steps.append(TapeStep(function, operands))
            self._results[key] = Variable(array.shape, array.dtype, len(self.values.arrays), self)
            self.values.arrays.append(array)
        variable: Variable = self._results[key]
        return variable

    def decide(self, function: Callable[..., Answer], operands: tuple[Data, ...]) -> Answer:
        key = function, *map(id, operands)
        if key not in self._results:
            self._results[key] = self.values.call(function, operands)
            self._steps.append(TapeStep(function, operands, self._results[key]))
        answer: Answer = self._results[key]
        return answer

    def close(self) -> tuple[TapeStep, ...]:
        """Returns the steps, and lets go of the weights."""
        steps = tuple(self._steps)
        vars(self).clear()
        return steps


def replay(steps: Sequence[TapeStep], weights: Sequence[Array]) -> Values | None:
    """Computes every variable for new weights, or returns None if a decision would differ."""
    values = Values(weights)
    with np.errstate(all="ignore"):
        for function, operands, answer in steps:
            try:
                result = values.call(function, operands)
            except InputError:  # An index is out of range, and only the passes know what follows.
                return None
            if answer is None:
                values.arrays.append(result)
            elif result != answer:
                return None
    return values


def tape_of(*operands: Data) -> Tape | None:
    """Returns the tape of any variable that these are computed from, or None if they are fixed."""
    sources = (source for operand in operands for source in source_arrays(operand))
    return next((source.tape for source in sources if isinstance(source, Variable)), None)


def derived(function: Callable[..., Array], *operands: Data) -> Array | Variable:
    """Applies a function to the operands' elements. It must be pure, and must pickle."""
    if tape := tape_of(*operands):
        return tape.derive(function, operands)
    return function(*map(computed, operands))


def decided(function: Callable[..., Answer], *operands: Data) -> Answer:
    """Does the same with a function on whose answer the code will depend. That is never None."""
    if tape := tape_of(*operands):
        return tape.decide(function, operands)
    return function(*map(computed, operands))
