"""Runs two applications from PyPI with tinyconv in the place of ONNX Runtime, by one changed line.

    make apps

RapidOCR reads a page of text, and Magika tells the types of some files. Each runs in new processes:
as it is, and then on tinyconv with an empty cache and with a filled one.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from itertools import pairwise

LINES = ["Start at once", "Saved programs load in milliseconds", "2,718 km at 31 km/h"]
FILES = [
    b"import sys\n\nfor line in sys.stdin:\n    print(line.upper(), end='')\n",
    b'#include <stdio.h>\n\nint main(void) {\n    puts("hello");\n    return 0;\n}\n',
    b'{"name": "tinyconv", "layers": [1, 2, 3], "trained": true}\n',
    b"<!doctype html>\n<html><body><h1>A page</h1><p>Some text.</p></body></html>\n",
]
REPEATS = 3
MOST_ERROR = 1e-3  # in a score


def rapidocr():
    """Returns a function that gives each line's box, text and score."""
    import numpy as np
    from PIL import Image, ImageDraw, ImageFont
    from rapidocr_onnxruntime import RapidOCR

    page = Image.new("RGB", (800, 480), "white")
    for number, line in enumerate(LINES):
        place = 20, 60 + 140 * number
        ImageDraw.Draw(page).text(place, line, "black", ImageFont.load_default(40))
    engine = RapidOCR()
    return lambda: [([box, text], float(score)) for box, text, score in engine(np.array(page))[0]]


def magika():
    """Returns a function that gives each file's type and score."""
    from magika import Magika

    engine = Magika()
    return lambda: [(str(x.output.label), x.score) for x in map(engine.identify_bytes, FILES)]


APPLICATIONS = {"RapidOCR": rapidocr, "Magika": magika}


def run(name, engine):
    """Prints an application's answers, the time to the first of them, and that of later ones."""
    began = time.perf_counter()
    import onnxruntime

    if engine == "tinyconv":
        import tinyconv

        onnxruntime.InferenceSession = tinyconv.InferenceSession  # This is the only change.
    answer = APPLICATIONS[name]()
    answers, times = answer(), [began, time.perf_counter()]
    for _ in range(REPEATS):
        answer()
        times.append(time.perf_counter())
    steady = min(end - start for start, end in pairwise(times[1:]))
    print(json.dumps([answers, times[1] - began, steady]))


def agree(ours, theirs):
    return len(ours) == len(theirs) and all(
        our_answer == answer and abs(our_score - score) <= MOST_ERROR
        for (our_answer, our_score), (answer, score) in zip(ours, theirs, strict=True)
    )


def compare(name, cache):
    """Prints each engine's times, and tells whether the answers are the same."""

    def in_a_new_process(engine):
        environment = os.environ | {"TINYCONV_CACHE_DIR": cache}
        command = [sys.executable, __file__, name, engine]
        return json.loads(subprocess.check_output(command, env=environment))

    runs = {"ONNX Runtime": [], "tinyconv, filled cache": []}
    runs["tinyconv, empty cache"] = [in_a_new_process("tinyconv")]
    for _ in range(REPEATS):
        runs["ONNX Runtime"].append(in_a_new_process("onnxruntime"))
        runs["tinyconv, filled cache"].append(in_a_new_process("tinyconv"))
    wanted = runs["ONNX Runtime"][0][0]
    print(f"{name}: {[answer[-1] if name == 'RapidOCR' else answer for answer, _ in wanted]}")
    verdicts = []
    for label, results in runs.items():
        answers, first, steady = zip(*results, strict=True)
        verdicts.append(all(agree(each, wanted) for each in answers))
        print(
            f"  {label:24} first answer in {min(first):5.2f} s, then {1e3 * min(steady):6.1f} ms; "
            f"{'the same' if verdicts[-1] else 'OTHER'} answers"
        )
    return all(verdicts)


def main():
    with tempfile.TemporaryDirectory() as cache:
        verdicts = [compare(name, cache) for name in APPLICATIONS]
    return not all(verdicts)


if __name__ == "__main__":
    raise SystemExit(run(*sys.argv[1:]) if sys.argv[1:] else main())
