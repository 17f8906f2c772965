"""Imports one small member of each of timm's model families, and compares it with torch.

python benchmarks/families.py [FAMILY ...]

Weights are random. Batch norms first learn the statistics of the input.
"""

import sys
import warnings
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import timm
import torch

import tinyconv as tc

MOST_TRIED = 6  # members whose size is measured: those with the most modest names
MODEST = "test", "zepto", "atto", "femto", "pico", "nano", "xxs", "xs", "tiny", "small", "0", "18"


def smallest(family):
    def parameters(name):
        with torch.device("meta"):
            return sum(weight.numel() for weight in timm.create_model(name).parameters())

    names = timm.list_models(module=family)
    names.sort(key=lambda name: [word not in name for word in MODEST])
    return min(names[:MOST_TRIED], key=parameters)


@torch.no_grad()
def try_family(family):
    warnings.filterwarnings("ignore")
    torch.manual_seed(0)
    torch.set_num_threads(1)
    model = timm.create_model(name := smallest(family)).eval()
    x = torch.randn(1, *timm.data.resolve_model_data_config(model)["input_size"])
    norms = [layer for layer in model.modules() if isinstance(layer, torch.nn.BatchNorm2d)]
    for norm in norms:
        norm.train().momentum = 1.0
        torch.nn.init.uniform_(norm.weight, 0.5, 1.5) if norm.affine else None
    if norms:
        model(torch.cat([x, torch.randn_like(x)]))
    try:
        result = tc.compare(tc.compile(tc.from_torch(model.eval(), x), threads=1), x, blame=False)
        ok, remark = result.ok, f"error {result.error:.0e}"
    except tc.Error as error:
        ok, remark = False, str(error)[:200]
    print(f"{family:24} {name:40} {'matches' if ok else 'FAILS'}: {remark}", flush=True)
    return ok


if __name__ == "__main__":
    families = sys.argv[1:] or [f for f in timm.list_modules() if timm.list_models(module=f)]
    with ProcessPoolExecutor(2, get_context("spawn")) as pool:
        matching = sum(pool.map(try_family, families))
    print(f"{matching} of {len(families)} families import and match, in timm {timm.__version__}")
