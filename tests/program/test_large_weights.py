"""A gigabyte of 3x3 weights compiles and runs within three, however the model arrives."""

import subprocess
import sys

import pytest

pytestmark = pytest.mark.slow

PRELUDE = """
import re, sys
import numpy as np

def weights():
    rng = np.random.default_rng(0)
    for _ in range(106):
        yield (rng.random((512, 512, 3, 3), "f4") - 0.5) / 20

def run(graph):
    y = tc.compile(graph, threads=2)(np.ones((1, 512, 14, 14), "f4"))
    assert np.isfinite(y).all() and y.any()
    print(peak_kib())

def peak_kib():
    # getrusage would count the parent's memory too, from before this program replaced it.
    return re.search(r"VmHWM:\\s*(\\d+) kB", open("/proc/self/status").read())[1]
"""
BUILD = """
import tinyconv as tc
g = tc.Graph()
x = g.input("x", (1, 512, 14, 14))
for weight in weights():
    x = tc.relu(tc.conv(x, weight, padding=1))
g.output(x)
run(g)
"""
WRITE_ONNX = """
import onnx
from onnx import helper, numpy_helper
model = helper.make_model(helper.make_graph([], "large", [], []))
graph = model.graph
for n, weight in enumerate(weights()):
    graph.initializer.append(numpy_helper.from_array(weight, f"w{n}"))
    graph.node.append(helper.make_node("Conv", [f"x{n}", f"w{n}"], [f"y{n}"], pads=[1] * 4))
    graph.node.append(helper.make_node("Relu", [f"y{n}"], [f"x{n + 1}"]))
graph.input.append(helper.make_tensor_value_info("x0", 1, (1, 512, 14, 14)))
graph.output.append(helper.make_tensor_value_info(f"x{n + 1}", 1, None))
onnx.save_model(model, sys.argv[1], save_as_external_data=sys.argv[2] == "external")
"""
IMPORT_ONNX = """
import tinyconv as tc
run(tc.from_onnx(sys.argv[1]))
"""
IMPORT_TORCH = """
import gc, torch
import tinyconv as tc
layers = (torch.nn.Conv2d(512, 512, 3, padding=1) for _ in range(106))
graph = tc.from_torch(torch.nn.Sequential(*layers).eval(), torch.ones(1, 512, 14, 14))
gc.collect()  # Nothing needs the module any more.
run(graph)
"""


def printed_by(script, *arguments):
    command = [sys.executable, "-c", PRELUDE + script, *map(str, arguments)]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def test_from_the_builder():
    assert 1024 * int(printed_by(BUILD)) < 3e9


def test_from_torch():
    torch_alone = int(printed_by("import torch\nprint(peak_kib())"))
    assert 1024 * (int(printed_by(IMPORT_TORCH)) - torch_alone) < 3e9


@pytest.mark.parametrize("data", ["inline", "external"])
def test_from_an_onnx_file(data, tmp_path):
    try:
        printed_by(WRITE_ONNX, tmp_path / "large.onnx", data)
        assert 1024 * int(printed_by(IMPORT_ONNX, tmp_path / "large.onnx")) < 3e9
    finally:
        for file in tmp_path.glob("*"):
            if file.is_file():
                file.unlink()
