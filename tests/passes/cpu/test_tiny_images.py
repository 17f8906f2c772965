"""Tests the layers at the end of a network in training, whose weights outweigh their images."""

import pytest
import torch
from torch.nn import functional

import tinyconv as tc
from tests.helpers import assert_close, graph_of, slow_except
from tinyconv.passes import candidates, choice


@pytest.mark.parametrize("batch", slow_except([12, "n"], "n"))
def test_tiles_along_the_batch_skip_the_padding_of_tiny_images(batch, rng):
    shapes = (batch, 64, 2, 2), (128, 64, 3, 3)
    layer = graph_of(lambda x, weight: tc.conv(tc.relu(x), weight, padding=1), *shapes)
    hints = {"n": 12} if batch == "n" else {}
    program = tc.compile(tc.grad(layer), typical=hints, winograd=False)
    tiles = [node.tiling.tile for node in program.ir("plan_tiles").nodes if node.tiling]
    assert any(len(tile.pixel_axes) == 1 and tile.pixel_axes[0] in "nc" for tile in tiles)
    for n in (1, 7, 12, 40) if hints else (12,):
        x, weight = (torch.randn(s, requires_grad=True) for s in [(n, 64, 2, 2), shapes[1]])
        dy = torch.randn(n, 128, 2, 2)
        functional.conv2d(x.relu(), weight, padding=1).backward(dy)
        for got, leaf in zip(program(x.detach(), weight.detach(), dy), (x, weight), strict=True):
            assert_close(got, leaf.grad)


def cycles(op, *_):
    """Prices phases and staged weights below all else."""
    return op.algorithm != "subpixel" and not getattr(op, "staged_weights", False)


STAGED = {  # the algorithm, its tile, the kernel and the stride
    "direct": ("auto", (), (3, 2), 1),
    "phases": ("auto", (), (5, 4), 2),
    "both axes": ("winograd", (4, 4), (3, 2), 1),
    "one axis": ("winograd", (1, 4), (2, 3), 1),
}


@pytest.mark.parametrize("case", slow_except(STAGED, "one axis"))
def test_flipped_weights_are_staged_in_their_own_order(case, monkeypatch, rng):
    algorithm, tile, kernel, stride = STAGED[case]
    monkeypatch.setattr(candidates, "LEAST_STAGED_WEIGHTS", 0)
    monkeypatch.setattr(candidates, "_winograd_tiles", lambda *_: [tile])
    monkeypatch.setattr(choice, "_cycles", cycles)
    x, weight = torch.randn(2, 16, 8, 8, requires_grad=True), torch.randn(8, 16, *kernel)
    y = functional.conv2d(x, weight, stride=stride)
    dy = torch.randn_like(y)
    dy[0, :, 0, 0] *= 1e6  # Winograd's tiles there fall back on the definition.
    y.backward(dy)
    layer = graph_of(
        lambda *a: tc.conv(*a, stride=stride, algorithm=algorithm), x.shape, weight.shape
    )
    program = tc.compile(tc.grad(layer, wrt=["x0"]), winograd=bool(tile))
    assert any("staged weights" in node.algorithm for node in program.ir("plan_conv").nodes)
    dx = program(x.detach(), weight, dy)
    for pixels in (0, ..., 0, 0), (0, ..., slice(kernel[1], None)), 1:
        assert_close(dx[pixels], x.grad[pixels])
