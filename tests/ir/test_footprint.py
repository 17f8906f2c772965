"""Bounds inference, against trying every value of the variables."""

import random
from itertools import product

import pytest

from tinyconv.ir.expr import Buffer
from tinyconv.ir.footprint import BlockFootprint, SlidingWindow, bound, region
from tinyconv.ir.index import Var, index

i, j, k = Var("i", 12), Var("j", 4), Var("k", 3)


def random_index(rng, depth=2):
    position = sum((rng.randint(-3, 4) * var for var in (i, j, k)), index(rng.randint(-5, 5)))
    if depth and rng.random() < 0.7:
        inner, divisor = random_index(rng, depth - 1), rng.randint(2, 5)
        position += rng.randint(-2, 3) * (
            inner // divisor if rng.random() < 0.8 else inner % divisor
        )
    return position


def visited(position, step):
    """Returns the values of an index in one step of i."""
    points = product(range(j.extent), range(k.extent))
    return [position.substitute({i: step, j: a, k: b}).constant for a, b in points]


@pytest.mark.parametrize("affine", [False, True])
def test_an_interval_holds_every_value(affine):
    rng = random.Random(0)
    for _ in range(60):
        position = random_index(rng)
        interval = bound(position, frozenset([j, k]), affine)
        for step in range(i.extent):
            start, values = interval.start.substitute({i: step}).constant, visited(position, step)
            assert start <= min(values) and max(values) < start + interval.extent, position


@pytest.mark.parametrize("position", [2 * i + k - 1, 3 * i - 2 * k + j, (i + k) // 2, i // 3 + j])
def test_a_sliding_window_is_tight(position):
    window = SlidingWindow.of([position], i)
    for step in range(i.extent):
        values = visited(position, step)
        assert (window.first(step), window.end(step + 1)) == (min(values), max(values) + 1)
        assert window.results(max(values)) <= step < window.results(max(values) + 1)


@pytest.mark.parametrize("positions", [[k + 0], [11 - i], [i % 4], [i + 0, 2 * i]])
def test_reads_that_do_not_move_forward_together_have_no_window(positions):
    assert SlidingWindow.of(positions, i) is None


@pytest.mark.parametrize("results", [1, 2, 4])
def test_the_cost_model_and_the_loops_agree_on_a_block(results):
    x = Buffer("x", (4, 40), "float32")
    reads = [x[j, 3 * i + 2 * k - 1], x[j, 3 * i + 2 * k + 1]]
    elements = {3 * a + 2 * b + c for a, b, c in product(range(results), range(3), (-1, 1))}
    extent = max(elements) - min(elements) + 1
    assert BlockFootprint.of(reads, [i]).extents({"i": results}) == [4, extent]

    block, inner = Var("block", 3), Var("inner", results)
    tiled = [read.at({i: results * block + inner}) for read in reads]
    ranges = region(tiled, frozenset([inner, j, k]))
    assert ranges == [(index(0), 4), (3 * results * block - 1, extent)]
