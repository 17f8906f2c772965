"""torchvision's models at their usual sizes, by every route into tinyconv."""

import copy
from functools import lru_cache

import pytest
import torch
import torchvision
from torch import nn
from torch.utils._pytree import tree_leaves

import tinyconv as tc
from tests.helpers import export_onnx
from tinyconv.tools.checking.comparison import NETWORK_BOUND, TIMES_TORCH_ERROR, relative_error

MODELS = [
    "alexnet",
    "vgg11_bn",
    "resnet50",
    "resnext50_32x4d",
    "densenet121",
    "googlenet",
    "inception_v3",
    "squeezenet1_1",
    "shufflenet_v2_x1_0",
    "mobilenet_v3_large",
    "efficientnet_b0",
    "regnet_y_400mf",
    "convnext_tiny",
    "deeplabv3_mobilenet_v3_large",
    "r2plus1d_18",
]
SHAPES = {
    "inception_v3": (1, 3, 299, 299),
    "deeplabv3_mobilenet_v3_large": (1, 3, 520, 520),
    "r2plus1d_18": (1, 3, 16, 112, 112),
}
OPTIONS = {
    "googlenet": {"init_weights": False},
    "inception_v3": {"init_weights": False},
    "deeplabv3_mobilenet_v3_large": {"weights_backbone": None},
}
QUICK = [
    ("squeezenet1_1", "from_torch"),
    ("squeezenet1_1", "onnx"),
    ("squeezenet1_1", "compile"),
]


def rescale(layer, inputs, output):
    """Makes a layer's output of order one on the sample input, so that no later layer is blind."""
    spread = output.std()
    for parameter in layer.parameters(recurse=False):
        parameter /= spread
    return output / spread


@lru_cache(maxsize=1)
@torch.no_grad()
def prepared(name):
    """The model, an input, and each output in float64 with its bound."""
    torch.manual_seed(0)
    model = torchvision.models.get_model(name, **OPTIONS.get(name, {})).eval().requires_grad_(False)
    x, hooks = torch.randn(SHAPES.get(name, (1, 3, 224, 224))), []
    for layer in model.modules():
        if isinstance(layer, nn.Conv2d | nn.Conv3d | nn.Linear):
            hooks.append(layer.register_forward_hook(rescale))
        elif isinstance(layer, nn.BatchNorm2d | nn.BatchNorm3d | nn.LayerNorm):
            for positive in (layer.weight, getattr(layer, "running_var", layer.weight)):
                positive.uniform_(0.5, 1.5)
            for centred in (layer.bias, getattr(layer, "running_mean", layer.bias)):
                centred.normal_(0, 0.2)
        elif hasattr(layer, "layer_scale"):
            layer.layer_scale.uniform_(0.2, 0.6)
    model(x)
    for hook in hooks:
        hook.remove()

    exact = [y.numpy() for y in tree_leaves(copy.deepcopy(model).double()(x.double()))]
    errors = [
        relative_error(y.numpy(), want)
        for y, want in zip(tree_leaves(model(x)), exact, strict=True)
    ]
    bounds = [max(NETWORK_BOUND, TIMES_TORCH_ERROR * error) for error in errors]
    assert relative_error(tree_leaves(model(x.flip(-1)))[0].numpy(), exact[0]) > 10 * bounds[0]
    return model, x, list(zip(exact, bounds, strict=True))


ROUTES = {
    "from_torch": lambda model, x: tc.compile(tc.from_torch(model, x)),
    "onnx": lambda model, x: tc.compile(tc.from_onnx(export_onnx(model, (x,)))),
    "compile": lambda model, x: torch.compile(model, backend="tinyconv", fullgraph=True),
}


@pytest.mark.filterwarnings("error:tinyconv")
@pytest.mark.parametrize(
    ("name", "route"),
    [
        pytest.param(name, route, marks=[] if (name, route) in QUICK else pytest.mark.slow)
        for name in MODELS
        for route in ROUTES
    ],
)
def test_model(name, route):
    torch.compiler.reset()
    model, x, wanted = prepared(name)
    results = tree_leaves(ROUTES[route](model, x)(x))
    for got, (want, bound) in zip(results, wanted, strict=True):
        assert relative_error(got.numpy(), want) <= bound
