"""Copies that change the order of their axes use whole sectors on both sides."""

import numpy as np
import pytest

import tinyconv as tc
from tests.cuda.traffic import count_traffic
from tests.helpers import slow_except
from tinyconv.ir.evaluate import Grid
from tinyconv.ir.loops import For, stores, walk
from tinyconv.ir.target import WARP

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


def bytes_written_by_a_warp(body, result):
    """In one instruction, of the first block."""
    *_, nest = (s for s in walk(body) if isinstance(s, For) and s.kind == "block")
    writing = nest.body[-1:]
    threads = [s.var for s in walk(writing) if isinstance(s, For) and s.kind == "thread"]
    (store,) = stores(writing)
    origin, grid = dict.fromkeys(store.target.variables - set(threads), 0), Grid(threads, {})
    tests = [c for s in walk(writing) for c in getattr(s, "guard", ())]
    active = grid.holds([test.substitute(origin) for test in tests])
    elements = np.where(active, grid.index(store.target.at(origin).offset), 0).ravel()[:WARP]
    return np.unique(elements[:, None] * result.item_size + np.arange(result.item_size))


@pytest.mark.parametrize(("dtype", "checked"), [("float32", True), ("float64", False)])
@pytest.mark.sanitize
def test_tiles_copy_exactly(dtype, checked, compile_cuda):
    program = compile_cuda(graph_of_copies([*COPIES.values(), *RAGGED], dtype), checked=checked)
    assert program.dump("cuda").count("auto &tile") == len(COPIES) + len(RAGGED)
    result = tc.compare(program)
    assert result.ok and result.error < 1e-7, result


@pytest.mark.parametrize("dtype", slow_except(["float32", "float64"], "float32"))
@pytest.mark.parametrize("name", COPIES)
def test_both_sides_use_whole_sectors_and_no_bank_twice(name, dtype):
    program = tc.compile(graph_of_copies([COPIES[name]], dtype), target="cuda")
    (traffic,) = count_traffic(program.ir("loops"), program.backend.source).values()
    assert traffic.main_loop.conflicts == traffic.rest.conflicts == 0
    assert traffic.main_loop.sectors and traffic.main_loop.instruction_sector_use == 1
    (kernel,) = program.ir("loops").kernels
    written = bytes_written_by_a_warp(kernel.body, kernel.parameters[-1])
    assert len(np.unique(written // 32)) * 32 == len(written)


def test_a_copy_in_order_needs_no_tile():
    cases = [(lambda x: x[:, :, ::2] + x[:1, :, :1, :1], (2, 64, 16, 16), "NHWC", "NHWC")]
    assert "shared" not in tc.compile(graph_of_copies(cases, "float32"), target="cuda").dump(
        "loops"
    )
