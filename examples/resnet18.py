"""Classifies a photograph with a trained ResNet-18, in torch and in tinyconv.

    python examples/resnet18.py [PHOTO]

Needs the `examples` extra. The weights come from Hugging Face on the first run.
"""

import sys
import timeit

import skimage.data
import timm
import torch
from PIL import Image

import tinyconv as tc

model = timm.create_model("hf-hub:timm/resnet18.a1_in1k", pretrained=True).eval()
prepare = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
photo = Image.open(sys.argv[1]) if len(sys.argv) > 1 else Image.fromarray(skimage.data.chelsea())
x = prepare(photo.convert("RGB"))[None]

program = tc.compile(tc.from_torch(model, x))

classes, rankings = timm.data.ImageNetInfo(), []
for name, run in (("torch", model), ("tinyconv", program)):
    with torch.no_grad():
        chances, best = run(x)[0].softmax(0).topk(5)
        seconds = min(timeit.repeat(lambda run=run: run(x), number=1, repeat=20))
    print(f"{name}, {seconds * 1e3:.1f} ms")
    for chance, number in zip(chances.tolist(), best.tolist(), strict=True):
        print(f"  {chance:6.2%}  {classes.index_to_description(number)}")
    rankings.append(best.tolist())

print(result := tc.compare(program, x))
raise SystemExit(not result.ok or rankings[0] != rankings[1])
