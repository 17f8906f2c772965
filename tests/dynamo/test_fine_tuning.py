"""The habits of fine-tuning: frozen layers, accumulation, clipping, and all of them at once."""

import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import tinyconv as tc
from tests.dynamo.loops import Around, assert_like_eager, layers_in_torch, steps
from tests.dynamo.test_draws import DRAWS
from tests.dynamo.test_splitting import Reversed
from tests.helpers import compile_by_buckets

pytestmark = pytest.mark.slow


def network():
    def stage(inputs):
        return nn.Sequential(
            nn.Conv2d(inputs, 4, 3, 1, 1, bias=False), nn.BatchNorm2d(4), nn.SiLU()
        )

    return nn.Sequential(stage(3), stage(4), stage(4), nn.Conv2d(4, 2, 1))


def epoch(module, run, optimiser):
    """Accumulates two batches, of which the second is short, and clips their gradient."""
    optimiser.zero_grad()
    results = [y for size in (4, 3) for y in steps(module, run, [(size, 6)])]
    norm = nn.utils.clip_grad_norm_(module.parameters(), 1.0)
    optimiser.step()
    return [*results, norm]


def test_layers_that_thaw_and_freeze_again(programs):
    def use(module, run):
        optimiser, seen = torch.optim.SGD(module.parameters(), 0.1, weight_decay=0.1), []
        for number, frozen in enumerate([(0, 1), (1,), (), (0, 1), (1,)]):
            module.train().requires_grad_()
            for stage in frozen:
                module[stage].requires_grad_(False)[1].eval()
            count = len(programs)
            seen += epoch(module, run, optimiser)
            assert number < 3 or len(programs) == count
            assert all(module[stage][0].weight.grad is None for stage in frozen)
        return seen

    assert_like_eager(network(), use)


def test_frozen_weights_whose_norms_still_gather_statistics():
    def use(module, run):
        module[:3].requires_grad_(False)
        return epoch(module, run, torch.optim.SGD(module.parameters(), 0.1))

    fast = assert_like_eager(network(), use)
    assert not layers_in_torch(lambda: steps(None, fast))


def everything(module, x):
    def block(x):
        return DRAWS["drop path"](None, DRAWS["channels"](None, module.inner(x)))

    y = DRAWS["floor"](None, checkpoint(block, x, use_reentrant=False))
    y = y + module.table(torch.randint(5, (x.shape[0], 1, 1))).permute(0, 3, 1, 2)
    return DRAWS["noise"](None, Reversed.apply(y).mT)


def train_with_everything(shapes, **options):
    def use(module, run):
        return steps(module, torch.autocast("cpu", torch.float16)(run), shapes)

    torch.manual_seed(0)
    model = Around(everything, inner=nn.Conv2d(4, 4, 1), table=nn.Embedding(5, 4))
    assert_like_eager(model, use, 4e-3, warns=True, **options)


def test_everything_in_the_parts_that_distributed_training_cuts():
    train_with_everything([(4, 6), (3, 8)], compile_=compile_by_buckets)
    assert not any(graph.refusals for graph in tc.explain().graphs)


def test_a_second_run_finds_everything_in_the_cache():
    script = """if True:
        import tinyconv as tc
        from tests.dynamo.test_fine_tuning import train_with_everything
        train_with_everything([(4, 6), (3, 8), (5, 7), (2, 9)])
        print(sum(graph.plans["compiled"] for graph in tc.explain().graphs))
    """
    command = [sys.executable, "-c", script]
    first, second = (int(subprocess.check_output(command)) for _ in range(2))
    assert first <= 6 and second == 0


@pytest.mark.parametrize("name", DRAWS)
def test_each_draw_is_one_program_for_every_size(name, programs):
    def use(module, run):
        return steps(module, run, [(5, 8), (3, 9), (6, 7)])

    assert_like_eager(Around(DRAWS[name]), use, dynamic=True)
    assert len(programs) == 2
