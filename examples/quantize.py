"""Quantises trained classifiers with tinyconv and with ONNX Runtime, from the same photographs.

    python examples/quantize.py [TIMM_NAME ...]

Needs the `examples` extra. The weights come from Hugging Face on the first run.
"""

import logging
import sys
import tempfile
import timeit
import warnings
from pathlib import Path

import numpy as np
import onnxruntime
import skimage.data
import timm
import torch
from onnxruntime import quantization
from PIL import Image
from torchvision.transforms import RandomResizedCrop

import tinyconv as tc

FOR_CALIBRATION = "astronaut", "coffee", "rocket", "brick"
FOR_TESTING = "chelsea", "camera", "grass", "coins"
CROPS = 8  # of each


def crops(names, model):
    prepare = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    photos = [Image.fromarray(getattr(skimage.data, name)()).convert("RGB") for name in names]
    crop = RandomResizedCrop(256, (0.3, 1))
    return [prepare(crop(photo))[None].numpy() for photo in photos for _ in range(CROPS)]


class Samples(quantization.CalibrationDataReader):
    def __init__(self, arrays):
        self.feeds = ({"x": array} for array in arrays)

    def get_next(self):
        return next(self.feeds, None)


def with_onnxruntime(model, samples):
    with tempfile.TemporaryDirectory() as folder:
        before, after = Path(folder, "float.onnx"), Path(folder, "int8.onnx")
        torch.onnx.export(model, torch.tensor(samples[0]), before, input_names=["x"], dynamo=False)
        options = {"per_channel": True, "activation_type": quantization.QuantType.QUInt8}
        quantization.quantize_static(before, after, Samples(samples), **options)
        session = onnxruntime.InferenceSession(after)
    return lambda x: session.run(None, {"x": x})[0]


def report(name):
    torch.manual_seed(0)
    model = timm.create_model(f"hf-hub:timm/{name}", pretrained=True).eval()
    samples, tests = crops(FOR_CALIBRATION, model), crops(FOR_TESTING, model)
    graph = tc.from_torch(model, torch.tensor(samples[0]))
    engines = {
        "tinyconv float32": tc.compile(graph),
        "tinyconv int8": tc.compile(tc.quantize(graph, samples)),
        "ONNX Runtime int8": with_onnxruntime(model, samples),
    }
    with torch.no_grad():
        want = model(torch.tensor(np.concatenate(tests))).numpy()
    print(name)
    errors = {}
    for engine, run in engines.items():
        got = np.concatenate([run(x) for x in tests])
        errors[engine] = np.linalg.norm(got - want) / np.linalg.norm(want - want.mean())
        same = np.count_nonzero(got.argmax(1) == want.argmax(1))
        seconds = min(timeit.repeat(lambda run=run: run(tests[0]), number=1, repeat=30))
        print(
            f"  {engine:18} {seconds * 1e3:5.1f} ms, logits off by {errors[engine]:6.2%}, "
            f"the same class for {same} of {len(tests)}"
        )
    return errors["tinyconv int8"] <= errors["ONNX Runtime int8"]


logging.disable(logging.WARNING)
onnxruntime.set_default_logger_severity(3)
warnings.simplefilter("ignore")
names = sys.argv[1:] or ["resnet18.a1_in1k", "mobilenetv2_100.ra_in1k"]
are_closer = [report(name) for name in names]
raise SystemExit(not all(are_closer))
