"""Resizing with a filter that widens, against torch and ONNX Runtime."""

import onnx.parser
import pytest
import torch
from torch.nn import functional

import tinyconv as tc
from tests.helpers import Lambda, assert_close, graph_of


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
@pytest.mark.parametrize(
    "options",
    [
        {"size": (7, 40)},
        {"size": (1, 5), "align_corners": True},
        {"scale_factor": (0.3, 1.01)},
        {"scale_factor": 0.37, "align_corners": True},
    ],
    ids=str,
)
def test_from_torch(mode, options):
    module = Lambda(lambda x: functional.interpolate(x, mode=mode, antialias=True, **options))
    x = torch.randn(1, 2, 23, 16)
    x[0, 0, 0, 3] = torch.nan
    got = tc.compile(tc.from_torch(module, x)).run_stage("graph", x)
    assert_close(got[:, 1], module(x.double())[:, 1])
    assert got.isnan().any() and not (got.isnan() & ~module(x).isnan()).any()


@pytest.mark.parametrize(("mode", "exclude"), [("linear", 0), ("cubic", 1)])
def test_from_onnx(mode, exclude):
    model = onnx.parser.parse_model(f"""
        <ir_version: 8, opset_import: ["" : 18]>
        shrink (float[1, 2, 23, 16] x) => (float[1, 2, 5, 7] y) <int64[4] size = {{1, 2, 5, 7}}> {{
            y = Resize<mode="{mode}", antialias=1, exclude_outside={exclude}>(x, , , size)
        }}""")
    assert tc.compare(tc.compile(tc.from_onnx(model))).ok


def test_an_open_size_is_refused():
    with pytest.raises(tc.UnsupportedError, match="antialias needs fixed sizes"):
        graph_of(lambda x: tc.interpolate(x, 4, mode="linear", antialias=True), (1, 1, "t"))
