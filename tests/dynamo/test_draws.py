"""Random layers draw torch's own numbers, and leave a network in one program."""

import pytest
import torch
from torch import nn
from torch.nn import functional

from tests.dynamo.loops import Around, assert_like_eager, batch
from tests.helpers import slow_except


def drop_path(_, x):
    return x + x.sin() * x.new_empty(x.shape[0], 1, 1, 1).bernoulli_(0.6).div_(0.6)


def timms_drop_path(_, x):
    from timm import layers

    return x + layers.drop_path(x.sin(), 0.4, True)


def torchvisions_stochastic_depth(_, x):
    from torchvision.ops import stochastic_depth

    return x + stochastic_depth(x.sin(), 0.4, "row") * stochastic_depth(x, 0.1, "batch")


def by_floor(_, x):
    keeps = 0.7 + torch.rand((x.shape[0], 1, 1, 1), dtype=x.dtype, device=x.device)
    return x.div(0.7) * keeps.floor_()


def attention(_, x):
    mask = torch.arange(x.shape[2])[:, None] > torch.arange(x.shape[2])  # Row 0 is all masked.
    return functional.scaled_dot_product_attention(x, x.sin(), x.cos(), mask, dropout_p=0.3)


DRAWS = {
    "drop path": drop_path,
    "timm": timms_drop_path,
    "torchvision": torchvisions_stochastic_depth,
    "floor": by_floor,
    "dropout": lambda _, x: functional.dropout(functional.dropout(x.mT, 0.2), 0.3, inplace=True),
    "channels": lambda _, x: (
        functional.dropout1d(x.flatten(2)).view_as(x)
        + functional.dropout2d(x.sin(), inplace=True)
        + functional.dropout3d(x[:, :, None])[:, :, 0]
    ),
    "alpha": lambda _, x: (
        functional.alpha_dropout(x, 0.2, True)
        + functional.feature_alpha_dropout(x.sin(), 0.3, True, inplace=True)
    ),
    "as on a GPU": lambda _, x: torch.native_dropout(x, 0.3, True)[0],
    "all dropped": lambda _, x: x + functional.dropout(x, 1.0),
    "noise": lambda _, x: (x + 0.1 * torch.randn_like(x)) * (torch.rand_like(x.mT) < 0.8),
    "of a constant": lambda _, x: (
        x * functional.dropout(torch.ones_like(x)) + torch.bernoulli(x.detach(), 0.5)
    ),
    "a view": lambda _, x: x * torch.rand(x.shape[0]).view(-1, 1, 1, 1).expand_as(x),
    "added to": lambda _, x: torch.randn_like(x).mul_(0.5).add_(x).relu_(),
    "attention": attention,
}


@pytest.mark.parametrize("name", slow_except(DRAWS, "drop path"))
def test_a_network_that_draws_trains_as_one_program(name, programs):
    assert_like_eager(Around(DRAWS[name]))
    assert len(programs) == 2  # one for each direction


@pytest.mark.parametrize("name", slow_except(DRAWS, "alpha"))
@torch.no_grad()
def test_and_is_one_without_gradients(name, programs):
    assert_like_eager(Around(DRAWS[name]))
    assert len(programs) == 1


@pytest.mark.slow
def test_a_draw_that_reads_a_computed_value_keeps_its_turn():
    def between(_, x):
        noise = torch.rand_like(x)
        y = functional.dropout(x) * torch.bernoulli(x.detach().mul(1e4).sigmoid().round()) + noise
        return y + noise.mul_(2) + torch.randn_like(x)

    assert_like_eager(Around(between), warns=True)


@pytest.mark.slow
@torch.no_grad()
def test_a_mask_is_rounded_as_in_torch():
    """In bfloat16 the sum often rounds up to 1, and then keeps a sample that float32 would drop."""
    conv, x = nn.Conv2d(3, 1, 1).bfloat16(), batch(4000, 1).bfloat16()
    results = []
    for run in (torch.compile(backend="tinyconv"), lambda function: function):
        torch.manual_seed(0)
        results.append(run(lambda x: by_floor(None, conv(x).abs() + 1))(x) == 0)
    assert torch.equal(*results)
