"""The index simplifier, fuzzed against Python's own integers."""

import itertools
import random

import pytest

from tinyconv.errors import CompilerError
from tinyconv.ir.evaluate import Grid
from tinyconv.ir.index import Var, flatten, index, row_major, unflatten

VARIABLES = (Var("i", 7), Var("j", 4), Var("k", 8), Var("one", 1))
POINTS = list(itertools.product(*(range(var.extent) for var in VARIABLES)))


def random_expression(choose, depth):
    """A function that takes the variables, or integers in their place."""
    if depth == 0:
        which = choose.randrange(len(VARIABLES))
        return lambda values: values[which]
    left, right = random_expression(choose, depth - 1), random_expression(choose, depth - 1)
    factor, divisor = (
        choose.choice([-8, -3, -1, 1, 2, 4, 8, 12]),
        choose.choice([1, 2, 3, 4, 8, 24]),
    )
    return choose.choice([
        lambda values: left(values) * factor + right(values),
        lambda values: left(values) - right(values) + factor,
        lambda values: left(values) // divisor,
        lambda values: left(values) % divisor,
    ])  # fmt: skip


def tabulate(array):
    return [
        array[tuple(min(p, n - 1) for p, n in zip(point, array.shape, strict=True))]
        for point in POINTS
    ]


@pytest.mark.parametrize("seed", range(5))
def test_simplified_indices_keep_their_values(seed):
    choose, grid = random.Random(seed), Grid(VARIABLES, {})
    for _ in range(100):
        expression = random_expression(choose, choose.randint(1, 5))
        simplified, wanted = index(expression(VARIABLES)), list(map(expression, POINTS))
        assert tabulate(grid.index(simplified)) == wanted, simplified
        assert simplified.bounds[0] <= min(wanted) and max(wanted) <= simplified.bounds[1]
        limit = choose.choice(wanted)
        assert tabulate(grid.holds((simplified < limit,))) == [value < limit for value in wanted]
        assert tabulate(grid.holds((simplified >= limit,))) == [value >= limit for value in wanted]
        rejoined = flatten(unflatten(simplified, (5, 3, 4)), (24, 4, 1))
        assert tabulate(grid.index(rejoined)) == [v // 12 * 24 + v % 12 for v in wanted]


def test_ranges_remove_divisions():
    i, j, k, _ = VARIABLES
    assert (8 * i + k) // 8 == index(i)
    assert (8 * i + k) % 8 == index(k)
    assert (4 * i + j) // 12 == i // 3
    assert (i // 2) // 2 == i // 4
    assert (8 * i + j + 9) // 4 == 2 * i + 2 + (j + 1) // 4
    assert (i + k // 2) // 3 == (2 * i + k) // 6
    assert (3 * i % 8) % 4 == 3 * i % 4
    assert (8 * i + k < 24) == (i < 3)
    assert (k // 3 < 2) == (k < 6)
    assert (j < 4).decided is True and (j >= 4).decided is False and (j < 3).decided is None


@pytest.mark.parametrize("shape", [(6, 7), (2, 3, 7), (1, 6, 1, 7), (2, 3, 4, 5)])
def test_flatten_undoes_unflatten(shape):
    position = Var("p", 1000)
    assert flatten(unflatten(position, shape), row_major(shape)) == index(position)


def test_a_condition_is_a_truth_value_only_where_its_ranges_decide_it():
    i = Var("i", 4)
    assert (i < 4) and (i > -1) and not (i < 0) and not (i > 3)
    with pytest.raises(CompilerError, match="i < 3 depends on its variables"):
        bool(i < 3)
