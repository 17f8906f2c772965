"""int8 against the peers' int8, and bfloat16 against tinyconv's own float32.

python benchmarks/narrow.py {int8,bfloat16} [ARCH]

Every engine runs the same file from ONNX Runtime's quantiser: uint8 values, and int8 weights with a
scale for each channel. A distance is from the float32 network's result.
"""

import logging
import sys
import tempfile
import warnings
from functools import partial
from pathlib import Path

import numpy as np
from networks import NETWORKS, build
from onnxruntime import quantization
from peers import onnxruntime_session, openvino_session, to_onnx
from race import geomean, time_calls

import tinyconv as tc

THREADS = 2
QUANTIZED = "resnet18", "resnet50", "mobilenet_v2", "unet", "dcgan"


class OneSample(quantization.CalibrationDataReader):
    def __init__(self, x):
        self.feeds = iter([{"x": x.numpy()}])

    def get_next(self):
        return next(self.feeds, None)


def quantized_file(network, x):
    with tempfile.TemporaryDirectory() as folder:
        before, after = Path(folder, "float.onnx"), Path(folder, "int8.onnx")
        before.write_bytes(to_onnx(network, x))
        options = {"per_channel": True, "activation_type": quantization.QuantType.QUInt8}
        quantization.quantize_static(before, after, OneSample(x), **options)
        return after.read_bytes()


def race(name, calls, want, rivals):
    """The last of the calls is the entrant."""
    ms = time_calls(calls)
    speedup = min(ms[rival] for rival in rivals) / [*ms.values()][-1]
    distances = {k: np.linalg.norm(np.ravel(call()) - want.ravel()) for k, call in calls.items()}
    columns = (f"{k} {ms[k]:.3g} ({distances[k] / np.linalg.norm(want):.3f})" for k in calls)
    print(f"{name:14} {speedup:.2f}x  ms (distance): {'  '.join(columns)}", flush=True)
    return speedup


def int8(name, arch):
    network, x = build(*NETWORKS[name])
    model, array = quantized_file(network, x), x.numpy()
    compiled = partial(tc.compile, threads=THREADS, arch=arch)
    calls = {
        "onnxruntime": partial(onnxruntime_session(model, THREADS), [array]),
        "openvino": partial(openvino_session(model, THREADS), [array]),
        "float32": partial(compiled(tc.from_torch(network, x)), array),
        "int8": partial(compiled(tc.from_onnx(model)), array),
    }
    return race(name, calls, network(x).numpy(), ["onnxruntime", "openvino"])


def bfloat16(name, arch):
    network, x = build(*NETWORKS[name])
    compiled = partial(tc.compile, tc.from_torch(network, x), threads=THREADS, arch=arch)
    calls = {k: partial(compiled(precision=k), x.numpy()) for k in ("float32", "bfloat16")}
    return race(name, calls, network(x).numpy(), ["float32"])


if __name__ == "__main__":
    warnings.filterwarnings("ignore")
    logging.disable(logging.WARNING)
    run, names = {"int8": (int8, QUANTIZED), "bfloat16": (bfloat16, NETWORKS)}[sys.argv[1]]
    arch = next(iter(sys.argv[2:]), None)
    print(f"geometric mean {geomean(run(name, arch) for name in names):.2f}x")
