"""Builds `einsum` from diagonals, sums and matrix products.

    einsum("bij,jk,k->bi", x, w, v)    ->    x @ (w @ v)

Each axis has a *label*: its letter, or for an axis of the ellipsis its place from the end of that.
The operands are contracted two at a time, and each time the pair that shrinks the most goes first.
"""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from itertools import combinations
from typing import NamedTuple

from tinyconv.errors import GraphError
from tinyconv.frontends.builder import functions, indexing, matrices, reducing, shapes
from tinyconv.frontends.builder.broadcasting import joint_shape
from tinyconv.frontends.builder.graph import Operand, Value
from tinyconv.frontends.builder.operands import building, promote
from tinyconv.ir import ops
from tinyconv.ir.ops.requirements import equal
from tinyconv.ir.sizes import substitute

__all__ = ["einsum"]

Label = str | int
Labels = tuple[Label, ...]
GUESSED_SIZE = 128  # of a dynamic axis that has no hint yet, for choosing the order
SUBSCRIPTS = re.compile(r"([a-zA-Z]*)(\.\.\.)?([a-zA-Z]*)")


class _Term(NamedTuple):
    """Holds a value with a label for each of its axes."""

    value: Value
    labels: Labels

    def size(self, label: Label) -> int:
        return self.value.shape[self.labels.index(label)]

    def arranged(self, *groups: Sequence[Label]) -> Value:
        """Returns the value with one axis for each group of labels. A label that it lacks is 1."""
        present = [[label for label in group if label in self.labels] for group in groups]
        order = [self.labels.index(label) for group in present for label in group]
        x = self.value if order == sorted(order) else shapes.permute(self.value, order)
        return shapes.as_shape(x, [math.prod(map(self.size, group)) for group in present])


def _split(subscripts: str) -> tuple[str, str | None, str]:
    """Returns the letters before the ellipsis, the ellipsis if there is one, and those after it."""
    match = SUBSCRIPTS.fullmatch(subscripts)
    if match is None:
        raise GraphError(f"{subscripts!r} must be letters, with at most one '...' among them")
    return match[1], match[2], match[3]


def _labels_of(subscripts: str, shape: Sequence[int]) -> Labels:
    before, ellipsis, after = _split(subscripts)
    spare = len(shape) - len(before) - len(after)
    if spare < 0 or (spare and not ellipsis):
        raise GraphError(f"{subscripts!r} does not name the axes of an operand of shape {shape}")
    return (*before, *range(-spare, 0), *after)


def _result_labels(subscripts: str | None, operands: Sequence[Labels]) -> Labels:
    """Reads the part after "->". Without one, the letters that appear once are kept, in order."""
    counts = Counter(label for labels in operands for label in labels)
    batch = sorted(label for label in counts if isinstance(label, int))
    if subscripts is None:
        return (*batch, *sorted(x for x in counts if isinstance(x, str) and counts[x] == 1))
    before, ellipsis, after = _split(subscripts)
    letters = before + after
    if len(set(letters)) < len(letters) or not counts.keys() >= set(letters):
        raise GraphError(f"each letter of the result {subscripts!r} must be an operand's, and new")
    return (*before, *(batch if ellipsis else ()), *after)


def read_equation(equation: str, operands: Sequence[Sequence[int]]) -> tuple[list[Labels], Labels]:
    """Returns the labels of the axes of operands with these shapes, and those of the result."""
    if not isinstance(equation, str):
        raise GraphError(f"the equation is {equation!r}; give a string, such as 'ij,jk->ik'")
    inputs, arrow, output = equation.replace(" ", "").partition("->")
    parts = inputs.split(",")
    if len(parts) != len(operands):
        raise GraphError(f"{equation!r} has {len(parts)} operands, but {len(operands)} are given")
    labels = list(map(_labels_of, parts, operands))
    return labels, _result_labels(output if arrow else None, labels)


def _diagonals(term: _Term) -> _Term:
    """Takes the diagonal wherever two axes have one label."""
    x, labels = term
    for first, second in combinations(range(len(labels)), 2):
        if labels[first] == labels[second]:
            problem = f"the axes {labels[first]!r} of an operand of shape {x.shape} must be equal"
            x.graph.require(equal(x.shape[first], x.shape[second]), problem)
            others = (label for axis, label in enumerate(labels) if axis not in (first, second))
            diagonal = indexing.diagonal(x, 0, first, second)
            return _diagonals(_Term(diagonal, (*others, labels[first])))
    return term


