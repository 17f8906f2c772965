"""Equal sizes and indices are one object, wherever they come from."""

import copy
import gc
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

from tinyconv.ir import frozen
from tinyconv.ir.expr import Buffer
from tinyconv.ir.index import Index, Var
from tinyconv.ir.sizes import Symbol, largest


def stacked_offsets(depth):
    """Each offset is defined by the two before it, so a walk of the last would never end."""
    lower = upper = Symbol("h").size
    for number in range(depth):
        lower, upper = upper, Symbol(f"at{number}", definition=largest([lower, upper + 64])).size
    return upper


def test_deep_sizes_that_were_built_apart_are_the_same():
    assert stacked_offsets(2000) is stacked_offsets(2000)


def test_every_way_to_make_a_load_gives_the_same():
    i = Var("i", Symbol("h").size // 2)
    load = Buffer("x", (8, 9), "float32")[i // 3, i + 1]
    assert pickle.loads(pickle.dumps(load)) is load and copy.deepcopy(load) is load
    assert replace(replace(load, width=4), width=1) is load


@pytest.mark.parametrize("one", [True, 1.0, np.int64(1)])
def test_a_number_that_equals_an_int_becomes_one(one):
    var = Var(f"first made from {type(one).__name__}", one)
    assert type(var.extent) is int and type(Index(((var, one),)).terms[0][1]) is int


def test_threads_get_the_same_instances():
    def variables(_):
        return [Var("made in threads", extent) for extent in range(20_000)]

    with ThreadPoolExecutor(3) as threads:
        first, *others = threads.map(variables, range(3))
    assert others == [first, first]


def test_instances_that_are_no_longer_used_are_freed(monkeypatch):
    monkeypatch.setattr(frozen, "RECENT", 4)

    @frozen.interned
    class Link:
        number: int
        before: object = None

    first = weakref.ref(Link(0))
    Link(2, Link(1, first()))
    for number in range(3, 30):
        Link(number)
    gc.collect()
    assert first() is None
