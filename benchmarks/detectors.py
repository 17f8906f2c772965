"""Race whole detectors against ONNX Runtime, and the ops at their ends against torch.

    python benchmarks/detectors.py [NAME ...]

Each detector is one ONNX file, from pixels to boxes, and takes four pictures in turn.
"""

import io
import sys
import time
import warnings
from functools import partial

import numpy as np
import torch
import torchvision
from peers import onnxruntime_session
from race import geomean, time_calls
from torch import nn
from torchvision.models import detection

import tinyconv as tc

THREADS, SIDE = 2, 256
SMALL = {"min_size": SIDE, "max_size": SIDE}
DETECTORS = {
    "ssdlite": partial(detection.ssdlite320_mobilenet_v3_large, detections_per_img=50),
    "retinanet": partial(detection.retinanet_resnet50_fpn, detections_per_img=50, **SMALL),
    "mask_rcnn": partial(
        detection.maskrcnn_resnet50_fpn,
        rpn_post_nms_top_n_test=50,
        box_detections_per_img=10,
        **SMALL,
    ),
}
MOST_MISSED = 0.1  # of the boxes, since near ties can change a few


def pictures():
    torch.manual_seed(1)
    blotches = [torch.rand(1, 3, side, side) for side in (5, 8, 11, 14)]
    return [nn.functional.interpolate(x, SIDE, mode="bilinear")[0] for x in blotches]


class Detector(nn.Module):
    """Has seeded weights, and batch norms that have seen the pictures, so that it finds boxes."""

    def __init__(self, make):
        super().__init__()
        torch.manual_seed(0)
        self.model = make(weights=None, weights_backbone=None, num_classes=4)
        self.eval().requires_grad_(False)
        for name, layer in self.model.named_modules():
            if isinstance(layer, nn.BatchNorm2d):
                layer.train().momentum = 1.0
            elif isinstance(layer, nn.Conv2d) and name.startswith("head.classification_head.c"):
                layer.weight *= 2.5
        self.model(pictures())
        self.eval()

    def forward(self, x):
        (found,) = self.model([x])
        return tuple(found[key] for key in ("boxes", "scores", "labels", "masks") if key in found)


def missed(got, want):
    """The share of the boxes that the other side lacks."""
    is_near = np.abs(got[0][:, None] - want[0]).max(-1) < 0.5
    is_near &= np.abs(got[1][:, None] - want[1]) < 1e-3
    return 1 - is_near.any(0).sum() / max(len(got[0]), len(want[0]))


def race_detector(name):
    arrays, file = [x.numpy() for x in pictures()], io.BytesIO()
    torch.onnx.export(
        Detector(DETECTORS[name]), (pictures()[0],), file, dynamo=False, opset_version=17
    )
    theirs, start = onnxruntime_session(file.getvalue(), THREADS), time.perf_counter()
    ours = tc.compile(tc.from_onnx(file.getvalue()), threads=THREADS)
    seconds = time.perf_counter() - start
    assert max(missed(ours(x), theirs([x])) for x in arrays) <= MOST_MISSED
    calls = {
        "onnxruntime": lambda: [theirs([x]) for x in arrays],
        "tinyconv": lambda: [ours(x) for x in arrays],
    }
    peer, own = (ms / len(arrays) for ms in time_calls(calls, rounds=3).values())
    print(
        f"{name:24} {peer / own:5.2f}x  ms: {peer:.1f} and {own:.1f}; compiled in {seconds:.0f} s"
    )
    return peer / own


def race_op(name, ours, theirs, *tensors):
    graph = tc.Graph()
    inputs = (graph.input(f"x{number}", x.shape) for number, x in enumerate(tensors))
    for result in ours(*inputs):
        graph.output(result)
    program, arrays = tc.compile(graph, threads=THREADS), [x.numpy() for x in tensors]
    assert np.array_equal(program.run_flat(*arrays)[0], theirs(*tensors)[0])
    calls = {"torch": partial(theirs, *tensors), "tinyconv": partial(program, *arrays)}
    peer, own = time_calls(calls).values()
    print(f"{name:24} {peer / own:5.2f}x  ms: {peer:.3f} and {own:.3f}")


def race_ops():
    torch.manual_seed(0)
    scores = torch.rand(24_000)
    orders = {"random": scores, "rising": scores.sort()[0], "falling": scores.sort(0, True)[0]}
    for order, x in orders.items():
        race_op(f"top 300, {order}", partial(tc.topk, k=300), partial(torch.topk, k=300), x)
    race_op("sort", tc.sort, torch.sort, scores)
    corners = torch.rand(5000, 2) * 500
    boxes = torch.cat([corners, corners + 20 + torch.rand(5000, 2) * 100], 1)
    ours, theirs = (lambda *x, f=f: [f(*x, 0.5)] for f in (tc.nms, torchvision.ops.nms))
    race_op("NMS of 5,000 boxes", ours, theirs, boxes, scores[:5000])


if __name__ == "__main__":
    warnings.filterwarnings("ignore")
    torch.set_num_threads(THREADS)
    print(f"geometric mean {geomean(map(race_detector, sys.argv[1:] or DETECTORS)):.2f}x")
    race_ops()