def _broadcast(terms: Sequence[_Term]) -> list[_Term]:
    """Gives each label one size. An axis of size 1 that would be repeated is dropped instead."""
    sizes: dict[Label, int] = {}
    for label in dict.fromkeys(label for term in terms for label in term.labels):
        found = [term.size(label) for term in terms if label in term.labels]
        try:
            (sizes[label],) = joint_shape(*((size,) for size in found))
        except GraphError:
            name = "an axis of '...'" if isinstance(label, int) else f"the axis {label!r}"
            raise GraphError(f"{name} has the sizes {found}; they must be equal or 1") from None
    result = []
    for term in terms:
        kept = tuple(x for x in term.labels if term.size(x) != 1 or sizes[x] == 1)
        x = shapes.as_shape(term.value, list(map(term.size, kept)))
        shape = tuple(sizes[label] for label in kept)
        result.append(_Term(x if x.shape == shape else shapes.expand(x, shape), kept))
    return result


def _labels_in(terms: Iterable[_Term]) -> set[Label]:
    return {label for term in terms for label in term.labels}


def _summed(term: _Term, needed: set[Label]) -> _Term:
    """Sums over the axes whose labels are not needed any more."""
    dims = [axis for axis, label in enumerate(term.labels) if label not in needed]
    if not dims:
        return term
    total = functions.as_dtype(reducing.sum(term.value, dims), term.value.dtype)
    return _Term(total, tuple(label for label in term.labels if label in needed))


def _contracted(left: _Term, right: _Term, needed: set[Label]) -> _Term:
    """Multiplies two terms, and sums over the labels that they share and that are not needed."""
    shared = [label for label in left.labels if label in right.labels]
    batch = [label for label in shared if label in needed]
    inner = [label for label in shared if label not in needed]
    rows, columns = ([x for x in term.labels if x not in shared] for term in (left, right))
    if not inner:
        labels = (*left.labels, *columns)
        factors = (term.arranged(*([label] for label in labels)) for term in (left, right))
        return _Term(functions.mul(*factors), labels)
    stacks = [[label] for label in batch]
    product = matrices.matmul(
        left.arranged(*stacks, rows, inner), right.arranged(*stacks, inner, columns)
    )
    shape = (*map(left.size, batch + rows), *map(right.size, columns))
    return _Term(shapes.as_shape(product, shape), (*batch, *rows, *columns))


def _best_pair(
    terms: Sequence[_Term], result: Sequence[Label], sizes: Mapping[Label, int]
) -> tuple[int, int]:
    """Picks the pair whose product is smallest beside its factors, and an outer product last."""

    def count(labels: Iterable[Label]) -> int:
        return math.prod(sizes[label] for label in labels)

    def cost(pair: tuple[int, int]) -> tuple[bool, int, int]:
        left, right = (set(terms[number].labels) for number in pair)
        needed = _labels_in(x for number, x in enumerate(terms) if number not in pair)
        growth = count((left | right) & needed.union(result)) - count(left) - count(right)
        return left.isdisjoint(right), growth, count(left | right)

    return min(combinations(range(len(terms)), 2), key=cost)


def _product(terms: list[_Term], result: Sequence[Label], constants: set[str]) -> _Term:
    """Contracts all the terms. `constants` names the values that no input affects."""
    hints = terms[0].value.graph.typical
    sizes = {
        label: substitute(size, lambda symbol: hints.get(symbol.name, GUESSED_SIZE))
        for term in terms
        for label, size in zip(term.labels, term.value.shape, strict=True)
    }
    while len(terms) > 1:
        first, second = _best_pair(terms, result, sizes)
        right, left = terms.pop(second), terms.pop(first)
        if left.value.name in constants:  # The right factor is the one that is prepacked.
            left, right = right, left
        terms.insert(first, _contracted(left, right, _labels_in(terms).union(result)))
    return terms[0]


def einsum(equation: str, *operands: Operand, name: str | None = None) -> Value:
    """Sums products of the operands over the axes that `equation` leaves out, as torch's does.

    For example, "bij,bjk->bik" is a batch of matrix products, and "...ii" a batch of traces.
    """
    if len(operands) == 1 and isinstance(operands[0], list | tuple):
        operands = tuple(operands[0])
    roles = {f"operand{number}": operand for number, operand in enumerate(operands)}
    with building("einsum", name, **roles) as (step, values):
        labels, result = read_equation(equation, [x.shape for x in values])
        constants = {x.name for x in values if isinstance(x.node.op, ops.Constant)}
        terms = list(map(_Term, promote(step, values), labels))
        terms = _broadcast(list(map(_diagonals, terms)))
        for number, term in enumerate(terms):
            others = _labels_in(terms[:number] + terms[number + 1 :])
            terms[number] = _summed(term, others.union(result))
        product = _product(terms, result, constants)
        return step.finish(product.arranged(*([label] for label in result)))
