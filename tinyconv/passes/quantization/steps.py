"""Requantises: computes a value's codes straight from the whole numbers that it is made of.

    %c = multiply_add(cast(%sums), %s, %b)      ->    %y.steps = multiply_add(cast(%sums), s/t, b/t)
    %y = quantize_linear(relu(%c), %t, 0)             %y = cast(clip(nearest(%y.steps), 0, 255))

A *step* is the distance between two neighbouring codes, which is the scale. The scales, biases,
batch norms and additions on the way become one multiply-add for each source, in units of steps. A
ReLU or a clip becomes the limits of the result.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from tinyconv.ir import ops
from tinyconv.ir.dtypes import DType, limits
from tinyconv.ir.graph import Node
from tinyconv.passes.quantization.codes import Folder

# No partial sum may reach so many steps, so that float32 is off by a small part of one.
MOST_STEPS = 2**20
LARGEST_CODE = 255  # in magnitude


class AffineTerm(NamedTuple):
    """The product of a node that holds whole numbers and a constant factor."""

    node: Node
    bound: float  # on the magnitude of the node's elements
    factor: Any


@dataclass(frozen=True)
class Affine:
    """The sum of some terms and an offset, clipped to `limits`.

    A factor or the offset may be an array that broadcasts. Adding and scaling drop the limits, so
    they are only for values that have none.
    """

    terms: tuple[AffineTerm, ...]
    offset: Any
    limits: tuple[float, float] = (-math.inf, math.inf)

    def __add__(self, other: Affine) -> Affine:
        return Affine(self.terms + other.terms, self.offset + other.offset)

    def times(self, factor: Any) -> Affine:
        terms = (term._replace(factor=term.factor * factor) for term in self.terms)
        return Affine(tuple(terms), self.offset * factor)

    @property
    def is_limited(self) -> bool:
        return self.limits != (-math.inf, math.inf)


def _affine(folder: Folder, node: Node) -> Affine | None:
    """Expresses a value as an affine function of whole numbers, or returns None if it cannot."""
    if folder.is_constant(node):
        return Affine((), folder.array(node).astype("float64"))
    if x := folder.quantized(node):
        return Affine((AffineTerm(x.codes, LARGEST_CODE, x.scale),), -x.scale * x.zero)
    if node.name in folder.bounds:
        return Affine((AffineTerm(node, folder.bounds[node.name], 1.0),), 0.0)
    if not (isinstance(node.op, ops.Elementwise | ops.BatchNorm) and folder.has_one_reader(node)):
        return None
    parts: list[Affine] = []
    for operand in folder.rewriter.operands(node):
        if (part := _affine(folder, operand)) is None or part.is_limited:
            return None
        parts.append(part)
    numbers = [part.offset for part in parts if not part.terms]  # the constant operands
    match node.op, parts:
        case ops.Elementwise("relu" | "clip", ends), [value]:
            return replace(value, limits=(ends[0], ends[1]) if ends else (0.0, math.inf))
        case ops.Elementwise("add" | "sub" as function), [first, second]:
            return first + second.times(1 if function == "add" else -1)
        case ops.Elementwise("mul"), [first, second] if numbers:
            return (first if first.terms else second).times(numbers[0])
        case ops.Elementwise("multiply_add"), [value, _, offset] if len(numbers) == 2:
            return value.times(numbers[0]) + offset
        case ops.BatchNorm(eps), [value, *_] if len(numbers) == 4:
            by_channel = (-1, *[1] * (len(node.type.shape) - 2))
            mean, variance, gain, shift = (number.reshape(by_channel) for number in numbers)
            scale = gain / np.sqrt(variance + eps)
            return value.times(scale) + Affine((), shift - mean * scale)
    return None


def _in_steps(folder: Folder, x: Node, scale: float, zero: int, dtype: DType) -> Node | None:
    """Adds the nodes that quantise `x` from its affine form, if it has one that is precise."""
    with np.errstate(all="ignore"):
        if (value := _affine(folder, x)) is None:
            return None
        terms = [term._replace(factor=term.factor / scale) for term in value.terms]
        offset = value.offset / scale
        ends = np.array(value.limits, "float32") / np.float32(scale)
        reach = sum(abs(term.factor) * term.bound for term in terms) + abs(offset)
    if not (terms and np.all(reach < MOST_STEPS) and ends[0] <= ends[1]):
        return None
    low, high = map(int, np.clip(np.rint(ends) + zero, *limits(dtype)))

    # If the value is just some codes with the same encoding, those are the result.
    first = terms[0]
    has_result_type = first.node.type == replace(x.type, dtype=dtype)
    is_identity = len(terms) == 1 and np.all(first.factor == 1) and np.all(offset == -zero)
    if has_result_type and is_identity and (low, high) == limits(dtype):
        return first.node

    steps = folder.number(offset, "float32", "offset")
    for codes, _, factor in terms:
        factors = folder.cast(codes, "float32"), folder.number(factor, "float32", "factor")
        steps = folder.apply("multiply_add", *factors, steps, part="steps")
    whole = folder.apply("nearest", steps)
    # A tie goes to the even step before the zero point is added.
    if zero:
        whole = folder.apply("add", whole, folder.number(zero, "int32", "zero"))
    return folder.cast(folder.rewriter.add(ops.Elementwise("clip", (low, high)), whole), dtype)


def requantize(folder: Folder, node: Node) -> Node | None:
    """Rewrites a `quantize_linear` node, or returns None to leave it."""
    if (encoding := folder.parameters(node)) is None:
        return None
    scale, zero = encoding
    rewriter = folder.rewriter
    x, *parameters = rewriter.operands(node)

    def quantized(x: Node) -> Node | None:
        if isinstance(x.op, ops.Concat) and folder.has_one_reader(x) and x.type.size:
            # Each part is quantised by itself, so the concatenation moves bytes.
            parts = [
                quantized(part) or rewriter.add(node.op, part, *parameters)
                for part in rewriter.operands(x)
            ]
            return rewriter.add(x.op, *parts)
        return _in_steps(folder, x, scale, zero, node.type.dtype)

    return quantized(x)
