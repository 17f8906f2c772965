"""Copies that change the order of their axes use whole sectors on both sides."""

import numpy as np
import pytest

import tinyconv as tc
from tests.cuda.test_kernels import accesses_by_warp, has_bank_conflict
from tinyconv.ir.expr import ITEM_SIZE

# A function, and its input's shape, its input's layout and its result's.
COPIES = {
    "to channels last": (tc.relu, (2, 64, 16, 16), "NCHW", "NHWC"),
    "to channels first": (tc.relu, (2, 64, 16, 16), "NHWC", "NCHW"),
    "an image": (tc.relu, (2, 3, 32, 32), "NCHW", "NHWC"),
    "two planes": (tc.relu, (2, 2, 32, 32), "NHWC", "NCHW"),
    "transpose": (lambda x: tc.transpose(x, 0, 2), (40, 3, 72), "NCHW", "NCHW"),
    "pixel shuffle": (lambda x: tc.pixel_shuffle(x, 2), (1, 32, 8, 32), "NHWC", "NCHW"),
    "pixel unshuffle": (lambda x: tc.pixel_unshuffle(x, 2), (1, 8, 8, 64), "NCHW", "NHWC"),
    "both orders": (lambda x: x * 2 + tc.transpose(x, 1, 2), (2, 64, 64), "NCHW", "NCHW"),
}
RAGGED = [
    (tc.relu, (3, 37, 7, 7), "NCHW", "NHWC"),
    (lambda x: tc.pixel_shuffle(x, 3), (1, 9, 11, 13), "NHWC", "NCHW"),
    (lambda x: tc.pad(x, [1, 2, 3, 0]), (2, 9, 10, 33), "NHWC", "NCHW"),
    (lambda x: tc.concat([x, -x], 1), (2, 9, 10, 33), "NCHW", "NHWC"),
    (lambda x: tc.flip(x, (1, 3))[..., ::2], (2, 17, 5, 67), "NHWC", "NCHW"),
    (lambda x: tc.cast(tc.flatten(x, 1), "float64"), (3, 33, 7, 7), "NHWC", "NCHW"),
]


def new_input(graph, shape, dtype, layout):
    """`shape` is channels-first, whatever the layout."""
    stored = (shape[0], *shape[2:], shape[1]) if layout == "NHWC" else shape
    return graph.input(f"x{len(graph.network.nodes)}", stored, dtype, layout)


def graph_of_copies(cases, dtype):
    graph = tc.Graph()
    for function, shape, before, after in cases:
        graph.output(function(new_input(graph, shape, dtype, before)), layout=after)
    return graph


@pytest.mark.parametrize(("dtype", "checked"), [("float32", True), ("float64", False)])
def test_tiles_copy_exactly(dtype, checked, compile_cuda):
    program = compile_cuda(graph_of_copies([*COPIES.values(), *RAGGED], dtype), checked=checked)
    assert program.dump("cuda").count("__shared__") == len(COPIES) + len(RAGGED)
    result = tc.compare(program)
    assert result.ok and result.error < 1e-7, result


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", COPIES)
def test_both_sides_use_whole_sectors_and_no_bank_twice(name, dtype):
    program = tc.compile(graph_of_copies([COPIES[name]], dtype), target="cuda")
    (kernel,) = program.ir("loops").kernels
    for access, starts in accesses_by_warp(kernel.body):
        if access.buffer.scope == "shared":
            assert not has_bank_conflict(access, starts)
        else:
            _, cells = np.unique(np.unique(starts) // 32, return_counts=True)
            # Three channels leave a quarter of the lanes idle, whose cells lie past the run.
            assert min(cells[:-1]) * ITEM_SIZE[dtype] == 32


def test_a_copy_in_order_needs_no_tile():
    cases = [(lambda x: x[:, :, ::2] + x[:1, :, :1, :1], (2, 64, 16, 16), "NHWC", "NHWC")]
    assert "shared" not in tc.compile(graph_of_copies(cases, "float32"), target="cuda").dump(
        "loops"
    )
