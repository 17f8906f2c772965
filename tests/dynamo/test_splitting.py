"""A call that a trace cannot hold runs in torch, and the layers around it are still compiled."""

import pytest
import torch
from torch import nn

import tinyconv as tc
from tests.dynamo.loops import Around, assert_like_eager, batch, layers_in_torch, steps
from tests.helpers import slow_except


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, dy):
        return -0.5 * dy


@torch.compiler.allow_in_graph
def opaque(x):
    return Reversed.apply(x.sin())


def hooked(_, x):
    (y := x.tanh()).register_hook(torch.neg)
    return y + x


def across(module, x):
    """A tuple, sizes, a view and a write pass the cut."""
    first, second = x.chunk(2, 1)
    batch_size, (top, _) = x.shape[0], x.max(1, keepdim=True)
    y = Reversed.apply(first * 2) + second
    z = torch.cat([y, y.sin()], 1)
    rows = z.view(batch_size, -1)
    rows += Reversed.apply(top).mean()
    return z


def in_blocks(module, x):
    with torch.no_grad():
        scale = module.inner(x).sigmoid()
    with torch.autocast("cpu", torch.float16):
        y = module.inner(Reversed.apply(module.inner(x * scale)))
    return y.float()


def kept_samples(module, x):
    kept = x[torch.arange(x.shape[0]) != x.detach().mean((1, 2, 3)).argmax()]
    return x + module.inner(kept).view(kept.shape[0], -1).sum(0).view(x.shape[1:])


CUTS = {
    "function": lambda _, x: Reversed.apply(x.relu()),
    "opaque": lambda _, x: opaque(x),
    "hook": hooked,
    "across": across,
    "blocks": in_blocks,
    "cond": lambda _, x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)),
    "mask": kept_samples,
    "number": lambda _, x: (x * x.detach().mean().item()).tanh(),
}


@pytest.mark.parametrize("name", slow_except(CUTS))
def test_training_around_a_cut(name):
    model = Around(CUTS[name], inner=nn.Conv2d(4, 4, 1))
    bound = 4e-3 if name == "blocks" else 2e-5
    fast = assert_like_eager(model, bound=bound, warns=True, fullgraph=True)
    assert not layers_in_torch(lambda: steps(None, fast))
    assert any(graph.ops_in_torch for graph in tc.explain().graphs)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["across", "mask"])
def test_pieces_serve_every_size(name, programs):
    def use(module, run):
        results = steps(module, run, [(4, 6)])
        count = len(programs)
        results += steps(module, run, [(3, 8), (6, 7)])
        assert len(programs) == count
        return results

    model = Around(CUTS[name], inner=nn.Conv2d(4, 4, 1))
    assert_like_eager(model, use, warns=True, fullgraph=True, dynamic=True)


@pytest.mark.slow
@pytest.mark.parametrize("freezing", [False, True])
@torch.no_grad()
def test_inference_beside_nms(freezing):
    from torchvision.ops import nms

    def between(module, x):
        corners = x[:, :2].flatten(2).mean(2)
        kept = nms(torch.cat([corners, corners + 1], 1), x.mean((1, 2, 3)), 0.99)
        return x + module.inner(x[kept]).sum(0)

    model = Around(between, inner=nn.Conv2d(4, 4, 1))
    fast = assert_like_eager(model, warns=True, fullgraph=True, options={"freezing": freezing})
    assert not layers_in_torch(lambda: fast(batch()))


@pytest.mark.slow
def test_a_float_that_varies_is_no_constant_of_a_later_piece(programs):
    conv = nn.Conv2d(3, 2, 1)

    def function(x, gain):
        return conv(Reversed.apply(conv(x * gain).repeat(1, 2, 1, 1)[:, :3]) * gain)

    fast, counts = torch.compile(function, backend="tinyconv"), []
    with pytest.warns(UserWarning, match="these calls run in torch"):
        for gain in (0.1, 0.2, 0.3, 0.4, 0.5):
            torch.testing.assert_close(fast(x := batch(), gain), function(x, gain))
            counts.append(len(programs))
    assert counts[2] == counts[4]
