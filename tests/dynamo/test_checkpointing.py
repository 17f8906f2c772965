"""Checkpoints inside a compiled model save memory, and recompute as they do in eager torch."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import (
    checkpoint,
    checkpoint_sequential,
    create_selective_checkpoint_contexts,
)

from tests.dynamo.loops import Around, assert_like_eager, batch, layers_in_torch, steps
from tinyconv.dynamo import payoff


def block():
    return nn.Sequential(nn.Conv2d(4, 4, 3, 1, 1), nn.Dropout(), nn.BatchNorm2d(4), nn.Tanh())


def model(blocks=2, **options):
    def between(module, x):
        for layers in module.blocks:
            x = x + checkpoint(layers, x, **{"use_reentrant": False, **options})
        return x

    return Around(between, blocks=nn.ModuleList(block() for _ in range(blocks)))


@pytest.mark.parametrize("use_reentrant", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_dropout_repeats_and_statistics_move_twice(use_reentrant):
    fast = assert_like_eager(net := model(use_reentrant=use_reentrant))
    assert net.blocks[0][2].num_batches_tracked == 4
    assert not layers_in_torch(lambda: steps(None, fast))


@pytest.mark.slow
def test_equal_segments_share_their_programs_at_every_size(programs):
    def use(module, run):
        results = steps(module, run, [(4, 6), (3, 8)])
        count = len(programs)
        results += steps(module, run, [(5, 7), (2, 9)])
        assert len(programs) == count
        return results

    counts = []
    for length in (3, 6):
        torch.compiler.reset()
        programs.clear()
        blocks = nn.Sequential(*(block() for _ in range(length)))
        between = partial(
            lambda n, m, x: checkpoint_sequential(m.blocks, n, x, use_reentrant=False), length
        )
        assert_like_eager(Around(between, blocks=blocks), use)
        counts.append(len(programs))
    assert counts[0] == counts[1]


@pytest.mark.slow
def test_only_each_blocks_input_stays_alive():
    def held_after_forward(between):
        blocks = nn.ModuleList(nn.Sequential(block(), block()) for _ in range(2))
        run = torch.compile(Around(between, blocks=blocks), backend="tinyconv")
        run(x := batch(4, 34)).sum().backward()
        kept = []
        with saved_tensors_hooks(lambda x: kept.append(x) or x, lambda x: x):
            run(x)
        return sum({x.data_ptr(): x.nbytes for x in kept}.values()) / (4 * 4 * 32 * 32 * 4)

    plain = held_after_forward(lambda module, x: module.blocks[1](module.blocks[0](x)))
    assert held_after_forward(model().between) < 4.5 and plain > 8


@pytest.mark.slow
@torch.no_grad()
def test_without_gradients_it_is_one_program(programs):
    inner = model()
    between = partial(lambda f, m, x: checkpoint(f, m, x, use_reentrant=False), inner.between)
    assert_like_eager(Around(between, blocks=inner.blocks).eval())
    assert len(programs) == 1


@pytest.mark.slow
def test_nested_and_under_autocast():
    inner = model()
    between = partial(lambda f, m, x: checkpoint(f, m, x, use_reentrant=False).sin(), inner.between)

    def use(module, run):
        return steps(module, torch.autocast("cpu", torch.float16)(run))

    for layers in inner.blocks:
        del layers[2]  # How often a nested norm is recomputed is torch's own affair.
    fast = assert_like_eager(Around(between, blocks=inner.blocks), use, 4e-3)
    assert not layers_in_torch(lambda: use(None, fast))


@pytest.mark.slow
def test_a_selective_checkpoint_stays_in_torch():
    contexts = partial(create_selective_checkpoint_contexts, [torch.ops.aten.convolution.default])
    net = model(1, context_fn=contexts)
    with pytest.warns(UserWarning, match="context_fn"):
        torch.compile(net, backend="tinyconv")(batch())
    assert_like_eager(net, warns=True)


def test_dropout_repeats_in_a_graph_that_is_left_to_torch(monkeypatch):
    monkeypatch.setattr(payoff, "WORTHWHILE_BYTES", 1 << 30)
    run = torch.compile(
        lambda x: checkpoint(nn.functional.dropout, x, use_reentrant=False), backend="tinyconv"
    )
    (y := run(x := batch().requires_grad_())).sum().backward()
    assert torch.equal(x.grad * x, y)
