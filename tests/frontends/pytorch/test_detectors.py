"""torchvision's detectors, on a backbone of two layers, from a picture to boxes and masks."""

from collections import OrderedDict

import pytest
import torch
from torch import nn
from torchvision.models import detection
from torchvision.models.detection import faster_rcnn, mask_rcnn
from torchvision.models.detection.anchor_utils import AnchorGenerator, DefaultBoxGenerator
from torchvision.ops import MultiScaleRoIAlign, boxes

import tinyconv as tc
from tests.helpers import assert_close
from tinyconv.frontends.pytorch.substitutes import SUBSTITUTES

SIZE = {"min_size": 64, "max_size": 64}


class Backbone(nn.Module):
    def __init__(self, out_channels=8):
        super().__init__()
        self.out_channels = out_channels
        self.fine, self.coarse = nn.Conv2d(3, 8, 3, 8, 1), nn.Conv2d(8, 8, 3, 2, 1)

    def forward(self, x):
        fine = self.fine(x)
        return OrderedDict({"0": fine, "1": self.coarse(fine.relu())})


def anchors(*ratios):
    return AnchorGenerator(((16,), (32,)), (ratios,) * 2)


def ssd():
    priors = DefaultBoxGenerator([[2], [2]])
    limits = {"detections_per_img": 10, "topk_candidates": 20, "score_thresh": 0.6}
    return detection.ssd.SSD(Backbone([8, 8]), priors, (64, 64), 3, **limits)


def retinanet():
    model = detection.RetinaNet(
        Backbone(), 3, anchor_generator=anchors(0.5, 1), topk_candidates=20, **SIZE
    )
    for layer in model.head.modules():
        if isinstance(layer, nn.Conv2d):
            nn.init.normal_(layer.weight, std=0.17)
    return model


def masked_rcnn():
    return detection.MaskRCNN(
        Backbone(),
        rpn_anchor_generator=anchors(0.5, 1),
        rpn_post_nms_top_n_test=12,
        rpn_score_thresh=0.501,
        box_roi_pool=MultiScaleRoIAlign(["0", "1"], 3, 2),
        box_head=faster_rcnn.TwoMLPHead(72, 16),
        box_predictor=faster_rcnn.FastRCNNPredictor(16, 3),
        box_detections_per_img=5,
        mask_roi_pool=MultiScaleRoIAlign(["0", "1"], 4, 2),
        mask_head=mask_rcnn.MaskRCNNHeads(8, (8,), 1),
        mask_predictor=mask_rcnn.MaskRCNNPredictor(8, 8, 3),
        **SIZE,
    )


@pytest.mark.slow
@pytest.mark.parametrize("make", [ssd, retinanet, masked_rcnn])
@torch.no_grad()
def test_a_detector_finds_what_torch_finds(make, rng):
    model, original = make().eval(), boxes.batched_nms
    noise = torch.rand(3, 3, 48, 64) - 0.5
    grey = torch.tensor(model.transform.image_mean)[:, None, None]
    pictures = [grey + scale * x for scale, x in zip((2, 1, 0.01), noise, strict=True)]
    program = tc.compile(tc.from_torch(model, pictures[:1]), checked=True)
    assert boxes.batched_nms is original
    counts = []
    for x in pictures:
        (got,), (want,) = program([x]), model([x])
        counts.append(len(want["boxes"]))
        for name in want:
            assert got[name].shape == want[name].shape
            assert_close(got[name], want[name])
    assert counts[0] and not counts[-1], counts


def test_masks_are_pasted_as_torchvision_does(rng):
    paste = SUBSTITUTES["torchvision.models.detection.roi_heads", "paste_masks_in_image"]
    corners = (torch.rand(40, 2, 2) * torch.tensor([31, 23])).sort(1)[0].flatten(1)
    corners[:2] = torch.tensor([[0, 0, 31, 23], [5, 7, 5, 7]])
    arguments = torch.rand(40, 1, 6, 6), corners, (23, 31)
    assert_close(paste(*arguments), detection.roi_heads.paste_masks_in_image(*arguments))
