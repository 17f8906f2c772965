"""Finds and reads text with PP-OCR. Each network is compiled once, for every size.

    python examples/ocr.py DETECTOR.onnx RECOGNISER.onnx [IMAGE ...]

Needs the `examples` extra, and the two networks as PaddleOCR exports them or RapidOCR ships them.
Without images, it draws a few pages of its own. The text is shown if the recogniser's file lists
its characters.
"""

import sys
import time

import numpy as np
import onnxruntime
from PIL import Image, ImageDraw, ImageFont
from scipy import ndimage

import tinyconv as tc

LINES = ["One compile serves every size", "Photos differ, and so do lines", "2,718 km at 31 km/h"]
PAGES = [(320, 128, 20), (640, 480, 36), (960, 256, 48), (736, 1024, 28)]  # and the type's size
LINE_HEIGHT = 48


def page(width, height, size):
    image = Image.new("RGB", (width, height), "white")
    draw, font = ImageDraw.Draw(image), ImageFont.load_default(size)
    for number, line in enumerate(LINES):
        draw.text((size // 2, (number + 0.25) * height / len(LINES)), line, "black", font)
    return image


def as_input(image, width, height):
    pixels = np.asarray(image.resize((width, height)), np.float32)[..., ::-1] / 127.5 - 1
    return np.ascontiguousarray(pixels.transpose(2, 0, 1)[None])


def boxes(chances, image):
    """The detector marks the core of each line, so a box grows by most of its height."""
    down, across = image.height / chances.shape[0], image.width / chances.shape[1]
    for rows, columns in ndimage.find_objects(ndimage.label(chances > 0.3)[0]):
        if (margin := 0.8 * (rows.stop - rows.start)) > 2:
            left, right = max(columns.start - margin, 0), columns.stop + margin
            top, bottom = max(rows.start - margin, 0), rows.stop + margin
            yield left * across, top * down, right * across, bottom * down


def spelled(scores, characters):
    picks = scores.argmax(-1)
    return "".join(characters[n] for n in picks[np.diff(picks, prepend=0) != 0])


class Both:
    """A network in both engines, with the largest error and the time of all its calls."""

    def __init__(self, path, shape, typical):
        self.session = onnxruntime.InferenceSession(path)
        self.name, start = self.session.get_inputs()[0].name, time.perf_counter()
        self.program = tc.compile(tc.from_onnx(path, {self.name: shape}), typical=typical)
        print(f"{path}: imported and compiled in {time.perf_counter() - start:.1f} s")
        self.worst = 0.0

    def __call__(self, title, inputs):
        theirs, their_ms = timed(
            lambda: [self.session.run(None, {self.name: x})[0] for x in inputs]
        )
        ours, our_ms = timed(lambda: list(map(self.program, inputs)))
        error = max(
            np.abs(a - b).max() / np.abs(b).max() for a, b in zip(ours, theirs, strict=True)
        )
        self.worst = max(self.worst, error)
        print(
            f"{title}: error {error:.0e}, tinyconv {our_ms:.1f} ms, ONNX Runtime {their_ms:.1f} ms"
        )
        return ours


def timed(function):
    """The result, and the shortest of five runs in milliseconds."""
    time.sleep(0.1)  # lets the other engine's workers stop spinning
    times = []
    for _ in range(5):
        start = time.perf_counter()
        result = function()
        times.append(time.perf_counter() - start)
    return result, min(times) * 1e3


def main(detector_path, recogniser_path, *paths):
    detector = Both(detector_path, (1, 3, "h", "w"), {"h": 640, "w": 640})
    recogniser = Both(recogniser_path, ("n", 3, LINE_HEIGHT, "w"), {"w": 320})
    listed = recogniser.session.get_modelmeta().custom_metadata_map.get("character")
    for image in [Image.open(p).convert("RGB") for p in paths] or [page(*p) for p in PAGES]:
        width, height = (max(round(side / 32), 1) * 32 for side in image.size)
        (chances,) = detector(f"detect in {width}x{height}", [as_input(image, width, height)])
        crops = [image.crop(box) for box in boxes(chances[0, 0], image)]
        widths = [max(crop.width * LINE_HEIGHT // crop.height, 16) for crop in crops]
        lines = [as_input(c, w, LINE_HEIGHT) for c, w in zip(crops, widths, strict=True)]
        for scores in recogniser(f"  read widths {widths}", lines) if lines else ():
            if listed:
                print("   ", spelled(scores[0], ["", *listed.splitlines(), " "]))
    return max(detector.worst, recogniser.worst) <= 1e-3


if __name__ == "__main__":
    raise SystemExit(not main(*sys.argv[1:]) if sys.argv[2:] else __doc__)
