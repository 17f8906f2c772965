"""Small stand-ins for the ends of real models, through torch's exporters, against ONNX Runtime."""

import io
import warnings

import numpy as np
import onnx
import pytest
import torch
import torchvision
from torch import nn
from torch.nn import functional
from torchvision.models.detection import roi_heads
from torchvision.models.detection.transform import GeneralizedRCNNTransform

import tinyconv as tc
from tests.frontends.onnx.test_onnx_control_flow import check, normal, rng, session_of

pytestmark = pytest.mark.slow


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


def exported(function, arrays, dynamo=False, dynamic=None):
    """Exports a function. `dynamic` has the names of some axes, for each input's number."""
    inputs, file = tuple(map(torch.as_tensor, arrays)), io.BytesIO()
    names = [f"x{number}" for number in range(len(inputs))]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if dynamo:
            program = torch.onnx.export(
                Function(function).eval(), inputs, dynamo=True, verbose=False
            )
            return program.model_proto
        axes = {names[number]: named for number, named in (dynamic or {}).items()}
        options = {"opset_version": 17, "input_names": names, "dynamic_axes": axes}
        torch.onnx.export(Function(function).eval(), inputs, file, dynamo=False, **options)
    return onnx.load_from_string(file.getvalue())


def scripted(function):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return torch.jit.script(function)


def boxes(count, size=40):
    corners = rng.uniform(-4, size - 12, (count, 2))
    return np.hstack([corners, corners + rng.uniform(5, 15, (count, 2))]).astype("float32")


def yolo(corners, scores):
    best, labels = scores.max(1)
    is_kept = best > 0.5
    corners, best, labels = corners[is_kept], best[is_kept], labels[is_kept]
    order = torchvision.ops.nms(corners + 100 * labels[:, None], best, 0.4)[:20]
    rows = torch.cat([corners[order], best[order, None], labels[order, None].float()], 1)
    return functional.pad(rows, (0, 0, 0, 20 - rows.shape[0]))


@pytest.mark.parametrize("dynamo", [False, True])
def test_yolo_with_nms(dynamo):
    calls = [(boxes(60), normal(60, 3) + shift) for shift in (0, -1.5, -9)]
    check(exported(yolo, calls[0], dynamo), *calls)


@pytest.mark.parametrize("dynamo", [False, True])
def test_superpoint(dynamo):
    def model(scores, descriptors):
        is_peak = scores == functional.max_pool2d(scores[None, None], 3, 1, 1)[0, 0]
        points = torch.nonzero(is_peak & (scores > 1))
        grid = points.flip(1).float()[None, None] / 8 - 1
        sampled = functional.grid_sample(descriptors, grid, align_corners=True)[0, :, 0]
        return points, scores[points[:, 0], points[:, 1]], functional.normalize(sampled, dim=0)

    calls = [(normal(16, 16) + shift, normal(1, 4, 2, 2)) for shift in (0, -1, -9)]
    check(exported(model, calls[0], dynamo), *calls)


def test_the_masks_of_sams_decoder():
    def model(masks, size):
        masks = functional.interpolate(masks, (32, 32), mode="bilinear")
        padded = torch.floor(size * (32 / torch.max(size)) + 0.5).to(torch.int64)
        masks, size = masks[..., : padded[0], : padded[1]], size.to(torch.int64)
        return functional.interpolate(masks, (size[0], size[1]), mode="bilinear")

    calls = [(normal(1, 4, 8, 8), np.float32(size)) for size in ([30, 50], [70, 9])]
    check(exported(model, calls[0]), *calls)


@pytest.mark.parametrize("dynamo", [False, True])
def test_detrs_post_processing(dynamo):
    def model(logits, corners):
        scores, index = torch.topk(logits.sigmoid().flatten(1), 10, 1)
        corners = corners.gather(1, (index // 5)[..., None].repeat(1, 1, 4))
        is_kept = scores[0] > 0.8
        return scores[0][is_kept], (index % 5)[0][is_kept], corners[0][is_kept]

    calls = [(normal(1, 12, 5) + shift, normal(1, 12, 4)) for shift in (0, -9)]
    check(exported(model, calls[0], dynamo), *calls)


def test_keypoint_rcnns_loop():
    calls = [(normal(count, 3, 8, 8), boxes(count)) for count in (2, 4, 0)]
    model = exported(roi_heads.heatmaps_to_keypoints, calls[0], dynamic={0: {0: "n"}, 1: {0: "n"}})
    check(model, *calls)


def test_mask_rcnns_loop_through_a_session():
    def model(masks, corners):
        return roi_heads.paste_masks_in_image(masks, corners, torch.tensor([40, 40]))

    calls = [(normal(count, 1, 6, 6), boxes(count)) for count in (2, 5, 0)]
    model = exported(model, calls[0], dynamic={0: {0: "n"}, 1: {0: "n"}})
    ours, theirs = tc.InferenceSession(model.SerializeToString()), session_of(model)
    assert [x.shape for x in ours.get_outputs()] == [x.shape for x in theirs.get_outputs()]
    for masks, corners in calls:
        (got,), (want,) = (x.run(None, {"x0": masks, "x1": corners}) for x in (ours, theirs))
        np.testing.assert_allclose(got, want, atol=1e-5, strict=True)


def test_torchvisions_resizing_of_any_picture():
    transform = GeneralizedRCNNTransform(24, 40, [0.5] * 3, [0.2] * 3, 8).eval()
    calls = [[normal(3, *size)] for size in [(30, 41), (47, 23), (11, 60), (24, 24)]]
    model = exported(lambda x: transform([x])[0].tensors, calls[0], dynamic={0: {1: "h", 2: "w"}})
    check(model, *calls)


def test_nms_class_by_class():
    @scripted
    def model(corners, scores, labels):
        is_kept = torch.zeros_like(scores, dtype=torch.bool)
        for label in torch.unique(labels):
            members = torch.where(labels == label)[0]
            kept = torch.ops.torchvision.nms(corners[members], scores[members], 0.3).long()
            is_kept[members[kept]] = True
        return torch.where(is_kept)[0]

    calls = [(boxes(30), normal(30), rng.integers(0, classes, 30)) for classes in (3, 1)]
    check(exported(model, calls[0]), *calls)


def test_greedy_decoding():
    @scripted
    def model(ids, table):
        scores = []
        while ids.size(1) < 12 and bool(ids[0, -1] != 0):
            logits = table[ids[0]].mean(0) @ table.t() * torch.cos(ids.size(1) * table[:, 0])
            scores.append(logits)
            ids = torch.cat([ids, logits.argmax().view(1, 1)], 1)
        return ids, torch.stack(scores)

    calls = [(rng.integers(1, 7, (1, count)), normal(7, 4)) for count in (2, 5, 1)]
    check(exported(model, calls[0], dynamic={0: {1: "t"}}), *calls)


def test_the_new_exporters_branches_and_counts():
    def model(x, k):
        y = torch.cond(x.sum() > 0, lambda x: x.sin(), lambda x: x * 2, (x,))
        count = k.item()
        torch._check(count >= 0)
        torch._check(count <= 6)
        return y[:count], torch.arange(count), y.new_ones(count, 2), y[y > 0]

    calls = [(normal(6, 2) + shift, np.array(k)) for shift, k in ((1, 3), (-9, 0), (1, 6))]
    check(exported(model, calls[0], dynamo=True), *calls)
