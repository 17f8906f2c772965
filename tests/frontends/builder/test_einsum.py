"""`tc.einsum` against torch's."""

import random

import numpy as np
import pytest
import torch

import tinyconv as tc
from tests.helpers import Lambda, assert_close, check_op, graph_of

CASES = [
    ("ij,jk->ik", (3, 4), (4, 5)),
    ("ba,cb", (3, 4), (5, 3)),
    ("aB,Bc,Dc", (2, 3), (3, 4), (5, 4)),
    ("...ii", (2, 3, 3)),
    ("...ii->...i", (2, 3, 3)),
    ("iji,j->i", (3, 2, 3), (2,)),
    ("i,j", (3,), (4,)),
    ("i,i", (3,), (3,)),
    (",ij->ji", (), (2, 3)),
    ("b...ij,...jk->bk...i", (2, 1, 3, 4, 5), (6, 1, 5, 2)),
    ("...i,...i->", (2, 1, 3), (4, 3)),
    ("ij,jk->ik", (3, 1), (4, 5)),
    ("bn, anm, bm -> ba", (2, 3), (4, 3, 5), (2, 5)),
    ("bchw,bkc->bkhw", (2, 3, 4, 5), (2, 6, 3)),
    ("ij,jk->ik", (3, 0), (0, 5)),
    ("ij->ij", (2, 3)),
]


def check_all(cases):
    graph, arrays, wanted = tc.Graph(), [], []
    for equation, *shapes in cases:
        tensors = [torch.randn(shape) for shape in shapes]
        values = [graph.input(f"x{len(arrays) + n}", shape) for n, shape in enumerate(shapes)]
        graph.output(tc.einsum(equation, *values))
        arrays += tensors
        wanted.append(torch.einsum(equation, *(x.double() for x in tensors)))
    for case, got, want in zip(
        cases, tc.compile(graph, checked=True)(*arrays), wanted, strict=True
    ):
        torch.testing.assert_close(got.double(), want, rtol=1e-4, atol=1e-4, msg=str(case))


def test_equations():
    check_all(CASES)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_random_equations(seed):
    rng, cases = random.Random(seed), []
    for _ in range(40):
        sizes = {letter: rng.randint(1, 4) for letter in "abcdeF"}
        parts = [rng.choices("abcdeF", k=rng.randint(0, 4)) for _ in range(rng.randint(1, 4))]
        used = sorted({letter for part in parts for letter in part})
        result = rng.choice(["", "->" + "".join(rng.sample(used, rng.randint(0, len(used))))])
        shapes = []
        for part in parts:
            own = {letter: 1 if rng.random() < 0.15 else size for letter, size in sizes.items()}
            shapes.append(tuple(own[letter] for letter in part))
        cases.append((",".join(map("".join, parts)) + result, *shapes))
    check_all(cases)


@pytest.mark.slow
def test_gradients_text_and_both_targets(rng):
    def with_library(library):
        return lambda *operands: library.einsum("bii,bij,jk->kb", *operands)

    arrays = [rng.normal(size=shape) for shape in [(2, 3, 3), (2, 3, 4), (4, 5)]]
    check_op(with_library(tc), with_library(torch), *arrays)


def test_from_torch_with_dynamic_sizes():
    weight = torch.randn(6, 4)
    module = Lambda(lambda q, k: torch.einsum("dc,bqc,bkd->bqk", weight, q, k))
    shapes = [("n", "q", 4), ("n", "k", 6)]
    graph = tc.from_torch(module, torch.randn(2, 3, 4), torch.randn(2, 5, 6), shapes=shapes)
    assert "tinyconv::einsum" in graph.kinds.values()
    program = tc.compile(graph, checked=True)
    for n, q, k in [(3, 9, 20), (1, 1, 1), (2, 0, 3)]:
        tensors = torch.randn(n, q, 4), torch.randn(n, k, 6)
        torch.testing.assert_close(program(*tensors), module(*tensors), rtol=1e-4, atol=1e-4)


def test_the_order_keeps_intermediates_small_and_integers_whole(rng):
    shapes = (50, 60), (60, 70), (70,)
    graph = graph_of(lambda *x: tc.einsum("ij,jk,k->i", list(x)), *shapes, dtype="int64")
    assert max(x.type.size for x in graph.network.nodes if isinstance(x.op, tc.ops.Matmul)) == 60
    a, b, c = (rng.integers(-(2**40), 2**40, shape) for shape in shapes)
    np.testing.assert_array_equal(tc.compile(graph)(a, b, c), a @ b @ c, strict=True)


def test_a_constant_operand_is_the_weight(rng):
    weight, x = rng.normal(size=(5, 3)), rng.normal(size=(2, 3, 7))
    graph = graph_of(lambda x: tc.einsum("oc,nct->not", weight, x), x.shape)
    assert_close(tc.compile(graph)(x), weight @ x)


@pytest.mark.parametrize(
    ("equation", "message"),
    [
        ("ij", "has 1 operands, but 2"),
        ("ij,j1", "must be letters"),
        ("ijk,jk", "does not name the axes"),
        ("ij,jk->ii", "each letter of the result"),
        ("ij,jk->z", "each letter of the result"),
        ("ij,kj", r"'j' has the sizes \[3, 4\]"),
        ("ii,jk", "must be equal"),
        (None, "give a string"),
    ],
)
def test_mistakes(equation, message):
    graph = tc.Graph()
    with pytest.raises(tc.GraphError, match=message):
        tc.einsum(equation, graph.input("x", (2, 3)), graph.input("y", (3, 4)))
