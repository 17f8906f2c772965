"""Sizes that Dynamo leaves symbolic."""

import pytest
import torch
from torch import nn

from tests.helpers import Lambda, assert_close

SHAPES = [(2, 3, 20, 24), (3, 3, 17, 31), (5, 3, 40, 9), (2, 3, 20, 24), (4, 3, 8, 11)]


def network():
    return nn.Sequential(
        *(nn.Conv2d(3, 16, 3, 2, 1), nn.BatchNorm2d(16), nn.ReLU(inplace=True)),
        *(nn.Conv2d(16, 16, 3, padding=1), Lambda(lambda x: x.view(x.size(0), 16, -1).softmax(-1))),
    ).eval()


@torch.no_grad()
@pytest.mark.parametrize(("dynamic", "count"), [(True, 1), (None, 2)])
@pytest.mark.parametrize("options", [{}, {"freezing": True}])
def test_one_program_serves_every_size(programs, dynamic, count, options):
    module = network()
    fast = torch.compile(module, backend="tinyconv", dynamic=dynamic, options=options)
    for shape in SHAPES:
        got, want = fast(x := torch.randn(shape)), module(x)
        assert_close(got, want)
        assert got.stride() == want.stride()
    assert len(programs) == count


@torch.no_grad()
def test_each_memory_format_keeps_its_strides(programs):
    module = network()[:4]
    fast = torch.compile(module, backend="tinyconv", dynamic=True)
    for shape in SHAPES:
        for form in (torch.contiguous_format, torch.channels_last):
            x = torch.randn(shape).contiguous(memory_format=form)
            assert_close(fast(x), module(x))
            assert fast(x).stride() == module(x).stride()
    assert len(programs) == 2


@torch.no_grad()
def test_new_weights_are_noticed(programs):
    fast = torch.compile(module := network(), backend="tinyconv", dynamic=True)
    for shape in SHAPES[:3]:
        module[0].weight.data[0, 0] += 1
        assert_close(fast(x := torch.randn(shape)), module(x))


@torch.no_grad()
def test_sizes_that_torch_refuses_raise_its_error(programs):
    fast = torch.compile(nn.Conv1d(3, 4, 5), backend="tinyconv", dynamic=True)
    fast(torch.randn(2, 3, 9))
    with pytest.raises(RuntimeError, match="ernel size"):
        fast(torch.randn(2, 3, 4))


@torch.no_grad()
def test_a_graph_that_writes_its_argument_gets_a_plan_for_each_shape(programs):
    fast = torch.compile(lambda x: x.add_(1).tanh(), backend="tinyconv", dynamic=True)
    for size in (5, 7):
        before = (x := torch.randn(size)).clone()
        assert_close(fast(x), (before + 1).tanh())
        assert_close(x, before + 1)
