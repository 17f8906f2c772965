"""The algebra of symbolic sizes, against Python's integers."""

import operator
import pickle
import random

import pytest

from tinyconv.ir.sizes import (
    Symbol,
    can_prove,
    evaluator,
    larger,
    lower_bound,
    smaller,
    upper_bound,
)

H, W = Symbol("h", 14), Symbol("w", 7)
FIRST = Symbol("first", 0, limits=(H.size - 1,))
COUNT = Symbol("count", 4, 1, (6, H.size - FIRST.size))
STEPS = [(f, f) for f in (operator.add, operator.sub, operator.mul)]
STEPS += [(smaller, min), (larger, max)]


def draw_size(rng, depth):
    """A size, and a function that gives its value from those of the symbols."""
    if not depth:
        leaf = rng.choice([H, W, FIRST, COUNT, rng.randint(-9, 9)])
        if isinstance(leaf, int):
            return leaf, lambda _: leaf
        return leaf.size, lambda at: at[leaf.name]
    size, value = draw_size(rng, depth - 1)
    if rng.random() < 0.35:
        divisor = rng.randint(2, 8)
        return size // divisor, lambda at: value(at) // divisor
    (build, compute), (other, others) = rng.choice(STEPS), draw_size(rng, rng.randrange(depth))
    return build(size, other), lambda at: compute(value(at), others(at))


def draw_call(rng):
    h = rng.choice([1, 2, rng.randint(1, 40), rng.randint(1, 10**6)])
    first = rng.choice([0, h - 1, rng.randrange(h)])
    count = rng.randint(1, min(6, h - first))
    return {"h": h, "w": rng.choice([0, 1, rng.randint(1, 99)]), "first": first, "count": count}


@pytest.mark.parametrize("seed", range(4))
def test_values_bounds_and_proofs_hold_in_every_call(seed):
    rng = random.Random(seed)
    for _ in range(100):
        (size, value), (other, others) = draw_size(rng, 4), draw_size(rng, 2)
        low, high, is_below = lower_bound(size), upper_bound(size), can_prove(size <= other)
        for at in (draw_call(rng) for _ in range(12)):
            assert low <= evaluator(at)(size) == value(at) <= high, (size, at)
            assert not is_below or value(at) <= others(at), (size, other, at)


def test_what_cancels_is_proved():
    h, end = H.size, FIRST.size + COUNT.size
    assert (lower_bound(h - h // 2 * 2), upper_bound(h - h // 2 * 2)) == (0, 1)
    assert can_prove(end <= h) and not can_prove(end < h)
    assert upper_bound(smaller(end + 1, h) - larger(FIRST.size - 1, 0)) == 8
    assert not end > h


def test_the_rules_that_the_comments_give():
    h, w = H.size, W.size
    assert (h * w) // w == h and (h * w - 1) // w == h - 1
    assert (4 * h + w + 9) // 4 == h + 2 + (w + 1) // 4
    assert (-h) // 2 == -((h + 1) // 2)
    assert (2 * h + 1) // 4 == h // 2
    assert (h // 2 + 1) // 3 == (h + 2) // 6
    assert smaller(h, 7) // 8 == 0
    assert 2 * (h // 2) + h % 2 == h
    assert smaller(h, h + 1) == h and smaller(8, h) == smaller(h, 8)


def test_a_stored_size_function_loads_by_its_released_name():
    half = H.size // 2
    stored = pickle.dumps(half, protocol=0).replace(b"\nSizeFunction\n", b"\nFunction\n")
    assert b"SizeFunction" not in stored
    assert pickle.loads(stored) == half
