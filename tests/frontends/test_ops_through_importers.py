"""Each op as people write it in torch, imported directly and through both ONNX exporters."""

import pytest
import torch
from torch import nn
from torch.nn import functional as fn

import tinyconv as tc
from tests.helpers import Lambda, export_onnx, slow_except


def overwritten(x):
    y = x.clone()
    y[:, 1:3] = x[:, 4:6].sigmoid()
    y[..., ::3] *= 2
    y[0, :, 2] = 1.5
    y[:, [0, 7]] = x[:, :2]
    return y


def resized(x, modes, **options):
    sizes = [{"scale_factor": 2}, {"scale_factor": (1.7, 0.6)}, {"size": (13, 7)}]
    return [fn.interpolate(x, mode=mode, **size, **options) for mode in modes for size in sizes]


def randomised(*layers):
    """Applies each layer to the input, with weights that are neither all ones nor all zeros."""
    module = Lambda(lambda x: [layer(x) for layer in module.layers])
    module.layers = nn.ModuleList(layers)
    for parameter in module.parameters():
        nn.init.normal_(parameter, 0, 0.5)
    return module


FAMILIES = {
    "activations": lambda x: [
        *(f(3 * x) for f in (fn.silu, fn.gelu, fn.hardswish, fn.hardsigmoid, fn.mish, fn.selu)),
        fn.gelu(x, approximate="tanh"), fn.glu(x, 1), fn.elu(x, 0.7), fn.softplus(x, 2),
    ],
    "functions": lambda x: [
        x.exp(), x.abs().log(), x.abs().log1p(), x.erf(), x.abs().sqrt(), (x * x + 1).rsqrt(),
        x.sin(), x.cos(), x**3, x.abs() ** 1.7, 2**x, -x, (x.abs() + 1).reciprocal(),
        torch.minimum(x, x.flip(1)), torch.max(x, x.flip(2)),
    ],
    "reductions": lambda x: [
        x.sum((0, 2)), x.mean(), x.amax(1, True), x.amin(-1), x.max(1)[0], x.var((2, 3)),
        x.std(1, correction=0), x.norm(dim=1), torch.linalg.vector_norm(x, 1, -1), fn.normalize(x),
        x.softmax(1), x.softmax(-1), x.log_softmax(2),
    ],
    "products": lambda x: [
        x @ x.transpose(-1, -2), x[0] @ x[1, 0, 0], torch.bmm(x[0], x[1].transpose(1, 2)),
        fn.scaled_dot_product_attention(x, x.flip(2), x),
        fn.scaled_dot_product_attention(x, x, x, is_causal=True),
    ],
    "pools": lambda x: [
        fn.adaptive_avg_pool2d(x, (3, 5)), fn.adaptive_max_pool2d(x, 1),
        fn.max_pool2d(x, 3, 2, 1, ceil_mode=True), fn.avg_pool2d(x, 3, 2, 1, True, False),
        fn.avg_pool2d(x, 3, 2, 1), fn.local_response_norm(x, 5, 0.5),
    ],
    "resize": lambda x: [
        *resized(x, ["nearest", "bilinear", "bicubic"]),
        *resized(x, ["bilinear", "bicubic"], align_corners=True)[::3],
        fn.pixel_shuffle(x, 2), fn.pixel_unshuffle(x, 2),
    ],
    "movement": lambda x: [
        x[:, 1::2, -4:], x[1], x[..., None, 3], *x.split([3, 5], 1), *x.chunk(3, -1),
        torch.stack([x, -x], 2), x[:1].squeeze(0), x.permute(0, 2, 3, 1),
        x[:, :1].expand(-1, 3, -1, -1),
        x[:, [5, 0, 0, 2]], x.index_select(3, torch.tensor([9, 1])), x.roll(3, 2),
        x.repeat(1, 2, 1, 1),
        x.gather(1, torch.arange(240).reshape(2, 2, 6, 10) % 7), overwritten(x),
    ],
}  # fmt: skip

MODULES = {
    **{name: lambda function=function: Lambda(function) for name, function in FAMILIES.items()},
    "norms": lambda: randomised(
        nn.InstanceNorm2d(8, affine=True),
        nn.GroupNorm(2, 8),
        nn.LayerNorm([6, 10]),
        nn.LayerNorm(10),
    ),
}

# These have no ONNX form, or only in one exporter.
TORCH_ONLY = {
    "uneven_pools": lambda x: [
        fn.adaptive_avg_pool2d(x, (4, 7)), fn.adaptive_max_pool2d(x, (5, 3)),
        fn.adaptive_avg_pool1d(x[0], 13), fn.local_response_norm(x, 4, 0.5),
    ],
    "other_resizes": lambda x: [
        *resized(x, ["nearest-exact", "area"]), fn.interpolate(x[0], 23, mode="linear"),
        fn.interpolate(x[None], scale_factor=1.5, mode="trilinear"),
        fn.interpolate(x, (1, 1), mode="bilinear"),
        fn.interpolate(x, scale_factor=1.05, mode="bicubic"),
        fn.interpolate(x, scale_factor=1.05, mode="bilinear"),
    ],
    "distances": lambda x: [
        torch.cdist(x, x[:1, :, :4]), torch.cdist(x, x.flip(2), 1), fn.pdist(x[0, 0], 3),
        x.fmax(x.log()), x.log().fmin(x), x.signbit(), x.relu().norm(0, 1),
    ],
    "decomposed": lambda x: [
        x[0, 0].t(), fn.channel_shuffle(x, 2), x.narrow(1, 2, 3),
        torch.einsum("bchw,bdhw->bcd", x, x), fn.unfold(x, 3, padding=1), *torch.var_mean(x, 1),
        fn.scaled_dot_product_attention(x, x, x, torch.arange(36).reshape(6, 6) % 7 > 5),
    ],
}  # fmt: skip


def assert_matches(graph, module, x):
    result = tc.compare(tc.compile(graph, checked=True), x, reference=module)
    assert result.ok and result.error < 2e-5, result


@pytest.mark.parametrize("name", [*MODULES, *TORCH_ONLY])
def test_from_torch(name, rng):
    module = MODULES[name]() if name in MODULES else Lambda(TORCH_ONLY[name])
    x = torch.randn(2, 8, 6, 10)
    assert_matches(tc.from_torch(module, x), module, x)


@pytest.mark.parametrize("name", ["activations", "norms", "pools"])
def test_from_an_already_decomposed_program(name, rng):
    module, x = MODULES[name](), torch.randn(2, 8, 6, 10)
    assert_matches(tc.from_torch(torch.export.export(module, (x,)).run_decompositions()), module, x)


@pytest.mark.parametrize("dynamo", slow_except([False, True], False))
@pytest.mark.parametrize("name", MODULES)
def test_through_onnx(name, dynamo, rng):
    module, x = MODULES[name]().eval(), torch.randn(2, 8, 6, 10)
    assert_matches(tc.from_onnx(export_onnx(module, (x,), dynamo)), module, x)
