"""From a new process to its first result and its exit, and the sizes of what it starts from.

python benchmarks/starting.py
"""

import os
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import timm
import torch

import tinyconv as tc

SHAPE = (1, 3, 224, 224)
# A model of timm's, and the axes that its file leaves dynamic.
MODELS = {"resnet18": {}, "mobilenetv3_large_100": {0: "n", 2: "h", 3: "w"}, "resnet50": {}}
REPEATS = 5

PRELUDE = f"import numpy as np; x = np.ones({SHAPE}, np.float32)"
SESSION = "import {} as engine; engine.InferenceSession('model.onnx').run(None, dict(x=x))"
LOAD = "import tinyconv; tinyconv.load('model.tinyconv')(x)"


def seconds(folder, script, cache="cache"):
    environment = os.environ | {"TINYCONV_CACHE_DIR": str(folder / cache)}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)
    began = time.perf_counter()
    command = [sys.executable, "-c", f"{PRELUDE}; {script}"]
    subprocess.run(command, cwd=folder, env=environment, check=True)
    return time.perf_counter() - began


def measure(name, folder):
    module, x = timm.create_model(name).eval(), torch.randn(SHAPE)
    for norm in module.modules():  # An untrained ResNet has scales of 0, which would fold to zeros.
        if isinstance(norm, torch.nn.BatchNorm2d):
            torch.nn.init.uniform_(norm.weight, 0.5, 1)
    options = {"input_names": ["x"], "dynamic_axes": {"x": MODELS[name]}, "dynamo": False}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(module, (x,), folder / "model.onnx", **options)
    graph = tc.from_onnx(folder / "model.onnx")
    programs = {"": tc.compile(graph), "int8 ": tc.compile(tc.quantize(graph, [x]))}
    sizes = {"ONNX": (folder / "model.onnx").stat().st_size}
    for form, program in reversed(programs.items()):
        program.save(folder / "model.tinyconv")
        sizes[f"{form}file"] = (folder / "model.tinyconv").stat().st_size
        sizes[f"{form}export"] = program.export(folder)[0].stat().st_size

    ours, theirs = SESSION.format("tinyconv"), SESSION.format("onnxruntime")
    rounds = []
    for turn in range(REPEATS):
        cache = f"cache{turn}"
        scripts = {"ONNX Runtime": theirs, "session, empty cache": ours, "filled": ours}
        scripts |= {"load, empty cache": LOAD, "load, filled": LOAD}
        rounds.append({label: seconds(folder, text, cache) for label, text in scripts.items()})
    print(name)
    print("  s: ", "; ".join(f"{label} {min(r[label] for r in rounds):.3f}" for label in rounds[0]))
    print("  MB:", "; ".join(f"{label} {size / 1e6:.1f}" for label, size in sizes.items()))


if __name__ == "__main__":
    for name in sys.argv[1:] or MODELS:
        with tempfile.TemporaryDirectory() as folder:
            measure(name, Path(folder))
