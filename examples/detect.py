"""Finds the objects in photographs with a trained DETR, from bytes to boxes in one call.

    python examples/detect.py [FOLDER [PHOTO ...]]

Needs the `examples` extra. The weights come from Hugging Face on the first run. Each photograph is
written to FOLDER with its boxes drawn on it.

One program resizes a picture of any size, runs the network, and keeps the boxes that score well and
overlap no better one. How many those are depends on the picture, and may be 0.
"""

import sys
import time
from pathlib import Path

import numpy as np
import skimage.data
import torch
import torchvision
from PIL import Image, ImageDraw
from torch.nn import functional
from transformers import DetrForObjectDetection

import tinyconv as tc

SIZE = 608, 800  # to which a picture is resized
MEAN = np.float32([0.485, 0.456, 0.406]).reshape(3, 1, 1)
DEVIATION = np.float32([0.229, 0.224, 0.225]).reshape(3, 1, 1)
LEAST_SCORE, MOST_OVERLAP = 0.8, 0.7


class Network(torch.nn.Module):
    """Gives, for each of 100 guesses, its scores by class and its box as centre and size."""

    def __init__(self):
        super().__init__()
        self.detr = DetrForObjectDetection.from_pretrained("facebook/detr-resnet-50")

    def forward(self, pixels):
        found = self.detr(pixels)
        return found.logits[0].softmax(-1)[:, :-1], found.pred_boxes[0]


def detector(network):
    graph = tc.Graph()
    picture = graph.input("picture", (1, "h", "w", 3), "uint8", layout="NHWC")
    pixels = tc.interpolate(picture / 255, SIZE, mode="bilinear")
    imported = tc.from_torch(network, torch.rand(1, 3, *SIZE))
    by_class, boxes = tc.call(imported, (pixels - MEAN) / DEVIATION)

    scores = tc.amax(by_class, 1)
    is_good = scores > LEAST_SCORE
    boxes, scores, labels = boxes[is_good], scores[is_good], tc.argmax(by_class, 1)[is_good]
    centres, halves = boxes[:, :2], boxes[:, 2:] / 2
    height, width = picture.shape[2:]
    scale = tc.stack([graph.constant(size) for size in (width, height, width, height)])
    corners = tc.concat([centres - halves, centres + halves], 1) * scale
    kept = tc.nms(corners, scores, MOST_OVERLAP)
    for name, value in ("boxes", corners), ("scores", scores), ("labels", labels):
        graph.output(value[kept], name)
    return tc.compile(graph, typical={"h": 480, "w": 640})


@torch.no_grad()
def in_torch(network, picture):
    pixels = torch.tensor(picture).permute(0, 3, 1, 2) / 255
    pixels = functional.interpolate(pixels, SIZE, mode="bilinear")
    by_class, boxes = network((pixels - torch.tensor(MEAN)) / torch.tensor(DEVIATION))
    scores, labels = by_class.max(1)
    scale = torch.tensor([picture.shape[2], picture.shape[1]] * 2)
    corners = torchvision.ops.box_convert(boxes, "cxcywh", "xyxy") * scale
    kept = torchvision.ops.nms(corners, scores, MOST_OVERLAP)
    kept = kept[scores[kept] > LEAST_SCORE]
    return corners[kept].numpy(), scores[kept].numpy(), labels[kept].numpy()


def timed(function, *arguments):
    function(*arguments)
    start = time.perf_counter()
    return function(*arguments), (time.perf_counter() - start) * 1e3


def main(folder="build/detect", *paths):
    photos = {Path(path).stem: np.asarray(Image.open(path).convert("RGB")) for path in paths}
    samples = "astronaut", "chelsea", "coffee", "hubble_deep_field"
    photos = photos or {name: getattr(skimage.data, name)() for name in samples}
    network = Network().eval()
    program, agrees = detector(network), True
    Path(folder).mkdir(parents=True, exist_ok=True)
    for name, photo in photos.items():
        (boxes, scores, labels), ours = timed(program, photo[None])
        (their_boxes, _, their_labels), theirs = timed(in_torch, network, photo[None])
        agrees &= np.array_equal(labels, their_labels) and np.allclose(boxes, their_boxes, atol=0.5)

        image, path = Image.fromarray(photo), Path(folder, f"{name}.png")
        pen = ImageDraw.Draw(image)
        print(f"{path}: {len(boxes)} found in {ours:.0f} ms; torch takes {theirs:.0f}")
        for box, score, label in zip(boxes.tolist(), scores, labels.tolist(), strict=True):
            caption = f"{network.detr.config.id2label[label]} {score:.0%}"
            print(f"  {caption}, at {[round(edge) for edge in box]}")
            pen.rectangle(box, outline="lime", width=3)
            corner = max(box[0], 0) + 6, max(box[1], 0) + 4
            pen.text(corner, caption, "lime", font_size=18, stroke_width=2, stroke_fill="black")
        image.save(path)
    print("torch finds the same" if agrees else "torch finds something else")
    return int(not agrees)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
