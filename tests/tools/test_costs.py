import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import tinyconv as tc
from benchmarks.networks import NETWORKS, OTHER_NETWORKS
from tests.helpers import export_onnx, graph_of

SLOW = [name for name in NETWORKS | OTHER_NETWORKS if name not in ("dcgan", "fsrcnn", "espcn")]


@pytest.mark.parametrize(
    "name",
    [pytest.param(n, marks=[pytest.mark.slow] * (n in SLOW)) for n in NETWORKS | OTHER_NETWORKS],
)
def test_totals_agree_with_torch(name):
    make, shape = (NETWORKS | OTHER_NETWORKS)[name]
    model, x = make().eval(), torch.randn(shape)
    with FlopCounterMode(display=False) as counter, torch.no_grad():
        model(x)
    summary = tc.summary(tc.from_torch(model, x))
    assert 2 * summary.multiply_adds == counter.get_total_flops()
    assert summary.parameters == sum(p.numel() for p in model.parameters())


def test_rows(rng):
    def network(x):
        y = tc.conv(x, rng.normal(size=(6, 2, 3, 5)), rng.normal(size=6), groups=2, name="a")
        y = tc.batch_norm(y, np.zeros(6), np.ones(6), name="plain") * 2
        y = tc.interpolate(y, scale_factor=2, mode="bilinear", name="up")
        return tc.matmul(y, rng.normal(size=(16, 7)), name="product")

    summary = tc.summary(graph_of(network, (2, 4, 10, 12), dtype="float64"))
    first = summary["a"]
    assert (first.op, first.shape, first.receptive_field) == ("conv", (2, 6, 8, 8), (3, 5))
    assert (first.parameters, first.multiply_adds, first.activation_bytes) == (186, 23040, 6144)
    assert [row.parameters for row in summary] == [0, 186, 0, 0, 0, 112]
    assert summary["product"].multiply_adds == 2 * 6 * 16 * 7 * 16
    assert str(summary).splitlines()[-1].split()[:3] == ["total", "298", "44,544"]


def conv(*options, **more):
    return nn.Conv2d(4, 4, *options, **more)


class Skip(nn.Sequential):
    def forward(self, x):
        return torch.cat([x, super().forward(x)], 1)


@pytest.mark.parametrize(
    "layers",
    [
        [conv(3, padding=1), conv((1, 5), dilation=2)],
        [conv(3, 2, 1), nn.AvgPool2d(3, 2), conv(3, groups=4)],
        [nn.ConvTranspose2d(4, 4, 2, 2)],
        [nn.ConvTranspose2d(4, 4, 4, 2, 1), conv(3)],
        [conv(3, 2), nn.ConvTranspose2d(4, 4, 5, (3, 2), dilation=(1, 2))],
        [nn.Upsample(scale_factor=2), conv(3, padding=1, padding_mode="reflect"), conv(3)],
        [nn.Upsample(scale_factor=1.5, mode="bilinear"), conv(3)],
        [conv(3), nn.PixelShuffle(2), nn.Conv2d(1, 1, 5), nn.PixelUnshuffle(2)],
        [Skip(nn.AvgPool2d(2), conv(3, padding=1), nn.Upsample(scale_factor=2))],
    ],
)
def test_the_receptive_field_is_where_gradients_reach(layers, rng):
    model, x = nn.Sequential(*layers).eval(), torch.randn(1, 4, 40, 40, requires_grad=True)
    y, widest = model(x), (0, 0)
    for step in range(-3, 3):
        pixel = y[0, :, y.shape[2] // 2 + step, y.shape[3] // 2 + step]
        for element in pixel:
            reached = torch.autograd.grad(element, x, retain_graph=True)[0].nonzero()[:, 2:].numpy()
            widest = np.maximum(widest, np.ptp(reached, axis=0) + 1) if len(reached) else widest
    assert tc.summary(tc.from_torch(model, x)).receptive_field == tuple(widest)


def test_a_field_runs_on_into_the_padding(rng):
    model = nn.Sequential(*(conv(3, stride, 1) for stride in (2, 1, 2, 1, 1))).eval()
    graph = tc.from_onnx(export_onnx(model, (torch.randn(1, 4, 12, 12),)))
    assert [row.receptive_field[0] for row in tc.summary(graph)] == [1, 3, 7, 11, 19, 27]


@pytest.mark.parametrize(
    ("shape", "prepare"),
    [((2, 9, 9), lambda x: x), ((1, 9, 9, 2), lambda x: tc.permute(x, (0, 3, 1, 2)))],
)
def test_a_field_finds_the_spatial_axes(shape, prepare, rng):
    graph = graph_of(lambda x: tc.conv(prepare(x), rng.normal(size=(2, 2, 3, 5))), shape)
    assert tc.summary(graph).receptive_field == (3, 5)


def test_graphs_with_nothing_in_them():
    assert tc.summary(tc.Graph()).multiply_adds == 0
    assert tc.summary(graph_of(tc.relu, (0, 3, 4))).activation_bytes == 0
    with pytest.raises(tc.GraphError, match="from_torch"):
        tc.summary(nn.ReLU())
