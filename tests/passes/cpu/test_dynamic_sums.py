"""Tests the sums over dynamic axes that a CPU tiles: long products, and gradients of weights."""

import numpy as np
import pytest
import torch
from torch.nn import functional

import tinyconv as tc
from tests.helpers import assert_close, graph_of, slow_except
from tinyconv.passes.cpu import long_sums


def test_a_product_far_longer_than_its_hint_stays_accurate(rng):
    program = tc.compile(graph_of(tc.matmul, (5, "k"), ("k", 11)), typical={"k": 16})
    for terms in 0, 1, 300, 256 * 256, 256 * 257, 256 * 513, 1_500_000:
        # Equal blocks all round the same way, which is the worst case.
        x, y = rng.uniform(1, 2, (5, 1)).astype("f4"), rng.uniform(1, 2, (1, 11)).astype("f4")
        result = program(x.repeat(terms, 1), y.repeat(terms, 0))
        assert_close(result, terms * (x.astype("f8") @ y))


def test_every_block_counts_once_wherever_the_spills_fall(monkeypatch, rng):
    monkeypatch.setattr(long_sums, "MOST_PARTIAL_SUMS", 3)
    program = tc.compile(graph_of(tc.matmul, (7, "k"), ("k", 20)))
    for blocks in range(1, 9):
        x, y = (rng.standard_normal(s, "f4") for s in [(7, 256 * blocks), (256 * blocks, 20)])
        assert_close(program(x, y), x.astype("f8") @ y)


GRADIENTS = {  # the algorithm, the dilation, and the hints
    "images, direct": ("direct", 1, (16, 8, 8)),
    "images, winograd": ("winograd", 1, (16, 16, 16)),
    "rows, direct": ("direct", 1, (1, 64, 32)),
    "rows, winograd": ("winograd", 1, (1, 64, 64)),
    "dilated rows, winograd": ("winograd", 2, (1, 128, 32)),
}


@pytest.mark.parametrize("case", slow_except(GRADIENTS, "images, winograd"))
def test_a_weight_gradient_whose_last_part_is_not_full(case, rng):
    algorithm, dilation, (n, h, w) = GRADIENTS[case]
    options = {"padding": dilation, "dilation": dilation}
    graph = graph_of(
        lambda x, weight: tc.conv(x, weight, algorithm=algorithm, **options),
        ("n", 8, h if n > 1 else "h", w),
        (8, 8, 3, 3),
    )
    hints = {"n": n} if n > 1 else {"n": n, "h": h}
    program = tc.compile(tc.grad(graph, wrt=[graph.inputs[1].name]), typical=hints)
    assert "part" in str(program.dump("lower_conv")).replace("in parts", "")
    for batch, height in [(0, h), (1, h), (n + 1, h)] if n > 1 else [(1, 1), (2, 37), (1, h + 3)]:
        x, dy = torch.randn(2, batch, 8, height, w)
        weight = torch.randn(8, 8, 3, 3, dtype=torch.float64, requires_grad=True)
        functional.conv2d(x.double(), weight, **options).backward(dy.double())
        assert_close(np.asarray(program(x, weight.detach().float(), dy)), weight.grad.numpy())
