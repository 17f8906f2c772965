"""Quantises a value straight from the whole numbers that it is made of.

Scales, biases, batch norms and sums on the way become one multiply-add for each source, and a ReLU
or a clip becomes the limits of the result.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from tinyconv.ir import ops
from tinyconv.ir.dtypes import DType, limits
from tinyconv.ir.graph import Node
from tinyconv.passes.quantization.codes import Reader

MOST_STEPS = 2**20  # in any partial sum, so that float32 is off by a small part of one


class Term(NamedTuple):
    node: Node
    bound: float  # on its magnitude
    factor: Any


@dataclass(frozen=True)
class Affine:
    """The sum of its terms and its offset, kept between two limits. Numbers may be arrays."""

    terms: tuple[Term, ...]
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


def _affine(reader: Reader, node: Node) -> Affine | None:
    if reader.is_constant(node):
        return Affine((), reader.array(node).astype("float64"))
    if x := reader.coded(node):
        return Affine((Term(x.cells, 255, x.scale),), -x.scale * x.zero)
    if node.name in reader.bounds:
        return Affine((Term(node, reader.bounds[node.name], 1.0),), 0.0)
    if not (isinstance(node.op, ops.Elementwise | ops.BatchNorm) and reader.is_private(node)):
        return None
    parts: list[Affine] = []
    for operand in reader.rewriter.operands(node):
        if (part := _affine(reader, operand)) is None or part.is_limited:
            return None
        parts.append(part)
    numbers = [part.offset for part in parts if not part.terms]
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


def _in_steps(reader: Reader, x: Node, scale: float, zero: int, dtype: DType) -> Node | None:
    with np.errstate(all="ignore"):
        if (value := _affine(reader, x)) is None:
            return None
        terms = [term._replace(factor=term.factor / scale) for term in value.terms]
        offset, ends = value.offset / scale, np.array(value.limits, "float32") / np.float32(scale)
        reach = sum(abs(term.factor) * term.bound for term in terms) + abs(offset)
    if not (terms and np.all(reach < MOST_STEPS) and ends[0] <= ends[1]):
        return None
    low, high = map(int, np.clip(np.rint(ends) + zero, *limits(dtype)))
    (first, _, factor), *others = terms
    is_alike = (first.type, (low, high)) == (replace(x.type, dtype=dtype), limits(dtype))
    if is_alike and not others and np.all(factor == 1) and np.all(offset == -zero):
        return first
    steps = reader.number(offset, "float32", "offset")
    for cells, _, factor in terms:
        factors = reader.cast(cells, "float32"), reader.number(factor, "float32", "factor")
        steps = reader.call("multiply_add", *factors, steps, part="steps")
    whole = reader.call("nearest", steps)
    # A tie goes to the even step before the zero point is added.
    whole = reader.call("add", whole, reader.number(zero, "int32", "zero")) if zero else whole
    return reader.cast(reader.rewriter.add(ops.Elementwise("clip", (low, high)), whole), dtype)


def requantize(reader: Reader, node: Node) -> Node | None:
    rewriter, found = reader.rewriter, reader.parameters(node)
    x, *parameters = rewriter.operands(node)

    def quantized(x: Node) -> Node | None:
        if isinstance(x.op, ops.Concat) and reader.is_private(x) and x.type.size:
            parts = [
                quantized(part) or rewriter.add(node.op, part, *parameters)
                for part in rewriter.operands(x)
            ]
            return rewriter.add(x.op, *parts)
        return found and _in_steps(reader, x, *found, node.type.dtype)

    return quantized(x) if found else None
